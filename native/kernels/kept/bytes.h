// Products with Q8_0's values: eight-bit codes, which stand for code - 128.
//
// AVX2 would have to widen both sides to 16 bits, as it does for int8. Here activations are instead
// scaled so that byte products cannot overflow, which makes their steps about a quarter
// coarser. Every instruction set does so, to give the same bits.
#pragma once

#include "kernels/kept/dots.h"

namespace qiln {
namespace {

constexpr int kQuadPairs = kQuads / 2;

// Two neighbours add up to at most 128 in size, which keeps their products with codes in 16 bits.
// With the two at their place in the other quad of the pair, the four sizes add up to at most 255.
struct TightBlock {
  int8_t values[kBlock];
  uint32_t corrections[kQuadPairs];  // what takes 128 off every code
  float scale;
};

// The value that may become 127, leaving room for each level to round up.
QILN_INLINE float tight_peak(const Floats* values, float peak) {
  using Quad = Vector<float, kQuad>;
  Quad quads[kQuads], reach = {};
  std::memcpy(quads, values, sizeof quads);
  const auto sizes = [](Quad x) { return (Quad)((Vector<uint32_t, kQuad>)x & 0x7fffffffu); };
  const auto pairs = [](Quad x) { return x + Quad{x[1], x[0], x[3], x[2]}; };
  QILN_UNROLL
  for (int q = 0; q < kQuads; q += 2) {
    const Quad four = pairs(sizes(quads[q]) + sizes(quads[q + 1])) * (127.0f / 252);
    reach = max(max(reach, four), max(sizes(pairs(quads[q])), sizes(pairs(quads[q + 1]))));
  }
  return max(fold<float, kQuad>(reach, [](Quad a, Quad b) { return max(a, b); }), peak);
}

#ifdef QILN_LACKS_DOT_BYTES
constexpr int kByteTileRows = 3;
constexpr bool kUnsignedBytes = true;

QILN_INLINE Words add_two_quads(Words dots, Words start, Words a, Words x, Words b, Words y) {
  const Partial sums = add_products(add_products((Partial)start, a, x), b, y);
  return settled(dots + widened(sums, multiplier(Ints{} + 1)));
}
#else
constexpr int kByteTileRows = kKeptTileRows;
constexpr bool kUnsignedBytes = kDotOffset != 0;

QILN_INLINE Words add_two_quads(Words dots, Words start, Words a, Words x, Words b, Words y) {
  return dot_bytes(dot_bytes(dots + start, a, x), b, y);
}
#endif

QILN_INLINE void fill_tight(TightBlock& block, const Ints* levels, float scale) {
  QILN_UNROLL
  for (int v = 0; v < kBlockVectors; ++v) store_bytes(block.values + v * kLanes, levels[v]);
  QILN_UNROLL
  for (int pair = 0; pair < kQuadPairs; ++pair) {
    const int8_t* x = block.values + 2 * kQuad * pair;
    const uint32_t low = -128 * (x[0] + x[1] + x[4] + x[5]),
                   high = -128 * (x[2] + x[3] + x[6] + x[7]);
    block.corrections[pair] = kSame<Partial, Words> ? low + high : (low & 0xffff) | high << 16;
  }
  block.scale = scale;
}

template <Sums, int kRows, int kVectors>
QILN_INLINE void add_block(const Strip<kVectors>& strip, const TightBlock* x, float* totals) {
  Words dots[kRows][kVectors] = {};
  QILN_UNROLL
  for (int q = 0; q < kQuads; q += 2) {
    QILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto inputs = [&](int quad) {
        return load_as<uint32_t>(x[r].values + kQuad * quad) + Words{};
      };
      const Words start = (kUnsignedBytes ? x[r].corrections[q / 2] : 0) + Words{};
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v)
        dots[r][v] = add_two_quads(dots[r][v], start, strip.quads[q][v], inputs(q),
                                   strip.quads[q + 1][v], inputs(q + 1));
    }
  }
  QILN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    QILN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* to = totals + r * kGroup + v * kLanes;
      store(to, fma(to_floats((Ints)dots[r][v]) * strip.scales[v], splat(x[r].scale), load(to)));
    }
  }
}

}  // namespace
}  // namespace qiln
