"""The seams of the engine: the target, drafters and observers, and the draft trees that pass between them."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from leadout.decoding.requests import Completion, HistoryUpdate, Proposer, Request, Sampling, Token

Floats = NDArray[np.float32]

ROOT = -1
MAX_DRAFT_TOKENS = 48
"""For one request in one round."""


@dataclass(frozen=True, slots=True)
class Segment:
    """One sequence's rows in a pass: a tree of tokens that continues its cached text."""

    cache: int
    tokens: Sequence[int]
    parents: Sequence[int]
    """For each row, the index of an earlier row, or ROOT to follow the cached text directly."""
    logit_rows: int
    """How many of the last rows need logits."""


class Pass(NamedTuple):
    logits: Floats
    """[rows that asked, vocab], in the order of the segments."""
    taps: Floats
    """[rows, tap layers, hidden]. Tap j is the residual stream entering layer j."""


def select_taps(taps: Floats, layers: Sequence[int], wanted: Sequence[int]) -> Floats:
    return taps if tuple(layers) == tuple(wanted) else taps[:, [layers.index(layer) for layer in wanted]]


class Target(Protocol):
    """A model with rewindable caches. A row's results depend on its ancestors and on nothing else."""

    @property
    def vocab(self) -> int: ...

    @property
    def context(self) -> int: ...

    @property
    def exact(self) -> bool:
        """Whether a row's results are the same bits in every pass, and not only the same up to rounding."""

    @property
    def branches(self) -> bool:
        """Whether a segment may be a tree. If not, it is a chain."""

    def open(self) -> int:
        """Start an empty cache."""

    def forward(self, segments: Sequence[Segment], tap_layers: Sequence[int]) -> Pass:
        """Run one segment per cache. Its rows stay provisional: the next pass forgets them."""

    def commit(self, cache: int, rows: Sequence[int]) -> None:
        """Keep one branch of the cache's latest segment, given from its root down."""

    def close(self, cache: int) -> None: ...


@runtime_checkable
class ShortTexts(Protocol):
    """What a target adds if it reads a short text in another way, as with LongRoPE."""

    @property
    def short_context(self) -> int:
        """The longest such text."""

    def open(self, *, short: bool = False) -> int: ...


def open_cache(target: Target, length: int) -> tuple[int, int]:
    """A cache for a text of this length, and the longest text that it can take."""
    if isinstance(target, ShortTexts) and length <= target.short_context:
        return target.open(short=True), target.short_context
    return target.open(), target.context


class DraftToken(NamedTuple):
    """A node of a draft tree."""

    token: int
    parent: int
    """The index of an earlier draft token of this round, or ROOT to follow the newest token."""
    probability: float
    """The probability that this token and all its ancestors are accepted."""
    proposer: Proposer


class Drafter(Protocol):
    """Predicts what the target will say. Nothing that it does can change the output.

    Requests are told apart by a key that is unique while they run.
    """

    @property
    def tap_layers(self) -> tuple[int, ...]: ...

    def start(self, key: int, prompt: Sequence[int], sampling: Sampling) -> None:
        """Begin a request. `sampling.seed` is the seed that the sampler really uses.

        A request that fails is started again just before it finishes, so that its reply is not learnt.
        """

    def advance(self, key: int, taps: Floats, tokens: Sequence[int]) -> None:
        """Take the taps of the positions that the target just kept, and the tokens that it generated.

        Taps arrive for every position once, in order, from 0. The newest token has none yet.
        """

    def propose(self, keys: Sequence[int]) -> Sequence[Iterator[DraftToken]]:
        """Each request's draft tokens, likeliest first. The engine takes as many as pay, perhaps none.

        This is not called in every round. A drafter that runs out of time yields nothing.
        """

    def finish(self, key: int) -> HistoryUpdate | None:
        """What it returns comes with the request's completion."""


