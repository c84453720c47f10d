"""Which layers to tap, and how large a drafter the data, the time and the machine can train."""

from leadout.weights.architecture import Architecture


def default_tap_layers(architecture: Architecture) -> tuple[int, ...]:
    """An early layer says which token stands at a position; the late ones know what follows it."""
    depth = architecture.layers
    return tuple(sorted({min(1, depth - 1), depth // 2, depth * 13 // 16, depth - 1}))
