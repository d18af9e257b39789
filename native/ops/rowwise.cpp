// The ops that look at one token at a time, and the one that drops tokens.
#include <algorithm>

#include "runtime/step.h"

namespace qiln {
namespace {

struct Embed : RowOp {
  int out, matrix, site;
  float scale;

  Embed(Program& p, const Field& f)
      : matrix(f.get<int>("matrix")), site(f.get<int>("site")), scale(f.get("scale", 1.0f)) {
    const Matrix& table = p.matrix_at(matrix);
    require(p.stages.size() == 1 && p.stages[0].row_ops.empty(),
            "a program looks its tokens up once, at the start");
    p.vocabulary = table.outputs;
    p.claim_site(site, {table.outputs, table.inputs, true});
    out = p.write(f, table.inputs);
  }

  void apply(const Step& s, size_t row) const override {
    float* to = s.row(out, row);
    const Row& token = s.rows[row];
    s.program.matrices[matrix].read_row(s.kernels, token.token, to);
    if (token.adapter) token.adapter->add_to_embedding(s.kernels, site, token.token, to);
    if (scale != 1) s.kernels.adjust(to, scale, -INFINITY, INFINITY, 0, s.program.widths[out], to);
  }
};

// An op whose output is as wide as its input, `x`. It calls `finish` after reading its other
// inputs.
struct SameWidth : RowOp {
  int x, width, out = 0;

  SameWidth(Program& p, const Field& f) : x(f.get<int>("x")), width(p.read(x)) {}
  void finish(Program& p, const Field& f) { out = p.write(f, width); }
};

struct AddPositions : SameWidth {
  int matrix, offset;

  AddPositions(Program& p, const Field& f)
      : SameWidth(p, f), matrix(f.get<int>("matrix")), offset(f.get("offset", 0)) {
    const Matrix& table = p.matrix_at(matrix);
    finish(p, f);
    require(width == table.inputs && within(offset, 0, table.outputs - 1) && out != x,
            "a position table does not fit");
    p.max_positions = std::min(p.max_positions, table.outputs - offset);
  }

  void apply(const Step& s, size_t row) const override {
    float* to = s.row(out, row);
    s.program.matrices[matrix].read_row(s.kernels, s.rows[row].position + offset, to);
    s.kernels.add_scaled(s.row(x, row), to, 1, width, to);
  }
};

struct Norm : SameWidth {
  std::vector<float> gain, bias;
  NormWeights norm;

  Norm(Program& p, const Field& f)
      : SameWidth(p, f), gain(p.floats(f, "gain")), bias(p.floats(f, "bias")) {
    require(!gain.empty() && width % gain.size() == 0, "a norm does not fit its input");
    require(bias.empty() || bias.size() == gain.size(), "a norm's bias does not fit");
    norm = {gain.data(), bias.empty() ? nullptr : bias.data(), int(gain.size()),
            f.get<float>("eps"), f.get<bool>("centered")};
    finish(p, f);
  }

  void apply(const Step& s, size_t row) const override {
    for (int first = 0; first < width; first += norm.size)
      s.kernels.normalize(norm, s.row(x, row) + first, s.row(out, row) + first);
  }
};

struct Rope : SameWidth {
  int rotation, head_dim, pairs;
  bool interleaved;

  Rope(Program& p, const Field& f)
      : SameWidth(p, f),
        rotation(f.get<int>("rotation")),
        head_dim(f.get<int>("head_dim")),
        interleaved(f.get("interleaved", false)) {
    require(size_t(rotation) < p.rotations.size() && !p.selected,
            "an op names an unknown rotation");
    pairs = p.rotations[rotation].frequencies.size();
    require(2 * pairs <= head_dim && width % head_dim == 0, "a rotation does not fit its heads");
    finish(p, f);
  }

  void apply(const Step& s, size_t row) const override {
    const float* angles = s.angles[rotation].row(row);
    s.kernels.rotate(s.row(x, row), angles, angles + pairs, pairs, interleaved, width / head_dim,
                     head_dim, s.row(out, row));
  }
};

struct Activate : SameWidth {
  Activation kind;
  int factor;

  Activate(Program& p, const Field& f)
      : SameWidth(p, f), kind(f.get<Activation>("kind")), factor(f.get("factor", -1)) {
    require(!f.find("factor") || p.read(factor) == width, "a gate does not fit its factor");
    finish(p, f);
  }

  void apply(const Step& s, size_t row) const override {
    s.kernels.activate(kind, s.row(x, row), factor < 0 ? nullptr : s.row(factor, row), width,
                       s.row(out, row));
  }
};

struct AddResidual : SameWidth {
  int branch;
  float scale;

  AddResidual(Program& p, const Field& f)
      : SameWidth(p, f), branch(f.get<int>("branch")), scale(f.get("scale", 1.0f)) {
    require(p.read(branch) == width, "a branch does not fit its residual");
    finish(p, f);
  }

  void apply(const Step& s, size_t row) const override {
    s.kernels.add_scaled(s.row(x, row), s.row(branch, row), scale, width, s.row(out, row));
  }
};

struct Adjust : SameWidth {
  float scale, cap;
  std::vector<float> bounds{-INFINITY, INFINITY};

  Adjust(Program& p, const Field& f)
      : SameWidth(p, f), scale(f.get("scale", 1.0f)), cap(f.get("soft_cap", 0.0f)) {
    if (f.find("bounds")) bounds = p.floats(f, "bounds");
    require(bounds.size() == 2, "bounds are a low and a high one");
    finish(p, f);
  }

  void apply(const Step& s, size_t row) const override {
    s.kernels.adjust(s.row(x, row), scale, bounds[0], bounds[1], cap, width, s.row(out, row));
  }
};

// From here on, only the rows that want logits go on, in the caller's order, in these buffers.
struct SelectRows : WideOp {
  struct Workspace {
    Step& step;
    Memory kept{};
  };
  std::vector<int> buffers;

  SelectRows(Program& p, const Field& f) {
    for (const Field& buffer : f.at("buffers").items()) buffers.push_back(buffer.as<int>());
    p.select(buffers);
  }

  const char* label() const override { return "row ops"; }

  void run(Step& s) const override {
    std::vector<size_t> wanted;
    std::vector<Row> rows;
    for (const Chunk& chunk : s.chunks)
      for (size_t token = chunk.tokens.size() - chunk.logits; token < chunk.tokens.size(); ++token)
        wanted.push_back(chunk.first_row + token), rows.push_back(s.rows[wanted.back()]);
    s.rows = std::move(rows);
    for (int buffer : buffers) {
      const int width = s.program.widths[buffer];
      const Buffer kept = reserve_rows(s.workspace<Workspace>().kept, wanted.size(), width);
      for (size_t row = 0; row < wanted.size(); ++row)
        std::copy_n(s.row(buffer, wanted[row]), width, kept.row(row));
      std::copy_n(kept.data, wanted.size() * kept.stride, s.row(buffer, 0));
    }
  }
};

}  // namespace

const OpKinds kRowOps = {
    {"Embed", add_op<Embed>},       {"AddPositions", add_op<AddPositions>},
    {"Norm", add_op<Norm>},         {"Rope", add_op<Rope>},
    {"Activate", add_op<Activate>}, {"AddResidual", add_op<AddResidual>},
    {"Adjust", add_op<Adjust>},     {"SelectRows", add_op<SelectRows>},
};

}  // namespace qiln
