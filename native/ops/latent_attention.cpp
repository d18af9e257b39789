// Attention over a latent cache, and the products for each head that stand before and after it.
#include <algorithm>
#include <numeric>

#include "runtime/step.h"

namespace qiln {
namespace {

struct LinearByHead : WideOp {
  struct Head {
    SharedInput input;
    Branch branch{};
  };
  int x, out, inputs, outputs;
  std::vector<Head> heads;

  LinearByHead(Program& p, const Field& f) : x(f.get<int>("x")) {
    const Field::Items& given = f.at("projections").items();
    require(!given.empty() && p.read(x) % given.size() == 0, "heads do not fit their input");
    inputs = p.read(x) / given.size();
    for (const Field& each : given) {
      Head& head = heads.emplace_back(Head{{inputs}});
      head.branch = p.branch(head.input, each, nullptr, nullptr);
      outputs = p.outputs(heads[0].branch);
      require(p.outputs(head.branch) == outputs, "heads have different sizes");
      p.bytes_per_token += p.bytes(head.branch);
    }
    require(heads.size() * outputs <= kMaxWidth, "heads are too wide");
    out = p.write(f, heads.size() * outputs);
    require(out != x, "heads overwrite their input");
  }

  const char* label() const override { return "linear by head"; }
  void run(Step& step) const override;
};

struct HeadProducts {
  Step& step;
  std::vector<ProjectionInput> inputs{};
  Memory blocks{}, padded{};

  void run(const LinearByHead& op) {
    const size_t heads = op.heads.size(), rows = step.rows.size();
    size_t bytes = 0;
    for (const auto& head : op.heads)
      bytes = std::max(bytes, ProjectionInput::bytes_needed(step.kernels, head.input, rows));
    bytes = round_up(bytes, 64);
    uint8_t* memory = blocks.reserve<uint8_t>(heads * bytes);
    const Buffer x = step.buffers[op.x];
    inputs.clear();
    for (size_t h = 0; h < heads; ++h)
      inputs.push_back({{x.data + h * op.inputs, x.stride},
                        step.rows.data(),
                        int(rows),
                        &op.heads[h].input,
                        memory + h * bytes});
    constexpr size_t kRows = 16;  // their quantised blocks fill whole cache lines
    if (bytes)
      step.pool.run(steps_in(rows, kRows) * heads, [&](size_t task, int) {
        const size_t first = task / heads * kRows;
        for (size_t row = first; row < std::min(rows, first + kRows); ++row)
          inputs[task % heads].quantize(step.kernels, row);
      });
    // A product writes whole groups, which would reach into the next head's columns.
    const size_t width = round_up(op.outputs, kGroup);
    const bool direct = width == size_t(op.outputs);
    const Buffer out = direct ? step.buffers[op.out] : reserve_rows(padded, rows, heads * width);
    for (size_t h = 0; h < heads; ++h)
      step.projector.queue(inputs[h], op.heads[h].branch, {out.data + h * width, out.stride});
    step.projector.run();
    for (size_t row = 0; !direct && row < rows; ++row)
      for (size_t h = 0; h < heads; ++h)
        std::copy_n(out.row(row) + h * width, op.outputs, step.row(op.out, row) + h * op.outputs);
  }
};

void LinearByHead::run(Step& step) const { step.workspace<HeadProducts>().run(*this); }

struct LatentAttention : WideOp {
  int q, q_rotary, latent, k_rotary, heads, rank, rotary, layer, out;
  float scale;

  LatentAttention(Program& p, const Field& f)
      : q(f.get<int>("q")),
        q_rotary(f.get<int>("q_rotary")),
        latent(f.get<int>("latent")),
        k_rotary(f.get<int>("k_rotary")),
        heads(f.get<int>("heads")),
        rank(p.read(latent)),
        rotary(p.read(k_rotary)),
        layer(p.kv_layers.size()),
        scale(f.get<float>("scale")) {
    require(!p.selected, "attention comes after the rows were selected");
    require(p.read(q) == int64_t{heads} * rank && p.read(q_rotary) == int64_t{heads} * rotary &&
                f.get<int>("layer") == layer && std::max(rank, rotary) <= 4096,
            "attention does not fit its inputs");
    p.kv_layers.push_back({1, rank, kMaxPosition, rotary});
    out = p.write(f, p.read(q));
    require(out != q && out != q_rotary && out != latent && out != k_rotary,
            "attention overwrites its input");
  }

