"""The output folder of a `learn` run, and the record from which an interrupted one goes on."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from leadout.errors import OutputError
from leadout.learning.capturing import Captured
from leadout.outputs import new_folder, remove_drafts, replace_file, require_vacant, writing
from leadout.training.curve import CurvePoint

_WORK = "work"
_RECORD = "unfinished.json"


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format_version: Literal[1] = 1
    inputs_sha256: str
    """Of the weights, the prompts and the options that shape the replies."""
    capture_seconds: float = 0.0
    captured: Captured | None = None
    curve: tuple[CurvePoint, ...] | None = None
    """Set once the bundle is written."""


class Workspace:
    def __init__(self, out: Path, record: Record) -> None:
        self.out = out
        self.record = record
        self.bundle = out / "drafter"
        self.gguf = out / "drafter.gguf"
        self.report = out / "report.html"
        self.capture = out / _WORK / "capture"
        self.shards = out / _WORK / "shards"
        self.trainer_state = out / _WORK / "trainer.safetensors"

    def save(self) -> None:
        replace_file(self.out / _RECORD, self.record.model_dump_json(indent=2).encode())

    def finish(self, keep_data: bool) -> None:
        with writing(self.out):
            self.trainer_state.unlink(missing_ok=True)
            if not keep_data and (self.out / _WORK).exists():
                shutil.rmtree(self.out / _WORK)
            (self.out / _RECORD).unlink()  # Last, so that the run can resume until nothing is left to do.

    def sweep(self) -> None:
        """Remove the half-written files of a run that was killed. They hold traffic, and can be large."""
        work = (self.capture, self.shards, self.trainer_state)
        for path in (self.out / _RECORD, self.bundle, self.gguf, self.report, *work):
            remove_drafts(path)


def require_usable(out: Path) -> None:
    """Refuse anything but a vacant path or an unfinished run."""
    with writing(out):
        if not (out / _RECORD).is_file():
            require_vacant(out)


@contextmanager
def open_workspace(out: Path, inputs_sha256: str) -> Iterator[Workspace]:
    if not (out / _RECORD).is_file():
        with new_folder(out) as draft:
            (draft / _WORK).mkdir(mode=0o700)
            Workspace(draft, Record(inputs_sha256=inputs_sha256)).save()
    with writing(out):
        lock = os.open(out, os.O_RDONLY)
    try:
        workspace = Workspace(out, _claim(out, lock, inputs_sha256))
        workspace.sweep()
        yield workspace
    finally:
        os.close(lock)


def _claim(out: Path, lock: int, inputs_sha256: str) -> Record:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        record = Record.model_validate_json((out / _RECORD).read_bytes())
    except BlockingIOError as error:
        raise OutputError(f"another run is writing to {out}") from error
    except (OSError, ValidationError) as error:
        raise OutputError(
            f"cannot resume, as {out / _RECORD} is unreadable; choose another output or remove {out}"
        ) from error
    if record.inputs_sha256 != inputs_sha256:
        raise OutputError(
            f"{out} holds an unfinished run with another model, other prompts or other options; "
            "repeat that command to resume it, or choose another output"
        )
    return record
