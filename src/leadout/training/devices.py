"""Where a process trains: on a CUDA device if it has one, and otherwise on the CPU."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.nn.functional import linear

from leadout.errors import OptionError, TrainingError

_FIRST_CUDA_WITH_BFLOAT16 = (8, 0)


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the device has it, since that makes matrix products several times as fast."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= _FIRST_CUDA_WITH_BFLOAT16
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


def flops_per_second(device: torch.device) -> float:
    matrix = torch.ones(512, 512, dtype=fastest_dtype(device), device=device)
    fastest = math.inf
    for _ in range(20):
        before = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # Reading a number waits for the device.
        fastest = min(fastest, time.perf_counter() - before)
    return 2 * 512**3 / fastest


def project(inputs: Tensor, matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """`inputs @ matrix.T` as float32, multiplied in `dtype`."""
    return linear(inputs.to(dtype), matrix.to(dtype)).float()


CPU = torch.device("cpu")


def asked_device() -> torch.device | None:
    """What $LEADOUT_DEVICE means for training, which knows no accelerator but CUDA's."""
    if not (name := os.environ.get("LEADOUT_DEVICE")):
        return None
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise OptionError(f"LEADOUT_DEVICE must be a device such as cpu or cuda, not {name!r}") from error
    return device if device.type == "cuda" else CPU


def choose_device(local_rank: int = 0) -> torch.device:
    """Each process of a machine takes a GPU of its own."""
    asked, count = asked_device(), torch.cuda.device_count() if torch.cuda.is_available() else 0
    if asked == CPU or (asked is None and not count):
        return CPU
    index = local_rank + ((asked.index or 0) if asked else 0)
    if index >= count:
        raise OptionError(
            f"training needs the GPU cuda:{index}, but torch finds {count} here; "
            "start one process for each GPU, or set LEADOUT_DEVICE=cpu"
        )
    return torch.device("cuda", index)


@contextmanager
def computing_on(device: torch.device, threads: int) -> Iterator[None]:
    """Leaves torch's settings as they were."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            yield
    except torch.OutOfMemoryError as error:
        raise TrainingError(f"{device} ran out of memory; free some, or set LEADOUT_DEVICE=cpu") from error
    finally:
        torch.set_num_threads(before)
