"""What serving costs and gains: python benchmarks/serving.py MODEL PROMPTS --llama-server PATH.

Contenders take turns, and each meets each prompt once, since history would remember a second time.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path

import httpx

from leadout import Model, Sampling, Serving, read_prompts
from leadout.decoding.requests import Request
from leadout.pipeline.bench import Lap, contender, race, speed_ratio
from leadout.pipeline.llama_server import llama_server
from leadout.progress import silent

STREAMED_PROMPTS = 20
GROUPS_BY_CLIENTS = {1: 10, 4: 5, 16: 3}
LONG_PROMPTS, LONG_PROMPT_TOKENS = 3, 2000
PROMPTS_IN_A_LONG_ONE = 60


@contextmanager
def running_server(model, *options):
    """Yields a client of `leadout serve`, and checks that it stops cleanly."""
    command = [sys.executable, "-m", "leadout", "serve", model, "--port", 0, "--api-key", "local", *options]
    with tempfile.NamedTemporaryFile("r") as log, Path(log.name).open("a") as sink:
        process = subprocess.Popen(list(map(str, command)), stderr=sink)
        try:
            while not (lines := [line for line in Path(log.name).read_text().split("\n") if '"url"' in line]):
                if process.poll() is not None:
                    sys.exit(log.read())
                time.sleep(0.1)
            url, headers = json.loads(lines[0])["url"].removesuffix("/v1"), {"Authorization": "Bearer local"}
            with httpx.Client(base_url=url, headers=headers, timeout=600, trust_env=False) as client:
                yield client
        finally:
            process.terminate()
            process.wait()
        if process.returncode:
            sys.exit(f"the server exited with status {process.returncode}: {log.read()[-1000:]}")


def stream(client, request):
    """The tokens after the first, and the seconds until the first and until the last."""
    sampling = request.sampling
    body = {"prompt": request.prompt_token_ids, "max_tokens": sampling.max_tokens, "temperature": 0}
    body |= {"ignore_eos": sampling.ignore_end_tokens, "stream": True, "return_token_ids": True}
    tokens, arrivals, started = 0, [], time.perf_counter()
    with client.stream("POST", "/v1/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                arrivals.append(time.perf_counter() - started)
                tokens += len(json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"])
    return tokens - 1, arrivals[0], arrivals[-1]


def served_lap(client, requests):
    started = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as clients:
        counts, firsts, lasts = zip(*clients.map(partial(stream, client), requests), strict=True)
    return Lap(sum(counts), sum(lasts) - sum(firsts), time.perf_counter() - started)


def report(title, laps):
    """The first contender against the second."""
    speeds = (
        f"{name} {sum(lap.decoded for lap in own) / sum(lap.decode_seconds for lap in own):.1f} tokens/s"
        for name, own in laps.items()
    )
    print(f"{title}: {', '.join(speeds)}; {speed_ratio(*laps.values())}", flush=True)


def with_prompts(laps):
    """As if all of the wall-clock time were decoding."""
    return {
        name: [Lap(lap.decoded, lap.total_seconds, lap.total_seconds) for lap in own]
        for name, own in laps.items()
    }


def against_generate(client, model, drafter, requests):
    """Run this first, while the server's history is the same as a fresh drafter's."""
    contenders = {
        "serve": partial(served_lap, client),
        "generate": contender(model, model.drafter(drafter), 1, Serving.prefix_cache_bytes),
    }
    laps = race(contenders, requests, batch=1, on_progress=silent)
    report("One stream, first token to last", laps)
    report("One stream, with the prompt", with_prompts(laps))


def against_llama_server(client, model, arguments, loads):
    longest = max(len(request.prompt_token_ids) for request in chain(*loads.values()))
    for clients, requests in loads.items():
        with llama_server(
            arguments.llama_server,
            model.checkpoint.gguf_path,
            threads=model.processor.threads,
            context=longest + arguments.max_tokens + 1,
            batch=clients,
            arguments=shlex.split(arguments.llama_args),
        ) as peer:
            contenders = {"serve": partial(served_lap, client), "llama-server": peer}
            laps = race(contenders, requests, batch=clients, on_progress=silent)
        report(f"{clients:2} at once, with the prompts", with_prompts(laps))


def repeated_prompts(client, prompts):
    seconds = [
        [stream(client, Request(prompt, Sampling(max_tokens=1)))[1] for _ in "12"] for prompt in prompts
    ]
    new, again = map(statistics.median, zip(*seconds, strict=True))
    print(f"First token after {len(prompts[0])}: {new:.3f} s, repeated {again:.3f} s; {new / again:.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file, if llama-server takes part")
    parser.add_argument("prompts", type=Path, help="about 300 that the drafter has not seen")
    parser.add_argument("--drafter", default="history")
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--llama-args", default="")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of turns")
    arguments = parser.parse_args()

    def scaled(count):
        return max(1, round(count * arguments.scale))

    model = Model(arguments.model)
    if arguments.llama_server and not model.checkpoint.gguf_path:
        parser.error("llama-server needs MODEL to be a GGUF file")
    sizes = {clients: clients * scaled(groups) for clients, groups in GROUPS_BY_CLIENTS.items()}
    needed = scaled(STREAMED_PROMPTS) + sum(sizes.values()) + scaled(LONG_PROMPTS) * PROMPTS_IN_A_LONG_ONE
    if len(prompts := read_prompts(arguments.prompts, limit=needed)) < needed:
        parser.error(f"this needs {needed} prompts")
    unused = iter(model.requests(prompts, Sampling(max_tokens=arguments.max_tokens)))

    def take(count):
        return list(islice(unused, count))

    def long_prompt():
        parts = (request.prompt_token_ids for request in take(PROMPTS_IN_A_LONG_ONE))
        return tuple(chain(*parts))[:LONG_PROMPT_TOKENS]

    with running_server(arguments.model, "--drafter", arguments.drafter) as client:
        against_generate(client, model, arguments.drafter, take(scaled(STREAMED_PROMPTS)))
        if arguments.llama_server:
            against_llama_server(client, model, arguments, {load: take(size) for load, size in sizes.items()})
        repeated_prompts(client, [long_prompt() for _ in range(scaled(LONG_PROMPTS))])


if __name__ == "__main__":
    main()
