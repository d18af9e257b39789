// Integer dot products that run over whole rows.
#pragma once

#include "kernels/rotated/activations.h"

namespace qiln {
namespace {

constexpr int kGroupVectors = kGroup / kLanes;

// The sums of neighbouring rows. Vectors beyond a group's belong to the next, `apart` words on.
struct Totals {
  uint32_t* first;
  size_t apart;

  QILN_INLINE uint32_t* at(int row, int v) const {
    return first + v / kGroupVectors * apart + row * kGroup + v % kGroupVectors * kLanes;
  }
};

// In every kind of RowDots, `add` takes up to kSpanTiles tiles: weights(tile, quad, v) is a vector
// of levels with kOffset added, and row r's inputs are those of x[r] from tile `first` on. It adds
// its sums to totals.at(r, v). `add_arranged` does the same for
// weights whose tiles have been through `arrange`. With few rows, a stream reads `turn_tiles` tiles
// in its turn, `turn_vectors` vectors at a time.
//
// A decoder's kRunInputs are those over which AVX2 may sum in 16 bits, and its kOffset is what
// AVX2 needs added to its levels.

#ifdef QILN_LACKS_DOT_BYTES

constexpr int kDirectRows = 4;

template <int kRunInputs, int kUnsigned>
struct PlainDots {
  static constexpr int kOffset = kUnsigned;
  static constexpr int kRowOffset =
      kRunInputs == kQuad ? kOffset : 0;  // what the spans do not cancel
  static constexpr int kTileRows = 4, kTileVectors = 2;

  // Where a run is a whole span, long and wide turns save few rows much widening and broadcasting.
  // Elsewhere they gain nothing, and 8-bit weights are read more slowly.
  static constexpr bool takes_spans(int rows) { return rows <= 2 && kRunInputs > kBlock; }
  static constexpr int turn_tiles(int rows) {
    return rows > 2 || takes_spans(rows) ? kSpanTiles : 1;
  }
  static constexpr int turn_vectors(int rows) {
    return takes_spans(rows) ? kGroupVectors / rows : 2;
  }

  template <int kRows, int kVectors, int kMostTiles, class Weights>
  static QILN_INLINE void add(Weights weights, int first, int tiles, const InputSpan* x,
                              Totals totals) {
    using Shorts = Vector<uint16_t, 2 * kLanes>;
    constexpr int kRun =
        (kRunInputs < kMostTiles * kBlock ? kRunInputs : kMostTiles * kBlock) / kQuad;
    const Words ones = 0x00010001 + Words{};
    if (takes_spans(kRows)) x = not_hoisted(x);
    Words sums[kRows][kVectors];
    const auto each_sum = [&](auto visit) QILN_INLINE_LAMBDA {
      QILN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        QILN_UNROLL
        for (int v = 0; v < kVectors; ++v) visit(sums[r][v], r, totals.at(r, v));
      }
    };
    const auto begin_run = [&](int run) QILN_INLINE_LAMBDA {
      each_sum([&](Words& sum, int r, uint32_t* total) QILN_INLINE_LAMBDA {
        if constexpr (kRun == 1) sum = load_as<Words>(total);
        else sum = (kOffset ? load_as<uint32_t>(x[r].corrections[run]) : 0) + Words{};
      });
    };
    const auto end_run = [&]() QILN_INLINE_LAMBDA {
      each_sum([&](Words sum, int, uint32_t* total) QILN_INLINE_LAMBDA {
        store(total, kRun == 1 ? sum : load_as<Words>(total) + multiply_shorts(sum, ones));
      });
      // Or the compiler would keep the totals too in registers, which it does not have.
      if (kRows * kVectors > 4) asm volatile("" ::: "memory");
    };
    constexpr bool kRunsInTile = kRun > 1 && kRun <= kQuads;
    if (!kRunsInTile) begin_run(kWholeSpan);
    _Pragma("GCC unroll 2") for (int tile = 0; tile < tiles; ++tile) {
      const int at = (first + tile) * kQuads;
      const auto multiply = [&](int q, int first_vector, int end_vector) QILN_INLINE_LAMBDA {
        Words quads[kVectors];
        QILN_UNROLL
        for (int v = first_vector; v < end_vector; ++v) quads[v] = weights(tile, q, v);
        QILN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Words inputs = load_as<uint32_t>(x[r].values + kQuad * (at + q)) + Words{};
          QILN_UNROLL
          for (int v = first_vector; v < end_vector; ++v) {
            const Words products = multiply_bytes(quads[v], inputs);
            // A lane's sum wraps around on the way, but its true value fits 16 bits.
            sums[r][v] = settled(kRun == 1 ? sums[r][v] + multiply_shorts(products, ones)
                                           : (Words)((Shorts)sums[r][v] + (Shorts)products));
          }
        }
      };
      // Two quads are decoded from the same bytes. For few rows each vector takes both at once, so
      // that those bytes need no register meanwhile.
      constexpr int kTogether = takes_spans(kRows) ? 1 : kVectors;
      QILN_UNROLL
      for (int q = 0; q < kQuads; q += 2) {
        if (kRunsInTile && q % kRun == 0) begin_run((at + q) / kRun);
        QILN_UNROLL
        for (int v = 0; v < kVectors; v += kTogether)
          multiply(q, v, v + kTogether), multiply(q + 1, v, v + kTogether);
        if (kRunsInTile && (q + 2) % kRun == 0) end_run();
      }
    }
    if (!kRunsInTile) end_run();
  }
};

