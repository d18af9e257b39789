// How keys and values lie in memory. Every instruction set reads the same layouts.
#pragma once

#include "formats.h"

namespace qiln {

constexpr int kPage = kGroup;  // positions in a KV page, so that attention is a matrix product
constexpr int kRange = 128;    // positions whose attention is summed before a merge

#define QILN_KV_FORMATS(X) X(float32) X(float16) X(mxint8) X(q8)
QILN_ENUM(KvFormat, QILN_KV_FORMATS)

// Keys are [dimension][position] and values [position][dimension], so both are float groups.
// Either way an exponent belongs to one position's 32 dimensions.
struct Mxint8Tile {
  int8_t values[kBlock][kGroup];
  uint8_t exponents[kPage];  // E8M0
};
constexpr int kMxint8FractionBits = 6;

static constexpr size_t kv_tile_bytes(KvFormat format) {
  switch (format) {
    case KvFormat::float32: return kBlock * kGroup * sizeof(float);
    case KvFormat::float16: return kBlock * kGroup * sizeof(Half);
    case KvFormat::mxint8: return sizeof(Mxint8Tile);
    case KvFormat::q8: return kBlock * kGroup;
  }
  return 0;
}

// One head's keys and values in one page.
static constexpr size_t kv_head_bytes(KvFormat format, int head_dim) {
  const size_t floats = format == KvFormat::q8 ? round_up(head_dim, kBlock) + 2 * kPage : 0;
  return floats * sizeof(float) + 2 * steps_in(head_dim, kBlock) * kv_tile_bytes(format);
}

namespace {  // as `static` does above, this keeps each instruction set's copy to itself

// A key is stored as its difference from the page's first key. Some models' keys have a few huge
// dimensions that hardly change from one position to the next, and those would drown the others.
struct Q8Page {
  float *origin, *key_scales, *value_scales;  // the scales are by position
  int8_t *keys, *values;                      // neighbouring terms of a sum lie side by side

  Q8Page(uint8_t* memory, int head_dim)
      : origin(reinterpret_cast<float*>(memory)),
        key_scales(origin + round_up(head_dim, kBlock)),
        value_scales(key_scales + kPage),
        keys(reinterpret_cast<int8_t*>(value_scales + kPage)),
        values(keys + round_up(head_dim, kBlock) * kPage) {}

  int8_t* key(int slot, int d) const { return keys + (d / 2 * kPage + slot) * 2 + d % 2; }
  int8_t* value(int slot, int d) const {
    return values + d / kGroup * kGroup * kPage + (slot / 2 * kGroup + d % kGroup) * 2 + slot % 2;
  }
};

}  // namespace
}  // namespace qiln
