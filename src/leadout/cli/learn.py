"""The commands that train drafters and measure them."""

import shlex
import shutil
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import leadout
from leadout.cli import options
from leadout.cli.display import print_benchmark, print_json, print_text, showing_progress, speed_of
from leadout.cli.options import require_drafters
from leadout.errors import LeadoutError, OptionError, PromptError
from leadout.prompts import Prompt

if TYPE_CHECKING:
    from leadout.pipeline.report import Example
    from leadout.training.checkpoints import CurvePoint

_SHOWN_CHARACTERS = 300
_PLENTY_OF_PROMPTS = 1000


def learn(
    model: options.ModelName,
    prompts: options.PromptsOrWorld,
    out: Annotated[Path, typer.Option(help="A new folder, or that of an interrupted run to resume.")],
    minutes: Annotated[
        float, typer.Option(help="For reading, capturing and training. Measuring comes on top.")
    ] = 20.0,
    keep_data: Annotated[bool, typer.Option("--keep-data", help="Keep the capture and shards.")] = False,
    show_reply: Annotated[
        bool,
        typer.Option("--show-reply", help="Print a held-out reply, plain and drafted, with both speeds."),
    ] = False,
    *,
    prompting: options.PromptOrWorldOptions,
    sampling_options: options.SamplingFlags,
    template_options: options.TemplateOptions,
    model_options: options.ModelOptions,
    ray: options.Ray = None,
    workers: options.Workers = None,
    json: options.Json = False,
) -> None:
    """Train a drafter on a log or typical prompts, and measure what it gains."""
    from leadout.cluster.connection import require_ray
    from leadout.pipeline.learn import new_sample, require_long_enough
    from leadout.pipeline.workspace import require_usable

    require_usable(out)
    require_ray(ray, workers)
    require_long_enough(sampling_options.check())
    sample = new_sample(minutes, workers)
    with showing_progress() as show:
        prompting.offer_to(sample, prompts, show)
    _require_enough(sample.prompts)
    sample.set_thinking(template_options.thinking)
    if sample.is_partial:
        print(f"taking {len(sample.prompts):,} of {sample.offered:,} rows at random", file=sys.stderr)
    backend = ["--backend", model_options.backend.value] if model_options.backend else []
    loaded = template_options.install(model_options.load(model))
    try:
        with showing_progress() as show:
            learned = leadout.learn(
                loaded,
                sample,
                out,
                minutes=minutes,
                sampling=loaded.chat.job_sampling(sampling_options.overrides),
                raw=prompting.raw,
                keep_data=keep_data,
                ray=ray,
                workers=workers,
                serve_options=[*backend, *template_options.as_words()],
                on_progress=show,
            )
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from here.", file=sys.stderr)
        raise
    if json:
        verdict = {"speed_up": learned.speed_up, "delivered": learned.delivered.name, "pays": learned.pays}
        facts = {
            name: value for name, value in vars(learned).items() if name not in ("example", "serve_options")
        }
        print_json(
            {**verdict, "identical": learned.benchmark.identical, **facts, "serve": learned.serve_command}
        )
    else:
        print_benchmark(learned.benchmark, learned.temperatures.lowest, learned.temperatures.highest)
        print("", *learned.findings(), "", sep="\n")
        if show_reply and learned.example:
            _print_example(learned.example)
        print(f"Report: {learned.report}")
        print(f"{'Use it' if learned.pays else 'Decode plainly'}: {shlex.join(learned.serve_command)}")
    # Other backends round differently in wider passes, so there a reply may differ without any fault.
    if loaded.target.exact and not learned.benchmark.identical:
        raise typer.Exit(1)


def _require_enough(prompts: Sequence[Prompt]) -> None:
    """The split checks again, without those that the model cannot take."""
    from leadout.pipeline.holdout import MIN_PROMPTS
    from leadout.prompts.related import related_groups

    if len(prompts) > _PLENTY_OF_PROMPTS:  # Grouping them twice would cost seconds.
        return
    if (count := len(set(related_groups(list(dict.fromkeys(prompts)))))) < MIN_PROMPTS:
        raise PromptError(
            f"learning needs at least {MIN_PROMPTS} unrelated prompts, and hundreds are better; there are "
            f"{count}, with a conversation or nearly identical rows counted once"
        )


def _print_example(example: "Example") -> None:
    asked = " ".join(message.content for message in example.prompt.messages[-1:])
    print_text(f"A held-out prompt: {textwrap.shorten(asked, _SHOWN_CHARACTERS)}\n\n")
    for name, reply in (("Plain", example.plain), ("Drafted", example.drafted)):
        print_text(f"{name} [{speed_of(reply)}]\n{textwrap.indent(reply.text, '  ')}\n\n")


