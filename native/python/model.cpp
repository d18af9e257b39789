// Running a model from Python.
#include <algorithm>

#include "python/bindings.h"
#include "runtime/mapping_guard.h"

namespace qiln {
namespace {

using Numbers = std::vector<int32_t>;

void construct(LoadedModel* self, const ProgramBuilder& builder, int result, const std::string& isa,
               const std::vector<std::pair<int, std::vector<int>>>& devices, bool crowded,
               const std::string& kv, int pages, int state_slots) {
  Program program = builder.program;
  program.finish(result);
  std::vector<Device> known;
  for (const auto& [threads, cpus] : devices) known.push_back({threads, cpus});
  new (self) LoadedModel{builder.weights,
                         {kernels_named(isa), std::move(program), std::move(known), crowded,
                          named<KvFormat>(kv), pages, state_slots}};
}

template <class T>
T converted(nb::handle value) {
  T result;
  require(nb::try_cast(value, result), "a chunk holds a value of the wrong type, or out of range");
  return result;
}

// From a qiln.runner.Chunk. `held` keeps its rows alive.
Chunk chunk_of(nb::handle given, const Adapter* adapter, const Program& program,
               std::vector<Array<const float, 2>>& held) {
  Chunk chunk{
      converted<Numbers>(given.attr("tokens")), converted<int>(given.attr("start")),
      converted<Numbers>(given.attr("pages")),  adapter,
      converted<int>(given.attr("wanted")),     converted<Numbers>(given.attr("window_pages"))};
  if (const nb::object states = given.attr("states"); !states.is_none())
    std::tie(chunk.state_in, chunk.state_out) = converted<std::pair<int, int>>(states);
  chunk.top_k = converted<int>(given.attr("top_k"));
  chunk.settled = converted<int>(given.attr("settled"));
  if (const nb::object states = given.attr("last_states"); !states.is_none()) {
    Array<float, 2> rows;
    require(nb::try_cast(states, rows, false) && program.state_width &&
                rows.shape(0) <= chunk.tokens.size() &&
                rows.shape(1) == size_t(program.state_width),
            "a chunk wants states that the model does not give");
    held.emplace_back(rows);
    chunk.last_states = rows.data(), chunk.states_wanted = rows.shape(0);
  }
  if (const nb::object source = given.attr("source"); !source.is_none()) {
    Array<uint8_t, 1> bytes;  // the caller's own array, which the chunk keeps alive
    require(nb::try_cast(source.attr("data"), bytes, false), "a source is of another target");
    chunk.source = bytes.data(), chunk.source_bytes = bytes.size();
    chunk.source_length = converted<int>(source.attr("length"));
    chunk.aligned = converted<bool>(given.attr("aligned"));
  }
  const nb::object inputs = given.attr("inputs");
  for (nb::handle key : inputs) {
    const std::string name = converted<std::string>(key);
    const nb::object values = inputs[key];
    if (name == "rows" || name == "table_weights") {
      const auto& rows = held.emplace_back(converted<Array<const float, 2>>(values));
      const size_t width = name == "rows" ? program.row_width : program.table_taps;
      require(width && rows.shape(0) == chunk.tokens.size() && rows.shape(1) == width,
              "an input has the wrong shape");
      (name == "rows" ? chunk.rows : chunk.table_weights) = rows.data();
      continue;
    }
    Numbers numbers =
        converted<Numbers>(values.attr("astype")("int64").attr("ravel")().attr("tolist")());
    if (name == "token_type_ids") chunk.token_types = std::move(numbers);
    else if (name == "row_mask") chunk.row_mask = std::move(numbers);
    else if (name == "rotary_positions") chunk.rotary_positions = std::move(numbers);
    else if (name == "visible_until") chunk.visible_until = std::move(numbers);
    else if (name == "segment_ids") chunk.segment_ids = std::move(numbers);
    else if (name == "row_padding") chunk.row_padding = std::move(numbers);
    else if (name == "table_rows") chunk.table_rows = std::move(numbers);
    else if (name == "pool_from" && numbers.size() == 1) chunk.pool_from = numbers[0];
    else require(false, "a chunk has an input that is unknown");
  }
  return chunk;
}

std::vector<int> step(LoadedModel& self, std::vector<nb::handle> given,
                      std::vector<std::optional<const Adapter*>> adapters,
                      std::vector<Array<float, 2>> outputs) {
  const Program& program = *self.model.program();
  require(adapters.size() == given.size(), "some chunks lack their adapters");
  std::vector<Chunk> chunks;
  std::vector<Array<const float, 2>> held;
  int width = program.output_width();
  for (size_t i = 0; i < given.size(); ++i) {
    chunks.push_back(chunk_of(given[i], adapters[i].value_or(nullptr), program, held));
    if (chunks[i].adapter) width = std::max(width, chunks[i].adapter->outputs());
  }
  const size_t rows = self.model.check(chunks);
  require(outputs.size() == 1 + program.side_outputs.size(), "the step has other outputs");
  std::vector<Buffer> buffers;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const size_t least = i ? program.side_outputs[i - 1] : round_up(width, kGroup);
    require(outputs[i].shape(0) == rows && outputs[i].shape(1) >= least,
            "an output has the wrong shape");
    buffers.push_back({outputs[i].data(), outputs[i].shape(1)});
  }
  return self.exclusively([&] {
    return self.model.step(std::move(chunks), buffers[0], {buffers.begin() + 1, buffers.end()});
  });
}

// Returns the number of positions.
template <class T>
int check_kv(LoadedModel& self, int layer, const Array<T, 3>& keys, const Array<T, 3>& values) {
  const auto [heads, head_dim, window, rotary] = self.model.cache().layer_at(layer);
  for (const Array<T, 3>* array : {&keys, &values})
    require(array->shape(0) == size_t(heads) && array->shape(1) == keys.shape(1) &&
                keys.shape(1) <= kMaxPosition &&
                array->shape(2) == size_t(rotary && array == &values ? rotary : head_dim),
            "keys and values must be [heads, length, head_dim]");
  return keys.shape(1);
}

}  // namespace

