// The formats that hold a quantised checkpoint's values as they are: GGUF's, GPTQ's, AWQ's, MXFP4.
// They only decode. src/qiln/targets/cpu/compile/block_formats.py writes them.
#pragma once

#include "kernels/blocks/traits.h"

namespace qiln {
namespace {

// Plane p holds quad p in the low kBits of its bytes. The bits left over, from plane 0's lowest to
// the last plane's highest, hold the other quads in order. Codes come out shifted up by kUp.
template <int kUp = 0, int kBits>
QILN_INLINE void decode_planes(const Planes<kBits>& tile, int column, Words* quads) {
  constexpr int kSpare = 8 - kBits;
  constexpr uint32_t kMask = (1 << kBits) - 1, kSpareMask = 0xff - kMask;
  Words planes[kBits];
  QILN_UNROLL
  for (int p = 0; p < kBits; ++p) {
    planes[p] = load_plane(tile, p, column);
    quads[p] = planes[p] << kUp & (kMask << kUp) * kEachByte;
  }
  QILN_UNROLL
  for (int q = kBits; q < kQuads; ++q) {
    Words codes = {};
    QILN_UNROLL
    for (int p = 0; p < kBits; ++p) {
      const int place = p * kSpare - (q - kBits) * kBits;  // in the code, of its lowest spare bit
      if (place <= -kSpare || place >= kBits) continue;
      const int down = kBits - place - kUp;
      const uint32_t mask = (kSpareMask >> (kBits - place) & kMask) << kUp;
      codes |= (down < 0 ? planes[p] << -down : planes[p] >> down) & mask * kEachByte;
    }
    quads[q] = codes;
  }
}

QILN_INLINE Floats load_unsigned(const uint8_t* bytes) {
  return to_floats((Ints)load_words(bytes));
}

// A weight is code * scale + offset. The formats differ in how they store those two.
template <Format kFormat>
struct Affine : BlockLayout<kFormat> {
  static constexpr Codes kCodes = Affine::kBits <= 4 ? Codes::four_bits : Codes::five_bits;

  static QILN_INLINE void read(Nothing, const Scales& tail, int column, Decoded& out) {
    out.scale = load(tail.scales + column);
    out.offset = out.scale * -float(1 << (Affine::kBits - 1));
  }
  static QILN_INLINE void read(Nothing, const ScalesAndOffsets& tail, int column, Decoded& out) {
    out.scale = load(tail.scales + column), out.offset = load(tail.offsets + column);
  }
  static QILN_INLINE void read(Nothing, const ScalesAndZeros& tail, int column, Decoded& out) {
    out.scale = load(tail.scales + column);
    out.offset = -out.scale * load_unsigned(tail.zeros + column);
  }
  static QILN_INLINE void read(const ScalesAndZeros& head, Nothing, int column, Decoded& out) {
    read(Nothing{}, head, column, out);
  }
  // Ternary's levels begin at -1, and q1_0's are -1 and 1.
  static QILN_INLINE void read(const Scales& head, Nothing, int column, Decoded& out) {
    const Floats scale = load(head.scales + column);
    out.scale = Affine::kBits == 1 ? scale + scale : scale, out.offset = -scale;
  }
  // The levels are the odd numbers from -15 to 15.
  static QILN_INLINE void read(const Scales& head, const OddFactors& tail, int column,
                               Decoded& out) {
    const Words halves = load_words(tail.factors + column % 16) >> column / 16 * 4 & 15;
    const Floats scale = load(head.scales + column) * to_floats((Ints)(halves + halves + 1));
    out.scale = scale + scale, out.offset = scale * -15.0f;
  }
  static QILN_INLINE void read(const ScalesAndOffsets& head, const Multipliers& tail, int column,
                               Decoded& out) {
    out.scale = load(head.scales + column) * load_unsigned(tail.scales + column);
    out.offset = load(head.offsets + column) * load_unsigned(tail.offsets + column);
  }

  static QILN_INLINE void decode(const typename Affine::Head& head,
                                 const typename Affine::Tile& tile, int column, Decoded& out) {
    decode_planes(tile, column, out.quads);
    read(head, tile, column, out);
  }
};

// clang-format off
template <> struct Traits<Format::q4_0> : Affine<Format::q4_0> {};
template <> struct Traits<Format::q5_0> : Affine<Format::q5_0> {};
template <> struct Traits<Format::q4_1> : Affine<Format::q4_1> {};
template <> struct Traits<Format::q5_1> : Affine<Format::q5_1> {};
template <> struct Traits<Format::q4_k> : Affine<Format::q4_k> {};
template <> struct Traits<Format::q5_k> : Affine<Format::q5_k> {};
template <> struct Traits<Format::zero32> : Affine<Format::zero32> {};
template <> struct Traits<Format::zero128> : Affine<Format::zero128> {};
template <> struct Traits<Format::q1_0> : Affine<Format::q1_0> {};
template <> struct Traits<Format::ternary> : Affine<Format::ternary> {};
template <> struct Traits<Format::iq3_s> : Affine<Format::iq3_s> {};
// clang-format on

// Narrower codes are shifted up to six bits, which centres them on the same number.
template <Format kFormat>
struct HalfBlocks : BlockLayout<kFormat> {
  static constexpr Codes kCodes = Codes::half_blocks;

