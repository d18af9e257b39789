// All that is particular to a block format stands in one struct, over its BlockLayout (formats.h):
//
//   kCodes, decode     what its codes stand for, and those of the kLanes outputs from `column` on
//                      (if the format has a Codebook, decode takes that first)
//
// A format that Qiln rounds floats into also has, for fitting.h:
//
//   candidate, level   kCandidates scales for a block whose farthest weight from zero is `extreme`,
//                      and the level nearest to a scaled weight; kRefits refines each scale
//   encode             a tile from levels and scales
//
// No format has a loop over rows or blocks, or a dot product, of its own.
#pragma once

#include "kernels/blocks/activations.h"

namespace qiln {
namespace {

template <Format>
struct Traits;

using Levels = int8_t[kBlock][kGroup];

constexpr uint32_t kEachByte = 0x01010101;

template <int kBits>
QILN_INLINE Words load_plane(const Planes<kBits>& tile, int plane, int column) {
  return load_as<Words>(tile.planes[plane] + kQuad * column);
}

template <int kSize>
struct ByteTable {
  uint8_t entries[kSize];
};

// Entry i is levels[i % 16] + step * (i / 16) + offset.
constexpr ByteTable<64> level_table(const int8_t (&levels)[16], int step, int offset) {
  ByteTable<64> table{};
  for (int i = 0; i < 64; ++i) table.entries[i] = levels[i % 16] + step * (i / 16) + offset;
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
