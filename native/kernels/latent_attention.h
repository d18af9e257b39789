// Attention over a latent cache, in which one row is the key and the value of every head.
//
// A range's rows are widened once, and then meet all the queries in two products. A lane of the
// scores is one query, so the rows need no transposing, and no sum runs across lanes.
#pragma once

#include <type_traits>

#include "kernels/attention.h"

namespace qiln {
namespace {

QILN_INLINE uint8_t* latent_at(const LatentPages& cache, const LatentRow& layout, int position) {
  return cache.memory + cache.pages[position / kPage] * cache.page_bytes +
         position % kPage * layout.bytes;
}

// Bounds on a widened part, which keep every sum within 32 bits.
constexpr float kLatentRms = 127 * LatentRow::kMostUnits, kLatentPeak = 4 * kLatentRms;

// A term of the scores is two columns, half a block apart. So no lane has to change its place.
constexpr int kHalfBlock = kBlock / 2;
QILN_INLINE Words paired(Words low, Words high) { return (low & 0xffffu) | high << 16; }
// Only the low 16 bits count.
QILN_INLINE Words levels_of(Floats values, float gain) {
  return (Words)fma(values, splat(gain), splat(kRounder));
}

// In units of the peak, so that no square overflows.
float length_of(const float* from, int count, float peak) {
  return __builtin_sqrtf(sum_over(count, [&, inverse = 1 / peak](int i) {
    const Floats shrunk = load_first(from + i, count - i) * inverse;
    return shrunk * shrunk;
  }));
}

// As fine as the bounds allow, which is about as fine as float16 itself.
float unit_of_halves(const float* from, int count) {
  const float peak = max(peak_of(from, count), 1e-4f);  // smaller halves are not normal
  return peak *
         max(1 / kLatentPeak, length_of(from, count, peak) / (kLatentRms * __builtin_sqrtf(count)));
}

// Returns the unit.
float round_latent_part(const float* from, int count, int8_t* to, uint8_t* steps) {
  const float unit = max(peak_of(from, count), 1e-30f) / (127 * LatentRow::kMostUnits);
  for (int first = 0; first < count; first += kBlock) {
    const float needed = peak_of(from + first, min(kBlock, count - first)) / (127 * unit);
    const int step = *steps++ = min(int(needed) + 1, LatentRow::kMostUnits);
    const float inverse = 1 / (step * unit);
    for (int i = first; i < first + kBlock; i += kLanes)
      store_bytes(to + i, round_to_ints(load_first(from + i, count - i) * inverse));
  }
  return unit;
}

// A row that is not finite becomes zeros, but for a NaN in its rotated part. That reaches only the
// scores, so the queries that do not see it can still give the row a weight of zero.
bool store_latent(const LatentPages& cache, int position, const float* latent, const float* key) {
  const LatentRow layout(cache.format, cache.rank, cache.rotary);
  uint8_t* row = latent_at(cache, layout, position);
  const float limit = cache.format == KvFormat::float16 ? 65520 : kInfinity;
  if (!(peak_of(latent, cache.rank) < limit && peak_of(key, cache.rotary) < limit)) {
    std::memset(row, 0, layout.bytes);
    std::memset(row + layout.bytes - sizeof(float), 0xff, sizeof(float));
    if (cache.format == KvFormat::float16) std::memset(row + layout.units - 2, 0xff, 2);
    if (cache.format == KvFormat::mxint8) {
      std::memset(row + layout.steps, 127, layout.bytes - layout.steps);
      row[layout.steps + layout.latent / kBlock] = kMxNan;
    }
    return false;
  }
  for (int part = 0; part < 2; ++part) {
    const float* from = part ? key : latent;
    const int count = part ? cache.rotary : cache.rank, start = part * layout.latent;
    uint8_t* steps = row + layout.steps + start / kBlock;
    int8_t* bytes = reinterpret_cast<int8_t*>(row) + start;
    if (cache.format == KvFormat::q8) {
      store(row + layout.units + part * sizeof(float),
            round_latent_part(from, count, bytes, steps));
      continue;
    }
    if (cache.format == KvFormat::float16)
      store(row + layout.units + part * sizeof(float), unit_of_halves(from, count));
    for (int i = 0; i < count; i += kBlock) {
      if (cache.format == KvFormat::mxint8) *steps++ = encode_block(from + i, count - i, bytes + i);
      else if (cache.format == KvFormat::float16)
        encode_block(from + i, count - i, reinterpret_cast<Half*>(row) + start + i);
      else encode_block(from + i, count - i, reinterpret_cast<float*>(row) + start + i);
    }
  }
  return true;
}

// Gives both parts as floats, each padded to whole blocks.
void read_latent(const LatentPages& cache, int position, float* out) {
  const LatentRow layout(cache.format, cache.rank, cache.rotary);
  const uint8_t* row = latent_at(cache, layout, position);
  if (cache.format == KvFormat::float32) return (void)std::memcpy(out, row, layout.bytes);
  if (cache.format == KvFormat::float16) {
    for (int i = 0; i < layout.columns; i += kLanes)
      store(out + i, load(reinterpret_cast<const Half*>(row) + i));
    return;
  }
  for (int first = 0; first < layout.columns; first += kBlock) {
    const uint8_t code = row[layout.steps + first / kBlock];
    const float step =
        cache.format == KvFormat::q8
            ? code * load_as<float>(row + layout.units + (first >= layout.latent) * sizeof(float))
        : code == kMxNan ? __builtin_nanf("")
                         : mx_step(code, kMxint8FractionBits);
    for (int i = first; i < first + kBlock; i += kLanes)
      store(out + i, load(reinterpret_cast<const int8_t*>(row) + i) * step);
  }
}

// Puts a query into its lane. As integers, each part is as long as its sums allow.
void place_latent_query(const LatentPages& cache, const float* latent, const float* rotated,
                        float scale, int lane, LatentQueries& queries) {
  float* to = queries.columns + lane;
  for (int part = 0; part < 2; ++part) {
    const float* from = part ? rotated : latent;
    const int count = part ? cache.rotary : cache.rank, padded = round_up(count, kBlock);
    if (!LatentRow(cache.format, cache.rank, cache.rotary).in_integers) {
      for (int i = 0; i < padded; ++i, to += kLatentStride) *to = i < count ? from[i] * scale : 0;
      continue;
    }
    const float peak = max(1e-30f, peak_of(from, count)), inverse = 1 / peak;
    const float length = length_of(from, count, peak), root = __builtin_sqrtf(count);
    const float gain = min(32767.0f, (2.1e9f / (kLatentRms * root) - root) / max(length, 1.0f));
    const bool finite = peak < kInfinity;
    queries.steps[part][lane] = finite ? peak / gain * scale : __builtin_nanf("");
    const auto levels = [&](int i) {
      return finite ? levels_of(load_first(from + i, count - i) * inverse, gain) : Words{};
    };
    for (int block = 0; block < padded; block += kBlock)
      for (int i = block; i < block + kHalfBlock; i += kLanes) {
        const Words terms = paired(levels(i), levels(i + kHalfBlock));
        for (int j = 0; j < kLanes; ++j, to += kLatentStride) store(to, uint32_t(terms[j]));
      }
  }
}

// Sums a[row][term] * b[term][column]. A term is a float, or a pair of 16-bit integers.
struct TermProduct {
  const float *a, *b;
  size_t a_row, a_term, b_term;  // strides
  int terms, rows, columns;
};

template <bool kPairs, int kRows, int kVectors, class Put>
QILN_INLINE void term_tiles(const TermProduct& p, int column, Put put, int row = 0) {
  for (; row + kRows <= p.rows; row += kRows) {
    std::conditional_t<kPairs, Ints, Floats> sums[kRows][kVectors] = {};
    const float *a = p.a + row * p.a_row, *b = p.b + column;
    _Pragma("GCC unroll 2") for (int term = 0; term < p.terms;
                                 ++term, a += p.a_term, b += p.b_term) {
      std::conditional_t<kPairs, ShortPairs, Floats> others[kVectors];
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v)
        others[v] = load_as<std::decay_t<decltype(*others)>>(b + v * kLanes);
      QILN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        QILN_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if constexpr (kPairs) {
            int16_t pair[2];
            std::memcpy(pair, a + r * p.a_row, sizeof pair);
            sums[r][v] = dot_pairs(sums[r][v], others[v], pair);
          } else {
            sums[r][v] = fma(others[v], splat(a[r * p.a_row]), sums[r][v]);
          }
        }
      }
    }
    QILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kPairs) put(row + r, column + v * kLanes, to_floats(sums[r][v]));
        else put(row + r, column + v * kLanes, sums[r][v]);
      }
    }
  }
  if constexpr (kRows > 1)
    if (row < p.rows) term_tiles<kPairs, kRows / 2, kVectors>(p, column, put, row);
}

