"""Builds a native model from named tensors: its embedding, its layers and its head."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from leadout.kernels import _native
from leadout.kernels._native import CpuBackend, Decoder, Linear, Matrix
from leadout.weights.architecture import Architecture, Feature, Mixer
from leadout.weights.buffers import DType, WeightBuffer
from leadout.weights.stored import Tensor

Floats = NDArray[np.float32]
Pack = Callable[[WeightBuffer], Matrix]
_Weights = TypeVar("_Weights", bound=WeightBuffer | Tensor)
"""A `Packer` also takes tensors that are still in their files."""
_Pack = Callable[[_Weights | WeightBuffer], Matrix]


class Embedding:
    def __init__(
        self,
        processor: CpuBackend,
        model: Architecture,
        tensors: Mapping[str, _Weights],
        pack: _Pack[_Weights],
    ) -> None:
        self._processor, self._model = processor, model
        if model.layer_input:
            self._own_table = pack(tensors["embed_tokens_per_layer.weight"])
            self._projection = pack(tensors["per_layer_model_projection.weight"])
            self._norm = tensors["per_layer_projection_norm.weight"].read().to_float32()
        self.table = pack(tensors["embed_tokens.weight"])

    def look_up(self, tokens: Sequence[int]) -> tuple[Floats, Floats | None]:
        """What enters the first layer, and each layer's own input if it takes one."""
        processor, model = self._processor, self._model
        stream = processor.read_rows(self.table, tokens)
        stream *= model.embedding_scale
        if not model.layer_input:
            return stream, None
        projected = processor.multiply(self._projection, stream).reshape(-1, model.layer_input)
        projected *= model.hidden**-0.5
        inputs = processor.read_rows(self._own_table, tokens)
        inputs *= model.layer_input**0.5
        inputs += processor.rms_norm(projected, self._norm, model.norm_eps).reshape(inputs.shape)
        inputs *= 0.5**0.5
        return stream, inputs


@dataclass(frozen=True, eq=False)
class Head:
    matrix: Matrix
    norm: Floats
    epsilon: float
    cap: float

    @classmethod
    def of(cls, model: Architecture, tensors: Mapping[str, WeightBuffer | Tensor], matrix: Matrix) -> Self:
        norm = tensors["norm.weight"].read().to_float32() / np.float32(model.logit_divisor)
        return cls(matrix, norm, model.norm_eps, model.logit_cap)

    def logits(self, processor: CpuBackend, stream: Floats) -> Floats:
        return processor.multiply(self.matrix, stream, self.norm, self.epsilon, self.cap)


def build_decoder(
    processor: CpuBackend,
    model: Architecture,
    tensors: Mapping[str, _Weights],
    pack: _Pack[_Weights],
    *,
    pack_router: _Pack[_Weights] | None = None,
    layers: range | None = None,
) -> Decoder:
    """If `pack` rounds the weights, `pack_router` must not: a rounded router chooses other experts."""
    shape = _native.Shape(
        hidden=model.hidden,
        epsilon=model.norm_eps,
        activation=_native.Activation[model.activation],
        residual_scale=model.residual_scale,
        query_growth=model.query_growth,
        query_period=model.query_period,
    )
    builders = (
        _LayerBuilder(model, n, tensors, pack, pack_router or pack) for n in layers or range(model.layers)
    )
    return Decoder(processor, shape, [builder.layer() for builder in builders])


