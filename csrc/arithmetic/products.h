// A tile of weights times any number of activation rows. The weights are read and unpacked once for
// all the rows, which is why checking a draft costs little more than decoding one token.
#pragma once

#include "arithmetic/panel.h"

namespace leadout {
namespace {

constexpr int kPrefetchBytes = 1024;

template <Quantized Format, int kRows>
INLINE void accumulate(const Slice (&weights)[kVectors], const Chunk*& chunk, float*& sums) {
  UNROLL for (int row = 0; row < kRows; ++row, ++chunk, sums += kTile) {
    Floats products[kVectors];
    dot(weights, *chunk, products);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      Floats total = multiply_add(products[v], weights[v].scale, load<Floats>(sums + v * kLanes));
      if constexpr (Format::kHasOffset) total = multiply_add(splat(chunk->sum), weights[v].offset, total);
      store(sums + v * kLanes, total);
    }
  }
}

// kRows is the number of activation rows, or 0 to take it at run time.
template <Quantized Format, int kRows>
__attribute__((noinline)) void multiply_quantized(const Tiles& tiles, const Activations& x, float* sums) {
  constexpr int kChunkBytes = Format::kBytes / Format::kChunks;
  const int rows = kRows ? kRows : x.rows, count = tiles.count;
  const size_t end = size_t(tiles.columns) / kChunk / Format::kChunks * Format::kBytes;
  const Chunk* chunks = x.chunks;
  for (size_t at = 0; at < end; at += Format::kBytes, chunks += Format::kChunks * rows) {
    for (int t = 0; t < count; ++t) {
      const uint8_t* block = tiles.data[t] + at;
      const Chunk* chunk = chunks;
      _Pragma("GCC unroll 2") for (int c = 0; c < Format::kChunks; ++c) {
        UNROLL for (int i = 0; i < kChunkBytes; i += 64)
            __builtin_prefetch(block + kPrefetchBytes + c * kChunkBytes + i);
        Slice weights[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) Format{{block, v}}.read(c, weights[v]);
        float* sum = sums + t * rows * kTile;
        if constexpr (kRows > 0) {
          accumulate<Format, kRows>(weights, chunk, sum);
        } else {
          for (int eights = rows / 8; eights > 0; --eights) accumulate<Format, 8>(weights, chunk, sum);
          if (rows & 4) accumulate<Format, 4>(weights, chunk, sum);
          if (rows & 2) accumulate<Format, 2>(weights, chunk, sum);
          if (rows & 1) accumulate<Format, 1>(weights, chunk, sum);
        }
        asm volatile("" ::: "memory");  // Holding sums over to the next chunk would evict the weights.
      }
    }
  }
}

// The widths of a usual draft each get their own code, unless the type's long blocks would bloat it.
template <Quantized Format, int kRows = Format::kChunks == 2 ? 12 : 1>
void multiply(const Tiles& tiles, const Activations& x, float* sums) {
  if constexpr (kRows > 0) {
    if (x.rows != kRows) return multiply<Format, kRows - 1>(tiles, x, sums);
  }
  multiply_quantized<Format, kRows>(tiles, x, sums);
  for (int t = 0; t < tiles.count; ++t) {
    for (int row = 0; row < x.rows; ++row) {
      const float scale = x.scales[row];
      UNROLL for (int v = 0; v < kVectors; ++v, sums += kLanes) store(sums, load<Floats>(sums) * scale);
    }
  }
}

template <class Format>
void multiply_floats(const Tiles& tiles, const Activations& x, float* sums) {
  // Short runs keep the weights in the nearest cache while every group of rows passes over them.
  constexpr int kRun = 32;
  for (int done = 0; done < tiles.columns; done += kRun) {
    for (int t = 0; t < tiles.count; ++t) {
      const auto* weights = reinterpret_cast<const typename Format::Stored*>(tiles.data[t]) + done * kTile;
      const int depth = smaller(kRun, tiles.columns - done);
      Panel<Format>{x.values + done, size_t(tiles.columns),     weights, kTile, weights + 2 * kRun * kTile,
                    depth,           sums + t * x.rows * kTile, kTile}
          .accumulate(x.rows);
    }
  }
}

void multiply_tiles(const Tiles& tiles, const Activations& x, float* sums) {
  for (int i = 0; i < tiles.count * x.rows * kTile; i += kLanes) store(sums + i, Floats{});
  with_format(tiles.dtype, [&]<class Format>(Format) {
    if constexpr (Quantized<Format>) {
      multiply<Format>(tiles, x, sums);
    } else {
      multiply_floats<Format>(tiles, x, sums);
    }
  });
}

void read_row(const Matrix& matrix, int row, float* out) {
  const uint8_t* tile = matrix.data + row / kTile * matrix.tile_bytes;
  const int vector = row % kTile / kLanes, lane = row % kLanes;
  with_format(matrix.dtype, [&]<class Format>(Format) {
    if constexpr (Quantized<Format>) {
      for (int c = 0; c < matrix.columns / kChunk; ++c) {
        Slice slice{};
        Format{{tile + c / Format::kChunks * Format::kBytes, vector}}.read(c % Format::kChunks, slice);
        for (int i = 0; i < kChunk; ++i) {
          const int value = int(slice.bytes[i / 4][lane] >> 8 * (i % 4) & 255) - 128;
          *out++ = float(value) * slice.scale[lane] + slice.offset[lane];
        }
      }
    } else {
      const auto* values = reinterpret_cast<const typename Format::Stored*>(tile) + vector * kLanes;
      for (int i = 0; i < matrix.columns; ++i) out[i] = Format::read(values + i * kTile)[lane];
    }
  });
}

}  // namespace
}  // namespace leadout
