// From rotated weights to a group of codes, and back. A lane is one output, so no sum crosses
// lanes.
#pragma once

#include "kernels/float_product.h"
#include "kernels/rotated/rotation.h"

namespace qiln {
namespace {

// Entry i serves the values from (i - 128) / 2 up to the next half.
struct NearestLevels {
  uint8_t codes[256];
  float levels[256];
};

template <int kBits>
constexpr NearestLevels nearest_levels() {
  NearestLevels table{};
  for (int i = 0; i < 256; ++i)
    for (int code = 0, least = 1 << 30; code < 1 << kBits; ++code) {
      const int miss = 4 * level_of<kBits>(code) - (2 * (i - 128) + 1);
      if (miss * miss < least)
        least = miss * miss, table.codes[i] = code, table.levels[i] = level_of<kBits>(code);
    }
  return table;
}

template <int kBits>
QILN_INLINE void round_outputs(const float* targets, uint8_t* codes, float* levels) {
  int32_t found[kGroup];
  if constexpr (kBits == 8) {
    for (int o = 0; o < kGroup; o += kLanes) {
      const Ints nearest = round_to_ints(min(max(load(targets + o), splat(-127)), splat(127)));
      store(found + o, nearest), store(levels + o, to_floats(nearest));
    }
    for (int o = 0; o < kGroup; ++o) codes[kQuad * o] = found[o];
  } else {
    static constexpr NearestLevels kNearest = nearest_levels<kBits>();
    for (int o = 0; o < kGroup; o += kLanes) {
      const Floats halves = min(max(load(targets + o) * 2.0f + 128.0f, Floats{}), splat(255));
      store(found + o, __builtin_convertvector(halves, Ints));
    }
    for (int o = 0; o < kGroup; ++o)
      codes[kQuad * o] = kNearest.codes[found[o]], levels[o] = kNearest.levels[found[o]];
  }
}

template <class Rotated>
void encode_tile(const uint8_t (*codes)[kQuadBytes], uint8_t* group, int tiles, int index) {
  constexpr int kBits = Rotated::kBits, kHighBits = kBits - 4;
  auto& tile = reinterpret_cast<RotatedTile<kBits>*>(group + kGroup * sizeof(float))[index];
  if constexpr (Rotated::kFormat == Format::q8_split) {
    const SplitGroup split(group, tiles);
    auto& high = reinterpret_cast<RotatedTile<4>*>(split.high)[index];
    for (int plane = 0; plane < 4; ++plane) {
      const uint8_t *even = codes[2 * plane], *odd = codes[2 * plane + 1];
      uint8_t low[kQuadBytes];
      for (int byte = 0; byte < kQuadBytes; ++byte) {
        high.planes[plane][byte] = (even[byte] >> 4 | (odd[byte] & 0xf0)) ^ 0x88;
        low[byte] = (even[byte] & 15) | odd[byte] << 4;
      }
      for (int o = 0; o < kGroup; ++o)
        std::memcpy(split.low_row(o) + (4 * index + plane) * kQuad, low + kQuad * o, kQuad);
    }
  } else if constexpr (kBits == 8) {
    std::memcpy(&tile, codes, sizeof tile);
  } else {
    tile = {};
    for (int q = 0; q < kQuads; ++q)
      for (int byte = 0; byte < kQuadBytes; ++byte) {
        if (q / 2 < kBits) tile.planes[q / 2][byte] |= (codes[q][byte] & 15) << 4 * (q % 2);
        for (int bit = 0; q / 2 == kBits && bit < kBits; ++bit)
          tile.planes[bit][byte] |= (codes[q][byte] >> bit & 1) << (3 + 4 * (q % 2));
        if constexpr (kHighBits > 0)
          tile.planes[4 + q * kHighBits / 8][byte] |= codes[q][byte] >> 4 << q * kHighBits % 8;
      }
  }
}

template <class Rotated>
int level_at(const uint8_t* group, int tiles, int output, int input) {
  constexpr int kBits = Rotated::kBits, kHighBits = kBits - 4;
  const int q = input % kBlock / kQuad, byte = kQuad * output + input % kQuad;
  const auto& tile =
      reinterpret_cast<const RotatedTile<kBits>*>(group + kGroup * sizeof(float))[input / kBlock];
  if constexpr (Rotated::kFormat == Format::q8_split) {
    const SplitGroup split(group, tiles);
    const int plane = input / (2 * kQuad), shift = 4 * (q % 2);
    return (split.high[plane * kQuadBytes + byte] >> shift & 15) * 16 - 128 +
           (split.low_row(output)[plane * kQuad + input % kQuad] >> shift & 15);
  } else if constexpr (kBits == 8) {
    return int8_t(tile.planes[q][byte]);
  } else {
    const auto half_byte = [&](int plane) { return tile.planes[plane][byte] >> 4 * (q % 2) & 15; };
    int code = q / 2 < kBits ? half_byte(q / 2) : 0;
    for (int bit = 0; q / 2 == kBits && bit < kBits; ++bit) code |= half_byte(bit) >> 3 << bit;
    if constexpr (kHighBits > 0)
      code |= tile.planes[4 + q * kHighBits / 8][byte] >> q * kHighBits % 8 << 4;
    return level_of<kBits>(code % (1 << kBits));
  }
}

// For each output, the greatest squared length of a lane among the values so far.
template <int kRunInputs>
struct LongestLanes {
  float squares[2][kGroup] = {}, longest[kGroup] = {};

