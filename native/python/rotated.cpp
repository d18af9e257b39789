// Calibrating for the rotated formats, and packing them, from Python.
#include "python/rotated.h"

#include <algorithm>
#include <chrono>

#include "rotated_packing.h"
#include "runtime/projector.h"

namespace qiln {
namespace {

using FloatMatrix = Array<const float, 2>;

template <class Values>
std::vector<float> copy_of(const Values& values) {
  return {values.data(), values.data() + values.size()};
}

PlainMatrix plain_matrix(RawBytes plain, const std::string& name, size_t inputs) {
  const Format format = named<Format>(name);
  require(!is_quantized(format) && within<size_t>(inputs, 1, kMaxWidth) && plain.size() > 0 &&
              plain.size() % (element_bytes(format) * inputs) == 0,
          "the matrix has the wrong size");
  return {plain.data(), format, plain.size() / element_bytes(format) / inputs, inputs, nullptr};
}

bool pack(const RotatedPacker& self, RawBytes plain, const std::string& plain_format,
          const std::string& name, Array<uint8_t> out) {
  const Format format = named<Format>(name);
  const PlainMatrix matrix = plain_matrix(plain, plain_format, self.inputs());
  const size_t groups = steps_in(matrix.outputs, kGroup),
               bytes = group_bytes(format, self.inputs());
  require(is_rotated(format), "the format is not a rotated one");
  require(out.size() == groups * bytes, "the output has the wrong size");
  nb::gil_scoped_release released;
  for (size_t group = 0; group < groups; ++group)
    if (!self.pack(matrix, group, format, out.data() + group * bytes)) return false;
  return true;
}

void multiply(const std::string& isa, RawBytes a, const std::string& format,
              Array<const float, 3> b, Array<float, 2> out, Array<float> squares) {
  const PlainMatrix matrix = plain_matrix(a, format, b.shape(1));
  require(b.shape(2) == kGroup && out.shape(0) == matrix.outputs &&
              out.shape(1) == b.shape(0) * kGroup && squares.size() == matrix.inputs,
          "the matrices do not fit");
  const Kernels& kernels = kernels_named(isa);
  nb::gil_scoped_release released;
  multiply_plain(kernels, matrix, b.data(), b.shape(0), out.data(), squares.data());
}

void rotate(const std::string& isa, FloatMatrix x, FloatVector scales, Array<float, 2> out) {
  const size_t width = x.shape(1);
  require(within<size_t>(width, 1, kMaxWidth) && scales.size() == width &&
              out.shape(0) == x.shape(0) && out.shape(1) == round_up(width, kBlock),
          "the rows do not fit");
  const Kernels& kernels = kernels_named(isa);
  for (size_t row = 0; row < x.shape(0); ++row)
    kernels.rotate_row(&x(row, 0), scales.data(), width, &out(row, 0));
}

// The seconds in which one row meets `bytes` of the weights, read in each way in turn. They are
// taken for a matrix in the usual format, whatever they are: its values do not change its speed.
std::vector<double> time_readings(const std::string& isa, RawBytes weights, int threads,
                                  size_t bytes, const std::vector<std::pair<int, size_t>>& ways) {
  constexpr Format kFormat = Format::q6_bounded;
  constexpr int kInputs = 2048;
  const size_t each = group_bytes(kFormat, kInputs), round = size_t{kMaxStreams} * threads;
  size_t groups = bytes / each;
  if (threads > 0 && groups > round) groups -= groups % round;  // so that every way shares evenly
  require(groups > 0 && bytes <= weights.size() &&
              reinterpret_cast<uintptr_t>(weights.data()) % sizeof(float) == 0,
          "the weights are too few to time");
  for (const auto& way : ways) require(within(way.first, 1, kMaxStreams), "too many streams");
  const Kernels& kernels = kernels_named(isa);
  const Memory band(kernels.rotated_row_bytes(kFormat, kInputs));
  nb::gil_scoped_release released;
  ThreadPool pool({{threads, {}}}, false);
  const ThreadPool::Visit visit(pool);
  std::vector<double> seconds;
  for (const auto& way : ways) {
    const uint8_t* part =
        weights.data() + seconds.size() % (weights.size() / bytes) * groups * each;
    const TaskGroups first = TaskGroups::first({0, groups, part}, way.first);
    const auto start = std::chrono::steady_clock::now();
    pool.run(first.step, [&](size_t index, int) {
      const TaskGroups task = first.after(index);
      const uint8_t* streams[kMaxStreams];
      float totals[kMaxStreams * kGroup];
      for (size_t i = 0; i < task.count(); ++i) streams[i] = part + task[i] * each;
      kernels.rotated_product(
          kFormat, {streams, int(task.count()), kInputs, band.as<uint8_t>(), 1, way.second},
          totals);
    });
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return seconds;
}

// Products are a Python function's. Rows are looked up on any thread, so they are given beforehand.
struct PythonProxy : Proxy {
  size_t outputs, inputs;
  nb::callable product;
  std::map<int, std::vector<float>> known_rows;

  ~PythonProxy() override {
    nb::gil_scoped_acquire acquired;
    product.reset();
  }

  std::vector<float> multiply(const float* x, size_t stride, int rows) const override {
    nb::gil_scoped_acquire acquired;
    const nb::ndarray<nb::numpy, const float> view(x, {size_t(rows), inputs}, nb::handle(),
                                                   {int64_t(stride), 1});
    const auto result = nb::cast<FloatMatrix>(product(nb::cast(view, nb::rv_policy::copy)));
    require(result.shape(0) == size_t(rows) && result.shape(1) == outputs,
            "a proxy's product has the wrong shape");
    return copy_of(result);
  }

  void read_row(int output, float* out) const override {
    const auto row = known_rows.find(output);
    if (row == known_rows.end()) std::fill_n(out, inputs, NAN);
    else std::copy(row->second.begin(), row->second.end(), out);
  }
};

void add_proxy(ProgramBuilder& builder, int outputs, int inputs, nb::callable product,
               const std::map<int, FloatVector>& rows) {
  const auto proxy = std::make_shared<PythonProxy>();
  proxy->outputs = outputs, proxy->inputs = inputs, proxy->product = product;
  for (const auto& [index, row] : rows) {
    require(row.size() == size_t(inputs), "a row does not fit its matrix");
    proxy->known_rows[index] = copy_of(row);
  }
  builder.program.matrices.emplace_back(outputs, inputs, proxy);
}

}  // namespace

void bind_rotated(nb::module_& module) {
  using namespace nb::literals;

  module.attr("MAX_ROTATED_INPUTS") = kMaxRotatedInputs;
  nb::class_<RotatedPacker>(module, "RotatedPacker")
      .def("__init__",
           [](RotatedPacker* self, const std::string& isa, FloatVector gains,
              FloatMatrix directions) {
             nb::gil_scoped_release released;
             new (self) RotatedPacker(kernels_named(isa), copy_of(gains), copy_of(directions));
           })
      .def("pack", pack, "plain"_a, "plain_format"_a, "format"_a, "out"_a.noconvert());
  module.def("multiply", multiply, "isa"_a, "a"_a, "a_format"_a, "b"_a, "out"_a.noconvert(),
             "squares"_a.noconvert());
  module.def("rotate", rotate, "isa"_a, "x"_a, "column_scales"_a, "out"_a.noconvert());
  module.def(
      "orthonormalize",
      [](Array<float, 2> rows) { orthonormalize(rows.data(), rows.shape(0), rows.shape(1)); },
      "rows"_a.noconvert());
  module.def("add_proxy", add_proxy);
  module.def("time_readings", time_readings);
  module.def("usual_reading", [](const std::string& isa) {
    const Reading usual = kernels_named(isa).usual_reading;
    return std::pair(usual.streams, usual.lookahead);
  });
}

}  // namespace qiln
