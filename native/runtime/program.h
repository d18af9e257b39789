// The step program: what one step does, in order, over numbered buffers.
// `add` checks each op against the shapes so far, so a finished program stays in bounds.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "kv_formats.h"
#include "runtime/matrix.h"

namespace qiln {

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
  std::vector<int> axes{};  // by frequency: which of a token's rotary positions it turns by
  int shift = 0;            // added to each position
};
struct Site {
  int inputs, outputs;
  bool embedding;
  int matrix = -1;  // DoRA takes the norms of its rows
  std::vector<float> bias{};
  bool norm = false;  // it has no matrix, only a gain and a bias
};
struct KvLayer {
  int heads, head_dim, window;
  int rotary = 0;  // if any, it is latent: one row of `head_dim` columns, and so many rotated ones
};

class Program;
using OpKinds = std::map<std::string, void (*)(Program&, const Field&)>;

class Program {
 public:
  Program(const uint8_t* weights, size_t size) : weights_{weights, size} {}

  // Besides the ops: "Matrix", "Buffer" and "Rotation", which are numbered as they are added.
  static const OpKinds& kinds();
  void add(const std::string& kind, const Field& fields);
  void finish(int result_buffer);
  int output_width() const { return widths[result]; }
  size_t source_page_bytes(KvFormat format, size_t layers) const;  // of the first `layers`

  // For the ops' constructors.
  const Matrix& matrix_at(int index) const;
  std::vector<float> floats(const Field& owner, const char* key) const {
    return weights_.floats(owner, key);
  }
  int read(int buffer) const;                // gives its width
  int write(const Field& owner, int width);  // gives its "out"
  void select(const std::vector<int>& buffers);
  void give_states(int buffer);
  int read_unmerged(int buffer, int count);             // selects the rows, the first time
  size_t add_state(const Field& owner, size_t floats);  // gives its place in a slot
  void claim_site(int site, Site shape);
  Branch branch(SharedInput& input, const Field& first, const Field* kind, const Field* second);
  int outputs(const Branch& branch) const { return matrices[branch.first.matrix].outputs; }
  size_t bytes(const Branch& branch) const;
  void append(std::shared_ptr<const RowOp> op) { stages.back().row_ops.push_back(std::move(op)); }
  void append(std::shared_ptr<const WideOp> op) { stages.back().op = op, stages.emplace_back(); }

  std::vector<Matrix> matrices;
  std::vector<bool> multiplied;  // by matrix; the others are only looked up
  std::vector<int> widths;       // by buffer
  std::vector<Rotation> rotations;
  std::vector<Site> sites;
  std::vector<KvLayer> kv_layers, source_layers;
  std::vector<Stage> stages{1};
  int result = -1;                // the buffer that is the caller's array
  std::vector<int> side_outputs;  // the width of each further output
  int row_width = 0;              // of the rows that a caller may give; 0 if it takes none
  int state_width = 0;            // of the head's input, if a caller may have that
  int rotary_axes = 1, table_taps = 0, table_size = 0;
  int merge = 1;        // tokens for each row of output
  int64_t skipped = 0;  // tokens of each chunk that leave the step, and give no row
  int vocabulary = 0, max_positions = 1 << 24;
  size_t bytes_per_token = 0;  // of the weights that decoding multiplies
  size_t state_floats = 0;
  bool whole_inputs = false;   // each chunk is a whole text, and no KV outlives its layer
  bool writes_source = false;  // it is an encoder; a decoder only reads its `source_layers`
  int aligned_length = 0;      // of a source, if the weights of some heads are an output
  bool one_row = false;        // each chunk gives exactly one row
  bool selected = false;       // only the wanted rows are left

 private:
  void add_buffer(const Field& fields);
  void add_rotation(const Field& fields);
  void add_project(const Field& fields);
  Projection projection(SharedInput& input, const Field& fields);

  Weights weights_;
  std::vector<bool> written_, used_for_all_rows_, unmerged_;
};

}  // namespace qiln
