// A stack of convolutions over a whole input, as graph/ops/convolutions.py describes it.
//
// The first layers' outputs are far larger than the last one's. So a few rows at a time go through
// the whole stack, and what neighbouring tiles share is computed twice.
#include <algorithm>

#include "runtime/step.h"

namespace qiln {
namespace {

constexpr int kMaxTaps = 1024, kMaxLayers = 32;
constexpr int kTaskRows = 16;  // of quantised blocks, so many fill whole cache lines

// A signal lies in memory as [steps][bins][channels].
struct Shape {
  int bins, channels;

  size_t floats() const { return size_t(bins) * channels; }
};

struct Convolution {
  Shape in, out;
  int taps, bin_taps, stride, before, after;
  std::vector<SharedInput> inputs;  // one for each group, like the branches
  std::vector<Branch> branches;     // none, if each channel is convolved alone
  std::vector<float> by_channel;    // [taps][bin_taps][channels], and then the bias
  std::vector<float> gain, shift;
  bool over_time;
  float eps;
  std::optional<Activation> kind;

  Convolution(Program& p, const Field& f, Shape given)
      : in(given), gain(p.floats(f, "gain")), shift(p.floats(f, "shift")) {
    taps = f.get<int>("taps"), bin_taps = f.get<int>("bin_taps"), stride = f.get<int>("stride");
    before = f.get<int>("before"), after = f.get<int>("after");
    over_time = f.get("over_time", false), eps = f.get<float>("eps");
    require(within(taps, 1, kMaxTaps) && within(bin_taps, 1, kMaxTaps / taps) && bin_taps % 2 &&
                within(stride, 1, kMaxTaps) && within(before, 0, taps - 1) &&
                within(after, 0, taps - 1 - before),
            "a convolution has an impossible kernel");
    out = {(in.bins - 1) / stride + 1, in.channels};
    if (const Field* groups = f.find("groups")) add_groups(p, groups->items());
    else by_channel = p.floats(f, "by_channel");
    require(!branches.empty() || by_channel.size() == size_t(taps * bin_taps + 1) * in.channels,
            "a convolution does not fit its input");
    require(gain.size() == shift.size() &&
                (gain.empty() ? !over_time : gain.size() == size_t(out.channels)),
            "a convolution's norm does not fit");
    if (f.find("kind")) kind = f.get<Activation>("kind");
  }

  void add_groups(Program& p, const Field::Items& groups) {
    require(!groups.empty() && in.channels % groups.size() == 0, "the groups are uneven");
    const int64_t width = int64_t{taps} * bin_taps * (in.channels / groups.size());
    require(width <= kMaxWidth, "a convolution is too wide");
    for (const Field& group : groups) {
      branches.push_back(p.branch(inputs.emplace_back(SharedInput{int(width)}), group, {}, {}));
      require(p.outputs(branches.back()) == p.outputs(branches[0]), "the groups are uneven");
    }
    require(groups.size() * p.outputs(branches[0]) <= kMaxWidth, "a convolution is too wide");
    out.channels = groups.size() * p.outputs(branches[0]);
  }

  int64_t span(int64_t steps) const { return (steps - 1) * stride + taps; }
};

struct Convolutions : WideOp {
  int x, out, steps, skip, tile;
  Shape in;
  std::vector<Convolution> layers;

  Convolutions(Program& p, const Field& f)
      : x(f.get<int>("x")), steps(f.get<int>("steps")), skip(f.get<int>("skip")) {
    const int bins = f.get<int>("bins"), width = p.read(x);
    require(within(steps, 1, 4096) && bins > 0 && width % (int64_t{steps} * bins) == 0 &&
                within(skip, 0, kMaxTaps) && !p.selected,
            "convolutions do not fit their input");
    Shape shape = in = {bins, width / steps / bins};
    size_t left = steps, widest = width;
    for (const Field& layer : f.at("layers").items()) {
      const Convolution& added = layers.emplace_back(p, layer, shape);
      require(left % added.stride == 0 && layers.size() <= kMaxLayers &&
                  (layers.size() == 1 || !added.over_time),
              "convolutions have impossible strides or norms");
      shape = added.out, widest = std::max(widest, (left /= added.stride) * shape.floats());
    }
    require(left == 1 && !layers.empty() && widest <= kMaxWidth, "a row does not become one step");
    int64_t span = 1;
    for (auto layer = layers.rbegin(); layer != layers.rend(); ++layer)
      require((span = layer->span(span)) * layer->in.floats() <= kMaxWidth,
              "convolutions reach too far");
    tile = std::clamp<size_t>((1 << 20) / widest, 16, 256);
    p.whole_inputs = true, p.skipped += skip;
    out = p.write(f, shape.floats());
    require(out != x, "a convolution overwrites its input");
  }

  const char* label() const override { return "convolution"; }
  void run(Step& step) const override;
};

// Level 0 is the input, and level n the output of the first n layers.
class Convolver {
 public:
  explicit Convolver(Step& step) : s_(step) {}

