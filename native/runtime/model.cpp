#include "runtime/model.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>

#include "runtime/check.h"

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
bool feeds_directly(const Branch& branch, const Stage& next, const Matrix& reader) {
  return next.row_ops.empty() && std::get<Project>(next.op).x == branch.out &&
         is_quantized(reader.format) && reader.column_scales.empty();
}

std::string describe(const Program& program, const WideOp& op) {
  if (std::holds_alternative<Attention>(op)) return "attention";
  if (std::holds_alternative<Experts>(op)) return "experts";
  const Project* project = std::get_if<Project>(&op);
  if (!project) return "row ops";
  size_t outputs = 0;
  for (const Branch& branch : project->branches)
    outputs += program.widths[branch.out] * (branch.second ? 2 : 1);
  return "linear " + std::to_string(program.widths[project->x]) + " -> " + std::to_string(outputs);
}

}  // namespace

Model::Model(const Kernels& kernels, Program program, std::vector<Device> devices, bool crowded,
             KvFormat kv, int pages)
    : kernels_(kernels),
      program_(std::make_shared<Program>(std::move(program))),
      pool_(std::move(devices), crowded),
      cache_(program_->kv_layers, kv, pages),
      projector_(kernels, *program_, pool_),
      attender_(kernels, cache_, pool_),
      mixer_(kernels, *program_, pool_, projector_),
      buffer_memory_(program_->widths.size()),
      angle_memory_(program_->rotations.size()),
      buffers_(program_->widths.size()),
      angles_(program_->rotations.size()) {
  if (pool_.devices() > 1) place_slices();
  plan_previews();
}

void Model::plan_previews() {
  const std::vector<Stage>& stages = program_->stages;
  previews_.resize(stages.size()), next_previews_.resize(stages.size());
  const Preview* next = nullptr;
  for (size_t index = stages.size(); index-- > 0;) {
    next_previews_[index] = next;
    if (const Project* project = std::get_if<Project>(&stages[index].op))
      next = &(previews_[index] = projector_.preview_of(project->branches));
  }
}

// Memory belongs to the node whose thread touches it first, so each device copies its own slices.
void Model::place_slices() {
  std::vector<Matrix>& matrices = program_->matrices;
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
  const Pool::Visit visit(pool_);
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
    for (const Matrix& matrix : program_->matrices) sizes[0] += matrix.bytes();
  }
  return sizes;
}

size_t Model::check(const std::vector<Chunk>& chunks) const {
  size_t rows = 0, wanted = 0;
  for (const Chunk& chunk : chunks) {
    const int64_t count = chunk.tokens.size();
    require(count > 0 && (rows += count) <= kMaxStepRows, "a step has too few or too many tokens");
    require(chunk.start >= 0 && chunk.start + count <= program_->max_positions,
            "a position is out of range");
    require(within<int64_t>(chunk.logits, 0, count),
            "a chunk wants more logits than it has tokens");
    require(!chunk.adapter || chunk.adapter->program() == program_.get(),
            "the adapter belongs to another model");
    for (int32_t token : chunk.tokens)
      require(within(token, 0, program_->vocabulary - 1), "a token is outside the vocabulary");
    cache_.check(chunk.pages, chunk.start + count);
    wanted += chunk.logits;
  }
  return wanted;
}

// Rows of one adapter lie together, so that its weights are read once.
void Model::lay_out_rows(std::vector<Chunk>& chunks) {
  std::vector<Chunk*> order;
  for (Chunk& chunk : chunks) order.push_back(&chunk);
  std::stable_sort(order.begin(), order.end(), [](const Chunk* a, const Chunk* b) {
    return std::less<const Adapter*>()(a->adapter, b->adapter);
  });
  rows_.clear();
  for (Chunk* chunk : order) {
    chunk->first_row = rows_.size();
    int position = chunk->start;
    for (int32_t token : chunk->tokens) rows_.push_back({token, position++, chunk->adapter});
  }
  for (size_t i = 0; i < buffers_.size(); ++i)
    if (int(i) != program_->logits)
      buffers_[i] = reserve_rows(buffer_memory_[i], rows_.size(), program_->widths[i]);
  for (size_t i = 0; i < angles_.size(); ++i)
    angles_[i] =
        reserve_rows(angle_memory_[i], rows_.size(), 2 * program_->rotations[i].frequencies.size());
}

// The angle is rounded to float, as it was in training.
void Model::compute_angles(size_t row) {
  for (size_t i = 0; i < angles_.size(); ++i) {
    const Rotation& rotation = program_->rotations[i];
    const size_t pairs = rotation.frequencies.size();
    float* out = angles_[i].row(row);
    for (size_t pair = 0; pair < pairs; ++pair) {
      const double angle = float(rows_[row].position) * rotation.frequencies[pair];
      out[pair] = std::cos(angle) * rotation.scale,
      out[pairs + pair] = std::sin(angle) * rotation.scale;
    }
  }
}

void Model::apply(const Embed& op, size_t row) {
  float* out = buffers_[op.out].row(row);
  const int width = program_->widths[op.out];
  program_->matrices[op.matrix].read_row(rows_[row].token, out);
  if (rows_[row].adapter)
    rows_[row].adapter->add_to_embedding(kernels_, op.site, rows_[row].token, out);
  if (op.scale != 1) kernels_.adjust(out, op.scale, -INFINITY, INFINITY, 0, width, out);
}

void Model::apply(const AddPositions& op, size_t row) {
  float* out = buffers_[op.out].row(row);
  program_->matrices[op.matrix].read_row(rows_[row].position + op.offset, out);
  kernels_.add_scaled(buffers_[op.x].row(row), out, 1, program_->widths[op.out], out);
}

