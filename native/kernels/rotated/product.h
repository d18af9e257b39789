// Products of rotated weights and rotated activations. Each output is one exact integer, times its
// row's and its column's scale, so no order of summing can change a bit.
#pragma once

#include "kernels/rotated/spans.h"

namespace qiln {
namespace {

// Few rows: the weights are decoded into registers, and memory sets the pace. It is faster when
// several distant groups take turns, because the processor prefetches each stream only so far.
template <class Decoder, int kRows>
void multiply_directly(const RotatedProduct& p, const InputSpan* __restrict spans,
                       uint32_t* __restrict totals) {
  if constexpr (kRows > 1)
    if (p.rows < kRows) return multiply_directly<Decoder, kRows - 1>(p, spans, totals);
  constexpr int kVectors = Decoder::Dot::turn_vectors(kRows),
                kTurn = Decoder::Dot::turn_tiles(kRows);
  constexpr int kStripLines = Decoder::kTileBytes / 64 * kVectors / kGroupVectors;
  constexpr int kTurnLines = kTurn * Decoder::kTileBytes / 64;
  const int tiles = steps_in(p.inputs, kBlock), streams = p.count;
  // A long turn reads all of its tiles at once, so they must have been fetched in the one before.
  const size_t lookahead = max(p.lookahead / streams, kTurn > 1 ? kTurn * Decoder::kTileBytes : 0);
  // Memory gives a tenth more when it is asked for one line of each stream in turn, and not for a
  // tile of each. So every stream's turn prefetches for all of them.
  uintptr_t order[kMaxStreams * kTurnLines];
  for (int stream = 0; stream < streams; ++stream) {
    QILN_UNROLL
    for (int line = 0; line < kTurnLines; ++line)
      order[line * streams + stream] = reinterpret_cast<uintptr_t>(p.groups[stream]) + 64 * line;
  }
  for (int first = 0; first < tiles; first += kTurn) {
    const InputSpan* x = spans + first / kSpanTiles * kRows;
    const int size = kTurn == 1 ? 1 : min(kTurn, tiles - first);
    const size_t ahead = Decoder(p.groups[0], tiles).place(first * Decoder::kTileBytes + lookahead);
    const uintptr_t* next = order;
    for (int stream = 0; stream < streams; ++stream) {
      const Decoder decoder(p.groups[stream], tiles);
      for (int column = 0; column < kGroup; column += kVectors * kLanes)
        Decoder::Dot::template add<kRows, kVectors, kTurn>(
            [&](int tile, int q, int v) QILN_INLINE_LAMBDA {
              // Prefetches are spread over the quads, since a burst of them would stall.
              const int lines =
                  steps_in((q + 1) * kStripLines, kQuads) - steps_in(q * kStripLines, kQuads);
              for (int i = 0; v == 0 && i < lines; ++i) prefetch(*next++ + ahead, 64);
              return decoder.quad(first + tile, q, column + v * kLanes);
            },
            first % kSpanTiles, size, x, {totals + stream * kRows * kGroup + column, 0});
    }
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
  for (int i = 0; !directly && i < count; i += kSpanStreams) {
    RotatedProduct part = p;
    part.groups += i, part.count = min(kSpanStreams, count - i);
    if (part.results) part.results += i;
    multiply_by_spans<Decoder>(part, band.spans, sums + i * rows * kGroup);
  }
  if constexpr (Decoder::kSpilled)
    for (int i = 0; i < count; ++i)
      for (int row = 0; row < rows; ++row, sums += kGroup)
        add_spilled(Decoder(p.groups[i], band.tiles), band.spilled(row), sums);
}

int direct_rows() { return kDirectRows; }

QILN_INLINE int streams_for(bool directly, int rows, int wanted) {
  // From three rows on, a stream's turn is longer, and so fewer of them fit the nearest cache.
  if (directly) return steps_in(wanted, rows > 2 ? 2 : 1);
  return min(kSpanStreams, kMaxProductTotals / rows / kSpanGroups * kSpanGroups);
}

int streams_at(Format format, int rows, int wanted) {
  return streams_for(rows <= kDirectRows && format != Format::q8_split, rows, wanted);
}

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
