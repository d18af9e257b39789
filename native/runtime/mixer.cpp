#include "runtime/mixer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace qiln {

void Mixer::route(const Experts& op, const std::vector<Row>& rows, Buffer scores) {
  const int count = op.experts.size();
  std::vector<float> weights(count);
  choices_.clear();
  first_slot_.assign(count + 1, 0);
  for (size_t row = 0; row < rows.size(); ++row) {
    float* score = scores.row(row);
    kernels_.softmax_weights(score, count, *std::max_element(score, score + count), 1,
                             weights.data());
    float all = std::accumulate(weights.begin(), weights.end(), 0.0f), chosen = 0;
    for (int k = 0; k < op.top_k; ++k) {
      const int best = std::max_element(weights.begin(), weights.end()) - weights.begin();
      choices_.push_back({best, int(row), weights[best], 0});
      chosen += weights[best], weights[best] = -1, ++first_slot_[best + 1];
    }
    const float divisor = op.renormalize && !std::isnan(all) ? chosen : all;
    for (int k = 1; k <= op.top_k; ++k) choices_[choices_.size() - k].weight /= divisor;
  }
  std::partial_sum(first_slot_.begin(), first_slot_.end(), first_slot_.begin());
  std::vector<size_t> next = first_slot_;
  by_slot_.resize(choices_.size()), slot_rows_.resize(choices_.size());
  for (size_t index = 0; index < choices_.size(); ++index) {
    Choice& choice = choices_[index];
    choice.slot = next[choice.expert]++;
    by_slot_[choice.slot] = index, slot_rows_[choice.slot] = rows[choice.row];
  }
}

// Runs one half of every expert that has rows. With a `source`, x is first gathered from it.
void Mixer::project(const Experts& op, Branch Expert::*half, const Buffer* source, Buffer x,
                    Buffer out) {
  inputs_.clear();
  size_t needed = 0;
  for (size_t e = 0; e < op.experts.size(); ++e) {
    const Matrix& like = program_.matrices[(op.experts[e].*half).first.matrix];
    const size_t first = first_slot_[e];
    inputs_.push_back({x.from(first), slot_rows_.data() + first, int(first_slot_[e + 1] - first),
                       &like, nullptr});
    needed += ProjectionInput::bytes_needed(kernels_, like, inputs_.back().count);
  }
  uint8_t* blocks = blocks_.reserve<uint8_t>(needed);
  for (ProjectionInput& input : inputs_)
    input.blocks = std::exchange(
        blocks, blocks + ProjectionInput::bytes_needed(kernels_, *input.like, input.count));
  pool_.run(by_slot_.size(), [&](size_t slot, int) {
    const Choice& choice = choices_[by_slot_[slot]];
    if (source) std::copy_n(source->row(choice.row), program_.widths[op.x], x.row(slot));
    inputs_[choice.expert].quantize(kernels_, slot - first_slot_[choice.expert]);
  });
  for (size_t e = 0; e < op.experts.size(); ++e)
    if (inputs_[e].count > 0)
      projector_.queue(inputs_[e], op.experts[e].*half, out.from(first_slot_[e]));
  projector_.run();
}

void Mixer::run(const Experts& op, const std::vector<Row>& rows,
                const std::vector<Buffer>& buffers) {
  route(op, rows, buffers[op.scores]);
  const int width = program_.widths[op.x];
  const Buffer outer = reserve_rows(outer_, choices_.size(), width);
  const Buffer hidden = reserve_rows(hidden_, choices_.size(),
                                     program_.matrices[op.experts[0].down.first.matrix].inputs);
  project(op, &Expert::hidden, &buffers[op.x], outer, hidden);
  project(op, &Expert::down, nullptr, hidden, outer);
  pool_.run(rows.size(), [&](size_t row, int) {
    float* out = buffers[op.out].row(row);
    std::fill_n(out, width, 0.0f);
    for (int k = 0; k < op.top_k; ++k) {
      const Choice& choice = choices_[row * op.top_k + k];
      kernels_.add_scaled(out, outer.row(choice.slot), choice.weight, width, out);
    }
  });
}

}  // namespace qiln
