// The ops that look at one token at a time.
#include <algorithm>
#include <functional>

#include "runtime/step.h"

namespace qiln {
namespace {

struct Embed : RowOp {
  int out, matrix, site, masked_token;
  float scale;

  Embed(Program& p, const Field& f)
      : matrix(f.get<int>("matrix")), site(f.get<int>("site")), scale(f.get("scale", 1.0f)) {
    const Matrix& table = p.matrix_at(matrix);
    require(p.vocabulary || !p.row_width, "rows have taken the tokens' place");
    if (!p.vocabulary) p.vocabulary = table.outputs;
    require(table.outputs == p.vocabulary, "a table does not cover the vocabulary");
    masked_token = f.get("masked_token", -1);
    require(within(masked_token, -1, table.outputs - 1), "a token is not in the table");
    p.claim_site(site, {table.outputs, table.inputs, true, matrix});
    out = p.write(f, table.inputs);
  }

  void apply(const Step& s, size_t row) const override {
    float* to = s.row(out, row);
    const Row& own = s.rows[row];
    const std::vector<int32_t>& mask = own.chunk->row_mask;
    const bool masked = masked_token >= 0 && !mask.empty() && mask[own.index];
    const int token = masked ? masked_token : own.token;
    if (token < s.program.vocabulary)  // else it is one that the adapter adds
      s.program.matrices[matrix].read_row(s.kernels, token, to);
    if (own.adapter) own.adapter->add_to_embedding(s.kernels, site, token, to);
    if (scale != 1) s.kernels.adjust(to, scale, -INFINITY, INFINITY, 0, s.program.widths[out], to);
  }
};

struct TakeRows : RowOp {
  int x, width, part, out;

  TakeRows(Program& p, const Field& f)
      : x(f.get("x", -1)), width(f.get<int>("size")), part(f.get("part", 0)) {
    require(f.find("x") ? p.vocabulary && p.read(x) == width : !p.vocabulary,
            "rows do not fit the tokens beside them");
    out = p.write(f, width);
    require(p.row_width == int64_t{part} * width && p.row_width <= kMaxWidth && (x >= 0 || !part),
            "the parts of rows are not taken once each, in order");
    p.row_width += width;
    p.whole_inputs |= !f.get("in_chunks", x >= 0);
  }

  void apply(const Step& s, size_t row) const override {
    const Chunk& chunk = *s.rows[row].chunk;
    const size_t index = s.rows[row].index;
    float* to = s.row(out, row);
    if (chunk.rows && (chunk.row_mask.empty() || chunk.row_mask[index])) {
      const float* given = chunk.rows + index * s.program.row_width + part * width;
      if (part) std::transform(given, given + width, s.row(x, row), to, std::plus<float>());
      else std::copy_n(given, width, to);
    } else if (x != out) {
      std::copy_n(s.row(x, row), width, to);
    }
  }
};

struct JoinColumns : RowOp {
  int x, y, out;

  JoinColumns(Program& p, const Field& f)
      : x(f.get<int>("x")), y(f.get<int>("y")), out(p.write(f, p.read(x) + p.read(y))) {}

  void apply(const Step& s, size_t row) const override {
    float* rest = std::copy_n(s.row(x, row), s.program.widths[x], s.row(out, row));
    std::copy_n(s.row(y, row), s.program.widths[y], rest);
  }
};

struct SideOutput : RowOp {
  int x, index;

  SideOutput(Program& p, const Field& f) : x(f.get<int>("x")), index(p.side_outputs.size()) {
    require(p.selected, "an output comes before the rows were selected");
    p.side_outputs.push_back(p.read(x));
  }

