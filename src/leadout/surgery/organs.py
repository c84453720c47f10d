"""Organ files: one tensor each, after its name, dimensions and type."""

import os
import re
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

from leadout.errors import ModelError
from leadout.surgery.selection import category_of
from leadout.surgery.spans import reading
from leadout.surgery.tensors import MAX_NAME_BYTES, Tensor
from leadout.weights.gguf_header import MAX_ENTRIES

_MAX_RANK = 4


def organ_header(tensor: Tensor) -> bytes:
    name = tensor.name.encode()
    return struct.pack("<I", len(name)) + name + tensor.packed_form()


def organ_paths(names: Iterable[str]) -> dict[str, str]:
    """A relative path for each tensor. Names that would share a file, in any letter case, are numbered."""
    paths, taken = {}, Counter[str]()
    for name in names:
        stem = _stem(name)
        taken[stem.lower()] += 1
        number = f"~{taken[stem.lower()]}" if taken[stem.lower()] > 1 else ""
        paths[name] = f"{category_of(name)}/{stem}{number}.bin"
    return paths


def read_organ(path: Path) -> Tensor:
    with reading(path) as status, path.open("rb") as file:

        def numbers(form: str) -> tuple[int, ...]:
            content = file.read(struct.calcsize(form))
            if len(content) < struct.calcsize(form):
                _refuse(path, "ends inside its header")
            return struct.unpack(form, content)

        if (length := numbers("<I")[0]) > MAX_NAME_BYTES:
            _refuse(path, f"declares a name of {length} bytes")
        name = file.read(length).decode(errors="replace")
        if (rank := numbers("<I")[0]) > _MAX_RANK:
            _refuse(path, f"declares {rank} dimensions")
        *shape, type_id = numbers(f"<{rank}QI")
        organ = Tensor.at(path, file.tell(), name, type_id, tuple(shape))
    if (size := status.st_size - organ.data.start) != organ.data.size:
        _refuse(path, f"holds {size} bytes of data, but {organ.form} takes {organ.data.size}")
    if re.sub("~[0-9]+$", "", path.stem) not in (_stem(name), name.replace(".", "_")):
        _refuse(path, f"holds {name}, which is not the tensor that it is named after")
    return organ


def read_organs(folder: Path) -> dict[str, Tensor]:
    """Every `.bin` file under `folder`, whichever category's directory holds it."""
    organs: dict[str, Tensor] = {}
    for organ in map(read_organ, _organ_files(folder)):
        if (first := organs.setdefault(organ.name, organ)) is not organ:
            _refuse(organ.data.path, f"is a duplicate: {str(first.data.path)!r} also holds {organ.name}")
    if not organs:
        raise ModelError(f"{folder} holds no organ files")
    return organs


def _organ_files(folder: Path) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        raise ModelError(f"cannot read {error.filename!r}: {error.strerror}") from error

    entries = 0
    for parent, folders, files in os.walk(folder, onerror=unreadable, followlinks=True):
        if (entries := entries + len(folders) + len(files)) > MAX_ENTRIES:
            raise ModelError(f"{folder} holds more than {MAX_ENTRIES} files and folders")
        # Hidden entries are unfinished outputs, or the shadows that macOS leaves.
        folders[:] = sorted(name for name in folders if name[0] != ".")
        yield from (Path(parent, name) for name in sorted(files) if name.endswith(".bin") and name[0] != ".")


def _stem(name: str) -> str:
    return re.sub("[^A-Za-z0-9_-]", "_", name)


def _refuse(path: Path, fault: str) -> NoReturn:
    raise ModelError(f"the organ {str(path)!r} {fault}")
