// What the files of the Python module share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "kernels/dispatch.h"
#include "runtime/model.h"

namespace qiln {

namespace nb = nanobind;

template <class T, size_t kDimensions = 1>
using Array = nb::ndarray<T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using RawBytes = Array<const uint8_t>;
using FloatVector = Array<const float>;

// The program, and the array that its matrices point into.
struct ProgramBuilder {
  RawBytes weights;
  Program program;
};

struct LoadedModel {
  RawBytes weights;
  Model model;
  std::mutex busy{};

  // Runs `work` without the GIL, and alone.
  template <class Work>
  auto exclusively(Work work) {
    if (model.forked())
      throw std::runtime_error("the model was loaded before a fork; load it again in this process");
    nb::gil_scoped_release released;
    std::lock_guard<std::mutex> lock(busy);
    return work();
  }
};

void bind_adapter(nb::module_& module);
void bind_program(nb::module_& module);
void bind_model(nb::module_& module);

}  // namespace qiln
