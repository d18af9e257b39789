// Chooses each block's scale by squared error. A lane is one output, so no sum crosses lanes.
#pragma once

#include "kernels/kernels.h"
#include "vector/vector.h"

namespace qiln {
namespace {

QILN_INLINE Floats round_to_half(Floats values) {
  Half halves[kLanes];
  store_halves(halves, values);
  return load(halves);
}

// A fit offers candidate scales for a block whose farthest weight from zero is `extreme`, and
// rounds a scaled weight to the nearest level.
struct Int8Fit {
  static constexpr int kCandidates = 16;
  static constexpr bool kRefits = false;

  // Each puts the extreme weight right on a level: in a scaled head, it is the one that counts
  // most.
  static Floats candidate(Floats extreme, int index) {
    return round_to_half(abs(extreme) * (1.0f / (127 - index)));
  }
  static QILN_INLINE Floats level(Floats x) { return round(min(max(x, splat(-127)), splat(127))); }
};

// The standard exponent clips the top of its binade; the next one up is coarser, but never clips.
struct Mxfp6Fit {
  static constexpr int kCandidates = 2;
  static constexpr bool kRefits = false;

  static Floats candidate(Floats extreme, int index) {
    const Ints binade = max((Ints)abs(extreme) >> 23, Ints{} + 48);
    return (Floats)((binade - 2 - kMxfp6FractionBits + index) << 23);
  }
  static QILN_INLINE Floats level(Floats x) {
    const Floats magnitude = min(abs(x), splat(60));
    const Floats rounder = magnitude < 16.0f   ? splat(kRounder)
                           : magnitude < 32.0f ? splat(2 * kRounder)
                                               : splat(4 * kRounder);
    return with_sign_of((magnitude + rounder) - rounder, x);
  }
};

// The scale is signed, so the extreme weight can go to either end of the lopsided table.
struct Int4Fit {
  static constexpr int kCandidates = 10;
  static constexpr bool kRefits = true;

  static Floats candidate(Floats extreme, int index) {
    constexpr float kReach[kCandidates] = {-64, -61, -67, -58, -70, -74, -55, 53, 56, 50};
    return extreme * (1 / kReach[index]);
  }
  static QILN_INLINE Floats level(Floats x) {
    Floats nearest = splat(kInt4Levels[0]);
    QILN_UNROLL
    for (int i = 1; i < 16; ++i)
      nearest = x > 0.5f * (kInt4Levels[i - 1] + kInt4Levels[i]) ? splat(kInt4Levels[i]) : nearest;
    return nearest;
  }
};

QILN_INLINE Floats inverse_or_zero(Floats x) { return abs(x) > 1e-30f ? 1.0f / x : Floats{}; }

template <class Fit>
void fit_columns(const float (*weights)[kGroup], int8_t (*levels)[kGroup], float* scales) {
  for (int column = 0; column < kGroup; column += kLanes) {
    const auto weight = [&](int i) { return load(weights[i] + column); };
    Floats extreme = {};
    for (int i = 0; i < kBlock; ++i) extreme = abs(weight(i)) > abs(extreme) ? weight(i) : extreme;
    Floats best = {}, least_error = splat(kInfinity);
    for (int index = 0; index < Fit::kCandidates; ++index) {
      Floats scale = Fit::candidate(extreme, index), error = {}, along = {}, length = {};
      const Floats inverse = inverse_or_zero(scale);
      for (int i = 0; i < kBlock; ++i) {
        const Floats level = Fit::level(weight(i) * inverse), miss = weight(i) - level * scale;
        error += miss * miss;
        if (Fit::kRefits) along += miss * level, length += level * level;
      }
      if (Fit::kRefits) {  // least squares, given these levels
        const Floats shift = along * inverse_or_zero(length);
        scale = round_to_half(scale + shift), error -= shift * along;
      }
      best = error < least_error ? scale : best;
      least_error = min(error, least_error);
    }
    const Floats inverse = inverse_or_zero(best);
    for (int i = 0; i < kBlock; ++i)
      store_bytes(levels[i] + column, round_to_ints(Fit::level(weight(i) * inverse)));
    store(scales + column, best);
  }
}

void fit_tile(Format format, const float (*weights)[kGroup], int8_t (*levels)[kGroup],
              float* scales) {
  if (format == Format::int8) fit_columns<Int8Fit>(weights, levels, scales);
  else if (format == Format::mxfp6) fit_columns<Mxfp6Fit>(weights, levels, scales);
  else fit_columns<Int4Fit>(weights, levels, scales);
}

}  // namespace
}  // namespace qiln
