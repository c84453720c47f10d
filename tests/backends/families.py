"""A small model of every native family, and of each variant that takes other paths through the engine."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

_LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.0, 1.1, 1.2, 1.3, 1.4],
    "long_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 8.0],
}
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}

VARIANTS = {
    "smollm3": ("smollm3", {}),
    "granite": ("granite", {}),
    "phi3": ("phi3", {"sliding_window": 24}),
    "phi4-mini": ("phi3", {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 32}),
    "ministral3": ("ministral3", {}),
    "gemma3": ("gemma3_text", {"rope_parameters": _GEMMA_ROPE, "query_pre_attn_scalar": 24}),
    "gemma4-shared": ("gemma4_text", {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gemma4-experts": ("gemma4_text", _GEMMA_EXPERTS | _KEYS_AS_VALUES | {"hidden_size_per_layer_input": 0}),
    "gemma4-unified": ("gemma4_unified_text", _KEYS_AS_VALUES),
    "granitemoe": ("granitemoe", {}),
    "mixtral": ("mixtral", {}),
    "qwen3-moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3-moe-sparse": ("qwen3_moe", {"mlp_only_layers": [1]}),
    "gpt-oss": ("gpt_oss", {}),
    "qwen3.5": ("qwen3_5_text", {}),
    "qwen3.5-moe": ("qwen3_5_moe_text", {"linear_value_head_dim": 64}),
    "lfm2": ("lfm2", {}),
}


def folder_of(tiny_folder, variant):
    family, config = VARIANTS[variant]
    return tiny_folder(family, **config)


def rewritten(folder, target, change_tensors, change_config=lambda config: config):
    """A copy of a folder, with its tensors and its configuration passed through these."""
    shutil.copytree(folder, target)
    save_file(change_tensors(load_file(folder / "model.safetensors")), target / "model.safetensors")
    (target / "config.json").write_text(
        json.dumps(change_config(json.loads((folder / "config.json").read_text())))
    )
    return target


def with_mtp_head(folder, target, change=lambda tensors: tensors):
    """A Qwen3.5 folder with a random multi-token-prediction head, whose layer is shaped as its last."""

    def add(tensors):
        generator, last = np.random.default_rng(0), "model.layers.3."
        shapes = {name.replace(last, "layers.0."): one.shape for name, one in tensors.items() if last in name}
        shapes |= {
            f"{norm}.weight": (64,) for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
        }
        head = {
            f"mtp.{name}": np.float32(generator.normal(0, 0.15, shape))
            for name, shape in (shapes | {"fc.weight": (64, 128)}).items()
        }
        return change(tensors | head)

    return rewritten(folder, target, add, lambda config: config | {"mtp_num_hidden_layers": 1})


def in_mxfp4(folder, packed, plain):
    """A gpt-oss folder with random MXFP4 experts, and one with the same values as floats."""
    generator, blocks, floats = np.random.default_rng(0), {}, {}
    magnitudes = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name, values in load_file(folder / "model.safetensors").items():
        if not name.endswith(("gate_up_proj", "down_proj")):
            blocks[name] = floats[name] = values
            continue
        experts, columns, rows = values.shape
        codes = generator.integers(16, size=(experts, rows, columns // 32, 32), dtype=np.uint8)
        exponents = generator.integers(121, 124, codes.shape[:-1], dtype=np.uint8)
        blocks |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": exponents}
        decoded = np.where(codes < 8, 1, -1) * magnitudes[codes % 8] * 2.0 ** (exponents[..., None] - 127.0)
        floats[name] = decoded.reshape(experts, rows, columns).swapaxes(1, 2).astype(np.float32, order="C")
    quantized = {"quantization_config": {"quant_method": "mxfp4"}}
    return (
        rewritten(folder, packed, lambda _: blocks, lambda config: config | quantized),
        rewritten(folder, plain, lambda _: floats),
    )
