"""The `leadout` command. Each subcommand imports what it needs only when it runs."""

import gc
import io
import os
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from leadout.cli import bundles, captures, gguf, release
from leadout.cli.bundles import export, import_
from leadout.cli.captures import assemble, capture
from leadout.cli.chat import chat
from leadout.cli.eval_ import eval_, rollouts
from leadout.cli.generate import generate
from leadout.cli.inspect import inspect
from leadout.cli.learn import bench, learn, train
from leadout.cli.options import with_groups
from leadout.cli.remote import probe, worker
from leadout.cli.serve import serve
from leadout.errors import LeadoutError

_SECTIONS = {
    "Start here": ("chat", "serve", "learn", "bench"),
    "Models": ("generate", "inspect", "gguf"),
    "Training, step by step": ("capture", "captures", "assemble", "train"),
    "Drafters in service": ("bundle", "release", "export", "import", "worker", "probe"),
    "Evaluation and reinforcement learning": ("eval", "rollouts"),
}
_EPILOG = """\b
Examples:
  leadout chat HuggingFaceTB/SmolLM2-360M-Instruct
  leadout learn MODEL requests.jsonl --out run
  leadout serve MODEL --drafter run/drafter

\b
MODEL is a GGUF file, a safetensors folder, a hub id or URL, or one of these:
  ggml-org/SmolLM3-3B-GGUF:Q4_K_M  a quantization on the hub
  llama3.2:3b                      a model that Ollama has stored
"""


class _Sectioned(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        listed = {name for names in _SECTIONS.values() for name in names}
        sections = {**_SECTIONS, "Other commands": [name for name in self.commands if name not in listed]}
        for title, names in sections.items():
            if rows := [(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names]:
                with formatter.section(title):
                    formatter.write_dl(rows)


class _FromEnvironment(TyperCommand):
    """Takes MODEL from LEADOUT_MODEL, --kv-cache-gb from LEADOUT_KV_CACHE_GB, and so on."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.no_args_is_help = not os.environ.get("LEADOUT_MODEL")
        for parameter in self.params:
            variable = f"LEADOUT_{parameter.opts[0].lstrip('-').replace('-', '_').upper()}"
            # Kubernetes sets LEADOUT_PORT=tcp://... in every pod beside a service named leadout.
            if not (variable == "LEADOUT_PORT" and os.environ.get(variable, "").startswith("tcp://")):
                parameter.envvar = variable


app = typer.Typer(
    cls=_Sectioned,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=_EPILOG,
)
app.command(
    "serve",
    cls=_FromEnvironment,
    epilog="MODEL may come from LEADOUT_MODEL. The command line goes before the environment.",
)(with_groups(serve))
for command in (
    *(chat, learn, generate, bench),
    *(capture, assemble, train, inspect, export, import_),
    *(worker, probe, eval_, rollouts),
):
    app.command(command.__name__.rstrip("_"), no_args_is_help=True)(with_groups(command))
app.add_typer(bundles.app, name="bundle")
app.add_typer(release.app, name="release")
app.add_typer(captures.app, name="captures")
app.add_typer(gguf.app, name="gguf")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"leadout {version('leadout')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Make your own language model faster on your own traffic, without changing its output."""


def main() -> None:
    # Imports and a vocabulary make a million objects that stay, and the collector would keep scanning them.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A reply can hold what the locale cannot spell.
    # A request to stop unwinds as Ctrl-C does: work is saved, drafts are removed and child processes end.
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="leadout")
    except LeadoutError as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: out of memory; try --weights q8_0, a smaller --batch or a smaller model")
    except OSError as error:
        # Standard output may be the full disk, and Python would try it once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(f"error: {error}")
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
