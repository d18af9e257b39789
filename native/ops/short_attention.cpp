// Two-way attention in 16-bit integers, and how one layer's is shared out across the pool.
#include <algorithm>

#include "ops/attention.h"

namespace qiln {
namespace {

class ShortAttender {
 public:
  explicit ShortAttender(Step&) {}

  void run(const Attention& op, Step& step);

 private:
  // Neighbouring tokens of a chunk, in one head, and where their keys' ranges begin.
  struct Task {
    int head, first_row, rows, length;
    size_t range;
  };

  AttentionRows rows_;
  std::vector<Task> key_tasks_, query_tasks_;
  Memory ranges_, scratch_;
};

// A head's tasks follow each other, so its keys and values stay in a thread's cache.
void ShortAttender::run(const Attention& op, Step& step) {
  const int dim = op.head_dim, shared = op.heads / op.kv_heads;
  key_tasks_.clear(), query_tasks_.clear();
  for (const Chunk& chunk : rows_.chunks_for(op, step))
    for (int head = 0, length = chunk.tokens.size(); head < op.kv_heads; ++head) {
      const auto cut = [&](std::vector<Task>& tasks, int head, int size, size_t range) {
        for (int first = 0; first < length; first += size)
          tasks.push_back(
              {head, chunk.first_row + first, std::min(size, length - first), length, range});
      };
      const size_t range = key_tasks_.size();
      cut(key_tasks_, head, kRange, range);
      for (int i = 0; i < shared; ++i) cut(query_tasks_, head * shared + i, kMaxQueryRows, range);
    }
  const size_t floats = short_range_floats(dim);
  float* ranges = ranges_.reserve<float>(key_tasks_.size() * floats);
  float* scratch = scratch_.reserve<float>(step.pool.threads() * short_scratch_floats(dim));
  // Rows lie too far apart for the processor to look ahead.
  const auto find_rows = [&](int buffer, const Task& task, float** rows) {
    for (int i = 0; i < task.rows; ++i)
      rows[i] = rows_.row(buffer, task.first_row + i) + task.head * dim,
      fetch({rows[i], sizeof(float) * dim});
  };
  step.pool.run(key_tasks_.size(), [&](size_t index, int) {
    const Task& task = key_tasks_[index];
    float *keys[kRange], *values[kRange];
    find_rows(op.k, task, keys), find_rows(op.v, task, values);
    step.kernels.store_shorts_range(keys, values, task.rows, dim, ranges + index * floats);
  });
  step.pool.run(query_tasks_.size(), [&](size_t index, int thread) {
    const Task& task = query_tasks_[index];
    float *queries[kMaxQueryRows], *out[kMaxQueryRows];
    find_rows(op.q, task, queries), find_rows(op.out, task, out);
    step.kernels.attend_shorts({queries, out, task.rows, dim, op.scale,
                                ranges + task.range * floats, task.length,
                                scratch + thread * short_scratch_floats(dim)});
  });
}

}  // namespace

void attend_in_shorts(const Attention& op, Step& step) {
  step.workspace<ShortAttender>().run(op, step);
}

}  // namespace qiln
