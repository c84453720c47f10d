"""How many draft tokens to verify: what a pass costs, and one budget that all requests share."""

import heapq
import math
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from leadout.decoding.protocols import MAX_DRAFT_TOKENS, DraftToken, Floats

MAX_ROWS = 256

_ROWS = np.arange(MAX_ROWS + 2).clip(1)
_KNOTS = np.array([1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 26, 32, 48, 64, 128, MAX_ROWS + 1])
_STRETCHES = np.diff(np.log(_KNOTS))
_BASIS = np.log(_ROWS[:, None] / _KNOTS[:-1]).clip(0, _STRETCHES)
"""From the log-log slope between each two knots to each width's log-time, less one row's."""
_NEIGHBOURS = 0.95 ** np.abs(np.subtract.outer(*[np.arange(len(_STRETCHES))] * 2))
_SLOPE_PRECISION = np.linalg.inv(0.4**2 * _NEIGHBOURS)
_REMEMBERED = 1024
_FIRST_NOISE, _LEAST_NOISE = 0.1, 0.02
_LEVEL_PASSES = 9
_LONGEST_UNSEEN = 128
_SETTLED = 32
"""The curve is fitted after each of so many passes. Later only once in so many, or after an unusual width."""


class CostCurve:
    """What a pass costs on this machine, by its number of rows, learnt from the passes themselves.

    So it prices real tokens at their real context, whatever the curve's shape: flat and then steep for a
    dense model, steep and then flat with experts. The level jumps with the context and the machine's other
    work, so the shape is fitted only to the ratios of successive passes. Rows start cheap, so they get tried.
    """

    def __init__(self, seconds_by_rows: Mapping[int, float] | None = None) -> None:
        """Without measurements to start from, the first pass sets the level."""
        if seconds_by_rows:
            rows, seconds = np.array(sorted(seconds_by_rows.items())).T
            slope = max(0, (seconds[-1] - seconds[-2]) / (rows[-1] - rows[-2]))
            self._prior = np.interp(_ROWS, rows, seconds) + slope * (_ROWS - rows[-1]).clip(0)
        else:
            self._prior = 0.01 * np.hypot(1, _ROWS / 10)
        self._recent: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED)
        self._excess = np.zeros(len(_ROWS))
        """Each width's log-time above the prior's."""
        self._passes = 0
        self._faded_beside: int | None = None
        self._seen_at = dict.fromkeys(range(MAX_ROWS + 1), 0) if seconds_by_rows else {}
        self._tabulate()

    def seconds(self, rows: int) -> float:
        return self._table[min(rows, MAX_ROWS + 1)]

    def row_seconds(self, rows: int) -> float:
        """The least that further rows cost on average, however many of them are added."""
        start, ahead = self._table[rows], self._table[rows + 1 : rows + 1 + MAX_DRAFT_TOKENS]
        return min((seconds - start) / count for count, seconds in enumerate(ahead, 1))

    def cheapest_rows(self, rows: int) -> Floats:
        """For the first, second, ... further row: the least that it or any later one adds."""
        return self._cheapest[rows : rows + MAX_DRAFT_TOKENS]

    def is_stale(self, rows: int) -> bool:
        """Whether a pass of this width is needed to know what it costs."""
        unseen = self._passes - self._seen_at.get(rows, -_LONGEST_UNSEEN)
        return unseen > min(2 + 3 * self._passes // 4, _LONGEST_UNSEEN - 1)

    def observe(self, rows: int, seconds: float) -> None:
        if rows > MAX_ROWS or seconds <= 0:
            return
        self._passes += 1
        self._recent.append((rows, seconds))
        unusual = self._passes - self._seen_at.get(rows, -_REMEMBERED) > 2 * _LONGEST_UNSEEN
        self._seen_at[rows] = self._passes
        if self._faded_beside is None:
            due = unusual or self._passes <= _SETTLED or self._passes % _SETTLED == 0
        else:
            due = rows != self._faded_beside
        if due:
            self._fit()

    def reconsider(self, rows: int, share: float) -> None:
        """Until another width is tried, forget this share of what they cost, in proportion to this one."""
        self._excess += share * (self._excess[rows] - self._excess)
        self._faded_beside = rows
        self._tabulate()

    def _fit(self) -> None:
        widths, seconds = zip(*self._recent, strict=True)
        rows = np.array(widths)
        excess = np.log(np.array(seconds) / self._prior[rows])
        changed = np.flatnonzero(rows[1:] != rows[:-1])
        steps = _BASIS[rows[changed + 1]] - _BASIS[rows[changed]]
        shape = _BASIS @ _robust_slopes(steps, excess[changed + 1] - excess[changed])
        self._excess = shape + np.median((excess - shape[rows])[-_LEVEL_PASSES:])
        self._faded_beside = None
        self._tabulate()

    def _tabulate(self) -> None:
        table = np.maximum.accumulate(self._prior * np.exp(self._excess))
        self._table: list[float] = table.tolist()
        self._cheapest = np.minimum.accumulate((table[1:] - table[:-1])[::-1], dtype=np.float32)[::-1]


def _robust_slopes(steps: NDArray[np.float64], changes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Ridge regression, reweighted so that a cold or interrupted pass counts for little."""
    weights = np.full(len(changes), _FIRST_NOISE**-2)
    for _ in range(3):
        weighted = steps.T * weights
        slopes = np.linalg.solve(weighted @ steps + _SLOPE_PRECISION, weighted @ changes)
        misses = np.abs(changes - steps @ slopes)
        # A few ratios can be fitted exactly, which says nothing of their noise.
        noise = max(np.median(np.r_[misses, [_FIRST_NOISE] * 8]), _LEAST_NOISE)
        weights = 1 / (2 * noise**2 + misses**2 / 2)
    return slopes


_DECAY = 0.97
# Rests double while drafting loses, until trying again costs only this share of the time.
_PROBING_SHARE = 0.005
_LONGEST_REST = 256
_REST_AFTER_LOAD = 8
# In plain steps. Beyond this, the process was more likely interrupted than the drafter slow.
_LONGEST_DRAFTING = 4.0
# Even a row that looks free costs the drafter's time, and some noise in the measurement.
_MIN_PROBABILITY = 0.02
_FEWEST_ASKED = 2
# Only a wider pass can correct a price that is too high. So after so many refusals in a row, prices fade.
_PATIENCE, _FADING = 6, 0.2
_EXPLORE_EVERY, _DISCOUNT = 16, 0.55
# As a share of a plain token's time. With cheaper rows, drafts that lose on a few requests may pay on all.
_DEAR_ROW = 0.5
_DEAR_CATCHING_UP = 0.1  # In plain steps, for all the requests.
# In tokens. A source may lose the first before it rests, and may save up to the second.
_FIRST_CREDIT, _MOST_CREDIT = 4.0, 12.0
_MOST_SAVINGS = 48.0  # Of drafting as a whole, which may rest only once it has lost them again.
_SAFE_CREDIT, _SAFE_EVERY = 8.0, 5
_FIRST_SOURCE_REST, _LONGEST_SOURCE_REST = 32, 1024


@dataclass(slots=True)
class _Account:
    """What one source has added to the others' drafts, less what its time would have yielded."""

    credit: float = _FIRST_CREDIT
    rest: int = 0
    next_rest: int = _FIRST_SOURCE_REST
    warm: bool = False


class Budget:
    """Admits draft tokens while they pay, and rests a source of drafts, or all drafting, while it does not.

    A draft token pays when its probability exceeds the tokens that its time would yield anyway, at the recent
    rate. That rule maximises tokens per second over the long run.
    """

    def __init__(self, costs: CostCurve) -> None:
        self.costs = costs
        self._promised = self._accepted = 2.0
        # Recent drafted steps: what they took and what their tokens were worth, both in plain steps.
        # They start in credit, since a young history learns only from the drafts that are verified.
        self._spent, self._worth = 3.0, 4.5
        self._credit = 0.0
        """Tokens that drafting has gained. They tide it over a hard passage, which a rest would outlast."""
        self._requests = 1
        self._rest = 0
        self._next_rest = 1
        self._warm = self._in_vain = False
        self._warm_drafting = 0.1
        self._reach = MAX_ROWS
        self._accounts: WeakKeyDictionary[Hashable, _Account] = WeakKeyDictionary()
        self._turn = self._refusals = self._steps = 0

    def wants_drafts(self, rows: int) -> bool:
        """Whether to draft at all in a step that has this many rows without drafts."""
        if self._rest and 2 * rows <= self._requests:  # The load under which drafts lost has gone.
            self._rest, self._next_rest = 0, min(self._next_rest, 4 * _REST_AFTER_LOAD)
        if self._rest:
            self._rest -= 1
            self._warm = False
            return False
        # Drafts are priced against a plain step, so now and then there has to be one.
        return rows < MAX_ROWS and not self.costs.is_stale(rows)

    def reach(self, requests: int) -> int:
        """For how many of these requests to draft.

        A drafter must first catch up on each one's text. So under a load that leaves little to gain, or after
        it has caught up in vain, it is tried on a few, and on more while it pays.
        """
        if self._reach >= requests:
            return requests
        dear = self.costs.row_seconds(requests) > _DEAR_ROW * self.costs.seconds(requests) / requests
        return self._reach if dear or self._in_vain else requests

    def consult(self, sources: Sequence[Hashable]) -> tuple[list[Hashable], Hashable | None]:
        """Which of these rest in this step, and which of the others is to be judged by it."""
        resting: list[Hashable] = []
        for source in sources:
            if (account := self._accounts.setdefault(source, _Account())).rest:
                account.rest -= 1
                resting.append(source)
        awake = [source for source in sources if source not in resting]
        self._turn += 1
        # Judging takes a second tree, so a source that is well in credit is judged only now and then.
        judged = awake[self._turn % len(awake)] if awake else None
        spared = judged and self._accounts[judged].credit > _SAFE_CREDIT and self._turn % _SAFE_EVERY
        return resting, None if spared else judged

    def floors(self, rows: int) -> Floats:
        """The probabilities below which `choose` would take no tree's first, second, ... token."""
        rate, trust = self._asking_rate(rows), self._trust()
        floors: Floats = np.maximum(rate / trust * self.costs.cheapest_rows(rows), _MIN_PROBABILITY / trust)
        return floors

    def choose(self, offers: Sequence[Iterator[DraftToken]], rows: int) -> list[list[DraftToken]]:
        """Take the likeliest draft tokens across all requests, as many as gain most over their time.

        A row that does not pay by itself may be worth it for the cheaper ones after it.
        """
        rate, trust, costs = self._asking_rate(rows), self._trust(), self.costs
        chosen: list[list[DraftToken]] = [[] for _ in offers]
        heads = [
            (-first.probability, i, first) for i, offer in enumerate(offers) if (first := next(offer, None))
        ]
        heapq.heapify(heads)
        unpaid: list[int] = []
        balance = 0.0
        while heads and rows < MAX_ROWS:
            _, index, draft_token = heapq.heappop(heads)
            worth = draft_token.probability * trust
            price = rate * (costs.seconds(rows + 1) - costs.seconds(rows))
            if worth <= _MIN_PROBABILITY or (worth <= price and worth <= rate * costs.row_seconds(rows)):
                break
            rows, balance = rows + 1, balance + worth - price
            chosen[index].append(draft_token)
            unpaid.append(index)
            if balance > 0:
                unpaid, balance = [], 0.0
            if len(chosen[index]) < MAX_DRAFT_TOKENS and (following := next(offers[index], None)):
                heapq.heappush(heads, (-following.probability, index, following))
        for index in unpaid:
            chosen[index].pop()
        return chosen

    def record_source(self, source: Hashable, tokens: float, seconds: float, requests: int) -> None:
        """Learn from the tokens and the time that a source added to a step of so many requests."""
        account = self._accounts[source]
        # Its first call after a rest catches up on the text; it would not cost that every time.
        if account.warm:
            seconds = min(seconds, self.costs.seconds(requests))
            account.credit += (tokens - seconds * self._tokens_per_second(requests)) / math.sqrt(requests)
        account.warm = True
        if account.credit >= _MOST_CREDIT:
            account.credit, account.next_rest = _MOST_CREDIT, _FIRST_SOURCE_REST
        elif account.credit < 0:
            longer = min(2 * account.next_rest, _LONGEST_SOURCE_REST)
            self._accounts[source] = _Account(rest=account.next_rest, next_rest=longer)

    def record_drafts(
        self, drafts: Sequence[Sequence[DraftToken]], accepted: int, requests: int, drafting_seconds: float
    ) -> None:
        """Learn from a step in which `requests` were decoded and the drafters were asked."""
        draft_tokens = [draft_token for draft in drafts for draft_token in draft]
        # The constant pulls trust back towards 1, so that a drafter that is never admitted gets new tries.
        self._promised = (
            self._promised * _DECAY
            + math.fsum(draft_token.probability for draft_token in draft_tokens)
            + 0.02
        )
        self._accepted = self._accepted * _DECAY + accepted + 0.02

        plain = self.costs.seconds(requests)
        verifying = self.costs.seconds(requests + len(draft_tokens)) / plain
        drafting = min(drafting_seconds / plain, _LONGEST_DRAFTING)
        worth = 1 + accepted / requests
        # What paid under one load says little about another.
        memory = _DECAY * min(requests / self._requests, self._requests / requests)
        # A drafter's first call after a rest catches up on the text; it would not cost that every time.
        if self._warm:
            self._warm_drafting = drafting
        if self._steps and len(drafts) == requests:
            self._in_vain = drafting - self._warm_drafting > _DEAR_CATCHING_UP
        self._in_vain &= not accepted
        spent = verifying + min(drafting, self._warm_drafting)
        self._spent = self._spent * memory + spent
        self._worth = self._worth * memory + worth
        self._requests, self._warm, self._steps = requests, True, self._steps + 1
        if worth > spent:
            self._reach = 2 * len(drafts)
        elif self._worth <= self._spent:
            self._reach = max(len(drafts) // 2, _FEWEST_ASKED)
        self._credit = min(max(self._credit + (worth - spent) * requests, 0.0), _MOST_SAVINGS)
        if self._worth > self._spent:
            self._next_rest = 1
        elif not self._credit and (loss := verifying + drafting - worth) > 0:
            # A try on a few requests is there to be cheaper, not to come round sooner.
            self._rest = min(self._next_rest // 4, int(loss * requests / len(drafts) / _PROBING_SHARE))
            self._next_rest = min(2 * self._next_rest, 4 * _LONGEST_REST)
        self._refusals = 0 if draft_tokens else self._refusals + 1
        if self._refusals >= _PATIENCE:
            self.costs.reconsider(requests, _FADING)

    def _tokens_per_second(self, rows: int) -> float:
        speed_up = max(1.0, self._worth / self._spent)
        return speed_up * rows / self.costs.seconds(rows)

    def _asking_rate(self, rows: int) -> float:
        """While drafting pays, rows are now and then cheap, so that a dear width is timed again."""
        exploring = self._steps % _EXPLORE_EVERY == 1 and self._worth > self._spent
        return self._tokens_per_second(rows) * (_DISCOUNT if exploring else 1)

    def _trust(self) -> float:
        """How far the drafters' probabilities have held."""
        return min(self._accepted / self._promised, 2.0)
