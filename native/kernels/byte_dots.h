// A block's dot products, where one instruction adds four byte products to each lane.
#pragma once

#include "vector/vector.h"

namespace qiln {
namespace {

template <Operands kOperands>
struct Dots {
  static constexpr int kTileRows =
      kOperands == Operands::fine ? (kDotTileRows + 1) / 2 : kDotTileRows;
  static constexpr int kTileVectors = kDotTileVectors;
  static constexpr int kOffset = kDotOffset;
  static constexpr int kTerms = kOperands == Operands::fine ? 2 : 1;

  struct Block {
    int8_t values[kTerms][kBlock];  // the low byte, signed, and then what is left over 256
    uint32_t correction;            // cancels the weights' offset
    float scale;
  };

  static QILN_INLINE void fill(Block& block, const Ints* levels) {
    Words sums = {};
    QILN_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      sums += (Words)levels[v];
      if constexpr (kTerms == 1) {
        store_bytes(block.values[0] + v * kLanes, levels[v]);
      } else {
        store_bytes(block.values[0] + v * kLanes, (Ints)((Words)levels[v] << 24) >> 24);
        store_bytes(block.values[1] + v * kLanes, (Ints)((Words)levels[v] + 128) >> 8);
      }
    }
    block.correction = -kOffset * total<uint32_t>(sums);
  }

  template <int kRows>
  static QILN_INLINE void multiply(const Words (*quads)[kQuads], const Block* x,
                                   Words (*dots)[kTileVectors]) {
    // A lone sum would wait on one chain of dot instructions, so it gets two.
    constexpr int kChains = kRows == 1 || kTerms == 2 ? 2 : 1;
    Words chains[kRows][kTileVectors][kChains] = {};
    QILN_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      QILN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        QILN_UNROLL
        for (int term = 0; term < kTerms; ++term) {
          const Words inputs = load_as<uint32_t>(x[r].values[term] + kQuad * q) + Words{};
          QILN_UNROLL
          for (int v = 0; v < kTileVectors; ++v) {
            Words& chain = chains[r][v][kTerms == 2 ? term : q % kChains];
            if (q == 0 && term == 0) chain += x[r].correction;
            chain = dot_bytes(chain, quads[v][q], inputs);
          }
        }
      }
    }
    QILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      QILN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        dots[r][v] = chains[r][v][0];
        if constexpr (kChains == 2) dots[r][v] += chains[r][v][1] << (kTerms == 2 ? 8 : 0);
      }
    }
  }
};

}  // namespace
}  // namespace qiln
