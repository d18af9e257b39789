// Recurrent layers, a token at a time. The chunked forms that GPUs use round differently for each
// chunk size; this one gives the same bits in prefill and decode.
#pragma once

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

// A lane is one column of the state, so no sum crosses lanes.
void recur(const Recurrence& r, const float* from, float* to, float* out) {
  constexpr int kVectors = kGroup / kLanes;
  const Floats step = min(splat(r.high), max(splat(r.low), softplus(splat(r.step))));
  const Floats decay = softmax_weight(-exp(splat(r.log_rate)) * step);
  const Floats gain = r.beta ? 1.0f / (1.0f + exp(splat(-*r.beta))) : step;
  const float *key = r.key, *query = r.query;
  const int rows = r.key_dim;
  for (int first = 0; first < r.value_dim; first += kGroup) {
    Floats value[kVectors], written[kVectors], guess[kVectors] = {}, read[kVectors] = {};
    for (int i = 0; r.beta && i < rows; ++i) {
      prefetch(reinterpret_cast<uintptr_t>(from + (rows + i) * kGroup), sizeof(float) * kGroup);
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v)
        guess[v] = fma(load(from + i * kGroup + v * kLanes), splat(key[i]), guess[v]);
    }
    QILN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      value[v] = load_first(r.value + first + v * kLanes, r.value_dim - first - v * kLanes);
      written[v] = (value[v] - guess[v] * decay) * gain;
    }
    for (int i = 0; i < rows; ++i, from += kGroup, to += kGroup) {
      const Floats k = splat(key[i]), q = splat(query[i]);
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats state = fma(written[v], k, load(from + v * kLanes) * decay);
        store(to + v * kLanes, state);
        read[v] = fma(state, q, read[v]);
      }
    }
    QILN_UNROLL
    for (int v = 0; v < kVectors; ++v)
      store_first(out + first + v * kLanes, fma(value[v], splat(r.skip), read[v]),
                  r.value_dim - first - v * kLanes);
  }
}

}  // namespace
}  // namespace qiln
