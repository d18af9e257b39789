// Products with float weights: exact matrices, LoRA, and both halves of attention.
#pragma once

#include "kernels/kernels.h"
#include "vector/vector.h"

namespace qiln {
namespace {

// `ahead` is prefetched at the pace at which the weights are read. With MXINT8 `exponents`, one
// per column, this call's sum is scaled before it joins the totals.
template <class Element, int kRows>
void float_tile(const FloatProduct& p, int first_row, uintptr_t ahead, const uint8_t* exponents) {
  constexpr int kAll = kGroup / kLanes;
  constexpr int kVectors =
      (kRows + 1) * kAll <= kFloatTileRows * kFloatTileVectors ? kAll : kFloatTileVectors;
  const float* x = p.x + first_row * p.x_stride;
  const size_t x_stride = p.x_stride, totals_stride = p.totals_stride;
  const int inputs = p.inputs;
  const bool resume = p.accumulate && !exponents;
  for (int column = 0; column < kGroup; column += kVectors * kLanes) {
    const Element* weights = static_cast<const Element*>(p.weights) + column;
    float* totals = p.totals + first_row * totals_stride + column;
    Floats sums[kRows][kVectors];
    QILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[r][v] = resume ? load(totals + r * totals_stride + v * kLanes) : Floats{};
    }
    for (int i = 0; i < inputs; ++i, weights += kGroup) {
      prefetch(ahead, sizeof(Element) * kVectors * kLanes);
      ahead += sizeof(Element) * kVectors * kLanes;
      Floats row[kVectors];
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v) row[v] = load(weights + v * kLanes);
      QILN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats input = splat(x[r * x_stride + i]);
        QILN_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(row[v], input, sums[r][v]);
      }
    }
    const bool accumulate = p.accumulate;
    QILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* to = totals + r * totals_stride + v * kLanes;
        if (sizeof(Element) == 1 && exponents)
          sums[r][v] =
              fma(sums[r][v], mx_steps(exponents + column + v * kLanes, kMxint8FractionBits),
                  accumulate ? load(to) : Floats{});
        store(to, sums[r][v]);
      }
    }
  }
}

template <class Element, int kRows = kFloatTileRows>
QILN_INLINE void float_rows(const FloatProduct& p, uintptr_t ahead,
                            const uint8_t* exponents = nullptr, int row = 0) {
  for (; row + kRows <= p.rows; row += kRows) float_tile<Element, kRows>(p, row, ahead, exponents);
  if constexpr (kRows > 1)
    if (row < p.rows) float_rows<Element, kRows - 1>(p, ahead, exponents, row);
}

void float_product(Format format, const FloatProduct& whole) {
  with_element(format, [&](auto element) {
    using Element = decltype(element);
    // Several passes over the weights should find them in the first-level cache.
    const int slab = whole.rows > 2 ? kPrefetchDistance / (kGroup * sizeof(Element)) : whole.inputs;
    FloatProduct p = whole;
    for (int first = 0; first < whole.inputs; first += slab, p.accumulate = true) {
      p.weights = static_cast<const Element*>(whole.weights) + size_t(first) * kGroup;
      p.x = whole.x + first;
      p.inputs = min(slab, whole.inputs - first);
      float_rows<Element>(p, reinterpret_cast<uintptr_t>(p.weights) + kPrefetchDistance);
    }
  });
}

void lora_shrink(Format format, const void* a, int rank, int inputs, const float* scales,
                 const float* x, float* out) {
  with_element(format, [&](auto element) {
    const auto* weights = static_cast<const decltype(element)*>(a);
    for (int first = 0; first < rank; first += kRankStep) {
      Sum sums[kRankStep];
      for (int i = 0; i < inputs; i += kSumLanes, weights += kRankStep * kSumLanes) {
        prefetch(reinterpret_cast<uintptr_t>(weights) + kPrefetchDistance,
                 sizeof element * kRankStep * kSumLanes);
        QILN_UNROLL
        for (int v = 0; v < kSumVectors; ++v) {
          const Floats input = load_first(x + i + v * kLanes, inputs - i - v * kLanes);
          QILN_UNROLL
          for (int r = 0; r < kRankStep; ++r)
            sums[r].partials[v] =
                fma(load(weights + r * kSumLanes + v * kLanes), input, sums[r].partials[v]);
        }
      }
      QILN_UNROLL
      for (int r = 0; r < kRankStep; ++r) out[first + r] = sums[r].finish() * scales[first + r];
    }
  });
}

void spread_totals(const float* totals, int rows, float* out, size_t stride) {
  for (int row = 0; row < rows; ++row, totals += kGroup, out += stride) {
    QILN_UNROLL
    for (int i = 0; i < kGroup; i += kLanes) store(out + i, load(totals + i));
  }
}

uint32_t read_memory(const MemoryRead& read) {
  Words seen = {};
  for (size_t at = 0; at + 64 <= read.bytes; at += 64)
    for (int stream = 0; stream < read.streams; ++stream) {
      const uint8_t* memory = read.from + stream * read.stride + at;
      if (read.lookahead) prefetch(reinterpret_cast<uintptr_t>(memory) + read.lookahead, 64);
      QILN_UNROLL
      for (size_t i = 0; i < 64; i += sizeof seen) seen ^= load_as<Words>(memory + i);
    }
  return total<uint32_t>(seen);
}

}  // namespace
}  // namespace qiln
