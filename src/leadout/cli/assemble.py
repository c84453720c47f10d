from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import leadout
from leadout.cli import options
from leadout.cli.display import print_json, showing_progress
from leadout.errors import OptionError


class Top20Source(StrEnum):
    GENERATION = "generation_verified"
    REPLAY = "prefill_replay_top20_only"


def assemble(
    capture: Annotated[Path, typer.Argument(metavar="CAPTURE", help="A capture or a frozen copy.")],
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
        Path | None, typer.Option(help="The top-20 tree of a d2.decode-capture.v1 tree.")
    ] = None,
    top20_source: Annotated[Top20Source, typer.Option(help="How that was made.")] = Top20Source.GENERATION,
    verification: Annotated[Path | None, typer.Option(help="Its receipt, if not its VERIFIED.json.")] = None,
    model: Annotated[str | None, typer.Option(help="The model that the d2 tree was captured from.")] = None,
    tap: Annotated[list[int] | None, typer.Option(help="A layer that the d2 tree taps. Repeatable.")] = None,
    json: options.Json = False,
) -> None:
    """Verify a capture and write it as training shards."""
    from leadout.captures import Top20Tree, d2_format
    from leadout.weights.checkpoint import open_checkpoint

    moves, tree = dict(map(_old_and_new, path_map or ())), None
    if top20:
        target = open_checkpoint(model).identity if model else d2_format.TARGET
        tree = Top20Tree(top20, top20_source.value, verification, target, tuple(tap or d2_format.TAP_LAYERS))
    elif verification or model or tap or top20_source != Top20Source.GENERATION:
        raise OptionError("--top20-source, --verification, --model and --tap go only with --top20")
    with showing_progress() as show:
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
