// Dot products of 16-bit integers. They are exact, so every instruction set gives the same sums.
#pragma once

#include "vector/vector.h"

namespace qiln {
namespace {

using ShortPairs = Vector<int16_t, 2 * kLanes>;

// The rows of a register tile of two vectors. AVX-512 has twice the registers, and needs them.
constexpr int kPairRows = kLanes == 16 ? 12 : 6;

// Two neighbouring bytes to a lane.
QILN_INLINE ShortPairs load_pairs(const int8_t* from) {
#if defined(__AVX512BW__)
  return (ShortPairs)_mm512_cvtepi8_epi16(load_as<__m256i>(from));
#elif defined(__AVXVNNI__) || defined(QILN_LACKS_DOT_BYTES)
  return (ShortPairs)_mm256_cvtepi8_epi16(load_as<__m128i>(from));
#else
  return __builtin_convertvector(load_as<Vector<int8_t, 2 * kLanes> >(from), ShortPairs);
#endif
}

QILN_INLINE ShortPairs load_pairs(const int16_t* from) { return load_as<ShortPairs>(from); }

// Adds to each lane the products of its pair with the two numbers at `pair`.
QILN_INLINE Ints dot_pairs(Ints sums, ShortPairs pairs, const int16_t* pair) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)pairs,
                                   _mm512_set1_epi32(load_as<int32_t>(pair)));
#elif defined(__AVXVNNI__)
  return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)pairs,
                                       _mm256_set1_epi32(load_as<int32_t>(pair)));
#elif defined(QILN_LACKS_DOT_BYTES)
  // Spelt out, because GCC otherwise adds into the product's register and moves every sum back.
  const Words products = multiply_shorts((Words)pairs, load_as<uint32_t>(pair) + Words{});
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products));
  return sums;
#else
  return sums + ((Ints)((Words)pairs << 16) >> 16) * pair[0] + ((Ints)pairs >> 16) * pair[1];
#endif
}

QILN_INLINE Ints dot_pairs(ShortPairs pairs, const int16_t* pair) {
#ifdef QILN_LACKS_DOT_BYTES
  return (Ints)multiply_shorts((Words)pairs, load_as<uint32_t>(pair) + Words{});
#else
  return dot_pairs(Ints{}, pairs, pair);
#endif
}

// The values must fit.
QILN_INLINE void store_shorts(int16_t* to, Ints values) {
#if defined(__AVX512F__)
  store(to, _mm512_cvtepi32_epi16((__m512i)values));
#elif defined(__AVXVNNI__) || defined(QILN_LACKS_DOT_BYTES)
  store(to, _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                            _mm256_extracti128_si256((__m256i)values, 1)));
#else
  store(to, __builtin_convertvector(values, Vector<int16_t>));
#endif
}

}  // namespace
}  // namespace qiln
