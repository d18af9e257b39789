// AVX-512 with VNNI, and VBMI where the build enables it.
#pragma once

#include <immintrin.h>

#include "vector/avx512_shape.h"

namespace qiln {
namespace {

QILN_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
// As those of vector.h. Beside a constant, GCC would compare and blend.
QILN_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
QILN_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
QILN_INLINE Floats load(const Half* from) { return _mm512_cvtph_ps(load_as<__m256i>(from)); }

QILN_INLINE void store_halves(Half* to, Floats values) {
  store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

QILN_INLINE Words load_words(const BFloat* from) {
  return (Words)_mm512_cvtepu16_epi32(load_as<__m256i>(from));
}
QILN_INLINE Words load_words(const uint8_t* from) {
  return (Words)_mm512_cvtepu8_epi32(load_as<__m128i>(from));
}
QILN_INLINE Ints load_ints(const int8_t* from) {
  return (Ints)_mm512_cvtepi8_epi32(load_as<__m128i>(from));
}
QILN_INLINE void store_bytes(int8_t* to, Ints values) {
  store(to, _mm512_cvtepi32_epi8((__m512i)values));
}

#define QILN_HAS_LOOSE_LOOKUP
QILN_INLINE Words lookup16(Words table, Words indices) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

#ifdef __AVX512VBMI__
#define QILN_HAS_LOOKUP64
using Table64 = Words;

// Ignores the top two bits of each index.
QILN_INLINE Words lookup64(Table64 table, Words indices) {
  return (Words)_mm512_permutexvar_epi8((__m512i)indices, (__m512i)table);
}
#endif

QILN_INLINE Words dot_bytes(Words sums, Words weights, Words inputs) {
  return (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
}

}  // namespace
}  // namespace qiln
