"""What a backend offers, and which one runs a model on this machine."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from leadout.backends.native import NativeTarget
from leadout.decoding.protocols import Floats, Target
from leadout.errors import ModelError, OptionError
from leadout.kernels import CpuBackend
from leadout.kernels.machine import obtainable_memory
from leadout.weights.buffers import DType
from leadout.weights.checkpoint import Checkpoint, open_checkpoint, open_native_checkpoint
from leadout.weights.gguf_header import WIDER_TYPE

NATIVE, TRANSFORMERS, LLAMA_CPP = BACKENDS = "native", "transformers", "llama.cpp"
_NVIDIA_DEVICES = Path("/dev/nvidiactl"), Path("/dev/dxg")
_MOST_GROWTH = 1.25
"""By widening. A token takes as long as its weights take to read, so past this llama.cpp is faster."""


class Backend(Target, Protocol):
    """What a loaded model offers beyond the engine's needs, whichever program runs it."""

    @property
    def description(self) -> str:
        """For people, such as `transformers on cuda, bfloat16`."""

    @property
    def draft_refusal(self) -> str | None:
        """Why rows cannot be taken back, if so. Then each pass must be a chain, and be committed whole."""

    @property
    def cache_bytes_per_token(self) -> int: ...

    @property
    def open_caches(self) -> int: ...

    def embed(self, tokens: Sequence[int]) -> Floats:
        """Rows of the embedding as it is stored, before any scaling."""


def open_for(source: str | Path, backend: str | None) -> Checkpoint:
    if backend not in (None, *BACKENDS):
        raise OptionError(f"backend must be {', '.join(BACKENDS)} or left out, not {backend!r}")
    return open_native_checkpoint(source) if backend == NATIVE else open_checkpoint(source)


def choose_backend(checkpoint: Checkpoint, weights: DType | None) -> str:
    """The native engine wherever it can run, unless another has a GPU or suits the file better."""
    other = LLAMA_CPP if checkpoint.gguf_path else TRANSFORMERS
    if checkpoint.native_refusal:
        return other
    if any(table.from_ollama for table in checkpoint.gguf_tables):
        return NATIVE
    if other == LLAMA_CPP and not weights and _suits_llama_cpp(checkpoint) and find_spec("llama_cpp"):
        return other
    only_native_converts = weights is not None and (other == LLAMA_CPP or weights is DType.Q8_0)
    return other if not only_native_converts and _uses_a_gpu(other) else NATIVE


def load_backend(name: str, checkpoint: Checkpoint, processor: CpuBackend, weights: DType | None) -> Backend:
    if name == NATIVE:
        _require_room(checkpoint, weights)
        target = NativeTarget(checkpoint, processor, weights)
        if widened := sorted({tensor.type_name for tensor in checkpoint.tensors.widened}):
            target.description += f", {' and '.join(widened)} widened to {(weights or WIDER_TYPE).name}"
        return target
    if name == TRANSFORMERS:
        if checkpoint.gguf_path:
            raise OptionError("the transformers backend takes a hub id or a folder, not a GGUF file")
        from leadout.backends.transformers import load_transformers

        return load_transformers(checkpoint, processor.threads, weights)
    reason = f"{checkpoint.native_refusal}; " if checkpoint.native_refusal else ""
    if not checkpoint.gguf_path or weights:
        raise OptionError(
            f"{reason}the llama.cpp backend takes a GGUF file as it is stored, without --weights"
        )
    if not find_spec("llama_cpp"):
        raise ModelError(f"{reason}llama.cpp needs the `llama-cpp` extra: see docs/reference/backends.md")
    from leadout.backends.llama_cpp import LlamaCppTarget

    return LlamaCppTarget(checkpoint, processor.threads)


def _suits_llama_cpp(checkpoint: Checkpoint) -> bool:
    """It has kernels for every type, and pages a file that is larger than memory."""
    loaded, stored = checkpoint.tensors.loaded_bytes(), sum(table.size for table in checkpoint.gguf_tables)
    return loaded > obtainable_memory() or (
        bool(checkpoint.tensors.widened) and loaded > _MOST_GROWTH * stored
    )


def _require_room(checkpoint: Checkpoint, weights: DType | None) -> None:
    needed, room = checkpoint.tensors.loaded_bytes(weights), obtainable_memory()
    if needed <= room:
        return
    if weights is not DType.Q8_0 and (smaller := checkpoint.tensors.loaded_bytes(DType.Q8_0)) <= room:
        advice = f"with --weights q8_0 it needs {smaller / 1e9:.2f} GB"
    elif checkpoint.gguf_path and not checkpoint.gguf_tables[0].from_ollama:
        advice = "choose a smaller file, or --backend llama.cpp, which runs it as it is stored"
    else:
        advice = "choose a smaller model, or a smaller GGUF file of this one"
    raise ModelError(
        f"{checkpoint.source} needs {needed / 1e9:.2f} GB of memory for its weights, "
        f"and {room / 1e9:.2f} GB can be had; {advice}"
    )


def _uses_a_gpu(backend: str) -> bool:
    # Looking for the driver first spares every other machine the seconds that these imports take.
    if "LEADOUT_DEVICE" not in os.environ and not any(map(Path.exists, _NVIDIA_DEVICES)):
        return False
    if backend == TRANSFORMERS:
        from leadout.backends.transformers import best_device

        return best_device().type != "cpu"
    if not find_spec("llama_cpp"):
        return False
    from leadout.backends.llama_cpp import offloads

    return offloads()
