// Chooses the groups of positions that each query of a sparse attention layer sees.
#include <algorithm>
#include <numeric>

#include "runtime/step.h"

namespace qiln {
namespace {

struct IndexerMemory {
  Step& step;
  Memory scores{}, scratch{}, order{};
};

// A group's key is that of its last position. Its halves lie where a KV head has a key and a value.
struct ChooseGroups : WideOp {
  int q, k, dim, heads, group, count, layer, out;

  ChooseGroups(Program& p, const Field& f)
      : q(f.get<int>("q")),
        k(f.get<int>("k")),
        dim(p.read(k)),
        heads(p.read(q) / dim),
        group(f.get<int>("group")),
        count(f.get<int>("count")),
        layer(p.kv_layers.size()) {
    require(!p.selected && f.get<int>("layer") == layer, "an indexer is out of order");
    require(dim % 2 == 0 && p.read(q) % dim == 0 && within(group, 1, kMaxPosition),
            "an indexer does not fit its inputs");
    p.kv_layers.push_back({1, dim / 2, kMaxPosition});
    out = p.write(f, count);
    require(out != q && out != k, "an indexer overwrites its input");
  }

  const char* label() const override { return "indexer"; }

  void store(Step& s, Chunk& chunk) const {
    const KvHead head = s.cache.head(layer, 0, chunk);
    for (int position = chunk.start; position < chunk.end(); ++position) {
      const float* key = s.row(k, chunk.first_row + position - chunk.start);
      if (!s.kernels.store_kv(s.cache.format(), head, position, key, key + dim / 2))
        chunk.note_non_finite(position);
    }
  }

  // Scores kGroup groups from `first` on, for each token that has more than it can keep.
  void score(Step& s, const Chunk& chunk, int first, float* scratch, Buffer scores) const {
    float *keys = scratch, *products = keys + size_t(dim) * kGroup;
    float* key = products + size_t(heads) * kGroup;
    for (int i = 0; i < kGroup; ++i) {
      const int64_t last = int64_t(first + i + 1) * group - 1;
      if (last >= chunk.end()) std::fill_n(key, dim, 0.0f);
      else if (s.program.whole_inputs) std::copy_n(s.row(k, chunk.first_row + last), dim, key);
      else read_position(s.cache.format(), s.cache.head(layer, 0, chunk), last, key, key + dim / 2);
      for (int d = 0; d < dim; ++d) keys[d * kGroup + i] = key[d];
    }
    for (int token = 0; token < int(chunk.tokens.size()); ++token) {
      if ((chunk.start + token + 1) / group <= std::max(count, first)) continue;
      s.kernels.float_product(Format::float32, {keys, dim, s.row(q, chunk.first_row + token),
                                                size_t(dim), heads, products, kGroup, false});
      float* sums = scores.row(token) + first;
      std::fill_n(sums, kGroup, 0.0f);
      for (int head = 0; head < heads; ++head)  // NaN counts as 0, so scores can always be sorted
        for (int i = 0; i < kGroup; ++i) sums[i] += std::max(0.0f, products[head * kGroup + i]);
    }
  }

  void choose(const float* scores, int groups, int32_t* order, float* chosen) const {
    std::iota(order, order + groups, 0);
    if (groups > count) {
      std::nth_element(order, order + count, order + groups, [scores](int a, int b) {
        return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
      });
      std::sort(order, order + count);
    }
    std::fill(std::copy_n(order, std::min(groups, count), chosen), chosen + count, -1.0f);
  }

  void run(Step& s) const override {
    IndexerMemory& memory = s.workspace<IndexerMemory>();
    if (!s.program.whole_inputs)
      s.pool.run(s.chunks.size(), [&](size_t index, int) { store(s, s.chunks[index]); });
    const size_t each = size_t(dim + heads) * kGroup + round_up(dim, kGroup);
    float* scratch = memory.scratch.reserve<float>(s.pool.threads() * each);
    for (const Chunk& chunk : s.chunks) {
      const size_t groups = chunk.end() / group, room = groups + 1;
      const Buffer scores = reserve_rows(memory.scores, chunk.tokens.size(), room);
      int32_t* order = memory.order.reserve<int32_t>(s.pool.threads() * room);
      if (groups > size_t(count))
        s.pool.run(steps_in(groups, kGroup), [&](size_t index, int thread) {
          score(s, chunk, index * kGroup, scratch + thread * each, scores);
        });
      s.pool.run(chunk.tokens.size(), [&](size_t token, int thread) {
        choose(scores.row(token), (chunk.start + token + 1) / group, order + thread * room,
               s.row(out, chunk.first_row + token));
      });
    }
  }
};

}  // namespace

const OpKinds kIndexerOps = {{"ChooseGroups", add_op<ChooseGroups>}};

}  // namespace qiln
