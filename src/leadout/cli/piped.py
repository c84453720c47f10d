"""Standard input, which may be meant for this command or only inherited."""

import io
import os
import select
import stat
import sys
from pathlib import Path

from leadout.errors import PromptError
from leadout.prompts.files import decode_text
from leadout.prompts.messages import MAX_PROMPT_CHARACTERS

_PIPE_SECONDS = 1.0
_SHARED_PIPE_SECONDS = 30.0
_MAX_INPUT_BYTES = 4 * MAX_PROMPT_CHARACTERS


def has_piped_input() -> bool:
    """Waits for a pipeline, but not for the pipe that ssh, cron or an editor leaves open and empty."""
    try:
        descriptor = sys.stdin.fileno()
    except (AttributeError, io.UnsupportedOperation):
        return False
    if stat.S_ISCHR((status := os.fstat(descriptor)).st_mode):
        return False
    if _is_ready(descriptor, _PIPE_SECONDS):
        return True
    # In a pipeline it is some command's standard output. Only Linux shows that.
    pipe = f"pipe:[{status.st_ino}]"
    if pipe not in (_target(process / "fd/1") for process in Path("/proc").glob("[0-9]*")):
        if not (ready := _is_ready(descriptor, 0)):
            print("warning: nothing came on standard input; to wait for it, add -", file=sys.stderr)
        return ready
    print("waiting for standard input", file=sys.stderr, flush=True)
    # If the parent reads it too, it may be meant for a whole script, or only keep that alive.
    shared = _target(Path(f"/proc/{os.getppid()}/fd/0")) == pipe
    if not _is_ready(descriptor, _SHARED_PIPE_SECONDS if shared else None):
        raise PromptError(
            f"nothing came on standard input in {_SHARED_PIPE_SECONDS:g} seconds; "
            "add - to wait for it, or </dev/null to go without"
        )
    return True


def read_input() -> str:
    data = sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1) if sys.stdin else b""
    if len(data) > _MAX_INPUT_BYTES:
        raise PromptError(f"standard input is longer than {MAX_PROMPT_CHARACTERS:,} characters")
    return decode_text(data, "standard input")


def _is_ready(descriptor: int, seconds: float | None) -> bool:
    return bool(select.select([descriptor], [], [], seconds)[0])


def _target(link: Path) -> str | None:
    try:
        return str(link.readlink())
    except OSError:
        return None
