from pathlib import Path
from typing import Annotated

import typer

import leadout
from leadout.cli import options
from leadout.cli.display import print_json, showing_progress
from leadout.outputs import require_vacant


def capture(
    model: options.ModelName,
    prompts: options.PromptFile,
    out: Annotated[Path, typer.Option(help="A new folder.")],
    minutes: Annotated[
        float | None, typer.Option(help="Stop after this long, even with prompts left.")
    ] = None,
    tap: Annotated[list[int] | None, typer.Option(help="Store the input of this layer. Repeatable.")] = None,
    system: options.System = None,
    field: options.Field = None,
    limit: options.Limit = None,
    raw: options.Raw = False,
    max_tokens: options.MaxTokens = 256,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = 0,
    top_p: options.TopP = 1.0,
    min_p: options.MinP = 0.0,
    seed: options.Seed = None,
    threads: options.Threads = None,
    weights: options.Weights = None,
    backend: options.Backend = options.BackendName.NATIVE,
    json: options.Json = False,
) -> None:
    """Answer prompts and store the model's hidden states."""
    require_vacant(out)
    sampling = leadout.Sampling(
        max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed
    )
    read = leadout.read_prompts(prompts, field=field, system=system, limit=limit)
    loaded = leadout.Model(model, weights=weights, threads=threads)
    with showing_progress() as show:
        captured = leadout.capture(
            loaded, read, out, sampling=sampling, raw=raw, minutes=minutes, tap_layers=tap, on_progress=show
        )
    if json:
        print_json(captured)
    else:
        print(
            f"{out}: {captured.sequences:,} replies, {captured.tokens:,} tokens, {captured.dropped} dropped"
        )
