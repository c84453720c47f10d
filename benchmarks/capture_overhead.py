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

STEPS_PER_TURN = 8
"""Short turns cancel the machine's drift."""


def lap(model, writer, requests, drafters):
    """The seconds that the same requests take without capture and with it."""
    engines = [
        model.engine(batch=len(requests), drafting=drafters[0] is not None, observer=observer)
        for observer in (None, writer)
    ]
    for engine, drafter in zip(engines, drafters, strict=True):
        for request in requests:
            engine.submit(request, drafter)
    seconds, sides = [0.0, 0.0], itertools.cycle([0, 1, 1, 0])
    while any(engine.pending for engine in engines):
        side, began = next(sides), time.perf_counter()
        for _ in range(STEPS_PER_TURN):
            engines[side].step()
        # Decoding would not wait, but the disk thread's work must not spill into the other side's turn.
        while side and writer.backlog:
            time.sleep(1e-4)
        seconds[side] += time.perf_counter() - began
    return seconds


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("prompts")
parser.add_argument("--weights")
parser.add_argument("--drafter", default="none")
parser.add_argument("--batch", type=int, default=1)
parser.add_argument("--max-tokens", type=int, default=128)
parser.add_argument("--seconds", type=float, default=60)
arguments = parser.parse_args()

model = Model(arguments.model, weights=arguments.weights)
encoded = model.requests(
    read_prompts(arguments.prompts, limit=2000), Sampling(max_tokens=arguments.max_tokens)
)
requests = (replace(request, name=f"s{number}") for number, request in enumerate(itertools.cycle(encoded)))
layers = default_tap_layers(model.checkpoint.architecture)
drafters = [model.drafter(arguments.drafter) for _ in range(2)]

with tempfile.TemporaryDirectory(dir=".") as folder:
    root, laps = Path(folder, "capture"), []
    with CaptureWriter(root, model.checkpoint.identity, layers, seal_seconds=86400) as writer:
        until = time.monotonic() + arguments.seconds
        while time.monotonic() < until or len(laps) < 2:
            laps.append(lap(model, writer, list(itertools.islice(requests, arguments.batch)), drafters))
        time.sleep(0.1)  # The kernels' threads spin for a while after a pass.
        before = time.process_time()
    # Decoding does not wait for the disk to sync, but it does lose the processor time of sealing.
    sealing = time.process_time() - before
    summary = summarise(root)
    tap_bytes = sum(path.stat().st_size for path in root.rglob("taps.bin"))

plain, captured = map(sum, zip(*laps, strict=True))
margin = 2 * statistics.stdev(with_it / without for without, with_it in laps) / len(laps) ** 0.5
print(
    f"{len(laps)} laps, {summary.tokens / plain:.0f} tokens/s without capture, {len(writer.dropped)} dropped"
)
print(f"slower by {(captured + sealing) / plain - 1:.1%} ± {margin:.1%}")
values, rest = summary.rows * len(layers) * model.checkpoint.fit.hidden, summary.bytes - tap_bytes
print(
    f"{tap_bytes / values:.4f} bytes per tap value, and {rest / summary.rows:.0f} per stored token "
    f"({rest / summary.tokens:.0f} per generated one)"
)
