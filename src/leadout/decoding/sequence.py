"""One request on its way through the engine."""

import logging
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress

from leadout.decoding.prefix_cache import Prefix
from leadout.decoding.protocols import (
    Adaptive,
    Drafter,
    Floats,
    Observer,
    Proposal,
    Proposing,
    Tree,
    select_taps,
)
from leadout.decoding.requests import Completion, FinishReason, HistoryUpdate, Matcher, Request, Round, Token
from leadout.decoding.sampler import Sampler
from leadout.weights.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


class ReplyText:
    """Cut at the first stop string. Holds back any end that may yet begin one, and searches only that."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._final: list[str] = []
        self._held = ""
        self._visible = b""
        """A flag for each character that is held."""
        self._shown = 0

    def __str__(self) -> str:
        return "".join([*self._final, *compress(self._held, self._visible)])

    def extend(self, piece: str, control: str = "") -> bool:
        """Returns whether a stop string has now appeared.

        `control` spells a control token, which is never shown, but counts if a stop string names it.
        """
        if not self._stops:
            self._final.append(piece)
            return False
        if not any(control in stop for stop in self._stops):
            control = ""
        self._held += piece + control
        self._visible += b"\1" * len(piece) + b"\0" * len(control)
        if found := [start for stop in self._stops if (start := self._held.find(stop)) >= 0]:
            self._settle(min(found))
            self._held, self._visible = "", b""
            return True
        self._settle(min(start_of_unfinished(stop, self._held) for stop in self._stops))
        return False

    def close(self) -> None:
        self._settle(len(self._held))

    def fresh(self) -> str:
        """What has become final since the last call."""
        first, self._shown = self._shown, len(self._final)
        return "".join(self._final[first:])

    def _settle(self, end: int) -> None:
        self._final.append("".join(compress(self._held[:end], self._visible)))
        self._held, self._visible = self._held[end:], self._visible[end:]


def start_of_unfinished(marker: str, text: str) -> int:
    """Where the longest end of `text` that begins `marker` starts, or the text's length."""
    start = text.find(marker[0], max(0, len(text) - len(marker)))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)


OnText = Callable[[str], None]
OnTokens = Callable[[Sequence[Token], str], None]

NO_CACHE = -1


