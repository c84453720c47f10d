"""Trains a DSpark drafter on shards, within a time limit."""

import math
import os
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

from leadout.captures import ShardSet, open_shards
from leadout.errors import OptionError, PeerError, TrainingError
from leadout.kernels import open_backend
from leadout.progress import OnProgress, Progress, silent
from leadout.training.batches import DataSampler, ReplySpan
from leadout.training.checkpoints import CheckpointStore, CurvePoint, Trained, TrainingConfig, damaged
from leadout.training.dataset import Dataset
from leadout.training.devices import CPU, choose_device, computing_on, flops_per_second
from leadout.training.learner import Gradients, Learner, encode_state, first_state, load_state
from leadout.training.objective import accepted_length
from leadout.training.ranks import PATIENCE, Ranks, joined, prefer_loopback
from leadout.training.sizing import choose_size
from leadout.weights.checkpoint import Checkpoint, open_checkpoint

WARM_UP_STEPS = 8
DECAY_SHARE = 0.8
"""The rate falls to zero over this last part of the run."""
CURVE_INTERVALS = 8
EVALUATION_SHARE = 0.002
"""Of the time limit, for each point of the curve."""
_FLOPS_PER_BATCH = 2e10
"""Stands in for the machine's speed when a run is counted in steps."""
_FEWEST_DEV_SPANS = 4


@dataclass(frozen=True)
class Compute:
    threads: int
    device: torch.device = CPU
    ranks: Ranks = field(default_factory=Ranks)
    batches: int | None = None
    """Each step takes the mean of so many, by default one for each rank.

    The result depends on that number, and not on how many ranks share them.
    """


def train_dspark(
    shards: ShardSet,
    checkpoint: Checkpoint,
    config: TrainingConfig,
    compute: Compute,
    *,
    store: CheckpointStore | None = None,
    on_progress: OnProgress = silent,
) -> Trained:
    """A run goes on from what is in the `store`, and the time already spent counts. The state stays there.

    The other ranks must `follow`.
    """
    began, ranks, device = time.monotonic(), compute.ranks, compute.device
    start, settings = config.start, config.settings or {}
    batches = ranks.size if compute.batches is None else compute.batches
    _check(checkpoint, config, compute.threads, batches)
    dataset, dev = Dataset(shards, checkpoint, config.seed), DataSampler(shards.split("dev"), seed=0)
    with computing_on(device, compute.threads):
        saved = load_state(store, dataset.fingerprint(start), settings) if store else None
        if saved:
            state, groups = saved
            on_progress(Progress("resume", 1.0, f"after step {state.steps:,} and {state.seconds:.0f} s"))
        else:
            if config.steps is None:
                flops = config.seconds * ranks.size * flops_per_second(device)
            else:
                flops = config.steps * batches * _FLOPS_PER_BATCH
            size = choose_size(checkpoint.architecture, dataset.sampler.anchors, flops)
            state, groups = first_state(dataset, size, start)
            state.settings = dict(settings)
        try:
            gradients = Gradients(dataset, state, groups, device, ranks)
            learner = Learner(dataset, state, groups, gradients, batches)
        except (KeyError, TypeError) as error:
            if store and saved:
                raise damaged(store) from error
            raise
        gradients.send_state()
        _Run(learner, dev if len(dev) else dataset.sampler, began, config, store).train(on_progress)
        gradients.release_ranks()
        return Trained(learner.network.export(), tuple(state.curve), state.steps, len(state.skipped))


def follow(
    shards: ShardSet, checkpoint: Checkpoint, ranks: Ranks, *, threads: int, seed: int, device: torch.device
) -> None:
    """Work out gradients for the rank that runs `train_dspark`, until it has done."""
    with computing_on(device, threads):
        Gradients.follow(Dataset(shards, checkpoint, seed), device, ranks)


