"""Chooses a bundle's network and fits its scorer, on sequences that neither it nor history has seen."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from leadout.captures import CapturedSequence, ShardSet
from leadout.decoding.protocols import ROOT, Floats, select_taps
from leadout.drafters.dspark import DSpark
from leadout.drafters.dspark_weights import DSparkWeights
from leadout.drafters.history import History, Tokens
from leadout.drafters.mixture import Network
from leadout.drafters.recurrent import RECURRENT_FILE, RecurrentNetwork, RecurrentWeights
from leadout.drafters.scorer import FEATURES, SCORER_FILE, Scorer
from leadout.kernels import _drafting, open_backend
from leadout.weights.checkpoint import Checkpoint

UNITS = 48
MIN_EXAMPLES = 1300
"""With fewer, a fitted scorer does worse than the plain pool."""
MAX_EXAMPLES = 80_000
_PLACES = _drafting.HEAD_CANDIDATES + _drafting.HISTORY_CANDIDATES
_BATCH = 256
_EPOCHS = 12
_MAX_STEPS = 2000
_NO_FLOORS = np.zeros(1, np.float32)

_Replies = Iterable[tuple[CapturedSequence, Floats]]
"""Each with the taps that the network reads."""


def best_mixture(
    shards: ShardSet,
    new_history: Callable[[], History],
    dspark: DSparkWeights,
    recurrent: Sequence[bytes],
    checkpoint: Checkpoint,
    *,
    seconds: float = math.inf,
    threads: int | None = 1,
    seed: int = 0,
) -> dict[str, bytes] | None:
    """The files of the network that adds most to history: its scorer, and itself if it is a `recurrent` one.

    None if there are too few examples to tell.
    """
    cpu, config, table = open_backend(threads), dspark.config, checkpoint.tensors["embed_tokens.weight"]

    def embed(tokens: Sequence[int]) -> Floats:
        return table.rows(np.array(tokens))

    rivals: list[tuple[Network, dict[str, bytes]]] = [(DSpark(dspark, cpu, embed), {})]
    for content in recurrent:
        weights = RecurrentWeights.from_bytes(content, config)
        rivals.append(
            (RecurrentNetwork(weights, config, cpu, embed, least_reach=0), {RECURRENT_FILE: content})
        )
    fitted = []
    for network, files in rivals:
        replies = (
            (one, select_taps(one.taps(), shards.tap_layers, config.tap_layers))
            for one in shards.split("dev")
        )
        if found := fit_scorer(replies, new_history(), network, seconds=seconds / len(rivals), seed=seed):
            fitted.append((found.hits, files | {SCORER_FILE: found.scorer.to_bytes()}))
    if not fitted:
        return None
    shared = min(len(hits) for hits, _ in fitted)  # In the same time, a faster network gets further.
    return max(fitted, key=lambda one: sum(one[0][:shared]))[1]


class Fitted(NamedTuple):
    scorer: Scorer
    hits: list[bool]
    """For each position, whether its first choice at the root is right."""


def fit_scorer(
    replies: _Replies,
    history: History,
    network: Network,
    *,
    seconds: float,
    seed: int = 0,
) -> Fitted | None:
    """Gather examples for `seconds`, or until there are enough, and fit. None if there are too few.

    `history` learns the target's predictions from each sequence after its turn, as it would while serving.
    """
    deadline = time.monotonic() + seconds
    features = np.zeros((MAX_EXAMPLES, _PLACES, FEATURES), np.float32)
    counts: list[int] = []
    labels: list[int] = []
    roots: list[int] = []
    for candidates, evidence, answer, depth in _examples(replies, history, network):
        if (tokens := candidates.tolist()) and np.isfinite(evidence).all():
            roots += [len(labels)] * (not depth)
            features[len(labels), : len(tokens)] = evidence
            counts.append(len(tokens))
            labels.append(tokens.index(answer) if answer in tokens else _PLACES)
        if len(labels) == MAX_EXAMPLES or (len(labels) >= MIN_EXAMPLES and time.monotonic() > deadline):
            break
    if len(labels) < MIN_EXAMPLES:
        return None
    scorer = _fit(features[: len(labels)], counts, labels, seed)

    def first_choice(index: int) -> int:
        hidden = features[index, : counts[index]] @ scorer.hidden + scorer.bias
        return int((hidden.clip(0) @ scorer.out).argmax())

    return Fitted(scorer, [first_choice(index) == labels[index] for index in roots])


def _examples(
    replies: _Replies, history: History, network: Network
) -> Iterator[tuple[Tokens, Floats, int, int]]:
    """What the drafter would see along the true text, with the target's likeliest token and the depth."""
    depths, tables = network.depth, (history.counts, history.predictions)
    first, nothing = np.zeros(1, np.int32), np.full((1, _drafting.HISTORY_CANDIDATES), -1, np.int32)
    for sequence, taps in replies:
        tokens, start = sequence.tokens.tolist(), sequence.gen_start
        top_ids, top = np.array(sequence.top_ids, np.int32), np.exp(sequence.top_logprobs, dtype=np.float32)
        state = _drafting.DraftState(
            np.array(tokens[: start + 1], np.int32), 0.0, 0, history.predictions, [0]
        )
        context, read = network.open(), sequence.first_row
        context.seek(read)
        for anchor in range(start, len(tokens) - 1):
            context.extend(taps[read - sequence.first_row : anchor - sequence.first_row])
            read, forecast = anchor, network.forecast([context], [state])
            # Every position is seen from the root, and from one deeper node.
            deepest = (1 + anchor % max(depths - 1, 1)) % depths
            for depth, position in enumerate(range(anchor + 1, min(anchor + 2 + deepest, len(tokens)))):
                if depth in (0, deepest):
                    described = _drafting.mixture_features(
                        *tables, state, tokens[anchor + 1 : position], forecast
                    )
                    yield *described, int(top_ids[position - start, 0]), depth
                else:  # A recurrent network has to pass through the nodes between.
                    forecast(
                        depth, first, first, np.array(tokens[position - 1 : position], np.int32), nothing
                    )
            _drafting.grow(*tables, [state], [], _NO_FLOORS)  # So that history's own scorer learns too.
            row = slice(anchor + 1 - start, anchor + 2 - start)
            state.observe([tokens[anchor]], [ROOT], top_ids[row], top[row])
            state.advance([tokens[anchor + 1]])
        state.teach(history.predictions, 1.0)


