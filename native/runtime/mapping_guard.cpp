#include "runtime/mapping_guard.h"

#include <signal.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <mutex>

namespace qiln {

// A signal handler walks these, so they are reused and never freed.
struct MappingGuard::Range {
  std::atomic<uintptr_t> start{0}, end{0};
  std::atomic<bool> tripped{false};
  Range* next = nullptr;
};

namespace {

std::atomic<MappingGuard::Range*> ranges{nullptr};
std::mutex registering;
struct sigaction previous;

void on_bus_error(int signal, siginfo_t* info, void*) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(info->si_addr);
  for (MappingGuard::Range* range = ranges; range; range = range->next) {
    const uintptr_t end = range->end, start = range->start;
    if (address < start || address >= end) continue;
    range->tripped = true;
    if (mmap(reinterpret_cast<void*>(start), end - start, PROT_READ,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED)
      return;
  }
  sigaction(signal, &previous, nullptr);  // somebody else's fault
  raise(signal);
}

}  // namespace

MappingGuard::MappingGuard(const void* start, size_t bytes) {
  const std::lock_guard<std::mutex> lock(registering);
  if (!ranges) {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error, action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &previous);
  }
  for (range_ = ranges; range_ && range_->end;) range_ = range_->next;
  if (!range_) range_ = new Range, range_->next = ranges, ranges = range_;
  range_->tripped = false;
  range_->start = reinterpret_cast<uintptr_t>(start);
  range_->end = range_->start + bytes;
}

MappingGuard::~MappingGuard() { range_->end = 0; }

bool MappingGuard::tripped() const { return range_->tripped; }

}  // namespace qiln