@dataclass(frozen=True)
class _LayerBuilder(Generic[_Weights]):
    """A layer has each of the optional parts whose tensors are there."""

    model: Architecture
    index: int
    tensors: Mapping[str, _Weights]
    pack: _Pack[_Weights]
    pack_router: _Pack[_Weights]

    def layer(self) -> _native.Layer:
        mixer: _native.SelfAttention | _native.DeltaNet | _native.ShortConv
        match self.model.mixers[self.index]:
            case Mixer.ATTENTION:
                mixer, output = self._attention(), "self_attn.o_proj"
            case Mixer.DELTA_NET:
                mixer, output = self._delta_net(), "linear_attn.out_proj"
            case Mixer.SHORT_CONV:
                mixer, output = self._short_conv(), "conv.out_proj"
        return _native.Layer(
            mixer_norm=self._vector("input_layernorm.weight"),
            mixer=mixer,
            mixer_output=self._linear(output),
            mixer_output_norm=self._vector("mixer_output_norm.weight"),
            mlp_norm=self._vector("post_attention_layernorm.weight"),
            mlp=self._mlp("mlp") if self.model.mlps[self.index] else None,
            experts=self._experts() if self.index in self.model.expert_layers else None,
            feed_forward_output_norm=self._vector("feed_forward_output_norm.weight"),
            input=self._input() if self.model.layer_input else None,
            output_scale=(self._vector("layer_scalar") or [1.0])[0],
        )

    def _attention(self) -> _native.SelfAttention:
        model, own = self.model, self.model.attention(self.index)
        return _native.SelfAttention(
            heads=model.heads,
            kv_heads=own.kv_heads,
            head_dim=own.head_dim,
            window=model.windows[self.index],
            scale=model.attention_scale or float(1 / np.sqrt(np.float32(own.head_dim))),
            rope=_native.Rope(own.rope_frequencies, own.rope_gain, model.short_rope_frequencies),
            q=self._linear("self_attn.q_proj"),
            gated=Feature.GATED_ATTENTION in model.features,
            k=self._linear("self_attn.k_proj") if own.kv_source is None else None,
            v=self._linear("self_attn.v_proj") if own.has_values else None,
            kv_source=-1 if own.kv_source is None else own.kv_source,
            q_norm=self._vector("self_attn.q_norm.weight"),
            k_norm=self._vector("self_attn.k_norm.weight"),
            v_norm=[1.0] * own.head_dim if Feature.VALUE_NORM in model.features else [],
            sinks=self._vector("self_attn.sinks"),
        )

    def _delta_net(self) -> _native.DeltaNet:
        return _native.DeltaNet(
            key_heads=self.model.key_heads,
            value_heads=self.model.value_heads,
            key_dim=self.model.key_dim,
            value_dim=self.model.value_dim,
            tiled=Feature.TILED_VALUE_HEADS in self.model.features,
            a=self._linear("linear_attn.in_proj_a"),
            b=self._linear("linear_attn.in_proj_b"),
            qkv=self._linear("linear_attn.in_proj_qkv"),
            z=self._linear("linear_attn.in_proj_z"),
            conv=self._vector("linear_attn.conv1d.weight", transposed=True),
            decay=self._vector("linear_attn.decay"),
            dt_bias=self._vector("linear_attn.dt_bias"),
            norm=self._vector("linear_attn.norm.weight"),
        )

    def _short_conv(self) -> _native.ShortConv:
        return _native.ShortConv(
            self._linear("conv.in_proj"), self._vector("conv.conv.weight", transposed=True)
        )

    def _mlp(self, name: str) -> _native.Mlp:
        return _native.Mlp(*(self._linear(f"{name}.{part}_proj") for part in ("gate", "up", "down")))

    def _experts(self) -> _native.Experts:
        usual_norm, model = self._vector("post_attention_layernorm.weight"), self.model
        gated = self._name("shared_expert_gate.weight") in self.tensors
        return _native.Experts(
            router=self._router("router"),
            stacked=self._mlp("experts"),
            used=model.experts_used,
            renormalise=Feature.SOFTMAX_OVER_ALL not in model.features,
            router_norm=[gain * model.hidden**-0.5 for gain in self._vector("router.scale")] or usual_norm,
            norm=self._vector("experts.norm.weight") or usual_norm,
            scales=self._vector("router.per_expert_scale"),
            output_norm=self._vector("experts.output_norm.weight"),
            shared_output_norm=self._vector("mlp.output_norm.weight"),
            shared_gate=self._router("shared_expert_gate") if gated else None,
        )

    def _input(self) -> _native.LayerInput:
        return _native.LayerInput(
            gate=self._linear("per_layer_input_gate"),
            projection=self._linear("per_layer_projection"),
            norm=self._vector("post_per_layer_input_norm.weight"),
        )

    def _router(self, name: str) -> Linear:
        """In floats, so that its input is not rounded either."""
        weights = self.tensors[self._name(f"{name}.weight")]
        matrix = self.pack_router(
            weights if weights.dtype.block_values == 1 else weights.read().converted(DType.F32)
        )
        return Linear(matrix, self._vector(f"{name}.bias"))

    def _linear(self, name: str) -> Linear:
        return Linear(self.pack(self.tensors[self._name(f"{name}.weight")]), self._vector(f"{name}.bias"))

    def _vector(self, name: str, *, transposed: bool = False) -> list[float]:
        if self._name(name) not in self.tensors:
            return []
        return list(
            self.tensors[self._name(name)].read().to_float32().ravel("F" if transposed else "C").tolist()
        )

    def _name(self, name: str) -> str:
        return f"layers.{self.index}.{name}"
