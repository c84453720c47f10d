"""The commands that write, inspect, check and assemble captures."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import leadout
from leadout.cli import options
from leadout.cli.display import print_json, print_text, showing_progress
from leadout.cli.release import Key
from leadout.errors import CaptureError, OptionError, OutputError
from leadout.files import require_vacant


class TapDtypeName(StrEnum):
    Q8_0 = "q8_0"
    BF16 = "bf16"


def capture(
    model: options.ModelName,
    prompts: options.PromptsOrWorld,
    out: Annotated[Path, typer.Option(help="A new folder.")],
    minutes: Annotated[
        float | None, typer.Option(help="Stop after this long, even with prompts left.")
    ] = None,
    tap: Annotated[
        list[int] | None, typer.Option(min=0, help="Store the input of this layer. Repeatable.")
    ] = None,
    tap_dtype: Annotated[TapDtypeName, typer.Option(help="How taps are stored.")] = TapDtypeName.Q8_0,
    max_gb: Annotated[
        float | None,
        typer.Option(help="Drop the oldest data past this size. Default: stop at 40% of the free disk."),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Add what the capture in --out lacks.")] = False,
    replay: Annotated[
        bool, typer.Option("--replay", help="Read the replies that PROMPTS holds, and write none.")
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
    """Answer prompts and store the model's hidden states."""
    from leadout.captures.capture_format import SERIES
    from leadout.cluster.connection import require_ray
    from leadout.pipeline.capture import require_one_machine
    from leadout.pipeline.requests import as_seconds

    if not (out / SERIES).exists():
        require_vacant(out)
    elif not resume:
        raise OutputError(f"{out} already exists; add to it with --resume, or choose another output")
    if max_gb is not None and not 0.002 <= max_gb <= 1e9:
        raise OptionError(f"--max-gb must be between 0.002 and 1e9, not {max_gb}")
    if minutes is not None:
        as_seconds(minutes)
    require_one_machine(replay, ray)
    require_ray(ray, workers)
    sampling_options.check()
    with showing_progress() as show:
        rows = prompting.read(prompts, "train", show)
    read = [
        (row.transcript() if replay else row.prompt).with_thinking(template_options.thinking) for row in rows
    ]
    loaded = template_options.install(model_options.load(model))
    with showing_progress() as show:
        captured = leadout.capture(
            loaded,
            read,
            out,
            sampling=loaded.chat.job_sampling(sampling_options.overrides),
            raw=prompting.raw,
            minutes=minutes,
            tap_layers=tap,
            tap_dtype=tap_dtype.value,
            max_bytes=None if max_gb is None else int(max_gb * 1e9),
            resume=resume,
            replay=replay,
            ray=ray,
            workers=workers,
            on_progress=show,
        )
    if captured.dropped:
        _report_drops(out, captured.dropped, captured.sequences)
    if captured.full:
        advice = "go on with --resume and a larger --max-gb"
        print(
            f"warning: it stopped at its share of the free disk, with prompts left; {advice}", file=sys.stderr
        )
    if json:
        print_json(captured)
    else:
        left_out = f"{captured.dropped:,} dropped, {captured.evicted:,} removed by the disk cap"
        print(f"{out}: {captured.sequences:,} replies, {captured.tokens:,} tokens; {left_out}")


def _report_drops(out: Path, dropped: int, stored: int) -> None:
    from leadout.captures import summarise

    errors = summarise(out).errors
    example = f" (such as {min(errors)}: {errors[min(errors)]})" if errors else ""
    if not stored:
        raise CaptureError(f"{out} holds no reply: {dropped:,} dropped{example}")
    advice = "try them again with --resume, or assemble with --quarantine-named-errors"
    print(f"warning: {dropped:,} dropped{example}; {advice}", file=sys.stderr)


app = typer.Typer(no_args_is_help=True, help="Recover, freeze and delete from captures.")

Capture = Annotated[Path, typer.Argument(metavar="CAPTURE", help="A folder that `capture` wrote.")]


