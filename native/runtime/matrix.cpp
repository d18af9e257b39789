#include "runtime/matrix.h"

#include <algorithm>
#include <cstring>

namespace qiln {
namespace {

std::vector<int> as_permutation(const std::vector<float>& numbers, int count) {
  std::vector<int> order;
  std::vector<bool> seen(numbers.empty() ? 0 : count);
  require(numbers.size() == seen.size(), "a column order does not fit its matrix");
  for (float number : numbers) {
    require(number >= 0 && number < count && number == int(number) && !seen[int(number)],
            "a column order does not name each column once");
    seen[order.emplace_back(number)] = true;
  }
  return order;
}

}  // namespace

const Codebook* as_codebook(Format format, const uint8_t* data, size_t size) {
  require(size == codebook_bytes(format) && reinterpret_cast<uintptr_t>(data) % 4 == 0,
          "a codebook does not fit its matrix");
  if (!size) return nullptr;
  const auto* levels = reinterpret_cast<const int8_t*>(data);
  const int reach = operands_of(format) == Operands::uint6_by_int8 ? 32 : 128;
  for (size_t i = 0; i < sizeof(Codebook::levels); ++i)
    require(levels[i] == levels[i % 16] && within<int>(levels[i], -reach, reach - 1),
            "a codebook has levels that its format cannot multiply");
  const auto in_range = [](uint8_t codes) { return (codes & 0x88) == 0; };
  require(std::all_of(data + sizeof(Codebook::levels), data + size, in_range),
          "a codebook has patterns that its format cannot look up");
  return reinterpret_cast<const Codebook*>(data);
}

float* scratch_row(int width) {
  thread_local std::vector<float> row;
  row.resize(std::max(row.size(), round_up(width, kBlock)));
  return row.data();
}

std::vector<float> Weights::floats(const Field& owner, const char* key) const {
  std::vector<float> values;
  const Field* field = owner.find(key);
  if (field && field->find("offset")) {
    const size_t offset = field->get<size_t>("offset"), bytes = field->get<size_t>("size");
    require(offset <= size && bytes <= size - offset && bytes && bytes % 4 == 0,
            "a vector lies outside the weights");
    values.resize(bytes / sizeof(float));
    std::memcpy(values.data(), data + offset, bytes);
  } else if (field) {
    for (const Field& item : field->items()) values.push_back(item.as<float>());
  }
  return values;
}

Matrix::Matrix(const Field& f, Weights weights)
    : format(f.get<Format>("format")),
      outputs(f.get<int>("outputs")),
      inputs(f.get<int>("inputs")) {
  require(within(outputs, 1, kMaxWidth) && within(inputs, 1, kMaxWidth),
          "a matrix has an impossible shape");
  const std::vector<float> scales = weights.floats(f, "column_scales");
  require(scales.empty() || scales.size() == size_t(inputs),
          "column scales do not fit their matrix");
  const std::vector<int> order = as_permutation(weights.floats(f, "column_order"), inputs);
  if (is_rotated(format)) {
    require(inputs <= kMaxRotatedInputs, "a matrix is too wide for a rotated format");
    require(!scales.empty() && order.empty(), "a rotated matrix has column scales, and no order");
    form = {operands_of(format), scales, {}, input_format(format)};
  } else if (is_quantized(format)) {
    form = {operands_of(format), scales, order};
  }
  mean_row = weights.floats(f, "mean_row");
  require(mean_row.empty() || (format == Format::q8_split && mean_row.size() == size_t(inputs)),
          "a mean row does not fit its matrix");
  const int terms = f.get("terms", 1);  // bytes per activation: 2 for the sensitive head
  const bool refines = form && !form->rotated && refined(form->operands) != form->operands;
  require(within(terms, 1, refines ? 2 : 1) && (form || (scales.empty() && order.empty())),
          "a matrix has settings that its format lacks");
  if (terms == 2) form->operands = refined(form->operands);
  const size_t offset = f.get<size_t>("offset");
  require(offset <= weights.size && bytes() <= weights.size - offset,
          "a matrix lies outside the weights");
  data = weights.data + offset;
  require(reinterpret_cast<uintptr_t>(data) % sizeof(float) == 0, "a matrix is not aligned");
  const Field* book = f.find("codebook");
  const size_t start = book ? book->get<size_t>("offset") : 0;
  const size_t size = book ? book->get<size_t>("size") : 0;
  require(start <= weights.size && size <= weights.size - start,
          "a codebook lies outside the weights");
  codebook = as_codebook(format, weights.data + start, size);
  slices = {{0, groups(), data}};
}

Matrix::Matrix(int outputs, int inputs, std::shared_ptr<const Proxy> proxy)
    : format(Format::float32), outputs(outputs), inputs(inputs), data(nullptr), proxy(proxy) {
  require(within(outputs, 1, kMaxWidth) && within(inputs, 1, kMaxWidth),
          "a matrix has an impossible shape");
  slices = {{0, groups(), data}};
}

const uint8_t* Matrix::group(size_t index) const {
  if (proxy) return nullptr;
  const Slice* slice = slices.data();
  while (index >= slice->end_group) ++slice;
  return slice->data + (index - slice->first_group) * group_bytes(format, inputs);
}

void Matrix::read_row(const Kernels& kernels, int output, float* out) const {
  if (proxy) return proxy->read_row(output, out);
  const bool rotated = is_rotated(format), ordered = form && !form->column_order.empty();
  float* stored = rotated || ordered ? scratch_row(inputs) : out;
  const uint8_t* const from = group(output / kGroup);
  if (rotated) kernels.unpack_rotated_row(format, from, output % kGroup, inputs, stored);
  else kernels.unpack_row(format, codebook, from, output % kGroup, inputs, stored);
  for (size_t i = 0; form && i < form->column_scales.size(); ++i)
    stored[i] *= form->column_scales[i];
  for (int i = 0; stored != out && i < inputs; ++i)
    out[ordered ? form->column_order[i] : i] = stored[i];
  for (size_t i = 0; i < mean_row.size(); ++i) out[i] += mean_row[i];
}

float Matrix::offset(const Kernels& kernels, const float* x) const {
  return kernels.dot(x, mean_row.data(), mean_row.size());
}

bool SharedInput::quantizes_by_block() const {
  return std::all_of(forms.begin(), forms.end(), [](const InputForm& form) {
    return form.column_scales.empty() && form.column_order.empty();
  });
}

}  // namespace qiln