void bind_model(nb::module_& module) {
  using namespace nb::literals;

  module.def("kv_page_bytes", [](const std::string& format, int heads, int head_dim, int rotary) {
    return page_bytes_of(named<KvFormat>(format), {heads, head_dim, kMaxPosition, rotary});
  });

  nb::class_<MappingGuard>(module, "MappingGuard")
      .def(
          "__init__",
          [](MappingGuard* self, RawBytes mapped) {
            new (self) MappingGuard(mapped.data(), mapped.size());
          },
          "mapped"_a.noconvert(), nb::keep_alive<1, 2>())
      .def("tripped", &MappingGuard::tripped);
  nb::class_<LoadedModel>(module, "Model")
      .def("__init__", construct, "program"_a, "result"_a, "isa"_a, "devices"_a, "crowded"_a,
           "kv"_a, "pages"_a, "state_slots"_a = 0)
      .def("step", step, "chunks"_a, "adapters"_a, "outputs"_a.noconvert())
      .def("memory",
           [](LoadedModel& self, const std::string& kind, int index) {
             const auto [data, size] = self.model.cache().item(named<MemoryKind>(kind), index);
             return nb::ndarray<nb::numpy, uint8_t>(data, {size}, nb::find(self));
           })
      .def("set_reading",
           [](LoadedModel& self, int streams, size_t lookahead) {
             self.exclusively([&] { self.model.set_reading({streams, lookahead}); });
           })
      .def("row_width", [](const LoadedModel& self) { return self.model.program()->row_width; })
      .def("state_width", [](const LoadedModel& self) { return self.model.program()->state_width; })
      .def("set_shortlist",
           [](LoadedModel& self, Array<const int32_t, 1> groups) {
             Numbers copy(groups.data(), groups.data() + groups.shape(0));
             self.exclusively([&] { self.model.set_shortlist(std::move(copy)); });
           })
      .def("borrow_kv",
           [](LoadedModel& self, LoadedModel& lender, std::vector<int> layers) {
             self.exclusively([&] { self.model.cache().borrow(lender.model.cache(), layers); });
           })
      .def(
          "read_rows",
          [](LoadedModel& self, int index, Numbers rows, Array<float, 2> out) {
            const Matrix& matrix = self.model.program()->matrix_at(index);
            require(out.shape(0) == rows.size() && out.shape(1) >= size_t(matrix.inputs),
                    "an output has the wrong shape");
            for (size_t i = 0; i < rows.size(); ++i) {
              require(within(rows[i], 0, matrix.outputs - 1), "a matrix has no such row");
              float* to = out.data() + i * out.shape(1);
              std::vector<float> row(round_up(matrix.inputs, kGroup));
              matrix.read_row(self.model.kernels(), rows[i], row.data());
              std::copy_n(row.data(), matrix.inputs, to);
            }
          },
          "matrix"_a, "rows"_a, "out"_a.noconvert())
      .def("source_page_bytes",
           [](LoadedModel& self) {
             const Program& program = *self.model.program();
             return program.source_page_bytes(self.model.cache().format(),
                                              program.source_layers.size());
           })
      .def("output_widths",
           [](const LoadedModel& self) {
             std::vector<int> widths = self.model.program()->side_outputs;
             widths.insert(widths.begin(), self.model.program()->output_width());
             return widths;
           })
      .def(
          "read_kv",
          [](LoadedModel& self, int layer, std::vector<int32_t> pages, Array<float, 3> keys,
             Array<float, 3> values) {
            const int length = check_kv(self, layer, keys, values);
            self.exclusively([&] {
              self.model.cache().read(self.model.kernels(), layer, pages, length, keys.data(),
                                      values.data());
            });
          },
          "layer"_a, "pages"_a, "keys"_a.noconvert(), "values"_a.noconvert())
      .def("write_kv",
           [](LoadedModel& self, int layer, std::vector<int32_t> pages, Array<const float, 3> keys,
              Array<const float, 3> values) {
             const int length = check_kv(self, layer, keys, values);
             self.exclusively([&] {
               self.model.cache().write(self.model.kernels(), layer, pages, length, keys.data(),
                                        values.data());
             });
           })
      .def("device_bytes", [](const LoadedModel& self) { return self.model.device_bytes(); })
      .def("vocabulary", [](const LoadedModel& self) { return self.model.program()->vocabulary; })
      .def("start_profile",
           [](LoadedModel& self) { self.exclusively([&] { self.model.profile.emplace(); }); })
      .def("stop_profile", [](LoadedModel& self) {
        return self.exclusively([&] { return std::exchange(self.model.profile, std::nullopt); });
      });
}

}  // namespace qiln
