// Products of rotated weights and rotated activations. Each output is one exact integer, times its
// row's and its column's scale, so no order of summing can change a bit.
#pragma once

#include "kernels/product_kernels.h"
#include "kernels/rotated/decoders.h"

namespace qiln {
namespace {

// Few rows: the weights are decoded into registers, and memory sets the pace. It is faster when
// several distant groups take turns, because the processor prefetches each stream only so far.
template <class Decoder, int kRows>
void multiply_directly(const RotatedProduct& p, const InputSpan* __restrict spans,
                       uint32_t* __restrict totals) {
  if constexpr (kRows > 1)
    if (p.rows < kRows) return multiply_directly<Decoder, kRows - 1>(p, spans, totals);
  constexpr int kVectors = 2, kTurn = turn_tiles(kRows);
  constexpr int kStripLines = Decoder::kTileBytes / 64 * kVectors / kGroupVectors;
  const int tiles = steps_in(p.inputs, kBlock), streams = p.count;
  // A long turn reads all of its tiles at once, so they must have been fetched in the one before.
  const size_t lookahead = max(p.lookahead / streams, kTurn > 1 ? kTurn * Decoder::kTileBytes : 0);
  for (int first = 0; first < tiles; first += kTurn) {
    const InputSpan* x = spans + first / kSpanTiles * kRows;
    const int size = kTurn == 1 ? 1 : min(kTurn, tiles - first);
    for (int stream = 0; stream < streams; ++stream) {
      const Decoder decoder(p.groups[stream], tiles);
      size_t at = first * Decoder::kTileBytes;
      for (int column = 0; column < kGroup; column += kVectors * kLanes)
        Decoder::Dot::template add<kRows, kVectors, kTurn>(
            [&](int tile, int q, int v) QILN_INLINE_LAMBDA {
              // Prefetches are spread over the quads, since a burst of them would stall.
              const int lines =
                  steps_in((q + 1) * kStripLines, kQuads) - steps_in(q * kStripLines, kQuads);
              if (v == 0 && lines) decoder.fetch(at, lookahead, 64 * lines), at += 64 * lines;
              return decoder.quad(first + tile, q, column + v * kLanes);
            },
            first % kSpanTiles, size, x, totals + stream * kRows * kGroup + column);
    }
  }
}

using DecodedSpan = Words[kSpanTiles][kQuads][kGroupVectors];

template <class Dot, int kRows = Dot::kTileRows, class Fetch>
QILN_INLINE void multiply_span(const DecodedSpan& span, int tiles, const InputSpan* x, int rows,
                               Fetch fetch, uint32_t* totals) {
  for (; rows >= kRows; rows -= kRows, x += kRows, totals += kRows * kGroup)
    for (int first = 0; first < kGroupVectors; first += Dot::kTileVectors) {
      // Or the compiler would copy the span to registers that it does not have.
      asm volatile("" ::"r"(&span) : "memory");
      Dot::template add_arranged<kRows, Dot::kTileVectors>(
          [&](int tile, int q, int v) QILN_INLINE_LAMBDA {
            if (q == 0 && v == 0 && tile % 2 == 0) fetch();
            return span[tile][q][first + v];
          },
          tiles, x, totals + first * kLanes);
    }
  if constexpr (kRows > 1)
    if (rows > 0) multiply_span<Dot, kRows / 2>(span, tiles, x, rows, fetch, totals);
}

// Many rows: a span of tiles is decoded into the first-level cache, and then meets them all. The
// fetching of the next weights is spread over the arithmetic, which a burst would stall.
template <class Decoder>
void multiply_by_spans(const uint8_t* group, int tiles, const InputSpan* x, int rows,
                       uint32_t* totals) {
  using Dot = typename Decoder::Dot;
  const Decoder decoder(group, tiles);
  const int calls = max(1, rows / Dot::kTileRows) * (kGroupVectors / Dot::kTileVectors);
  const size_t burst = round_up(steps_in(2 * Decoder::kTileBytes, calls), 64);
  size_t at = 0;
  DecodedSpan span;
  for (int first = 0; first < tiles; first += kSpanTiles, x += rows) {
    const int size = min(kSpanTiles, tiles - first);
    const size_t end = (first + size) * Decoder::kTileBytes;
    const auto fetch = [&]() QILN_INLINE_LAMBDA {
      if (at >= end) return;
      for (const size_t stop = at + burst; at < stop; at += 64)
        decoder.fetch(at, kTileLookahead, 64);
    };
    for (int tile = 0; tile < size; ++tile)
      for (int v = 0; v < kGroupVectors; ++v) {
        Words quads[kQuads];
        QILN_UNROLL
        for (int q = 0; q < kQuads; ++q) quads[q] = decoder.quad(first + tile, q, v * kLanes);
        Dot::arrange(quads);
        QILN_UNROLL
        for (int q = 0; q < kQuads; ++q) span[tile][q][v] = quads[q];
      }
    if (kSpanTiles == 2 && size == 2) multiply_span<Dot>(span, 2, x, rows, fetch, totals);
    else multiply_span<Dot>(span, size, x, rows, fetch, totals);
  }
}

template <class Decoder>
QILN_INLINE void add_spilled(const Decoder& decoder, const uint32_t* list, uint32_t* totals) {
#ifdef QILN_LACKS_DOT_BYTES
  using Dot = typename Decoder::Dot;
  Words sums[kGroupVectors] = {};
  uint32_t offset = 0;  // the spans' corrections leave out what was spilled
  for (uint32_t i = 1, count = list[0]; i <= count; ++i) {
    const uint32_t column = list[i] >> 8;
    offset += (Dot::kOffset - Dot::kRowOffset) * int8_t(list[i]);
    const Words input = ((list[i] & 0xff) << 8 * (column % kQuad)) + Words{};
    QILN_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) {
      const Words quad = decoder.quad(column / kBlock, column % kBlock / kQuad, v * kLanes);
      sums[v] += multiply_shorts(multiply_bytes(quad, input), 0x00010001 + Words{});
    }
  }
  QILN_UNROLL
  for (int v = 0; v < kGroupVectors; ++v)
    store(totals + v * kLanes, load_as<Words>(totals + v * kLanes) + sums[v] - offset);
#endif
}

// `sums` is [count][rows][kGroup].
template <class Decoder>
void integer_product(const RotatedProduct& p, uint32_t* sums) {
  const Band band(p.band, p.rows, p.inputs);
  const int rows = p.rows, count = p.count;
  for (int group = 0, at = 0; group < count; ++group)
    for (int row = 0; row < rows; ++row, at += kGroup) {
      const Words start = -Decoder::Dot::kRowOffset * band.headers[row].sum + Words{};
      QILN_UNROLL
      for (int v = 0; v < kGroupVectors; ++v) store(sums + at + v * kLanes, start);
    }
  const bool directly = Decoder::kFitsRegisters && rows <= kDirectRows;
  if constexpr (Decoder::kFitsRegisters)
    if (directly) multiply_directly<Decoder, kDirectRows>(p, band.spans, sums);
  for (int i = 0; i < count; ++i, sums += rows * kGroup) {
    if (!directly) multiply_by_spans<Decoder>(p.groups[i], band.tiles, band.spans, rows, sums);
    if constexpr (Decoder::kSpilled)
      for (int row = 0; row < rows; ++row)
        add_spilled(Decoder(p.groups[i], band.tiles), band.spilled(row), sums + row * kGroup);
  }
}

int direct_rows() { return kDirectRows; }

void rotated_product(Format format, const RotatedProduct& p, float* totals) {
  auto* sums = reinterpret_cast<uint32_t*>(totals);
  with_rotated(format, [&](auto layout) {
    if constexpr (layout.kFormat == Format::q8_split) integer_product<SplitDecoder>(p, sums);
    else integer_product<TileDecoder<layout.kBits, kSummedInputs<decltype(layout)>>>(p, sums);
  });
  const RowHeader* headers = Band(p.band, p.rows, p.inputs).headers;
  for (int group = 0, rows = p.rows; group < p.count; ++group) {
    Floats scales[kGroupVectors];
    std::memcpy(scales, p.groups[group], sizeof scales);
    for (int row = 0; row < rows; ++row, totals += kGroup) {
      const float scale = headers[row].scale;
      QILN_UNROLL
      for (int v = 0; v < kGroupVectors; ++v)
        store(totals + v * kLanes,
              to_floats(load_as<Ints>(totals + v * kLanes)) * (scales[v] * scale));
    }
  }
}

}  // namespace
}  // namespace qiln
