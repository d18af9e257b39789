// Products of quantised weights and quantised activations.
//
// A tile is decoded into registers once and then meets every row, so one loop serves decode and
// prefill. A block's dot product is an exact integer, and blocks are added in ascending order:
// neither the number of rows nor the instruction set can change a bit.
#pragma once

#include "kernels/float_product.h"
#include "kernels/formats/int4.h"
#include "kernels/formats/int8.h"
#include "kernels/formats/mxfp6.h"
#include "kernels/kept/product.h"

namespace qiln {
namespace {

template <class Dot>
struct DecodedStrip {
  Words quads[Dot::kTileVectors][kQuads];
  Floats scales[Dot::kTileVectors];
};

template <int kRows, class Dot>
QILN_INLINE void dot_rows(const DecodedStrip<Dot>& strip, const typename Dot::Block* x,
                          float* totals) {
  Words dots[kRows][Dot::kTileVectors];
  Dot::template multiply<kRows>(strip.quads, x, dots);
  QILN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats x_scale = splat(x[r].scale);
    QILN_UNROLL
    for (int v = 0; v < Dot::kTileVectors; ++v) {
      float* to = totals + r * kGroup + v * kLanes;
      store(to, fma(to_floats((Ints)dots[r][v]), strip.scales[v] * x_scale, load(to)));
    }
  }
}

// Takes kOddRows rows, and then, if kWholeTiles, the rest in whole register tiles. With the odd
// ones known at compile time, the decoded weights stay in registers.
template <class Packed, class Dot, int kOddRows, bool kWholeTiles>
void multiply_tiles(const void* tiles, int blocks, const void* __restrict activations, int rows,
                    float* __restrict totals) {
  constexpr int kStripColumns = Dot::kTileVectors * kLanes;
  constexpr size_t kStripBytes = sizeof(typename Packed::Layout) * kStripColumns / kGroup;
  const auto* tile = static_cast<const typename Packed::Layout*>(tiles);
  const auto* x = static_cast<const typename Dot::Block*>(activations);
  if (!kWholeTiles) rows = kOddRows;
  for (int i = 0; i < rows * kGroup; i += kLanes) store(totals + i, Floats{});
  for (int block = 0; block < blocks; ++block, ++tile, x += rows) {
    uintptr_t ahead = reinterpret_cast<uintptr_t>(tile) + kTileLookahead;
    for (int column = 0; column < kGroup; column += kStripColumns, ahead += kStripBytes) {
      prefetch(ahead, kStripBytes);  // a whole tile's at once would stall the arithmetic
      DecodedStrip<Dot> strip;
      QILN_UNROLL
      for (int v = 0; v < Dot::kTileVectors; ++v)
        strip.scales[v] = Packed::template decode<Dot>(*tile, column + v * kLanes, strip.quads[v]);
      if constexpr (kOddRows > 0) dot_rows<kOddRows>(strip, x, totals + column);
      if constexpr (kWholeTiles) {
        int row = kOddRows;
        do dot_rows<Dot::kTileRows>(strip, x + row, totals + row * kGroup + column);
        while ((row += Dot::kTileRows) < rows);
      }
    }
  }
}

template <class Packed, class Dot, int kOddRows = Dot::kTileRows>
QILN_INLINE void multiply_rows(const void* tiles, int blocks, const void* x, int rows,
                               float* totals) {
  constexpr int kTileRows = Dot::kTileRows;
  if constexpr (kOddRows > 0) {
    if (rows == kOddRows)
      return multiply_tiles<Packed, Dot, kOddRows, false>(tiles, blocks, x, rows, totals);
    if (rows % kTileRows != kOddRows)
      return multiply_rows<Packed, Dot, kOddRows - 1>(tiles, blocks, x, rows, totals);
  }
  if constexpr (kOddRows < kTileRows)
    multiply_tiles<Packed, Dot, kOddRows, true>(tiles, blocks, x, rows, totals);
}

void quantized_product(Format format, Operands operands, const void* tiles, int blocks,
                       const void* x, int rows, float* totals) {
  if (is_kept(format)) return kept_product(format, operands, tiles, blocks, x, rows, totals);
  with_packed(format, [&](auto tag) {
    using Packed = Traits<tag.kValue>;
    constexpr Operands kUsual = Packed::Layout::kOperands;
    if constexpr (kUsual == Operands::full)
      if (operands == Operands::fine)
        return multiply_rows<Packed, Dots<Operands::fine>>(tiles, blocks, x, rows, totals);
    multiply_rows<Packed, Dots<kUsual>>(tiles, blocks, x, rows, totals);
  });
}

}  // namespace
}  // namespace qiln
