"""Reading a capture. Nothing is returned that the receipts do not vouch for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from leadout.captures import capture_format as fmt
from leadout.captures.files import examining, file_size, read, read_hashed
from leadout.captures.records import hash_rows, sha256
from leadout.captures.rows import Rows
from leadout.captures.top20 import Arrays, check_top20
from leadout.errors import CaptureError


@dataclass(frozen=True)
class Part:
    sequences: dict[str, fmt.SequenceReceipt]
    """Those that no error names."""
    named_errors: dict[str, str]


@dataclass(frozen=True)
class StoredSequence:
    """All of a sequence but its rows, which `read_taps` verifies."""

    folder: Path
    receipt: fmt.SequenceReceipt
    header: fmt.Header
    transcript: fmt.Transcript
    top20: Arrays


def read_series(root: Path) -> fmt.Series:
    return fmt.Series.parse(read(root / fmt.SERIES), fmt.SERIES)


def read_part(folder: Path) -> Part:
    with examining(folder.name):
        if folder.is_symlink():
            raise CaptureError("it is a link")
        receipt = fmt.Flushed.parse(read(folder / fmt.FLUSHED), fmt.FLUSHED)
        if fmt.Flush.parse(read(folder / fmt.FLUSH), fmt.FLUSH).nonce != receipt.nonce:
            raise CaptureError(f"{fmt.FLUSHED} does not answer the nonce in {fmt.FLUSH}")
        named_errors = _named_errors(folder, receipt)
        folders = {entry.name for entry in folder.iterdir() if entry.is_dir() and not entry.is_symlink()}
        if missing := receipt.sequences.keys() - folders:
            raise CaptureError(f"sequence {min(missing)}: its folder is missing or a link")
        if unlisted := folders - receipt.sequences.keys():
            raise CaptureError(f"sequence {min(unlisted)}: it is not listed in {fmt.FLUSHED}")
    return Part(
        {name: sequence for name, sequence in receipt.sequences.items() if name not in named_errors},
        named_errors,
    )


def read_transcript(folder: Path, receipt: fmt.SequenceReceipt) -> fmt.Transcript:
    content = read_hashed(folder / fmt.TRANSCRIPT, receipt.tokens_sha256)
    transcript = fmt.Transcript.parse(content, fmt.TRANSCRIPT)
    if (transcript.seq, len(transcript.gen_ids)) != (folder.name, receipt.generated):
        raise CaptureError(f"{fmt.TRANSCRIPT} disagrees with {fmt.FLUSHED}")
    return transcript


def read_sequence(folder: Path, receipt: fmt.SequenceReceipt, series: fmt.Series) -> StoredSequence:
    header = fmt.Header.parse(read_hashed(folder / fmt.HEADER, receipt.header_sha256), fmt.HEADER)
    if differences := header.row_differences(series):
        raise CaptureError(f"it was made with {'; '.join(differences)}")
    if (header.seq, header.row_bytes) != (folder.name, header.row_format.row_bytes):
        raise CaptureError(f"{fmt.HEADER} has the wrong name or row size")
    transcript = read_transcript(folder, receipt)
    try:
        top20 = safetensors.numpy.load(read_hashed(folder / fmt.TOP20, receipt.top20_sha256))
    except (SafetensorError, KeyError) as error:
        raise CaptureError(f"{fmt.TOP20} is invalid: {error}") from error
    check_top20(top20, transcript.gen_ids, header.target.fit.vocab)
    return StoredSequence(folder, receipt, header, transcript, top20)


def read_taps(sequence: StoredSequence) -> Rows:
    """From the header's first row to the last token but one. The last never was an input."""
    folder, receipt, header = sequence.folder, sequence.receipt, sequence.header
    rows = _read_rows(folder / fmt.TAPS, receipt.taps_bytes, header.row_bytes)
    ids = _read_rows(folder / fmt.IDS, receipt.ids_bytes, 4)
    ledger = read_hashed(folder / fmt.LEDGER, receipt.ledger_sha256)
    _check_ledger(ledger, header, len(sequence.transcript.prompt_ids), rows, ids)
    used = rows[: check_tokens(header, sequence.transcript, ids.view("<i4")[:, 0].tolist())]
    header.row_format.check(used, header.first_row)
    return used


