// Attention over q8 pages. Queries and softmax weights become 16-bit integers, so the stored bytes
// are the only coarse step, and each product is one exact sum.
#pragma once

#include "kernels/rowwise.h"
#include "kernels/scores.h"
#include "vector/shorts.h"

namespace qiln {
namespace {

// Calls put(first column, levels) along a row, and returns the size of one level.
template <class Read, class Put>
QILN_INLINE float quantize_to(float top, int count, Read read, Put put) {
  const float peak = max(1e-30f, peak_size(count, read)), inverse = top / peak;
  const bool finite = peak < kInfinity;
  for (int i = 0; i < count; i += kLanes)
    put(i, finite ? round_to_ints(read(i) * inverse) : Ints{});
  return finite ? peak / top : __builtin_nanf("");
}

bool store_q8(const KvHead& head, int position, const float* key, const float* value) {
  const int slot = position % kPage, dim = head.head_dim, padded = round_up(dim, kBlock);
  const Q8Page page(page_at(head, position), dim);
  if (slot == 0)
    for (int i = 0; i < padded; i += kLanes) store(page.origin + i, load_first(key + i, dim - i));
  page.key_scales[slot] = quantize_to(
      127, padded, [&](int i) { return load_first(key + i, dim - i) - load(page.origin + i); },
      [&](int i, Ints levels) {
        int8_t bytes[kLanes];
        store_bytes(bytes, levels);
        for (int j = 0; j < kLanes; j += 2) std::memcpy(page.key(slot, i + j), bytes + j, 2);
      });
  page.value_scales[slot] = quantize_to(
      127, padded, [&](int i) { return load_first(value + i, dim - i); },
      [&](int i, Ints levels) {
        // Every other byte is the neighbouring position's.
        using Pairs = Vector<uint16_t>;
        int16_t shorts[kLanes];
        store_shorts(shorts, levels);
        int8_t* to = page.value(slot & ~1, i);
        const Pairs own = load_as<Pairs>(shorts), both = load_as<Pairs>(to);
        store(to, slot % 2 ? (both & 0xff) | own << 8 : (both & 0xff00) | (own & 0xff));
      });
  return page.key_scales[slot] + page.value_scales[slot] < kInfinity;
}

// Prefetches the next range's pages, at the pace at which this one's are read. Memory is
// faster when distant places take turns, so the halves of all the pages do.
class PageFetcher {
 public:
  QILN_INLINE PageFetcher(const NextPages& next, int pages, int head_dim)
      : streams_(2 * min(pages, next.count)),
        half_(round_up(kv_head_bytes(KvFormat::q8, head_dim) / 2, 64)) {
    for (int i = 0; i < streams_; ++i)
      starts_[i] = reinterpret_cast<uintptr_t>(next.pages[i / 2]) + i % 2 * half_;
    // The floats of a page are not read by the products, so their share goes first.
    const size_t floats = half_ - round_up(head_dim, kBlock) * kPage;
    while (at_ < floats) fetch_turn();
  }

  QILN_INLINE void pace(size_t bytes) {
    if ((credit_ += bytes) < streams_ * 64u) return;
    credit_ = 0;
    if (at_ < half_) fetch_turn();
  }

 private:
  QILN_INLINE void fetch_turn() {
    for (int i = 0; i < streams_; ++i) prefetch(starts_[i] + at_, 64);
    at_ += 64;
  }

