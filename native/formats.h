// How weights and activations lie in memory. Every instruction set reads the same layouts.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qiln {

constexpr int kBlock = 32;  // inputs that share a scale
constexpr int kGroup = 32;  // outputs that are stored, and computed, together
constexpr int kQuad = 4;    // inputs of one output that lie side by side, for dot instructions
constexpr int kQuads = kBlock / kQuad;
constexpr int kQuadBytes = kGroup * kQuad;
constexpr int kSumLanes = 16;  // long sums have this many lanes on every instruction set
constexpr int kRankStep = 4;   // LoRA ranks that are stored, and computed, together

// Each list is written only here: its enum, its names and its dispatch are made from it.
#define QILN_FLOAT_FORMATS(X) X(float32) X(float16) X(bfloat16)
// Block formats scale their codes block by block. Qiln rounds floats into the first three, and the
// others hold a quantised checkpoint's values as they are. The tests below rely on this order.
// clang-format off
#define QILN_BLOCK_FORMATS(X) X(int8) X(mxfp6) X(int4) \
  X(q4_0) X(q5_0) X(q4_1) X(q5_1) X(q4_k) X(q5_k) X(q6_k) X(q8_0) X(zero32) X(zero128) X(mxfp4) \
  X(q1_0) X(ternary) X(q2_k) X(q3_k) X(iq3_s) X(iq3_xxs) X(iq1) X(iq2) X(iq4_nl) X(iq4_xs)
// clang-format on
// See kernels/rotated/layout.h.
#define QILN_ROTATED_FORMATS(X) \
  X(q8) X(q6) X(q5) X(q4) X(q3) X(q8_bounded) X(q6_bounded) X(q8_split)
#define QILN_FORMATS(X) QILN_FLOAT_FORMATS(X) QILN_BLOCK_FORMATS(X) QILN_ROTATED_FORMATS(X)
#define QILN_ACTIVATIONS(X) X(silu) X(gelu) X(gelu_tanh) X(quick_gelu) X(relu) X(relu2)

#define QILN_MEMBER(name) name,
#define QILN_NAME(name) #name,
#define QILN_ENUM(Kind, LIST)                                          \
  enum class Kind { LIST(QILN_MEMBER) };                               \
  static inline const char* const* names_of(Kind) {                    \
    static constexpr const char* kNames[] = {LIST(QILN_NAME) nullptr}; \
    return kNames;                                                     \
  }
QILN_ENUM(Format, QILN_FORMATS)
QILN_ENUM(Activation, QILN_ACTIVATIONS)

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

// What a quantised product multiplies: weights by activations. Each instruction set lays the
// activations out as suits it.
enum class Operands {
  int7_by_int8,
  int8_by_int8,
  int8_by_int16,
  uint6_by_int8,      // codes of up to six bits
  uint6_by_two_int8,  // the second is what the first one's rounding lost
  uint8_by_int8,
};
constexpr int kMaxProductRows = 64;  // of activations, in one call of a product

// These are static so that no copy built for a wider instruction set can be linked elsewhere.
static constexpr size_t steps_in(size_t count, size_t step) { return (count + step - 1) / step; }
static constexpr size_t round_up(size_t count, size_t step) { return steps_in(count, step) * step; }
static constexpr bool is_quantized(Format format) { return format > Format::bfloat16; }
static constexpr bool is_fitted(Format format) {
  return format >= Format::int8 && format <= Format::int4;
}
static constexpr bool is_rotated(Format format) { return format >= Format::q8; }
static constexpr bool is_from_checkpoint(Format format) {
  return is_quantized(format) && !is_fitted(format) && !is_rotated(format);
}
static constexpr bool has_signed_weights(Operands operands) {
  return operands <= Operands::int8_by_int16;
}
static constexpr int rotated_bits(Format format) {
  if (format == Format::q6 || format == Format::q6_bounded) return 6;
  return format == Format::q5 ? 5 : format == Format::q4 ? 4 : format == Format::q3 ? 3 : 8;
}
static constexpr size_t element_bytes(Format format) {
  return format == Format::float32 ? 4 : is_quantized(format) ? 1 : 2;
}

