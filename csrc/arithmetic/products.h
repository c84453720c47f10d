// A tile of weights times any number of activation rows. The weights are read and unpacked once for
// all the rows, which is why checking a draft costs little more than decoding one token.
#pragma once

#include "arithmetic/panel.h"

namespace leadout {
namespace {

// Far enough that memory keeps streaming while the rows of a wide pass are worked through.
constexpr int kPrefetchBytes = 4096;

// Adds the products of kSlices slices of kTiles tiles to the sums of every row. `scales` carries those
// of a chunk's first slice over to its second.
template <Quantized Format, int kTiles, int kSlices>
INLINE void accumulate(const uint8_t* const* tiles, size_t at, int slice, const Chunk* chunk, int rows,
                       Floats* scales, float* sums) {
  constexpr int kCount = kTiles * kVectors, kSliceBytes = Format::kBytes / Format::kChunks / 2;
  Slice weights[kSlices][kCount];
  UNROLL for (int t = 0; t < kTiles; ++t) {
    const uint8_t* block = tiles[t] + at;
    UNROLL for (int i = 0; i < kSlices * kSliceBytes; i += 64)
        prefetch(block + kPrefetchBytes + slice * kSliceBytes + i);
    UNROLL for (int i = 0; i < kSlices * kVectors; ++i) Format{{block, i % kVectors}}.read(
        slice + i / kVectors, weights[i / kVectors][t * kVectors + i % kVectors]);
  }
  if (Format::kScalePerSlice || slice % 2 == 0) {
    UNROLL for (int v = 0; v < kCount; ++v) scales[v] = weights[0][v].scale;
  }
  const size_t tile_sums = size_t(rows) * kTile;
  _Pragma("GCC unroll 2") for (const Chunk* end = chunk + rows; chunk != end; ++chunk, sums += kTile) {
    Floats products[kCount];
    dot<!Format::kHasOffset>(weights, *chunk, slice % 2, products);
    UNROLL for (int v = 0; v < kCount; ++v) {
      float* sum = sums + v / kVectors * tile_sums + v % kVectors * kLanes;
      Floats total = multiply_add(products[v], scales[v], load<Floats>(sum));
      if constexpr (Format::kHasOffset && Format::kScalePerSlice) {
        const Floats first = splat(chunk->first_sum);
        total = multiply_add(slice % 2 ? chunk->sum - first : first, weights[0][v].offset, total);
      } else if constexpr (Format::kHasOffset) {
        if (slice % 2 == 0) total = multiply_add(splat(chunk->sum), weights[0][v].offset, total);
      }
      store(sum, total);
    }
  }
  asm volatile("" ::: "memory");  // Holding sums over to the next slice would evict the weights.
}

template <Quantized Format, int kTiles, bool kOneRow>
__attribute__((noinline)) void multiply_quantized(const Tiles tiles, const Activations& x, float* sums) {
  constexpr int kSlices = Format::kScalePerSlice ? 1 : kSlicesAtOnce;
  const int rows = kOneRow ? 1 : x.rows;
  const size_t end = size_t(tiles.columns) / kChunk / Format::kChunks * Format::kBytes;
  const Chunk* chunks = x.chunks;
  for (size_t at = 0; at < end; at += Format::kBytes, chunks += Format::kChunks * rows) {
    for (int t = 0; t < tiles.count; t += kTiles) {
      // One row's sums stay in registers for a whole block.
      Floats scales[kTiles * kVectors], held[kTiles * kVectors];
      float* own = sums + t * rows * kTile;
      UNROLL for (int v = 0; v < kOneRow * kTiles * kVectors; ++v) held[v] = load<Floats>(own + v * kLanes);
      UNROLL for (int slice = 0; slice < 2 * Format::kChunks; slice += kSlices) {
        accumulate<Format, kTiles, kSlices>(tiles.data + t, at, slice, chunks + slice / 2 * rows, rows,
                                            scales, kOneRow ? reinterpret_cast<float*>(held) : own);
      }
      UNROLL for (int v = 0; v < kOneRow * kTiles * kVectors; ++v) store(own + v * kLanes, held[v]);
    }
  }
}

template <Quantized Format>
void multiply(const Tiles& tiles, const Activations& x, float* sums) {
  if (tiles.count < kTilesAtOnce) {
    multiply_quantized<Format, 1, false>(tiles, x, sums);
  } else if (x.rows == 1) {
    multiply_quantized<Format, kTilesAtOnce, true>(tiles, x, sums);
  } else {
    multiply_quantized<Format, kTilesAtOnce, false>(tiles, x, sums);
  }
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
  using Stored = typename Format::Stored;
  for (int done = 0; done < tiles.columns; done += kRun) {
    for (int first = 0; first < tiles.count; first += kTilesAtOnce) {
      Panel<Format> panel{
          x.values + done, size_t(tiles.columns), 1, kTile, kTile, smaller(kRun, tiles.columns - done)};
      UNROLL for (int i = 0; i < kTilesAtOnce; ++i) {
        const int t = smaller(first + i, tiles.count - 1);
        const Stored* weights = reinterpret_cast<const Stored*>(tiles.data[t]) + done * kTile;
        panel.strips[i] = {weights, weights + kPrefetchBytes / sizeof(Stored), sums + t * x.rows * kTile};
      }
      multiply_panels<Format>([=](int) { return panel; }, 0, 1, false, x.rows);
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
      constexpr int kSlices = 2 * Format::kChunks;
      for (int index = 0; index < matrix.columns / kSlice; ++index) {
        Slice slice{};
        Format{{tile + index / kSlices * Format::kBytes, vector}}.read(index % kSlices, slice);
        for (int i = 0; i < kSlice; ++i) {
          const int value =
              int(slice.bytes[i / 4][lane] >> 8 * (i % 4) & 255) - (Format::kHasOffset ? 0 : 128);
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
