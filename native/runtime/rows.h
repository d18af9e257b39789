// The tokens of a step, and the activations that belong to them.
#pragma once

#include <vector>

#include "runtime/adapter.h"

namespace qiln {

// As qiln/runner.py describes it.
struct Chunk {
  std::vector<int32_t> tokens;
  int start;
  std::vector<int32_t> pages;
  const Adapter* adapter;  // may be null
  int wanted;
  std::vector<int32_t> window_pages{};  // empty: the same as `pages`
  int state_in = -1, state_out = -1;
  // Each of these has its entries for each token, or none.
  std::vector<int32_t> token_types{}, row_mask{}, rotary_positions{}, visible_until{};
  std::vector<int32_t> segment_ids{}, row_padding{};
  const float* rows = nullptr;  // [tokens][Program::row_width]
  std::vector<int32_t> table_rows{};
  const float* table_weights = nullptr;  // both [tokens][Program::table_taps]
  uint8_t* source = nullptr;             // the keys and values of `source_length` positions
  size_t source_bytes = 0;
  int source_length = 0;
  bool aligned = false;
  int pool_from = 0;
  int top_k = 0;                 // if not 0, only so many greatest logits of a row need be exact
  int settled = 0;               // so many first tokens move the state on in `state_in`
  float* last_states = nullptr;  // [states_wanted][Program::state_width]
  int states_wanted = 0;
  int first_row = 0;
  int first_non_finite = kMaxPosition;  // the first position whose stored KV or state is not finite

  int end() const { return start + tokens.size(); }

  // Any thread may call this.
  void note_non_finite(int position) {
    int seen = __atomic_load_n(&first_non_finite, __ATOMIC_RELAXED);
    while (position < seen && !__atomic_compare_exchange_n(&first_non_finite, &seen, position, true,
                                                           __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
  }
};

struct Row {
  int token, position;
  const Adapter* adapter;
  const Chunk* chunk = nullptr;  // which holds its further inputs,
  int index = 0;                 // at this place
};

struct Buffer {
  float* data;
  size_t stride;

  float* row(size_t index) const { return data + index * stride; }
  Buffer from(size_t index) const { return {row(index), stride}; }
};

// Whole groups, and never a multiple of 1 KiB, at which rows would fight over a few cache sets.
inline size_t stride_for(size_t width) {
  const size_t stride = round_up(width, kGroup);
  return stride % 256 ? stride : stride + kGroup;
}

inline Buffer reserve_rows(Memory& memory, size_t rows, size_t width) {
  return {memory.reserve<float>(rows * stride_for(width)), stride_for(width)};
}

}  // namespace qiln
