"""One sequence's folder, from its first rows to its receipt."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from leadout.captures import capture_format as fmt
from leadout.captures.capture_format import may_replace
from leadout.captures.files import append, hash_rows, overwrite, sha256
from leadout.captures.rows import Rows, check_top20, top20_arrays
from leadout.captures.verification import check_tokens
from leadout.decoding.protocols import Floats
from leadout.decoding.requests import Completion


class RowSegment(NamedTuple):
    """One request's share of a sequence. Only a resumed sequence has more than one."""

    number: int
    prompt_length: int
    first_row: int


class Provenance(NamedTuple):
    origin: str = ""
    source_docs: tuple[str, ...] = ()
    synthetic: bool = False


class Recording:
    """Raises CaptureError for whatever the assembler would refuse, so that it is never sealed."""

    def __init__(self, folder: Path, header: fmt.Header, claim: Callable[[int], None]) -> None:
        """`claim` is told how many bytes are about to be added, and may refuse."""
        self._folder = folder
        self._header = header
        self._claim = claim
        self._ids: list[int] = []
        self._owners: list[int] = []
        self._ledger_hash = hashlib.sha256()
        self._header_sha256 = self._store(fmt.HEADER, header.encode())

    def add(self, segment: RowSegment, first: int, token_ids: Sequence[int], taps: Floats) -> None:
        rows = self._header.row_format.encode(taps)
        self._header.row_format.check(rows, first)
        ids = np.array(token_ids, "<i4").reshape(-1, 1)
        start = first - self._header.first_row
        known = min(len(self._ids) - start, len(rows))
        replaced, differing = self._merge(segment, first, rows[:known], ids[:known]) if known else ((), 0)
        line = fmt.LedgerLine(
            seq=self._header.seq,
            seg=segment.number,
            tag_r0=segment.first_row,
            prompt_length=segment.prompt_length,
            replaced_rows=replaced,
            row_sha256_taps=hash_rows(rows.data),
            row_sha256_ids=hash_rows(ids.data),
            first=first,
            rows=len(rows),
            dup_rows=known,
            dup_rows_differing=differing,
            sha256_taps=sha256(rows.data),
            sha256_ids=sha256(ids.data),
        ).encode()
        self._claim(rows[known:].nbytes + ids[known:].nbytes + len(line))
        append(self._folder / fmt.TAPS, rows[known:].data)
        append(self._folder / fmt.IDS, ids[known:].data)
        append(self._folder / fmt.LEDGER, line)
        self._ledger_hash.update(line)
        self._ids[start : start + len(rows)] = ids[:, 0].tolist()
        self._owners += [segment.number] * (len(rows) - known)

    def finish(
        self, completion: Completion, temperature: float, provenance: Provenance
    ) -> fmt.SequenceReceipt:
        transcript = fmt.Transcript(
            seq=self._header.seq,
            prompt_ids=tuple(map(int, completion.prompt_token_ids)),
            gen_ids=tuple(map(int, completion.token_ids)),
            finish_reason=completion.finish_reason,
            temperature=float(temperature),
            source_docs=provenance.source_docs,
            # File names need not be valid Unicode, and JSON must be.
            origin=provenance.origin.encode(errors="replace").decode(),
            synthetic=provenance.synthetic,
        )
        check_tokens(self._header, transcript, self._ids)
        top20 = top20_arrays(completion.tokens)
        check_top20(top20, transcript.gen_ids, self._header.target.fit.vocab)
        return fmt.SequenceReceipt(
            header_sha256=self._header_sha256,
            ledger_sha256=self._ledger_hash.hexdigest(),
            tokens_sha256=self._store(fmt.TRANSCRIPT, transcript.encode()),
            top20_sha256=self._store(fmt.TOP20, safetensors.numpy.save(dict(top20))),
            taps_bytes=len(self._ids) * self._header.row_bytes,
            ids_bytes=len(self._ids) * 4,
            generated=len(transcript.gen_ids),
        )

    def _merge(
        self, segment: RowSegment, first: int, rows: Rows, ids: np.ndarray
    ) -> tuple[tuple[fmt.Replacement, ...], int]:
        """Settle positions that are on disk already, leaving the outcome there and in `rows` and `ids`."""
        start, size = first - self._header.first_row, self._header.row_bytes
        stored = np.fromfile(self._folder / fmt.TAPS, np.uint8, rows.size, offset=start * size)
        replaced, differing = [], 0
        for row, old in enumerate(stored.reshape(rows.shape)):
            owner, old_id = self._owners[start + row], self._ids[start + row]
            differing += bool(old_id != ids[row, 0] or (old != rows[row]).any())
            if may_replace(first + row, owner, segment.number, segment.prompt_length):
                replaced.append(fmt.Replacement(position=first + row, seg=owner))
                self._owners[start + row] = segment.number
            else:
                rows[row], ids[row] = old, old_id
        overwrite(self._folder / fmt.TAPS, start * size, rows.data)
        overwrite(self._folder / fmt.IDS, start * 4, ids.data)
        return tuple(replaced), differing

    def _store(self, file_name: str, content: bytes) -> str:
        self._claim(len(content))
        append(self._folder / file_name, content)
        return sha256(content)
