#include "runtime/program.h"

#include <algorithm>

#include "packing.h"
#include "runtime/check.h"

namespace qiln {
namespace {

// Branches that share an input also share its quantised form.
void require_same_input(const Matrix& a, const Matrix& b) {
  require(is_quantized(a.format) == is_quantized(b.format),
          "projections of one input differ in format");
  require(!is_quantized(a.format) ||
              (a.format == b.format && a.terms == b.terms && a.column_scales == b.column_scales),
          "projections of one input differ in format");
}

}  // namespace

const uint8_t* Matrix::group(size_t index) const {
  const Slice* slice = slices.data();
  while (index >= slice->end_group) ++slice;
  return slice->data + (index - slice->first_group) * group_bytes(format, inputs);
}

void Matrix::read_row(int output, float* out) const {
  unpack_row(format, group(output / kGroup), output % kGroup, inputs, out);
  for (size_t i = 0; i < column_scales.size(); ++i) out[i] *= column_scales[i];
}

void Program::add_matrix(size_t offset, Format format, int outputs, int inputs,
                         std::vector<float> column_scales, int terms) {
  require(within(outputs, 1, kMaxWidth) && within(inputs, 1, kMaxWidth),
          "a matrix has an impossible shape");
  require(column_scales.empty() || column_scales.size() == size_t(inputs),
          "column scales do not fit their matrix");
  require(within(terms, 1, format == Format::int8 ? 2 : 1) &&
              (is_quantized(format) || column_scales.empty()),
          "a matrix has settings that its format lacks");
  Matrix matrix{format, outputs, inputs, nullptr, std::move(column_scales), terms, {}};
  require(offset <= weights_size_ && matrix.bytes() <= weights_size_ - offset,
          "a matrix lies outside the weights");
  matrix.data = weights_ + offset;
  require(reinterpret_cast<uintptr_t>(matrix.data) % sizeof(float) == 0, "a matrix is not aligned");
  matrix.slices = {{0, matrix.groups(), matrix.data}};
  matrices.push_back(std::move(matrix));
}

void Program::add_buffer(int width) {
  require(within(width, 1, kMaxWidth), "a buffer has an impossible width");
  widths.push_back(width), written_.push_back(false), used_for_all_rows_.push_back(false);
}

void Program::add_rotation(Rotation rotation) {
  require(within<size_t>(rotation.frequencies.size(), 1, kMaxWidth),
          "a rotation has no frequencies");
  rotations.push_back(std::move(rotation));
}

const Matrix& Program::matrix_at(int index) const {
  require(size_t(index) < matrices.size(), "an op names an unknown matrix");
  return matrices[index];
}

int Program::read(int buffer) const {
  require(size_t(buffer) < widths.size() && written_[buffer],
          "an op reads a buffer that holds nothing");
  return widths[buffer];
}

void Program::write(int buffer, int width) {
  require(size_t(buffer) < widths.size() && widths[buffer] == width,
          "an op does not fit its output buffer");
  written_[buffer] = true;
  if (!selected_) used_for_all_rows_[buffer] = true;
}

void Program::claim_site(int site, Site shape) {
  require(within(site, 0, 1 << 20), "an adapter site is out of range");
  if (size_t(site) >= sites.size()) sites.resize(site + 1);
  require(sites[site].inputs == 0, "two projections share an adapter site");
  sites[site] = shape;
}

int Program::check(Projection& projection, int inputs) {
  const Matrix& matrix = matrix_at(projection.matrix);
  require(matrix.inputs == inputs, "a matrix does not fit its input");
  if (!projection.bias.empty()) {
    require(projection.bias.size() == size_t(matrix.outputs), "a bias does not fit its matrix");
    projection.bias.resize(round_up(matrix.outputs, kGroup));
  }
  claim_site(projection.site, {inputs, matrix.outputs, false});
  return matrix.outputs;
}

int Program::check(Branch& branch, int inputs) {
  const int outputs = check(branch.first, inputs);
  if (branch.second) {
    require(branch.kind && check(*branch.second, inputs) == outputs,
            "a gate does not fit its factor");
    require_same_input(matrices[branch.first.matrix], matrices[branch.second->matrix]);
  }
  return outputs;
}

void Program::close_stage(WideOp op) {
  stages.back().op = std::move(op);
  stages.emplace_back();
}

void Program::add(Embed op) {
  const Matrix& table = matrix_at(op.matrix);
  require(stages.size() == 1 && stages[0].row_ops.empty(),
          "a program looks its tokens up once, at the start");
  vocabulary = table.outputs;
  claim_site(op.site, {table.outputs, table.inputs, true});
  write(op.out, table.inputs), append(op);
}

void Program::add(AddPositions op) {
  const Matrix& table = matrix_at(op.matrix);
  require(read(op.x) == table.inputs && within(op.offset, 0, table.outputs - 1) && op.out != op.x,
          "a position table does not fit");
  max_positions = std::min(max_positions, table.outputs - op.offset);
  write(op.out, table.inputs), append(op);
}

void Program::add(Norm op) {
  require(!op.gain.empty() && read(op.x) % op.gain.size() == 0, "a norm does not fit its input");
  require(op.bias.empty() || op.bias.size() == op.gain.size(), "a norm's bias does not fit");
  write(op.out, read(op.x)), append(std::move(op));
}

void Program::add(Rope op) {
  require(size_t(op.rotation) < rotations.size() && !selected_, "an op names an unknown rotation");
  require(op.head_dim > 0 && read(op.x) % op.head_dim == 0 &&
              2 * rotations[op.rotation].frequencies.size() <= size_t(op.head_dim),
          "a rotation does not fit its heads");
  write(op.out, read(op.x)), append(op);
}

void Program::add(Activate op) {
  require(!op.factor || read(*op.factor) == read(op.x), "a gate does not fit its factor");
  write(op.out, read(op.x)), append(op);
}

void Program::add(AddResidual op) {
  require(read(op.branch) == read(op.x), "a branch does not fit its residual");
  write(op.out, read(op.x)), append(op);
}

void Program::add(Adjust op) { write(op.out, read(op.x)), append(op); }

void Program::add(Project op) {
  require(!op.branches.empty(), "a projection has no output");
  const int inputs = read(op.x);
  std::vector<int> taken{op.x};
  for (Branch& branch : op.branches) {
    require(std::count(taken.begin(), taken.end(), branch.out) == 0,
            "projections overwrite each other");
    taken.push_back(branch.out);
    write(branch.out, check(branch, inputs));
    require_same_input(matrices[op.branches[0].first.matrix], matrices[branch.first.matrix]);
  }
  close_stage(std::move(op));
}

void Program::add(Attention op) {
  require(!selected_, "attention comes after the rows were selected");
  require(op.kv_heads > 0 && op.heads > 0 && op.head_dim > 0 && op.heads % op.kv_heads == 0 &&
              read(op.q) == int64_t{op.heads} * op.head_dim &&
              read(op.k) == int64_t{op.kv_heads} * op.head_dim && read(op.v) == read(op.k),
          "attention does not fit its inputs");
  require(op.out != op.q && op.out != op.k && op.out != op.v, "attention overwrites its input");
  require(within(op.rules.window, 1, kMaxPosition) &&
              (op.slopes.empty() || op.slopes.size() == size_t(op.heads)),
          "attention has an impossible window or slopes");
  op.layer = kv_layers.size();
  kv_layers.push_back({op.kv_heads, op.head_dim});
  write(op.out, read(op.q)), close_stage(std::move(op));
}

void Program::add(Experts op) {
  const int count = read(op.scores), width = read(op.x);
  require(op.experts.size() == size_t(count) && within(op.top_k, 1, std::min(count, 1024)),
          "the router does not fit its experts");
  for (Expert& expert : op.experts) {
    const int hidden = check(expert.hidden, width);
    require(check(expert.down, hidden) == width &&
                hidden == matrices[op.experts[0].down.first.matrix].inputs,
            "an expert has the wrong shape");
  }
  write(op.out, width), close_stage(std::move(op));
}

void Program::add(SelectRows op) {
  require(!selected_, "rows are selected twice");
  std::vector<bool> kept(widths.size());
  for (int buffer : op.buffers) {
    read(buffer);
    require(!kept[buffer], "a buffer is selected twice");
    kept[buffer] = true;
  }
  written_ = kept, selected_ = true;
  close_stage(std::move(op));
}

void Program::finish(int logits_buffer) {
  require(selected_ && read(logits_buffer) == vocabulary && !used_for_all_rows_[logits_buffer],
          "the program does not end in logits");
  logits = logits_buffer;
}

}  // namespace qiln
