"""The arguments and options that several commands share."""

import inspect
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from enum import StrEnum
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Argument, Option

from leadout.errors import OptionError, PromptError
from leadout.progress import OnProgress
from leadout.prompts.logs import Log, Sample
from leadout.prompts.messages import EFFORTS, Effort, SamplingOptions, Thinking
from leadout.prompts.records import Row

if TYPE_CHECKING:
    from leadout.decoding.requests import Sampling
    from leadout.model import Model
    from leadout.worlds.world import Split


class BackendName(StrEnum):
    NATIVE = "native"
    TRANSFORMERS = "transformers"
    LLAMA_CPP = "llama.cpp"


DRAFTER_CHOICES = "none|history|BUNDLE|tcp://HOST:PORT"

ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A GGUF file, a folder, OWNER/REPO[:QUANT], a URL or an Ollama name.")
]
PromptsOrWorld = Annotated[
    list[str],
    Argument(
        metavar="PROMPTS...",
        help="Files or folders of logged requests, JSON, CSV, Parquet or text; or a world, such as gsm8k.",
    ),
]
Data = Annotated[Path | None, Option(metavar="PATH", help="A world's files, in place of the hub's.")]

System = Annotated[str | None, Option(help="A system message for the prompts that have none.")]
Field = Annotated[str | None, Option(help="The column or key that holds the prompts, such as body.messages.")]
Limit = Annotated[int | None, Option(help="Read only the first so many prompts.")]
Raw = Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")]

MaxTokens = Annotated[int, Option(help="The most tokens in a reply, for rows that do not say.")]
Temperature = Annotated[float, Option(help="For rows that do not say; 0 takes the likeliest token.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]

Threads = Annotated[int | None, Option(help="CPU threads. Default: the cores that it may use.")]
Weights = Annotated[str | None, Option(metavar="q8_0|f16|f32", help="Convert the weights at load.")]
Backend = Annotated[BackendName | None, Option(help="What runs the model. Default: by model and machine.")]
Ray = Annotated[
    str | None,
    Option(
        metavar="ADDRESS|local", help="Spread the work over the Ray cluster at HOST:PORT, or one made here."
    ),
]
Workers = Annotated[int | None, Option(help="Ray workers. Default: one for each GPU, or node.")]
Drafter = Annotated[
    str | None,
    Option(
        metavar=DRAFTER_CHOICES,
        help="What drafts tokens ahead. Default: history on the native backend, and none on the others.",
    ),
]
Batch = Annotated[int, Option(help="How many prompts to decode at once.")]
Json = Annotated[bool, Option("--json", help="Put only JSON on standard output.")]


_NAMES = ("none", "history")


def require_drafters(*choices: str | None) -> None:
    """A bundle's files and its fit are checked when it is opened."""
    from leadout.bundles.folder import read_manifest_bytes, refusing
    from leadout.remote.address import Address, is_address

    for choice in choices:
        if choice is None or choice in _NAMES:
            continue
        bundle = Address.parse(choice).bundle if is_address(choice) else Path(choice)
        if bundle is None:
            continue
        with refusing(bundle):
            if bundle.name == choice and not bundle.exists():
                raise OptionError(
                    "--drafter takes none, history, a bundle or tcp://HOST:PORT, "
                    f"and there is no such folder as {choice}"
                )
            read_manifest_bytes(bundle)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """For typer: where `command` takes a dataclass, each of its fields is an option."""
    declared = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: one.annotation for name, one in declared.items() if is_dataclass(one.annotation)
    }

    @wraps(command)
    def run(**values: object) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name, one in declared.items()
        for parameter in (inspect.signature(groups[name]).parameters.values() if name in groups else [one])
    ]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


@dataclass(frozen=True)
class PromptOptions:
    system: System = None
    field: Field = None
    limit: Limit = None
    raw: Raw = False

    def __post_init__(self) -> None:
        if self.raw and self.system is not None:
            raise OptionError("--raw continues the text as it is, so it takes no --system")

    def log(self, paths: Sequence[str | Path]) -> Log:
        return Log(paths, self.field, self.system, self.limit)


