// Attention for the queries of a draft tree, in one read of the cache.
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

// Turns the scores of slots [start, end) into weights, and returns their total.
float weigh(const Attention& job, const Query& query, float* scores, int start, int end) {
  for (int slot = start; slot < smaller(query.first, job.cached); ++slot) scores[slot] = kHidden;
  for (int row = 0; row < end - job.cached; ++row) {
    if (row >= job.rows || !query.sees[row] || job.positions[row] < query.first)
      scores[job.cached + row] = kHidden;
  }
  const float most = largest(scores + start, end - start);
  const int aligned = job.cached / kLanes * kLanes;
  Floats sums{};
  for (int slot = start; slot < end; slot += kLanes) {
    const Floats weights = exponential(load<Floats>(scores + slot) - most);
    store(scores + slot, weights);
    if (slot < aligned) sums += weights;
  }
  float lanes[kLanes];
  store(lanes, sums);
  for (int slot = aligned; slot < job.cached; ++slot) lanes[slot - aligned] += scores[slot];
  for (int row = 0; row < job.rows; ++row)
    lanes[unsigned(job.positions[row]) % kLanes] += scores[job.cached + row];
  return lane_sum(load<Floats>(lanes));
}

void attend(const Attention& job) {
  const size_t dim = job.head_dim;
  int earliest = job.cached;
  for (int q = 0; q < job.count; ++q) earliest = smaller(earliest, job.queries[q].first);
  const int slots = job.cached + job.rows, first_block = earliest / kTile,
            end_block = (slots + kTile - 1) / kTile;
  const size_t stride = end_block * kTile;
  const auto keys = [&](int block) { return job.blocks[block] + job.head_offset; };
  const auto values = [&](int block) { return keys(block) + kTile * dim; };

  float* vectors = job.scratch;  // The queries, and later the results.
  float* scores = vectors + job.count * dim;
  const float gain = 1 / __builtin_sqrtf(float(dim));
  for (int q = 0; q < job.count; ++q) {
    for (size_t i = 0; i < dim; ++i) vectors[q * dim + i] = job.queries[q].vector[i] * gain;
    for (size_t slot = first_block * kTile; slot < stride; ++slot) scores[q * stride + slot] = 0;
  }
  for (int block = first_block; block < end_block; ++block) {
    const int ahead = block + 2;
    const uint16_t* upcoming =
        ahead < end_block ? keys(ahead) : values(smaller(first_block + ahead - end_block, block));
    Panel<F16>{vectors, dim, keys(block), kTile, upcoming, int(dim), scores + block * kTile, stride}
        .accumulate(job.count);
  }

  float totals[kMaxQueries];
  for (int q = 0; q < job.count; ++q)
    totals[q] = weigh(job, job.queries[q], scores + q * stride, first_block * kTile, stride);

  for (size_t i = 0; i < job.count * dim; ++i) vectors[i] = 0;
  for (int block = first_block; block < end_block; ++block) {
    const uint16_t* upcoming = values(smaller(block + 2, end_block - 1));
    const int depth = smaller(kTile, slots - block * kTile);
    for (size_t i = 0; i < dim; i += kTile) {
      Panel<F16>{scores + block * kTile, stride, values(block) + i, dim,
                 upcoming + i * kTile,   depth,  vectors + i,       dim}
          .accumulate(job.count);
    }
  }
  for (int q = 0; q < job.count; ++q) {
    const float inverse = 1 / totals[q];
    for (size_t i = 0; i < dim; ++i) job.queries[q].out[i] = vectors[q * dim + i] * inverse;
  }
}

}  // namespace
}  // namespace leadout
