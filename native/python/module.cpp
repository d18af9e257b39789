// The module itself: formats, packing and sampling. src/qiln/_native.pyi describes it.
#include <algorithm>
#include <chrono>
#include <cstdlib>

#include "packing.h"
#include "python/rotated.h"
#include "runtime/pool.h"
#include "sampling.h"

namespace qiln {
namespace {

// Sampling gives the same bits on every set, so a name that is wrong here can wait for the runner.
const Kernels& sampling_kernels() {
  static const Kernels& chosen = []() -> const Kernels& {
    const char* name = std::getenv("QILN_ISA");
    for (const Kernels* kernels : usable_kernels())
      if (name && std::string(name) == kernels->name) return *kernels;
    return *usable_kernels()[0];
  }();
  return chosen;
}

int count_of(const FloatVector& logits) {
  require(logits.size() <= kMaxWidth, "there are too many logits");
  return logits.size();
}

size_t packed_size(const std::string& name, int outputs, int inputs) {
  require(within(outputs, 1, kMaxWidth) && within(inputs, 1, kMaxWidth),
          "a matrix has an impossible shape");
  return steps_in(outputs, kGroup) * group_bytes(named<Format>(name), inputs);
}

bool pack(const std::string& isa, RawBytes plain, const std::string& plain_name, int outputs,
          int inputs, std::optional<FloatVector> column_scales, const std::string& name,
          Array<uint8_t> out) {
  const Format format = named<Format>(name), plain_format = named<Format>(plain_name);
  require(out.size() == packed_size(name, outputs, inputs) &&
              reinterpret_cast<uintptr_t>(out.data()) % 4 == 0,
          "the output has the wrong size");
  require(
      !is_quantized(plain_format) && plain.size() == element_bytes(plain_format) * outputs * inputs,
      "the matrix has the wrong size");
  require(!is_rotated(format), "a RotatedPacker packs the rotated formats");
  require(is_quantized(format) || (format == plain_format && !column_scales),
          "float weights are packed as they are");
  require(!column_scales || column_scales->size() == size_t(inputs),
          "column scales do not fit their matrix");
  const Kernels& kernels = kernels_named(isa);
  const PlainMatrix matrix{plain.data(), plain_format, size_t(outputs), size_t(inputs),
                           column_scales ? column_scales->data() : nullptr};
  nb::gil_scoped_release released;
  for (size_t group = 0; group < steps_in(outputs, kGroup); ++group)
    if (!pack_group(kernels, matrix, group, format,
                    out.data() + group * group_bytes(format, inputs)))
      return false;
  return true;
}

void unpack(RawBytes packed, const std::string& name, Array<float, 2> out,
            std::optional<RawBytes> codebook) {
  const Format format = named<Format>(name);
  require(out.size() > 0 && out.shape(0) <= kMaxWidth && out.shape(1) <= kMaxWidth,
          "the output has the wrong size");
  const int outputs = out.shape(0), inputs = out.shape(1);
  require(packed.size() == packed_size(name, outputs, inputs) &&
              reinterpret_cast<uintptr_t>(packed.data()) % 4 == 0,
          "the matrix has the wrong size");
  const Kernels& kernels = *usable_kernels()[0];
  const Codebook* book =
      as_codebook(format, codebook ? codebook->data() : nullptr, codebook ? codebook->size() : 0);
  float* const values = scratch_row(inputs);
  for (int row = 0; row < outputs; ++row) {
    const uint8_t* group = packed.data() + row / kGroup * group_bytes(format, inputs);
    if (is_rotated(format)) kernels.unpack_rotated_row(format, group, row % kGroup, inputs, values);
    else kernels.unpack_row(format, book, group, row % kGroup, inputs, values);
    std::copy_n(values, inputs, &out(row, 0));
  }
}

// Processors differ in how they read fastest, so each way is tried. Gives the best one's seconds.
std::vector<double> time_reads(RawBytes memory, int threads, int rounds) {
  constexpr size_t kTaskBytes = 1 << 18;
  constexpr std::pair<int, size_t> kWays[] = {{1, 2048}, {2, 0},    {4, 0},
                                              {4, 768},  {8, 1024}, {16, 1024}};
  nb::gil_scoped_release released;
  ThreadPool pool({{threads, {}}}, false);
  const ThreadPool::Visit visit(pool);
  std::vector<double> best;
  for (const auto& way : kWays) {
    const size_t stride = memory.size() / way.first / 64 * 64, step = kTaskBytes / way.first;
    std::vector<double> seconds;
    for (int round = 0; round < rounds; ++round) {
      const auto start = std::chrono::steady_clock::now();
      pool.run(steps_in(stride, step), [&](size_t task, int) {
        usable_kernels()[0]->read_memory({memory.data() + task * step,
                                          std::min(step, stride - task * step), stride, way.first,
                                          way.second});
      });
      seconds.push_back(
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    std::sort(seconds.begin(), seconds.end());
    if (best.empty() || seconds[rounds / 2] < best[rounds / 2]) best = seconds;
  }
  return best;
}

}  // namespace
}  // namespace qiln

NB_MODULE(_native, module) {
  using namespace qiln;
  using namespace nb::literals;
  nb::set_leak_warnings(false);  // a model that lives until exit is no fault

  module.attr("GROUP") = kGroup;
  module.attr("PAGE") = kPage;
  module.attr("MAX_POSITION") = kMaxPosition;
  module.attr("MAX_STEP_ROWS") = kMaxStepRows;
  module.attr("MAX_THREADS") = kMaxThreads;

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });
  module.def("packed_size", packed_size);
  module.def("pack", pack, "isa"_a, "plain"_a, "plain_format"_a, "outputs"_a, "inputs"_a,
             "column_scales"_a.none(), "format"_a, "out"_a.noconvert());
  module.def("unpack", unpack, "packed"_a, "format"_a, "out"_a.noconvert(),
             "codebook"_a = nb::none());
  module.def("time_reads", time_reads);
  module.def(
      "sample",
      [](FloatVector logits, float temperature, int64_t top_k, float top_p, float min_p,
         uint64_t seed) {
        return sample(sampling_kernels(), logits.data(), count_of(logits),
                      {temperature, top_k, top_p, min_p}, seed);
      },
      "logits"_a, "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a, "seed"_a);
  module.def(
      "log_sum_exp",
      [](FloatVector logits) {
        return log_sum_exp(sampling_kernels(), logits.data(), count_of(logits));
      },
      "logits"_a);
  bind_program(module);
  bind_model(module);
  bind_adapter(module);
  bind_rotated(module);
}
