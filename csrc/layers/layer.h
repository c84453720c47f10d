// A layer as data: a mixer, then a feed-forward. Every family is some choice of these parts.
#pragma once

#include <array>
#include <optional>
#include <variant>

#include "linear.h"

namespace leadout {

// What all layers share.
struct Shape {
  int hidden;
  float epsilon;
  Activation activation = Activation::silu;
  float residual_scale = 1;  // Of all that is added to the stream.
  // Queries are multiplied by 1 + query_growth * log(1 + position / query_period), with a whole quotient.
  float query_growth = 0;
  int query_period = 1;
};

// Turns the pairs (i, i + frequencies.size()) of a head, and leaves any values after them alone.
struct Rope {
  Weights frequencies;
  float gain = 1;
  Weights short_frequencies = {};  // For a short text, if they differ.
  bool operator==(const Rope&) const = default;
};

struct SelfAttention {
  int heads, kv_heads, head_dim;
  int window;  // 0 for none.
  float scale;
  Rope rope;
  Linear q;
  bool gated = false;                    // Whether `q` follows each query with a gate for that head's result.
  std::optional<Linear> k = {}, v = {};  // Without `v`, the values come from `k` too.
  int kv_source = -1;                    // Without `k`, the earlier layer whose cache this one reads.
  Weights q_norm = {}, k_norm = {}, v_norm = {}, sinks = {};
};

struct DeltaNet {
  int key_heads, value_heads, key_dim, value_dim;
  bool tiled;  // Whether value head h takes key head h % key_heads, or else neighbours share one.
  Linear qkv, z, a, b;
  Weights conv;            // [oldest token first][output of qkv]
  Weights decay, dt_bias;  // The state shrinks by e^(decay * softplus(a + dt_bias)).
  Weights norm;
};

struct ShortConv {
  Linear in;     // Gives B, C and x, for C * conv(B * x).
  Weights conv;  // [oldest token first][hidden]
};

struct Mlp {
  Linear gate, up, down;
};

// A layer's own MLP, if it has one too, is the shared expert.
struct Experts {
  Linear router;
  Mlp stacked;
  int used;
  bool renormalise;  // Whether the softmax is over the chosen experts only.
  Weights router_norm, norm;
  Weights scales = {};  // Of each expert's result.
  Weights output_norm = {}, shared_output_norm = {};
  std::optional<Linear> shared_gate = {};
};

// Adds norm(projection(activation(gate(x)) * the token's own input for this layer)).
struct LayerInput {
  Linear gate, projection;
  Weights norm;
};

using Mixer = std::variant<SelfAttention, DeltaNet, ShortConv>;

struct Layer {
  Weights mixer_norm;
  Mixer mixer;
  Linear mixer_output;
  Weights mlp_norm;
  std::optional<Mlp> mlp;
  std::optional<Experts> experts = {};
  Weights mixer_output_norm = {}, feed_forward_output_norm = {};
  std::optional<LayerInput> input = {};
  float output_scale = 1;
};

// Throws unless every size fits every other, so that the arithmetic need not check.
void check_layers(const Shape& shape, std::span<const Layer> layers);
void check_shape(const Linear& linear, int64_t rows, int64_t columns);
void check_shape(const Mlp& mlp, int hidden, int64_t experts);

// Layers with a window have blocks of their own, so that old ones can be freed.
enum BlockKind { kFull, kSliding };

// The memory that a sequence needs.
struct CacheLayout {
  std::array<size_t, 2> block_values = {};  // By kind.
  int window = 0;                           // The longest.
  size_t state_floats = 0;
  size_t journal_floats = 0;  // For each row of a pass.
  bool operator==(const CacheLayout&) const = default;
};

struct Cache {
  std::array<std::vector<uint16_t*>, 2> blocks;  // Each is [layer][kv head][keys, values][kTile * head_dim].
  float* state = nullptr;                        // Of the recurrent layers.
  float* journal = nullptr;                      // Their inputs, for each row of the latest pass.
  std::vector<int> accepted;                     // Rows of the journal that the state has yet to take in.
  bool short_text = false;                       // Fixed, since the cached keys have been turned.
};

// One sequence's rows in a pass. They take the cache slots from `cached` on.
struct Segment {
  Cache* cache;
  int cached;
  std::vector<int> parents;  // An earlier row, or -1.
};

}  // namespace leadout
