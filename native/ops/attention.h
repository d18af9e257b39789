// The attention op, and what its two ways of running share.
#pragma once

#include "runtime/step.h"

namespace qiln {

struct Attention : WideOp {
  int out, q, k, v, heads, kv_heads, head_dim, layer = -1;  // without k and v, it only reads
  int chosen = -1, chosen_count = 0, group = 0;  // a query sees these groups, and its own
  float scale;
  bool two_way_spans, within_segments, in_shorts;
  ScoreRules rules;
  std::vector<float> slopes, sinks, biases;

  Attention(Program& p, const Field& f);

  bool writes() const { return k != -1 || v != -1 || !rules.causal; }
  const char* label() const override { return "attention"; }
  void run(Step& step) const override;

 private:
  void claim_cache(Program& p);
  void declare_cache(Program& p) const;  // one that another model writes
  void share_cache(const Program& p, int shared);
  void pad_biases(const std::vector<float>& table);
};

// The runs of rows that attend to each other: a step's chunks, or the segments of each.
class AttentionRows {
 public:
  std::vector<Chunk>& chunks_for(const Attention& op, Step& step);
  // `row` counts as the `first_row` of those chunks does.
  float* row(int buffer, int row) const {
    return buffers_[buffer].row(segmented_ ? segment_rows_[row] : row);
  }

 private:
  const Buffer* buffers_ = nullptr;
  bool segmented_ = false;
  std::vector<Chunk> segments_;
  std::vector<int32_t> segment_rows_;  // for each row of `segments_`, the step's own
};

void attend_over_pages(const Attention& op, Step& step);
void attend_in_shorts(const Attention& op, Step& step);

}  // namespace qiln
