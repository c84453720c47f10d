from pathlib import Path
from typing import Annotated

import typer

from leadout.cli import options
from leadout.cli.display import print_json


def import_(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A GGUF file or a safetensors folder.")],
    model: Annotated[str, typer.Option(help="Its model: a hub id, a safetensors folder or a GGUF file.")],
    out: Annotated[Path, typer.Option(help="The new bundle.")],
    json: options.Json = False,
) -> None:
    """Make a bundle from another engine's DSpark or DFlash drafter."""
    from leadout.export import import_drafter

    imported = import_drafter(path, model, out)
    config = imported.config
    if json:
        print_json({"bundle": out, "format": imported.format, "config": config.model_dump()})
    else:
        print(f"{out}: from the {imported.format} format, with {config.block_size} drafts a round")
        print("To train it further, capture with", *(f"--tap {layer}" for layer in config.tap_layers))
