// What the runtime calls. One table exists per instruction set, and all give the same bits.
#pragma once

#include "kernels/product_kernels.h"
#include "kv_formats.h"

namespace qiln {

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

constexpr int kSampleBlock = 128;  // logits whose maximum, or whose sum of weights, is kept

struct Kernels : ProductKernels {
  const char* name;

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

  // Sampling. The first returns false if a logit is NaN or +inf.
  bool (*block_peaks)(const float* logits, int count, float* peaks);
  void (*softmax_weights)(const float* logits, int count, float peak, float gain, float* weights);
  void (*block_sums_above)(const float* weights, int count, float floor, float* sums);
};

// Each member is filled with the function of the same name.
// clang-format off
#define QILN_KERNELS(X) \
  QILN_PRODUCT_KERNELS(X) \
  X(normalize) X(rotate) X(activate) X(add_scaled) X(adjust) \
  X(store_kv) X(attend_range) X(merge_partials) X(finish_partial) \
  X(block_peaks) X(softmax_weights) X(block_sums_above)
// clang-format on

}  // namespace qiln
