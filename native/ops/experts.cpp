// A mixture of experts. Each expert sees only the rows that were routed to it.
#include "ops/routing.h"
#include "runtime/step.h"

namespace qiln {
namespace {

struct Part {
  SharedInput input;
  Branch branch{};
};
struct Expert {
  Part hidden, down;
  std::optional<Branch> up{};  // with a clamp, which must see gate and up before they are joined
};

// (clip(up, -limit, limit) + 1) * gate * sigmoid(slope * gate), with the gate at most `limit`.
struct Clamp {
  float limit, slope;

  void apply(const Kernels& kernels, float* gate, float* up, int count) const {
    kernels.adjust(gate, slope, -INFINITY, slope * limit, 0, count, gate);
    kernels.adjust(up, 1, -limit, limit, 0, count, up);
    const float undo = 1 / slope;
    for (int i = 0; i < count; ++i) up[i] = (up[i] + 1) * undo;
    kernels.activate(Activation::silu, gate, up, count, gate);
  }
};

struct Experts : WideOp {
  int out, x, scores;
  Router router;
  std::optional<Clamp> clamp;
  std::vector<Expert> experts;
  bool one_input_form = true;  // every expert can read the same quantised row
  bool feeds_down = true;      // each group of hidden values is a block for `down`, as it is

  Experts(Program& p, const Field& f)
      : x(f.get<int>("x")), scores(f.get<int>("scores")), router(p, f, p.read(scores)) {
    const int width = p.read(x);
    const Field& kind = f.at("kind");
    if (const Field* given = f.find("clamp")) {
      clamp = {given->get<float>("limit"), given->get<float>("slope")};
      require(clamp->limit > 0 && clamp->slope > 0, "a clamp needs a positive limit and slope");
    }
    for (const Field& each : f.at("experts").items()) {
      auto& [hidden, down, up] = experts.emplace_back(Expert{{{width}}, {{0}}});
      if (clamp) {
        hidden.branch = p.branch(hidden.input, each.at("gate"), nullptr, nullptr);
        up = p.branch(hidden.input, each.at("up"), nullptr, nullptr);
      } else if (const Field* gate = each.find("gate")) {
        hidden.branch = p.branch(hidden.input, *gate, &kind, &each.at("up"));
      } else {
        hidden.branch = p.branch(hidden.input, each.at("up"), &kind, nullptr);
      }
      down.input.width = p.outputs(hidden.branch);
      down.branch = p.branch(down.input, each.at("down"), nullptr, nullptr);
      require(p.outputs(down.branch) == width && down.input.width == inner() &&
                  (!up || p.outputs(*up) == inner()),
              "an expert has the wrong shape");
      one_input_form &= hidden.input.forms == experts[0].hidden.input.forms;
      feeds_down &= down.input.quantizes_by_block();
      if (int(experts.size()) <= router.top_k())
        p.bytes_per_token +=
            p.bytes(hidden.branch) + p.bytes(down.branch) + (up ? p.bytes(*up) : 0);
    }
    require(experts.size() == size_t(p.read(scores)), "the router does not fit its experts");
    feeds_down &= !clamp;
    out = p.write(f, width);
  }

  int inner() const { return experts[0].down.input.width; }
  const char* label() const override { return "experts"; }
  void run(Step& step) const override;
};

// A slot is one row's visit to one expert. The slots of an expert lie together.
class ExpertRunner {
 public:
  explicit ExpertRunner(Step& step) : step_(step) {}

  void run(const Experts& op);

 private:
  struct Visit {
    const Expert* expert;
    size_t first_slot;
    ProjectionInput hidden, down;
  };
  struct Slot {
    size_t visit, row;
  };

  void route(const Experts& op);
  void lay_out(const Experts& op, Buffer outer, Buffer hidden);
  void gather(const Experts& op);