  void apply(const Step& s, size_t row) const override {
    std::copy_n(s.row(x, row), s.program.widths[x], s.side_outputs[index].row(row));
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

struct AddTableRows : SameWidth {
  int matrix, taps;

  AddTableRows(Program& p, const Field& f)
      : SameWidth(p, f), matrix(f.get<int>("matrix")), taps(f.get<int>("taps")) {
    const Matrix& table = p.matrix_at(matrix);
    require(width == table.inputs && within(taps, 1, 4096) && !p.table_taps,
            "a position table does not fit");
    p.table_taps = taps, p.table_size = table.outputs;
    finish(p, f);
  }

  void apply(const Step& s, size_t row) const override {
    const Chunk& chunk = *s.rows[row].chunk;
    const size_t first = size_t(s.rows[row].index) * taps;
    std::vector<float> looked_up(round_up(width, kGroup));
    float* to = s.row(out, row);
    if (x != out) std::copy_n(s.row(x, row), width, to);
    for (size_t tap = first; tap < first + taps; ++tap) {
      if (chunk.table_weights[tap] == 0) continue;
      s.program.matrices[matrix].read_row(s.kernels, chunk.table_rows[tap], looked_up.data());
      s.kernels.add_scaled(to, looked_up.data(), chunk.table_weights[tap], width, to);
    }
  }
};

struct Norm : SameWidth {
  std::vector<float> gain, bias;
  NormWeights norm;
  int site;  // -1, the default: no adapter can replace its gain

  Norm(Program& p, const Field& f)
      : SameWidth(p, f), gain(p.floats(f, "gain")), bias(p.floats(f, "bias")) {
    require(!gain.empty() && width % gain.size() == 0, "a norm does not fit its input");
    require(bias.empty() || bias.size() == gain.size(), "a norm's bias does not fit");
    norm = {gain.data(), bias.empty() ? nullptr : bias.data(), int(gain.size()),
            f.get<float>("eps"), f.get<bool>("centered")};
    site = f.get("site", -1);
    if (f.find("site")) p.claim_site(site, {norm.size, norm.size, false, -1, {}, true});
    finish(p, f);
  }

  void apply(const Step& s, size_t row) const override {
    const Adapter* adapter = s.rows[row].adapter;
    const NormWeights used = adapter ? adapter->norm(site, norm) : norm;
    if (row == 0) fetch({used.gain, norm.size * sizeof(float)});  // while the squares are summed
    for (int first = 0; first < width; first += norm.size)
      s.kernels.normalize(used, s.row(x, row) + first, s.row(out, row) + first);
  }
};

struct Rope : SameWidth {
  int rotation, head_dim, runs, pairs;
  bool interleaved;

  Rope(Program& p, const Field& f)
      : SameWidth(p, f),
        rotation(f.get<int>("rotation")),
        head_dim(f.get<int>("head_dim")),
        runs(f.get("runs", 1)),
        interleaved(f.get("interleaved", false)) {
    require(size_t(rotation) < p.rotations.size(), "an op names an unknown rotation");
    pairs = p.rotations[rotation].frequencies.size();
    require(2 * pairs <= head_dim && width % head_dim == 0, "a rotation does not fit its heads");
    require(runs == 1 || (runs > 1 && pairs % runs == 0 && 2 * pairs == head_dim),
            "a rotation does not fit its runs");
    finish(p, f);
  }

  void apply(const Step& s, size_t row) const override {
    const float* angles = s.angles[rotation].row(row);
    if (runs == 1)
      return s.kernels.rotate(s.row(x, row), angles, angles + pairs, pairs, interleaved,
                              width / head_dim, head_dim, s.row(out, row));
    const int size = head_dim / runs;
    for (int column = 0; column < width; column += size) {
      const float* own = angles + column % head_dim / 2;
      s.kernels.rotate(s.row(x, row) + column, own, own + pairs, size / 2, interleaved, 1, size,
                       s.row(out, row) + column);
    }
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
    const Adapter* adapter = x == out && out == s.program.result ? s.rows[row].adapter : nullptr;
    const int count = adapter ? adapter->adjusted_outputs() : width;
    s.kernels.adjust(s.row(x, row), scale, bounds[0], bounds[1], cap, count, s.row(out, row));
  }

  float rising_reach(int from, int to) const override {
    if (x != from || out != to || !(scale > 1e-9f) || bounds[0] > -INFINITY || bounds[1] < INFINITY)
      return 0;
    return cap > 0 ? 3 * cap / scale : INFINITY;
  }
};

struct Gate : SameWidth {
  int gate, columns_each;

  Gate(Program& p, const Field& f)
      : SameWidth(p, f), gate(f.get<int>("gate")), columns_each(width / p.read(gate)) {
    require(width % p.read(gate) == 0, "a gate does not fit its input");
    finish(p, f);
  }

  void apply(const Step& s, size_t row) const override {
    s.kernels.gate(s.row(x, row), s.row(gate, row), columns_each, width, s.row(out, row));
  }
};

struct Multiply : SameWidth {
  int factor;

  Multiply(Program& p, const Field& f) : SameWidth(p, f), factor(f.get<int>("factor")) {
    require(p.read(factor) == width, "a factor does not fit its input");
    finish(p, f);
  }

  void apply(const Step& s, size_t row) const override {
    s.kernels.multiply(s.row(x, row), s.row(factor, row), width, s.row(out, row));
  }
};

struct Scale : SameWidth {
  std::vector<float> weight, bias;

  Scale(Program& p, const Field& f) : SameWidth(p, f), weight(p.floats(f, "weight")) {
    if (weight.size() == 1) weight = std::vector(width, weight[0]);
    require(weight.size() == size_t(width), "a scale does not fit its input");
    bias = p.floats(f, "bias");
    require(bias.empty() || bias.size() == weight.size(), "a scale's bias does not fit");
    finish(p, f);
  }

  void apply(const Step& s, size_t row) const override {
    float* to = s.row(out, row);
    s.kernels.multiply(s.row(x, row), weight.data(), width, to);
    if (!bias.empty()) s.kernels.add_scaled(to, bias.data(), 1, width, to);
  }
};

struct ScaleByPosition : SameWidth {
  float beta;
  int period;

  ScaleByPosition(Program& p, const Field& f)
      : SameWidth(p, f), beta(f.get<float>("beta")), period(f.get<int>("period")) {
    require(period > 0, "a period is not positive");
    finish(p, f);
  }

  void apply(const Step& s, size_t row) const override {
    const float scale = 1 + beta * float(std::log(1.0 + s.rows[row].position / period));
    s.kernels.adjust(s.row(x, row), scale, -INFINITY, INFINITY, 0, width, s.row(out, row));
  }
};

struct AddTokenTypes : SameWidth {
  std::vector<float> table;

  AddTokenTypes(Program& p, const Field& f) : SameWidth(p, f), table(p.floats(f, "table")) {
    require(table.size() == size_t{2} * width, "token types do not fit their input");
    finish(p, f);
  }

  void apply(const Step& s, size_t row) const override {
    const std::vector<int32_t>& types = s.rows[row].chunk->token_types;
    const int type = types.empty() ? 0 : types[s.rows[row].index];
    s.kernels.add_scaled(s.row(x, row), &table[type * width], 1, width, s.row(out, row));
  }
};

struct Tanh : SameWidth {
  Tanh(Program& p, const Field& f) : SameWidth(p, f) { finish(p, f); }

  void apply(const Step& s, size_t row) const override {
    s.kernels.adjust(s.row(x, row), 1, -INFINITY, INFINITY, 1, width, s.row(out, row));
  }
};

struct UnitLength : SameWidth {
  std::vector<float> gain;

  UnitLength(Program& p, const Field& f) : SameWidth(p, f), gain(width, 1 / std::sqrt(width)) {
    finish(p, f);
  }

  void apply(const Step& s, size_t row) const override {
    s.kernels.normalize({gain.data(), nullptr, width, 1e-24f / width, false}, s.row(x, row),
                        s.row(out, row));
  }
};

}  // namespace

const OpKinds kRowOps = {
    {"Embed", add_op<Embed>},
    {"TakeRows", add_op<TakeRows>},
    {"JoinColumns", add_op<JoinColumns>},
    {"SideOutput", add_op<SideOutput>},
    {"AddPositions", add_op<AddPositions>},
    {"AddTableRows", add_op<AddTableRows>},
    {"Norm", add_op<Norm>},
    {"Rope", add_op<Rope>},
    {"Activate", add_op<Activate>},
    {"AddResidual", add_op<AddResidual>},
    {"Adjust", add_op<Adjust>},
    {"Gate", add_op<Gate>},
    {"Multiply", add_op<Multiply>},
    {"Scale", add_op<Scale>},
    {"ScaleByPosition", add_op<ScaleByPosition>},
    {"AddTokenTypes", add_op<AddTokenTypes>},
    {"Tanh", add_op<Tanh>},
    {"UnitLength", add_op<UnitLength>},
};

}  // namespace qiln
