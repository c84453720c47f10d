"""The observer that captures. On the engine's thread it only copies rows into batches.

A thread of its own waits for the disk, so that decoding does not.
"""

import queue
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import NamedTuple, Self, get_args

import numpy as np

from leadout.captures.capture_format import Series, Settings, TapsSource
from leadout.captures.files import NAME_PATTERN
from leadout.captures.recording import Provenance, RowSegment
from leadout.captures.rows import TOP_K, TapDtype
from leadout.captures.store import MIN_CAP, Store
from leadout.decoding.protocols import Floats
from leadout.decoding.requests import Completion, Request, Token
from leadout.errors import CaptureError, LeadoutError, OptionError, OutputError
from leadout.files import is_litter
from leadout.weights.identity import TargetIdentity


class _Job(NamedTuple):
    run: Callable[[], None]
    sequence: str | None = None
    cost: int = 0
    done: threading.Event | None = None


class DiskThread:
    """Runs a store's jobs in order. One thread submits them.

    A job that raises CaptureError drops its sequence. Any other failure stops all writing.
    """

    def __init__(self, root: Path, store: Store, queue_bytes: int, seal_seconds: float) -> None:
        self.failure: LeadoutError | None = None
        self.dropped: dict[str, str] = {}
        self._root = root
        self._store = store
        self._queue_bytes = queue_bytes
        self._seal_seconds = seal_seconds
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        # Each counter is written by one thread only, so they need no lock.
        self._bytes_submitted = 0
        self._bytes_done = 0
        self._thread = threading.Thread(target=self._work, name="leadout-capture", daemon=True)
        self._thread.start()

    @property
    def backlog(self) -> int:
        return self._bytes_submitted - self._bytes_done

    def submit(self, sequence: str, run: Callable[[], None], cost: int = 0) -> None:
        """Never waits: a job that does not fit the queue drops its sequence."""
        if sequence in self.dropped:
            return
        if self.backlog + cost > self._queue_bytes:
            self.drop(sequence, "the disk fell behind decoding and the queue was full")
        else:
            self._bytes_submitted += cost
            self._jobs.put(_Job(run, sequence, cost))

    def drop(self, sequence: str, cause: str) -> None:
        self.dropped.setdefault(sequence, cause)
        self._jobs.put(_Job(lambda: self._store.drop(sequence, self.dropped[sequence])))

    def retarget(self, target: TargetIdentity) -> None:
        self._jobs.put(_Job(lambda: self._store.retarget(target)))

    def seal(self) -> None:
        done = threading.Event()
        self._jobs.put(_Job(self._store.seal, done=done))
        done.wait()

    def close(self) -> None:
        self._jobs.put(_Job(self._store.seal))
        self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        seal_at: float | None = None
        while True:
            with suppress(queue.Empty):
                job = self._jobs.get(timeout=None if seal_at is None else max(0, seal_at - time.monotonic()))
                if job is None:
                    break
                self._run(job)
            if self.failure or not self._store.has_unsealed:
                seal_at = None
            elif seal_at is None:
                seal_at = time.monotonic() + self._seal_seconds
            elif time.monotonic() >= seal_at:
                self._run(_Job(self._store.seal))
                seal_at = None
        self._store.close()

    def _run(self, job: _Job) -> None:
        try:
            if self.failure is None and job.sequence not in self.dropped:
                self._attempt(job)
        except OSError as error:
            self._store.rescue()
            self.failure = OutputError(
                f"cannot write the capture {self._root}: {error.strerror or error}; "
                f"its {len(self._store.sealed_names)} sealed sequences are kept"
            )
        except Exception as error:  # A dead thread would leave seal() waiting for ever.
            self.failure = CaptureError(f"the capture {self._root} stopped: {error!r}")
            self.failure.__cause__ = error
        self._bytes_done += job.cost
        if job.done:
            job.done.set()

    def _attempt(self, job: _Job) -> None:
        try:
            job.run()
        except CaptureError as error:
            if job.sequence is None:
                raise
            self._store.drop(job.sequence, self.dropped.setdefault(job.sequence, str(error)))


WINDOW = 512
BATCH_ROWS = 64
_TOKEN_COST = 2048
"""Roughly the memory that a Token holds while it waits in the queue."""


def first_kept_row(prompt_length: int, window: int = WINDOW) -> int:
    """A drafter sees only a window of rows, so a long prompt's earlier ones are never stored."""
    return max(0, prompt_length - window)


@dataclass(slots=True)
class _Batch:
    """The rows of a running sequence that the disk thread has yet to get."""

    segment: RowSegment
    kept: tuple[Token, ...]
    """What earlier segments generated of this one's prompt."""
    next_position: int
    taps: Floats
    token_ids: list[int] = field(default_factory=list)