@app.command(no_args_is_help=True)
def recover(capture: Capture, json: options.Json = False) -> None:
    """Keep every sequence that verifies, and list the rest."""
    from leadout import captures

    recovered = captures.recover(capture)
    if json:
        print_json(recovered)
    else:
        print(f"{capture}: {recovered.kept:,} sequences kept, {len(recovered.lost):,} lost")
        print_text("".join(f"  {name}: {cause}\n" for name, cause in recovered.lost.items()))


@app.command(no_args_is_help=True)
def freeze(
    capture: Capture, out: Annotated[Path, typer.Option(help="A new folder.")], json: options.Json = False
) -> None:
    """Copy what is sealed, with a receipt, to assemble it elsewhere."""
    from leadout import captures

    frozen = captures.freeze(capture, out)
    if json:
        print_json(frozen)
    else:
        print(f"{out}: {frozen.sequences:,} sequences, {frozen.bytes:,} bytes")


@app.command(no_args_is_help=True)
def delete(
    capture: Capture,
    names: Annotated[list[str], typer.Argument(metavar="NAME", help="As `inspect --sequences` lists.")],
    keep_drafters: Annotated[
        bool, typer.Option("--keep-drafters", help="Spare the drafters that a server learnt from them.")
    ] = False,
    unnamed: Annotated[
        bool,
        typer.Option("--unnamed", help="Also forget the tenant's replies that were saved without names."),
    ] = False,
    admin_key: Key = None,
    json: options.Json = False,
) -> None:
    """Delete sequences. A server's state folder forgets them everywhere; copies made elsewhere stay."""
    from leadout import captures
    from leadout.server.forgetting import forget_anywhere, state_folder_of

    report: dict[str, object] = {"deleted": sorted(set(names))}
    summary = f"{capture}: {len(set(names)):,} deleted"
    if state := state_folder_of(capture):
        gone = forget_anywhere(
            state, names, keep_drafters=keep_drafters, unnamed=unnamed, admin_key=admin_key
        )
        report |= gone._asdict()
        summary += (
            f"\n{state}: removed {gone.replies:,} from the saved replies, {gone.rounds} from the rounds of "
            f"learning, and {len(gone.bundles)} from the learnt bundles"
        )
    else:
        captures.delete(capture, names)
    if json:
        print_json(report)
    else:
        print(summary)


class Top20Source(StrEnum):
    GENERATION = "generation_verified"
    REPLAY = "prefill_replay_top20_only"


