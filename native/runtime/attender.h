// Shares one layer's attention out across the pool.
#pragma once

#include "runtime/kv_cache.h"
#include "runtime/pool.h"
#include "runtime/rows.h"

namespace qiln {

class Attender {
 public:
  Attender(const Kernels& kernels, KvCache& cache, Pool& pool)
      : kernels_(kernels), cache_(cache), pool_(pool), fetched_(pool.threads()) {}

  void run(const Attention& op, const std::vector<Chunk>& chunks,
           const std::vector<Buffer>& buffers);

 private:
  // Neighbouring tokens of a chunk, for query heads that share a KV head.
  struct Tile {
    const Chunk* chunk;
    int kv_head, first_head, heads, first_token, tokens, first_range, end_range;
    bool stores;  // no other tile reads this head's new keys, so this one writes them
  };
  struct Span {
    const Chunk* chunk;
    int kv_head, begin, end;  // positions
  };
  struct Piece {
    size_t tile, first_piece;
    int range;
  };
  struct alignas(64) Fetched {
    const uint8_t* first_page;  // of the range that a thread has prefetched
    int pages;
  };

  void plan(const std::vector<Chunk>& chunks);
  void store(const Span& span) const;
  Queries gather(const Tile& tile, float* values) const;
  NextPages pages_of(const Tile& tile, int range) const;
  void attend(const Tile& tile, const Queries& queries, int range, int thread, float* partials);
  void scatter(const Tile& tile, const float* partials) const;
  void run_whole_tiles();
  void run_split_tiles();

  const Kernels& kernels_;
  KvCache& cache_;
  Pool& pool_;
  std::vector<Fetched> fetched_;
  const Attention* op_ = nullptr;
  const Buffer* buffers_ = nullptr;
  std::vector<Tile> tiles_;
  std::vector<Span> spans_;
  std::vector<Piece> pieces_;
  size_t tile_floats_ = 0;  // room for any tile's partials, or its queries
  Memory scratch_, unfinished_;
};

}  // namespace qiln
