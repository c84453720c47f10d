"""What the commands show: progress on standard error, results on standard output."""

import dataclasses
import json
import re
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from leadout.progress import OnProgress, Progress
from leadout.prompts import PromptWarning

if TYPE_CHECKING:
    from leadout.constraints import Event
    from leadout.decoding.requests import Completion
    from leadout.pipeline.bench import Benchmark

_LOG_SECONDS = 15.0
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_json(value: object) -> None:
    def plain(item: object) -> object:
        return vars(item) if dataclasses.is_dataclass(item) else str(item)

    print(json.dumps(value, default=plain), flush=True)


def print_text(text: str) -> None:
    """A model's text must not drive the terminal."""
    print(_CONTROLS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)


class ReplyPrinter:
    """The answer and any calls go to standard output, and the reasoning to standard error."""

    def __init__(self) -> None:
        self._part = ""

    def show(self, events: "Iterable[Event]") -> None:
        from leadout.constraints import Arguments, CallStart, Reasoning

        for event in events:
            if isinstance(event, Reasoning):
                self._enter("reasoning")
                print(_CONTROLS.sub("", event.text), end="", file=sys.stderr, flush=True)
            elif isinstance(event, CallStart):
                self._enter("")
                self._enter("call")
                print_text(f"{event.name} ")
            else:
                self._enter("call" if isinstance(event, Arguments) else "text")
                print_text(event.text)

    def end(self) -> None:
        """Each reply takes at least a line."""
        if self._part in ("", "reasoning"):
            self._enter("text")
        self._enter("")

    def _enter(self, part: str) -> None:
        if part == self._part:
            return
        if self._part == "reasoning":
            print("\n[end of reasoning]", file=sys.stderr, flush=True)
        elif self._part:
            print_text("\n")
        if part == "reasoning":
            print("[reasoning]", file=sys.stderr, flush=True)
        self._part = part


def speed_of(reply: "Completion") -> str:
    speed, decoded = f"{len(reply.tokens)} tokens", len(reply.tokens) - 1
    if not reply.rounds:
        return speed
    return (
        f"{speed}, {decoded / reply.decode_seconds:.1f} tokens/s, {decoded / len(reply.rounds):.2f} a round"
    )


def print_benchmark(benchmark: "Benchmark", coolest: float, hottest: float) -> None:
    """Each row may have its own temperature."""
    temperature = f"{coolest:g}" + f" to {hottest:g}" * (hottest > coolest)
    rows = [("", "tokens/s", "against plain", "tokens/round", "identical", "prompt tokens/s")]
    for standing in benchmark.standings:
        rounds = "" if standing.tokens_per_round is None else f"{standing.tokens_per_round:.2f}"
        same = "" if standing.identical is None else f"{standing.identical}/{benchmark.prompts}"
        ratio = "" if standing is benchmark.standings[0] else str(standing.speed_up)
        reading = f"{standing.prompt_tokens_per_second:.0f}" if standing.prompt_tokens_per_second else ""
        rows.append((standing.name, f"{standing.tokens_per_second:.1f}", ratio, rounds, same, reading))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        print("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip())
    print(
        f"{benchmark.prompts} prompts in turns, batch {benchmark.batch}, "
        f"temperature {temperature}, {benchmark.threads} threads, "
        f"{benchmark.backend}; 95% intervals in brackets"
    )


@contextmanager
def showing_progress() -> Iterator[OnProgress]:
    """Bars on a terminal, and a line now and then in a log. Warnings come between them."""

    def show_warning(message: Warning | str, *_: object, **__: object) -> None:
        print(_CONTROLS.sub("", f"warning: {message}"), file=sys.stderr, flush=True)

    with warnings.catch_warnings(action="always", category=PromptWarning), _listener() as listener:
        warnings.showwarning = show_warning
        yield listener


@contextmanager
def _listener() -> Iterator[OnProgress]:
    if not sys.stderr.isatty():
        yield _Log()
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description:9}"),
        progress.BarColumn(24),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False),
    )
    tasks: dict[str, progress.TaskID] = {}
    with progress.Progress(*columns, console=console.Console(stderr=True), refresh_per_second=1) as bars:

        def show(update: Progress) -> None:
            if update.stage not in tasks:
                for earlier in tasks.values():
                    bars.update(earlier, completed=1)
                tasks[update.stage] = bars.add_task(update.stage, total=1, detail="")
            bars.update(tasks[update.stage], completed=update.fraction, detail=update.detail)

        yield show


class _Log:
    def __init__(self) -> None:
        self._state, self._at = ("", False), 0.0

    def __call__(self, update: Progress) -> None:
        state = update.stage, update.fraction >= 1
        if state != self._state or time.monotonic() - self._at > _LOG_SECONDS:
            self._state, self._at = state, time.monotonic()
            print(
                f"{update.stage} {update.fraction:.0%} {update.detail}".rstrip(), file=sys.stderr, flush=True
            )