def check_tokens(header: fmt.Header, transcript: fmt.Transcript, input_ids: Sequence[int]) -> int:
    """Check that the rows' input tokens are the served ones. Return how many rows they account for."""
    tokens = transcript.prompt_ids + transcript.gen_ids
    if max(tokens) >= header.target.fit.vocab:
        raise CaptureError(f"token {max(tokens)} is outside the vocabulary")
    if header.window < 1 or header.first_row != max(0, len(transcript.prompt_ids) - header.window):
        raise CaptureError(f"its rows start at position {header.first_row}, which does not fit its prompt")
    served = tokens[header.first_row : -1]
    if len(input_ids) < len(served):
        raise CaptureError(f"the taps of position {header.first_row + len(input_ids)} are missing")
    if (wrong := np.not_equal(input_ids[: len(served)], served)).any():
        raise CaptureError(f"the taps of position {header.first_row + wrong.argmax()} are of another token")
    return len(served)


def _named_errors(folder: Path, receipt: fmt.Flushed) -> dict[str, str]:
    content = read(folder / fmt.ERRORS) if receipt.errors or (folder / fmt.ERRORS).exists() else b""
    count = fmt.ErrorCount.parse(read(folder / fmt.ERROR_COUNT), fmt.ERROR_COUNT)
    lines = content.splitlines()
    if sha256(content) != receipt.errors_sha256 or not receipt.errors == count.errors == len(lines):
        raise CaptureError(f"{fmt.ERRORS}, {fmt.ERROR_COUNT} and {fmt.FLUSHED} disagree")
    named: dict[str, str] = {}
    for line in (fmt.ErrorLine.parse(line, fmt.ERRORS) for line in lines):
        if line.seq_ids is None:
            raise CaptureError(f"an error spoilt all of it: {line.error}")
        named |= dict.fromkeys(line.seq_ids, line.error)
    if count.global_refusal:
        raise CaptureError(f"{fmt.ERROR_COUNT} says that an error spoilt all of it")
    return named


def _read_rows(path: Path, size: int, row_bytes: int) -> Rows:
    if (found := file_size(path)) != size:
        raise CaptureError(f"{path.name} has {found} bytes, not {size}")
    if size % row_bytes:
        raise CaptureError(f"{path.name} ends within a row")
    return np.frombuffer(path.read_bytes(), np.uint8).reshape(-1, row_bytes)


def _check_ledger(ledger: bytes, header: fmt.Header, prompt_length: int, rows: Rows, ids: Rows) -> None:
    start = 0
    for text in ledger.splitlines():
        line = fmt.LedgerLine.parse(text, fmt.LEDGER)
        if line.seg or line.replaced_rows or line.dup_rows or line.dup_rows_differing:
            raise CaptureError("it has resumed segments or repeated rows, which this release cannot read")
        if (line.seq, line.tag_r0, line.prompt_length) != (header.seq, header.first_row, prompt_length):
            raise CaptureError(f"{fmt.LEDGER} describes another sequence")
        if line.zero_rows:
            raise CaptureError(f"{fmt.LEDGER} reports rows that are all zero")
        if line.first != header.first_row + start:
            raise CaptureError(
                f"{fmt.LEDGER} has position {line.first} in place of {header.first_row + start}"
            )
        stop = start + line.rows
        _check_batch(fmt.TAPS, rows[start:stop], line, line.row_sha256_taps, line.sha256_taps)
        _check_batch(fmt.IDS, ids[start:stop], line, line.row_sha256_ids, line.sha256_ids)
        start = stop
    if not start == len(rows) == len(ids):
        raise CaptureError(f"it has rows that {fmt.LEDGER} does not list")


def _check_batch(
    file_name: str, rows: Rows, line: fmt.LedgerLine, row_hashes: tuple[str, ...], batch_hash: str
) -> None:
    if not len(rows) == len(row_hashes) == line.rows:
        raise CaptureError(f"{file_name} and {fmt.LEDGER} disagree on the number of rows")
    if (found := hash_rows(rows.data)) != row_hashes:
        raise CaptureError(
            f"{file_name} has changed at position {line.first + np.equal(found, row_hashes).argmin()}"
        )
    if sha256(rows.data) != batch_hash:
        raise CaptureError(f"{file_name} does not match the hash of the batch at position {line.first}")
