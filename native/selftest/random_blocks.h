// The checkpoints' formats are not made from floats, so the self-test fills them with random bytes.
#pragma once

#include "selftest/random_model.h"

namespace qiln {

// Any codes, and scales that keep a model's values finite.
inline void fill_random_blocks(Format format, size_t inputs, Dice& dice, uint8_t* out) {
  with_block_format(format, [&](auto layout) {
    using Blocks = decltype(layout);
    constexpr size_t kCodeBytes = sizeof(Planes<Blocks::kBits>);
    const auto fill = [&](size_t count, auto make) {
      for (size_t i = 0; i < count; ++i) *out++ = make(i, dice.between(0, 255));
    };
    // Sets the exponent of a float16. A head's is smaller, because a tail may multiply it.
    const auto scale_byte = [](size_t i, int byte) {
      if (Blocks::kFormat == Format::mxfp4) return 120 + byte % 4;
      return i % 2 ? (byte & 0x83) | (Blocks::kRun == 8 ? 0x04 : 0x20) : byte;
    };
    for (size_t block = 0; block < steps_in(inputs, kBlock); ++block) {
      if (block % Blocks::kRun == 0) fill(Blocks::kHeadBytes, scale_byte);
      fill(kCodeBytes, [](size_t, int byte) { return byte; });
      fill(sizeof(typename Blocks::Tile) - kCodeBytes, scale_byte);
    }
  });
}

// Any patterns, and any levels that the format may multiply.
inline void fill_random_codebook(Format format, Dice& dice, uint8_t* out) {
  const int reach = operands_of(format) == Operands::uint6_by_int8 ? 32 : 128;
  for (size_t i = 0; i < codebook_bytes(format); ++i)
    out[i] = i >= sizeof(Codebook::levels) ? dice.between(0, 255) & 0x77
             : i >= 16                     ? out[i - 16]
                                           : dice.between(-reach, reach - 1);
}

}  // namespace qiln
