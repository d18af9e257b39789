#include "runtime/program.h"

#include <algorithm>
#include <utility>

#include "runtime/step.h"

namespace qiln {

const OpKinds& Program::kinds() {
  static const OpKinds all = [] {
    OpKinds kinds = {
        {"Matrix", [](Program& p, const Field& f) { p.matrices.emplace_back(f, p.weights_); }},
        {"Buffer", [](Program& p, const Field& f) { p.add_buffer(f); }},
        {"Rotation", [](Program& p, const Field& f) { p.add_rotation(f); }},
        {"Project", [](Program& p, const Field& f) { p.add_project(f); }}};
    for (const OpKinds* more :
         {&kRowOps, &kStreamOps, &kIndexerOps, &kAttentionOps, &kExpertOps, &kRecurrentOps,
          &kSelectionOps, &kSourceOps, &kConvolutionOps, &kRelativeAttentionOps, &kLatentOps})
      kinds.insert(more->begin(), more->end());
    return kinds;
  }();
  return all;
}

void Program::add(const std::string& kind, const Field& fields) {
  try {
    require(kinds().count(kind), "this release has no such op");
    kinds().at(kind)(*this, fields);
    fields.require_all_read();
  } catch (const std::invalid_argument& fault) {
    throw std::invalid_argument(kind.substr(0, 40) + ": " + fault.what());
  }
}

void Program::add_buffer(const Field& f) {
  const int width = f.get<int>("width");
  require(within(width, 1, kMaxWidth), "a buffer has an impossible width");
  widths.push_back(width), written_.push_back(false), used_for_all_rows_.push_back(false);
}

void Program::add_rotation(const Field& f) {
  Rotation rotation{floats(f, "frequencies"), f.get<float>("scale")};
  require(within<size_t>(rotation.frequencies.size(), 1, kMaxWidth),
          "a rotation has no frequencies");
  rotation.shift = f.get("shift", 0);
  require(within(rotation.shift, -kMaxPosition, kMaxPosition), "a rotation is shifted too far");
  if (const Field* axes = f.find("axes"))
    for (const Field& axis : axes->items()) rotation.axes.push_back(axis.as<int>());
  if (rotation.axes.empty()) rotation.axes.resize(rotation.frequencies.size());
  require(rotation.axes.size() == rotation.frequencies.size(), "a frequency lacks its axis");
  for (int axis : rotation.axes) {
    require(within(axis, 0, 7), "a rotation has an impossible axis");
    rotary_axes = std::max(rotary_axes, axis + 1);
  }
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

int Program::write(const Field& owner, int width) {
  const int buffer = owner.get<int>("out");
  require(size_t(buffer) < widths.size() && widths[buffer] == width,
          "an op does not fit its output buffer");
  written_[buffer] = true;
  if (size_t(buffer) < unmerged_.size()) unmerged_[buffer] = false;
  if (!selected) used_for_all_rows_[buffer] = true;
  return buffer;
}

size_t Program::add_state(const Field& owner, size_t floats) {
  owner.find("state");  // states lie in the order of their ops, whatever their numbers
  require(!selected, "a recurrent layer comes after the rows were selected");
  require(floats < size_t{1} << 30, "a recurrent state is too large");
  return std::exchange(state_floats, state_floats + round_up(floats, kSumLanes));
}

size_t Program::source_page_bytes(KvFormat format, size_t layers) const {
  size_t bytes = 0;
  for (size_t i = 0; i < layers; ++i)
    bytes += source_layers[i].heads * kv_head_bytes(format, source_layers[i].head_dim);
  return bytes;
}

void Program::claim_site(int site, Site shape) {
  require(within(site, 0, 1 << 20), "an adapter site is out of range");
  if (size_t(site) >= sites.size()) sites.resize(site + 1);
  require(sites[site].inputs == 0, "two projections share an adapter site");
  sites[site] = shape;
}

Projection Program::projection(SharedInput& input, const Field& f) {
  Projection made{f.get<int>("matrix"), 0, f.get<int>("site"), floats(f, "bias")};
  const Matrix& matrix = matrix_at(made.matrix);
  require(matrix.inputs == input.width, "a matrix does not fit its input");
  if (!made.bias.empty()) {
    require(made.bias.size() == size_t(matrix.outputs), "a bias does not fit its matrix");
    made.bias.resize(round_up(matrix.outputs, kGroup));
  }
  multiplied.resize(matrices.size()), multiplied[made.matrix] = true;
  claim_site(made.site, {input.width, matrix.outputs, false, made.matrix, made.bias});
  if (matrix.form) {
    std::vector<InputForm>& forms = input.forms;
    made.form = std::find(forms.begin(), forms.end(), *matrix.form) - forms.begin();
    if (made.form == forms.size()) forms.push_back(*matrix.form);
  }
  return made;
}

Branch Program::branch(SharedInput& input, const Field& first, const Field* kind,
                       const Field* second) {
  Branch made{0, projection(input, first), {}, {}};
  if (kind) made.kind = kind->as<Activation>();
  if (second) made.second = projection(input, *second);
  require(!second || (kind && matrices[made.second->matrix].outputs == outputs(made)),
          "a gate does not fit its factor");
  return made;
}

size_t Program::bytes(const Branch& branch) const {
  return matrices[branch.first.matrix].bytes() +
         (branch.second ? matrices[branch.second->matrix].bytes() : 0);
}

void Program::add_project(const Field& f) {
  const int x = f.get<int>("x");
  Project op{x, {read(x)}, {}};
  std::vector<int> taken{x};
  for (const Field& each : f.at("branches").items()) {
    Branch made = branch(op.input, each.at("first"), each.find("kind"), each.find("second"));
    made.out = write(each, outputs(made));
    require(std::count(taken.begin(), taken.end(), made.out) == 0,
            "projections overwrite each other");
    taken.push_back(made.out), bytes_per_token += bytes(made);
    op.branches.push_back(std::move(made));
  }
  require(!op.branches.empty(), "a projection has no output");
  stages.back().project = std::move(op), stages.emplace_back();
}

void Program::select(const std::vector<int>& buffers) {
  require(!selected, "rows are selected twice");
  std::vector<bool> kept(widths.size());
  for (int buffer : buffers) {
    read(buffer);
    require(!kept[buffer], "a buffer is selected twice");
    kept[buffer] = true;
  }
  written_ = kept, selected = true;
}

// Until here there may be more rows than the caller's outputs hold.
void Program::give_states(int buffer) {
  require(selected && !state_width && !whole_inputs && side_outputs.empty(),
          "states are given twice, or not between the selection and the outputs");
  state_width = read(buffer);
  for (size_t each = 0; each < widths.size(); ++each) {
    if (written_[each]) used_for_all_rows_[each] = true;
    written_[each] = int(each) == buffer;
  }
}

int Program::read_unmerged(int buffer, int count) {
  require(within(count, 1, 1024), "an impossible number of rows is merged");
  if (unmerged_.empty()) {
    unmerged_ = written_, merge = count, whole_inputs = true;
    select({});
  }
  require(size_t(buffer) < unmerged_.size() && unmerged_[buffer] && count == merge,
          "rows are merged twice, or in different numbers");
  return widths[buffer];
}

void Program::finish(int result_buffer) {
  require(selected && (vocabulary || row_width) && read(result_buffer) &&
              !used_for_all_rows_[result_buffer],
          "the program does not end in a result");
  result = result_buffer, multiplied.resize(matrices.size());
}

}  // namespace qiln
