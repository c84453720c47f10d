"""How one position's taps are laid out as bytes."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from leadout.decoding.protocols import Floats
from leadout.errors import CaptureError

TapDtype = Literal["q8_0", "bf16"]
Rows = NDArray[np.uint8]
"""[positions, row_bytes]"""

BLOCK = 32


@dataclass(frozen=True)
class RowFormat:
    """q8_0 holds a float16 scale for each block of 32 values, then all the values as int8."""

    dtype: TapDtype
    layers: int
    hidden: int

    @property
    def row_bytes(self) -> int:
        return self._layout.itemsize

    def encode(self, taps: Floats) -> Rows:
        """Values that the format cannot hold come out non-finite, for `check` to refuse."""
        rows = np.empty(len(taps), self._layout)
        with np.errstate(all="ignore"):
            if self.dtype == "bf16":
                rows["values"] = _round_to_bf16(taps)
            else:
                rows["scales"], rows["values"] = _quantize(taps)
        return rows.view(np.uint8).reshape(len(taps), self.row_bytes)

    def decode(self, rows: Rows) -> Floats:
        fields = rows.view(self._layout)[:, 0]
        if self.dtype == "bf16":
            bits: NDArray[np.uint32] = np.left_shift(fields["values"], 16, dtype=np.uint32)
            return bits.view(np.float32)
        blocks: Floats = fields["values"].astype(np.float32)
        blocks *= fields["scales"].astype(np.float32)[..., None]
        return np.ascontiguousarray(blocks.reshape(len(rows), self.layers, -1)[..., : self.hidden])

    def check(self, rows: Rows, first: int) -> None:
        """Refuse non-finite values and all-zero layers, without decoding. Row 0 is position `first`."""
        fields = rows.view(self._layout)[:, 0]
        if self.dtype == "bf16":
            peaks = (fields["values"] & 0x7FFF).max(axis=2)
            finite, alive = peaks < 0x7F80, peaks > 0
        else:
            finite = np.isfinite(fields["scales"]).all(axis=2)
            filled = fields["values"].view(np.uint64)
            filled = filled[..., 0] | filled[..., 1] | filled[..., 2] | filled[..., 3]
            alive = ((fields["scales"] != 0) & (filled != 0)).any(axis=2)
        for holds, fault in ((finite, f"are not finite in {self.dtype}"), (alive, "are all zero in a layer")):
            if not holds.all():
                raise CaptureError(f"the taps of position {first + holds.all(axis=1).argmin()} {fault}")

    @property
    def _layout(self) -> np.dtype[Any]:
        if self.dtype == "bf16":
            return np.dtype([("values", "<u2", (self.layers, self.hidden))])
        blocks = (self.layers, -(-self.hidden // BLOCK))
        return np.dtype([("scales", "<f2", blocks), ("values", "i1", (*blocks, BLOCK))])


def _round_to_bf16(taps: Floats) -> NDArray[np.uint32]:
    bits = taps.view(np.uint32)
    nearest_even = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    # Rounding could carry a NaN's bits over into zero.
    return np.where(np.isnan(taps), np.uint32(0x7FC0), nearest_even)


def _quantize(taps: Floats) -> tuple[NDArray[np.float16], Floats]:
    if spare := -taps.shape[2] % BLOCK:
        taps = np.pad(taps, ((0, 0), (0, 0), (0, spare)))
    blocks = taps.reshape(*taps.shape[:2], -1, BLOCK)
    # reduceat over the bit patterns is several times faster than max over so short an axis.
    magnitudes = blocks.view(np.int32).reshape(-1) & 0x7FFFFFFF
    peaks = np.maximum.reduceat(magnitudes, np.arange(0, magnitudes.size, BLOCK)).view(np.float32)
    exact = peaks.reshape(blocks.shape[:3]) / np.float32(127)
    scales = exact.astype(np.float16)
    # Rounded up, so that no value exceeds 127 steps, and never to zero, so that it divides.
    scales.view(np.uint16)[...] += (scales < exact) | (scales == 0)
    # Reusing the one large temporary spares the page faults, which cost more than the arithmetic.
    steps: Floats = magnitudes.view(np.float32).reshape(blocks.shape)
    np.divide(blocks, scales.astype(np.float32)[..., None], out=steps)
    return scales, np.rint(steps, out=steps)
