// Two-way attention whose scores also have products with a vector for each distance.
#include <algorithm>
#include <numeric>

#include "runtime/step.h"

namespace qiln {
namespace {

constexpr int kTileRows = 48;  // queries at a time

// The table, and what a projection makes of it: keys that meet queries, or queries that meet keys.
enum Side { kKeys, kQueries };

struct RelativeAttention : WideOp {
  int q, k, v, width, heads, table, out;
  float scale;
  std::vector<int> buckets;  // by distance, from -radius to radius
  std::vector<float> content_bias, position_bias;
  SharedInput input;
  std::optional<Branch> branches[2];

  RelativeAttention(Program& p, const Field& f)
      : content_bias(p.floats(f, "content_bias")), position_bias(p.floats(f, "position_bias")) {
    q = f.get<int>("q"), k = f.get<int>("k"), v = f.get<int>("v"), width = p.read(q);
    heads = f.get<int>("heads"), scale = f.get<float>("scale"), table = f.get<int>("table");
    require(heads > 0 && width % heads == 0 && p.read(k) == width && p.read(v) == width,
            "attention does not fit its inputs");
    require(!p.selected, "attention comes after the rows were selected");
    for (std::vector<float>* bias : {&content_bias, &position_bias}) {
      if (bias->empty()) bias->resize(width);
      require(bias->size() == size_t(width), "a bias of the queries does not fit");
    }
    read_buckets(f, p.matrix_at(table).outputs);
    input.width = p.matrix_at(table).inputs;
    for (const auto& [side, name] : {std::pair{kKeys, "keys"}, {kQueries, "queries"}})
      if (const Field* projection = f.find(name)) {
        branches[side] = p.branch(input, *projection, {}, {});
        require(p.outputs(*branches[side]) == width, "the distances do not fit the heads");
      }
    p.whole_inputs = true;
    out = p.write(f, width);
    require(out != q && out != k && out != v, "attention overwrites its input");
  }

  void read_buckets(const Field& f, int rows) {
    if (const Field* given = f.find("buckets"))
      for (const Field& bucket : given->items()) buckets.push_back(bucket.as<int>());
    else buckets.resize(rows), std::iota(buckets.begin(), buckets.end(), 0);
    require(buckets.size() % 2 && std::is_sorted(buckets.begin(), buckets.end()) &&
                buckets.front() >= 0 && buckets.back() < rows,
            "the buckets of distances do not fit their table");
  }

  int bucket(int distance) const {
    const int radius = buckets.size() / 2;
    return buckets[radius + std::clamp(distance, -radius, radius)];
  }

  const char* label() const override { return "attention"; }
  void run(Step& step) const override;
};

class RelativeAttender {
 public:
  explicit RelativeAttender(Step& step) : s_(step), scratch_(step.pool.threads()) {}

  // An adapter can change the distances' vectors, so its chunks go together.
  void run(const RelativeAttention& op) {
    op_ = &op;
    std::map<const Adapter*, std::vector<const Chunk*>> by_adapter;
    for (const Chunk& chunk : s_.chunks) by_adapter[chunk.adapter].push_back(&chunk);
    for (const auto& [adapter, own] : by_adapter) {
      const std::vector<const Chunk*>& chunks = own;
      size_t longest = 0;
      for (const Chunk* chunk : chunks) longest = std::max(longest, chunk->tokens.size());
      project(adapter, longest - 1);
      s_.pool.run(chunks.size() * op.heads, [&](size_t task, int thread) {
        attend(*chunks[task / op.heads], task % op.heads, scratch_[thread]);
      });
    }
  }

 private:
  struct Scratch {
    Memory keys, values, queries, scores, by_query, by_key, mixed;
    std::vector<int> buckets;
    std::vector<float> blocks;
  };

  int dim() const { return op_->width / op_->heads; }

  // Lays `count` vectors out as a matrix of float weights: [groups][dim][kGroup].
  void pack(Buffer rows, int count, float* out) const {
    for (size_t i = 0, size = dim(); i < round_up(count, kGroup); ++i) {
      float* column = out + i / kGroup * size * kGroup + i % kGroup;
      for (size_t j = 0; j < size; ++j) column[j * kGroup] = int(i) < count ? rows.row(i)[j] : 0;
    }
  }

  // Only the columns from `first` to `last`, and the rest of their groups.
  void multiply(Buffer x, int rows, const float* packed, int inputs, int first, int last,
                Buffer out) const {
    for (size_t group = first / kGroup; int(group) <= last / kGroup; ++group)
      s_.kernels.float_product(Format::float32,
                               {packed + group * inputs * kGroup, inputs, x.data, x.stride, rows,
                                out.data + group * kGroup, out.stride, false});
  }

