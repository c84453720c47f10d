"""The settings of `config.json`, and the architecture that they describe."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from leadout.weights.architecture import Architecture, Feature, Mixer
from leadout.weights.families import FAMILIES, MULTIMODAL, Family
from leadout.weights.identity import family_of_folder
from leadout.weights.rope import Rope
from leadout.weights.settings import Base as Base
from leadout.weights.settings import Count, Positive, Settings, Share, Size

MAX_LAYERS = 1024
MAX_EXPERTS = 4096
SIZE_MULTIPLE = 16
VALUE_DIM_MULTIPLE = 32

_SYNONYMS = {"num_local_experts": "num_experts", "top_k_experts": "num_experts_per_tok"}
_RECURRENT_TYPES = {"linear_attention": Mixer.DELTA_NET, "conv": Mixer.SHORT_CONV}


class _UsualKeys(Settings):
    """Those that every family reads."""

    model_type: str
    multimodal: bool = False
    hidden_act: Literal["silu", "swish"] = "silu"
    mlp_bias: Literal[False] = False
    partial_rotary_factor: Share | None = None
    rope_interleaved: Literal[False] = False
    is_causal: Literal[True] = True
    per_layer_config: dict[int, dict[str, object]] | None = None
    quantization_config: dict[str, object] | None = None
    num_hidden_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    hidden_size: Size
    intermediate_size: Size | None = None
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    vocab_size: Size
    max_position_embeddings: Size
    original_max_position_embeddings: Size | None = None
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    layer_types: list[str] | None = None
    rope_theta: Base = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    eos_token_id: int | list[int] | None = None


class ModelConfig(_UsualKeys):
    """The keys here count only for a family whose row lists them. Their defaults change nothing."""

    attention_bias: bool = False
    hidden_activation: Literal["gelu_pytorch_tanh"] | None = None
    use_bidirectional_attention: Literal[False, "vision"] | None = None
    attn_logit_softcapping: None = None
    swiglu_limit: float = 7.0
    swiglu_alpha: float = 1.702

    sliding_window: Count | None = None
    use_sliding_window: bool = True
    max_window_layers: int = 0
    sliding_window_pattern: Size | None = None
    no_rope_layers: list[bool] | None = None
    no_rope_layer_interval: Size | None = None
    rope_local_base_freq: Base | None = None
    local_rope: Rope | None = None
    global_head_dim: Size | None = None
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Count | None = None

    query_pre_attn_scalar: Positive | None = None
    attention_multiplier: Positive | None = None
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0
    final_logit_softcapping: Positive | None = None

    enable_moe_block: bool = True
    num_experts: Annotated[int, Field(ge=0, le=MAX_EXPERTS)] | None = None
    num_experts_per_tok: Count | None = None
    moe_intermediate_size: Size | None = None
    shared_expert_intermediate_size: Count = 0
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    full_attention_interval: Size = 1
    linear_conv_kernel_dim: Count = 0
    linear_num_key_heads: Count = 0
    linear_num_value_heads: Count = 0
    linear_key_head_dim: Count = 0
    linear_value_head_dim: Count = 0

    full_attn_idxs: list[int] | None = None
    conv_taps: Count = Field(0, alias="conv_L_cache")
    conv_bias: Literal[False] = False
    norm_eps: Positive | None = None
    tie_embedding: bool | None = None
    block_ff_dim: Size | None = None
    block_auto_adjust_ff_dim: bool = False
    block_ffn_dim_multiplier: Positive | None = None
    block_multiple_of: Size = 1

    @model_validator(mode="before")
    @classmethod
    def _as_its_family_reads_it(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "model_type" not in values:
            return values
        values = _text_model(values)
        if (family := FAMILIES.get(str(values["model_type"]))) is None:
            raise ValueError(f"model_type {values['model_type']!r:.80} is not supported")
        given = {_SYNONYMS.get(key, key): value for key, value in values.items()}
        read = {*family.keys, *_UsualKeys.model_fields}
        values = {**family.keys, **{key: value for key, value in given.items() if key in read}}
        if "rope_local_base_freq" in family.keys and isinstance(ropes := values.get("rope_parameters"), dict):
            values["rope_parameters"] = ropes.get("full_attention")
            values["local_rope"] = ropes.get("sliding_attention")
        return values

    @model_validator(mode="after")
    def _check(self) -> Self:
        method = (self.quantization_config or {}).get("quant_method", "unnamed")
        if self.quantization_config and not (
            method == "mxfp4" and Feature.EXPERT_BIASES in self.family.features
        ):
            raise ValueError(f"quantization_config ({method}) is not supported; use plain weights or GGUF")
        if (self.swiglu_limit, self.swiglu_alpha) != (7, 1.702):
            raise ValueError("only a swiglu_limit of 7 and a swiglu_alpha of 1.702 are supported")
        for key in ("layer_types", "no_rope_layers"):
            if (listed := getattr(self, key)) and len(listed) != self.num_hidden_layers:
                raise ValueError(f"{key} must list {self.num_hidden_layers} layers")
        for kind in {*(self.layer_types or ())} - {"full_attention", "sliding_attention"}:
            if _RECURRENT_TYPES.get(kind, kind) != self.family.recurrent:
                raise ValueError(f"the layer type {kind!r:.80} is not supported")
        self._check_rope()
        _check_sizes(self.architecture())
        return self

    def _check_rope(self) -> None:
        ropes = [rope for rope in (self.rope_parameters, self.rope_scaling) if rope]
        shares = {self.partial_rotary_factor, *(rope.partial_rotary_factor for rope in ropes)}
        if shares - {None, 1} and "partial_rotary_factor" not in self.family.keys:
            raise ValueError("partial_rotary_factor is not supported for this family")
        for rope in ropes:
            # Phi-3's early files call LongRoPE "yarn".
            foreign = rope.is_long != self.family.long_rope and rope.rope_type != "default"
            if foreign or (rope.rope_type == "proportional" and not self.global_head_dim):
                raise ValueError(f"RoPE scaling {rope.rope_type!r} is not supported for this family")
        if self.local_rope and self.local_rope.gain(self.max_position_embeddings) != 1:
            raise ValueError("RoPE scaling with a gain is not supported in sliding layers")
        # These families scale by default, and every published model says how.
        if not ropes and self.family.features & (Feature.SINKS | Feature.GROWING_QUERIES):
            raise ValueError("rope_parameters is missing")

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def tied(self) -> bool:
        return self.tie_word_embeddings if self.tie_embedding is None else self.tie_embedding

    @property
    def biased_projections(self) -> str:
        """Of attention's q, k, v and o."""
        return "qkv" if Feature.QKV_BIASES in self.family.features else "qkvo" if self.attention_bias else ""

    def architecture(self) -> Architecture:
        layers, context = range(self.num_hidden_layers), self.max_position_embeddings
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        windows = tuple(map(self._window, layers))
        global_head_dim, global_kv_heads = self._global_heads(windows)
        rope, base = self._rope()
        local, local_base = self.local_rope or Rope(), self.rope_local_base_freq
        share, features = self.partial_rotary_factor or 1.0, self.family.features
        grows = Feature.GROWING_QUERIES in features and rope.llama_4_scaling_beta
        routed = tuple(filter(self._has_experts, layers))
        scalar, short = self.query_pre_attn_scalar, rope.short_context(context)
        return Architecture(
            family=family_of_folder(self.model_type),
            layers=len(layers),
            hidden=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=head_dim,
            mlp=self._mlp,
            vocab=self.vocab_size,
            context=context,
            norm_eps=self.norm_eps or self.rms_norm_eps,
            mixers=tuple(map(self._mixer, layers)),
            mlps=tuple(map(self._layer_mlp, layers)),
            windows=windows,
            rope_frequencies=rope.frequencies(global_head_dim or head_dim, share, base, context),
            rope_gain=rope.gain(context),
            short_context=short,
            short_rope_frequencies=rope.frequencies(head_dim, share, base, short) if short else (),
            local_rope_frequencies=local.frequencies(head_dim, 1.0, local_base, context)
            if local_base
            else (),
            unrotated_layers=tuple(filter(self._is_unrotated, layers)),
            features=features
            | (Feature.KEYS_AS_VALUES if self.attention_k_eq_v else Feature.NONE)
            | (Feature.NONE if self.norm_topk_prob else Feature.SOFTMAX_OVER_ALL),
            activation=self.family.activation,
            global_head_dim=global_head_dim,
            global_kv_heads=global_kv_heads,
            shared_kv_layers=self.num_kv_shared_layers,
            attention_scale=scalar**-0.5 if scalar else self.attention_multiplier or 0.0,
            query_growth=grows or 0.0,
            query_period=(rope.original_max_position_embeddings or context) if grows else 1,
            expert_layers=routed,
            experts=(self.num_experts or 0) if routed else 0,
            experts_used=(self.num_experts_per_tok or 0) if routed else 0,
            expert_mlp=(self.moe_intermediate_size or self._mlp) if routed else 0,
            conv_taps=self.linear_conv_kernel_dim or self.conv_taps,
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            layer_input=self.hidden_size_per_layer_input or 0,
            embedding_scale=(
                math.sqrt(self.hidden_size)
                if Feature.SCALED_EMBEDDING in features
                else self.embedding_multiplier
            ),
            residual_scale=self.residual_multiplier,
            logit_divisor=self.logits_scaling,
            logit_cap=self.final_logit_softcapping or 0.0,
        )

    def _rope(self) -> tuple[Rope, float]:
        """With its base."""
        newer = self.rope_parameters or Rope(rope_type="proportional" if self.global_head_dim else "default")
        # Model cards tell users to add `rope_scaling`, which must not lose the base that `newer` holds.
        rope = self.rope_scaling if self.rope_scaling and self.rope_scaling.model_fields_set else newer
        if trained := self.original_max_position_embeddings:  # In transformers, the outer one wins.
            rope = rope.model_copy(update={"original_max_position_embeddings": trained})
        if newer.partial_rotary_factor and not rope.partial_rotary_factor:
            rope = rope.model_copy(update={"partial_rotary_factor": newer.partial_rotary_factor})
        return rope, newer.rope_theta or self.rope_theta

    def _global_heads(self, windows: tuple[int, ...]) -> tuple[int, int]:
        """The head size and key heads of layers without a window, or 0 where they are the usual ones."""
        by_layer = self.per_layer_config or {}
        if not self.global_head_dim or "per_layer_config" not in self.model_fields_set:
            if by_layer:
                raise ValueError("per_layer_config is not supported")
            dim, heads = self.global_head_dim, self.attention_k_eq_v and self.num_global_key_value_heads
        else:
            own = next(iter(by_layer.values()), {})
            if by_layer and by_layer != {layer: own for layer, window in enumerate(windows) if not window}:
                raise ValueError("per_layer_config is supported only for all full-attention layers alike")
            sizes = _GlobalHeads.model_validate(own)
            dim, heads = sizes.head_dim, sizes.num_key_value_heads
        return (
            dim if dim and dim != self.head_dim else 0,
            heads if heads and heads != self.num_key_value_heads else 0,
        )

    @property
    def _mlp(self) -> int:
        width = self.block_ff_dim or self.intermediate_size or self.shared_expert_intermediate_size
        if self.block_auto_adjust_ff_dim:
            width = 2 * width // 3
            if self.block_ffn_dim_multiplier:
                width = int(width * self.block_ffn_dim_multiplier)
                width += -width % self.block_multiple_of
        return width or self.moe_intermediate_size or 0

    def _layer_mlp(self, layer: int) -> int:
        if self._has_experts(layer) and Feature.PARALLEL_EXPERTS not in self.family.features:
            return self.shared_expert_intermediate_size
        shares_kv = layer >= self.num_hidden_layers - self.num_kv_shared_layers
        return self._mlp * (2 if self.use_double_wide_mlp and shares_kv else 1)

    def _has_experts(self, layer: int) -> bool:
        sparse = (layer + 1) % self.decoder_sparse_step == 0 and layer not in (self.mlp_only_layers or ())
        return bool(self.enable_moe_block and self.num_experts and sparse)

    def _mixer(self, layer: int) -> Mixer:
        if self.layer_types:
            return _RECURRENT_TYPES.get(self.layer_types[layer], Mixer.ATTENTION)
        listed = self.full_attn_idxs is None or layer in self.full_attn_idxs
        attends = listed and (layer + 1) % self.full_attention_interval == 0
        return Mixer.ATTENTION if attends else self.family.recurrent or Mixer.ATTENTION

    def _is_unrotated(self, layer: int) -> bool:
        if self.no_rope_layers:
            return not self.no_rope_layers[layer]
        return bool(self.no_rope_layer_interval and (layer + 1) % self.no_rope_layer_interval == 0)

    def _window(self, layer: int) -> int:
        if self.global_head_dim and layer == self.num_hidden_layers - 1:
            slides = False  # Whatever Gemma 4's list says.
        elif self.layer_types:
            slides = self.layer_types[layer] == "sliding_attention"
        elif self.sliding_window_pattern:
            slides = (layer + 1) % self.sliding_window_pattern > 0
        elif self.no_rope_layer_interval:
            slides = self._is_unrotated(layer)
        else:
            slides = layer >= self.max_window_layers
        return (self.sliding_window or 0) if slides and self.use_sliding_window else 0


