// Attention over paged KV, one fixed range of absolute positions at a time.
//
// Keys and values always come from the cache, and a key that a query cannot see has weight zero.
// So a query's result does not depend on which other queries are computed beside it.
#pragma once

#include "kernels/blocks/activations.h"
#include "kernels/float_product.h"
#include "kernels/integer_attention.h"
#include "kernels/recurrent.h"

namespace qiln {
namespace {

template <class Element>
constexpr bool kIsMx = sizeof(Element) == 1;

template <class Element>
constexpr size_t kKvTileBytes = kIsMx<Element> ? sizeof(Mxint8Tile)
                                               : sizeof(Element) * kBlock* kGroup;

// Encodes up to kBlock dimensions of one position, and returns their exponent if they have one.
template <class Element>
QILN_INLINE uint8_t encode_block(const float* from, int count, Element* to) {
  Floats values[kBlockVectors];
  for (int v = 0; v < kBlockVectors; ++v)
    values[v] = load_first(from + v * kLanes, count - v * kLanes);
  if constexpr (kIsMx<Element>) {
    const uint32_t exponent = max(reinterpret<uint32_t>(block_peak(values)) >> 23, 32u);
    const float inverse = 1 / mx_step(exponent, kMxint8FractionBits);
    for (int v = 0; v < kBlockVectors; ++v)
      store_bytes(to + v * kLanes,
                  round_to_ints(min(max(values[v] * inverse, splat(-127)), splat(127))));
    return exponent;
  } else {
    for (int v = 0; v < kBlockVectors; ++v) {
      if constexpr (sizeof(Element) == 2) store_halves(to + v * kLanes, values[v]);
      else store(to + v * kLanes, values[v]);
    }
    return 0;
  }
}

constexpr uint8_t kMxNan = 255;  // the exponent that E8M0 keeps for NaN

template <class Element>
bool store_elements(const KvHead& head, int position, const float* key, const float* value) {
  const int slot = position % kPage, dim = head.head_dim;
  const float limit = sizeof(Element) == 2 ? 65520 : kInfinity;  // float16 rounds that to infinity
  const bool finite = peak_of(key, dim) < limit && peak_of(value, dim) < limit;
  uint8_t* keys = page_at(head, position);
  uint8_t* values = keys + steps_in(dim, kBlock) * kKvTileBytes<Element>;
  for (int first = 0; first < dim; first += kBlock) {
    Element column[kBlock];
    const uint8_t key_exponent = encode_block(key + first, dim - first, column);
    for (int i = 0; i < min(kBlock, dim - first); ++i)
      reinterpret_cast<Element*>(keys)[i * kPage + slot] = column[i];
    const uint8_t value_exponent = encode_block(value + first, dim - first,
                                                reinterpret_cast<Element*>(values) + slot * kGroup);
    if constexpr (kIsMx<Element>) {
      reinterpret_cast<Mxint8Tile*>(keys)->exponents[slot] = key_exponent;
      reinterpret_cast<Mxint8Tile*>(values)->exponents[slot] = finite ? value_exponent : kMxNan;
    }
    keys += kKvTileBytes<Element>, values += kKvTileBytes<Element>;
  }
  return finite;
}

bool store_kv(KvFormat format, const KvHead& head, int position, const float* key,
              const float* value) {
  switch (format) {
    case KvFormat::float32: return store_elements<float>(head, position, key, value);
    case KvFormat::float16: return store_elements<Half>(head, position, key, value);
    case KvFormat::mxint8: return store_elements<int8_t>(head, position, key, value);
    case KvFormat::q8: return store_q8(head, position, key, value);
  }
  return false;
}

template <class Element>
void attend(const KvHead& head, const ScoreRules& rules, const Queries& queries, int range,
            const NextPages& next, float* partials) {
  constexpr size_t kTileBytes = kKvTileBytes<Element>;
  const int dim = head.head_dim, tiles = steps_in(dim, kBlock),
            rows = queries.tokens * queries.heads;
  const size_t stride = partial_floats(dim), values_offset = tiles * kTileBytes;
  const Extent extent(rules, queries, range);
  const int begin = extent.begin, end = extent.end, start = extent.start;
  alignas(64) float scores[kMaxQueryRows][kRange];

  for (int page = start; page < end; page += kPage) {
    if (queries.skips(page)) continue;
    const uint8_t* keys = page_at(head, page);
    const uintptr_t ahead = extent.twin(next, page);
    FloatProduct p{keys,   dim,  queries.values, size_t(dim), rows, scores[0] + page - start,
                   kRange, false};
    if constexpr (kIsMx<Element>) {
      for (int t = 0; t < tiles; ++t, p.x += kBlock, p.accumulate = true) {
        const Mxint8Tile& tile = reinterpret_cast<const Mxint8Tile*>(keys)[t];
        p.weights = tile.values, p.inputs = min(kBlock, dim - t * kBlock);
        prefetch(ahead + t * kTileBytes + sizeof tile.values, 1);
        float_rows<Element>(p, ahead + t * kTileBytes, tile.exponents);
      }
    } else {
      float_rows<Element>(p, ahead);
    }
  }

  for (int token = 0, row = 0; token < queries.tokens; ++token)
    for (int h = 0; h < queries.heads; ++h, ++row) {
      hide_unchosen(queries, token, extent, scores[row]);
      weigh_scores(rules, queries, token, h, extent, scores[row],
                   partials + row * stride + tiles * kGroup);
    }

  // Positions outside [begin, end) are left out: their memory may hold anything, even NaN.
  for (int page = start, summed = 0; page < end; page += kPage) {
    if (queries.skips(page)) continue;
    const bool accumulate = summed++;
    const int first = max(begin - page, 0), inputs = min(end - page, kPage) - first;
    const uint8_t* values = page_at(head, page) + values_offset;
    const uintptr_t ahead = extent.twin(next, page) + values_offset;
    for (int t = 0; t < tiles; ++t, values += kTileBytes) {
      FloatProduct p{reinterpret_cast<const Element*>(values) + first * kGroup,
                     inputs,
                     scores[0] + page - start + first,
                     kRange,
                     rows,
                     partials + t * kGroup,
                     stride,
                     accumulate};
      alignas(64) float scaled[kIsMx<Element> ? kMaxQueryRows : 1][kPage];
      if constexpr (kIsMx<Element>) {
        // A position's exponent is cheaper to apply to its one weight than to its 32 values.
        const uint8_t* exponents = reinterpret_cast<const Mxint8Tile*>(values)->exponents;
        for (int i = 0; i < kPage; i += kLanes) {
          const Floats steps = load_words(exponents + i) == kMxNan
                                   ? splat(__builtin_nanf(""))
                                   : mx_steps(exponents + i, kMxint8FractionBits);
          for (int row = 0; row < rows; ++row)
            store(scaled[row] + i, load(scores[row] + page - start + i) * steps);
        }
        p.x = scaled[0] + first, p.x_stride = kPage;
        prefetch(ahead + t * kTileBytes + kBlock * kGroup, 1);
      }
      float_rows<Element>(p, ahead + t * kTileBytes);
    }
  }
}

void attend_range(KvFormat format, const KvHead& head, const ScoreRules& rules,
                  const Queries& queries, int range, const NextPages& next, float* partials) {
  switch (format) {
    case KvFormat::float32: return attend<float>(head, rules, queries, range, next, partials);
    case KvFormat::float16: return attend<Half>(head, rules, queries, range, next, partials);
    case KvFormat::mxint8: return attend<int8_t>(head, rules, queries, range, next, partials);
    case KvFormat::q8: return attend_q8(head, rules, queries, range, next, partials);
  }
}

void merge_partials(const float* next, int rows, int head_dim, float* partials) {
  const size_t width = round_up(head_dim, kGroup), stride = partial_floats(head_dim);
  float lessers[kLanes] = {};
  for (int row = 0; row < rows; ++row, next += stride, partials += stride) {
    if (row % kLanes == 0) {  // so many rows share one exponential
      for (int i = 0; i < min(kLanes, rows - row); ++i)
        lessers[i] = next[i * stride + width] - partials[i * stride + width];
      store(lessers, softmax_weight(-abs(load(lessers))));
    }
    float* tail = partials + width;
    const float* next_tail = next + width;
    if (next_tail[1] == 0) continue;
    if (tail[1] == 0) {
      std::memcpy(partials, next, sizeof(float) * (width + 2));
      continue;
    }
    // Looked up, since a branch on it would often be mispredicted.
    const bool rises = next_tail[0] > tail[0];
    const float factors[] = {1, lessers[row % kLanes]}, keep = factors[rises],
                add = factors[!rises];
    for (size_t i = 0; i < width; i += kLanes)
      store(partials + i, load(partials + i) * keep + load(next + i) * add);
    tail[1] = tail[1] * keep + next_tail[1] * add;
    tail[0] = max(next_tail[0], tail[0]);
  }
}

void finish_partial(const float* partial, int head_dim, float* out) {
  const float inverse = 1 / partial[round_up(head_dim, kGroup) + 1];
  for (int i = 0; i < head_dim; i += kLanes)
    store_first(out + i, load(partial + i) * inverse, head_dim - i);
}

}  // namespace
}  // namespace qiln
