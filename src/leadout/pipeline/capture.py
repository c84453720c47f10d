"""Answering prompts in order to capture what the target computes."""

import math
import statistics
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from leadout.captures import CaptureWriter, TapDtype
from leadout.captures.files import sha256
from leadout.captures.store import Lengths
from leadout.captures.writer import WINDOW
from leadout.cluster.capture import spread
from leadout.cluster.connection import Cluster
from leadout.cluster.engine_actor import Recipe
from leadout.decoding.requests import Completion, Request, Sampling
from leadout.errors import OptionError
from leadout.model import Model
from leadout.pipeline import synthetic
from leadout.pipeline.replay import replay_conversations
from leadout.pipeline.requests import GREEDY, PromptRequest, Prompts, as_prompts, as_seconds, usable_requests
from leadout.progress import OnProgress, Progress, silent
from leadout.prompts import Prompt
from leadout.prompts.related import related_groups
from leadout.training.destination import Captured, Destination, sampling_settings, template_settings

_ENOUGH_ROWS = 24
"""Beyond this batch a pass is bound by arithmetic, and a wider one only takes more memory."""
_CACHE_BYTES = 3 << 29
_HELD_TAPS_BYTES = 1 << 30
_REPEAT_TEMPERATURE = 0.7


def capture(
    model: Model,
    prompts: Prompts,
    out: str | Path,
    *,
    sampling: Sampling = GREEDY,
    raw: bool = False,
    minutes: float | None = None,
    tap_layers: Sequence[int] | None = None,
    tap_dtype: TapDtype = "q8_0",
    max_bytes: int | None = None,
    resume: bool = False,
    replay: bool = False,
    ray: str | None = None,
    workers: int | None = None,
    on_progress: OnProgress = silent,
) -> Captured:
    """Answer each prompt once, or as many as `minutes` allow, and store what a trainer needs.

    `replay` reads the replies that the prompts hold instead. Past `max_bytes` the oldest replies go;
    without it, the run stops at 40% of the free disk.
    `ray` is a cluster's HOST:PORT, `auto` or `local`, whose `workers` each load the model as `model` was.
    """
    require_one_machine(replay, ray)
    plan = CapturePlan(math.inf if minutes is None else as_seconds(minutes), cluster=Cluster.of(ray, workers))
    settings = {**template_settings(model, raw), **sampling_settings(sampling)}
    destination = Destination(Path(out), resume, tap_layers, tap_dtype, max_bytes, settings, rolling=False)
    if replay:
        return replay_conversations(
            model,
            as_prompts(prompts),
            destination,
            sampling=sampling,
            raw=raw,
            seconds=plan.seconds,
            on_progress=on_progress,
        )
    requests = usable_requests(model, prompts, sampling, raw, on_progress)
    return capture_requests(model, requests, destination, plan, on_progress)


def require_one_machine(replay: bool, ray: str | None) -> None:
    if replay and ray is not None:
        raise OptionError("--replay runs on one machine, so leave out --ray")


@dataclass(frozen=True)
class CapturePlan:
    seconds: float = math.inf
    passes: int = 1
    """How often to answer each request. The repeats end once the disk cap evicts a reply."""
    cluster: Cluster | None = None
    """Whose workers answer, in place of this process."""
    traffic_seconds: float = math.inf
    """After so long, traffic that is too varied gives way to synthetic prompts."""
    synthetic: int = 0
    """The most of those."""


class CaptureEngine(Protocol):
    """Gives each reply to the writer that it was made for."""

    @property
    def has_room(self) -> bool: ...

    @property
    def pending(self) -> int: ...

    def submit(self, request: Request, prompt: Prompt) -> None: ...

    def step(self) -> list[Completion]:
        """Returns soon, with the replies that ended."""

    def cancel_all(self) -> None:
        """The running replies are written as far as they got."""


_NewEngine = Callable[[CaptureWriter], CaptureEngine]


class _LocalEngine:
    def __init__(self, model: Model, batch: int, prefix_cache_bytes: int, writer: CaptureWriter) -> None:
        self._engine = model.engine(batch=batch, observer=writer, prefix_cache_bytes=prefix_cache_bytes)
        self._batch = batch

    @property
    def has_room(self) -> bool:
        return self.pending < self._batch

    @property
    def pending(self) -> int:
        return self._engine.pending

    def submit(self, request: Request, prompt: Prompt) -> None:
        self._engine.submit(request)

    def step(self) -> list[Completion]:
        return [completion for _, completion in self._engine.step()]

    def cancel_all(self) -> None:
        self._engine.cancel_all()


def capture_requests(
    model: Model,
    requests: Sequence[PromptRequest],
    destination: Destination,
    plan: CapturePlan,
    on_progress: OnProgress = silent,
) -> Captured:
    seconds, passes = plan.seconds, plan.passes
    context, full = model.target.context, False
    sizes = [(len(request.prompt_token_ids), request.sampling.max_tokens) for request in requests]
    lengths = [(prompt, min(reply, context - prompt)) for prompt, reply in sizes] * passes
    made_up = [(synthetic.PROMPT_TOKENS, synthetic.MAX_TOKENS)] * plan.synthetic
    with (
        _engines(model, destination, lengths, plan.cluster, on_progress) as engines_for,
        destination.open(model, "decode_capture", lengths + made_up, on_progress) as writer,
    ):
        engines, began = engines_for(writer), time.monotonic()
        stored = writer.finished | writer.deleted
        schedule = _Schedule(model, requests, plan, writer, destination.out)
        upcoming = (one for one in schedule if one.request.name not in stored)
        sequences, tokens = len(writer.finished), writer.tokens
        # However short the time, two replies are needed: one to train on, and one to check that by.
        while not writer.failure and ((elapsed := time.monotonic() - began) < seconds or sequences < 2):
            while engines.has_room and not full and (following := next(upcoming, None)):
                if full := destination.is_full(writer):
                    break
                request, prompt, documents, is_synthetic = following
                writer.attribute(
                    request.name, origin=prompt.origin, source_docs=documents, synthetic=is_synthetic
                )
                engines.submit(request, prompt)
            if not engines.pending:
                break
            for completion in engines.step():
                sequences, tokens = sequences + 1, tokens + len(completion.tokens)
            done = min(1.0, max(sequences / schedule.total, elapsed / max(seconds, 1e-9)))
            on_progress(Progress("capture", done, f"{sequences:,} replies, {tokens:,} tokens"))
        engines.cancel_all()
    on_progress(Progress("capture", 1.0, f"{len(writer.finished):,} replies, {writer.tokens:,} tokens"))
    return Captured.by(writer, full)


