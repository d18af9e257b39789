// Runs a mixture of experts. Each expert sees only the rows that were routed to it.
#pragma once

#include "runtime/projector.h"

namespace qiln {

class Mixer {
 public:
  Mixer(const Kernels& kernels, const Program& program, Pool& pool, Projector& projector)
      : kernels_(kernels), program_(program), pool_(pool), projector_(projector) {}

  void run(const Experts& op, const std::vector<Row>& rows, const std::vector<Buffer>& buffers);

 private:
  struct Choice {
    int expert, row;
    float weight;
    size_t slot;  // its row among all the experts' rows
  };

  void route(const Experts& op, const std::vector<Row>& rows, Buffer scores);
  void project(const Experts& op, Branch Expert::* half, const Buffer* source, Buffer x,
               Buffer out);

  const Kernels& kernels_;
  const Program& program_;
  Pool& pool_;
  Projector& projector_;
  std::vector<Choice> choices_;     // top_k for each row, the best first
  std::vector<size_t> by_slot_;     // indices into choices_
  std::vector<size_t> first_slot_;  // by expert
  std::vector<Row> slot_rows_;
  std::vector<ProjectionInput> inputs_;  // by expert
  Memory outer_, hidden_, blocks_;
};

}  // namespace qiln
