// AVX-512 without VNNI, as on Skylake servers. portable.h says what each function does.
#pragma once

#include "simd/avx512_floats.h"
#include "simd/int16_sums.h"

namespace leadout {
namespace {

INLINE void dot(const Slice (&weights)[kVectors], const Chunk& x, Floats (&out)[kVectors]) {
  __m512i sum = _mm512_set1_epi32(x.correction);
  UNROLL for (int i = 0; i < 4; ++i) {
    const __m512i values = _mm512_set1_epi32(load<int32_t>(x.values + 4 * i));
    sum = _mm512_add_epi16(sum, _mm512_maddubs_epi16((__m512i)weights[0].bytes[i], values));
  }
  out[0] = to_floats((Ints)_mm512_madd_epi16(sum, _mm512_set1_epi32(x.step_pair)));
}

}  // namespace
}  // namespace leadout