class DraftLimits(NamedTuple):
    """What the budget could possibly take in this round."""

    floors: Floats
    """The probability that a tree's first, second, ... token must exceed. They never fall."""
    resting: Collection[Hashable] = ()
    """The sources to do without."""


NO_LIMITS = DraftLimits(np.full(MAX_DRAFT_TOKENS, 0.01, np.float32))


@runtime_checkable
class Adaptive(Drafter, Protocol):
    """A drafter that keeps within the budget's limits, and learns from the rows that were verified."""

    @property
    def sources(self) -> Sequence[Hashable]:
        """Those of its sources of drafts that take time, and that it can do without."""

    def propose(
        self, keys: Sequence[int], limits: DraftLimits = NO_LIMITS
    ) -> Sequence[Iterator[DraftToken]]: ...

    def observe(self, key: int, tree: "Tree", logits: Floats) -> None:
        """Take the logits of each row, rejected or not. Called before `advance`, if `propose` was.

        They may be kept until then, so the caller leaves them as they are.
        """


class Proposal(NamedTuple):
    """A token, and the sparse distribution that it was drawn from."""

    token: int
    ids: NDArray[np.int32]
    q: Floats


@runtime_checkable
class Proposing(Protocol):
    """What a drafter adds to be verified by rejection sampling. Then it does have a say in the output."""

    def proposals(self, key: int) -> Sequence[Proposal]:
        """This round's chain of draws from the newest token on, or nothing.

        They count whether or not the engine verified them. If they counted only when taken,
        a budget or a grammar that looks at a draw would bias the output.
        """


class Observer(Protocol):
    """Sees what the target computed for the text that was kept, and nothing of rejected drafts."""

    @property
    def tap_layers(self) -> tuple[int, ...]: ...

    @property
    def top_logprobs(self) -> int:
        """How many alternatives each generated token must carry."""

    def on_rows(self, request: Request, first: int, token_ids: Sequence[int], taps: Floats) -> None:
        """Take the taps [rows, tap layers, hidden] computed with `token_ids` as input, from position `first`.

        Every position but the last one's arrives once, in order. The observer may keep the array.
        """

    def on_finish(self, request: Request, completion: Completion) -> None:
        """A request that failed arrives without tokens or text, since its reply is no example."""


@dataclass(frozen=True, slots=True)
class Tree:
    """Row 0 is the newest token and the rest are draft tokens. Plain decoding is a tree of one row."""

    tokens: list[int]
    parents: list[int]
    proposers: list[Proposer]
    depth: int

    @classmethod
    def grow(cls, newest: int, draft_tokens: Sequence[DraftToken], max_depth: int) -> "Tree":
        """Rows go depth first, likeliest child first: the branch that usually wins is then already
        in consecutive cache slots."""
        children: dict[int, list[int]] = {}
        for index, draft_token in enumerate(draft_tokens):
            children.setdefault(draft_token.parent, []).append(index)
        tokens, parents, deepest = [newest], [ROOT], 0
        proposers: list[Proposer] = ["target"]
        pending = [(index, 0, 1) for index in reversed(children.get(ROOT, ()))]
        while pending:
            index, parent, depth = pending.pop()
            if depth <= max_depth:
                pending += [(child, len(tokens), depth + 1) for child in reversed(children.get(index, ()))]
                tokens.append(draft_tokens[index].token)
                parents.append(parent)
                proposers.append(draft_tokens[index].proposer)
                deepest = max(deepest, depth)
        return cls(tokens, parents, proposers, deepest)

    def accept(self, draw: Callable[[int], Token]) -> Iterator[tuple[int, Token]]:
        """Walk down while the target's own draw at a row is among that row's children.

        Yields each row on the way with the token drawn there. The last is the one that nobody drafted.
        """
        rows = {edge: row for row, edge in enumerate(zip(self.parents, self.tokens, strict=True))}
        row = 0
        while True:
            token = draw(row)
            child = rows.get((row, token.id))
            if child is None:
                yield row, token
                return
            yield row, replace(token, proposer=self.proposers[child])
            row = child
