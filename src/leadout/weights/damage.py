"""Refuses weights that hold NaN or infinity, or the zeros that an unfinished download leaves.

Sound models hold zeros too, but in whole vectors, rows, columns or matrices. A download stops anywhere.
"""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leadout.errors import ModelError
from leadout.weights.buffers import SCALE_OFFSETS
from leadout.weights.stored import Extent, StoredTensor

_CHUNK_BYTES = 1 << 19
_LEAST_HOLE_BYTES = 1 << 14
"""Inside a file. At its end, zeros of any length are judged."""
_PROBE_BYTES = 256
_LEAST_TEAR_BYTES = 32
LEAST_INFINITE_MXFP4 = 253
"""The exponent from which a block's largest value overflows."""
# Merges and depth-wise growth switch a layer off by zeroing these.
_OUTPUT_PROJECTIONS = ("o_proj.weight", "down_proj.weight", "attn_output.weight", "ffn_down.weight")


class _Float(NamedTuple):
    size: int
    least_not_finite: int
    """As bits, without the sign."""


_FLOATS = {
    "F64": _Float(8, 0x7FF << 52),
    "F32": _Float(4, 0xFF << 23),
    "BF16": _Float(2, 0x7F80),
    "F16": _Float(2, 0x7C00),
    "F8_E5M2": _Float(1, 0x7C),
    "F8_E4M3": _Float(1, 0x7F),
}


def check_file(
    path: Path, extents: Sequence[Extent], never_zero: str | None, sound: Collection[StoredTensor] = ()
) -> None:
    """`never_zero` names a vector that the model cannot do without.

    Reads the file once, except for what is `sound`: known to be finite, with no probe that finds zeros.
    """
    sound_ends = {piece.offset: piece.offset + piece.size for piece in sound if piece.path == path}
    extents = sorted((extent for extent in extents if extent.size), key=lambda extent: extent.start)
    if not extents:
        return
    with path.open("rb", buffering=0) as file:
        scan = _Scan(path, file, extents, never_zero)
        scan.check_zeros_around(extents[-1].stop - 1)
        for extent in extents:
            reached = extent.start
            while reached < extent.stop and reached in sound_ends:
                reached = sound_ends[reached]
            if reached == extent.stop:
                continue
            for start, chunk in scan.chunks(extent):
                if not _is_finite(chunk, extent):
                    raise ModelError(
                        f"{path} is damaged: {extent.name} holds NaN or another value that is not finite"
                    )
                for place in _blank_probes(chunk):
                    scan.check_zeros_around(start + place)