  Step& step_;
  std::vector<Choice> choices_;     // top_k for each row, the best first
  std::vector<size_t> slot_of_;     // by choice
  std::vector<size_t> first_slot_;  // by expert
  std::vector<Visit> visits_;       // of the experts that have rows
  std::vector<Slot> slots_;
  std::vector<Row> slot_rows_;
  Memory scratch_, outer_, hidden_, up_, blocks_;
};

void ExpertRunner::route(const Experts& op) {
  const size_t rows = step_.rows.size(), top_k = op.router.top_k();
  choices_.resize(rows * top_k);
  const Buffer scratch = reserve_rows(scratch_, step_.pool.threads(), op.router.scratch_floats());
  step_.pool.run(rows, [&](size_t row, int thread) {
    op.router.choose(step_.kernels, step_.row(op.scores, row), scratch.row(thread),
                     &choices_[row * top_k]);
  });
  // Counting leaves each expert's end, and filling from the back brings that down to its start.
  first_slot_.assign(op.experts.size() + 1, 0);
  for (const Choice& choice : choices_) ++first_slot_[choice.expert];
  std::partial_sum(first_slot_.begin(), first_slot_.end(), first_slot_.begin());
  slot_of_.resize(choices_.size()), slots_.resize(choices_.size());
  slot_rows_.resize(choices_.size());
  for (size_t index = choices_.size(); index-- > 0;) {
    const size_t slot = slot_of_[index] = --first_slot_[choices_[index].expert];
    slots_[slot].row = index / top_k, slot_rows_[slot] = step_.rows[index / top_k];
  }
}

void ExpertRunner::lay_out(const Experts& op, Buffer outer, Buffer hidden) {
  const auto bytes_of = [&](const ProjectionInput& input) {
    return round_up(ProjectionInput::bytes_needed(step_.kernels, *input.shared, input.count), 64);
  };
  visits_.clear();
  size_t needed = 0;
  for (size_t e = 0; e < op.experts.size(); ++e) {
    const size_t first = first_slot_[e], end = first_slot_[e + 1];
    if (first == end) continue;
    const Expert& expert = op.experts[e];
    const auto input = [&](Buffer x, const Part& part) {
      return ProjectionInput{x.from(first), &slot_rows_[first], int(end - first), &part.input, {}};
    };
    for (size_t slot = first; slot < end; ++slot) slots_[slot].visit = visits_.size();
    visits_.push_back({&expert, first, input(outer, expert.hidden), input(hidden, expert.down)});
    needed += bytes_of(visits_.back().hidden) + bytes_of(visits_.back().down);
  }
  uint8_t* blocks = blocks_.reserve<uint8_t>(needed);
  for (Visit& visit : visits_)
    for (ProjectionInput* input : {&visit.hidden, &visit.down})
      input->blocks = std::exchange(blocks, blocks + bytes_of(*input));
}

void ExpertRunner::gather(const Experts& op) {
  if (step_.rows.size() == 1 && op.one_input_form) {  // a lone row needs no phase of its own
    visits_[0].hidden.x = step_.buffers[op.x];
    visits_[0].hidden.quantize(step_.kernels, 0);
    for (Visit& visit : visits_) visit.hidden = visits_[0].hidden;
    return;
  }
  step_.pool.run(slots_.size(), [&](size_t slot, int) {
    const Visit& visit = visits_[slots_[slot].visit];
    const size_t row = slot - visit.first_slot;
    std::copy_n(step_.row(op.x, slots_[slot].row), step_.program.widths[op.x],
                visit.hidden.x.row(row));
    visit.hidden.quantize(step_.kernels, row);
  });
}

void ExpertRunner::run(const Experts& op) {
  route(op);
  const int width = step_.program.widths[op.x];
  const Buffer outer = reserve_rows(outer_, slots_.size(), width);
  const Buffer hidden = reserve_rows(hidden_, slots_.size(), op.inner());
  const Buffer up = op.clamp ? reserve_rows(up_, slots_.size(), op.inner()) : Buffer{};
  lay_out(op, outer, hidden);
  gather(op);

  Projector& projector = step_.projector;
  for (const Visit& visit : visits_) {
    const Expert& expert = *visit.expert;
    projector.queue(visit.hidden, expert.hidden.branch, hidden.from(visit.first_slot),
                    op.feeds_down ? &visit.down : nullptr);
    if (expert.up) projector.queue(visit.hidden, *expert.up, up.from(visit.first_slot));
  }
  projector.run();
  if (!op.feeds_down)
    step_.pool.run(slots_.size(), [&](size_t slot, int) {
      if (op.clamp) op.clamp->apply(step_.kernels, hidden.row(slot), up.row(slot), op.inner());
      const Visit& visit = visits_[slots_[slot].visit];
      visit.down.quantize(step_.kernels, slot - visit.first_slot);
    });
  for (const Visit& visit : visits_)
    projector.queue(visit.down, visit.expert->down.branch, outer.from(visit.first_slot));
  projector.run();

  const size_t top_k = op.router.top_k();
  step_.pool.run(step_.rows.size(), [&](size_t row, int) {
    float* out = step_.row(op.out, row);
    std::fill_n(out, width, 0.0f);
    for (size_t index = row * top_k; index < (row + 1) * top_k; ++index)
      step_.kernels.add_scaled(out, outer.row(slot_of_[index]), choices_[index].weight, width, out);
  });
}

void Experts::run(Step& step) const { step.workspace<ExpertRunner>().run(*this); }

}  // namespace

const OpKinds kExpertOps = {{"Experts", add_op<Experts>}};

}  // namespace qiln