  void run(const Convolutions& op, const Chunk& chunk, Buffer out) {
    op_ = &op, chunk_ = &chunk;
    find_present();
    if (op.layers[0].over_time) standardize();
    const Shape shape = op.layers.back().out;
    for (int first = 0, rows = chunk.tokens.size() - op.skip; first < rows; first += op.tile) {
      const int count = std::min(op.tile, rows - first);
      const float* made = signal(op.layers.size(), first, count);
      each(count, [&](size_t row) {
        transpose(made + row * shape.floats(), shape.bins, shape.channels, out.row(first + row));
      });
    }
  }

 private:
  static void transpose(const float* from, int rows, int columns, float* to) {
    if (rows == 1 || columns == 1) return void(std::copy_n(from, rows * columns, to));
    for (int row = 0; row < rows; ++row)
      for (int column = 0; column < columns; ++column) to[column * rows + row] = *from++;
  }

  template <class Work>
  void each(size_t count, Work work, size_t size = kTaskRows) {
    s_.pool.run(steps_in(count, size), [&](size_t task, int) {
      for (size_t i = task * size; i < std::min(count, (task + 1) * size); ++i) work(i);
    });
  }

  bool is_present(int level, int64_t step) const {
    return size_t(step) < present_[level].size() && present_[level][step];
  }

  void find_present() {
    present_[0].assign(chunk_->tokens.size() * op_->steps, true);
    const size_t padded = std::min(chunk_->row_padding.size(), chunk_->tokens.size());
    for (size_t row = 0; op_->steps > 1 && row < padded; ++row) {
      const int missing = std::clamp(chunk_->row_padding[row], 0, op_->steps);
      std::fill_n(present_[0].begin() + (row + 1) * op_->steps - missing, missing, false);
    }
    for (size_t level = 0; level < op_->layers.size(); ++level) {
      const Convolution& layer = op_->layers[level];
      present_[level + 1].clear();
      for (size_t step = layer.taps - 1 - layer.before - layer.after; step < present_[level].size();
           step += layer.stride)
        present_[level + 1].push_back(present_[level][step]);
    }
  }

  const float* signal(int level, int64_t first, size_t count) {
    const Shape shape = level ? op_->layers[level - 1].out : op_->in;
    float* out = signals_[level].reserve<float>(count * shape.floats() + kGroup);
    if (level) finish(level, first, count, out);
    else
      each(
          count, [&](size_t i) { take(first + i, out + i * shape.floats()); }, 1024);
    return out;
  }

  void take(int64_t step, float* out) const {
    const Shape shape = op_->in;
    if (!is_present(0, step)) return void(std::fill_n(out, shape.floats(), 0.0f));
    const float* row = s_.row(op_->x, chunk_->first_row + step / op_->steps);
    transpose(row + step % op_->steps * shape.floats(), shape.channels, shape.bins, out);
  }

  void finish(int level, int64_t first, size_t count, float* out) {
    const Convolution& layer = op_->layers[level - 1];
    const int width = layer.out.channels;
    const Kernels& kernels = s_.kernels;
    prepare(level, first, count);
    each(count * layer.out.bins, [&](size_t place) {
      float* to = out + place * width;
      if (!is_present(level, first + place / layer.out.bins))
        return void(std::fill_n(to, width, 0.0f));
      sums(layer, place, to);
      if (layer.over_time) kernels.convolve(&to, affine_.data(), 1, width, to);
      else if (!layer.gain.empty())
        kernels.normalize({layer.gain.data(), layer.shift.data(), width, layer.eps, true}, to, to);
      if (layer.kind) kernels.activate(*layer.kind, to, nullptr, width, to);
    });
  }

  // A place is one bin of one step of the output.
  const float* tap_of(const Convolution& layer, size_t place, int tap) const {
    const int bin =
        place % layer.out.bins * layer.stride + tap % layer.bin_taps - layer.bin_taps / 2;
    if (!within(bin, 0, layer.in.bins - 1)) return zeros_.data();
    const size_t step = place / layer.out.bins * layer.stride + tap / layer.bin_taps;
    return input_ + (step * layer.in.bins + bin) * layer.in.channels;
  }

  // After this, `sums` gives what the layer's kernel makes at any place of these steps.
  void prepare(int level, int64_t first, size_t count) {
    const Convolution& layer = op_->layers[level - 1];
    input_ = signal(level - 1, first * layer.stride - layer.before, layer.span(count));
    zeros_.resize(std::max<size_t>(zeros_.size(), layer.in.channels));
    const size_t groups = layer.branches.size();
    if (!groups) return;
    places_ = count * layer.out.bins;
    rows_.resize(std::max(rows_.size(), places_));
    products_ = reserve_rows(product_memory_, groups * places_, layer.out.channels / groups);
    for (size_t group = 0; group < groups; ++group) {
      const SharedInput& shared = layer.inputs[group];
      const ProjectionInput input{
          patches(layer, group, count), rows_.data(), int(places_), &shared,
          blocks_.reserve<uint8_t>(ProjectionInput::bytes_needed(s_.kernels, shared, places_))};
      if (!shared.forms.empty()) each(places_, [&](size_t i) { input.quantize(s_.kernels, i); });
      s_.projector.queue(input, layer.branches[group], products_.from(group * places_));
      s_.projector.run();
    }
  }