class _GlobalHeads(Settings):
    model_config = ConfigDict(extra="forbid")

    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


def _text_model(values: dict[str, Any]) -> dict[str, Any]:
    """The settings of a multimodal checkpoint's text model, or else those given."""
    text = values.get("text_config")
    if values["model_type"] not in MULTIMODAL or not isinstance(text, dict):
        return values | {"multimodal": False}
    outer = {key: values[key] for key in ("quantization_config", "tie_word_embeddings") if key in values}
    # A head that is stored is used whether or not a tie is claimed.
    assumed = {"model_type": f"{values['model_type']}_text", "tie_word_embeddings": True}
    return assumed | {"eos_token_id": values.get("eos_token_id")} | text | outer | {"multimodal": True}


def _check_sizes(model: Architecture) -> None:
    heads = [model.head_dim, model.global_head_dim or model.head_dim]
    sizes = [("hidden", model.hidden), ("MLP", model.mlp), *(("head", size) for size in heads)]
    others = [("MLP", size) for size in model.mlps] + [
        ("expert", model.expert_mlp),
        ("layer input", model.layer_input),
    ]
    if Mixer.DELTA_NET in model.mixers:
        sizes.append(("key", model.key_dim))
        if not model.value_dim or model.value_dim % VALUE_DIM_MULTIPLE:
            raise ValueError(
                f"the value size must be a multiple of {VALUE_DIM_MULTIPLE}, not {model.value_dim}"
            )
        if not model.key_heads or model.value_heads % model.key_heads:
            raise ValueError(f"{model.value_heads} value heads cannot share {model.key_heads} key heads")
    for name, size in sizes + [(name, size) for name, size in others if size]:
        if size == 0 or size % SIZE_MULTIPLE:
            raise ValueError(f"the {name} size must be a multiple of {SIZE_MULTIPLE}, not {size}")
    for kv_heads in (model.kv_heads, model.global_kv_heads or model.kv_heads):
        if model.heads % kv_heads:
            raise ValueError(f"{model.heads} heads cannot share {kv_heads} key heads")
    if model.experts and not 0 < model.experts_used <= model.experts:
        raise ValueError(f"a token cannot use {model.experts_used} of {model.experts} experts")
    if set(model.windows) != set(model.windows[: max(0, model.layers - model.shared_kv_layers)]):
        raise ValueError("a layer that shares keys has no earlier one of its kind")
