// Loading adapters from Python.
#include "python/bindings.h"

namespace qiln {
namespace {

// The site, the rank, the scale, the factors' format, A and B.
using LoraFields = std::tuple<int, int, float, std::string, RawBytes, RawBytes>;
// The site; its size; the indices, format and values of its own rows; then PlainLora's vectors.
using OwnFields = std::tuple<int, int, std::vector<int>, std::string, RawBytes, FloatVector,
                             FloatVector, FloatVector, FloatVector>;

std::vector<float> copied(const FloatVector& values) {
  return {values.data(), values.data() + values.size()};
}

void load(Adapter* self, LoadedModel& owner, const std::vector<LoraFields>& factors,
          const std::optional<std::string>& narrow, const std::vector<OwnFields>& own,
          bool classifies) {
  std::vector<PlainLora> loras;
  std::map<int, size_t> places;
  for (const auto& [site, rank, scale, format, a, b] : factors) {
    places[site] = loras.size();
    loras.push_back(
        {site, rank, scale, named<Format>(format), a.data(), b.data(), a.size(), b.size()});
  }
  for (const auto& [site, size, indices, format, rows, magnitudes, bias, added_bias, gain] : own) {
    if (places.emplace(site, loras.size()).second)
      loras.push_back({site, 0, 0, Format::float32, nullptr, nullptr, 0, 0});
    PlainLora& lora = loras[places[site]];
    lora.size = size, lora.rows = {indices, named<Format>(format), rows.data(), rows.size()};
    lora.magnitudes = copied(magnitudes), lora.gain = copied(gain);
    lora.bias = copied(bias), lora.added_bias = copied(added_bias);
  }
  nb::gil_scoped_release released;
  new (self) Adapter(owner.model.program(), std::move(loras),
                     narrow ? std::optional(named<Format>(*narrow)) : std::nullopt, classifies);
}

}  // namespace

void bind_adapter(nb::module_& module) {
  using namespace nb::literals;

  nb::class_<Adapter>(module, "Adapter")
      .def("__init__", load, "model"_a, "loras"_a, "narrow"_a.none(), "own"_a = nb::list(),
           "classifies"_a = false)
      .def("outputs", &Adapter::outputs);
}

}  // namespace qiln
