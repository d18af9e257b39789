// Attention in which every query sees every key, with both products in 16-bit integers. They take
// half the multiplications of floats, and round far more finely than 8-bit activations do.
//
// A lane is one query, so nothing is summed across lanes, and a query's result depends neither on
// its neighbours nor on the vector width.
#pragma once

#include "kernels/kernels.h"
#include "vector/shorts.h"

namespace qiln {
namespace {

constexpr int kStripVectors = 2, kStrip = kStripVectors * kLanes;  // queries in a register tile
static_assert(kMaxQueryRows % kStrip == 0);

// Every sum fits 32 bits. Queries and keys are scaled to this Euclidean length;
constexpr float kShortLength = 32000;
// a range's greatest weight is 2^kWeightBits, and the sizes of one dimension of its values add up
// to at most kValueTotal.
constexpr int kWeightBits = 14;
constexpr float kValueTotal = 130000;

template <class Float>
struct ShortRange {
  int padded;
  Float *key_scales, *value_scales;
  Float *keys, *values;  // pairs of levels: [position][padded / 2], and [position / 2][padded]

  QILN_INLINE ShortRange(Float* memory, int head_dim)
      : padded(round_up(head_dim, kSumLanes)),
        key_scales(memory),
        value_scales(key_scales + kRange),
        keys(value_scales + padded),
        values(keys + kRange * padded / 2) {}
};

// Writes whole runs of kSumLanes levels, and returns the size of one: NaN if `x` is not finite.
QILN_INLINE float round_to_length(const float* x, int count, float gain, int16_t* levels) {
  const auto read = [&](int i) { return load_first(x + i, count - i) * gain; };
  const float squares = sum_over(count, [&](int i) { return read(i) * read(i); });
  const bool finite = squares < kInfinity;
  const float inverse = kShortLength / __builtin_sqrtf(max(squares, 1e-30f));
  for (int i = 0; i < int(round_up(count, kSumLanes)); i += kLanes)
    store_shorts(levels + i, finite ? round_to_ints(read(i) * inverse) : Ints{});
  return finite ? 1 / inverse : __builtin_nanf("");
}

// Each operand is a whole number plus kRounder, whose low bits are zero.
QILN_INLINE Words pair_up(Floats low, Floats high) {
  return ((Words)low & 0xffffu) | (Words)high << 16;
}

void store_shorts_range(const float* const* keys, const float* const* values, int count, int dim,
                        float* memory) {
  const ShortRange range(memory, dim);
  bool finite = true;
  for (int i = 0; i < count; ++i) {
    auto* levels = reinterpret_cast<int16_t*>(range.keys) + i * range.padded;
    const float scale = round_to_length(keys[i], dim, 1, levels);
    finite &= scale < kInfinity;
    range.key_scales[i] = scale < kInfinity ? scale : 0;
  }
  for (int d = 0; d < range.padded; d += kLanes) {
    const auto read = [&](int i) {
      return i < count ? load_first(values[i] + d, dim - d) : Floats{};
    };
    Floats sizes = {}, peaks = splat(1e-20f);
    for (int i = 0; i < count; ++i) sizes += abs(read(i)), peaks = max(abs(read(i)), peaks);
    const Floats scales = max(sizes / kValueTotal, peaks / kShortLength), inverses = 1 / scales;
    // Every query sees every key, so one that is not finite spoils them all, through these scales.
    const Ints usable = sizes < (finite ? kInfinity : 0);
    store(range.value_scales + d, usable ? scales : splat(__builtin_nanf("")));
    for (int i = 0; i < count; i += 2) {
      const Words pair = pair_up(read(i) * inverses + kRounder, read(i + 1) * inverses + kRounder);
      store(range.values + i / 2 * range.padded + d, usable ? pair : Words{});
    }
  }
}

// Multiplies a strip, which is [pairs][kStrip], by rows of `x`, and calls put(row, vector, sums).
template <int kRows = kPairRows, class Put>
QILN_INLINE void multiply_strip(const float* strip, int pairs, const float* x, size_t row_stride,
                                size_t pair_stride, int rows, Put put, int row = 0) {
  for (; row + kRows <= rows; row += kRows) {
    Ints sums[kRows][kStripVectors] = {};
    const float* inputs = x + row * row_stride;
    for (const float *at = strip, *end = at + pairs * kStrip; at != end;
         at += kStrip, inputs += pair_stride) {
      ShortPairs lanes[kStripVectors];
      QILN_UNROLL
      for (int v = 0; v < kStripVectors; ++v) lanes[v] = load_as<ShortPairs>(at + v * kLanes);
      QILN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const auto* pair = reinterpret_cast<const int16_t*>(inputs + r * row_stride);
        QILN_UNROLL
        for (int v = 0; v < kStripVectors; ++v) sums[r][v] = dot_pairs(sums[r][v], lanes[v], pair);
      }
    }
    QILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      QILN_UNROLL
      for (int v = 0; v < kStripVectors; ++v) put(row + r, v, to_floats(sums[r][v]));
    }
  }
  if constexpr (kRows > 1)
    if (row < rows)
      multiply_strip<(kRows > 4 ? 4 : kRows / 2)>(strip, pairs, x, row_stride, pair_stride, rows,
                                                  put, row);
}

// kRounder plus the whole number nearest to 2^(x * gain + kWeightBits), for x * gain from -20 to 0.
QILN_INLINE Floats short_weight(Floats x, Floats gain) {
  const CoarsePower weight = coarse_power<kWeightBits>(x, gain);
  return fma(weight.series, weight.power, splat(kRounder));
}

