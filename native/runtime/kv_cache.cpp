#include "runtime/kv_cache.h"

#include <algorithm>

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

size_t page_bytes_of(KvFormat format, const KvLayer& layer) {
  return layer.rotary ? kPage * LatentRow(format, layer.head_dim, layer.rotary).bytes
                      : layer.heads * kv_head_bytes(format, layer.head_dim);
}

void read_position(KvFormat format, const KvHead& head, int position, float* key, float* value) {
  const int dim = head.head_dim, slot = position % kPage;
  const size_t tile_bytes = kv_tile_bytes(format),
               values_offset = steps_in(dim, kBlock) * tile_bytes;
  uint8_t* page = head.memory + head.pages[position / kPage] * head.page_bytes;
  for (int d = 0; d < dim; ++d) {
    if (format == KvFormat::q8) {
      const Q8Page q8(page, dim);
      key[d] = q8.origin[d] + *q8.key(slot, d) * q8.key_scales[slot];
      value[d] = *q8.value(slot, d) * q8.value_scales[slot];
      continue;
    }
    const uint8_t* tile = page + d / kBlock * tile_bytes;
    key[d] = read_element(format, tile, d % kBlock * kPage + slot, slot);
    value[d] = read_element(format, tile + values_offset, slot * kGroup + d % kBlock, slot);
  }
}

KvCache::KvCache(const Program& program, KvFormat format, int pages, int state_slots)
    : layers_(program.kv_layers), format_(format) {
  for (const KvLayer& layer : layers_) {
    size_t& bytes = pools_[int(kind_of(layer))].bytes;
    layer_offsets_.push_back(bytes);
    bytes += page_bytes_of(format, layer);
    if (layer.window < kMaxPosition) window_ = std::max(window_, layer.window);
  }
  Items& states = pools_[int(MemoryKind::state)];
  states.bytes = program.state_floats * sizeof(float);
  for (Items& items : pools_) {
    items.count = &items == &states ? state_slots : pages;
    require(pages > 0 && items.count >= 0 &&
                items.bytes <= (size_t{1} << 46) / std::max(items.count, 1),
            "the KV cache has an impossible size");
    items.memory = std::make_shared<Memory>(items.bytes * items.count);
  }
}

void KvCache::borrow(const KvCache& lender, const std::vector<int>& layers) {
  require(format_ == lender.format_ && layers.size() == layers_.size(),
          "borrowed KV has another format, or too few layers");
  for (size_t i = 0; i < layers.size(); ++i) {
    const KvLayer &own = layers_[i], &lent = lender.layer_at(layers[i]);
    require(own.heads == lent.heads && own.head_dim == lent.head_dim && own.window == lent.window &&
                own.rotary == lent.rotary,
            "borrowed KV has another shape");
  }
  for (size_t i = 0; i < layers.size(); ++i) layer_offsets_[i] = lender.layer_offsets_[layers[i]];
  for (MemoryKind kind : {MemoryKind::page, MemoryKind::window_page})
    pools_[int(kind)] = lender.pool(kind);
}

KvHead KvCache::head(int layer, int index, const int32_t* pages) const {
  const int dim = layers_[layer].head_dim;
  const Items& items = pool(kind_of(layers_[layer]));
  return {items.at(0) + layer_offsets_[layer] + index * kv_head_bytes(format_, dim), items.bytes,
          pages, dim};
}

KvHead KvCache::head(int layer, int index, const Chunk& chunk) const {
  const bool own =
      kind_of(layers_[layer]) == MemoryKind::window_page && !chunk.window_pages.empty();
  return head(layer, index, (own ? chunk.window_pages : chunk.pages).data());
}

LatentPages KvCache::latent(int layer, const int32_t* pages) const {
  const KvHead only = head(layer, 0, pages);
  return {format_, only.memory, only.page_bytes, pages, only.head_dim, layers_[layer].rotary};
}

std::pair<uint8_t*, size_t> KvCache::item(MemoryKind kind, int index) const {
  require(within(index, 0, pool(kind).count - 1), "no such page or state slot");
  return {pool(kind).at(index), pool(kind).bytes};
}

const KvLayer& KvCache::layer_at(int layer) const {
  require(size_t(layer) < layers_.size(), "no such layer");
  return layers_[layer];
}

void KvCache::check(const std::vector<int32_t>& pages, int64_t begin, int64_t end) const {
  require(within<int64_t>(end, 0, kMaxPosition) && steps_in(end, kPage) <= pages.size(),
          "a sequence has too few KV pages");
  for (size_t index = std::max<int64_t>(begin, 0) / kPage; index < pages.size(); ++index)
    require(within(pages[index], 0, pool(MemoryKind::page).count - 1), "no such KV page");
}

void KvCache::check_pages(const Chunk& chunk) const {
  if (pool(MemoryKind::page).bytes) check(chunk.pages, 0, chunk.end());
  if (window_)
    check(chunk.window_pages.empty() ? chunk.pages : chunk.window_pages, chunk.start - window_ + 1,
          chunk.end());
}

void KvCache::check_states(const Chunk& chunk) const {
  const Items& states = pool(MemoryKind::state);
  require(!states.bytes || (within(chunk.state_out, 0, states.count - 1) &&
                            (chunk.start == 0 || within(chunk.state_in, 0, states.count - 1))),
          "the model has recurrent layers, and a chunk names no state slots that exist");
  require(!chunk.settled || (chunk.start > 0 && chunk.state_in != chunk.state_out &&
                             within<int64_t>(chunk.settled, 1, chunk.tokens.size() - 1)),
          "settled tokens need a state before them, and further tokens in another slot");
}

void KvCache::read(const Kernels& kernels, int layer, const std::vector<int32_t>& pages, int length,
                   float* keys, float* values) const {
  const int heads = layer_at(layer).heads, dim = layers_[layer].head_dim;
  check(pages, 0, length);
  if (const int rotary = layers_[layer].rotary) {
    const LatentRow layout(format_, dim, rotary);
    std::vector<float> row(layout.columns);
    for (int position = 0; position < length; ++position) {
      kernels.read_latent(latent(layer, pages.data()), position, row.data());
      keys = std::copy_n(&row[0], dim, keys);
      values = std::copy_n(&row[layout.latent], rotary, values);
    }
    return;
  }
  for (int h = 0; h < heads; ++h)
    for (int position = 0; position < length; ++position, keys += dim, values += dim)
      read_position(format_, head(layer, h, pages.data()), position, keys, values);
}

void KvCache::write(const Kernels& kernels, int layer, const std::vector<int32_t>& pages,
                    int length, const float* keys, const float* values) {
  const int heads = layer_at(layer).heads, dim = layers_[layer].head_dim;
  check(pages, 0, length);
  if (const int rotary = layers_[layer].rotary) {
    for (int position = 0; position < length; ++position, keys += dim, values += rotary)
      kernels.store_latent(latent(layer, pages.data()), position, keys, values);
    return;
  }
  for (int h = 0; h < heads; ++h)
    for (int position = 0; position < length; ++position, keys += dim, values += dim)
      kernels.store_kv(format_, head(layer, h, pages.data()), position, keys, values);
}

}  // namespace qiln
