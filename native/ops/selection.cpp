// The ops after which only the rows that are wanted go on, in the caller's order.
#include <algorithm>

#include "runtime/step.h"

namespace qiln {
namespace {

// Cuts each chunk down to its wanted tokens, and returns the rows that they had.
std::vector<size_t> keep_wanted(Step& s, bool from_start) {
  std::vector<size_t> wanted;
  std::vector<Row> rows;
  for (Chunk& chunk : s.chunks) {
    const int count = std::max(chunk.wanted, chunk.states_wanted);
    const int skipped = from_start ? 0 : chunk.tokens.size() - count;
    const int first = std::exchange(chunk.first_row, wanted.size()) + skipped;
    for (int row = first; row < first + count; ++row)
      wanted.push_back(row), rows.push_back(s.rows[row]);
    if (!chunk.visible_until.empty())
      chunk.visible_until.erase(chunk.visible_until.begin(), chunk.visible_until.begin() + skipped);
    chunk.start += skipped, chunk.tokens.resize(count);  // only their number counts now
  }
  s.rows = std::move(rows);
  return wanted;
}

struct SelectRows : WideOp {
  struct Workspace {
    Step& step;
    Memory kept{};
  };
  std::vector<int> buffers;
  bool first;  // a chunk's first token is wanted, not its last ones

  SelectRows(Program& p, const Field& f) : first(f.get("first", false)) {
    for (const Field& buffer : f.at("buffers").items()) buffers.push_back(buffer.as<int>());
    p.select(buffers);
    p.whole_inputs |= first, p.one_row |= first;
  }

  const char* label() const override { return "row ops"; }

  void run(Step& s) const override {
    const std::vector<size_t> wanted = keep_wanted(s, first);
    const auto gather = [&](Buffer rows, size_t width) {
      const Buffer kept = reserve_rows(s.workspace<Workspace>().kept, wanted.size(), width);
      for (size_t row = 0; row < wanted.size(); ++row)
        std::copy_n(rows.row(wanted[row]), width, kept.row(row));
      std::copy_n(kept.data, wanted.size() * kept.stride, rows.data);
    };
    for (int buffer : buffers) gather(s.buffers[buffer], s.program.widths[buffer]);
    for (size_t i = 0; i < s.angles.size(); ++i)
      gather(s.angles[i], 2 * s.program.rotations[i].frequencies.size());
  }
};

// Gives the caller the head's input, which a draft head reads. The rows that were kept for that
// alone stop here.
struct GiveStates : WideOp {
  int x;

  GiveStates(Program& p, const Field& f) : x(f.get<int>("x")) { p.give_states(x); }

  const char* label() const override { return "row ops"; }

  void run(Step& s) const override {
    const size_t width = s.program.state_width;
    bool narrows = false;
    for (Chunk& chunk : s.chunks) {
      const int count = std::exchange(chunk.states_wanted, 0);
      const size_t first = chunk.first_row + chunk.tokens.size() - count;
      for (int i = 0; i < count; ++i)
        std::copy_n(s.row(x, first + i), width, chunk.last_states + i * width);
      narrows |= count > chunk.wanted;
    }
    if (!narrows) return;
    const std::vector<size_t> wanted = keep_wanted(s, false);  // in ascending order, by now
    for (size_t row = 0; row < wanted.size(); ++row)
      if (wanted[row] != row) std::copy_n(s.row(x, wanted[row]), width, s.row(x, row));
  }
};

// One row for a text: the mean or the maximum of its tokens' rows.
struct PoolRows : WideOp {
  int x, width, out;
  bool mean;

  PoolRows(Program& p, const Field& f) : x(f.get<int>("x")), width(p.read(x)) {
    const std::string kind = f.get<std::string>("kind");
    require((mean = kind == "mean") || kind == "max", "this release does not know that pooling");
    p.select({});
    p.whole_inputs = p.one_row = true;
    out = p.write(f, width);
    require(out != x, "pooling overwrites its input");
  }

  const char* label() const override { return "row ops"; }

  void run(Step& s) const override {
    s.pool.run(s.chunks.size(), [&](size_t index, int) {
      const Chunk& chunk = s.chunks[index];
      const int count = chunk.tokens.size() - chunk.pool_from;
      float* to = s.row(out, index);
      std::copy_n(s.row(x, chunk.first_row + chunk.pool_from), width, to);
      for (int token = 1; token < count; ++token) {
        const float* row = s.row(x, chunk.first_row + chunk.pool_from + token);
        if (mean) s.kernels.add_scaled(to, row, 1, width, to);
        for (int i = 0; !mean && i < width; ++i)
          if (row[i] > to[i] || std::isnan(row[i])) to[i] = row[i];
      }
      if (mean) s.kernels.adjust(to, 1.0f / count, -INFINITY, INFINITY, 0, width, to);
    });
    keep_wanted(s, true);
  }
};

// One row for each run of neighbouring tokens. Further ones merge other values in the same way.
struct MergeRows : WideOp {
  struct Workspace {
    Step& step;
    std::vector<size_t> sources{};  // by merged row: the first of its rows
  };
  bool first;
  int x, count, width, out;
  std::string kind;

  MergeRows(Program& p, const Field& f)
      : first(!p.selected),
        x(f.get<int>("x")),
        count(f.get<int>("count")),
        width(p.read_unmerged(x, count)),
        kind(f.get<std::string>("kind")) {
    require(kind == "mean" || kind == "join" || kind == "interleave",
            "this release does not know that way to merge");
    require(int64_t{width} * count <= kMaxWidth, "merged rows are too wide");
    out = p.write(f, kind == "mean" ? width : width * count);
    require(out != x, "merging overwrites its input");
  }

  const char* label() const override { return "row ops"; }

  void run(Step& s) const override {
    std::vector<size_t>& sources = s.workspace<Workspace>().sources;
    if (first) {
      sources.clear();
      for (const Chunk& chunk : s.chunks)
        for (int left = chunk.wanted; left > 0; --left)
          sources.push_back(chunk.first_row + (chunk.tokens.size() / count - left) * count);
      keep_wanted(s, true);
    }
    s.pool.run(sources.size(), [&](size_t row, int) {
      float* to = s.row(out, row);
      for (int part = 0; part < count; ++part) {
        const float* from = s.row(x, sources[row] + part);
        if (kind == "join") std::copy_n(from, width, to + size_t(part) * width);
        else if (kind == "interleave")
          for (int i = 0; i < width; ++i) to[i * count + part] = from[i];
        else if (part) s.kernels.add_scaled(to, from, 1, width, to);
        else std::copy_n(from, width, to);
      }
      if (kind == "mean") s.kernels.adjust(to, 1.0f / count, -INFINITY, INFINITY, 0, width, to);
    });
  }
};

}  // namespace

const OpKinds kSelectionOps = {{"SelectRows", add_op<SelectRows>},
                               {"GiveStates", add_op<GiveStates>},
                               {"Pool", add_op<PoolRows>},
                               {"MergeRows", add_op<MergeRows>}};

}  // namespace qiln
