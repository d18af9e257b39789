// Chooses the experts of one row, and what each one's output counts for.
#pragma once

#include <algorithm>
#include <numeric>

#include "runtime/program.h"

namespace qiln {

#define QILN_SCORINGS(X) X(softmax) X(sigmoid)
QILN_ENUM(Scoring, QILN_SCORINGS)

struct Choice {
  int expert;
  float weight;
};

class Router {
 public:
  Router(const Program& p, const Field& f, int count)
      : count_(count),
        top_k_(f.get<int>("top_k")),
        groups_(f.get("groups", 1)),
        top_groups_(f.get("top_groups", 1)),
        group_best_(f.get("group_best", 2)),
        scoring_(f.get("scoring", Scoring::softmax)),
        renormalize_(f.get<bool>("renormalize")),
        eps_(f.get("renormalize_eps", 0.0f)),
        scale_(f.get("scale", 1.0f)),
        bias_(p.floats(f, "selection_bias")),
        expert_scales_(p.floats(f, "expert_scales")) {
    require(within(groups_, 1, count) && count % groups_ == 0 && within(top_groups_, 1, groups_) &&
                within(group_best_, 1, 2) &&
                within(top_k_, 1, std::min(count / groups_ * top_groups_, 1024)),
            "the router does not fit its experts");
    for (const std::vector<float>* each : {&bias_, &expert_scales_})
      require(each->empty() || each->size() == size_t(count),
              "the router needs one number for each expert");
  }

  int top_k() const { return top_k_; }
  size_t scratch_floats() const { return 2 * count_ + groups_; }

  // Gives top_k different experts, the best first, whatever the scores hold.
  void choose(const Kernels& kernels, const float* scores, float* scratch, Choice* choices) const {
    float *weights = scratch, *ranks = scratch + count_;
    float all = 1;  // the weights are still to be divided by this
    if (scoring_ == Scoring::softmax) {
      kernels.softmax_weights(scores, count_, *std::max_element(scores, scores + count_), 1,
                              weights);
      all = std::accumulate(weights, weights + count_, 0.0f);
    } else {
      kernels.softmax_weights(scores, count_, 0, -1, weights);
      for (int e = 0; e < count_; ++e) weights[e] = 1 / (1 + weights[e]);
    }
    bool spoiled = false;
    for (int e = 0; e < count_; ++e) {
      const float rank = bias_.empty() ? weights[e] : weights[e] / all + bias_[e];
      spoiled |= std::isnan(rank);
      ranks[e] = rank > kOutOfGroup ? rank : kOutOfGroup;
    }
    if (top_groups_ < groups_) keep_best_groups(ranks, ranks + count_);
    float chosen = 0;
    for (int k = 0; k < top_k_; ++k) {
      const int best = take_best(ranks, count_);
      choices[k] = {best, weights[best]}, chosen += weights[best];
    }
    const float divisor = spoiled ? NAN : renormalize_ ? chosen + eps_ * all : all;
    for (int k = 0; k < top_k_; ++k) {
      choices[k].weight = choices[k].weight / divisor * scale_;
      if (!expert_scales_.empty()) choices[k].weight *= expert_scales_[choices[k].expert];
    }
  }

 private:
  static constexpr float kOutOfGroup = -1e38f, kTaken = -INFINITY;

  static int take_best(float* ranks, int count) {
    float* best = std::max_element(ranks, ranks + count);
    return *best = kTaken, best - ranks;
  }

  // A group is worth its best expert, or the sum of its two best.
  void keep_best_groups(float* ranks, float* worth) const {
    const int size = count_ / groups_;
    for (int group = 0; group < groups_; ++group) {
      float two[2] = {};
      std::partial_sort_copy(ranks + group * size, ranks + (group + 1) * size, two, two + 2,
                             std::greater<>());
      worth[group] = group_best_ == 1 ? two[0] : two[0] + two[1];
    }
    for (int kept = 0; kept < top_groups_; ++kept) take_best(worth, groups_);
    for (int group = 0; group < groups_; ++group)
      if (worth[group] != kTaken) std::fill_n(ranks + group * size, size, kOutOfGroup);
  }

  int count_, top_k_, groups_, top_groups_, group_best_;
  Scoring scoring_;
  bool renormalize_;
  float eps_, scale_;
  std::vector<float> bias_, expert_scales_;
};

}  // namespace qiln
