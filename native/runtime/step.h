// What an op sees while it runs, and the two kinds of op.
//
// An op's constructor reads its fields by name and checks them against the program so far.
#pragma once

#include <typeindex>
#include <unordered_map>

#include "runtime/kv_cache.h"
#include "runtime/projector.h"

namespace qiln {

struct Step {
  const Kernels& kernels;
  const Program& program;
  ThreadPool& pool;
  KvCache& cache;
  Projector& projector;
  std::vector<Chunk> chunks{};
  std::vector<Row> rows{};
  std::vector<Buffer> buffers{}, angles{};  // an angle row is the cosines, then the sines
  std::vector<Buffer> side_outputs{};       // the caller's arrays
  std::unordered_map<std::type_index, std::shared_ptr<void>> workspaces{};

  float* row(int buffer, size_t index) const { return buffers[buffer].row(index); }

  // Working memory that the ops of one kind share, and that is kept from step to step.
  template <class T>
  T& workspace() {
    std::shared_ptr<void>& kept = workspaces[typeid(T)];
    if (!kept) kept.reset(new T{*this});
    return *static_cast<T*>(kept.get());
  }
};

// Any thread takes a row through a run of these at once, while it is in cache.
struct RowOp {
  virtual ~RowOp() = default;
  virtual void apply(const Step& step, size_t row) const = 0;
  // If it only takes each value of `from` through one rising function to `to`: up to what size of
  // value that rises steeply enough to tell values apart. Otherwise 0.
  virtual float rising_reach(int /* from */, int /* to */) const { return 0; }
};

// Needs whole rows from every thread before it starts, and shares its own work out.
struct WideOp {
  virtual ~WideOp() = default;
  virtual const char* label() const = 0;  // in a profile
  virtual void run(Step& step) const = 0;
};

template <class Op>
void add_op(Program& program, const Field& fields) {
  program.append(std::make_shared<const Op>(program, fields));
}

// One table for each file of ops/.
extern const OpKinds kRowOps, kAttentionOps, kExpertOps, kRecurrentOps, kSelectionOps;
extern const OpKinds kSourceOps, kLatentOps;
extern const OpKinds kConvolutionOps, kRelativeAttentionOps;
extern const OpKinds kIndexerOps, kStreamOps;

}  // namespace qiln
