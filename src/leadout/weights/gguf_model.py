"""Reads a GGUF model, whole or split, under the names and in the row order of its original folder."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from leadout.errors import ModelError, NotNativeError
from leadout.weights.architecture import Architecture, Feature, Mixer
from leadout.weights.arrangement import MTP, arrange, renamed
from leadout.weights.config import MAX_LAYERS, ModelConfig
from leadout.weights.families import FAMILIES, Family
from leadout.weights.gguf_dialect import restated
from leadout.weights.gguf_header import GgufTable, native_tensors, read_gguf_table
from leadout.weights.gguf_tokenizer import read_gguf_tokenizer
from leadout.weights.settings import Count, Positive, Settings, Size
from leadout.weights.stored import StoredTensor, Tensor
from leadout.weights.tokenizer import Tokenizer

_NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "blk": "layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkvz",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_beta_alpha": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.decay",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "shortconv": "conv",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "router",
    "ffn_gate_exps": "experts.gate_proj",
    "ffn_up_exps": "experts.up_proj",
    "ffn_gate_up_exps": "experts.gate_up_proj",
    "ffn_down_exps": "experts.down_proj",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_inp_shexp": "shared_expert_gate",
    "ffn_gate_shexp": "mlp.gate_proj",
    "ffn_up_shexp": "mlp.up_proj",
    "ffn_down_shexp": "mlp.down_proj",
    "pre_ffw_norm_2": "experts.norm",
    "post_ffw_norm": "feed_forward_output_norm",
    "post_ffw_norm_1": "mlp.output_norm",
    "post_ffw_norm_2": "experts.output_norm",
    "layer_output_scale.weight": "layer_scalar",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    # Only in Ollama's files.
    "attn_out": "self_attn.o_proj",
    "attn_sinks": "self_attn.sinks",
    "ssm_dt": "linear_attn.dt_bias",
    "mlp.experts": "experts",
}
_SIZE_KEYS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
# Each counts only for the families that read its twin in `config.json`.
_FAMILY_KEYS = {
    "attention.layer_norm_rms_epsilon": "norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "rope.freq_base_swa": "rope_local_base_freq",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.state_size": "linear_key_head_dim",
    "shortconv.l_cache": "conv_L_cache",
}
_ROPE_KEYS = {
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
# llama.cpp reads these only for some architectures, and so do we. It reads `yarn_attn_factor` for none,
# which is ambiguous anyway: the converter writes it from either of two unlike keys.
_YARN_KEYS = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
_GEMMA3_27B_LAYERS = 62
"""GGUF does not record that this one model scales its queries by hidden / heads."""


class _General(Settings):
    architecture: str = Field(alias="general.architecture")
    hadamard: None = Field(None, alias="prism.hadamard.version")
    """Present if the matrices expect their inputs to be transformed first."""


class _Split(Settings):
    parts: Annotated[int, Field(ge=0, lt=100_000)] = Field(1, alias="split.count")


class _Heads(Settings):
    hidden: Size = Field(alias="embedding_length")
    count: Size = Field(alias="attention.head_count")
    size: Size | None = Field(None, alias="attention.key_length")


class _Extras(Settings):
    """The architecture's keys that `config.json` has no twin for."""

    block_count: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    nextn_predict_layers: Count = 0
    expert_count: Count = 0
    causal: Literal[True] = Field(True, alias="attention.causal")
    scaling: Literal["none", "linear", "yarn", "longrope"] = Field("linear", alias="rope.scaling.type")
    gain: Positive = Field(1.0, alias="rope.scaling.attn_factor")
    trained: Count = Field(0, alias="rope.scaling.original_context_length")
    rotated: Size | None = Field(None, alias="rope.dimension_count")
    window: Count = Field(0, alias="attention.sliding_window")
    pattern: list[bool] | Count | None = Field(None, alias="attention.sliding_window_pattern")
    recurrent: list[bool] | None = Field(None, alias="attention.recurrent_layers")
    local_head_dim: Size | None = Field(None, alias="attention.key_length_swa")
    values: Count = Field(0, alias="ssm.inner_size")
    value_heads: Size = Field(1, alias="ssm.time_step_rank")
    deepstack_mapping: None = None

    @property
    def layers(self) -> int:
        return self.block_count - self.nextn_predict_layers


