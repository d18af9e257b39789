// Compiled once per instruction set. Nothing here may instantiate a template or an inline function
// with external linkage (so no standard containers): the linker could hand it to other callers.
#include "kernels/attention.h"
#include "kernels/fitting.h"
#include "kernels/vocabulary.h"

namespace qiln {

extern const Kernels QILN_ISA_TABLE = {
    QILN_ISA_NAME,    float_product,  quantized_product, quantize_row, block_bytes, lora_shrink,
    normalize,        rotate,         activate,          add_scaled,   adjust,      store_kv,
    attend_range,     merge_partials, finish_partial,    fit_tile,     block_peaks, softmax_weights,
    block_sums_above, read_memory,
};

}  // namespace qiln