  // What a group's matrix multiplies at each place. With one bin, these rows overlap in memory.
  Buffer patches(const Convolution& layer, size_t group, size_t count) {
    const size_t width = layer.in.channels / layer.branches.size();
    if (layer.in.bins > 1 || layer.bin_taps > 1) {
      const Buffer rows = reserve_rows(patches_, places_, layer.inputs[group].width);
      each(places_, [&](size_t place) {
        for (int tap = 0; tap < layer.taps * layer.bin_taps; ++tap)
          std::copy_n(tap_of(layer, place, tap) + group * width, width,
                      rows.row(place) + tap * width);
      });
      return rows;
    }
    if (layer.branches.size() == 1) return {const_cast<float*>(input_), layer.stride * width};
    float* own = patches_.reserve<float>(layer.span(count) * width + kGroup);
    for (int64_t step = 0; step < layer.span(count); ++step)
      std::copy_n(input_ + step * layer.in.channels + group * width, width, own + step * width);
    return {own, layer.stride * width};
  }

  void sums(const Convolution& layer, size_t place, float* out) const {
    const size_t groups = layer.branches.size(), taps = layer.taps * layer.bin_taps;
    for (size_t group = 0; group < groups; ++group)
      out = std::copy_n(products_.row(group * places_ + place), layer.out.channels / groups, out);
    if (groups) return;
    const float* inputs[kMaxTaps];
    for (size_t tap = 0; tap < taps; ++tap) inputs[tap] = tap_of(layer, place, tap);
    s_.kernels.convolve(inputs, layer.by_channel.data(), taps, layer.out.channels, out);
  }

  // A first pass over the first layer, for each channel's mean and variance. Every run of places
  // has sums of its own, which are added in order, so the threads change no bit.
  void standardize() {
    constexpr size_t kRun = 64, kSteps = 512;
    const Convolution& layer = op_->layers[0];
    const size_t width = layer.out.channels, bins = layer.out.bins, steps = present_[1].size();
    std::vector<double> totals(2 * width);
    std::vector<float> runs;
    for (size_t first = 0; first < steps; first += kSteps) {
      const size_t count = std::min(kSteps, steps - first), tasks = steps_in(count * bins, kRun);
      prepare(1, first, count);
      runs.assign(tasks * 3 * width, 0.0f);
      s_.pool.run(tasks, [&](size_t task, int) {
        float *total = &runs[task * 3 * width], *squares = total + width, *own = squares + width;
        for (size_t place = task * kRun; place < std::min(count * bins, (task + 1) * kRun);
             ++place) {
          if (!present_[1][first + place / bins]) continue;
          sums(layer, place, own);
          s_.kernels.add_scaled(total, own, 1, width, total);
          s_.kernels.multiply(own, own, width, own);
          s_.kernels.add_scaled(squares, own, 1, width, squares);
        }
      });
      for (size_t task = 0; task < tasks; ++task)
        for (size_t i = 0; i < 2 * width; ++i) totals[i] += runs[task * 3 * width + i];
    }
    const double count =
        std::max<size_t>(std::count(present_[1].begin(), present_[1].end(), 1) * bins, 1);
    affine_.resize(2 * width);
    for (size_t i = 0; i < width; ++i) {
      const double mean = totals[i] / count, variance = totals[width + i] / count - mean * mean;
      const double scale = layer.gain[i] / std::sqrt(std::max(variance, 0.0) + layer.eps);
      affine_[i] = scale, affine_[width + i] = layer.shift[i] - mean * scale;
    }
  }

  Step& s_;
  const Convolutions* op_ = nullptr;
  const Chunk* chunk_ = nullptr;
  std::vector<uint8_t> present_[kMaxLayers + 1];  // by level and step
  Memory signals_[kMaxLayers + 1], patches_, blocks_, product_memory_;
  const float* input_ = nullptr;  // of the layer that was prepared last
  Buffer products_{};             // [groups][places_]
  size_t places_ = 0;
  std::vector<Row> rows_;  // without adapters, which change no convolution
  std::vector<float> zeros_, affine_;
};

// The skipped rows leave the step, and the rest close up.
void Convolutions::run(Step& s) const {
  std::vector<Row> rows;
  for (size_t first = 0; first < s.rows.size();) {
    Chunk& chunk = s.chunks[s.rows[first].chunk - s.chunks.data()];
    const size_t count = chunk.tokens.size();
    s.workspace<Convolver>().run(*this, chunk, s.buffers[out].from(rows.size()));
    chunk.first_row = rows.size(), chunk.tokens.resize(count - skip);
    rows.insert(rows.end(), &s.rows[first], &s.rows[first] + count - skip);
    first += count;
  }
  s.rows = std::move(rows);
}

}  // namespace

const OpKinds kConvolutionOps = {{"Convolutions", add_op<Convolutions>}};

}  // namespace qiln
