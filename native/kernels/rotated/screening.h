// The two passes over a q8_split head that runtime/screen.h describes.
#pragma once

#include "kernels/rotated/product.h"

namespace qiln {
namespace {

static_assert(kScreenedRows <= kMaxProductRows);

int screened_rows() { return kScreenedRows; }
int screened_streams(int rows, int wanted) {
  return streams_for(rows <= kDirectRows, rows, wanted);
}

void begin_screening(uint8_t* memory, int rows, int width, int index, ScreenedRow& row) {
  const Band band(memory, rows, width);
  const size_t half = screened_half_bytes(width);
  const auto place = [half](size_t column) {
    return column / kQuad % 2 * half + column / (2 * kQuad) * kQuad + column % kQuad;
  };
  // Half bytes cannot saturate, so what was spilled for whole ones goes back.
  if constexpr (kSpills)
    for (const uint32_t *list = band.spilled(index), *at = list + list[0]; at > list; --at)
      band.spans[(*at >> 8) / kSpanInputs * rows + index].values[(*at >> 8) % kSpanInputs] = *at;
  std::memset(row.levels, 0, 2 * half);
  for (int i = 0; i < band.tiles * kBlock; i += kQuad)
    std::memcpy(row.levels + place(i),
                band.spans[i / kSpanInputs * rows + index].values + i % kSpanInputs, kQuad);
  uint32_t squares = 0;
  for (size_t i = 0; i < 2 * half; ++i) squares += row.levels[i] * row.levels[i];
  row.length = __builtin_sqrtf(squares) * 1.00002f, row.scale = band.headers[index].scale;
}

// Integers in the order of the floats.
QILN_INLINE Ints as_ordered(Floats values) {
  return (Ints)values ^ (Ints)((Words)((Ints)values >> 31) >> 1);
}

void bound_logits(const RotatedProduct& p, const size_t* numbers, int outputs, const float* bias,
                  const ScreenedRow* rows) {
  alignas(64) uint32_t sums[kMaxProductTotals * kGroup];
  integer_product<HighDecoder>(p, sums);
  const Band band(p.band, p.rows, p.inputs);
  for (int i = 0; i < p.count; ++i) {
    const SplitGroup group(p.groups[i], band.tiles);
    const size_t number = numbers[i], first = number * kGroup;
    for (int r = 0; r < p.rows; ++r) {
      const ScreenedRow row = rows[r];
      const uint32_t levels = band.headers[r].sum, middle = int32_t(15 * levels + 1) >> 1;
      Floats peaks = splat(-kInfinity);
      Ints guesses = INT32_MIN + Ints{};
      QILN_UNROLL
      for (int o = 0; o < kGroup; o += kLanes) {
        const Floats scales = load_as<Floats>(group.scales + o * sizeof(float)) * row.scale;
        // Step for step as the exact logit is made. No step can make a greater sum the lesser.
        const auto logits = [&](Words whole) QILN_INLINE_LAMBDA {
          const Floats plain = to_floats((Ints)whole) * scales + row.offset;
          return bias ? plain + load(bias + first + o) : plain;
        };
        const Words known =
            load_as<Words>(sums + (i * p.rows + r) * kGroup + o) * 16 - 128 * levels;
        const Floats reach = load_as<Floats>(group.low_lengths + o * sizeof(float)) * row.length;
        const Floats bounds = logits(
            known + middle + 1 + (Words) __builtin_convertvector(min(reach, splat(1e9f)), Ints));
        store(row.known + first + o, known), store(row.logits + first + o, bounds);
        const Ints lanes = lane_numbers() + o;
        const Ints guess = (as_ordered(logits(known + middle)) & -kGroup) | lanes;
        peaks = max(bounds, peaks);
        guesses = lanes < outputs - int(first) ? max(guess, guesses) : guesses;
      }
      row.peaks[number] = largest<float>(peaks), row.guesses[number] = largest<int32_t>(guesses);
    }
  }
}

void low_products(const uint8_t* const* halves, const uint8_t* const* later, int count,
                  const int8_t* levels, int width, uint32_t* out) {
  const size_t half = screened_half_bytes(width);
  Words sums[kLowStreams] = {};
  for (size_t line = 0; line < half; line += 64) {
    QILN_UNROLL
    for (int stream = 0; stream < kLowStreams; ++stream) {
      if (stream == count) break;
      prefetch(reinterpret_cast<uintptr_t>(later[stream]) + line, 64);
      QILN_UNROLL
      for (size_t within = 0; within < 64; within += sizeof(Words)) {
        const size_t i = line + within;
        const Words both = load_as<Words>(halves[stream] + i);
        const Words even = nibbles(both, false), odd = nibbles(both, true);
        const Words first = load_as<Words>(levels + i), second = load_as<Words>(levels + half + i);
#ifdef QILN_LACKS_DOT_BYTES
        using Shorts = Vector<uint16_t, 2 * kLanes>;
        const Shorts pairs =
            (Shorts)multiply_bytes(even, first) + (Shorts)multiply_bytes(odd, second);
        sums[stream] += multiply_shorts((Words)pairs, 0x00010001 + Words{});
#else
        sums[stream] = dot_bytes(dot_bytes(sums[stream], even, first), odd, second);
#endif
      }
    }
  }
  QILN_UNROLL
  for (int stream = 0; stream < kLowStreams; ++stream) {
    if (stream == count) break;
    prefetch(reinterpret_cast<uintptr_t>(later[stream]) + half - 1, 1);
    out[stream] = total<uint32_t>(sums[stream]);
  }
}

}  // namespace
}  // namespace qiln
