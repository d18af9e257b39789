// What sequences remember: KV pages, and slots of recurrent state.
//
// A page holds kPage positions of many layers, so memory is touched a page at a time. Layers with a
// window have pages of their own, which can be given back once the window has passed them.
#pragma once

#include <memory>

#include "runtime/memory.h"
#include "runtime/rows.h"

namespace qiln {

#define QILN_MEMORY_KINDS(X) X(page) X(window_page) X(state)
QILN_ENUM(MemoryKind, QILN_MEMORY_KINDS)

size_t page_bytes_of(KvFormat format, const KvLayer& layer);
void read_position(KvFormat format, const KvHead& head, int position, float* key, float* value);

class KvCache {
 public:
  KvCache(const Program& program, KvFormat format, int pages, int state_slots);

  // From now on each layer is that one of the lender's, in the lender's pages.
  void borrow(const KvCache& lender, const std::vector<int>& layers);

  KvFormat format() const { return format_; }
  KvHead head(int layer, int index, const int32_t* pages) const;
  KvHead head(int layer, int index, const Chunk& chunk) const;
  LatentPages latent(int layer, const int32_t* pages) const;
  float* state(int slot) const {
    return reinterpret_cast<float*>(pool(MemoryKind::state).at(slot));
  }
  std::pair<uint8_t*, size_t> item(MemoryKind kind, int index) const;
  const KvLayer& layer_at(int layer) const;
  void check_pages(const Chunk& chunk) const;
  void check_states(const Chunk& chunk) const;

  // Both arrays are [heads][length][head_dim]. A latent layer has its rotated columns as `values`.
  void read(const Kernels& kernels, int layer, const std::vector<int32_t>& pages, int length,
            float* keys, float* values) const;
  void write(const Kernels& kernels, int layer, const std::vector<int32_t>& pages, int length,
             const float* keys, const float* values);

 private:
  struct Items {
    size_t bytes = 0;  // of each
    int count = 0;
    std::shared_ptr<Memory> memory;

    uint8_t* at(size_t index) const { return memory->as<uint8_t>() + index * bytes; }
  };

  static MemoryKind kind_of(const KvLayer& layer) {
    return layer.window < kMaxPosition ? MemoryKind::window_page : MemoryKind::page;
  }
  const Items& pool(MemoryKind kind) const { return pools_[int(kind)]; }
  void check(const std::vector<int32_t>& pages, int64_t begin, int64_t end) const;

  std::vector<KvLayer> layers_;
  std::vector<size_t> layer_offsets_;
  KvFormat format_;
  int window_ = 0;  // the widest
  Items pools_[3];
};

}  // namespace qiln
