// The formats whose codes are looked up in their matrix's Codebook: GGUF's IQ types.
// They only decode. src/qiln/targets/cpu/compile/codebooks.py makes the codebooks.
#pragma once

#include "kernels/blocks/checkpoint_formats.h"

namespace qiln {
namespace {

// Turns four-bit codes into what the dot products take. Each byte holds two quads' codes.
template <Operands kOperands>
QILN_INLINE void look_up_levels(const Codebook& book, Words codes, Words& low, Words& high) {
  const Words table = (Words)(load_as<Bytes>(book.levels) + uint8_t(Dots<kOperands>::kOffset));
  low = lookup16(table, codes & 15 * kEachByte);
  high = lookup16(table, codes >> 4 & 15 * kEachByte);
}

// In a plane of signs, bit `pair` of each half byte belongs to that pair of quads.
QILN_INLINE Words with_signs(Words codes, Words signs, int pair) {
  return codes | (signs << (3 - pair) & 0x88 * kEachByte);
}

// A pattern is two quads. Plane 0 has the low byte of each of a block's four indices, and the tail
// their high bits, the first lowest. Plane 1, if there is one, has signs.
template <Format kFormat>
struct Octets : BlockLayout<kFormat> {
  static constexpr Codes kCodes = Codes::half_blocks;

  // A whole tile's indices are put together at once, so that few loads wait for their stores.
  struct Opened {
    const typename Octets::Tile& tile;
    alignas(Words) uint16_t indices[2][2 * kGroup];  // each output has two in each row

    QILN_INLINE Opened(const typename Octets::Tile& tile) : tile(tile) {
      constexpr int kHighBits = 2 * sizeof tile.high / kGroup;
      constexpr uint32_t kLow = 0x00ff00ff, kHigh = ((1 << kHighBits) - 1) * 0x01000100;
      QILN_UNROLL
      for (int column = 0; column < kGroup; column += kLanes) {
        const Words low = load_plane(tile, 0, column);
        Words high = load_words(tile.high[0] + column);
        if constexpr (kHighBits == 2) high |= high << 12;
        else high |= load_words(tile.high[1] + column) << 16;
        store(indices[0] + 2 * column, (low & kLow) | (high << 8 & kHigh));
        store(indices[1] + 2 * column, (low >> 8 & kLow) | (high << (8 - kHighBits) & kHigh));
      }
    }
  };

  static QILN_INLINE void decode(const Codebook& book, const Scales& head, const Opened& opened,
                                 int column, Decoded& out) {
    const auto& tile = opened.tile;
    QILN_UNROLL
    for (int pair = 0; pair < kQuads / 2; ++pair) {
      Words codes = gather<2>(book.patterns, opened.indices[pair % 2] + 2 * column + pair / 2);
      if constexpr (Octets::kBits == 2)
        codes = with_signs(codes, load_plane(tile, 1, column), pair);
      look_up_levels<Octets::kOperands>(book, codes, out.quads[2 * pair], out.quads[2 * pair + 1]);
    }
    // Each half block's weights are multiplied by (2 * its four bits + 1) / 8.
    const Words factors = load_words(tile.factors + column);
    out.multipliers[0] = multiplier((Ints)((factors << 1 & 30) | 1));
    out.multipliers[1] = multiplier((Ints)(factors >> 3 | 1));
    out.scale = load(head.scales + column) * 0.125f;
  }
};

// clang-format off
template <> struct Traits<Format::iq1> : Octets<Format::iq1> {};
template <> struct Traits<Format::iq2> : Octets<Format::iq2> {};
// clang-format on

// A pattern is one quad. Planes 0 and 1 have the eight indices, and plane 2 has signs.
template <>
struct Traits<Format::iq3_xxs> : BlockLayout<Format::iq3_xxs> {
  static constexpr Codes kCodes = Codes::centered;

  static QILN_INLINE void decode(const Codebook& book, const Head& head, const Tile& tile,
                                 int column, Decoded& out) {
    QILN_UNROLL
    for (int q = 0; q < kQuads; q += 2) {
      const uint8_t* indices = tile.planes[q / kQuad] + kQuad * column + q % kQuad;
      const Words sizes =
          gather<kQuad>(book.patterns, indices) | gather<kQuad>(book.patterns, indices + 1) << 4;
      look_up_levels<kOperands>(book, with_signs(sizes, load_plane(tile, 2, column), q / 2),
                                out.quads[q], out.quads[q + 1]);
    }
    out.scale = load(head.scales + column) * load(tile.factors + column) * 0.25f;
  }
};

// Four-bit codes, in the planes of q4_0.
template <Format kFormat>
struct Uneven : BlockLayout<kFormat> {
  static constexpr Codes kCodes = Codes::centered;

  static QILN_INLINE Floats scale(Nothing, const Scales& tail, int column) {
    return load(tail.scales + column);
  }
  static QILN_INLINE Floats scale(const Scales& head, const Factors& tail, int column) {
    return load(head.scales + column) * load(tail.factors + column);
  }

  static QILN_INLINE void decode(const Codebook& book, const typename Uneven::Head& head,
                                 const typename Uneven::Tile& tile, int column, Decoded& out) {
    QILN_UNROLL
    for (int p = 0; p < 4; ++p)
      look_up_levels<Uneven::kOperands>(book, load_plane(tile, p, column), out.quads[p],
                                        out.quads[p + 4]);
    out.scale = scale(head, tile, column);
  }
};

// clang-format off
template <> struct Traits<Format::iq4_nl> : Uneven<Format::iq4_nl> {};
template <> struct Traits<Format::iq4_xs> : Uneven<Format::iq4_xs> {};
// clang-format on

}  // namespace
}  // namespace qiln
