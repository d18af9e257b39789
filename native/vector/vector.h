// The vector layer. QILN_ISA_HEADER names one instruction set's header, which supplies:
//   kLanes, and the register tiles of the float, the block and the whole-row products;
//   kTileLookahead, the bytes by which quantised weights are prefetched ahead of their use;
//   kStreams, the places in memory that one core should read side by side, and
//   kStreamsLookahead, the bytes by which it should prefetch them, all together;
//   kScreenedRows, the most rows for which it pays to read only half of the head;
//   fma, conversions from and to narrow types, and lookup16 (a 16-byte table, repeated);
//   QILN_HAS_LOOSE_LOOKUP, if lookup16 ignores bits 4 to 6 of an index;
//   perhaps, with QILN_HAS_GATHER, a gather of its own;
//   dot_bytes, which adds four byte products to each lane, of weights that have kDotOffset added;
//   or, with QILN_LACKS_DOT_BYTES, the multiplications that kernels/blocks/short_dots.h uses;
//   with QILN_HAS_BYTE_MATRICES, multiply_byte_matrices too.
// Everything here follows from those, by steps that round alike on every instruction set.
#pragma once

#include <utility>

#include QILN_ISA_HEADER

namespace qiln {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr int kSumVectors = kSumLanes / kLanes;
constexpr int kBlockVectors = kBlock / kLanes;

QILN_INLINE Floats splat(float value) { return value - Floats{}; }
QILN_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
QILN_INLINE Floats load(const float* from) { return load_as<Floats>(from); }
QILN_INLINE Floats load(const BFloat* from) { return (Floats)(load_words(from) << 16); }
QILN_INLINE Floats load(const int8_t* from) { return to_floats(load_ints(from)); }
QILN_INLINE Floats abs(Floats values) { return (Floats)((Words)values & 0x7fffffffu); }

// Both give `b` if either is NaN.
template <class V>
QILN_INLINE V max(V a, V b) {
  return a > b ? a : b;
}
template <class V>
QILN_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

QILN_INLINE Floats with_sign_of(Floats magnitude, Floats sign) {
  return (Floats)((Words)magnitude | ((Words)sign & 0x80000000u));
}

QILN_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_as<Ints>(kNumbers);
}

// By the low half of each byte. Its highest bit must be clear.
QILN_INLINE Words lookup_low_halves(Words table, Words bytes) {
#ifndef QILN_HAS_LOOSE_LOOKUP
  bytes &= 0x0f0f0f0f;
#endif
  return lookup16(table, bytes);
}

#ifndef QILN_HAS_GATHER
// Lane i gets table[indices[i * kStride]].
template <int kStride, class Index>
QILN_INLINE Words gather(const uint32_t* table, const Index* indices) {
  uint32_t found[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) found[lane] = table[indices[lane * kStride]];
  return load_as<Words>(found);
}
#endif

// Reads no more than `count` floats, which may be none; the other lanes get `fill`.
QILN_INLINE Floats load_first(const float* from, int count, float fill = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}

QILN_INLINE void store_first(float* to, Floats values, int count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, values);
  float lanes[kLanes];
  store(lanes, values);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

// Beside this number a float's last bit is worth 1, so adding it rounds to nearest, ties to even.
constexpr float kRounder = 0x1.8p23f;
QILN_INLINE Floats round(Floats values) { return (values + kRounder) - kRounder; }
QILN_INLINE Ints round_to_ints(Floats values) {
  return (Ints)((Words)(values + kRounder) - (Words)splat(kRounder));
}

QILN_INLINE Floats mx_steps(const uint8_t* exponents, uint32_t fraction_bits) {
  return (Floats)((load_words(exponents) - fraction_bits) << 23);
}

// Combines the lower half of the lanes with the upper half, until one is left.
template <class T, int kCount = kLanes, class Combine>
QILN_INLINE T fold(Vector<T, kCount> lanes, Combine combine) {
  if constexpr (kCount == 4) {
    const Vector<T, 4> pairs = combine(lanes, Vector<T, 4>{lanes[2], lanes[3], lanes[2], lanes[3]});
    return combine(pairs, Vector<T, 4>{pairs[1], pairs[1], pairs[1], pairs[1]})[0];
  } else {
    Vector<T, kCount / 2> halves[2];
    std::memcpy(halves, &lanes, sizeof lanes);
    return fold<T, kCount / 2>(combine(halves[0], halves[1]), combine);
  }
}

template <class T>
QILN_INLINE T largest(Vector<T> lanes) {
  return fold<T>(lanes, [](auto a, auto b) { return max(a, b); });
}

template <class T>
QILN_INLINE T total(Vector<T> lanes) {
  return fold<T>(lanes, [](auto a, auto b) { return a + b; });
}

