// From one query's scores to its softmax weights, over one range of positions.
#pragma once

#include "kernels/kernels.h"
#include "vector/vector.h"

namespace qiln {
namespace {

QILN_INLINE uint8_t* page_at(const KvHead& head, int position) {
  return head.memory + head.pages[position / kPage] * head.page_bytes;
}

// The positions of a range that any of the queries sees, and the whole pages that hold them.
struct Extent {
  int begin, end, start, count;

  QILN_INLINE Extent(const ScoreRules& rules, const Queries& queries, int range)
      : begin(max(range * kRange, queries.first_position - rules.window + 1)),
        end(min(range * kRange + kRange, queries.end(rules))),
        start(begin / kPage * kPage),
        count(round_up(end, kPage) - start) {}

  // Pages lie far apart, where the processor would not look: each prefetches one of the next range.
  QILN_INLINE uintptr_t twin(const NextPages& next, int page) const {
    return reinterpret_cast<uintptr_t>(next.pages[min((page - start) / kPage, next.count - 1)]);
  }
};

QILN_INLINE Floats round_to_bfloat(Floats values) {
  const Words bits = (Words)values;
  return (Floats)((bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u);
}

// The first and the last position that a query sees.
struct Sight {
  int query, oldest, newest;

  QILN_INLINE Sight(const ScoreRules& rules, const Queries& queries, int token)
      : query(queries.first_position + token),
        oldest(query - min(rules.window - 1, query)),
        newest(queries.visible_until ? queries.visible_until[token]
               : rules.causal        ? query
                                     : min(query + rules.window, queries.length) - 1) {}

  QILN_INLINE bool covers(const Extent& extent) const {
    return oldest <= extent.start && extent.start + extent.count - 1 <= newest;
  }
  QILN_INLINE Ints sees(Ints keys) const {
    return (Words)(keys - oldest) <= uint32_t(newest - oldest);
  }
};

// Caps, biases and masks the scores in place, and returns each lane's peak.
QILN_INLINE Floats finish_scores(const ScoreRules& rules, const Queries& queries,
                                 const Sight& sight, int head, const Extent& extent,
                                 float* scores) {
  const int query = sight.query, start = extent.start, count = extent.count;
  const float* slope = queries.slopes ? queries.slopes + head : nullptr;
  const bool plain = !slope && !queries.biases && rules.soft_cap == 0;
  Floats peaks = splat(-kInfinity);
  if (plain && sight.covers(extent)) {
    Floats others = peaks;  // two chains, so that neither waits for the other
    for (int i = 0; i < count; i += 2 * kLanes)
      peaks = max(load(scores + i), peaks), others = max(load(scores + i + kLanes), others);
    peaks = max(others, peaks);
  } else {
    for (int i = 0; i < count; i += kLanes) {
      const Ints keys = lane_numbers() + (start + i);
      Floats score = load(scores + i);
      if (rules.soft_cap > 0) score = soft_cap(score, rules.soft_cap);
      if (slope && rules.alibi_bfloat16)
        score += rules.alibi_gain *
                 round_to_bfloat(round_to_bfloat(splat(*slope)) * round_to_bfloat(to_floats(keys)));
      else if (slope) score += rules.alibi_gain * *slope * to_floats(keys - query);
      if (queries.biases) {
        const int before = rules.bias_reach + kSumLanes;
        score += load(queries.biases + head * bias_floats(rules.bias_reach) + before +
                      min(max(start + i - query, -before), rules.bias_reach));
      }
      score = sight.sees(keys) ? score : splat(-kInfinity);
      store(scores + i, score);
      peaks = max(score, peaks);
    }
  }
  return peaks;
}

constexpr float kLowestPeak = -3e38f;  // of a query that sees nothing

// Works in place, and writes the peak and the sum to `tail`.
QILN_INLINE void weigh_scores(const ScoreRules& rules, const Queries& queries, int token, int head,
                              const Extent& extent, float* scores, float* tail) {
  const Floats peaks = finish_scores(rules, queries, {rules, queries, token}, head, extent, scores);
  const float peak = max(largest<float>(peaks), kLowestPeak);
  tail[0] = peak;
  tail[1] = sum_over(extent.count, [&](int i) {
    const Floats weights = softmax_weight(load(scores + i) - peak);
    store(scores + i, weights);
    return weights;
  });
}

QILN_INLINE void hide_unchosen(const Queries& queries, int token, const Extent& extent,
                               float* scores) {
  if (!queries.hidden) return;
  const uint8_t* hidden = queries.hidden + token * kRange + extent.start % kRange;
  for (int i = 0; i < extent.count; i += kLanes)
    store(scores + i, load_words(hidden + i) == 0 ? load(scores + i) : splat(-kInfinity));
}

// Compared as integers, so that a NaN wins.
template <class Read>
QILN_INLINE float peak_size(int count, Read read) {
  Ints peaks = {};
  for (int i = 0; i < count; i += kLanes) peaks = max(peaks, (Ints)abs(read(i)));
  return reinterpret<float>(largest<int32_t>(peaks));
}

float peak_of(const float* x, int count) {
  return peak_size(count, [&](int i) { return load_first(x + i, count - i); });
}

}  // namespace
}  // namespace qiln
