#include "layers/attention.h"

#include <cmath>

namespace leadout {

AttentionLayers::AttentionLayers(CpuBackend& processor, const Shape& shape, std::span<const Layer> layers,
                                 CacheLayout& layout)
    : processor_(processor), shape_(shape), sites_(layers.size()) {
  for (size_t index = 0; index < layers.size(); ++index) {
    const auto* mixer = std::get_if<SelfAttention>(&layers[index].mixer);
    if (!mixer) continue;
    const BlockKind kind = mixer->window ? kSliding : kFull;
    Site& site =
        sites_[index] = {mixer, kind, mixer->k ? layout.block_values[kind] : sites_[mixer->kv_source].offset};
    if (mixer->k) layout.block_values[kind] = site.head_offset(mixer->kv_heads);
    layout.window = std::max(layout.window, mixer->window);
    const auto same = [&](const Rotations& known) { return *known.rope == mixer->rope; };
    site.rotations = int(std::find_if(rotations_.begin(), rotations_.end(), same) - rotations_.begin());
    if (site.rotations == int(rotations_.size())) rotations_.push_back({&mixer->rope, {}});
  }
}

void AttentionLayers::begin_pass(std::span<const Segment> segments, bool bidirectional) {
  segments_ = segments, bidirectional_ = bidirectional, longest_ = 0;
  rows_.clear(), positions_.clear(), visibility_.clear();
  for (const Segment& segment : segments) {
    const int count = int(segment.parents.size());
    for (int index = 0; index < count; ++index) {
      const size_t sees = visibility_.size();
      visibility_.resize(sees + count, bidirectional);
      int position = segment.cached - 1;
      for (int row = index; row >= 0; row = segment.parents[row], ++position) visibility_[sees + row] = true;
      rows_.push_back({&segment, index, sees});
      positions_.push_back(position);
    }
    longest_ = std::max(longest_, segment.cached + count);
  }
  for (auto& [rope, values] : rotations_) {
    values.clear();
    for (size_t row = 0; row < rows_.size(); ++row) {
      const bool is_short = rows_[row].segment->cache->short_text && !rope->short_frequencies.empty();
      const Weights& frequencies = is_short ? rope->short_frequencies : rope->frequencies;
      const float position = float(positions_[row]);
      for (const float frequency : frequencies) values.push_back(std::cos(position * frequency) * rope->gain);
      for (const float frequency : frequencies) values.push_back(std::sin(position * frequency) * rope->gain);
    }
  }
}

void AttentionLayers::mix(int layer, const Input& input, float* out) {
  const Site& site = sites_[layer];
  float* queries = queries_.reserve(rows_.size() * site.mixer->q.matrix.rows);
  project(site, input, queries);
  group_queries(*site.mixer);
  const size_t floats = size_t(kMaxQueries) * (site.mixer->head_dim + (longest_ / kTile + 2) * kTile);
  float* scratch = scores_.reserve(floats * processor_.pool.threads());
  processor_.pool.run(int(groups_.size()), [&](int task, int thread) {
    attend(site, groups_[task], queries, out, scratch + thread * floats);
  });
}

void AttentionLayers::project(const Site& site, const Input& input, float* queries) {
  const SelfAttention& mixer = *site.mixer;
  const size_t width = size_t(mixer.kv_heads) * mixer.head_dim;
  float *keys = keys_.reserve(input.rows * width), *values = values_.reserve(input.rows * width);
  processor_.multiply(input, {{queries ? &mixer.q : nullptr, queries},
                              {mixer.k ? &*mixer.k : nullptr, keys},
                              {mixer.v ? &*mixer.v : nullptr, values}});
  if (!mixer.k) return;
  // Keys are scattered one by one, which takes several times as long as a plain pass over them.
  processor_.for_rows(input.rows, 8 * width,
                      [&](int row, int) { cache_row(site, row, keys + row * width, values + row * width); });
}

void AttentionLayers::rotate(const Site& site, float* head, const Weights& norm, int row) const {
  if (!norm.empty())
    processor_.kernels.rms_norm(head, norm.data(), site.mixer->head_dim, shape_.epsilon, head);
  const int half = int(site.mixer->rope.frequencies.size());
  const float *cosines = rotations_[site.rotations].values.data() + size_t(row) * 2 * half,
              *sines = cosines + half;
  for (int i = 0; i < half; ++i) {
    const float a = head[i], b = head[half + i];
    head[i] = a * cosines[i] - b * sines[i];
    head[half + i] = b * cosines[i] + a * sines[i];
  }
}

void AttentionLayers::cache_row(const Site& site, int row, float* keys, float* values) const {
  const SelfAttention& mixer = *site.mixer;
  const KernelSet& kernels = processor_.kernels;
  const Segment& segment = *rows_[row].segment;
  const int dim = mixer.head_dim, slot = segment.cached + rows_[row].index;
  for (int head = 0; head < mixer.kv_heads; ++head, keys += dim, values += dim) {
    uint16_t* cache = segment.cache->blocks[site.kind][slot / kTile] + site.head_offset(head);
    if (!mixer.v) std::copy_n(keys, dim, values);
    if (!mixer.v_norm.empty()) kernels.rms_norm(values, mixer.v_norm.data(), dim, shape_.epsilon, values);
    kernels.to_half(values, dim, cache + (kTile + slot % kTile) * dim);
    rotate(site, keys, mixer.k_norm, row);
    for (int start = 0; start < dim; start += kTile) {
      uint16_t halves[kTile];
      kernels.to_half(keys + start, kTile, halves);
      for (int i = 0; i < kTile; ++i) cache[(start + i) * kTile + slot % kTile] = halves[i];
    }
  }
}

// Groups end where a thread's even share of the queries does. A query's result does not depend on its group.
void AttentionLayers::group_queries(const SelfAttention& mixer) {
  const int threads = processor_.pool.threads();
  const int64_t share = (int64_t(rows_.size()) * mixer.heads + threads - 1) / threads;
  groups_.clear();
  int first_row = 0;
  int64_t room = share;
  for (const Segment& segment : segments_) {
    const int64_t queries = int64_t(segment.parents.size()) * mixer.heads / mixer.kv_heads;
    for (int kv_head = 0; kv_head < mixer.kv_heads; ++kv_head) {
      for (int64_t first = 0, count; first < queries; first += count) {
        const int64_t piece = std::min(queries - first, room);
        count = piece / ((piece + kMaxQueries - 1) / kMaxQueries);
        groups_.push_back({first_row, kv_head, int(first), int(count)});
        room = room == count ? share : room - count;
      }
    }
    first_row += int(segment.parents.size());
  }
}

void AttentionLayers::attend(const Site& site, const QueryGroup& group, float* queries, float* out,
                             float* scratch) const {
  const SelfAttention& mixer = *site.mixer;
  const Segment& segment = *rows_[group.first_row].segment;
  const int sharing = mixer.heads / mixer.kv_heads, dim = mixer.head_dim;
  Attention job{
      .blocks = segment.cache->blocks[site.kind].data(),
      .head_offset = site.head_offset(group.kv_head),
      .head_dim = dim,
      .scale = mixer.scale,
      .cached = segment.cached,
      .rows =
          bidirectional_ ? int(segment.parents.size()) : (group.first_query + group.count - 1) / sharing + 1,
      .positions = &positions_[group.first_row],
      .count = group.count,
      .queries = {},
      .scratch = scratch,
  };
  for (int q = 0; q < group.count; ++q) {
    const int row = group.first_row + (group.first_query + q) / sharing, position = positions_[row];
    const int head = group.kv_head * sharing + (group.first_query + q) % sharing;
    const size_t at = (size_t(row) * mixer.heads + head) * dim;
    float* query = queries + at * (1 + mixer.gated);
    rotate(site, query, mixer.q_norm, row);
    if (shape_.query_growth) {
      const float gain = 1 + shape_.query_growth * std::log1p(float(position / shape_.query_period));
      for (int i = 0; i < dim; ++i) query[i] *= gain;
    }
    job.queries[q] = {query, out + at, &visibility_[rows_[row].sees],
                      mixer.window ? std::max(0, position - mixer.window + 1) : 0,
                      mixer.sinks.empty() ? -INFINITY : mixer.sinks[head]};
  }
  processor_.kernels.attend(job);
  if (!mixer.gated) return;
  for (const Query& query : std::span(job.queries, group.count))
    processor_.kernels.activate(Activation::sigmoid, query.vector + dim, query.out, dim, query.out);
}

void AttentionLayers::keep(Cache& cache, int cached, std::span<const int> rows) {
  if (rows.empty() || rows.back() + 1 == int(rows.size())) return;
  processor_.pool.run(int(sites_.size()), [&](int layer, int) {
    const Site& site = sites_[layer];
    if (!site.mixer || !site.mixer->k) return;
    const int dim = site.mixer->head_dim;
    for (int head = 0; head < site.mixer->kv_heads; ++head) {
      for (int depth = 0; depth < int(rows.size()); ++depth) {
        const int from = cached + rows[depth], to = cached + depth;
        if (from == to) continue;
        const uint16_t* source = cache.blocks[site.kind][from / kTile] + site.head_offset(head);
        uint16_t* target = cache.blocks[site.kind][to / kTile] + site.head_offset(head);
        for (int i = 0; i < dim; ++i) target[i * kTile + to % kTile] = source[i * kTile + from % kTile];
        std::copy_n(source + (kTile + from % kTile) * dim, dim, target + (kTile + to % kTile) * dim);
      }
    }
  });
}

}  // namespace leadout
