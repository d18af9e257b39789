// Loading adapters from Python.
#include "python/bindings.h"

namespace qiln {

using LoraFields = std::tuple<int, int, float, std::string, RawBytes, RawBytes>;

void bind_adapter(nb::module_& module) {
  using namespace nb::literals;

  const auto load = [](Adapter* self, LoadedModel& owner, std::vector<LoraFields> fields,
                       std::optional<std::string> narrow) {
    std::vector<PlainLora> loras;
    for (const auto& [site, rank, scale, format, a, b] : fields)
      loras.push_back(
          {site, rank, scale, named<Format>(format), a.data(), b.data(), a.size(), b.size()});
    nb::gil_scoped_release released;
    new (self) Adapter(owner.model.program(), std::move(loras),
                       narrow ? std::optional(named<Format>(*narrow)) : std::nullopt);
  };
  nb::class_<Adapter>(module, "Adapter")
      .def("__init__", load, "model"_a, "loras"_a, "narrow"_a.none());
}

}  // namespace qiln
