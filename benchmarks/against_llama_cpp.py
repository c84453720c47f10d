"""Plain decoding and prefill on the native engine, in turns with llama-bench.

python benchmarks/against_llama_cpp.py LLAMA_BENCH GGUF... [--threads 2] [--turns 3]

As llama-bench does, it times passes over random tokens from an empty cache, without sampling. llama.cpp
runs on huge pages, as it does in `bench`, with flash attention on and off. The better of the two counts.
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np

from leadout import Model
from leadout.decoding.protocols import ROOT, Segment
from leadout.decoding.scheduler import PREFILL_ROWS
from leadout.pipeline.llama_server import HUGE_PAGES

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("llama_bench", type=Path)
parser.add_argument("files", type=Path, nargs="+")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--turns", type=int, default=3)
parser.add_argument("--prompt", type=int, default=512, help="tokens to prefill")
parser.add_argument("--tokens", type=int, default=64, help="tokens to decode")
arguments = parser.parse_args()
generator = np.random.default_rng(0)


def tokens_per_second(target, count, rows):
    tokens, cache = generator.integers(target.vocab, size=count).tolist(), target.open()
    started = time.perf_counter()
    for first in range(0, count, rows):
        piece = tokens[first : first + rows]
        wants_logits = rows == 1 or first + rows >= count
        target.forward([Segment(cache, piece, range(ROOT, len(piece) - 1), int(wants_logits))], ())
        target.commit(cache, range(len(piece)))
    seconds = time.perf_counter() - started
    target.close(cache)
    return count / seconds


def leadout(target):
    return tokens_per_second(target, arguments.tokens, 1), tokens_per_second(
        target, arguments.prompt, PREFILL_ROWS
    )


def llama_cpp(path):
    options = f"-t {arguments.threads} -p {arguments.prompt} -n {arguments.tokens} -fa 0,1 -r 1 -o json"
    command = [arguments.llama_bench, "-m", path, "--load-mode", "none", *options.split()]
    run = subprocess.run(command, capture_output=True, check=True, env=HUGE_PAGES | os.environ)
    results = json.loads(run.stdout)
    return [max(result["avg_ts"] for result in results if result[kind]) for kind in ("n_gen", "n_prompt")]


print(f"Median tokens/s of {arguments.turns} turns on {arguments.threads} threads\n")
print(f"| File | Plain | llama.cpp | Ratio | Prefill of {arguments.prompt} | llama.cpp | Ratio | Backend |")
print("|---" * 8 + "|")
for path in arguments.files:
    target = Model(path, threads=arguments.threads, backend="native").target
    tokens_per_second(target, PREFILL_ROWS, PREFILL_ROWS)  # llama-bench warms up too.
    own, peer = np.median([(leadout(target), llama_cpp(path)) for _ in range(arguments.turns)], axis=0)
    cells = (
        f"{ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}" for ours, theirs in zip(own, peer, strict=True)
    )
    print(f"| {path.name} | {' | '.join(cells)} | {target.description} |", flush=True)
    del target
