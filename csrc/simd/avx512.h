// AVX-512 with VNNI. portable.h says what each function does.
#pragma once

#include <immintrin.h>

#define LANES 16
#include "simd/int8_chunks.h"

namespace leadout {
namespace {

constexpr int kPanelRows = 12;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
// The masked forms with a full mask are the plain instructions, without GCC 12's false warning.
INLINE Floats from_half(Halves halves) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves); }
INLINE Halves to_half(Floats x) {
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
}
INLINE bool any(Ints mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0; }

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
