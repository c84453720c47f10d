"""Matrix products in bfloat16 where the processor has it, since that makes them several times as fast."""

import torch
from torch import Tensor
from torch.nn.functional import linear


def fastest_dtype() -> torch.dtype:
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def project(inputs: Tensor, matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """`inputs @ matrix.T` as float32, multiplied in `dtype`."""
    return linear(inputs.to(dtype), matrix.to(dtype)).float()
