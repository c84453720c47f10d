"""Reads a GGUF file's metadata and the places of its tensors.

`gguf.GGUFReader` builds two arrays for every string, which takes seconds for one vocabulary.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import gguf
import numpy as np

from leadout.errors import ModelError
from leadout.weights.buffers import DType
from leadout.weights.stored import StoredTensor

MAX_HEADER_BYTES = 1 << 27
MAX_ITEMS = 1 << 22

_Kind = gguf.GGUFValueType
_NUMBERS: dict[int, str] = {
    _Kind.UINT8: "B",
    _Kind.INT8: "b",
    _Kind.UINT16: "H",
    _Kind.INT16: "h",
    _Kind.UINT32: "I",
    _Kind.INT32: "i",
    _Kind.UINT64: "Q",
    _Kind.INT64: "q",
    _Kind.FLOAT32: "f",
    _Kind.FLOAT64: "d",
    _Kind.BOOL: "?",
}
_GGML_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, object]
    tensors: list[StoredTensor]
    """Labelled with their GGUF names."""


def read_gguf_header(path: Path) -> GgufHeader:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ModelError(f"{path} is not a GGUF file; a safetensors model is named by its folder")
        return _Parser(path, file).header()


class _Parser:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._size = path.stat().st_size
        self._position = file.tell()

    def header(self) -> GgufHeader:
        if (version := self._integer(4)) not in (2, 3):
            raise ModelError(f"{self._path} has GGUF version {version}; only little-endian 2 and 3 are read")
        tensor_count, key_count = self._count(), self._count()
        metadata = {self._string(): self._value() for _ in range(key_count)}
        entries = [self._tensor_entry() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged("its alignment is not a positive integer")
        start = end = self._position + -self._position % alignment
        tensors = []
        for offset, name, dtype, shape in sorted(entries):
            tensors.append(StoredTensor(name, self._path, start + offset, dtype, shape))
            if start + offset < end:
                raise self._damaged(f"{name} overlaps another tensor")
            end = start + offset + dtype.stored_bytes(f"{self._path}: {name}", shape)
            if end > self._size:
                raise self._damaged(f"it ends before {name} does")
        return GgufHeader(metadata, tensors)

    def _tensor_entry(self) -> tuple[int, str, DType, tuple[int, ...]]:
        name = self._string()
        if (dimensions := self._integer(4)) > 4:
            raise self._damaged(f"a tensor has {dimensions} dimensions")
        shape = tuple(self._integer(8) for _ in range(dimensions))[::-1]
        kind = self._integer(4)
        if (type_name := _GGML_NAMES.get(kind, f"type {kind}")) not in DType.__members__:
            supported = ", ".join(DType.__members__)
            raise ModelError(f"{self._path}: {name!r:.80} is {type_name}; only {supported} are supported")
        return self._integer(8), name, DType[type_name], shape

    def _value(self) -> object:
        kind = self._integer(4)
        if kind == _Kind.ARRAY:
            return self._items(self._integer(4), self._count())
        (value,) = self._items(kind, 1)
        # The shortest decimal with these bits is the number that config.json had.
        return float(str(np.float32(str(value)))) if kind == _Kind.FLOAT32 else value

    def _items(self, kind: int, count: int) -> list[object]:
        if kind == _Kind.STRING:
            return [self._string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise self._damaged(f"its metadata holds a value of type {kind}")
        form = f"<{count}{_NUMBERS[kind]}"
        return list(struct.unpack(form, self._take(struct.calcsize(form))))

    def _string(self) -> str:
        return self._take(self._integer(8)).decode(errors="replace")

    def _count(self) -> int:
        if (count := self._integer(8)) > MAX_ITEMS:
            raise self._damaged(f"it lists {count} items, and at most {MAX_ITEMS} are read")
        return count

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        self._position += size
        if self._position > self._size:
            raise self._damaged("it ends inside its header")
        if self._position > MAX_HEADER_BYTES:
            raise self._damaged(f"its header is longer than {MAX_HEADER_BYTES >> 20} MiB")
        return self._file.read(size)

    def _damaged(self, detail: str) -> ModelError:
        return ModelError(f"{self._path} is truncated or damaged: {detail}")
