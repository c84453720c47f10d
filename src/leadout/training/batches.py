"""Captured sequences as tensors: a block for each anchor, with its context and its teacher."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from leadout.captures import CapturedSequence
from leadout.drafters.dspark_weights import DSparkConfig
from leadout.drafters.recurrence import Hashes, hash_rows, recurring_hashes
from leadout.errors import TrainingError
from leadout.weights.checkpoint import Checkpoint

_LIKELY = np.log(0.02)


class RecurringPhrases:
    """The phrases of one length whose last token the target found likely under several different prompts.

    They keep the network from learning by heart what only one or two prompts produced.
    """

    def __init__(self, sequences: Sequence[CapturedSequence], length: int) -> None:
        self._length = length
        prompts, phrases = [], []
        for sequence in (one for one in sequences if not one.synthetic):
            prompts.append(sequence.tokens[: sequence.gen_start])
            phrases.append(self._phrases(sequence)[sequence.top_logprobs > _LIKELY])
        # The largest hash ends the list, so that every search lands inside it.
        self._recurring = np.append(recurring_hashes(prompts, phrases), ~np.uint64(0))

    def mask(self, sequence: CapturedSequence) -> NDArray[np.bool_]:
        """Which of its `top_ids` may be learnt: those that end such a phrase, or all if it is synthetic."""
        if sequence.synthetic:
            return np.ones(sequence.top_ids.shape, np.bool_)
        phrases = self._phrases(sequence)
        found: NDArray[np.bool_] = self._recurring[np.searchsorted(self._recurring, phrases)] == phrases
        return found

    def _phrases(self, sequence: CapturedSequence) -> Hashes:
        padded = np.pad(sequence.tokens, (self._length - 1, 0))
        contexts = sliding_window_view(padded, self._length)[sequence.gen_start :, :-1]
        return hash_rows(sequence.top_ids[..., None], hash_rows(contexts)[:, None])


@dataclass(frozen=True)
class ReplySpan:
    """Some anchors of one sequence, which share its context rows."""

    sequence: CapturedSequence
    anchors: NDArray[np.int64]
    """Ascending positions."""


@dataclass(frozen=True)
class Excerpt:
    """What the network reads of a span."""

    taps: Tensor
    """[rows, taps * hidden] for consecutive positions that end before the last anchor."""
    tokens: Tensor
    """At those positions."""
    anchors: Tensor
    """Positions, counted from the first row of `taps`."""


@dataclass(frozen=True)
class Batch:
    """The blocks of several spans, one after the other."""

    excerpts: list[Excerpt]
    embeddings: Tensor
    """[anchors + 1, hidden]: the anchors', then the mask token's."""
    previous: Tensor
    """[anchors, block]: the token before the one that each slot predicts."""
    labels: Tensor
    """[anchors, block]: the committed token, or -1 past the end of the sequence."""
    top_ids: Tensor
    top_logprobs: Tensor
    """[anchors, block, 20]."""
    learnable: Tensor
    """[anchors, block, 20]: which of those the head may learn."""
    temperatures: Tensor
    """[anchors]."""

    def to(self, device: torch.device) -> "Batch":
        excerpts = [Excerpt(*(tensor.to(device) for tensor in vars(one).values())) for one in self.excerpts]
        rest = {name: tensor.to(device) for name, tensor in vars(self).items() if name != "excerpts"}
        return Batch(excerpts, **rest)


def all_anchors(sequence: CapturedSequence) -> NDArray[np.int64]:
    """Every generated token that has a successor."""
    return np.arange(sequence.gen_start, len(sequence.tokens) - 1, dtype=np.int64)


class Batcher:
    def __init__(
        self,
        config: DSparkConfig,
        checkpoint: Checkpoint,
        captured_taps: Sequence[int],
        recurring: RecurringPhrases | None = None,
    ) -> None:
        """Without `recurring`, nothing is learnable: the batches are for measuring."""
        if not set(config.tap_layers) <= set(captured_taps):
            raise TrainingError(
                f"the drafter reads layers {list(config.tap_layers)}, "
                f"but the shards hold layers {list(captured_taps)}"
            )
        self._config, self._recurring = config, recurring
        self._embedding = checkpoint.tensors["embed_tokens.weight"]
        columns = [list(captured_taps).index(layer) for layer in config.tap_layers]
        self._columns = slice(None) if len(columns) == len(captured_taps) else columns

    def load(self, spans: Sequence[ReplySpan]) -> tuple[Batch | None, set[str]]:
        """The batch of the spans whose numbers are finite, and the names of the others' sequences."""
        excerpts, sound, unsound = [], [], set()
        for span in spans:
            excerpt = self._excerpt(span)
            if excerpt.taps.sum().isfinite() and (span.sequence.top_logprobs < np.inf).all():
                excerpts.append(excerpt)
                sound.append(span)
            else:
                unsound.add(span.sequence.name)
        if not sound:
            return None, unsound
        previous, labels, top_ids, top_logprobs, learnable, temperatures = (
            torch.from_numpy(np.concatenate(column))
            for column in zip(*map(self._teacher, sound), strict=True)
        )
        embedded = np.append(previous[:, 0].numpy(), self._config.mask_token_id)
        embeddings = torch.from_numpy(self._embedding.rows(embedded))
        batch = Batch(excerpts, embeddings, previous, labels, top_ids, top_logprobs, learnable, temperatures)
        return batch, unsound

    def _excerpt(self, span: ReplySpan) -> Excerpt:
        first_row = span.sequence.first_row
        # One row before the window, since a pointer's key is made of two.
        first = max(first_row, int(span.anchors[0]) - self._config.window)
        rows = span.sequence.taps()[first - first_row : max(span.anchors[-1] - first_row, 0), self._columns]
        tokens = torch.from_numpy(span.sequence.tokens[first : first + len(rows)].astype(np.int64))
        return Excerpt(torch.from_numpy(rows).flatten(1), tokens, torch.from_numpy(span.anchors - first))

    def _teacher(self, span: ReplySpan) -> tuple[np.ndarray, ...]:
        sequence = span.sequence
        tokens = sequence.tokens.astype(np.int64)
        predicted = span.anchors[:, None] + 1 + np.arange(self._config.block_size)
        inside = predicted < len(tokens)
        predicted = np.minimum(predicted, len(tokens) - 1)
        learnable = (
            self._recurring.mask(sequence) if self._recurring else np.zeros(sequence.top_ids.shape, bool)
        )
        return (
            tokens[predicted - 1],
            np.where(inside, tokens[predicted], -1),
            sequence.top_ids[predicted - sequence.gen_start].astype(np.int64),
            sequence.top_logprobs[predicted - sequence.gen_start].astype(np.float32),
            learnable[predicted - sequence.gen_start],
            np.full(len(span.anchors), sequence.temperature, dtype=np.float32),
        )


