// Running a model from Python.
#include "python/bindings.h"

namespace qiln {
namespace {

using ChunkFields =
    std::tuple<std::vector<int32_t>, int, std::vector<int32_t>, std::optional<const Adapter*>, int>;

void construct(LoadedModel* self, const ProgramBuilder& builder, int logits, const std::string& isa,
               const std::vector<std::pair<int, std::vector<int>>>& devices, bool crowded,
               const std::string& kv, int pages) {
  Program program = builder.program;
  program.finish(logits);
  std::vector<Device> known;
  for (const auto& [threads, cpus] : devices) known.push_back({threads, cpus});
  new (self) LoadedModel{builder.weights,
                         {kernels_named(isa), std::move(program), std::move(known), crowded,
                          named<KvFormat>(kv), pages}};
}

void step(LoadedModel& self, std::vector<ChunkFields> fields, Array<float, 2> logits) {
  std::vector<Chunk> chunks;
  for (auto& [tokens, start, pages, adapter, wanted] : fields)
    chunks.push_back(
        {std::move(tokens), start, std::move(pages), adapter.value_or(nullptr), wanted});
  require(logits.shape(0) == self.model.check(chunks) &&
              logits.shape(1) >= round_up(self.model.program()->vocabulary, kGroup),
          "the logits have the wrong shape");
  self.exclusively([&] { self.model.step(std::move(chunks), {logits.data(), logits.shape(1)}); });
}

// Returns the number of positions.
template <class T>
int check_kv(LoadedModel& self, int layer, const Array<T, 3>& keys, const Array<T, 3>& values) {
  const auto [heads, head_dim] = self.model.cache().layer_at(layer);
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
    return KvCache::head_bytes(named<KvFormat>(format), head_dim);
  });

  nb::class_<LoadedModel>(module, "Model")
      .def("__init__", construct)
      .def("step", step, "chunks"_a, "logits"_a.noconvert())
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