class _Run:
    """Decides when to step, measure, save and stop."""

    def __init__(
        self,
        learner: Learner,
        dev: DataSampler,
        began: float,
        config: TrainingConfig,
        store: CheckpointStore | None,
    ) -> None:
        self._learner, self._state, self._dev, self._store = learner, learner.state, dev, store
        self._origin = began - self._state.seconds
        self._limit, self._steps = config.seconds, config.steps
        self._saved_at, self._saved_steps = self._now(), self._state.steps
        # The end needs time for a step, a measurement and the export, which costs less than setting up did.
        self._reserve = 0.5 * (time.monotonic() - began) + 2 * EVALUATION_SHARE * config.seconds
        self._slowest_step = 0.0

    def train(self, on_progress: OnProgress) -> None:
        # Nested, since torchrun answers the loss of one rank by interrupting the others as they save.
        try:
            try:
                self._take_steps(on_progress)
            except PeerError:
                self._save()
                raise
        except KeyboardInterrupt:
            self._save()
            raise

    def _take_steps(self, on_progress: OnProgress) -> None:
        state, save_seconds = self._state, self._store.save_seconds if self._store else math.inf
        while (done := self._fraction()) < 1:
            before = self._now()
            self._learner.step(min(1, (state.steps + 1) / WARM_UP_STEPS) * min(1, (1 - done) / DECAY_SHARE))
            self._slowest_step = max(0.98 * self._slowest_step, self._now() - before)
            if done * CURVE_INTERVALS >= len(state.curve):
                self._measure()
            if self._now() - self._saved_at > save_seconds and self._fraction() < 0.98:
                self._save()
            detail = f"step {state.steps}, {state.curve[-1].dev_accepted_length:.2f} tokens per round"
            on_progress(Progress("train", min(1.0, self._fraction()), detail))
        if state.losses:
            self._measure()
        self._save()

    def _save(self) -> None:
        # Without a step, attempts that always fail would seem to advance, and use up the time.
        if self._store and self._state.steps > self._saved_steps:
            self._state.seconds = self._now()
            self._store.write(encode_state(self._state, self._learner.tensors()))
        self._saved_at, self._saved_steps = self._now(), self._state.steps

    def _now(self) -> float:
        return time.monotonic() - self._origin

    def _fraction(self) -> float:
        if self._steps is not None:
            return self._state.steps / self._steps if self._steps else 1.0
        usable = self._limit - self._reserve - 4 * self._slowest_step
        return self._now() / usable if usable > 0 else 1.0

    def _measure(self) -> None:
        state, learner = self._state, self._learner
        spans = map(self._dev.span, range(state.dev_spans)) if state.curve else self._affordable_spans()
        length = accepted_length(learner.network, learner.batcher, spans)
        state.curve.append(CurvePoint(self._now(), state.steps, statistics.fmean(state.losses), length))
        state.losses = []

    def _affordable_spans(self) -> Iterator[ReplySpan]:
        """The first measurement settles how many spans every later one takes."""
        until = self._now() + (EVALUATION_SHARE * self._limit if self._steps is None else 0)
        for turn in range(len(self._dev)):
            if turn >= _FEWEST_DEV_SPANS and self._now() >= until:
                return
            self._state.dev_spans = turn + 1
            yield self._dev.span(turn)


def _check(checkpoint: Checkpoint, config: TrainingConfig, threads: int, batches: int) -> None:
    seconds, seed, steps, start = config.seconds, config.seed, config.steps, config.start
    rules = {
        f"the training time must be above 0 seconds, not {seconds}": steps is not None
        or 0 < seconds < math.inf,
        f"steps must be at least 0, not {steps}": steps is None or steps >= 0,
        f"batches must be at least 1, not {batches}": batches >= 1,
        f"threads must be at least 1, not {threads}": threads >= 1,
        f"the seed must be from 0 to 2**64 - 1, not {seed}": 0 <= seed < 2**64,
    }
    for rule, holds in rules.items():
        if not holds:
            raise OptionError(rule)
    fit = checkpoint.fit
    if start and (start.config.hidden, start.config.vocab) != (fit.hidden, fit.vocab):
        raise TrainingError(
            f"the starting drafter is for a model with hidden {start.config.hidden} and vocab "
            f"{start.config.vocab}, not {fit.hidden} and {fit.vocab}"
        )


_present: ContextVar[Ranks | None] = ContextVar("ranks", default=None)


@contextmanager
def launched_ranks() -> Iterator[Ranks]:
    """Enter before anything that can fail, or the other ranks would wait for this one to join."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
        yield Ranks()
        return
    if os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]:
        prefer_loopback()
    store, rank, size = next(dist.rendezvous("env://", timeout=PATIENCE))  # type: ignore[attr-defined]
    # The store is torchrun's, and still holds the keys of the ranks that it has restarted.
    attempt = dist.PrefixStore(f"attempt {os.environ['TORCHELASTIC_RESTART_COUNT']}", store)  # type: ignore[attr-defined]
    with joined(attempt, rank, size, apart=os.environ["GROUP_RANK"] != "0") as ranks:
        token = _present.set(ranks)
        try:
            yield ranks
        finally:
            _present.reset(token)


def present_ranks() -> Ranks:
    """Outside `launched_ranks` a process trains alone, so a script may do so on one of its own ranks."""
    return _present.get() or Ranks()


def own_share(threads: int | None) -> tuple[torch.device, int]:
    """This process's device and threads, among those of its machine."""
    cores = open_backend(threads).threads
    if present_ranks().size == 1:
        return choose_device(), cores
    place, neighbours = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    return choose_device(place), threads or max(1, cores // neighbours)


def assist(shards: Path, model: str | None, *, seed: int, threads: int | None) -> None:
    """What the other ranks do while the leader runs `leadout.train`."""
    device, threads = own_share(threads)
    opened = open_shards(shards)
    checkpoint = open_checkpoint(model or opened.target.source)
    follow(opened, checkpoint, present_ranks(), threads=threads, seed=seed, device=device)
