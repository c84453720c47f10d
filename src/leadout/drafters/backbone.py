"""The arithmetic that DSpark does once a round, and its implementation on the native kernels."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from leadout import kernels
from leadout.decoding.protocols import ROOT, Floats
from leadout.drafters.dspark_weights import DSparkConfig
from leadout.drafters.pointer import KEYS
from leadout.weights.architecture import Architecture, Mixer
from leadout.weights.buffers import DType, WeightBuffer


class Window(Protocol):
    """A request's keys and values. The newest `window + slots` that were written stay intact."""

    length: int
    """The next position. Only the caller moves it."""


Cache = TypeVar("Cache", bound=Window)


class Backbone(Protocol[Cache]):
    def open(self) -> Cache: ...

    def read(self, caches: Sequence[Cache], taps: Sequence[Floats]) -> Floats | None:
        """Write up to a window of rows to each cache. Returns the halves of the pointer's keys, if any."""

    def scores(self, caches: Sequence[Cache], blocks: Floats) -> Floats:
        """From a block's embeddings for each cache, end to end, to [request, draft, row of the head]."""


NewBackbone = Callable[[DSparkConfig, Mapping[str, Floats]], Backbone[Any]]
"""The tensors may be narrower than the config says, and the head longer."""


class NativeBackbone:
    def __init__(
        self,
        config: DSparkConfig,
        tensors: Mapping[str, Floats],
        processor: kernels.CpuBackend,
        packer: kernels.Packer,
        dtype: DType,
    ) -> None:
        self._config, self._processor = config, processor
        pack = packing(packer, dtype)
        self._pointer = pack(WeightBuffer.from_array(KEYS, tensors[KEYS])) if KEYS in tensors else None
        self._head = pack(WeightBuffer.from_array("lm_head", tensors["lm_head.weight"]))
        # Taps have a few huge channels, whose cancellation eight bits would spoil. A norm follows, so the
        # weights can be scaled to where float16 holds the small ones too.
        gain = 2.0 ** (14 - max(math.frexp(np.abs(tensors["fc.weight"]).max())[1], -8))
        fc = WeightBuffer.from_array("fc", gain * tensors["fc.weight"])
        self._fc = packer.pack(fc, DType.F32 if dtype is DType.F32 else DType.F16)
        self._context_epsilon = gain**2 * config.norm_eps
        self._context_norm, self._norm = tensors["hidden_norm.weight"], tensors["norm.weight"]
        layers = {n: WeightBuffer.from_array(n, t) for n, t in tensors.items() if n.startswith("layers.")}
        self._stack = kernels.build_decoder(processor, _architecture(config, len(self._norm)), layers, pack)
        self._memory = kernels.CacheMemory(self._stack)

    def open(self) -> kernels.KVCache:
        return kernels.KVCache(self._stack, self._memory, span=self._config.window + self._config.slots)

    def read(self, caches: Sequence[kernels.KVCache], taps: Sequence[Floats]) -> Floats | None:
        features = self._processor.multiply(self._fc, np.concatenate(taps))
        features = self._processor.rms_norm(features, self._context_norm, self._context_epsilon)
        chains = [cache.segment(range(ROOT, len(rows) - 1)) for cache, rows in zip(caches, taps, strict=True)]
        self._stack.write_kv(features, chains)
        return self._processor.multiply(self._pointer, features) if self._pointer else None

    def scores(self, caches: Sequence[kernels.KVCache], blocks: Floats) -> Floats:
        config, size = self._config, self._config.slots
        segments = [cache.segment(range(ROOT, size - 1)) for cache in caches]
        self._stack.forward(blocks, segments, (), bidirectional=not config.causal)
        logits = self._processor.multiply(self._head, blocks, self._norm, config.norm_eps)
        return logits.reshape(len(caches), size, -1)[:, -config.block_size :]


def packing(packer: kernels.Packer, dtype: DType) -> Callable[[WeightBuffer], kernels.Matrix]:
    """Packs as `dtype`, except rows that its blocks do not divide."""

    def pack(buffer: WeightBuffer) -> kernels.Matrix:
        return packer.pack(buffer if buffer.shape[1] % dtype.block_values else buffer.converted(dtype))

    return pack


def _architecture(config: DSparkConfig, width: int) -> Architecture:
    return Architecture(
        family="dspark",
        layers=config.layers,
        hidden=width,
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        mlp=config.mlp,
        vocab=config.draft_vocab,
        context=config.window,
        norm_eps=config.norm_eps,
        mixers=(Mixer.ATTENTION,) * config.layers,
        mlps=(config.mlp,) * config.layers,
        windows=(config.window,) * config.layers,
        rope_frequencies=config.rope_frequencies,
    )
