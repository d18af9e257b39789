// Finds the kernels that this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace qiln {

// The fastest first.
const std::vector<const Kernels*>& usable_kernels();
const Kernels& kernels_named(const std::string& name);

}  // namespace qiln
