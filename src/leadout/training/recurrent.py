"""Trains the recurrent network of drafters/recurrent.py on the CPU, from examples held in memory."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, pad, rms_norm, silu

from leadout.captures import CapturedSequence
from leadout.drafters.recurrence import PHRASE
from leadout.drafters.recurrent import EPSILON, RecurrentWeights
from leadout.progress import OnProgress, Progress, silent
from leadout.training.batches import RecurringPhrases
from leadout.training.dataset import count_tokens, counted_sample
from leadout.training.devices import CPU, computing_on, fastest_dtype, flops_per_second, project
from leadout.training.initial import draft_vocabulary, gaussian, principal_head
from leadout.training.mixture import MIN_EXAMPLES
from leadout.training.objective import LOWEST_TEMPERATURE
from leadout.training.optimizer import principal_directions
from leadout.training.sizing import MOST_DRAFT_TOKENS, recurrent_width
from leadout.weights.checkpoint import Checkpoint

FEWEST_TOKENS = 20_000
MOST_TOKENS = 600_000
"""At 2 KiB each."""
PASSES = 3.0
_TAPS, _LAYERS = 2, 2
_TAP_FEATURES, _TOKEN_FEATURES, _TEACHER_TOKENS = 1024, 512, 8
_SAMPLED_ROWS, _ROWS_PER_SEQUENCE = 6000, 32
_BATCH_ROWS = (1024, 512, 256, 128)
"""By depth. A deeper step goes on from the first so many of the rows before it."""
_RATE, _WARM_UP_STEPS, _DECAY_SHARE, _WEIGHT_DECAY = 0.003, 8, 0.8, 0.1
_MOST_SHARE, _READING_SHARE = 0.7, 0.4
_SHARE_OF_PEAK = 0.3
"""Of the processor's arithmetic, with the time for reading counted in."""

_Replies = Iterator[tuple[CapturedSequence, Tensor]]
"""Each with the taps from which its tokens but the last were drawn."""


