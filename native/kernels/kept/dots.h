// The activations that meet kept formats, and a block's dot products with their unsigned codes.
//
// Codes have at most six bits, so activations can use all of their eight, even on AVX2.
#pragma once

#include "vector/vector.h"

namespace qiln {
namespace {

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

struct PlainBlock {
  int8_t values[kBlock];    // within [-127, 127]
  uint32_t corrections[2];  // by half block: what takes 32 off every code
  float scale, sum;         // the sum of the values, which a block's offset multiplies
};

// How the products of a block add up.
enum class Sums {
  nibbles,  // codes below 16
  halves,   // codes below 32
  scaled,   // (code - 32), times a whole number for each half block
  bytes,    // see bytes.h
};

// Some columns of a tile, decoded: weight = code * scale + offset.
template <int kVectors>
struct Strip {
  Words quads[kQuads][kVectors];
  Words multipliers[2][kVectors];  // for Sums::scaled, which has no offsets
  Floats scales[kVectors], offsets[kVectors];
};

#ifdef QILN_LACKS_DOT_BYTES
// Products add up in 16 bits for as long as the codes allow. A lane has two such sums.
using Partial = Vector<uint16_t, 2 * kLanes>;
constexpr int quads_in_a_chain(Sums sums) { return sums == Sums::nibbles ? kQuads : kQuads / 2; }
constexpr int kKeptTileRows = 4, kKeptTileVectors = 2;  // the fastest on Zen 3

QILN_INLINE uint32_t correction(const Ints* half) {
  const Words sums = (Words)(half[0] + half[1]) * uint32_t(-32);
  return uint16_t(sums[0] + sums[1] + sums[4] + sums[5]) | (sums[2] + sums[3] + sums[6] + sums[7])
                                                               << 16;
}
QILN_INLINE Partial add_products(Partial sums, Words codes, Words inputs) {
  return settled(sums + (Partial)multiply_bytes(codes, inputs));
}
QILN_INLINE Words multiplier(Ints values) { return ((Words)values & 0xffff) | (Words)values << 16; }
QILN_INLINE Words widened(Partial sums, Words multiplier) {
  return multiply_shorts((Words)sums, multiplier);
}
#else
using Partial = Words;
constexpr int quads_in_a_chain(Sums sums) { return sums == Sums::scaled ? kQuads / 2 : kQuads; }
constexpr int kKeptTileRows = kDotTileRows, kKeptTileVectors = 2;

QILN_INLINE uint32_t correction(const Ints* half) {
  Words sums = {};
  for (int v = 0; v < kBlockVectors / 2; ++v) sums += (Words)half[v];
  return -32 * total<uint32_t>(sums);
}
QILN_INLINE Partial add_products(Partial sums, Words codes, Words inputs) {
  return dot_bytes(sums, codes, inputs);
}
QILN_INLINE Words multiplier(Ints values) { return (Words)values; }
QILN_INLINE Words widened(Partial sums, Words multiplier) { return sums * multiplier; }
#endif

QILN_INLINE void fill_plain(PlainBlock& block, const Ints* levels, float scale) {
  Words sums = {};
  QILN_UNROLL
  for (int v = 0; v < kBlockVectors; ++v) {
    store_bytes(block.values + v * kLanes, levels[v]);
    sums += (Words)levels[v];
  }
  for (int half = 0; half < 2; ++half)
    block.corrections[half] = correction(levels + half * kBlockVectors / 2);
  block.scale = scale, block.sum = int32_t(total<uint32_t>(sums));
}

// Adds one block's products to the totals of kRows rows. Each dot product is an exact integer.
template <Sums kSums, int kRows, int kVectors>
QILN_INLINE void add_block(const Strip<kVectors>& strip, const PlainBlock* x, float* totals) {
  constexpr int kChain = quads_in_a_chain(kSums);
  Words dots[kRows][kVectors] = {};
  QILN_UNROLL
  for (int chain = 0; chain < kQuads / kChain; ++chain) {
    Partial sums[kRows][kVectors];
    QILN_UNROLL
    for (int q = chain * kChain; q < (chain + 1) * kChain; ++q) {
      QILN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Words inputs = load_as<uint32_t>(x[r].values + kQuad * q) + Words{};
        const Words start = (kSums == Sums::scaled ? x[r].corrections[chain] : 0) + Words{};
        QILN_UNROLL
        for (int v = 0; v < kVectors; ++v)
          sums[r][v] =
              add_products(q % kChain ? sums[r][v] : (Partial)start, strip.quads[q][v], inputs);
      }
    }
    QILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v)
        dots[r][v] += widened(sums[r][v], kSums == Sums::scaled ? strip.multipliers[chain][v]
                                                                : multiplier(Ints{} + 1));
    }
  }
  QILN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats x_scale = splat(x[r].scale), x_sum = splat(x[r].sum);
    QILN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Floats product = to_floats((Ints)dots[r][v]) * strip.scales[v];
      if constexpr (kSums != Sums::scaled) product = fma(strip.offsets[v], x_sum, product);
      float* to = totals + r * kGroup + v * kLanes;
      store(to, fma(product, x_scale, load(to)));
    }
  }
}

}  // namespace
}  // namespace qiln
