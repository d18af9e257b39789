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
constexpr int kSumLanes = 16;  // long sums have this many strands on every instruction set
constexpr int kRankStep = 4;   // LoRA ranks that are stored, and computed, together

// Each list stands here alone: its enum, its names and its dispatch are made from it.
#define QILN_FLOAT_FORMATS(X) X(float32) X(float16) X(bfloat16)
#define QILN_PACKED_FORMATS(X) X(int8) X(mxfp6) X(int4)
#define QILN_KEPT_FORMATS(X) /* see kept_formats.h */ \
  X(q4_0) X(q5_0) X(q4_1) X(q5_1) X(q4_k) X(q5_k) X(q6_k) X(q8_0) X(zero32) X(zero128) X(mxfp4)
#define QILN_ROTATED_FORMATS(X) X(q8) X(q6) X(q5) X(q4)  // see kernels/rotated/layout.h
#define QILN_FORMATS(X) \
  QILN_FLOAT_FORMATS(X) QILN_PACKED_FORMATS(X) QILN_KEPT_FORMATS(X) QILN_ROTATED_FORMATS(X)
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

// What a quantised product multiplies. Each instruction set lays the activations out as suits it.
enum class Operands {
  narrow,      // weights within [-64, 63], and 8-bit activations that keep to kStrandLimit
  full,        // int8 weights and 8-bit activations
  fine,        // int8 weights and 16-bit activations
  plain,       // a kept format, and 8-bit activations
  plain_fine,  // a kept format, and activations in two terms of 8 bits
  tight,       // q8_0, and 8-bit activations that keep to the limits of TightBlock
};
constexpr int kMaxProductRows = 64;  // of one call

// A group of a float matrix is [inputs][kGroup] elements. A packed one is a run of tiles, each of
// kGroup outputs by kBlock inputs. Byte kQuad * output + i of a plane belongs to input i of a quad.
// The code that makes and reads a tile is its format's Traits, in kernels/formats/.
template <Format>
struct Tile;

template <>
struct Tile<Format::int8> {
  static constexpr Operands kOperands = Operands::full;
  int8_t planes[kQuads][kQuadBytes];
  Half scales[kGroup];
};

// Three planes hold four quads: one each in the low six bits, and the fourth in their top two.
template <>
struct Tile<Format::mxfp6> {
  static constexpr Operands kOperands = Operands::narrow;
  uint8_t planes[6][kQuadBytes];
  uint8_t exponents[kGroup];  // E8M0
};

// A plane holds two quads, the first in the low half of each byte.
template <>
struct Tile<Format::int4> {
  static constexpr Operands kOperands = Operands::narrow;
  uint8_t planes[4][kQuadBytes];
  Half scales[kGroup];
};

// Input i of a block belongs to strand i % 8 / 2. If the sizes of a strand's activations add up to
// no more than this, its products with narrow weights add up within 16 bits.
constexpr int kStrandLimit = INT16_MAX / 64;

// These are static so that no copy built for a wider instruction set can be linked elsewhere.
static constexpr size_t steps_in(size_t count, size_t step) { return (count + step - 1) / step; }
static constexpr size_t round_up(size_t count, size_t step) { return steps_in(count, step) * step; }
static constexpr bool is_quantized(Format format) { return format > Format::bfloat16; }
static constexpr bool is_rotated(Format format) { return format >= Format::q8; }
static constexpr int rotated_bits(Format format) {
  return format == Format::q8 ? 8 : format == Format::q6 ? 6 : format == Format::q5 ? 5 : 4;
}
static constexpr size_t element_bytes(Format format) {
  return format == Format::float32 ? 4 : is_quantized(format) ? 1 : 2;
}

template <Format kFormat>
struct FormatTag {
  static constexpr Format kValue = kFormat;
  using Layout = Tile<kFormat>;
};

// Calls `body` with the tag of a packed format. Any other is the caller's mistake.
template <class Body>
static inline auto with_packed(Format format, Body body) {
  // clang-format off
#define QILN_PACKED_CASE(name) case Format::name: return body(FormatTag<Format::name>{});
#define QILN_OTHER_CASE(name) case Format::name:
  switch (format) {
    QILN_PACKED_FORMATS(QILN_PACKED_CASE)
    QILN_FLOAT_FORMATS(QILN_OTHER_CASE) QILN_KEPT_FORMATS(QILN_OTHER_CASE)
    QILN_ROTATED_FORMATS(QILN_OTHER_CASE) break;
  }
  // clang-format on
  __builtin_trap();
}

