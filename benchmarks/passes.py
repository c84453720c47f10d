"""What a pass costs, by its number of rows: python benchmarks/passes.py MODEL"""

import inspect
import itertools
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from leadout import Model
from leadout.decoding.protocols import ROOT, Segment

CONTEXT, TURNS = 176, 20
WIDTHS = (1, 2, 4, 8, 16, 32)

model = Model(sys.argv[1], backend="native")
target, processor, threads = model.target, model.processor, model.processor.threads
# Real text, since the experts that a pass reads depend on its tokens.
text, starts = model.checkpoint.tokenizer.encode(inspect.getdoc(statistics)), itertools.count(CONTEXT, 7)


def timed_pass(rows):
    """After the same context each time, and a committed pass like it, which recurrent layers replay."""
    cache = target.open()
    target.adopt(cache, [target.block(context, block) for block in range(CONTEXT // target.block_positions)])
    target.restore(cache, state)
    for _ in range(2):
        first = next(starts) % (len(text) - rows)
        barriers, tasks, started = processor.barriers, processor.tasks, time.perf_counter()
        target.forward([Segment(cache, text[first : first + rows], range(ROOT, rows - 1), rows)], ())
        target.commit(cache, range(rows))
    seconds = time.perf_counter() - started
    target.close(cache)
    return seconds, processor.barriers - barriers, processor.tasks - tasks


def memory_bytes_per_second():
    """Every thread scans its own part of an array far larger than the caches."""
    parts, seconds = np.ones((threads, (1 << 28) // threads), np.float32), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(9):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - started)
    return parts.nbytes / statistics.median(seconds)


context = target.open()
target.forward([Segment(context, text[:CONTEXT], range(ROOT, CONTEXT - 1), 0)], ())
target.commit(context, range(CONTEXT))
state = target.state(context, CONTEXT)
medians = np.median([[timed_pass(rows) for rows in WIDTHS] for _ in range(TURNS)], axis=0)
single = medians[0, 0]
print(f"{processor.kernel_set}, {threads} threads, context {CONTEXT}")
for rows, (seconds, barriers, tasks) in zip(WIDTHS, medians, strict=True):
    counts = f"{barriers:5.0f} barriers {tasks:7.0f} tasks"
    print(f"{rows:3} tokens {1000 * seconds:7.1f} ms {seconds / single:5.2f}x {counts}")
if not model.checkpoint.architecture.experts:
    print(f"one token reads the weights at {target.weight_bytes / single / 1e9:.1f} GB/s")
print(f"NumPy scans memory at {memory_bytes_per_second() / 1e9:.1f} GB/s")
