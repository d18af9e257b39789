// What an adapter does during a step.
#include "runtime/adapter.h"

#include <algorithm>

namespace qiln {

void OwnRows::read(const Kernels& kernels, size_t row, float* out) const {
  kernels.unpack_row(format, nullptr, groups[row / kGroup].data, row % kGroup, columns, out);
}

void Lora::apply(const Kernels& kernels, size_t group, const float* x, size_t x_stride,
                 const float* hidden, int rows, float* totals, size_t stride) const {
  if (group >= groups) return;
  if (own && own->groups[group].mask) {
    const auto [mask, data] = own->groups[group];
    constexpr int kRows = 16;
    alignas(64) float products[kRows * kGroup];
    for (int first = 0; first < rows; first += kRows) {
      const int count = std::min(kRows, rows - first);
      kernels.float_product(own->format, {data, own->columns, x + first * x_stride, x_stride, count,
                                          products, kGroup, false});
      for (int row = 0; row < count; ++row)
        for (int i = 0; i < kGroup; ++i)
          if (mask >> i & 1) totals[(first + row) * stride + i] = products[row * kGroup + i];
    }
  }
  expand(kernels, group, hidden, rows, totals, stride);
}

void Lora::expand(const Kernels& kernels, size_t group, const float* hidden, int rows,
                  float* totals, size_t stride) const {
  const uint8_t* factor = b_group(group);
  if (rank)
    kernels.float_product(
        format, {factor, rank, hidden, round_up(rank, kRankStep), rows, totals, stride, true});
  if (!has_gains && !has_offsets) return;
  const float* __restrict gains = reinterpret_cast<const float*>(factor + factor_bytes());
  const float* __restrict offsets = has_gains ? gains + kGroup : gains;
  for (int row = 0; row < rows; ++row) {
    float* __restrict out = totals + row * stride;
    if (has_gains)
      for (int i = 0; i < kGroup; ++i) out[i] *= gains[i];
    if (has_offsets)
      for (int i = 0; i < kGroup; ++i) out[i] += offsets[i];
  }
}

void Adapter::add_to_embedding(const Kernels& kernels, int site, int token, float* out) const {
  const Lora& lora = loras_[site];
  if (!lora.active) return;
  if (lora.own && lora.own->has(token)) lora.own->read(kernels, token, out);
  float hidden[kMaxRank];
  kernels.unpack_row(lora.format, nullptr,
                     lora.a + token / kGroup * group_bytes(lora.format, lora.rank), token % kGroup,
                     lora.rank, hidden);
  for (int r = 0; r < lora.rank; ++r) hidden[r] *= lora.scales[r];
  for (size_t group = 0; group < lora.groups; ++group)
    lora.expand(kernels, group, hidden, 1, out + group * kGroup, 0);
}

NormWeights Adapter::norm(int site, NormWeights base) const {
  if (const auto found = norms_.find(site); found != norms_.end()) {
    if (!found->second.gain.empty()) base.gain = found->second.gain.data();
    if (!found->second.bias.empty()) base.bias = found->second.bias.data();
  }
  return base;
}

}  // namespace qiln
