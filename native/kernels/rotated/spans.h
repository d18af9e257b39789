// Products with many rows: a span of tiles is decoded into the first-level cache, and then meets
// them all. The fetching of the next weights is spread over the arithmetic, which a burst would
// stall.
#pragma once

#include "kernels/product_kernels.h"
#include "kernels/rotated/decoders.h"

namespace qiln {
namespace {

// A register tile may be wider than a group. Then it spans two.
constexpr int kSpanGroups = steps_in(RowDots<0, 0>::kTileVectors, kGroupVectors);
constexpr int kSpanStreams = kSpanGroups > 1 ? 4 : 1;  // the groups whose spans take turns

// Where a group's results will go. Those rows have left this core's cache since they were written.
struct Results {
  float* first;
  size_t stride;

  QILN_INLINE void fetch(int row) const {
    const uintptr_t at = reinterpret_cast<uintptr_t>(first) + row * stride * sizeof(float);
    for (size_t line = 0; line < kGroup * sizeof(float); line += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(at + line), 1, 2);
    asm volatile("");  // as in `prefetch`
  }
};

#ifdef QILN_LACKS_DOT_BYTES
// AVX2 has no room for another instruction in each quad, so each pass over a span fetches a run.
// With few passes memory sets the pace, so it is kept busy while the span is decoded too.
template <class Decoder>
class Pacer {
 public:
  QILN_INLINE Pacer(const RotatedProduct& p, int tiles, int passes)
      : decoder_(p.groups[0], tiles),
        start_(reinterpret_cast<uintptr_t>(p.groups[0])),
        few_(passes <= kFewPasses),
        run_(64 * steps_in(kSpanLines - few_ * kDecodingLines, passes - 1)) {
    for (int row = 0; p.results && row < p.rows; ++row)
      Results{p.results[0], p.result_stride}.fetch(row);
  }

  QILN_INLINE void begin_span(int first, int size) { end_ = (first + size) * Decoder::kTileBytes; }
  QILN_INLINE void decoding(int q) {
    if (q % 2 == 0 && few_) fetch_line();
  }
  template <int kRows>
  QILN_INLINE void multiplying(int tile, int q, const InputSpan*, Results) {
    if (q != 0 || tile != 0 || at_ >= end_) return;
    for (const size_t stop = at_ + run_; at_ < stop;) fetch_line();
  }

 private:
  static constexpr int kFewPasses = 7;  // 12 rows
  static constexpr int kSpanLines = kSpanTiles * Decoder::kTileBytes / 64;
  static constexpr int kDecodingLines = kSpanTiles * kQuads / 2;

  QILN_INLINE void fetch_line() { decoder_.fetch(start_, at_, kStreamsLookahead), at_ += 64; }

  const Decoder decoder_;
  const uintptr_t start_;
  const bool few_;
  const size_t run_;
  size_t at_ = 0, end_ = 0;
};
#else
// Each quad fetches from the next group in turn. The pace is kept in bytes, so that it needs no
// branch: a line that is asked for twice costs little.
template <class Decoder>
class Pacer {
 public:
  QILN_INLINE Pacer(const RotatedProduct& p, int tiles, int passes) : decoder_(p.groups[0], tiles) {
    const int turns = passes * steps_in(p.count, kSpanGroups) * kQuads / kSlots;
    step_ = steps_in(Decoder::kTileBytes, turns);
    for (int slot = 0; slot < kSlots; ++slot)
      starts_[slot] = reinterpret_cast<uintptr_t>(p.groups[slot % p.count]) +
                      slot / p.count * p.count * step_ / kSlots;
  }

  QILN_INLINE void begin_span(int first, int) { at_ = first * Decoder::kTileBytes; }
  QILN_INLINE void decoding(int q) {
    decoder_.fetch(starts_[q % kSlots], at_, kSpanTiles * Decoder::kTileBytes);
    if (q % kSlots == kSlots - 1) at_ += step_;
  }
  // Over a span, this also fetches the inputs of the next rows, and the results of these.
  template <int kRows>
  QILN_INLINE void multiplying(int tile, int q, const InputSpan* x, Results results) {
    decoding(q);
    const uintptr_t next = reinterpret_cast<uintptr_t>(x + kRows) + tile * kBlock * kRows;
    if (q < kRows / 2) __builtin_prefetch(reinterpret_cast<const void*>(next + 64 * q));
    if (q == kQuads - 1) results.fetch(tile);
  }

