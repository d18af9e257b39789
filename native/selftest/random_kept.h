// Kept formats are not made from floats, so the self-test makes their groups from random bytes.
#pragma once

#include <type_traits>

#include "selftest/random_model.h"

namespace qiln {

// Any codes, and scales that keep a model's values finite.
inline void fill_kept_group(Format format, size_t inputs, Dice& dice, uint8_t* out) {
  with_kept(format, [&](auto layout) {
    using Layout = decltype(layout);
    const auto fill = [&](size_t count, auto make) {
      for (size_t i = 0; i < count; ++i) *out++ = make(i, dice.between(0, 255));
    };
    // Sets the exponent of a float16. A head's is smaller, because a tail may multiply it.
    const auto scale_byte = [](size_t i, int byte) {
      if (std::is_same_v<typename Layout::Tail, Exponents>) return 120 + byte % 4;
      return i % 2 ? (byte & 0x83) | (Layout::kRun == 8 ? 0x04 : 0x20) : byte;
    };
    for (size_t block = 0; block < steps_in(inputs, kBlock); ++block) {
      if (block % Layout::kRun == 0) fill(Layout::kHeadBytes, scale_byte);
      fill(Layout::kCodeBytes, [](size_t, int byte) { return byte; });
      fill(Layout::kTileBytes - Layout::kCodeBytes, scale_byte);
    }
  });
}

}  // namespace qiln
