// The rotated formats: one scale for a whole row, of weights and of activations alike.
// Packages depend on every number here, so none may change. docs/rotated-formats.md explains them.
#pragma once

#include "formats.h"

namespace qiln {

// With this many inputs a row's integer sum still fits 32 bits.
constexpr int kMaxRotatedInputs = 1 << 18;

// AVX2 sums a tile's products in two 16-bit lanes: one takes the first two inputs of each quad, and
// the other the last two. These are the greatest Euclidean lengths of a lane's activations, and of
// its weights below eight bits. Their product is below 2^15, so the sum fits.
constexpr int kInputLaneLength = 234, kWeightLaneLength = 140;

// A group is kGroup float scales and then its tiles, each of as many planes as a weight has bits.
// At eight bits a plane is a quad of levels. Otherwise four planes hold each code's low four bits,
// two quads to a plane, and the rest hold the high bits, quad after quad from bit 0 up.
template <int kBits>
struct RotatedTile {
  uint8_t planes[kBits][kQuadBytes];
};

// A code's level is kBase[its low four bits] ^ kFlips[its high bits]: two byte shuffles decode it.
// They are the best such levels that a search found for a Gaussian of deviation kDeviation.
template <int kBits>
struct RotatedLevels;

template <>
struct RotatedLevels<6> {
  static constexpr int8_t kBase[16] = {2, 3, 6, 8, 10, 11, 14, 15, 19, 24, 26, 30, 32, 35, 38, 52};
  static constexpr int8_t kFlips[4] = {0, 15, ~0, ~15};
  static constexpr float kDeviation = 16;
};

template <>
struct RotatedLevels<5> {
  static constexpr int8_t kBase[16] = {1, 3, 5, 7, 10, 13, 16, 19, 22, 25, 29, 33, 38, 44, 51, 62};
  static constexpr int8_t kFlips[2] = {0, ~0};
  static constexpr float kDeviation = 19;
};

template <>
struct RotatedLevels<4> {
  static constexpr int8_t kBase[16] = {2,  7,  12,  18,  24,  31,  39,  52,
                                       ~2, ~7, ~12, ~18, ~24, ~31, ~39, ~52};
  static constexpr int8_t kFlips[1] = {0};
  static constexpr float kDeviation = 19;
};

template <int kBits>
static constexpr int level_of(int code) {
  return RotatedLevels<kBits>::kBase[code & 15] ^ RotatedLevels<kBits>::kFlips[code >> 4];
}

template <int kBits>
struct BitsTag {
  static constexpr int kValue = kBits;
};

template <class Body>
static inline auto with_rotated(Format format, Body body) {
  if (format == Format::q8) return body(BitsTag<8>{});
  if (format == Format::q6) return body(BitsTag<6>{});
  if (format == Format::q5) return body(BitsTag<5>{});
  if (format == Format::q4) return body(BitsTag<4>{});
  __builtin_trap();
}

// What lets each weight's rounding make up for the errors before it; see rotated_packing.cpp.
struct Compensation {
  int rank;                 // 0: round to nearest
  const float* directions;  // [rank][inputs]
  const float* steering;    // [inputs][rank]: from the error so far along each direction
  const float* within;      // [inputs][kBlock]: from the errors of the same tile
};
constexpr int kMaxCompensationRank = 256;

}  // namespace qiln
