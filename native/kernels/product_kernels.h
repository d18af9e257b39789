// The part of the kernel table that packs and multiplies matrices.
#pragma once

#include "kernels/rotated/layout.h"

namespace qiln {

// totals[row][column] = sum over i of x[row][i] * weights[i][column], for one group, i ascending.
struct FloatProduct {
  const void* weights;
  int inputs;
  const float* x;
  size_t x_stride;
  int rows;
  float* totals;
  size_t totals_stride;
  bool accumulate;  // go on from what `totals` holds
};

// How far ahead of their reading the float products prefetch: a busy server's memory is that slow.
constexpr size_t kPrefetchDistance = 8192;

constexpr int kMaxStreams = 16;
constexpr int kMaxProductTotals = 2 * kMaxProductRows;  // rows times groups, in one product

// Groups of a rotated matrix, which are read side by side, and a band of rows.
struct RotatedProduct {
  const uint8_t* const* groups;
  int count, inputs;
  const uint8_t* band;
  int rows;
  size_t lookahead;  // the bytes that are prefetched ahead, over all the groups
  // By group, if given: where its first row's results will be copied to, which is prefetched.
  float* const* results = nullptr;
  size_t result_stride = 0;
};

// How a thread reads weights that few rows meet. Processors differ in the fastest way.
struct Reading {
  int streams;
  size_t lookahead;  // over all of them

  // For a task that has only `count` streams. Fewer than four must look further to keep memory
  // busy.
  __attribute__((always_inline)) size_t lookahead_of(int count) const {
    return count >= streams || streams <= 4 ? lookahead
                                            : lookahead * (count > 4 ? count : 4) / streams;
  }
};

// One row of a step, while its logits are screened.
struct ScreenedRow {
  float* logits;
  uint32_t* known;   // by output: its integer sum, but for the low halves
  float* peaks;      // by group: the greatest bound
  int32_t* guesses;  // by group: the greatest estimate, in order, with its output in the low bits
  int8_t* levels;    // of the even quads, and then of the odd ones
  float offset, scale = 0, length = 0;
};
constexpr int kLowStreams = 8;
static constexpr size_t screened_half_bytes(int width) {
  return round_up(round_up(width, kBlock) / 2, kSplitPadding);
}

// `streams` runs of `bytes`, `stride` apart, read side by side.
struct MemoryRead {
  const uint8_t* from;
  size_t bytes, stride;
  int streams;
  size_t lookahead;  // 0 leaves prefetching to the processor
};

struct ProductKernels {
  Reading usual_reading;

  // Matrix products. A float one takes int8 weights as plain bytes.
  // `x` of a block format's is [blocks][rows], and `totals` is [rows][kGroup].
  void (*float_product)(Format, const FloatProduct&);
  void (*block_product)(Format, const Codebook*, Operands, const uint8_t* group, int blocks,
                        const void* x, int rows, float* totals);
  // Writes every `block_stride`th block from `blocks` on.
  void (*quantize_row)(Operands, const float* x, const float* column_scales, int width,
                       void* blocks, size_t block_stride);
  size_t (*block_bytes)(Operands);
  // `a` is [rank / kRankStep][inputs / kSumLanes][kRankStep][kSumLanes], zero-padded.
  void (*lora_shrink)(Format, const void* a, int rank, int inputs, const float* scales,
                      const float* x, float* out);
  void (*spread_totals)(const float* totals, int rows, float* out, size_t stride);

  // Packing: the tile that serves these input-major weights best; and one output of a group.
  void (*pack_tile)(Format, const float (*weights)[kGroup], void* tile);
  void (*unpack_row)(Format, const Codebook*, const uint8_t* group, int output, int inputs,
                     float* out);

  // The rotated formats. Rotated rows are padded to whole blocks. A `band` has rotated_row_bytes
  // for each of its `rows`.
  void (*rotate_row)(const float* x, const float* column_scales, int width, float* rotated);
  void (*quantize_rotated)(Format, const float* rotated, int width, uint8_t* band, int row,
                           int rows);
  size_t (*rotated_row_bytes)(Format, int width);
  // `totals` is [count][rows][kGroup].
  void (*rotated_product)(Format, const RotatedProduct&, float* totals);
  int (*direct_rows)();  // up to which weights are decoded into registers
  int (*streams_at)(Format, int rows, int wanted);  // the groups that one product should take
  void (*round_rotated)(Format, const float (*weights)[kGroup], int inputs, const Compensation&,
                        uint8_t* group);
  void (*unpack_rotated_row)(Format, const uint8_t* group, int output, int inputs, float* out);

  // Screening a q8_split head. `begin_screening` fills in a row's levels, scale and length, and
  // leaves its band fit only for `bound_logits`. `numbers` are the groups', and `bias` may be null.
  int (*screened_rows)();                         // the most for which it can pay
  int (*screened_streams)(int rows, int wanted);  // as `streams_at`, for the high halves
  void (*begin_screening)(uint8_t* band, int rows, int width, int row, ScreenedRow&);
  void (*bound_logits)(const RotatedProduct&, const size_t* numbers, int outputs, const float* bias,
                       const ScreenedRow* rows);
  // Of up to kLowStreams outputs, side by side. As many `later` ones are prefetched meanwhile.
  void (*low_products)(const uint8_t* const* halves, const uint8_t* const* later, int count,
                       const int8_t* levels, int width, uint32_t* out);

  // Reads memory and does nothing else, to measure what decoding is up against.
  uint32_t (*read_memory)(const MemoryRead&);
};

// clang-format off
#define QILN_PRODUCT_KERNELS(X) \
  X(float_product) X(block_product) X(quantize_row) X(block_bytes) X(lora_shrink) \
  X(pack_tile) X(unpack_row) X(read_memory) X(spread_totals) \
  X(rotate_row) X(quantize_rotated) X(rotated_row_bytes) X(rotated_product) X(round_rotated) \
  X(direct_rows) X(streams_at) X(screened_rows) X(screened_streams) \
  X(unpack_rotated_row) X(begin_screening) X(bound_logits) X(low_products)
// clang-format on

}  // namespace qiln