// A group of a float matrix is [inputs][kGroup] elements. In a block format it is a list of runs.
// A run is its Head, if the format has one, and then the tiles of up to kRun blocks. A tile, of
// kGroup outputs by kBlock inputs, is kBits planes of codes and then a tail. In a plane, byte
// kQuad * output + i belongs to input i of a quad. Traits, in kernels/blocks/, say which quad.
template <int kBits>
struct Planes {
  uint8_t planes[kBits][kQuadBytes];
};

// The parts beside the codes: a head serves a whole run, and a tail one tile.
struct Nothing {};
struct Scales {
  Half scales[kGroup];
};
struct ScalesAndOffsets {
  Half scales[kGroup], offsets[kGroup];
};
struct ScalesAndZeros {
  Half scales[kGroup];
  uint8_t zeros[kGroup];
};
struct Multipliers {  // of the head's scales and offsets
  uint8_t scales[kGroup], offsets[kGroup];
};
struct HalfBlockMultipliers {
  int8_t scales[2][kGroup];
};
struct HalfBlockPairs {
  int8_t pairs[kGroup][2];  // low four bits times the head's scale; high ones, its offset
};
struct Factors {
  int8_t factors[kGroup];
};
struct OddFactors {
  uint8_t factors[kGroup / 2];  // 2 * four bits + 1; the low ones serve the first 16 outputs
};
struct ThreeBytes {  // of each output's word in a fourth plane
  int8_t even[kGroup][2];
  uint8_t odd[kGroup];
};
template <int kBytes>
struct HighBitsAndFactors {
  uint8_t high[kBytes][kGroup], factors[kGroup];
};
struct Exponents {
  uint8_t exponents[kGroup];  // E8M0; in mxfp4, at least 1
};

template <Format kName, Operands kUsual, int kCodeBits, class Tail, class HeadOf, int kBlocks>
struct LayoutOf {
  using Head = HeadOf;
  struct Tile : Planes<kCodeBits>, Tail {};
  using Opened = const Tile&;  // what a decoder is given; traits may prepare something else
  static constexpr Format kFormat = kName;
  static constexpr Operands kOperands = kUsual;
  static constexpr int kBits = kCodeBits, kRun = kBlocks;
  static constexpr size_t kHeadBytes = __is_empty(Head) ? 0 : sizeof(Head);
  static_assert(sizeof(Tile) == sizeof(Planes<kBits>) + (__is_empty(Tail) ? 0 : sizeof(Tail)));
};

template <Format>
struct BlockLayout;
#define QILN_LAYOUT(name, operands, ...) \
  template <>                            \
  struct BlockLayout<Format::name> : LayoutOf<Format::name, Operands::operands, __VA_ARGS__> {};
// Most names from q4_0 on are those of the GGUF types with the same values.
// clang-format off
//          format   operands    bits  tail                  head           run
QILN_LAYOUT(int8,    int8_by_int8,  8, Scales,               Nothing,          1)
QILN_LAYOUT(mxfp6,   int7_by_int8,  6, Exponents,            Nothing,          1)
QILN_LAYOUT(int4,    int7_by_int8,  4, Scales,               Nothing,          1)
QILN_LAYOUT(q4_0,    uint6_by_int8, 4, Scales,               Nothing,          1)
QILN_LAYOUT(q5_0,    uint6_by_int8, 5, Scales,               Nothing,          1)
QILN_LAYOUT(q4_1,    uint6_by_int8, 4, ScalesAndOffsets,     Nothing,          1)
QILN_LAYOUT(q5_1,    uint6_by_int8, 5, ScalesAndOffsets,     Nothing,          1)
QILN_LAYOUT(q4_k,    uint6_by_int8, 4, Multipliers,          ScalesAndOffsets, 8)
QILN_LAYOUT(q5_k,    uint6_by_int8, 5, Multipliers,          ScalesAndOffsets, 8)
QILN_LAYOUT(q6_k,    uint6_by_int8, 6, HalfBlockMultipliers, Scales,           8)
QILN_LAYOUT(q8_0,    uint8_by_int8, 8, Scales,               Nothing,          1)
QILN_LAYOUT(zero32,  uint6_by_int8, 4, ScalesAndZeros,       Nothing,          1)
QILN_LAYOUT(zero128, uint6_by_int8, 4, Nothing,              ScalesAndZeros,   4)
QILN_LAYOUT(mxfp4,   uint6_by_int8, 4, Exponents,            Nothing,          1)
QILN_LAYOUT(q1_0,    uint6_by_int8, 1, Nothing,              Scales,           4)
QILN_LAYOUT(ternary, uint6_by_int8, 2, Nothing,              Scales,           8)
QILN_LAYOUT(q2_k,    uint6_by_int8, 2, HalfBlockPairs,       ScalesAndOffsets, 8)
QILN_LAYOUT(q3_k,    uint6_by_int8, 3, HalfBlockMultipliers, Scales,           8)
QILN_LAYOUT(iq3_s,   uint6_by_int8, 4, OddFactors,           Scales,           8)
QILN_LAYOUT(iq3_xxs, uint6_by_int8, 3, ThreeBytes,           Scales,           8)
QILN_LAYOUT(iq1,     uint6_by_int8, 1, HighBitsAndFactors<2>, Scales,          8)
QILN_LAYOUT(iq2,     uint8_by_int8, 2, HighBitsAndFactors<1>, Scales,          8)
QILN_LAYOUT(iq4_nl,  uint8_by_int8, 4, Scales,               Nothing,          1)
QILN_LAYOUT(iq4_xs,  uint8_by_int8, 4, Factors,              Scales,           8)
// clang-format on

