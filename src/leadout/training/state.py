"""The file from which an interrupted training run goes on."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from leadout.drafters.dspark_weights import DSparkConfig
from leadout.errors import TrainingError
from leadout.outputs import replace_file, writing
from leadout.training.curve import CurvePoint

Tensors = dict[str, Tensor]


class Ledger(BaseModel):
    """Everything about a run that is not a tensor."""

    model_config = ConfigDict(extra="forbid")

    fingerprint: str
    """Of the data, the seed and the starting drafter."""
    config: DSparkConfig
    batch_anchors: int
    seconds: float = 0.0
    steps: int = 0
    turn: int = 0
    """How many spans were dealt."""
    skipped: set[str] = set()
    losses: list[float] = []
    """Since the last point of the curve."""
    dev_spans: int = 0
    curve: list[CurvePoint] = []


def save_state(path: Path, ledger: Ledger, groups: Mapping[str, Tensors]) -> None:
    tensors = {
        f"{group}/{name}": tensor.detach().contiguous()
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, safetensors.torch.save(tensors, {"ledger": ledger.model_dump_json()}))


def load_state(path: Path, fingerprint: str) -> tuple[Ledger, dict[str, Tensors]]:
    groups: dict[str, Tensors] = {}
    try:
        with safe_open(path, "pt") as file:
            ledger = Ledger.model_validate_json((file.metadata() or {}).get("ledger", ""))
            for key in file.keys():  # noqa: SIM118
                group, _, name = key.partition("/")
                groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
    except (OSError, SafetensorError, ValidationError) as error:
        raise damaged(path) from error
    if ledger.fingerprint != fingerprint:
        raise TrainingError(
            f"{path} belongs to a run with other shards, another seed or another starting drafter; "
            "remove it to train afresh"
        )
    return ledger, groups


def damaged(path: Path) -> TrainingError:
    return TrainingError(f"{path} is not a readable training state; remove it to train afresh")
