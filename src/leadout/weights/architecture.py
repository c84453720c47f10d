"""A model family as data: the numbers that describe a stack of pre-norm decoder layers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    """Biases and q/k norms are not listed: a layer has them when its checkpoint holds their tensors."""

    family: str
    """`llama` (which covers Mistral, as in GGUF), `qwen2`, `qwen3` or `dspark`."""
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocab: int
    context: int
    norm_eps: float
    windows: tuple[int, ...]
    """Per layer: a key is hidden from a query this many positions later, or more. 0 hides none."""
    rope_frequencies: tuple[float, ...]
    """Radians per position for each of the head_dim / 2 half-split pairs, with any scaling applied."""
    rope_gain: float = 1.0
    """Multiplies cosine and sine, as YaRN does."""