def assemble(
    capture: Annotated[
        Path,
        typer.Argument(
            metavar="CAPTURE", help="A capture, a frozen copy, or a folder of vLLM's hidden states."
        ),
    ],
    out: Annotated[Path, typer.Option(help="A new folder.")],
    quarantine_named_errors: Annotated[
        bool, typer.Option("--quarantine-named-errors", help="Leave out the sequences that errors name.")
    ] = False,
    assembly_root: Annotated[
        Path | None, typer.Option(help="The frozen copy that holds CAPTURE. Nothing outside it is read.")
    ] = None,
    path_map: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Where a recorded folder is now. Repeatable.")
    ] = None,
    top20: Annotated[
        Path | None, typer.Option(help="For a d2.decode-capture.v1 tree: the folder of its top-20 scores.")
    ] = None,
    top20_source: Annotated[
        Top20Source, typer.Option(help="For --top20: whether the scores come from generating or a replay.")
    ] = Top20Source.GENERATION,
    verification: Annotated[
        Path | None, typer.Option(help="For --top20: its receipt. Default: VERIFIED.json in that folder.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model behind vLLM's files or the d2 tree.")] = None,
    tap: Annotated[list[int] | None, typer.Option(help="A layer that they hold. Repeatable.")] = None,
    temperature: Annotated[float, typer.Option(help="For vLLM's files: the one that you serve at.")] = 0.0,
    raw: Annotated[
        bool, typer.Option("--raw", help="For vLLM's files: take all text, not only replies.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Verify a capture or vLLM's files, and write training shards."""
    from leadout.captures import Top20Tree, assemble_vllm, d2
    from leadout.captures.assembly import is_vllm
    from leadout.weights.checkpoint import open_checkpoint

    moves, tree = dict(map(_old_and_new, path_map or ())), None
    if not top20 and (verification or top20_source != Top20Source.GENERATION):
        raise OptionError("--top20-source and --verification go only with --top20")
    with showing_progress() as show:
        if is_vllm(capture):
            if top20 or assembly_root or moves:
                raise OptionError("--top20, --assembly-root and --path-map do not apply to vLLM's files")
            if not model:
                raise OptionError(
                    f"{capture} is not a capture; if it holds vLLM's hidden states, name their --model"
                )
            shards = assemble_vllm(
                capture,
                out,
                model=model,
                layers=tap or (),
                temperature=temperature,
                raw=raw,
                quarantine_named_errors=quarantine_named_errors,
                on_progress=show,
            )
        else:
            if top20:
                require_vacant(out)
                target = open_checkpoint(model).identity if model else d2.TARGET
                layers = tuple(tap or d2.TAP_LAYERS)
                tree = Top20Tree(top20, top20_source.value, verification, target, layers)
            elif model or tap:
                raise OptionError(
                    f"--model and --tap go only with --top20 or vLLM's files; none were found at {capture}"
                )
            if temperature or raw:
                raise OptionError(
                    f"--temperature and --raw go only with vLLM's files; none were found at {capture}"
                )
            shards = leadout.assemble(
                capture,
                out,
                quarantine_named_errors=quarantine_named_errors,
                assembly_root=assembly_root,
                path_map=moves,
                top20=tree,
                on_progress=show,
            )
    if json:
        print_json(shards.sizes | {"too_short": shards.too_short, "quarantined": dict(shards.quarantined)})
    else:
        sizes = ", ".join(f"{size:,} in {split}" for split, size in shards.sizes.items())
        left_out = f"{shards.too_short:,} too short, {len(shards.quarantined):,} quarantined"
        print(f"{out}: {sum(shards.sizes.values()):,} sequences, {sizes}; {left_out}")


def _old_and_new(text: str) -> tuple[str, Path]:
    old, _, new = text.partition("=")
    if not (old and new):
        raise OptionError(f"--path-map takes OLD=NEW, not {text!r}")
    return old, Path(new).expanduser()


_ERRORS_SHOWN = 10


def inspect(path: Path, sequences: bool, json: bool) -> None:
    """Summarise a capture or a shard set."""
    from leadout.captures import summarise

    summary = summarise(path)
    items = summary.items if sequences else []
    if json:
        totals = {name: getattr(summary, name) for name in ("sequences", "taps_sources", "places")}
        print_json(vars(summary) | totals | {"items": items})
        return
    counts = summary.taps_sources | (summary.places if summary.kind == "shards" else {})
    facts = {
        "kind": summary.kind,
        "model": summary.model,
        "taps": summary.tap_layers
        and f"{summary.tap_dtype}, layers {' '.join(map(str, summary.tap_layers))}",
        "sequences": f"{summary.sequences:,}" + "".join(f", {n:,} {kind}" for kind, n in counts.items()),
        "tokens": summary.tokens and f"{summary.tokens:,} generated",
        "rows": f"{summary.rows:,}",
        "bytes": f"{summary.bytes:,}",
        "unsealed": summary.unsealed
        and f"{summary.unsealed:,}; if no capture is running, run `leadout captures recover`",
        "errors": f"{len(summary.errors):,}",
    }
    lines = [f"{name:10} {value}" for name, value in facts.items() if value]
    lines += [f"  {name}: {cause}" for name, cause in summary.errors.items()][:_ERRORS_SHOWN]
    lines += [f"{item.name}\t{item.place}\t{item.taps_source}\t{item.origin}" for item in items]
    print_text("\n".join(lines) + "\n")
