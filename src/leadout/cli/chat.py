"""The command that holds a conversation in the terminal."""

import signal
import sys
import threading
import time
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from leadout.cli import options
from leadout.cli.options import require_drafters
from leadout.errors import OptionError, PromptError
from leadout.prompts.messages import EFFORTS, Effort, Message, Prompt, SamplingOptions, Thinking

if TYPE_CHECKING:
    from leadout.chat import Rendered
    from leadout.constraints import Event
    from leadout.decoding.requests import Completion, Sampling
    from leadout.model import Model

_HELP = """\
Enter sends. Alt-Enter or Ctrl-J begins a new line, and a paste keeps its lines.
Ctrl-C stops a reply, and Ctrl-D leaves.
/clear        Forget the conversation.
/system TEXT  Replace the system prompt; without TEXT, go back to the model's own, if any.
/think on|off Let the model reason first, or not.
/exit         Leave."""
_OWN = "Default: the model's own."


@dataclass(frozen=True)
class _ChatSampling:
    """Named as the fields of `Sampling`."""

    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in a reply.")] = None
    temperature: Annotated[float | None, typer.Option(help="Default: the model's own, or 1.")] = None
    top_k: Annotated[int | None, typer.Option(help=_OWN)] = None
    top_p: Annotated[float | None, typer.Option(help=_OWN)] = None
    min_p: Annotated[float | None, typer.Option(help=_OWN)] = None
    repetition_penalty: Annotated[float | None, typer.Option(help=_OWN)] = None
    seed: options.Seed = None


def chat(
    model: options.ModelName,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    drafter: options.Drafter = None,
    context: Annotated[
        int | None,
        typer.Option(min=16, help="The most tokens to keep. Default: the model's, as far as memory allows."),
    ] = None,
    reasoning_effort: Annotated[
        str | None, typer.Option(metavar="EFFORT", help=f"{', '.join(EFFORTS)}. {_OWN}")
    ] = None,
    chat_template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Jinja template, in place of the model's.")
    ] = None,
    *,
    sampling_options: _ChatSampling,
    model_options: options.ModelOptions,
) -> None:
    """Talk with a model in the terminal."""
    from leadout.decoding.requests import Sampling

    overrides = SamplingOptions(**vars(sampling_options))
    Sampling(**overrides.given())  # Refuses a wrong value before the model is loaded.
    thinking = Thinking(effort=cast(Effort | None, reasoning_effort))
    template = options.read_template(chat_template)
    require_drafters(drafter)
    loaded = model_options.load(model)
    if template is not None:
        loaded.chat.install_template(template)
    if not loaded.checkpoint.tokenizer.has_chat_template:
        raise OptionError(f"{model} has no chat template; give --chat-template FILE, or use `generate`")
    session = Session(loaded, loaded.chat.default_sampling(overrides), drafter, context)
    session.system, session.thinking = system, thinking
    for line in _typed_lines() if sys.stdin.isatty() else sys.stdin:
        if line.strip() in ("/exit", "/quit", "/bye"):
            break
        try:
            if line.strip() and not _obey(line.strip(), session):
                _answer(line.rstrip("\r\n"), session)
        except PromptError as error:
            if not sys.stdin.isatty():  # Nobody is there to try again, and later lines may build on this one.
                raise
            _note(f"error: {error}")


