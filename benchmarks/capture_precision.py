"""Accepted length of drafters trained on 8-bit and on BF16 taps of the same replies."""

import argparse
from dataclasses import replace
from pathlib import Path

from leadout import Model, Sampling, read_prompts
from leadout.captures import CaptureWriter, assemble, open_shards
from leadout.training.batches import Batcher, Span, all_anchors
from leadout.training.evaluation import accepted_length
from leadout.training.network import Network
from leadout.training.sizing import default_tap_layers
from leadout.training.trainer import train_dspark
from leadout.weights.checkpoint import open_checkpoint

DTYPES = ("q8_0", "bf16")


class Both:
    def __init__(self, writers):
        self.writers = writers
        self.tap_layers, self.top_logprobs = writers[0].tap_layers, writers[0].top_logprobs

    def on_rows(self, *rows):
        for writer in self.writers:
            writer.on_rows(*rows)

    def on_finish(self, *result):
        for writer in self.writers:
            writer.on_finish(*result)


def capture(arguments):
    model = Model(arguments.model, weights=arguments.weights)
    identity, layers = model.checkpoint.identity, default_tap_layers(model.checkpoint.architecture)
    writers = [CaptureWriter(arguments.folder / dtype, identity, layers, tap_dtype=dtype) for dtype in DTYPES]
    prompts = read_prompts(arguments.prompts, limit=arguments.limit)
    requests = model.requests(prompts, Sampling(max_tokens=192))
    named = (replace(request, name=f"s{number}") for number, request in enumerate(requests))
    replies = list(model.engine(batch=24, observer=Both(writers)).run(named))
    for dtype, writer in zip(DTYPES, writers, strict=True):
        writer.close()
        assemble(arguments.folder / dtype, arguments.folder / f"{dtype}-shards", dev_fraction=0.25)
    print(f"{len(replies)} replies, {writers[0].tokens} tokens")


def compare(arguments):
    checkpoint, exact = open_checkpoint(arguments.model), open_shards(arguments.folder / "bf16-shards")
    spans = [Span(sequence, all_anchors(sequence)) for sequence in exact.split("dev")]
    for dtype in DTYPES:
        shards = open_shards(arguments.folder / f"{dtype}-shards")
        weights = train_dspark(
            shards, checkpoint, seconds=0, steps=arguments.steps, threads=1, seed=arguments.seed
        ).weights
        batcher = Batcher(weights.config, checkpoint, exact.tap_layers)
        length = accepted_length(Network.from_weights(weights), batcher, spans)
        print(f"{dtype}: {length:.4f} tokens per round on the BF16 taps of {len(spans)} replies", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("folder", type=Path)
parser.add_argument("--prompts", help="Capture these into the new folder. Without it, train and compare.")
parser.add_argument("--weights")
parser.add_argument("--limit", type=int, default=300)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
(capture if arguments.prompts else compare)(arguments)
