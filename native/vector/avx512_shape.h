// The width and the register tiles of AVX-512, which the self-test's emulation must share.
#pragma once

namespace qiln {
namespace {
constexpr int kLanes = 16;
}
}  // namespace qiln

#include "vector/types.h"

namespace qiln {
namespace {

constexpr int kFloatTileRows = 8, kFloatTileVectors = 2;
constexpr int kDotTileRows = 4, kDotTileVectors = 2, kDotOffset = 128;
constexpr int kRowDotRows = 8, kRowDotVectors = 2, kRowDotDirectRows = 8;
constexpr size_t kTileLookahead = 8192;  // the fastest on Zen 4
constexpr int kStreams = 8;              // the fastest in plain reads on Ice Lake

}  // namespace
}  // namespace qiln
