// The product of any block format with quantised activations.
//
// A tile is decoded once and then meets every row, so one loop serves decode and prefill. A block's
// dot product is an exact integer, and blocks are added in ascending order: neither the number of
// rows nor the instruction set can change a bit.
//
// Left out: what a format's bytes mean (its Traits), which instructions multiply them (Dots), and
// threads, biases and adapters (runtime/projector.h).
#pragma once

#include "kernels/blocks/codebook_formats.h"
#include "kernels/blocks/int4.h"
#include "kernels/blocks/int8.h"
#include "kernels/blocks/mxfp6.h"

namespace qiln {
namespace {

template <Operands kOperands>
using BlockOf = typename Dots<kOperands>::Block;

// Calls visit(head, tile) for each tile of a group.
template <class Weights, class Visit>
QILN_INLINE void each_tile(const uint8_t* next, int blocks, Visit visit) {
  for (; blocks > 0; blocks -= Weights::kRun) {
    const auto& head = *reinterpret_cast<const typename Weights::Head*>(next);
    next += Weights::kHeadBytes;
    _Pragma("GCC unroll 1") for (int left = min(blocks, Weights::kRun); left > 0; --left) {
      visit(head, *reinterpret_cast<const typename Weights::Tile*>(next));
      next += sizeof(typename Weights::Tile);
    }
  }
}

template <class Weights>
QILN_INLINE void decode_tile(const Codebook* book, const typename Weights::Head& head,
                             const typename Weights::Opened& tile, int column, Decoded& out) {
  if constexpr (codebook_bytes(Weights::kFormat) > 0)
    Weights::decode(*book, head, tile, column, out);
  else Weights::decode(head, tile, column, out);
}

// Adds one block's products to the totals of kRows rows.
template <Operands kOperands, Codes kCodes, int kRows, int kVectors>
QILN_INLINE void add_block(const Decoded (&strip)[kVectors], const BlockOf<kOperands>* x,
                           float* totals) {
  Words dots[kRows][kVectors];
  Dots<kOperands>::template multiply<kCodes, kRows>(strip, x, dots);
  QILN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const BlockScale<kOperands> row = x[r];
    QILN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Floats product = to_floats((Ints)dots[r][v]), factor = splat(row.scale);
      // The two orders round differently, so changing either would change results.
      if constexpr (has_signed_weights(kOperands)) factor = strip[v].scale * factor;
      else product *= strip[v].scale;
      if constexpr (kCodes == Codes::offset_halves) {
        const Ints sums = dot_pairs(strip[v].offset_multipliers, x[r].half_sums);
        product = fma(strip[v].offset, to_floats(sums), product);
      } else if constexpr (has_offset(kCodes)) {
        product = fma(strip[v].offset, splat(row.sum), product);
      }
      float* to = totals + r * kGroup + v * kLanes;
      store(to, fma(product, factor, load(to)));
    }
  }
}

// Not inlined: all the formats that add up alike share it. With __restrict, GCC would hoist the
// strip's loads out of the loop, and then spill them.
template <Operands kOperands, Codes kCodes, int kRows, int kVectors>
__attribute__((noinline)) void add_rows(const Decoded (&strip)[kVectors],
                                        const BlockOf<kOperands>* x, int rows, float* totals) {
  for (; rows >= kRows; rows -= kRows, x += kRows, totals += kRows * kGroup)
    add_block<kOperands, kCodes, kRows>(strip, x, totals);
  if constexpr (kRows > 1)
    if (rows) add_rows<kOperands, kCodes, kRows - 1>(strip, x, rows, totals);
}

// Whether decoded weights stay in registers for any number of rows. That takes a copy of the loop
// for each remainder, so the checkpoints' many formats do it only for a lone row.
template <Operands kOperands>
constexpr bool kInRegisters = has_signed_weights(kOperands);

// Takes kFirstRows rows, and then, if kMoreRows, the rest.
template <class Weights, Operands kOperands, int kFirstRows, bool kMoreRows>
void multiply_group(const Codebook* book, const uint8_t* group, int blocks,
                    const void* __restrict activations, int rows, float* __restrict totals) {
  constexpr Codes kCodes = Weights::kCodes;
  constexpr int kRows = Dots<kOperands>::kTileRows;
  constexpr int kVectors = Dots<kOperands>::kTileVectors;
  constexpr int kColumns = kVectors * kLanes;
  constexpr size_t kStripBytes =  // with its share of the head
      steps_in(bytes_of_blocks<Weights>(Weights::kRun) * kColumns, Weights::kRun * kGroup);
  const auto* x = static_cast<const BlockOf<kOperands>*>(activations);
  if (!kMoreRows) rows = kFirstRows;
  for (int i = 0; i < rows * kGroup; i += kLanes) store(totals + i, Floats{});
  uintptr_t ahead = reinterpret_cast<uintptr_t>(group) + kTileLookahead;
  each_tile<Weights>(group, blocks, [&](const auto& head, const auto& tile) QILN_INLINE_LAMBDA {
    const typename Weights::Opened opened = tile;
    _Pragma("GCC unroll 1") for (int column = 0; column < kGroup; column += kColumns) {
      prefetch(ahead, kStripBytes), ahead += kStripBytes;  // a whole tile's at once would stall
      Decoded strip[kVectors];
      QILN_UNROLL
      for (int v = 0; v < kVectors; ++v)
        decode_tile<Weights>(book, head, opened, column + v * kLanes, strip[v]);
      float* to = totals + column;
      if constexpr (kFirstRows > 0) add_block<kOperands, kCodes, kFirstRows>(strip, x, to);
      if constexpr (kMoreRows && kInRegisters<kOperands>) {
        const auto* next = x + kFirstRows;
        to += kFirstRows * kGroup;
        do add_block<kOperands, kCodes, kRows>(strip, next, to), to += kRows * kGroup;
        while ((next += kRows) < x + rows);
      } else if constexpr (kMoreRows) {
        add_rows<kOperands, kCodes, kRows>(strip, x, rows, to);
      }
    }
    x += rows;
  });
}

