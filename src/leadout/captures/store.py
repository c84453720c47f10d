"""A capture's root on disk. Sequences move from running to finished, and then into a sealed part."""

import fcntl
import secrets
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from leadout.captures import capture_format as fmt
from leadout.captures.files import append, examining, sync
from leadout.captures.recording import Recording
from leadout.captures.records import sha256
from leadout.captures.verification import read_part, read_series
from leadout.decoding.protocols import Floats
from leadout.decoding.requests import Completion, Request
from leadout.errors import CaptureError, OutputError
from leadout.outputs import new_folder, writing


class Store:
    """Blocks on the disk, and serves one thread at a time. Other threads may read the totals."""

    def __init__(self, root: Path, series: fmt.Series, window: int, *, resume: bool) -> None:
        self.sealed_names: frozenset[str] = frozenset()
        self.sealed_tokens = 0
        self._root = root
        self._series = series
        self._window = window
        self._running_folder = root / fmt.UNSEALED / "running"
        self._finished_folder = root / fmt.UNSEALED / "finished"
        self._running: dict[str, Recording] = {}
        self._finished: dict[str, fmt.SequenceReceipt] = {}
        self._errors: dict[str, str] = {}
        with writing(root), ExitStack() as held:
            if not (resume and (root / fmt.SERIES).exists()):
                with new_folder(root) as draft:
                    append(draft / fmt.SERIES, series.encode())
                    sync(draft / fmt.SERIES)
                sync(root.parent)
            try:
                fcntl.flock(held.enter_context((root / fmt.SERIES).open()), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise OutputError(f"another capture is writing to {root}") from error
            self._take_stock()
            shutil.rmtree(root / fmt.UNSEALED, ignore_errors=True)
            for folder in (root / fmt.UNSEALED, self._running_folder, self._finished_folder):
                folder.mkdir(mode=0o700)
            self._lock = held.pop_all()

    @property
    def has_unsealed(self) -> bool:
        return bool(self._finished or self._errors)

    def add(self, request: Request, token_ids: Sequence[int], taps: Floats) -> None:
        if request.name not in self._running:
            prompt_length = len(request.prompt_token_ids)
            header = fmt.Header(
                **dict(self._series),
                seq=request.name,
                taps_source="decode_capture",
                first_row=max(0, prompt_length - self._window),
                window=self._window,
                row_bytes=self._series.row_format.row_bytes,
            )
            folder = self._running_folder / request.name
            self._running[request.name] = Recording(folder, header, prompt_length)
        self._running[request.name].add(token_ids, taps)

    def finish(self, request: Request, completion: Completion) -> None:
        name = request.name
        if name not in self._running:
            raise CaptureError("no taps arrived")
        receipt = self._running[name].finish(completion, request.sampling.temperature)
        (self._running_folder / name).rename(self._finished_folder / name)
        self._finished[name] = receipt
        del self._running[name]

    def discard(self, name: str) -> None:
        if self._running.pop(name, None):
            shutil.rmtree(self._running_folder / name)

    def drop(self, name: str, cause: str) -> None:
        self.discard(name)
        self._errors[name] = cause

    def seal(self) -> None:
        """The rename comes last, so a part is either complete and durable or absent."""
        if not self.has_unsealed:
            return
        folder, nonce = self._finished_folder, secrets.token_hex(16)
        errors = b"".join(
            fmt.ErrorLine(error=cause, seq_ids=(name,)).encode() for name, cause in self._errors.items()
        )
        if errors:
            append(folder / fmt.ERRORS, errors)
        receipt = fmt.Flushed(
            nonce=nonce,
            errors=len(self._errors),
            errors_sha256=sha256(errors),
            sequences=dict(sorted(self._finished.items())),
        )
        append(folder / fmt.ERROR_COUNT, fmt.ErrorCount(errors=receipt.errors, global_refusal=False).encode())
        append(folder / fmt.FLUSH, fmt.Flush(nonce=nonce).encode())
        append(folder / fmt.FLUSHED, receipt.encode())
        for path in (*folder.rglob("*"), folder):
            sync(path)
        folder.rename(self._root / fmt.part_name(self._next_part))
        sync(self._root)
        self._count(self._finished)
        self._next_part += 1
        self._finished, self._errors = {}, {}
        folder.mkdir(mode=0o700)

    def close(self) -> None:
        """Remove what is unsealed, and let another writer in."""
        shutil.rmtree(self._root / fmt.UNSEALED, ignore_errors=True)
        self._lock.close()

    def _take_stock(self) -> None:
        with examining(f"cannot resume the capture {self._root}"):
            earlier = read_series(self._root)
            differences = earlier.row_differences(self._series)
            if earlier.target.weights_sha256 != self._series.target.weights_sha256:
                differences.append(f"other weights (from {earlier.target.source})")
            if differences:
                raise CaptureError(f"it was made with {'; '.join(differences)}")
            parts = fmt.sealed_parts(self._root)
            self._next_part = max(parts, default=-1) + 1
            for folder in parts.values():
                self._count(read_part(folder).sequences)

    def _count(self, receipts: dict[str, fmt.SequenceReceipt]) -> None:
        self.sealed_names = self.sealed_names.union(receipts)
        self.sealed_tokens += sum(receipt.generated for receipt in receipts.values())