// Calls put(row, column, sums). Without a dot instruction, a product of pairs takes a register.
template <bool kPairs, int kVectors = 2 + kPairs, class Put>
QILN_INLINE void term_product(const TermProduct& p, Put put, int column = 0) {
  constexpr int kRows = kPairs && kVectors == 3 ? 3 : 6 - 2 * kPairs;
  for (; column + (kVectors - 1) * kLanes < p.columns; column += kVectors * kLanes)
    term_tiles<kPairs, kRows, kVectors>(p, column, put);
  if constexpr (kVectors > 1) term_product<kPairs, kVectors - 1>(p, put, column);
}

// One range, for some queries.
struct LatentRange {
  const LatentPages& cache;
  const LatentQueries& queries;
  LatentRow layout;
  int begin, count;
  float *scores, *weights, *rows, *partials;
  size_t stride;

  // Masks the scores, and turns them into weights, with each query's peak and sum in its partial.
  void weigh() const {
    for (int lane = 0; lane < queries.count; lane += kLanes) {
      const Ints last = load_as<Ints>(queries.positions + lane) - begin;
      Floats peaks = splat(-3e38f), sums = {};
      float* at = scores + lane;
      for (int i = 0; i < count; ++i) {
        const Floats score = last >= i ? load(at + i * kLatentStride) : splat(-kInfinity);
        store(at + i * kLatentStride, score), peaks = max(score, peaks);
      }
      for (int i = 0; i < count; ++i, at += kLatentStride) {
        const Floats weight = softmax_weight(load(at) - peaks);
        store(at, weight), sums += weight;
      }
      for (int i = 0; i < min(kLanes, queries.count - lane); ++i) {
        float* tail = partials + (lane + i) * stride + layout.latent;
        tail[0] = peaks[i], tail[1] = sums[i];
      }
    }
  }

