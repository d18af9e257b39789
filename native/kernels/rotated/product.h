// Products of rotated weights and rotated activations. Each output is one exact integer, times its
// row's and its column's scale, so no order of summing can change a bit.
#pragma once

#include "kernels/product_kernels.h"
#include "kernels/rotated/dots.h"

namespace qiln {
namespace {

struct ShuffleTable {
  uint8_t entries[64];
};

template <class Entry>
constexpr ShuffleTable shuffle_table(Entry entry) {
  ShuffleTable table{};
  for (int i = 0; i < 64; ++i) table.entries[i] = uint8_t(entry(i));
  return table;
}

template <int kBits>
struct Decoder {
  using Dot = RowDots<kBits != 8>;
  static constexpr int kHighBits = kBits - 4;

  static constexpr int stored(int code) {
    return level_of<kBits>(code % (1 << kBits)) + Dot::kOffset;
  }
  // What the high bits flip, for the `field`th code whose high bits lie in a nibble.
  static constexpr ShuffleTable flips(int field) {
    return shuffle_table(
        [=](int i) { return stored(0) ^ stored(i % 16 >> field * kHighBits << 4); });
  }

  // One quad of the kLanes outputs from `column` on.
  static QILN_INLINE Words quad(const RotatedTile<kBits>& tile, int q, int column) {
    const auto plane = [&](int i) { return load_as<Words>(tile.planes[i] + kQuad * column); };
    if constexpr (kBits == 8) {
      return plane(q) ^ (Dot::kOffset * 0x01010101u);
    } else {
      constexpr uint32_t kNibbles = 0x0f0f0f0f;
      const int high_plane = 4 + q * kHighBits / 8, high_shift = q * kHighBits % 8;
      const Words low = plane(q / 2) >> 4 * (q % 2);
#ifdef QILN_HAS_LOOKUP64
      static constexpr ShuffleTable kLevels = shuffle_table(stored);
      if constexpr (kBits == 4) return lookup64(load_as<Table64>(&kLevels), low);
      const Words high = high_shift < 4 ? plane(high_plane) << (4 - high_shift)
                                        : plane(high_plane) >> (high_shift - 4);
      return lookup64(load_as<Table64>(&kLevels), high ^ ((low ^ high) & kNibbles));
#else
      static constexpr ShuffleTable kBase = shuffle_table([](int i) { return stored(i % 16); });
      static constexpr ShuffleTable kFlips[] = {flips(0), flips(1), flips(2), flips(3)};
      const Words base = lookup16(load_as<Words>(&kBase), low & kNibbles);
      if constexpr (kBits == 4) return base;
      else
        return base ^ lookup16(load_as<Words>(&kFlips[high_shift % 4 / kHighBits]),
                               plane(high_plane) >> (high_shift & 4) & kNibbles);
#endif
    }
  }
};

template <int kBits>
QILN_INLINE const RotatedTile<kBits>* tiles_of(const uint8_t* group) {
  return reinterpret_cast<const RotatedTile<kBits>*>(group + kGroup * sizeof(float));
}

// Few rows: the weights are decoded into registers, and memory sets the pace. It is faster when
// several distant groups take turns, because the processor prefetches each stream only so far.
template <int kBits, int kRows>
void multiply_directly(const uint8_t* const* groups, int streams, int tiles,
                       const InputBlock* __restrict blocks, int rows, uint32_t* __restrict totals) {
  using Dot = typename Decoder<kBits>::Dot;
  if constexpr (kRows > 1)
    if (rows < kRows)
      return multiply_directly<kBits, kRows - 1>(groups, streams, tiles, blocks, rows, totals);
  constexpr int kColumns = Dot::kDirectVectors * kLanes;
  constexpr size_t kStripBytes = sizeof(RotatedTile<kBits>) * kColumns / kGroup;
  const size_t lookahead = kTileLookahead * 3 / 2 / streams;
  for (int index = 0; index < tiles; ++index) {
    const InputBlock* x = blocks + index / kSpanTiles * kRows * kSpanTiles + index % kSpanTiles;
    for (int stream = 0; stream < streams; ++stream) {
      const RotatedTile<kBits>& tile = tiles_of<kBits>(groups[stream])[index];
      uintptr_t ahead = reinterpret_cast<uintptr_t>(&tile) + lookahead;
      for (int column = 0; column < kGroup; column += kColumns, ahead += kStripBytes)
        Dot::template add<kRows, Dot::kDirectVectors>(
            [&](int, int q, int v)
                QILN_INLINE_LAMBDA { return Decoder<kBits>::quad(tile, q, column + v * kLanes); },
            1, x, [&] { prefetch(ahead, kStripBytes); }, totals + stream * kRows * kGroup + column);
    }
  }
}

using DecodedSpan = Words[kSpanTiles][kQuads][kGroupVectors];

// Spreads the fetching of the next weights over the arithmetic, which a burst would stall.
struct Fetcher {
  uintptr_t next, end;
  int lines;  // at each call

