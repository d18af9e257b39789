// Moves of bytes that are slow unless an instruction set's own shuffles do them.
#pragma once

#include <utility>

#include "vector/vector.h"

namespace qiln {
namespace {

// Stores kBlock values, which must fit a byte each.
QILN_INLINE void store_block(int8_t* to, const Ints* values) {
#if defined(__AVXVNNI__) || defined(QILN_LACKS_DOT_BYTES)
  const __m256i mixed =
      _mm256_packs_epi16(_mm256_packs_epi32((__m256i)values[0], (__m256i)values[1]),
                         _mm256_packs_epi32((__m256i)values[2], (__m256i)values[3]));
  store(to, _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#else
  QILN_UNROLL
  for (int v = 0; v < kBlockVectors; ++v) store_bytes(to + v * kLanes, values[v]);
#endif
}

// Four vectors of values, which must fit a byte each.
QILN_INLINE Words pack_bytes(const Ints* values) {
#if defined(__AVX512BW__)
  const __m512i mixed =
      _mm512_packs_epi16(_mm512_packs_epi32((__m512i)values[0], (__m512i)values[1]),
                         _mm512_packs_epi32((__m512i)values[2], (__m512i)values[3]));
  return (Words)_mm512_permutexvar_epi32(
      _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), mixed);
#else
  int8_t bytes[sizeof(Words)];
  if constexpr (sizeof bytes == kBlock) store_block(bytes, values);
  else
    for (int v = 0; v < 4; ++v) store_bytes(bytes + v * kLanes, values[v]);
  return load_as<Words>(bytes);
#endif
}

constexpr uint32_t kNibbles = 0x0f0f0f0f;

// The low half of each byte, or the high half, as a number from 0 to 15.
QILN_INLINE Words nibbles(Words bytes, bool high) {
#if defined(QILN_LACKS_DOT_BYTES) && !defined(__clang__)
  // A mask can read from memory and a shift cannot, so masking first saves a load. Without the asm,
  // GCC shifts first. With it, Clang would pass the bytes through the stack.
  Words masked;
  if (high) asm("vpandn %2, %1, %0" : "=x"(masked) : "x"(kNibbles + Words{}), "xm"(bytes));
  else asm("vpand %2, %1, %0" : "=x"(masked) : "x"(kNibbles + Words{}), "xm"(bytes));
  return masked >> 4 * high;
#else
  return bytes >> 4 * high & kNibbles;
#endif
}

// Sixteen bytes from each of kLanes / 4 places.
QILN_INLINE Words load_pieces(const uint8_t* from, size_t stride) {
#if defined(__AVX512F__)
  const auto half = [stride](const uint8_t* at) {
    return _mm256_set_m128i(load_as<__m128i>(at + stride), load_as<__m128i>(at));
  };
  return (Words)_mm512_inserti64x4(_mm512_castsi256_si512(half(from)), half(from + 2 * stride), 1);
#elif defined(__AVXVNNI__) || defined(QILN_LACKS_DOT_BYTES)
  return (Words)_mm256_set_m128i(load_as<__m128i>(from + stride), load_as<__m128i>(from));
#else
  uint8_t bytes[sizeof(Words)];
  for (int i = 0; i < kLanes / 4; ++i) std::memcpy(bytes + 16 * i, from + i * stride, 16);
  return load_as<Words>(bytes);
#endif
}

// Within each four lanes: the first or last two of `a` and of `b`, kUnit lanes at a time.
template <int kUnit, int kHalf, int... kLane>
QILN_INLINE Words interleave(Words a, Words b, std::integer_sequence<int, kLane...>) {
  return Words{(kLane / kUnit % 2
                    ? b
                    : a)[kLane / 4 * 4 + 2 * kHalf + (kUnit == 1 ? kLane % 4 / 2 : kLane % 2)]...};
}

// Lane i is the `word`th of the four words at from + i * stride.
QILN_INLINE Words load_column(const uint8_t* from, size_t stride, int word) {
  constexpr std::make_integer_sequence<int, kLanes> kAll;
  Words pairs[2];
  QILN_UNROLL
  for (int i = 0; i < 2; ++i) {
    const Words a = load_pieces(from + 2 * i * stride, 4 * stride),
                b = load_pieces(from + (2 * i + 1) * stride, 4 * stride);
    pairs[i] = word < 2 ? interleave<1, 0>(a, b, kAll) : interleave<1, 1>(a, b, kAll);
  }
  return word % 2 ? interleave<2, 1>(pairs[0], pairs[1], kAll)
                  : interleave<2, 0>(pairs[0], pairs[1], kAll);
}

}  // namespace
}  // namespace qiln
