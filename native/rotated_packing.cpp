#include "rotated_packing.h"

#include <algorithm>
#include <cmath>

#include "runtime/check.h"
#include "scalar.h"

namespace qiln {
namespace {

constexpr float kLargestWeight = 3e6f;  // as in the block formats

// A checkpoint's tensors need not be aligned.
void widen_run(const PlainMatrix& matrix, size_t output, size_t first, size_t count, float* out) {
  with_element(matrix.format, [&](auto element) {
    const char* from =
        static_cast<const char*>(matrix.data) + (output * matrix.inputs + first) * sizeof element;
    for (size_t i = 0; i < count; ++i) {
      std::memcpy(&element, from + i * sizeof element, sizeof element);
      out[i] = widen(element);
    }
  });
}

// In partial sums, which the compiler may vectorise without changing the order.
double dot(const double* a, const double* b, size_t count) {
  double partials[8] = {};
  size_t i = 0;
  for (; i + 8 <= count; i += 8)
    for (size_t s = 0; s < 8; ++s) partials[s] += a[i + s] * b[i + s];
  for (; i < count; ++i) partials[0] += a[i] * b[i];
  for (size_t s = 1; s < 8; ++s) partials[0] += partials[s];
  return partials[0];
}

}  // namespace

// This is GPTQ's rounding for the Hessian I + U'U, where U is the directions. With s = U e over the
// inputs so far, the best error at input j is -u_j' (I + sum over i >= j of u_i u_i')^-1 s. Going
// backwards, each inverse follows from the last by Sherman and Morrison's formula, so nothing as
// large as the Hessian is ever made.
RotatedPacker::RotatedPacker(const Kernels& kernels, std::vector<float> gains,
                             std::vector<float> directions)
    : kernels_(kernels),
      gains_(std::move(gains)),
      directions_(std::move(directions)),
      size_(round_up(gains_.size(), kBlock)),
      rank_(size_ ? directions_.size() / size_ : 0) {
  require(within<size_t>(size_, 1, kMaxRotatedInputs), "a matrix is too wide for a rotated format");
  require(directions_.size() == rank_ * size_ && rank_ <= kMaxCompensationRank,
          "the directions do not fit their matrix");
  const auto modest = [](float value) { return std::fabs(value) <= 1e6f; };
  require(std::all_of(gains_.begin(), gains_.end(), modest) &&
              std::all_of(directions_.begin(), directions_.end(), modest),
          "a gain or a direction is out of range");
  if (rank_ == 0) return;
  steering_.resize(size_ * rank_), within_.resize(size_ * kBlock);
  std::vector<double> inverse(rank_ * rank_), block(kBlock * rank_), pull(rank_);
  for (size_t k = 0; k < rank_; ++k) inverse[k * rank_ + k] = 1;
  for (size_t j = size_; j-- > 0;) {
    const size_t i = j % kBlock;
    for (size_t at = 0; i == kBlock - 1 && at < block.size(); ++at)
      block[at % kBlock * rank_ + at / kBlock] =
          directions_[at / kBlock * size_ + j - i + at % kBlock];
    const double* u = &block[i * rank_];
    for (size_t k = 0; k < rank_; ++k) pull[k] = dot(&inverse[k * rank_], u, rank_);
    const double share = -1 / (1 + dot(pull.data(), u, rank_));
    for (size_t k = 0; k < rank_; ++k) {
      const double factor = share * pull[k];
      steering_[j * rank_ + k] = factor;
      for (size_t l = 0; l < rank_; ++l) inverse[k * rank_ + l] += factor * pull[l];
    }
    for (size_t before = 0; before < i; ++before)
      within_[j * kBlock + before] = share * dot(pull.data(), &block[before * rank_], rank_);
  }
}

bool RotatedPacker::pack(const PlainMatrix& matrix, size_t group, Format format,
                         uint8_t* out) const {
  constexpr size_t kRows = 16;  // are transposed together: they fill a cache line
  const size_t stride = size_ + kRows;
  std::vector<float> rows(kRows * stride), weights(size_ * kGroup);
  for (size_t first = 0; first < kGroup && group * kGroup + first < matrix.outputs;
       first += kRows) {
    const size_t count = std::min(kRows, matrix.outputs - group * kGroup - first);
    for (size_t o = 0; o < count; ++o) {
      float* row = &rows[o * stride];
      widen_run(matrix, group * kGroup + first + o, 0, inputs(), row);
      int faults = 0;
      for (size_t i = 0; i < inputs(); ++i) faults |= !(std::fabs(row[i]) <= kLargestWeight);
      if (faults) return false;
      kernels_.rotate_row(row, gains_.data(), inputs(), row);
    }
    for (size_t i = 0; i < size_; ++i)
      for (size_t o = 0; o < count; ++o) weights[i * kGroup + first + o] = rows[o * stride + i];
  }
  kernels_.round_rotated(format, reinterpret_cast<const float(*)[kGroup]>(weights.data()), size_,
                         {int(rank_), directions_.data(), steering_.data(), within_.data()}, out);
  return true;
}

void multiply_plain(const Kernels& kernels, const PlainMatrix& a, const float* b, size_t groups,
                    float* out, float* squares) {
  constexpr size_t kRows = 96, kInputs = 256, kStride = kInputs + 16;  // for the caches
  std::vector<float> part(kRows * kStride), totals(groups * kRows * kGroup);
  for (size_t row = 0; row < a.outputs; row += kRows) {
    const size_t rows = std::min(kRows, a.outputs - row);
    for (size_t first = 0; first < a.inputs; first += kInputs) {
      const size_t inputs = std::min(kInputs, a.inputs - first);
      for (size_t r = 0; r < rows; ++r) {
        float* values = &part[r * kStride];
        widen_run(a, row + r, first, inputs, values);
        for (size_t i = 0; i < inputs; ++i) squares[first + i] += values[i] * values[i];
      }
      for (size_t group = 0; group < groups; ++group)
        kernels.float_product(
            Format::float32,
            {b + (group * a.inputs + first) * kGroup, int(inputs), part.data(), kStride, int(rows),
             &totals[group * kRows * kGroup], kGroup, first > 0});
    }
    for (size_t r = 0; r < rows; ++r)
      for (size_t group = 0; group < groups; ++group)
        std::copy_n(&totals[(group * kRows + r) * kGroup], kGroup,
                    out + ((row + r) * groups + group) * kGroup);
  }
}

void orthonormalize(float* rows, size_t count, size_t width) {
  std::vector<double> basis(rows, rows + count * width);
  for (size_t r = 0; r < count; ++r) {
    double* row = &basis[r * width];
    const double whole = dot(row, row, width);
    for (const double* other = basis.data(); other < row; other += width) {
      const double along = dot(row, other, width);
      for (size_t i = 0; i < width; ++i) row[i] -= along * other[i];
    }
    const double left = dot(row, row, width), gain = left > 1e-12 * whole ? 1 / std::sqrt(left) : 0;
    for (size_t i = 0; i < width; ++i) row[i] *= gain;
  }
  std::copy(basis.begin(), basis.end(), rows);
}

}  // namespace qiln
