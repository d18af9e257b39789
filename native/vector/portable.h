// Any processor. Slow, but the same bits as the others: it is their reference.
#pragma once

namespace qiln {
namespace {
constexpr int kLanes = 4;
}
}  // namespace qiln

#include "vector/types.h"

namespace qiln {
namespace {

constexpr int kFloatTileRows = 4, kFloatTileVectors = 2;
constexpr int kDotTileRows = 1, kDotTileVectors = 1, kDotOffset = 0;
constexpr int kRowDotRows = 2, kRowDotVectors = 1, kRowDotDirectRows = 1;
constexpr size_t kTileLookahead = 4096, kStreamsLookahead = 6144;
constexpr int kStreams = 4, kScreenedRows = 64;

#if defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
QILN_INLINE Floats fma(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
#else
// The C library's emulation is far slower. The product is exact in double, and rounding the sum to
// odd leaves the last rounding, to float, as if it were the only one.
// It is not inlined because GCC 12 would then drop the rounding to float between two calls.
__attribute__((noinline)) Floats fma(Floats a, Floats b, Floats c) {
  using Doubles = Vector<double, 2>;
  using Longs = Vector<uint64_t, 2>;
  QILN_UNROLL
  for (int i = 0; i < kLanes; i += 2) {
    const Doubles product = Doubles{a[i], a[i + 1]} * Doubles{b[i], b[i + 1]};
    const Doubles addend = {c[i], c[i + 1]}, sum = product + addend, added = sum - product;
    const Doubles lost = (product - (sum - added)) + (addend - added);
    const Longs inexact = ((Longs)(lost < 0) | (Longs)(lost > 0)) & 1;
    const Longs rounded_outward = ((Longs)lost ^ (Longs)sum) >> 63 & inexact;
    const Doubles odd = (Doubles)(((Longs)sum - rounded_outward) | inexact);
    c[i] = static_cast<float>(odd[0]), c[i + 1] = static_cast<float>(odd[1]);
  }
  return c;
}
#endif

QILN_INLINE Floats load(const Half* from) {
  return Floats{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])};
}

QILN_INLINE void store_halves(Half* to, Floats values) {
  for (int i = 0; i < kLanes; ++i) to[i] = to_half(values[i]);
}

QILN_INLINE Words load_words(const BFloat* from) {
  return Words{from[0].bits, from[1].bits, from[2].bits, from[3].bits};
}
QILN_INLINE Words load_words(const uint8_t* from) {
  return Words{from[0], from[1], from[2], from[3]};
}
QILN_INLINE Ints load_ints(const int8_t* from) { return Ints{from[0], from[1], from[2], from[3]}; }

QILN_INLINE void store_bytes(int8_t* to, Ints values) {
  for (int i = 0; i < kLanes; ++i) to[i] = static_cast<int8_t>(values[i]);
}

inline Words lookup16(Words table, Words indices) {
  Bytes found = (Bytes)indices;
  for (int i = 0; i < 4 * kLanes; ++i) found[i] = ((Bytes)table)[found[i]];
  return (Words)found;
}

QILN_INLINE Words dot_bytes(Words sums, Words weights, Words inputs) {
  using Shorts = Vector<int16_t, 2 * kLanes>;
  using Unsigned = Vector<uint16_t, 2 * kLanes>;
  const auto even = [](Words bytes) { return (Shorts)((Unsigned)bytes << 8) >> 8; };
  const auto odd = [](Words bytes) { return (Shorts)bytes >> 8; };
  const Ints pairs =
      (Ints)((Unsigned)(even(weights) * even(inputs)) + (Unsigned)(odd(weights) * odd(inputs)));
  return sums + (Words)(((Ints)((Words)pairs << 16) >> 16) + (pairs >> 16));
}

}  // namespace
}  // namespace qiln
