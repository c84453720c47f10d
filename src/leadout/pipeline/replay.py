"""Capturing from logged conversations: the target reads each reply instead of writing it."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from leadout import kernels
from leadout.captures import CaptureWriter
from leadout.captures.files import sha256
from leadout.decoding.protocols import ROOT, Floats, Segment, Target, open_cache
from leadout.decoding.requests import Completion, FinishReason, Request, Sampling, Token
from leadout.errors import PromptError
from leadout.model import Model
from leadout.progress import OnProgress, Progress
from leadout.prompts import Message, Prompt
from leadout.prompts.skipping import Tally
from leadout.training.destination import Captured, Destination
from leadout.weights.tokenizer import Tokenizer

_ROWS_PER_PASS = 64


@dataclass(frozen=True)
class _LoggedTurn:
    request: Request
    reply: tuple[int, ...]
    finish_reason: FinishReason
    origin: str
    conversation: str
    """Names the opening, which all the turns of a conversation share, however often it was logged."""


def replay_conversations(
    model: Model,
    conversations: Iterable[Prompt],
    destination: Destination,
    *,
    sampling: Sampling,
    raw: bool,
    seconds: float,
    on_progress: OnProgress,
) -> Captured:
    """Store each distinct assistant message as a sequence, up to `sampling.max_tokens` of it."""
    turn_end = [] if raw else _turn_end(model.checkpoint.tokenizer)
    exchanges: dict[str, _LoggedTurn] = {}
    with Tally("conversations") as tally:
        for conversation in conversations:
            try:
                for exchange in _exchanges(model, conversation, sampling, raw, turn_end):
                    exchanges[exchange.request.name] = exchange
                tally.used += 1
            except PromptError as error:
                tally.skip(error)
    if not exchanges:
        raise PromptError(
            "there is nothing to replay: no prompt is a conversation with an assistant's reply to a user"
        )
    lengths = [(len(each.request.prompt_token_ids), len(each.reply)) for each in exchanges.values()]
    began, full = time.monotonic(), False
    with destination.open(model, "prefill_replay", lengths, on_progress) as writer:
        stored = writer.finished | writer.deleted
        for done, (name, exchange) in enumerate(exchanges.items(), 1):
            if name not in stored:
                if full := destination.is_full(writer):
                    break
                writer.attribute(name, origin=exchange.origin, source_docs=[exchange.conversation])
                _prefill(model.target, exchange, writer)
                on_progress(Progress("replay", done / len(exchanges), f"{done:,} replies"))
                if writer.failure or time.monotonic() - began >= seconds:
                    break
    return Captured.by(writer, full)


def _exchanges(
    model: Model, conversation: Prompt, sampling: Sampling, raw: bool, turn_end: Sequence[int]
) -> Iterator[_LoggedTurn]:
    messages, opening = (*conversation.messages, Message("assistant", conversation.reply)), ""
    for index, (before, message) in enumerate(pairwise(messages), 1):
        answers = before.role in ("user", "tool") and message.role == "assistant"
        if not (answers and (message.content.strip() or message.tool_calls)):
            continue
        asked = replace(conversation, messages=messages[:index], continue_final_message=False)
        [request] = model.requests([asked], sampling, raw=raw)
        prompt = request.prompt_token_ids
        if not (whole := _reply_tokens(model, asked, prompt, message, raw, turn_end)):
            continue
        reply = whole[: min(request.sampling.max_tokens, model.target.context - len(prompt))]
        opening = opening or _digest(prompt)
        yield _LoggedTurn(
            replace(request, name=f"r{_digest((len(prompt), *prompt, *reply))}"),
            reply,
            "stop" if reply == whole else "length",
            conversation.origin,
            f"conversation-{opening}",
        )


def _reply_tokens(
    model: Model, asked: Prompt, prompt: tuple[int, ...], reply: Message, raw: bool, turn_end: Sequence[int]
) -> tuple[int, ...]:
    """Calls and reasoning are spelt by the template. Nothing, if it cannot show a call after this prompt."""
    tokenizer = model.checkpoint.tokenizer
    try:
        if raw:
            return (*tokenizer.encode(reply.content)[len(tokenizer.start_tokens) :], *turn_end)
        if reply.tool_calls or reply.reasoning:
            answered = model.chat.render(replace(asked, messages=(*asked.messages, reply)), Sampling())
            tokens = answered.request.prompt_token_ids
            if tokens[: len(prompt)] == prompt:
                rest = tokens[len(prompt) :]
                ends = (place for place, token in enumerate(rest, 1) if token in tokenizer.end_tokens)
                return rest[: next(ends, 0)]
        return () if reply.tool_calls else (*tokenizer.encode_reply(reply.content), *turn_end)
    except PromptError as error:
        raise PromptError(f"{asked.origin}: {error}") from error


def _turn_end(tokenizer: Tokenizer) -> list[int]:
    """The token with which the chat template closes a reply, if it has one."""
    if not tokenizer.has_chat_template:
        return []
    question, answer = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}
    rest = tokenizer.encode_chat([question, answer, question])[len(tokenizer.encode_chat([question])) :]
    return [token for token in rest if token in tokenizer.end_tokens][:1]


def _digest(tokens: Sequence[int]) -> str:
    return sha256(np.array(tokens, "<i4").data)[:16]


def _prefill(target: Target, exchange: _LoggedTurn, writer: CaptureWriter) -> None:
    request, reply = exchange.request, exchange.reply
    prompt = request.prompt_token_ids
    inputs, scored = prompt + reply[:-1], list[Token]()
    cache, _ = open_cache(target, len(inputs))
    try:
        for first in range(0, len(inputs), _ROWS_PER_PASS):
            piece = inputs[first : first + _ROWS_PER_PASS]
            predicting = max(0, first + len(piece) - max(first, len(prompt) - 1))
            segment = Segment(cache, piece, range(ROOT, len(piece) - 1), predicting)
            logits, taps = target.forward([segment], writer.tap_layers)
            target.commit(cache, range(len(piece)))
            writer.on_rows(request, first, piece, taps)
            for row in logits:
                scored.append(_scored(reply[len(scored)], row, writer.top_logprobs))
    finally:
        target.close(cache)
    writer.on_finish(request, Completion(prompt, tuple(scored), "", exchange.finish_reason, (), 0.0))


def _scored(token: int, logits: Floats, alternatives: int) -> Token:
    normaliser, likeliest = kernels.log_sum_exp(logits), kernels.top(logits, alternatives)
    logprobs = logits[likeliest].astype(np.float64) - normaliser
    return Token(
        token, float(logits[token]) - normaliser, tuple(likeliest.tolist()), tuple(logprobs.tolist())
    )
