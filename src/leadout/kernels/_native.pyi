import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Tokens = NDArray[np.int32]
_Weights = Sequence[float]
_Segments = Sequence[tuple[CacheTable, int, Sequence[int]]]

BLOCK_POSITIONS: int

class DType(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    q8_0 = 3
    q4_0 = 4
    q4_1 = 5
    q5_0 = 6
    q5_1 = 7
    q4_k = 8
    q5_k = 9
    q6_k = 10
    q2_k = 11
    q3_k = 12
    iq4_nl = 13
    iq4_xs = 14
    mxfp4 = 15

class PackingReport:
    read_error: int
    finite: bool
    has_blanks: bool
    in_range: bool

class Matrix:
    def __init__(self, tiles: NDArray[np.uint8], dtype: DType, rows: int, columns: int) -> None: ...
    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...

class CpuBackend:
    def __init__(self, kernel_set: str, threads: int, /) -> None: ...
    @property
    def kernel_set(self) -> str: ...
    @property
    def threads(self) -> int: ...
    @property
    def barriers(self) -> int: ...
    @property
    def tasks(self) -> int: ...
    def pack(
        self,
        tiles: NDArray[np.uint8],
        dtype: DType,
        rows: int,
        columns: int,
        source: NDArray[np.uint8] | Sequence[tuple[int, int]],
        stored_dtype: DType,
        interleaved_head_dim: int = 0,
    ) -> PackingReport: ...
    def rms_norm(self, x: _Floats, norm: _Floats, epsilon: float, /) -> _Floats: ...
    def multiply(
        self, matrix: Matrix, x: _Floats, norm: _Floats | None = None, epsilon: float = 0.0, cap: float = 0.0
    ) -> _Floats: ...
    def read_rows(self, matrix: Matrix, rows: Sequence[int], /) -> _Floats: ...

class Activation(enum.Enum):
    silu = 0
    gelu = 1
    clamped_silu = 2

class Linear:
    def __init__(self, matrix: Matrix, bias: _Weights) -> None: ...

class Shape:
    def __init__(
        self,
        hidden: int,
        epsilon: float,
        activation: Activation,
        residual_scale: float,
        query_growth: float,
        query_period: int,
    ) -> None: ...

class Rope:
    def __init__(self, frequencies: _Weights, gain: float, short_frequencies: _Weights) -> None: ...

class SelfAttention:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        window: int,
        scale: float,
        rope: Rope,
        q: Linear,
        gated: bool,
        k: Linear | None,
        v: Linear | None,
        kv_source: int,
        q_norm: _Weights,
        k_norm: _Weights,
        v_norm: _Weights,
        sinks: _Weights,
    ) -> None: ...

class DeltaNet:
    def __init__(
        self,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        tiled: bool,
        qkv: Linear,
        z: Linear,
        a: Linear,
        b: Linear,
        conv: _Weights,
        decay: _Weights,
        dt_bias: _Weights,
        norm: _Weights,
    ) -> None: ...

class ShortConv:
    def __init__(self, projection: Linear, conv: _Weights) -> None: ...

class Mlp:
    def __init__(self, gate: Linear, up: Linear, down: Linear) -> None: ...

class Experts:
    def __init__(
        self,
        router: Linear,
        stacked: Mlp,
        used: int,
        renormalise: bool,
        router_norm: _Weights,
        norm: _Weights,
        scales: _Weights,
        output_norm: _Weights,
        shared_output_norm: _Weights,
        shared_gate: Linear | None,
    ) -> None: ...

class LayerInput:
    def __init__(self, gate: Linear, projection: Linear, norm: _Weights) -> None: ...

class Layer:
    def __init__(
        self,
        mixer_norm: _Weights,
        mixer: SelfAttention | DeltaNet | ShortConv,
        mixer_output: Linear,
        mlp_norm: _Weights,
        mlp: Mlp | None,
        experts: Experts | None,
        mixer_output_norm: _Weights,
        feed_forward_output_norm: _Weights,
        input: LayerInput | None,
        output_scale: float,
    ) -> None: ...

class CacheLayout:
    block_values: tuple[int, int]
    window: int
    state_floats: int
    journal_floats: int

class CacheTable:
    def __init__(self, decoder: Decoder, short_text: bool, /) -> None: ...
    @property
    def unsettled(self) -> int: ...
    def append(self, kind: int, block: NDArray[np.uint16]) -> None: ...
    def truncate(self, blocks: int, /) -> None: ...
    def release(self, blocks: int, /) -> None: ...
    def set_state(self, state: _Floats) -> None: ...
    def set_journal(self, journal: _Floats) -> None: ...

class DraftCell:
    def __init__(
        self,
        mean: _Weights,
        scale: _Weights,
        fc: Linear,
        embedding: Linear,
        layers: Sequence[Mlp],
        head: Linear,
        carry: Linear,
        epsilon: float,
    ) -> None: ...
    def start(self, processor: CpuBackend, taps: Sequence[_Floats], /) -> _Floats: ...
    def step(
        self, processor: CpuBackend, states: _Floats, parents: Sequence[int], embeddings: _Floats, /
    ) -> tuple[_Floats, _Floats]: ...

class Decoder:
    def __init__(self, processor: CpuBackend, shape: Shape, layers: Sequence[Layer], /) -> None: ...
    @property
    def layout(self) -> CacheLayout: ...
    def forward(
        self,
        x: _Floats,
        segments: _Segments,
        tap_layers: Sequence[int],
        bidirectional: bool = False,
        layer_inputs: _Floats | None = None,
    ) -> _Floats: ...
    def write_kv(self, x: _Floats, segments: _Segments, /) -> None: ...
    def commit(self, table: CacheTable, cached: int, rows: Sequence[int], /) -> None: ...
    def settle(self, table: CacheTable, rows: int, /) -> None: ...

def usable_kernel_sets() -> list[str]: ...
def top(x: _Floats, k: int, /) -> _Tokens: ...
def log_sum_exp(x: _Floats, /) -> float: ...
