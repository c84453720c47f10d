"""The commands that host and probe a remote drafter."""

import logging
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from leadout.cli import options
from leadout.cli.display import print_json
from leadout.errors import PeerError


class ModeName(StrEnum):
    GREEDY = "greedy"
    SAMPLED = "sampled"


def worker(
    model: options.ModelName,
    drafter: Annotated[Path, typer.Option(metavar="BUNDLE", help="The drafter to host.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8001,
    host: Annotated[
        str, typer.Option(help="Any but a loopback address needs mutual TLS or --plaintext.")
    ] = "127.0.0.1",
    slots: Annotated[int, typer.Option(help="How many requests to draft for at once.")] = 16,
    mode: Annotated[
        ModeName | None, typer.Option(help="Accept only this sample mode. Default: the client's choice.")
    ] = None,
    cert: Annotated[Path | None, typer.Option(metavar="FILE", help="This worker's certificate.")] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its private key.")] = None,
    ca: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The authority that signs clients' certificates.")
    ] = None,
    plaintext: Annotated[
        bool, typer.Option("--plaintext", help="Accept anyone, unencrypted, off loopback.")
    ] = False,
    trust: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Host only bundles that this key or policy accepts.")
    ] = None,
    follow: Annotated[
        str | None,
        typer.Option(metavar="DIR|URL", help="Switch to newer signed bundles as they appear here."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="Lets --follow reach it. Repeatable.")
    ] = None,
    poll_seconds: Annotated[float, typer.Option(help="How often --follow looks.")] = 30.0,
    threads: options.Threads = None,
    weights: options.Weights = None,
) -> None:
    """Host a drafter for an engine on another machine."""
    from leadout.remote.address import Security
    from leadout.remote.frames import DraftMode
    from leadout.remote.worker import HostedDrafter, Hosting, run_worker
    from leadout.server.listener import listen
    from leadout.server.logs import nonblocking_stderr

    hosting = Hosting(
        drafter=drafter,
        host=host,
        port=port,
        slots=slots,
        mode=DraftMode[mode.name] if mode else None,
        security=Security(cert=cert, key=key, ca=ca, plaintext=plaintext),
        trust=trust,
        follow=follow,
        allowed_origins=allow_origin or (),
        poll_seconds=poll_seconds,
    )

    def load() -> HostedDrafter:
        listen(host, port, keyed=True).close()  # A port that is taken must not cost a download first.
        return HostedDrafter(model, weights, threads)

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("leadout").setLevel(logging.INFO)
    with suppress(KeyboardInterrupt), nonblocking_stderr("{} log lines dropped".format):
        run_worker(load, hosting)


def probe(
    address: Annotated[
        str, typer.Argument(metavar="tcp://HOST:PORT", help="With the same options as in --drafter.")
    ],
    drafter: Annotated[
        Path | None, typer.Option(metavar="BUNDLE", help="Compare the replies with this bundle's, run here.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The worker's model. Default: the one that the bundle was made for.")
    ] = None,
    weights: options.Weights = None,
    json: options.Json = False,
) -> None:
    """Check a worker with synthetic taps. This evicts its client."""
    from leadout.remote.address import Address
    from leadout.remote.probe import probe_worker

    where = Address.parse(address)
    found = probe_worker(where.model_copy(update={"bundle": drafter or where.bundle}), model, weights)
    if json:
        print_json({"ok": found.agrees, **vars(found)})
    else:
        print(f"{where} hosts the drafter {found.digest}")
        print(f"Every reply was valid; modes: {', '.join(found.modes)}")
        print("Cold: {:.2f} ms for 1 request with 2 rows, {:.2f} ms for 4 with 28".format(*found.cold_ms))
        print(f"{f'ms, {found.rounds} rounds':16}{'p50':>8}{'p90':>8}{'p99':>8}{'most':>8}")
        parts = {"round trip": found.round_trip, "drafter": found.network, "transport": found.transport}
        for name, latency in parts.items():
            print(f"{name:16}" + "".join(f"{value:8.2f}" for value in vars(latency).values()))
        print(f"Signature   {found.signature}")
        if found.local_signature:
            print(f"In process  {found.local_signature} ({'equal' if found.agrees else 'different'})")
    if not found.agrees:
        raise PeerError(
            "the worker's replies differ from the bundle's in this process; "
            "both need the same model file, --weights and kernel set (see LEADOUT_KERNELS)"
        )
