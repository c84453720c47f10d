// Attention for up to kMaxQueries queries of a draft tree, in one read of the cache. A larger tree's
// further groups follow on the same thread, while that head's keys and values are still near the core.
//
// A query's result must not depend on where its ancestors sit or on what else is in the tree:
// - Each score is a sum over the head's own dimensions, in a lane of its own.
// - Ancestors sit in order of position, and every other row gets a weight of exactly zero.
// - The softmax's total puts each weight in the lane of its position, not of its slot.
#pragma once

#include "arithmetic/panel.h"
#include "arithmetic/rows.h"

namespace leadout {
namespace {

constexpr int kBlocksAhead = 4;

// Turns one query's scores of slots [start, end) into weights, and returns their total.
float weigh(const Attention& job, const Query& query, float* scores, size_t start, size_t end) {
  const size_t cached = job.cached, block_stride = job.count * kTile;
  const auto score = [&](size_t slot) { return scores + slot / kTile * block_stride + slot % kTile; };
  for (size_t slot = start; slot < smaller<size_t>(query.first, cached); ++slot) *score(slot) = kHidden;
  for (int row = 0; cached + row < end; ++row) {
    if (row >= job.rows || !query.sees[row] || job.positions[row] < query.first)
      *score(cached + row) = kHidden;
  }
  Floats peaks = splat(kHidden);
  for (size_t slot = start; slot < end; slot += kLanes) peaks = larger(peaks, load<Floats>(score(slot)));
  const float most = larger(query.sink, lane_max(peaks));
  const size_t aligned = cached / kLanes * kLanes;
  Floats sums{};
  for (size_t slot = start; slot < end; slot += kLanes) {
    const Floats weights = exponential(load<Floats>(score(slot)) - most);
    store(score(slot), weights);
    if (slot < aligned) sums += weights;
  }
  float lanes[kLanes];
  store(lanes, sums);
  for (size_t slot = aligned; slot < cached; ++slot) lanes[slot - aligned] += *score(slot);
  for (int row = 0; row < job.rows; ++row)
    lanes[unsigned(job.positions[row]) % kLanes] += *score(cached + row);
  return lane_sum(load<Floats>(lanes)) + exponential(splat(query.sink - most))[0];
}

void attend(const Attention& job) {
  const int dim = job.head_dim, count = job.count;
  int earliest = job.cached;
  for (int q = 0; q < count; ++q) earliest = smaller(earliest, job.queries[q].first);
  const int slots = job.cached + job.rows, first_block = earliest / kTile,
            end_block = (slots + kTile - 1) / kTile;
  const auto keys = [&](int block) { return job.blocks[block] + job.head_offset; };
  const auto values = [&](int block) { return keys(smaller(block, end_block - 1)) + kTile * dim; };

  // First the queries as [dim][kMaxQueries], later the results as [dim / kTile][query][kTile].
  float* vectors = job.scratch;
  const auto scores = [&](int block) { return vectors + kMaxQueries * dim + size_t(block) * count * kTile; };
  for (int q = 0; q < count; ++q) {
    for (int i = 0; i < dim; ++i) vectors[i * kMaxQueries + q] = job.queries[q].vector[i] * job.scale;
  }
  for (int first = first_block; first < end_block; first += kTilesAtOnce) {
    Panel<F16> panel{vectors, 1, kMaxQueries, kTile, kTile, dim};
    UNROLL for (int t = 0; t < kTilesAtOnce; ++t) {
      const int block = smaller(first + t, end_block - 1), ahead = first + t + kBlocksAhead;
      panel.strips[t] = {keys(block),
                         ahead < end_block ? keys(ahead) : values(first_block + ahead - end_block),
                         scores(block)};
    }
    multiply_panels<F16>([=](int) { return panel; }, 0, 1, true, count);
  }

  float totals[kMaxQueries];
  for (int q = 0; q < count; ++q)
    totals[q] = weigh(job, job.queries[q], scores(0) + q * kTile, first_block * kTile, end_block * kTile);

  for (int run = first_block; run < end_block; run += kBlocksAhead) {
    for (int first = 0; first < dim; first += kTilesAtOnce * kTile) {
      const auto panel_at = [&](int block) __attribute__((always_inline)) {
        Panel<F16> panel{scores(block), kTile, 1, size_t(dim), kTile, smaller(kTile, slots - block * kTile)};
        UNROLL for (int t = 0; t < kTilesAtOnce; ++t) {
          const int i = smaller(first + t * kTile, dim - kTile);
          panel.strips[t] = {values(block) + i, values(block + kBlocksAhead) + i * kTile,
                             vectors + i * count};
        }
        return panel;
      };
      multiply_panels<F16>(panel_at, run, smaller(run + kBlocksAhead, end_block), run == first_block, count);
    }
  }
  for (int q = 0; q < count; ++q) {
    const float inverse = 1 / totals[q];
    for (int i = 0; i < dim; i += kLanes)
      store(job.queries[q].out + i,
            load<Floats>(vectors + (i / kTile * count + q) * kTile + i % kTile) * inverse);
  }
}

}  // namespace
}  // namespace leadout
