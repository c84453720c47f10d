"""Streaming verified sequences into one shard and its sidecar."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from leadout.captures import shard_format as fmt
from leadout.captures.files import append
from leadout.captures.records import sha256
from leadout.captures.rows import Rows
from leadout.captures.top20 import Arrays
from leadout.captures.verification import StoredSequence

_DTYPE_NAMES = {"int64": "I64", "int32": "I32", "float32": "F32"}


def write_shard(
    root: Path, split: str, number: int, sequences: Sequence[StoredSequence], taps: Iterable[Rows]
) -> fmt.ShardFile:
    """`taps` gives each sequence's rows in turn, so that only one is in memory at once."""
    stem = f"{split}/{split}-{number:05d}"
    tensors = _small_tensors(sequences)
    n_rows = len(tensors["row_pos"])
    chunks = chain(
        [memoryview(_safetensors_header(tensors, n_rows, sequences[0].header.row_bytes))],
        (array.data for array in chain(tensors.values(), taps)),
    )
    (root / split).mkdir(mode=0o700, exist_ok=True)
    digest = _write_hashed(root / f"{stem}.safetensors", chunks)
    sidecar = fmt.Sidecar(split=split, sha256=digest, sequences=tuple(map(_origin, sequences))).encode()
    append(root / f"{stem}.json", sidecar)
    return fmt.ShardFile(
        file=f"{stem}.safetensors",
        sidecar=f"{stem}.json",
        sha256=digest,
        sidecar_sha256=sha256(sidecar),
        n_seq=len(sequences),
        n_rows=n_rows,
        n_span=len(tensors["top_ids"]),
    )


def _small_tensors(sequences: Sequence[StoredSequence]) -> Arrays:
    """All but the taps, widest type first. The last token has no taps, so it and its top-20 row go."""
    index, tokens, positions = [], [], []
    tok_off = row_off = span_off = 0
    for sequence in sequences:
        prompt, first_row = sequence.transcript.prompt_ids, sequence.header.first_row
        kept = prompt + sequence.transcript.gen_ids[:-1]
        n_rows, n_span = len(kept) - first_row, len(kept) - len(prompt)
        index.append((tok_off, len(kept), len(prompt), first_row, row_off, n_rows, span_off, n_span))
        tokens.append(np.array(kept, np.int32))
        positions.append(np.arange(first_row, len(kept), dtype=np.int32))
        tok_off, row_off, span_off = tok_off + len(kept), row_off + n_rows, span_off + n_span
    return {
        "seq_index": np.array(index, np.int64),
        "tokens": np.concatenate(tokens),
        "row_pos": np.concatenate(positions),
        **{
            name: np.concatenate([sequence.top20[name][:-1] for sequence in sequences])
            for name in sorted(sequences[0].top20)
        },
    }


def _safetensors_header(tensors: Arrays, n_rows: int, row_bytes: int) -> bytes:
    """The safetensors library writes only what is all in memory; the taps are to follow piecemeal."""
    layout = [
        (name, _DTYPE_NAMES[array.dtype.name], array.shape, array.nbytes) for name, array in tensors.items()
    ]
    layout.append(("taps", "U8", (n_rows, row_bytes), n_rows * row_bytes))
    header: dict[str, object] = {"__metadata__": {"schema": fmt.SCHEMA}}
    offset = 0
    for name, dtype, shape, size in layout:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (offset, offset + size)}
        offset += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_hashed(path: Path, chunks: Iterable[memoryview]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        append(path, chunk)
    return digest.hexdigest()


def _origin(sequence: StoredSequence) -> fmt.SequenceItem:
    return fmt.SequenceItem(
        seq_id=sequence.header.seq,
        part=sequence.folder.parent.name,
        taps_source=sequence.header.taps_source,
        weights_sha256=sequence.header.target.weights_sha256,
        source_docs=sequence.transcript.source_docs,
        prompt_sha256=sequence.transcript.prompt_sha256,
        ledger_sha256=sequence.receipt.ledger_sha256,
        finish_reason=sequence.transcript.finish_reason,
        temperature=sequence.transcript.temperature,
        origin=sequence.transcript.origin,
        top20_source=sequence.top20_source,
        writer_sha256=sequence.writer_sha256,
    )
