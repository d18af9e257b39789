// From a group's bytes to vectors of levels. A decoder is made for one group. It gives
// quad(tile, q, column), one quad of the kLanes outputs from `column` on; place(at), where byte
// `at` of the tiles lies, counted from the group's start and going on into the next group; and
// fetch(start, at, lookahead), which prefetches a line of the group at `start`, for when its tiles
// have been read that far past `at`.
#pragma once

#include "kernels/rotated/dots.h"

namespace qiln {
namespace {

struct ShuffleTable {
  uint8_t entries[64];
};

template <class Entry>
constexpr ShuffleTable shuffle_table(Entry entry) {
  ShuffleTable table{};
  for (int i = 0; i < 64; ++i) table.entries[i] = uint8_t(entry(i));
  return table;
}

// Formats that differ only in their limits share their code wherever the limits are not used.
#ifdef QILN_LACKS_DOT_BYTES
template <class Rotated>
constexpr int kSummedInputs = Rotated::kWeightLength ? Rotated::kRunInputs : kQuad;
#else
template <class Rotated>
constexpr int kSummedInputs = 0;
#endif

template <int kBits, int kRunInputs>
struct TileDecoder {
  using Dot = RowDots<kRunInputs, kBits == 8 ? 128 : 64>;
  static constexpr size_t kTileBytes = sizeof(RotatedTile<kBits>);
  static constexpr bool kSpilled = kSpills && kBits == 8, kFitsRegisters = true;
  static constexpr int kHighBits = kBits > 4 ? kBits - 4 : 0;

  const RotatedTile<kBits>* tiles;

  QILN_INLINE TileDecoder(const uint8_t* group, int)
      : tiles(reinterpret_cast<const RotatedTile<kBits>*>(group + kGroup * sizeof(float))) {}

  static constexpr int stored(int code) {
    return level_of<kBits>(code % (1 << kBits)) + Dot::kOffset;
  }
  // What the high bits flip, for the `field`th code whose high bits lie in a nibble.
  static constexpr ShuffleTable flips(int field) {
    return shuffle_table(
        [=](int i) { return stored(0) ^ stored(i % 16 >> field * kHighBits << 4); });
  }

  QILN_INLINE size_t place(size_t at) const { return kGroup * sizeof(float) + at; }
  QILN_INLINE void fetch(uintptr_t start, size_t at, size_t lookahead) const {
    prefetch(start + place(at + lookahead), 64);
  }

  QILN_INLINE Words quad(int tile, int q, int column) const {
    const auto plane = [&](int i) {
      return load_as<Words>(tiles[tile].planes[i] + kQuad * column);
    };
    if constexpr (kBits == 8) {
      return plane(q) ^ (Dot::kOffset * 0x01010101u);
    } else {
      const int high_plane = 4 + q * kHighBits / 8, high_shift = q * kHighBits % 8;
      const auto top_bits = [&](int i) { return plane(i) >> (3 - i) & 0x11111111u << i; };
      const Words both = q / 2 < kBits ? plane(q / 2) : top_bits(0) | top_bits(1) | top_bits(2);
#ifdef QILN_HAS_LOOKUP64
      const Words low = both >> 4 * (q % 2);
      static constexpr ShuffleTable kLevels = shuffle_table(stored);
      if constexpr (kBits <= 4) return lookup64(load_as<Table64>(&kLevels), low);
      const Words high = high_shift < 4 ? plane(high_plane) << (4 - high_shift)
                                        : plane(high_plane) >> (high_shift - 4);
      return lookup64(load_as<Table64>(&kLevels), high ^ ((low ^ high) & kNibbles));
#else
      static constexpr ShuffleTable kBase = shuffle_table([](int i) { return stored(i % 16); });
      static constexpr ShuffleTable kFlips[] = {flips(0), flips(1), flips(2), flips(3)};
      const Words base = lookup16(load_as<Words>(&kBase), nibbles(both, q % 2));
      if constexpr (kBits <= 4) return base;
      else
        return base ^ lookup16(load_as<Words>(&kFlips[high_shift % 4 / kHighBits]),
                               nibbles(plane(high_plane), high_shift & 4));
#endif
    }
  }
};

// The high halves of q8_split, as numbers from 0 to 15.
struct HighDecoder {
  // Four lanes of activations, and these weights at their greatest, still sum within 16 bits.
  using Dot = RowDots<kSpills ? 2 * kBlock : 0, 0>;
  static constexpr size_t kTileBytes = sizeof(RotatedTile<4>);
  static constexpr bool kSpilled = false, kFitsRegisters = true;

  SplitGroup<const uint8_t> group;

  QILN_INLINE HighDecoder(const uint8_t* memory, int tiles) : group(memory, tiles) {}

  QILN_INLINE size_t place(size_t at) const {
    return group.high - group.scales + at + (at < group.high_bytes() ? 0 : group.end() - group.low);
  }
  QILN_INLINE void fetch(uintptr_t start, size_t at, size_t lookahead) const {
    prefetch(start + place(at + lookahead), 64);
  }

  QILN_INLINE Words plane(int tile, int q, int column) const {
    return load_as<Words>(group.high + tile * kTileBytes + q / 2 * kQuadBytes + kQuad * column);
  }
  QILN_INLINE Words quad(int tile, int q, int column) const {
    return nibbles(plane(tile, q, column), q % 2);
  }
};

// Both halves of q8_split.
struct SplitDecoder : HighDecoder {
  using Dot = RowDots<kSummedInputs<RotatedLayout<Format::q8_split>>, 128>;
  static constexpr bool kSpilled = kSpills;
  static constexpr bool kFitsRegisters = false;  // so even one row takes decoded spans

  using HighDecoder::HighDecoder;

  // Every tile reads from all of the low halves, so the next group's are fetched meanwhile.
  QILN_INLINE void fetch(uintptr_t start, size_t at, size_t lookahead) const {
    HighDecoder::fetch(start, at, lookahead);
    prefetch(start + (group.low - group.scales) + (group.end() - group.scales) + at, 64);
  }

  QILN_INLINE Words quad(int tile, int q, int column) const {
    const Words high = plane(tile, q, column) << 4 * (1 - q % 2);
    const Words low =
        load_column(group.low_row(column) + tile * kBlock / 2, group.stride, q / 2) >> 4 * (q % 2);
    return ((high & ~kNibbles) | (low & kNibbles)) ^ ((128 - Dot::kOffset) * 0x01010101u);
  }
};

}  // namespace
}  // namespace qiln
