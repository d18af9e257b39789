#include "packing.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "scalar.h"

namespace qiln {
namespace {

constexpr float kLargestQuantized = 3e6f;  // keeps every float16 scale finite

int mxfp6_level(int code) { return kMxfp6Base[code & 15] + 4 * (code >> 4 & 3); }

using CodeTable = std::array<uint8_t, 256>;  // by level, as a byte

template <class LevelOf>
CodeTable invert(int codes, LevelOf level_of) {
  CodeTable table{};
  for (int code = 0; code < codes; ++code) table[uint8_t(level_of(code))] = code;
  return table;
}

// Calls put(quad, byte, level) for each weight of a tile.
template <class Put>
void each_level(const int8_t (*levels)[kGroup], Put put) {
  for (int input = 0; input < kBlock; ++input)
    for (int output = 0; output < kGroup; ++output)
      put(input / kQuad, kQuad * output + input % kQuad, levels[input][output]);
}

void encode(const int8_t (*levels)[kGroup], const float* scales, Int8Tile& tile) {
  each_level(levels, [&](int quad, int byte, int8_t level) { tile.planes[quad][byte] = level; });
  std::transform(scales, scales + kGroup, tile.scales, to_half);
}

void encode(const int8_t (*levels)[kGroup], const float* scales, Mxfp6Tile& tile) {
  static const CodeTable kCodes = invert(64, mxfp6_level);
  uint8_t codes[kQuads][kQuadBytes];
  each_level(levels,
             [&](int quad, int byte, int8_t level) { codes[quad][byte] = kCodes[uint8_t(level)]; });
  for (int half = 0; half < 2; ++half)
    for (int i = 0; i < 3; ++i)
      for (int byte = 0; byte < kQuadBytes; ++byte)
        tile.planes[3 * half + i][byte] =
            codes[4 * half + i][byte] | (codes[4 * half + 3][byte] >> 2 * i & 3) << 6;
  for (int output = 0; output < kGroup; ++output)
    tile.exponents[output] = (reinterpret<uint32_t>(scales[output]) >> 23) + kMxfp6FractionBits;
}

void encode(const int8_t (*levels)[kGroup], const float* scales, Int4Tile& tile) {
  static const CodeTable kCodes = invert(16, [](int code) { return kInt4Levels[code]; });
  tile = {};
  each_level(levels, [&](int quad, int byte, int8_t level) {
    tile.planes[quad / 2][byte] |= kCodes[uint8_t(level)] << 4 * (quad % 2);
  });
  std::transform(scales, scales + kGroup, tile.scales, to_half);
}

float decode(const Int8Tile& tile, int quad, int byte) {
  return tile.planes[quad][byte] * widen(tile.scales[byte / kQuad]);
}

float decode(const Mxfp6Tile& tile, int quad, int byte) {
  const auto plane = [&](int i) { return tile.planes[quad / 4 * 3 + i][byte]; };
  const int code =
      quad % 4 < 3 ? plane(quad % 4) : plane(0) >> 6 | plane(1) >> 6 << 2 | plane(2) >> 6 << 4;
  return mxfp6_level(code) * mx_step(tile.exponents[byte / kQuad], kMxfp6FractionBits);
}

float decode(const Int4Tile& tile, int quad, int byte) {
  return kInt4Levels[tile.planes[quad / 2][byte] >> 4 * (quad % 2) & 15] *
         widen(tile.scales[byte / kQuad]);
}

template <class Body>
void with_tile(Format format, Body body) {
  if (format == Format::int8) body(static_cast<Int8Tile*>(nullptr));
  else if (format == Format::mxfp6) body(static_cast<Mxfp6Tile*>(nullptr));
  else body(static_cast<Int4Tile*>(nullptr));
}

// A checkpoint's tensors need not be aligned.
template <class Element>
Element element_at(const PlainMatrix& matrix, size_t output, size_t input) {
  Element element;
  std::memcpy(
      &element,
      static_cast<const char*>(matrix.data) + (output * matrix.inputs + input) * sizeof element,
      sizeof element);
  return element;
}

template <class Element>
bool pack_elements(const Kernels& kernels, const PlainMatrix& matrix, size_t group, Format format,
                   uint8_t* out) {
  const size_t first_output = group * kGroup,
               outputs = std::min<size_t>(kGroup, matrix.outputs - first_output);
  bool sound = true;
  for (size_t first = 0; first < matrix.inputs; first += kBlock) {
    const size_t inputs = std::min<size_t>(kBlock, matrix.inputs - first);
    if (!is_quantized(format)) {
      Element tile[kBlock][kGroup] = {};
      for (size_t o = 0; o < outputs; ++o)
        for (size_t i = 0; i < inputs; ++i) {
          tile[i][o] = element_at<Element>(matrix, first_output + o, first + i);
          sound &= std::isfinite(widen(tile[i][o]));
        }
      std::memcpy(out + first * sizeof tile[0], tile, inputs * sizeof tile[0]);
      continue;
    }
    float weights[kBlock][kGroup] = {}, scales[kGroup];
    int8_t levels[kBlock][kGroup];
    for (size_t o = 0; o < outputs; ++o)
      for (size_t i = 0; i < inputs; ++i)
        weights[i][o] = widen(element_at<Element>(matrix, first_output + o, first + i));
    int faults = 0;
    for (size_t i = 0; i < inputs; ++i) {
      const float scale = matrix.column_scales ? matrix.column_scales[first + i] : 1;
      for (float& weight : weights[i]) faults |= !(std::fabs(weight *= scale) <= kLargestQuantized);
    }
    if (faults) return false;
    kernels.fit_tile(format, weights, levels, scales);
    with_tile(format, [&](auto* type) {
      encode(levels, scales, reinterpret_cast<decltype(type)>(out)[first / kBlock]);
    });
  }
  return sound;
}

}  // namespace

bool pack_group(const Kernels& kernels, const PlainMatrix& matrix, size_t group, Format format,
                uint8_t* out) {
  return with_element(matrix.format, [&](auto element) {
    return pack_elements<decltype(element)>(kernels, matrix, group, format, out);
  });
}

void unpack_row(Format format, const uint8_t* group, int output, int inputs, float* out) {
  if (!is_quantized(format))
    return with_element(format, [&](auto element) {
      const auto* weights = reinterpret_cast<const decltype(element)*>(group);
      for (int i = 0; i < inputs; ++i) out[i] = widen(weights[size_t(i) * kGroup + output]);
    });
  with_tile(format, [&](auto* type) {
    const auto* tiles = reinterpret_cast<const std::remove_pointer_t<decltype(type)>*>(group);
    for (int i = 0; i < inputs; ++i)
      out[i] = decode(tiles[i / kBlock], i % kBlock / kQuad, kQuad * output + i % kQuad);
  });
}

}  // namespace qiln
