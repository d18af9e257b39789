// Four-bit indices into uneven levels, and a float16 scale for each block.
// A plane holds two quads, the first in the low half of each byte.
#pragma once

#include "kernels/blocks/traits.h"

namespace qiln {
namespace {

// Fitted to trained weights by Lloyd's algorithm, keeping zero.
// Seven bits wide, so that AVX2's 16-bit pair sums are safe.
constexpr int8_t kInt4Levels[16] = {-64, -50, -39, -30, -23, -16, -10, -5,
                                    0,   6,   11,  17,  24,  32,  41,  53};

template <>
struct Traits<Format::int4> : BlockLayout<Format::int4> {
  static constexpr Codes kCodes = Codes::centered;
  // The scale is signed, so the extreme weight can go to either end of the lopsided table.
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

  static void encode(const Levels& levels, const float* scales, Tile& tile) {
    static constexpr ByteTable<256> kCodes = codes_by_level(kInt4Levels, 0, 16);
    tile = {};
    each_level(levels, [&](int quad, int byte, int8_t level) {
      tile.planes[quad / 2][byte] |= kCodes.entries[uint8_t(level)] << 4 * (quad % 2);
    });
    for (int output = 0; output < kGroup; ++output) tile.scales[output] = to_half(scales[output]);
  }

  static QILN_INLINE Words look_up(Words codes) {
    static constexpr ByteTable<64> kTable = level_table(kInt4Levels, 0, Dots<kOperands>::kOffset);
#ifdef QILN_HAS_LOOKUP64
    return lookup64(load_as<Table64>(&kTable), codes);
#else
    return lookup16(load_as<Words>(&kTable), codes & 15 * kEachByte);
#endif
  }

  static QILN_INLINE void decode(Head, const Tile& tile, int column, Decoded& out) {
    QILN_UNROLL
    for (int q = 0; q < kQuads; q += 2) {
      const Words codes = load_plane(tile, q / 2, column);
      out.quads[q] = look_up(codes), out.quads[q + 1] = look_up(codes >> 4);
    }
    out.scale = load(tile.scales + column);
  }
};

}  // namespace
}  // namespace qiln
