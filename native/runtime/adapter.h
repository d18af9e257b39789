// A LoRA adapter, laid out for the kernels. It never changes, so a step needs no lock to read it.
#pragma once

#include "runtime/memory.h"
#include "runtime/program.h"

namespace qiln {

// Both are row-major and in `format`: a is [rank][inputs], b is [outputs][rank].
struct PlainLora {
  int site, rank;
  float scale;
  Format format;
  const void *a, *b;
  size_t a_bytes, b_bytes;
};

struct Lora {
  int rank = 0;               // 0: the adapter leaves this site alone
  Format format;              // int8 means plain bytes here: their scales are in `scales`
  std::vector<float> scales;  // by rank, padded
  const uint8_t* a;           // for lora_shrink; for an embedding, a matrix with a row per token
  const uint8_t* b;           // groups of [rank][kGroup]

  size_t b_group_bytes() const { return rank * kGroup * element_bytes(format); }
  const uint8_t* b_group(size_t group) const { return b + group * b_group_bytes(); }
};

class Adapter {
 public:
  // Reading its adapter can cost a row as much as its share of the base weights, so the
  // projections' matrices can be held in a `narrow` format: float16 or int8, with a scale for each
  // rank.
  Adapter(std::shared_ptr<const Program> program, std::vector<PlainLora> plain,
          std::optional<Format> narrow);

  const Program* program() const { return program_.get(); }
  const Lora& at(int site) const { return loras_[site]; }

  // Adds the adapter's part of a token's embedding. `out` is padded to whole groups.
  void add_to_embedding(const Kernels& kernels, int site, int token, float* out) const;

 private:
  std::shared_ptr<const Program> program_;
  std::vector<Lora> loras_;
  Memory memory_;
};

}  // namespace qiln
