"""The files of a capture. Stored captures outlive releases: only ever add optional fields."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Final, Literal

import numpy as np
from pydantic import Field

from leadout.captures.files import CaptureRecord, Count, Name, Sha256, hash_rows, sha256
from leadout.captures.rows import RowFormat, Rows, TapDtype
from leadout.errors import CaptureError
from leadout.weights.identity import TargetIdentity

SCHEMA: Final = "leadout.capture.v1"

SERIES = "SERIES.json"
DELETED = "DELETED.json"
MIXED = "MIXED.json"
RUNNING = "unsealed/running"
FINISHED = "unsealed/finished"
JOURNAL = "unsealed/RECEIPTS.jsonl"
UNSEALED = "unsealed"
REJECTED = "rejected"
COPY_RECEIPT = "COPY_RECEIPT.json"
CAPTURE_TREE = "capture"

ERRORS = "ERRORS.jsonl"
ERROR_COUNT = "ERROR_COUNT.json"
FLUSH = "FLUSH.json"
FLUSHED = "FLUSHED.json"

HEADER = "CAPTURE.json"
TAPS = "taps.bin"
IDS = "ids.bin"
LEDGER = "ledger.jsonl"
TRANSCRIPT = "TOKENS.json"
TOP20 = "top20.safetensors"

TapsSource = Literal["decode_capture", "prefill_replay", "synthetic"]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Settings = Mapping[str, str]
"""What shapes a run's results beside the model's files, by name: the backend, the sampling and the like."""


def changed_settings(earlier: Settings, now: Settings) -> list[str]:
    """A phrase for each. One that either side does not record, as before it existed, is no difference."""
    return [
        f"{name} {value}, not {now[name]}" for name, value in earlier.items() if now.get(name, value) != value
    ]


def part_name(number: int) -> str:
    return f"part-{number:06d}"


def sealed_parts(root: Path) -> dict[int, Path]:
    """By number, oldest first. Numbers may have gaps: any part can be deleted whole."""
    matches = ((re.fullmatch("part-([0-9]+)", path.name), path) for path in root.iterdir())
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def count_unsealed(root: Path) -> int:
    return sum(1 for place in (RUNNING, FINISHED) for _ in root.glob(f"{place}/*/{HEADER}"))


class Tapping(CaptureRecord):
    """What a row holds."""

    target: TargetIdentity
    tap_layers: tuple[Count, ...] = Field(min_length=1)
    tap_dtype: TapDtype

    @property
    def row_format(self) -> RowFormat:
        return RowFormat(self.tap_dtype, len(self.tap_layers), self.target.fit.hidden)

    def require_same(self, other: "Tapping", *, any_weights: bool = False) -> None:
        """Refuse to mix rows of two kinds. The message has this one's values first."""
        differences = self.target.fit.differences(other.target.fit)
        if self.target.weights_sha256 != other.target.weights_sha256 and not any_weights:
            differences.append(f"other weights (from {self.target.source})")
        if self.tap_layers != other.tap_layers:
            differences.append(f"tap layers {self.tap_layers}, not {other.tap_layers}")
        if self.tap_dtype != other.tap_dtype:
            differences.append(f"{self.tap_dtype} taps, not {other.tap_dtype}")
        if differences:
            raise CaptureError(f"it was made with {'; '.join(differences)}")


class _Versioned(CaptureRecord):
    schema_name: Literal["leadout.capture.v1"] = Field(default=SCHEMA, alias="schema")


class Series(Tapping, _Versioned):
    """Marks a folder as a capture's root."""

    settings: dict[str, str] = Field(default_factory=dict)
    """Those of the run that began it. The first release recorded none."""
    mixed: bool = Field(default=False, exclude=True)
    """Stored as the file MIXED, because this one holds the writer's lock and is never replaced."""


class Mixed(_Versioned):
    """Says that the weights were replaced while capturing, so each sequence names its own."""


class Deleted(_Versioned):
    """Outlives the parts, so that a resumed run never stores these sequences again."""

    names: tuple[Name, ...] = ()


class Header(Tapping, _Versioned):
    seq: Name
    taps_source: TapsSource
    first_row: Count = Field(validation_alias="from", serialization_alias="from")
    window: Count
    row_bytes: Count


class Replacement(CaptureRecord):
    position: Count
    seg: Count


class RowBatch(CaptureRecord):
    """One batch of consecutive rows."""

    seq: Name
    seg: Count = 0
    tag_r0: Count
    prompt_length: Count
    replaced_rows: tuple[Replacement, ...] = ()
    row_sha256_taps: tuple[str, ...]
    row_sha256_ids: tuple[str, ...]
    first: Count
    rows: int = Field(ge=1)
    dup_rows: Count = 0
    dup_rows_differing: Count = 0
    zero_rows: Count = 0
    sha256_taps: Sha256
    sha256_ids: Sha256


class LedgerLine(RowBatch, _Versioned):
    pass


class Transcript(_Versioned):
    """The tokens that were served."""

    seq: Name
    prompt_ids: tuple[TokenId, ...] = Field(min_length=1)
    gen_ids: tuple[TokenId, ...] = Field(min_length=1)
    finish_reason: str
    temperature: float = Field(ge=0)
    source_docs: tuple[str, ...] = ()
    origin: str = ""
    synthetic: bool = False
    """Leadout made the prompt up, so nothing in the sequence is private."""

    @property
    def prompt_sha256(self) -> str:
        return sha256(np.array(self.prompt_ids, "<i4").data)


