"""A benchmark: contenders run in turns, so that a machine whose speed drifts treats them all alike."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from leadout.bundles import read_bundle
from leadout.bundles.manifest import Parts
from leadout.decoding.protocols import Drafter
from leadout.decoding.requests import Completion, Request, Sampling
from leadout.model import Model
from leadout.progress import OnProgress, Progress
from leadout.remote.address import Address, is_address
from leadout.worlds.results import bootstrap_interval

PLAIN, HISTORY, TRAINED, MIXTURE = "plain", "history", "trained", "history + trained"
PARTS: dict[str, Parts] = {HISTORY: "history", TRAINED: "network", MIXTURE: "both"}


@dataclass(frozen=True)
class Lap:
    """One contender on one group of prompts."""

    decoded: int
    """The tokens after each reply's first."""
    decode_seconds: float
    total_seconds: float
    """With prefill."""
    completions: tuple[Completion, ...] = ()
    """Empty for another program."""
    prompt_tokens: int = 0
    """Without those that a prefix cache held."""
    prompt_seconds: float = 0.0
    """Until each reply's first token. Only for one request at a time does this mean much."""


Contender = Callable[[Sequence[Request]], Lap]


def own_contenders(
    model: Model, drafters: Sequence[str | Path], batch: int, split: bool, prefix_cache_bytes: int = 0
) -> dict[str, Contender]:
    """Plain decoding and each drafter. With `split`, a bundle runs whole and as each of its two halves."""
    chosen: dict[str, Drafter | None] = {PLAIN: None}
    for choice in drafters:
        if choice == "history":
            chosen[HISTORY if len(drafters) == 1 else f"{HISTORY}, from empty"] = model.drafter(choice)
        elif is_address(choice):
            name = "remote" if len(drafters) == 1 else Address.parse(str(choice))
            chosen[f"{HISTORY} + {name}"] = model.drafter(choice)
        elif choice != "none":
            bundle = read_bundle(Path(choice))
            for name, parts in PARTS.items():
                if split or parts == bundle.manifest.parts:
                    chosen[name if len(drafters) == 1 else f"{name}, {choice}"] = model.drafter_from(
                        bundle, parts
                    )
    return {name: contender(model, drafter, batch, prefix_cache_bytes) for name, drafter in chosen.items()}


def race(
    contenders: Mapping[str, Contender],
    requests: Sequence[Request],
    *,
    batch: int,
    on_progress: OnProgress,
    seconds: float = math.inf,
) -> dict[str, list[Lap]]:
    """Each contender meets each prompt once, since history would remember a second time.

    After `seconds`, no further group of prompts is begun.
    """
    began = time.monotonic()
    for run in contenders.values():
        run([warm_up(requests[0])])
    names = list(contenders)
    laps: dict[str, list[Lap]] = {name: [] for name in names}
    for turn, first in enumerate(range(0, len(requests), batch)):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            done = max(first / len(requests), min(1.0, (time.monotonic() - began) / seconds))
            on_progress(Progress("measure", done, f"prompt {first + 1} of {len(requests)}: {name}"))
            laps[name].append(contenders[name](requests[first : first + batch]))
        if time.monotonic() - began > seconds:
            break
    on_progress(Progress("measure", 1.0))
    return laps


def warm_up(request: Request) -> Request:
    """Wakes threads and touches the weights, without teaching a drafter anything about the prompt."""
    return Request(request.prompt_token_ids[:1], Sampling(max_tokens=8, ignore_end_tokens=True))


def contender(model: Model, drafter: Drafter | None, batch: int, prefix_cache_bytes: int = 0) -> Contender:
    engine = model.engine(batch=batch, drafting=drafter is not None, prefix_cache_bytes=prefix_cache_bytes)

    def run(requests: Sequence[Request]) -> Lap:
        started = time.perf_counter()
        completions = tuple(engine.run(requests, drafter))
        seconds = time.perf_counter() - started
        decoded = sum(len(completion.tokens) - 1 for completion in completions)
        decoding = sum(completion.decode_seconds for completion in completions)
        read = sum(len(completion.prompt_token_ids) - completion.cached_tokens for completion in completions)
        return Lap(decoded, decoding, seconds, completions, read, seconds - decoding)

    return run


_FEWEST_LAPS = 5
_POSITIONS = 8


@dataclass(frozen=True)
class Ratio:
    value: float
    interval: tuple[float, float] | None
    """95%, from resampling the prompts. None with too few of them."""

    def __str__(self) -> str:
        spread = " ({:.2f} to {:.2f})".format(*self.interval) if self.interval else ""
        return f"{self.value:.2f}x{spread}"


@dataclass(frozen=True)
class Standing:
    name: str
    tokens_per_second: float
    """From each reply's first token to its last. In a batch, all tokens over the whole wall-clock time."""
    speed_up: Ratio
    """Against plain decoding."""
    total_seconds: float
    """With prefill."""
    tokens: int
    prompt_tokens_per_second: float | None = None
    """None in a batch, where prefill and decoding overlap."""
    identical: int | None = None
    """Replies whose tokens and log-probabilities equal plain decoding's. None for another program.

    On a backend that is not exact, only the tokens are compared.
    """
    tokens_per_round: float | None = None
    drafted_per_round: float | None = None
    acceptance_by_position: tuple[float, ...] = ()
    """The share of rounds that accepted at least 1, 2, ... draft tokens."""
    proposers: Mapping[str, int] | None = None
    """How many of the tokens each source supplied."""


