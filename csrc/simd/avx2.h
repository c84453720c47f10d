// AVX2. portable.h says what each function does.
//
// AVX2 multiplies bytes into 16-bit sums of two, and widening those costs a second multiply. So the
// activations are scaled for a whole chunk to be summed in 16 bits and widened once:
// - The low half of a lane collects the eight values 0, 1, 4, 5, ...; the high half the other eight.
// - Each eight has its own step, with which their magnitudes total at most 255 and no adjacent two
//   exceed 128. Then no product pair saturates and the true sum fits, whatever wraps on the way.
// - The step is a 16-bit multiple of the row's scale, so the widening multiply applies it for free.
#pragma once

#include <immintrin.h>

#define LANES 8
#include "simd/vectors.h"

namespace leadout {
namespace {

constexpr int kPanelRows = 6;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats from_half(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
INLINE Halves to_half(Floats x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask) != 0; }

INLINE __m256i broadcast(const void* word) { return (__m256i)_mm256_set1_ps(load<float>(word)); }

INLINE void dot(const Slice (&weights)[kVectors], const Chunk& x, Floats (&out)[kVectors]) {
  __m256i sums[kVectors] = {broadcast(&x.correction), broadcast(&x.correction)};
  UNROLL for (int i = 0; i < 4; ++i) {
    const __m256i values = broadcast(x.values + 4 * i);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[v] = _mm256_add_epi16(sums[v], _mm256_maddubs_epi16((__m256i)weights[v].bytes[i], values));
      asm volatile(
          ""
          : "+x"(sums[v]));  // Any other order of these sums pushes the weights out of the registers.
    }
  }
  UNROLL for (int v = 0; v < kVectors; ++v) out[v] =
      to_floats((Ints)_mm256_madd_epi16(sums[v], broadcast(&x.step_pair)));
}

// The finest step for each value of a chunk; the same for its first and its second eight values.
INLINE Floats finest_steps(const float* x) {
  const auto pair_sums = [](Floats a) { return a + _mm256_permute_ps(a, 0xb1); };
  const auto swap_halves = [](Floats a) -> Floats { return _mm256_permute2f128_ps(a, a, 1); };
  const Floats a = pair_sums(magnitude(load<Floats>(x))), b = pair_sums(magnitude(load<Floats>(x + 8)));
  const Floats total = a + b, pair = larger(a, b);
  // Rounding may add a half to each magnitude.
  return larger((total + swap_halves(total)) * (1 / 251.0f), larger(pair, swap_halves(pair)) * (1 / 127.0f));
}

float quantize(const float* x, int n, Chunk* chunk, int stride) {
  Floats coarsest = splat(1e-30f);
  for (int i = 0; i < n; i += kChunk) coarsest = larger(coarsest, finest_steps(x + i));
  const float scale = lane_max(coarsest) / 32766, inverse_scale = 1 / scale;

  for (int i = 0; i < n; i += kChunk, chunk += stride) {
    const Floats multiples = _mm256_floor_ps(finest_steps(x + i) * inverse_scale) + 1;
    const Floats inverse = inverse_scale / multiples;
    const __m256i a = _mm256_cvtps_epi32(load<Floats>(x + i) * inverse);
    const __m256i b = _mm256_cvtps_epi32(load<Floats>(x + i + 8) * inverse);
    const __m256i shorts = _mm256_permute4x64_epi64(_mm256_packs_epi32(a, b), 0xd8);
    const __m128i bytes =
        _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
    __m128i sums = _mm_maddubs_epi16(_mm_set1_epi8(1), bytes);
    sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0x4e));
    sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0xb1));
    const __m128i whole = _mm_shuffle_epi32(_mm_cvtps_epi32(_mm256_castps256_ps128(multiples)), 0x88);
    const __m128i step_pair = _mm_packs_epi32(whole, whole);
    store(chunk->values, bytes);
    chunk->correction = _mm_cvtsi128_si32(_mm_mullo_epi16(sums, _mm_set1_epi16(-128)));
    chunk->step_pair = _mm_cvtsi128_si32(step_pair);
    chunk->sum = _mm_cvtss_f32(_mm_cvtepi32_ps(_mm_madd_epi16(sums, step_pair)));
  }
  return scale;
}

}  // namespace
}  // namespace leadout
