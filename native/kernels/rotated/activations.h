// Rotated rows of activations, rounded to bytes and laid out for the products.
#pragma once

#include "kernels/rotated/rotation.h"
#include "vector/bytes.h"

namespace qiln {
namespace {

// One row's inputs for kSpanTiles tiles.
#ifdef QILN_LACKS_DOT_BYTES
constexpr int kSpanTiles = 2;

struct InputSpan {
  int8_t values[kSpanTiles * kBlock];
  uint16_t corrections[4][2];  // by run and lane: they cancel the weights' offset

  QILN_INLINE void correct(int run, Vector<uint32_t, kQuad> amounts) {
    corrections[run][0] = amounts[0], corrections[run][1] = amounts[2];
  }
};
#else
constexpr int kSpanTiles = 8;

struct InputSpan {
  int8_t values[kSpanTiles * kBlock];
};
#endif

constexpr int kSpanInputs = kSpanTiles * kBlock;

// What AVX2 adds to a level, to make it unsigned.
template <class Rotated>
constexpr int kUnsignedOffset = Rotated::kBits == 8 ? 128 : 64;

// Where a run is a whole span, each tile has its correction too, and this one is their sum.
constexpr int kWholeSpan = 2;

struct RowHeader {
  float scale;
  uint32_t sum;  // of its levels, by which the weights' offset is cancelled
};

// AVX2 adds each two neighbouring products in 16 bits. Beside 8-bit weights that saturates if their
// inputs add up to more than 128 in size, which a pair or two in a hundred do. The second input of
// such a pair is spilled: moved to a list, which is multiplied afterwards. A row's list is a
// count, and then each input's column << 8 | its byte.
#ifdef QILN_LACKS_DOT_BYTES
constexpr bool kSpills = true;

template <int kRunInputs>
void spill(InputSpan* spans, int rows, int tiles, uint32_t* list) {
  using Shorts = Vector<int16_t, 2 * kLanes>;
  uint32_t count = 0;
  for (int tile = 0; tile < tiles; ++tile) {
    InputSpan& span = spans[tile / kSpanTiles * rows];
    const int first = tile % kSpanTiles * kBlock;
    int8_t* values = span.values + first;
    const Shorts sums = (Shorts)multiply_bytes(0x01010101 + Words{}, load_as<Words>(values));
    uint32_t found = top_bits((Words)((sums > 128) | (sums < -128))) & 0xaaaaaaaa;
    for (; found; found &= found - 1) {
      const int i = __builtin_ctz(found);
      list[++count] = (tile * kBlock + i) << 8 | uint8_t(values[i]);
      span.corrections[(first + i) / kRunInputs][i % kQuad / 2] += 128 * values[i];
      values[i] = 0;
    }
  }
  list[0] = count;
}
#else
constexpr bool kSpills = false;

template <int kRunInputs>
void spill(InputSpan*, int, int, uint32_t*) {}
#endif

// Rows that meet a matrix together: a header for each, their inputs as [span][row], and for 8-bit
// weights each one's list of spilled inputs.
struct Band {
  RowHeader* headers;
  InputSpan* spans;
  int rows, tiles;

  QILN_INLINE Band(const uint8_t* memory, int rows, int width)
      : headers(reinterpret_cast<RowHeader*>(const_cast<uint8_t*>(memory))),
        spans(reinterpret_cast<InputSpan*>(headers + rows)),
        rows(rows),
        tiles(steps_in(width, kBlock)) {}

  static constexpr size_t list_words(int tiles) { return kSpills ? 1 + tiles * kBlock / 2 : 0; }

