"""The one step: schedule, draft, verify, commit."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

from leadout.decoding.protocols import ROOT, Drafter, Floats, Guess, Observer, Pass, Segment, Target
from leadout.decoding.requests import Completion, Request
from leadout.decoding.trees import Tree
from leadout.engine.budget import Budget
from leadout.engine.costs import CostCurve
from leadout.engine.sequence import Running
from leadout.errors import OptionError, PromptError
from leadout.weights.tokenizer import Tokenizer

MAX_BATCH = 256
PROMPT_ROWS_PER_STEP = 128

OnText = Callable[[str], None]


class _Work(NamedTuple):
    sequence: Running
    segment: Segment
    tree: Tree | None
    """None for a piece of the prompt."""


class Engine:
    """Decodes up to `batch` requests at once, each joining as soon as another leaves. Not thread-safe."""

    def __init__(
        self,
        target: Target,
        tokenizer: Tokenizer,
        *,
        batch: int = 1,
        observer: Observer | None = None,
        costs: CostCurve | None = None,
    ) -> None:
        """Without `costs`, they are probed when the first request with a drafter arrives."""
        if not 1 <= batch <= MAX_BATCH:
            raise OptionError(f"batch must be between 1 and {MAX_BATCH}, not {batch}")
        self._target = target
        self._tokenizer = tokenizer
        self._batch = batch
        self._observer = observer
        self._budget = Budget(costs) if costs else None
        self._waiting: deque[Running] = deque()
        self._running: list[Running] = []

    @property
    def pending(self) -> int:
        """How many requests are waiting or running."""
        return len(self._waiting) + len(self._running)

    def submit(self, request: Request, drafter: Drafter | None = None, on_text: OnText | None = None) -> None:
        """`on_text` gets the completion's text piece by piece, as each becomes final."""
        check_request(request, self._target)
        if drafter and not self._budget:
            self._budget = Budget(CostCurve.probe(self._target))
        alternatives = self._observer.top_logprobs if self._observer else 0
        sequence = Running(request, drafter, self._tokenizer, self._target.context, alternatives)
        sequence.on_text = on_text
        self._waiting.append(sequence)

    def step(self) -> list[tuple[Request, Completion]]:
        """Advance every running request by one pass, and return those that finished."""
        reading, decoding = self._schedule()
        if not reading and not decoding:
            return []
        started = time.perf_counter()
        drafts = self._draft(decoding, other_rows=sum(len(work.segment.tokens) for work in reading))
        drafting_seconds = time.perf_counter() - started
        works = reading + [_tree_work(sequence, drafts.get(sequence, ())) for sequence in decoding]
        tap_layers = self._tap_layers()
        result = self._verify(works, tap_layers)
        accepted = self._commit(works, result, tap_layers)
        if self._budget and drafts:
            self._budget.record_drafts(list(drafts.values()), accepted, len(decoding), drafting_seconds)
        return [self._release(sequence) for sequence in list(self._running) if sequence.finish_reason]

    def cancel_all(self) -> list[tuple[Request, Completion]]:
        """Drop the waiting requests, and return what the running ones have so far."""
        self._waiting.clear()
        return [self._release(sequence) for sequence in list(self._running)]

    def run(
        self, requests: Iterable[Request], drafter: Drafter | None = None, on_text: OnText | None = None
    ) -> Generator[Completion, None, None]:
        """Complete the requests and yield them in their order. Closing the generator cancels the rest."""
        upcoming = iter(requests)
        order: deque[Request] = deque()
        finished: dict[Request, Completion] = {}
        try:
            while True:
                while self.pending < self._batch and (request := next(upcoming, None)):
                    # A copy, since the caller may list one request twice.
                    order.append(Request(request.prompt_token_ids, request.sampling, request.name))
                    self.submit(order[-1], drafter, on_text)
                if not order:
                    return
                finished.update(self.step())
                while order and order[0] in finished:
                    yield finished.pop(order.popleft())
        finally:
            self.cancel_all()

    def _schedule(self) -> tuple[list[_Work], list[Running]]:
        while self._waiting and len(self._running) < self._batch:
            sequence = self._waiting.popleft()
            sequence.cache = self._target.open()
            self._running.append(sequence)
            if sequence.drafter:
                sequence.drafter.start(sequence.cache, sequence.request.prompt_token_ids, sequence.sampling)
        reading, room = [], PROMPT_ROWS_PER_STEP
        for sequence in self._running:
            if room and (unread := sequence.unread_prompt):
                piece = unread[:room]
                room -= len(piece)
                segment = Segment(
                    sequence.cache, piece, range(ROOT, len(piece) - 1), len(piece) == len(unread)
                )
                reading.append(_Work(sequence, segment, None))
        return reading, [sequence for sequence in self._running if sequence.tokens]

    def _draft(self, decoding: Sequence[Running], other_rows: int) -> dict[Running, list[Guess]]:
        by_drafter: dict[Drafter, list[Running]] = {}
        for sequence in decoding:
            if sequence.drafter and sequence.room:
                by_drafter.setdefault(sequence.drafter, []).append(sequence)
        # A step that reads a prompt is already bound by arithmetic, so no guess rides free in it.
        if other_rows or not by_drafter or not self._budget or not self._budget.wants_drafts(len(decoding)):
            return {}
        offers: dict[Running, Iterator[Guess]] = {}
        for drafter, group in by_drafter.items():
            offers.update(zip(group, drafter.propose([sequence.cache for sequence in group]), strict=True))
        return dict(zip(offers, self._budget.choose(list(offers.values()), len(decoding)), strict=True))

    def _tap_layers(self) -> list[int]:
        listeners = [self._observer, *(sequence.drafter for sequence in self._running)]
        return sorted({layer for listener in listeners if listener for layer in listener.tap_layers})

    def _verify(self, works: Sequence[_Work], tap_layers: Sequence[int]) -> Pass:
        started = time.perf_counter()
        result = self._target.forward([work.segment for work in works], tap_layers)
        if self._budget and all(work.tree for work in works):
            self._budget.record_pass(len(result.logits), time.perf_counter() - started)
        return result

    def _commit(self, works: Sequence[_Work], result: Pass, tap_layers: list[int]) -> int:
        """Keep each request's accepted branch. Returns how many guesses that took in."""
        logits, taps = result
        accepted = 0
        for sequence, segment, tree in works:
            known = len(sequence.tokens)
            if tree:
                rows = sequence.verify(tree, logits)
                accepted += len(rows) - 1
            else:
                rows = list(range(len(segment.tokens)))
                if segment.logit_rows:
                    sequence.begin(logits[0])
            self._target.commit(sequence.cache, rows)
            kept = taps[rows]
            if drafter := sequence.drafter:
                generated = [token.id for token in sequence.tokens[known:]]
                drafter.advance(sequence.cache, _select(kept, tap_layers, drafter.tap_layers), generated)
            if observer := self._observer:
                inputs = [segment.tokens[row] for row in rows]
                observed = _select(kept, tap_layers, observer.tap_layers)
                observer.on_rows(sequence.request, sequence.cached, inputs, observed)
            if sequence.on_text and (text := sequence.fresh_text()):
                sequence.on_text(text)
            sequence.cached += len(rows)
            logits, taps = logits[segment.logit_rows :], taps[len(segment.tokens) :]
        return accepted

    def _release(self, sequence: Running) -> tuple[Request, Completion]:
        self._running.remove(sequence)
        self._target.close(sequence.cache)
        completion = sequence.completion()
        if sequence.drafter:
            sequence.drafter.finish(sequence.cache)
        if self._observer:
            self._observer.on_finish(sequence.request, completion)
        return sequence.request, completion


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


def _tree_work(sequence: Running, guesses: Sequence[Guess]) -> _Work:
    tree = Tree.grow(sequence.tokens[-1].id, guesses, sequence.room)
    return _Work(sequence, Segment(sequence.cache, tree.tokens, tree.parents, len(tree.tokens)), tree)


def _select(taps: Floats, layers: list[int], wanted: Sequence[int]) -> Floats:
    return taps if layers == list(wanted) else taps[:, [layers.index(layer) for layer in wanted]]
