"""The process that trains one round. Its arguments are ROUND CAPTURE MODEL THREADS.

It is stopped whenever a request arrives, so it counts its work in steps and never by the clock.
"""

import math
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from leadout.bundles import read_bundle, write_bundle
from leadout.captures import ShardSet, assemble, open_shards
from leadout.captures.listing import served_texts
from leadout.decoding.protocols import Floats
from leadout.drafters.dspark_weights import DSparkWeights
from leadout.drafters.history import HISTORY_FILE, History, Reply, stored_counts
from leadout.drafters.recurrent import MIXTURE_FILES, RECURRENT_FILE
from leadout.errors import BundleError, LeadoutError
from leadout.files import remove_drafts
from leadout.progress import Progress
from leadout.server.releases.rounds import LAST_PART, RoundPlan, TrainingRound
from leadout.training.checkpoints import CheckpointFile, TrainingConfig
from leadout.training.dataset import count_tokens
from leadout.training.mixture import best_mixture
from leadout.training.sizing import MOST_DRAFT_TOKENS
from leadout.training.trainer import Compute, train_dspark
from leadout.weights.buffers import WeightBuffer
from leadout.weights.checkpoint import Checkpoint, open_checkpoint

_COMMON = 0.5
"""The expected count from which a token deserves a row."""
_NEIGHBOURS = 8


def with_common_tokens(weights: DSparkWeights, counts: Floats, embedding: WeightBuffer) -> DSparkWeights:
    """Known tokens keep their rows, unless the vocabulary is full and they are the rarest.

    A new token starts as the mean of the known ones nearest to it in the target's embedding.
    """
    config, known = weights.config, weights.draft_token_ids
    merit = counts.astype(np.float64)
    merit[known] += _COMMON
    if (merit[np.setdiff1d(np.arange(config.vocab), known)] <= _COMMON).all():
        return weights
    wanted = 32 * math.ceil((merit >= _COMMON).sum() / 32)
    size = max(len(known), min(wanted, MOST_DRAFT_TOKENS, config.vocab))
    ids = np.sort(np.argsort(-merit, kind="stable")[:size])
    new = ~np.isin(ids, known)
    likeness = _directions(embedding, ids[new]) @ _directions(embedding, known).T
    neighbours = np.argsort(-likeness, axis=1)[:, :_NEIGHBOURS]

    tensors = {**weights.tensors, "d2t": ids - np.arange(size)}
    for name in _by_draft_token(weights) - {"d2t"}:
        old = weights.tensors[name]
        tensors[name] = old[np.minimum(np.searchsorted(known, ids), len(known) - 1)]
        tensors[name][new] = old[neighbours].mean(1)
    return replace(weights, config=config.model_copy(update={"draft_vocab": size}), tensors=tensors)


def _by_draft_token(weights: DSparkWeights) -> set[str]:
    """The tensors that have a row for each token of the draft vocabulary."""
    empty = weights.config.model_copy(update={"draft_vocab": 0})
    return {name for name, shape in empty.tensor_shapes().items() if not shape[0]}


def _directions(embedding: WeightBuffer, ids: NDArray[np.int64]) -> Floats:
    rows = embedding.rows(ids)
    directions: Floats = rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12)
    return directions


_DEV_FRACTION = 0.1
_TOKENS_PER_STEP = 256
_MOST_WARM_STEPS = 1000
"""Or a trainer that falls behind the traffic would take ever longer rounds."""
_STEPS_PER_REPORT = 20


def train_round(work: TrainingRound, capture: Path, checkpoint: Checkpoint, threads: int) -> None:
    """Goes on from whatever an interrupted run left in the round's folder."""
    plan = work.plan()
    earlier, shards = _starting_files(plan), _shards(work, plan, capture)
    sequences, start = shards.split("train"), None
    if earlier:
        counts = count_tokens(sequences, checkpoint.fit.vocab).numpy()
        start = with_common_tokens(
            DSparkWeights.from_files(earlier), counts, checkpoint.tensors["embed_tokens.weight"]
        )
    tokens = sum(len(sequence.tokens) - sequence.gen_start for sequence in sequences)
    steps = math.ceil(plan.passes * tokens / _TOKENS_PER_STEP)
    steps = min(steps, _MOST_WARM_STEPS) if start else steps

    def report(progress: Progress) -> None:
        if progress.stage == "train" and round(progress.fraction * steps) % _STEPS_PER_REPORT == 1:
            print(f"{progress.fraction:.0%} of {steps:,} steps", flush=True)

    trained = train_dspark(
        shards,
        checkpoint,
        TrainingConfig(math.inf, steps=steps, start=start),
        Compute(threads),
        store=CheckpointFile(work.trainer_state),
        on_progress=report,
    )
    # The server lays its tenants' own replies over this history, so none of them goes into the bundle.
    files = _inherited(earlier, checkpoint.fit.vocab) | trained.weights.to_files()
    rivals = [files[RECURRENT_FILE]] if RECURRENT_FILE in files else []

    def history() -> History:
        return _history(files, served_texts(capture, range(plan.first_part)), shards, checkpoint)

    if mixture := best_mixture(shards, history, trained.weights, rivals, checkpoint):
        files = {name: content for name, content in files.items() if name not in MIXTURE_FILES} | mixture
    print(f"{steps:,} steps on {tokens:,} tokens, {'warm' if start else 'from scratch'}", flush=True)
    metadata = {"training_steps": steps, "round": work.number, LAST_PART: plan.last_part}
    write_bundle(work.drafter, files, shards.target, {key: str(value) for key, value in metadata.items()})


def _inherited(earlier: Mapping[str, bytes], vocab: int) -> dict[str, bytes]:
    """A history of version 1 holds whole replies, so it is not passed on."""
    files = {name: earlier[name] for name in (HISTORY_FILE, *MIXTURE_FILES) if name in earlier}
    if HISTORY_FILE in files and not stored_counts(files[HISTORY_FILE], vocab):
        del files[HISTORY_FILE]
    return files


def _starting_files(plan: RoundPlan) -> Mapping[str, bytes]:
    if not plan.start:
        return {}
    bundle = read_bundle(plan.start.folder)
    if plan.start.id not in (None, bundle.id):
        raise BundleError(f"the bundle {bundle.path} has changed since the server checked it")
    return bundle.files


def _shards(work: TrainingRound, plan: RoundPlan, capture: Path) -> ShardSet:
    if work.shards.exists():
        return open_shards(work.shards)
    remove_drafts(work.shards)
    parts = range(plan.first_part, plan.last_part + 1)
    return assemble(
        capture, work.shards, quarantine_named_errors=True, dev_fraction=_DEV_FRACTION, parts=parts
    )


def _history(
    files: Mapping[str, bytes], older: Iterator[Reply], shards: ShardSet, checkpoint: Checkpoint
) -> History:
    """Like the server's, but for the dev split. With one round's replies, the scorer would underrate it."""
    stored = files.get(HISTORY_FILE)
    history = History.from_bytes(stored, checkpoint.fit.vocab) if stored else History()
    for reply in older:
        history.add(*reply)
    for sequence in shards.split("train"):
        history.add(sequence.tokens, sequence.gen_start)
    return history


def _end_with_the_server() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(folder: str, capture: str, model: str, threads: str) -> None:
    os.nice(19)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The trainer saves on an interrupt.
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    torch.set_num_threads(int(threads))
    try:
        train_round(TrainingRound(Path(folder)), Path(capture), open_checkpoint(model), int(threads))
    except LeadoutError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
