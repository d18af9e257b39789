// From a tile of a kept format to unsigned codes, with a scale and an offset for each output.
#pragma once

#include "kernels/formats/traits.h"
#include "kernels/kept/bytes.h"

namespace qiln {
namespace {

template <class Layout, class Head, class Tail>
constexpr bool kHas = kSame<typename Layout::Head, Head>&& kSame<typename Layout::Tail, Tail>;

template <class Layout>
constexpr Sums kSumsOf = Layout::kBits == 8                                       ? Sums::bytes
                         : Layout::kBits == 6                                     ? Sums::scaled
                         : Layout::kBits == 5 || kHas<Layout, Nothing, Exponents> ? Sums::halves
                                                                                  : Sums::nibbles;

// Twice the values of E2M1, made unsigned.
constexpr int kMxfp4Zero = 12;
constexpr ByteTable<64> kMxfp4Codes = [] {
  constexpr int kSizes[8] = {0, 1, 2, 3, 4, 6, 8, 12};
  ByteTable<64> table{};
  for (int i = 0; i < 64; ++i) table.entries[i] = kMxfp4Zero + (i & 8 ? -1 : 1) * kSizes[i & 7];
  return table;
}();

template <int kBits>
QILN_INLINE Words codes_of(const Words* planes, int quad) {
  constexpr int kSpare = 8 - kBits;
  constexpr uint32_t kMask = (1 << kBits) - 1;
  if constexpr (kBits == 8) return planes[quad] ^ (kUnsignedBytes ? 0 : 128 * kEachByte);
  if (quad < kBits) return planes[quad] & kMask * kEachByte;
  Words codes = {};
  QILN_UNROLL
  for (int p = 0; p < kBits; ++p) {
    const int place = p * kSpare - (quad - kBits) * kBits;  // in the code, of its lowest spare bit
    if (place <= -kSpare || place >= kBits) continue;
    const uint32_t spare = 0xff >> kBits << kBits;
    codes |= planes[p] >> (kBits - place) & (spare >> (kBits - place) & kMask) * kEachByte;
  }
  return codes;
}

// Fills vector `v` of the strip with the kLanes outputs from `column` on.
template <class Layout, int kVectors>
QILN_INLINE void decode_kept(const uint8_t* run, const uint8_t* tile, int column,
                             Strip<kVectors>& strip, int v) {
  Words planes[Layout::kBits];
  QILN_UNROLL
  for (int p = 0; p < Layout::kBits; ++p)
    planes[p] = load_as<Words>(tile + p * kQuadBytes + kQuad * column);
  QILN_UNROLL
  for (int q = 0; q < kQuads; ++q) {
    Words& codes = strip.quads[q][v] = codes_of<Layout::kBits>(planes, q);
    if constexpr (kHas<Layout, Nothing, Exponents>)
      codes = lookup16(load_as<Words>(&kMxfp4Codes), codes);
  }

  const auto* head = reinterpret_cast<const typename Layout::Head*>(run);
  const auto* tail = reinterpret_cast<const typename Layout::Tail*>(tile + Layout::kCodeBytes);
  const auto whole = [&](const uint8_t* bytes) {
    return to_floats((Ints)load_words(bytes + column));
  };
  Floats &scale = strip.scales[v], &offset = strip.offsets[v];
  if constexpr (kHas<Layout, Nothing, Scales>) {
    scale = load(tail->scales + column), offset = scale * -float(1 << (Layout::kBits - 1));
  } else if constexpr (kHas<Layout, Nothing, ScalesAndOffsets>) {
    scale = load(tail->scales + column), offset = load(tail->offsets + column);
  } else if constexpr (kHas<Layout, Nothing, ScalesAndZeros>) {
    scale = load(tail->scales + column), offset = -scale * whole(tail->zeros);
  } else if constexpr (kHas<Layout, ScalesAndZeros, Nothing>) {
    scale = load(head->scales + column), offset = -scale * whole(head->zeros);
  } else if constexpr (kHas<Layout, Nothing, Exponents>) {
    scale = mx_steps(tail->exponents + column, 1), offset = scale * -float(kMxfp4Zero);
  } else if constexpr (kHas<Layout, ScalesAndOffsets, Multipliers>) {
    scale = load(head->scales + column) * whole(tail->scales);
    offset = load(head->offsets + column) * whole(tail->offsets);
  } else {
    static_assert(kHas<Layout, Scales, HalfBlockMultipliers>);
    scale = load(head->scales + column);
    for (int half = 0; half < 2; ++half)
      strip.multipliers[half][v] = multiplier(load_ints(tail->scales[half] + column));
  }
}

// Calls visit(block, run, tile) for each tile of a group.
template <class Layout, class Visit>
QILN_INLINE void each_tile(const uint8_t* next, int blocks, Visit visit) {
  const uint8_t* run = next;
  for (int block = 0; block < blocks; ++block, next += Layout::kTileBytes) {
    if (block % Layout::kRun == 0) run = next, next += Layout::kHeadBytes;
    visit(block, run, next);
  }
}

void unpack_kept_row(Format format, const uint8_t* group, int output, int inputs, float* out) {
  with_kept(format, [&](auto layout) {
    using Layout = decltype(layout);
    const int lane = output % kLanes;
    each_tile<Layout>(group, steps_in(inputs, kBlock), [&](int block, auto run, auto tile) {
      Strip<1> strip;
      decode_kept<Layout>(run, tile, output - lane, strip, 0);
      const float scale = strip.scales[0][lane];
      for (int i = 0; i < min(kBlock, inputs - block * kBlock); ++i) {
        const int code = uint8_t(strip.quads[i / kQuad][0][lane] >> 8 * (i % kQuad));
        if constexpr (kSumsOf<Layout> == Sums::scaled)
          *out++ = (code - 32) * (scale * int8_t(strip.multipliers[2 * i / kBlock][0][lane]));
        else if constexpr (kSumsOf<Layout> == Sums::bytes)
          *out++ = int8_t(code ^ (kUnsignedBytes ? 128 : 0)) * scale;
        else *out++ = code * scale + strip.offsets[0][lane];
      }
    });
  });
}

}  // namespace
}  // namespace qiln
