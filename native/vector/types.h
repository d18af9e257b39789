// The compiler's vector types, at the width that an instruction set's header has chosen (kLanes).
#pragma once

#include "scalar.h"

#define QILN_INLINE inline __attribute__((always_inline))
#define QILN_INLINE_LAMBDA __attribute__((always_inline))
#define QILN_UNROLL _Pragma("GCC unroll 16")

namespace qiln {
namespace {

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kCount)));
};
template <class T, int kCount = kLanes>
using Vector = typename VectorOf<T, kCount>::Type;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;  // also four packed bytes to a lane
using Bytes = Vector<uint8_t, 4 * kLanes>;

template <class V>
QILN_INLINE V load_as(const void* from) {
  V vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class V>
QILN_INLINE void store(void* to, V vector) {
  std::memcpy(to, &vector, sizeof vector);
}

}  // namespace
}  // namespace qiln
