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

template <int kBits>
void encode_tile(const uint8_t (*codes)[kQuadBytes], RotatedTile<kBits>& tile) {
  constexpr int kHighBits = kBits - 4;
  if constexpr (kBits == 8) return void(std::memcpy(&tile, codes, sizeof tile));
  tile = {};
  for (int q = 0; q < kQuads; ++q)
    for (int byte = 0; byte < kQuadBytes; ++byte) {
      tile.planes[q / 2][byte] |= (codes[q][byte] & 15) << 4 * (q % 2);
      if constexpr (kHighBits > 0)
        tile.planes[4 + q * kHighBits / 8][byte] |= codes[q][byte] >> 4 << q * kHighBits % 8;
    }
}

template <int kBits>
int level_at(const RotatedTile<kBits>& tile, int q, int byte) {
  constexpr int kHighBits = kBits - 4;
  if constexpr (kBits == 8) {
    return int8_t(tile.planes[q][byte]);
  } else {
    int code = tile.planes[q / 2][byte] >> 4 * (q % 2) & 15;
    if constexpr (kHighBits > 0)
      code |= tile.planes[4 + q * kHighBits / 8][byte] >> q * kHighBits % 8 << 4;
    return level_of<kBits>(code % (1 << kBits));
  }
}

// `gains` turn weights into levels. Each output's greatest squared lane length goes to `longest`.
template <int kBits>
void round_tiles(const float (*weights)[kGroup], int size, const float* gains,
                 const Compensation& c, RotatedTile<kBits>* tiles, float* longest) {
  alignas(64) float drift[kMaxCompensationRank][kGroup];  // the error so far along each direction
  std::memset(drift, 0, c.rank * sizeof drift[0]);
  for (int first = 0; first < size; first += kBlock, weights += kBlock) {
    alignas(64) float targets[kBlock][kGroup], errors[kBlock][kGroup], levels[kGroup];
    alignas(64) float squares[2][kGroup] = {};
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
      round_outputs<kBits>(targets[i], &codes[i / kQuad][i % kQuad], levels);
      for (int o = 0; o < kGroup; o += kLanes) {
        const Floats level = load(levels + o);
        float* square = squares[i % kQuad / 2] + o;
        store(errors[i] + o, level - wanted(i, o)), store(square, load(square) + level * level);
      }
    }
    if (c.rank)
      float_product(Format::float32, {errors, kBlock, c.directions + first, size_t(size), c.rank,
                                      drift[0], kGroup, true});
    for (int o = 0; o < kGroup; ++o)
      longest[o] = max(longest[o], max(squares[0][o], squares[1][o]));
    encode_tile(codes, *tiles++);
  }
}

void round_rotated(Format format, const float (*weights)[kGroup], int size, const Compensation& c,
                   uint8_t* group) {
  with_rotated(format, [&](auto bits) {
    constexpr int kBits = bits.kValue;
    float scales[kGroup] = {}, gains[kGroup];
    for (int i = 0; i < size; ++i)
      for (int o = 0; o < kGroup; o += kLanes) {
        const Floats weight = load(weights[i] + o), seen = load(scales + o);
        store(scales + o, kBits == 8 ? max(seen, abs(weight)) : seen + weight * weight);
      }
    for (float& scale : scales)
      if constexpr (kBits == 8) scale /= 127;
      else scale = __builtin_sqrtf(scale / size) / RotatedLevels<kBits>::kDeviation;
    for (bool too_long = true; too_long;) {
      float longest[kGroup] = {};
      for (int o = 0; o < kGroup; ++o) gains[o] = scales[o] > 1e-30f ? 1 / scales[o] : 0;
      round_tiles(weights, size, gains, c,
                  reinterpret_cast<RotatedTile<kBits>*>(group + sizeof scales), longest);
      too_long = false;
      for (int o = 0; kBits != 8 && o < kGroup; ++o)
        if (longest[o] > kWeightLaneLength * kWeightLaneLength)
          scales[o] *= __builtin_sqrtf(longest[o]) / (kWeightLaneLength - 3), too_long = true;
    }
    std::memcpy(group, scales, sizeof scales);
  });
}

// `out` is padded to whole blocks.
void unpack_rotated_row(Format format, const uint8_t* group, int output, int inputs, float* out) {
  const int size = round_up(inputs, kBlock);
  const float scale = load_as<float>(group + sizeof(float) * output);
  with_rotated(format, [&](auto bits) {
    const auto* tiles =
        reinterpret_cast<const RotatedTile<bits.kValue>*>(group + sizeof(float) * kGroup);
    for (int i = 0; i < size; ++i)
      out[i] = scale * level_at(tiles[i / kBlock], i % kBlock / kQuad, kQuad * output + i % kQuad);
  });
  rotate_back(out, size);
}

}  // namespace
}  // namespace qiln