def read_gguf(tables: Sequence[GgufTable]) -> tuple[Architecture, Tokenizer, dict[str, Tensor]]:
    path, metadata = tables[0].path, tables[0].metadata
    name = _General.from_values(path, metadata).architecture
    own = architecture_keys(metadata, name)
    model_type = _model_type(path, name, has_experts=bool(own.get("expert_count")))
    family = FAMILIES[model_type]
    listed = [tensor for table in tables for tensor in native_tensors(table)]
    with family.leaving_variants():
        tokenizer, vocab = read_gguf_tokenizer(path, metadata)
        for key in ("block_count", "embedding_length", "context_length", "attention.layer_norm_rms_epsilon"):
            if key not in own:
                raise ModelError(f"{path}: {name}.{key} is missing")
        extras = _Extras.from_values(path, own)
        stored = renamed(path, _with_head_apart(listed, extras), _NAMES | dict(family.gguf_names))
        config = {"model_type": model_type, "vocab_size": vocab} | _config(path, family, own, extras, stored)
        architecture = ModelConfig.from_values(path, config).architecture()
        architecture = _with_stored_rope(path, architecture, family, extras, stored)
        if own.get("attention.value_length") not in (
            None,
            architecture.global_head_dim or architecture.head_dim,
        ):
            raise NotNativeError(f"{path}: keys and values of different sizes are not supported")
        if architecture.value_heads != architecture.key_heads:
            architecture = replace(architecture, features=architecture.features | Feature.TILED_VALUE_HEADS)
        return (
            architecture,
            tokenizer,
            arrange(path, architecture, stored, interleaved=family.gguf_interleaves),
        )


def read_gguf_tables(first: Path) -> list[GgufTable]:
    """One for each part of a model. The first holds the metadata."""
    table = restated(read_gguf_table(first))
    others = _other_parts(first, _Split.from_values(first, table.metadata).parts)
    return [table, *map(read_gguf_table, others)]


def gguf_parts(first: Path) -> list[Path]:
    return [table.path for table in read_gguf_tables(first)]


def architecture_keys(metadata: Mapping[str, object], architecture: str) -> dict[str, object]:
    """Those under the architecture's name, without it."""
    prefix = f"{architecture}."
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _other_parts(first: Path, parts: int) -> list[Path]:
    if parts <= 1:
        return []
    ending = f"-00001-of-{parts:05}.gguf"
    if not first.name.endswith(ending):
        raise ModelError(f"{first} is one of {parts} parts; name the first, which must end in {ending}")
    stem = first.name.removesuffix(ending)
    return [first.with_name(f"{stem}-{part:05}-of-{parts:05}.gguf") for part in range(2, parts + 1)]


def _model_type(path: Path, architecture: str, *, has_experts: bool) -> str:
    named = [name for name, family in FAMILIES.items() if family.gguf == architecture]
    if not named:
        raise NotNativeError(f"{path}: general.architecture {architecture!r:.80} is not supported")
    if fitting := [name for name in named if not has_experts or "num_experts" in FAMILIES[name].keys]:
        return fitting[0]
    raise NotNativeError(f"{path}: {architecture}.expert_count is not supported")


def _with_head_apart(tensors: Sequence[StoredTensor], extras: _Extras) -> list[StoredTensor]:
    """GGUF counts the layers of a multi-token-prediction head among the model's own."""

    def label(name: str) -> str:
        found = re.fullmatch(r"blk\.([0-9]{1,9})\.(.*)", name)
        in_head = found and extras.layers <= int(found[1]) < extras.block_count
        return f"{MTP}blk.{int(found[1]) - extras.layers}.{found[2]}" if found and in_head else name

    return [replace(tensor, label=label(tensor.label)) for tensor in tensors]


def _config(
    path: Path,
    family: Family,
    own: Mapping[str, object],
    extras: _Extras,
    tensors: Mapping[str, StoredTensor],
) -> dict[str, object]:
    """The `config.json` that the file stands for."""
    config: dict[str, object] = {
        "num_hidden_layers": extras.layers,
        "num_key_value_heads": None,
        "head_dim": None,
        "rope_theta": 10000.0,
        "original_max_position_embeddings": None,
        "partial_rotary_factor": None,
        "hidden_size_per_layer_input": 0,
        "moe_intermediate_size": None,
        "enable_moe_block": extras.expert_count > 0,
        "norm_topk_prob": True,
        "block_auto_adjust_ff_dim": False,
        "linear_value_head_dim": extras.values // extras.value_heads,
        # For the first families llama.cpp reads no window.
        "sliding_window": 0 if family.gguf == "llama" or family.always_native else extras.window,
        "rope_scaling": _rope_scaling(path, family, own, extras),
    }
    for keys in (_SIZE_KEYS, _FAMILY_KEYS):
        config |= {name: own[key] for key, name in keys.items() if key in own}
    if extras.window and "sliding_window" not in family.keys and not family.always_native:
        raise NotNativeError(f"{path}: a sliding window is not supported for this family")
    # Granite's files borrow this key to say that no layer has RoPE.
    if "logits_scaling" in family.keys and own.get("rope.scaling.finetuned") is False:
        raise NotNativeError(f"{path}: attention without rotary embeddings is not supported for this family")
    config |= _layer_kinds(family, extras, config)
    if "global_head_dim" in family.keys:
        config |= _two_kinds_of_attention(extras, config, tensors)
    if by_layer := next(
        (key for key, name in _SIZE_KEYS.items() if isinstance(config.get(name), list)), None
    ):
        raise NotNativeError(f"{path}: a {family.gguf}.{by_layer} for each layer is not supported")

    heads = _Heads.from_values(path, own)
    head_dim = heads.size or heads.hidden // heads.count or 1
    config["query_pre_attn_scalar"] = (
        heads.hidden / heads.count if extras.layers == _GEMMA3_27B_LAYERS else head_dim
    )
    if extras.rotated not in (None, head_dim):
        if "partial_rotary_factor" not in family.keys:
            raise NotNativeError(
                f"{path}: partial rotary embeddings ({extras.rotated} values) are not supported"
            )
        # The half keeps the product from being rounded down past the count.
        config["partial_rotary_factor"] = ((extras.rotated or 0) + 0.5) / head_dim
    return config