  const char* label() const override { return "attention"; }
  void run(Step& step) const override;
};

class LatentAttender {
 public:
  explicit LatentAttender(Step& step) : step_(step), kernels_(step.kernels), pool_(step.pool) {}

  void run(const LatentAttention& op);

 private:
  // Neighbouring queries of a chunk, counted as token * heads + head.
  struct Tile {
    const Chunk* chunk;
    int64_t first;
    int count, ranges;
  };

  void borrow_pages();
  LatentPages pages_of(const Chunk& chunk) const;
  void store_rows();
  void gather(const Tile& tile, float* columns, LatentQueries& queries) const;
  void finish(const Tile& tile, int query, const float* partial) const;
  void run_whole_tiles();
  void run_split_tiles();

  Step& step_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  const LatentAttention* op_ = nullptr;
  std::vector<Tile> tiles_;
  std::vector<LatentQueries> queries_;
  size_t column_floats_ = 0, range_floats_ = 0, tile_floats_ = 0;
  Memory scratch_;
  // Whole inputs keep nothing, so their rows go into pages that every layer reuses.
  Memory borrowed_;
  std::vector<int32_t> page_numbers_;
};

void LatentAttender::borrow_pages() {
  page_numbers_.resize(steps_in(step_.rows.size(), kPage));
  std::iota(page_numbers_.begin(), page_numbers_.end(), 0);
  borrowed_.reserve<uint8_t>(step_.rows.size() *
                             LatentRow(KvFormat::float32, op_->rank, op_->rotary).bytes);
}

LatentPages LatentAttender::pages_of(const Chunk& chunk) const {
  if (!step_.program.whole_inputs) return step_.cache.latent(op_->layer, chunk.pages.data());
  const size_t bytes = LatentRow(KvFormat::float32, op_->rank, op_->rotary).bytes;
  return {KvFormat::float32, borrowed_.as<uint8_t>() + chunk.first_row * bytes,
          kPage * bytes,     page_numbers_.data(),
          op_->rank,         op_->rotary};
}

void LatentAttender::store_rows() {
  pool_.run(steps_in(step_.rows.size(), kPage), [&](size_t task, int) {
    for (size_t i = task * kPage; i < std::min(step_.rows.size(), (task + 1) * kPage); ++i) {
      const Row& row = step_.rows[i];
      if (!kernels_.store_latent(pages_of(*row.chunk), row.position, step_.row(op_->latent, i),
                                 step_.row(op_->k_rotary, i)))
        step_.chunks[row.chunk - step_.chunks.data()].note_non_finite(row.position);
    }
  });
}

// The lanes that fill the last vector repeat the last query.
void LatentAttender::gather(const Tile& tile, float* columns, LatentQueries& queries) const {
  const LatentPages pages = pages_of(*tile.chunk);
  queries.count = tile.count, queries.columns = columns;
  for (int lane = 0; lane < int(round_up(tile.count, kSumLanes)); ++lane) {
    const int64_t query = tile.first + std::min(lane, tile.count - 1);
    const int token = query / op_->heads, head = query % op_->heads;
    const int row = tile.chunk->first_row + token;
    queries.positions[lane] = tile.chunk->start + token;
    kernels_.place_latent_query(pages, step_.row(op_->q, row) + head * op_->rank,
                                step_.row(op_->q_rotary, row) + head * op_->rotary, op_->scale,
                                lane, queries);
  }
}

void LatentAttender::finish(const Tile& tile, int query, const float* partial) const {
  const int token = (tile.first + query) / op_->heads, head = (tile.first + query) % op_->heads;
  kernels_.finish_partial(partial, op_->rank,
                          step_.row(op_->out, tile.chunk->first_row + token) + head * op_->rank);
}

void LatentAttender::run_whole_tiles() {
  const size_t each = column_floats_ + range_floats_ + 2 * tile_floats_;
  float* scratch = scratch_.reserve<float>(pool_.threads() * each);
  pool_.run(tiles_.size(), [&](size_t index, int thread) {
    const Tile& tile = tiles_[index];
    float *columns = scratch + thread * each, *work = columns + column_floats_;
    float *merged = work + range_floats_, *next = merged + tile_floats_;
    LatentQueries queries;
    gather(tile, columns, queries);
    for (int range = 0; range < tile.ranges; ++range) {
      kernels_.attend_latent(pages_of(*tile.chunk), queries, range, work, range ? next : merged);
      if (range) kernels_.merge_partials(next, tile.count, op_->rank, merged);
    }
    for (int query = 0; query < tile.count; ++query)
      finish(tile, query, merged + query * partial_floats(op_->rank));
  });
}

// With few tiles, threads share out a wave of each one's ranges, and then the merging of its
// queries, in the same order.
void LatentAttender::run_split_tiles() {
  const size_t tiles = tiles_.size(), wave = steps_in(8 * pool_.threads(), tiles);
  const size_t each = column_floats_ + (1 + wave) * tile_floats_;
  float* scratch = scratch_.reserve<float>(tiles * each + pool_.threads() * range_floats_);
  const auto partials = [&](size_t tile, size_t slot) {  // slot 0 has the total
    return scratch + tile * each + column_floats_ + slot * tile_floats_;
  };
  queries_.resize(tiles);
  pool_.run(tiles, [&](size_t i, int) { gather(tiles_[i], scratch + i * each, queries_[i]); });
  size_t ranges = 0, widest = 0;
  for (const Tile& tile : tiles_)
    ranges = std::max<size_t>(ranges, tile.ranges), widest = std::max<size_t>(widest, tile.count);
  for (size_t first = 0; first < ranges; first += wave) {
    pool_.run(std::min(wave, ranges - first) * tiles, [&](size_t task, int thread) {
      const size_t i = task % tiles;
      if (const int range = first + task / tiles; range < tiles_[i].ranges)
        kernels_.attend_latent(pages_of(*tiles_[i].chunk), queries_[i], range,
                               scratch + tiles * each + thread * range_floats_,
                               partials(i, range ? 1 + range - first : 0));
    });
    pool_.run(tiles * widest, [&](size_t task, int) {
      const size_t i = task / widest, query = task % widest, end = tiles_[i].ranges;
      if (int(query) >= tiles_[i].count || first >= end) return;
      const size_t offset = query * partial_floats(op_->rank);
      for (size_t range = std::max<size_t>(first, 1); range < std::min(end, first + wave); ++range)
        kernels_.merge_partials(partials(i, 1 + range - first) + offset, 1, op_->rank,
                                partials(i, 0) + offset);
      if (end <= first + wave) finish(tiles_[i], query, partials(i, 0) + offset);
    });
  }
}

void LatentAttender::run(const LatentAttention& op) {
  op_ = &op;
  if (step_.program.whole_inputs) borrow_pages();
  store_rows();
  tiles_.clear();
  int widest = 0;
  for (const Chunk& chunk : step_.chunks)
    for (int64_t first = 0, all = chunk.tokens.size() * op.heads; first < all;) {
      const int count = std::min<int64_t>(kLatentQueries, all - first);
      const int last = chunk.start + (first + count - 1) / op.heads;
      tiles_.push_back({&chunk, first, count, last / kRange + 1});
      first += count, widest = std::max(widest, count);
    }
  column_floats_ = LatentRow(KvFormat::float32, op.rank, op.rotary).columns * kLatentStride;
  range_floats_ = latent_scratch_floats(op.rank, op.rotary);
  tile_floats_ = widest * partial_floats(op.rank);
  if (pool_.threads() > 1 && tiles_.size() < size_t{8} * pool_.threads()) run_split_tiles();
  else run_whole_tiles();
}

void LatentAttention::run(Step& step) const { step.workspace<LatentAttender>().run(*this); }

}  // namespace

const OpKinds kLatentOps = {{"LinearByHead", add_op<LinearByHead>},
                            {"LatentAttention", add_op<LatentAttention>}};

}  // namespace qiln
