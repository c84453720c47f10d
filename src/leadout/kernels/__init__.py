"""The typed face of the C++ extension."""

from leadout.kernels._native import (
    CpuBackend,
    Decoder,
    DraftCell,
    Linear,
    Matrix,
    Mlp,
    log_sum_exp,
    top,
    usable_kernel_sets,
)
from leadout.kernels.cache import CacheMemory, KVCache
from leadout.kernels.decoder import Embedding, Head, build_decoder
from leadout.kernels.machine import open_backend
from leadout.kernels.packing import Packer

__all__ = [
    "CacheMemory",
    "CpuBackend",
    "Decoder",
    "DraftCell",
    "Embedding",
    "Head",
    "KVCache",
    "Linear",
    "Matrix",
    "Mlp",
    "Packer",
    "build_decoder",
    "log_sum_exp",
    "open_backend",
    "top",
    "usable_kernel_sets",
]
