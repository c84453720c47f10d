"""The one step: schedule, draft, verify, commit."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from leadout.decoding.budget import CostCurve
from leadout.decoding.drafting import DraftEstimate, DraftPlanner, Drafts
from leadout.decoding.prefix_cache import Prefix, open_prefix_cache
from leadout.decoding.protocols import (
    ROOT,
    Drafter,
    DraftToken,
    Floats,
    Observer,
    Pass,
    Segment,
    Target,
    Tree,
    open_cache,
    select_taps,
)
from leadout.decoding.requests import Completion, Request
from leadout.decoding.scheduler import (
    PrefillScheduler,
    SizedCaches,
    choose_running,
    positions_for,
    positions_of,
    tokens_for,
)
from leadout.decoding.sequence import NO_CACHE, OnText, OnTokens, RequestState
from leadout.errors import OptionError, PromptError
from leadout.weights.tokenizer import Tokenizer

MAX_BATCH = 256


class StepResult(NamedTuple):
    """A step without prefill, by the wall clock."""

    seconds: float
    requests: int
    tokens: int


class BatchItem(NamedTuple):
    """One request's rows in a pass."""

    sequence: RequestState
    segment: Segment
    tree: Tree | None
    """None for a chunk of the prompt."""

    @classmethod
    def prefill(cls, sequence: RequestState, rows: int) -> "BatchItem":
        chunk = sequence.text()[sequence.cached : sequence.cached + rows]
        logit_rows = rows if sequence.scoring else int(rows == sequence.unread and not sequence.tokens)
        return cls(sequence, Segment(sequence.cache, chunk, range(ROOT, rows - 1), logit_rows), None)

    @classmethod
    def decode(cls, sequence: RequestState, draft_tokens: Sequence[DraftToken]) -> "BatchItem":
        tree = Tree.grow(sequence.tokens[-1].id, draft_tokens, sequence.room)
        return cls(sequence, Segment(sequence.cache, tree.tokens, tree.parents, len(tree.tokens)), tree)


