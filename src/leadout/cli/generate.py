"""The command that answers prompts."""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from leadout.cli import options
from leadout.cli.display import ReplyPrinter, print_json, showing_progress, speed_of
from leadout.cli.piped import has_piped_input, read_input
from leadout.errors import OptionError
from leadout.prompts import JsonFormat, Prompt, SamplingOptions
from leadout.prompts.records import Row

if TYPE_CHECKING:
    from leadout.chat.replies import ReplyReader
    from leadout.decoding.requests import Completion
    from leadout.model import Model

_STANDARD_INPUT = "-"


@dataclass(frozen=True)
class _AllSamplingOptions(options.SamplingFlags):
    repetition_penalty: Annotated[
        float | None, typer.Option(help="Divides the logits of tokens seen so far.")
    ] = None
    presence_penalty: Annotated[
        float | None, typer.Option(help="Comes off the logits of the reply's tokens.")
    ] = None
    frequency_penalty: Annotated[float | None, typer.Option(help="The same, once for each use.")] = None
    logit_bias: Annotated[
        list[str] | None, typer.Option(metavar="ID=BIAS", help="Added to that token's logit. Repeatable.")
    ] = None
    stop: Annotated[list[str] | None, typer.Option(help="End a reply before this text. Repeatable.")] = None

    @property
    def overrides(self) -> SamplingOptions:
        biases, stop = dict(map(_bias, self.logit_bias or ())), tuple(self.stop or ())
        return replace(super().overrides, logit_bias=biases or None, stop=stop or None)


def generate(
    model: options.ModelName,
    prompt: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PROMPT] [-]",
            help="One user message. Piped text follows it, and - always waits for that.",
        ),
    ] = None,
    prompts: Annotated[
        list[Path] | None, typer.Option(help="A file or folder of prompts, in place of PROMPT. Repeatable.")
    ] = None,
    schema: Annotated[
        str | None, typer.Option(metavar="JSON|FILE", help="A JSON schema, for rows that name no format.")
    ] = None,
    drafter: options.Drafter = None,
    batch: options.Batch = 1,
    *,
    prompting: options.PromptOptions,
    sampling_options: _AllSamplingOptions,
    template_options: options.TemplateOptions,
    model_options: options.ModelOptions,
    json: options.Json = False,
) -> None:
    """Answer one prompt, or a file of them."""
    from leadout.pipeline.inference import answer
    from leadout.pipeline.requests import usable_requests

    sampling_options.check()
    options.require_batch(batch)
    options.require_drafters(drafter)
    answer_format = None if schema is None else _format(schema)
    with showing_progress() as show:
        if prompts and prompt:
            raise OptionError("give either a PROMPT or --prompts FILE")
        rows = prompting.log(prompts).rows(show) if prompts else [Row(_typed(prompt or [], prompting))]
    asked = [
        replace(row.prompt, format=row.prompt.format or answer_format, raw=row.prompt.raw or prompting.raw)
        for row in rows
    ]
    asked = [one.with_thinking(template_options.thinking) for one in asked]
    ids = {id(one): row.id for one, row in zip(asked, rows, strict=True)}
    loaded = template_options.install(model_options.load(model))
    sampling = loaded.chat.job_sampling(sampling_options.overrides)
    with showing_progress() as show:
        requests = usable_requests(loaded, asked, sampling, on_progress=show)

    printer, streams = ReplyPrinter(), batch == 1 and not json
    reader: ReplyReader

    def stream(text: str) -> None:
        printer.show(reader.read(text))

    replies = answer(loaded, requests, drafter, batch, stream if streams else None)
    for request in requests:
        reader = _reader(loaded, request.prompt)
        reply = next(replies)
        events = reader.read("" if streams else reply.text, reply)
        if json:
            print_json(_as_row(ids[id(request.prompt)], request.prompt, reply, reader))
            continue
        printer.show(events)
        printer.end()
        if reply.rounds:
            print(f"[{speed_of(reply)}]", file=sys.stderr)


def _reader(model: "Model", prompt: Prompt) -> "ReplyReader":
    from leadout.pipeline.requests import GREEDY

    return model.chat.render(replace(prompt, raw=prompt.raw or model.chat.is_base_model), GREEDY).reader()


def _as_row(row_id: object, prompt: Prompt, reply: "Completion", reader: "ReplyReader") -> dict[str, object]:
    message = reader.message()
    said = {"id": row_id, "origin": prompt.origin, "text": message.content, "reasoning": message.reasoning}
    calls = {"tool_calls": [call.as_dict() for call in message.tool_calls]}
    facts = {
        name: getattr(reply, name) for name in ("prompt_token_ids", "token_ids", "logprobs", "decode_seconds")
    }
    return {**said, **calls, **facts, "finish_reason": reader.finish_reason, "rounds": len(reply.rounds)}


def _typed(arguments: list[str], prompting: options.PromptOptions) -> Prompt:
    """From the command line and standard input."""
    if prompting.field is not None or prompting.limit is not None:
        raise OptionError("--field and --limit choose from a file, so they need --prompts FILE")
    if len(texts := [text for text in arguments if text != _STANDARD_INPUT]) > 1:
        raise OptionError("put quotes around a PROMPT of several words")
    if (
        texts and Path(texts[0]).suffix and os.path.lexists(texts[0])
    ):  # As `learn` and `bench` take their file.
        print(f"warning: answering the text {texts[0]!r}; to read it, use --prompts", file=sys.stderr)
    if (_STANDARD_INPUT in arguments or has_piped_input()) and (piped := read_input()).strip():
        texts.append(piped if prompting.raw else piped.strip("\n"))
    if not texts:
        raise OptionError(
            "standard input is empty" if arguments else "give either a PROMPT or --prompts FILE"
        )
    return Prompt.of("\n\n".join(texts)).with_system(prompting.system)


def _format(schema: str) -> JsonFormat:
    from leadout.chat.rendering import require_enforceable

    text = schema if schema.lstrip().startswith("{") else options.read_text(Path(schema), "the schema")
    wanted = JsonFormat(options.json_object(text, "--schema takes a JSON object, or a file that holds one"))
    require_enforceable(wanted)
    return wanted


def _bias(pair: str) -> tuple[int, float]:
    token, _, bias = pair.partition("=")
    try:
        return int(token), float(bias)
    except ValueError as error:
        raise OptionError(f"--logit-bias takes ID=BIAS, such as 42=-5, not {pair!r}") from error
