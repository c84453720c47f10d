"""Restates the header of a file from Ollama's own converter as llama.cpp's converter would write it.

Such a file holds a model's image and audio parts too, and renames, omits or misstates some settings, which
Ollama's runner corrects in its code. llama.cpp refuses or misreads it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from gguf import TokenType

from leadout.weights.gguf_header import GgufTable

_Keys = Mapping[str, object]
_NOT_TEXT = ("v.", "a.", "mm.", "model.vision_tower.")
_TOKENIZER = "tokenizer.ggml."
_GEMMA3_1B_LAYERS, _LARGER_GEMMA3_LAYERS = 26, (34, 48, 62)


@dataclass(frozen=True)
class _Header:
    keys: _Keys
    """Those under the architecture's name are without it."""
    rows: Mapping[str, int]
    """The outermost size of each tensor."""
    multimodal: bool

    def renamed(self, names: Mapping[str, str]) -> dict[str, object]:
        return {new: self.keys[old] for old, new in names.items() if old in self.keys}


def restated(table: GgufTable) -> GgufTable:
    """Any other file's table is returned as it is."""
    name = str(table.metadata.get("general.architecture"))
    if name not in _CORRECTIONS:
        return table
    text = [entry for entry in table.entries if not entry.name.startswith(_NOT_TEXT)]
    header = _Header(
        {key.removeprefix(f"{name}."): value for key, value in table.metadata.items()},
        {entry.name: entry.dimensions[-1] for entry in text if entry.dimensions},
        multimodal=len(text) < len(table.entries),
    )
    corrections = _CORRECTIONS[name](header)
    if not corrections and not header.multimodal:
        return table
    usual = corrections.get("general.architecture", name)
    metadata = {key.replace(f"{name}.", f"{usual}.", 1): value for key, value in table.metadata.items()}
    for key, value in corrections.items():
        metadata[key if key.startswith(("general.", _TOKENIZER)) else f"{usual}.{key}"] = value
    kept = {key: value for key, value in metadata.items() if value is not None}
    return replace(table, metadata=kept, entries=text, from_ollama=True)


def _gemma3(header: _Header) -> _Keys:
    keys, epsilon = header.keys, "attention.layer_norm_rms_epsilon"
    bases = header.renamed(
        {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}
    )
    if epsilon in keys and not bases and not header.multimodal:
        return {}
    assumed: dict[str, object] = {epsilon: 1e-6, "rope.freq_base": 1e6}
    if keys.get("block_count") in _LARGER_GEMMA3_LAYERS:
        assumed["rope.scaling.factor"] = 8.0
    corrections = {key: value for key, value in assumed.items() if key not in keys} | bases
    if keys.get("block_count") == _GEMMA3_1B_LAYERS:
        corrections["final_logit_softcapping"] = None
    # The lists go on past the embedding, to a token that stands for images.
    lists = {
        name: listed[: header.rows.get("token_embd.weight")]
        for name in ("tokens", "scores", "token_type")
        if isinstance(listed := keys.get(_TOKENIZER + name), list)
    }
    for index, (token, _) in enumerate(
        zip(lists.get("tokens", ()), lists.get("token_type", ()), strict=False)
    ):
        if token in ("<start_of_turn>", "<end_of_turn>"):
            lists["token_type"][index] = TokenType.CONTROL
    tokenizer = {**lists, "add_space_prefix": False}
    return corrections | {_TOKENIZER + name: value for name, value in tokenizer.items()}


def _gemma4(header: _Header) -> _Keys:
    """Its scores are only the tokens' ids, so SentencePiece's rule would split text wrongly."""
    return {f"{_TOKENIZER}model": "gemma4"} if header.keys.get(f"{_TOKENIZER}model") == "llama" else {}


def _mistral3(header: _Header) -> _Keys:
    corrections = header.renamed(
        {
            "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
            "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
            "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
            "rope.scaling_beta": "attention.temperature_scale",
        }
    )
    if (corrections or header.multimodal) and header.keys.get(f"{_TOKENIZER}pre") in (None, "default"):
        corrections[f"{_TOKENIZER}pre"] = "tekken"
    return corrections


def _gpt_oss(_: _Header) -> _Keys:
    return {"general.architecture": "gpt-oss", "rope.scaling.type": "yarn", f"{_TOKENIZER}pre": "gpt-4o"}


def _qwen3_5(header: _Header) -> _Keys:
    """A recurrent layer counts no key heads, and a model with experts has an MLP of no width."""
    if not isinstance(counts := header.keys.get("attention.head_count_kv"), list):
        return {}
    return {
        "attention.head_count_kv": max(counts, default=0),
        "attention.recurrent_layers": [not count for count in counts],
        "feed_forward_length": header.keys.get("feed_forward_length") or None,
    }


def _lfm2(header: _Header) -> _Keys:
    """The width that it states can be the one before rounding."""
    if "output_norm.weight" not in header.rows:  # llama.cpp has another name for it in this family.
        return {}
    return {f"{_TOKENIZER}pre": "lfm2", "feed_forward_length": header.rows.get("blk.0.ffn_gate.weight")}


_CORRECTIONS: dict[str, Callable[[_Header], _Keys]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
    "gptoss": _gpt_oss,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "lfm2": _lfm2,
}
"""By architecture, the keys to set. None removes one."""
