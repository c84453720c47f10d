from pathlib import Path
from typing import Annotated

import typer

import leadout
from leadout.cli import options
from leadout.cli.display import print_json, showing_progress


def train(
    shards: Annotated[Path, typer.Argument(metavar="SHARDS", help="A folder that `assemble` wrote.")],
    out: Annotated[Path, typer.Option(help="The new bundle.")],
    start: Annotated[Path | None, typer.Option("--from", help="A bundle to go on from.")] = None,
    minutes: Annotated[float, typer.Option(help="How long to train.")] = 10.0,
    model: Annotated[str | None, typer.Option(help="Defaults to the model that was captured.")] = None,
    seed: Annotated[int, typer.Option(help="For the first weights and the order of the data.")] = 0,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Train a drafter on shards."""
    with showing_progress() as show:
        curve = leadout.train(
            shards,
            out,
            model=model,
            minutes=minutes,
            start=start,
            seed=seed,
            threads=threads,
            on_progress=show,
        )
    if json:
        print_json({"bundle": out, "curve": curve})
    elif curve:
        print(
            f"{out}: {curve[-1].step:,} steps, {curve[-1].dev_accepted_length:.2f} tokens a round as a chain"
        )
    else:
        print(f"{out}: the time allowed no training step")
