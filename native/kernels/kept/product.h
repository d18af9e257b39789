// Products of kept formats. As in quantized_product.h, blocks are added in ascending order, so
// neither the number of rows nor the instruction set can change a bit.
#pragma once

#include "kernels/kept/decoding.h"

namespace qiln {
namespace {

// Not inlined: all the formats that add up alike share it. With __restrict, GCC would hoist the
// strip's loads out of the loop, and then spill them.
template <Sums kSums, int kRows = kSums == Sums::bytes ? kByteTileRows : kKeptTileRows, class Block>
__attribute__((noinline)) void add_rows(const Strip<kKeptTileVectors>& strip, const Block* x,
                                        int rows, float* totals) {
  for (; rows >= kRows; rows -= kRows, x += kRows, totals += kRows * kGroup)
    add_block<kSums, kRows>(strip, x, totals);
  if constexpr (kRows > 1)
    if (rows) add_rows<kSums, kRows - 1>(strip, x, rows, totals);
}

// A lone row meets the codes while they are in registers.
template <class Layout, bool kOneRow, class Block>
void multiply_kept(const void* group, int blocks, const Block* x, int rows,
                   float* __restrict totals) {
  constexpr int kVectors = kOneRow ? 1 : kKeptTileVectors, kColumns = kVectors * kLanes;
  // With its share of the head.
  constexpr size_t kStripBytes = steps_in(
      (Layout::kTileBytes * Layout::kRun + Layout::kHeadBytes) * kColumns, Layout::kRun * kGroup);
  for (int i = 0; i < rows * kGroup; i += kLanes) store(totals + i, Floats{});
  uintptr_t ahead = reinterpret_cast<uintptr_t>(group) + kTileLookahead;
  each_tile<Layout>(static_cast<const uint8_t*>(group), blocks, [&](int, auto run, auto tile) {
    _Pragma("GCC unroll 1") for (int column = 0; column < kGroup; column += kColumns) {
      prefetch(ahead, kStripBytes), ahead += kStripBytes;
      Strip<kVectors> strip;
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v)
        decode_kept<Layout>(run, tile, column + v * kLanes, strip, v);
      if constexpr (kOneRow) add_block<kSumsOf<Layout>, 1>(strip, x, totals + column);
      else add_rows<kSumsOf<Layout>>(strip, x, rows, totals + column);
    }
    x += rows;
  });
}

void kept_product(Format format, Operands operands, const void* group, int blocks, const void* x,
                  int rows, float* totals) {
  const auto multiply = [&](int count, float* to) {
    with_kept(format, [&](auto layout) {
      using Layout = decltype(layout);
      const auto with = [&](const auto* from) {
        if (count == 1) multiply_kept<Layout, true>(group, blocks, from, count, to);
        else multiply_kept<Layout, false>(group, blocks, from, count, to);
      };
      if constexpr (Layout::kBits == 8) with(static_cast<const TightBlock*>(x));
      else with(static_cast<const PlainBlock*>(x));
    });
  };
  if (operands != Operands::plain_fine) return multiply(rows, totals);
  alignas(64) float terms[kMaxProductRows][2][kGroup];
  multiply(2 * rows, terms[0][0]);
  for (int row = 0; row < rows; ++row)
    for (int i = 0; i < kGroup; i += kLanes)
      store(totals + row * kGroup + i, load(terms[row][0] + i) + load(terms[row][1] + i));
}

}  // namespace
}  // namespace qiln
