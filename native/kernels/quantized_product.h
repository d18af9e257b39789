// Products of quantised weights and int8 activations.
//
// A tile is decoded into registers once and then meets every row, so one loop serves decode and
// prefill. A block's dot product is an exact integer, and blocks are added in ascending order:
// neither the number of rows nor the instruction set can change a bit.
#pragma once

#include "kernels/float_product.h"

namespace qiln {
namespace {

constexpr uint32_t kEachByte = 0x01010101;

struct ByteTable {
  uint8_t entries[64];
};

// Entry i is levels[i % 16] + step * (i / 16), with the offset that dot_narrow wants.
constexpr ByteTable narrow_table(const int8_t (&levels)[16], int step) {
  ByteTable table{};
  for (int i = 0; i < 64; ++i)
    table.entries[i] = static_cast<uint8_t>(levels[i % 16] + step * (i / 16) + kNarrowOffset);
  return table;
}

// A decoder gives the quads, and the scales, of the kLanes outputs from `column` on.
struct Int8Decoder {
  using Tile = Int8Tile;
  static constexpr bool kNarrow = false;

  static QILN_INLINE Floats decode(const Tile& tile, int column, Words* quads) {
    QILN_UNROLL
    for (int q = 0; q < kQuads; ++q)
      quads[q] = load_as<Words>(tile.planes[q] + kQuad * column) ^ (kFullOffset * kEachByte);
    return load(tile.scales + column);
  }
};

struct Mxfp6Decoder {
  using Tile = Mxfp6Tile;
  static constexpr bool kNarrow = true;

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
  static constexpr bool kNarrow = true;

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

struct DecodedStrip {
  Words quads[kDotTileVectors][kQuads];
  Floats scales[kDotTileVectors];
};

template <bool kNarrow, int kRows>
QILN_INLINE void dot_rows(const DecodedStrip& strip, const ActivationBlock* x, float* totals) {
  // A lone row would wait on one chain of dot instructions, so it gets two.
  constexpr int kChains = kRows == 1 ? 2 : 1;
  Ints dots[kRows][kDotTileVectors][kChains] = {};
  QILN_UNROLL
  for (int q = 0; q < kQuads; ++q) {
    QILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words inputs = load_as<uint32_t>(x[r].values + kQuad * q) + Words{};
      QILN_UNROLL
      for (int v = 0; v < kDotTileVectors; ++v) {
        Ints& dot = dots[r][v][q % kChains];
        if (q == 0) dot += x[r].correction;
        dot = kNarrow ? dot_narrow(dot, strip.quads[v][q], inputs)
                      : dot_full(dot, strip.quads[v][q], inputs);
      }
    }
  }
  QILN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats x_scale = splat(x[r].scale);
    QILN_UNROLL
    for (int v = 0; v < kDotTileVectors; ++v) {
      const Ints dot = kChains == 2 ? dots[r][v][0] + dots[r][v][kChains - 1] : dots[r][v][0];
      float* to = totals + r * kGroup + v * kLanes;
      store(to, fma(to_floats(dot), strip.scales[v] * x_scale, load(to)));
    }
  }
}

// Takes kOddRows rows, and then, if kWholeTiles, the rest in whole register tiles. With the odd
// ones known at compile time, the decoded weights stay in registers.
template <class Decoder, int kOddRows, bool kWholeTiles>
void multiply_tiles(const void* tiles, int blocks, const ActivationBlock* __restrict x, int rows,
                    float* __restrict totals) {
  const auto* tile = static_cast<const typename Decoder::Tile*>(tiles);
  if (!kWholeTiles) rows = kOddRows;
  for (int i = 0; i < rows * kGroup; i += kLanes) store(totals + i, Floats{});
  for (int block = 0; block < blocks; ++block, ++tile, x += rows) {
    prefetch(reinterpret_cast<uintptr_t>(tile) + kPrefetchDistance, sizeof *tile);
    for (int column = 0; column < kGroup; column += kDotTileVectors * kLanes) {
      DecodedStrip strip;
      QILN_UNROLL
      for (int v = 0; v < kDotTileVectors; ++v)
        strip.scales[v] = Decoder::decode(*tile, column + v * kLanes, strip.quads[v]);
      if constexpr (kOddRows > 0) dot_rows<Decoder::kNarrow, kOddRows>(strip, x, totals + column);
      if constexpr (kWholeTiles) {
        int row = kOddRows;
        do dot_rows<Decoder::kNarrow, kDotTileRows>(strip, x + row, totals + row * kGroup + column);
        while ((row += kDotTileRows) < rows);
      }
    }
  }
}

template <class Decoder, int kOddRows = kDotTileRows>
QILN_INLINE void multiply_rows(const void* tiles, int blocks, const ActivationBlock* x, int rows,
                               float* totals) {
  if constexpr (kOddRows > 0) {
    if (rows == kOddRows)
      return multiply_tiles<Decoder, kOddRows, false>(tiles, blocks, x, rows, totals);
    if (rows % kDotTileRows != kOddRows)
      return multiply_rows<Decoder, kOddRows - 1>(tiles, blocks, x, rows, totals);
  }
  if constexpr (kOddRows < kDotTileRows)
    multiply_tiles<Decoder, kOddRows, true>(tiles, blocks, x, rows, totals);
}

void quantized_product(Format format, const void* tiles, int blocks, const ActivationBlock* x,
                       int rows, float* totals) {
  if (format == Format::int8) multiply_rows<Int8Decoder>(tiles, blocks, x, rows, totals);
  else if (format == Format::mxfp6) multiply_rows<Mxfp6Decoder>(tiles, blocks, x, rows, totals);
  else multiply_rows<Int4Decoder>(tiles, blocks, x, rows, totals);
}

// Compared as integers, so that a NaN wins and spoils the result instead of vanishing.
QILN_INLINE float block_peak(const Floats* values) {
  Ints peaks = (Ints)abs(values[0]);
  QILN_UNROLL
  for (int v = 1; v < kBlockVectors; ++v) peaks = max(peaks, (Ints)abs(values[v]));
  return reinterpret<float>(largest<int32_t>(peaks));
}

void quantize_row(Format format, const float* x, const float* column_scales, int width, int terms,
                  ActivationBlock* out, size_t block_stride) {
  const uint32_t offset = format == Format::int8 ? kFullOffset : kNarrowOffset;
  for (int first = 0; first < width; first += kBlock, out += block_stride) {
    Floats values[kBlockVectors];
    QILN_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const int at = first + v * kLanes;
      values[v] = load_first(x + at, width - at);
      if (column_scales) values[v] *= load_first(column_scales + at, width - at);
    }
    for (int term = 0; term < terms; ++term) {
      const float peak = max(1e-20f, block_peak(values));
      const float scale = peak * (1.0f / 127), inverse = 127 / peak;
      Words sums = {};
      QILN_UNROLL
      for (int v = 0; v < kBlockVectors; ++v) {
        const Ints levels = round_to_ints(values[v] * inverse);
        store_bytes(out[term].values + v * kLanes, levels);
        sums += (Words)levels;
        if (terms > 1) values[v] -= to_floats(levels) * scale;
      }
      out[term].scale = scale;
      // Only a NaN's sum is wider than 16 bits, and that must not overflow the dot products.
      out[term].correction = -int32_t(offset) * int16_t(total<uint32_t>(sums));
    }
  }
}

}  // namespace
}  // namespace qiln
