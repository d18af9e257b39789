// AVX2 with FMA and F16C, and AVX-VNNI where the build enables it.
#pragma once

#include <immintrin.h>

namespace qiln {
namespace {
constexpr int kLanes = 8;
}
}  // namespace qiln

#include "vector/types.h"

namespace qiln {
namespace {

constexpr int kFloatTileRows = 6, kFloatTileVectors = 2;
constexpr size_t kTileLookahead = 2048;  // the fastest on Zen 3
constexpr int kStreams = 4;              // likewise
constexpr size_t kStreamsLookahead = 4096;
constexpr int kScreenedRows = 64;

QILN_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
QILN_INLINE Floats load(const Half* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }

QILN_INLINE void store_halves(Half* to, Floats values) {
  store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

QILN_INLINE Words load_words(const BFloat* from) {
  return (Words)_mm256_cvtepu16_epi32(load_as<__m128i>(from));
}
QILN_INLINE Words load_words(const uint8_t* from) {
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(from)));
}
QILN_INLINE Ints load_ints(const int8_t* from) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(from)));
}

QILN_INLINE void store_bytes(int8_t* to, Ints values) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                         _mm256_extracti128_si256((__m256i)values, 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

#define QILN_HAS_LOOSE_LOOKUP
QILN_INLINE Words lookup16(Words table, Words indices) {
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

// On Zen, loads and blends are faster than the gather instruction. They are half as wide as a
// vector, because Zen 1 splits wider ones in two, and of floats, which GCC broadcasts as it loads.
#define QILN_HAS_GATHER
template <int kStride, class Index>
QILN_INLINE Words gather(const uint32_t* table, const Index* indices) {
  const auto entry = [&](int lane) {
    return _mm_broadcast_ss(reinterpret_cast<const float*>(table + indices[lane * kStride]));
  };
  const auto two = [&](int lane) { return _mm_blend_ps(entry(lane), entry(lane + 1), 0xa); };
  const auto four = [&](int lane) { return _mm_blend_ps(two(lane), two(lane + 2), 0xc); };
  return (Words)_mm256_set_m128(four(4), four(0));
}

#ifdef __AVXVNNI__
constexpr int kDotTileRows = 4, kDotTileVectors = 1, kDotOffset = 128;
constexpr int kRowDotRows = 6, kRowDotVectors = 2, kRowDotDirectRows = 4;

QILN_INLINE Words dot_bytes(Words sums, Words weights, Words inputs) {
  return (Words)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)inputs);
}
#else
#define QILN_LACKS_DOT_BYTES

// Both add neighbouring products, in lanes twice as wide.
QILN_INLINE Words multiply_bytes(Words unsigned_bytes, Words signed_bytes) {
  return (Words)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}
QILN_INLINE Words multiply_shorts(Words a, Words b) {
  return (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

// Narrows both to 16 bits, in an order that keeps each two neighbours in one word.
QILN_INLINE Words pack_pairs(Ints a, Ints b) {
  return (Words)_mm256_packs_epi32((__m256i)a, (__m256i)b);
}

QILN_INLINE uint32_t top_bits(Words bytes) { return _mm256_movemask_epi8((__m256i)bytes); }

// Without this the compiler regroups long sums, and runs out of registers.
template <class V>
QILN_INLINE V settled(V sums) {
  asm("" : "+x"(sums));
  return sums;
}

// GCC would broadcast a few rows' inputs before a loop, and spill them. It is often faster to
// broadcast them where they are used, so this hides where they are.
template <class Inputs>
QILN_INLINE const Inputs* not_hoisted(const Inputs* x) {
  asm volatile("" : "+r"(x));
  return x;
}
#endif

}  // namespace
}  // namespace qiln