// Kept formats hold a quantised checkpoint's values as they are. src/qiln/targets/cpu/kept.py
// writes them, and kernels/kept/ reads them.
//
// A group is a list of runs. A run is its Head, if the format has one, and then the tiles of up to
// kRun blocks. A tile is kBits planes of codes, and then its Tail.
//
// Plane p holds quad p in the low kBits of its bytes. The bits left over, from plane 0's lowest to
// the last plane's highest, hold the other quads in order.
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
struct Multipliers {  // of the head's
  uint8_t scales[kGroup], offsets[kGroup];
};
struct HalfBlockMultipliers {
  int8_t scales[2][kGroup];
};
struct Exponents {
  uint8_t exponents[kGroup];  // E8M0, at least 1
};

template <int kCodeBits, class TailOf, class HeadOf = Nothing, int kBlocks = 1>
struct KeptLayout {
  using Head = HeadOf;
  using Tail = TailOf;
  static constexpr int kBits = kCodeBits, kRun = kBlocks;
  static constexpr size_t kHeadBytes = __is_empty(Head) ? 0 : sizeof(Head);
  static constexpr size_t kCodeBytes = kBits * kQuadBytes;
  static constexpr size_t kTileBytes = kCodeBytes + (__is_empty(Tail) ? 0 : sizeof(Tail));
};

// The names are those of the GGUF types with the same values, where there is one.
template <Format>
struct Kept;
// clang-format off
template <> struct Kept<Format::q4_0> : KeptLayout<4, Scales> {};  // (code - 8) * scale
template <> struct Kept<Format::q5_0> : KeptLayout<5, Scales> {};  // (code - 16) * scale
template <> struct Kept<Format::q8_0> : KeptLayout<8, Scales> {};  // (code - 128) * scale
template <> struct Kept<Format::q4_1> : KeptLayout<4, ScalesAndOffsets> {};  // code * scale + offset
template <> struct Kept<Format::q5_1> : KeptLayout<5, ScalesAndOffsets> {};
template <> struct Kept<Format::q4_k> : KeptLayout<4, Multipliers, ScalesAndOffsets, 8> {};
template <> struct Kept<Format::q5_k> : KeptLayout<5, Multipliers, ScalesAndOffsets, 8> {};
template <> struct Kept<Format::q6_k> : KeptLayout<6, HalfBlockMultipliers, Scales, 8> {};
template <> struct Kept<Format::zero32> : KeptLayout<4, ScalesAndZeros> {};  // (code - zero) * scale
template <> struct Kept<Format::zero128> : KeptLayout<4, Nothing, ScalesAndZeros, 4> {};
template <> struct Kept<Format::mxfp4> : KeptLayout<4, Exponents> {};
// clang-format on

static constexpr bool is_kept(Format format) {
#define QILN_IS(name) format == Format::name ||
  return QILN_KEPT_FORMATS(QILN_IS) false;
}

// Calls `body` with the layout of a kept format. Any other is the caller's mistake.
template <class Body>
static inline auto with_kept(Format format, Body body) {
#define QILN_KEPT_CASE(name) \
  if (format == Format::name) return body(Kept<Format::name>{});
  QILN_KEPT_FORMATS(QILN_KEPT_CASE)
  __builtin_trap();
}

static inline Operands operands_of(Format format) {
  if (is_kept(format)) return format == Format::q8_0 ? Operands::tight : Operands::plain;
  return with_packed(format, [](auto tag) { return decltype(tag)::Layout::kOperands; });
}

// The operands with two bytes for each activation, or the same ones if there are none such.
static constexpr Operands refined(Operands operands) {
  return operands == Operands::full    ? Operands::fine
         : operands == Operands::plain ? Operands::plain_fine
                                       : operands;
}

static inline size_t group_bytes(Format format, size_t inputs) {
  if (!is_quantized(format)) return inputs * kGroup * element_bytes(format);
  if (is_kept(format))
    return with_kept(format, [blocks = steps_in(inputs, kBlock)](auto layout) {
      return blocks * layout.kTileBytes + steps_in(blocks, layout.kRun) * layout.kHeadBytes;
    });
  if (is_rotated(format))
    return kGroup * (sizeof(float) + round_up(inputs, kBlock) * rotated_bits(format) / 8);
  return steps_in(inputs, kBlock) *
         with_packed(format, [](auto tag) { return sizeof(typename decltype(tag)::Layout); });
}

}  // namespace qiln
