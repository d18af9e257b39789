// The KV pages. A page holds kPage positions of every layer, so memory is touched a page at a time.
#pragma once

#include "runtime/memory.h"
#include "runtime/program.h"

namespace qiln {

class KvCache {
 public:
  KvCache(const std::vector<KvLayer>& layers, KvFormat format, int pages);

  static size_t head_bytes(KvFormat format, int head_dim) {
    return 2 * steps_in(head_dim, kBlock) * kv_tile_bytes(format);
  }

  KvFormat format() const { return format_; }
  KvHead head(int layer, int index, const int32_t* pages) const;
  const KvLayer& layer_at(int layer) const;
  void check(const std::vector<int32_t>& pages, int64_t length) const;

  // Both arrays are [heads][length][head_dim].
  void read(int layer, const std::vector<int32_t>& pages, int length, float* keys,
            float* values) const;
  void write(const Kernels& kernels, int layer, const std::vector<int32_t>& pages, int length,
             const float* keys, const float* values);

 private:
  std::vector<KvLayer> layers_;
  std::vector<size_t> layer_offsets_;
  KvFormat format_;
  int pages_;
  size_t page_bytes_ = 0;
  Memory memory_;
};

}  // namespace qiln