@dataclass(frozen=True)
class Benchmark:
    model: str
    backend: str
    exact: bool
    """Whether the backend promises the same bits with every drafter. If not, near ties may flip."""
    kernel_set: str
    threads: int
    prompts: int
    batch: int
    temperature: float
    standings: tuple[Standing, ...]
    fastest: str
    """Of Leadout's own contenders."""
    margins: Mapping[str, Ratio]
    """The fastest against each other contender."""

    def __getitem__(self, name: str) -> Standing:
        return {standing.name: standing for standing in self.standings}[name]

    @property
    def identical(self) -> bool:
        """Whether every drafter gave exactly plain decoding's replies."""
        return all(standing.identical in (None, self.prompts) for standing in self.standings)


def standings(laps: Mapping[str, Sequence[Lap]], batch: int, exact: bool = True) -> tuple[Standing, ...]:
    return tuple(_standing(name, own, laps[PLAIN], batch, exact) for name, own in laps.items())


def speed_ratio(laps: Sequence[Lap], baseline: Sequence[Lap], batch: int = 1) -> Ratio:
    table = np.hstack([_tokens_and_seconds(laps, batch), _tokens_and_seconds(baseline, batch)])

    def ratio(sums: np.ndarray) -> np.ndarray:
        tokens, seconds, baseline_tokens, baseline_seconds = np.maximum(sums.T, 1e-9)
        return np.asarray(tokens / seconds * baseline_seconds / baseline_tokens)

    value = float(ratio(table.sum(0)))
    if len(table) < _FEWEST_LAPS:
        return Ratio(value, None)
    return Ratio(value, bootstrap_interval(table, lambda rows: float(ratio(rows.sum(0)))))


def tokens_per_second(laps: Sequence[Lap], batch: int) -> float:
    tokens, seconds = _tokens_and_seconds(laps, batch).sum(0).tolist()
    return float(tokens / max(seconds, 1e-9))


def completions_of(laps: Sequence[Lap]) -> list[Completion]:
    return [completion for lap in laps for completion in lap.completions]


def _tokens_and_seconds(laps: Sequence[Lap], batch: int) -> np.ndarray:
    return np.array([(lap.decoded, lap.decode_seconds if batch == 1 else lap.total_seconds) for lap in laps])


def _standing(name: str, laps: Sequence[Lap], plain: Sequence[Lap], batch: int, exact: bool) -> Standing:
    tokens = sum(lap.decoded for lap in laps)
    speed = name, tokens_per_second(laps, batch), speed_ratio(laps, plain, batch)
    prefill = sum(lap.prompt_tokens for lap in laps) / max(sum(lap.prompt_seconds for lap in laps), 1e-9)
    totals = sum(lap.total_seconds for lap in laps), tokens, prefill if batch == 1 else None
    if not (completions := completions_of(laps)):
        return Standing(*speed, *totals)
    rounds = [one for completion in completions for one in completion.rounds]
    count = max(len(rounds), 1)
    return Standing(
        *speed,
        *totals,
        identical=sum(
            (own.token_ids, own.text) == (other.token_ids, other.text)
            and (own.logprobs == other.logprobs or not exact)
            for own, other in zip(completions, completions_of(plain), strict=True)
        ),
        tokens_per_round=tokens / count,
        drafted_per_round=sum(one.drafted for one in rounds) / count,
        acceptance_by_position=tuple(
            sum(one.accepted > position for one in rounds) / count for position in range(_POSITIONS)
        ),
        proposers=dict(
            Counter[str](token.proposer for completion in completions for token in completion.tokens)
        ),
    )


def comparable(requests: Sequence[Request]) -> list[Request]:
    """Each distinct prompt once, with a seed, so that contenders can be compared token by token."""
    distinct = {request.prompt_token_ids: request for request in requests}.values()
    return [
        replace(request, sampling=replace(request.sampling, seed=index))
        if request.sampling.seed is None
        else request
        for index, request in enumerate(distinct)
    ]


def summarise(
    model: Model, requests: Sequence[Request], laps: Mapping[str, Sequence[Lap]], batch: int
) -> Benchmark:
    table = standings(laps, batch, model.target.exact)
    own = (standing for standing in table if standing.identical is not None)
    fastest = max(own, key=lambda standing: standing.tokens_per_second).name
    return Benchmark(
        model=model.checkpoint.source,
        backend=model.target.description,
        exact=model.target.exact,
        kernel_set=model.processor.kernel_set,
        threads=model.processor.threads,
        prompts=sum(len(lap.completions) for lap in next(iter(laps.values()))),
        batch=batch,
        temperature=requests[0].sampling.temperature,
        standings=table,
        fastest=fastest,
        margins={name: speed_ratio(laps[fastest], laps[name], batch) for name in laps if name != fastest},
    )
