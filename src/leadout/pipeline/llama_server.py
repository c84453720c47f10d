"""llama-server as a benchmark's contender, with the options that make it fastest."""

import os
import secrets
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

import httpx

from leadout.decoding.requests import Request
from leadout.errors import OptionError, PeerError
from leadout.model import Model
from leadout.pipeline.bench import Contender, Lap, tokens_per_second, warm_up
from leadout.progress import OnProgress, Progress, silent

PEER = "llama.cpp"
_PEER_OPTIONS = (
    ("--load-mode none",),
    ("--flash-attn off",),
    (
        "--spec-type ngram-mod",
        "--spec-type ngram-cache",
        "--spec-type ngram-simple",
        # Its default drafts are sized for a GPU, where 48 rows cost little more than one.
        "--spec-type ngram-mod --spec-ngram-mod-n-match 4 --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 3",
        "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3",
        "--spec-type ngram-map-k --spec-ngram-map-k-size-n 4 --spec-ngram-map-k-size-m 7",
    ),
)
_HEAT_LAPS, _HEAT_STRIDE, _HEAT_SECONDS = 6, 7, 15.0
# NumPy asks for huge pages by itself. The C library gives them to llama.cpp only when told to.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_START_SECONDS = 300
_REPLY_SECONDS = 3600


@contextmanager
def llama_server(
    program: Path, gguf: Path, *, threads: int, context: int, batch: int, arguments: Sequence[str] = ()
) -> Iterator[Contender]:
    """On the same file, the same threads and the same prompt tokens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    key = secrets.token_hex(16)
    command = [program, "--model", gguf, "--host", "127.0.0.1", "--port", port, "--api-key", key]
    command += ["--threads", threads, "--ctx-size", context * batch, "--parallel", batch, *arguments]
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}",
        headers={"Authorization": f"Bearer {key}"},
        timeout=_REPLY_SECONDS,
        trust_env=False,
    )
    with tempfile.TemporaryFile() as log, client:
        try:
            process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=HUGE_PAGES | os.environ,
            )
        except OSError as error:
            raise PeerError(f"cannot start {program}: {error.strerror}") from error
        try:
            _await_health(client, process, log)
            yield partial(_lap, client)
        finally:
            process.kill()
            process.wait()


def _await_health(client: httpx.Client, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None:
        with suppress(httpx.TransportError):
            if client.get("/health", timeout=5).is_success:
                return
        if time.monotonic() > deadline:
            raise PeerError(f"llama-server was not ready after {_START_SECONDS} seconds")
        time.sleep(0.1)
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines()
    # Its first error names the cause; later ones only say that it gives up.
    last_words = next((line for line in lines if "error" in line.lower()), "".join(lines[-1:]))
    raise PeerError(f"llama-server exited with status {process.returncode}: {last_words or 'no message'}")


def _lap(client: httpx.Client, requests: Sequence[Request]) -> Lap:
    # It has idled through the others' turns, and is timed only once its threads and pages are awake again.
    _complete(client, warm_up(requests[0]))
    started = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as pool:
        counts, decoding, prefill = zip(*pool.map(partial(_complete, client), requests), strict=True)
    read = sum(len(request.prompt_token_ids) for request in requests)
    return Lap(sum(counts), sum(decoding), time.perf_counter() - started, (), read, sum(prefill))


def _complete(client: httpx.Client, request: Request) -> tuple[int, float, float]:
    """The tokens after the first, and the times that the server says they and the prompt took."""
    sampling = request.sampling
    body = {
        "prompt": request.prompt_token_ids,
        "n_predict": sampling.max_tokens,
        "temperature": sampling.temperature,
        # One candidate makes its greedy sampler cheaper and changes no choice.
        "top_k": sampling.top_k if sampling.temperature else 1,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "logit_bias": [[token, max(bias, -1e9)] for token, bias in sampling.logit_bias.items()],
        "stop": sampling.stop,
        "seed": (sampling.seed or 0) % 2**31,
        "ignore_eos": sampling.ignore_end_tokens,
        "cache_prompt": False,
    }
    try:
        timings = client.post("/completion", json=body).raise_for_status().json()["timings"]
        return timings["predicted_n"] - 1, timings["predicted_ms"] / 1000, timings["prompt_ms"] / 1000
    except (httpx.HTTPError, KeyError, ValueError) as error:
        raise PeerError(f"llama-server failed on {request.name or 'a prompt'}: {error}") from error


@contextmanager
def peer_contenders(
    program: Path,
    model: Model,
    requests: Sequence[Request],
    batch: int,
    variants: Sequence[str] = (),
    on_progress: OnProgress = silent,
) -> Iterator[dict[str, Contender]]:
    """llama-server with its defaults, and with each variant's arguments or else the fastest of a heat."""
    if (gguf := model.checkpoint.gguf_path) is None or model.weights:
        raise OptionError(
            "to compare with llama-server, give the model as a GGUF file and leave out --weights"
        )
    longest = max(len(request.prompt_token_ids) + request.sampling.max_tokens for request in requests)
    context = min(longest + 64, model.target.context)
    start = partial(
        llama_server, program, gguf, threads=model.processor.threads, context=context, batch=batch
    )
    try:
        arguments = {variant: shlex.split(variant) for variant in ("", *variants)}
    except ValueError as error:
        raise OptionError(f"cannot read --llama-args: {error}") from error
    with ExitStack() as servers:
        contenders = {PEER: servers.enter_context(start())}
        if not variants:
            fastest = fastest_options(
                lambda options: start(arguments=options.split()), requests, batch, on_progress
            )
            arguments[fastest] = fastest.split()
        for variant in filter(None, arguments):
            contenders[f"{PEER} {variant}"] = servers.enter_context(start(arguments=arguments[variant]))
        yield contenders


def fastest_options(
    start: Callable[[str], AbstractContextManager[Contender]],
    requests: Sequence[Request],
    batch: int,
    on_progress: OnProgress = silent,
) -> str:
    """Each option joins the best so far if it is faster on a sample of the requests.

    Every try has a server of its own, so the one that then races has met no prompt.
    """
    sample = requests[:: max(_HEAT_STRIDE, len(requests) // (_HEAT_LAPS * batch) | 1)][: _HEAT_LAPS * batch]
    groups = [sample[first : first + batch] for first in range(0, len(sample), batch)]
    stages = (*_PEER_OPTIONS, ("--kv-unified",) * (batch > 1))

    # The defaults settle how many groups every try takes, so that a large model's heat is not hours long.
    laps: list[Lap] = []
    with start("") as run:
        while len(laps) < len(groups) and sum(lap.total_seconds for lap in laps) < _HEAT_SECONDS:
            laps.append(run(groups[len(laps)]))
    speeds = {"": tokens_per_second(laps, batch)}
    for alternatives in stages:
        best = max(speeds, key=speeds.__getitem__)
        for options in (f"{best} {one}".strip() for one in alternatives):
            on_progress(Progress("heat", len(speeds) / (1 + sum(map(len, stages))), options))
            speeds[options] = 0.0
            with suppress(PeerError), start(options) as run:  # Its options differ from build to build.
                speeds[options] = tokens_per_second([run(group) for group in groups[: len(laps)]], batch)
    on_progress(Progress("heat", 1.0, best := max(speeds, key=speeds.__getitem__)))
    return best
