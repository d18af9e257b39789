// Running a model from Python.
#include "python/bindings.h"
#include "runtime/mapping_guard.h"

namespace qiln {
namespace {

using Numbers = std::vector<int32_t>;
using ChunkFields = std::tuple<Numbers, int, Numbers, std::optional<const Adapter*>, int>;

void construct(LoadedModel* self, const ProgramBuilder& builder, int logits, const std::string& isa,
               const std::vector<std::pair<int, std::vector<int>>>& devices, bool crowded,
               const std::string& kv, int pages, int state_slots) {
  Program program = builder.program;
  program.finish(logits);
  std::vector<Device> known;
  for (const auto& [threads, cpus] : devices) known.push_back({threads, cpus});
  new (self) LoadedModel{builder.weights,
                         {kernels_named(isa), std::move(program), std::move(known), crowded,
                          named<KvFormat>(kv), pages, state_slots}};
}

std::vector<int> step(LoadedModel& self, std::vector<ChunkFields> fields, Array<float, 2> logits,
                      std::vector<std::tuple<Numbers, int, int, int, int>> extras) {
  std::vector<Chunk> chunks;
  for (auto& [tokens, start, pages, adapter, wanted] : fields)
    chunks.push_back(
        {std::move(tokens), start, std::move(pages), adapter.value_or(nullptr), wanted});
  require(extras.empty() || extras.size() == chunks.size(), "some chunks lack their extras");
  for (size_t i = 0; i < extras.size(); ++i) {
    Chunk& c = chunks[i];
    std::tie(c.window_pages, c.state_in, c.state_out, c.second_segment, c.pool_from) =
        std::move(extras[i]);
  }
  int width = self.model.program()->output_width();
  for (const Chunk& chunk : chunks)
    if (chunk.adapter) width = std::max(width, chunk.adapter->outputs());
  require(logits.shape(0) == self.model.check(chunks) && logits.shape(1) >= round_up(width, kGroup),
          "the logits have the wrong shape");
  return self.exclusively([&] {
    return self.model.step(std::move(chunks), {logits.data(), logits.shape(1)});
  });
}

// Returns the number of positions.
template <class T>
int check_kv(LoadedModel& self, int layer, const Array<T, 3>& keys, const Array<T, 3>& values) {
  const auto [heads, head_dim, window] = self.model.cache().layer_at(layer);
  for (const Array<T, 3>* array : {&keys, &values})
    require(array->shape(0) == size_t(heads) && array->shape(1) == keys.shape(1) &&
                keys.shape(1) <= kMaxPosition && array->shape(2) == size_t(head_dim),
            "keys and values must be [heads, length, head_dim]");
  return keys.shape(1);
}

}  // namespace

void bind_model(nb::module_& module) {
  using namespace nb::literals;

  module.def("kv_head_bytes", [](const std::string& format, int head_dim) {
    return kv_head_bytes(named<KvFormat>(format), head_dim);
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
      .def("__init__", construct, "program"_a, "logits"_a, "isa"_a, "devices"_a, "crowded"_a,
           "kv"_a, "pages"_a, "state_slots"_a = 0)
      .def("step", step, "chunks"_a, "logits"_a.noconvert(), "extras"_a = nb::tuple())
      .def("memory",
           [](LoadedModel& self, const std::string& kind, int index) {
             const auto [data, size] = self.model.cache().item(named<MemoryKind>(kind), index);
             return nb::ndarray<nb::numpy, uint8_t>(data, {size}, nb::find(self));
           })
      .def("output_width",
           [](const LoadedModel& self) { return self.model.program()->output_width(); })
      .def(
          "read_kv",
          [](LoadedModel& self, int layer, std::vector<int32_t> pages, Array<float, 3> keys,
             Array<float, 3> values) {
            const int length = check_kv(self, layer, keys, values);
            self.exclusively(
                [&] { self.model.cache().read(layer, pages, length, keys.data(), values.data()); });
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
