// Checks an adapter against its model, and lays it out.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/dispatch.h"
#include "runtime/adapter.h"
#include "runtime/check.h"
#include "scalar.h"

namespace qiln {
namespace {

constexpr float kLargestHalf = 65504;

// Both matrices are stored as [steps of ranks][runs of columns][rank in its step][column in its
// run].
struct Layout {
  size_t ranks, columns, step, run;
  size_t gap = 0;  // elements left free after each run, where there is only one step

  size_t size() const { return ranks ? round_up(ranks, step) * round_up(columns, run) : 0; }
  size_t offset(size_t rank, size_t first_column) const {
    return (rank / step * round_up(columns, run) + first_column) * step + rank % step * run +
           first_column / run * gap;
  }
};

// A site's sizes under the adapter.
struct Shape {
  size_t inputs, outputs;
  bool embedding;

  Shape(const Site& site, int size)
      : inputs(size && site.embedding ? size : site.inputs),
        outputs(size && !site.embedding ? size : site.outputs),
        embedding(site.embedding) {}
  size_t rows() const { return embedding ? inputs : outputs; }
  size_t columns() const { return embedding ? outputs : inputs; }
};

Layout a_layout(const Shape& shape, size_t rank) {
  return shape.embedding ? Layout{rank, shape.inputs, rank, kGroup}
                         : Layout{rank, shape.inputs, kRankStep, kSumLanes};
}

Layout b_layout(const Shape& shape, const Lora& lora) {
  const size_t rank = lora.rank, vectors = lora.b_group_bytes() - lora.factor_bytes();
  return {rank, shape.outputs, rank, kGroup, vectors / element_bytes(lora.format)};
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

bool is_float(Format format) {
  return format == Format::float32 || format == Format::float16 || format == Format::bfloat16;
}

void check_shapes(const PlainLora& given, const Shape& shape) {
  require(within(given.rank, 0, kMaxRank) && is_float(given.format) && is_float(given.rows.format),
          "a rank must be at most 4096, and weights must be floats");
  const size_t column = given.rank * element_bytes(given.format),
               row = shape.columns() * element_bytes(given.rows.format);
  bool fits = given.a_bytes == column * shape.inputs && given.b_bytes == column * shape.outputs &&
              given.rows.bytes == row * given.rows.indices.size() && given.gain.empty();
  for (const std::vector<float>* vector : {&given.magnitudes, &given.bias, &given.added_bias})
    fits &= vector->empty() || vector->size() == shape.outputs;
  for (int index : given.rows.indices) fits &= size_t(index) < shape.rows();
  require(fits, "the adapter's shapes do not fit the model");
}

std::shared_ptr<const OwnRows> store_rows(const PlainRows& given, const Shape& shape, bool narrow) {
  const size_t columns = shape.columns();
  const auto read = [&](size_t row) {
    return read_floats(given.values, given.format, row * columns, 1, columns);
  };
  narrow &= given.format == Format::float32;
  for (size_t row = 0; narrow && row < given.indices.size(); ++row)
    for (float value : read(row)) narrow &= std::fabs(value) <= kLargestHalf;
  auto own = std::make_shared<OwnRows>();
  own->format = narrow ? Format::float16 : given.format, own->columns = columns;
  own->groups.resize(steps_in(shape.rows(), kGroup));
  size_t used = 0;
  for (int index : given.indices) {
    uint32_t& mask = own->groups[index / kGroup].mask;
    used += !mask, mask |= 1u << index % kGroup;
  }
  const size_t bytes = group_bytes(own->format, columns);
  uint8_t* next = own->memory.reserve<uint8_t>(used * bytes);
  for (OwnRows::Group& group : own->groups)
    if (group.mask) group.data = std::exchange(next, next + bytes);
  // The padding is zero, and counts as the adapter's: the base product is then not needed.
  if (own->groups.back().mask && shape.rows() % kGroup)
    own->groups.back().mask |= UINT32_MAX << shape.rows() % kGroup;
  with_element(own->format, [&](auto element) {
    for (size_t row = 0; row < given.indices.size(); ++row) {
      const int index = given.indices[row];
      auto* to = reinterpret_cast<decltype(element)*>(own->groups[index / kGroup].data);
      const std::vector<float> values = read(row);
      for (size_t i = 0; i < columns; ++i) narrow_to(values[i], to[i * kGroup + index % kGroup]);
    }
  });
  return own;
}

// For each output, the sum of squares of its weights in W + scale * B A.
std::vector<double> merged_squares(const Matrix& base, const OwnRows* own, const PlainLora& given,
                                   const Shape& shape) {
  const Kernels& kernels = *usable_kernels().front();  // all give the same bits
  const size_t rank = given.rank, columns = shape.columns(), stride = round_up(columns, kGroup);
  // One factor has a value for each rank and row, and the other for each rank and column.
  const auto from_a = [&](size_t i) {
    return read_floats(given.a, given.format, i, shape.inputs, rank);
  };
  const auto from_b = [&](size_t i) {
    return read_floats(given.b, given.format, i * rank, 1, rank);
  };
  Memory right_memory, merged_memory;
  float* right = right_memory.reserve<float>(rank * stride);
  for (size_t column = 0; column < columns; ++column) {
    const std::vector<float> values = shape.embedding ? from_b(column) : from_a(column);
    for (size_t r = 0; r < rank; ++r)
      right[(column / kGroup * rank + r) * kGroup + column % kGroup] = given.scale * values[r];
  }
  float* merged = merged_memory.reserve<float>(kGroup * stride);
  std::vector<float> left(kGroup * rank);
  std::vector<double> squares(shape.outputs);
  for (size_t first = 0; first < shape.rows(); first += kGroup) {
    const int count = std::min<size_t>(kGroup, shape.rows() - first);
    for (int i = 0; i < count; ++i) {
      const size_t row = first + i;
      if (own && own->has(row)) own->read(kernels, row, merged + i * stride);
      else base.read_row(kernels, row, merged + i * stride);
      std::copy_n((shape.embedding ? from_a(row) : from_b(row)).data(), rank, &left[i * rank]);
    }
    for (size_t column = 0; rank && column < columns; column += kGroup)
      kernels.float_product(Format::float32, {right + column * rank, int(rank), left.data(), rank,
                                              count, merged + column, stride, true});
    for (size_t column = 0; column < columns; ++column)
      for (int i = 0; i < count; ++i) {
        const double value = merged[i * stride + column];
        squares[shape.embedding ? column : first + i] += value * value;
      }
  }
  return squares;
}

// Writes the gains and offsets that follow each group of B.
void store_vectors(const Lora& lora, const PlainLora& given, const Site& site, const Matrix& base,
                   uint8_t* b) {
  const Shape shape(site, given.size);
  std::vector<double> squares;
  if (lora.has_gains) squares = merged_squares(base, lora.own.get(), given, shape);
  for (size_t i = 0; i < shape.outputs; ++i) {
    uint8_t* end = b + i / kGroup * lora.b_group_bytes() + lora.factor_bytes();
    float* to = reinterpret_cast<float*>(end) + i % kGroup;
    const float gain = lora.has_gains ? given.magnitudes[i] / std::sqrt(squares[i]) : 1;
    require(std::isfinite(gain), "DoRA divides by the norm of an output whose weights are all 0");
    if (lora.has_gains) *to = gain, to += kGroup;
    if (!lora.has_offsets) continue;
    // The base product comes with the base bias in it; the adapter's own rows do not.
    const float old = i < site.bias.size() ? site.bias[i] : 0;
    const bool is_own = lora.own && !shape.embedding && lora.own->has(i);
    *to = (given.bias.empty() ? old : given.bias[i]) - (is_own ? 0 : gain * old) +
          (given.added_bias.empty() ? 0 : given.added_bias[i]);
  }
}

// The site whose product is the step's result, or -1.
int last_site(const Program& program) {
  for (auto stage = program.stages.rbegin(); stage != program.stages.rend(); ++stage)
    for (size_t i = 0; stage->project && i < stage->project->branches.size(); ++i) {
      const Branch& branch = stage->project->branches[i];
      if (branch.out == program.result) return branch.kind ? -1 : branch.first.site;
    }
  return -1;
}

}  // namespace

void Adapter::take_norm(PlainLora& given) {
  const size_t size = program_->sites[given.site].outputs;
  require((given.gain.empty() || given.gain.size() == size) &&
              (given.bias.empty() || given.bias.size() == size) && !given.rank && !given.size,
          "the adapter's shapes do not fit the model");
  norms_[given.site] = {std::move(given.gain), std::move(given.bias)};
}

void Adapter::resize(const PlainLora& given) {
  const bool embedding = program_->sites[given.site].embedding;
  require(within(given.size, 1, kMaxWidth) && (embedding || given.site == last_site(*program_)),
          "only the embedding and the last matrix can change their size");
  (embedding ? vocabulary_ : outputs_) = given.size;
}

Adapter::Adapter(std::shared_ptr<const Program> program, std::vector<PlainLora> plain,
                 std::optional<Format> narrow, bool classifies)
    : program_(std::move(program)),
      loras_(program_->sites.size()),
      vocabulary_(program_->vocabulary),
      outputs_(program_->output_width()),
      classifies_(classifies) {
  require(!narrow || narrow == Format::float16 || narrow == Format::int8,
          "adapters narrow to float16 or int8");
  const std::vector<Site>& sites = program_->sites;
  // In the order of their use, so that prefetching past the end of one begins the next.
  std::sort(plain.begin(), plain.end(),
            [](const PlainLora& a, const PlainLora& b) { return a.site < b.site; });
  size_t a_bytes = 0, b_bytes = 0;
  const PlainLora* table = nullptr;  // a tied head shares its rows
  for (PlainLora& given : plain) {
    require(size_t(given.site) < sites.size() && sites[given.site].inputs > 0 &&
                (&given == plain.data() || (&given - 1)->site != given.site),
            "an adapter site is unknown, or comes twice");
    const Site& site = sites[given.site];
    if (site.norm) {
      take_norm(given);
      continue;
    }
    if (given.size) resize(given);
    const Shape shape(site, given.size);
    check_shapes(given, shape);
    Lora& lora = loras_[given.site];
    const bool narrows =
        narrow && !site.embedding && element_bytes(*narrow) < element_bytes(given.format);
    lora.active = true, lora.rank = given.rank, lora.format = narrows ? *narrow : given.format;
    lora.groups = steps_in(shape.outputs, kGroup);
    lora.added_groups = lora.groups - std::min<size_t>(lora.groups, steps_in(site.outputs, kGroup));
    if (const PlainRows& rows = given.rows; !rows.indices.empty()) {
      const bool is_tied = table && table->rows.values == rows.values &&
                           table->rows.bytes == rows.bytes && table->rows.format == rows.format &&
                           table->rows.indices == rows.indices &&
                           Shape(sites[table->site], table->size).rows() == shape.rows();
      lora.own = is_tied ? loras_[table->site].own : store_rows(rows, shape, narrow.has_value());
      if (!table) table = &given;
    }
    for (size_t row = Shape(site, 0).rows(); row < shape.rows(); ++row)
      require(lora.own && lora.own->has(row), "an added token has no weights");
    lora.has_gains = !given.magnitudes.empty();
    lora.has_offsets = !given.bias.empty() || !given.added_bias.empty() ||
                       (!site.bias.empty() && (lora.has_gains || lora.own));
    a_bytes += a_layout(shape, lora.rank).size() * element_bytes(lora.format);
    b_bytes += lora.groups * lora.b_group_bytes();
  }
  std::vector<int> sizes(sites.size());
  uint8_t *a = memory_.reserve<uint8_t>(a_bytes + b_bytes + 1), *b = a + a_bytes;
  for (const PlainLora& given : plain) {
    const Site& site = sites[given.site];
    Lora& lora = loras_[given.site];
    if (!lora.active) continue;
    const Shape shape(site, sizes[given.site] = given.size);
    const Layout first = a_layout(shape, lora.rank), second = b_layout(shape, lora);
    const bool rescale = lora.format != given.format;
    lora.scales.resize(round_up(lora.rank, kRankStep));
    for (size_t r = 0; r < first.ranks; ++r)
      lora.scales[r] =
          given.scale *
          store_rank(read_floats(given.a, given.format, r * first.columns, 1, first.columns), first,
                     r, lora.format, rescale, a) *
          store_rank(read_floats(given.b, given.format, r, first.ranks, second.columns), second, r,
                     lora.format, rescale, b);
    if (lora.has_gains || lora.has_offsets)
      store_vectors(lora, given, site, program_->matrix_at(site.matrix), b);
    lora.a = std::exchange(a, a + first.size() * element_bytes(lora.format));
    lora.b = std::exchange(b, b + lora.groups * lora.b_group_bytes());
  }
  for (size_t i = 0; i < sites.size(); ++i)
    require(!sites[i].embedding || Shape(sites[i], sizes[i]).inputs >= size_t(vocabulary_),
            "one of the model's embeddings lacks the adapter's added tokens");
}

}  // namespace qiln
