from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from leadout.cli import options
from leadout.cli.display import print_json


class Format(StrEnum):
    GGUF = "gguf"
    DEEPSPEC = "deepspec"
    SPECULATORS = "speculators"


def export(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A drafter's folder.")],
    model: Annotated[str, typer.Option(help="Its model: a hub id, a safetensors folder or a GGUF file.")],
    out: Annotated[Path, typer.Option(help="The new GGUF file, or the new folder.")],
    format: Annotated[Format, typer.Option(help="gguf for llama.cpp; the others for vLLM.")] = Format.GGUF,
    json: options.Json = False,
) -> None:
    """Write a drafter for another engine."""
    from leadout.export import export_drafter

    exported = export_drafter(bundle, model, out, format=format.value)
    if json:
        print_json(exported)
    else:
        print(f"Wrote {exported.path}. Serve it with:\n\n  {exported.command}\n", *exported.notes, sep="\n")
