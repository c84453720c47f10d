"""The target on Leadout's own kernels."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np

from leadout.decoding.protocols import Floats, Pass, Segment
from leadout.kernels import CacheMemory, CpuBackend, Embedding, Head, KVCache, Packer, build_decoder
from leadout.kernels.cache import Block, State
from leadout.weights.buffers import DType
from leadout.weights.checkpoint import Checkpoint
from leadout.weights.mtp import has_mtp_head


class NativeTarget:
    exact = True
    branches = True
    draft_refusal = None

    def __init__(self, checkpoint: Checkpoint, processor: CpuBackend, weights: DType | None = None) -> None:
        """`weights` converts every matrix at load. Without it, each keeps its stored type."""
        packer = Packer(processor)
        pack = partial(packer.pack, dtype=weights)
        tensors, architecture = checkpoint.tensors.unread, checkpoint.native_architecture()
        self.description = f"native, {processor.kernel_set} kernels"
        self.processor = processor
        self.vocab = architecture.vocab
        self.context = architecture.context
        self.short_context = architecture.short_context
        self.hidden = architecture.hidden
        self._layers = architecture.layers
        self._embedding = Embedding(processor, architecture, tensors, pack)
        head = pack(tensors["lm_head.weight"]) if "lm_head.weight" in tensors else self._embedding.table
        self.head = Head.of(architecture, tensors, head)
        self._decoder = build_decoder(processor, architecture, tensors, pack, pack_router=packer.pack)
        checkpoint.check_weights(packer.sound)
        self._memory = CacheMemory(self._decoder)
        self.weight_bytes = packer.packed_bytes
        self.block_positions = KVCache.block_positions
        self.block_bytes, self.state_bytes = self._memory.block_bytes, self._memory.state_bytes
        # A model's own prediction head keeps a layer of float16 keys and values beside each cache.
        self._mtp_bytes = 4 * architecture.kv_heads * architecture.head_dim * has_mtp_head(checkpoint)
        self.cache_bytes_per_token = max(1, self.block_bytes // self.block_positions) + self._mtp_bytes
        self._caches: dict[int, KVCache] = {}
        self._keys = itertools.count()

    @property
    def open_caches(self) -> int:
        return len(self._caches)

    def take_weights(self, other: "NativeTarget") -> None:
        """From a target of the same shape. Blocks that were computed before must not be adopted again."""
        assert not self._caches, "a cache would mix two models"
        self._embedding, self.head, self._decoder = other._embedding, other.head, other._decoder
        self.weight_bytes = other.weight_bytes

    def embed(self, tokens: Sequence[int]) -> Floats:
        return self.processor.read_rows(self._embedding.table, tokens)

    def cache_positions(self, tokens: int, pass_rows: int) -> int:
        needed = self._memory.bytes_for(tokens, pass_rows) + tokens * self._mtp_bytes
        return -(-needed // self.cache_bytes_per_token)

    def open(self, *, short: bool = False) -> int:
        """A `short` cache is for a text within `short_context`."""
        key = next(self._keys)
        self._caches[key] = KVCache(self._decoder, self._memory, short=short)
        return key

    def forward(self, segments: Sequence[Segment], tap_layers: Sequence[int]) -> Pass:
        """The tap after the last layer is the stream that enters the final norm."""
        tokens: list[int] = []
        wanted: list[int] = []
        for segment in segments:
            tokens += segment.tokens
            wanted += range(len(tokens) - segment.logit_rows, len(tokens))
        hidden, layer_inputs = self._embedding.look_up(tokens)
        layout = [self._caches[segment.cache].segment(segment.parents) for segment in segments]
        inner = [layer for layer in tap_layers if layer != self._layers]
        taps = self._decoder.forward(hidden, layout, inner, layer_inputs=layer_inputs)
        if self._layers in tap_layers:
            taps = np.insert(taps, tap_layers.index(self._layers), hidden, axis=1)
        return Pass(self.head.logits(self.processor, hidden[wanted]), taps)

    def commit(self, cache: int, rows: Sequence[int]) -> None:
        self._caches[cache].commit(rows)

    def block(self, cache: int, index: int) -> Block:
        return self._caches[cache].block(index)

    def adopt(self, cache: int, blocks: Sequence[Block]) -> None:
        self._caches[cache].adopt(blocks)

    def state(self, cache: int, length: int) -> State:
        return self._caches[cache].state(length)

    def restore(self, cache: int, state: State) -> None:
        self._caches[cache].restore(state)

    def close(self, cache: int) -> None:
        del self._caches[cache]
