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
class RandomSigns {
 public:
  QILN_INLINE explicit RandomSigns(uint32_t first) {
    const Words index = (Words)lane_numbers() + first;
    squares_ = index * index * kFactor, steps_ = (2 * index + kLanes) * (kLanes * kFactor);
  }

  // Each call takes the next kLanes signs.
  QILN_INLINE Floats operator()(Floats values) {
    const Words signs = squares_ & 0x80000000u;
    squares_ += steps_, steps_ += 2 * kLanes * kLanes * kFactor;
    return (Floats)((Words)values ^ signs);
  }

 private:
  static constexpr uint32_t kFactor = 0x9e3779b1;
  Words squares_, steps_;
};

template <int kDistance, int... kLane>
QILN_INLINE Floats lane_butterflies(Floats x, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kDistance == kLanes) {
    return x;
  } else {
    const Floats signs = {(kLane & kDistance ? -1.0f : 1.0f)...}, other = {x[kLane ^ kDistance]...};
    // The product is exact, so both give the same bits. The narrowest set may have to emulate fma.
    return lane_butterflies<2 * kDistance>(kLanes > 4 ? fma(x, signs, other) : x * signs + other,
                                           lanes);
  }
}

// The stages from `distance` up that kCount vectors can take in registers. read(i) gives x[i] on.
template <int kCount, class Read>
QILN_INLINE void butterflies(float* x, int size, int distance, Read read) {
  for (int run = 0; run < size; run += kCount * distance)
    for (int at = run; at < run + distance; at += kLanes) {
      Floats v[kCount];
      QILN_UNROLL
      for (int i = 0; i < kCount; ++i) v[i] = read(at + i * distance);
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

void wide_butterflies(float* x, int size, int distance) {
  const auto read = [x](int i) { return load(x + i); };
  for (; 8 * distance <= size; distance *= 8) butterflies<8>(x, size, distance, read);
  if (4 * distance == size) butterflies<4>(x, size, distance, read);
  if (2 * distance == size) butterflies<2>(x, size, distance, read);
}

// Of what `read` gives, which is asked once for each vector, in order. Distances ascend from 1 at
// every vector width, so the bits are the same.
template <class Read>
QILN_INLINE void hadamard(float* x, int size, Read read) {
  const float gain = 1 / __builtin_sqrtf(size);
  const auto within_lanes = [&](int i) QILN_INLINE_LAMBDA {
    return lane_butterflies<1>(read(i) * gain, std::make_integer_sequence<int, kLanes>{});
  };
  const bool is_long = size >= 8 * kLanes;
  // AVX-512 has the registers to take one more stage, where that saves a pass.
  if (kLanes == 16 && size >= 16 * kLanes && __builtin_ctz(size / kLanes) % 3 == 1) {
    butterflies<16>(x, size, kLanes, within_lanes);
    return wide_butterflies(x, size, 16 * kLanes);
  }
  if (is_long) butterflies<8>(x, size, kLanes, within_lanes);
  else butterflies<1>(x, size, kLanes, within_lanes);
  wide_butterflies(x, size, is_long ? 8 * kLanes : kLanes);
}

void mix_halves(float* x, int size) {
  butterflies<2>(x, size, size / 2, [x](int i) { return load(x + i) * 0.70710678f; });
}

QILN_INLINE int longest_run(int size) { return 1 << (31 - __builtin_clz(size)); }

// `out` is padded to whole blocks, and may be `x`.
void rotate_row(const float* x, const float* column_scales, int width, float* out) {
  constexpr size_t kAhead = 2048;  // the rows of a long input have left the nearest caches
  const int size = round_up(width, kBlock), run = longest_run(size);
  if (width < size) {
    for (int i = 0; i < size; i += kLanes)
      store(out + i, load_first(x + i, width - i) * load_first(column_scales + i, width - i));
    x = out, column_scales = nullptr;
  }
  RandomSigns signs(0);
  const auto read = [&](int i) QILN_INLINE_LAMBDA {
    prefetch(reinterpret_cast<uintptr_t>(x + i) + kAhead, 1);
    return signs(column_scales ? load(x + i) * load(column_scales + i) : load(x + i));
  };
  hadamard(out, run, read);
  if (run == size) return;
  for (int i = run; i < size; i += kLanes) store(out + i, read(i));
  float* back = out + size - run;
  signs = RandomSigns(size);
  hadamard(back, run, [&](int i) QILN_INLINE_LAMBDA { return signs(load(back + i)); });
  mix_halves(out, size);
}

// Undoes signs that begin at `first`, and a Hadamard transform of the first `run` values.
void turn_back(float* x, int run, int size, uint32_t first) {
  hadamard(x, run, [x](int i) { return load(x + i); });
  RandomSigns signs(first);
  for (int i = 0; i < size; i += kLanes) store(x + i, signs(load(x + i)));
}

void rotate_back(float* x, int size) {
  const int run = longest_run(size);
  if (run < size) mix_halves(x, size), turn_back(x + size - run, run, run, size);
  turn_back(x, run, size, 0);
}

}  // namespace
}  // namespace qiln
