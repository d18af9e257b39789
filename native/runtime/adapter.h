// An adapter, laid out for the kernels. It never changes, so a step needs no lock to read it.
//
// At one site it gives (W x + scale * B A x) * gains + bias. W is the base matrix, but for the rows
// that the adapter brings itself; the gains are DoRA's. A row is one output, or in an embedding one
// token, and an adapter may have more or fewer of them in the embedding and the last matrix.
#pragma once

#include "runtime/memory.h"
#include "runtime/program.h"

namespace qiln {

// Rows that take the place of the base matrix's, or come after them.
struct PlainRows {
  std::vector<int> indices{};
  Format format = Format::float32;
  const void* values = nullptr;  // row-major
  size_t bytes = 0;
};

// Both factors are row-major and in `format`: a is [rank][inputs], b is [outputs][rank].
struct PlainLora {
  int site, rank;  // the rank is 0 if there are no factors
  float scale;
  Format format;
  const void *a, *b;
  size_t a_bytes, b_bytes;
  int size = 0;  // the matrix's rows under this adapter, if they are not the base model's
  PlainRows rows{};
  // By output, or empty. `bias` replaces the base model's, and `added_bias` comes on top.
  std::vector<float> magnitudes{}, bias{}, added_bias{};
  std::vector<float> gain{};  // of a norm, which takes only this and `bias`
};

// An adapter's own rows, in whole groups of [columns][kGroup].
struct OwnRows {
  struct Group {
    uint32_t mask = 0;  // which of its rows are the adapter's
    uint8_t* data = nullptr;
  };
  Format format;
  int columns;
  std::vector<Group> groups;
  Memory memory;

  bool has(size_t row) const { return groups[row / kGroup].mask >> row % kGroup & 1; }
  void read(const Kernels& kernels, size_t row, float* out) const;
};

constexpr int kMaxRank = 4096;

struct Lora {
  bool active = false;  // false: the adapter leaves this site alone
  bool has_gains = false, has_offsets = false;
  int rank = 0;
  Format format = Format::float32;  // int8 means plain bytes here: their scales are in `scales`
  size_t groups = 0, added_groups = 0;  // of outputs; the added ones are the last
  std::vector<float> scales;            // by rank, padded
  const uint8_t* a = nullptr;  // for lora_shrink; for an embedding, a matrix with a row per token
  // For each group: [rank][kGroup], its gains and its offsets. One stream is prefetched as one.
  const uint8_t* b = nullptr;
  std::shared_ptr<const OwnRows> own;

  size_t factor_bytes() const { return rank * kGroup * element_bytes(format); }
  size_t b_group_bytes() const {
    return factor_bytes() + (has_gains + has_offsets) * kGroup * sizeof(float);
  }
  const uint8_t* b_group(size_t group) const { return b + group * b_group_bytes(); }
  // Whether the base model's result for this group is of no use.
  bool replaces(size_t group) const {
    return group >= groups || (own && own->groups[group].mask == UINT32_MAX);
  }

  // Turns one group of the base model's results, bias included, into the adapter's.
  // `hidden` is what lora_shrink made of the rows `x`, each padded to a multiple of kRankStep.
  void apply(const Kernels& kernels, size_t group, const float* x, size_t x_stride,
             const float* hidden, int rows, float* totals, size_t stride) const;
  // The part of that which follows the base product.
  void expand(const Kernels& kernels, size_t group, const float* hidden, int rows, float* totals,
              size_t stride) const;
};

class Adapter {
 public:
  // Reading its adapter can cost a row as much as its share of the base weights, so the
  // projections' factors can be held in a `narrow` format: float16 or int8, with a scale for each
  // rank. With `classifies`, the last matrix gives scores of labels and not logits.
  Adapter(std::shared_ptr<const Program> program, std::vector<PlainLora> plain,
          std::optional<Format> narrow, bool classifies = false);

  const Program* program() const { return program_.get(); }
  const Lora& at(int site) const { return loras_[site]; }
  int vocabulary() const { return vocabulary_; }
  int outputs() const { return outputs_; }  // the width of the step's result
  // How many of those the model's scale and soft cap apply to.
  int adjusted_outputs() const { return classifies_ ? 0 : outputs_; }

  // `out` holds the base model's embedding, if it has the token, and is padded to whole groups.
  void add_to_embedding(const Kernels& kernels, int site, int token, float* out) const;
  // The weights of the norm at `site`, which is -1 for a norm without one.
  NormWeights norm(int site, NormWeights base) const;

 private:
  struct OwnNorm {
    std::vector<float> gain, bias;
  };

  void take_norm(PlainLora& given);
  void resize(const PlainLora& given);

  std::shared_ptr<const Program> program_;
  std::vector<Lora> loras_;
  std::map<int, OwnNorm> norms_;
  int vocabulary_, outputs_;
  bool classifies_;
  Memory memory_;
};

}  // namespace qiln
