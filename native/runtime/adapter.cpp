#include "runtime/adapter.h"

#include <algorithm>
#include <cmath>

#include "runtime/check.h"
#include "scalar.h"

namespace qiln {
namespace {

constexpr int kMaxRank = 4096;

// Both matrices are stored as [steps of ranks][runs of columns][rank in its step][column in its
// run].
struct Layout {
  size_t ranks, columns, step, run;

  size_t size() const { return round_up(ranks, step) * round_up(columns, run); }
  size_t offset(size_t rank, size_t first_column) const {
    return (rank / step * round_up(columns, run) + first_column) * step + rank % step * run;
  }
};

Layout a_layout(const Site& site, size_t rank) {
  return site.embedding ? Layout{rank, size_t(site.inputs), rank, kGroup}
                        : Layout{rank, size_t(site.inputs), kRankStep, kSumLanes};
}

Layout b_layout(const Site& site, size_t rank) {
  return {rank, size_t(site.outputs), rank, kGroup};
}

void narrow_to(float value, float& to) { to = value; }
void narrow_to(float value, Half& to) { to = to_half(value); }
void narrow_to(float value, BFloat& to) {
  to.bits = reinterpret<uint32_t>(value) >> 16;
}  // it was one
void narrow_to(float value, int8_t& to) { to = int((value + 0x1.8p23f) - 0x1.8p23f); }

// Stores one rank's values, and returns the scale that was taken out of them.
float store_rank(const std::vector<float>& values, const Layout& layout, size_t rank, Format format,
                 bool rescale, uint8_t* out) {
  uint32_t peak_bits = 0;
  for (float value : values)
    peak_bits = std::max(peak_bits, reinterpret<uint32_t>(value) & 0x7fffffff);
  const float peak = std::max(reinterpret<float>(peak_bits), 1e-15f),
              inverse = rescale ? 127 / peak : 1;
  require(std::isfinite(peak), "the adapter holds NaN or infinite weights");
  with_element(format, [&](auto element) {
    for (size_t first = 0; first < layout.columns; first += layout.run) {
      auto* run = reinterpret_cast<decltype(element)*>(out) + layout.offset(rank, first);
      for (size_t i = 0; i < std::min(layout.run, layout.columns - first); ++i)
        narrow_to(values[first + i] * inverse, run[i]);
    }
  });
  return rescale ? peak / 127 : 1;
}

std::vector<float> read_floats(const void* data, Format format, size_t first, size_t stride,
                               size_t count) {
  std::vector<float> values(count);
  with_element(format, [&](auto element) {
    for (size_t i = 0; i < count; ++i) {
      std::memcpy(&element, static_cast<const char*>(data) + (first + i * stride) * sizeof element,
                  sizeof element);
      values[i] = widen(element);
    }
  });
  return values;
}

}  // namespace

Adapter::Adapter(std::shared_ptr<const Program> program, std::vector<PlainLora> plain,
                 std::optional<Format> narrow)
    : program_(std::move(program)), loras_(program_->sites.size()) {
  require(!narrow || narrow == Format::float16 || narrow == Format::int8,
          "adapters narrow to float16 or int8");
  size_t a_bytes = 0, b_bytes = 0;
  for (const PlainLora& given : plain) {
    require(size_t(given.site) < loras_.size() && program_->sites[given.site].inputs > 0 &&
                loras_[given.site].rank == 0,
            "an adapter site is unknown, or comes twice");
    require(within(given.rank, 1, kMaxRank) && !is_quantized(given.format),
            "a rank must be from 1 to 4096");
    const Site& site = program_->sites[given.site];
    const size_t column = given.rank * element_bytes(given.format);
    require(given.a_bytes == column * site.inputs && given.b_bytes == column * site.outputs,
            "the adapter's shapes do not fit the model");
    Lora& lora = loras_[given.site];
    const bool narrows =
        narrow && !site.embedding && element_bytes(*narrow) < element_bytes(given.format);
    lora.rank = given.rank, lora.format = narrows ? *narrow : given.format;
    a_bytes += a_layout(site, lora.rank).size() * element_bytes(lora.format);
    b_bytes += b_layout(site, lora.rank).size() * element_bytes(lora.format);
  }
  // In the order of their use, so that prefetching past the end of one begins the next.
  std::sort(plain.begin(), plain.end(),
            [](const PlainLora& a, const PlainLora& b) { return a.site < b.site; });
  uint8_t *a = memory_.reserve<uint8_t>(a_bytes + b_bytes), *b = a + a_bytes;
  for (const PlainLora& given : plain) {
    const Site& site = program_->sites[given.site];
    Lora& lora = loras_[given.site];
    const Layout first = a_layout(site, lora.rank), second = b_layout(site, lora.rank);
    const bool rescale = lora.format != given.format;
    lora.scales.resize(round_up(lora.rank, kRankStep));
    for (size_t r = 0; r < first.ranks; ++r)
      lora.scales[r] =
          given.scale *
          store_rank(read_floats(given.a, given.format, r * first.columns, 1, first.columns), first,
                     r, lora.format, rescale, a) *
          store_rank(read_floats(given.b, given.format, r, first.ranks, second.columns), second, r,
                     lora.format, rescale, b);
    lora.a = std::exchange(a, a + first.size() * element_bytes(lora.format));
    lora.b = std::exchange(b, b + second.size() * element_bytes(lora.format));
  }
}

void Adapter::add_to_embedding(const Kernels& kernels, int site, int token, float* out) const {
  const Lora& lora = loras_[site];
  if (lora.rank == 0) return;
  float hidden[kMaxRank];
  kernels.unpack_row(lora.format, lora.a + token / kGroup * group_bytes(lora.format, lora.rank),
                     token % kGroup, lora.rank, hidden);
  for (int r = 0; r < lora.rank; ++r) hidden[r] *= lora.scales[r];
  for (size_t group = 0; group < steps_in(program_->sites[site].outputs, kGroup); ++group)
    kernels.float_product(
        lora.format, {lora.b_group(group), lora.rank, hidden, 0, 1, out + group * kGroup, 0, true});
}

}  // namespace qiln
