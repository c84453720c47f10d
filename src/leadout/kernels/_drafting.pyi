from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Tokens = NDArray[np.int32]
_Described = tuple[_Tokens, _Floats]
_Forecast = Callable[[int, _Tokens, _Tokens, _Tokens, _Tokens], _Described]

HISTORY_CANDIDATES: int
HEAD_CANDIDATES: int
COUNT_FEATURES: int
HEAD_FEATURES: int
MIXTURE_FEATURES: int
MAX_UNITS: int

class NgramTable:
    def __init__(self, contexts: int) -> None: ...
    def count(self, text: _Tokens, first: int, /) -> None: ...
    def insert(self, ngrams: _Tokens, counts: _Tokens, totals: _Tokens, /) -> None: ...

class Perceptron:
    def __init__(self, inputs: int, units: int, weights: _Floats, /) -> None: ...

class Predictions:
    def __init__(self, contexts: int, prior: Perceptron, /) -> None: ...

class DraftState:
    def __init__(
        self,
        prompt: _Tokens,
        temperature: float,
        seed: int,
        shared: Predictions | None,
        trust: Sequence[float],
    ) -> None: ...
    @property
    def newest(self) -> int: ...
    def text(self) -> _Tokens: ...
    def observe(
        self,
        tokens: Sequence[int],
        parents: Sequence[int],
        top: _Tokens,
        probabilities: _Floats,
        logits: _Floats | None = None,
    ) -> None: ...
    def advance(self, tokens: Sequence[int], /) -> None: ...
    def teach(self, shared: Predictions, share: float, /) -> None: ...
    def evidence(
        self,
        counts: NgramTable,
        predictions: Predictions,
        branch: Sequence[int],
        tokens: Sequence[int],
        limit: int,
        /,
    ) -> _Described: ...

class DraftVocabulary:
    def __init__(self, tokens: _Tokens, target_vocab: int, /) -> None: ...
    def describe(
        self,
        outputs: _Floats,
        confidence_bias: float,
        depth: int,
        requests: _Tokens,
        previous: _Tokens,
        asked: _Tokens,
        pointers: Sequence[tuple[DraftState, _Floats, int]],
        pointer_biases: tuple[float, float],
        /,
    ) -> _Described: ...

def grow(
    counts: NgramTable | None,
    predictions: Predictions | None,
    states: Sequence[DraftState],
    heads: Sequence[tuple[_Forecast | None, int, Perceptron | None]],
    floors: _Floats,
) -> list[list[tuple[int, int, float, int]]]: ...
def mixture_features(
    counts: NgramTable,
    predictions: Predictions,
    state: DraftState,
    branch: Sequence[int],
    forecast: _Forecast,
    /,
) -> _Described: ...
def likeliest(logits: _Floats, /) -> _Described: ...
def gumbel(seed: int, position: int, tokens: _Tokens, /) -> _Floats: ...
def gumbel_argmax(logits: _Floats, temperature: float, seed: int, position: int, /) -> int: ...
