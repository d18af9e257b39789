// vector/avx512.h in plain loops, so that any x86 machine checks the kernels at its width.
#pragma once

#include "vector/avx512_shape.h"

namespace qiln {
namespace {

// Not inlined, or the unrolled kernels would take minutes to compile.
template <class V, class Lane>
__attribute__((noinline)) V by_lane(Lane lane) {
  V vector = {};
  for (size_t i = 0; i < sizeof vector / sizeof vector[0]; ++i) vector[i] = lane(i);
  return vector;
}

inline Floats fma(Floats a, Floats b, Floats c) {
  return by_lane<Floats>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}
inline Floats load(const Half* from) {
  return by_lane<Floats>([&](int i) { return widen(from[i]); });
}
inline Words load_words(const BFloat* from) {
  return by_lane<Words>([&](int i) { return from[i].bits; });
}
inline Words load_words(const uint8_t* from) {
  return by_lane<Words>([&](int i) { return from[i]; });
}
inline Ints load_ints(const int8_t* from) {
  return by_lane<Ints>([&](int i) { return from[i]; });
}

inline void store_halves(Half* to, Floats values) {
  for (int i = 0; i < kLanes; ++i) to[i] = to_half(values[i]);
}
inline void store_bytes(int8_t* to, Ints values) {
  for (int i = 0; i < kLanes; ++i) to[i] = static_cast<int8_t>(values[i]);
}

inline Words lookup16(Words table, Words indices) {
  return (Words)by_lane<Bytes>([&](int i) {
    const uint8_t index = ((Bytes)indices)[i];
    return index & 0x80 ? 0 : ((Bytes)table)[i / 16 * 16 + index % 16];
  });
}

#define QILN_HAS_LOOKUP64
using Table64 = Words;

inline Words lookup64(Table64 table, Words indices) {
  return (Words)by_lane<Bytes>([&](int i) { return ((Bytes)table)[((Bytes)indices)[i] % 64]; });
}

inline Words dot_bytes(Words sums, Words weights, Words inputs) {
  return sums + by_lane<Words>([&](int lane) {
           int dot = 0;
           for (int i = 4 * lane; i < 4 * lane + 4; ++i)
             dot += ((Bytes)weights)[i] * static_cast<int8_t>(((Bytes)inputs)[i]);
           return dot;
         });
}

}  // namespace
}  // namespace qiln