  QILN_INLINE uint32_t* spilled(int row) const {
    return reinterpret_cast<uint32_t*>(spans + steps_in(tiles, kSpanTiles) * rows) +
           row * list_words(tiles);
  }
};

size_t rotated_row_bytes(Format format, int width) {
  const int tiles = steps_in(width, kBlock);
  return sizeof(RowHeader) + steps_in(tiles, kSpanTiles) * sizeof(InputSpan) +
         (rotated_bits(format) == 8 ? Band::list_words(tiles) * sizeof(uint32_t) : 0);
}

#ifdef QILN_LACKS_DOT_BYTES
using Quad = Vector<uint32_t, kQuad>;

// A run's levels, summed in each of its two lanes: {first, first, second, second}. The sum of the
// levels is in the low bits, and that of their squares above.
constexpr int kSquaresShift = 13;

QILN_INLINE Quad measure_run(const Ints* levels, int count) {
  Words squares = {}, sums = {};
  QILN_UNROLL
  for (int v = 0; v < count; v += 2) {
    const Words pairs = pack_pairs(levels[v], levels[v + 1]);
    squares += multiply_shorts(pairs, pairs), sums += multiply_shorts(pairs, 0x00010001 + Words{});
  }
  const Words both = (squares << kSquaresShift) + sums;
  Quad quads[kLanes / kQuad];
  std::memcpy(quads, &both, sizeof both);
  QILN_UNROLL
  for (int i = 1; i < kLanes / kQuad; ++i) quads[0] += quads[i];
  const auto pick = [q = quads[0]](int a, int b) { return Quad{q[a], q[a], q[b], q[b]}; };
  return pick(0, 1) + pick(2, 3);
}

// Returns the greatest squared length of a lane.
template <class Rotated>
uint32_t round_inputs(const float* x, float gain, const Band band, int row) {
  constexpr bool kJoinsTiles = Rotated::kRunInputs > kBlock;
  constexpr int kRun = kJoinsTiles ? kBlock : Rotated::kRunInputs, kSumBias = 127 * kRun / 2;
  Quad longest = {}, row_sum = {};
  InputSpan* span = band.spans + row;
  for (int left = band.tiles; left > 0; left -= kSpanTiles, span += band.rows) {
    Quad sums_before = {}, squares_before = {};
    QILN_UNROLL
    for (int tile = 0; tile < kSpanTiles; ++tile, x += kBlock) {
      if (tile == left) break;
      Ints levels[kBlockVectors];
      QILN_UNROLL
      for (int v = 0; v < kBlockVectors; ++v)
        levels[v] = round_to_ints(load(x + v * kLanes) * gain);
      store_block(span->values + tile * kBlock, levels);
      QILN_UNROLL
      for (int first = 0; first < kBlock; first += kRun) {
        const int run = (tile * kBlock + first) / kRun;
        const Quad lanes = measure_run(levels + first / kLanes, kRun / kLanes) + kSumBias;
        const Quad sums = (lanes & ((1 << kSquaresShift) - 1)) - kSumBias;
        Quad squares = lanes >> kSquaresShift;
        span->correct(run, sums * -kUnsignedOffset<Rotated>);
        if constexpr (kJoinsTiles) {
          if (run % 2) sums_before += sums, squares += squares_before;
          else sums_before = sums, squares_before = squares;
          if (run % 2 || tile + 1 == left)
            span->correct(kWholeSpan, sums_before * -kUnsignedOffset<Rotated>);
        }
        row_sum += sums, longest = max(longest, squares);
      }
    }
  }
  band.headers[row] = {1 / gain, row_sum[0] + row_sum[2]};
  return max(longest[0], longest[2]);
}
#else
// In kCount vectors, sums each kRun neighbouring lanes. Returns the greatest sums, in any lanes.
template <int kRun, int kCount>
QILN_INLINE Words greatest_sums(Words* v) {
  constexpr int kLeft = steps_in(kCount, kRun);
  const auto add = [](Words a, Words b) { return a + b; };
  fold_runs<kRun, kCount>(v, add, std::make_integer_sequence<int, kLanes>{});
  QILN_UNROLL
  for (int i = 1; i < kLeft; ++i) v[0] = max(v[0], v[i]);
  return v[0];
}

// Returns the greatest squared length of a lane: AVX2's limits hold here too, for the same bits.
template <class Rotated>
uint32_t round_inputs(const float* x, float gain, const Band band, int row) {
  using Levels = Vector<int8_t, 4 * kLanes>;
  constexpr int kVectors = kSpanInputs / sizeof(Levels);
  constexpr int kRunQuads = Rotated::kRunInputs / kQuad, kRunVectors = steps_in(kRunQuads, kLanes);
  constexpr int kRuns = kVectors / kRunVectors;
  Words longest = {}, sums = {};
  InputSpan* span = band.spans + row;
  for (int left = band.tiles * kBlock; left > 0; left -= kSpanInputs, span += band.rows) {
    Words squares[2 * kRuns] = {};
    QILN_UNROLL
    for (int v = 0; v < kVectors; ++v, x += sizeof(Levels)) {
      const int first = v * sizeof(Levels);
      if (first >= left) break;
      const bool whole = sizeof(Levels) <= kBlock || first + kBlock < left;
      Ints levels[kQuad] = {};
      QILN_UNROLL
      for (int i = 0; i < kQuad; ++i)
        if (i * kLanes < kBlock || whole) levels[i] = round_to_ints(load(x + i * kLanes) * gain);
      const Levels bytes = (Levels)pack_bytes(levels);
      store(span->values + first, bytes);
      const Words sizes = (Words)(bytes < 0 ? -bytes : bytes);
      sums = dot_bytes(sums, 0x01010101 + Words{}, (Words)bytes);
      Words* pair = squares + v / kRunVectors * 2;
      pair[0] = dot_bytes(pair[0], sizes & 0xffffu, sizes);
      pair[1] = dot_bytes(pair[1], sizes & ~0xffffu, sizes);
    }
    longest = max(longest, greatest_sums<kRunQuads / kRunVectors, 2 * kRuns>(squares));
  }
  band.headers[row] = {1 / gain, total<uint32_t>(sums)};
  return largest<uint32_t>(longest);
}
#endif

// Compared as integers, so that a NaN wins and reaches the result instead of vanishing.
QILN_INLINE float row_peak(const float* x, int size) {
  Ints peaks[2] = {};
  for (int i = 0; i < size; i += kBlock) {
    QILN_UNROLL
    for (int v = 0; v < kBlockVectors; ++v)
      peaks[v % 2] = max(peaks[v % 2], (Ints)abs(load(x + i + v * kLanes)));
  }
  return reinterpret<float>(largest<int32_t>(max(peaks[0], peaks[1])));
}

void quantize_rotated(Format format, const float* rotated, int width, uint8_t* memory, int row,
                      int rows) {
  const Band band(memory, rows, width);
  // Other cores have read these lines, and each store would wait for them to let go.
  for (int span = 0; span < int(steps_in(band.tiles, kSpanTiles)); ++span)
    for (size_t line = 0; line < sizeof(InputSpan); line += 64)
      __builtin_prefetch(band.spans[span * rows + row].values + line, 1);
  const float gain = 127 / max(1e-20f, row_peak(rotated, band.tiles * kBlock));
  with_rotated(format, [&](auto layout) {
    using Rotated = RotatedLayout<input_format(layout.kFormat)>;
    constexpr int kLimit = Rotated::kInputLength;
    // Rounding changes a lane's length by at most this, then and now.
    constexpr int kSlack = Rotated::kRunInputs > kBlock ? 3 : 2;
    const uint32_t longest = round_inputs<Rotated>(rotated, gain, band, row);
    if (longest > kLimit * kLimit) {
      const float shrink = (kLimit - kSlack - 1) / (__builtin_sqrtf(longest) + kSlack);
      round_inputs<Rotated>(rotated, gain * shrink, band, row);
    }
    if constexpr (kSpills && Rotated::kBits == 8)
      spill<Rotated::kRunInputs>(band.spans + row, rows, band.tiles, band.spilled(row));
  });
}

}  // namespace
}  // namespace qiln
