from pathlib import Path
from typing import Annotated

import typer

import leadout
from leadout.cli import options
from leadout.cli.display import print_json, showing_progress


def assemble(
    capture: Annotated[Path, typer.Argument(metavar="CAPTURE", help="A folder that `capture` wrote.")],
    out: Annotated[Path, typer.Option(help="A new folder.")],
    quarantine_named_errors: Annotated[
        bool, typer.Option("--quarantine-named-errors", help="Leave out the sequences that errors name.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Verify a capture and write it as training shards."""
    with showing_progress() as show:
        shards = leadout.assemble(
            capture, out, quarantine_named_errors=quarantine_named_errors, on_progress=show
        )
    train, dev = len(shards.split("train")), len(shards.split("dev"))
    if json:
        print_json(
            {
                "train": train,
                "dev": dev,
                "too_short": shards.too_short,
                "quarantined": dict(shards.quarantined),
            }
        )
    else:
        left_out = f"{shards.too_short} too short, {len(shards.quarantined)} quarantined"
        print(f"{out}: {train:,} sequences to train on, {dev:,} to check by; {left_out}")
