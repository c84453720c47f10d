"""A model as data: the numbers that describe a stack of pre-norm layers, and the tensors that they need."""

from dataclasses import dataclass
from enum import IntEnum, IntFlag, StrEnum, auto
from typing import NamedTuple

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Dimensions:
    """What is known of a model on every backend."""

    family: str
    """Such as `llama` (which covers Mistral, as in GGUF), `qwen3`, `gpt2` or `dspark`."""
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocab: int
    context: int


class Mixer(IntEnum):
    ATTENTION = auto()
    DELTA_NET = auto()
    SHORT_CONV = auto()


class Activation(StrEnum):
    SILU = auto()
    GELU = auto()
    CLAMPED_SILU = auto()


class Feature(IntFlag):
    """What a model has that Llama lacks."""

    NONE = 0
    QKV_BIASES = auto()
    HEAD_NORMS = auto()
    """Of each query and key."""
    VALUE_NORM = auto()
    GATED_ATTENTION = auto()
    SINKS = auto()
    GROWING_QUERIES = auto()
    KEYS_AS_VALUES = auto()
    """In layers without a window, one projection gives both."""
    TILED_VALUE_HEADS = auto()
    """A delta net's value heads take the key heads in turn, as in GGUF. Otherwise neighbours share one."""
    OUTPUT_NORMS = auto()
    """Of what the mixer and the feed-forward add to the stream."""
    OUTPUT_SCALE = auto()
    SCALED_EMBEDDING = auto()
    SOFTMAX_OVER_ALL = auto()
    """The chosen experts' weights are not brought to a sum of one."""
    EXPERT_BIASES = auto()
    PARALLEL_EXPERTS = auto()
    """Experts run beside the MLP, and both have norms of their own."""


class Heads(NamedTuple):
    """One layer's attention."""

    kv_heads: int
    head_dim: int
    rope_frequencies: tuple[float, ...]
    rope_gain: float
    kv_source: int | None
    """The earlier layer whose keys and values it reads, if it has none of its own."""
    has_values: bool


