// Eight bits a weight, and a float16 scale for each block.
#pragma once

#include "kernels/formats/traits.h"

namespace qiln {
namespace {

template <>
struct Traits<Format::int8> {
  using Layout = Tile<Format::int8>;
  static constexpr int kCandidates = 16;
  static constexpr bool kRefits = false;

  // Each puts the extreme weight right on a level: in a scaled head, it is the one that counts
  // most.
  static Floats candidate(Floats extreme, int index) {
    return round_to_half(abs(extreme) * (1.0f / (127 - index)));
  }
  static QILN_INLINE Floats level(Floats x) { return round(min(max(x, splat(-127)), splat(127))); }

  static void encode(const Levels& levels, const float* scales, Layout& tile) {
    each_level(levels, [&](int quad, int byte, int8_t level) { tile.planes[quad][byte] = level; });
    for (int output = 0; output < kGroup; ++output) tile.scales[output] = to_half(scales[output]);
  }

  static float weight(const Layout& tile, int quad, int byte) {
    return tile.planes[quad][byte] * widen(tile.scales[byte / kQuad]);
  }

  template <class Dot>
  static QILN_INLINE Floats decode(const Layout& tile, int column, Words* quads) {
    QILN_UNROLL
    for (int q = 0; q < kQuads; ++q)
      quads[q] = load_as<Words>(tile.planes[q] + kQuad * column) ^ (Dot::kOffset * kEachByte);
    return load(tile.scales + column);
  }
};

}  // namespace
}  // namespace qiln
