// A program, its KV cache and its threads: one call runs one ragged step.
#pragma once

#include <map>
#include <string>

#include "runtime/attender.h"
#include "runtime/mixer.h"

namespace qiln {

class Model {
 public:
  Model(const Kernels& kernels, Program program, std::vector<Device> devices, bool crowded,
        KvFormat kv, int pages);

  const Kernels& kernels() const { return kernels_; }
  const std::shared_ptr<Program>& program() const { return program_; }
  KvCache& cache() { return cache_; }
  bool forked() const { return pool_.forked(); }
  std::vector<size_t> device_bytes() const;

  // Checks the chunks, and returns how many rows of logits they want.
  size_t check(const std::vector<Chunk>& chunks) const;
  // `logits` has that many rows, of at least whole groups each.
  void step(std::vector<Chunk> chunks, Buffer logits);

  // Seconds by kind of op, while profiling is on.
  std::optional<std::map<std::string, double>> profile;

 private:
  void place_slices();
  void plan_previews();
  std::optional<ProjectionInput> input_of(size_t stage);
  void lay_out_rows(std::vector<Chunk>& chunks);
  void compute_angles(size_t row);
  void run_row_ops(const Stage& stage, const ProjectionInput* input);
  void apply(const Embed& op, size_t row);
  void apply(const AddPositions& op, size_t row);
  void apply(const Norm& op, size_t row);
  void apply(const Rope& op, size_t row);
  void apply(const Activate& op, size_t row);
  void apply(const AddResidual& op, size_t row);
  void apply(const Adjust& op, size_t row);
  void select(const SelectRows& op, const std::vector<Chunk>& chunks);

  const Kernels& kernels_;
  std::shared_ptr<Program> program_;
  std::vector<Preview> previews_;  // by stage; empty unless it projects
  std::vector<const Preview*> next_previews_;
  Pool pool_;
  KvCache cache_;
  Projector projector_;
  Attender attender_;
  Mixer mixer_;
  std::vector<Memory> device_weights_, buffer_memory_, angle_memory_;
  Memory blocks_[2], selected_;  // a stage can fill the next one's blocks while it reads its own
  std::vector<Row> rows_;
  std::vector<Buffer> buffers_, angles_;  // an angle row is the cosines, then the sines
};

}  // namespace qiln
