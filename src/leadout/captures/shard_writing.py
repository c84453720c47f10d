"""Packing verified sequences into one shard and its sidecar."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from leadout.captures import shard_format as fmt
from leadout.captures.files import append
from leadout.captures.records import sha256
from leadout.captures.top20 import Arrays
from leadout.captures.verification import VerifiedSequence


def write_shard(
    root: Path,
    split: str,
    number: int,
    sequences: Sequence[VerifiedSequence],
    items: Sequence[fmt.SequenceItem],
) -> fmt.ShardFile:
    stem = f"{split}/{split}-{number:05d}"
    tensors = _tensors(sequences)
    content = safetensors.numpy.save(dict(tensors), metadata={"schema": fmt.SCHEMA})
    digest = sha256(content)
    sidecar = fmt.Sidecar(split=split, sha256=digest, sequences=tuple(items)).encode()
    (root / split).mkdir(mode=0o700, exist_ok=True)
    append(root / f"{stem}.safetensors", content)
    append(root / f"{stem}.json", sidecar)
    return fmt.ShardFile(
        file=f"{stem}.safetensors",
        sidecar=f"{stem}.json",
        sha256=digest,
        sidecar_sha256=sha256(sidecar),
        n_seq=len(sequences),
        n_rows=len(tensors["taps"]),
        n_span=len(tensors["top_ids"]),
    )


def _tensors(sequences: Sequence[VerifiedSequence]) -> Arrays:
    """The last token has no taps, so it and its top-20 row are left out."""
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
        "taps": np.concatenate([sequence.rows for sequence in sequences]),
        **{
            name: np.concatenate([sequence.top20[name][:-1] for sequence in sequences])
            for name in sequences[0].top20
        },
    }
