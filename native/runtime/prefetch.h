// Decoding is bound by memory, so a thread that waits for anything should be fetching meanwhile.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace qiln {

struct Region {
  const void* start;
  size_t bytes;
};

// Into the second-level cache, which can have more misses in flight than the first. A line that is
// to be written is also taken from the other cores, or the store would wait for that.
template <bool kToWrite = false>
inline void fetch(Region region) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(region.start);
  for (uintptr_t line = start & ~uintptr_t{63}; line < start + region.bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(line), kToWrite, 2);
    asm volatile("");  // GCC deletes a loop of nothing but prefetches
  }
}

// For each thread, what it will read first in a later phase.
using PrefetchPlan = std::vector<std::vector<Region>>;

// Works through one thread's part of a plan, a little at a time.
class Prefetcher {
 public:
  // Returns false if nothing was left to fetch.
  bool advance(const PrefetchPlan* plan, int thread) {
    if (plan != plan_) plan_ = plan, index_ = offset_ = 0;
    if (!plan || index_ == (*plan)[thread].size()) return false;
    const Region& region = (*plan)[thread][index_];
    const size_t left = region.bytes - offset_;
    fetch({static_cast<const char*>(region.start) + offset_, left < kStep ? left : kStep});
    if (left > kStep) offset_ += kStep;
    else ++index_, offset_ = 0;
    return true;
  }

 private:
  static constexpr size_t kStep = 1024;
  const PrefetchPlan* plan_ = nullptr;
  size_t index_ = 0, offset_ = 0;
};

}  // namespace qiln
