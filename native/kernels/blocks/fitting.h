// Rounds floats into a block format, choosing each block's scale by squared error. A lane is one
// output, so no sum crosses lanes.
#pragma once

#include "kernels/blocks/product.h"

namespace qiln {
namespace {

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

void pack_tile(Format format, const float (*weights)[kGroup], void* tile) {
  with_block_format(format, [&](auto layout) {
    if constexpr (is_fitted(layout.kFormat)) {
      using Weights = Traits<layout.kFormat>;
      Levels levels;
      float scales[kGroup];
      fit_columns<Weights>(weights, levels, scales);
      Weights::encode(levels, scales, *static_cast<typename Weights::Tile*>(tile));
    } else {
      __builtin_trap();
    }
  });
}

}  // namespace
}  // namespace qiln
