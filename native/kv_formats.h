// How keys and values lie in memory. Every instruction set reads the same layouts.
#pragma once

#include "formats.h"

namespace qiln {

constexpr int kPage = kGroup;  // positions in a KV page, so that attention is a matrix product
constexpr int kRange = 128;    // positions whose attention is summed before a merge

#define QILN_KV_FORMATS(X) X(float32) X(float16) X(mxint8)
QILN_ENUM(KvFormat, QILN_KV_FORMATS)

// Keys are [dimension][position] and values [position][dimension], so both are float groups.
// Either way an exponent belongs to one position's 32 dimensions.
struct Mxint8Tile {
  int8_t values[kBlock][kGroup];
  uint8_t exponents[kPage];  // E8M0
};
constexpr int kMxint8FractionBits = 6;

static constexpr size_t kv_tile_bytes(KvFormat format) {
  if (format == KvFormat::mxint8) return sizeof(Mxint8Tile);
  return kBlock * kGroup * (format == KvFormat::float32 ? 4 : 2);
}

}  // namespace qiln
