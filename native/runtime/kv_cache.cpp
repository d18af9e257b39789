#include "runtime/kv_cache.h"

#include "runtime/check.h"
#include "scalar.h"

namespace qiln {
namespace {

float read_element(KvFormat format, const uint8_t* tile, int index, int slot) {
  if (format == KvFormat::float32) return reinterpret_cast<const float*>(tile)[index];
  if (format == KvFormat::float16) return widen(reinterpret_cast<const Half*>(tile)[index]);
  const auto& mx = *reinterpret_cast<const Mxint8Tile*>(tile);
  return mx.values[index / kGroup][index % kGroup] *
         mx_step(mx.exponents[slot], kMxint8FractionBits);
}

}  // namespace

KvCache::KvCache(const std::vector<KvLayer>& layers, KvFormat format, int pages)
    : layers_(layers), format_(format), pages_(pages) {
  for (const KvLayer& layer : layers) {
    layer_offsets_.push_back(page_bytes_);
    page_bytes_ += layer.heads * head_bytes(format, layer.head_dim);
  }
  require(pages > 0 && page_bytes_ <= (size_t{1} << 46) / pages,
          "the KV cache has an impossible size");
  memory_ = Memory(page_bytes_ * pages);
}

KvHead KvCache::head(int layer, int index, const int32_t* pages) const {
  const int dim = layers_[layer].head_dim;
  return {memory_.as<uint8_t>() + layer_offsets_[layer] + index * head_bytes(format_, dim),
          page_bytes_, pages, dim};
}

const KvLayer& KvCache::layer_at(int layer) const {
  require(size_t(layer) < layers_.size(), "no such layer");
  return layers_[layer];
}

void KvCache::check(const std::vector<int32_t>& pages, int64_t length) const {
  require(within<int64_t>(length, 0, kMaxPosition) && steps_in(length, kPage) <= pages.size(),
          "a sequence has too few KV pages");
  for (int32_t page : pages) require(within(page, 0, pages_ - 1), "no such KV page");
}

void KvCache::read(int layer, const std::vector<int32_t>& pages, int length, float* keys,
                   float* values) const {
  const auto [heads, dim] = layer_at(layer);
  const size_t tile_bytes = kv_tile_bytes(format_),
               values_offset = steps_in(dim, kBlock) * tile_bytes;
  check(pages, length);
  for (int h = 0; h < heads; ++h)
    for (int position = 0; position < length; ++position) {
      const uint8_t* page = head(layer, h, nullptr).memory + pages[position / kPage] * page_bytes_;
      const int slot = position % kPage;
      for (int d = 0; d < dim; ++d) {
        const uint8_t* tile = page + d / kBlock * tile_bytes;
        *keys++ = read_element(format_, tile, d % kBlock * kPage + slot, slot);
        *values++ = read_element(format_, tile + values_offset, slot * kGroup + d % kBlock, slot);
      }
    }
}

void KvCache::write(const Kernels& kernels, int layer, const std::vector<int32_t>& pages,
                    int length, const float* keys, const float* values) {
  const auto [heads, dim] = layer_at(layer);
  check(pages, length);
  for (int h = 0; h < heads; ++h)
    for (int position = 0; position < length; ++position, keys += dim, values += dim)
      kernels.store_kv(format_, head(layer, h, pages.data()), position, keys, values);
}

}  // namespace qiln
