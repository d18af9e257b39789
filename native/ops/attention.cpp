#include "ops/attention.h"

#include <algorithm>
#include <numeric>

namespace qiln {

Attention::Attention(Program& p, const Field& f)
    : slopes(p.floats(f, "alibi_slopes")), sinks(p.floats(f, "sinks")) {
  q = f.get<int>("q"), k = f.get("k", -1), v = f.get("v", -1), scale = f.get<float>("scale");
  heads = f.get<int>("heads"), kv_heads = f.get<int>("kv_heads");
  head_dim = f.get<int>("head_dim"), two_way_spans = f.get("two_way_spans", false);
  within_segments = f.get("within_segments", false), in_shorts = f.get("in_shorts", false);
  rules = {int(std::clamp<int64_t>(f.get("window", INT64_MAX), 0, kMaxPosition)),
           f.get("soft_cap", 0.0f),
           f.get("alibi_gain", 1.0f),
           f.get("alibi_bfloat16", false),
           f.get("causal", true),
           0};
  require(kv_heads > 0 && heads > 0 && head_dim > 0 && heads % kv_heads == 0 &&
              p.read(q) == int64_t{heads} * head_dim,
          "attention does not fit its inputs");
  require(rules.window > 0 && (slopes.empty() || slopes.size() == size_t(heads)) &&
              (sinks.empty() || sinks.size() == size_t(heads)),
          "attention has an impossible window, slopes or sinks");
  if (f.find("relative_bias")) pad_biases(p.floats(f, "relative_bias"));
  require(!two_way_spans || rules.causal, "two-way spans are for causal attention");
  const bool by_distance = rules.causal || f.find("window") || !slopes.empty() || !biases.empty();
  require(!within_segments || !by_distance, "segments are for attention that knows no distances");
  require(!in_shorts || (!by_distance && rules.soft_cap == 0 && sinks.empty()),
          "16-bit integers are for attention with plain scores, in which every key is seen");
  if (f.find("chosen")) {
    chosen = f.get<int>("chosen"), chosen_count = p.read(chosen), group = f.get<int>("group");
    require(within(group, 1, kMaxPosition) && rules.causal && rules.soft_cap == 0,
            "attention cannot be limited to these groups");
  }
  if (f.get("borrowed", false) && f.get<int>("layer") == int(p.kv_layers.size())) declare_cache(p);
  if (writes()) claim_cache(p);
  else share_cache(p, f.get<int>("layer"));
  out = p.write(f, p.read(q));
  require(out != q && out != k && out != v && out != chosen, "attention overwrites its input");
}

void Attention::claim_cache(Program& p) {
  require(!p.selected, "attention comes after the rows were selected");
  require(p.read(k) == kv_heads * head_dim && p.read(v) == p.read(k),
          "attention does not fit its inputs");
  p.whole_inputs |= !rules.causal;
  if (!rules.causal) return;
  layer = p.kv_layers.size();
  p.kv_layers.push_back({kv_heads, head_dim, rules.window});
}

void Attention::declare_cache(Program& p) const {
  require(!writes(), "attention writes a cache that it borrows");
  p.kv_layers.push_back({kv_heads, head_dim, rules.window});
}

void Attention::share_cache(const Program& p, int shared) {
  require(size_t(layer = shared) < p.kv_layers.size(), "attention reads a layer that is unknown");
  const KvLayer& owner = p.kv_layers[layer];
  require(owner.heads == kv_heads && owner.head_dim == head_dim && owner.window >= rules.window &&
              !owner.rotary,
          "attention does not fit the cache that it shares");
}

void Attention::pad_biases(const std::vector<float>& table) {
  const int64_t size = table.size() / heads;
  require(size % 2 == 1 && size < kMaxPosition && table.size() % heads == 0,
          "relative biases do not fit their heads");
  rules.bias_reach = size / 2;
  for (int head = 0; head < heads; ++head)
    for (int64_t i = 0; i < int64_t(bias_floats(rules.bias_reach)); ++i)
      biases.push_back(table[head * size + std::clamp<int64_t>(i - kSumLanes, 0, size - 1)]);
}

void Attention::run(Step& step) const {
  require(!step.program.whole_inputs || writes(), "whole inputs keep no KV for layers to share");
  if (in_shorts) attend_in_shorts(*this, step);
  else attend_over_pages(*this, step);
}

// Each segment becomes a chunk of its own, so no key of another is ever read.
std::vector<Chunk>& AttentionRows::chunks_for(const Attention& op, Step& step) {
  buffers_ = step.buffers.data(), segmented_ = op.within_segments;
  if (!segmented_) return step.chunks;
  segments_.clear(), segment_rows_.clear();
  for (const Chunk& chunk : step.chunks) {
    const auto id_of = [&](int row) {
      return chunk.segment_ids.empty() ? 0 : chunk.segment_ids[row - chunk.first_row];
    };
    const size_t first = segment_rows_.size();
    segment_rows_.resize(first + chunk.tokens.size());
    std::iota(segment_rows_.begin() + first, segment_rows_.end(), chunk.first_row);
    std::stable_sort(segment_rows_.begin() + first, segment_rows_.end(),
                     [&](int a, int b) { return id_of(a) < id_of(b); });
    for (size_t i = first; i < segment_rows_.size(); ++i) {
      if (i == first || id_of(segment_rows_[i]) != id_of(segment_rows_[i - 1]))
        segments_.emplace_back().first_row = i;
      segments_.back().tokens.push_back(0);  // only their number counts
    }
  }
  return segments_;
}

const OpKinds kAttentionOps = {{"Attention", add_op<Attention>}};

}  // namespace qiln
