"""llama.cpp's names for a drafter's tensors."""

import re

ARCHITECTURE = "dflash"

_MODULES = {
    "embed_tokens": "token_embd",
    "fc": "fc",
    "hidden_norm": "enc.output_norm",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "norm": "output_norm",
    "lm_head": "output",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
}
_CHECKPOINT_MODULES = {theirs: ours for ours, theirs in _MODULES.items()}
_NAME = re.compile(r"(?:(?:layers|blk)\.(\d+)\.)?(.+)\.(weight|bias)")


def gguf_name(name: str) -> str:
    return _renamed(name, _MODULES, "blk")


def checkpoint_name(name: str) -> str:
    """An unknown tensor keeps its name, so that a refusal can quote it."""
    return _renamed(name, _CHECKPOINT_MODULES, "layers")


def _renamed(name: str, modules: dict[str, str], stack: str) -> str:
    if not (match := _NAME.fullmatch(name)) or match[2] not in modules:
        return name
    layer, module, part = match.groups()
    return (f"{stack}.{layer}." if layer else "") + f"{modules[module]}.{part}"
