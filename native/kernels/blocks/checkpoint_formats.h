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
    decode_planes(tile, column, out.quads);
    Ints offsets[2];
    for (int half = 0; half < 2; ++half) {
      const Ints pair = (Ints)load_words(tile.pairs[half] + column);
      out.multipliers[half] = multiplier(pair & 15), offsets[half] = pair >> 4;
    }
    const Floats unit = load(head.offsets + column);
    out.scale = load(head.scales + column), out.offset = unit * to_floats(offsets[0]);
    out.offset_step = unit * to_floats(offsets[1] - offsets[0]);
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
