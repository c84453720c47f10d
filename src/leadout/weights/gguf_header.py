"""Reads a GGUF file's metadata and the places of its tensors.

`gguf.GGUFReader` builds two arrays for every string, which takes seconds for one vocabulary.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import gguf
import numpy as np

from leadout.errors import ModelError, NotNativeError
from leadout.weights.buffers import DType
from leadout.weights.stored import GGUF_BLOCKS, Extent, StoredTensor, WidenedTensor, gguf_size, is_decodable

MAX_HEADER_BYTES = 1 << 27
MAX_ITEMS = 1 << 22
"""In all the lists of one header together."""
MAX_ENTRIES = 1 << 17
"""Tensors, and likewise keys."""
WIDER_TYPE = DType.Q8_0
"""What the native engine runs in place of a type that it has no kernels for."""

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
_VOCABULARY_KEYS = {f"tokenizer.ggml.{name}" for name in ("tokens", "token_type", "scores", "merges")}
_LENGTH = struct.Struct("<Q")
_WINDOW_BYTES = 1 << 13
_GGML_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}


@dataclass(frozen=True)
class TableEntry:
    name: str
    type_id: int
    dimensions: tuple[int, ...]
    """In GGUF's order, the fastest first."""
    offset: int
    """From the start of the data."""

    @property
    def type_name(self) -> str:
        return _GGML_NAMES.get(self.type_id, f"type {self.type_id}")


@dataclass(frozen=True)
class GgufTable:
    """A header as the file states it, whatever its tensors' types and ranks."""

    path: Path
    size: int
    version: int
    metadata: dict[str, object]
    key_places: list[tuple[str, range]]
    """The bytes of each key with its type and value, in the file's order."""
    entries: list[TableEntry]
    alignment: int
    data_start: int
    from_ollama: bool = False
    """Whether it was restated from Ollama's dialect, so that llama.cpp would not read the file alike."""

    def without_vocabulary(self) -> "GgufTable":
        """Small enough to keep."""
        return replace(self, metadata={k: v for k, v in self.metadata.items() if k not in _VOCABULARY_KEYS})

    def check_bounds(self, sizes: Iterable[int]) -> None:
        """Given each entry's size, refuse tensors that overlap or pass the end of the file."""
        end = 0
        for offset, size, name in sorted(
            (entry.offset, size, entry.name) for entry, size in zip(self.entries, sizes, strict=True)
        ):
            if offset < end:
                raise damaged(self.path, f"{name} overlaps another tensor")
            end = offset + size
            if self.data_start + end > self.size:
                raise damaged(self.path, f"it ends before {name} does")


def damaged(path: Path, detail: str) -> ModelError:
    return ModelError(f"{path} is truncated or damaged: {detail}")


def read_gguf_table(path: Path) -> GgufTable:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ModelError(f"{path} is not a GGUF file; a safetensors model is named by its folder")
        return _Parser(path, file).table()


def native_tensors(table: GgufTable) -> list[StoredTensor]:
    """In the file's order and under their GGUF names, if the engine can run them all."""
    tensors = [_native(table, entry) for entry in table.entries]
    table.check_bounds(tensor.size for tensor in tensors)
    return sorted(tensors, key=lambda tensor: tensor.offset)


def _native(table: GgufTable, entry: TableEntry) -> StoredTensor:
    name = f"{table.path}: {entry.name!r:.80}"
    if (rank := len(entry.dimensions)) > 3:
        raise NotNativeError(f"{name} has {rank} dimensions; at most 3 are supported")
    if not is_decodable(entry.type_name):
        raise NotNativeError(f"{name} is {entry.type_name}, which the gguf package cannot decode")
    return any_tensor(table, entry, entry.name, WIDER_TYPE)


