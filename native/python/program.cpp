// Building a step program from Python.
#include "python/bindings.h"

namespace qiln {
namespace {

// From JSON's types. None is a field that is left out, and "is" only labels a record.
Field field_of(std::string name, nb::handle value, int depth = 0) {
  require(depth < 16, "an op is nested too deeply");
  Field::Items items;
  if (nb::isinstance<nb::dict>(value)) {
    for (const auto [key, item] : nb::borrow<nb::dict>(value))
      if (std::string text = nb::str(key).c_str(); text != "is" && !item.is_none())
        items.push_back(field_of(text.empty() ? "?" : text, item, depth + 1));
  } else if (nb::isinstance<nb::list>(value) || nb::isinstance<nb::tuple>(value)) {
    for (nb::handle item : value) items.push_back(field_of("", item, depth + 1));
  } else {
    if (bool flag; nb::try_cast(value, flag, false)) return {name, flag};
    if (int64_t whole; nb::try_cast(value, whole, false)) return {name, whole};
    if (double number; nb::try_cast(value, number)) return {name, number};
    return {name, std::string(nb::str(value).c_str())};
  }
  return {name, std::move(items)};
}

}  // namespace

void bind_program(nb::module_& module) {
  using namespace nb::literals;

  module.def("op_kinds", [] {
    std::vector<std::string> names;
    for (const auto& kind : Program::kinds()) names.push_back(kind.first);
    return names;
  });
  nb::class_<ProgramBuilder>(module, "Program")
      .def(
          "__init__",
          [](ProgramBuilder* self, RawBytes weights) {
            new (self) ProgramBuilder{weights, {weights.data(), weights.size()}};
          },
          "weights"_a.noconvert())
      .def("add", [](ProgramBuilder& self, const std::string& kind,
                     nb::dict fields) { self.program.add(kind, field_of("", fields)); })
      .def("low_half_bytes",
           [](ProgramBuilder& self) {
             size_t bytes = 0;
             for (const Matrix& matrix : self.program.matrices)
               if (matrix.format == Format::q8_split) bytes += matrix.bytes() / 2;
             return bytes;
           })
      .def("bytes_per_token", [](ProgramBuilder& self) { return self.program.bytes_per_token; })
      .def("whole_inputs", [](ProgramBuilder& self) { return self.program.whole_inputs; })
      .def("kv_layers", [](ProgramBuilder& self) {
        std::vector<std::tuple<int, int, int, int>> shapes;
        for (const auto [heads, size, window, rotary] : self.program.kv_layers)
          shapes.push_back({heads, size, window, rotary});
        return shapes;
      });
}

}  // namespace qiln
