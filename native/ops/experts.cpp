// A mixture of experts. Each expert sees only the rows that were routed to it.
#include <algorithm>
#include <numeric>

#include "runtime/step.h"

namespace qiln {
namespace {

struct Part {
  SharedInput input;
  Branch branch{};
};
struct Expert {
  Part hidden, down;
};

struct Experts : WideOp {
  int out, x, scores, top_k;
  bool renormalize;
  std::vector<Expert> experts;

  Experts(Program& p, const Field& f) : renormalize(f.get<bool>("renormalize")) {
    x = f.get<int>("x"), scores = f.get<int>("scores"), top_k = f.get<int>("top_k");
    const int count = p.read(scores), width = p.read(x);
    for (const Field& each : f.at("experts").items()) {
      auto& [hidden, down] = experts.emplace_back(Expert{{{width}}, {{0}}});
      hidden.branch = p.branch(hidden.input, each.at("gate"), &f.at("kind"), &each.at("up"));
      down.input.width = p.outputs(hidden.branch);
      down.branch = p.branch(down.input, each.at("down"), nullptr, nullptr);
      require(p.outputs(down.branch) == width && down.input.width == experts[0].down.input.width,
              "an expert has the wrong shape");
      if (int(experts.size()) <= top_k)
        p.bytes_per_token += p.bytes(hidden.branch) + p.bytes(down.branch);
    }
    require(experts.size() == size_t(count) && within(top_k, 1, std::min(count, 1024)),
            "the router does not fit its experts");
    out = p.write(f, width);
  }

  const char* label() const override { return "experts"; }
  void run(Step& step) const override;
};

class ExpertRunner {
 public:
  explicit ExpertRunner(Step& step) : step_(step) {}

  void run(const Experts& op, const std::vector<Row>& rows, const std::vector<Buffer>& buffers);

 private:
  struct Choice {
    int expert, row;
    float weight;
    size_t slot;  // its row among all the experts' rows
  };

  void route(const Experts& op, const std::vector<Row>& rows, Buffer scores);
  void project(const Experts& op, Part Expert::*half, const Buffer* source, Buffer x, Buffer out);

  Step& step_;
  std::vector<Choice> choices_;     // top_k for each row, the best first
  std::vector<size_t> by_slot_;     // indices into choices_
  std::vector<size_t> first_slot_;  // by expert
  std::vector<Row> slot_rows_;
  std::vector<ProjectionInput> inputs_;  // by expert
  Memory outer_, hidden_, blocks_;
};

void ExpertRunner::route(const Experts& op, const std::vector<Row>& rows, Buffer scores) {
  const int count = op.experts.size();
  std::vector<float> weights(count);
  choices_.clear();
  first_slot_.assign(count + 1, 0);
  for (size_t row = 0; row < rows.size(); ++row) {
    float* score = scores.row(row);
    step_.kernels.softmax_weights(score, count, *std::max_element(score, score + count), 1,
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
void ExpertRunner::project(const Experts& op, Part Expert::*half, const Buffer* source, Buffer x,
                           Buffer out) {
  inputs_.clear();
  size_t needed = 0;
  for (size_t e = 0; e < op.experts.size(); ++e) {
    const SharedInput& shared = (op.experts[e].*half).input;
    const size_t first = first_slot_[e];
    inputs_.push_back({x.from(first), slot_rows_.data() + first, int(first_slot_[e + 1] - first),
                       &shared, nullptr});
    needed += ProjectionInput::bytes_needed(step_.kernels, shared, inputs_.back().count);
  }
  uint8_t* blocks = blocks_.reserve<uint8_t>(needed);
  for (ProjectionInput& input : inputs_)
    input.blocks = std::exchange(
        blocks, blocks + ProjectionInput::bytes_needed(step_.kernels, *input.shared, input.count));
  step_.pool.run(by_slot_.size(), [&](size_t slot, int) {
    const Choice& choice = choices_[by_slot_[slot]];
    if (source) std::copy_n(source->row(choice.row), step_.program.widths[op.x], x.row(slot));
    inputs_[choice.expert].quantize(step_.kernels, slot - first_slot_[choice.expert]);
  });
  for (size_t e = 0; e < op.experts.size(); ++e)
    if (inputs_[e].count > 0)
      step_.projector.queue(inputs_[e], (op.experts[e].*half).branch, out.from(first_slot_[e]));
  step_.projector.run();
}

void ExpertRunner::run(const Experts& op, const std::vector<Row>& rows,
                       const std::vector<Buffer>& buffers) {
  route(op, rows, buffers[op.scores]);
  const int width = step_.program.widths[op.x];
  const Buffer outer = reserve_rows(outer_, choices_.size(), width);
  const Buffer hidden = reserve_rows(hidden_, choices_.size(), op.experts[0].down.input.width);
  project(op, &Expert::hidden, &buffers[op.x], outer, hidden);
  project(op, &Expert::down, nullptr, hidden, outer);
  step_.pool.run(rows.size(), [&](size_t row, int) {
    float* out = buffers[op.out].row(row);
    std::fill_n(out, width, 0.0f);
    for (int k = 0; k < op.top_k; ++k) {
      const Choice& choice = choices_[row * op.top_k + k];
      step_.kernels.add_scaled(out, outer.row(choice.slot), choice.weight, width, out);
    }
  });
}

void Experts::run(Step& step) const {
  step.workspace<ExpertRunner>().run(*this, step.rows, step.buffers);
}

}  // namespace

const OpKinds kExpertOps = {{"Experts", add_op<Experts>}};

}  // namespace qiln