  // The vectors of the distances up to `reach`, for each head.
  void project(const Adapter* adapter, int reach) {
    const Matrix& table = s_.program.matrices[op_->table];
    if (decoded_matrix_ != op_->table) {  // all layers share theirs
      table_ = reserve_rows(table_memory_, table.outputs, table.inputs);
      s_.pool.run(table.outputs,
                  [&](size_t row, int) { table.read_row(s_.kernels, row, table_.row(row)); });
      decoded_matrix_ = op_->table;
    }
    lowest_ = op_->bucket(-reach), count_ = op_->bucket(reach) - lowest_ + 1;
    rows_.assign(count_, Row{0, 0, adapter});
    const ProjectionInput input{
        table_.from(lowest_), rows_.data(), count_, &op_->input,
        blocks_.reserve<uint8_t>(ProjectionInput::bytes_needed(s_.kernels, op_->input, count_))};
    s_.pool.run(steps_in(count_, 16), [&](size_t task, int) {
      for (int row = task * 16; row < std::min<int>(count_, task * 16 + 16); ++row)
        input.quantize(s_.kernels, row);
    });
    const Buffer made = reserve_rows(made_, 2 * count_, op_->width);
    for (Side side : {kKeys, kQueries})
      if (op_->branches[side])
        s_.projector.queue(input, *op_->branches[side], made.from(side * count_));
    s_.projector.run();
    packed_.reserve<float>(2 * round_up(count_, kGroup) * op_->width);
    s_.pool.run(2 * op_->heads, [&](size_t task, int) {
      const int side = task / op_->heads, head = task % op_->heads;
      if (op_->branches[side])
        pack({made.row(side * count_) + head * dim(), made.stride}, count_, vectors(side, head));
    });
  }

  float* vectors(int side, int head) const {
    return packed_.as<float>() + (side * op_->heads + head) * round_up(count_, kGroup) * dim();
  }

  void attend(const Chunk& chunk, int head, Scratch& own) const {
    const int length = chunk.tokens.size(), size = dim();
    const auto part = [&](int buffer) {
      return Buffer{s_.row(buffer, chunk.first_row) + head * size, s_.buffers[buffer].stride};
    };
    const Buffer q = part(op_->q), k = part(op_->k), v = part(op_->v), out = part(op_->out);
    float* keys = own.keys.reserve<float>(round_up(length, kGroup) * size);
    float* values = own.values.reserve<float>(round_up(size, kGroup) * length);
    pack(k, length, keys);
    for (int first = 0; first < size; first += kGroup)
      for (int row = 0; row < length; ++row) {
        float* to = values + size_t(first) * length + row * kGroup;
        std::fill(std::copy_n(v.row(row) + first, std::min(kGroup, size - first), to), to + kGroup,
                  0.0f);
      }
    own.buckets.resize(2 * length - 1);
    int* const bucket = &own.buckets[length - 1];  // by key - query, so that a query reads on
    for (int ahead = 1 - length; ahead < length; ++ahead)
      bucket[ahead] = op_->bucket(-ahead) - lowest_;
    const Buffer queries = reserve_rows(own.queries, kTileRows, size),
                 mixed = reserve_rows(own.mixed, kTileRows, size),
                 scores = reserve_rows(own.scores, kTileRows, length),
                 by_query = reserve_rows(own.by_query, kTileRows, count_),
                 by_key = reserve_rows(own.by_key, op_->branches[kQueries] ? length : 0, count_);
    for (int first = 0; op_->branches[kQueries] && first < length; first += kTileRows) {
      const int rows = std::min(kTileRows, length - first);
      multiply(k.from(first), rows, vectors(kQueries, head), size, bucket[first + rows - 1],
               bucket[first - length + 1], by_key.from(first));
    }
    for (int first = 0; first < length; first += kTileRows) {
      const int rows = std::min(kTileRows, length - first);
      const auto biased = [&](const std::vector<float>& bias) {
        for (int row = 0; row < rows; ++row)
          s_.kernels.add_scaled(q.row(first + row), &bias[head * size], 1, size, queries.row(row));
        return queries;
      };
      multiply(biased(op_->content_bias), rows, keys, size, 0, length - 1, scores);
      if (op_->branches[kKeys])
        multiply(biased(op_->position_bias), rows, vectors(kKeys, head), size,
                 bucket[length - 1 - first], bucket[1 - first - rows], by_query);
      for (int row = 0; op_->branches[kKeys] && row < rows; ++row)
        for (int key = 0; key < length; ++key)
          scores.row(row)[key] += by_query.row(row)[bucket[key - first - row]];
      for (int key = 0; op_->branches[kQueries] && key < length; ++key)
        for (int row = 0; row < rows; ++row)
          scores.row(row)[key] += by_key.row(key)[bucket[key - first - row]];
      float totals[kTileRows];
      for (int row = 0; row < rows; ++row) totals[row] = weigh(scores.row(row), length, own.blocks);
      multiply(scores, rows, values, length, 0, size - 1, mixed);
      for (int row = 0; row < rows; ++row)
        s_.kernels.adjust(mixed.row(row), 1 / totals[row], -INFINITY, INFINITY, 0, size,
                          out.row(first + row));
    }
  }

  // Turns scores into softmax weights, and returns their sum.
  float weigh(float* scores, int count, std::vector<float>& blocks) const {
    blocks.resize(steps_in(count, kSampleBlock));
    if (!s_.kernels.block_peaks(scores, count, blocks.data())) return NAN;
    const float peak = *std::max_element(blocks.begin(), blocks.end());
    s_.kernels.softmax_weights(scores, count, peak, op_->scale, scores);
    s_.kernels.block_sums_above(scores, count, 0, blocks.data());
    return std::accumulate(blocks.begin(), blocks.end(), 0.0f);
  }

  Step& s_;
  const RelativeAttention* op_ = nullptr;
  std::vector<Scratch> scratch_;  // by thread
  int decoded_matrix_ = -1;
  Buffer table_{};
  int lowest_ = 0, count_ = 0;  // the table's rows that are in use
  std::vector<Row> rows_;
  Memory table_memory_, blocks_, made_, packed_;
};

void RelativeAttention::run(Step& step) const { step.workspace<RelativeAttender>().run(*this); }

}  // namespace

const OpKinds kRelativeAttentionOps = {{"RelativeAttention", add_op<RelativeAttention>}};

}  // namespace qiln
