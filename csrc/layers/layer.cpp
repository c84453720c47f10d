#include "layers/layer.h"

namespace leadout {
namespace {

void check(const Weights& weights, int64_t size) {
  require(int64_t(weights.size()) == size, "a layer's vector has the wrong size");
}

void check_if_any(const Weights& weights, int64_t size) {
  if (!weights.empty()) check(weights, size);
}

void check_convolution(const Weights& weights, int64_t channels) {
  require(!weights.empty() && weights.size() % channels == 0, "a convolution has the wrong size");
}

// Each mixer's check returns the width of its result.
int64_t check(const SelfAttention& mixer, int hidden, std::span<const Layer> earlier) {
  const int64_t dim = mixer.head_dim;
  require(mixer.kv_heads > 0 && mixer.heads % mixer.kv_heads == 0 && dim > 0 && dim % kTile == 0 &&
              2 * int64_t(mixer.rope.frequencies.size()) <= dim,
          "the heads have an unsupported shape");
  require(mixer.rope.short_frequencies.empty() ||
              mixer.rope.short_frequencies.size() == mixer.rope.frequencies.size(),
          "the frequencies for short texts are not as many as the others");
  require(mixer.window >= 0, "a window cannot be negative");
  check_shape(mixer.q, mixer.heads * dim * (1 + mixer.gated), hidden);
  if (mixer.k) {
    check_shape(*mixer.k, mixer.kv_heads * dim, hidden);
    if (mixer.v) check_shape(*mixer.v, mixer.kv_heads * dim, hidden);
  } else {
    require(size_t(mixer.kv_source) < earlier.size() && !mixer.v, "a layer has no keys");
    const auto* source = std::get_if<SelfAttention>(&earlier[mixer.kv_source].mixer);
    require(source && source->kv_heads == mixer.kv_heads && source->head_dim == dim &&
                source->window == mixer.window,
            "a layer shares the keys of one that is unlike it");
  }
  for (const Weights* norm : {&mixer.q_norm, &mixer.k_norm, &mixer.v_norm}) check_if_any(*norm, dim);
  check_if_any(mixer.sinks, mixer.heads);
  return mixer.heads * dim;
}

int64_t check(const DeltaNet& mixer, int hidden, std::span<const Layer>) {
  require(mixer.key_heads > 0 && mixer.value_heads % mixer.key_heads == 0 && mixer.key_dim > 0 &&
              mixer.key_dim % kTile == 0 && mixer.value_dim % kStrip == 0,
          "the delta net's heads have an unsupported shape");
  const int64_t values = int64_t(mixer.value_heads) * mixer.value_dim;
  check_shape(mixer.z, values, hidden);
  check_shape(mixer.qkv, int64_t(2) * mixer.key_heads * mixer.key_dim + values, hidden);
  check_shape(mixer.a, mixer.value_heads, hidden);
  check_shape(mixer.b, mixer.value_heads, hidden);
  check_convolution(mixer.conv, mixer.qkv.matrix.rows);
  check(mixer.decay, mixer.value_heads);
  check(mixer.dt_bias, mixer.value_heads);
  check(mixer.norm, mixer.value_dim);
  return values;
}

int64_t check(const ShortConv& mixer, int hidden, std::span<const Layer>) {
  check_shape(mixer.in, int64_t(3) * hidden, hidden);
  check_convolution(mixer.conv, hidden);
  return hidden;
}

void check(const Experts& experts, int hidden) {
  const int count = experts.router.matrix.rows;
  require(0 < experts.used && experts.used <= count, "a row cannot use that many experts");
  check_shape(experts.router, count, hidden);
  check_shape(experts.stacked, hidden, count);
  check(experts.router_norm, hidden);
  check(experts.norm, hidden);
  check_if_any(experts.scales, count);
  check_if_any(experts.output_norm, hidden);
  check_if_any(experts.shared_output_norm, hidden);
  if (experts.shared_gate) check_shape(*experts.shared_gate, 1, hidden);
}

}  // namespace

void check_shape(const Linear& linear, int64_t rows, int64_t columns) {
  require(linear.matrix.rows == rows && linear.matrix.columns == columns,
          "a layer's matrix has the wrong shape");
  require(linear.bias.empty() || int64_t(linear.bias.size()) == rows, "a layer's bias has the wrong size");
}

void check_shape(const Mlp& mlp, int hidden, int64_t experts) {
  const int inner = mlp.down.matrix.columns;
  check_shape(mlp.gate, experts * inner, hidden);
  check_shape(mlp.up, experts * inner, hidden);
  check_shape(mlp.down, experts * hidden, inner);
}

void check_layers(const Shape& shape, std::span<const Layer> layers) {
  const int hidden = shape.hidden;
  require(!layers.empty() && shape.query_period > 0, "a decoder needs layers, and a positive period");
  for (size_t index = 0; index < layers.size(); ++index) {
    const Layer& layer = layers[index];
    const auto check_mixer = [&](const auto& mixer) { return check(mixer, hidden, layers.first(index)); };
    check_shape(layer.mixer_output, hidden, std::visit(check_mixer, layer.mixer));
    check(layer.mixer_norm, hidden);
    check(layer.mlp_norm, hidden);
    check_if_any(layer.mixer_output_norm, hidden);
    check_if_any(layer.feed_forward_output_norm, hidden);
    require(layer.mlp || layer.experts, "a layer needs an MLP or experts");
    if (layer.mlp) check_shape(*layer.mlp, hidden, 1);
    if (layer.experts) check(*layer.experts, hidden);
    require(layer.input.has_value() == layers[0].input.has_value(), "all layers have an input, or none");
    if (layer.input) {
      const int width = layers[0].input->projection.matrix.columns;
      check_shape(layer.input->gate, width, hidden);
      check_shape(layer.input->projection, hidden, width);
      check(layer.input->norm, hidden);
    }
  }
}

}  // namespace leadout