  QILN_INLINE void operator()() {
    for (int i = 0; i < lines && next < end; ++i, next += 64) prefetch(next, 64);
  }
};

template <class Dot, int kRows = Dot::kTileRows>
QILN_INLINE void multiply_span(const DecodedSpan& span, int tiles, const InputBlock* x, int rows,
                               Fetcher& fetcher, uint32_t* totals) {
  for (; rows >= kRows; rows -= kRows, x += kRows * kSpanTiles, totals += kRows * kGroup)
    for (int first = 0; first < kGroupVectors; first += Dot::kTileVectors) {
      // Or the compiler would copy the span to registers that it does not have.
      asm volatile("" ::"r"(&span) : "memory");
      Dot::template add<kRows, Dot::kTileVectors>(
          [&](int tile, int q, int v) { return span[tile][q][first + v]; }, tiles, x,
          [&] { fetcher(); }, totals + first * kLanes);
    }
  if constexpr (kRows > 1)
    if (rows > 0) multiply_span<Dot, kRows / 2>(span, tiles, x, rows, fetcher, totals);
}

// Many rows: a span of tiles is decoded into the first-level cache, and then meets them all.
template <int kBits>
void multiply_by_spans(const RotatedTile<kBits>* tiles, int count, const InputBlock* x, int rows,
                       uint32_t* totals) {
  using Dot = typename Decoder<kBits>::Dot;
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(tiles) + kTileLookahead;
  Fetcher fetcher{ahead, ahead, int(steps_in(sizeof *tiles / 64, steps_in(rows, Dot::kTileRows)))};
  DecodedSpan span;
  for (int first = 0; first < count; first += kSpanTiles, x += rows * kSpanTiles) {
    const int size = min(kSpanTiles, count - first);
    for (int tile = 0; tile < size; ++tile)
      for (int v = 0; v < kGroupVectors; ++v) {
        Words quads[kQuads];
        QILN_UNROLL
        for (int q = 0; q < kQuads; ++q)
          quads[q] = Decoder<kBits>::quad(tiles[first + tile], q, v * kLanes);
        QILN_UNROLL
        for (int q = 0; q < kQuads; ++q) span[tile][q][v] = quads[q];
      }
    fetcher.end += size * sizeof *tiles;
    multiply_span<Dot>(span, size, x, rows, fetcher, totals);
  }
}

constexpr int kDirectRows = RowDots<true>::kDirectRows;

int rotated_streams(int rows) { return rows <= kDirectRows ? kStreams : 1; }

void rotated_product(Format format, const uint8_t* const* groups, int count, int inputs,
                     const uint8_t* band, int rows, float* totals) {
  const auto* headers = reinterpret_cast<const RowHeader*>(band);
  const auto* x = reinterpret_cast<const InputBlock*>(headers + rows);
  auto* sums = reinterpret_cast<uint32_t*>(totals);
  const auto each_vector = [&](auto visit) {
    for (int group = 0, at = 0; group < count; ++group)
      for (int row = 0; row < rows; ++row)
        for (int column = 0; column < kGroup; column += kLanes, at += kLanes)
          visit(at, headers[row], reinterpret_cast<const float*>(groups[group]) + column);
  };
  with_rotated(format, [&](auto bits) {
    constexpr int kBits = bits.kValue;
    const int tiles = steps_in(inputs, kBlock);
    each_vector([&](int at, RowHeader row, auto) {
      store(sums + at, -Decoder<kBits>::Dot::kRowOffset * row.sum + Words{});
    });
    if (rows <= kDirectRows)
      multiply_directly<kBits, kDirectRows>(groups, count, tiles, x, rows, sums);
    for (int i = 0; i < count; ++i) {
      const RotatedTile<kBits>* weights = tiles_of<kBits>(groups[i]);
      uint32_t* own = sums + i * rows * kGroup;
      if (rows > kDirectRows) multiply_by_spans<kBits>(weights, tiles, x, rows, own);
      if constexpr (kBits == 8)
        for (int row = 0; row < rows; ++row)
          add_spilled(weights,
                      reinterpret_cast<const uint32_t*>(band + list_offset(tiles, row, rows)),
                      own + row * kGroup);
    }
  });
  each_vector([&](int at, RowHeader row, const float* scales) {
    store(totals + at, to_floats(load_as<Ints>(sums + at)) * (load(scales) * row.scale));
  });
}

}  // namespace
}  // namespace qiln