def _rope_scaling(
    path: Path, family: Family, own: Mapping[str, object], extras: _Extras
) -> dict[str, object]:
    if extras.scaling == "longrope" and not family.long_rope:
        raise NotNativeError(f"{path}: RoPE scaling 'longrope' is not supported for this family")
    keys = _ROPE_KEYS | (_YARN_KEYS if Feature.GROWING_QUERIES in family.features else {})
    rope = {name: own[key] for key, name in keys.items() if own.get(key, 0) != 0}  # 0 stands for "not set".
    if extras.scaling in ("none", "longrope") or "factor" not in rope:
        return {}
    # gpt-oss was trained without rounding YaRN's bounds, which its first files do not record.
    return rope | {
        "rope_type": extras.scaling,
        "mscale": 1.0,
        "truncate": Feature.SINKS not in family.features,
    }


def _layer_kinds(family: Family, extras: _Extras, config: Mapping[str, object]) -> dict[str, object]:
    kv_heads = config["num_key_value_heads"]
    if family.recurrent is Mixer.SHORT_CONV and isinstance(kv_heads, list):
        counts = list(dict.fromkeys(filter(None, kv_heads)))
        return {
            "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
            "num_key_value_heads": counts[0] if len(counts) == 1 else counts,
        }
    if "logits_scaling" in family.keys and isinstance(kv_heads, list) and len(set(kv_heads)) == 1:
        return {"num_key_value_heads": kv_heads[0]}  # Granite 4's plain models are converted as hybrids.
    if family.recurrent is Mixer.DELTA_NET and extras.recurrent:
        kinds = ["linear_attention" if recurs else "full_attention" for recurs in extras.recurrent]
        return {"layer_types": kinds[: extras.layers]}
    if "sliding_window_pattern" in family.keys and isinstance(extras.pattern, list):
        return {
            "layer_types": ["sliding_attention" if slides else "full_attention" for slides in extras.pattern]
        }
    return {"sliding_window_pattern": extras.pattern} if extras.pattern else {}


def _two_kinds_of_attention(
    extras: _Extras, config: Mapping[str, object], tensors: Mapping[str, StoredTensor]
) -> dict[str, object]:
    """Gemma 4's first layer slides and its last does not. The tensors' shapes check all those between."""

    def ends(key: str) -> tuple[object, object]:
        value = config.get(key)
        return (value[0], value[-1]) if isinstance(value, list) and value else (value, value)

    (kv_heads, global_kv_heads), (mlp, last_mlp) = ends("num_key_value_heads"), ends("intermediate_size")
    keyed = (name for name in tensors if name.endswith("k_proj.weight"))
    return {
        "head_dim": extras.local_head_dim,
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": kv_heads,
        "num_global_key_value_heads": global_kv_heads,
        "attention_k_eq_v": any(name.replace("k_proj", "v_proj") not in tensors for name in keyed),
        "intermediate_size": mlp,
        "use_double_wide_mlp": last_mlp != mlp,
    }


def _with_stored_rope(
    path: Path, model: Architecture, family: Family, extras: _Extras, tensors: dict[str, StoredTensor]
) -> Architecture:
    """GGUF keeps some scalings as a divisor for each frequency. Those tensors are taken out."""
    model, stored = (
        replace(model, rope_gain=model.rope_gain * extras.gain),
        tensors.pop("rope_freqs.weight", None),
    )
    if family.long_rope:
        long, short = (tensors.pop(f"rope_factors_{length}.weight", None) for length in ("long", "short"))
        stored = long if model.context > (extras.trained or model.context) else short
        if long and short and stored is long:
            frequencies = _divided(path, model, short)
            model = replace(model, short_context=extras.trained, short_rope_frequencies=frequencies)
    return replace(model, rope_frequencies=_divided(path, model, stored)) if stored else model


def _divided(path: Path, model: Architecture, stored: StoredTensor) -> tuple[float, ...]:
    pairs = len(model.rope_frequencies)
    if stored.shape != (pairs,) or not np.all((divisors := stored.read().to_float32()) > 0):
        raise ModelError(f"{path}: {stored.label} must hold {pairs} positive numbers")
    # A huge divisor stands for a pair that does not turn.
    frequencies = np.where(divisors < 1e29, np.divide(model.rope_frequencies, divisors), 0)
    return tuple(frequencies.tolist())
