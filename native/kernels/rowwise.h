// The ops that look at one token at a time.
#pragma once

#include "kernels/kernels.h"
#include "vector/vector.h"

namespace qiln {
namespace {

// Stores compute(read), where read(array) gives the matching vector of any array.
template <class Compute>
QILN_INLINE void map_row(int count, float* out, Compute compute) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes)
    store(out + i, compute([i](const float* array) { return load(array + i); }));
  if (i < count)
    store_first(out + i,
                compute([&](const float* array) { return load_first(array + i, count - i); }),
                count - i);
}

void normalize(const NormWeights& norm, const float* x, float* out) {
  const int size = norm.size;
  const float *gain = norm.gain, *bias = norm.bias;
  const float mean =
      norm.centered ? sum_over(size, [&](int i) { return load_first(x + i, size - i); }) / size : 0;
  const float squares = sum_over(size, [&](int i) {
    const Floats deviation = load_first(x + i, size - i, mean) - mean;
    return deviation * deviation;
  });
  const float inverse = 1 / __builtin_sqrtf(squares / size + norm.eps);
  map_row(size, out, [&](auto read) {
    const Floats scaled = (read(x) - mean) * inverse * read(gain);
    return bias ? scaled + read(bias) : scaled;
  });
}

void rotate(const float* x, const float* cos, const float* sin, int pairs, bool interleaved,
            int heads, int head_dim, float* out) {
  for (int head = 0; head < heads; ++head, x += head_dim, out += head_dim) {
    if (interleaved) {
      // As a plain loop, GCC takes this for a complex product and fuses its roundings.
      for (int i = 0; i < pairs; i += kLanes) {
        float first[kLanes] = {}, second[kLanes] = {};
        const int count = min(kLanes, pairs - i);
        for (int j = 0; j < count; ++j) first[j] = x[2 * (i + j)], second[j] = x[2 * (i + j) + 1];
        const Floats a = load(first), b = load(second);
        const Floats c = load_first(cos + i, count), s = load_first(sin + i, count);
        store(first, a * c - b * s), store(second, b * c + a * s);
        for (int j = 0; j < count; ++j)
          out[2 * (i + j)] = first[j], out[2 * (i + j) + 1] = second[j];
      }
    } else {
      for (int i = 0; i < pairs; i += kLanes) {
        const int left = pairs - i;
        const Floats a = load_first(x + i, left), b = load_first(x + pairs + i, left);
        const Floats c = load_first(cos + i, left), s = load_first(sin + i, left);
        store_first(out + i, a * c - b * s, left);
        store_first(out + pairs + i, b * c + a * s, left);
      }
    }
    if (out != x)
      std::memcpy(out + 2 * pairs, x + 2 * pairs, sizeof(float) * (head_dim - 2 * pairs));
  }
}

QILN_INLINE Floats times_sigmoid(Floats x, Floats argument) { return x / (1.0f + exp(-argument)); }

// Abramowitz and Stegun 7.1.26: the error function to within 1.5e-7.
QILN_INLINE Floats gelu(Floats x) {
  const Floats z = abs(x) * 0.70710678f, t = 1.0f / fma(z, splat(0.3275911f), splat(1));
  Floats series = splat(1.061405429f);
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  QILN_UNROLL
  for (float term : kTerms) series = fma(series, t, splat(term));
  const Floats tail = 0.5f * t * series * softmax_weight(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

void activate(Activation kind, const float* x, const float* factor, int count, float* out) {
  const auto apply = [&](auto function) {
    map_row(count, out, [&](auto read) {
      const Floats activated = function(read(x));
      return factor ? activated * read(factor) : activated;
    });
  };
  switch (kind) {
    case Activation::silu: return apply([](Floats v) { return times_sigmoid(v, v); });
    case Activation::gelu: return apply([](Floats v) { return gelu(v); });
    case Activation::gelu_tanh:
      return apply(
          [](Floats v) { return times_sigmoid(v, 1.59576912f * (v + 0.044715f * v * v * v)); });
    case Activation::quick_gelu:
      return apply([](Floats v) { return times_sigmoid(v, 1.702f * v); });
    case Activation::relu: return apply([](Floats v) { return max(Floats{}, v); });
    case Activation::relu2: return apply([](Floats v) { return max(Floats{}, v) * v; });
  }
}

void add_scaled(const float* x, const float* branch, float scale, int count, float* out) {
  map_row(count, out, [&](auto read) { return read(x) + read(branch) * scale; });
}

void multiply(const float* x, const float* factor, int count, float* out) {
  map_row(count, out, [&](auto read) { return read(x) * read(factor); });
}

float dot(const float* a, const float* b, int count) {
  return sum_over(
      count, [&](int i) { return load_first(a + i, count - i) * load_first(b + i, count - i); });
}

void gate(const float* x, const float* gates, int columns_each, int count, float* out) {
  if (columns_each == 1)
    return map_row(count, out, [&](auto read) { return times_sigmoid(read(x), read(gates)); });
  for (int first = 0; first < count; first += columns_each) {
    const Floats share = times_sigmoid(splat(1), splat(*gates++));
    map_row(columns_each, out + first, [&](auto read) { return read(x + first) * share; });
  }
}

void adjust(const float* x, float scale, float low, float high, float cap, int count, float* out) {
  map_row(count, out, [&](auto read) {
    const Floats clamped = min(splat(high), max(splat(low), read(x) * scale));
    return cap > 0 ? soft_cap(clamped, cap) : clamped;
  });
}

}  // namespace
}  // namespace qiln
