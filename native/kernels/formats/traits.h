// All that is particular to a packed format stands in one struct, which has:
//
//   candidate, level   kCandidates scales for a block whose farthest weight from zero is `extreme`,
//                      and the level nearest to a scaled weight; kRefits refines each scale
//   encode, weight     a tile from levels and scales, and one weight of a tile
//   decode<Dot>        the quads, and the scales, of the kLanes outputs from `column` on
#pragma once

#include "kernels/activation_blocks.h"

namespace qiln {
namespace {

template <Format>
struct Traits;

using Levels = int8_t[kBlock][kGroup];

constexpr uint32_t kEachByte = 0x01010101;

template <int kSize>
struct ByteTable {
  uint8_t entries[kSize];
};

// Entry i is levels[i % 16] + step * (i / 16), with the offset that the dot products want.
constexpr ByteTable<64> narrow_table(const int8_t (&levels)[16], int step) {
  ByteTable<64> table{};
  for (int i = 0; i < 64; ++i)
    table.entries[i] = uint8_t(levels[i % 16] + step * (i / 16) + Dots<Operands::narrow>::kOffset);
  return table;
}

constexpr ByteTable<256> codes_by_level(const int8_t (&levels)[16], int step, int codes) {
  ByteTable<256> table{};
  for (int i = 0; i < codes; ++i) table.entries[uint8_t(levels[i % 16] + step * (i / 16))] = i;
  return table;
}

// Calls put(quad, byte, level) for each weight of a tile.
template <class Put>
void each_level(const Levels& levels, Put put) {
  for (int input = 0; input < kBlock; ++input)
    for (int output = 0; output < kGroup; ++output)
      put(input / kQuad, kQuad * output + input % kQuad, levels[input][output]);
}

QILN_INLINE Floats round_to_half(Floats values) {
  Half halves[kLanes];
  store_halves(halves, values);
  return load(halves);
}

}  // namespace
}  // namespace qiln
