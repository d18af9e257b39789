// Drawing a token, without sorting the vocabulary.
#pragma once

#include "kernels/kernels.h"

namespace qiln {

struct SamplingRules {
  float temperature;
  int64_t top_k;  // 0: off
  float top_p, min_p;
};

int sample(const Kernels& kernels, const float* logits, int count, const SamplingRules& rules,
           uint64_t seed);
double log_sum_exp(const Kernels& kernels, const float* logits, int count);

}  // namespace qiln
