// The floating-point product behind both unquantized weights and attention.
#pragma once

#include "arithmetic/formats.h"

namespace leadout {
namespace {

// Only as far as the second-level cache. The first has few slots for misses, and arithmetic stalls while
// they all wait for memory.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// For each strip: out[row][0..16) += the sum, in order of i < depth, of a[row][i] * b[i][0..16).
// Where fewer strips are left than fit, the last is given twice.
template <class Format>
struct Panel {
  struct Strip {
    const typename Format::Stored* b;
    const typename Format::Stored* upcoming;  // Prefetched, 16 values for each i.
    float* out;
  };

  const float* a;
  size_t a_row_stride, a_stride, b_stride, out_stride;
  int depth;
  Strip strips[kTilesAtOnce] = {};
};

// Adds up the panels that `panel_at` gives for the numbers from `first` up to `end`. They share their `out`,
// which counts as zero if it is `fresh`. Inlined, so that strides which the caller knows need no registers.
template <class Format, int kRows = kPanelRows, class PanelAt>
INLINE void multiply_panels(PanelAt panel_at, int first, int end, bool fresh, int rows, int row = 0) {
  constexpr int kCount = kTilesAtOnce * kVectors;
  for (; row + kRows <= rows; row += kRows) {
    const auto result = [row, panel = panel_at(first)](int r, int v) {
      return panel.strips[v / kVectors].out + (row + r) * panel.out_stride + v % kVectors * kLanes;
    };
    Floats sums[kRows][kCount];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kCount; ++v) sums[r][v] = fresh ? Floats{} : load<Floats>(result(r, v));
    }
    for (int number = first; number < end; ++number) {
      const Panel<Format> panel = panel_at(number);
      const float* factors = panel.a + row * panel.a_row_stride;
      for (int i = 0; i < panel.depth; ++i, factors += panel.a_stride) {
        UNROLL for (const auto& strip : panel.strips) prefetch(strip.upcoming + i * kTile);
        Floats values[kCount];
        UNROLL for (int v = 0; v < kCount; ++v) values[v] =
            Format::read(panel.strips[v / kVectors].b + i * panel.b_stride + v % kVectors * kLanes);
        UNROLL for (int r = 0; r < kRows; ++r) {
          const Floats factor = splat(factors[r * panel.a_row_stride]);
          UNROLL for (int v = 0; v < kCount; ++v) sums[r][v] = multiply_add(factor, values[v], sums[r][v]);
        }
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kCount; ++v) store(result(r, v), sums[r][v]);
    }
  }
  if constexpr (kRows > 1) {
    if (row < rows) multiply_panels<Format, kRows - 1>(panel_at, first, end, fresh, rows, row);
  }
}

}  // namespace
}  // namespace leadout