class RowsReceipt(CaptureRecord):
    ledger_sha256: Sha256
    taps_bytes: Count
    ids_bytes: Count


class SequenceReceipt(RowsReceipt):
    header_sha256: Sha256
    tokens_sha256: Sha256
    top20_sha256: Sha256
    generated: Count


class Flush(CaptureRecord):
    nonce: Name


class Flushed(_Versioned):
    nonce: Name
    errors: Count
    errors_sha256: Sha256
    sequences: dict[Name, SequenceReceipt]
    deleted: tuple[Name, ...] = ()


class JournalLine(_Versioned):
    """Vouches for a finished sequence until its part is sealed."""

    seq: Name
    receipt: SequenceReceipt


class ErrorReport(CaptureRecord):
    error: str
    seq_ids: Annotated[tuple[Name, ...], Field(min_length=1)] | None
    """None for an error that casts doubt on the whole part."""


class ErrorLine(ErrorReport, _Versioned):
    pass


class ErrorTotal(CaptureRecord):
    errors: Count
    global_refusal: bool


class ErrorCount(ErrorTotal, _Versioned):
    pass


def may_replace(position: int, owner: int, segment: int, prompt_length: int) -> bool:
    """Only an abandoned tail gives way: a recomputed prompt never displaces what was decoded.

    The writer and the reader replay this same rule.
    """
    return position >= prompt_length and owner < segment


def check_ledger(
    batches: Iterable[RowBatch], header: Header, prompt_length: int, rows: Rows, ids: Rows
) -> int:
    """Check every listed row against its last owner's hashes. Return how many come before any gap."""
    ledger = _Ownership(header.first_row, min(len(rows), len(ids)))
    replayed = []
    for batch in batches:
        _check_identity(batch, header, prompt_length)
        ledger.replay(batch)
        replayed.append(batch)
    owned = ledger.segments >= 0
    if len(rows) != len(ids) or not owned[-1:].all():
        raise CaptureError(f"it has rows that {LEDGER} does not list")
    for name, content, hashes in ((TAPS, rows, ledger.taps), (IDS, ids, ledger.ids)):
        if len(content) and (found := hash_rows(content.data)) != tuple(hashes):
            changed = owned & np.not_equal(found, hashes)
            if changed.any():
                raise CaptureError(f"{name} has changed at position {header.first_row + changed.argmax()}")
    for batch in replayed:
        span = ledger.span(batch)
        if ledger.holds(span, batch):
            for name, content, digest in (
                (TAPS, rows, batch.sha256_taps),
                (IDS, ids, batch.sha256_ids),
            ):
                if sha256(content[span].data) != digest:
                    raise CaptureError(
                        f"{name} does not match the hash of the batch at position {batch.first}"
                    )
    return len(owned) if owned.all() else int(owned.argmin())


def _check_identity(batch: RowBatch, header: Header, prompt_length: int) -> None:
    if batch.seq != header.seq or batch.prompt_length < prompt_length:
        raise CaptureError(f"{LEDGER} describes another sequence")
    if not batch.first >= batch.tag_r0 == max(0, batch.prompt_length - header.window) >= header.first_row:
        raise CaptureError(f"{LEDGER} has a batch at position {batch.first} that does not fit its prompt")
    if batch.zero_rows:
        raise CaptureError(f"{LEDGER} reports rows that are all zero")


class _Ownership:
    def __init__(self, first_row: int, rows: int) -> None:
        self._first_row = first_row
        self.segments = np.full(rows, -1)
        self.taps = [""] * rows
        self.ids = [""] * rows

    def span(self, batch: RowBatch) -> slice:
        return slice(batch.first - self._first_row, batch.first - self._first_row + batch.rows)

    def holds(self, span: slice, batch: RowBatch) -> bool:
        return (*self.taps[span], *self.ids[span]) == batch.row_sha256_taps + batch.row_sha256_ids

    def replay(self, batch: RowBatch) -> None:
        span = self.span(batch)
        owners = self.segments[span]
        if not len(owners) == len(batch.row_sha256_taps) == len(batch.row_sha256_ids) == batch.rows:
            raise CaptureError(f"{TAPS} and {LEDGER} disagree on the number of rows")
        kept = owners >= 0
        if not batch.dup_rows_differing <= batch.dup_rows == kept.sum():
            raise CaptureError(f"{LEDGER} miscounts the repeated rows at position {batch.first}")
        for replaced in batch.replaced_rows:
            row = replaced.position - batch.first
            listed_once = 0 <= row < batch.rows and kept[row] and owners[row] == replaced.seg
            if not (
                listed_once and may_replace(replaced.position, replaced.seg, batch.seg, batch.prompt_length)
            ):
                raise CaptureError(f"{LEDGER} wrongly replaces position {replaced.position}")
            kept[row] = False
        for row in np.flatnonzero(kept).tolist():
            before = self.taps[span.start + row], self.ids[span.start + row]
            if before != (batch.row_sha256_taps[row], batch.row_sha256_ids[row]):
                raise CaptureError(f"{LEDGER} changes position {batch.first + row} without replacing it")
        owners[~kept] = batch.seg
        self.taps[span], self.ids[span] = batch.row_sha256_taps, batch.row_sha256_ids