@dataclass(frozen=True)
class _Projection:
    """Onto the strongest directions, which are partly evened out so that all of them learn."""

    mean: Tensor
    scale: Tensor
    matrix: Tensor

    @classmethod
    def fit(cls, rows: Tensor, count: int, generator: torch.Generator) -> Self:
        mean, scale = rows.mean(0), 1 / rows.std(0).clamp(min=1e-4)
        rows = (rows - mean) * scale
        directions, strengths = principal_directions(rows, count, generator)
        gains = (strengths.square() + 0.05) ** -0.35
        return cls(mean, scale, (directions * gains / (strengths * gains).square().mean().sqrt()).T)

    def __call__(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return linear((rows - self.mean).mul_(self.scale).to(dtype), self.matrix.to(dtype))


class _Examples(NamedTuple):
    """A row for each generated token that has a successor. A reply's rows follow one another."""

    features: Tensor
    """Of the taps from which the token was drawn."""
    tokens: Tensor
    classes: Tensor
    """The head's rows for the target's likeliest successors, or -1 for those that may not be learnt."""
    probabilities: Tensor
    remaining: Tensor
    """How many more rows its reply has."""


def share_of(
    seconds: float,
    train: Sequence[CapturedSequence],
    dev: Sequence[CapturedSequence],
    checkpoint: Checkpoint,
    threads: int,
) -> float:
    """How much of the training's time it gets. 0 without enough data to train it, or to judge it."""
    sample = counted_sample(train)
    # On traffic that recurs, and so needed no synthetic replies, DSpark makes better use of the time.
    if not any(one.synthetic for one in sample):
        return 0.0
    tokens = sum(len(one.top_ids) for one in sample) * len(train) / len(sample)
    if tokens < FEWEST_TOKENS or sum(len(one.top_ids) for one in counted_sample(dev)) < MIN_EXAMPLES / 2:
        return 0.0
    width = recurrent_width(checkpoint.architecture)
    weights = width * (MOST_DRAFT_TOKENS + _TOKEN_FEATURES + (6 * _LAYERS + 2) * width)
    flops = 6 * weights * sum(_BATCH_ROWS) / _BATCH_ROWS[0] * PASSES * min(tokens, MOST_TOKENS)
    with computing_on(CPU, threads):
        needed = flops / (_SHARE_OF_PEAK * flops_per_second(CPU))
    return min(needed, _MOST_SHARE * seconds)


def train_recurrent(
    sequences: Sequence[CapturedSequence],
    checkpoint: Checkpoint,
    columns: Sequence[int],
    *,
    seconds: float,
    seed: int = 0,
    on_progress: OnProgress = silent,
) -> RecurrentWeights | None:
    """For `PASSES` over the data, or as many as the time allows. None if the weights end up not finite.

    `columns` are those of the sequences' taps that the bundle reads.
    """
    began, generator = time.monotonic(), torch.Generator().manual_seed(seed)
    shuffled = np.random.default_rng(seed).permutation(len(sequences)).tolist()

    def replies() -> _Replies:
        for one in map(sequences.__getitem__, shuffled):
            taps = one.taps()[one.gen_start - 1 - one.first_row : -2, columns[-_TAPS:]]
            yield one, _norm(torch.from_numpy(taps)).flatten(1)

    counts = count_tokens(sequences, checkpoint.architecture.vocab)
    network = _Network(checkpoint, counts, _sample_taps(replies(), generator), generator)
    recurring = RecurringPhrases(counted_sample(sequences), PHRASE)
    examples = _read(replies(), recurring, network, until=began + _READING_SHARE * seconds)
    optimizer = torch.optim.AdamW(network.groups(), betas=(0.9, 0.98), fused=True)
    steps = math.ceil(PASSES * len(examples.tokens) / _BATCH_ROWS[0])
    started, left = time.monotonic(), max(began + seconds - time.monotonic(), 1e-9)
    for step, rows in enumerate(_batches(len(examples.tokens), generator)):
        if (done := max(step / steps, (time.monotonic() - started) / left)) >= 1:
            break
        for group in optimizer.param_groups:
            group["lr"] = _RATE * min(1, (step + 1) / _WARM_UP_STEPS, (1 - done) / _DECAY_SHARE)
        optimizer.zero_grad()
        torch.autograd.backward(network.loss(examples, rows))
        optimizer.step()
        on_progress(Progress("recurrent", done, f"step {step + 1}"))
    on_progress(Progress("recurrent", 1.0))
    weights = network.export()
    return weights if all(np.isfinite(tensor).all() for tensor in weights.tensors.values()) else None


class _Network:
    def __init__(
        self, checkpoint: Checkpoint, counts: Tensor, taps: Tensor, generator: torch.Generator
    ) -> None:
        self.dtype, self._hidden = fastest_dtype(CPU), checkpoint.architecture.hidden
        self._embedding = checkpoint.tensors["embed_tokens.weight"]
        self.token_ids = draft_vocabulary(counts)
        self.classes = torch.full(counts.shape, len(self.token_ids))
        self.classes[self.token_ids] = torch.arange(len(self.token_ids))
        self.taps = _Projection.fit(taps, _TAP_FEATURES, generator)
        self._words = _Projection.fit(self._embed(self.token_ids), _TOKEN_FEATURES, generator)
        self._table = torch.empty(0)

        width = recurrent_width(checkpoint.architecture)
        head = principal_head(checkpoint, self.token_ids, width, generator)
        odds = torch.cat([counts[self.token_ids] + 1, counts.sum()[None] / 4 + 1]).log()
        parameters = {
            "fc": 0.7 * gaussian(width, len(self.taps.matrix), generator),
            "embedding": 0.7 * gaussian(width, len(self._words.matrix), generator),
            "carry": 0.7 * torch.eye(width),
            "out": gaussian(head.shape[1], width, generator),
            "head": torch.cat([head, torch.zeros_like(head[:1])]),
            "head_bias": odds - odds.mean(),
        }
        for layer in range(_LAYERS):
            parameters[f"up{layer}"] = gaussian(4 * width, width, generator)
            parameters[f"down{layer}"] = 0.3 * gaussian(width, 2 * width, generator)
        self._parameters = {name: one.contiguous().requires_grad_() for name, one in parameters.items()}

    def groups(self) -> list[dict[str, object]]:
        """The head starts from the target's, so it does not decay."""
        named = self._parameters.items()
        return [
            {"params": [one for name, one in named if name.startswith("head") == kept], "weight_decay": decay}
            for kept, decay in ((True, 0.0), (False, _WEIGHT_DECAY))
        ]

    def index_tokens(self, tokens: Tensor) -> Tensor:
        """Their rows in a table of token features, which holds only those that occur."""
        occurring, rows = map(torch.from_numpy, np.unique(tokens.numpy(), return_inverse=True))
        self._table = torch.cat(
            [self._words(self._embed(part), self.dtype) for part in torch.split(occurring, 4096)]
        )
        return rows

    def loss(self, examples: _Examples, rows: Tensor) -> Tensor:
        weights = {name: one.to(self.dtype) for name, one in self._parameters.items()}
        states, outputs, targets = linear(examples.features[rows].to(self.dtype), weights["fc"]), [], []
        for depth, count in enumerate(_BATCH_ROWS):
            rows, states = rows[:count], states[:count]
            # Past the end of its reply a row repeats the last token, and counts for nothing.
            places = rows + examples.remaining[rows].clamp(max=depth)
            targets.append(torch.stack([places, examples.remaining[rows] >= depth]))
            hidden = (states + linear(self._table[examples.tokens[places]], weights["embedding"])).float()
            for layer in range(_LAYERS):
                gate, values = linear(_norm(hidden).to(self.dtype), weights[f"up{layer}"]).chunk(2, -1)
                hidden = hidden + linear(silu(gate) * values, weights[f"down{layer}"])
            outputs.append(_norm(hidden).to(self.dtype))
            states = linear(outputs[-1], weights["carry"])
        places, inside = torch.cat(targets, 1)
        logits = project(linear(torch.cat(outputs), weights["out"]), weights["head"], self.dtype)
        losses = coarse_entropy(
            logits.add_(self._parameters["head_bias"]),
            examples.classes[places],
            examples.probabilities[places],
        )
        return torch.mean(losses * inside)

    @torch.no_grad()
    def export(self) -> RecurrentWeights:
        """With the projections folded in."""
        own = self._parameters
        embedding = own["embedding"] @ self._words.matrix * self._words.scale
        tensors = {
            "mean": self.taps.mean.view(-1, self._hidden),
            "scale": self.taps.scale.view(-1, self._hidden),
            "fc": own["fc"] @ self.taps.matrix,
            "embedding": embedding,
            "bias": -embedding @ self._words.mean,
            **{name: torch.stack([own[f"{name}{i}"] for i in range(_LAYERS)]) for name in ("up", "down")},
            "carry": own["carry"],
            "head": own["head"] @ own["out"],
            "head_bias": own["head_bias"],
        }
        arrays = {name: tensor.detach().contiguous().numpy() for name, tensor in tensors.items()}
        return RecurrentWeights(self.token_ids.numpy().astype(np.int32), arrays)

    def _embed(self, tokens: Tensor) -> Tensor:
        return torch.from_numpy(self._embedding.rows(tokens.numpy()))


def coarse_entropy(logits: Tensor, classes: Tensor, probabilities: Tensor) -> Tensor:
    """Cross-entropy, where the tokens of class -1 count only as "none of those named".

    So the network learns how often the unusual comes, but never what it was. The last class may repeat.
    """
    logprobs, other = logits.log_softmax(-1), logits.shape[1] - 1
    listed = logprobs.gather(-1, pad(classes.clamp(min=0), (0, 1), value=other))
    named = (listed[:, :-1].exp() * ((classes >= 0) & (classes != other))).sum(-1, keepdim=True)
    unnamed = (1 - named - listed[:, -1:].exp()).clamp(min=1e-4).log()
    return -(probabilities * torch.where(classes >= 0, listed[:, :-1], unnamed)).sum(-1)


def _read(replies: _Replies, recurring: RecurringPhrases, network: _Network, until: float) -> _Examples:
    # Its pages cost nothing until they are written, and joining pieces would need the memory twice.
    features = torch.empty(MOST_TOKENS, len(network.taps.matrix), dtype=torch.bfloat16)
    parts, count, likeliest = [], 0, np.s_[1:, :_TEACHER_TOKENS]
    other = len(network.token_ids)
    for sequence, all_taps in replies:
        taps = all_taps[: MOST_TOKENS - count]
        logprobs = torch.tensor(sequence.top_logprobs[likeliest][: len(taps)])
        classes = network.classes[torch.tensor(sequence.top_ids[likeliest][: len(taps)])]
        learnable = torch.tensor(recurring.mask(sequence)[likeliest][: len(taps)]) | (classes == other)
        teacher = (logprobs / max(sequence.temperature, LOWEST_TEMPERATURE)).softmax(1)
        if (taps.sum() + teacher.sum()).isfinite():
            features[count : count + len(taps)] = network.taps(taps, network.dtype)
            tokens = torch.tensor(sequence.tokens[sequence.gen_start :][: len(taps)])
            parts.append((tokens, classes.where(learnable, -1), teacher, torch.arange(len(taps)).flip(0)))
            count += len(taps)
        if count == MOST_TOKENS or (count and time.monotonic() > until):
            break
    tokens, classes, teacher, remaining = map(torch.cat, zip(*parts, strict=True))
    return _Examples(features[:count], network.index_tokens(tokens), classes, teacher, remaining)


def _sample_taps(replies: _Replies, generator: torch.Generator) -> Tensor:
    samples, count = [], 0
    for _, taps in replies:
        chosen = taps[torch.randperm(len(taps), generator=generator)[:_ROWS_PER_SEQUENCE]]
        samples.append(chosen[chosen.sum(1).isfinite()])
        if (count := count + len(samples[-1])) >= _SAMPLED_ROWS:
            break
    return torch.cat(samples)


def _batches(count: int, generator: torch.Generator) -> Iterator[Tensor]:
    """All of one size, since products in bfloat16 are compiled for each shape."""
    size = min(count, _BATCH_ROWS[0])
    while True:
        yield from torch.split(torch.randperm(count, generator=generator)[: count - count % size], size)


def _norm(rows: Tensor) -> Tensor:
    return rms_norm(rows, rows.shape[-1:], eps=EPSILON)
