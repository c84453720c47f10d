"""The recurrent network: a state made from the newest taps, which takes in one drafted token at a time.

It has no attention, so it trains several times as fast as DSpark, and leaves copying to history.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from leadout import kernels
from leadout.decoding.protocols import Floats
from leadout.drafters.backbone import packing
from leadout.drafters.dspark import Forecast
from leadout.drafters.dspark_weights import DSparkConfig
from leadout.drafters.history import Tokens
from leadout.drafters.scorer import SCORER_FILE
from leadout.drafters.tensor_file import format_version, load_tensors, pack_tensors, pick_tensors
from leadout.errors import BundleError
from leadout.kernels import _drafting
from leadout.weights.buffers import DType, WeightBuffer

RECURRENT_FILE = "recurrent.safetensors"
MIXTURE_FILES = (SCORER_FILE, RECURRENT_FILE)
"""They go together, since a scorer is fitted to the network that drafts."""
EPSILON = 1e-6
DEPTH = 4
LEAST_REACH = 0.2
"""Below branches that it thought less likely, as when history copies, a step is not worth its time."""
_TENSORS = ("mean", "scale", "fc", "embedding", "bias", "up", "down", "carry", "head", "head_bias")


@dataclass(frozen=True, eq=False)
class RecurrentWeights:
    """With `norm` for RMSNorm without a gain, a step goes from a state and a token to logits and a state:

        state = fc @ ((norm(taps) - mean) * scale)     at the root, from the last few tap layers
        h = state + embedding @ target's embedding of the token + bias
        h += down[i] @ (silu(a) * b), where a, b = up[i] @ norm(h)     for each layer i
        logits, state = head @ norm(h) + head_bias, carry @ norm(h)

    The head has a row for each of `token_ids`, and a last one for all other tokens.
    """

    token_ids: Tokens
    tensors: Mapping[str, Floats]

    def to_bytes(self) -> bytes:
        return pack_tensors({"token_ids": self.token_ids, **self.tensors})

    @classmethod
    def from_bytes(cls, content: bytes, config: DSparkConfig) -> Self:
        """`config` is that of the bundle's DSpark network, whose taps this one shares."""
        stored = load_tensors(RECURRENT_FILE, content)
        format_version(RECURRENT_FILE, stored, newest=1)
        [ids] = pick_tensors(RECURRENT_FILE, stored, np.int32, "token_ids")
        tensors = dict(
            zip(_TENSORS, pick_tensors(RECURRENT_FILE, stored, np.float32, *_TENSORS), strict=True)
        )
        taps = min(tensors["mean"].size // config.hidden, len(config.tap_layers))
        layers, width, mlp = (*tensors["down"].shape, 0, 0, 0)[:3]
        shapes = {
            **dict.fromkeys(("mean", "scale"), (taps, config.hidden)),
            "fc": (width, taps * config.hidden),
            "embedding": (width, config.hidden),
            "bias": (width,),
            "up": (layers, 2 * mlp, width),
            "down": (layers, width, mlp),
            "carry": (width, width),
            "head": (ids.size + 1, width),
            "head_bias": (ids.size + 1,),
        }
        odd = ids.ndim != 1 or width % 32 or mlp % 32
        if odd or any(one.shape != shapes[name] or not one.size for name, one in tensors.items()):
            raise BundleError(f"the tensors of {RECURRENT_FILE} have the wrong shapes")
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise BundleError(f"{RECURRENT_FILE} holds values that are not finite")
        if not ids.size or ids.min() < 0 or ids.max() >= config.vocab or (np.diff(ids) <= 0).any():
            raise BundleError(f"{RECURRENT_FILE} does not give ascending ids of the target's vocabulary")
        return cls(ids, tensors)


class NewestTaps:
    """All that the network keeps of a request."""

    row: Floats

    def extend(self, taps: Floats) -> None:
        if len(taps):
            self.row = taps[-1].copy()  # A view would keep a whole chunk of the prompt alive.

    def seek(self, position: int) -> None:
        pass


class _Wave(NamedTuple):
    """The nodes of the latest depth."""

    states: Floats
    reach: list[float]
    """The network's own probability of each node's branch."""
    candidates: list[list[int]]
    evidence: Floats

    def reach_of(self, parent: int, token: int) -> float:
        if token not in (candidates := self.candidates[parent]):
            return 0.0
        return self.reach[parent] * self.evidence.item(parent, candidates.index(token), 0)


class RecurrentNetwork:
    depth = DEPTH

    def __init__(
        self,
        weights: RecurrentWeights,
        config: DSparkConfig,
        cpu: kernels.CpuBackend,
        embed: Callable[[Sequence[int]], Floats],
        dtype: DType = DType.Q8_0,
        least_reach: float = LEAST_REACH,
    ) -> None:
        """`embed` gives rows of the target's embedding."""
        self.tap_layers, self._least_reach = config.tap_layers, least_reach
        self._cpu, self._embed = cpu, embed
        self._vocabulary = _drafting.DraftVocabulary(weights.token_ids, config.vocab)
        self._cell = draft_cell(weights, dtype)

    def open(self) -> NewestTaps:
        return NewestTaps()

    def forecast(self, contexts: Sequence[NewestTaps], states: Sequence[_drafting.DraftState]) -> Forecast:
        roots = self._cell.start(self._cpu, [context.row for context in contexts])
        wave: _Wave | None = None

        def describe(
            depth: int, requests: Tokens, parents: Tokens, tokens: Tokens, asked: Tokens
        ) -> tuple[Tokens, Floats]:
            nonlocal wave
            ids, places = tokens.tolist(), (parents if depth else requests).tolist()
            if not depth:
                before, reach = roots, [1.0] * len(ids)
            elif wave and max(reach := list(map(wave.reach_of, places, ids))) >= self._least_reach:
                before = wave.states
            else:
                wave, shape = None, (len(ids), 0, _drafting.HEAD_FEATURES)
                return np.empty(shape[:2], np.int32), np.empty(shape, np.float32)
            logits, after = self._cell.step(self._cpu, before, places, self._embed(ids))
            candidates, evidence = self._vocabulary.describe(
                logits, 0.0, depth, requests, tokens, asked, [], (0.0, 0.0)
            )
            wave = _Wave(after, reach, candidates.tolist(), evidence)
            return candidates, evidence

        return describe


def draft_cell(weights: RecurrentWeights, dtype: DType) -> kernels.DraftCell:
    tensors, pack = weights.tensors, packing(kernels.Packer(), dtype)

    def linear(matrix: Floats, bias: Sequence[float] = ()) -> kernels.Linear:
        return kernels.Linear(pack(WeightBuffer.from_array(RECURRENT_FILE, matrix)), bias)

    return kernels.DraftCell(
        mean=tensors["mean"].ravel().tolist(),
        scale=tensors["scale"].ravel().tolist(),
        fc=linear(tensors["fc"]),
        embedding=linear(tensors["embedding"], tensors["bias"].tolist()),
        layers=[
            kernels.Mlp(linear(up[: len(up) // 2]), linear(up[len(up) // 2 :]), linear(down))
            for up, down in zip(tensors["up"], tensors["down"], strict=True)
        ],
        head=linear(tensors["head"], tensors["head_bias"].tolist()),
        carry=linear(tensors["carry"]),
        epsilon=EPSILON,
    )