// Folds each run of kRun lanes, in kCount vectors at once and in `fold`'s order. The results fill
// the first steps_in(kCount, kRun) vectors. If both are kLanes, lane i gets vector i's result.
template <int kRun, int kCount, class V, class Combine, int... kLane>
QILN_INLINE void fold_runs(V* v, Combine combine, std::integer_sequence<int, kLane...> lanes) {
  constexpr int kHalf = kRun / 2, kLeft = steps_in(kCount, 2);
  if constexpr (kRun > 1) {
    QILN_UNROLL
    for (int i = 0; i < kLeft; ++i) {
      const V a = v[i], b = v[i + kCount / 2];
      v[i] = combine(V{(kLane & kHalf ? b : a)[kLane & ~kHalf]...},
                     V{(kLane & kHalf ? b : a)[kLane | kHalf]...});
    }
    fold_runs<kHalf, kLeft>(v, combine, lanes);
  }
}

// out[row] = fold(rows[row], combine), with a third of the steps. The rows are overwritten.
template <class Combine>
QILN_INLINE void fold_rows(Floats* rows, int count, float* out, Combine combine) {
  int row = 0;
  for (; row + kLanes <= count; row += kLanes) {
    fold_runs<kLanes, kLanes>(rows + row, combine, std::make_integer_sequence<int, kLanes>{});
    store(out + row, rows[row]);
  }
  for (; row < count; ++row) out[row] = fold<float>(rows[row], combine);
}

inline void total_rows(Floats* rows, int count, float* out) {
  fold_rows(rows, count, out, [](auto a, auto b) { return a + b; });
}

// A float sum in kSumLanes lanes, so that its order does not depend on the vector width.
struct Sum {
  Floats partials[kSumVectors] = {};

  QILN_INLINE Floats joined() {
    for (int half = kSumVectors / 2; half > 0; half /= 2)
      for (int v = 0; v < half; ++v) partials[v] += partials[v + half];
    return partials[0];
  }
  QILN_INLINE float finish() { return total<float>(joined()); }
};

// Sums term(i), the vector for elements i onwards, which must be zero from `count` on.
template <class Term>
QILN_INLINE Floats lane_sums(int count, Term term) {
  Sum sum;
  for (int i = 0; i < count; i += kSumLanes) {
    QILN_UNROLL
    for (int v = 0; v < kSumVectors; ++v) sum.partials[v] += term(i + v * kLanes);
  }
  return sum.joined();
}

template <class Term>
QILN_INLINE float sum_over(int count, Term term) {
  return total<float>(lane_sums(count, term));
}

// Within two units in the last place. The argument is clamped so that the result is a normal float.
QILN_INLINE Floats exp(Floats x) {
  x = min(splat(87.0f), max(splat(-87.0f), x));
  const Floats shifted = fma(x, splat(1.44269504f), splat(kRounder)), power = shifted - kRounder;
  const Floats rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), x));
  Floats series = splat(1.0f / 720);
  constexpr float kTerms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  QILN_UNROLL
  for (float term : kTerms) series = fma(series, rest, splat(term));
  return series * (Floats)(((Words)shifted + 127u) << 23);
}

// A softmax weight. Those too small to matter are zero, which keeps slow subnormals out of sums.
QILN_INLINE Floats softmax_weight(Floats below_peak) {
  return below_peak < -64.0f ? Floats{} : exp(below_peak);
}

// 2^(x * gain + kShift) is series * power, to one part in 10,000: enough for a 16-bit weight. The
// exponent must be from -127, which gives zero, to 127.
struct CoarsePower {
  Floats series, power;
};
template <int kShift = 0>
QILN_INLINE CoarsePower coarse_power(Floats x, Floats gain) {
  constexpr float kBiased = kRounder + 127 + kShift;
  const Floats shifted = fma(x, gain, splat(kBiased)), rest = fma(x, gain, kBiased - shifted);
  Floats series = splat(0.05517167f);
  constexpr float kTerms[] = {0.24261112f, 0.69326099f, 0.99992807f};
  QILN_UNROLL
  for (float term : kTerms) series = fma(series, rest, splat(term));
  return {series, (Floats)((Words)shifted << 23)};
}

QILN_INLINE Floats soft_cap(Floats x, float cap) {
  return cap - (2 * cap) / (exp(x * (2 / cap)) + 1.0f);
}

// Into the second-level cache, which can have more misses in flight than the first.
QILN_INLINE void prefetch(uintptr_t address, size_t bytes) {
  QILN_UNROLL
  for (size_t line = 0; line < bytes; line += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(address + line), 0, 2);
  asm volatile("");  // GCC drops a call of a function or lambda that only prefetches
}

}  // namespace
}  // namespace qiln
