"""Owner-only writes, and reads that follow no link and name the file that fails."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from leadout.captures.records import sha256
from leadout.errors import CaptureError


def append(path: Path, content: bytes | memoryview) -> None:
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)


def sync(path: Path) -> None:
    """Make a file's content, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def file_size(path: Path) -> int:
    try:
        status = path.lstat()
    except FileNotFoundError as error:
        raise CaptureError(f"{path.name} is missing") from error
    if not stat.S_ISREG(status.st_mode):
        raise CaptureError(f"{path.name} is a link or not a plain file")
    return status.st_size


def read(path: Path) -> bytes:
    file_size(path)
    return path.read_bytes()


def read_hashed(path: Path, digest: str) -> bytes:
    content = read(path)
    if sha256(content) != digest:
        raise CaptureError(f"{path.name} has changed: it does not match its recorded hash")
    return content


@contextmanager
def examining(subject: str) -> Iterator[None]:
    """Say where a fault lies. A failed read is a fault of the input, never of the output."""
    try:
        yield
    except CaptureError as error:
        raise CaptureError(f"{subject}: {error}") from error
    except OSError as error:
        raise CaptureError(f"{subject}: {error.strerror or error}") from error
