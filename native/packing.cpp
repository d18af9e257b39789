#include "packing.h"

#include <algorithm>
#include <cmath>

#include "runtime/check.h"
#include "scalar.h"

namespace qiln {
namespace {

constexpr float kLargestQuantized = 3e6f;  // keeps every float16 scale finite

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
    float weights[kBlock][kGroup] = {};
    for (size_t o = 0; o < outputs; ++o)
      for (size_t i = 0; i < inputs; ++i)
        weights[i][o] = widen(element_at<Element>(matrix, first_output + o, first + i));
    int faults = 0;
    for (size_t i = 0; i < inputs; ++i) {
      const float scale = matrix.column_scales ? matrix.column_scales[first + i] : 1;
      for (float& weight : weights[i]) faults |= !(std::fabs(weight *= scale) <= kLargestQuantized);
    }
    if (faults) return false;
    kernels.pack_tile(format, weights, out + group_bytes(format, first));
  }
  return sound;
}

}  // namespace

bool pack_group(const Kernels& kernels, const PlainMatrix& matrix, size_t group, Format format,
                uint8_t* out) {
  require(!is_from_checkpoint(format), "that format only holds weights that are quantised already");
  return with_element(matrix.format, [&](auto element) {
    return pack_elements<decltype(element)>(kernels, matrix, group, format, out);
  });
}

}  // namespace qiln
