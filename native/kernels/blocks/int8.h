// Eight bits a weight, and a float16 scale for each block.
#pragma once

#include "kernels/blocks/traits.h"

namespace qiln {
namespace {

template <>
struct Traits<Format::int8> : BlockLayout<Format::int8> {
  static constexpr Codes kCodes = Codes::centered;
  static constexpr int kCandidates = 16;
  static constexpr bool kRefits = false;

  // Each puts the extreme weight right on a level: in a scaled head, it is the one that counts
  // most.
  static Floats candidate(Floats extreme, int index) {
    return round_to_half(abs(extreme) * (1.0f / (127 - index)));
  }
  static QILN_INLINE Floats level(Floats x) { return round(min(max(x, splat(-127)), splat(127))); }

  static void encode(const Levels& levels, const float* scales, Tile& tile) {
    each_level(levels, [&](int quad, int byte, int8_t level) { tile.planes[quad][byte] = level; });
    for (int output = 0; output < kGroup; ++output) tile.scales[output] = to_half(scales[output]);
  }

  static QILN_INLINE void decode(Head, const Tile& tile, int column, Decoded& out) {
    QILN_UNROLL
    for (int q = 0; q < kQuads; ++q)
      out.quads[q] = load_plane(tile, q, column) ^ Dots<kOperands>::kOffset * kEachByte;
    out.scale = load(tile.scales + column);
  }
};

}  // namespace
}  // namespace qiln
