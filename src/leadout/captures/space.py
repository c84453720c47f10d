"""How much disk a capture takes. Every figure errs upward, so that a cap holds as `du` counts."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from leadout.captures.files import bytes_under
from leadout.captures.rows import RowFormat

MIN_CAP = 2**20
_BLOCK = 4096
SEQUENCE_OVERHEAD = 8 * _BLOCK
"""A folder, the last blocks of six files, and the receipt."""
ROOT_OVERHEAD = 16 * _BLOCK
"""The root's own files and folders, and those of the part to come."""
_DEFAULT_SHARE = 0.4
"""Shards take as much again, and the disk has other uses."""
_LEDGER_BYTES = 145
"""A row's input token, its two hashes, and its share of the batch's line."""
_TRANSCRIPT_BYTES = 7
_TOP20_BYTES = 172

Lengths = Sequence[tuple[int, int]]
"""Of each prompt and of its longest reply."""


def estimate_bytes(row_format: RowFormat, lengths: Lengths, window: int) -> int:
    per_sequence, per_row = SEQUENCE_OVERHEAD + 6 * _BLOCK, row_format.row_bytes + _LEDGER_BYTES
    return ROOT_OVERHEAD + sum(
        per_sequence
        + (min(prompt, window) + reply) * per_row
        + (prompt + reply) * _TRANSCRIPT_BYTES
        + reply * _TOP20_BYTES
        for prompt, reply in lengths
    )


def default_cap(root: Path) -> int:
    """A share of the room that the capture could take, but never less than a resumed one holds."""
    held = footprint(root)
    return max(MIN_CAP, ROOT_OVERHEAD + held, int(_DEFAULT_SHARE * (free_bytes(root) + held)))


def free_bytes(root: Path) -> int:
    """On the disk where `root` is or would be."""
    return shutil.disk_usage(next(path for path in (root, *root.absolute().parents) if path.exists())).free


def footprint(folder: Path) -> int:
    return bytes_under(folder) + _BLOCK * (1 + sum(1 for _ in folder.rglob("*")))
