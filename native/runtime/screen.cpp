#include "runtime/screen.h"

#include <algorithm>
#include <functional>

namespace qiln {
namespace {

constexpr size_t kTaskGroups = 64;  // whose logits one task finishes

constexpr float kPayingShare = 0.02f;  // of each row's logits, as measured with 4 to 16 rows

}  // namespace

HeadScreen::HeadScreen(Step& step) : step_(step), task_counts_(step.pool.devices()) {
  const Program& program = step.program;
  if (program.stages.size() < 2) return;
  const std::optional<Project>& project = program.stages.end()[-2].project;
  if (!project || project->branches.size() != 1) return;
  const Branch& branch = project->branches[0];
  const auto& after = program.stages.back().row_ops;
  if (after.empty()) reach_ = branch.out == program.result ? INFINITY : 0;
  else reach_ = after.size() == 1 ? after[0]->rising_reach(branch.out, program.result) : 0;
  matrix_ = &program.matrices[branch.first.matrix];
  if (matrix_->format == Format::q8_split && !branch.kind && reach_ > 0) branch_ = &branch;
}

// 0 if all must be finished.
size_t HeadScreen::top_k_of(const Row& row) const {
  const int top_k = row.chunk ? row.chunk->top_k : 0;
  return within<int64_t>(top_k, 1, scored() / 2) ? top_k : 0;
}

bool HeadScreen::suits(const ProjectionInput& input) {
  if (input.count > step_.kernels.screened_rows()) return false;
  float finished = 0;
  for (const Row* row = input.rows; row < input.rows + input.count; ++row) {
    if (row->adapter && row->adapter->at(branch_->first.site).active) return false;
    finished += top_k_of(*row) ? share_ : 1;
  }
  // The projector spends as much on joining the halves as on finishing all of a row or so.
  if (finished <= 1 + kPayingShare * input.count) return true;
  share_ *= 0.995f;  // so that it is tried again now and then
  return false;
}

bool HeadScreen::run(const ProjectionInput& input) {
  if (!branch_) return false;
  listed_ = step_.projector.is_shortlisted(*branch_);
  if (!suits(input)) return false;
  const size_t rows = input.count, groups = matrix_->groups();
  const size_t padded = round_up(groups, kSumLanes);
  const size_t level_bytes = 2 * screened_half_bytes(matrix_->inputs);
  auto* known = known_.reserve<uint32_t>(rows * groups * kGroup);
  auto* peaks = peaks_.reserve<float>(rows * padded);
  auto* guesses = guesses_.reserve<int32_t>(rows * padded);
  auto* levels = levels_.reserve<int8_t>(rows * level_bytes);
  ranks_.reserve<int64_t>(rows * groups);
  rows_.resize(rows), floors_.resize(rows);
  step_.pool.run(rows, [&](size_t row, int) {
    rows_[row] = {step_.row(branch_->out, row), known + row * groups * kGroup,
                  peaks + row * padded,         guesses + row * padded,
                  levels + row * level_bytes,   matrix_->offset(step_.kernels, input.x.row(row))};
    step_.kernels.begin_screening(input.blocks, rows, matrix_->inputs, row, rows_[row]);
  });
  bound(input);
  step_.pool.run(rows, [&](size_t row, int) { find_floor(row, top_k_of(input.rows[row])); });
  std::atomic<size_t> finished{0};
  step_.pool.run(steps_in(scored(), kTaskGroups), [&](size_t task, int) {
    size_t count = 0;
    for (size_t row = 0; row < rows; ++row) {
      const size_t first = task * kTaskGroups;
      const size_t own = finish_above_floor(row, first, std::min(scored(), first + kTaskGroups));
      if (top_k_of(input.rows[row])) count += own;
    }
    if (count) finished.fetch_add(count, std::memory_order_relaxed);
  });
  const size_t screened =
      std::count_if(input.rows, input.rows + rows, [&](const Row& row) { return top_k_of(row); });
  if (screened) share_ += (float(finished) / (screened * scored() * kGroup) - share_) / 8;
  return true;
}

void HeadScreen::bound(const ProjectionInput& input) {
  const Reading reading = step_.projector.reading;
  const int streams = step_.kernels.screened_streams(input.count, reading.streams);
  const auto first_task = [&](int device) {
    return step_.projector.first_task(*matrix_, listed_, device, streams);
  };
  for (size_t device = 0; device < task_counts_.size(); ++device)
    task_counts_[device] = first_task(device).step;
  const std::vector<float>& bias = branch_->first.bias;
  step_.pool.run_on_devices(task_counts_, [&](int device, uint32_t index, int) {
    const TaskGroups task = first_task(device).after(index);
    const uint8_t* groups[kMaxStreams];
    size_t numbers[kMaxStreams];
    const int count = task.count();
    for (int i = 0; i < count; ++i) groups[i] = matrix_->group(numbers[i] = task[i]);
    // Each row's results lie in places of their own, too many for the processor to follow.
    for (int i = 0; i < count; ++i)
      for (const ScreenedRow& row : rows_) {
        fetch<true>({row.logits + numbers[i] * kGroup, sizeof(float) * kGroup});
        fetch<true>({row.known + numbers[i] * kGroup, sizeof(uint32_t) * kGroup});
      }
    step_.kernels.bound_logits(
        {groups, count, matrix_->inputs, input.blocks, input.count, reading.lookahead_of(count)},
        numbers, matrix_->outputs, bias.empty() ? nullptr : bias.data(), rows_.data());
  });
}

void HeadScreen::find_floor(size_t index, size_t top_k) {
  const ScreenedRow& row = rows_[index];
  const size_t groups = scored();
  floors_[index] = -INFINITY;
  if (!top_k) return;
  int64_t* ranks = ranks_.as<int64_t>() + index * groups;
  for (size_t i = 0; i < groups; ++i)
    ranks[i] = row.guesses[group_at(i)] * (int64_t{1} << 32) + group_at(i);
  std::partial_sort(ranks, ranks + top_k, ranks + groups, std::greater<int64_t>());
  float least = INFINITY;
  for (size_t i = 0; i < top_k; ++i) {
    const size_t group = uint32_t(ranks[i]);
    const Output best = output_of(group, row.guesses[group] & (kGroup - 1));
    uint32_t low;
    step_.kernels.low_products(&best.low, &best.low, 1, row.levels, matrix_->inputs, &low);
    least = std::min(least, exact(row, best, low));
  }
  // What follows the head must not round a logit that is left unfinished up to one of the top k.
  least = std::min(least, reach_);
  const float margin = reach_ < INFINITY ? 1e-3f * reach_ : 1e-5f * std::fabs(least) + 1e-20f;
  if (least >= -reach_ && least < INFINITY) floors_[index] = least - margin;
}

size_t HeadScreen::finish_above_floor(size_t index, size_t first, size_t end) const {
  const ScreenedRow& row = rows_[index];
  const float floor = floors_[index];
  const size_t stride = split_stride(steps_in(matrix_->inputs, kBlock));
  for (size_t i = first; i < end; ++i)
    if (const size_t group = group_at(i); !(row.peaks[group] < floor))
      fetch({row.logits + group * kGroup, sizeof(float) * kGroup});
  Output firsts[kTaskGroups];
  uint16_t places[kTaskGroups * kGroup];  // in this task's groups
  size_t count = 0;
  for (size_t i = 0; i < end - first; ++i) {
    const size_t group = group_at(first + i), start = group * kGroup;
    if (row.peaks[group] < floor) continue;
    firsts[i] = output_of(group, 0);
    const size_t size = std::min<size_t>(kGroup, matrix_->outputs - start);
    for (size_t at = 0; at < size; ++at)
      places[count] = i * kGroup + at, count += !(row.logits[start + at] < floor);
  }
  const auto output_at = [&](size_t i) {
    const size_t place = places[std::min(i, count - 1)], within = place % kGroup;
    const Output& base = firsts[place / kGroup];
    return Output{base.number + within, base.scale + within, base.low + within * stride};
  };
  const auto fetch_rest = [&](const Output& output) {
    __builtin_prefetch(output.scale), __builtin_prefetch(row.known + output.number);
  };
  if (!count) return 0;
  // The list is cut into runs that are read side by side, as the projector's groups are.
  const size_t run = steps_in(count, kLowStreams);
  for (size_t i = 0; i < count; i += run)
    fetch({output_at(i).low, stride}), fetch_rest(output_at(i));
  for (size_t i = 0; i < run; ++i) {
    Output outputs[kLowStreams];
    const uint8_t *halves[kLowStreams], *later[kLowStreams];
    int streams = 0;
    for (size_t at = i; at < count; at += run, ++streams) {
      const Output next = output_at(at + 1);
      outputs[streams] = output_at(at), halves[streams] = outputs[streams].low;
      later[streams] = next.low, fetch_rest(next);
    }
    uint32_t lows[kLowStreams];
    step_.kernels.low_products(halves, later, streams, row.levels, matrix_->inputs, lows);
    for (int s = 0; s < streams; ++s)
      row.logits[outputs[s].number] = exact(row, outputs[s], lows[s]);
  }
  return count;
}

HeadScreen::Output HeadScreen::output_of(size_t number, int index) const {
  const SplitGroup group(matrix_->group(number), steps_in(matrix_->inputs, kBlock));
  return {number * kGroup + index, reinterpret_cast<const float*>(group.scales) + index,
          group.low_row(index)};
}

// The same bits as the projector's.
float HeadScreen::exact(const ScreenedRow& row, const Output& output, uint32_t low) const {
  const int32_t whole = row.known[output.number] + low;
  const float plain = float(whole) * (*output.scale * row.scale) + row.offset;
  const std::vector<float>& bias = branch_->first.bias;
  return bias.empty() ? plain : plain + bias[output.number];
}

}  // namespace qiln
