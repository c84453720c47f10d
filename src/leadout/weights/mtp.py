"""The weights of a model's own multi-token-prediction head, as a model of one layer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
from numpy.typing import NDArray

from leadout.errors import ModelError
from leadout.weights.architecture import Architecture, Mixer
from leadout.weights.arrangement import MTP, arrange
from leadout.weights.buffers import WeightBuffer
from leadout.weights.checkpoint import Checkpoint
from leadout.weights.stored import StoredTensor, StoredTensors

_PROJECTION = f"{MTP}fc.weight"
_EMBEDDING_NORM, _HIDDEN_NORM = f"{MTP}pre_fc_norm_embedding.weight", f"{MTP}pre_fc_norm_hidden.weight"
_IN_GGUF = f"{MTP}layers.0.nextn."
# GGUF's other tensors there repeat the model's embedding and head.
_NAMES = {
    f"{MTP}norm.weight": "norm.weight",
    f"{_IN_GGUF}shared_head_norm.weight": "norm.weight",
    f"{_IN_GGUF}eh_proj.weight": _PROJECTION,
    f"{_IN_GGUF}enorm.weight": _EMBEDDING_NORM,
    f"{_IN_GGUF}hnorm.weight": _HIDDEN_NORM,
}


def has_mtp_head(checkpoint: Checkpoint) -> bool:
    return any(name.startswith(MTP) for name in checkpoint.tensors)


@dataclass(frozen=True, eq=False)
class MtpWeights:
    """Its layer reads projection([norm(a token's embedding), norm(the hidden state that chose it)])."""

    architecture: Architecture
    tensors: StoredTensors
    """The layer's, and the `norm.weight` that follows it."""
    projection: WeightBuffer
    embedding_norm: NDArray[np.float32]
    hidden_norm: NDArray[np.float32]

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        model, source = checkpoint.native_architecture(), f"the prediction head of {checkpoint.source}"
        layer = replace(
            model,
            layers=1,
            mixers=(Mixer.ATTENTION,),
            mlps=model.mlps[-1:],
            windows=(0,),
            expert_layers=(0,) if model.expert_layers else (),
        )
        # Under a folder's names, which Ollama's files keep, the head's norms are stored less one.
        offset = int(_PROJECTION in checkpoint.tensors)
        missing = offset if checkpoint.gguf_path else 0
        tensors = StoredTensors(arrange(source, layer, _as_a_model(checkpoint), norm_offset=missing))

        def read(name: str, *shape: int) -> WeightBuffer:
            if name not in tensors or (tensor := tensors[name]).shape != shape:
                raise ModelError(f"{source} has no {name} of shape {shape}")
            return tensor

        # These two are not named as the others, which have it back already.
        norms = (read(name, model.hidden).to_float32() + offset for name in (_EMBEDDING_NORM, _HIDDEN_NORM))
        return cls(layer, tensors, read(_PROJECTION, model.hidden, 2 * model.hidden), *norms)


def _as_a_model(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    stored = cast(Mapping[str, StoredTensor], checkpoint.tensors.unread)
    own = {name: stored[name] for name in ("embed_tokens.weight", "norm.weight")}
    for name, tensor in stored.items():
        if name.startswith(f"{MTP}layers.") and not name.startswith(_IN_GGUF):
            own[name.removeprefix(MTP)] = tensor
        elif name.startswith(MTP):
            own[_NAMES.get(name, name)] = tensor
    return own
