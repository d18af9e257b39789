#include "runtime/pool.h"

#include <sched.h>
#include <unistd.h>

#include <chrono>

#include "runtime/check.h"

namespace qiln {
namespace {

constexpr int kSpins = 1000;  // some tens of microseconds: longer than any gap inside a step
constexpr auto kAwakeFor = std::chrono::milliseconds(2);  // longer than the gap between steps
constexpr size_t kMaskBits = 8 * sizeof(unsigned long), kMaxCpus = 8192;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// When models take turns, as with a draft model, the idle one's threads must get out of the way.
std::atomic<const ThreadPool*> latest_pool{nullptr};

using CpuMask = std::vector<unsigned long>;

CpuMask mask_of(const std::vector<int>& cpus) {
  CpuMask mask(cpus.empty() ? 0 : kMaxCpus / kMaskBits);
  for (int cpu : cpus) mask[cpu / kMaskBits] |= 1ul << cpu % kMaskBits;
  return mask;
}

// The caller has checked that the processors exist. If they are taken away, unpinned still works.
void pin([[maybe_unused]] const CpuMask& mask) {
#ifdef __linux__
  if (!mask.empty())
    sched_setaffinity(0, kMaxCpus / 8, reinterpret_cast<const cpu_set_t*>(mask.data()));
#endif
}

}  // namespace

ThreadPool::Visit::Visit(const ThreadPool& pool) {
  latest_pool.store(&pool, std::memory_order_relaxed);
#ifdef __linux__
  if (pool.devices_[0].cpus.empty()) return;
  home_.resize(kMaxCpus / kMaskBits);
  if (sched_getaffinity(0, kMaxCpus / 8, reinterpret_cast<cpu_set_t*>(home_.data()))) home_.clear();
  else pin(mask_of(pool.devices_[0].cpus));
#endif
}

ThreadPool::Visit::~Visit() { pin(home_); }

ThreadPool::ThreadPool(std::vector<Device> devices, bool crowded)
    : devices_(std::move(devices)),
      first_thread_{0},
      even_counts_(devices_.size()),
      workers_(new Workers),
      spins_(crowded ? 0 : kSpins),
      process_(getpid()) {
  require(!devices_.empty(), "a pool needs a device");
  for (size_t d = 0; d < devices_.size(); ++d) {
    require(within(devices_[d].threads, 1, kMaxThreads - threads()), "too few or too many threads");
    for (int cpu : devices_[d].cpus)
      require(within(cpu, 0, int(kMaxCpus) - 1), "no such processor");
    device_of_.insert(device_of_.end(), devices_[d].threads, d);
    first_thread_.push_back(threads());
  }
  shares_.reset(new Share[threads()]);
  try {
    for (int thread = 1; thread < threads(); ++thread)
      workers_->threads.emplace_back(
          [this, thread, mask = mask_of(devices_[device_of_[thread]].cpus)] {
            pin(mask);
            serve(thread);
          });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  if (forked()) static_cast<void>(workers_.release());
  else stop();
}

bool ThreadPool::forked() const { return getpid() != process_; }

void ThreadPool::stop() {
  {
    std::lock_guard<std::mutex> lock(workers_->mutex);
    stopping_ = true, ++phase_;
  }
  workers_->wake.notify_all();
  for (std::thread& thread : workers_->threads) thread.join();
}

uint64_t ThreadPool::share_of(int thread, uint64_t count) const {
  const int device = device_of_[thread], rank = thread - first_thread_[device],
            parts = devices_[device].threads;
  return count * rank / parts | count * (rank + 1) / parts << 32;
}

void ThreadPool::launch(const std::vector<uint32_t>& counts, const void* closure, Call call) {
  uint32_t total = 0;
  for (uint32_t count : counts) total += count;
  // A thread reads these only once it holds a task, and then the phase cannot end under it.
  closure_ = closure, call_ = call;
  unfinished_.store(total, std::memory_order_relaxed);
  plan_.store(upcoming_, std::memory_order_release);
  for (int thread = 0; thread < threads(); ++thread)
    shares_[thread].span.store(share_of(thread, counts[device_of_[thread]]),
                               std::memory_order_release);
  ++phase_;
  if (sleepers_ > 0) {
    { std::lock_guard<std::mutex> lock(workers_->mutex); }
    workers_->wake.notify_all();
  }
  drain(0);
  for (int spin = 0; unfinished_.load(std::memory_order_acquire) > 0;) {
    if (prefetcher_.advance(upcoming_, 0)) continue;
    if (spin < spins_) ++spin, relax();
    else sched_yield();
  }
}

void ThreadPool::drain(int thread) {
  const int device = device_of_[thread], first = first_thread_[device],
            peers = devices_[device].threads;
  uint32_t done = 0;
  for (int offset = 0; offset < peers; ++offset) {
    std::atomic<uint64_t>& span = shares_[first + (thread - first + offset) % peers].span;
    for (uint64_t seen = span.load(std::memory_order_relaxed); uint32_t(seen) < seen >> 32;) {
      const uint64_t left = offset == 0 ? seen + 1 : seen - (uint64_t{1} << 32);
      if (!span.compare_exchange_weak(seen, left, std::memory_order_acquire,
                                      std::memory_order_relaxed))
        continue;
      call_(closure_, device, offset == 0 ? uint32_t(seen) : uint32_t(left >> 32), thread);
      ++done, seen = left;
    }
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  Prefetcher prefetcher;
  for (uint32_t seen = 0;;) {
    const auto started = [&] { return phase_ != seen; };
    while (!started() && prefetcher.advance(plan_.load(std::memory_order_acquire), thread)) {}
    for (int spin = 0; spin < spins_ && !started(); ++spin) relax();
    if (!started()) {
      const auto bedtime = std::chrono::steady_clock::now() + kAwakeFor;
      while (!started() && latest_pool.load(std::memory_order_relaxed) == this &&
             std::chrono::steady_clock::now() < bedtime)
        sched_yield();
    }
    if (!started()) {
      std::unique_lock<std::mutex> lock(workers_->mutex);
      ++sleepers_;
      workers_->wake.wait(lock, started);
      --sleepers_;
    }
    seen = phase_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace qiln
