"""The drafter: trees over history and any number of draft heads, all grown by one native call."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from leadout.decoding.protocols import NO_LIMITS, DraftLimits, DraftToken, Floats, Tree, select_taps
from leadout.decoding.requests import HistoryUpdate, Proposer, Sampling
from leadout.drafters.dspark import Forecast
from leadout.drafters.history import History
from leadout.drafters.mtp import MtpHead
from leadout.drafters.scorer import Scorer
from leadout.kernels import _drafting

Feed = TypeVar("Feed")


class Head(Protocol[Feed]):
    """A source of drafts beside history. A feed is whatever it keeps of one request."""

    @property
    def proposer(self) -> Proposer: ...

    @property
    def tap_layers(self) -> tuple[int, ...]: ...

    @property
    def source(self) -> Hashable | None:
        """What the budget knows it by, the same for all tenants. None if it must never rest."""

    @property
    def scorer(self) -> Scorer | None:
        """Without one, the head's own probabilities count."""

    def open(self, sampling: Sampling) -> Feed: ...

    def extend(self, feed: Feed, taps: Floats) -> None:
        """Called in every round, even while the head rests, so it should only set the taps aside."""

    def begin_round(
        self, feeds: Sequence[Feed], states: Sequence[_drafting.DraftState]
    ) -> tuple[Forecast, int]:
        """The forecast for these requests' trees, and for how many depths it can be called."""

    def close(self, feed: Feed) -> None: ...


class Context(Protocol):
    """What a trained network keeps of one request."""

    def extend(self, taps: Floats) -> None: ...

    def seek(self, position: int) -> None:
        """The next taps are this position's."""


class Network(Protocol):
    """A bundle's: DSpark, or the recurrent one."""

    @property
    def tap_layers(self) -> tuple[int, ...]: ...

    @property
    def depth(self) -> int: ...

    def open(self) -> Context: ...

    def forecast(self, contexts: Sequence[Any], states: Sequence[_drafting.DraftState]) -> Forecast: ...


class NetworkHead:
    proposer: Proposer = "network"

    def __init__(self, network: Network, scorer: Scorer | None) -> None:
        self.source, self.scorer, self.tap_layers = network, scorer, network.tap_layers

    def open(self, sampling: Sampling) -> Context:
        return self.source.open()

    def extend(self, feed: Context, taps: Floats) -> None:
        feed.extend(taps)

    def begin_round(
        self, feeds: Sequence[Context], states: Sequence[_drafting.DraftState]
    ) -> tuple[Forecast, int]:
        return self.source.forecast(feeds, states), self.source.depth

    def close(self, feed: Context) -> None:
        pass


@dataclass(slots=True)
class _Session:
    state: _drafting.DraftState
    reply_start: int
    feeds: list[Any]
    predictions: _drafting.Predictions | None
    """Those that it began with. If they are forgotten meanwhile, what it learnt from them goes with them."""
    peers: int = 1
    """The most requests that were drafted for together with it."""


class Mixture:
    def __init__(
        self,
        history: History | None,
        network: Network | None = None,
        scorer: Scorer | None = None,
        heads: Sequence[Head[Any]] = (),
        mtp: MtpHead | None = None,
    ) -> None:
        """`scorer` is the network's. Each finished request teaches `history`."""
        self._history, self._mtp = history, mtp
        self._heads = [*([NetworkHead(network, scorer if history else None)] if network else ()), *heads]
        self._heads += [mtp] if mtp else []
        self._proposers: list[Proposer] = ["history", *(head.proposer for head in self._heads)]
        self._trust = _first_trust([head.scorer for head in self._heads], history is not None)
        self._sessions: dict[int, _Session] = {}
        self.tap_layers = tuple(dict.fromkeys(layer for head in self._heads for layer in head.tap_layers))
        alone = len(self._heads) == 1 and not history
        self.sources = tuple(head.source for head in self._heads if head.source and not alone)

    def start(self, key: int, prompt: Sequence[int], sampling: Sampling) -> None:
        if key in self._sessions:
            self._close(key)
        predictions = self._history.predictions if self._history else None
        temperature, seed = self._known_noise(sampling)
        state = _drafting.DraftState(np.array(prompt, np.int32), temperature, seed, predictions, self._trust)
        feeds = [head.open(sampling) for head in self._heads]
        self._sessions[key] = _Session(state, len(prompt), feeds, predictions)

    def observe(self, key: int, tree: Tree, logits: Floats) -> None:
        if self._history:
            logits = np.ascontiguousarray(logits)
            self._sessions[key].state.observe(tree.tokens, tree.parents, *_drafting.likeliest(logits), logits)

    def advance(self, key: int, taps: Floats, tokens: Sequence[int]) -> None:
        session = self._sessions[key]
        session.state.advance(list(map(int, tokens)))
        for head, feed in zip(self._heads, session.feeds, strict=True):
            head.extend(feed, select_taps(taps, self.tap_layers, head.tap_layers))
        if self._mtp:
            self._mtp.keep_up(session.feeds[-1], session.state)

    def propose(self, keys: Sequence[int], limits: DraftLimits = NO_LIMITS) -> list[Iterator[DraftToken]]:
        sessions = [self._sessions[key] for key in keys]
        states = [session.state for session in sessions]
        for session in sessions:
            session.peers = max(session.peers, len(keys))
        heads: list[tuple[Forecast | None, int, _drafting.Perceptron | None]] = []
        for index, head in enumerate(self._heads):
            if head.source in limits.resting:
                heads.append((None, 0, None))
            else:
                forecast, depth = head.begin_round([session.feeds[index] for session in sessions], states)
                heads.append((forecast, depth, head.scorer.native if head.scorer else None))
        history = self._history
        counts, predictions = (history.counts, history.predictions) if history else (None, None)
        return [
            self._named(tree) for tree in _drafting.grow(counts, predictions, states, heads, limits.floors)
        ]

    def finish(self, key: int) -> HistoryUpdate | None:
        session = self._close(key)
        if not (self._history and session.predictions):
            return None
        # Requests that ran together each moved the scorer from the same start.
        update = partial(session.state.teach, session.predictions, 1 / session.peers)
        return self._history.learn(session.state.text(), session.reply_start, update)

    def _known_noise(self, sampling: Sampling) -> tuple[float, int]:
        """The temperature and seed of the sampler's noise, which tell ahead what it will favour."""
        return (0.0, 0) if sampling.seed is None else (sampling.temperature, sampling.seed % 2**64)

    def _named(self, tree: Sequence[tuple[int, int, float, int]]) -> Iterator[DraftToken]:
        for token, parent, probability, source in tree:
            yield DraftToken(token, parent, probability, self._proposers[source])

    def _close(self, key: int) -> _Session:
        session = self._sessions.pop(key)
        for head, feed in zip(self._heads, session.feeds, strict=True):
            head.close(feed)
        return session


def _first_trust(scorers: Sequence[Scorer | None], has_history: bool) -> list[float]:
    """The log-weights of history and each head in the pool, from which each request learns its own."""
    # A head's scorer has already heard history: all of it, or its counts.
    history = min((0.05 if scorer.reads_history else 0.3 for scorer in scorers if scorer), default=0.7)
    heads = (1 - history if scorer else 0.7 if has_history else 1.0 for scorer in scorers)
    return [math.log(weight) for weight in (history, *heads)]
