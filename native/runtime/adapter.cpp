#include "runtime/adapter.h"

#include <algorithm>
#include <cstring>

#include "packing.h"
#include "runtime/check.h"

namespace qiln {
namespace {

constexpr int kMaxRank = 4096;

size_t a_bytes(const Site& site, const PlainLora& lora) {
  if (site.embedding) return steps_in(site.inputs, kGroup) * group_bytes(lora.format, lora.rank);
  return round_up(lora.rank, kRankStep) * round_up(site.inputs, kSumLanes) * float_bytes(lora.format);
}

size_t b_bytes(const Site& site, const PlainLora& lora) {
  return steps_in(site.outputs, kGroup) * group_bytes(lora.format, lora.rank);
}

// Copies runs of `run` columns from each row of a, and puts `rows` rows' runs side by side.
void interleave(const PlainLora& lora, size_t inputs, size_t run, size_t rows, uint8_t* to) {
  const size_t size = float_bytes(lora.format), runs = steps_in(inputs, run);
  for (size_t r = 0; r < size_t(lora.rank); ++r)
    for (size_t i = 0; i < runs; ++i)
      std::memcpy(to + ((r / rows * runs + i) * rows + r % rows) * run * size,
                  static_cast<const uint8_t*>(lora.a) + (r * inputs + i * run) * size,
                  std::min(run, inputs - i * run) * size);
}

}  // namespace

Adapter::Adapter(const Kernels& kernels, std::shared_ptr<const Program> program, const std::vector<PlainLora>& plain)
    : program_(std::move(program)), loras_(program_->sites.size()) {
  size_t total = 0;
  for (const PlainLora& lora : plain) {
    require(size_t(lora.site) < loras_.size() && program_->sites[lora.site].inputs > 0, "no such adapter site");
    require(within(lora.rank, 1, kMaxRank) && !is_quantized(lora.format), "a rank must be from 1 to 4096");
    const Site& site = program_->sites[lora.site];
    const size_t column = lora.rank * float_bytes(lora.format);
    require(lora.a_bytes == column * site.inputs && lora.b_bytes == column * site.outputs,
            "the adapter's shapes do not fit the model");
    total += a_bytes(site, lora) + b_bytes(site, lora);
  }
  uint8_t* next = memory_.reserve<uint8_t>(total);
  for (const PlainLora& lora : plain) {
    const Site& site = program_->sites[lora.site];
    uint8_t *a = next, *b = a + a_bytes(site, lora);
    next = b + b_bytes(site, lora);
    if (site.embedding) interleave(lora, site.inputs, kGroup, lora.rank, a);
    else interleave(lora, site.inputs, kSumLanes, kRankStep, a);
    const PlainMatrix matrix{lora.b, lora.format, size_t(site.outputs), size_t(lora.rank), nullptr};
    for (size_t group = 0; group < steps_in(site.outputs, kGroup); ++group)
      require(pack_group(kernels, matrix, group, lora.format, b + group * group_bytes(lora.format, lora.rank)),
              "the adapter holds NaN or infinite weights");
    loras_[lora.site] = {lora.rank, lora.scale, lora.format, a, b};
  }
}

void Adapter::add_to_embedding(const Kernels& kernels, int site, int token, float* out) const {
  const Lora& lora = loras_[site];
  if (lora.rank == 0) return;
  float hidden[kMaxRank];
  unpack_row(lora.format, lora.a + token / kGroup * group_bytes(lora.format, lora.rank), token % kGroup, lora.rank, hidden);
  for (int r = 0; r < lora.rank; ++r) hidden[r] *= lora.scale;
  for (size_t group = 0; group < steps_in(program_->sites[site].outputs, kGroup); ++group)
    kernels.float_product(lora.format, {lora.b_group(group), lora.rank, hidden, 0, 1, out + group * kGroup, 0, true});
}

}  // namespace qiln
