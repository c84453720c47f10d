"""The drafter: best-first trees over history, the network, or both."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from leadout import kernels
from leadout.decoding.protocols import ROOT, Floats, Guess
from leadout.decoding.requests import Proposer, Sampling
from leadout.drafters.dspark import Context, DSpark
from leadout.drafters.history import History, Tokens
from leadout.drafters.scorer import HISTORY_CHANCE, NETWORK_CHANCE, Scorer, average_log_odds, gather

# A drafter's logits miss the target's by about this much. It sets how far the sampler's noise,
# which is known ahead, should sway a guess.
LOGIT_ERROR = 1.0
# The luck of the luckiest token that is no candidate.
OUTSIDER_NOISE = 1.0
_MIN_CHANCE = 0.01


@dataclass(slots=True)
class _Session:
    text: Tokens
    reply_start: int
    sampling: Sampling
    context: Context | None


class Mixture:
    def __init__(
        self, history: History | None, network: DSpark | None = None, scorer: Scorer | None = None
    ) -> None:
        """Each finished request is added to `history`."""
        self._history = history
        self._network = network
        self._scorer = scorer
        self._sessions: dict[int, _Session] = {}
        self.tap_layers = network.config.tap_layers if network else ()

    def start(self, key: int, prompt: Sequence[int], sampling: Sampling) -> None:
        context = self._network.open() if self._network else None
        self._sessions[key] = _Session(np.array(prompt, np.int32), len(prompt), sampling, context)

    def advance(self, key: int, taps: Floats, tokens: Sequence[int]) -> None:
        session = self._sessions[key]
        session.text = np.concatenate([session.text, np.array(tokens, np.int32)])
        if session.context:
            session.context.extend(taps)

    def propose(self, keys: Sequence[int]) -> list[Iterator[Guess]]:
        sessions = [self._sessions[key] for key in keys]
        if not self._network:
            return [self._grow(session, ()) for session in sessions]
        contexts = [session.context for session in sessions if session.context]
        blocks = self._network.blocks(contexts, [int(session.text[-1]) for session in sessions])
        return [self._grow(session, list(block)) for session, block in zip(sessions, blocks, strict=True)]

    def finish(self, key: int) -> None:
        session = self._sessions.pop(key)
        if self._history:
            self._history.add(session.text, session.reply_start)

    def _grow(self, session: _Session, block: Sequence[Floats]) -> Iterator[Guess]:
        """A guess's children are worked out only once the engine has taken it and asks for more."""
        frontier: list[tuple[float, int, int, Proposer]] = []
        texts = {ROOT: session.text}
        node, reach = ROOT, 1.0
        while True:
            for token, chance, proposer in self._followers(session, texts[node], block):
                if reach * chance > _MIN_CHANCE:
                    heapq.heappush(frontier, (-reach * chance, node, token, proposer))
            if not frontier:
                return
            negated, parent, token, proposer = heapq.heappop(frontier)
            node, reach = node + 1, -negated
            yield Guess(token, parent, reach, proposer)
            texts[node] = np.concatenate([texts[parent], np.array([token], np.int32)])

    def _followers(
        self, session: _Session, text: Tokens, block: Sequence[Floats]
    ) -> Iterator[tuple[int, float, Proposer]]:
        slot = len(text) - len(session.text)
        forecast = None
        if self._network and slot < len(block):
            forecast = self._network.forecast(block[slot], int(text[-1]))
        tokens, features = gather(self._history, text, self._network, forecast, slot)
        if self._scorer:
            odds = self._scorer.log_odds(features)
        else:
            odds = average_log_odds(features, sources=2 if self._history and forecast else 1)
        sampling = session.sampling
        if sampling.temperature and sampling.seed is not None:
            noise = kernels.gumbel(sampling.seed % 2**64, len(text), tokens)
            odds += (noise - OUTSIDER_NOISE) * (sampling.temperature / LOGIT_ERROR)
        weights = np.exp(np.minimum(odds, 60)).tolist()
        total = 1 + sum(weights)
        by_network = (features[:, NETWORK_CHANCE] > features[:, HISTORY_CHANCE]).tolist()
        for token, weight, network in zip(tokens.tolist(), weights, by_network, strict=True):
            yield token, weight / total, "network" if network else "history"
