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
// On Ice Lake, 8 rows by 2 vectors load so much that they reach only 88% of the dot instruction.
constexpr int kRowDotRows = 6, kRowDotVectors = 4, kRowDotDirectRows = 8;
constexpr size_t kTileLookahead = 8192;  // the fastest on Zen 4
constexpr int kStreams = 16;             // the fastest on Ice Lake
constexpr size_t kStreamsLookahead = 16384;
constexpr int kScreenedRows = 5;  // whole bytes cost no more arithmetic than their halves

}  // namespace
}  // namespace qiln
