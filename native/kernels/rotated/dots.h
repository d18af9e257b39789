// Integer dot products that run over whole rows, and the activations that they read.
#pragma once

#include "kernels/rotated/rotation.h"

namespace qiln {
namespace {

constexpr int kGroupVectors = kGroup / kLanes;

// In both kinds of RowDots, `add` takes a span of up to kSpanTiles tiles: weights(tile, quad, v) is
// a vector of levels with kOffset added, and row r's blocks begin at x + r * kSpanTiles. It calls
// each_tile() as it goes, and adds its sums to totals[r][v].

#ifdef QILN_LACKS_DOT_BYTES

constexpr int kSpanTiles = 1;

struct InputBlock {
  int8_t values[kBlock];
  uint16_t corrections[2];  // by lane: cancel the narrow weights' offset

  QILN_INLINE void correct(int lane, int sum) { corrections[lane] = -64 * sum; }
};

template <bool kNarrow>
struct RowDots {
  static constexpr int kOffset = kNarrow ? 64 : 128;
  static constexpr int kRowOffset = kNarrow ? 0 : kOffset;  // what the blocks do not cancel
  static constexpr int kTileRows = 2, kTileVectors = 4;
  static constexpr int kDirectRows = 2, kDirectVectors = kNarrow ? 1 : 4;

  template <int kRows, int kVectors, class Weights, class EachTile>
  static QILN_INLINE void add(Weights weights, int, const InputBlock* x, EachTile each_tile,
                              uint32_t* totals) {
    using Shorts = Vector<uint16_t, 2 * kLanes>;
    const Words ones = 0x00010001 + Words{};
    Words sums[kRows][kVectors];
    each_tile();
    QILN_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      Words inputs[kRows];
      QILN_UNROLL
      for (int r = 0; r < kRows; ++r)
        inputs[r] = load_as<uint32_t>(x[r].values + kQuad * q) + Words{};
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Words quad = weights(0, q, v);
        QILN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          Words& sum = sums[r][v];
          if constexpr (kNarrow) {
            // A lane's sum wraps around on the way, but its true value fits 16 bits.
            if (q == 0) sum = load_as<uint32_t>(x[r].corrections) + Words{};
            sum = (Words)settled((Shorts)sum + (Shorts)multiply_bytes(quad, inputs[r]));
          } else {
            if (q == 0) sum = load_as<Words>(totals + r * kGroup + v * kLanes);
            sum = settled(sum + multiply_shorts(multiply_bytes(quad, inputs[r]), ones));
          }
        }
      }
    }
    QILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        uint32_t* to = totals + r * kGroup + v * kLanes;
        store(to, kNarrow ? load_as<Words>(to) + multiply_shorts(sums[r][v], ones) : sums[r][v]);
      }
    }
  }
};

// AVX2 adds each two neighbouring products in 16 bits. Beside 8-bit weights that saturates if their
// inputs add up to more than 128 in size, which a few pairs in a hundred do. The second input of
// such a pair is spilled: moved to a list, which is multiplied afterwards. A row's list is a
// count, and then each input's column << 8 | its byte.
constexpr size_t spill_words(int tiles) { return 1 + tiles * kBlock / 2; }

void spill(InputBlock* blocks, int rows, int tiles, uint32_t* list) {
  using Shorts = Vector<int16_t, 2 * kLanes>;
  uint32_t count = 0;
  for (int tile = 0; tile < tiles; ++tile) {
    int8_t* values = blocks[tile * rows].values;
    const Shorts sums = (Shorts)multiply_bytes(0x01010101 + Words{}, load_as<Words>(values));
    uint32_t found = top_bits((Words)((sums > 128) | (sums < -128))) & 0xaaaaaaaa;
    for (; found; found &= found - 1) {
      const int i = __builtin_ctz(found);
      list[++count] = (tile * kBlock + i) << 8 | uint8_t(values[i]);
      values[i] = 0;
    }
  }
  list[0] = count;
}

QILN_INLINE void add_spilled(const RotatedTile<8>* tiles, const uint32_t* list, uint32_t* totals) {
  for (uint32_t i = 1; i <= list[0]; ++i) {
    const uint32_t column = list[i] >> 8;
    const Words input = ((list[i] & 0xff) << 8 * (column % kQuad)) + Words{};
    const uint8_t* plane = tiles[column / kBlock].planes[column % kBlock / kQuad];
    QILN_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) {
      const Words pairs =
          multiply_bytes(load_as<Words>(plane + v * sizeof pairs) ^ 0x80808080, input);
      uint32_t* to = totals + v * kLanes;
      store(to, load_as<Words>(to) + multiply_shorts(pairs, 0x00010001 + Words{}));
    }
  }
}

#else

constexpr int kSpanTiles = 8;

constexpr size_t spill_words(int) { return 0; }
QILN_INLINE void spill(void*, int, int, uint32_t*) {}
QILN_INLINE void add_spilled(const RotatedTile<8>*, const uint32_t*, uint32_t*) {}

struct InputBlock {
  int8_t values[kBlock];

  QILN_INLINE void correct(int, int) {}
};

