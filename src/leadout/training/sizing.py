"""Which layers to tap, and how large a drafter the data, the time and the machine can train."""

import math
from dataclasses import dataclass

from leadout.weights.architecture import Dimensions

HEAD_DIM = 64
BLOCK_SIZE = 4
WINDOW = 512
MOST_DRAFT_TOKENS = 4096

_LADDER = ((128, 2), (256, 2), (384, 2), (512, 3))
"""Width and layers."""
_TOKENS_PER_WEIGHT = 0.04
_ANCHORS_PER_WEIGHT = 0.4
_SHARE_OF_TARGET = 0.02
"""A larger drafter would cost more in each round than its better drafts save."""


@dataclass(frozen=True)
class Size:
    width: int
    """The channels of the residual stream that the drafter uses."""
    layers: int
    heads: int
    mlp: int
    markov_rank: int
    batch_anchors: int

    @property
    def layer_weights(self) -> int:
        return self.layers * self.width * (4 * self.heads * HEAD_DIM + 3 * self.mlp)


def default_tap_layers(architecture: Dimensions) -> tuple[int, ...]:
    """An early layer says which token stands at a position; the late ones know what follows it."""
    depth = architecture.layers
    return tuple(sorted({min(1, depth - 1), depth // 2, depth * 13 // 16, depth - 1}))


def choose_size(architecture: Dimensions, tokens: int, flops: float) -> Size:
    """The largest drafter that `tokens` generated tokens and `flops` operations can train."""
    smallest, *larger = (_rung(min(width, architecture.hidden), layers) for width, layers in _LADDER)
    affordable = [
        size
        for size in larger
        if tokens >= _TOKENS_PER_WEIGHT * size.layer_weights
        and flops >= _ANCHORS_PER_WEIGHT * size.layer_weights * _flops_per_anchor(size, architecture)
        and size.layer_weights <= _SHARE_OF_TARGET * _layer_weights(architecture)
    ]
    return affordable[-1] if affordable else smallest


def recurrent_width(architecture: Dimensions) -> int:
    return min(max(round(0.4 * architecture.hidden / 128), 1), 4) * 128


def _rung(width: int, layers: int) -> Size:
    return Size(width, layers, math.ceil(width / HEAD_DIM), 2 * width, 128, 256)


def _flops_per_anchor(size: Size, architecture: Dimensions) -> float:
    """Forwards and backwards: a block through the layers, and about two rows of four taps into the stream."""
    return 6 * (BLOCK_SIZE * size.layer_weights + 2 * 4 * architecture.hidden * size.width)


def _layer_weights(target: Dimensions) -> int:
    attention = 2 * (target.heads + target.kv_heads) * target.head_dim
    return target.layers * target.hidden * (attention + 3 * target.mlp)