// What the codes of a matrix stand for, in the formats from iq1 on. It is a part of the package.
struct Codebook {
  int8_t levels[64];        // 16, four times over
  uint32_t patterns[4096];  // of eight codes below 8; a file holds only the first codebook_bytes()
};

// Large enough for every index that a tile can hold, so a damaged one cannot read past it.
static constexpr size_t codebook_bytes(Format format) {
  if (format < Format::iq1 || format > Format::iq4_xs) return 0;
  const int patterns = format == Format::iq1 ? 4096 : format == Format::iq2 ? 1024 : 0;
  return sizeof(Codebook::levels) + patterns * sizeof(uint32_t);
}

// Calls `body` with the BlockLayout of a block format. Any other is the caller's mistake.
template <class Body>
static inline auto with_block_format(Format format, Body body) {
#define QILN_BLOCK_CASE(name) \
  if (format == Format::name) return body(BlockLayout<Format::name>{});
  QILN_BLOCK_FORMATS(QILN_BLOCK_CASE)
  __builtin_trap();
}

template <class Blocks>
static constexpr size_t bytes_of_blocks(size_t blocks) {
  return blocks * sizeof(typename Blocks::Tile) +
         steps_in(blocks, Blocks::kRun) * Blocks::kHeadBytes;
}

static inline Operands operands_of(Format format) {
  if (is_rotated(format))
    return rotated_bits(format) == 8 ? Operands::int8_by_int8 : Operands::int7_by_int8;
  return with_block_format(format, [](auto layout) { return layout.kOperands; });
}

// The operands with two bytes for each activation, or the same ones if there are none such.
static constexpr Operands refined(Operands operands) {
  return operands == Operands::int8_by_int8    ? Operands::int8_by_int16
         : operands == Operands::uint6_by_int8 ? Operands::uint6_by_two_int8
                                               : operands;
}

// In q8_split, from one output's low halves to the next one's. At a multiple of 256 bytes they
// would fight over a few cache sets.
static constexpr size_t split_stride(size_t tiles) { return (tiles + !(tiles % 16)) * kBlock / 2; }
constexpr size_t kSplitPadding = 64;  // so that a vector may be read from any of a group's bytes

static inline size_t group_bytes(Format format, size_t inputs) {
  if (!is_quantized(format)) return inputs * kGroup * element_bytes(format);
  if (format == Format::q8_split)
    return kSplitPadding + kGroup * (2 * sizeof(float) + round_up(inputs, kBlock) / 2 +
                                     split_stride(steps_in(inputs, kBlock)));
  if (is_rotated(format))
    return kGroup * (sizeof(float) + round_up(inputs, kBlock) * rotated_bits(format) / 8);
  return with_block_format(format, [&](auto layout) {
    return bytes_of_blocks<decltype(layout)>(steps_in(inputs, kBlock));
  });
}

}  // namespace qiln
