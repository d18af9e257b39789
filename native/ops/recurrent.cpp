// The ops that carry a state from token to token: it is read from one slot and written to another.
#include <algorithm>
#include <cstring>

#include "runtime/step.h"

namespace qiln {
namespace {

constexpr int kMaxTaps = 32, kMaxKeyDim = 1024;

// Causal and depthwise. The state is the last inputs, oldest first.
struct Convolve : WideOp {
  int x, width, out, taps;
  size_t state;
  std::vector<float> weights, zeros;  // [taps][width], and then the bias
  std::optional<Activation> kind;

  Convolve(Program& p, const Field& f) : x(f.get<int>("x")), width(p.read(x)), zeros(width) {
    const std::vector<float> given = p.floats(f, "weight"), bias = p.floats(f, "bias");
    taps = std::min<size_t>(given.size() / width, kMaxTaps);
    require(taps > 0 && given.size() == size_t(taps) * width &&
                (bias.empty() || bias.size() == size_t(width)),
            "a convolution does not fit its input, or has over 32 taps");
    weights.resize(given.size() + width);
    for (size_t i = 0; i < given.size(); ++i) weights[i % taps * width + i / taps] = given[i];
    std::copy(bias.begin(), bias.end(), weights.end() - width);
    if (f.find("kind")) kind = f.get<Activation>("kind");
    state = p.add_state(f, size_t(taps - 1) * width);
    out = p.write(f, width);
    require(out != x, "a convolution overwrites its input");
  }

  const char* label() const override { return "convolution"; }

  // Only a chunk's first task reads the old state, so it can write the new one over it.
  void run_rows(Step& s, Chunk& chunk, int first) const {
    const int count = chunk.tokens.size(), past = taps - 1;
    const auto input = [&](int token) -> const float* {
      if (token >= 0) return s.row(x, chunk.first_row + token);
      if (chunk.start == 0) return zeros.data();
      return s.cache.state(chunk.state_in) + state + size_t(past + token) * width;
    };
    for (int token = first; token < std::min(count, first + kMaxTaps); ++token) {
      const float* inputs[kMaxTaps];
      for (int tap = 0; tap < taps; ++tap) inputs[tap] = input(token - past + tap);
      float* to = s.row(out, chunk.first_row + token);
      s.kernels.convolve(inputs, weights.data(), taps, width, to);
      if (kind) s.kernels.activate(*kind, to, nullptr, width, to);
    }
    if (first > 0) return;
    const auto keep = [&](int slot, int tokens) {
      float* kept = s.cache.state(slot) + state;
      for (int i = 0; i < past; ++i)
        std::memcpy(kept + size_t(i) * width, input(tokens - past + i), sizeof(float) * width);
      if (!std::isfinite(s.kernels.peak_of(kept, past * width)))
        chunk.note_non_finite(chunk.start + tokens - 1);
    };
    keep(chunk.state_out, count);
    if (chunk.settled) keep(chunk.state_in, chunk.settled);
  }

  void run(Step& s) const override {
    std::vector<std::pair<Chunk*, int>> tasks;
    for (Chunk& chunk : s.chunks)
      for (size_t first = 0; first < chunk.tokens.size(); first += kMaxTaps)
        tasks.push_back({&chunk, first});
    s.pool.run(tasks.size(), [&](size_t i, int) { run_rows(s, *tasks[i].first, tasks[i].second); });
  }
};

// A matrix for each head, which decays, gains the product of a key and a value, and is read by a
// query. The gated delta rule and Mamba-2 differ only in what they write, and in their names.
struct MatrixState : WideOp {
  struct Names {
    const char *query, *key, *value, *step, *key_heads, *heads, *key_dim, *value_dim;
  };
  int query, key, value, step, key_heads, heads, key_dim, value_dim, out = 0;
  size_t state, head_floats;
  std::vector<float> log_rates, step_biases;

  MatrixState(Program& p, const Field& f, const Names& names)
      : log_rates(p.floats(f, "a_log")), step_biases(p.floats(f, "dt_bias")) {
    query = f.get<int>(names.query), key = f.get<int>(names.key);
    value = f.get<int>(names.value), step = f.get<int>(names.step);
    key_heads = f.get<int>(names.key_heads), heads = f.get<int>(names.heads);
    key_dim = f.get<int>(names.key_dim), value_dim = f.get<int>(names.value_dim);
    require(key_heads > 0 && p.read(step) == heads && heads % key_heads == 0 &&
                within(key_dim, 1, kMaxKeyDim) && p.read(key) == int64_t{key_heads} * key_dim &&
                p.read(query) == p.read(key) && p.read(value) == int64_t{heads} * value_dim &&
                log_rates.size() == size_t(heads) && step_biases.size() == size_t(heads),
            "a recurrent layer does not fit its inputs");
    head_floats = round_up(value_dim, kGroup) * key_dim;
    state = p.add_state(f, heads * head_floats);
  }

