"""From shards to a bundle: the network, the history, and the scorer that mixes them.

Whatever needs torch is imported only once training begins.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from leadout.bundles import read_bundle, write_bundle
from leadout.captures import CapturedSequence, ShardSet, open_shards
from leadout.cluster.connection import Cluster, connected
from leadout.drafters.dspark_weights import DSparkWeights
from leadout.drafters.history import (
    HISTORY_FILE,
    MAX_STORED_TOKENS,
    History,
    Reply,
    pack_counts,
    stored_counts,
)
from leadout.drafters.recurrence import NgramCounts, added, merged, recurring_ngrams
from leadout.drafters.recurrent import MIXTURE_FILES, RECURRENT_FILE
from leadout.errors import OptionError
from leadout.files import remove_drafts, require_vacant, writing
from leadout.kernels import open_backend
from leadout.pipeline.requests import as_seconds
from leadout.progress import OnProgress, Progress, silent
from leadout.training.checkpoints import (
    CheckpointFile,
    CheckpointInMemory,
    CheckpointStore,
    CurvePoint,
    Trained,
    TrainingConfig,
)
from leadout.weights.checkpoint import Checkpoint, open_checkpoint

_MIXTURE_SHARE = 0.05
_MIXTURE_SECONDS = 25.0


def train(
    shards: str | Path,
    out: str | Path,
    *,
    model: str | Path | None = None,
    minutes: float = 10.0,
    start: str | Path | None = None,
    seed: int = 0,
    threads: int | None = None,
    ray: str | None = None,
    workers: int | None = None,
    on_progress: OnProgress = silent,
) -> tuple[CurvePoint, ...]:
    """Write a bundle, going on from the bundle `start` if given, and return the learning curve.

    `model` defaults to the one that the shards were captured from. With `ray`, that cluster's
    `workers` train together.
    """
    seconds = as_seconds(minutes)
    require_vacant(Path(out))
    plan = TrainingPlan(seconds, threads, Cluster.of(ray, workers), seed, Path(start) if start else None)
    if plan.start:
        read_bundle(plan.start)  # Before the model, which may have to be downloaded.
    opened = open_shards(shards)
    checkpoint = open_checkpoint(model or opened.target.source)
    return train_bundle(checkpoint, opened, Path(out), plan, on_progress).curve


@dataclass(frozen=True)
class TrainingPlan:
    seconds: float
    threads: int | None = None
    cluster: Cluster | None = None
    seed: int = 0
    start: Path | None = None
    """A bundle to go on from."""
    state_path: Path | None = None
    """An interrupted run goes on from it, and it stays. None is a temporary one beside the bundle."""
    steps: int | None = None
    """The network takes so many, whatever the time, which makes it the same on a busy machine."""


def train_bundle(
    checkpoint: Checkpoint, shards: ShardSet, out: Path, plan: TrainingPlan, on_progress: OnProgress = silent
) -> Trained:
    """Of the target, only the embedding and the head are loaded."""
    from leadout.training import recurrent
    from leadout.training.devices import CPU, computing_on
    from leadout.training.mixture import best_mixture

    require_vacant(out)
    threads = open_backend(plan.threads).threads
    inherited, first_weights, earlier_mixture = {}, None, {}
    if plan.start:
        earlier = read_bundle(plan.start)
        earlier.require_fit(checkpoint.fit)
        first_weights = DSparkWeights.from_files(earlier.files)
        if HISTORY_FILE in earlier.files:
            inherited = stored_counts(earlier.files[HISTORY_FILE], checkpoint.fit.vocab)
        earlier_mixture = {name: earlier.files[name] for name in MIXTURE_FILES if name in earlier.files}

    train, dev = shards.split("train"), shards.split("dev")
    mixture_seconds = min(_MIXTURE_SHARE * plan.seconds, _MIXTURE_SECONDS)
    recurrent_seconds = (
        recurrent.share_of(plan.seconds, train, dev, checkpoint, threads) if plan.steps is None else 0
    )
    store = CheckpointFile(plan.state_path) if plan.state_path else _state_beside(out)
    settings = {
        "model weights": checkpoint.identity.weights_sha256[:16],
        "shards captured from weights": shards.target.weights_sha256[:16],
        "seed": str(plan.seed),
    }
    seconds = plan.seconds - mixture_seconds - recurrent_seconds
    config = TrainingConfig(seconds, plan.seed, plan.steps, first_weights, settings)
    trained = _train_network(checkpoint, shards, config, plan, store, on_progress)

    rivals = [earlier_mixture[RECURRENT_FILE]] if RECURRENT_FILE in earlier_mixture else []
    if recurrent_seconds:
        columns = [shards.tap_layers.index(layer) for layer in trained.weights.config.tap_layers]
        with computing_on(CPU, threads):
            weights = recurrent.train_recurrent(
                train, checkpoint, columns, seconds=recurrent_seconds, seed=plan.seed, on_progress=on_progress
            )
        rivals += [weights.to_bytes()] if weights else []

    on_progress(Progress("mix", 0.0))
    known = merged(inherited, _recurring(train))
    mixture = best_mixture(
        shards,
        partial(History.from_counts, known),
        trained.weights,
        rivals,
        checkpoint,
        seconds=0.6 * mixture_seconds,
        threads=threads,
        seed=plan.seed,
    )
    counts = merged(inherited, _recurring(train, dev))
    files = {**trained.weights.to_files(), HISTORY_FILE: pack_counts(counts), **(mixture or earlier_mixture)}
    write_bundle(out, files, checkpoint.identity, {"training_steps": str(trained.steps)})
    if isinstance(store, CheckpointFile) and not plan.state_path:
        remove_drafts(store.path)
        with writing(store.path):
            store.path.unlink(missing_ok=True)
    on_progress(Progress("mix", 1.0))
    return trained


def _recurring(*splits: Sequence[CapturedSequence]) -> dict[int, NgramCounts]:
    """Synthetic replies are counted apart, so that they help nothing of the traffic past the threshold."""
    real, synthetic = list[Reply](), list[Reply]()
    for sequence in _newest(*splits):
        (synthetic if sequence.synthetic else real).append((sequence.tokens, sequence.gen_start))
    return added(recurring_ngrams(real), recurring_ngrams(synthetic))


def _newest(*splits: Sequence[CapturedSequence]) -> Iterator[CapturedSequence]:
    """The same share of each split, since all of a large run's would not fit in memory."""
    sequences = sum(map(len, splits))
    for split in splits:
        room = MAX_STORED_TOKENS * len(split) // max(sequences, 1)
        for sequence in reversed(split):
            yield sequence
            if (room := room - (len(sequence.tokens) - sequence.gen_start)) <= 0:
                break


