// OCP MX: E2M3 weights, and a power of two for each block.
// Three planes hold four quads: one each in the low six bits, and the fourth in their top two.
#pragma once

#include "kernels/blocks/traits.h"

namespace qiln {
namespace {

// Eight times an E2M3 value is kMxfp6Base[code & 15] + 4 * (code >> 4): one byte shuffle decodes
// it.
constexpr int8_t kMxfp6Base[16] = {-64, -48, -32, -30, -16, -15, -14, -13,
                                   0,   1,   2,   3,   16,  18,  32,  48};
constexpr int kMxfp6FractionBits = 3;

template <>
struct Traits<Format::mxfp6> : BlockLayout<Format::mxfp6> {
  static constexpr Codes kCodes = Codes::centered;
  // The standard exponent clips the top of its binade; the next one up is coarser, but never clips.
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

  static void encode(const Levels& levels, const float* scales, Tile& tile) {
    static constexpr ByteTable<256> kCodes = codes_by_level(kMxfp6Base, 4, 64);
    uint8_t codes[kQuads][kQuadBytes];
    each_level(levels, [&](int quad, int byte, int8_t level) {
      codes[quad][byte] = kCodes.entries[uint8_t(level)];
    });
    for (int half = 0; half < 2; ++half)
      for (int i = 0; i < 3; ++i)
        for (int byte = 0; byte < kQuadBytes; ++byte)
          tile.planes[3 * half + i][byte] =
              codes[4 * half + i][byte] | (codes[4 * half + 3][byte] >> 2 * i & 3) << 6;
    for (int output = 0; output < kGroup; ++output)
      tile.exponents[output] = (reinterpret<uint32_t>(scales[output]) >> 23) + kMxfp6FractionBits;
  }

  static QILN_INLINE void decode(Head, const Tile& tile, int column, Decoded& out) {
    QILN_UNROLL
    for (int half = 0; half < 2; ++half) {
      Words* const quads = out.quads + 4 * half;
      const auto plane = [&](int i) { return load_plane(tile, 3 * half + i, column); };
      const Words a = plane(0), b = plane(1), c = plane(2);
#ifdef QILN_HAS_LOOKUP64
      static constexpr ByteTable<64> kTable = level_table(kMxfp6Base, 4, Dots<kOperands>::kOffset);
      const Table64 table = load_as<Table64>(&kTable);
      const auto splice = [](uint32_t mask, Words low, Words high) {
        return high ^ ((low ^ high) & (mask * kEachByte));
      };
      quads[0] = lookup64(table, a), quads[1] = lookup64(table, b), quads[2] = lookup64(table, c);
      quads[3] = lookup64(table, splice(15, splice(3, a >> 6, b >> 4), c >> 2));
#else
      static constexpr ByteTable<64> kTable = level_table(kMxfp6Base, 0, Dots<kOperands>::kOffset);
      const auto level = [](Words nibbles, Words fours) {
        return (Words)((Bytes)lookup16(load_as<Words>(&kTable), nibbles) +
                       (Bytes)(fours & 12 * kEachByte));
      };
      const auto in_place = [&](Words codes) { return level(codes & 15 * kEachByte, codes >> 2); };
      quads[0] = in_place(a), quads[1] = in_place(b), quads[2] = in_place(c);
      quads[3] = level((a >> 6 & 3 * kEachByte) | (b >> 4 & 12 * kEachByte), c >> 4);
#endif
    }
    out.scale = mx_steps(tile.exponents + column, kMxfp6FractionBits);
  }
};

}  // namespace
}  // namespace qiln
