"""One sequence's folder, from its first rows to its receipt."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from leadout.captures import capture_format as fmt
from leadout.captures.files import append
from leadout.captures.records import hash_rows, sha256
from leadout.captures.top20 import check_top20, top20_arrays
from leadout.captures.verification import check_tokens
from leadout.decoding.protocols import Floats
from leadout.decoding.requests import Completion


class Recording:
    """Raises CaptureError for whatever the assembler would refuse, so that it is never sealed."""

    def __init__(self, folder: Path, header: fmt.Header, prompt_length: int) -> None:
        self._folder = folder
        self._header = header
        self._prompt_length = prompt_length
        self._ids: list[int] = []
        self._ledger_hash = hashlib.sha256()
        folder.mkdir(mode=0o700)
        self._header_sha256 = self._store(fmt.HEADER, header.encode())

    def add(self, token_ids: Sequence[int], taps: Floats) -> None:
        first = self._header.first_row + len(self._ids)
        rows = self._header.row_format.encode(taps)
        self._header.row_format.check(rows, first)
        ids = np.array(token_ids, "<i4").reshape(-1, 1)
        line = fmt.LedgerLine(
            seq=self._header.seq,
            tag_r0=self._header.first_row,
            prompt_length=self._prompt_length,
            row_sha256_taps=hash_rows(rows.data),
            row_sha256_ids=hash_rows(ids.data),
            first=first,
            rows=len(rows),
            sha256_taps=sha256(rows.data),
            sha256_ids=sha256(ids.data),
        ).encode()
        append(self._folder / fmt.TAPS, rows.data)
        append(self._folder / fmt.IDS, ids.data)
        append(self._folder / fmt.LEDGER, line)
        self._ledger_hash.update(line)
        self._ids += token_ids

    def finish(self, completion: Completion, temperature: float) -> fmt.SequenceReceipt:
        transcript = fmt.Transcript(
            seq=self._header.seq,
            prompt_ids=tuple(map(int, completion.prompt_token_ids)),
            gen_ids=tuple(map(int, completion.token_ids)),
            finish_reason=completion.finish_reason,
            temperature=float(temperature),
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

    def _store(self, file_name: str, content: bytes) -> str:
        append(self._folder / file_name, content)
        return sha256(content)
