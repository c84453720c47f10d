"""How much disk a capture takes. Every figure errs upward, so that a cap holds as `du` counts."""

import shutil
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


def estimate_bytes(row_format: RowFormat, *, sequences: int, rows: int, generated: int, bare: int) -> int:
    """`bare` counts the prompts' tokens that lie before the window, and so have no rows."""
    per_sequence, per_row = SEQUENCE_OVERHEAD + 6 * _BLOCK, row_format.row_bytes + 152
    return ROOT_OVERHEAD + sequences * per_sequence + rows * per_row + generated * 180 + bare * 7


def default_cap(root: Path) -> int:
    """A share of the room that the capture at `root`, new or resumed, could take."""
    existing = next(folder for folder in (root, *root.absolute().parents) if folder.exists())
    return max(MIN_CAP, int(_DEFAULT_SHARE * (shutil.disk_usage(existing).free + bytes_under(root))))


def footprint(part: Path) -> int:
    return bytes_under(part) + _BLOCK * (1 + sum(1 for _ in part.rglob("*")))
