// Recurrent layers, a token at a time. The chunked forms that GPUs use round differently for each
// chunk size; this one gives the same bits in prefill and decode.
#pragma once

#include <type_traits>

#include "kernels/rowwise.h"

namespace qiln {
namespace {

void convolve(const float* const* taps, const float* weights, int count, int width, float* out) {
  map_row(width, out, [&](auto read) {
    Floats sum = read(weights + size_t(count) * width);
    for (int tap = 0; tap < count; ++tap)
      sum = fma(read(weights + size_t(tap) * width), read(taps[tap]), sum);
    return sum;
  });
}

// max(x, 0) + log(1 + u) for u = exp(-|x|), and that logarithm is 2 * atanh(u / (2 + u)).
QILN_INLINE Floats softplus(Floats x) {
  const Floats u = exp(-abs(x)), s = u / (2.0f + u);
  Floats series = {};
  for (int power = 15; power > 0; power -= 2) series = fma(series, s * s, splat(2.0f / power));
  return fma(series, s, max(Floats{}, x));
}

// A lane is one column of the state, so no sum crosses lanes. A group of columns stays in the
// nearest cache for all the tokens, and the pass that updates it also recalls the next one's key.
void recur(const Recurrence* tokens, int count, const float* from, float* to) {
  constexpr int kVectors = kGroup / kLanes;
  const int rows = tokens->key_dim, columns = tokens->value_dim;
  Floats decays[kRecurredTokens], gains[kRecurredTokens];
  for (int t = 0; t < count; ++t) {
    const Recurrence& r = tokens[t];
    const Floats step = min(splat(r.high), max(splat(r.low), softplus(splat(r.step))));
    decays[t] = softmax_weight(-exp(splat(r.log_rate)) * step);
    gains[t] = r.beta ? 1.0f / (1.0f + exp(splat(-*r.beta))) : step;
  }
  for (int first = 0; first < columns;
       first += kGroup, from += rows * kGroup, to += rows * kGroup) {
    Floats guess[kVectors] = {};
    for (int i = 0; tokens->beta && i < rows; ++i) {
      prefetch(reinterpret_cast<uintptr_t>(from + (rows + i) * kGroup), sizeof(float) * kGroup);
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v)
        guess[v] = fma(load(from + i * kGroup + v * kLanes), splat(tokens->key[i]), guess[v]);
    }
    for (int t = 0; t < count; ++t) {
      const Recurrence& r = tokens[t];
      const Floats decay = decays[t];
      const auto value = [&](int v) {
        return load_first(r.value + first + v * kLanes, columns - first - v * kLanes);
      };
      Floats written[kVectors], read[kVectors] = {};
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v)
        written[v] = (value(v) - guess[v] * decay) * gains[t], guess[v] = Floats{};
      const float *key = r.key, *query = r.query, *old = t ? to : from;
      const auto update = [&](const float* next_key, auto recalls) QILN_INLINE_LAMBDA {
        for (int i = 0; i < rows; ++i) {
          const Floats k = splat(key[i]), q = splat(query[i]), next = splat(next_key[i]);
          QILN_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Floats state = fma(written[v], k, load(old + i * kGroup + v * kLanes) * decay);
            store(to + i * kGroup + v * kLanes, state);
            read[v] = fma(state, q, read[v]);
            if constexpr (decltype(recalls)::value) guess[v] = fma(state, next, guess[v]);
          }
        }
      };
      if (r.beta && t + 1 < count) update(tokens[t + 1].key, std::true_type{});
      else update(key, std::false_type{});
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v)
        store_first(r.out + first + v * kLanes, fma(value(v), splat(r.skip), read[v]),
                    columns - first - v * kLanes);
    }
  }
}

}  // namespace
}  // namespace qiln
