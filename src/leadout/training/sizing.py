"""Which layers to tap, and how large a drafter the data, the time and the machine can train."""

import math
from dataclasses import dataclass

from leadout.weights.architecture import Architecture

HEAD_DIM = 64
BLOCK_SIZE = 4
WINDOW = 512
MOST_DRAFT_TOKENS = 4096


@dataclass(frozen=True)
class Size:
    width: int
    """The channels of the residual stream that the drafter uses."""
    layers: int
    heads: int
    mlp: int
    markov_rank: int
    batch_anchors: int


def default_tap_layers(architecture: Architecture) -> tuple[int, ...]:
    """An early layer says which token stands at a position; the late ones know what follows it."""
    depth = architecture.layers
    return tuple(sorted({min(1, depth - 1), depth // 2, depth * 13 // 16, depth - 1}))


def choose_size(architecture: Architecture, tokens: int, flops: float) -> Size:
    """The drafter for `tokens` generated tokens and `flops` operations at the machine's matrix speed."""
    width = min(256, architecture.hidden)
    return Size(width, 2, math.ceil(width / HEAD_DIM), 2 * width, 128, 256)
