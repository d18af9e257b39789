// From plain matrices to the rotated formats, and the arithmetic that calibration needs for that.
// All of it gives the same bits on every machine, as a BLAS would not.
#pragma once

#include <vector>

#include "packing.h"

namespace qiln {

// Packs the matrices that read one input.
class RotatedPacker {
 public:
  // Columns are multiplied by `gains` before they are rotated. `directions`, which may be empty, is
  // [rank][inputs padded to whole blocks]. With it, rounding seeks to lessen the squared error of a
  // row plus the squares of that error's products with the directions.
  RotatedPacker(const Kernels& kernels, std::vector<float> gains, std::vector<float> directions);

  size_t inputs() const { return gains_.size(); }
  // As pack_group. The matrix has no column scales of its own.
  bool pack(const PlainMatrix& matrix, size_t group, Format format, uint8_t* out) const;

 private:
  const Kernels& kernels_;
  std::vector<float> gains_, directions_, steering_, within_;
  size_t size_, rank_;
};

// out[a's outputs][groups * kGroup] = a times the transpose of b, which is packed as float32.
// Adds the sum of squares of each of a's columns to `squares`.
void multiply_plain(const Kernels& kernels, const PlainMatrix& a, const float* b, size_t groups,
                    float* out, float* squares);

// Makes rows orthonormal, in order. One that depends on those before it becomes zero.
void orthonormalize(float* rows, size_t count, size_t width);

}  // namespace qiln
