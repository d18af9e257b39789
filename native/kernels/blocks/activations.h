// Turns activations into the blocks of integers that the block formats' product reads.
//
// For some weights a block is scaled down a little further than its largest value asks, so that
// AVX2 can sum in 16 bits. Every instruction set does so, to give the same bits.
#pragma once

#include "vector/vector.h"

#ifdef QILN_LACKS_DOT_BYTES
#include "kernels/blocks/short_dots.h"
#else
#include "kernels/blocks/byte_dots.h"
#endif

namespace qiln {
namespace {

QILN_INLINE void load_block(const float* x, const float* column_scales, int first, int width,
                            Floats* values) {
  QILN_UNROLL
  for (int v = 0; v < kBlockVectors; ++v) {
    const int at = first + v * kLanes;
    values[v] = load_first(x + at, width - at);
    if (column_scales) values[v] *= load_first(column_scales + at, width - at);
  }
}

// Compared as integers, so that a NaN wins and reaches the result instead of vanishing.
QILN_INLINE float block_peak(const Floats* values) {
  Ints peaks = (Ints)abs(values[0]);
  QILN_UNROLL
  for (int v = 1; v < kBlockVectors; ++v) peaks = max(peaks, (Ints)abs(values[v]));
  return reinterpret<float>(largest<int32_t>(peaks));
}

using FloatQuad = Vector<float, kQuad>;

QILN_INLINE float largest_of(FloatQuad quad) {
  return fold<float, kQuad>(quad, [](FloatQuad a, FloatQuad b) { return max(a, b); });
}

// The least value that may become 127 beside int7 weights. Input i goes to partial sum i % 8 / 2,
// and the sizes of each one's eight levels may add up to 511. Rounding can add a half to each.
QILN_INLINE float int7_peak(const Floats* values) {
  constexpr int kLimit = INT16_MAX / 64 - 4;
  Floats sizes[kBlockVectors];
  QILN_UNROLL
  for (int v = 0; v < kBlockVectors; ++v) sizes[v] = abs(values[v]);
  FloatQuad quads[kQuads];
  std::memcpy(quads, sizes, sizeof quads);
  const FloatQuad even = (quads[0] + quads[2]) + (quads[4] + quads[6]);
  const FloatQuad odd = (quads[1] + quads[3]) + (quads[5] + quads[7]);
  const FloatQuad sums =
      FloatQuad{even[0], even[2], odd[0], odd[2]} + FloatQuad{even[1], even[3], odd[1], odd[3]};
  return largest_of(sums) * (127.0f / kLimit);
}

// The same beside uint8 weights, where it makes the steps about a quarter coarser. Two neighbours
// may add up to 128 in size. With the two at their place in the next quad, the four sizes may add
// up to 255.
QILN_INLINE float uint8_peak(const Floats* values) {
  FloatQuad quads[kQuads], reach = {};
  std::memcpy(quads, values, sizeof quads);
  const auto sizes = [](FloatQuad x) {
    return (FloatQuad)((Vector<uint32_t, kQuad>)x & 0x7fffffffu);
  };
  const auto pairs = [](FloatQuad x) { return x + FloatQuad{x[1], x[0], x[3], x[2]}; };
  QILN_UNROLL
  for (int q = 0; q < kQuads; q += 2) {
    const FloatQuad four = pairs(sizes(quads[q]) + sizes(quads[q + 1])) * (127.0f / 252);
    reach = max(max(reach, four), max(sizes(pairs(quads[q])), sizes(pairs(quads[q + 1]))));
  }
  return largest_of(reach);
}

// With two terms, each block is followed by one of what its rounding lost.
template <Operands kOperands, int kTerms>
void quantize_blocks(const float* x, const float* column_scales, int width, void* blocks,
                     size_t block_stride) {
  // The highest 16-bit level still splits into two signed bytes.
  constexpr float kTop = kOperands == Operands::int8_by_int16 ? 127 * 256 : 127;
  constexpr float kSteps = 254;  // of the second term, in one step of the first
  auto* out = static_cast<typename Dots<kOperands>::Block*>(blocks);
  for (int first = 0; first < width; first += kBlock, out += kTerms * block_stride) {
    Floats values[kBlockVectors];
    load_block(x, column_scales, first, width, values);
    float peak = max(1e-20f, block_peak(values));
    if constexpr (kOperands == Operands::int7_by_int8) peak = max(int7_peak(values), peak);
    if constexpr (kOperands == Operands::uint8_by_int8) peak = max(uint8_peak(values), peak);
    float gain = kTop / peak, scale = peak * (1 / kTop);
    QILN_UNROLL
    for (int term = 0; term < kTerms; ++term, gain = kSteps, scale *= 1 / kSteps) {
      Ints levels[kBlockVectors];
      Words sums[2] = {};
      QILN_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) {
        values[v] *= gain;
        levels[v] = round_to_ints(values[v]), values[v] -= round(values[v]);
        sums[2 * v / kBlockVectors] += (Words)levels[v];
      }
      Dots<kOperands>::fill(out[term], levels);
      out[term].scale = scale;
      if constexpr (kOperands == Operands::uint6_by_int8) {
        const uint32_t first = total<uint32_t>(sums[0]), second = total<uint32_t>(sums[1]);
        out[term].sum = int32_t(first + second);
        out[term].half_sums[0] = first, out[term].half_sums[1] = second;
      }
    }
  }
}

struct Quantizer {
  void (*quantize)(const float*, const float*, int, void*, size_t);
  size_t block_bytes;
};

template <Operands kOperands, int kTerms = 1>
constexpr Quantizer kQuantizer = {quantize_blocks<kOperands, kTerms>,
                                  kTerms * sizeof(typename Dots<kOperands>::Block)};

Quantizer quantizer(Operands operands) {
  switch (operands) {
    case Operands::int7_by_int8: return kQuantizer<Operands::int7_by_int8>;
    case Operands::int8_by_int8: return kQuantizer<Operands::int8_by_int8>;
    case Operands::int8_by_int16: return kQuantizer<Operands::int8_by_int16>;
    case Operands::uint6_by_int8: return kQuantizer<Operands::uint6_by_int8>;
    case Operands::uint6_by_two_int8: return kQuantizer<Operands::uint6_by_int8, 2>;
    case Operands::uint8_by_int8: return kQuantizer<Operands::uint8_by_int8>;
  }
  __builtin_trap();
}

void quantize_row(Operands operands, const float* x, const float* column_scales, int width,
                  void* blocks, size_t block_stride) {
  quantizer(operands).quantize(x, column_scales, width, blocks, block_stride);
}

size_t block_bytes(Operands operands) { return quantizer(operands).block_bytes; }

}  // namespace
}  // namespace qiln