class RequestState:
    """Keeps its drafter and observer informed. A drafter that fails is dismissed, at a cost in speed only."""

    def __init__(
        self,
        request: Request,
        drafter: Drafter | None,
        observer: Observer | None,
        tokenizer: Tokenizer,
        context: int,
    ) -> None:
        prompt, sampling = request.prompt_token_ids, request.sampling
        self.request = request
        self.drafter = drafter
        self.adaptive = drafter if isinstance(drafter, Adaptive) else None
        self._proposing = drafter if isinstance(drafter, Proposing) else None
        self.observer = observer
        self.tap_layers = sorted({layer for one in (drafter, observer) if one for layer in one.tap_layers})
        self.sampling = replace(sampling, seed=secrets.randbits(63)) if sampling.seed is None else sampling
        self.on_text: OnText | None = None
        self.on_tokens: OnTokens | None = None
        self.urgent = False
        self.cache = NO_CACHE
        self.longest = context
        """The length of text that its present cache can take."""
        self.key = NO_CACHE
        """What the drafter knows it by: its first cache, since a preemption gives it another."""
        self.prefix: Prefix | None = None
        self.matcher: Matcher | None = None
        self.cached = 0
        self.announced = 0
        """The positions that the drafter and observer have had. After a preemption, more than `cached`."""
        self.reused = 0
        self.tokens: list[Token] = []
        self._scored_prompt: list[Token] = []
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        alternatives = max(observer.top_logprobs if observer else 0, sampling.top_logprobs)
        self._sampler = Sampler(self.sampling, prompt, alternatives)
        self._proposals: Sequence[Proposal] = ()
        self._limit = min(sampling.max_tokens, context - len(prompt))
        self._end_tokens = frozenset() if sampling.ignore_end_tokens else tokenizer.end_tokens
        self._markers = request.constraint.markers if request.constraint else ()
        self._stream = tokenizer.stream(prompt, self._markers)
        self._control_text = tokenizer.control_text
        self._text = ReplyText(sampling.stop)
        self._delivered = 0
        self._history_update: HistoryUpdate | None = None
        self._rounds: list[Round] = []
        self._first_token_at = self._last_token_at = 0.0

    @property
    def begun(self) -> bool:
        return self.key != NO_CACHE

    @property
    def unread(self) -> int:
        """What is left to prefill: of the prompt, and after a preemption of all but the newest token."""
        return len(self.request.prompt_token_ids) + max(0, len(self.tokens) - 1) - self.cached

    @property
    def scoring(self) -> bool:
        """Whether tokens of the prompt still need their log-probabilities."""
        request = self.request
        return request.prompt_logprobs and len(self._scored_prompt) < len(request.prompt_token_ids) - 1

    @property
    def room(self) -> int:
        """How deep a draft can still be of use."""
        return min(self._limit - len(self.tokens) - 1, self.longest - self.length)

    @property
    def length(self) -> int:
        return len(self.request.prompt_token_ids) + len(self.tokens)

    def text(self) -> Sequence[int]:
        prompt = self.request.prompt_token_ids
        return (*prompt, *(token.id for token in self.tokens)) if self.tokens else prompt

    def start(self, key: int) -> None:
        self.key = key
        self._tell_drafter(lambda drafter: drafter.start(key, self.request.prompt_token_ids, self.sampling))

    def skip_cached(self) -> None:
        """Move past what the prefix cache holds by now."""
        if not self.prefix or self.scoring:
            return
        text, announced = self.text(), self.announced
        try:
            for taps in self.prefix.reuse():
                self.advance(text[self.cached : self.cached + len(taps)], taps, ())
        except Exception as error:
            self.fail(error)
        self.reused += self.announced - announced

    def advance(self, inputs: Sequence[int], taps: Floats, generated: Sequence[int]) -> None:
        """Pass on new positions, whether they were computed or found in the prefix cache."""
        first, layers = self.announced, self.tap_layers
        recomputed = first - self.cached
        self.cached += len(inputs)
        if self.cached <= first:
            return
        inputs, taps, self.announced = inputs[recomputed:], taps[recomputed:], self.cached
        self._tell_drafter(
            lambda drafter: drafter.advance(
                self.key, select_taps(taps, layers, drafter.tap_layers), generated
            )
        )
        if observer := self.observer:
            observer.on_rows(self.request, first, inputs, select_taps(taps, layers, observer.tap_layers))

    def share_logits(self, tree: Tree, logits: Floats) -> None:
        if adaptive := self.adaptive:
            self._tell_drafter(lambda _: adaptive.observe(self.key, tree, logits))

    def finish(self) -> None:
        """The observer goes first, since a request that it fails must not be learnt from."""
        if self.observer:
            completion = self.completion()
            try:
                self.observer.on_finish(
                    self.request, replace(completion, tokens=(), text="") if self.error else completion
                )
            except Exception as error:
                self.fail(error)
        if self.error:
            self._abandon_drafter()
        elif self.drafter:
            try:
                self._history_update = self.drafter.finish(self.key)
            except Exception:
                self.dismiss_drafter()

    def dismiss_drafter(self) -> None:
        """Call it while handling the drafter's exception."""
        _log.exception("a drafter failed, so decoding goes on without it")
        self._abandon_drafter()

    def score(self, logits: Floats) -> None:
        """Take the logits of the prompt's next chunk. After a preemption, some are known already."""
        known = len(self._scored_prompt)
        following = self.request.prompt_token_ids[known + 1 : self.cached + len(logits) + 1]
        self._scored_prompt += map(self._sampler.score, logits[known - self.cached :], following)

    def begin(self, logits: Floats) -> None:
        """Draw the first token, from the logits of the prompt's last."""
        if self.request.prefill_only:
            self.finish_reason = "length"
            return
        if self.request.constraint:
            self.matcher = self.request.constraint.start()
        self._append(self._draw(logits))
        self._first_token_at = self._last_token_at = time.perf_counter()

    def verify(self, tree: Tree, logits: Floats) -> list[int]:
        """Take the tokens that the tree yields, up to the first that ends the text. Returns their rows."""
        if self.sampling.temperature and self._proposing:
            self._proposals = self._proposing.proposals(self.key)
        rows = []
        for row, token in tree.accept(lambda row: self._draw(logits[row])):
            rows.append(row)
            self._append(token)
            if self.finish_reason:
                break
        self._proposals = ()
        accepted = len(rows) - (self.tokens[-1].proposer == "target")
        self._rounds.append(Round(len(tree.tokens) - 1, tree.depth, accepted))
        self._last_token_at = time.perf_counter()
        return rows

    def deliver(self) -> None:
        """Hand the caller any new tokens, and the text that has become final."""
        if self._delivered == len(self.tokens) or not (self.on_text or self.on_tokens):
            return
        tokens, text = self.tokens[self._delivered :], self._text.fresh()
        self._delivered = len(self.tokens)
        try:
            if self.on_text and text:
                self.on_text(text)
            if self.on_tokens:
                self.on_tokens(tokens, text)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.finish_reason, self.error = "error", self.error or error

    def completion(self) -> Completion:
        return Completion(
            prompt_token_ids=self.request.prompt_token_ids,
            tokens=tuple(self.tokens),
            text=str(self._text),
            finish_reason=self.finish_reason or "cancelled",
            rounds=tuple(self._rounds),
            decode_seconds=self._last_token_at - self._first_token_at,
            cached_tokens=self.reused,
            error=self.error,
            history_update=self._history_update,
            scored_prompt=tuple(self._scored_prompt),
        )

    def _tell_drafter(self, tell: Callable[[Drafter], None]) -> None:
        if self.drafter:
            try:
                tell(self.drafter)
            except Exception:
                self.dismiss_drafter()

    def _abandon_drafter(self) -> None:
        """Starting over leaves the drafter no reply to learn from."""
        drafter, self.drafter, self.adaptive, self._proposing = self.drafter, None, None, None
        if drafter:
            with suppress(Exception):
                drafter.start(self.key, self.request.prompt_token_ids, self.sampling)
            with suppress(Exception):
                drafter.finish(self.key)

    def _draw(self, logits: Floats) -> Token:
        proposal = self._proposals[0] if self._proposals else None
        token = self._sampler.draw(logits, self.matcher.allowed() if self.matcher else None, proposal)
        # A proposal holds only after the ones before it.
        self._proposals = self._proposals[1:] if proposal and proposal.token == token.id else ()
        if self.matcher:
            self.matcher.take(token.id)
        return token

    def _append(self, token: Token) -> None:
        self.tokens.append(token)
        if token.id in self._end_tokens:
            self.finish_reason, piece = "stop", self._stream.flush()
        elif len(self.tokens) == self._limit:
            self.finish_reason, piece = "length", self._stream.push(token.id) + self._stream.flush()
        else:
            piece = self._stream.push(token.id)
        control = "" if token.id in self._markers else self._control_text(token.id)
        if self._text.extend(piece, control):
            self.finish_reason = "stop"
        elif self.finish_reason:
            self._text.close()
