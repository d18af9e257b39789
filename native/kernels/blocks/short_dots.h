// A block's dot products, where multiplications give, or take, 16-bit numbers: AVX2 without VNNI.
#pragma once

#include "kernels/blocks/decoded.h"

namespace qiln {
namespace {

constexpr uint32_t kEachShort = 0x00010001;

// One half of each lane, repeated for both of an output's 16-bit sums.
QILN_INLINE Words multiplier(Ints values, uint32_t half = 0) {
  const Words places = (Words)(lane_numbers() % 4) * 0x04040404 + 0x01000100;
  return lookup16((Words)values, places + half * 0x02020202);
}

QILN_INLINE void set_multipliers(ShortPairs halves, Decoded& out) {
  for (int half = 0; half < 2; ++half) out.multipliers[half] = multiplier((Ints)halves, half);
}

// For int8 weights, which would saturate a sum of two byte products: both sides are widened.
template <Operands kOperands>
struct Dots {
  static constexpr int kOffset = 0, kTileRows = 4, kTileVectors = 1;

  struct Block : BlockScale<kOperands> {
    uint32_t pairs[kQuads][2];  // a quad's even inputs, and its odd ones
  };

  static QILN_INLINE void fill(Block& block, const Ints* levels) {
    QILN_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const auto shorts = __builtin_convertvector((Words)levels[v], Vector<uint16_t>);
      store(block.pairs[2 * v], Vector<uint16_t>{shorts[0], shorts[2], shorts[1], shorts[3],
                                                 shorts[4], shorts[6], shorts[5], shorts[7]});
    }
  }

  template <Codes, int kRows>
  static QILN_INLINE void multiply(const Decoded* strip, const Block* x, Words (*dots)[1]) {
    x = not_hoisted(x);
    QILN_UNROLL
    for (int pair = 0; pair < 2 * kQuads; ++pair) {
      const int q = pair / 2, odd = pair % 2;
      const Words weights = odd ? (Words)((Vector<int16_t, 2 * kLanes>)strip->quads[q] >> 8)
                                : multiply_bytes(kEachShort + Words{}, strip->quads[q]);
      QILN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Words products = multiply_shorts(weights, x[r].pairs[q][odd] + Words{});
        dots[r][0] = settled(pair ? dots[r][0] + products : products);
      }
    }
  }
};

// For all other weights. A block's quads are shared among kParts partial sums, in turn or in runs.
// Each is a pair of 16-bit lanes, and is widened once. It may wrap around on the way, but the
// correction brings it back to its true value, which activations.h keeps within 16 bits.
template <Operands kOperands, int kCodeOffset, int kParts, bool kInTurn, int kRowsAtOnce,
          int kVectorsAtOnce>
struct ShortSums {
  static constexpr int kOffset = kCodeOffset, kTileRows = kRowsAtOnce,
                       kTileVectors = kVectorsAtOnce;

  struct Block : BlockScale<kOperands> {
    int8_t values[kBlock];
    uint16_t corrections[kParts][2];
  };

  static QILN_INLINE void fill(Block& block, const Ints* levels) {
    constexpr int kRuns = kInTurn ? 1 : kParts;
    Words sums[kRuns] = {};  // a vector holds two quads
    QILN_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      store_bytes(block.values + v * kLanes, levels[v]);
      sums[v * kRuns / kBlockVectors] += (Words)levels[v];
    }
    QILN_UNROLL
    for (int part = 0; part < kParts; ++part) {
      Vector<uint32_t, kQuad> quads[2];
      std::memcpy(quads, &sums[part % kRuns], sizeof quads);
      const auto sum = kInTurn ? quads[part] : quads[0] + quads[1];
      block.corrections[part][0] = -kOffset * (sum[0] + sum[1]);
      block.corrections[part][1] = -kOffset * (sum[2] + sum[3]);
    }
  }

  template <Codes kCodes, int kRows, int kVectors>
  static QILN_INLINE void multiply(const Decoded* strip, const Block* x, Words (*dots)[kVectors]) {
    using Shorts = Vector<uint16_t, 2 * kLanes>;
    constexpr int kSums = kCodes == Codes::four_bits ? 1 : kParts, kSteps = kQuads / kSums;
    if constexpr (has_signed_weights(kOperands) || (kRows == 1 && kSums > 1)) x = not_hoisted(x);
    Shorts sums[kRows][kVectors][kSums];
    QILN_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      const int part = kInTurn ? q % kSums : q / kSteps, step = kInTurn ? q / kSums : q % kSteps;
      QILN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Words inputs = load_as<uint32_t>(x[r].values + kQuad * q) + Words{};
        const uint32_t start = has_offset(kCodes) ? 0 : load_as<uint32_t>(x[r].corrections[part]);
        QILN_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Shorts& sum = sums[r][v][part];
          if (step == 0) sum = (Shorts)(start + Words{});
          sum = settled(sum + (Shorts)multiply_bytes(strip[v].quads[q], inputs));
          if (step < kSteps - 1) continue;
          const Words by = has_multipliers(kCodes) ? strip[v].multipliers[2 * part / kSums]
                                                   : kEachShort + Words{};
          const Words wide = multiply_shorts((Words)sum, by);
          dots[r][v] = part ? settled(dots[r][v] + wide) : wide;
        }
      }
    }
  }
};

// The register tiles are the fastest on Zen 3.
template <>
struct Dots<Operands::int7_by_int8> : ShortSums<Operands::int7_by_int8, 64, 2, true, 2, 1> {};
template <>
struct Dots<Operands::uint6_by_int8> : ShortSums<Operands::uint6_by_int8, 32, 2, false, 4, 2> {};
template <>
struct Dots<Operands::uint8_by_int8> : ShortSums<Operands::uint8_by_int8, 128, 4, false, 3, 2> {};

}  // namespace
}  // namespace qiln
