// The step program: what one step does, in order, over numbered buffers.
// Each `add` checks its op against the shapes so far, so a finished program stays in bounds.
#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "kernels/kernels.h"

namespace qiln {

struct Matrix {
  Format format;
  int outputs, inputs;
  const uint8_t* data;
  // With column scales, the stored weights are multiplied by 1 / column_scales.
  std::vector<float> column_scales;
  int terms;  // bytes per activation: 2 for the sensitive head

  // Where each device keeps its groups.
  struct Slice {
    size_t first_group, end_group;
    const uint8_t* data;
  };
  std::vector<Slice> slices;

  Operands operands() const { return operands_of(format, terms); }
  size_t groups() const { return steps_in(outputs, kGroup); }
  size_t bytes() const { return groups() * group_bytes(format, inputs); }
  const uint8_t* group(size_t index) const;
  void read_row(int output, float* out) const;
};

struct Projection {
  int matrix;
  int site;  // the adapters' name for it
  std::vector<float> bias;
};

// out = first(x), or kind(first(x)), or kind(first(x)) * second(x).
struct Branch {
  int out;
  Projection first;
  std::optional<Activation> kind;
  std::optional<Projection> second;
};

// Row ops.
struct Embed {
  int out, matrix, site;
  float scale;
};
struct AddPositions {
  int out, x, matrix, offset;
};
struct Norm {
  int out, x;
  std::vector<float> gain, bias;
  float eps;
  bool centered;
};
struct Rope {
  int out, x, rotation, head_dim;
  bool interleaved;
};
struct Activate {
  int out, x;
  Activation kind;
  std::optional<int> factor;
};
struct AddResidual {
  int out, x, branch;
  float scale;
};
struct Adjust {
  int out, x;
  float scale, low, high, cap;
};
using RowOp = std::variant<Embed, AddPositions, Norm, Rope, Activate, AddResidual, Adjust>;

// Ops that need whole rows from every thread before they start.
struct Project {
  int x;
  std::vector<Branch> branches;
};
struct Attention {
  int out, q, k, v, heads, kv_heads, head_dim;
  float scale;
  ScoreRules rules;
  std::vector<float> slopes;
  int layer = 0;
};
struct Expert {
  Branch hidden, down;
};  // their `out` means nothing
struct Experts {
  int out, x, scores;
  std::vector<Expert> experts;
  int top_k;
  bool renormalize;
};
struct SelectRows {
  std::vector<int> buffers;
};
using WideOp = std::variant<std::monostate, Project, Attention, Experts, SelectRows>;

// Row ops take a row through all of them at once, while it is in cache.
struct Stage {
  std::vector<RowOp> row_ops;
  WideOp op;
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

class Program {
 public:
  Program(const uint8_t* weights, size_t size) : weights_(weights), weights_size_(size) {}

  void add_matrix(size_t offset, Format format, int outputs, int inputs,
                  std::vector<float> column_scales, int terms);
  void add_buffer(int width);
  void add_rotation(Rotation rotation);
  void add(Embed op);
  void add(AddPositions op);
  void add(Norm op);
  void add(Rope op);
  void add(Activate op);
  void add(AddResidual op);
  void add(Adjust op);
  void add(Project op);
  void add(Attention op);
  void add(Experts op);
  void add(SelectRows op);
  void finish(int logits_buffer);

  std::vector<Matrix> matrices;
  std::vector<int> widths;  // by buffer
  std::vector<Rotation> rotations;
  std::vector<Site> sites;
  std::vector<KvLayer> kv_layers;
  std::vector<Stage> stages{1};
  int logits = -1;  // the buffer that is the caller's array
  int vocabulary = 0, max_positions = 1 << 24;

 private:
  const Matrix& matrix_at(int index) const;
  int read(int buffer) const;  // gives its width
  void write(int buffer, int width);
  void claim_site(int site, Site shape);
  int check(Projection& projection, int inputs);  // these give the output's width
  int check(Branch& branch, int inputs);
  void append(RowOp op) { stages.back().row_ops.push_back(std::move(op)); }
  void close_stage(WideOp op);

  const uint8_t* weights_;
  size_t weights_size_;
  std::vector<bool> written_, used_for_all_rows_;
  bool selected_ = false;
};

}  // namespace qiln