class Session:
    """A conversation, and the engine that keeps its cache and the drafter that learns from it."""

    def __init__(
        self, model: "Model", sampling: "Sampling", drafter: str | None, context: int | None
    ) -> None:
        self.system: str | None = None
        self.thinking = Thinking()
        self.turns: list[tuple[Message, Message]] = []
        # A third for the running reply, and as much for what is kept, which is mostly the same blocks.
        budget, own = model.free_memory // 3, model.target.context
        most = model.kv_tokens(budget)
        if context and context > most:
            limit = "this model's context is" if most == own else "the free memory holds"
            raise OptionError(f"--context is {context}, but {limit} {most} tokens")
        self.context = context or most
        self._chat, self._sampling, self._drafter = model.chat, sampling, model.drafter(drafter)
        self._engine = model.engine(drafting=self._drafter is not None, prefix_cache_bytes=budget)

    def render(self, question: Message) -> "tuple[Rendered, int]":
        """With room for a reply, and the number of early turns that were forgotten to make it."""
        room = min(self._sampling.max_tokens, self.context // 4)
        rendered, forgotten = self._render(self.turns, question), 0
        if _length(rendered) > self.context - room:
            if (alone := _length(self._render([], question))) >= self.context:
                raise PromptError(f"the message takes {alone} tokens, and the context is {self.context}")
            forgotten = self._turns_to_forget(question, room)
            del self.turns[:forgotten]
            rendered = self._render(self.turns, question)
        most = min(self._sampling.max_tokens, self.context - _length(rendered))
        request = replace(rendered.request, sampling=replace(rendered.request.sampling, max_tokens=most))
        return replace(rendered, request=request), forgotten

    def reply(
        self, question: Message, rendered: "Rendered", show: "Callable[[Event], None]", stop: threading.Event
    ) -> "Completion":
        """What was written before a `stop` stays in the conversation."""
        reader, completion = rendered.reader(), None
        pieces: list[str] = []
        self._engine.submit(rendered.request, self._drafter, pieces.append)
        while completion is None:
            ended = dict(self._engine.step())
            completion = ended.get(rendered.request)
            if completion is None and stop.is_set():
                completion = self._engine.cancel(rendered.request)
            for event in reader.read("".join(pieces), completion):
                show(event)
            pieces.clear()
        if completion.error:
            raise completion.error
        if (answer := reader.message()).content.strip():
            self.turns.append((question, answer))
        return completion

    def _turns_to_forget(self, question: Message, room: int) -> int:
        """The rest is read anew, so it is cut to half the context. The last turn stays if it leaves room."""

        def fits(first: int) -> bool:
            most = self.context - room if first == len(self.turns) - 1 else self.context // 2
            return _length(self._render(self.turns[first:], question)) <= most

        return bisect_left(range(len(self.turns)), True, key=fits)

    def _render(self, turns: Sequence[tuple[Message, Message]], question: Message) -> "Rendered":
        messages = (*(message for turn in turns for message in turn), question)
        conversation = Prompt(messages, "the conversation", thinking=self.thinking).with_system(self.system)
        return self._chat.render(conversation, self._sampling)


def _length(rendered: "Rendered") -> int:
    return len(rendered.request.prompt_token_ids)


def _obey(line: str, session: Session) -> bool:
    """Whether it was a command. Any other line is a message, even one that begins with a slash."""
    match line.split(maxsplit=1):
        case ["/help" | "/?"]:
            _note(_HELP)
        case ["/clear"]:
            session.turns.clear()
            _note("[the conversation is forgotten]")
        case ["/system", *text]:
            session.system = "".join(text) or None
            _note(f"[the system prompt is {'set' if text else 'removed'}]")
        case ["/think", "on" | "off" as way]:
            session.thinking = Thinking(effort="medium" if way == "on" else "none")
            _note(f"[reasoning is {way}]")
        case _:
            return False
    return True


def _answer(text: str, session: Session) -> None:
    question, printer, started = Message("user", text), _ReplyPrinter(), time.perf_counter()
    with _stopping_on_interrupt() as stop:
        rendered, forgotten = session.render(question)
        if forgotten:
            _note(f"[the context is full: forgot the first {forgotten} turn{'s' * (forgotten > 1)}]")
        completion = session.reply(question, rendered, printer.show, stop)
    printer.end()
    _note(f"[{_summary(completion, time.perf_counter() - started, session.context)}]\n")


def _summary(reply: "Completion", seconds: float, context: int) -> str:
    prompt, written = len(reply.prompt_token_ids), len(reply.tokens)
    speed = f"{written:,} tokens"
    if reply.rounds:
        decoded = written - 1
        speed += f", {decoded / reply.decode_seconds:.1f} tokens/s, {decoded / len(reply.rounds):.2f} a round"
    parts = [speed]
    if written:
        waited, cached = seconds - reply.decode_seconds, reply.cached_tokens
        parts.append(f"read {prompt - cached:,} in {waited:.1f} s, {cached:,} cached")
        parts.append(f"context {prompt + written:,}/{context:,}")
    if reply.finish_reason == "cancelled":
        parts.insert(0, "stopped")
    elif reply.finish_reason == "length":
        parts.insert(0, f"cut short by {'the context' if prompt + written >= context else '--max-tokens'}")
    return "; ".join(parts)


class _ReplyPrinter:
    """The answer goes to standard output, and the reasoning, dimmed, to standard error."""

    def __init__(self) -> None:
        self._reasoning = self._answering = False

    def show(self, event: "Event") -> None:
        from leadout.constraints import Content, Reasoning

        if isinstance(event, Reasoning):
            if not self._reasoning:
                self.end()
                _note("[reasoning]")
            self._reasoning = True
            _note(event.text, end="")
        elif isinstance(event, Content):
            if not self._answering:
                self.end()
            self._answering = True
            print(_inert(event.text), end="", flush=True)

    def end(self) -> None:
        if self._reasoning:
            _note("\n[end of reasoning]")
        if self._answering:
            print(flush=True)
        self._reasoning = self._answering = False


def _note(text: str, end: str = "\n") -> None:
    typer.secho(_inert(text) + end, dim=True, nl=False, err=True)


def _inert(text: str) -> str:
    """A model's text must not drive the terminal, which a pipe may lead to as well."""
    return "".join(char for char in text if char in "\n\t" or unicodedata.category(char) != "Cc")


@contextmanager
def _stopping_on_interrupt() -> Iterator[threading.Event]:
    """An exception in the middle of a step would leave the cache half written."""
    stop = threading.Event()
    before = signal.signal(signal.SIGINT, lambda *_: stop.set())
    try:
        yield stop
    finally:
        signal.signal(signal.SIGINT, before)


def _typed_lines() -> Iterator[str]:
    """Until Ctrl-D. The history is kept in memory only."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("enter")(lambda event: event.current_buffer.validate_and_handle())
    keys.add("c-j")(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    # The default raises KeyboardInterrupt, which here means SIGTERM.
    keys.add("c-c")(lambda event: event.app.exit(result=""))
    editor = PromptSession[str](
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        key_bindings=keys,
        output=create_output(sys.stderr),
    )
    _note("Ctrl-C stops a reply, Ctrl-D leaves, and /help says more.")
    while True:
        try:
            yield editor.prompt()
        except EOFError:
            return
