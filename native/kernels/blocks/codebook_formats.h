// The formats whose codes are looked up in their matrix's Codebook: GGUF's IQ types.
// They only decode. src/qiln/targets/cpu/compile/codebooks.py makes the codebooks.
#pragma once

#include "kernels/blocks/checkpoint_formats.h"

namespace qiln {
namespace {

// The codebook's levels, as the dot products take them.
template <Operands kOperands>
QILN_INLINE Words levels_of(const Codebook& book) {
  return (Words)(load_as<Bytes>(book.levels) + uint8_t(Dots<kOperands>::kOffset));
}

// A pattern is two quads. Plane 0 has the low byte of each of a block's four indices, and the tail
// their high bits, the first lowest. Plane 1, if there is one, has signs, which are bit 2 of a
// code: bit p of each half byte belongs to the pth pair of quads.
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
      asm("" : "+m"(indices));  // or GCC would pick them out of the registers, which is slower
    }
  };

  static QILN_INLINE void decode(const Codebook& book, const Scales& head, const Opened& opened,
                                 int column, Decoded& out) {
    const auto& tile = opened.tile;
    const Words levels = levels_of<Octets::kOperands>(book);
    QILN_UNROLL
    for (int pair = 0; pair < kQuads / 2; ++pair) {
      Words codes = gather<2>(book.patterns, opened.indices[pair % 2] + 2 * column + pair / 2);
      if constexpr (Octets::kBits == 2) {
        const Words signs = load_plane(tile, 1, column);
        codes |= (pair < 3 ? signs << (2 - pair) : signs >> 1) & 0x44 * kEachByte;
      }
      out.quads[2 * pair] = lookup_low_halves(levels, codes);
      out.quads[2 * pair + 1] = lookup_low_halves(levels, codes >> 4);
    }
    // Each half block's weights are multiplied by (2 * its four bits + 1) / 8.
    const Words factors = load_words(tile.factors + column);
    set_multipliers(((ShortPairs)(factors << 1 | factors << 13) & 30) | 1, out);
    out.scale = load(head.scales + column) * 0.125f;
  }
};

// clang-format off
template <> struct Traits<Format::iq1> : Octets<Format::iq1> {};
template <> struct Traits<Format::iq2> : Octets<Format::iq2> {};
// clang-format on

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
    decode_planes(tile, column, out.quads);
    QILN_UNROLL
    for (Words& quad : out.quads) quad = lookup16(levels_of<Uneven::kOperands>(book), quad);
    out.scale = scale(head, tile, column);
  }
};

// clang-format off
template <> struct Traits<Format::iq4_nl> : Uneven<Format::iq4_nl> {};
template <> struct Traits<Format::iq4_xs> : Uneven<Format::iq4_xs> {};
// clang-format on

}  // namespace
}  // namespace qiln