SPAN_ANCHORS = 256
KEPT_SHARE = 0.5
"""Neighbouring blocks predict mostly the same tokens, so a visit trains on some of a span's anchors."""


class DataSampler:
    """Holds three numbers per span, and reads a sequence only when it is drawn.

    The order is a function of the seed and the turn alone.
    """

    def __init__(self, sequences: Sequence[CapturedSequence], seed: int) -> None:
        self.sequences = sequences
        self._seed = seed
        self._spans = [
            (index, int(part[0]), int(part[-1]) + 1)
            for index, anchors in enumerate(map(all_anchors, sequences))
            if len(anchors)
            for part in np.array_split(anchors, math.ceil(len(anchors) / SPAN_ANCHORS))
        ]
        self.anchors = sum(stop - start for _, start, stop in self._spans)
        self._epoch = -1
        self._order = np.arange(0)

    def __len__(self) -> int:
        return len(self._spans)

    def span(self, turn: int) -> ReplySpan:
        """Every span comes once in each run of `len(self)` turns."""
        index, start, stop = self._bounds(turn)
        return ReplySpan(self.sequences[index], np.arange(start, stop))

    def batch(self, turn: int, anchors: int) -> list[ReplySpan]:
        """Thinned spans for consecutive turns, with about this many anchors in all."""
        random = np.random.default_rng([self._seed, turn, anchors])
        spans = []
        for span in map(self.span, range(turn, self.turn_after(turn, anchors))):
            kept = random.choice(span.anchors, _kept(len(span.anchors)), replace=False)
            spans.append(ReplySpan(span.sequence, np.sort(kept)))
        return spans

    def turn_after(self, turn: int, anchors: int) -> int:
        """Where that batch ends, found without reading a sequence."""
        drawn = 0
        while drawn < 0.8 * anchors:
            _, start, stop = self._bounds(turn)
            drawn, turn = drawn + _kept(stop - start), turn + 1
        return turn

    def _bounds(self, turn: int) -> tuple[int, int, int]:
        epoch, place = divmod(turn, len(self))
        if epoch != self._epoch:
            self._epoch, self._order = (
                epoch,
                np.random.default_rng([self._seed, epoch]).permutation(len(self)),
            )
        return self._spans[int(self._order[place])]


def _kept(anchors: int) -> int:
    return math.ceil(anchors * KEPT_SHARE)
