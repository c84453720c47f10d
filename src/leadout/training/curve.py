"""The learning curve, apart from the trainer so that reading one needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CurvePoint:
    seconds: float
    step: int
    train_loss: float
    """Cross-entropy per slot, averaged since the previous point."""
    dev_accepted_length: float
    """Tokens per round of a greedy chain, the target's own included."""
