// Activations for processors that sum 8-bit products in 32 bits: a full int8 range for each chunk.
#pragma once

#include "simd/vectors.h"

namespace leadout {
namespace {

// A chunk to a lane, since folding each one's lanes by itself would be most of the work.
float quantize(const float* x, int n, Chunk* chunks, int stride) {
  for (int left = n / kChunk; left > 0; left -= kLanes, x += kLanes * kChunk, chunks += kLanes * stride) {
    const auto peaks_of = [=](int c) __attribute__((always_inline)) {
      Floats peaks = splat(1e-30f);
      if (c >= left) return peaks;
      UNROLL for (int i = 0; i < kChunk; i += kLanes) peaks =
          larger(peaks, magnitude(load<Floats>(x + c * kChunk + i)));
      return peaks;
    };
    float steps[kLanes], inverses[kLanes];
    store(steps, fold_each(peaks_of, [](Floats a, Floats b) { return larger(a, b); }) / 127);
    store(inverses, 1 / load<Floats>(steps));

    // The first slice's sum is in the low 16 bits, and the second's above them.
    const auto store_and_sum = [&](int c) __attribute__((always_inline)) {
      Words sums{};
      if (c >= left) return sums;
      UNROLL for (int i = 0; i < kChunk; i += kLanes) {
        const Ints values = nearest(load<Floats>(x + c * kChunk + i) * inverses[c]);
        store(chunks[c * stride].values + i, __builtin_convertvector(values, LaneBytes));
        sums += (Words)values << 16 * (i / kSlice);
      }
      return sums;
    };
    const Words both = fold_each(store_and_sum, [](Words a, Words b) { return a + b; });
    const Ints first = (Ints)(both << 16) >> 16, second = (Ints)(both - (Words)first) >> 16;
    const Ints corrections[] = {-128 * first, -128 * second, -128 * (first + second)};
    const Floats sums = load<Floats>(steps) * to_floats(first + second);
    const Floats first_sums = load<Floats>(steps) * to_floats(first);
    for (int c = 0; c < smaller(left, kLanes); ++c) {
      Chunk& chunk = chunks[c * stride];
      chunk.corrections[0] = corrections[0][c], chunk.corrections[1] = corrections[1][c];
      chunk.whole = {corrections[2][c], steps[c]};
      chunk.sum = sums[c], chunk.first_sum = first_sums[c];
    }
  }
  return 1;
}

}  // namespace
}  // namespace leadout