#else

constexpr int kDirectRows = kRowDotDirectRows;

template <int kRunInputs, int kUnsigned>
struct PlainDots {
  static constexpr int kOffset = kUnsigned ? kDotOffset : 0, kRowOffset = kOffset;
  static constexpr int kTileRows = kRowDotRows, kTileVectors = kRowDotVectors;

  // Each turn ends by adding the sums to memory, so more rows take longer turns.
  static constexpr int turn_tiles(int rows) { return rows <= 2 ? 1 : rows <= 4 ? 2 : 4; }
  static constexpr int turn_vectors(int) { return 2; }

  template <int kRows, int kVectors, int kMostTiles, class Weights>
  static QILN_INLINE void add(Weights weights, int first, int tiles, const InputSpan* x,
                              Totals totals) {
    // Few sums would wait on the dot instruction's latency, so each gets two chains.
    constexpr int kChains = kRows * kVectors <= 4 ? 2 : 1;
    Words sums[kRows][kVectors][kChains] = {};
    // Loaded first: a load would wait for an earlier store that lies a multiple of 4 KB away.
    QILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v][0] = load_as<Words>(totals.at(r, v));
    }
    for (int tile = 0; tile < tiles; ++tile) {
      QILN_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        Words quads[kVectors];
        QILN_UNROLL
        for (int v = 0; v < kVectors; ++v) quads[v] = weights(tile, q, v);
        QILN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Words inputs =
              load_as<uint32_t>(x[r].values + (first + tile) * kBlock + kQuad * q) + Words{};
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
        if constexpr (kChains == 2) sums[r][v][0] += sums[r][v][1];
        store(totals.at(r, v), sums[r][v][0]);
      }
    }
  }
};

#endif

template <int kRunInputs, int kUnsigned>
struct RowDots : PlainDots<kRunInputs, kUnsigned> {
#ifdef QILN_HAS_BYTE_MATRICES
  // Each two quads of four outputs become two matrices, of two outputs by eight inputs.
  static QILN_INLINE void arrange(Words* quads) {
    constexpr std::make_integer_sequence<int, kLanes> kAll;
    QILN_UNROLL
    for (int q = 0; q < kQuads; q += 2) {
      const Words a = quads[q], b = quads[q + 1];
      quads[q] = interleave<1, 0>(a, b, kAll), quads[q + 1] = interleave<1, 1>(a, b, kAll);
    }
  }

  template <int kRows, int kVectors, class Weights>
  static QILN_INLINE void add_arranged(Weights weights, int tiles, const InputSpan* x,
                                       Totals totals) {
    constexpr std::make_integer_sequence<int, kLanes> kAll;
    constexpr int kPairs = (kRows + 1) / 2;
    Words sums[kPairs][kVectors][2] = {};
    for (int tile = 0; tile < tiles; ++tile) {
      QILN_UNROLL
      for (int q = 0; q < kQuads; q += 2) {
        Words inputs[kPairs];
        QILN_UNROLL
        for (int pair = 0; pair < kPairs; ++pair) {
          const int at = tile * kBlock + q / 4 * sizeof(Words);
          const Words a = load_as<Words>(x[2 * pair].values + at),
                      b = load_as<Words>(x[min(2 * pair + 1, kRows - 1)].values + at);
          inputs[pair] = q % 4 ? interleave<2, 1>(a, b, kAll) : interleave<2, 0>(a, b, kAll);
        }
        QILN_UNROLL
        for (int i = 0; i < 2 * kVectors; ++i) {
          const Words matrix = weights(tile, q + i % 2, i / 2);
          QILN_UNROLL
          for (int pair = 0; pair < kPairs; ++pair) {
            Words& sum = sums[pair][i / 2][i % 2];
            sum = multiply_byte_matrices(sum, inputs[pair], matrix);
          }
        }
      }
    }
    QILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Words a = sums[r / 2][v][0], b = sums[r / 2][v][1];
        uint32_t* to = totals.at(r, v);
        store(to, load_as<Words>(to) +
                      (r % 2 ? interleave<2, 1>(a, b, kAll) : interleave<2, 0>(a, b, kAll)));
      }
    }
  }
#else
  static QILN_INLINE void arrange(Words*) {}

  template <int kRows, int kVectors, class Weights>
  static QILN_INLINE void add_arranged(Weights weights, int tiles, const InputSpan* x,
                                       Totals totals) {
    RowDots::template add<kRows, kVectors, kSpanTiles>(weights, 0, tiles, x, totals);
  }
#endif
};

}  // namespace
}  // namespace qiln