@dataclass(frozen=True)
class PromptOrWorldOptions(PromptOptions):
    data: Data = None

    def read(self, sources: Sequence[str], split: "Split", on_progress: OnProgress) -> list[Row]:
        return self._world_rows(sources, split) or self.log(sources).rows(on_progress)

    def offer_to(self, sample: Sample, sources: Sequence[str], on_progress: OnProgress) -> None:
        if rows := self._world_rows(sources, "train"):
            sample.offer(row.prompt for row in rows)
        else:
            self.log(sources).offer_to(sample, on_progress)

    def _world_rows(self, sources: Sequence[str], split: "Split") -> list[Row]:
        """None for files."""
        from leadout.worlds.catalog import load_prompts, names_world

        if self.data is None and not any(map(names_world, sources)):
            return []
        if len(sources) > 1:
            raise OptionError("a world, or --data, goes with no other PROMPTS")
        prompts = load_prompts(
            sources[0], split, data=self.data, field=self.field, system=self.system, limit=self.limit
        )
        if not prompts:
            raise PromptError(f"{sources[0]} has no prompts to use")
        return [Row(prompt) for prompt in prompts]


@dataclass(frozen=True)
class TemplateOptions:
    """Named as `serve` names them. Making it checks them."""

    chat_template: Annotated[
        Path | None, Option(metavar="FILE", help="A Jinja template, in place of the model's.")
    ] = None
    reasoning_effort: Annotated[
        str | None, Option(metavar="EFFORT", help=f"For rows that do not say: {', '.join(EFFORTS)}.")
    ] = None
    thinking_budget: Annotated[int | None, Option(help="The most tokens of reasoning.")] = None
    chat_template_kwargs: Annotated[
        str | None, Option(metavar="JSON", help="Variables for the chat template.")
    ] = None

    def __post_init__(self) -> None:
        _ = self.thinking, self._template

    @cached_property
    def thinking(self) -> Thinking:
        return Thinking(
            effort=cast(Effort | None, self.reasoning_effort),
            budget=self.thinking_budget,
            template_kwargs=template_variables(self.chat_template_kwargs or "{}"),
        )

    @cached_property
    def _template(self) -> str | None:
        return read_template(self.chat_template)

    def install(self, model: "Model") -> "Model":
        if self._template is not None:
            model.chat.install_template(self._template)
        return model

    def as_words(self) -> list[str]:
        """For a command in another folder."""
        given = {option.name: getattr(self, option.name) for option in fields(self)}
        given["chat_template"] = self.chat_template and self.chat_template.absolute()
        pairs = (
            (f"--{name.replace('_', '-')}", str(value)) for name, value in given.items() if value is not None
        )
        return [word for pair in pairs for word in pair]


def read_text(path: Path, what: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise OptionError(f"cannot read {what} {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise OptionError(f"{what} {path} must be saved as UTF-8") from error


def read_template(path: Path | None) -> str | None:
    """What it makes of a chat shows only with the model's special tokens."""
    if path is None:
        return None
    from leadout.weights.chat_template import ChatTemplate

    return ChatTemplate("", {}).replaced(read_text(path, "the chat template")).source


def template_variables(text: str) -> dict[str, Any]:
    return json_object(
        text, """--chat-template-kwargs takes a JSON object such as '{"enable_thinking": false}'"""
    )


def json_object(text: str, rule: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise OptionError(f"{rule}, not {text!r:.80}")
    return value


def require_batch(batch: int) -> None:
    from leadout.decoding.engine import MAX_BATCH

    if not 1 <= batch <= MAX_BATCH:
        raise OptionError(f"batch must be between 1 and {MAX_BATCH}, not {batch}")


@dataclass(frozen=True)
class SamplingFlags:
    """Named as the fields of `Sampling`. What is not given is left to `Chat.job_sampling`."""

    max_tokens: Annotated[
        int | None, Option(help="The most tokens in a reply, for rows that do not say. Default: 256.")
    ] = None
    temperature: Annotated[
        float | None,
        Option(help="For rows that do not say. Default: 0, the likeliest token, or an Ollama model's own."),
    ] = None
    top_k: Annotated[int | None, Option(help="Sample from this many tokens at most; 0 for all.")] = None
    top_p: Annotated[
        float | None, Option(help="Sample from the likeliest tokens that reach this probability.")
    ] = None
    min_p: Annotated[
        float | None, Option(help="Leave out tokens below this share of the likeliest's probability.")
    ] = None
    seed: Seed = None

    @property
    def overrides(self) -> SamplingOptions:
        return SamplingOptions(**vars(self))

    def check(self) -> "Sampling":
        """Before there is a model to give the rest."""
        from leadout.decoding.requests import Sampling

        return Sampling(**self.overrides.given())


@dataclass(frozen=True)
class ModelOptions:
    threads: Threads = None
    weights: Weights = None
    backend: Backend = None

    def load(self, source: str) -> "Model":
        from leadout.model import Model

        backend = self.backend.value if self.backend else None
        model = Model(source, weights=self.weights, threads=self.threads, backend=backend)
        print(f"backend: {model.backend_summary}", file=sys.stderr, flush=True)
        return model