  uintptr_t starts_[2 * kRange / kPage];
  const int streams_;
  const size_t half_;
  size_t at_ = 0, credit_ = 0;
};

// Multiplies rows of `x` by `count` runs of [pairs][kGroup][2] numbers, and calls put(row, column,
// sums).
template <int kRows, class Number, class Put>
QILN_INLINE void multiply_runs(const Number* const* runs, PageFetcher& fetcher, int count,
                               int pairs, const int16_t* x, size_t stride, int rows, Put put,
                               int row = 0) {
  constexpr int kAll = kGroup / kLanes, kVectors = kRows * kAll <= 8 ? kAll : 2;
  for (; row + kRows <= rows; row += kRows)
    for (int column = 0; column < kGroup; column += kVectors * kLanes) {
      Ints sums[kRows][kVectors] = {};
      const int16_t* inputs = x + row * stride;
      for (int run = 0; run < count; ++run) {
        const Number* at = runs[run] + 2 * column;
        for (int pair = 0; pair < pairs; pair += 2) {
          if constexpr (sizeof(Number) == 1) fetcher.pace(4 * kVectors * kLanes);
          QILN_UNROLL
          for (int i = 0; i < 2; ++i, inputs += 2, at += 2 * kGroup) {
            ShortPairs numbers[kVectors];
            QILN_UNROLL
            for (int v = 0; v < kVectors; ++v) numbers[v] = load_pairs(at + 2 * v * kLanes);
            QILN_UNROLL
            for (int r = 0; r < kRows; ++r) {
              QILN_UNROLL
              for (int v = 0; v < kVectors; ++v)
                sums[r][v] = dot_pairs(sums[r][v], numbers[v], inputs + r * stride);
            }
          }
        }
      }
      QILN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        QILN_UNROLL
        for (int v = 0; v < kVectors; ++v) put(row + r, column + v * kLanes, to_floats(sums[r][v]));
      }
    }
  if constexpr (kRows > 1)
    if (row < rows)
      multiply_runs<(kRows > 4 ? 4 : kRows - 1)>(runs, fetcher, count, pairs, x, stride, rows, put,
                                                 row);
}

// The same for runs of bytes. If many rows meet them, they are widened only once.
template <class Put>
QILN_INLINE void multiply_pairs(const int8_t* const* runs, PageFetcher& fetcher, int count,
                                int pairs, const int16_t* x, size_t stride, int rows, Put put) {
  constexpr int kMostPairs = 128, kManyRows = 12;
  if (rows < kManyRows || count * pairs > kMostPairs)
    return multiply_runs<4>(runs, fetcher, count, pairs, x, stride, rows, put);
  alignas(64) int16_t widened[kMostPairs * kGroup * 2];
  int16_t* to = widened;
  for (int run = 0; run < count; ++run)
    for (int at = 0; at < pairs * kGroup * 2; at += kGroup * 2) {
      fetcher.pace(kGroup * 2);
      QILN_UNROLL
      for (int i = 0; i < 2 * kGroup; i += 2 * kLanes, to += 2 * kLanes)
        store(to, load_pairs(runs[run] + at + i));
    }
  const int16_t* whole = widened;
  multiply_runs<kPairRows>(&whole, fetcher, 1, count * pairs, x, stride, rows, put);
}

// Writes each row as round_up(head_dim, kBlock) integers, and then the size of one.
void quantize_queries(const float* queries, int rows, int dim, int16_t* out) {
  const int padded = round_up(dim, kBlock);
  const float top = min(INT16_MAX, INT32_MAX / 128 / padded);
  for (int row = 0; row < rows; ++row, queries += dim, out += query_shorts(dim))
    store(out + padded, quantize_to(
                            top, padded, [&](int i) { return load_first(queries + i, dim - i); },
                            [&](int i, Ints levels) { store_shorts(out + i, levels); }));
}

// By page and row, the score of the key that the page's others are differences from. The pages take
// turns within a few rows, so that the queries are read into the nearest cache only once.
QILN_INLINE void score_origins(const KvHead& head, const Queries& queries, const Extent& extent,
                               float (*out)[kMaxQueryRows]) {
  const int dim = head.head_dim, rows = queries.tokens * queries.heads;
  for (int first = 0; first < rows; first += kLanes)
    for (int p = 0, count = min(kLanes, rows - first); p < extent.count / kPage; ++p) {
      if (queries.skips(extent.start + p * kPage)) continue;
      const float* origin = Q8Page(page_at(head, extent.start + p * kPage), dim).origin;
      Floats lanes[kLanes];
      const auto each_row = [&](int size, auto read) QILN_INLINE_LAMBDA {
        const float* query = queries.values + first * size;
        for (int row = 0; row < count; ++row, query += size)
          lanes[row] = lane_sums(size, [&](int i) { return read(query, i) * read(origin, i); });
      };
      const auto whole = [](const float* x, int i) { return load(x + i); };
      if (dim == 64) each_row(64, whole);  // the usual size, unrolled
      else if (dim % kBlock == 0) each_row(dim, whole);
      else each_row(dim, [dim](const float* x, int i) { return load_first(x + i, dim - i); });
      total_rows(lanes, count, out[p] + first);
    }
}

void attend_q8(const KvHead& head, const ScoreRules& rules, const Queries& queries, int range,
               const NextPages& next, float* partials) {
  const int dim = head.head_dim, padded = round_up(dim, kBlock);
  const int rows = queries.tokens * queries.heads;
  const size_t stride = partial_floats(dim), query_stride = query_shorts(dim);
  const Extent extent(rules, queries, range);
  int pages = 0, places[kRange / kPage];  // of the pages that are read
  alignas(64) float scores[kMaxQueryRows][kRange], value_scales[kRange], steps[kMaxQueryRows];
  alignas(64) int16_t weights[kMaxQueryRows][kRange];
  const int8_t* values[kRange / kPage];
  PageFetcher fetcher(next, extent.count / kPage, dim);
  float query_steps[kMaxQueryRows], peaks[kMaxQueryRows], totals[kMaxQueryRows];
  Floats lanes[kMaxQueryRows];  // each row's, until they are folded together
  float origins[kRange / kPage][kMaxQueryRows];
  score_origins(head, queries, extent, origins);
  for (int row = 0; row < rows; ++row)
    query_steps[row] = load_as<float>(queries.levels + row * query_stride + padded);

  for (int p = 0; p < extent.count / kPage; ++p) {
    uint8_t* memory = page_at(head, extent.start + p * kPage);
    const Q8Page page(memory, dim);
    std::memcpy(value_scales + p * kPage, page.value_scales, sizeof(float) * kPage);
    if (queries.skips(extent.start + p * kPage)) continue;
    values[pages] = page.values, places[pages++] = p;
    const int8_t* keys = page.keys;
    multiply_pairs(&keys, fetcher, 1, padded / 2, queries.levels, query_stride, rows,
                   [&](int row, int column, Floats sums) QILN_INLINE_LAMBDA {
                     store(scores[row] + p * kPage + column,
                           fma(sums * query_steps[row], load(page.key_scales + column),
                               splat(origins[p][row])));
                   });
  }

  for (int token = 0, row = 0; token < queries.tokens; ++token) {
    const Sight sight(rules, queries, token);
    for (int h = 0; h < queries.heads; ++h, ++row) {
      hide_unchosen(queries, token, extent, scores[row]);
      lanes[row] = finish_scores(rules, queries, sight, h, extent, scores[row]);
    }
  }
  fold_rows(lanes, rows, peaks, [](auto a, auto b) { return max(a, b); });

  // A weight takes in its value's scale, as a share of the greatest that the query sees. A position
  // that it does not see may hold any scale, even NaN.
  constexpr float kTopWeight = 32000;
  alignas(64) float shares[kRange];
  float step = 0;
  bool covered = false;
  for (int token = 0, row = 0; token < queries.tokens; ++token) {
    const Sight sight(rules, queries, token);
    if (!covered || !sight.covers(extent)) {
      const auto seen = [&](int i) {
        return sight.sees(lane_numbers() + (extent.start + i)) ? load(value_scales + i) : Floats{};
      };
      const float peak = max(1e-30f, peak_size(extent.count, seen)), gain = kTopWeight / peak;
      for (int i = 0; i < extent.count; i += kLanes) store(shares + i, seen(i) * gain);
      step = peak / kTopWeight, covered = sight.covers(extent);
    }
    for (int h = 0; h < queries.heads; ++h, ++row) {
      const float peak = peaks[row] = max(peaks[row], kLowestPeak);
      steps[row] = step;
      const auto weigh = [&](int i) QILN_INLINE_LAMBDA {
        const CoarsePower parts =
            coarse_power(max(splat(-88), load(scores[row] + i) - peak), splat(1.44269504f));
        const Floats weight = parts.series * parts.power;
        store_shorts(
            weights[row] + i,
            (Ints)((Words)fma(weight, load(shares + i), splat(kRounder)) - (Words)splat(kRounder)));
        return weight;
      };
      lanes[row] =
          extent.count == kRange ? lane_sums(kRange, weigh) : lane_sums(extent.count, weigh);
      for (int p = 0; queries.hidden_pages && p < pages; ++p)
        std::memmove(weights[row] + p * kPage, weights[row] + places[p] * kPage, 2 * kPage);
    }
  }

  total_rows(lanes, rows, totals);
  for (int row = 0; row < rows; ++row) {
    float* tail = partials + row * stride + padded;
    tail[0] = peaks[row], tail[1] = totals[row];
  }

  for (int first = 0; first < padded; first += kGroup) {
    multiply_pairs(values, fetcher, pages, kPage / 2, weights[0], kRange, rows,
                   [&](int row, int column, Floats sums) QILN_INLINE_LAMBDA {
                     store(partials + row * stride + first + column, sums * steps[row]);
                   });
    for (int p = 0; p < pages; ++p) values[p] += kGroup * kPage;
  }
}

}  // namespace
}  // namespace qiln
