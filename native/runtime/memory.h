// Zeroed, aligned memory that the system provides only as it is touched.
#pragma once

#include <cstddef>
#include <utility>

namespace qiln {

class Memory {
 public:
  Memory() = default;
  explicit Memory(size_t bytes);  // throws std::bad_alloc
  Memory(Memory&& other) noexcept { *this = std::move(other); }
  Memory& operator=(Memory&& other) noexcept {
    std::swap(base_, other.base_), std::swap(data_, other.data_), std::swap(size_, other.size_);
    return *this;
  }
  ~Memory();

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }
  size_t size() const { return size_; }

  // Room for `count` items. Growing loses the contents.
  template <class T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > size_) *this = Memory(count * sizeof(T));
    return as<T>();
  }

 private:
  void* base_ = nullptr;
  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace qiln
