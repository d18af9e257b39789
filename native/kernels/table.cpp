// Compiled once per instruction set. Nothing here may instantiate a template or an inline function
// with external linkage (so no standard containers): the linker could hand it to other callers.
#include "kernels/attention.h"
#include "kernels/blocks/fitting.h"
#include "kernels/latent_attention.h"
#include "kernels/rotated/rounding.h"
#include "kernels/rotated/screening.h"
#include "kernels/short_attention.h"
#include "kernels/vocabulary.h"

namespace qiln {

extern constexpr Kernels QILN_ISA_TABLE = [] {
  Kernels table{{{kStreams, kStreamsLookahead}}, QILN_ISA_NAME};
#define QILN_FILL(name) table.name = name;
  QILN_KERNELS(QILN_FILL)
  return table;
}();

}  // namespace qiln
