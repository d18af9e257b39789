// Attention over the KV pages, and how one layer's is shared out across the pool.
#include <algorithm>
#include <cstring>
#include <new>
#include <numeric>

#include "ops/attention.h"

namespace qiln {
namespace {

class Attender {
 public:
  explicit Attender(Step& step)
      : kernels_(step.kernels), cache_(step.cache), pool_(step.pool), fetched_(pool_.threads()) {}

  void run(const Attention& op, Step& step);

 private:
  // Neighbouring tokens of a chunk, for query heads that share a KV head.
  struct Tile {
    Chunk* chunk;
    int kv_head, first_head, heads, first_token, tokens, first_range, end_range;
    bool stores;  // no other tile reads this head's new keys, so this one writes any
  };
  struct Stretch {
    Chunk* chunk;
    int kv_head, begin, end;  // positions
  };
  struct Piece {
    size_t tile, first_piece;
    int range;
  };
  struct alignas(64) Countdown {
    std::atomic<int> left;
  };
  struct alignas(64) Gathered {
    const Tile* tile;
    Queries queries;
  };
  struct alignas(64) Fetched {
    const uint8_t* first_page;  // of the range that a thread has prefetched
    int pages;
  };

  float* row_of(int buffer, int row) const { return rows_.row(buffer, row); }
  void plan(std::vector<Chunk>& chunks);
  void borrow_pages(const std::vector<Chunk>& chunks);
  Queries reach_of(const Chunk& chunk, int first_token, int tokens) const;
  KvHead head_of(const Chunk& chunk, int kv_head) const;
  void store(const Stretch& stretch) const;
  Queries gather(const Tile& tile, float* values) const;
  NextPages pages_of(const Tile& tile, int range, const Queries& queries = {}) const;
  const uint8_t* unchosen(const Tile& tile, int range, uint8_t* hidden) const;
  void attend(const Tile& tile, Queries queries, int range, int thread, float* partials);
  void attend_one_by_one(const KvHead& head, Queries queries, int range, const NextPages& next,
                         float* partials) const;
  void scatter(const Tile& tile, float* partials) const;
  template <bool kToWrite>
  void fetch_rows(int buffer, const Tile& tile) const;
  void run_whole_tiles();
  void run_split_tiles();
  void run_pieces(Countdown* countdowns);