  QILN_INLINE void add(int input, int o, Floats values) {
    float* square = squares[input % kQuad / 2] + o;
    const Floats before =
        input % kRunInputs / kQuad == 0 && input % 2 == 0 ? Floats{} : load(square);
    store(square, before + values * values);
    store(longest + o, max(load(longest + o), load(square)));
  }
};

void measure_low_halves(const SplitGroup<uint8_t>& group) {
  for (int o = 0; o < kGroup; ++o) {
    uint32_t squares = 0;  // of twice each
    uint8_t* const end = group.low_row(o) + group.high_bytes() / kGroup;
    std::memset(end, 0, group.low_row(o + 1) - end);
    for (const uint8_t* byte = group.low_row(o); byte < end; ++byte) {
      const int even = 2 * (*byte & 15) - 15, odd = 2 * (*byte >> 4) - 15;
      squares += even * even + odd * odd;
    }
    store(group.low_lengths + o * sizeof(float), __builtin_sqrtf(squares) * 0.50001f);
  }
  std::memset(group.low_row(kGroup), 0, kSplitPadding);
}

// `gains` turn weights into levels.
template <class Rotated>
void round_tiles(const float (*weights)[kGroup], int size, const float* gains,
                 const Compensation& c, uint8_t* group, LongestLanes<Rotated::kRunInputs>& lanes) {
  alignas(64) float drift[kMaxCompensationRank][kGroup];  // the error so far along each direction
  std::memset(drift, 0, c.rank * sizeof drift[0]);
  for (int first = 0; first < size; first += kBlock, weights += kBlock) {
    alignas(64) float targets[kBlock][kGroup], errors[kBlock][kGroup], levels[kGroup];
    uint8_t codes[kQuads][kQuadBytes];
    const auto wanted = [&](int i, int o) { return load(weights[i] + o) * load(gains + o); };
    for (int i = 0; i < kBlock; ++i)
      for (int o = 0; o < kGroup; o += kLanes) store(targets[i] + o, wanted(i, o));
    if (c.rank)
      float_product(Format::float32, {drift, c.rank, c.steering + size_t(first) * c.rank,
                                      size_t(c.rank), kBlock, targets[0], kGroup, true});
    for (int i = 0; i < kBlock; ++i) {
      if (c.rank && i)
        float_product(Format::float32, {errors, i, c.within + size_t(first + i) * kBlock, 0, 1,
                                        targets[i], kGroup, true});
      round_outputs<Rotated::kBits>(targets[i], &codes[i / kQuad][i % kQuad], levels);
      for (int o = 0; o < kGroup; o += kLanes) {
        const Floats level = load(levels + o);
        store(errors[i] + o, level - wanted(i, o)), lanes.add(first + i, o, level);
      }
    }
    if (c.rank)
      float_product(Format::float32, {errors, kBlock, c.directions + first, size_t(size), c.rank,
                                      drift[0], kGroup, true});
    encode_tile<Rotated>(codes, group, size / kBlock, first / kBlock);
  }
}

void round_rotated(Format format, const float (*weights)[kGroup], int size, const Compensation& c,
                   uint8_t* group) {
  with_rotated(format, [&](auto layout) {
    using Rotated = decltype(layout);
    constexpr int kBits = Rotated::kBits, kLimit = Rotated::kWeightLength;
    float scales[kGroup] = {}, gains[kGroup];
    for (int i = 0; i < size; ++i)
      for (int o = 0; o < kGroup; o += kLanes) {
        const Floats weight = load(weights[i] + o), seen = load(scales + o);
        store(scales + o, kBits == 8 ? max(seen, abs(weight)) : seen + weight * weight);
      }
    for (float& scale : scales)
      if constexpr (kBits == 8) scale /= 127;
      else scale = __builtin_sqrtf(scale / size) / RotatedLevels<kBits>::kDeviation;
    // Tight limits are met often, so the scales begin by allowing for them.
    if constexpr (Rotated::kRunInputs != kBlock) {
      LongestLanes<Rotated::kRunInputs> lanes;
      for (int i = 0; i < size; ++i)
        for (int o = 0; o < kGroup; o += kLanes) lanes.add(i, o, load(weights[i] + o));
      constexpr int kRoom = kBits == 8 ? 2 : 3;  // for rounding to lengthen a lane
      for (int o = 0; o < kGroup; ++o)
        scales[o] = max(scales[o], __builtin_sqrtf(lanes.longest[o]) / (kLimit - kRoom));
    }
    for (bool too_long = true; too_long;) {
      LongestLanes<Rotated::kRunInputs> lanes;
      for (int o = 0; o < kGroup; ++o) gains[o] = scales[o] > 1e-30f ? 1 / scales[o] : 0;
      round_tiles<Rotated>(weights, size, gains, c, group, lanes);
      too_long = false;
      for (int o = 0; kLimit && o < kGroup; ++o)
        if (lanes.longest[o] > kLimit * kLimit)
          scales[o] *= __builtin_sqrtf(lanes.longest[o]) / (kLimit - 3), too_long = true;
    }
    if (format == Format::q8_split) measure_low_halves({group, size_t(size / kBlock)});
    std::memcpy(group, scales, sizeof scales);
  });
}

// `out` is padded to whole blocks.
void unpack_rotated_row(Format format, const uint8_t* group, int output, int inputs, float* out) {
  const int size = round_up(inputs, kBlock);
  const float scale = load_as<float>(group + sizeof(float) * output);
  with_rotated(format, [&](auto layout) {
    for (int i = 0; i < size; ++i)
      out[i] = scale * level_at<decltype(layout)>(group, size / kBlock, output, i);
  });
  rotate_back(out, size);
}

}  // namespace
}  // namespace qiln
