"""Shards held in memory, which can carry faults that the assembler would refuse."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from leadout.weights.checkpoint import open_checkpoint

PROMPT = 12
TAP_LAYERS = (1, 3)


@dataclass
class MadeSequence:
    name: str
    tokens: np.ndarray
    top_ids: np.ndarray
    top_logprobs: np.ndarray
    rows: np.ndarray
    gen_start: int = PROMPT
    first_row: int = 0
    temperature: float = 0.0
    synthetic: bool = False

    def taps(self):
        return self.rows[self.first_row :].copy()


@pytest.fixture(scope="session")
def checkpoint(tiny_model):
    return open_checkpoint(tiny_model)


@pytest.fixture(scope="session")
def sequence_of(checkpoint):
    """A sequence whose teacher is sure of these tokens, and whose taps are a code for each token."""
    vocab, hidden = checkpoint.architecture.vocab, checkpoint.architecture.hidden
    codes = np.random.default_rng(0).normal(size=(vocab, len(TAP_LAYERS), hidden)).astype(np.float32)

    def build(tokens, name="one"):
        tokens = np.asarray(tokens, np.int32)
        top_ids = (tokens[PROMPT:, None] + np.arange(20, dtype=np.int32)) % vocab
        top_logprobs = np.tile(np.float32([0] + [-12] * 19), (len(top_ids), 1))
        return MadeSequence(name, tokens, top_ids, top_logprobs, codes[tokens])

    return build


@pytest.fixture(scope="session")
def shards_of(checkpoint, sequence_of):
    """Four of the texts become the dev split."""

    def build(texts):
        sequences = [sequence_of(text, f"s{index}") for index, text in enumerate(texts)]
        splits = {"dev": sequences[:4], "train": sequences[4:]}
        return SimpleNamespace(target=checkpoint.identity, tap_layers=TAP_LAYERS, split=splits.__getitem__)

    return build


@pytest.fixture(scope="session")
def counting(shards_of):
    """Texts that count round a ring of 40 tokens, in strides of 1 or 3: a token does not give the next."""

    def build(lowest=100):
        texts = [lowest + (first + np.arange(60) * (1, 3)[first % 2]) % 40 for first in range(12)]
        return shards_of(texts[:4] + texts)

    return build
