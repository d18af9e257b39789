// Encoder-decoders. The encoder writes a source's keys and values once, into memory that the caller
// keeps, and the decoder attends to them.
#include <algorithm>
#include <numeric>

#include "runtime/step.h"

namespace qiln {
namespace {

// One layer's part of a source. Each head's pages follow each other, so they are read as a stream.
struct SourceLayer {
  int layer, heads, head_dim;

  SourceLayer(Program& p, const Field& f)
      : layer(p.source_layers.size()),
        heads(f.get<int>("heads")),
        head_dim(f.get<int>("head_dim")) {
    require(within(heads, 1, kMaxWidth) && within(head_dim, 1, kMaxWidth / heads),
            "attention has impossible heads");
    p.source_layers.push_back({heads, head_dim, kMaxPosition});
  }

  KvHead head_of(const Step& s, const Chunk& chunk, int head, const int32_t* pages) const {
    const KvFormat format = s.cache.format();
    const size_t bytes = kv_head_bytes(format, head_dim);
    const size_t before = s.program.source_page_bytes(format, layer) + head * bytes;
    return {chunk.source + before * steps_in(chunk.source_length, kPage), bytes, pages, head_dim};
  }
};

struct Workspace {
  // Neighbouring tokens of a chunk, in one head.
  struct Task {
    Chunk* chunk;
    int head, first, count;
  };
  Step& step;
  std::vector<Task> tasks{};
  std::vector<int32_t> pages{};  // 0, 1, 2, ...
  Memory scratch{};

  void start() {
    tasks.clear();
    for (const Chunk& chunk : step.chunks)
      while (pages.size() < steps_in(chunk.source_length, kPage)) pages.push_back(pages.size());
  }
};

struct GiveKv : WideOp, SourceLayer {
  int k, v;

  GiveKv(Program& p, const Field& f) : SourceLayer(p, f), k(f.get<int>("k")), v(f.get<int>("v")) {
    require(!p.selected && (p.writes_source || layer == 0), "a source is written out of turn");
    require(p.read(k) == heads * head_dim && p.read(v) == p.read(k),
            "keys and values do not fit their heads");
    p.whole_inputs = p.writes_source = true;
  }

  const char* label() const override { return "source"; }

  void run(Step& s) const override {
    Workspace& w = s.workspace<Workspace>();
    w.start();
    for (Chunk& chunk : s.chunks)
      for (int first = 0; first < chunk.source_length; first += kPage)
        w.tasks.push_back({&chunk, 0, first, std::min(kPage, chunk.source_length - first)});
    s.pool.run(w.tasks.size(), [&](size_t index, int) {
      const auto& [chunk, unused, first, count] = w.tasks[index];
      for (int h = 0; h < heads; ++h) {
        const KvHead head = head_of(s, *chunk, h, w.pages.data());
        for (int position = first; position < first + count; ++position) {
          const int row = chunk->first_row + position;
          if (!s.kernels.store_kv(s.cache.format(), head, position, s.row(k, row) + h * head_dim,
                                  s.row(v, row) + h * head_dim))
            chunk->note_non_finite(position);
        }
      }
    });
  }
};

struct CrossAttention : WideOp, SourceLayer {
  static constexpr int kTileRows = 48;
  int q, out;
  float scale;
  std::vector<int> aligned;  // the heads whose weights are an output
  int first_column = 0;      // of that output

  CrossAttention(Program& p, const Field& f)
      : SourceLayer(p, f), q(f.get<int>("q")), scale(f.get<float>("scale")) {
    require(!p.writes_source && f.get<int>("layer") == layer, "a source is read out of turn");
    require(p.read(q) == heads * head_dim, "attention does not fit its inputs");
    out = p.write(f, p.read(q));
    require(out != q, "attention overwrites its input");
    if (const Field* given = f.find("aligned"))
      for (const Field& head : given->items()) aligned.push_back(head.as<int>());
    if (!aligned.empty()) claim_columns(p, f.get<int>("source_length"));
  }

  void claim_columns(Program& p, int length) {
    for (int head : aligned) require(within(head, 0, heads - 1), "an aligned head is unknown");
    if (!p.aligned_length) p.aligned_length = length, p.side_outputs.push_back(0);
    require(length == p.aligned_length && within(length, 1, kMaxPosition) &&
                p.side_outputs.size() == 1 &&
                p.side_outputs[0] + int64_t{length} * int64_t(aligned.size()) < 1 << 30,
            "the alignment does not fit the outputs");
    first_column = std::exchange(p.side_outputs[0], p.side_outputs[0] + length * aligned.size());
  }

  const char* label() const override { return "cross attention"; }

  void run(Step& s) const override {
    Workspace& w = s.workspace<Workspace>();
    w.start();
    for (Chunk& chunk : s.chunks)
      for (int head = 0, count = chunk.tokens.size(); head < heads; ++head)
        for (int first = 0; first < count; first += kTileRows)
          w.tasks.push_back({&chunk, head, first, std::min(kTileRows, count - first)});
    const size_t floats = 4 * kTileRows * partial_floats(head_dim);
    float* scratch = w.scratch.reserve<float>(s.pool.threads() * floats);
    s.pool.run(w.tasks.size(),
               [&](size_t index, int thread) { attend(s, w, index, scratch + thread * floats); });
    size_t row = 0;
    for (const Chunk& chunk : s.chunks) {
      if (chunk.aligned && chunk.wanted && !aligned.empty()) align(s, w, chunk, row);
      row += chunk.wanted;
    }
  }

