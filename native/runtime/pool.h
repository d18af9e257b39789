// The thread pool. The caller is thread 0.
//
// A phase ends when its tasks are done, not when every thread has turned up, so a thread that the
// system has put aside delays nobody unless it holds a task. Each thread starts with a contiguous
// share, which keeps its reads sequential, and then takes from the far end of its neighbours'.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/prefetch.h"

namespace qiln {

// Threads that work on the same memory. Tasks never move between devices.
struct Device {
  int threads;
  std::vector<int> cpus;  // to pin them to; empty leaves them free
};

class ThreadPool {
 public:
  // `crowded`: there are more threads than processors, so waiting threads must not spin.
  ThreadPool(std::vector<Device> devices, bool crowded);
  ~ThreadPool();

  int threads() const { return static_cast<int>(device_of_.size()); }
  int devices() const { return static_cast<int>(devices_.size()); }
  bool forked() const;

  // Where a device's part of `count` items begins, in proportion to its threads.
  size_t share_start(int device, size_t count) const {
    return count * first_thread_[device] / threads();
  }

  // The first of its device's `count` tasks that a thread takes.
  uint32_t first_task(int thread, uint64_t count) const { return share_of(thread, count); }
  int device_of(int thread) const { return device_of_[thread]; }

  // What threads should fetch when they run out of tasks. It must outlive the pool.
  void prefetch(const PrefetchPlan* upcoming) { upcoming_ = upcoming; }

  // Runs task(device, index, thread) for each index below counts[device]. Tasks must not throw.
  template <class Task>
  void run_on_devices(const std::vector<uint32_t>& counts, const Task& task) {
    launch(counts, &task, [](const void* closure, int device, uint32_t index, int thread) {
      (*static_cast<const Task*>(closure))(device, index, thread);
    });
  }

  // Runs task(index, thread) for each index below `count`, wherever there is a thread.
  template <class Task>
  void run(size_t count, const Task& task) {
    if (count == 1) return task(size_t{0}, 0);
    for (int d = 0; d < devices(); ++d)
      even_counts_[d] = share_start(d + 1, count) - share_start(d, count);
    run_on_devices(even_counts_, [&](int device, uint32_t index, int thread) {
      task(share_start(device, count) + index, thread);
    });
  }

  // Made around a run of phases. While it lives, the caller runs on the first device's processors.
  class Visit {
   public:
    explicit Visit(const ThreadPool& pool);
    ~Visit();

   private:
    std::vector<unsigned long> home_;
  };

 private:
  using Call = void (*)(const void*, int, uint32_t, int);
  struct alignas(64) Share {
    std::atomic<uint64_t> span{0};  // the next task in the low half, the end in the high half
  };
  // A forked child has none of these threads, and must not wait for them or their locks.
  struct Workers {
    std::vector<std::thread> threads;
    std::mutex mutex;
    std::condition_variable wake;
  };

  uint64_t share_of(int thread, uint64_t count) const;
  void launch(const std::vector<uint32_t>& counts, const void* closure, Call call);
  void drain(int thread);
  void serve(int thread);
  void stop();

  std::vector<Device> devices_;
  std::vector<int> first_thread_, device_of_;
  std::vector<uint32_t> even_counts_;
  std::unique_ptr<Share[]> shares_;
  std::unique_ptr<Workers> workers_;
  int spins_, process_;

  alignas(64) const PrefetchPlan* upcoming_ = nullptr;  // the caller's own
  Prefetcher prefetcher_;

  alignas(64) std::atomic<uint32_t> phase_{0};
  const void* closure_ = nullptr;
  Call call_ = nullptr;
  std::atomic<const PrefetchPlan*> plan_{nullptr};
  std::atomic<bool> stopping_{false};
  std::atomic<int> sleepers_{0};
  alignas(64) std::atomic<uint32_t> unfinished_{0};
};

}  // namespace qiln
