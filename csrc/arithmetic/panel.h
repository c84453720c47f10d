// The floating-point product behind both unquantized weights and attention.
#pragma once

#include "arithmetic/formats.h"

namespace leadout {
namespace {

// out[row][0..16) += the sum, in order of i < depth, of a[row][i] * b[i][0..16).
template <class Format>
struct Panel {
  const float* a;
  size_t a_stride;
  const typename Format::Stored* b;
  size_t b_stride;
  const typename Format::Stored* upcoming;  // Prefetched, 16 values for each i.
  int depth;
  float* out;
  size_t out_stride;

  template <int kRows = kPanelRows>
  void accumulate(int rows, int first = 0) const {
    for (; first + kRows <= rows; first += kRows)
      in_registers<kRows>(a + first * a_stride, out + first * out_stride);
    if constexpr (kRows > 1) {
      if (first < rows) accumulate<kRows - 1>(rows, first);
    }
  }

  template <int kRows>
  INLINE void in_registers(const float* factors, float* results) const {
    Floats sums[kRows][kVectors];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
          load<Floats>(results + r * out_stride + v * kLanes);
    }
    for (int i = 0; i < depth; ++i) {
      __builtin_prefetch(upcoming + i * kTile);
      Floats values[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) values[v] = Format::read(b + i * b_stride + v * kLanes);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats factor = splat(factors[r * a_stride + i]);
        UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(factor, values[v], sums[r][v]);
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) store(results + r * out_stride + v * kLanes, sums[r][v]);
    }
  }
};

}  // namespace
}  // namespace leadout
