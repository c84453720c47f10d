"""The routes and replies of Ollama's API."""

import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from leadout.constraints import Content, Reasoning
from leadout.decoding.requests import Completion
from leadout.prompts.bodies.fields import Lenient
from leadout.prompts.bodies.ollama import OllamaBody, OllamaChatBody, OllamaGenerateBody
from leadout.server.answering import Answerer
from leadout.server.apis.replies import ReplyContext, encode
from leadout.server.engine_thread import Update
from leadout.server.errors import ApiError, JsonObject

API_VERSION = "0.12.11"
"""The release of Ollama whose API this is. Clients choose their features by it."""
_NEVER = "2999-01-01T00:00:00Z"


class ModelBody(Lenient):
    model: Annotated[str, Field(validation_alias=AliasChoices("model", "name"))]


def ollama_routes(answerer: Answerer) -> APIRouter:
    routes, catalog = APIRouter(), answerer.catalog

    async def answer(body: OllamaBody, request: Request) -> Response:
        context = request.state.request_context
        if not body.only_loads:
            return await answerer.answer(body, partial(OllamaWriter, body, context.began), context)
        answerer.accept(body, body.model)
        return _one_line(_part(body, catalog.name) | {"done": True, "done_reason": "load"})

    @routes.post("/api/chat")
    async def chat(body: OllamaChatBody, request: Request) -> Response:
        return await answer(body, request)

    @routes.post("/api/generate")
    async def generate(body: OllamaGenerateBody, request: Request) -> Response:
        if answerer.renderer.chat.is_base_model:
            body.raw = True
        return await answer(body, request)

    @routes.get("/api/tags")
    async def tags() -> JsonObject:
        return {"models": [catalog.ollama_entry()]}

    @routes.get("/api/ps")
    async def running() -> JsonObject:
        loaded = {"expires_at": _NEVER, "context_length": answerer.renderer.context}
        return {"models": [catalog.ollama_entry() | loaded]}

    @routes.post("/api/show")
    def show(body: ModelBody) -> JsonObject:
        catalog.require(body.model)
        return catalog.ollama_description()

    @routes.post("/api/pull")
    async def pull(body: ModelBody) -> Response:
        """Downloads nothing. Programs call it to be sure of their model."""
        catalog.require(body.model)
        return _one_line({"status": "success"})

    @routes.get("/api/version")
    async def version() -> JsonObject:
        return {"version": API_VERSION}

    @routes.head("/", include_in_schema=False)
    async def heartbeat() -> Response:
        return Response()

    return routes


class OllamaWriter:
    stream_type = "application/x-ndjson"

    def __init__(self, body: OllamaBody, began: float, call: ReplyContext) -> None:
        self._body, self._began, self._call = body, began, call
        self._reader = call.readers[0]

    def whole(self, updates: Sequence[Update]) -> JsonObject:
        [update] = updates
        return self._news(update) | self._ending(update.completion)

    def opening(self) -> bytes:
        return b""

    def more(self, update: Update) -> bytes:
        """Clients take the part that is done to hold counts alone."""
        news, silence = self._news(update), _part(self._body, self._call.model)
        parts = [news] if news | {"created_at": ""} != silence | {"created_at": ""} else []
        if update.completion:
            parts.append(silence | self._ending(update.completion))
        return b"".join(map(_line, parts))

    def closing(self) -> bytes:
        return b""

    def failure(self, refusal: ApiError) -> bytes:
        return _line(refusal.ollama_body())

    def _news(self, update: Update) -> JsonObject:
        events = self._reader.read(update.text, update.completion)
        text = "".join(piece.text for piece in events if isinstance(piece, Content))
        thinking = "".join(piece.text for piece in events if isinstance(piece, Reasoning))
        part = _part(self._body, self._call.model, text, thinking, self._calls() if update.completion else ())
        if self._body.logprobs:
            part["logprobs"] = self._call.logprobs(update.tokens, self._body.top_logprobs)
        return part

    def _calls(self) -> list[JsonObject]:
        """This API has only whole calls, so one that was cut short is left out."""
        calls = self._reader.message().tool_calls
        return [
            {"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}}
            for index, call in enumerate(calls)
            if (arguments := _whole_arguments(call.arguments)) is not None
        ]

    def _ending(self, completion: Completion | None) -> JsonObject:
        if not completion:
            return {}
        seconds = time.perf_counter() - self._began
        ending: JsonObject = {
            "done": True,
            "done_reason": completion.finish_reason,
            "total_duration": _nanoseconds(seconds),
            "load_duration": 0,
            "prompt_eval_count": len(completion.prompt_token_ids),
            "prompt_eval_duration": _nanoseconds(seconds - completion.decode_seconds),
            "eval_count": len(completion.tokens),
            "eval_duration": _nanoseconds(completion.decode_seconds),
        }
        if isinstance(self._body, OllamaGenerateBody) and not self._body.raw:
            ending["context"] = [*completion.prompt_token_ids, *completion.token_ids]
        return ending


def _part(
    body: OllamaBody, model: str, text: str = "", thinking: str = "", calls: Sequence[JsonObject] = ()
) -> JsonObject:
    extras = {name: value for name, value in {"thinking": thinking, "tool_calls": calls}.items() if value}
    if isinstance(body, OllamaChatBody):
        said: JsonObject = {"message": {"role": "assistant", "content": text, **extras}}
    else:
        said = {"response": text, **extras}
    return {"model": body.model or model, "created_at": datetime.now(UTC), **said, "done": False}


def _whole_arguments(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(1, round(seconds * 1e9))


def _line(part: JsonObject) -> bytes:
    return encode(part) + b"\n"


def _one_line(part: JsonObject) -> Response:
    """Is both a whole reply and a stream."""
    return Response(_line(part), media_type="application/json")
