// How weights, activations and KV lie in memory. Every instruction set reads the same layouts.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qiln {

constexpr int kBlock = 32;  // inputs that share a scale
constexpr int kGroup = 32;  // outputs that are stored, and computed, together
constexpr int kQuad = 4;    // inputs of one output that lie side by side, for dot instructions
constexpr int kQuads = kBlock / kQuad;
constexpr int kQuadBytes = kGroup * kQuad;
constexpr int kPage = kGroup;  // positions in a KV page, so that attention is a matrix product
constexpr int kRange = 128;    // positions whose attention is summed before a merge
constexpr int kSumLanes = 16;  // long sums have this many strands on every instruction set
constexpr int kRankStep = 4;   // LoRA ranks that are stored, and computed, together

enum class Format { float32, float16, bfloat16, int8, mxfp6, int4 };
enum class KvFormat { float32, float16, mxint8 };
enum class Activation { silu, gelu, gelu_tanh, quick_gelu, relu, relu2 };

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

// A group of a float matrix is [inputs][kGroup] elements. A quantised one is a run of tiles, each
// of kGroup outputs by kBlock inputs. Byte kQuad * output + i of a plane belongs to input i of a
// quad.
struct Int8Tile {
  int8_t planes[kQuads][kQuadBytes];
  Half scales[kGroup];
};

// Three planes hold four quads: one each in the low six bits, and the fourth in their top two.
struct Mxfp6Tile {
  uint8_t planes[6][kQuadBytes];
  uint8_t exponents[kGroup];  // E8M0
};

// A plane holds two quads, the first in the low half of each byte.
struct Int4Tile {
  uint8_t planes[4][kQuadBytes];
  Half scales[kGroup];
};

static_assert(sizeof(Mxfp6Tile) * 8 == 6.25 * kGroup * kBlock);

// Eight times an E2M3 value is kMxfp6Base[code & 15] + 4 * (code >> 4): one byte shuffle decodes
// it.
constexpr int8_t kMxfp6Base[16] = {-64, -48, -32, -30, -16, -15, -14, -13,
                                   0,   1,   2,   3,   16,  18,  32,  48};
constexpr int kMxfp6FractionBits = 3;

// Fitted to trained weights by Lloyd's algorithm, keeping zero.
// Seven bits wide, so that AVX2's 16-bit pair sums are safe.
constexpr int8_t kInt4Levels[16] = {-64, -50, -39, -30, -23, -16, -10, -5,
                                    0,   6,   11,  17,  24,  32,  41,  53};

// What a quantised product multiplies. Each instruction set lays the activations out as suits it.
enum class Operands {
  narrow,  // weights within [-64, 63], and 8-bit activations that keep to kStrandLimit
  full,    // int8 weights and 8-bit activations
  fine,    // int8 weights and 16-bit activations
};

// Input i of a block belongs to strand i % 8 / 2. If the sizes of a strand's activations add up to
// no more than this, its products with narrow weights add up within 16 bits.
constexpr int kStrandLimit = INT16_MAX / 64;

// Keys are [dimension][position] and values [position][dimension], so both are float groups.
// Either way an exponent belongs to one position's 32 dimensions.
struct Mxint8Tile {
  int8_t values[kBlock][kGroup];
  uint8_t exponents[kPage];  // E8M0
};
constexpr int kMxint8FractionBits = 6;

// These are static so that no copy built for a wider instruction set can be linked elsewhere.
static constexpr size_t steps_in(size_t count, size_t step) { return (count + step - 1) / step; }
static constexpr size_t round_up(size_t count, size_t step) { return steps_in(count, step) * step; }
static constexpr bool is_quantized(Format format) { return format >= Format::int8; }
static constexpr Operands operands_of(Format format, int terms) {
  return format != Format::int8 ? Operands::narrow : terms == 1 ? Operands::full : Operands::fine;
}
static constexpr size_t element_bytes(Format format) {
  return format == Format::float32 ? 4 : is_quantized(format) ? 1 : 2;
}

static constexpr size_t group_bytes(Format format, size_t inputs) {
  switch (format) {
    case Format::int8: return steps_in(inputs, kBlock) * sizeof(Int8Tile);
    case Format::mxfp6: return steps_in(inputs, kBlock) * sizeof(Mxfp6Tile);
    case Format::int4: return steps_in(inputs, kBlock) * sizeof(Int4Tile);
    default: return inputs * kGroup * element_bytes(format);
  }
}

static constexpr size_t kv_tile_bytes(KvFormat format) {
  if (format == KvFormat::mxint8) return sizeof(Mxint8Tile);
  return kBlock * kGroup * (format == KvFormat::float32 ? 4 : 2);
}

}  // namespace qiln
