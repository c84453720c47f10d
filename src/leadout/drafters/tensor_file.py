"""The versioned safetensors files in which a bundle keeps its history and its mixture."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from leadout.errors import BundleError

_VERSION = 1


def pack_tensors(tensors: Mapping[str, NDArray[Any]]) -> bytes:
    return safetensors.numpy.save({**tensors, "format_version": np.array([_VERSION], np.int32)})


def unpack_tensors(name: str, content: bytes, dtype: type[np.generic], *wanted: str) -> list[NDArray[Any]]:
    try:
        tensors = safetensors.numpy.load(content)
    except (SafetensorError, KeyError, ValueError) as error:  # KeyError: a dtype that numpy lacks
        raise BundleError(f"{name} is malformed: {error}") from error
    if not np.array_equal(tensors.get("format_version", ()), [_VERSION]):
        raise BundleError(f"{name} is not in format version {_VERSION}; a newer Leadout may read it")
    for key in wanted:
        if key not in tensors or tensors[key].dtype != dtype:
            raise BundleError(f"{name} lacks the {dtype.__name__} tensor {key}")
    return [tensors[key] for key in wanted]