 private:
  static constexpr int kSlots = 4;
  const Decoder decoder_;
  uintptr_t starts_[kSlots];
  size_t step_, at_ = 0;
};
#endif

// One span of kGroups groups, on its way through the rows.
template <class Decoder, int kGroups>
struct SpanProduct {
  using Dot = typename Decoder::Dot;
  static constexpr int kVectors = kGroups * kGroupVectors;
  static constexpr int kTileVectors = kVectors < Dot::kTileVectors ? kVectors : Dot::kTileVectors;
  static constexpr int kTileRows = kGroups == kSpanGroups ? Dot::kTileRows : kDirectRows;
  // With registers for whole groups, the first rows are multiplied while the span is decoded.
  static constexpr bool kOverlaps = kSpanGroups > 1 && Decoder::kFitsRegisters;
  static constexpr int kFirstRows = kGroups > 1 ? 4 : kTileRows;  // the decoder needs some too
  using Span = Words[kSpanTiles][kQuads][kVectors];

  static constexpr int passes(int rows) {
    const int others = kOverlaps ? rows - kFirstRows : rows;
    return 1 + steps_in(others, kTileRows) * (kVectors / kTileVectors);
  }

  Pacer<Decoder>& pacer;
  const InputSpan* x;
  int rows;
  Totals totals;
  Results results;

  QILN_INLINE void run(const uint8_t* const* groups, int tiles, int first) {
    const int size = min(kSpanTiles, tiles - first);
    const auto decode = [&](int tile, int q, int v) QILN_INLINE_LAMBDA {
      return Decoder(groups[v / kGroupVectors], tiles)
          .quad(first + tile, q, v % kGroupVectors * kLanes);
    };
    Span span;
    if constexpr (kOverlaps) {
      Dot::template add<kFirstRows, kVectors, kSpanTiles>(
          [&](int tile, int q, int v) QILN_INLINE_LAMBDA {
            if (v == 0) pacer.template multiplying<kFirstRows>(tile, q, x, results);
            return span[tile][q][v] = decode(tile, q, v);
          },
          0, size, x, totals);
      pass(kFirstRows);
    } else {
      for (int tile = 0; tile < size; ++tile) {
        QILN_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Words quads[kQuads];
          QILN_UNROLL
          for (int q = 0; q < kQuads; ++q) {
            if ((v * kQuads + q) % kVectors == 0) pacer.decoding((v * kQuads + q) / kVectors);
            quads[q] = decode(tile, q, v);
          }
          Dot::arrange(quads);
          QILN_UNROLL
          for (int q = 0; q < kQuads; ++q) span[tile][q][v] = quads[q];
        }
      }
    }
    // The hint keeps the usual path's code together, which the cache of decoded instructions needs.
    if (kSpanTiles == 2 && __builtin_expect(size == 2, 1)) multiply<kTileRows>(span, 2);
    else multiply<kTileRows>(span, size);
  }

  QILN_INLINE void pass(int count) {
    rows -= count, x += count, totals.first += count * kGroup;
    results.first += count * results.stride;
  }

  template <int kRows>
  QILN_INLINE void multiply(const Span& span, int tiles) {
    for (; rows >= kRows; pass(kRows))
      for (int first = 0; first < kVectors; first += kTileVectors) {
        // Or the compiler would copy the span to registers that it does not have.
        asm volatile("" ::"r"(&span) : "memory");
        Dot::template add_arranged<kRows, kTileVectors>(
            [&](int tile, int q, int v) QILN_INLINE_LAMBDA {
              if (v == 0) pacer.template multiplying<kRows>(tile, q, x, results);
              return span[tile][q][first + v];
            },
            tiles, x, {totals.first + first * kLanes, totals.apart});
      }
    if constexpr (kRows > 1)
      if (rows > 0) multiply<(kRows > 4 ? 4 : kRows / 2)>(span, tiles);
  }
};

// Up to kSpanStreams groups.
template <class Decoder>
void multiply_by_spans(const RotatedProduct& p, const InputSpan* x, uint32_t* totals) {
  using Wide = SpanProduct<Decoder, kSpanGroups>;
  using Narrow = SpanProduct<Decoder, 1>;
  const int tiles = steps_in(p.inputs, kBlock), rows = p.rows;
  Pacer<Decoder> pacer(p, tiles, p.count > 1 ? Wide::passes(rows) : Narrow::passes(rows));
  for (int first = 0, span = 0; first < tiles; first += kSpanTiles, x += rows, ++span) {
    pacer.begin_span(first, min(kSpanTiles, tiles - first));
    for (int i = 0; i < p.count; i += kSpanGroups) {
      const Totals to{totals + i * rows * kGroup, size_t(rows) * kGroup};
      // Each of the first spans fetches one group's results; the others, what is at hand anyway.
      const Results results = p.results && span < min(kSpanGroups, p.count - i)
                                  ? Results{p.results[i + span], p.result_stride}
                                  : Results{reinterpret_cast<float*>(totals), 0};
      if (kSpanGroups > 1 && i + 1 < p.count)
        Wide{pacer, x, rows, to, results}.run(p.groups + i, tiles, first);
      else Narrow{pacer, x, rows, to, results}.run(p.groups + i, tiles, first);
    }
  }
}

}  // namespace
}  // namespace qiln
