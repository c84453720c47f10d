"""Where a capturing job writes, what it announces first, and what it reports."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from leadout.captures import CaptureWriter, TapDtype
from leadout.captures.capture_format import TapsSource
from leadout.captures.rows import RowFormat
from leadout.captures.space import default_cap, estimate_bytes
from leadout.captures.writer import WINDOW
from leadout.model import Model
from leadout.progress import OnProgress, Progress
from leadout.training.sizing import default_tap_layers


@dataclass(frozen=True)
class Captured:
    sequences: int
    tokens: int
    """Generated tokens."""
    dropped: int
    evicted: int = 0
    """Older sequences that gave way to newer ones under the disk cap."""

    @classmethod
    def by(cls, writer: CaptureWriter) -> "Captured":
        return cls(len(writer.finished), writer.tokens, len(writer.dropped), writer.evicted)


@dataclass(frozen=True)
class Destination:
    out: Path
    resume: bool = False
    tap_layers: Sequence[int] | None = None
    tap_dtype: TapDtype = "q8_0"
    max_bytes: int | None = None
    """None takes a share of the free disk."""

    def open(
        self, model: Model, source: TapsSource, lengths: Iterable[tuple[int, int]], on_progress: OnProgress
    ) -> CaptureWriter:
        """`lengths` are those of each prompt and of its longest reply, for the estimate."""
        layers = model.tap_layers(self.tap_layers or default_tap_layers(model.checkpoint.architecture))
        cap = default_cap(self.out) if self.max_bytes is None else self.max_bytes
        needed = _estimate(RowFormat(self.tap_dtype, len(layers), model.checkpoint.fit.hidden), lengths)
        on_progress(Progress("estimate", 1.0, _forecast(needed, cap)))
        return CaptureWriter(
            self.out,
            model.checkpoint.identity,
            layers,
            resume=self.resume,
            tap_dtype=self.tap_dtype,
            max_bytes=cap,
            taps_source=source,
        )


def _estimate(row_format: RowFormat, lengths: Iterable[tuple[int, int]]) -> int:
    sequences = rows = generated = unstored = 0
    for prompt, reply in lengths:
        sequences, generated = sequences + 1, generated + reply
        rows, unstored = rows + min(prompt, WINDOW) + reply, unstored + max(0, prompt - WINDOW)
    return estimate_bytes(row_format, sequences=sequences, rows=rows, generated=generated, bare=unstored)


def _forecast(needed: int, cap: int) -> str:
    if needed <= cap:
        return f"at most {needed / 1e6:,.1f} MB of disk"
    return f"at most the cap of {cap / 1e6:,.1f} MB of disk, past which the oldest replies go"
