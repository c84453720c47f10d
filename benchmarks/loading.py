"""Time from a command to its first token, and peak memory, in turns with llama-server on a cached file.

python benchmarks/loading.py GGUF LLAMA_SERVER [--threads 2] [--turns 5]

Both continue the same few words for one token. Leadout's cache is in its peak, and takes only the pages
that those few tokens touch.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

PROMPT = "The fastest way to the coast is"
RSS_UNIT = 1 if sys.platform == "darwin" else 1024

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("gguf", type=Path)
parser.add_argument("llama_server", type=Path)
parser.add_argument("--threads", default="2")
parser.add_argument("--turns", type=int, default=5)
arguments = parser.parse_args()
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package comes compiled.


def start(*command, stdout=subprocess.DEVNULL):
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=subprocess.DEVNULL)


def leadout():
    options = "--raw", "--max-tokens", "1", "--backend", "native", "--threads", arguments.threads
    started = time.perf_counter()
    command = sys.executable, "-m", "leadout", "generate", arguments.gguf, PROMPT, *options
    process = start(*command, stdout=subprocess.PIPE)
    process.stdout.read(1)
    seconds = time.perf_counter() - started
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"this failed: {process.args}")
    return seconds, usage.ru_maxrss * RSS_UNIT


def llama_cpp(*options):
    """At its quickest: a small context and no warm-up."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    body = json.dumps({"prompt": PROMPT, "n_predict": 1}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    options += "-t", arguments.threads, "-c", "512", "--no-warmup", "--host", "127.0.0.1", "--port", port
    started = time.perf_counter()
    process = start(arguments.llama_server, "-m", arguments.gguf, *options)
    try:
        while process.poll() is None:
            try:
                opener.open(f"http://127.0.0.1:{port}/completion", body).close()
                break
            except OSError:  # It is not listening yet, or answers that it is loading.
                time.sleep(0.01)
        else:
            sys.exit(f"this failed: {process.args}")
        seconds = time.perf_counter() - started
    finally:
        process.terminate()
    return seconds, os.wait4(process.pid, 0)[2].ru_maxrss * RSS_UNIT


# Without repacking, llama.cpp starts sooner and then runs slower.
contenders = {"Leadout": leadout, "llama.cpp": llama_cpp, "--no-repack": lambda: llama_cpp("--no-repack")}
leadout()  # Fills the page cache.
turns = [{name: run() for name, run in contenders.items()} for _ in range(arguments.turns)]
own = statistics.median(turn["Leadout"][0] for turn in turns)
for name in contenders:
    seconds, peaks = zip(*(turn[name] for turn in turns), strict=True)
    median, peak = statistics.median(seconds), max(peaks)
    print(
        f"{name:12} first token {median:5.2f} s ({min(seconds):.2f} to {max(seconds):.2f}; "
        f"Leadout takes {own / median:.2f}x), peak {peak / 1e9:.2f} GB "
        f"({peak / arguments.gguf.stat().st_size:.2f}x the file)"
    )
