"""The DSpark network: a pass of its backbone for each round, and its small heads for each node."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from leadout import kernels
from leadout.decoding.protocols import Floats
from leadout.drafters.backbone import Backbone, NativeBackbone, NewBackbone, Window, packing
from leadout.drafters.dspark_weights import (
    CONFIDENCE,
    CONFIDENCE_BIAS,
    HEAD,
    MARKOV_IN,
    MARKOV_OUT,
    DSparkWeights,
)
from leadout.drafters.history import Tokens
from leadout.drafters.pointer import BIASES, GATE, KEYS, QUERY, PointerKeys
from leadout.kernels import _drafting
from leadout.weights.buffers import DType, WeightBuffer

Forecast = Callable[[int, Tokens, Tokens, Tokens, Tokens], tuple[Tokens, Floats]]
"""What a head expects after each node of one depth, over all requests' trees.

It is given the depth and, for each node, its request, its parent's place in the call before, its token, and
a row of tokens to speak of besides its own. It returns [node, candidate] tokens, filled up with -1, and a row
of csrc/drafting/head.h's evidence for each. `DraftVocabulary.describe` makes both from logits.
"""


class DraftContext:
    """What the network knows of one request. Taps wait here until a draft is wanted."""

    def __init__(self, cache: Window, window: int) -> None:
        self.cache = cache
        self.keys = PointerKeys(max(window - 1, 1))
        self.unread: list[Floats] = []
        self._unread_rows = 0
        self._window = window

    def extend(self, taps: Floats) -> None:
        self.unread.append(taps)
        self._unread_rows += len(taps)
        # Rows that have left the window before being read need never be.
        while (excess := self._unread_rows - self._window) > 0:
            oldest = self.unread.pop(0)
            if len(oldest) > excess:
                self.unread.insert(0, oldest[excess:])
            self.cache.length += min(excess, len(oldest))
            self._unread_rows -= min(excess, len(oldest))

    def seek(self, position: int) -> None:
        """Go back or ahead, so that the next taps are this position's. Those that wait are dropped."""
        self.cache.length, self.unread, self._unread_rows = position, [], 0
        self.keys = PointerKeys(max(self._window - 1, 1))

    def take_unread(self) -> Floats:
        taps, self.unread, self._unread_rows = np.concatenate(self.unread), [], 0
        return taps.reshape(len(taps), -1)


class HeadOutput(NamedTuple):
    logprobs: Floats
    """Over the draft vocabulary, then one more entry of -inf that stands for every other token."""
    confidence: float
    """The confidence head's logit."""

    @property
    def probability(self) -> float:
        return 0.5 + 0.5 * math.tanh(self.confidence / 2)