// The attention of kStrip queries so far. A score is in units of its query's step.
struct Strip {
  float *queries, *mixed;  // pairs of levels, [padded / 2][kStrip]; and [padded][kStrip]
  float steps[kStrip];     // NaN for a query that is not finite
  Floats peaks[kStripVectors], totals[kStripVectors];

  void start(const ShortAttention& job, int first_row) {
    const int padded = round_up(job.head_dim, kSumLanes);
    mixed = job.scratch + first_row * 2 * padded, queries = mixed + kStrip * padded;
    std::memset(mixed, 0, sizeof(float) * 2 * kStrip * padded);
    float* levels = queries + kStrip * padded / 2;
    for (int lane = 0; lane < kStrip; ++lane) {
      steps[lane] = round_to_length(job.queries[min(first_row + lane, job.rows - 1)], job.head_dim,
                                    job.scale, reinterpret_cast<int16_t*>(levels));
      for (int pair = 0; pair < padded / 2; ++pair)
        store(queries + pair * kStrip + lane, load_as<uint32_t>(levels + pair));
    }
    for (int v = 0; v < kStripVectors; ++v) peaks[v] = splat(-kInfinity), totals[v] = Floats{};
  }

  // Weights are relative to the range's own peak, so a far greater score elsewhere costs them no
  // bits. `lines` from `ahead` on are prefetched for each pair of keys.
  void add(const ShortRange<const float>& range, int count, int dim, uintptr_t ahead, int lines) {
    alignas(64) float scores[kRange][kStrip], weights[kRange / 2][kStrip];
    multiply_strip(queries, (dim + 1) / 2, range.keys, range.padded / 2, 1, count,
                   [&](int key, int v, Floats sums) QILN_INLINE_LAMBDA {
                     store(scores[key] + v * kLanes, sums * range.key_scales[key]);
                   });
    const int pairs = (count + 1) / 2;
    for (int lane = 0; count % 2 && lane < kStrip; ++lane) scores[count][lane] = -kInfinity;

    Floats keep[kStripVectors], share[kStripVectors];
    for (int v = 0; v < kStripVectors; ++v) {
      const auto score = [&](int key) { return load(scores[key] + v * kLanes); };
      Floats peak = splat(-kInfinity), other = peak;  // two chains, so that neither waits
      for (int i = 0; i < pairs; ++i)
        peak = max(score(2 * i), peak), other = max(score(2 * i + 1), other);
      peak = max(other, peak);
      const Floats given = load(steps + v * kLanes), step = given < kInfinity ? given : splat(1);
      const Floats gain = step * 1.44269504f, lowest = -20 / gain;
      Words sum = {};
      for (int i = 0; i < pairs; ++i) {
        for (int line = 0; line < lines; ++line, ahead += 64) prefetch(ahead, 64);
        const Floats low = short_weight(max(score(2 * i) - peak, lowest), gain);
        const Floats high = short_weight(max(score(2 * i + 1) - peak, lowest), gain);
        store(weights[i] + v * kLanes, pair_up(low, high));
        sum += (Words)low + (Words)high;
      }
      sum -= (Words)splat(kRounder) * uint32_t(2 * pairs);
      const Floats highest = max(peak, peaks[v]);
      keep[v] = softmax_weight((peaks[v] - highest) * step);
      share[v] = softmax_weight((peak - highest) * step);
      totals[v] = fma(to_floats((Ints)sum), share[v], totals[v] * keep[v]), peaks[v] = highest;
    }

    multiply_strip(weights[0], pairs, range.values, 1, range.padded, dim,
                   [&](int d, int v, Floats sums) QILN_INLINE_LAMBDA {
                     float* to = mixed + d * kStrip + v * kLanes;
                     store(to, fma(sums * range.value_scales[d], share[v], load(to) * keep[v]));
                   });
  }

  void finish(const ShortAttention& job, int first_row) const {
    for (int lane = 0; lane < min(kStrip, job.rows - first_row); ++lane) {
      const float inverse =
          steps[lane] < kInfinity ? 1 / totals[lane / kLanes][lane % kLanes] : steps[lane];
      float* out = job.out[first_row + lane];
      for (int d = 0; d < job.head_dim; ++d) out[d] = mixed[d * kStrip + lane] * inverse;
    }
  }
};

void attend_shorts(const ShortAttention& job) {
  Strip strips[kMaxQueryRows / kStrip];
  const int count = steps_in(job.rows, kStrip), dim = job.head_dim;
  const size_t floats = short_range_floats(dim);
  const int lines = steps_in(floats * sizeof(float) / 64, count * kStripVectors * kRange / 2);
  for (int s = 0; s < count; ++s) strips[s].start(job, s * kStrip);
  const float* memory = job.ranges;
  for (int first = 0; first < job.length; first += kRange, memory += floats) {
    const auto next =
        reinterpret_cast<uintptr_t>(first + kRange < job.length ? memory + floats : job.ranges);
    for (int s = 0; s < count; ++s)
      strips[s].add({memory, dim}, min(kRange, job.length - first), dim,
                    next + s * lines * 64 * kStripVectors * kRange / 2, lines);
  }
  for (int s = 0; s < count; ++s) strips[s].finish(job, s * kStrip);
}

}  // namespace
}  // namespace qiln
