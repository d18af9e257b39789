// What the runtime calls. One table exists per instruction set, and all give the same bits.
#pragma once

#include "formats.h"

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

struct NormWeights {
  const float* gain;
  const float* bias;  // may be null
  int size;
  float eps;
  bool centered;
};

// One KV head of one layer of one sequence.
struct KvHead {
  uint8_t* memory;  // this head in page 0: its key tiles, then its value tiles
  size_t page_bytes;
  const int32_t* pages;
  int head_dim;
};

struct ScoreRules {
  int window;      // the keys that a query sees, its own included
  float soft_cap;  // 0: none
  float alibi_gain;
  bool alibi_bfloat16;
};

// The queries that share one KV head, for neighbouring tokens: row = token * heads + head.
struct Queries {
  const float* values;  // [rows][head_dim], already scaled
  int first_position;
  int tokens;
  int heads;
  const float* slopes;  // [heads], or null
};

// The pages of one head that the thread will attend to next. There is always at least one.
struct NextPages {
  const uint8_t* pages[kRange / kPage];
  int count;
};

// A row's attention so far: the weighted values, padded to whole groups, then the peak score and
// the sum of weights. That sum is 0 while the row has seen no key.
constexpr int kPartialTail = kSumLanes;
static constexpr size_t partial_floats(int head_dim) {
  return round_up(head_dim, kGroup) + kPartialTail;
}
constexpr int kMaxQueryRows = 64;

// How far ahead of their reading the float products prefetch: a busy server's memory is that slow.
constexpr size_t kPrefetchDistance = 8192;

constexpr int kSampleBlock = 128;  // logits whose maximum, or whose sum of weights, is kept

struct Kernels {
  const char* name;

  // Matrix products. A float one takes int8 weights as plain bytes.
  // `x` of a quantised one is [blocks][rows], and `totals` is [rows][kGroup].
  void (*float_product)(Format, const FloatProduct&);
  void (*quantized_product)(Format, Operands, const void* tiles, int blocks, const void* x,
                            int rows, float* totals);
  // Writes every `block_stride`th block from `blocks` on.
  void (*quantize_row)(Operands, const float* x, const float* column_scales, int width,
                       void* blocks, size_t block_stride);
  size_t (*block_bytes)(Operands);
  // `a` is [rank / kRankStep][inputs / kSumLanes][kRankStep][kSumLanes], zero-padded.
  void (*lora_shrink)(Format, const void* a, int rank, int inputs, const float* scales,
                      const float* x, float* out);

  // Row by row; `out` may be an input.
  void (*normalize)(const NormWeights&, const float* x, float* out);
  void (*rotate)(const float* x, const float* cos, const float* sin, int pairs, bool interleaved,
                 int heads, int head_dim, float* out);
  void (*activate)(Activation, const float* x, const float* factor, int count, float* out);
  void (*add_scaled)(const float* x, const float* branch, float scale, int count, float* out);
  void (*adjust)(const float* x, float scale, float low, float high, float cap, int count,
                 float* out);

  // Attention.
  void (*store_kv)(KvFormat, const KvHead&, int position, const float* key, const float* value);
  void (*attend_range)(KvFormat, const KvHead&, const ScoreRules&, const Queries&, int range,
                       const NextPages&, float* partials);
  void (*merge_partials)(const float* next, int rows, int head_dim, float* partials);
  void (*finish_partial)(const float* partial, int head_dim, float* out);

  // Packing: the tile that serves these input-major weights best; and one output of a group.
  void (*pack_tile)(Format, const float (*weights)[kGroup], void* tile);
  void (*unpack_row)(Format, const uint8_t* group, int output, int inputs, float* out);

  // Sampling. The first returns false if a logit is NaN or +inf.
  bool (*block_peaks)(const float* logits, int count, float* peaks);
  void (*softmax_weights)(const float* logits, int count, float peak, float gain, float* weights);
  void (*block_sums_above)(const float* weights, int count, float floor, float* sums);

  // Reads memory and does nothing else, to measure what decoding is up against.
  uint32_t (*read_memory)(const void* from, size_t bytes);
};

// Each member is filled with the function of the same name.
// clang-format off
#define QILN_KERNELS(X) \
  X(float_product) X(quantized_product) X(quantize_row) X(block_bytes) X(lora_shrink) \
  X(normalize) X(rotate) X(activate) X(add_scaled) X(adjust) \
  X(store_kv) X(attend_range) X(merge_partials) X(finish_partial) \
  X(pack_tile) X(unpack_row) X(block_peaks) X(softmax_weights) X(block_sums_above) X(read_memory)
// clang-format on

}  // namespace qiln
