#pragma once

#include "python/bindings.h"

namespace qiln {

void bind_rotated(nb::module_& module);

}  // namespace qiln