def train(
    shards: Annotated[Path, typer.Argument(metavar="SHARDS", help="A folder that `assemble` wrote.")],
    out: Annotated[Path, typer.Option(help="The new bundle.")],
    start: Annotated[Path | None, typer.Option("--from", help="A bundle to go on from.")] = None,
    minutes: Annotated[float, typer.Option(help="How long to train.")] = 10.0,
    model: Annotated[str | None, typer.Option(help="Defaults to the model that was captured.")] = None,
    seed: Annotated[int, typer.Option(help="For the first weights and the order of the data.")] = 0,
    threads: options.Threads = None,
    ray: options.Ray = None,
    workers: options.Workers = None,
    json: options.Json = False,
) -> None:
    """Train a drafter on shards, alone, under torchrun or on Ray. Repeat the command to resume."""
    from leadout.training.trainer import assist, launched_ranks

    with launched_ranks() as ranks:
        if ranks.rank:
            assist(shards, model, seed=seed, threads=threads)
            return
        with showing_progress() as show:
            curve = leadout.train(
                shards,
                out,
                model=model,
                minutes=minutes,
                start=start,
                seed=seed,
                threads=threads,
                ray=ray,
                workers=workers,
                on_progress=show,
            )
        _print_result(out, curve, json)


def _print_result(out: Path, curve: "tuple[CurvePoint, ...]", json: bool) -> None:
    if json:
        print_json({"bundle": out, "curve": curve})
    elif curve:
        print(
            f"{out}: {curve[-1].step:,} steps, {curve[-1].dev_accepted_length:.2f} tokens a round as a chain"
        )
    else:
        print(f"{out}: the time allowed no training step")


@dataclass(frozen=True)
class _BenchPrompts(options.PromptOrWorldOptions):
    limit: options.Limit = 50


def bench(
    model: options.ModelName,
    prompts: options.PromptsOrWorld,
    drafter: Annotated[
        list[str] | None,
        typer.Option(metavar=options.DRAFTER_CHOICES, help="One to compare. Repeatable. Default: history."),
    ] = None,
    split: Annotated[bool, typer.Option(help="Also run a bundle's history and network alone.")] = True,
    llama_server: Annotated[
        Path | None, typer.Option(help="Also run this llama-server on the GGUF file.")
    ] = None,
    llama_args: Annotated[
        list[str] | None, typer.Option(help="Also run a llama-server with these arguments. Repeatable.")
    ] = None,
    batch: options.Batch = 1,
    *,
    prompting: _BenchPrompts,
    sampling_options: options.SamplingFlags,
    template_options: options.TemplateOptions,
    model_options: options.ModelOptions,
    json: options.Json = False,
) -> None:
    """Compare speeds, and check that drafting changes no token."""
    from leadout.pipeline.inference import require_two_tokens

    require_two_tokens(sampling_options.check())
    options.require_batch(batch)
    require_drafters(*drafter or ())
    for arguments in llama_args or ():
        try:
            shlex.split(arguments)
        except ValueError as error:
            raise OptionError(f"--llama-args {arguments!r} cannot be split into words: {error}") from error
    if llama_args and not llama_server:
        raise OptionError("--llama-args needs --llama-server")
    if llama_server and not shutil.which(llama_server):
        raise OptionError(f"cannot start {llama_server}: there is no such program")
    with showing_progress() as show:
        rows = prompting.read(prompts, "heldout", show)
    read = [row.prompt.with_thinking(template_options.thinking) for row in rows]
    loaded = template_options.install(model_options.load(model))
    sampling = loaded.chat.job_sampling(sampling_options.overrides)
    with showing_progress() as show:
        benchmark = leadout.bench(
            loaded,
            read,
            drafters=drafter or ["history"],
            sampling=sampling,
            batch=batch,
            raw=prompting.raw,
            split=split,
            llama_server=llama_server,
            llama_args=llama_args or (),
            on_progress=show,
        )
    own = {prompt.sampling.temperature for prompt in read}
    temperatures = {sampling.temperature if one is None else one for one in own}
    if json:
        print_json({"identical": benchmark.identical, **vars(benchmark)})
    else:
        print_benchmark(benchmark, min(temperatures), max(temperatures))
        for name, margin in benchmark.margins.items():
            print(f"{benchmark.fastest} is {margin} as fast as {name}")
    promised = benchmark.exact and not (any(temperatures) and any(map(_samples_by_rejection, drafter or ())))
    if promised and not benchmark.identical:
        raise LeadoutError("a drafter changed the output; that is a fault in Leadout, so please report it")


def _samples_by_rejection(choice: str) -> bool:
    from leadout.remote.address import Address, is_address

    return is_address(choice) and Address.parse(choice).rejection
