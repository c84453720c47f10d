"""A limit on reasoning, kept by having the model write the text that closes it."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from leadout.constraints.formats import ReplySyntax
from leadout.constraints.parser import ReplyParser
from leadout.decoding.requests import Constraint, Mask, Matcher

SENTENCE_END = ".\n"
"""Comes before a forced closing. In mid-sentence, a model takes the closing for noise and thinks on."""


@dataclass(frozen=True)
class Unconstrained:
    """Allows every token. It is there to have the markers spelled out."""

    markers: frozenset[int]
    vocab: int

    def start(self) -> Matcher:
        return self

    def allowed(self) -> Mask:
        return np.ones(self.vocab, np.bool_)

    def take(self, token: int) -> None:
        pass

    def admits(self, tokens: Sequence[int]) -> bool:
        return True


@dataclass(frozen=True)
class ThinkingBudget:
    inner: Constraint
    syntax: ReplySyntax
    tokens: int
    sentence_end: tuple[int, ...]
    closing: tuple[int, ...]
    spell: Callable[[int], bytes]

    @property
    def markers(self) -> frozenset[int]:
        return self.inner.markers

    def start(self) -> Matcher:
        return _BudgetMatcher(self)


class _BudgetMatcher:
    """Reads the reply as its client's parser will, so that the two agree on what is reasoning."""

    def __init__(self, budget: ThinkingBudget) -> None:
        self._budget = budget
        self._inner = budget.inner.start()
        self._parser = ReplyParser(budget.syntax)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._spent = 0
        self._sentence_end = budget.sentence_end
        """What is still to be written of it."""
        self._closed = 0
        """How many tokens of the closing the reply ends with."""

    def allowed(self) -> Mask:
        allowed = self._inner.allowed()
        if forced := self._forced():
            allowed = np.zeros_like(allowed)
            allowed[forced[0]] = True
        return allowed

    def take(self, token: int) -> None:
        self._inner.take(token)
        if self._forced():
            self._sentence_end = self._sentence_end[1:]
        if self._parser.thinking:
            self._spent += 1
            closing = self._budget.closing
            goes_on = closing[self._closed : self._closed + 1] == (token,)
            self._closed = self._closed + 1 if goes_on else int(token == closing[0])
        else:
            self._closed = 0
        self._parser.push(self._utf8.decode(self._budget.spell(token)))

    def admits(self, tokens: Sequence[int]) -> bool:
        """A draft that runs past the budget passes here, and is rejected when it is verified."""
        follows = all(token == forced for token, forced in zip(tokens, self._forced(), strict=False))
        return follows and self._inner.admits(tokens)

    def _forced(self) -> tuple[int, ...]:
        within_character = self._utf8.getstate()[0]
        if not self._parser.thinking or self._spent < self._budget.tokens or within_character:
            return ()
        closing = self._budget.closing
        return closing[self._closed :] if self._closed else self._sentence_end + closing
