"""Times `leadout gguf assemble` on a 1 GB file against copying and hashing it, in turns.

    python benchmarks/gguf_assemble.py [--folder DIR] [--rounds N]

Needs Linux, 3 GB in DIR, and `cp` and `openssl`. Exits with 1 if assembly takes more than twice as long as
copying and hashing, or 300 MB of memory.
"""

import argparse
import filecmp
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

LEADOUT = [sys.executable, "-m", "leadout", "gguf"]
BASELINE = "cp, openssl sha256"

Command = list[str | Path]


def write_model(path: Path) -> None:
    """Random Q8_0 tensors. The embedding alone exceeds the memory limit, so only streaming passes."""
    import gguf
    import numpy as np

    vocabulary, width = 151_936, 2048
    rows = {"token_embd.weight": vocabulary}
    for layer in range(28):
        rows |= {f"blk.{layer}.attn_{name}.weight": 1024 for name in ("q", "k", "v", "output")}
        rows |= {f"blk.{layer}.ffn_{name}.weight": 2304 for name in ("gate", "up", "down")}
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"token{number}" for number in range(vocabulary)])
    for name, count in rows.items():
        blocks = random.integers(0, 256, (count, width // 32 * 34), np.uint8)
        writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure(commands: list[Command]) -> tuple[float, float]:
    """Seconds for all the commands, and the megabytes of the largest."""
    start, peak = time.perf_counter(), 0
    for command in commands:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"failed: {command}")
        peak = max(peak, usage.ru_maxrss)
    return time.perf_counter() - start, peak * 1024 / 1e6


def race(folder: Path, rounds: int) -> bool:
    model, organs, out = folder / "model.gguf", folder / "organs", folder / "out.gguf"
    # A child's peak memory counts its parent's, so the parent stays small.
    builder = multiprocessing.Process(target=write_model, args=(model,))
    builder.start()
    builder.join()
    measure([[*LEADOUT, "extract", model, "--out", organs]])
    copy: Command = ["cp", "--reflink=never", model, out]
    digest: Command = ["openssl", "sha256", out]
    contenders: dict[str, list[Command]] = {
        BASELINE: [copy, digest],
        "cp, sync, openssl sha256": [copy, ["sync", out], digest],
        "assemble": [[*LEADOUT, "assemble", model, organs, "--out", out]],
    }
    seconds, megabytes = defaultdict[str, list[float]](list), defaultdict[str, float](float)
    for _ in range(rounds):
        for name, commands in contenders.items():
            out.unlink(missing_ok=True)
            os.sync()
            elapsed, peak = measure(commands)
            seconds[name].append(elapsed)
            megabytes[name] = max(megabytes[name], peak)
    if not filecmp.cmp(model, out, shallow=False):
        sys.exit("the assembled file differs from the original")

    print(f"{model.stat().st_size:,} bytes, {rounds} rounds")
    ratios = {
        name: statistics.median(s) / statistics.median(seconds[BASELINE]) for name, s in seconds.items()
    }
    for name, times in seconds.items():
        spread = f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"
        print(f"{name:26}{spread}  {ratios[name]:.2f}x  {megabytes[name]:.0f} MB")
    return ratios["assemble"] <= 2 and megabytes["assemble"] < 300


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        sys.exit(0 if race(Path(scratch), arguments.rounds) else 1)
