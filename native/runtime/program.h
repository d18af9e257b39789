// The step program: what one step does, in order, over numbered buffers.
// `add` checks each op against the shapes so far, so a finished program stays in bounds.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/field.h"

namespace qiln {

// How activations are quantised to meet a packed matrix.
struct InputForm {
  Operands operands;
  std::vector<float> column_scales;  // if any, the stored weights were divided by them

  bool operator==(const InputForm& other) const {
    return operands == other.operands && column_scales == other.column_scales;
  }
};

struct Matrix {
  Format format;
  int outputs, inputs;
  const uint8_t* data;
  std::optional<InputForm> form;  // a float matrix reads floats

  // Where each device keeps its groups.
  struct Slice {
    size_t first_group, end_group;
    const uint8_t* data;
  };
  std::vector<Slice> slices;

  size_t groups() const { return steps_in(outputs, kGroup); }
  size_t bytes() const { return groups() * group_bytes(format, inputs); }
  const uint8_t* group(size_t index) const;
  void read_row(const Kernels& kernels, int output, float* out) const;
};

// An input that several projections read. It is quantised once for each form that they need.
struct SharedInput {
  int width;
  std::vector<InputForm> forms{};
};

struct Projection {
  int matrix;
  size_t form;  // among those of its input, if the matrix is packed
  int site;     // the adapters' name for it
  std::vector<float> bias;
};

// out = first(x), or kind(first(x)), or kind(first(x)) * second(x).
struct Branch {
  int out;
  Projection first;
  std::optional<Activation> kind;
  std::optional<Projection> second;
};

struct Project {
  int x;
  SharedInput input;
  std::vector<Branch> branches;
};

struct RowOp;
struct WideOp;

// Row ops, and then at most one op that needs whole rows.
struct Stage {
  std::vector<std::shared_ptr<const RowOp>> row_ops;
  std::optional<Project> project;
  std::shared_ptr<const WideOp> op;
};

struct Rotation {
  std::vector<float> frequencies;
  float scale;
};
struct Site {
  int inputs, outputs;
  bool embedding;
};
struct KvLayer {
  int heads, head_dim;
};

class Program;
using OpKinds = std::map<std::string, void (*)(Program&, const Field&)>;

class Program {
 public:
  Program(const uint8_t* weights, size_t size) : weights_(weights), weights_size_(size) {}

  // Besides the ops: "Matrix", "Buffer" and "Rotation", which are numbered as they are added.
  static const OpKinds& kinds();
  void add(const std::string& kind, const Field& fields);
  void finish(int logits_buffer);

  // For the ops' constructors.
  const Matrix& matrix_at(int index) const;
  std::vector<float> floats(const Field& owner, const char* key) const;  // empty if left out
  int read(int buffer) const;                                            // gives its width
  int write(const Field& owner, int width);                              // gives its "out"
  void select(const std::vector<int>& buffers);
  void claim_site(int site, Site shape);
  Branch branch(SharedInput& input, const Field& first, const Field* kind, const Field* second);
  int outputs(const Branch& branch) const { return matrices[branch.first.matrix].outputs; }
  size_t bytes(const Branch& branch) const;
  void append(std::shared_ptr<const RowOp> op) { stages.back().row_ops.push_back(std::move(op)); }
  void append(std::shared_ptr<const WideOp> op) { stages.back().op = op, stages.emplace_back(); }

  std::vector<Matrix> matrices;
  std::vector<int> widths;  // by buffer
  std::vector<Rotation> rotations;
  std::vector<Site> sites;
  std::vector<KvLayer> kv_layers;
  std::vector<Stage> stages{1};
  int logits = -1;  // the buffer that is the caller's array
  int vocabulary = 0, max_positions = 1 << 24;
  size_t bytes_per_token = 0;  // of the weights that decoding multiplies
  bool selected = false;       // only the rows that want logits are left

 private:
  void add_matrix(const Field& fields);
  void add_buffer(const Field& fields);
  void add_rotation(const Field& fields);
  void add_project(const Field& fields);
  Projection projection(SharedInput& input, const Field& fields);

  const uint8_t* weights_;
  size_t weights_size_;
  std::vector<bool> written_, used_for_all_rows_;
};

}  // namespace qiln
