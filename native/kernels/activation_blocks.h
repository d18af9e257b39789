// Turns activations into the blocks of integers that quantised products read.
#pragma once

#include "kernels/kept/bytes.h"
#include "vector/vector.h"

#ifdef QILN_LACKS_DOT_BYTES
#include "kernels/short_dots.h"
#else
#include "kernels/byte_dots.h"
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

// Compared as integers, so that a NaN wins and spoils the result instead of vanishing.
QILN_INLINE float block_peak(const Floats* values) {
  Ints peaks = (Ints)abs(values[0]);
  QILN_UNROLL
  for (int v = 1; v < kBlockVectors; ++v) peaks = max(peaks, (Ints)abs(values[v]));
  return reinterpret<float>(largest<int32_t>(peaks));
}

// The largest sum of sizes in one strand.
QILN_INLINE float heaviest_strand(const Floats* values) {
  using Quad = Vector<float, kQuad>;
  Floats sizes[kBlockVectors];
  QILN_UNROLL
  for (int v = 0; v < kBlockVectors; ++v) sizes[v] = abs(values[v]);
  Quad quads[kQuads];
  std::memcpy(quads, sizes, sizeof quads);
  const Quad even = (quads[0] + quads[2]) + (quads[4] + quads[6]);
  const Quad odd = (quads[1] + quads[3]) + (quads[5] + quads[7]);
  const Quad strands =
      Quad{even[0], even[2], odd[0], odd[2]} + Quad{even[1], even[3], odd[1], odd[3]};
  return fold<float, kQuad>(strands, [](Quad a, Quad b) { return max(a, b); });
}

template <Operands kOperands>
void quantize_blocks(const float* x, const float* column_scales, int width, void* blocks,
                     size_t block_stride) {
  // The highest fine level still splits into two signed bytes.
  constexpr float kTop = kOperands == Operands::fine ? 127 * 256 : 127;
  auto* out = static_cast<typename Dots<kOperands>::Block*>(blocks);
  for (int first = 0; first < width; first += kBlock, out += block_stride) {
    Floats values[kBlockVectors];
    load_block(x, column_scales, first, width, values);
    float peak = max(1e-20f, block_peak(values));
    // Rounding can add a half to each of a strand's eight levels.
    if constexpr (kOperands == Operands::narrow)
      peak = max(heaviest_strand(values) * (kTop / (kStrandLimit - 4)), peak);
    const float inverse = kTop / peak;
    Ints levels[kBlockVectors];
    QILN_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) levels[v] = round_to_ints(values[v] * inverse);
    Dots<kOperands>::fill(*out, levels);
    out->scale = peak * (1 / kTop);
  }
}

constexpr int kFineSteps = 254;  // of the second term, in one step of the first

// With two terms, each block is followed by one of what its rounding lost.
template <int kTerms>
void quantize_plain(const float* x, const float* column_scales, int width, void* blocks,
                    size_t block_stride) {
  auto* out = static_cast<PlainBlock*>(blocks);
  for (int first = 0; first < width; first += kBlock, out += kTerms * block_stride) {
    Floats values[kBlockVectors];
    load_block(x, column_scales, first, width, values);
    const float peak = max(1e-20f, block_peak(values));
    float gain = 127 / peak, scale = peak * (1.0f / 127);
    QILN_UNROLL
    for (int term = 0; term < kTerms; ++term, gain = kFineSteps, scale *= 1.0f / kFineSteps) {
      Ints levels[kBlockVectors];
      QILN_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) {
        values[v] *= gain;
        levels[v] = round_to_ints(values[v]), values[v] -= round(values[v]);
      }
      fill_plain(out[term], levels, scale);
    }
  }
}

void quantize_tight(const float* x, const float* column_scales, int width, void* blocks,
                    size_t block_stride) {
  auto* out = static_cast<TightBlock*>(blocks);
  for (int first = 0; first < width; first += kBlock, out += block_stride) {
    Floats values[kBlockVectors];
    load_block(x, column_scales, first, width, values);
    const float peak = tight_peak(values, max(1e-20f, block_peak(values))), gain = 127 / peak;
    Ints levels[kBlockVectors];
    QILN_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) levels[v] = round_to_ints(values[v] * gain);
    fill_tight(*out, levels, peak * (1.0f / 127));
  }
}

struct Quantizer {
  void (*quantize)(const float*, const float*, int, void*, size_t);
  size_t block_bytes;
};

Quantizer quantizer(Operands operands) {
  using O = Operands;
  switch (operands) {
    case O::narrow: return {quantize_blocks<O::narrow>, sizeof(Dots<O::narrow>::Block)};
    case O::full: return {quantize_blocks<O::full>, sizeof(Dots<O::full>::Block)};
    case O::fine: return {quantize_blocks<O::fine>, sizeof(Dots<O::fine>::Block)};
    case O::plain: return {quantize_plain<1>, sizeof(PlainBlock)};
    case O::plain_fine: return {quantize_plain<2>, 2 * sizeof(PlainBlock)};
    case O::tight: return {quantize_tight, sizeof(TightBlock)};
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