  const Kernels& kernels_;
  KvCache& cache_;
  ThreadPool& pool_;
  std::vector<Fetched> fetched_;
  std::vector<Gathered> gathered_;  // by thread
  const Attention* op_ = nullptr;
  AttentionRows rows_;
  std::vector<Tile> tiles_;
  std::vector<Stretch> stretches_;
  std::vector<Piece> pieces_;
  size_t tile_floats_ = 0;  // room for any tile's partials, or its queries
  Memory scratch_, unfinished_;
  KvFormat format_{};
  // Whole inputs keep nothing, so their keys and values go into pages that every layer reuses.
  bool borrows_ = false;
  Memory borrowed_;
  std::vector<int32_t> page_numbers_, first_page_;  // 0, 1, 2, ...; by a chunk's first row
  std::vector<float> sinks_;                        // by head: a partial with no value
};

constexpr int kTileRows = 48;  // whole register tiles on every instruction set that matters
static_assert(kTileRows <= kMaxQueryRows);

void Attender::plan(std::vector<Chunk>& chunks) {
  const int shared = op_->heads / op_->kv_heads, heads = std::min(shared, kTileRows),
            tokens = kTileRows / heads;
  tiles_.clear(), stretches_.clear();
  int most_rows = 0;
  for (Chunk& chunk : chunks) {
    const int count = chunk.tokens.size(), end = chunk.start + count;
    const bool stores =
        count <= tokens && heads == shared && op_->rules.causal && chunk.visible_until.empty();
    for (int kv_head = 0; kv_head < op_->kv_heads; ++kv_head) {
      for (int begin = chunk.start; op_->writes() && !stores && begin < end;
           begin = stretches_.back().end)
        stretches_.push_back({&chunk, kv_head, begin, std::min(end, (begin / kPage + 1) * kPage)});
      for (int head = 0; head < shared; head += heads)
        for (int token = 0; token < count; token += tokens) {
          const int position = chunk.start + token, size = std::min(tokens, count - token);
          const Queries reach = reach_of(chunk, token, size);
          tiles_.push_back({&chunk, kv_head, kv_head * shared + head,
                            std::min(heads, shared - head), token, size,
                            std::max(0, position - op_->rules.window + 1) / kRange,
                            int(steps_in(reach.end(op_->rules), kRange)), stores});
          most_rows = std::max(most_rows, size * heads);
        }
    }
  }
  tile_floats_ = 2 * most_rows * partial_floats(op_->head_dim);
}

void Attender::borrow_pages(const std::vector<Chunk>& chunks) {
  size_t pages = 0;
  for (const Chunk& chunk : chunks) {
    first_page_.resize(std::max<size_t>(first_page_.size(), chunk.first_row + 1));
    first_page_[chunk.first_row] = pages, pages += steps_in(chunk.tokens.size(), kPage);
  }
  page_numbers_.resize(pages);
  std::iota(page_numbers_.begin(), page_numbers_.end(), 0);
  borrowed_.reserve<uint8_t>(pages * op_->kv_heads * kv_head_bytes(format_, op_->head_dim));
}

// Queries that say only which keys they see.
Queries Attender::reach_of(const Chunk& chunk, int first_token, int tokens) const {
  Queries queries{};
  queries.first_position = chunk.start + first_token, queries.tokens = tokens;
  queries.length = chunk.end();
  if (op_->two_way_spans && !chunk.visible_until.empty())
    queries.visible_until = &chunk.visible_until[first_token];
  return queries;
}

KvHead Attender::head_of(const Chunk& chunk, int kv_head) const {
  if (!borrows_) return cache_.head(op_->layer, kv_head, chunk);
  const size_t bytes = kv_head_bytes(format_, op_->head_dim);
  return {borrowed_.as<uint8_t>() + kv_head * bytes, op_->kv_heads * bytes,
          &page_numbers_[first_page_[chunk.first_row]], op_->head_dim};
}

void Attender::store(const Stretch& stretch) const {
  constexpr int kRowsAhead = 4;  // rows lie too far apart for the processor to look ahead
  const KvHead head = head_of(*stretch.chunk, stretch.kv_head);
  const size_t column = size_t(stretch.kv_head) * op_->head_dim;
  for (int position = stretch.begin; position < stretch.end; ++position) {
    const int row = stretch.chunk->first_row + position - stretch.chunk->start;
    if (position + kRowsAhead < stretch.end)
      for (int buffer : {op_->k, op_->v})
        fetch({row_of(buffer, row + kRowsAhead) + column, sizeof(float) * op_->head_dim});
    if (!kernels_.store_kv(format_, head, position, row_of(op_->k, row) + column,
                           row_of(op_->v, row) + column))
      stretch.chunk->note_non_finite(position);
  }
}

Queries Attender::gather(const Tile& tile, float* values) const {
  const int width = tile.heads * op_->head_dim;
  const float scale = op_->scale;
  for (int token = 0; token < tile.tokens; ++token) {
    const float* q = row_of(op_->q, tile.chunk->first_row + tile.first_token + token) +
                     tile.first_head * op_->head_dim;
    std::transform(q, q + width, values + size_t(token) * width,
                   [scale](float value) { return value * scale; });
  }
  auto* levels = reinterpret_cast<int16_t*>(values + size_t(tile.tokens) * width);
  if (format_ == KvFormat::q8)
    kernels_.quantize_queries(values, tile.tokens * tile.heads, op_->head_dim, levels);
  const size_t biases = tile.first_head * bias_floats(op_->rules.bias_reach);
  Queries queries = reach_of(*tile.chunk, tile.first_token, tile.tokens);
  queries.values = values, queries.levels = levels, queries.heads = tile.heads;
  if (!op_->slopes.empty()) queries.slopes = &op_->slopes[tile.first_head];
  if (!op_->biases.empty()) queries.biases = &op_->biases[biases];
  return queries;
}

NextPages Attender::pages_of(const Tile& tile, int range, const Queries& queries) const {
  const KvHead head = head_of(*tile.chunk, tile.kv_head);
  const int position = tile.chunk->start + tile.first_token;
  const int end = std::min(reach_of(*tile.chunk, tile.first_token, tile.tokens).end(op_->rules),
                           (range + 1) * kRange);
  NextPages found{};
  for (int page = std::max(range * kRange, position - op_->rules.window + 1) / kPage;
       page * kPage < end; ++page)
    if (!queries.skips(page * kPage))
      found.pages[found.count++] = head.memory + head.pages[page] * head.page_bytes;
  return found;
}

// A row of `chosen` ascends, and is full once there are more groups than it holds.
const uint8_t* Attender::unchosen(const Tile& tile, int range, uint8_t* hidden) const {
  const int group = op_->group, first = tile.chunk->start + tile.first_token;
  if (!group || (first + tile.tokens) / group <= op_->chosen_count) return nullptr;
  for (int token = 0; token < tile.tokens; ++token) {
    const int groups = (first + token + 1) / group, begin = range * kRange;
    const float* chosen = row_of(op_->chosen, tile.chunk->first_row + tile.first_token + token);
    const float* end = chosen + std::min(groups, op_->chosen_count);
    chosen = std::lower_bound(chosen, end, float(begin / group));
    for (int i = 0, own = begin / group; i < kRange; ++own) {
      const bool taken = chosen < end && *chosen == own;
      const int stop = std::min(kRange, (own + 1) * group - begin);
      std::fill(hidden + token * kRange + i, hidden + token * kRange + stop,
                !taken && own < groups);
      chosen += taken, i = stop;
    }
  }
  return hidden;
}

void find_hidden_pages(Queries& queries) {
  queries.hidden_pages = queries.hidden ? (1 << kRange / kPage) - 1 : 0;
  for (int i = 0; queries.hidden_pages && i < queries.tokens * kRange; i += kPage)
    if (std::memchr(queries.hidden + i, 0, kPage))
      queries.hidden_pages &= ~(1 << i % kRange / kPage);
}

void Attender::attend(const Tile& tile, Queries queries, int range, int thread, float* partials) {
  uint8_t hidden[kTileRows * kRange];
  queries.hidden = unchosen(tile, range, hidden);
  find_hidden_pages(queries);
  const NextPages own = pages_of(tile, range, queries);
  const NextPages next = queries.hidden_pages         ? own  // the next may well be skipped
                         : range + 1 < tile.end_range ? pages_of(tile, range + 1)
                         : &tile != &tiles_.back()    ? pages_of((&tile)[1], (&tile)[1].first_range)
                                                      : own;
  Fetched& fetched = fetched_[thread];
  for (int i = fetched.first_page == own.pages[0] ? fetched.pages : 0; tile.stores && i < own.count;
       ++i)
    fetch({own.pages[i], kv_head_bytes(format_, op_->head_dim)});
  fetched = {next.pages[0], std::min(own.count, next.count)};
  if (tile.stores && op_->writes())
    store({tile.chunk, tile.kv_head, std::max(queries.first_position, range * kRange),
           std::min(queries.first_position + tile.tokens, (range + 1) * kRange)});
  const int last = queries.first_position + tile.tokens - 1, dim = op_->head_dim;
  if (!own.count)
    return void(std::fill_n(partials, tile.tokens * tile.heads * partial_floats(dim), 0.0f));
  const KvHead head = head_of(*tile.chunk, tile.kv_head);
  kernels_.attend_range(format_, head, op_->rules, queries, range, next, partials);
  // A key that only some of the tile's tokens see has weight zero for the others, but zero times
  // infinity is NaN. Every row multiplies every key, so the first shows it. q8 pages hold only
  // integers.
  const bool partly_seen = queries.hidden || queries.first_position < (range + 1) * kRange - 1 ||
                           last - op_->rules.window >= range * kRange;
  if (tile.tokens > 1 && partly_seen && op_->rules.causal && format_ != KvFormat::q8 &&
      !std::isfinite(kernels_.peak_of(partials, dim)))
    attend_one_by_one(head, queries, range, next, partials);
}

void Attender::attend_one_by_one(const KvHead& head, Queries queries, int range,
                                 const NextPages& next, float* partials) const {
  const size_t floats = queries.heads * partial_floats(op_->head_dim);
  for (int left = std::exchange(queries.tokens, 1); left > 0; --left, partials += floats) {
    const int position = queries.first_position;
    find_hidden_pages(queries);
    if (queries.end(op_->rules) <= range * kRange ||
        position - op_->rules.window + 1 >= (range + 1) * kRange)
      std::fill_n(partials, floats, 0.0f);
    else kernels_.attend_range(format_, head, op_->rules, queries, range, next, partials);
    ++queries.first_position, queries.values += queries.heads * op_->head_dim;
    if (queries.visible_until) ++queries.visible_until;
    if (queries.hidden) queries.hidden += kRange;
  }
}

void Attender::scatter(const Tile& tile, float* partials) const {
  const int dim = op_->head_dim;
  const size_t floats = partial_floats(dim);
  for (int token = 0; token < tile.tokens; ++token) {
    if (!op_->sinks.empty())
      kernels_.merge_partials(&sinks_[tile.first_head * floats], tile.heads, dim, partials);
    float* out = row_of(op_->out, tile.chunk->first_row + tile.first_token + token);
    for (int head = 0; head < tile.heads; ++head, partials += floats)
      kernels_.finish_partial(partials, dim, out + (tile.first_head + head) * dim);
  }
}

// Rows lie too far apart for the processor to look ahead.
template <bool kToWrite>
void Attender::fetch_rows(int buffer, const Tile& tile) const {
  for (int token = tile.first_token; token < tile.first_token + tile.tokens; ++token)
    fetch<kToWrite>(
        {row_of(buffer, tile.chunk->first_row + token) + tile.first_head * op_->head_dim,
         sizeof(float) * tile.heads * op_->head_dim});
}

void Attender::run_whole_tiles() {
  float* scratch = scratch_.reserve<float>(pool_.threads() * 3 * tile_floats_);
  pool_.run(tiles_.size(), [&](size_t index, int thread) {
    const Tile& tile = tiles_[index];
    float *merged = scratch + thread * 3 * tile_floats_, *next = merged + tile_floats_;
    const Queries queries = gather(tile, next + tile_floats_);
    fetch_rows<true>(op_->out, tile);
    if (index + 1 < tiles_.size()) fetch_rows<false>(op_->q, tiles_[index + 1]);
    attend(tile, queries, tile.first_range, thread, merged);
    for (int range = tile.first_range + 1; range < tile.end_range; ++range) {
      attend(tile, queries, range, thread, next);
      kernels_.merge_partials(next, tile.tokens * tile.heads, op_->head_dim, merged);
    }
    scatter(tile, merged);
  });
}

// Each range is a task, and whoever finishes a tile's last one merges them, in the same order.
// Every range's partials are held until then, so deep in a context the tiles go a few at a time.
void Attender::run_split_tiles() {
  constexpr size_t kMostFloats = 1 << 20;
  Countdown* countdowns = unfinished_.reserve<Countdown>(tiles_.size());
  pieces_.clear();
  for (size_t index = 0; index < tiles_.size(); ++index) {
    const Tile& tile = tiles_[index];
    const size_t first_piece = pieces_.size();
    for (int range = tile.first_range; range < tile.end_range; ++range)
      pieces_.push_back({index, first_piece, range});
    new (countdowns + index) Countdown{{tile.end_range - tile.first_range}};
    const bool full = pieces_.size() * tile_floats_ >= kMostFloats &&
                      pieces_.size() >= size_t{8} * pool_.threads();
    if (full || index + 1 == tiles_.size()) run_pieces(countdowns);
  }
}

void Attender::run_pieces(Countdown* countdowns) {
  float* scratch = scratch_.reserve<float>((pieces_.size() + pool_.threads()) * tile_floats_);
  gathered_.assign(pool_.threads(), {});
  pool_.run(pieces_.size(), [&](size_t index, int thread) {
    const Piece& piece = pieces_[index];
    const Tile& tile = tiles_[piece.tile];
    Gathered& own = gathered_[thread];
    if (std::exchange(own.tile, &tile) != &tile)
      own.queries = gather(tile, scratch + (pieces_.size() + thread) * tile_floats_);
    attend(tile, own.queries, piece.range, thread, scratch + index * tile_floats_);
    if (countdowns[piece.tile].left.fetch_sub(1, std::memory_order_acq_rel) > 1) return;
    float* merged = scratch + piece.first_piece * tile_floats_;
    for (int i = 1; i < tile.end_range - tile.first_range; ++i)
      kernels_.merge_partials(merged + i * tile_floats_, tile.tokens * tile.heads, op_->head_dim,
                              merged);
    scatter(tile, merged);
  });
  pieces_.clear();
}

void Attender::run(const Attention& op, Step& step) {
  op_ = &op;
  borrows_ = step.program.whole_inputs;
  format_ = borrows_ ? KvFormat::float32 : cache_.format();
  std::vector<Chunk>& chunks = rows_.chunks_for(op, step);
  if (borrows_) borrow_pages(chunks);
  sinks_.clear();
  for (float sink : op.sinks) {
    sinks_.resize(sinks_.size() + partial_floats(op.head_dim));
    sinks_.end()[-kPartialTail] = sink, sinks_.end()[1 - kPartialTail] = 1;
  }
  plan(chunks);
  if (!stretches_.empty())
    pool_.run(stretches_.size(), [&](size_t index, int) { store(stretches_[index]); });
  if (pool_.threads() > 1 && tiles_.size() < size_t{8} * pool_.threads()) run_split_tiles();
  else run_whole_tiles();
}

}  // namespace

void attend_over_pages(const Attention& op, Step& step) {
  step.workspace<Attender>().run(op, step);
}

}  // namespace qiln
