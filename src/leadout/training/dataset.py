"""What a run learns from, and how to tell that two runs learn from the same."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from leadout.captures import CapturedSequence, ShardSet
from leadout.drafters.dspark_weights import DSparkWeights
from leadout.drafters.recurrence import PHRASE
from leadout.errors import TrainingError
from leadout.training.batches import Batcher, DataSampler, RecurringPhrases
from leadout.training.objective import LOWEST_TEMPERATURE
from leadout.weights.checkpoint import Checkpoint

COUNTED_SEQUENCES = 4000
SAMPLED_SPANS = 64
ROWS_PER_SPAN = 48


def counted_sample(sequences: Sequence[CapturedSequence]) -> Sequence[CapturedSequence]:
    return sequences[:: max(1, math.ceil(len(sequences) / COUNTED_SEQUENCES))]


def count_tokens(sequences: Sequence[CapturedSequence], vocab: int) -> Tensor:
    """How often the target is expected to produce each token, so that its near misses count too."""
    counts = torch.zeros(vocab)
    for _, ids, probabilities in _teachers(sequences, phrase=1):
        counts.index_add_(0, ids.flatten(), probabilities.flatten())
    return counts


def count_pairs(sequences: Sequence[CapturedSequence], token_ids: Tensor, vocab: int) -> Tensor:
    """[previous, next]: the expected counts of pairs of these tokens."""
    others = len(token_ids)
    row_of = torch.full((vocab,), others)
    row_of[token_ids] = torch.arange(others)
    pairs = torch.zeros(others + 1, others + 1)
    for previous, ids, probabilities in _teachers(sequences, phrase=2):
        cells = row_of[previous, None] * (others + 1) + row_of[ids]
        pairs.view(-1).index_add_(0, cells.flatten(), probabilities.flatten())
    return pairs[:others, :others]


def sample_taps(sampler: DataSampler, batcher: Batcher, generator: torch.Generator) -> Tensor:
    """[rows, taps * hidden], from many sequences."""
    samples = []
    for turn in range(len(sampler)):
        batch, _ = batcher.load([sampler.span(turn)])
        if batch is not None:
            taps = batch.excerpts[0].taps
            samples.append(taps[torch.randperm(len(taps), generator=generator)[:ROWS_PER_SPAN]])
        if len(samples) == SAMPLED_SPANS:
            break
    if not samples:
        raise TrainingError("every training sequence holds numbers that are not finite")
    return torch.cat(samples)


def _teachers(sequences: Sequence[CapturedSequence], phrase: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each generated position: the token before it, and the target's top ids with their probabilities.

    An id counts as improbable unless the `phrase` tokens that it ends recur under several prompts.
    """
    sample = counted_sample(sequences)
    recurring = RecurringPhrases(sample, phrase)
    for sequence in sample:
        logprobs = torch.tensor(sequence.top_logprobs) / max(sequence.temperature, LOWEST_TEMPERATURE)
        yield (
            torch.tensor(sequence.tokens[sequence.gen_start - 1 : -1], dtype=torch.int64),
            torch.tensor(sequence.top_ids, dtype=torch.int64),
            logprobs.softmax(1).nan_to_num(0.0) * torch.from_numpy(recurring.mask(sequence)),
        )


def require_same_model(shards: ShardSet, checkpoint: Checkpoint) -> None:
    if differences := shards.target.fit.differences(checkpoint.fit):
        raise TrainingError(f"the shards were captured from a model with {'; '.join(differences)}")


class Dataset:
    def __init__(self, shards: ShardSet, checkpoint: Checkpoint, seed: int) -> None:
        require_same_model(shards, checkpoint)
        self.shards, self.checkpoint, self.seed = shards, checkpoint, seed
        self.sampler = DataSampler(shards.split("train"), seed)
        if not self.sampler.anchors:
            raise TrainingError("the shards hold no generated tokens to train on")
        self.recurring = RecurringPhrases(counted_sample(self.sampler.sequences), PHRASE)
        self._digest = hashlib.sha256(repr((shards.target.fit, shards.tap_layers, seed)).encode())
        for sequence in self.sampler.sequences:
            self._digest.update(sequence.tokens.tobytes())

    def fingerprint(self, start: DSparkWeights | None = None) -> str:
        digest = self._digest.copy()
        for content in start.to_files().values() if start else ():
            digest.update(content)
        return digest.hexdigest()
