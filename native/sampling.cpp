#include "sampling.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "runtime/check.h"

namespace qiln {
namespace {

// SplitMix64, scaled to [0, 1).
double next_uniform(uint64_t& state) {
  uint64_t z = state += 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return ((z ^ z >> 31) >> 11) * 0x1p-53;
}

float kth_largest(std::vector<float> values, size_t k) {
  std::nth_element(values.begin(), values.begin() + (k - 1), values.end(), std::greater<float>());
  return values[k - 1];
}

// Softmax weights, of which the largest is 1, and their sums by block.
class Distribution {
 public:
  Distribution(const Kernels& kernels, const float* logits, int count, float peak,
               float temperature)
      : kernels_(kernels), count_(count), sums_(steps_in(count, kSampleBlock)) {
    thread_local std::vector<float> storage;
    if (storage.size() < size_t(count)) storage.resize(count);
    weights_ = storage.data();
    kernels.softmax_weights(logits, count, peak, std::min(1 / temperature, 1e30f), weights_);
  }

  float weight(int index) const { return weights_[index]; }

  // Drops the weights that are not above `floor`, and returns the sum of the rest.
  double keep_above(float floor) {
    kernels_.block_sums_above(weights_, count_, floor_ = floor, sums_.data());
    return mass_ = std::accumulate(sums_.begin(), sums_.end(), 0.0);
  }

  // Rounding can leave a little over at the end, which goes to the last one kept.
  int draw(double uniform) const {
    double left = uniform * mass_;
    size_t block = 0;
    for (size_t b = 0; b < sums_.size(); ++b) {
      if (sums_[b] == 0) continue;
      block = b;
      if (left < sums_[b]) break;
      left -= sums_[b];
    }
    int chosen = block * kSampleBlock;
    for (int i = chosen, end = std::min(i + kSampleBlock, count_); i < end; ++i) {
      if (weights_[i] <= floor_) continue;
      chosen = i;
      if ((left -= weights_[i]) < 0) break;
    }
    return chosen;
  }

 private:
  const Kernels& kernels_;
  int count_;
  float* weights_;
  std::vector<float> sums_;
  float floor_ = 0;
  double mass_ = 0;
};

// A token is in the nucleus if the likelier ones weigh less than top_p. When a draw is not, neither
// is anything less likely, so the next draw leaves those out: a few rounds replace a sort.
int draw_from_nucleus(Distribution distribution, const SamplingRules& rules, uint64_t seed) {
  const double total = distribution.keep_above(0);
  if (rules.min_p > 0) distribution.keep_above(std::nextafter(rules.min_p, 0.0f));
  for (;;) {
    const int token = distribution.draw(next_uniform(seed));
    if (rules.top_p >= 1) return token;
    const double likelier = distribution.keep_above(distribution.weight(token));
    if (likelier == 0 || likelier < rules.top_p * total) return token;
  }
}

float find_peaks(const Kernels& kernels, const float* logits, int count,
                 std::vector<float>& peaks) {
  require(count > 0, "there are no logits");
  peaks.resize(steps_in(count, kSampleBlock));
  require(kernels.block_peaks(logits, count, peaks.data()), "a logit is NaN or infinite");
  const float peak = *std::max_element(peaks.begin(), peaks.end());
  require(std::isfinite(peak), "every token is banned");
  return peak;
}

}  // namespace

int sample(const Kernels& kernels, const float* logits, int count, const SamplingRules& rules,
           uint64_t seed) {
  require(rules.temperature >= 0 && rules.top_k >= 0 && rules.top_p >= 0 &&
              within(rules.min_p, 0.0f, 1.0f),
          "a sampling setting is out of range");
  SamplingRules bounded = rules;
  bounded.temperature = std::min(rules.temperature, 1e30f);
  std::vector<float> peaks;
  const float peak = find_peaks(kernels, logits, count, peaks);
  const size_t k = rules.top_k;
  if (k == 0 || k >= size_t(count))
    return draw_from_nucleus({kernels, logits, count, peak, bounded.temperature}, rules, seed);

  // k blocks reach this bound, so the k best logits do too.
  const float bound = k <= peaks.size() ? kth_largest(peaks, k) : -INFINITY;
  std::vector<int> tokens;
  std::vector<float> candidates;
  for (size_t block = 0; block < peaks.size(); ++block) {
    if (peaks[block] < bound) continue;
    for (int i = block * kSampleBlock, end = std::min(i + kSampleBlock, count); i < end; ++i)
      if (logits[i] >= bound) tokens.push_back(i), candidates.push_back(logits[i]);
  }
  const float least = kth_largest(candidates, k);
  // The others are taken out, or they would decide where the sums' blocks end.
  tokens.erase(
      std::remove_if(tokens.begin(), tokens.end(), [&](int i) { return logits[i] < least; }),
      tokens.end());
  candidates.clear();
  for (int token : tokens) candidates.push_back(logits[token]);
  return tokens[draw_from_nucleus(
      {kernels, candidates.data(), int(tokens.size()), peak, bounded.temperature}, rules, seed)];
}

double log_sum_exp(const Kernels& kernels, const float* logits, int count) {
  std::vector<float> peaks;
  const float peak = find_peaks(kernels, logits, count, peaks);
  return peak + std::log(Distribution(kernels, logits, count, peak, 1).keep_above(0));
}

}  // namespace qiln