  void in_floats() const {
    const size_t width = layout.columns + kSumLanes;
    for (int i = 0; i < count; ++i) read_latent(cache, begin + i, rows + i * width);
    term_product<false>(
        {rows, queries.columns, width, 1, kLatentStride, layout.columns, count, queries.count},
        [&](int i, int lane, Floats sums) { store(scores + i * kLatentStride + lane, sums); });
    weigh();
    term_product<false>(
        {scores, rows, 1, kLatentStride, width, count, queries.count, layout.latent},
        [&](int query, int column, Floats sums) {
          store(partials + query * stride + column, sums);
        });
  }

  void in_integers() const {
    float units[2][kRange], steps[kLatentQueries];
    const size_t key_width = layout.columns / 2, value_width = layout.latent + kSumLanes;
    widen_keys(units);
    const int split = layout.latent / 2;
    for (int part = 0; part < 2; ++part) {
      const int first = part * split, terms = part ? key_width - split : split;
      const float *own = queries.steps[part], *unit = units[part];
      float* const out = scores;
      term_product<true>(
          {rows + first, queries.columns + first * kLatentStride, key_width, 1, kLatentStride,
           terms, count, queries.count},
          [=](int i, int lane, Floats sums) {
            float* to = out + i * kLatentStride + lane;
            store(to, fma(sums * load(own + lane), splat(unit[i]), part ? load(to) : Floats{}));
          });
    }
    weigh();
    round_weights(units[0], steps);
    float* const values = rows + kRange * key_width;
    pair_values(values, value_width);
    term_product<true>(
        {weights, values, 1, kLatentStride, value_width, (count + 1) / 2, queries.count,
         layout.latent},
        [&steps, out = partials, stride = stride](int query, int column, Floats sums) {
          store(out + query * stride + column, sums * steps[query]);
        });
  }