def any_tensor(table: GgufTable, entry: TableEntry, label: str, wider: DType = DType.F16) -> StoredTensor:
    """It is read as `wider` if a weight buffer cannot hold its type."""
    start, shape, kind = table.data_start + entry.offset, entry.dimensions[::-1], entry.type_name
    if kind in DType.__members__:
        return StoredTensor(label, table.path, start, DType[kind], shape)
    if not shape or not all(shape) or shape[-1] % GGUF_BLOCKS.get(kind, (1,))[0]:
        raise damaged(table.path, f"the rows of {entry.name} are not whole blocks of {kind}")
    return WidenedTensor(label, table.path, start, wider, shape, type_name=kind)


def check_any_bounds(table: GgufTable) -> None:
    table.check_bounds(gguf_size(entry.type_name, entry.dimensions) for entry in table.entries)


def gguf_extents(table: GgufTable) -> list[Extent]:
    extents = []
    for entry in table.entries:
        kind, start = entry.type_name, table.data_start + entry.offset
        if row_bytes := gguf_size(kind, entry.dimensions[:1]):
            values, size = GGUF_BLOCKS[kind]
            extents.append(
                Extent(entry.name, kind, start, gguf_size(kind, entry.dimensions), row_bytes, size, values)
            )
    return extents


class _Parser:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._size = path.stat().st_size
        self._position = file.tell()
        self._items_read = 0

    def table(self) -> GgufTable:
        if (version := self._integer(4)) not in (2, 3):
            raise ModelError(f"{self._path} has GGUF version {version}; only little-endian 2 and 3 are read")
        tensor_count, key_count = self._count(MAX_ENTRIES), self._count(MAX_ENTRIES)
        metadata, places = {}, []
        for _ in range(key_count):
            start, key = self._position, self._string()
            metadata[key] = self._value()
            places.append((key, range(start, self._position)))
        entries = [self._tensor_entry() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged("its alignment is not a positive integer")
        data_start = self._position + -self._position % alignment
        return GgufTable(self._path, self._size, version, metadata, places, entries, alignment, data_start)

    def _tensor_entry(self) -> TableEntry:
        name = self._string()
        if (rank := self._integer(4)) > 4:
            raise self._damaged(f"a tensor has {rank} dimensions")
        dimensions = tuple(self._integer(8) for _ in range(rank))
        return TableEntry(name, self._integer(4), dimensions, self._integer(8))

    def _value(self) -> object:
        kind = self._integer(4)
        if kind == _Kind.ARRAY:
            return self._items(self._integer(4), self._count(MAX_ITEMS))
        (value,) = self._items(kind, 1)
        # The shortest decimal with these bits is the number that config.json had.
        return float(str(np.float32(str(value)))) if kind == _Kind.FLOAT32 else value

    def _items(self, kind: int, count: int) -> list[object]:
        if kind == _Kind.STRING:
            return list(self._strings(count))
        if kind not in _NUMBERS:
            raise self._damaged(f"its metadata holds a value of type {kind}")
        form = f"<{count}{_NUMBERS[kind]}"
        return list(struct.unpack(form, self._take(struct.calcsize(form))))

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has so many that a call for each would be felt."""
        strings: list[str] = []
        while len(strings) < count:
            window, at = self._file.read(_WINDOW_BYTES), 0
            size, unpack = len(window), _LENGTH.unpack_from
            for _ in range(count - len(strings) - 1):
                if (start := at + 8) > size or (end := start + unpack(window, at)[0]) > size:
                    break
                strings.append(window[start:end].decode("utf-8", "replace"))
                at = end
            self._position = self._file.seek(self._position + at)
            strings.append(self._string())  # The one that the window cuts, which also checks the limits.
        return strings

    def _string(self) -> str:
        return self._take(self._integer(8)).decode(errors="replace")

    def _count(self, limit: int) -> int:
        if (count := self._integer(8)) > limit:
            raise self._damaged(f"it lists {count} items, and at most {limit} are read")
        self._items_read += count
        if self._items_read > MAX_ITEMS:
            raise self._damaged(f"its lists hold {self._items_read} items, and at most {MAX_ITEMS} are read")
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
        return damaged(self._path, detail)
