// The orthogonal transform that makes weights and activations Gaussian, for any width.
//
// Rows are padded with zeros to whole blocks. If that length is a power of two, the transform is
// random signs and a Hadamard transform. Otherwise that is done to the longest such run at the
// front, then to the one at the back, and then the row's halves are replaced by their sum and their
// difference. So every column meets every other, at no more than twice the cost.
#pragma once

#include <utility>

#include "kernels/rotated/layout.h"
#include "vector/vector.h"

namespace qiln {
namespace {

// The top bit of a multiple of the square: a sequence without a period that a row could match.
QILN_INLINE Floats with_random_signs(Floats values, uint32_t first) {
  const Words index = (Words)lane_numbers() + first;
  return (Floats)((Words)values ^ (index * index * 0x9e3779b1u & 0x80000000u));
}

template <int kDistance, int... kLane>
QILN_INLINE Floats lane_butterflies(Floats x, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kDistance == kLanes) {
    return x;
  } else {
    const Words signs = {(kLane & kDistance ? 0x80000000u : 0)...};
    return lane_butterflies<2 * kDistance>(
        Floats{x[kLane ^ kDistance]...} + (Floats)((Words)x ^ signs), lanes);
  }
}

// The stages from `distance` up that kCount vectors can take in registers.
template <int kCount, class Prepare>
QILN_INLINE void butterflies(float* x, int size, int distance, Prepare prepare) {
  for (int run = 0; run < size; run += kCount * distance)
    for (int at = run; at < run + distance; at += kLanes) {
      Floats v[kCount];
      QILN_UNROLL
      for (int i = 0; i < kCount; ++i) v[i] = prepare(load(x + at + i * distance));
      QILN_UNROLL
      for (int step = 1; step < kCount; step *= 2) {
        QILN_UNROLL
        for (int i = 0; i < kCount; ++i)
          if (!(i & step)) {
            const Floats a = v[i], b = v[i + step];
            v[i] = a + b, v[i + step] = a - b;
          }
      }
      QILN_UNROLL
      for (int i = 0; i < kCount; ++i) store(x + at + i * distance, v[i]);
    }
}

// Distances ascend from 1 at every vector width, so the bits are the same.
void hadamard(float* x, int size) {
  const float gain = 1 / __builtin_sqrtf(size);
  butterflies<kBlockVectors>(x, size, kLanes, [&](Floats v) {
    return lane_butterflies<1>(v * gain, std::make_integer_sequence<int, kLanes>{});
  });
  const auto same = [](Floats v) { return v; };
  int distance = kBlock;
  for (; 8 * distance <= size; distance *= 8) butterflies<8>(x, size, distance, same);
  if (4 * distance == size) butterflies<4>(x, size, distance, same);
  if (2 * distance == size) butterflies<2>(x, size, distance, same);
}

void flip_signs(float* x, int size, uint32_t first) {
  for (int i = 0; i < size; i += kLanes) store(x + i, with_random_signs(load(x + i), first + i));
}

void mix_halves(float* x, int size) {
  butterflies<2>(x, size, size / 2, [](Floats v) { return v * 0.70710678f; });
}

QILN_INLINE int longest_run(int size) { return 1 << (31 - __builtin_clz(size)); }

// `out` is padded to whole blocks, and may be `x`.
void rotate_row(const float* x, const float* column_scales, int width, float* out) {
  const int size = round_up(width, kBlock), run = longest_run(size);
  for (int i = 0; i < size; i += kLanes) {
    const Floats scaled = load_first(x + i, width - i) * load_first(column_scales + i, width - i);
    store(out + i, with_random_signs(scaled, i));
  }
  hadamard(out, run);
  if (run == size) return;
  flip_signs(out + size - run, run, size);
  hadamard(out + size - run, run);
  mix_halves(out, size);
}

void rotate_back(float* x, int size) {
  const int run = longest_run(size);
  if (run < size) {
    mix_halves(x, size);
    hadamard(x + size - run, run);
    flip_signs(x + size - run, run, size);
  }
  hadamard(x, run);
  flip_signs(x, size, 0);
}

}  // namespace
}  // namespace qiln