def _train_network(
    checkpoint: Checkpoint,
    shards: ShardSet,
    config: TrainingConfig,
    plan: TrainingPlan,
    store: CheckpointStore,
    on_progress: OnProgress,
) -> Trained:
    from leadout.training.dataset import require_same_model
    from leadout.training.devices import CPU, asked_device
    from leadout.training.trainer import Compute, own_share, present_ranks, train_dspark

    if plan.cluster:
        from leadout.cluster.training import train_on_ray

        if present_ranks().size > 1:
            raise OptionError("--ray starts its own workers, so it cannot run under torchrun")
        require_same_model(shards, checkpoint)
        with connected(plan.cluster.address):
            trained = train_on_ray(
                shards,
                checkpoint.source,
                config,
                own_cores=open_backend(plan.threads).threads,
                workers=plan.cluster.workers,
                use_gpus=asked_device() != CPU,
                store=store,
                on_progress=on_progress,
            )
        if trained:
            return trained
    device, threads = own_share(plan.threads)
    ranks = present_ranks()
    if ranks.size > 1 or device != CPU:
        on_progress(Progress("ranks", 1.0, f"{ranks.size}, the first on {device}"))
    return train_dspark(
        shards, checkpoint, config, Compute(threads, device, ranks), store=store, on_progress=on_progress
    )


def _state_beside(out: Path) -> CheckpointStore:
    path = Path(f"{out.resolve()}.unfinished")
    # It may be that only `out` itself can be written, as when it is a mounted volume.
    barred = path.parent.exists() and not os.access(path.parent, os.W_OK)
    return CheckpointInMemory() if barred else CheckpointFile(path)
