// The passes over a whole vocabulary that sampling is made of.
#pragma once

#include "kernels/rowwise.h"

namespace qiln {
namespace {

bool block_peaks(const float* logits, int count, float* peaks) {
  Floats faults = {};
  for (int first = 0; first < count; first += kSampleBlock) {
    Floats peak = splat(-kInfinity);
    for (int i = first; i < min(first + kSampleBlock, count); i += kLanes) {
      const Floats values = load_first(logits + i, count - i, -kInfinity);
      faults = values < kInfinity ? faults : splat(1);
      peak = max(values, peak);
    }
    *peaks++ = largest<float>(peak);
  }
  return largest<float>(faults) == 0;
}

void softmax_weights(const float* logits, int count, float peak, float gain, float* weights) {
  map_row(count, weights, [&](auto read) { return softmax_weight((read(logits) - peak) * gain); });
}

void block_sums_above(const float* weights, int count, float floor, float* sums) {
  for (int first = 0; first < count; first += kSampleBlock) {
    const int size = min(kSampleBlock, count - first);
    *sums++ = sum_over(size, [&](int i) {
      const Floats values = load_first(weights + first + i, size - i);
      return values > floor ? values : Floats{};
    });
  }
}

}  // namespace
}  // namespace qiln
