// How a latent cache lies in memory: one row for each position, which all heads share.
#pragma once

#include "kv_formats.h"

namespace qiln {
namespace {  // as in kv_formats.h

// A row is blocks of the latent, blocks of the rotated key, and for the formats of bytes a tail.
// That has a byte for each block: in mxint8 its exponent, and in q8 its step, as a multiple of its
// part's unit. In q8 and float16 the two units follow, as floats. A unit is the size of one level
// when attention widens the part to 16-bit integers.
struct LatentRow {
  static constexpr int kMostUnits = 16;

  int latent, columns;  // both padded to whole blocks
  bool in_integers;
  size_t steps, units, bytes;

  constexpr LatentRow(KvFormat format, int rank, int rotary)
      : latent(round_up(rank, kBlock)),
        columns(latent + round_up(rotary, kBlock)),
        in_integers(format == KvFormat::q8 || format == KvFormat::float16),
        steps(columns * (kv_tile_bytes(format) / (kBlock * kGroup))),
        units(steps + (steps == size_t(columns) ? round_up(columns / kBlock, sizeof(float)) : 0)),
        bytes(units + (in_integers ? 2 * sizeof(float) : 0)) {}
};

}  // namespace

struct LatentPages {
  KvFormat format;
  uint8_t* memory;  // this layer in page 0
  size_t page_bytes;
  const int32_t* pages;
  int rank, rotary;
};

// The queries that meet a range together. Each is one head of one token, and takes one lane.
constexpr int kLatentQueries = 96;
constexpr int kLatentStride = 112;  // an odd number of cache lines, so that rows use every set

struct LatentQueries {
  int count;
  int32_t positions[kLatentQueries];
  float steps[2][kLatentQueries];  // in integers: the size of one level, in each part
  float* columns;                  // [column][kLatentStride]; floats, or pairs of integers
};

// A range's rows as the products read them, and its scores.
static constexpr size_t latent_scratch_floats(int rank, int rotary) {
  return kRange *
         (round_up(rank, kBlock) + round_up(rotary, kBlock) + 2 * kSumLanes + 2 * kLatentStride);
}

}  // namespace qiln
