// Building a step program from Python.
#include "python/bindings.h"

namespace qiln {
namespace {

using MaybeVector = std::optional<FloatVector>;

std::vector<float> copy_of(const MaybeVector& values) {
  return values ? std::vector<float>(values->data(), values->data() + values->size())
                : std::vector<float>();
}

// Binds a method whose arguments are the op's fields, in order.
template <class Op, class... Fields>
void bind_op(nb::class_<ProgramBuilder>& builder, const char* name) {
  builder.def(name, [](ProgramBuilder& self, Fields... fields) {
    self.program.add(Op{std::move(fields)...});
  });
}

}  // namespace

void bind_program(nb::module_& module) {
  using namespace nb::literals;

  nb::class_<Projection>(module, "Projection")
      .def(
          "__init__",
          [](Projection* self, int matrix, int site, MaybeVector bias) {
            new (self) Projection{matrix, site, copy_of(bias)};
          },
          "matrix"_a, "site"_a, "bias"_a.none());
  nb::class_<Branch>(module, "Branch")
      .def(nb::init<int, Projection, std::optional<Activation>, std::optional<Projection>>(),
           "out"_a, "first"_a, "kind"_a.none(), "second"_a.none());
  nb::class_<Expert>(module, "Expert").def(nb::init<Branch, Branch>());

  nb::class_<ProgramBuilder> builder(module, "Program");
  builder
      .def(
          "__init__",
          [](ProgramBuilder* self, RawBytes weights) {
            new (self) ProgramBuilder{weights, {weights.data(), weights.size()}};
          },
          "weights"_a.noconvert())
      .def(
          "add_matrix",
          [](ProgramBuilder& self, size_t offset, Format format, int outputs, int inputs,
             MaybeVector column_scales, int terms) {
            self.program.add_matrix(offset, format, outputs, inputs, copy_of(column_scales), terms);
          },
          "offset"_a, "format"_a, "outputs"_a, "inputs"_a, "column_scales"_a.none(), "terms"_a)
      .def("add_buffer", [](ProgramBuilder& self, int width) { self.program.add_buffer(width); })
      .def("add_rotation",
           [](ProgramBuilder& self, std::vector<float> frequencies, float scale) {
             self.program.add_rotation({std::move(frequencies), scale});
           })
      .def(
          "norm",
          [](ProgramBuilder& self, int out, int x, FloatVector gain, MaybeVector bias, float eps,
             bool centered) {
            self.program.add(Norm{out, x, copy_of(gain), copy_of(bias), eps, centered});
          },
          "out"_a, "x"_a, "gain"_a, "bias"_a.none(), "eps"_a, "centered"_a)
      .def(
          "activate",
          [](ProgramBuilder& self, int out, int x, Activation kind, std::optional<int> factor) {
            self.program.add(Activate{out, x, kind, factor});
          },
          "out"_a, "x"_a, "kind"_a, "factor"_a.none())
      .def("attention", [](ProgramBuilder& self, int out, int q, int k, int v, int heads,
                           int kv_heads, int head_dim, float scale, int window, float soft_cap,
                           std::vector<float> slopes, float alibi_gain, bool alibi_bfloat16) {
        self.program.add(Attention{out,
                                   q,
                                   k,
                                   v,
                                   heads,
                                   kv_heads,
                                   head_dim,
                                   scale,
                                   {window, soft_cap, alibi_gain, alibi_bfloat16},
                                   std::move(slopes)});
      });
  bind_op<Embed, int, int, int, float>(builder, "embed");
  bind_op<AddPositions, int, int, int, int>(builder, "add_positions");
  bind_op<Rope, int, int, int, int, bool>(builder, "rope");
  bind_op<AddResidual, int, int, int, float>(builder, "add_residual");
  bind_op<Adjust, int, int, float, float, float, float>(builder, "adjust");
  bind_op<Project, int, std::vector<Branch>>(builder, "project");
  bind_op<Experts, int, int, int, std::vector<Expert>, int, bool>(builder, "experts");
  bind_op<SelectRows, std::vector<int>>(builder, "select_rows");
}

}  // namespace qiln