  NextPages pages_of(const Step& s, const Workspace& w, size_t task, int range) const {
    const Chunk& chunk = *w.tasks[task].chunk;
    const KvHead head = head_of(s, chunk, w.tasks[task].head, nullptr);
    NextPages found{};
    for (int first = range * kRange; first < std::min(chunk.source_length, (range + 1) * kRange);
         first += kPage)
      found.pages[found.count++] = head.memory + first / kPage * head.page_bytes;
    return found;
  }

  void attend(const Step& s, const Workspace& w, size_t task, float* scratch) const {
    const auto& [chunk, index, first, count] = w.tasks[task];
    const KvFormat format = s.cache.format();
    const size_t floats = partial_floats(head_dim), column = size_t(index) * head_dim;
    float *merged = scratch, *next = merged + count * floats, *values = next + count * floats;
    auto* levels = reinterpret_cast<int16_t*>(values + count * floats);
    for (int i = 0; i < count; ++i)
      s.kernels.adjust(s.row(q, chunk->first_row + first + i) + column, scale, -INFINITY, INFINITY,
                       0, head_dim, values + i * head_dim);
    if (format == KvFormat::q8) s.kernels.quantize_queries(values, count, head_dim, levels);
    Queries queries{};
    queries.values = values, queries.levels = levels, queries.tokens = count, queries.heads = 1;
    queries.length = chunk->source_length;
    ScoreRules rules{};
    rules.window = kMaxPosition;
    const KvHead head = head_of(s, *chunk, index, w.pages.data());
    for (int range = 0, ranges = steps_in(queries.length, kRange); range < ranges; ++range) {
      const NextPages ahead = range + 1 < ranges
                                  ? pages_of(s, w, task, range + 1)
                                  : pages_of(s, w, std::min(task + 1, w.tasks.size() - 1), 0);
      s.kernels.attend_range(format, head, rules, queries, range, ahead, range ? next : merged);
      if (range) s.kernels.merge_partials(next, count, head_dim, merged);
    }
    for (int i = 0; i < count; ++i)
      s.kernels.finish_partial(merged + i * floats, head_dim,
                               s.row(out, chunk->first_row + first + i) + column);
  }

  // The weights of the chunk's wanted tokens, from `first_row` of the output on.
  void align(Step& s, Workspace& w, const Chunk& chunk, size_t first_row) const {
    const int length = chunk.source_length;
    const size_t floats = size_t(length + 2) * head_dim;
    float* scratch = w.scratch.reserve<float>(s.pool.threads() * floats);
    s.pool.run(aligned.size(), [&](size_t index, int thread) {
      float *key = scratch + thread * floats, *value = key + head_dim, *keys = value + head_dim;
      const KvHead head = head_of(s, chunk, aligned[index], w.pages.data());
      for (int position = 0; position < length; ++position) {
        read_position(s.cache.format(), head, position, key, value);
        for (int d = 0; d < head_dim; ++d) keys[size_t(d) * length + position] = key[d];
      }
      const int first = chunk.first_row + chunk.tokens.size() - chunk.wanted;
      for (int i = 0; i < chunk.wanted; ++i) {
        const float* query = s.row(q, first + i) + aligned[index] * head_dim;
        float* weights = s.side_outputs[0].row(first_row + i) + first_column + index * length;
        std::fill_n(weights, length, 0.0f);
        for (int d = 0; d < head_dim; ++d)
          s.kernels.add_scaled(weights, keys + size_t(d) * length, query[d] * scale, length,
                               weights);
        s.kernels.softmax_weights(weights, length, *std::max_element(weights, weights + length), 1,
                                  weights);
        const float total = std::accumulate(weights, weights + length, 0.0);
        s.kernels.adjust(weights, 1 / total, -INFINITY, INFINITY, 0, length, weights);
      }
    });
  }
};

// A row between the last columns of the row before it, and the first of the row after it.
struct Unfold : WideOp {
  int x, width, before, after, out;

  Unfold(Program& p, const Field& f)
      : x(f.get<int>("x")),
        width(p.read(x)),
        before(f.get<int>("before")),
        after(f.get<int>("after")) {
    require(!p.selected && within(before, 0, width) && within(after, 0, width),
            "a row cannot be unfolded so");
    out = p.write(f, before + width + after);
    require(out != x, "unfolding overwrites its input");
    p.whole_inputs = true;
  }

  const char* label() const override { return "row ops"; }

  void run(Step& s) const override {
    constexpr size_t kRows = 16;
    s.pool.run(steps_in(s.rows.size(), kRows), [&](size_t task, int) {
      for (size_t row = task * kRows; row < std::min(s.rows.size(), (task + 1) * kRows); ++row) {
        const Row& token = s.rows[row];
        float* to = s.row(out, row);
        to = token.index ? std::copy_n(s.row(x, row - 1) + width - before, before, to)
                         : std::fill_n(to, before, 0.0f);
        to = std::copy_n(s.row(x, row), width, to);
        if (token.position + 1 < token.chunk->end()) std::copy_n(s.row(x, row + 1), after, to);
        else std::fill_n(to, after, 0.0f);
      }
    });
  }
};

}  // namespace

const OpKinds kSourceOps = {{"GiveKv", add_op<GiveKv>},
                            {"CrossAttention", add_op<CrossAttention>},
                            {"Unfold", add_op<Unfold>}};

}  // namespace qiln
