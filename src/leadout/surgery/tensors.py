"""A tensor of any ggml type and rank, and the bytes that describe one."""

import math
import struct
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import gguf

from leadout.errors import ModelError
from leadout.surgery.spans import Span

MAX_NAME_BYTES = 200
"""Leaves room in a file name. llama.cpp itself stops at 63."""


@dataclass(frozen=True)
class Tensor:
    name: str
    type: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    """In GGUF's order, the fastest dimension first."""
    data: Span

    @classmethod
    def at(cls, path: Path, start: int, name: str, type_id: int, shape: tuple[int, ...]) -> Self:
        """The size follows from type and shape, so it never includes padding."""
        if not (name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES) or "\ufffd" in name:
            raise ModelError(
                f"{str(path)!r}: the tensor name {name!r:.80} is not 1 to {MAX_NAME_BYTES} bytes of text"
            )
        if type_id not in gguf.GGML_QUANT_SIZES:
            raise ModelError(
                f"{str(path)!r}: {name} has type {type_id}, which the installed gguf package does not know"
            )
        kind = gguf.GGMLQuantizationType(type_id)
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if math.prod(shape[:1]) % block_values:
            raise ModelError(f"{str(path)!r}: the rows of {name} are not whole blocks of {kind.name}")
        return cls(name, kind, shape, Span(path, start, math.prod(shape) // block_values * block_bytes))

    @property
    def form(self) -> str:
        return f"{self.type.name} {list(self.shape)}"

    def packed_form(self) -> bytes:
        """Rank, dimensions and type, which GGUF tables and organ files store alike."""
        return struct.pack(f"<I{len(self.shape)}QI", len(self.shape), *self.shape, self.type)


def some(names: Collection[str]) -> str:
    """Names for a message of one line."""
    return next(iter(names)) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
