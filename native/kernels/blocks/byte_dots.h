// A block's dot products, where one instruction adds four byte products to each lane.
#pragma once

#include "kernels/blocks/decoded.h"

namespace qiln {
namespace {

QILN_INLINE Words multiplier(Ints values) { return (Words)values; }

QILN_INLINE void set_multipliers(ShortPairs halves, Decoded& out) {
  out.multipliers[0] = (Words)((Ints)((Words)halves << 16) >> 16);
  out.multipliers[1] = (Words)((Ints)halves >> 16);
}

template <Operands kOperands>
struct Dots {
  static constexpr bool kUnsigned = kOperands == Operands::uint6_by_int8;
  static constexpr int kOffset = kUnsigned ? 32 : kDotOffset;
  static constexpr int kTerms = kOperands == Operands::int8_by_int16 ? 2 : 1;
  static constexpr int kCorrections = has_signed_weights(kOperands) ? 1 : 2;  // for half blocks
  static constexpr int kTileRows = steps_in(kDotTileRows, kTerms);
  static constexpr int kTileVectors = has_signed_weights(kOperands) ? kDotTileVectors : 2;

  struct Block : BlockScale<kOperands> {
    int8_t values[kTerms][kBlock];  // the low byte, signed, and then what is left over 256
    uint32_t corrections[kCorrections];
  };

  static QILN_INLINE void fill(Block& block, const Ints* levels) {
    Words sums[kCorrections] = {};
    QILN_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      sums[v * kCorrections / kBlockVectors] += (Words)levels[v];
      if constexpr (kTerms == 1) {
        store_bytes(block.values[0] + v * kLanes, levels[v]);
      } else {
        store_bytes(block.values[0] + v * kLanes, (Ints)((Words)levels[v] << 24) >> 24);
        store_bytes(block.values[1] + v * kLanes, (Ints)((Words)levels[v] + 128) >> 8);
      }
    }
    QILN_UNROLL
    for (int i = 0; i < kCorrections; ++i)
      block.corrections[i] = -kOffset * total<uint32_t>(sums[i]);
  }

  template <Codes kCodes, int kRows, int kVectors>
  static QILN_INLINE void multiply(const Decoded* strip, const Block* x, Words (*dots)[kVectors]) {
    // There is a partial sum for each half block, or each term. A lone row with little to decode
    // would wait on one chain of dot instructions, so it gets two as well.
    constexpr bool kHalves = has_multipliers(kCodes);
    constexpr int kParts = kHalves || kTerms == 2 || (kRows == 1 && !kUnsigned) ? 2 : 1;
    Words sums[kRows][kVectors][kParts] = {};
    QILN_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      QILN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        QILN_UNROLL
        for (int term = 0; term < kTerms; ++term) {
          const int part = kHalves ? 2 * q / kQuads : kTerms == 2 ? term : q % kParts;
          const bool corrects =
              !has_offset(kCodes) && term == 0 && q % (kQuads / kCorrections) == 0;
          const Words inputs = load_as<uint32_t>(x[r].values[term] + kQuad * q) + Words{};
          QILN_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            Words& sum = sums[r][v][part];
            if (corrects) sum += x[r].corrections[q * kCorrections / kQuads];
            sum = dot_bytes(sum, strip[v].quads[q], inputs);
          }
        }
      }
    }
    QILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Words *sum = sums[r][v], *by = strip[v].multipliers;
        if constexpr (kHalves) dots[r][v] = sum[0] * by[0] + sum[1] * by[1];
        else if constexpr (kParts == 2) dots[r][v] = sum[0] + (sum[1] << 8 * (kTerms - 1));
        else dots[r][v] = sum[0];
      }
    }
  }
};

}  // namespace
}  // namespace qiln
