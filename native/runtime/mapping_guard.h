// Reading a mapped file past its end kills a process, so a truncated package would take a server
// with it. Under a guard such a read gives zeros instead, and the guard says that it happened.
#pragma once

#include <cstddef>

namespace qiln {

class MappingGuard {
 public:
  MappingGuard(const void* start, size_t bytes);
  MappingGuard(const MappingGuard&) = delete;
  ~MappingGuard();

  bool tripped() const;

  struct Range;

 private:
  Range* range_;
};

}  // namespace qiln
