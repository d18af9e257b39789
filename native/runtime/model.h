// A program, its KV cache and its threads: one call runs one ragged step.
#pragma once

#include <map>
#include <string>

#include "runtime/step.h"

namespace qiln {

class Model {
 public:
  Model(const Kernels& kernels, Program program, std::vector<Device> devices, bool crowded,
        KvFormat kv, int pages, int state_slots = 0);

  const Kernels& kernels() const { return kernels_; }
  const std::shared_ptr<Program>& program() const { return program_; }
  KvCache& cache() { return cache_; }
  bool forked() const { return pool_.forked(); }
  std::vector<size_t> device_bytes() const;

  // Later steps leave the result's other groups as they find them. None means all.
  void set_shortlist(std::vector<int32_t> groups);

  void set_reading(Reading reading);

  // Checks the chunks, and returns how many rows of output they want.
  size_t check(const std::vector<Chunk>& chunks) const;
  // Each output has that many rows, and the result's hold whole groups. Returns each chunk's
  // `first_non_finite`.
  std::vector<int> step(std::vector<Chunk> chunks, Buffer result,
                        std::vector<Buffer> side_outputs = {});

  // Seconds by kind of op, while profiling is on.
  std::optional<std::map<std::string, double>> profile;

 private:
  void place_slices();
  void plan_prefetches();
  std::optional<ProjectionInput> input_of(size_t stage);
  void check_inputs(const Chunk& chunk) const;
  void check_source(const Chunk& chunk) const;
  void lay_out_rows();
  void compute_angles(size_t row);
  void run_row_ops(const Stage& stage, const ProjectionInput* input);

  const Kernels& kernels_;
  std::shared_ptr<Program> program_;
  std::vector<PrefetchPlan> plans_;  // by stage; empty unless it projects
  std::vector<const PrefetchPlan*> next_plans_;
  ThreadPool pool_;
  KvCache cache_;
  Projector projector_;
  Step step_;
  std::vector<Memory> device_weights_, buffer_memory_, angle_memory_;
  Memory blocks_[2];  // a stage can fill the next one's blocks while it reads its own
};

}  // namespace qiln
