"""One request on its way through the engine."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from leadout.decoding.protocols import Drafter, Floats
from leadout.decoding.requests import Completion, FinishReason, Request, Round, Token
from leadout.decoding.sampler import Sampler
from leadout.decoding.trees import Tree
from leadout.weights.tokenizer import Tokenizer


class Running:
    def __init__(
        self, request: Request, drafter: Drafter | None, tokenizer: Tokenizer, context: int, alternatives: int
    ) -> None:
        prompt, sampling = request.prompt_token_ids, request.sampling
        self.request = request
        self.drafter = drafter
        self.sampling = replace(sampling, seed=secrets.randbits(63)) if sampling.seed is None else sampling
        self.on_text: Callable[[str], None] | None = None
        self.cache = -1
        self.cached = 0
        self.tokens: list[Token] = []
        self.finish_reason: FinishReason | None = None
        self._sampler = Sampler(self.sampling, prompt, max(alternatives, sampling.top_logprobs))
        self._limit = min(sampling.max_tokens, context - len(prompt))
        self._end_tokens = frozenset() if sampling.ignore_end_tokens else tokenizer.end_tokens
        self._stream = tokenizer.stream(prompt)
        self._text = ""
        self._shown = 0
        self._rounds: list[Round] = []
        self._first_token_at = self._last_token_at = 0.0

    @property
    def unread_prompt(self) -> Sequence[int]:
        return self.request.prompt_token_ids[self.cached :]

    @property
    def room(self) -> int:
        """How deep a draft can still be of use."""
        return self._limit - len(self.tokens) - 1

    def begin(self, logits: Floats) -> None:
        """Draw the first token, from the logits of the prompt's last."""
        self._append(self._sampler.draw(logits))
        self._first_token_at = self._last_token_at = time.perf_counter()

    def verify(self, tree: Tree, logits: Floats) -> list[int]:
        """Take the tokens that the tree yields, up to the first that ends the text. Returns their rows."""
        rows = []
        for row, token in tree.accept(lambda row: self._sampler.draw(logits[row])):
            rows.append(row)
            self._append(token)
            if self.finish_reason:
                break
        accepted = len(rows) - (self.tokens[-1].proposer == "target")
        self._rounds.append(Round(len(tree.tokens) - 1, tree.depth, accepted))
        self._last_token_at = time.perf_counter()
        return rows

    def fresh_text(self) -> str:
        """The text since the last call, less any end that may yet turn out to begin a stop string."""
        end = len(self._text)
        if not self.finish_reason and (stops := self.sampling.stop):
            starts = range(max(self._shown, end - max(map(len, stops))), end)
            end = next((i for i in starts if any(stop.startswith(self._text[i:]) for stop in stops)), end)
        fresh, self._shown = self._text[self._shown : end], end
        return fresh

    def completion(self) -> Completion:
        return Completion(
            prompt_token_ids=self.request.prompt_token_ids,
            tokens=tuple(self.tokens),
            text=self._text,
            finish_reason=self.finish_reason or "cancelled",
            rounds=tuple(self._rounds),
            decode_seconds=self._last_token_at - self._first_token_at,
        )

    def _append(self, token: Token) -> None:
        self.tokens.append(token)
        searched = len(self._text)
        if token.id in self._end_tokens:
            self.finish_reason = "stop"
        else:
            self._text += self._stream.push(token.id)
            if len(self.tokens) == self._limit:
                self.finish_reason = "length"
        if self.finish_reason:
            self._text += self._stream.flush()
        starts = [self._text.find(stop, max(0, searched - len(stop) + 1)) for stop in self.sampling.stop]
        if found := [start for start in starts if start >= 0]:
            self._text = self._text[: min(found)]
            self.finish_reason = "stop"