  static QILN_INLINE void decode(const Scales& head, const typename HalfBlocks::Tile& tile,
                                 int column, Decoded& out) {
    constexpr int kUp = 6 - HalfBlocks::kBits;
    decode_planes<kUp>(tile, column, out.quads);
    out.scale = load(head.scales + column) * (1.0f / (1 << kUp));
    for (int half = 0; half < 2; ++half)
      out.multipliers[half] = multiplier(load_ints(tile.scales[half] + column));
  }
};

// clang-format off
template <> struct Traits<Format::q3_k> : HalfBlocks<Format::q3_k> {};
template <> struct Traits<Format::q6_k> : HalfBlocks<Format::q6_k> {};
// clang-format on

template <>
struct Traits<Format::q2_k> : BlockLayout<Format::q2_k> {
  static constexpr Codes kCodes = Codes::offset_halves;

  static QILN_INLINE void decode(const Head& head, const Tile& tile, int column, Decoded& out) {
    // Each half byte holds a code of either half block. The second's stays four times too large,
    // which saves its shift, and the first's multiplier makes up for that.
    QILN_UNROLL
    for (int q = 0; q < kQuads / 2; ++q) {
      const Words codes = load_plane(tile, q % 2, column) >> q / 2 * 4;
      out.quads[q] = codes & 3 * kEachByte, out.quads[q + kQuads / 2] = codes & 12 * kEachByte;
    }
    const ShortPairs pairs = load_pairs(tile.pairs[column]);
    set_multipliers((pairs & 15) * (ShortPairs)(0x00010004 + Words{}), out);
    out.offset_multipliers = pairs >> 4 & 15;
    out.scale = load(head.scales + column) * 0.25f, out.offset = load(head.offsets + column);
  }
};

// A weight is a sign and one of eight sizes. In GGUF's grid a quad's sizes add up to an even
// number, and two quads have an even number of signs. Leaving out the bits that follow from that
// makes room to spell the codes out, which is twice as fast as looking them up in the grid.
template <>
struct Traits<Format::iq3_xxs> : BlockLayout<Format::iq3_xxs> {
  static constexpr Codes kCodes = Codes::centered;

  // In each pair of quads, a code's bits lie where they are cheapest to put.
  static constexpr ByteTable<64> table(int pair) {
    constexpr int kPlaces[4][4] = {{2, 0, 1, 3}, {0, 2, 3, 1}, {3, 0, 1, 2}, {1, 2, 3, 0}};
    constexpr int8_t kSizes[8] = {2, 6, 10, 14, 18, 22, 26, 31};  // half of GGUF's
    int8_t levels[16] = {};
    for (int code = 0; code < 16; ++code) {
      int placed = 0;
      for (int bit = 0; bit < 4; ++bit) placed |= (code >> bit & 1) << kPlaces[pair][bit];
      levels[placed] = code < 8 ? kSizes[code] : -kSizes[code - 8];
    }
    return level_table(levels, 0, Dots<kOperands>::kOffset);
  }

  static QILN_INLINE void exchange(Words& a, Words& b, uint32_t mask) {
    const Words difference = (a ^ b) & mask * kEachByte;
    a ^= difference, b ^= difference;
  }

  // Planes 0 and 1 have the sizes' high bits. The tail has their lowest, each byte XORed with those
  // before it. Plane 2 has the signs likewise, by half bytes, and the factor in the last.
  static QILN_INLINE void decode(const Head& head, const Tile& tile, int column, Decoded& out) {
    static constexpr ByteTable<64> kTables[] = {table(0), table(1), table(2), table(3)};
    const Words last = load_plane(tile, 2, column);
    const Words tail = (Words)(load_pairs(tile.even[column]) & 255) | load_words(tile.odd + column)
                                                                          << 8;
    Words pairs[] = {load_plane(tile, 0, column), tail ^ tail << 8, load_plane(tile, 1, column),
                     (last & 0x0fffffff) ^ last << 4};
    exchange(pairs[1], pairs[3], 0xaa);
    exchange(pairs[0], pairs[1], 0xcc), exchange(pairs[2], pairs[3], 0xcc);
    QILN_UNROLL
    for (int q = 0; q < kQuads; ++q)
      out.quads[q] =
          lookup16(load_as<Words>(&kTables[q / 2]), pairs[q / 2] >> q % 2 * 4 & 15 * kEachByte);
    out.scale = load(head.scales + column) * 0.5f * to_floats((Ints)(last >> 27 | 1));
  }
};

template <>
struct Traits<Format::q8_0> : BlockLayout<Format::q8_0> {
  static constexpr Codes kCodes = Codes::centered;

  static QILN_INLINE void decode(Head, const Tile& tile, int column, Decoded& out) {
    QILN_UNROLL
    for (int q = 0; q < kQuads; ++q)
      out.quads[q] = load_plane(tile, q, column) ^ (128 - Dots<kOperands>::kOffset) * kEachByte;
    out.scale = load(tile.scales + column);
  }
};

template <>
struct Traits<Format::mxfp4> : BlockLayout<Format::mxfp4> {
  static constexpr Codes kCodes = Codes::five_bits;

  static QILN_INLINE void decode(Head, const Tile& tile, int column, Decoded& out) {
    // Twice the values of E2M1, made unsigned.
    constexpr int8_t kLevels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    constexpr int kZero = 12;
    static constexpr ByteTable<64> kTable = level_table(kLevels, 0, kZero);
    decode_planes(tile, column, out.quads);
    QILN_UNROLL
    for (Words& quad : out.quads) quad = lookup16(load_as<Words>(&kTable), quad);
    out.scale = mx_steps(tile.exponents + column, 1), out.offset = out.scale * -float(kZero);
  }
};

}  // namespace
}  // namespace qiln
