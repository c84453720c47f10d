"""Sealing a part, and the two locks that let a writer, readers and deletion share a capture."""

import fcntl
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from leadout.captures import capture_format as fmt
from leadout.captures.files import append, sync, sync_tree
from leadout.captures.records import sha256
from leadout.errors import OutputError
from leadout.outputs import replace_file


def seal_part(root: Path, sequences: Mapping[str, fmt.SequenceReceipt], causes: Mapping[str, str]) -> Path:
    """Make a part of the finished sequences. The rename comes last, so it is durable or absent."""
    folder, nonce = root / fmt.FINISHED, secrets.token_hex(16)
    errors = b"".join(fmt.ErrorLine(error=cause, seq_ids=(name,)).encode() for name, cause in causes.items())
    if errors:
        append(folder / fmt.ERRORS, errors)
    receipt = fmt.Flushed(
        nonce=nonce,
        errors=len(causes),
        errors_sha256=sha256(errors),
        sequences=dict(sorted(sequences.items())),
    )
    append(folder / fmt.ERROR_COUNT, fmt.ErrorCount(errors=receipt.errors, global_refusal=False).encode())
    append(folder / fmt.FLUSH, fmt.Flush(nonce=nonce).encode())
    append(folder / fmt.FLUSHED, receipt.encode())
    sync_tree(folder)
    part = folder.rename(root / fmt.part_name(max(fmt.sealed_parts(root), default=-1) + 1))
    sync(root)
    return part


def reissue(part: Path, receipt: fmt.Flushed) -> None:
    replace_file(part / fmt.FLUSHED, receipt.encode())
    sync(part)


@contextmanager
def sole_writer(root: Path) -> Iterator[None]:
    """Guards the unsealed folder. A killed process leaves no lock behind."""
    with (root / fmt.SERIES).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise OutputError(f"another capture is writing to {root}") from error
        yield


@contextmanager
def holding_parts(root: Path, *, to_remove: bool = False) -> Iterator[None]:
    """Whoever removes sealed data waits for its readers. New parts may appear at any time."""
    descriptor = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if to_remove else fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)