class Engine:
    """Decodes up to `batch` requests at once, each joining as soon as another leaves.

    Not thread-safe, and callbacks must not call back into it.
    """

    def __init__(
        self,
        target: Target,
        tokenizer: Tokenizer,
        *,
        batch: int = 1,
        observer: Observer | None = None,
        costs: CostCurve | None = None,
        prefix_cache_bytes: int = 0,
        kv_positions: int | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`costs` learn from the passes, so engines on one target do well to share them.

        `prefix_cache_bytes` caps the KV blocks and taps that are kept for later requests. 0 keeps none.
        `kv_positions` caps the running requests' caches. Past it, some wait, or are preempted and recomputed.
        """
        if not 1 <= batch <= MAX_BATCH:
            raise OptionError(f"batch must be between 1 and {MAX_BATCH}, not {batch}")
        self._target = target
        self._tokenizer = tokenizer
        self._batch = batch
        self._observer = observer
        self._costs = costs or CostCurve()
        self._planner = DraftPlanner(target, self._costs, clock)
        self._prefixes = open_prefix_cache(target, prefix_cache_bytes)
        self._kv_positions = kv_positions
        self._sized = target if isinstance(target, SizedCaches) else None
        self.clock = clock
        self._prefill = PrefillScheduler(shrink=target.exact)
        self._sequences: list[RequestState] = []
        """Waiting and running, oldest first."""
        self._running: list[RequestState] = []
        self._replan = False
        self.last_step: StepResult | None = None

    @property
    def waiting(self) -> int:
        return self.pending - self.running

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def pending(self) -> int:
        return len(self._sequences)

    @property
    def prefix_cache_used(self) -> int:
        """In bytes."""
        return self._prefixes.used_bytes if self._prefixes else 0

    def submit(
        self,
        request: Request,
        drafter: Drafter | None = None,
        on_text: OnText | None = None,
        on_tokens: OnTokens | None = None,
        *,
        urgent: bool = False,
    ) -> None:
        """`on_text` gets the completion's text piece by piece, as each becomes final.

        `on_tokens` gets the tokens that a step added, along with that piece, which may be empty.
        An `urgent` request joins the batch at once, even a full one.
        """
        check_request(request, self._target)
        self._require_room(request)
        observer = self._observer if request.observed else None
        sequence = RequestState(request, drafter, observer, self._tokenizer, self._target.context)
        sequence.on_text, sequence.on_tokens = on_text, on_tokens
        sequence.urgent = urgent
        self._sequences.append(sequence)
        self._replan = True

    def step(self) -> list[tuple[Request, Completion]]:
        """Advance every running request by one pass, and return those that finished."""
        prefill, decoding = self._schedule()
        self.last_step = None
        if prefill or decoding:
            started = self.clock()
            # A step with prefill is already bound by arithmetic, so no draft token rides free in it.
            drafts = Drafts({}) if prefill else self._planner.draft(decoding)
            batch = [BatchItem.prefill(sequence, rows) for sequence, rows in prefill.items()]
            batch += [BatchItem.decode(sequence, drafts.chosen.get(sequence, ())) for sequence in decoding]
            tap_layers = sorted({layer for item in batch for layer in item.sequence.tap_layers})
            result = self._verify(batch, tap_layers)
            accepted = self._commit(batch, result, tap_layers, drafts)
            self._planner.record(drafts, accepted, len(decoding))
            seconds = self.clock() - started
            self._prefill.record(prefill, seconds)
            if not prefill:
                self.last_step = StepResult(seconds, len(decoding), len(decoding) + sum(accepted.values()))
        return [self._release(sequence) for sequence in list(self._running) if sequence.finish_reason]

    def estimate_draft(self, drafter: Drafter, key: int) -> DraftEstimate:
        """The round that this drafter would give one of its requests, were it alone. Nothing is verified."""
        return self._planner.estimate(drafter, key)

    def forget_prefixes(self) -> None:
        if self._prefixes:
            self._prefixes.clear()

    def cancel(self, request: Request) -> Completion | None:
        """Return what a waiting or running request has so far, or None if it has already ended."""
        sequence = next((one for one in self._sequences if one.request is request), None)
        return self._release(sequence)[1] if sequence else None

    def cancel_all(self) -> list[tuple[Request, Completion]]:
        """Drop the requests that never ran, and return what the others have so far."""
        self._sequences = [one for one in self._sequences if one.begun]
        return [self._release(sequence) for sequence in list(self._sequences)]

    def run(
        self, requests: Iterable[Request], drafter: Drafter | None = None, on_text: OnText | None = None
    ) -> Generator[Completion, None, None]:
        """Complete the requests and yield them in their order.

        A request that failed raises its error in its turn. That, or closing the generator, cancels the rest.
        """
        upcoming = iter(requests)
        order: deque[Request] = deque()
        finished: dict[Request, Completion] = {}
        try:
            while True:
                while self.pending < self._batch and (request := next(upcoming, None)):
                    # A copy, since the caller may list one request twice.
                    order.append(replace(request))
                    self.submit(order[-1], drafter, on_text)
                if not order:
                    return
                finished.update(self.step())
                while order and order[0] in finished:
                    completion = finished.pop(order.popleft())
                    if completion.error:
                        raise completion.error
                    yield completion
        finally:
            self.cancel_all()

    def _require_room(self, request: Request) -> None:
        longest = min(len(request.prompt_token_ids) + request.sampling.max_tokens, self._target.context)
        limit = self._kv_positions
        if limit is not None and positions_for(longest, self._sized) > limit:
            most = tokens_for(limit, longest, self._sized)
            raise PromptError(f"a prompt and reply of {longest} tokens exceed the KV cache's {most}")

    def _schedule(self) -> tuple[dict[RequestState, int], list[RequestState]]:
        """The rows of each prompt to prefill, and the requests to decode."""
        for sequence in [one for one in self._running if one.length > one.longest]:
            self._close_cache(sequence)  # It is read again, as after a preemption.
            self._replan = True
        limit = self._kv_positions
        if self._replan or (
            limit is not None and sum(positions_of(one, self._sized) for one in self._running) > limit
        ):
            self._plan()
        for sequence in self._running:
            if sequence.unread:
                sequence.skip_cached()
        healthy = [sequence for sequence in self._running if not sequence.error]
        return self._prefill.chunks(healthy), [sequence for sequence in healthy if not sequence.unread]

    def _plan(self) -> None:
        everyone = self._sequences
        chosen = choose_running(
            [one for one in everyone if not one.urgent], self._batch, self._kv_positions, self._sized
        )
        chosen += [one for one in everyone if one.urgent]
        for sequence in set(self._running).difference(chosen):
            self._close_cache(sequence)
        for sequence in chosen:
            if sequence.cache == NO_CACHE:
                self._admit(sequence)
        self._running, self._replan = chosen, False

    def _admit(self, sequence: RequestState) -> None:
        cache, sequence.longest = open_cache(self._target, sequence.length)
        sequence.cache = cache
        self._running.append(sequence)
        if self._prefixes:
            # Caches of different kinds share no blocks.
            tenant, layers = f"{sequence.longest} {sequence.request.tenant}", sequence.tap_layers
            sequence.prefix = Prefix(self._prefixes, tenant, sequence.text(), cache, layers)
        if not sequence.begun:
            sequence.start(cache)

    def _close_cache(self, sequence: RequestState) -> None:
        if sequence.cache != NO_CACHE:
            self._running.remove(sequence)
            self._target.close(sequence.cache)
            sequence.cache, sequence.prefix, sequence.cached = NO_CACHE, None, 0

    def _verify(self, batch: Sequence[BatchItem], tap_layers: Sequence[int]) -> Pass:
        started = self.clock()
        result = self._target.forward([item.segment for item in batch], tap_layers)
        if all(item.tree for item in batch) and any(item.sequence.drafter for item in batch):
            self._costs.observe(len(result.logits), self.clock() - started)
        return result

    def _commit(
        self, batch: Sequence[BatchItem], result: Pass, tap_layers: list[int], drafts: Drafts
    ) -> dict[RequestState, int]:
        """Returns how many draft tokens each request accepted."""
        logits, taps = result
        accepted = {}
        for item in batch:
            sequence, segment, tree = item
            if tree and sequence in drafts.chosen:
                sequence.share_logits(tree, logits[: segment.logit_rows])
            try:
                accepted[sequence] = self._keep(item, logits, taps, tap_layers)
            except Exception as error:
                sequence.fail(error)
            sequence.deliver()
            logits, taps = logits[segment.logit_rows :], taps[len(segment.tokens) :]
        return accepted

    def _keep(self, item: BatchItem, logits: Floats, taps: Floats, tap_layers: list[int]) -> int:
        """Commit the chunk of the prompt, or the accepted branch."""
        sequence, segment, tree = item
        known = len(sequence.tokens)
        if tree:
            rows = sequence.verify(tree, logits)
        else:
            rows = list(range(len(segment.tokens)))
            if sequence.scoring:
                sequence.score(logits[: segment.logit_rows])
            if len(rows) == sequence.unread and not sequence.tokens:
                sequence.begin(logits[segment.logit_rows - 1])
        self._target.commit(sequence.cache, rows)
        inputs = [segment.tokens[row] for row in rows]
        kept = select_taps(taps[rows], tap_layers, sequence.tap_layers)
        if sequence.prefix:
            sequence.prefix.extend(inputs, kept)
        sequence.advance(inputs, kept, [token.id for token in sequence.tokens[known:]])
        return len(rows) - 1 if tree else 0

    def _release(self, sequence: RequestState) -> tuple[Request, Completion]:
        self._sequences.remove(sequence)
        self._replan = True
        self._close_cache(sequence)
        if sequence.begun:
            sequence.finish()
        return sequence.request, sequence.completion()


def check_request(request: Request, target: Target) -> None:
    prompt, name = request.prompt_token_ids, request.name or "the prompt"
    if not prompt:
        raise PromptError(f"{name} has no tokens")
    if len(prompt) >= target.context:
        raise PromptError(
            f"{name} has {len(prompt)} tokens, which leaves no room for a reply "
            f"in the model's context of {target.context}"
        )
    if min(prompt) < 0 or max(prompt) >= target.vocab:
        raise PromptError(f"{name} holds token ids outside the vocabulary of {target.vocab}")
    if any(not 0 <= token < target.vocab for token in request.sampling.logit_bias):
        raise OptionError(f"logit_bias names token ids outside the vocabulary of {target.vocab}")
    if request.constraint and request.sampling.ignore_end_tokens:
        raise OptionError("a constrained reply has to end, so it cannot ignore end tokens")
