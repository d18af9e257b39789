// Runs matrix products, with their biases, adapters and activations, across the pool.
#pragma once

#include "runtime/pool.h"
#include "runtime/rows.h"

namespace qiln {

// Rows that one or more branches read, as floats and (for quantised weights) as integer blocks.
struct ProjectionInput {
  Buffer x;
  const Row* rows;
  int count;
  const SharedInput* shared;
  uint8_t* blocks;  // all the rows in the first form, then all in the next

  static size_t bytes_needed(const Kernels& kernels, const SharedInput& shared, size_t rows);
  uint8_t* band(const Kernels& kernels, size_t form, int first_row) const;
  void quantize(const Kernels& kernels, int row) const;
  // One block of `rows` rows, given as [rows][kBlock]. The rows must be one band's.
  void quantize_block(const Kernels& kernels, const float* values, size_t block, int first_row,
                      int rows) const;
};

// The groups of one task. A slice is cut into runs of `step` groups, and a task takes one group
// from each, so that a thread which works through its tasks reads that many long streams.
struct TaskGroups {
  size_t start, step, end;        // the slice has `step` tasks
  const int32_t* list = nullptr;  // if given, the slice is one of this list of groups

  static TaskGroups first(const Matrix::Slice& slice, int streams) {
    return {slice.first_group, steps_in(slice.end_group - slice.first_group, streams),
            slice.end_group};
  }
  TaskGroups after(size_t tasks) const { return {start + tasks, step, end, list}; }
  size_t count() const { return steps_in(end - start, step); }
  size_t operator[](size_t index) const {
    return list ? list[start + index * step] : start + index * step;
  }
};

class Projector {
 public:
  Projector(const Kernels& kernels, const Program& program, ThreadPool& pool);

  // The input must be quantised, and the arguments must last, until `run` has returned.
  // If `next` reads the result, it is quantised here, while each block is still in this core's
  // cache.
  void queue(const ProjectionInput& input, const Branch& branch, Buffer out,
             const ProjectionInput* next = nullptr);
  void run();
  // Forgets what is queued, as a step that ran out of memory may have left it.
  void discard() { jobs_.clear(), runs_.clear(), hidden_size_ = 0; }

  Reading reading;
  // If not empty, the only groups of the program's result that are worked out.
  std::vector<int32_t> shortlist;
  bool is_shortlisted(const Branch& branch) const {
    return !shortlist.empty() && branch.out == program_.result;
  }
  TaskGroups first_task(const Matrix& matrix, bool shortlisted, int device, int streams) const;

  // The weights with which each thread will begin these branches, in a step of few rows.
  PrefetchPlan prefetch_plan(const std::vector<Branch>& branches) const;

 private:
  // Neighbouring rows that use one adapter, at one site.
  struct LoraRun {
    const Lora* lora;
    Buffer x;
    int first_row, rows, inputs;
    size_t hidden;  // where in hidden_ its [rows][rank] begin
  };
  struct Product {
    const Projection* projection;
    size_t first_run, end_run;
    std::vector<float> from_proxy{}, offsets{};  // the second by row, for a mean row
  };
  struct Job {
    ProjectionInput input;
    Product first, second;
    std::optional<Activation> kind;
    Buffer out;
    const ProjectionInput* next;
    bool shortlisted;
    int streams = 1;
  };
  struct Work {
    uint32_t groups;
    int rows, most_streams;
  };
  struct alignas(64) Cursor {
    const Job* job;  // the thread's last task
    size_t group;
  };

  Product plan(const ProjectionInput& input, const Projection* projection);
  void shrink();
  void adapt(const LoraRun& run, size_t group, Buffer totals) const;
  void add_outputs(const Job& job);
  int most_streams(const Projection& first, const Projection* second, int rows) const;
  int best_streams(const std::vector<Work>& works) const;  // for jobs that run together
  void compute(const Job& job, TaskGroups task, int first_row, Cursor& cursor) const;
  // Both give [task.count()][rows][kGroup]; the second adds biases and adapters.
  void multiply_base(const Job& job, const Product& product, TaskGroups task, int first_row,
                     int rows, float* totals) const;
  void multiply(const Job& job, const Product& product, TaskGroups task, int first_row, int rows,
                float* totals) const;

  const Kernels& kernels_;
  const Program& program_;
  ThreadPool& pool_;
  std::vector<Job> jobs_;
  std::vector<Work> works_;
  std::vector<Cursor> cursors_;
  std::vector<LoraRun> runs_;
  std::vector<const LoraRun*> shrink_order_;
  size_t hidden_size_ = 0;
  Memory hidden_;
  std::vector<uint32_t> task_counts_, task_ends_;  // by device; by device, then job
};

}  // namespace qiln