  void widen_keys(float (*units)[kRange]) const {
    const bool halves = cache.format == KvFormat::float16;
    const int ends[] = {layout.latent / kBlock, layout.columns / kBlock};
    float* to = rows;
    for (int i = 0; i < count; ++i) {
      const uint8_t *row = latent_at(cache, layout, begin + i), *steps = row + layout.steps;
      const auto ahead =
          reinterpret_cast<uintptr_t>(latent_at(cache, layout, begin + min(i + 8, count - 1)));
      for (int part = 0, block = 0; part < 2; ++part) {
        const float unit = units[part][i] = load_as<float>(row + layout.units + part * sizeof unit);
        const float gain = unit > 0 ? 1 / unit : 0;
        for (; block < ends[part]; ++block) {
          prefetch(ahead + (block * kBlock << halves), 1);
          QILN_UNROLL
          for (int j = 0; j < kHalfBlock; j += kLanes, to += kLanes) {
            if (halves) {
              const Half* from = reinterpret_cast<const Half*>(row) + block * kBlock + j;
              store(to,
                    paired(levels_of(load(from), gain), levels_of(load(from + kHalfBlock), gain)));
            } else {
              const int8_t* from = reinterpret_cast<const int8_t*>(row) + block * kBlock + j;
              store(to, (ShortPairs)paired((Words)load_ints(from),
                                           (Words)load_ints(from + kHalfBlock)) *
                            int16_t(steps[block]));
            }
          }
        }
      }
    }
  }

  // A term is one column of two neighbouring positions. A last odd one pairs with itself.
  void pair_values(float* values, size_t width) const {
    const int latent = layout.latent, key_width = layout.columns / 2;
    for (int i = 0; i < count; i += 2) {
      const float *first = rows + i * key_width, *second = first + (i + 1 < count) * key_width;
      for (float *to = values + i / 2 * width, *end = to + latent; to < end; to += kBlock) {
        QILN_UNROLL
        for (int j = 0; j < kHalfBlock; j += kLanes, first += kLanes, second += kLanes) {
          const Words a = load_as<Words>(first), b = load_as<Words>(second);
          store(to + j, paired(a, b)), store(to + j + kHalfBlock, a >> 16 | (b & 0xffff0000u));
        }
      }
    }
  }

  // A weight takes in its row's unit. A query's weights are as large as its sums allow.
  void round_weights(const float* units, float* steps) const {
    for (int lane = 0; lane < queries.count; lane += kLanes) {
      const auto share = [&](int i) {
        const Floats product = load(scores + i * kLatentStride + lane) * units[i];
        return product > 0.0f ? product : Floats{};  // a NaN has already spoilt the query's sum
      };
      Floats peaks = splat(1e-30f), sums = {};
      for (int i = 0; i < count; ++i) peaks = max(share(i), peaks), sums += share(i);
      const Floats step = max(peaks * (1.0f / 32767), sums * (kLatentPeak / 2.1e9f));
      const Floats gain = 1.0f / step;
      store(steps + lane, step);
      for (int i = 0; i < count; i += 2) {
        const Ints second = i + 1 < count ? round_to_ints(share(i + 1) * gain) : Ints{};
        store(weights + i / 2 * kLatentStride + lane,
              (Words)round_to_ints(share(i) * gain) | (Words)second << 16);
      }
    }
  }
};

// The queries are in the order of their positions, and the last one sees some of the range.
void attend_latent(const LatentPages& cache, const LatentQueries& queries, int range,
                   float* scratch, float* partials) {
  constexpr int kScores = kRange * kLatentStride;
  const int begin = range * kRange;
  const LatentRange work{cache,
                         queries,
                         {cache.format, cache.rank, cache.rotary},
                         begin,
                         min(kRange, queries.positions[queries.count - 1] + 1 - begin),
                         scratch,
                         scratch + kScores,
                         scratch + 2 * kScores,
                         partials,
                         partial_floats(cache.rank)};
  work.layout.in_integers ? work.in_integers() : work.in_floats();
}

}  // namespace
}  // namespace qiln
