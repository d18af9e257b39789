// Products of quantised weights and quantised activations.
//
// A tile is decoded into registers once and then meets every row, so one loop serves decode and
// prefill. A block's dot product is an exact integer, and blocks are added in ascending order:
// neither the number of rows nor the instruction set can change a bit.
#pragma once

#include "kernels/activation_blocks.h"
#include "kernels/float_product.h"

namespace qiln {
namespace {

constexpr uint32_t kEachByte = 0x01010101;

using NarrowDots = Dots<Operands::narrow>;

struct ByteTable {
  uint8_t entries[64];
};

// Entry i is levels[i % 16] + step * (i / 16), with the offset that the dot products want.
constexpr ByteTable narrow_table(const int8_t (&levels)[16], int step) {
  ByteTable table{};
  for (int i = 0; i < 64; ++i)
    table.entries[i] = static_cast<uint8_t>(levels[i % 16] + step * (i / 16) + NarrowDots::kOffset);
  return table;
}

// A decoder gives the quads, and the scales, of the kLanes outputs from `column` on.
template <Operands kOperands>
struct Int8Decoder {
  using Tile = Int8Tile;
  using Dot = Dots<kOperands>;

  static QILN_INLINE Floats decode(const Tile& tile, int column, Words* quads) {
    QILN_UNROLL
    for (int q = 0; q < kQuads; ++q)
      quads[q] = load_as<Words>(tile.planes[q] + kQuad * column) ^ (Dot::kOffset * kEachByte);
    return load(tile.scales + column);
  }
};

struct Mxfp6Decoder {
  using Tile = Mxfp6Tile;
  using Dot = NarrowDots;

  static QILN_INLINE Floats decode(const Tile& tile, int column, Words* quads) {
    QILN_UNROLL
    for (int half = 0; half < 2; ++half, quads += 4) {
      const auto plane = [&](int i) {
        return load_as<Words>(tile.planes[3 * half + i] + kQuad * column);
      };
      const Words a = plane(0), b = plane(1), c = plane(2);
#ifdef QILN_HAS_LOOKUP64
      static constexpr ByteTable kTable = narrow_table(kMxfp6Base, 4);
      const Table64 table = load_as<Table64>(&kTable);
      const auto splice = [](uint32_t mask, Words low, Words high) {
        return high ^ ((low ^ high) & (mask * kEachByte));
      };
      quads[0] = lookup64(table, a), quads[1] = lookup64(table, b), quads[2] = lookup64(table, c);
      quads[3] = lookup64(table, splice(15, splice(3, a >> 6, b >> 4), c >> 2));
#else
      static constexpr ByteTable kTable = narrow_table(kMxfp6Base, 0);
      const auto level = [](Words nibbles, Words fours) {
        return (Words)((Bytes)lookup16(load_as<Words>(&kTable), nibbles) +
                       (Bytes)(fours & 12 * kEachByte));
      };
      const auto in_place = [&](Words codes) { return level(codes & 15 * kEachByte, codes >> 2); };
      quads[0] = in_place(a), quads[1] = in_place(b), quads[2] = in_place(c);
      quads[3] = level((a >> 6 & 3 * kEachByte) | (b >> 4 & 12 * kEachByte), c >> 4);
#endif
    }
    return mx_steps(tile.exponents + column, kMxfp6FractionBits);
  }
};

struct Int4Decoder {
  using Tile = Int4Tile;
  using Dot = NarrowDots;

  static QILN_INLINE Words level(Words codes) {
    static constexpr ByteTable kTable = narrow_table(kInt4Levels, 0);
#ifdef QILN_HAS_LOOKUP64
    return lookup64(load_as<Table64>(&kTable), codes);
#else
    return lookup16(load_as<Words>(&kTable), codes & 15 * kEachByte);
#endif
  }

  static QILN_INLINE Floats decode(const Tile& tile, int column, Words* quads) {
    QILN_UNROLL
    for (int q = 0; q < kQuads; q += 2) {
      const Words codes = load_as<Words>(tile.planes[q / 2] + kQuad * column);
      quads[q] = level(codes), quads[q + 1] = level(codes >> 4);
    }
    return load(tile.scales + column);
  }
};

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
template <class Decoder, int kOddRows, bool kWholeTiles>
void multiply_tiles(const void* tiles, int blocks, const void* __restrict activations, int rows,
                    float* __restrict totals) {
  using Dot = typename Decoder::Dot;
  constexpr int kStripColumns = Dot::kTileVectors * kLanes;
  constexpr size_t kStripBytes = sizeof(typename Decoder::Tile) * kStripColumns / kGroup;
  const auto* tile = static_cast<const typename Decoder::Tile*>(tiles);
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
        strip.scales[v] = Decoder::decode(*tile, column + v * kLanes, strip.quads[v]);
      if constexpr (kOddRows > 0) dot_rows<kOddRows>(strip, x, totals + column);
      if constexpr (kWholeTiles) {
        int row = kOddRows;
        do dot_rows<Dot::kTileRows>(strip, x + row, totals + row * kGroup + column);
        while ((row += Dot::kTileRows) < rows);
      }
    }
  }
}

template <class Decoder, int kOddRows = Decoder::Dot::kTileRows>
QILN_INLINE void multiply_rows(const void* tiles, int blocks, const void* x, int rows,
                               float* totals) {
  constexpr int kTileRows = Decoder::Dot::kTileRows;
  if constexpr (kOddRows > 0) {
    if (rows == kOddRows)
      return multiply_tiles<Decoder, kOddRows, false>(tiles, blocks, x, rows, totals);
    if (rows % kTileRows != kOddRows)
      return multiply_rows<Decoder, kOddRows - 1>(tiles, blocks, x, rows, totals);
  }
  if constexpr (kOddRows < kTileRows)
    multiply_tiles<Decoder, kOddRows, true>(tiles, blocks, x, rows, totals);
}

void quantized_product(Format format, Operands operands, const void* tiles, int blocks,
                       const void* x, int rows, float* totals) {
  if (format == Format::mxfp6) multiply_rows<Mxfp6Decoder>(tiles, blocks, x, rows, totals);
  else if (format == Format::int4) multiply_rows<Int4Decoder>(tiles, blocks, x, rows, totals);
  else if (operands == Operands::full)
    multiply_rows<Int8Decoder<Operands::full>>(tiles, blocks, x, rows, totals);
  else multiply_rows<Int8Decoder<Operands::fine>>(tiles, blocks, x, rows, totals);
}

}  // namespace
}  // namespace qiln