// Picks the copy of the loop after whose first rows the rest is a multiple of kStep.
template <class Weights, Operands kOperands,
          int kStep = kInRegisters<kOperands> ? Dots<kOperands>::kTileRows : 1,
          int kFirstRows = kStep>
QILN_INLINE auto* loop_for(int rows) {
  if constexpr (kFirstRows == 0) {
    return &multiply_group<Weights, kOperands, 0, true>;
  } else {
    if (rows == kFirstRows) return &multiply_group<Weights, kOperands, kFirstRows, false>;
    if constexpr (kFirstRows < kStep)
      if (rows % kStep == kFirstRows) return &multiply_group<Weights, kOperands, kFirstRows, true>;
    return loop_for<Weights, kOperands, kStep, kFirstRows - 1>(rows);
  }
}

void block_product(Format format, const Codebook* book, Operands operands, const uint8_t* group,
                   int blocks, const void* x, int rows, float* totals) {
  const bool two_terms = operands == Operands::uint6_by_two_int8;  // each is a row of its own
  const int count = two_terms ? 2 * rows : rows;
  const auto multiply = with_block_format(format, [&](auto layout) {
    using Weights = Traits<layout.kFormat>;
    if constexpr (Weights::kOperands == Operands::int8_by_int8)
      if (operands == Operands::int8_by_int16)
        return loop_for<Weights, Operands::int8_by_int16>(count);
    return loop_for<Weights, Weights::kOperands>(count);
  });
  if (!two_terms) return multiply(book, group, blocks, x, count, totals);
  alignas(64) float terms[kMaxProductRows][2][kGroup];
  multiply(book, group, blocks, x, count, terms[0][0]);
  for (int row = 0; row < rows; ++row)
    for (int i = 0; i < kGroup; i += kLanes)
      store(totals + row * kGroup + i, load(terms[row][0] + i) + load(terms[row][1] + i));
}

// One output's weights, by the product's own decoder.
template <class Weights>
void unpack_blocks(const Codebook* book, const uint8_t* group, int output, int inputs, float* out) {
  constexpr Codes kCodes = Weights::kCodes;
  const int lane = output % kLanes;
  each_tile<Weights>(group, steps_in(inputs, kBlock), [&](const auto& head, const auto& tile) {
    Decoded decoded;
    decode_tile<Weights>(book, head, tile, output - lane, decoded);
    const float scale = decoded.scale[lane];
    uint32_t quads[kQuads];
    for (int q = 0; q < kQuads; ++q) quads[q] = decoded.quads[q][lane];
    const auto* codes = reinterpret_cast<const uint8_t*>(quads);
    for (int i = 0; i < min(kBlock, inputs); ++i) {
      const int half = 2 * i / kBlock;
      float step = scale;
      if constexpr (has_multipliers(kCodes)) step *= int8_t(decoded.multipliers[half][lane]);
      if constexpr (has_offset(kCodes)) {
        float offset = decoded.offset[lane];
        if (kCodes == Codes::offset_halves) offset *= decoded.offset_multipliers[2 * lane + half];
        out[i] = codes[i] * step + offset;
      } else {
        out[i] = int8_t(codes[i] - Dots<Weights::kOperands>::kOffset) * step;
      }
    }
    out += min(kBlock, inputs), inputs -= kBlock;
  });
}

void unpack_row(Format format, const Codebook* book, const uint8_t* group, int output, int inputs,
                float* out) {
  if (is_quantized(format))
    return with_block_format(format, [&](auto layout) {
      unpack_blocks<Traits<layout.kFormat>>(book, group, output, inputs, out);
    });
  with_element(format, [&](auto element) {
    const auto* weights = reinterpret_cast<const decltype(element)*>(group);
    for (int i = 0; i < inputs; ++i) out[i] = widen(weights[size_t(i) * kGroup + output]);
  });
}

}  // namespace
}  // namespace qiln