@dataclass(frozen=True)
class Architecture(Dimensions):
    """A model that the native engine runs. Fields are numbers or flat tuples, so two compare simply."""

    norm_eps: float
    mixers: tuple[Mixer, ...]
    mlps: tuple[int, ...]
    """Per layer: the width of its MLP or shared expert, or 0."""
    windows: tuple[int, ...]
    """Per layer: a key is hidden from a query this many positions later, or more. 0 hides none."""
    rope_frequencies: tuple[float, ...]
    """Radians per position for each half-split pair, with any scaling applied. They may cover only the
    first values of a head."""
    rope_gain: float = 1.0
    """Multiplies cosine and sine, as YaRN does."""
    short_context: int = 0
    """A text of at most so many tokens takes the next frequencies instead, as with LongRoPE."""
    short_rope_frequencies: tuple[float, ...] = ()
    local_rope_frequencies: tuple[float, ...] = ()
    """For layers with a window, if theirs differ."""
    unrotated_layers: tuple[int, ...] = ()
    features: Feature = Feature.NONE
    activation: Activation = Activation.SILU

    global_head_dim: int = 0
    """For layers without a window, if theirs differs."""
    global_kv_heads: int = 0
    shared_kv_layers: int = 0
    """So many last layers read the cache of the latest earlier layer with the same window."""
    attention_scale: float = 0.0
    """0 stands for one over the root of the head's size."""
    query_growth: float = 0.0
    query_period: int = 1

    expert_layers: tuple[int, ...] = ()
    experts: int = 0
    experts_used: int = 0
    expert_mlp: int = 0

    conv_taps: int = 0
    key_heads: int = 0
    """This and the next three are a delta net's."""
    value_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0

    layer_input: int = 0
    """The width of a further embedding that each layer takes."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_cap: float = 0.0

    def attention(self, layer: int) -> Heads:
        window, owners = self.windows[layer], range(self.layers - self.shared_kv_layers)
        rope = self.rope_frequencies, self.rope_gain
        if window and self.local_rope_frequencies:
            rope = self.local_rope_frequencies, 1.0
        source = None if layer in owners else max(n for n in owners if self.windows[n] == window)
        return Heads(
            (0 if window else self.global_kv_heads) or self.kv_heads,
            (0 if window else self.global_head_dim) or self.head_dim,
            *(((), 1.0) if layer in self.unrotated_layers else rope),
            kv_source=source,
            has_values=source is None and bool(window or Feature.KEYS_AS_VALUES not in self.features),
        )

    def tensor_shapes(self) -> tuple[Shapes, Shapes]:
        """The tensors that must be there, and those that may be. Experts are stacked along their rows."""
        hidden, inputs = self.hidden, self.layers * self.layer_input
        needed: Shapes = {"embed_tokens.weight": (self.vocab, hidden)}
        optional: Shapes = {"lm_head.weight": (self.vocab, hidden)}
        for layer in range(self.layers):
            shapes = self._mixer_shapes(layer) | self._feed_forward_shapes(layer) | self._stream_shapes()
            for name, shape in shapes.items():
                needed[f"layers.{layer}.{name}"] = shape
                if name.startswith("self_attn.") and name.endswith("_proj.weight"):
                    biased = Feature.QKV_BIASES in self.features and "o_proj" not in name
                    bias = f"layers.{layer}.{name.removesuffix('weight')}bias"
                    (needed if biased else optional)[bias] = shape[:1]
        if inputs:
            needed["embed_tokens_per_layer.weight"] = self.vocab, inputs
            needed["per_layer_model_projection.weight"] = inputs, hidden
            needed["per_layer_projection_norm.weight"] = (self.layer_input,)
        return needed | {"norm.weight": (hidden,)}, optional

    def _mixer_shapes(self, layer: int) -> Shapes:
        hidden = self.hidden
        if self.mixers[layer] is Mixer.SHORT_CONV:
            return {
                "conv.in_proj.weight": (3 * hidden, hidden),
                "conv.conv.weight": (hidden, self.conv_taps),
                "conv.out_proj.weight": (hidden, hidden),
            }
        if self.mixers[layer] is Mixer.DELTA_NET:
            values = self.value_heads * self.value_dim
            channels = 2 * self.key_heads * self.key_dim + values
            return {
                "linear_attn.in_proj_qkv.weight": (channels, hidden),
                "linear_attn.in_proj_z.weight": (values, hidden),
                "linear_attn.in_proj_a.weight": (self.value_heads, hidden),
                "linear_attn.in_proj_b.weight": (self.value_heads, hidden),
                "linear_attn.conv1d.weight": (channels, self.conv_taps),
                "linear_attn.decay": (self.value_heads,),
                "linear_attn.dt_bias": (self.value_heads,),
                "linear_attn.norm.weight": (self.value_dim,),
                "linear_attn.out_proj.weight": (hidden, values),
            }
        own = self.attention(layer)
        width, keys = self.heads * own.head_dim, (own.kv_heads * own.head_dim, hidden)
        gated, normed = Feature.GATED_ATTENTION in self.features, Feature.HEAD_NORMS in self.features
        return (
            {"self_attn.q_proj.weight": (width * (1 + gated), hidden)}
            | _only(own.kv_source is None, {"self_attn.k_proj.weight": keys})
            | _only(own.has_values, {"self_attn.v_proj.weight": keys})
            | {"self_attn.o_proj.weight": (hidden, width)}
            | _only(normed, {"self_attn.q_norm.weight": (own.head_dim,)})
            | _only(normed and own.kv_source is None, {"self_attn.k_norm.weight": (own.head_dim,)})
            | _only(Feature.SINKS in self.features, {"self_attn.sinks": (self.heads,)})
        )

    def _feed_forward_shapes(self, layer: int) -> Shapes:
        hidden, count, width = self.hidden, self.experts, self.mlps[layer]
        shapes = _only(width > 0, _mlp_shapes("mlp", 1, width, hidden))
        if layer not in self.expert_layers:
            return shapes
        shapes |= {"router.weight": (count, hidden)} | _mlp_shapes("experts", count, self.expert_mlp, hidden)
        if Feature.EXPERT_BIASES in self.features:
            shapes |= {f"experts.{part}_proj.bias": (count, self.expert_mlp) for part in ("gate", "up")}
            shapes |= {"experts.down_proj.bias": (count, hidden), "router.bias": (count,)}
        if Feature.PARALLEL_EXPERTS in self.features:
            norms = "experts.norm.weight", "experts.output_norm.weight", "mlp.output_norm.weight"
            shapes |= dict.fromkeys((*norms, "router.scale"), (hidden,))
            return shapes | {"router.per_expert_scale": (count,)}
        return shapes | _only(width > 0, {"shared_expert_gate.weight": (1, hidden)})

    def _stream_shapes(self) -> Shapes:
        norms = ["input_layernorm", "post_attention_layernorm"]
        if Feature.OUTPUT_NORMS in self.features:
            norms += "mixer_output_norm", "feed_forward_output_norm"
        own_input: Shapes = {
            "per_layer_input_gate.weight": (self.layer_input, self.hidden),
            "per_layer_projection.weight": (self.hidden, self.layer_input),
            "post_per_layer_input_norm.weight": (self.hidden,),
        }
        return (
            {f"{norm}.weight": (self.hidden,) for norm in norms}
            | _only(self.layer_input > 0, own_input)
            | _only(Feature.OUTPUT_SCALE in self.features, {"layer_scalar": (1,)})
        )


def _mlp_shapes(name: str, count: int, width: int, hidden: int) -> Shapes:
    return {
        f"{name}.gate_proj.weight": (count * width, hidden),
        f"{name}.up_proj.weight": (count * width, hidden),
        f"{name}.down_proj.weight": (count * hidden, width),
    }


def _only(condition: bool, shapes: Shapes) -> Shapes:
    return shapes if condition else {}
