"""Trains a DSpark drafter on shards, within a time limit."""

import hashlib
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from leadout.captures import ShardSet
from leadout.drafters.dspark_weights import DSparkWeights
from leadout.errors import OptionError, TrainingError
from leadout.progress import OnProgress, Progress, silent
from leadout.training.batches import Span
from leadout.training.curve import CurvePoint
from leadout.training.deck import Deck
from leadout.training.evaluation import accepted_length
from leadout.training.learner import Learner, Material
from leadout.training.precision import fastest_dtype
from leadout.training.sizing import choose_size
from leadout.training.state import damaged, load_state, save_state
from leadout.weights.checkpoint import Checkpoint

WARM_UP_STEPS = 8
DECAY_SHARE = 0.8
"""The rate falls to zero over this last part of the run."""
CURVE_INTERVALS = 8
EVALUATION_SHARE = 0.002
"""Of the time limit, for each point of the curve."""
SAVE_SECONDS = 30.0
_FLOPS_PER_STEP = 2e10
"""Stands in for the machine's speed when a run is counted in steps."""
_FEWEST_DEV_SPANS = 4


@dataclass(frozen=True)
class Trained:
    weights: DSparkWeights
    curve: tuple[CurvePoint, ...]
    steps: int
    skipped: int
    """How many sequences were passed over for numbers that are not finite."""


def train_dspark(
    shards: ShardSet,
    checkpoint: Checkpoint,
    *,
    seconds: float,
    threads: int,
    seed: int = 0,
    steps: int | None = None,
    start: DSparkWeights | None = None,
    state_path: Path | None = None,
    on_progress: OnProgress = silent,
) -> Trained:
    """Return within `seconds`, unless setting up takes longer. With `steps`, take that many instead.

    A run goes on from `state_path` if that exists, and the time already spent counts. The file stays.
    """
    began = time.monotonic()
    _check(shards, checkpoint, start, seconds, threads, seed, steps)
    deck, dev = Deck(shards.split("train"), seed), Deck(shards.split("dev"), seed=0)
    if not deck.anchors:
        raise TrainingError("the shards hold no generated tokens to train on")
    material = Material(shards, checkpoint, deck, seed)
    fingerprint = _fingerprint(material, start)
    with _torch_threads(threads):
        if state_path and state_path.exists():
            ledger, groups = load_state(state_path, fingerprint)
            try:
                learner = Learner.resume(material, ledger, groups)
            except (KeyError, TypeError) as error:
                raise damaged(state_path) from error
        else:
            flops = seconds * _flops_per_second() if steps is None else steps * _FLOPS_PER_STEP
            size = choose_size(checkpoint.architecture, deck.anchors, flops)
            learner = Learner.begin(material, size, start, fingerprint)
        run = _Run(learner, dev if len(dev) else deck, began, seconds, steps, state_path)
        try:
            run.train(on_progress)
        except KeyboardInterrupt:
            run.save()
            raise
        ledger = learner.ledger
        return Trained(learner.network.export(), tuple(ledger.curve), ledger.steps, len(ledger.skipped))


class _Run:
    """Decides when to step, measure, save and stop."""

    def __init__(
        self, learner: Learner, dev: Deck, began: float, seconds: float, steps: int | None, path: Path | None
    ) -> None:
        self._learner, self._ledger, self._dev, self._path = learner, learner.ledger, dev, path
        self._origin = began - self._ledger.seconds
        self._limit, self._steps = seconds, steps
        self._saved_at = self._now()
        # The end needs time for a step, a measurement and the export, which costs less than setting up did.
        self._reserve = 0.5 * (time.monotonic() - began) + 2 * EVALUATION_SHARE * seconds
        self._slowest_step = 0.0

    def train(self, on_progress: OnProgress) -> None:
        ledger = self._ledger
        while (done := self._fraction()) < 1:
            before = self._now()
            self._learner.step(min(1, (ledger.steps + 1) / WARM_UP_STEPS) * min(1, (1 - done) / DECAY_SHARE))
            self._slowest_step = max(0.98 * self._slowest_step, self._now() - before)
            if done * CURVE_INTERVALS >= len(ledger.curve):
                self._measure()
            if self._now() - self._saved_at > SAVE_SECONDS and self._fraction() < 0.98:
                self.save()
            detail = f"step {ledger.steps}, {ledger.curve[-1].dev_accepted_length:.2f} tokens per round"
            on_progress(Progress("train", min(1.0, self._fraction()), detail))
        if ledger.losses:
            self._measure()

    def save(self) -> None:
        if self._path:
            self._ledger.seconds = self._now()
            save_state(self._path, self._ledger, self._learner.tensors())
        self._saved_at = self._now()

    def _now(self) -> float:
        return time.monotonic() - self._origin

    def _fraction(self) -> float:
        if self._steps is not None:
            return self._ledger.steps / self._steps if self._steps else 1.0
        usable = self._limit - self._reserve - 4 * self._slowest_step
        return self._now() / usable if usable > 0 else 1.0

    def _measure(self) -> None:
        ledger, learner = self._ledger, self._learner
        spans = map(self._dev.span, range(ledger.dev_spans)) if ledger.curve else self._affordable_spans()
        length = accepted_length(learner.network, learner.batcher, spans)
        ledger.curve.append(CurvePoint(self._now(), ledger.steps, statistics.fmean(ledger.losses), length))
        ledger.losses = []

    def _affordable_spans(self) -> Iterator[Span]:
        """The first measurement settles how many spans every later one takes."""
        until = self._now() + (EVALUATION_SHARE * self._limit if self._steps is None else 0)
        for turn in range(len(self._dev)):
            if turn >= _FEWEST_DEV_SPANS and self._now() >= until:
                return
            self._ledger.dev_spans = turn + 1
            yield self._dev.span(turn)


def _check(
    shards: ShardSet,
    checkpoint: Checkpoint,
    start: DSparkWeights | None,
    seconds: float,
    threads: int,
    seed: int,
    steps: int | None,
) -> None:
    rules = {
        f"the training time must be above 0 seconds, not {seconds}": steps is not None
        or 0 < seconds < math.inf,
        f"steps must be at least 0, not {steps}": steps is None or steps >= 0,
        f"threads must be at least 1, not {threads}": threads >= 1,
        f"the seed must be from 0 to 2**64 - 1, not {seed}": 0 <= seed < 2**64,
    }
    for rule, holds in rules.items():
        if not holds:
            raise OptionError(rule)
    fit = checkpoint.fit
    if differences := shards.target.fit.differences(fit):
        raise TrainingError(f"the shards were captured from a model with {'; '.join(differences)}")
    if start and (start.config.hidden, start.config.vocab) != (fit.hidden, fit.vocab):
        raise TrainingError(
            f"the starting drafter is for a model with hidden {start.config.hidden} and vocab "
            f"{start.config.vocab}, not {fit.hidden} and {fit.vocab}"
        )


def _fingerprint(material: Material, start: DSparkWeights | None) -> str:
    shards = material.shards
    digest = hashlib.sha256(repr((shards.target.fit, shards.tap_layers, material.seed)).encode())
    for sequence in material.deck.sequences:
        digest.update(sequence.tokens.tobytes())
    for content in start.to_files().values() if start else ():
        digest.update(content)
    return digest.hexdigest()


def _flops_per_second() -> float:
    matrix = torch.ones(512, 512, dtype=fastest_dtype())
    fastest = math.inf
    for _ in range(20):
        before = time.perf_counter()
        matrix @ matrix
        fastest = min(fastest, time.perf_counter() - before)
    return 2 * 512**3 / fastest


@contextmanager
def _torch_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
