"""Assembly's speed, and its and the trainer's memory, on synthetic rows. Run one stage per process."""

import argparse
import resource
import time
from pathlib import Path

import numpy as np

from leadout.captures import CaptureWriter, assemble, open_shards, summarise
from leadout.decoding.requests import Completion, Request, Token
from leadout.training.sizing import default_tap_layers
from leadout.weights.checkpoint import open_checkpoint

PROMPT, REPLY = 50, 250


def write(arguments):
    checkpoint, random = open_checkpoint(arguments.model), np.random.default_rng(0)
    layers = default_tap_layers(checkpoint.architecture)
    taps = random.standard_normal((PROMPT + REPLY - 1, len(layers), checkpoint.fit.hidden), np.float32)
    logprobs = tuple(-1.0 - rank for rank in range(20))
    tokens = [Token(first, -1.0, tuple(range(first, first + 20)), logprobs) for first in range(5000)]
    root = arguments.folder / "capture"
    with CaptureWriter(root, checkpoint.identity, layers, taps_source="synthetic") as writer:
        for number in range(arguments.tokens // REPLY):
            ids = random.integers(len(tokens), size=PROMPT + REPLY).tolist()
            request = Request(tuple(ids[:PROMPT]), name=f"s{number}")
            reply = tuple(tokens[token] for token in ids[PROMPT:])
            writer.on_rows(request, 0, ids[:-1], taps)
            writer.on_finish(request, Completion(request.prompt_token_ids, reply, "", "length", (), 0.0))
            if number % 40 == 39:
                writer.seal()


def time_assembly(arguments):
    began = time.perf_counter()
    assemble(arguments.folder / "capture", arguments.folder / "shards")
    seconds, size = time.perf_counter() - began, summarise(arguments.folder / "capture").bytes / 1e6
    print(f"{size:,.0f} MB in {seconds:.2f} s, {size / seconds:.0f} MB/s")


def train(arguments):
    from leadout.training.trainer import train_dspark

    shards = open_shards(arguments.folder / "shards")
    train_dspark(shards, open_checkpoint(arguments.model), seconds=0, steps=20, threads=2)


STAGES = {"write": write, "assemble": time_assembly, "train": train}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("stage", choices=STAGES)
parser.add_argument("model")
parser.add_argument("folder", type=Path)
parser.add_argument("--tokens", type=int, default=100_000)
arguments = parser.parse_args()
STAGES[arguments.stage](arguments)
print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")