def _fit(features: Floats, counts: list[int], labels: list[int], seed: int) -> Scorer:
    inputs, answers = torch.from_numpy(features), torch.tensor(labels)
    present = torch.arange(_PLACES) < torch.tensor(counts)[:, None]
    mean, spread = inputs[present].mean(0), inputs[present].std(0).clamp_min(0.05)
    generator = torch.Generator().manual_seed(seed)
    hidden = (torch.randn(FEATURES, UNITS, generator=generator) / FEATURES**0.5).requires_grad_()
    bias, out = torch.zeros(UNITS, requires_grad=True), torch.zeros(UNITS, requires_grad=True)
    optimizer = torch.optim.AdamW([hidden, bias, out], lr=0.02, weight_decay=0.02)
    steps = min(_MAX_STEPS, _EPOCHS * len(labels) // _BATCH)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / steps)
        batch = torch.randint(len(labels), (_BATCH,), generator=generator)
        odds = ((inputs[batch] - mean) / spread @ hidden + bias).relu() @ out
        # The last place, with log-odds of zero, is "none of them".
        odds = functional.pad(odds.masked_fill(~present[batch], -torch.inf), (0, 1))
        optimizer.zero_grad()
        torch.autograd.backward(functional.cross_entropy(odds, answers[batch]))
        optimizer.step()
    with torch.no_grad():
        folded = hidden / spread[:, None]
        return Scorer(folded.numpy(), (bias - mean @ folded).numpy(), out.detach().numpy())
