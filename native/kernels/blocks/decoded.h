// What a format's decoder hands to the dot products, whichever instructions those use.
#pragma once

#include "vector/shorts.h"

namespace qiln {
namespace {

// How a decoded code stands for a weight.
enum class Codes {
  centered,       // (code - Dots::kOffset) * scale
  four_bits,      // code * scale + offset, with codes below 16
  five_bits,      // the same, with codes below 32
  half_blocks,    // (code - Dots::kOffset) * a whole number for each half block * scale
  offset_halves,  // for each half block, code * a whole number * scale + another * offset
};

constexpr bool has_offset(Codes codes) {
  return codes == Codes::four_bits || codes == Codes::five_bits || codes == Codes::offset_halves;
}
constexpr bool has_multipliers(Codes codes) {
  return codes == Codes::half_blocks || codes == Codes::offset_halves;
}

// One block of kLanes outputs. A decoder fills only the members that its Codes use.
struct Decoded {
  Words quads[kQuads];
  Words multipliers[2];  // of the scale; see multiplier()
  ShortPairs offset_multipliers;
  Floats scale, offset;
};

// How every block of activations begins.
template <Operands>
struct BlockScale {
  float scale;
};
template <>
struct BlockScale<Operands::uint6_by_int8> {
  float scale, sum;  // the sum of the levels, which the weights' offset multiplies
  int16_t half_sums[2];
};

// Each of byte_dots.h and short_dots.h defines this. It has:
//
//   Block, fill                a block of activations, and how its levels are laid out
//   kOffset                    what a decoder adds to a signed level; a block's corrections undo it
//   kTileRows, kTileVectors    the sums that fit in the registers
//   multiply<kCodes, kRows>    dots[row][vector] for one block, as exact integers
template <Operands>
struct Dots;

}  // namespace
}  // namespace qiln