class CaptureWriter:
    """Stores each named request under its name, and passes over requests without one.

    Use it from one thread. A sequence that cannot be stored is dropped, a failing disk stops the
    capture, and decoding goes on either way.
    """

    top_logprobs = TOP_K

    def __init__(
        self,
        root: str | Path,
        target: TargetIdentity,
        tap_layers: Sequence[int],
        *,
        tap_dtype: TapDtype = "q8_0",
        resume: bool = False,
        window: int = WINDOW,
        seal_seconds: float = 20.0,
        queue_bytes: int = 256 * 2**20,
        max_bytes: int | None = None,
        taps_source: TapsSource = "decode_capture",
        settings: Settings | None = None,
    ) -> None:
        self.tap_layers = tuple(tap_layers)
        rules = {
            f"tap_dtype must be q8_0 or bf16, not {tap_dtype!r}": tap_dtype in get_args(TapDtype),
            f"window must be at least 1, not {window}": window >= 1,
            f"seal_seconds must be between 0 and 86400, not {seal_seconds}": 0 <= seal_seconds <= 86400,
            f"queue_bytes must be at least 1, not {queue_bytes}": queue_bytes >= 1,
            f"the disk cap must be at least {MIN_CAP:,} bytes, not {max_bytes}": (
                max_bytes is None or max_bytes >= MIN_CAP
            ),
            f"taps_source cannot be {taps_source!r}": taps_source in get_args(TapsSource),
            f"a capture needs a vocabulary of at least {TOP_K} tokens": target.fit.vocab >= TOP_K,
            f"a capture needs tap layers from 0 to {target.fit.layers}, not {self.tap_layers}": (
                bool(self.tap_layers) and all(0 <= layer <= target.fit.layers for layer in self.tap_layers)
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise OptionError(rule)
        series = Series(
            target=target, tap_layers=self.tap_layers, tap_dtype=tap_dtype, settings=dict(settings or {})
        )
        self._window = window
        self._row_shape = (len(self.tap_layers), target.fit.hidden)
        self._batches: dict[Request, _Batch] = {}
        self._taps_source = taps_source
        self._provenances: dict[str, Provenance] = {}
        self._suspending: set[str] = set()
        self._suspended: dict[str, tuple[Request, RowSegment, Completion]] = {}
        self._closed = False
        self._store = Store(Path(root), series, window, max_bytes, resume=resume)
        self._names = set(self.finished | self.deleted)
        self._disk = DiskThread(Path(root), self._store, queue_bytes, seal_seconds)

    @property
    def finished(self) -> frozenset[str]:
        """The sequences that are sealed, by this run or an earlier one."""
        return self._store.sealed_names

    @property
    def tokens(self) -> int:
        """How many tokens the `finished` sequences generated."""
        return self._store.sealed_tokens

    @property
    def size(self) -> int:
        """About how many bytes the ended sequences take on disk, sealed or not."""
        return self._store.size

    @property
    def deleted(self) -> frozenset[str]:
        """The sequences that had been deleted on request when this run began. Their names stay taken."""
        return self._store.deleted_names

    @property
    def evicted(self) -> int:
        """How many sequences this run removed to stay within `max_bytes`."""
        return self._store.evicted

    @property
    def dropped(self) -> Mapping[str, str]:
        """The sequences that this run could not store, each with the cause."""
        return self._disk.dropped.copy()

    @property
    def backlog(self) -> int:
        """How many of `queue_bytes` wait for the disk."""
        return self._disk.backlog

    @property
    def failure(self) -> LeadoutError | None:
        """What stopped the capture, such as a full disk. `seal` and `close` raise it."""
        return self._disk.failure

    def attribute(
        self, name: str, *, origin: str = "", source_docs: Sequence[str] = (), synthetic: bool = False
    ) -> None:
        """Say where a sequence comes from, before it ends. Those that share a document share a split.

        A drafter may learn a `synthetic` one by heart, so its prompt must hold nothing private.
        """
        self._provenances[name] = Provenance(origin, tuple(source_docs), synthetic)

    def suspend(self, name: str) -> None:
        """Keep this sequence open if its request is cancelled, for a new request of that name to continue.

        The new prompt is the first one and some or all of the reply. The rest of the reply is abandoned.
        """
        self._suspending.add(name)

    def retarget(self, target: TargetIdentity) -> None:
        """Later sequences come from these weights, which have the same fit. None may be running."""
        self._disk.retarget(target)

    def on_rows(self, request: Request, first: int, token_ids: Sequence[int], taps: Floats) -> None:
        if not request.name:
            return
        batch = self._batches.get(request) or self._start(request)
        if self._disk.failure or request.name in self._disk.dropped:
            return
        if taps.shape != (len(token_ids), *self._row_shape):
            self._disk.drop(request.name, f"{len(token_ids)} tokens came with taps of shape {taps.shape}")
            return
        row = max(0, batch.segment.first_row - first)
        if row < len(taps) and first + row != batch.next_position:
            self._disk.drop(request.name, f"position {first + row} came in place of {batch.next_position}")
            return
        while row < len(taps):
            held = len(batch.token_ids)
            count = min(BATCH_ROWS - held, len(taps) - row)
            # A copy, because a view would keep the whole pass's array alive.
            batch.taps[held : held + count] = taps[row : row + count]
            batch.token_ids.extend(token_ids[row : row + count])
            batch.next_position += count
            row += count
            if held + count == BATCH_ROWS:
                self._submit_rows(request, batch)
                batch.taps, batch.token_ids = np.empty_like(batch.taps), []

    def on_finish(self, request: Request, completion: Completion) -> None:
        if not request.name:
            return
        if request not in self._batches:
            self._start(request)
        batch, name = self._batches.pop(request), request.name
        if batch.token_ids:
            self._submit_rows(request, batch)
        if batch.segment.number:
            prompt = request.prompt_token_ids[: len(request.prompt_token_ids) - len(batch.kept)]
            completion = replace(completion, prompt_token_ids=prompt, tokens=batch.kept + completion.tokens)
        if not completion.tokens:
            # Cancelled within its prompt. Nothing was lost, and the name is free for another try.
            self._disk.submit(name, partial(self._store.discard, name))
            if name not in self._disk.dropped:
                self._names.remove(name)
        elif name in self._suspending and completion.finish_reason == "cancelled":
            self._suspended[name] = request, batch.segment, completion
        else:
            self._submit_end(request, completion)
        self._suspending.discard(name)

    def seal(self) -> None:
        """Wait until every sequence that has ended is durable. Running ones go into a later part."""
        self._require_open()
        self._disk.seal()
        if self.failure:
            raise self.failure

    def close(self) -> None:
        """Seal the sequences that have ended, and discard those still running."""
        self._shut()
        if self.failure:
            raise self.failure

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._shut()

    def _shut(self) -> None:
        if not self._closed:
            self._closed = True
            self._batches.clear()
            for request, _, completion in self._suspended.values():
                self._submit_end(request, completion)
            self._disk.close()

    def _require_open(self) -> None:
        if self._closed:
            raise OptionError("this capture is closed")

    def _start(self, request: Request) -> _Batch:
        self._require_open()
        if not re.fullmatch(NAME_PATTERN, request.name):
            raise OptionError(f"a captured request's name must match {NAME_PATTERN}, not {request.name!r}")
        if is_litter(request.name):
            raise OptionError(
                f"a captured request cannot be named {request.name}, as a desktop's folders are"
            )
        while self._store.freed_names:  # A server would otherwise remember every request that it ever had.
            self._names -= self._store.freed_names.popleft() - self.deleted
        number, kept = self._continue(request) if request.name in self._suspended else (0, ())
        if not number and request.name in self._names:
            raise OptionError(f"this capture already has a sequence named {request.name}")
        self._names.add(request.name)
        length = len(request.prompt_token_ids)
        segment = RowSegment(number, length, first_kept_row(length, self._window))
        batch = _Batch(segment, kept, segment.first_row, np.empty((BATCH_ROWS, *self._row_shape), np.float32))
        self._batches[request] = batch
        return batch

    def _continue(self, request: Request) -> tuple[int, tuple[Token, ...]]:
        _, segment, earlier = self._suspended[request.name]
        kept = earlier.tokens[: max(0, len(request.prompt_token_ids) - len(earlier.prompt_token_ids))]
        if request.prompt_token_ids != (*earlier.prompt_token_ids, *(token.id for token in kept)):
            raise OptionError(f"this prompt does not continue the suspended sequence {request.name}")
        del self._suspended[request.name]
        return segment.number + 1, kept

    def _submit_rows(self, request: Request, batch: _Batch) -> None:
        count = len(batch.token_ids)
        rows = batch.segment, batch.next_position - count, batch.token_ids, batch.taps[:count]
        write = partial(self._store.add, request.name, self._taps_source, *rows)
        self._disk.submit(request.name, write, batch.taps.nbytes)

    def _submit_end(self, request: Request, completion: Completion) -> None:
        provenance = self._provenances.pop(request.name, Provenance())
        finish = partial(self._store.finish, request, completion, provenance)
        self._disk.submit(request.name, finish, _TOKEN_COST * len(completion.tokens))
