#include "runtime/matrix.h"

#include <cstring>

namespace qiln {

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
  if (is_quantized(format)) form = {operands_of(format), scales};
  const int terms = f.get("terms", 1);  // bytes per activation: 2 for the sensitive head
  require(within(terms, 1, form && form->operands == Operands::full ? 2 : 1) &&
              (form || scales.empty()),
          "a matrix has settings that its format lacks");
  if (terms == 2) form->operands = Operands::fine;
  const size_t offset = f.get<size_t>("offset");
  require(offset <= weights.size && bytes() <= weights.size - offset,
          "a matrix lies outside the weights");
  data = weights.data + offset;
  require(reinterpret_cast<uintptr_t>(data) % sizeof(float) == 0, "a matrix is not aligned");
  slices = {{0, groups(), data}};
}

const uint8_t* Matrix::group(size_t index) const {
  const Slice* slice = slices.data();
  while (index >= slice->end_group) ++slice;
  return slice->data + (index - slice->first_group) * group_bytes(format, inputs);
}

void Matrix::read_row(const Kernels& kernels, int output, float* out) const {
  kernels.unpack_row(format, group(output / kGroup), output % kGroup, inputs, out);
  for (size_t i = 0; form && i < form->column_scales.size(); ++i) out[i] *= form->column_scales[i];
}

}  // namespace qiln
