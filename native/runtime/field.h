// An op as it crosses into C++: a tree of values, read by name.
#pragma once

#include <cmath>
#include <string>
#include <variant>
#include <vector>

#include "formats.h"
#include "runtime/check.h"

namespace qiln {

// The member of an enum of formats.h that has this name.
template <class Kind>
Kind named(const std::string& name) {
  int index = 0;
  for (const char* const* known = names_of(Kind{}); *known; ++known, ++index)
    if (name == *known) return Kind(index);
  throw std::invalid_argument("this release does not know '" + name.substr(0, 40) + "'");
}

struct Field {
  using Items = std::vector<Field>;  // of a list, or with names, of a record

  std::string name;
  std::variant<bool, int64_t, double, std::string, Items> value;
  mutable bool was_read = false;

  const Items& items() const { return held<Items>(); }

  const Field* find(const char* key) const {
    for (const Field& item : items())
      if (item.name == key) return item.was_read = true, &item;
    return nullptr;
  }

  const Field& at(const char* key) const {
    if (const Field* found = find(key)) return *found;
    throw std::invalid_argument(std::string("the field ") + key + " is missing");
  }

  template <class T>
  T get(const char* key) const {
    return at(key).as<T>();
  }

  // A field that is added to an op later is read so: older packages lack it.
  template <class T>
  T get(const char* key, T otherwise) const {
    return find(key) ? get<T>(key) : otherwise;
  }

  template <class T>
  T as() const {
    if constexpr (std::is_same_v<T, bool> || std::is_same_v<T, std::string>) {
      return held<T>();
    } else if constexpr (std::is_enum_v<T>) {
      return named<T>(held<std::string>());
    } else if constexpr (std::is_integral_v<T>) {
      if (held<int64_t>() != int64_t(T(held<int64_t>()))) refuse("is out of range");
      return held<int64_t>();
    } else {
      const double number = std::get_if<int64_t>(&value) ? held<int64_t>() : held<double>();
      if (!(std::fabs(number) <= 3.4e38)) refuse("is out of range");
      return number;
    }
  }

  // A field that nobody has read would have changed the maths, so it is refused.
  void require_all_read() const {
    if (!was_read && !name.empty()) refuse("is unknown to this release");
    if (const Items* inner = std::get_if<Items>(&value))
      for (const Field& item : *inner) item.require_all_read();
  }

 private:
  template <class T>
  const T& held() const {
    if (!std::holds_alternative<T>(value)) refuse("has the wrong type");
    return std::get<T>(value);
  }

  [[noreturn]] void refuse(const char* fault) const {
    throw std::invalid_argument("the field '" + name.substr(0, 40) + "' " + fault);
  }
};

}  // namespace qiln
