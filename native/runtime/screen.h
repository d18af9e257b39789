// Finds the greatest logits, exactly, from little more than half of a q8_split head.
//
// The high halves of the weights give each logit but for what the low halves add, and the
// Cauchy-Schwarz inequality bounds that. The k likeliest-looking logits are finished first. The
// least of those is a floor under the top k, so only logits whose bounds reach it are finished too.
// The others are left at their bounds, below the floor.
#pragma once

#include <cmath>

#include "runtime/step.h"

namespace qiln {

class HeadScreen {
 public:
  explicit HeadScreen(Step& step);

  // In place of the last projection. Returns false, having done nothing, unless that is such a
  // head, and the rows want few enough logits for this to pay.
  bool run(const ProjectionInput& input);

 private:
  struct Output {
    size_t number;
    const float* scale;
    const uint8_t* low;
  };

  // The groups that are scored: all of the head's, or those of the projector's shortlist.
  size_t scored() const { return listed_ ? step_.projector.shortlist.size() : matrix_->groups(); }
  size_t group_at(size_t index) const { return listed_ ? step_.projector.shortlist[index] : index; }
  size_t top_k_of(const Row& row) const;
  bool suits(const ProjectionInput& input);
  void bound(const ProjectionInput& input);
  void find_floor(size_t row, size_t top_k);
  size_t finish_above_floor(size_t row, size_t first, size_t end) const;  // of scored()
  Output output_of(size_t group, int index) const;
  float exact(const ScreenedRow& row, const Output& output, uint32_t low) const;

  Step& step_;
  const Branch* branch_ = nullptr;  // null if the program has no such head
  const Matrix* matrix_ = nullptr;
  float reach_ = INFINITY;  // of what follows the head, as `RowOp::rising_reach` gives it
  float share_ = 0;         // of the logits that had to be finished, of late
  bool listed_ = false;
  std::vector<ScreenedRow> rows_;
  std::vector<float> floors_;
  std::vector<uint32_t> task_counts_;
  Memory known_, peaks_, guesses_, levels_, ranks_;
};

}  // namespace qiln