def _is_finite(chunk: NDArray[np.uint8], extent: Extent) -> bool:
    if offsets := SCALE_OFFSETS.get(extent.type_name):
        blocks = chunk.view(np.uint16).reshape(-1, extent.block_bytes // 2)
        return all(_are_finite(blocks[:, offset // 2].copy(), _FLOATS["F16"]) for offset in offsets)
    if extent.type_name == "IQ1_M":  # Its scale's exponent is in the top bits of a block's last words.
        words = chunk.view(np.uint16).reshape(-1, extent.block_bytes // 2)
        return not np.any((words[:, -1] & 0x7000 == 0x7000) & (words[:, -2] >= 0xC000))
    if extent.type_name == "MXFP4":
        return int(chunk[:: extent.block_bytes].max()) < LEAST_INFINITE_MXFP4
    kind = _FLOATS.get(extent.type_name)
    # A lone number may be a bound for clipping or masking, for which infinity is sound.
    return kind is None or extent.size == kind.size or _are_finite(chunk, kind)


def _are_finite(bits: NDArray[np.unsignedinteger], kind: _Float) -> bool:
    """The largest signed integer is the largest positive value, and the largest unsigned one the negative."""
    positive, negative = (int(bits.view(f"{sign}{kind.size}").max()) for sign in "iu")
    return max(positive, negative - (1 << 8 * kind.size - 1)) < kind.least_not_finite


def _blank_probes(chunk: NDArray[np.uint8]) -> list[int]:
    """Places at which a hole may be."""
    if len(chunk) < _PROBE_BYTES:
        return [] if chunk.any() else [0]
    step = _LEAST_HOLE_BYTES // 2
    probes = np.ndarray(
        ((len(chunk) - _PROBE_BYTES) // step + 1, _PROBE_BYTES), np.uint8, chunk, 0, (step, 1)
    )
    return [step * int(index) for index in np.flatnonzero(probes.max(1) == 0)]


class _Scan:
    def __init__(self, path: Path, file: BinaryIO, extents: Sequence[Extent], never_zero: str | None) -> None:
        self._path, self._file, self._extents, self._never_zero = path, file, extents, never_zero
        self._data = range(extents[0].start, extents[-1].stop)
        self._judged = range(0)

    def chunks(self, extent: Extent) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Whole blocks, few enough to stay in the processor's cache."""
        step = _CHUNK_BYTES - _CHUNK_BYTES % extent.block_bytes
        for start in range(extent.start, extent.stop, step):
            yield start, np.frombuffer(self._read(start, min(start + step, extent.stop)), np.uint8)

    def check_zeros_around(self, place: int) -> None:
        if place in self._judged:
            return
        zeros = self._judged = self._zeros_around(place)
        at_the_end = zeros.stop == self._data.stop
        if not at_the_end and len(zeros) < _LEAST_HOLE_BYTES:
            return
        touched = [one for one in self._extents if one.start < zeros.stop and zeros.start < one.stop]
        if touched and (
            self._tears(touched[0], zeros, zeros.start)
            or self._tears(touched[-1], zeros, zeros.stop)
            or any(self._blanks(extent, zeros, at_the_end) for extent in touched)
        ):
            raise ModelError(
                f"{self._path} is damaged: {len(zeros):,} bytes from {touched[0].name} on are all zeros, "
                "as after an unfinished download or copy. Fetch the file again"
            )

    def _tears(self, extent: Extent, zeros: range, edge: int) -> bool:
        """Whether the zeros end inside a row, at columns that are not blank in the next intact one."""
        within = (edge - extent.start) % extent.row_bytes
        if not extent.start < edge < extent.stop or not within or not _holds_weights(extent):
            return False
        row = edge - within
        blank = range(max(row, zeros.start), min(row + extent.row_bytes, zeros.stop))
        if extent.size > extent.row_bytes:
            rows = [row - extent.row_bytes, row + extent.row_bytes]
            others = [start for start in rows if extent.start <= start < extent.stop]
        else:
            others = [other.start for other in self._extents if _are_alike(other, extent)]
        intact = [at for at in others if at + extent.row_bytes <= zeros.start or at >= zeros.stop]
        if len(blank) < _LEAST_TEAR_BYTES or not intact:
            return False
        shift = min(intact, key=lambda start: abs(start - row)) - row
        same_columns = self._read(blank.start + shift, blank.stop + shift)
        # Half the bytes are zeros even in dense float32 weights, if they came from bfloat16.
        return same_columns.count(0) < len(blank) * 2 / 3

    def _blanks(self, extent: Extent, zeros: range, at_the_end: bool) -> bool:
        """Whether more of a tensor is zeros than padding explains. A download can stop between rows too."""
        blank = min(extent.stop, zeros.stop) - max(extent.start, zeros.start)
        if extent.size == extent.row_bytes:
            return blank == extent.size and extent.name == self._never_zero
        if not at_the_end or blank < extent.row_bytes or not _holds_weights(extent):
            return False
        if blank == extent.size:
            return not extent.name.endswith(_OUTPUT_PROJECTIONS)
        return blank > extent.size / 4 or zeros.stop > extent.stop

    def _zeros_around(self, place: int) -> range:
        start = stop = place + 1
        while start > self._data.start:
            piece = self._read(max(self._data.start, start - _LEAST_HOLE_BYTES), start)
            start -= len(piece) - len(rest := piece.rstrip(b"\0"))
            if rest:
                break
        while stop < self._data.stop:
            piece = self._read(stop, min(self._data.stop, stop + _LEAST_HOLE_BYTES))
            stop += len(piece) - len(rest := piece.lstrip(b"\0"))
            if rest:
                break
        return range(start, stop)

    def _read(self, start: int, stop: int) -> bytes:
        # Not a mapping, which would end the process if the file were cut meanwhile.
        self._file.seek(start)
        if len(data := self._file.read(stop - start)) < stop - start:
            raise ModelError(f"{self._path} is truncated: it ends inside its weights")
        return data


def _holds_weights(extent: Extent) -> bool:
    """Masks, indices and zero points are integers, of which any may be zero."""
    return extent.type_name in _FLOATS or extent.block_values > 1


def _are_alike(one: Extent, other: Extent) -> bool:
    """Such as two norms, which a wider model pads alike."""
    kinds = [(extent.size, extent.type_name, extent.name.rpartition(".")[2]) for extent in (one, other)]
    return kinds[0] == kinds[1]
