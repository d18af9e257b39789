#include "runtime/model.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <functional>

#include "runtime/check.h"
#include "runtime/screen.h"

namespace qiln {
namespace {

// Charges the time since the last call to a name, if there is a profile.
class Stopwatch {
 public:
  explicit Stopwatch(std::optional<std::map<std::string, double>>& profile) : profile_(profile) {
    if (profile_) last_ = std::chrono::steady_clock::now();
  }

  template <class Name>
  void charge(Name name) {
    if (!profile_) return;
    const auto now = std::chrono::steady_clock::now();
    (*profile_)[name()] += std::chrono::duration<double>(now - std::exchange(last_, now)).count();
  }

 private:
  std::optional<std::map<std::string, double>>& profile_;
  std::chrono::steady_clock::time_point last_;
};

// Whether a branch's groups, just as they are, become the next projection's blocks.
bool feeds_directly(const Branch& branch, const Stage& next) {
  return next.row_ops.empty() && next.project->x == branch.out &&
         next.project->input.quantizes_by_block();
}

std::string describe(const Program& program, const Stage& stage) {
  const std::optional<Project>& project = stage.project;
  if (!project) return stage.op ? stage.op->label() : "row ops";
  size_t outputs = 0;
  for (const Branch& branch : project->branches)
    outputs += program.widths[branch.out] * (branch.second ? 2 : 1);
  return "linear " + std::to_string(program.widths[project->x]) + " -> " + std::to_string(outputs);
}

}  // namespace

Model::Model(const Kernels& kernels, Program program, std::vector<Device> devices, bool crowded,
             KvFormat kv, int pages, int state_slots)
    : kernels_(kernels),
      program_(std::make_shared<Program>(std::move(program))),
      pool_(std::move(devices), crowded),
      cache_(*program_, kv, pages, state_slots),
      projector_(kernels, *program_, pool_),
      step_{kernels, *program_, pool_, cache_, projector_},
      buffer_memory_(program_->widths.size()),
      angle_memory_(program_->rotations.size()) {
  step_.buffers.resize(buffer_memory_.size()), step_.angles.resize(angle_memory_.size());
  if (pool_.devices() > 1) place_slices();
  plan_prefetches();
}

void Model::set_reading(Reading reading) {
  require(within(reading.streams, 1, kMaxStreams) && reading.lookahead <= 1 << 20,
          "that is no way to read weights");
  require(step_.chunks.empty(), "the way to read weights is chosen before the first step");
  projector_.reading = reading;
  plan_prefetches();
}

void Model::plan_prefetches() {
  const std::vector<Stage>& stages = program_->stages;
  plans_.resize(stages.size()), next_plans_.resize(stages.size());
  const PrefetchPlan* next = nullptr;
  for (size_t index = stages.size(); index-- > 0;) {
    next_plans_[index] = next;
    if (const std::optional<Project>& project = stages[index].project)
      next = &(plans_[index] = projector_.prefetch_plan(project->branches));
  }
}

// Memory belongs to the node whose thread touches it first, so each device copies its own slices.
void Model::place_slices() {
  std::vector<std::reference_wrapper<Matrix>> matrices;
  for (size_t index = 0; index < program_->matrices.size(); ++index)
    if (program_->multiplied[index]) matrices.push_back(program_->matrices[index]);
  for (Matrix& matrix : matrices) matrix.slices.clear();
  const auto bytes_of = [](const Matrix& matrix, int device) {
    return (matrix.slices[device].end_group - matrix.slices[device].first_group) *
           group_bytes(matrix.format, matrix.inputs);
  };
  for (int device = 0; device < pool_.devices(); ++device) {
    size_t total = 0;
    for (Matrix& matrix : matrices) {
      matrix.slices.push_back({pool_.share_start(device, matrix.groups()),
                               pool_.share_start(device + 1, matrix.groups()), nullptr});
      total += bytes_of(matrix, device);
    }
    const uint8_t* next = device_weights_.emplace_back(total).as<uint8_t>();
    for (Matrix& matrix : matrices)
      matrix.slices[device].data = std::exchange(next, next + bytes_of(matrix, device));
  }
  const ThreadPool::Visit visit(pool_);
  pool_.run_on_devices(
      std::vector<uint32_t>(pool_.devices(), matrices.size()),
      [&](int device, uint32_t index, int) {
        const Matrix& matrix = matrices[index];
        const Matrix::Slice& slice = matrix.slices[device];
        std::memcpy(const_cast<uint8_t*>(slice.data),
                    matrix.data + slice.first_group * group_bytes(matrix.format, matrix.inputs),
                    bytes_of(matrix, device));
      });
}

std::vector<size_t> Model::device_bytes() const {
  std::vector<size_t> sizes;
  for (const Memory& memory : device_weights_) sizes.push_back(memory.size());
  if (sizes.empty()) {
    sizes.push_back(0);
    for (size_t index = 0; index < program_->matrices.size(); ++index)
      if (program_->multiplied[index]) sizes[0] += program_->matrices[index].bytes();
  }
  return sizes;
}

void Model::set_shortlist(std::vector<int32_t> groups) {
  int least = 0;
  for (int32_t group : groups)
    require(within<int64_t>(group, std::exchange(least, group + 1ll),
                            steps_in(program_->output_width(), kGroup) - 1),
            "a shortlist does not name groups of the result, in order");
  projector_.shortlist = std::move(groups);
}

size_t Model::check(const std::vector<Chunk>& chunks) const {
  size_t rows = 0, wanted = 0;
  for (const Chunk& chunk : chunks) {
    const int64_t count = chunk.tokens.size();
    require(count > 0 && (rows += count) <= kMaxStepRows, "a step has too few or too many tokens");
    require(chunk.start >= 0 && chunk.start + count <= program_->max_positions,
            "a position is out of range");
    require(within<int64_t>(chunk.wanted, 0, count), "a chunk wants more rows than it has tokens");
    require(!chunk.adapter || chunk.adapter->program() == program_.get(),
            "the adapter belongs to another model");
    const int vocabulary = chunk.adapter ? chunk.adapter->vocabulary() : program_->vocabulary;
    for (int32_t token : chunk.tokens)
      require(within(token, 0, std::max(vocabulary - 1, 0)), "a token is outside the vocabulary");
    check_inputs(chunk), check_source(chunk);
    require(
        !program_->whole_inputs || (chunk.start == 0 && (chunk.wanted == 1 || !program_->one_row) &&
                                    within<int64_t>(chunk.pool_from, 0, count - 1)),
        "this model takes each text whole, and gives one row for it");
    if (!program_->whole_inputs) cache_.check_pages(chunk);
    cache_.check_states(chunk);
    wanted += chunk.wanted;
  }
  return wanted;
}

void Model::check_inputs(const Chunk& chunk) const {
  const size_t count = chunk.tokens.size();
  const auto fits = [count](const std::vector<int32_t>& input, size_t each) {
    return input.empty() || input.size() == count * each;
  };
  require(fits(chunk.token_types, 1) && fits(chunk.row_mask, 1) && fits(chunk.visible_until, 1) &&
              fits(chunk.segment_ids, 1) && fits(chunk.row_padding, 1) &&
              fits(chunk.rotary_positions, program_->rotary_axes),
          "an input lacks an entry for each token");
  require(chunk.table_rows.size() == count * program_->table_taps &&
              !chunk.table_weights == !program_->table_taps,
          "table rows and their weights do not fit the model");
  for (int32_t row : chunk.table_rows)
    require(within(row, 0, program_->table_size - 1), "a table row is out of range");
  const int64_t kept = int64_t(count) - program_->skipped;
  require(kept > chunk.pool_from || !program_->skipped, "an input is too short");
  require(chunk.wanted <= kept / program_->merge, "the tokens do not merge into that many rows");
  require(program_->vocabulary ? !chunk.rows == chunk.row_mask.empty()
                               : chunk.rows && chunk.row_mask.empty(),
          "rows come with a mask beside tokens, and without one in their place");
  for (int32_t type : chunk.token_types) require(within(type, 0, 1), "a token type is not 0 or 1");
  for (int32_t position : chunk.rotary_positions)
    require(within(position, 0, kMaxPosition), "a rotary position is out of range");
  int position = chunk.start, before = 0;
  for (int32_t last : chunk.visible_until)
    require(within(last, std::max(position++, std::exchange(before, last)), chunk.end() - 1),
            "a token sees beyond its chunk, or less than the one before it");
}

void Model::check_source(const Chunk& chunk) const {
  const size_t layers = program_->source_layers.size();
  if (!layers) return require(!chunk.source, "this model attends to no source");
  require(within(chunk.source_length, 1, kMaxPosition) &&
              chunk.source_bytes == program_->source_page_bytes(cache_.format(), layers) *
                                        steps_in(chunk.source_length, kPage),
          "a chunk lacks a source that fits the model");
  require(!program_->writes_source || size_t(chunk.source_length) == chunk.tokens.size(),
          "a source is not as long as its input");
  require(!chunk.aligned || chunk.source_length == program_->aligned_length,
          "only a source of the full length can be aligned");
}

// Rows of one adapter lie together, so that its weights are read once.
void Model::lay_out_rows() {
  std::vector<Chunk*> order;
  for (Chunk& chunk : step_.chunks) order.push_back(&chunk);
  std::stable_sort(order.begin(), order.end(), [](const Chunk* a, const Chunk* b) {
    return std::less<const Adapter*>()(a->adapter, b->adapter);
  });
  step_.rows.clear();
  for (Chunk* chunk : order) {
    chunk->first_row = step_.rows.size();
    for (int i = 0; i < int(chunk->tokens.size()); ++i)
      step_.rows.push_back({chunk->tokens[i], chunk->start + i, chunk->adapter, chunk, i});
  }
  for (size_t i = 0; i < step_.buffers.size(); ++i)
    if (int(i) != program_->result)
      step_.buffers[i] = reserve_rows(buffer_memory_[i], step_.rows.size(), program_->widths[i]);
  for (size_t i = 0; i < step_.angles.size(); ++i)
    step_.angles[i] = reserve_rows(angle_memory_[i], step_.rows.size(),
                                   2 * program_->rotations[i].frequencies.size());
}

// The angle is rounded to float, as it was in training.
void Model::compute_angles(size_t row) {
  const Row& token = step_.rows[row];
  const std::vector<int32_t>& given = token.chunk->rotary_positions;
  for (size_t i = 0; i < step_.angles.size(); ++i) {
    const Rotation& rotation = program_->rotations[i];
    const size_t pairs = rotation.frequencies.size();
    float* out = step_.angles[i].row(row);
    for (size_t pair = 0; pair < pairs; ++pair) {
      const int position = given.empty()
                               ? token.position
                               : given[token.index * program_->rotary_axes + rotation.axes[pair]];
      const double angle = float(position + rotation.shift) * rotation.frequencies[pair];
      out[pair] = std::cos(angle) * rotation.scale,
      out[pairs + pair] = std::sin(angle) * rotation.scale;
    }
  }
}

void Model::run_row_ops(const Stage& stage, const ProjectionInput* input) {
  if (stage.row_ops.empty() && (!input || input->shared->forms.empty())) return;
  const bool first_stage = &stage == &program_->stages[0];
  // Sixteen rows of quantised blocks fill whole cache lines.
  const size_t size = std::min<size_t>(16, steps_in(step_.rows.size(), pool_.threads()));
  pool_.run(steps_in(step_.rows.size(), size), [&](size_t task, int) {
    // The weights have driven these out of every cache since the last step.
    for (size_t form = 0; input && size < 16 && form < input->shared->forms.size(); ++form) {
      const std::vector<float>& scales = input->shared->forms[form].column_scales;
      fetch({scales.data(), scales.size() * sizeof(float)});
    }
    for (size_t row = task * size; row < std::min(step_.rows.size(), (task + 1) * size); ++row) {
      if (first_stage) compute_angles(row);
      for (const auto& op : stage.row_ops) op->apply(step_, row);
      if (input) input->quantize(kernels_, row);
    }
  });
}

std::optional<ProjectionInput> Model::input_of(size_t stage) {
  const std::optional<Project>& project = program_->stages[stage].project;
  if (!project) return std::nullopt;
  return ProjectionInput{step_.buffers[project->x], step_.rows.data(), int(step_.rows.size()),
                         &project->input,
                         blocks_[stage % 2].reserve<uint8_t>(ProjectionInput::bytes_needed(
                             kernels_, project->input, step_.rows.size()))};
}

std::vector<int> Model::step(std::vector<Chunk> chunks, Buffer result,
                             std::vector<Buffer> side_outputs) {
  const ThreadPool::Visit visit(pool_);
  Stopwatch stopwatch(profile);
  projector_.discard();
  step_.chunks = std::move(chunks), step_.side_outputs = std::move(side_outputs);
  lay_out_rows();
  step_.buffers[program_->result] = result;
  const std::vector<Stage>& stages = program_->stages;
  bool quantized_already = false;
  for (size_t index = 0; index < stages.size() && !step_.rows.empty(); ++index) {
    const Stage& stage = stages[index];
    const std::optional<ProjectionInput> input = input_of(index);
    pool_.prefetch(input ? &plans_[index] : next_plans_[index]);
    if (!std::exchange(quantized_already, false)) run_row_ops(stage, input ? &*input : nullptr);
    stopwatch.charge([] { return "row ops"; });
    pool_.prefetch(next_plans_[index]);
    const std::optional<Project>& project = stage.project;
    if (project && !(index + 2 == stages.size() && step_.workspace<HeadScreen>().run(*input))) {
      const std::optional<ProjectionInput> next = input_of(index + 1);
      for (const Branch& branch : project->branches) {
        const bool feeds = next && feeds_directly(branch, stages[index + 1]);
        projector_.queue(*input, branch, step_.buffers[branch.out], feeds ? &*next : nullptr);
        quantized_already |= feeds;
      }
      projector_.run();
    } else if (stage.op) {
      stage.op->run(step_);
    }
    stopwatch.charge([&] { return describe(*program_, stage); });
  }
  // Which NaN an instruction passes on depends on the order of its operands, and that on the batch.
  for (size_t row = 0; row < step_.rows.size(); ++row)
    if (!std::isfinite(result.row(row)[0])) std::fill_n(result.row(row), result.stride, NAN);
  std::vector<int> positions;
  for (const Chunk& chunk : step_.chunks) positions.push_back(chunk.first_non_finite);
  return positions;
}

}  // namespace qiln
