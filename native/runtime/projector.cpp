#include "runtime/projector.h"

#include <algorithm>
#include <cmath>

namespace qiln {
namespace {

constexpr int kBand = 64;            // rows of one task: their totals stay in the first-level cache
constexpr uint32_t kPanelBands = 4;  // meet all of a matrix in turn, from the second-level cache
constexpr size_t kPrefetchBytes = 192 << 10;  // well within any second-level cache
constexpr int kShrinkRows = 16;               // rows of one LoRA task

size_t row_bytes(const Kernels& kernels, const SharedInput& shared, size_t form) {
  const InputForm& own = shared.forms[form];
  if (own.rotated) return kernels.rotated_row_bytes(*own.rotated, shared.width);
  return steps_in(shared.width, kBlock) * kernels.block_bytes(own.operands);
}

void add_bias(const float* __restrict bias, int rows, float* __restrict totals) {
  for (int row = 0; row < rows; ++row, totals += kGroup)
    for (int i = 0; i < kGroup; ++i) totals[i] += bias[i];
}

}  // namespace

size_t ProjectionInput::bytes_needed(const Kernels& kernels, const SharedInput& shared,
                                     size_t rows) {
  size_t bytes = 0;
  for (size_t form = 0; form < shared.forms.size(); ++form)
    bytes += rows * row_bytes(kernels, shared, form);
  return bytes;
}

// A band is [block][row], so that the kernel reads it from front to back.
uint8_t* ProjectionInput::band(const Kernels& kernels, size_t form, int first_row) const {
  uint8_t* start = blocks + first_row * row_bytes(kernels, *shared, form);
  while (form-- > 0) start += count * row_bytes(kernels, *shared, form);
  return start;
}

void ProjectionInput::quantize(const Kernels& kernels, int row) const {
  const int first_row = row / kBand * kBand, rows = std::min(kBand, count - first_row);
  const int width = shared->width;
  for (size_t form = 0; form < shared->forms.size(); ++form) {
    const auto& [operands, scales, order, rotated] = shared->forms[form];
    uint8_t* const start = band(kernels, form, first_row);
    float* const scratch = rotated || !order.empty() ? scratch_row(width) : nullptr;
    if (rotated) {
      kernels.rotate_row(x.row(row), scales.data(), width, scratch);
      kernels.quantize_rotated(*rotated, scratch, width, start, row - first_row, rows);
      continue;
    }
    for (size_t i = 0; i < order.size(); ++i) scratch[i] = x.row(row)[order[i]];
    kernels.quantize_row(operands, scratch ? scratch : x.row(row),
                         scales.empty() ? nullptr : scales.data(), width,
                         start + (row - first_row) * kernels.block_bytes(operands), rows);
  }
}

void ProjectionInput::quantize_block(const Kernels& kernels, const float* values, size_t block,
                                     int first_row, int rows) const {
  // These rows lie as the blocks of one long row would.
  for (size_t form = 0; form < shared->forms.size(); ++form) {
    const Operands operands = shared->forms[form].operands;
    kernels.quantize_row(
        operands, values, nullptr, rows * kBlock,
        band(kernels, form, first_row) + block * rows * kernels.block_bytes(operands), 1);
  }
}

Projector::Projector(const Kernels& kernels, const Program& program, ThreadPool& pool)
    : reading(kernels.usual_reading),
      kernels_(kernels),
      program_(program),
      pool_(pool),
      cursors_(pool.threads()),
      task_counts_(pool.devices()) {}

int Projector::most_streams(const Projection& first, const Projection* second, int rows) const {
  int streams = kMaxStreams;
  for (const Projection* projection : {&first, second}) {
    if (!projection) continue;
    const Format format = program_.matrices[projection->matrix].format;
    if (!is_rotated(format)) return 1;
    streams =
        std::min(streams, kernels_.streams_at(format, std::min(rows, kBand), reading.streams));
  }
  return streams;
}

// More streams are faster, but make fewer tasks, which the threads may then share unevenly.
int Projector::best_streams(const std::vector<Work>& works) const {
  int most = 1, best = 1;
  for (const Work& work : works) most = std::max(most, work.most_streams);
  float soonest = INFINITY;
  for (int streams = most; streams > 0; --streams) {
    float total = 0, longest = 0;
    for (const Work& work : works) {
      const uint32_t own = std::min(streams, work.most_streams);
      const uint32_t tasks = (work.groups + own - 1) / own;
      const uint32_t count = (work.groups + tasks - 1) / tasks;
      // A task's time, in groups. Beyond direct rows, an odd group has a slower register tile.
      const float extra = work.rows <= kernels_.direct_rows() ? 0.6f : count % 2 ? 0.3f : 0.1f;
      const float each = count + extra;
      total += each * tasks * steps_in(work.rows, kBand), longest = std::max(longest, each);
    }
    // The fifth is for threads that run at different speeds.
    const float time = (std::ceil(total / (longest * pool_.threads()) - 0.01f) + 0.2f) * longest;
    if (time < soonest) soonest = time, best = streams;
  }
  return best;
}

TaskGroups Projector::first_task(const Matrix& matrix, bool shortlisted, int device,
                                 int streams) const {
  if (!shortlisted) return TaskGroups::first(matrix.slices[device], streams);
  TaskGroups task = TaskGroups::first({pool_.share_start(device, shortlist.size()),
                                       pool_.share_start(device + 1, shortlist.size()), nullptr},
                                      streams);
  task.list = shortlist.data();
  return task;
}

PrefetchPlan Projector::prefetch_plan(const std::vector<Branch>& branches) const {
  PrefetchPlan plan(pool_.threads());
  const auto most = [&](const Branch& branch) {
    return most_streams(branch.first, branch.second ? &*branch.second : nullptr, 1);
  };
  std::vector<Work> works;
  for (const Branch& branch : branches)
    works.push_back({uint32_t(program_.matrices[branch.first.matrix].groups()), 1, most(branch)});
  const int streams = best_streams(works);
  for (int thread = 0; thread < pool_.threads(); ++thread) {
    const auto first_task_of = [&](const Branch& branch) {
      return first_task(program_.matrices[branch.first.matrix], false, pool_.device_of(thread),
                        std::min(streams, most(branch)));
    };
    size_t tasks = 0, bytes = 0;
    for (const Branch& branch : branches) tasks += first_task_of(branch).step;
    size_t skip = pool_.first_task(thread, tasks);
    const auto add = [&](const Projection& projection, TaskGroups task) {
      const Matrix& matrix = program_.matrices[projection.matrix];
      const size_t count = task.count(), size = std::min((kPrefetchBytes - bytes) / count,
                                                         group_bytes(matrix.format, matrix.inputs));
      for (size_t i = 0; size && i < count; ++i)
        plan[thread].push_back({matrix.group(task[i]), size});
      bytes = size ? bytes + count * size : kPrefetchBytes;
    };
    for (const Branch& branch : branches) {
      const TaskGroups first = first_task_of(branch);
      const size_t skipped = std::min(skip, first.step);
      skip -= skipped;
      for (size_t task = skipped; task < first.step && bytes < kPrefetchBytes; ++task) {
        add(branch.first, first.after(task));
        if (branch.second) add(*branch.second, first.after(task));
      }
    }
  }
  return plan;
}

Projector::Product Projector::plan(const ProjectionInput& input, const Projection* projection) {
  const size_t first_run = runs_.size();
  for (int row = 0, end; projection && row < input.count; row = end) {
    const Adapter* adapter = input.rows[row].adapter;
    // A run ends with its band, at the latest.
    const int limit = std::min(input.count, (row / kShrinkRows + 1) * kShrinkRows);
    for (end = row + 1; end < limit && input.rows[end].adapter == adapter;) ++end;
    if (!adapter || !adapter->at(projection->site).active) continue;
    const Lora& lora = adapter->at(projection->site);
    runs_.push_back({&lora, input.x, row, end - row, input.shared->width, hidden_size_});
    hidden_size_ += round_up((end - row) * round_up(lora.rank, kRankStep), 16);
  }
  Product product{projection, first_run, runs_.size()};
  if (!projection) return product;
  const Matrix& matrix = program_.matrices[projection->matrix];
  if (matrix.proxy)
    product.from_proxy = matrix.proxy->multiply(input.x.data, input.x.stride, input.count);
  for (int row = 0; !matrix.mean_row.empty() && row < input.count; ++row)
    product.offsets.push_back(matrix.offset(kernels_, input.x.row(row)));
  return product;
}

void Projector::queue(const ProjectionInput& input, const Branch& branch, Buffer out,
                      const ProjectionInput* next) {
  jobs_.push_back({input, plan(input, &branch.first),
                   plan(input, branch.second ? &*branch.second : nullptr), branch.kind, out, next,
                   is_shortlisted(branch)});
}

void Projector::shrink() {
  float* hidden = hidden_.reserve<float>(hidden_size_);
  // An adapter's matrices for one input lie together, so one thread takes them in turn.
  shrink_order_.clear();
  for (const LoraRun& run : runs_) shrink_order_.push_back(&run);
  std::sort(shrink_order_.begin(), shrink_order_.end(), [](const LoraRun* a, const LoraRun* b) {
    return std::pair(a->first_row, a) < std::pair(b->first_row, b);
  });
  pool_.run(runs_.size(), [&](size_t index, int) {
    const LoraRun& run = *shrink_order_[index];
    const Lora& lora = *run.lora;
    for (int row = 0; row < run.rows; ++row)
      kernels_.lora_shrink(lora.format, lora.a, lora.rank, run.inputs, lora.scales.data(),
                           run.x.row(run.first_row + row),
                           hidden + run.hidden + row * round_up(lora.rank, kRankStep));
  });
}

void Projector::multiply_base(const Job& job, const Product& product, TaskGroups task,
                              int first_row, int rows, float* totals) const {
  const Matrix& matrix = program_.matrices[product.projection->matrix];
  const size_t group = task[0];
  if (is_rotated(matrix.format)) {
    const uint8_t* groups[kMaxStreams];
    float* results[kMaxStreams];
    for (size_t i = 0; i < task.count(); ++i)
      groups[i] = matrix.group(task[i]), results[i] = job.out.row(first_row) + task[i] * kGroup;
    const uint8_t* band = job.input.band(kernels_, product.projection->form, first_row);
    kernels_.rotated_product(
        matrix.format,
        {groups, int(task.count()), matrix.inputs, band, rows, reading.lookahead_of(task.count()),
         &product == &job.first ? results : nullptr, job.out.stride},
        totals);
    for (size_t i = 0; !product.offsets.empty() && i < task.count(); ++i)
      for (int row = 0; row < rows; ++row)
        for (float offset = product.offsets[first_row + row], *end = totals + kGroup; totals < end;)
          *totals++ += offset;
  } else if (matrix.proxy) {
    const size_t outputs = matrix.outputs, first = group * kGroup;
    std::fill_n(totals, rows * kGroup, 0.0f);
    for (int row = 0; row < rows; ++row)
      std::copy_n(&product.from_proxy[(first_row + row) * outputs + first],
                  std::min<size_t>(kGroup, outputs - first), totals + row * kGroup);
  } else if (matrix.form) {
    kernels_.block_product(matrix.format, matrix.codebook, matrix.form->operands,
                           matrix.group(group), steps_in(matrix.inputs, kBlock),
                           job.input.band(kernels_, product.projection->form, first_row), rows,
                           totals);
  } else {
    kernels_.float_product(matrix.format,
                           {matrix.group(group), matrix.inputs, job.input.x.row(first_row),
                            job.input.x.stride, rows, totals, kGroup, false});
  }
}

void Projector::multiply(const Job& job, const Product& product, TaskGroups task, int first_row,
                         int rows, float* totals) const {
  const auto in_band = [&](const LoraRun& run) {
    return run.first_row >= first_row && run.first_row < first_row + rows;
  };
  const size_t count = task.count();
  size_t replaced = 0;  // rows whose adapter has its own weights for a whole group
  for (size_t i = product.first_run; i < product.end_run; ++i)
    for (size_t stream = 0; in_band(runs_[i]) && stream < count; ++stream)
      if (runs_[i].lora->replaces(task[stream])) replaced += runs_[i].rows;
  if (replaced == count * rows) std::fill_n(totals, replaced * kGroup, 0.0f);
  else multiply_base(job, product, task, first_row, rows, totals);
  const std::vector<float>& bias = product.projection->bias;
  for (size_t stream = 0; stream < count; ++stream, totals += rows * kGroup) {
    if (!bias.empty()) add_bias(&bias[task[stream] * kGroup], rows, totals);
    for (size_t i = product.first_run; i < product.end_run; ++i)
      if (const LoraRun& run = runs_[i]; in_band(run))
        adapt(run, task[stream], {totals + (run.first_row - first_row) * kGroup, kGroup});
  }
}

void Projector::adapt(const LoraRun& run, size_t group, Buffer totals) const {
  run.lora->apply(kernels_, group, run.x.row(run.first_row), run.x.stride,
                  hidden_.as<float>() + run.hidden, run.rows, totals.data, totals.stride);
}

// The outputs that adapters have beyond the base model's: added tokens, or more labels.
void Projector::add_outputs(const Job& job) {
  for (size_t i = job.first.first_run; i < job.first.end_run; ++i) {
    const LoraRun& run = runs_[i];
    if (!run.lora->added_groups) continue;
    pool_.run(run.lora->added_groups, [&](size_t index, int) {
      const size_t group = run.lora->groups - 1 - index;
      adapt(run, group, {job.out.row(run.first_row) + group * kGroup, job.out.stride});
    });
  }
}

void Projector::compute(const Job& job, TaskGroups task, int first_row, Cursor& cursor) const {
  alignas(64) float first[kMaxProductTotals * kGroup], second[kMaxProductTotals * kGroup];
  const int rows = std::min(kBand, job.input.count - first_row), count = task.count();
  // The kernels prefetch from a distance, which leaves a gap wherever a thread jumps.
  if (cursor.job != &job || task[0] - cursor.group > 1) {
    if (cursor.job != &job && rows < kBand)
      fetch({job.input.blocks,
             ProjectionInput::bytes_needed(kernels_, *job.input.shared, std::min(rows, 8))});
    for (const Projection* projection : {job.first.projection, job.second.projection})
      for (int i = 0; projection && i < count; ++i)
        fetch({program_.matrices[projection->matrix].group(task[i]),
               std::max<size_t>(kPrefetchDistance / count, 1024)});
  }
  cursor = {&job, task[0]};
  // The rows of the result have left this core's cache since they were last written. Rotated
  // products fetch them as they go.
  const bool fetches = job.input.count > kernels_.direct_rows() &&
                       !is_rotated(program_.matrices[job.first.projection->matrix].format);
  for (int row = 0; fetches && row < rows; ++row)
    fetch<true>({job.out.row(first_row + row) + task[0] * kGroup, sizeof(float) * kGroup});
  multiply(job, job.first, task, first_row, rows, first);
  if (job.second.projection) multiply(job, job.second, task, first_row, rows, second);
  if (job.kind)
    kernels_.activate(*job.kind, first, job.second.projection ? second : nullptr,
                      count * rows * kGroup, first);
  for (int i = 0; i < count; ++i) {
    const float* values = first + i * rows * kGroup;
    kernels_.spread_totals(values, rows, job.out.row(first_row) + task[i] * kGroup, job.out.stride);
    if (job.next) job.next->quantize_block(kernels_, values, task[i], first_row, rows);
  }
}

void Projector::run() {
  if (!runs_.empty()) shrink();
  const auto matrix_of = [&](const Job& job) -> const Matrix& {
    return program_.matrices[job.first.projection->matrix];
  };
  const auto first_task_of = [&](const Job& job, int device) {
    return first_task(matrix_of(job), job.shortlisted, device, job.streams);
  };
  works_.clear();
  for (Job& job : jobs_) {
    job.streams = most_streams(*job.first.projection, job.second.projection, job.input.count);
    const size_t groups = job.shortlisted ? shortlist.size() : matrix_of(job).groups();
    works_.push_back({uint32_t(groups), job.input.count, job.streams});
  }
  const int streams = best_streams(works_);
  for (Job& job : jobs_) job.streams = std::min(job.streams, streams);
  task_ends_.clear();
  for (int device = 0; device < pool_.devices(); ++device) {
    uint32_t tasks = 0;
    for (const Job& job : jobs_)
      task_ends_.push_back(tasks +=
                           first_task_of(job, device).step * steps_in(job.input.count, kBand));
    task_counts_[device] = tasks;
  }
  pool_.run_on_devices(task_counts_, [&](int device, uint32_t task, int thread) {
    const uint32_t* ends = &task_ends_[device * jobs_.size()];
    const size_t index = std::upper_bound(ends, ends + jobs_.size(), task) - ends;
    const Job& job = jobs_[index];
    const TaskGroups first = first_task_of(job, device);
    const uint32_t local = task - (index ? ends[index - 1] : 0), panel = first.step * kPanelBands;
    const uint32_t first_band = local / panel * kPanelBands, within = local % panel;
    const uint32_t bands =
        std::min<uint32_t>(kPanelBands, steps_in(job.input.count, kBand) - first_band);
    compute(job, first.after(within / bands), (first_band + within % bands) * kBand,
            cursors_[thread]);
  });
  for (const Job& job : jobs_) add_outputs(job);
  discard();
}

}  // namespace qiln
