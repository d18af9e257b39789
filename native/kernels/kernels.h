// What the runtime calls. One table exists per instruction set, and all give the same bits.
#pragma once

#include "kernels/product_kernels.h"
#include "latent_rows.h"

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
  bool causal;     // if not, the window reaches as far ahead as it does back
  int bias_reach;  // the distance beyond which a relative bias stays the same
};

// One head's relative biases: by distance, with the outermost repeated for a whole vector.
static constexpr size_t bias_floats(int reach) { return 2 * (size_t(reach) + kSumLanes); }
// One query as integers, and their scale.
static constexpr size_t query_shorts(int head_dim) { return round_up(head_dim, kBlock) + 2; }

// The queries that share one KV head, for neighbouring tokens: row = token * heads + head.
struct Queries {
  const float* values;  // [rows][head_dim], already scaled
  int first_position;
  int tokens;
  int heads;
  const float* slopes;       // [heads], or null
  const float* biases;       // [heads][bias_floats], or null
  int length;                // of the text, if attention is not causal
  const int16_t* levels;     // [rows][query_shorts], for q8 pages
  const int* visible_until;  // [tokens]: the last key that each sees; null if that is its own
  const uint8_t* hidden;  // [tokens][kRange]: the keys of the range that were not chosen; or null
  unsigned hidden_pages;  // a bit for each page of the range that is hidden from all of them

  __attribute__((always_inline)) bool skips(int position) const {
    return hidden_pages >> position % kRange / kPage & 1;
  }

  // The position after the last key that any of them sees.
  __attribute__((always_inline)) int end(const ScoreRules& rules) const {
    const int own = first_position + tokens, reach = own + rules.window - 1;
    if (visible_until) return visible_until[tokens - 1] + 1;
    return rules.causal ? own : reach < length ? reach : length;
  }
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

// Two-way attention in 16-bit integers. One head's keys and values lie in ranges of kRange
// positions: a scale for each key, one for each dimension of the values, the keys, and the values.
static constexpr size_t short_range_floats(int head_dim) {
  return kRange + (1 + kRange) * round_up(head_dim, kSumLanes);
}
static constexpr size_t short_scratch_floats(int head_dim) {
  return 2 * kMaxQueryRows * round_up(head_dim, kSumLanes);
}

// Up to kMaxQueryRows queries of one head, which all see the same `length` keys.
struct ShortAttention {
  const float* const* queries;
  float* const* out;
  int rows, head_dim;
  float scale;
  const float* ranges;
  int length;
  float* scratch;
};

// One token of one head of a recurrent layer. With dt = softplus(step), within [low, high], the
// state decays by exp(-exp(log_rate) * dt). The delta rule then writes sigmoid(beta) times the
// error in what the key recalls; Mamba-2, which has no beta, writes dt times the value.
struct Recurrence {
  const float *query, *key, *value;
  float* out;
  int key_dim, value_dim;
  float step, log_rate;
  const float* beta = nullptr;
  float low = 0, high = __builtin_inff();
  float skip = 0;  // how much of the value goes straight to the output
};
constexpr int kRecurredTokens = 16;  // the most in one call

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
  void (*multiply)(const float* x, const float* factor, int count, float* out);
  void (*gate)(const float* x, const float* gates, int columns_each, int count, float* out);
  float (*dot)(const float* a, const float* b, int count);
  float (*peak_of)(const float* x, int count);  // the largest size; NaN if any is NaN

  // Recurrent layers. `weights` is [count][width] and then the bias. A state is
  // [value_dim / kGroup][key_dim][kGroup], and `to` may be `from`.
  void (*convolve)(const float* const* taps, const float* weights, int count, int width,
                   float* out);
  void (*recur)(const Recurrence* tokens, int count, const float* from, float* to);

  // Attention. `store_kv` returns false if what it has stored is not finite.
  void (*quantize_queries)(const float* queries, int rows, int head_dim, int16_t* levels);
  bool (*store_kv)(KvFormat, const KvHead&, int position, const float* key, const float* value);
  void (*attend_range)(KvFormat, const KvHead&, const ScoreRules&, const Queries&, int range,
                       const NextPages&, float* partials);
  void (*merge_partials)(const float* next, int rows, int head_dim, float* partials);
  void (*finish_partial)(const float* partial, int head_dim, float* out);
  void (*store_shorts_range)(const float* const* keys, const float* const* values, int count,
                             int head_dim, float* range);
  void (*attend_shorts)(const ShortAttention&);

  // Latent attention. Its partials are those of a head of `rank` columns.
  bool (*store_latent)(const LatentPages&, int position, const float* latent, const float* key);
  void (*read_latent)(const LatentPages&, int position, float* out);
  void (*place_latent_query)(const LatentPages&, const float* latent, const float* rotated,
                             float scale, int lane, LatentQueries&);
  void (*attend_latent)(const LatentPages&, const LatentQueries&, int range, float* scratch,
                        float* partials);

  // Sampling. The first returns false if a logit is NaN or +inf.
  bool (*block_peaks)(const float* logits, int count, float* peaks);
  void (*softmax_weights)(const float* logits, int count, float peak, float gain, float* weights);
  void (*block_sums_above)(const float* weights, int count, float floor, float* sums);
};

// Each member is filled with the function of the same name.
// clang-format off
#define QILN_KERNELS(X) \
  QILN_PRODUCT_KERNELS(X) \
  X(normalize) X(rotate) X(activate) X(add_scaled) X(adjust) X(multiply) X(gate) X(peak_of) \
  X(dot) X(convolve) X(recur) X(quantize_queries) \
  X(store_kv) X(attend_range) X(merge_partials) X(finish_partial) \
  X(store_shorts_range) X(attend_shorts) \
  X(store_latent) X(read_latent) X(place_latent_query) X(attend_latent) \
  X(block_peaks) X(softmax_weights) X(block_sums_above)
// clang-format on

}  // namespace qiln
