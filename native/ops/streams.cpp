// The row ops of models that have several residual streams, and of their tables of n-grams.
#include <algorithm>

#include "runtime/step.h"

namespace qiln {
namespace {

int stream_count(const Field& f) {
  const int count = f.get<int>("count");
  require(within(count, 1, 64), "the number of streams is impossible");
  return count;
}

struct Repeat : RowOp {
  int x, count, width, out;

  Repeat(Program& p, const Field& f)
      : x(f.get<int>("x")), count(stream_count(f)), width(p.read(x)) {
    out = p.write(f, count * width);
    require(out != x, "streams overwrite their input");
  }

  void apply(const Step& s, size_t row) const override {
    for (int i = 0; i < count; ++i) std::copy_n(s.row(x, row), width, s.row(out, row) + i * width);
  }
};

struct MeanOfStreams : RowOp {
  int x, count, width, out;

  MeanOfStreams(Program& p, const Field& f)
      : x(f.get<int>("x")), count(stream_count(f)), width(p.read(x) / count) {
    out = p.write(f, width);
    require(p.read(x) % count == 0 && out != x, "streams do not fit their input");
  }

  void apply(const Step& s, size_t row) const override {
    const float* from = s.row(x, row);
    float* to = s.row(out, row);
    std::copy_n(from, width, to);
    for (int i = 1; i < count; ++i) s.kernels.add_scaled(to, from + i * width, 1, width, to);
    s.kernels.adjust(to, 1.0f / count, -INFINITY, INFINITY, 0, width, to);
  }
};

struct Agreement : RowOp {
  int q, k, count, width, out;

  Agreement(Program& p, const Field& f)
      : q(f.get<int>("q")), k(f.get<int>("k")), count(stream_count(f)), width(p.read(q) / count) {
    require(p.read(q) % count == 0 && p.read(k) == p.read(q), "streams do not fit their inputs");
    out = p.write(f, count);
    require(out != q && out != k, "streams overwrite their input");
  }

  void apply(const Step& s, size_t row) const override {
    const float *a = s.row(q, row), *b = s.row(k, row);
    for (int stream = 0; stream < count; ++stream) {
      double sum = 0;
      for (int i = 0; i < width; ++i) sum += double(*a++) * *b++;
      const double root = std::sqrt(std::max(std::fabs(sum) / std::sqrt(double(width)), 1e-6));
      s.row(out, row)[stream] = sum == 0 ? 0 : std::copysign(root, sum);
    }
  }
};

struct TokenNumber : RowOp {
  int out;

  TokenNumber(Program& p, const Field& f) : out(p.write(f, 1)) {}

  void apply(const Step& s, size_t row) const override { *s.row(out, row) = s.rows[row].token + 1; }
};

std::vector<int64_t> integers(const Field& f, const char* key) {
  std::vector<int64_t> values;
  for (const Field& item : f.at(key).items()) values.push_back(item.as<int64_t>());
  return values;
}

struct EmbedNgrams : RowOp {
  int x, separator, width = 0, out;
  std::vector<int64_t> multipliers, sizes, offsets, starts{0};  // `starts` are the shards'
  std::vector<int> shards;

  EmbedNgrams(Program& p, const Field& f)
      : x(f.get<int>("x")),
        separator(f.get<int>("separator")),
        multipliers(integers(f, "multipliers")),
        sizes(integers(f, "sizes")),
        offsets(integers(f, "offsets")) {
    for (const Field& shard : f.at("shards").items()) {
      const Matrix& table = p.matrix_at(shards.emplace_back(shard.as<int>()));
      require(!width || table.inputs == width, "the shards of a table differ in width");
      width = table.inputs, starts.push_back(starts.back() + table.outputs);
    }
    const size_t length = p.read(x), heads = sizes.size();
    require(length > 1 && multipliers.size() == length && within<size_t>(heads, 1, 256) &&
                heads % (length - 1) == 0 && offsets.size() == heads,
            "n-grams do not fit their heads");
    for (size_t head = 0; head < heads; ++head)
      require(within<int64_t>(sizes[head], 1, starts.back()) &&
                  within<int64_t>(offsets[head], 0, starts.back() - sizes[head]),
              "a head of n-grams lies outside its table");
    out = p.write(f, heads * width);
    require(out != x, "n-grams overwrite their input");
  }

  void apply(const Step& s, size_t row) const override {
    const size_t each = sizes.size() / (multipliers.size() - 1);
    std::vector<float> looked_up(round_up(width, kBlock));
    uint64_t hash = 0;
    bool ended = false;
    for (size_t back = 0, head = 0; back < multipliers.size(); ++back) {
      const float number = s.row(x, row)[back];
      const int token = number >= 1 && number <= 1 << 24 ? int(number) - 1 : separator;
      ended |= back > 0 && token == separator;
      hash ^= uint64_t(ended ? separator : token) * uint64_t(multipliers[back]);
      for (; head < back * each; ++head) {
        const int64_t index = offsets[head] + hash % uint64_t(sizes[head]);
        const size_t shard = std::upper_bound(starts.begin(), starts.end(), index) - starts.begin();
        s.program.matrices[shards[shard - 1]].read_row(s.kernels, index - starts[shard - 1],
                                                       looked_up.data());
        std::copy_n(looked_up.data(), width, s.row(out, row) + head * width);
      }
    }
  }
};

}  // namespace

const OpKinds kStreamOps = {{"Repeat", add_op<Repeat>},
                            {"MeanOfStreams", add_op<MeanOfStreams>},
                            {"Agreement", add_op<Agreement>},
                            {"TokenNumber", add_op<TokenNumber>},
                            {"EmbedNgrams", add_op<EmbedNgrams>}};

}  // namespace qiln
