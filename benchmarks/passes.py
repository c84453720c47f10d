"""What one pass costs by its width, and how fast a prompt is read: python benchmarks/passes.py MODEL."""

import statistics
import sys
import time

from leadout import Model
from leadout.decoding.protocols import ROOT, Segment

CONTEXT, PROMPT, TURNS = 172, 512, 40
WIDTHS = (1, 2, 4, 8, 16, 32)

target = Model(sys.argv[1]).target


def timed_pass(cache, rows, logit_rows):
    segment = Segment(cache, range(1000, 1000 + rows), range(ROOT, rows - 1), logit_rows)
    started = time.perf_counter()
    target.forward([segment], ())
    return time.perf_counter() - started


def read_prompt(length):
    cache, seconds = target.open(), 0.0
    for first in range(0, length, 128):
        rows = min(128, length - first)
        seconds += timed_pass(cache, rows, first + rows == length)
        target.commit(cache, range(rows))
    return cache, seconds


cache, _ = read_prompt(CONTEXT)
turns = [[timed_pass(cache, rows, rows) for rows in WIDTHS] for _ in range(TURNS)]
medians = [statistics.median(column) for column in zip(*turns, strict=True)]
print(f"{target.processor.kernel_set}, {target.processor.threads} threads, context {CONTEXT}")
for rows, seconds in zip(WIDTHS, medians, strict=True):
    print(f"{rows:3} tokens {1000 * seconds:7.1f} ms {seconds / medians[0]:5.2f}x")
print(f"one token reads the weights at {target.weight_bytes / medians[0] / 1e9:.1f} GB/s")
seconds = statistics.median(read_prompt(PROMPT)[1] for _ in range(3))
print(f"a prompt of {PROMPT} tokens is read at {PROMPT / seconds:.0f} tokens/s")