def _engines(
    model: Model,
    destination: Destination,
    lengths: Lengths,
    cluster: Cluster | None,
    on_progress: OnProgress,
) -> AbstractContextManager[_NewEngine]:
    batch = max(
        1, min(_ENOUGH_ROWS, _room_in_memory(model, lengths), destination.room_at_once(model, lengths))
    )
    prefix_bytes, layers = _prefix_bytes(model, lengths), destination.layers(model)
    if cluster is None:
        return nullcontext(partial(_LocalEngine, model, batch, prefix_bytes))
    batch = max(1, min(batch, _room_for_taps(model, lengths, len(layers))))
    identity, template = model.checkpoint.identity, model.checkpoint.tokenizer.chat_template.source
    recipe = Recipe(identity, model.weights, model.backend, template, layers, batch, prefix_bytes)
    return spread(cluster, recipe, model.processor.threads, on_progress)


class _Upcoming(NamedTuple):
    request: Request
    prompt: Prompt
    documents: tuple[str, ...] = ()
    synthetic: bool = False


class _Schedule:
    """What to answer next. Names are the same in every run, so that one can resume another."""

    def __init__(
        self,
        model: Model,
        requests: Sequence[PromptRequest],
        plan: CapturePlan,
        writer: CaptureWriter,
        out: Path,
    ) -> None:
        self._model, self._requests, self._plan, self._writer, self._out = model, requests, plan, writer, out
        self._judged_at = time.monotonic() + plan.traffic_seconds
        self.total = plan.passes * len(requests)

    def __iter__(self) -> Iterator[_Upcoming]:
        traffic = self._traffic()
        for upcoming in traffic:
            yield upcoming
            if time.monotonic() > self._judged_at and self._writer.tokens >= synthetic.JUDGED_TOKENS:
                break
        if self._plan.synthetic and self._is_varied():
            self.total += self._plan.synthetic
            yield from self._synthetic()
        yield from traffic

    def _is_varied(self) -> bool:
        self._writer.seal()
        return synthetic.is_varied(self._out)

    def _traffic(self) -> Iterator[_Upcoming]:
        """Later passes are sampled, since the same reply again would teach nothing."""
        documents = _shared_documents(self._requests)
        for turn in range(self._plan.passes):
            for index, request in enumerate(self._requests):
                sampling = request.sampling
                if turn:
                    if self._writer.evicted:
                        return
                    temperature = sampling.temperature or _REPEAT_TEMPERATURE
                    sampling = replace(sampling, temperature=temperature, seed=turn * len(documents) + index)
                # With the checksum, resuming on other prompts does not mistake them for those it has.
                name = f"p{index:06}-{turn}-{zlib.crc32(request.identity):08x}"
                named = Request(request.prompt_token_ids, sampling, name, constraint=request.constraint)
                yield _Upcoming(named, request.prompt, documents[index])

    def _synthetic(self) -> Iterator[_Upcoming]:
        thinking = self._requests[0].prompt.thinking
        for index, request in enumerate(
            synthetic.synthetic_requests(self._model, self._plan.synthetic, thinking)
        ):
            if self._writer.evicted:
                return
            named = Request(
                request.prompt_token_ids, request.sampling, f"s{index:06}", constraint=request.constraint
            )
            yield _Upcoming(named, request.prompt, synthetic=True)


def _shared_documents(requests: Sequence[PromptRequest]) -> list[tuple[str, ...]]:
    """A name that related requests share, which keeps them in one split. One group alone must fill both."""
    groups = related_groups([request.prompt for request in requests])
    names = {
        group: (f"conversation-{sha256(requests[group].identity)[:16]}",)
        for group, size in Counter(groups).items()
        if 1 < size < len(requests)
    }
    return [names.get(group, ()) for group in groups]


def _prefix_bytes(model: Model, lengths: Lengths) -> int:
    """Room for a few system prompts, with their taps."""
    longest = max(prompt for prompt, _ in lengths)
    return min(8 * longest * model.target.cache_bytes_per_token, _CACHE_BYTES // 2)


def _room_in_memory(model: Model, lengths: Lengths) -> int:
    return int(_CACHE_BYTES / (statistics.fmean(map(sum, lengths)) * model.target.cache_bytes_per_token))


def _room_for_taps(model: Model, lengths: Lengths, layers: int) -> int:
    """A worker keeps a sequence's taps, as float32, until it ends."""
    rows = max(min(prompt, WINDOW) + reply for prompt, reply in lengths)
    return _HELD_TAPS_BYTES // (4 * rows * layers * model.checkpoint.fit.hidden)
