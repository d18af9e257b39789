// Conversions of single numbers. All are static: see formats.h.
#pragma once

#include <cstring>

#include "formats.h"

namespace qiln {

template <class To, class From>
static inline To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

static inline float widen(float value) { return value; }
static inline float widen(int8_t value) { return value; }
static inline float widen(BFloat value) { return reinterpret<float>(uint32_t{value.bits} << 16); }

static inline float widen(Half value) {
  const uint32_t sign = uint32_t{value.bits & 0x8000u} << 16, magnitude = value.bits & 0x7fffu;
  uint32_t bits = magnitude << 13;
  if (magnitude >= 0x7c00) bits |= 0x7f800000;
  else if (magnitude >= 0x0400) bits += (127 - 15) << 23;
  else bits = reinterpret<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  return reinterpret<float>(sign | bits);
}

// Rounds to nearest, ties to even, as the hardware instructions do.
static inline Half to_half(float value) {
  const uint32_t bits = reinterpret<uint32_t>(value), magnitude = bits & 0x7fffffff;
  uint32_t half;
  if (magnitude > 0x7f800000) half = 0x7e00;
  else if (magnitude >= 0x47800000) half = 0x7c00;
  else if (magnitude >= 0x38800000)
    half = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  else  // beside 0.5, a float's last bit is worth one subnormal step
    half = reinterpret<uint32_t>(reinterpret<float>(magnitude) + 0.5f) - 0x3f000000;
  return {static_cast<uint16_t>((bits >> 16 & 0x8000) | half)};
}

// Calls `body` with a value of the format's element type.
template <class Body>
static inline auto with_element(Format format, Body body) {
  if (format == Format::float32) return body(float{});
  if (format == Format::float16) return body(Half{});
  if (format == Format::bfloat16) return body(BFloat{});
  if (format == Format::int8) return body(int8_t{});  // plain bytes, as in a narrowed adapter
  __builtin_trap();
}

// The value of one integer step, under an E8M0 exponent.
static inline float mx_step(uint8_t exponent, int fraction_bits) {
  return reinterpret<float>(static_cast<uint32_t>(exponent - fraction_bits) << 23);
}

}  // namespace qiln