class DSpark:
    def __init__(
        self,
        weights: DSparkWeights,
        cpu: kernels.CpuBackend,
        embed: Callable[[Sequence[int]], Floats],
        dtype: DType = DType.Q8_0,
        backbone: NewBackbone | None = None,
    ) -> None:
        """`embed` gives rows of the target's embedding. `dtype` is for whatever runs on the kernels."""
        config = self.config = weights.config
        self.tap_layers, self.depth = config.tap_layers, config.block_size
        self.token_ids = weights.draft_token_ids.astype(np.int32)
        self._vocabulary = _drafting.DraftVocabulary(self.token_ids, config.vocab)
        self._cpu = cpu
        self._embed = embed
        self._stream = _Stream(weights)
        tensors, packer = self._stream.narrowed(weights), kernels.Packer()
        # The confidence head and the pointer's query ride along as more rows of the two heads.
        riders, width = tensors[CONFIDENCE], self._stream.width
        self._pointer_biases: tuple[float, float] | None = None
        if pointer := weights.pointer:
            asking = np.delete(np.vstack([pointer[QUERY], pointer[GATE]]), np.s_[width : config.hidden], 1)
            riders = np.vstack([riders, asking])
            tensors[KEYS] = np.ascontiguousarray(pointer[KEYS][:, :width])
            self._pointer_biases = tuple(pointer[BIASES].tolist())
        tensors[HEAD] = np.vstack([tensors[HEAD], riders[:, :width]])
        self.backbone: Backbone[Any] = (
            backbone(config, tensors) if backbone else NativeBackbone(config, tensors, cpu, packer, dtype)
        )
        markov_out = np.vstack([tensors[MARKOV_OUT], riders[:, width:]])
        self._markov_out = packing(packer, dtype)(WeightBuffer.from_array("markov_w2", markov_out))
        self._markov_in = tensors[MARKOV_IN]
        self._confidence_bias = float(tensors[CONFIDENCE_BIAS][0])
        self._masks = self._stream.enter(embed([config.mask_token_id] * config.slots))

    def open(self) -> DraftContext:
        return DraftContext(self.backbone.open(), self.config.window)

    def blocks(self, contexts: Sequence[DraftContext], anchors: Sequence[int]) -> Floats:
        """[request, draft, row of the heads]: one pass of the backbone, before the Markov head."""
        self.read(contexts)
        hidden = np.tile(self._masks, (len(anchors), 1))
        hidden[:: self.config.slots] = self._stream.enter(self._embed(anchors))
        return self.backbone.scores([context.cache for context in contexts], hidden)

    def forecast(self, contexts: Sequence[DraftContext], states: Sequence[_drafting.DraftState]) -> Forecast:
        """One pass of the backbone now, and then one product with the Markov head for each depth."""
        blocks = self.blocks(contexts, [state.newest for state in states])
        pointers = [
            (state, context.keys.rows, context.cache.length)
            for context, state in zip(contexts, states, strict=True)
            if self._pointer_biases
        ]
        biases = self._pointer_biases or (0.0, 0.0)

        def describe(
            depth: int, requests: Tokens, parents: Tokens, tokens: Tokens, asked: Tokens
        ) -> tuple[Tokens, Floats]:
            outputs = self._cpu.multiply(self._markov_out, self._markov_in[tokens])
            outputs += blocks[requests, depth]
            return self._vocabulary.describe(
                outputs, self._confidence_bias, depth, requests, tokens, asked, pointers, biases
            )

        return describe

    def head_output(self, slot: Floats, previous: int) -> HeadOutput:
        """What follows `previous` at one slot of a block, without the pointer."""
        logits = self._cpu.multiply(self._markov_out, self._markov_in[previous : previous + 1])[0]
        logits = (logits + slot)[: len(self.token_ids) + 1]
        confidence = float(logits[-1]) + self._confidence_bias
        logits[-1] = -np.inf
        logits -= kernels.log_sum_exp(logits)
        return HeadOutput(logits, confidence)

    def read(self, contexts: Sequence[DraftContext]) -> None:
        """Take the waiting taps into the caches."""
        if not (contexts := [context for context in contexts if context.unread]):
            return
        taps = [context.take_unread() for context in contexts]
        halves = self.backbone.read([context.cache for context in contexts], taps)
        for context, rows in zip(contexts, map(len, taps), strict=True):
            context.cache.length += rows
            if halves is not None:
                context.keys.extend(halves[:rows])
                halves = halves[rows:]


class _Stream:
    """The same network on only the channels that it uses.

    The format makes a drafter as wide as its target, but small ones leave most channels at zero.
    There the embedding matters only to the norms, so one spare channel can carry its whole length.
    """

    def __init__(self, weights: DSparkWeights) -> None:
        hidden = weights.config.hidden
        self._used = weights.width
        self.width = self._used + 32
        if self.width >= hidden:
            self._used = self.width = hidden
        # Scaled so, the narrow stream has the mean square of the wide one.
        self._gain = math.sqrt(self.width / hidden)

    def narrowed(self, weights: DSparkWeights) -> dict[str, Floats]:
        tensors = dict(weights.tensors)
        for name, axis in weights.config.stream_axes().items():
            tensor = np.delete(tensors[name], np.s_[self.width : weights.config.hidden], axis)
            if axis == 0:
                tensor = tensor / self._gain if tensor.ndim == 1 else tensor * self._gain
            tensors[name] = tensor
        return tensors

    def enter(self, embeddings: Floats) -> Floats:
        if self._used == self.width:
            return embeddings
        narrow = np.zeros((len(embeddings), self.width), np.float32)
        narrow[:, : self._used] = embeddings[:, : self._used]
        narrow[:, -1] = np.linalg.norm(embeddings[:, self._used :], axis=1)
        narrow *= self._gain
        return narrow
