// Attention over q8 pages. Queries and softmax weights become 16-bit integers, so the stored bytes
// are the only coarse step, and each product is one exact sum.
#pragma once

#include "kernels/scores.h"
#include "vector/shorts.h"

namespace qiln {
namespace {

constexpr int kPairRows = kLanes == 8 ? 4 : 6, kPairVectors = 2;  // as many as the registers hold

// Calls put(first column, levels) along a row, and returns the size of one level.
template <class Read, class Put>
QILN_INLINE float quantize_to(float top, int count, Read read, Put put, float largest = -1) {
  const float peak = max(1e-30f, largest < 0 ? peak_size(count, read) : largest),
              inverse = top / peak;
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
        int8_t bytes[kLanes], *to = page.value(slot, i);
        store_bytes(bytes, levels);
        for (int j = 0; j < kLanes; ++j) to[2 * j] = bytes[j];
      });
  return page.key_scales[slot] + page.value_scales[slot] < kInfinity;
}

// Multiplies rows of `x` by `runs` of [pairs][kGroup][2] bytes, and calls put(row, column, sums).
// Each run has a twin that is prefetched at the pace at which it is read.
template <int kRows = kPairRows, class Put>
QILN_INLINE void multiply_pairs(const int8_t* const* runs, const uintptr_t* twins, int count,
                                int pairs, const int16_t* x, size_t stride, int rows, Put put,
                                int row = 0) {
  for (; row + kRows <= rows; row += kRows)
    for (int column = 0; column < kGroup; column += kPairVectors * kLanes) {
      Ints sums[kRows][kPairVectors] = {};
      const int16_t* inputs = x + row * stride;
      for (int run = 0; run < count; ++run) {
        const uintptr_t ahead = twins[run] + 2 * column * pairs;
        _Pragma("GCC unroll 2") for (int pair = 0; pair < pairs; ++pair, inputs += 2) {
          prefetch(ahead + 2 * kPairVectors * kLanes * pair, 1);
          ShortPairs bytes[kPairVectors];
          QILN_UNROLL
          for (int v = 0; v < kPairVectors; ++v)
            bytes[v] = load_pairs(runs[run] + 2 * (pair * kGroup + column + v * kLanes));
          QILN_UNROLL
          for (int r = 0; r < kRows; ++r) {
            QILN_UNROLL
            for (int v = 0; v < kPairVectors; ++v)
              sums[r][v] = dot_pairs(sums[r][v], bytes[v], inputs + r * stride);
          }
        }
      }
      QILN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        QILN_UNROLL
        for (int v = 0; v < kPairVectors; ++v)
          put(row + r, column + v * kLanes, to_floats(sums[r][v]));
      }
    }
  if constexpr (kRows > 1)
    if (row < rows) multiply_pairs<kRows - 1>(runs, twins, count, pairs, x, stride, rows, put, row);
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

void attend_q8(const KvHead& head, const ScoreRules& rules, const Queries& queries, int range,
               const NextPages& next, float* partials) {
  const int dim = head.head_dim, padded = round_up(dim, kBlock);
  const int rows = queries.tokens * queries.heads;
  const size_t stride = partial_floats(dim), query_stride = query_shorts(dim);
  const Extent extent(rules, queries, range);
  const int pages = extent.count / kPage;
  alignas(64) float scores[kMaxQueryRows][kRange], value_scales[kRange], steps[kMaxQueryRows];
  alignas(64) int16_t weights[kMaxQueryRows][kRange];
  const int8_t* values[kRange / kPage];
  uintptr_t twins[kRange / kPage];

  for (int p = 0; p < pages; ++p) {
    uint8_t* memory = page_at(head, extent.start + p * kPage);
    const Q8Page page(memory, dim);
    const uintptr_t twin = extent.twin(next, extent.start + p * kPage);
    const size_t header = reinterpret_cast<uint8_t*>(page.keys) - memory;
    const uintptr_t keys_twin = twin + header;
    prefetch(twin, header);
    values[p] = page.values, twins[p] = keys_twin + padded * kPage;
    std::memcpy(value_scales + p * kPage, page.value_scales, sizeof(float) * kPage);
    float origins[kMaxQueryRows];
    for (int row = 0; row < rows; ++row) {
      const float* query = queries.values + row * dim;
      origins[row] = sum_over(
          padded, [&](int i) { return load_first(query + i, dim - i) * load(page.origin + i); });
    }
    const int8_t* keys = page.keys;
    multiply_pairs(&keys, &keys_twin, 1, padded / 2, queries.levels, query_stride, rows,
                   [&](int row, int column, Floats sums) {
                     const float step =
                         load_as<float>(queries.levels + row * query_stride + padded);
                     store(scores[row] + p * kPage + column,
                           fma(sums * step, load(page.key_scales + column), splat(origins[row])));
                   });
  }

  for (int token = 0, row = 0; token < queries.tokens; ++token)
    for (int h = 0; h < queries.heads; ++h, ++row) {
      float* shares = scores[row];
      weigh_scores(rules, queries, token, h, extent, shares, partials + row * stride + padded);
      // A position that the query does not see may hold any scale, even NaN.
      const float largest = peak_size(extent.count, [&](int i) {
        const Floats share = load(shares + i);
        const Floats scaled = share == 0.0f ? Floats{} : share * load(value_scales + i);
        return store(shares + i, scaled), scaled;
      });
      steps[row] = quantize_to(
          INT16_MAX, extent.count, [&](int i) { return load(shares + i); },
          [&](int i, Ints levels) { store_shorts(weights[row] + i, levels); }, largest);
    }

  for (int first = 0; first < padded; first += kGroup) {
    multiply_pairs(values, twins, pages, kPage / 2, weights[0], kRange, rows,
                   [&](int row, int column, Floats sums) {
                     store(partials + row * stride + first + column, sums * steps[row]);
                   });
    for (int p = 0; p < pages; ++p) values[p] += kGroup * kPage, twins[p] += kGroup * kPage;
  }
}

}  // namespace
}  // namespace qiln
