// The rotated formats: one scale for a whole row, of weights and of activations alike.
// Packages depend on every number here, so none may change. docs/rotated-formats.md explains them.
#pragma once

#include "formats.h"

namespace qiln {

// With this many inputs a row's integer sum still fits 32 bits.
constexpr int kMaxRotatedInputs = 1 << 18;

// AVX2 sums the products of a run of inputs in two 16-bit lanes: one takes the first two inputs of
// each quad, and the other the last two. The lengths are the greatest Euclidean ones of a lane's
// activations and weights. Their product is below 2^15, so the sum fits.
template <Format kName, int kRun, int kInputLimit, int kWeightLimit>
struct RotatedLayoutOf {
  static constexpr Format kFormat = kName;
  static constexpr int kBits = rotated_bits(kName), kRunInputs = kRun;
  static constexpr int kInputLength = kInputLimit, kWeightLength = kWeightLimit;  // 0: any
  static_assert(kInputLength * kWeightLength < 1 << 15);
};

template <Format>
struct RotatedLayout;
#define QILN_ROTATED_LAYOUT(name, ...) \
  template <>                          \
  struct RotatedLayout<Format::name> : RotatedLayoutOf<Format::name, __VA_ARGS__> {};
// clang-format off
//                  format      run  inputs  weights
QILN_ROTATED_LAYOUT(q8,          32,    234,       0)
QILN_ROTATED_LAYOUT(q6,          32,    234,     140)
QILN_ROTATED_LAYOUT(q5,          32,    234,     140)
QILN_ROTATED_LAYOUT(q4,          32,    234,     140)
QILN_ROTATED_LAYOUT(q3,          32,    234,     140)
QILN_ROTATED_LAYOUT(q8_bounded,  16,    181,     181)
QILN_ROTATED_LAYOUT(q6_bounded,  64,    255,     128)
QILN_ROTATED_LAYOUT(q8_split,    16,    181,     181)
// clang-format on

// Calls `body` with the RotatedLayout of a rotated format. Any other is the caller's mistake.
template <class Body>
static inline auto with_rotated(Format format, Body body) {
#define QILN_ROTATED_CASE(name) \
  if (format == Format::name) return body(RotatedLayout<Format::name>{});
  QILN_ROTATED_FORMATS(QILN_ROTATED_CASE)
  __builtin_trap();
}

// Formats for which this is the same can read one rounded input.
static constexpr Format input_format(Format format) {
  if (rotated_bits(format) < 6) return Format::q6;
  return format == Format::q8_split ? Format::q8_bounded : format;
}

// A group is kGroup float scales and then its tiles, each of as many planes as a weight has bits.
// At eight bits a plane is a quad of levels. Otherwise four planes hold each code's low four bits,
// two quads to a plane, and the rest hold the high bits, quad after quad from bit 0 up. At three
// bits, the top bits of plane p's half bytes are bit p of the last two quads' codes.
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

template <>
struct RotatedLevels<3> {
  static constexpr int8_t kBase[16] = {5, 15, 27, 43, -5, -15, -27, -43};
  static constexpr int8_t kFlips[1] = {0};
  static constexpr float kDeviation = 20;
};

template <int kBits>
static constexpr int level_of(int code) {
  return RotatedLevels<kBits>::kBase[code & 15] ^ RotatedLevels<kBits>::kFlips[code >> 4];
}

namespace {  // as `static` does above, this keeps each instruction set's copy to itself

// A group of q8_split keeps the halves of each level + 128 apart. The high halves are tiles of four
// planes. The low halves lie output by output, so that one output's can be read alone: each word
// is what a plane would hold for it. An output's `low_length` is the Euclidean length of its low
// halves less 7.5, rounded up.
template <class Byte>
struct SplitGroup {
  Byte *scales, *low_lengths, *high, *low;  // the first two are floats
  size_t stride;

  SplitGroup(Byte* memory, size_t tiles)
      : scales(memory),
        low_lengths(scales + kGroup * sizeof(float)),
        high(low_lengths + kGroup * sizeof(float)),
        low(high + tiles * sizeof(RotatedTile<4>)),
        stride(split_stride(tiles)) {}

  size_t high_bytes() const { return low - high; }
  Byte* low_row(int output) const { return low + output * stride; }
  Byte* end() const { return low_row(kGroup) + kSplitPadding; }
};

}  // namespace

// What lets each weight's rounding make up for the errors before it; see rotated_packing.cpp.
struct Compensation {
  int rank;                 // 0: round to nearest
  const float* directions;  // [rank][inputs]
  const float* steering;    // [inputs][rank]: from the error so far along each direction
  const float* within;      // [inputs][kBlock]: from the errors of the same tile
};
constexpr int kMaxCompensationRank = 256;

}  // namespace qiln