void Model::apply(const Norm& op, size_t row) {
  const NormWeights norm{op.gain.data(), op.bias.empty() ? nullptr : op.bias.data(),
                         int(op.gain.size()), op.eps, op.centered};
  for (int first = 0; first < program_->widths[op.x]; first += norm.size)
    kernels_.normalize(norm, buffers_[op.x].row(row) + first, buffers_[op.out].row(row) + first);
}

void Model::apply(const Rope& op, size_t row) {
  const int pairs = program_->rotations[op.rotation].frequencies.size();
  const float* angles = angles_[op.rotation].row(row);
  kernels_.rotate(buffers_[op.x].row(row), angles, angles + pairs, pairs, op.interleaved,
                  program_->widths[op.x] / op.head_dim, op.head_dim, buffers_[op.out].row(row));
}

void Model::apply(const Activate& op, size_t row) {
  kernels_.activate(op.kind, buffers_[op.x].row(row),
                    op.factor ? buffers_[*op.factor].row(row) : nullptr, program_->widths[op.x],
                    buffers_[op.out].row(row));
}

void Model::apply(const AddResidual& op, size_t row) {
  kernels_.add_scaled(buffers_[op.x].row(row), buffers_[op.branch].row(row), op.scale,
                      program_->widths[op.x], buffers_[op.out].row(row));
}

void Model::apply(const Adjust& op, size_t row) {
  kernels_.adjust(buffers_[op.x].row(row), op.scale, op.low, op.high, op.cap,
                  program_->widths[op.x], buffers_[op.out].row(row));
}

void Model::run_row_ops(const Stage& stage, const ProjectionInput* input) {
  if (stage.row_ops.empty() && !(input && is_quantized(input->like->format))) return;
  const bool first_stage = &stage == &program_->stages[0];
  // Sixteen rows of quantised blocks fill whole cache lines.
  const size_t size = std::min<size_t>(16, steps_in(rows_.size(), pool_.threads()));
  pool_.run(steps_in(rows_.size(), size), [&](size_t task, int) {
    for (size_t row = task * size; row < std::min(rows_.size(), (task + 1) * size); ++row) {
      if (first_stage) compute_angles(row);
      for (const RowOp& op : stage.row_ops)
        std::visit([&](const auto& known) { apply(known, row); }, op);
      if (input) input->quantize(kernels_, row);
    }
  });
}

// This also restores the caller's order.
void Model::select(const SelectRows& op, const std::vector<Chunk>& chunks) {
  std::vector<size_t> wanted;
  std::vector<Row> rows;
  for (const Chunk& chunk : chunks)
    for (size_t token = chunk.tokens.size() - chunk.logits; token < chunk.tokens.size(); ++token)
      wanted.push_back(chunk.first_row + token), rows.push_back(rows_[wanted.back()]);
  rows_ = std::move(rows);
  for (int index : op.buffers) {
    const int width = program_->widths[index];
    const Buffer kept = reserve_rows(selected_, wanted.size(), width);
    for (size_t row = 0; row < wanted.size(); ++row)
      std::copy_n(buffers_[index].row(wanted[row]), width, kept.row(row));
    std::copy_n(kept.data, wanted.size() * kept.stride, buffers_[index].data);
  }
}

std::optional<ProjectionInput> Model::input_of(size_t stage) {
  const Project* project = std::get_if<Project>(&program_->stages[stage].op);
  if (!project) return std::nullopt;
  const Matrix& like = program_->matrices[project->branches[0].first.matrix];
  return ProjectionInput{buffers_[project->x], rows_.data(), int(rows_.size()), &like,
                         blocks_[stage % 2].reserve<uint8_t>(
                             ProjectionInput::bytes_needed(kernels_, like, rows_.size()))};
}

void Model::step(std::vector<Chunk> chunks, Buffer logits) {
  const Pool::Visit visit(pool_);
  Stopwatch stopwatch(profile);
  projector_.discard();
  lay_out_rows(chunks);
  buffers_[program_->logits] = logits;
  const std::vector<Stage>& stages = program_->stages;
  bool quantized_already = false;
  for (size_t index = 0; index < stages.size() && !rows_.empty(); ++index) {
    const Stage& stage = stages[index];
    const std::optional<ProjectionInput> input = input_of(index);
    pool_.preview(input ? &previews_[index] : next_previews_[index]);
    if (!std::exchange(quantized_already, false)) run_row_ops(stage, input ? &*input : nullptr);
    stopwatch.charge([] { return "row ops"; });
    pool_.preview(next_previews_[index]);
    if (const auto* project = std::get_if<Project>(&stage.op)) {
      const std::optional<ProjectionInput> next = input_of(index + 1);
      for (const Branch& branch : project->branches) {
        const bool feeds = next && feeds_directly(branch, stages[index + 1], *next->like);
        projector_.queue(*input, branch, buffers_[branch.out], feeds ? &*next : nullptr);
        quantized_already |= feeds;
      }
      projector_.run();
    } else if (const auto* attention = std::get_if<Attention>(&stage.op)) {
      attender_.run(*attention, chunks, buffers_);
    } else if (const auto* experts = std::get_if<Experts>(&stage.op)) {
      mixer_.run(*experts, rows_, buffers_);
    } else if (const auto* selection = std::get_if<SelectRows>(&stage.op)) {
      select(*selection, chunks);
    }
    stopwatch.charge([&] { return describe(*program_, stage.op); });
  }
}

}  // namespace qiln
