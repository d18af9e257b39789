#include "runtime/memory.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>

#include "formats.h"

namespace qiln {

constexpr size_t kHugePage = 2 << 20;

#ifdef QILN_SANITIZE
constexpr size_t kMappedFrom = size_t{64} << 20;  // a sanitizer guards only what malloc gives
#else
constexpr size_t kMappedFrom = kHugePage;
#endif

Memory::Memory(size_t bytes) : size_(bytes) {
  if (bytes < kMappedFrom) {
    if (posix_memalign(&base_, 64, bytes ? bytes : 1)) throw std::bad_alloc();
    data_ = std::memset(base_, 0, bytes);
    return;
  }
  base_ = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base_ == MAP_FAILED) throw std::bad_alloc();
  data_ = reinterpret_cast<void*>(round_up(reinterpret_cast<uintptr_t>(base_), kHugePage));
#ifdef MADV_HUGEPAGE
  madvise(data_, bytes, MADV_HUGEPAGE);
#endif
}

Memory::~Memory() {
  if (size_ < kMappedFrom) std::free(base_);
  else munmap(base_, size_ + kHugePage);
}

}  // namespace qiln
