// A block's dot products, where multiplications give, or take, 16-bit numbers: AVX2 without VNNI.
#pragma once

#include "vector/vector.h"

namespace qiln {
namespace {

using Shorts = Vector<int16_t, 2 * kLanes>;
using WrappingShorts = Vector<uint16_t, 2 * kLanes>;
constexpr uint32_t kEachShort = 0x00010001;

// int8 weights would saturate a sum of two byte products, so both sides are widened.
template <Operands kOperands>
struct Dots {
  static constexpr int kTileRows = 4, kTileVectors = 1;
  static constexpr int kOffset = 0;

  struct Block {
    uint32_t pairs[kQuads][2];  // a quad's even inputs, and its odd ones
    float scale;
  };

  static QILN_INLINE void fill(Block& block, const Ints* levels) {
    QILN_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const auto shorts = __builtin_convertvector((Words)levels[v], Vector<uint16_t>);
      store(block.pairs[2 * v], Vector<uint16_t>{shorts[0], shorts[2], shorts[1], shorts[3],
                                                 shorts[4], shorts[6], shorts[5], shorts[7]});
    }
  }

  template <int kRows>
  static QILN_INLINE void multiply(const Words (*quads)[kQuads], const Block* x,
                                   Words (*dots)[kTileVectors]) {
    QILN_UNROLL
    for (int pair = 0; pair < 2 * kQuads; ++pair) {
      const int q = pair / 2, odd = pair % 2;
      const Words weights = odd ? (Words)((Shorts)quads[0][q] >> 8)
                                : multiply_bytes(kEachShort + Words{}, quads[0][q]);
      QILN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Words products = multiply_shorts(weights, x[r].pairs[q][odd] + Words{});
        dots[r][0] = settled(pair ? dots[r][0] + products : products);
      }
    }
  }
};

// Narrow weights are summed in 16 bits, a strand to a lane, and widened once. The sums wrap around
// on the way, but the correction brings them back to their true values, which kStrandLimit bounds.
template <>
struct Dots<Operands::narrow> {
  static constexpr int kTileRows = 2, kTileVectors = 1;
  static constexpr int kOffset = 64;  // makes them unsigned, and keeps a pair's sum within 16 bits

  struct Block {
    int8_t values[kBlock];
    uint16_t corrections[2][2];  // by strand: cancel the weights' offset
    float scale;
  };

  static QILN_INLINE void fill(Block& block, const Ints* levels) {
    Words sums = {};
    QILN_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      store_bytes(block.values + v * kLanes, levels[v]);
      sums += (Words)levels[v];
    }
    QILN_UNROLL
    for (int strand = 0; strand < 4; ++strand)
      block.corrections[strand / 2][strand % 2] =
          -kOffset * (sums[2 * strand] + sums[2 * strand + 1]);
  }

  template <int kRows>
  static QILN_INLINE void multiply(const Words (*quads)[kQuads], const Block* x,
                                   Words (*dots)[kTileVectors]) {
    WrappingShorts strands[kRows][2];
    QILN_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      QILN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        WrappingShorts& sums = strands[r][q % 2];
        if (q < 2) sums = (WrappingShorts)(load_as<uint32_t>(x[r].corrections[q]) + Words{});
        const Words inputs = load_as<uint32_t>(x[r].values + kQuad * q) + Words{};
        sums = settled(sums + (WrappingShorts)multiply_bytes(quads[0][q], inputs));
      }
    }
    const Words ones = kEachShort + Words{};
    QILN_UNROLL
    for (int r = 0; r < kRows; ++r)
      dots[r][0] =
          multiply_shorts((Words)strands[r][0], ones) + multiply_shorts((Words)strands[r][1], ones);
  }
};

}  // namespace
}  // namespace qiln
