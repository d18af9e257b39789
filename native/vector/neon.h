// 64-bit Arm with the dot product extension, and i8mm where the build enables it.
#pragma once

#include <arm_neon.h>

namespace qiln {
namespace {
constexpr int kLanes = 4;
}
}  // namespace qiln

#include "vector/types.h"

namespace qiln {
namespace {

constexpr int kFloatTileRows = 5, kFloatTileVectors = 4;
constexpr int kDotTileRows = 4, kDotTileVectors = 2, kDotOffset = 0;
constexpr int kRowDotRows = 4, kRowDotVectors = 4, kRowDotDirectRows = 2;
constexpr size_t kTileLookahead = 4096, kStreamsLookahead = 6144;
constexpr int kStreams = 4, kScreenedRows = 64;

QILN_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
QILN_INLINE Floats load(const Half* from) {
  return (Floats)vcvt_f32_f16(load_as<float16x4_t>(from));
}
QILN_INLINE void store_halves(Half* to, Floats values) {
  store(to, vcvt_f16_f32((float32x4_t)values));
}

QILN_INLINE Words load_words(const BFloat* from) {
  return (Words)vmovl_u16(load_as<uint16x4_t>(from));
}
QILN_INLINE Words load_words(const uint8_t* from) {
  return (Words)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load_as<uint32_t>(from)))));
}
QILN_INLINE Ints load_ints(const int8_t* from) {
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load_as<uint32_t>(from)))));
}

QILN_INLINE void store_bytes(int8_t* to, Ints values) {
  const int16x4_t shorts = vmovn_s32((int32x4_t)values);
  store(to, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

QILN_INLINE Words lookup16(Words table, Words indices) {
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

QILN_INLINE Words dot_bytes(Words sums, Words weights, Words inputs) {
  return (Words)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
}

#ifdef __ARM_FEATURE_MATMUL_INT8
#define QILN_HAS_BYTE_MATRICES

// Both operands are two rows of eight bytes. Lane 2 * i + j gains row i of `a` times row j of `b`.
QILN_INLINE Words multiply_byte_matrices(Words sums, Words a, Words b) {
  return (Words)vmmlaq_s32((int32x4_t)sums, (int8x16_t)a, (int8x16_t)b);
}
#endif

}  // namespace
}  // namespace qiln