template <bool kNarrow>
struct RowDots {
  static constexpr int kOffset = kDotOffset, kRowOffset = kOffset;
  static constexpr int kTileRows = kRowDotRows, kTileVectors = kRowDotVectors;
  static constexpr int kDirectRows = kTileRows / 2, kDirectVectors = 2;

  template <int kRows, int kVectors, class Weights, class EachTile>
  static QILN_INLINE void add(Weights weights, int tiles, const InputBlock* x, EachTile each_tile,
                              uint32_t* totals) {
    // Few sums would wait on the dot instruction's latency, so each gets two chains.
    constexpr int kChains = kRows * kVectors <= 4 ? 2 : 1;
    Words sums[kRows][kVectors][kChains] = {};
    for (int tile = 0; tile < tiles; ++tile) {
      each_tile();
      QILN_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        Words quads[kVectors];
        QILN_UNROLL
        for (int v = 0; v < kVectors; ++v) quads[v] = weights(tile, q, v);
        QILN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Words inputs =
              load_as<uint32_t>(x[r * kSpanTiles + tile].values + kQuad * q) + Words{};
          QILN_UNROLL
          for (int v = 0; v < kVectors; ++v)
            sums[r][v][q % kChains] = dot_bytes(sums[r][v][q % kChains], quads[v], inputs);
        }
      }
    }
    QILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        uint32_t* to = totals + r * kGroup + v * kLanes;
        if constexpr (kChains == 2) sums[r][v][0] += sums[r][v][1];
        store(to, load_as<Words>(to) + sums[r][v][0]);
      }
    }
  }
};

#endif

// A band of rows is a header for each, their blocks as [span][row][kSpanTiles], and for 8-bit
// weights each one's list of spilled inputs.
struct RowHeader {
  float scale;
  uint32_t sum;  // of its levels, by which the weights' offset is cancelled
};

QILN_INLINE size_t row_bytes_before_list(int tiles) {
  return sizeof(RowHeader) + round_up(tiles, kSpanTiles) * sizeof(InputBlock);
}

QILN_INLINE size_t list_offset(int tiles, int row, int rows) {
  return rows * row_bytes_before_list(tiles) + row * spill_words(tiles) * sizeof(uint32_t);
}

size_t rotated_row_bytes(Operands operands, int width) {
  const int tiles = steps_in(width, kBlock);
  return list_offset(tiles, operands == Operands::int8_by_int8, 1);
}

// Returns the greatest squared length of a lane.
uint32_t round_inputs(const float* x, int size, float gain, RowHeader& header, InputBlock* blocks,
                      int rows) {
  constexpr int kSquaresShift = 13, kSumBias = 127 * kBlock / 2;
  uint32_t longest = 0, row_sum = 0;
  for (int tile = 0; tile < size / kBlock; ++tile, x += kBlock) {
    InputBlock& block = blocks[tile / kSpanTiles * rows * kSpanTiles + tile % kSpanTiles];
    Words both = {};  // the sum of the levels in the low bits, and of their squares above
    QILN_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const Ints levels = round_to_ints(load(x + v * kLanes) * gain);
      store_bytes(block.values + v * kLanes, levels);
      both += (Words)levels * (((Words)levels << kSquaresShift) + 1);
    }
    Vector<uint32_t, kQuad> quads[kLanes / kQuad];
    std::memcpy(quads, &both, sizeof both);
    QILN_UNROLL
    for (int i = 1; i < kLanes / kQuad; ++i) quads[0] += quads[i];
    QILN_UNROLL
    for (int lane = 0; lane < 2; ++lane) {
      const uint32_t packed = quads[0][2 * lane] + quads[0][2 * lane + 1] + kSumBias;
      const int sum = int(packed & ((1 << kSquaresShift) - 1)) - kSumBias;
      block.correct(lane, sum);
      row_sum += sum, longest = max(longest, packed >> kSquaresShift);
    }
  }
  header = {1 / gain, row_sum};
  return longest;
}

// Compared as integers, so that a NaN wins and reaches the result instead of vanishing.
QILN_INLINE float row_peak(const float* x, int size) {
  Ints peaks = {};
  for (int i = 0; i < size; i += kLanes) peaks = max(peaks, (Ints)abs(load(x + i)));
  return reinterpret<float>(largest<int32_t>(peaks));
}

void quantize_rotated(Operands operands, const float* rotated, int width, uint8_t* band, int row,
                      int rows) {
  const int size = round_up(width, kBlock), tiles = size / kBlock;
  RowHeader* headers = reinterpret_cast<RowHeader*>(band);
  InputBlock* blocks = reinterpret_cast<InputBlock*>(headers + rows) + row * kSpanTiles;
  const float gain = 127 / max(1e-20f, row_peak(rotated, size));
  const uint32_t longest = round_inputs(rotated, size, gain, headers[row], blocks, rows);
  if (longest > kInputLaneLength * kInputLaneLength) {
    // Rounding changes a lane's length by at most 2, then and now.
    const float shrink = (kInputLaneLength - 3) / (__builtin_sqrtf(longest) + 2);
    round_inputs(rotated, size, gain * shrink, headers[row], blocks, rows);
  }
  if (operands == Operands::int8_by_int8)
    spill(blocks, rows, tiles, reinterpret_cast<uint32_t*>(band + list_offset(tiles, row, rows)));
}

}  // namespace
}  // namespace qiln
