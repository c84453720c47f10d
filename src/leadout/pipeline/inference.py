"""The jobs that only decode."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from leadout.decoding.requests import Completion, Request, Sampling
from leadout.errors import OptionError
from leadout.model import Model
from leadout.pipeline.bench import Benchmark, comparable, own_contenders, race, summarise
from leadout.pipeline.requests import GREEDY, Prompts, as_prompts, as_request, usable_requests
from leadout.progress import OnProgress, silent
from leadout.server.settings import Serving

_ON_LOOPBACK = Serving()


def generate(
    model: Model,
    prompts: Prompts,
    *,
    drafter: str | Path | None = None,
    sampling: Sampling = GREEDY,
    batch: int = 1,
    raw: bool = False,
    on_text: Callable[[str], None] | None = None,
) -> Iterator[Completion]:
    """Yield a completion for each prompt, in order. `drafter` is `none`, `history`, a bundle's path or
    a worker's `tcp://HOST:PORT`. Left out, it is history where that cannot change a token, and else none.

    `raw` leaves out the chat template. `on_text` gets the text as it is written, and needs a batch of 1.
    """
    if on_text and batch != 1:
        raise OptionError("text can be streamed only with a batch of 1")
    requests = [as_request(model, prompt, sampling, raw) for prompt in as_prompts(prompts)]
    return answer(model, requests, drafter, batch, on_text)


def answer(
    model: Model,
    requests: Sequence[Request],
    drafter: str | Path | None,
    batch: int,
    on_text: Callable[[str], None] | None,
) -> Iterator[Completion]:
    chosen = model.drafter(drafter)
    return model.engine(batch=batch, drafting=chosen is not None).run(requests, chosen, on_text)


def serve(model: Model, serving: Serving = _ON_LOOPBACK) -> None:
    """Answer the HTTP APIs until SIGTERM or Ctrl-C. Call it from the main thread."""
    from leadout.server.app import run_server

    run_server(model, serving)


def bench(
    model: Model,
    prompts: Prompts,
    *,
    drafters: Sequence[str | Path] = ("history",),
    sampling: Sampling = GREEDY,
    batch: int = 1,
    raw: bool = False,
    split: bool = True,
    llama_server: str | Path | None = None,
    llama_args: Sequence[str] = (),
    on_progress: OnProgress = silent,
) -> Benchmark:
    """Time plain decoding, each drafter and llama.cpp in turns, and compare the drafters' output.

    `split` also runs a bundle's history and network alone. Each of `llama_args` adds another llama-server.
    """
    require_two_tokens(sampling)
    if llama_args and not llama_server:
        raise OptionError("--llama-args needs --llama-server")
    requests = comparable(usable_requests(model, prompts, sampling, raw, on_progress))
    drafters = [drafters] if isinstance(drafters, str | Path) else drafters
    contenders = own_contenders(model, drafters, batch, split)
    with ExitStack() as servers:
        if llama_server:
            from leadout.pipeline.llama_server import peer_contenders

            variants = [llama_args] if isinstance(llama_args, str) else llama_args
            peers = peer_contenders(Path(llama_server), model, requests, batch, variants, on_progress)
            contenders |= servers.enter_context(peers)
        laps = race(contenders, requests, batch=batch, on_progress=on_progress)
    return summarise(model, requests, laps, batch)


def require_two_tokens(sampling: Sampling) -> None:
    if sampling.max_tokens < 2:
        raise OptionError("max_tokens must be at least 2 to measure decoding")
