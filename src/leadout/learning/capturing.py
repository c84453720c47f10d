"""Answering prompts in order to capture what the target computes."""

import math
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from leadout.captures import CaptureWriter, TapDtype
from leadout.decoding.requests import Request
from leadout.model import Model
from leadout.progress import OnProgress, Progress
from leadout.training.sizing import default_tap_layers

_ENOUGH_ROWS = 24
"""Beyond this batch a pass is bound by arithmetic, and a wider one only takes more memory."""
_CACHE_BYTES = 3 << 29
_REPEAT_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Captured:
    sequences: int
    tokens: int
    """Generated tokens."""
    dropped: int


def capture_requests(
    model: Model,
    requests: Sequence[Request],
    out: Path,
    *,
    on_progress: OnProgress,
    seconds: float = math.inf,
    passes: int = 1,
    resume: bool = False,
    tap_layers: Sequence[int] | None = None,
    tap_dtype: TapDtype = "q8_0",
) -> Captured:
    """Answer the requests `passes` times over, or until the time is up."""
    layers = model.tap_layers(tap_layers or default_tap_layers(model.checkpoint.architecture))
    batch = _batch_size(model, requests)
    began = time.monotonic()
    with CaptureWriter(out, model.checkpoint.identity, layers, resume=resume, tap_dtype=tap_dtype) as writer:
        engine = model.engine(batch=batch, observer=writer)
        stored = writer.finished
        upcoming = (request for request in _repeated(requests, passes) if request.name not in stored)
        sequences, tokens = len(stored), writer.tokens
        # However short the time, two replies are needed: one to train on, and one to check that by.
        while not writer.failure and ((elapsed := time.monotonic() - began) < seconds or sequences < 2):
            while engine.pending < batch and (request := next(upcoming, None)):
                engine.submit(request)
            if not engine.pending:
                break
            for _, completion in engine.step():
                sequences, tokens = sequences + 1, tokens + len(completion.tokens)
            done = max(sequences / (passes * len(requests)), min(1.0, elapsed / max(seconds, 1e-9)))
            on_progress(Progress("capture", done, f"{sequences:,} replies, {tokens:,} tokens"))
        engine.cancel_all()
    on_progress(Progress("capture", 1.0, f"{len(writer.finished):,} replies, {writer.tokens:,} tokens"))
    return Captured(len(writer.finished), writer.tokens, len(writer.dropped))


def _repeated(requests: Sequence[Request], passes: int) -> Iterator[Request]:
    """Later passes are sampled, since the same reply again would teach nothing."""
    for turn in range(passes):
        for index, request in enumerate(requests):
            sampling = request.sampling
            if turn:
                temperature = sampling.temperature or _REPEAT_TEMPERATURE
                sampling = replace(sampling, temperature=temperature, seed=turn * len(requests) + index)
            yield Request(request.prompt_token_ids, sampling, f"p{index:06}-{turn}")


def _batch_size(model: Model, requests: Iterable[Request]) -> int:
    context = model.target.context
    length = statistics.fmean(min(len(r.prompt_token_ids) + r.sampling.max_tokens, context) for r in requests)
    return max(1, min(_ENOUGH_ROWS, int(_CACHE_BYTES / (length * model.target.cache_bytes_per_token))))
