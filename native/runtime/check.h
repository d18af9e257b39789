// Whatever comes from Python is checked before it is used as a size or an index.
#pragma once

#include <stdexcept>

namespace qiln {

constexpr int kMaxWidth = 1 << 22;     // of any matrix or activation
constexpr int kMaxPosition = 1 << 24;  // positions stay exact as floats
constexpr int kMaxStepRows = 1 << 16;
constexpr int kMaxThreads = 1024;

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

template <class T>
bool within(T value, T low, T high) {
  return low <= value && value <= high;
}

}  // namespace qiln
