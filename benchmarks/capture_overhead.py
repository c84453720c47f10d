"""How much capture slows decoding, and how many bytes it stores."""

import argparse
import itertools
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from leadout import Model, Sampling, read_prompts
from leadout.captures import CaptureWriter, summarise
from leadout.training.sizing import default_tap_layers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("prompts")
parser.add_argument("--batch", type=int, default=1)
parser.add_argument("--max-tokens", type=int, default=64)
parser.add_argument("--seconds", type=float, default=60)
arguments = parser.parse_args()

model = Model(arguments.model)
prompts = read_prompts(arguments.prompts, limit=1000)
requests = iter(model.requests(prompts, Sampling(max_tokens=arguments.max_tokens)))
layers = default_tap_layers(model.checkpoint.architecture)

with tempfile.TemporaryDirectory(dir=".") as folder:
    with CaptureWriter(Path(folder, "capture"), model.checkpoint.identity, layers) as writer:
        engines = [model.engine(batch=arguments.batch, observer=observer) for observer in (None, writer)]
        numbers, turns, laps = itertools.count(), itertools.cycle([(0, 1), (1, 0)]), []
        until = time.monotonic() + arguments.seconds
        while time.monotonic() < until:
            for request in itertools.islice(requests, arguments.batch):
                named = replace(request, name=f"s{next(numbers)}")
                for engine in engines:
                    engine.submit(named)
            # Short turns cancel the machine's drift.
            lap = [0.0, 0.0]
            while engines[0].pending:
                for side in next(turns):
                    began = time.perf_counter()
                    for _ in range(8):
                        engines[side].step()
                    # The disk thread's work must not spill into the other side's turn.
                    while side and writer.backlog:
                        time.sleep(1e-4)
                    lap[side] += time.perf_counter() - began
            laps.append(lap)
        began = time.perf_counter()
    closing = time.perf_counter() - began
    summary = summarise(Path(folder, "capture"))

plain, captured = map(sum, zip(*laps, strict=True))
ratios = [with_capture / without for without, with_capture in laps]
margin = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
print(f"{len(laps)} laps, {summary.tokens / plain:.1f} tokens/s plain")
print(f"slower by {(captured + closing) / plain - 1:.2%} ± {margin:.2%}, the final seal included")
values = summary.rows * len(layers) * model.checkpoint.fit.hidden
print(f"1.0625 bytes per value and {(summary.bytes - 1.0625 * values) / summary.rows:.0f} per token")
