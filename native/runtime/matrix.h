// Matrices, and the projections that use them.
#pragma once

#include <memory>
#include <optional>

#include "kernels/kernels.h"
#include "runtime/field.h"

namespace qiln {

// A package's weights file.
struct Weights {
  const uint8_t* data;
  size_t size;

  // A list of numbers, or a span of the file. Empty if the field is left out.
  std::vector<float> floats(const Field& owner, const char* key) const;
};

// How activations are quantised to meet a quantised matrix.
struct InputForm {
  Operands operands;
  std::vector<float> column_scales;  // if any, the stored weights were divided by them
  std::vector<int> column_order{};   // if any, stored column j meets input column_order[j]
  std::optional<Format> rotated{};   // with one scale for the row, as this format wants

  bool operator==(const InputForm& other) const {
    return operands == other.operands && column_scales == other.column_scales &&
           column_order == other.column_order && rotated == other.rotated;
  }
};

// Stands in for a matrix during calibration, and so sees what the matrix would be given.
struct Proxy {
  virtual ~Proxy() = default;
  // Gives [rows][outputs]. It is called on the thread that called the step, and may throw.
  virtual std::vector<float> multiply(const float* x, size_t stride, int rows) const = 0;
  virtual void read_row(int output, float* out) const = 0;
};

// Checks that these bytes are a codebook of this format. Null if it has none.
const Codebook* as_codebook(Format format, const uint8_t* data, size_t size);

// This thread's room for one row, padded to whole blocks. The next call may move it.
float* scratch_row(int width);

struct Matrix {
  Format format;
  int outputs, inputs;
  const uint8_t* data;
  const Codebook* codebook = nullptr;  // if the format has one
  std::optional<InputForm> form;       // a float matrix reads floats
  std::shared_ptr<const Proxy> proxy;  // if any, there is no data
  std::vector<float> mean_row;         // if any, it was taken from every row that is stored

  // Where each device keeps its groups.
  struct Slice {
    size_t first_group, end_group;
    const uint8_t* data;
  };
  std::vector<Slice> slices;

  // Checks the fields. Vectors and the matrix itself lie in `weights`.
  Matrix(const Field& fields, Weights weights);
  Matrix(int outputs, int inputs, std::shared_ptr<const Proxy> proxy);

  size_t groups() const { return steps_in(outputs, kGroup); }
  size_t bytes() const { return groups() * group_bytes(format, inputs); }
  const uint8_t* group(size_t index) const;
  void read_row(const Kernels& kernels, int output, float* out) const;
  // What the mean row adds to every output of `x`.
  float offset(const Kernels& kernels, const float* x) const;
};

// An input that several projections read. It is quantised once for each form that they need.
struct SharedInput {
  int width;
  std::vector<InputForm> forms{};

  // Whether each block can be quantised alone, as soon as a product has made it.
  bool quantizes_by_block() const;
};

struct Projection {
  int matrix;
  size_t form;  // among those of its input, if the matrix is quantised
  int site;     // the adapters' name for it
  std::vector<float> bias;
};

}  // namespace qiln
