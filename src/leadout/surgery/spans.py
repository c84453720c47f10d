"""Stretches of files, which are copied and hashed a megabyte at a time."""

import hashlib
import os
import stat
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from leadout.errors import ModelError
from leadout.progress import OnProgress, Progress

_CHUNK_BYTES = 1 << 20
_HASHING_THREADS = 4


@contextmanager
def reading(path: Path) -> Iterator[os.stat_result]:
    """Report a failure of the system as one to read `path`. A pipe would block, so it is refused."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{str(path)!r} is not a plain file")
        yield status
    except OSError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error.strerror or error}") from error


@dataclass(frozen=True)
class Span:
    path: Path
    start: int
    size: int

    def chunks(self) -> Iterator[memoryview]:
        """Each chunk is valid until the next is asked for."""
        left = self.size
        buffer = memoryview(bytearray(min(left, _CHUNK_BYTES)))
        with reading(self.path), self.path.open("rb", buffering=0) as file:
            file.seek(self.start)
            while left:
                if not (count := file.readinto(buffer[:left])):
                    raise ModelError(f"{self.path} became shorter while it was being read")
                left -= count
                yield buffer[:count]

    def read(self) -> bytes:
        return b"".join(map(bytes, self.chunks()))

    def copy_to(self, file: BinaryIO) -> None:
        for chunk in self.chunks():
            file.write(chunk)

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()


def tracked(spans: Collection[Span], stage: str, on_progress: OnProgress) -> Iterator[Span]:
    """Each span in turn, with progress by bytes."""
    total, done = sum(span.size for span in spans), 0
    for span in spans:
        yield span
        done += span.size
        on_progress(Progress(stage, done / total if total else 1))


def hash_all(spans: Collection[Span], stage: str, on_progress: OnProgress) -> dict[Span, str]:
    pool = ThreadPoolExecutor(_HASHING_THREADS)
    try:
        digests = pool.map(Span.sha256, spans)
        return dict(zip(tracked(spans, stage, on_progress), digests, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
