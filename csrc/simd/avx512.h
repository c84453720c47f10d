// AVX-512 with VNNI. portable.h says what each function does.
#pragma once

#include "simd/avx512_floats.h"
#include "simd/int8_chunks.h"

namespace leadout {
namespace {

INLINE void dot(const Slice (&weights)[kVectors], const Chunk& x, Floats (&out)[kVectors]) {
  __m512i sum = _mm512_set1_epi32(x.correction);
  UNROLL for (int i = 0; i < 4; ++i) {
    sum = _mm512_dpbusd_epi32(sum, (__m512i)weights[0].bytes[i],
                              _mm512_set1_epi32(load<int32_t>(x.values + 4 * i)));
  }
  out[0] = to_floats((Ints)sum) * x.step;
}

}  // namespace
}  // namespace leadout
