"""The page's files, and the route of its chat, which streams who proposed each piece of a reply."""

from collections import Counter, deque
from collections.abc import AsyncIterator
from importlib.resources import files
from itertools import groupby
from pathlib import PurePath
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.responses import JSONResponse, StreamingResponse

from leadout.chat import Rendered
from leadout.constraints import Content, Reasoning
from leadout.decoding.requests import Completion, Proposer
from leadout.prompts import Conversation, Message, SamplingOptions, Thinking
from leadout.prompts.bodies.fields import Items, Strict
from leadout.server.answering import follow
from leadout.server.apis.replies import event
from leadout.server.engine_thread import EngineJob, Update
from leadout.server.errors import ApiError, JsonObject
from leadout.server.metrics import RequestContext
from leadout.server.rendering import Renderer
from leadout.server.service import Service

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_CHAT_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
_INDEX = files(__package__) / "index.html"
PAGE_FILES = {"/": _INDEX, "/status": _INDEX} | {
    f"/page/{file.name}": file
    for file in files(__package__).iterdir()
    if file.name.endswith(tuple(_MEDIA_TYPES))
}
"""By path. They hold no data, so they need no key."""


def page_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    contents = {path: file.read_bytes() for path, file in PAGE_FILES.items()}

    async def page(request: Request) -> Response:
        path = request.scope["path"]
        media_type = _MEDIA_TYPES[PurePath(PAGE_FILES[path].name).suffix]
        return Response(contents[path], headers=_FILE_HEADERS, media_type=media_type)

    for path in PAGE_FILES:
        routes.get(path)(page)
    return routes


class PageMessage(Strict):
    role: Literal["system", "user", "assistant"]
    content: str
    reasoning: str = ""


class PageBody(Strict):
    """What is left out is as for any other request."""

    messages: Annotated[Items[PageMessage], Field(min_length=1)]
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    think: bool = True
    """False turns thinking off, and true leaves it to the server."""
    store: bool = True

    def conversation(self, *, templated: bool) -> Conversation:
        """A model without a chat template continues all that has been written."""
        sampling = SamplingOptions(temperature=self.temperature, max_tokens=self.max_tokens)
        if not templated:
            text = "".join(message.content for message in self.messages)
            return Conversation((Message("user", text),), raw=True, sampling=sampling)
        messages = tuple(Message(one.role, one.content, reasoning=one.reasoning) for one in self.messages)
        thinking = Thinking() if self.think else Thinking(effort="none")
        return Conversation(messages, thinking=thinking, sampling=sampling)


def chat_routes(service: Service, renderer: Renderer, model_name: str) -> APIRouter:
    """They take an API key, and its tenant is the only one whose drafts they can show."""
    routes = APIRouter(include_in_schema=False)
    supports, templated = renderer.summary(), not renderer.chat.is_base_model
    offer = {
        "model": model_name,
        "context": renderer.context,
        "temperature": supports["temperature"],
        "templated": templated,
        "reasons": bool(supports["reasoning"]),
        "drafts": service.base_id != "none",
        "captures": service.serving.captures,
    }

    @routes.get("/chat")
    async def describe() -> Response:
        return JSONResponse(offer, headers=_CHAT_HEADERS)

    @routes.post("/chat")
    async def chat(body: PageBody, request: Request) -> Response:
        request_context = request.state.request_context
        service.reserve(request_context, 1)
        conversation = body.conversation(templated=templated)
        [rendered] = await renderer.render([conversation], request_context.tenant, "messages")
        await service.policies.settled()
        job = service.place(request_context, [rendered.request], streamed=True, storable=body.store)
        events = _events(job, _PieceWriter(rendered, renderer.context), request_context)
        return StreamingResponse(events, headers=_CHAT_HEADERS, media_type="text/event-stream")

    return routes


class _PieceWriter:
    """Cuts a reply wherever its proposer changes, and wherever its reasoning ends."""

    def __init__(self, rendered: Rendered, context: int) -> None:
        request, self._reader, self._context = rendered.request, rendered.reader(), context
        markers = request.constraint.markers if request.constraint else ()
        self._spelling = rendered.tokenizer.stream(request.prompt_token_ids, markers)
        self._proposers: deque[Proposer] = deque()
        """One for each character that the engine has yet to deliver: text can lag behind its tokens."""

    def more(self, update: Update) -> JsonObject:
        for token in update.tokens:
            self._proposers.extend([token.proposer] * len(self._spelling.push(token.id)))
        pieces = []
        for proposer, characters in groupby(update.text, lambda _: self._next_proposer()):
            pieces += self._read("".join(characters), proposer)
        news: JsonObject = {"tokens": len(update.tokens), "pieces": pieces}
        if update.completion:
            pieces += self._read("", "target", update.completion)
            news["ending"] = self._ending(update.completion)
        return news

    def _next_proposer(self) -> Proposer:
        return self._proposers.popleft() if self._proposers else "target"

    def _read(self, text: str, proposer: Proposer, ending: Completion | None = None) -> list[JsonObject]:
        return [
            {"text": piece.text, "proposer": proposer, "reasoning": isinstance(piece, Reasoning)}
            for piece in self._reader.read(text, ending)
            if isinstance(piece, Reasoning | Content)
        ]

    def _ending(self, completion: Completion) -> JsonObject:
        cut = None
        if completion.finish_reason == "length":
            full = len(completion.prompt_token_ids) + len(completion.tokens) >= self._context
            cut = "context" if full else "max_tokens"
        return {
            "cut": cut,
            "seconds": completion.decode_seconds,
            "passes": len(completion.rounds) + 1,
            "proposed": Counter(token.proposer for token in completion.tokens),
        }


async def _events(
    job: EngineJob, writer: _PieceWriter, request_context: RequestContext
) -> AsyncIterator[bytes]:
    try:
        async for updates in follow(job, request_context):
            yield b"".join(event(writer.more(update)) for update in updates)
    except ApiError as refusal:
        request_context.note_refusal(refusal)
        yield event(refusal.body())
