"""Drafting from the past: what followed a context before, and what the target expected after it.

The search itself, which also covers the request's own text, is in csrc/drafting/evidence.cpp.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from leadout.decoding.protocols import Floats
from leadout.decoding.requests import HistoryUpdate
from leadout.drafters.history_scorer import initial_scorer
from leadout.drafters.recurrence import LEAD, NGRAM_LENGTHS, NgramCounts
from leadout.drafters.tensor_file import format_version, load_tensors, pack_tensors, pick_tensors
from leadout.errors import BundleError
from leadout.kernels import _drafting

Tokens = NDArray[np.int32]
Reply = tuple[Tokens, int]
"""A text, and where the reply starts in it."""

HISTORY_FILE = "history.safetensors"
MAX_CONTEXTS = 1 << 21
"""At 32 bytes each. Predictions are kept for a quarter as many at 32, and a 16th as many rows at 104."""
MAX_STORED_TOKENS = 1 << 22
"""Of the replies that a history is built from."""
_VERSION = 2
"""Version 1 held whole replies. Version 2 holds counts."""


class History:
    """Its memory is fixed: when it is full, the rarest contexts make room."""

    def __init__(self, contexts: int = MAX_CONTEXTS) -> None:
        self.counts = _drafting.NgramTable(contexts)
        self.predictions = _drafting.Predictions(contexts // 4, initial_scorer())
        """The target's likeliest tokens by context, and the scorer. They are never written to a file."""

    def add(self, text: Tokens, reply_start: int) -> None:
        lead = min(reply_start, LEAD)
        self.counts.count(text[reply_start - lead :].copy(), lead)

    def learn(self, text: Tokens, reply_start: int, update: HistoryUpdate) -> HistoryUpdate | None:
        """Take in a finished request. Returns the update if it is for someone else to allow."""
        self.add(text, reply_start)
        update()
        return None

    def candidates(self, text: Tokens, extra: Tokens, limit: int) -> tuple[Tokens, Floats]:
        """The `extra` tokens, then the likeliest others, each with a row of csrc/drafting/evidence.h.

        Column 0 is the back-off probability.
        """
        state = _drafting.DraftState(text, 0.0, 0, None, ())
        return state.evidence(self.counts, self.predictions, (), extra.tolist(), limit)

    @classmethod
    def from_counts(cls, counts: Mapping[int, NgramCounts]) -> Self:
        history = cls()
        for table in counts.values():
            history.counts.insert(*table)
        return history

    @classmethod
    def from_bytes(
        cls, content: bytes, vocab: int, pace: Callable[[Iterable[Reply]], Iterable[Reply]] = iter
    ) -> Self:
        """A file of either version. Whole replies are counted as `pace` hands them on."""
        history = cls.from_counts(stored_counts(content, vocab))
        for reply in pace(stored_replies(content, vocab)):
            history.add(*reply)
        return history


def pack_counts(counts: Mapping[int, NgramCounts]) -> bytes:
    """The content of a history's file."""
    tensors = {
        f"{field}.{length}": tensor
        for length in NGRAM_LENGTHS
        for field, tensor in counts[length]._asdict().items()
    }
    return pack_tensors(tensors, _VERSION)


def stored_counts(content: bytes, vocab: int) -> dict[int, NgramCounts]:
    """By length. Version 1 has none: it does not say which of its replies answered the same prompt."""
    tensors, found = load_tensors(HISTORY_FILE, content), {}
    for length in NGRAM_LENGTHS if _holds_counts(tensors) else ():
        names = (f"{field}.{length}" for field in NgramCounts._fields)
        ngrams, counts, totals = pick_tensors(HISTORY_FILE, tensors, np.int32, *names)
        if ngrams.shape != (counts.size, length) or not counts.shape == totals.shape == (counts.size,):
            raise BundleError(f"the tensors of {HISTORY_FILE} have the wrong shapes")
        if ((counts < 1) | (counts > totals)).any():
            raise BundleError(f"{HISTORY_FILE} holds a count below 1 or above its total")
        _require_known(ngrams, vocab)
        found[length] = NgramCounts(ngrams, counts, totals)
    return found


def stored_replies(content: bytes, vocab: int) -> Iterator[Reply]:
    """Only version 1 has any."""
    tensors = load_tensors(HISTORY_FILE, content)
    if _holds_counts(tensors):
        return
    tokens, spans = pick_tensors(HISTORY_FILE, tensors, np.int32, "tokens", "spans")
    if spans.shape[1:] != (2,) or (spans < 0).any() or tokens.shape != (spans[:, 0].sum(),):
        raise BundleError(f"the spans of {HISTORY_FILE} do not add up to its tokens")
    _require_known(tokens, vocab)
    start = 0
    for length, lead in spans.tolist():
        yield tokens[start : start + length], lead
        start += length


def _holds_counts(tensors: Mapping[str, NDArray[Any]]) -> bool:
    return format_version(HISTORY_FILE, tensors, _VERSION) > 1


def _require_known(tokens: Tokens, vocab: int) -> None:
    if ((tokens < 0) | (tokens >= vocab)).any():
        raise BundleError(f"{HISTORY_FILE} holds tokens outside the model's vocabulary")
