// Between plain matrices and the packed layouts of formats.h.
#pragma once

#include "kernels/kernels.h"

namespace qiln {

// A float matrix as the checkpoint has it: [outputs][inputs].
struct PlainMatrix {
  const void* data;
  Format format;
  size_t outputs, inputs;
  const float* column_scales;  // applied before quantising; may be null
};

// Writes group_bytes(format, inputs) bytes. Returns false if a weight is not finite, or is too
// large for the format. A float `format` must be the matrix's own.
bool pack_group(const Kernels& kernels, const PlainMatrix& matrix, size_t group, Format format,
                uint8_t* out);

}  // namespace qiln