  void finish(Program& p, const Field& f, int other_input) {
    out = p.write(f, heads * value_dim);
    for (int input : {query, key, value, step, other_input})
      require(out != input, "a recurrent layer overwrites its input");
  }

  // `scratch` has room for a key and a query.
  virtual void prepare(const Step& s, size_t row, int head, Recurrence& r,
                       float* scratch) const = 0;

  void run_head(Step& s, Chunk& chunk, int head) const {
    constexpr int kRowsAhead = 4;  // rows lie too far apart for the processor to look ahead
    alignas(64) float scratch[4 * 2 * kMaxKeyDim];
    const int most = std::min(kRecurredTokens, 4 * kMaxKeyDim / key_dim);
    Recurrence batch[kRecurredTokens];
    const auto in_slot = [&](int slot) { return s.cache.state(slot) + state + head * head_floats; };
    float* from = in_slot(chunk.start ? chunk.state_in : chunk.state_out);
    if (chunk.start == 0) std::fill_n(from, head_floats, 0.0f);
    const int column = head / (heads / key_heads) * key_dim, count = chunk.tokens.size();
    for (int token = 0, size = 0; token < count; ++token) {
      const size_t row = chunk.first_row + token;
      float* result = s.row(out, row) + head * value_dim;
      for (int buffer : {query, key})
        if (token + kRowsAhead < count)
          fetch({s.row(buffer, row + kRowsAhead) + column, sizeof(float) * key_dim});
      Recurrence& r = batch[size] = {s.row(query, row) + column,
                                     s.row(key, row) + column,
                                     s.row(value, row) + head * value_dim,
                                     result,
                                     key_dim,
                                     value_dim,
                                     s.row(step, row)[head] + step_biases[head],
                                     log_rates[head]};
      fetch({r.value, sizeof(float) * value_dim}), fetch<true>({result, sizeof(float) * value_dim});
      prepare(s, row, head, r, scratch + size++ * 2 * key_dim);
      const bool stays = token + 1 == count || token + 1 == chunk.settled;
      if (size < most && !stays) continue;
      float* to = in_slot(token < chunk.settled ? chunk.state_in : chunk.state_out);
      s.kernels.recur(batch, std::exchange(size, 0), std::exchange(from, to), to);
      if (stays && !std::isfinite(s.kernels.peak_of(result, value_dim)))
        chunk.note_non_finite(chunk.start + token);
    }
  }

  const char* label() const override { return "recurrence"; }

  // Heads first, so that each thread's share has as much of a long chunk as the others'.
  void run(Step& s) const override {
    const size_t chunks = s.chunks.size();
    s.pool.run(heads * chunks,
               [&](size_t i, int) { run_head(s, s.chunks[i % chunks], i / chunks); });
  }
};

struct DeltaRule : MatrixState {
  int beta;
  std::vector<float> key_gain, query_gain;

  DeltaRule(Program& p, const Field& f)
      : MatrixState(p, f, {"q", "k", "v", "a", "key_heads", "value_heads", "key_dim", "value_dim"}),
        beta(f.get<int>("b")),
        key_gain(key_dim, 1 / std::sqrt(float(key_dim))),
        query_gain(key_dim, 1.0f / key_dim) {
    require(p.read(beta) == heads, "a recurrent layer does not fit its inputs");
    finish(p, f, beta);
  }

  // Unit length is an RMS norm, over the root of the size.
  void prepare(const Step& s, size_t row, int head, Recurrence& r, float* scratch) const override {
    const float eps = 1e-6f / key_dim;
    s.kernels.normalize({key_gain.data(), nullptr, key_dim, eps, false}, r.key, scratch);
    s.kernels.normalize({query_gain.data(), nullptr, key_dim, eps, false}, r.query,
                        scratch + key_dim);
    r.key = scratch, r.query = scratch + key_dim, r.beta = s.row(beta, row) + head;
  }
};

struct Mamba2 : MatrixState {
  std::vector<float> skips, bounds{0, INFINITY};

  Mamba2(Program& p, const Field& f)
      : MatrixState(p, f, {"c", "b", "x", "dt", "groups", "heads", "state_size", "head_dim"}),
        skips(p.floats(f, "d")) {
    if (f.find("dt_bounds")) bounds = p.floats(f, "dt_bounds");
    require(skips.size() == size_t(heads) && bounds.size() == 2, "Mamba-2 does not fit its heads");
    finish(p, f, value);
  }

  void prepare(const Step&, size_t, int head, Recurrence& r, float*) const override {
    r.skip = skips[head], r.low = bounds[0], r.high = bounds[1];
  }
};

}  // namespace

const OpKinds kRecurrentOps = {
    {"Convolve", add_op<Convolve>}, {"DeltaRule", add_op<DeltaRule>}, {"Mamba2", add_op<Mamba2>}};

}  // namespace qiln
