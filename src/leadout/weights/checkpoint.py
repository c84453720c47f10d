"""Opens a model from a hub id, a safetensors folder or a GGUF file, without reading its weights."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from leadout.errors import ModelError
from leadout.weights.architecture import Architecture
from leadout.weights.folder import read_folder
from leadout.weights.gguf_model import read_gguf
from leadout.weights.hub import hub_folder
from leadout.weights.identity import Fit, TargetIdentity
from leadout.weights.inventory import check_inventory
from leadout.weights.stored import StoredTensors
from leadout.weights.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class Checkpoint:
    source: str
    """The hub id or absolute path."""
    architecture: Architecture
    tokenizer: Tokenizer
    tensors: StoredTensors
    """By Hugging Face's names without `model.`. `lm_head.weight` is absent when it is tied."""
    gguf_path: Path | None

    @cached_property
    def fit(self) -> Fit:
        return Fit(
            family=self.architecture.family,
            layers=self.architecture.layers,
            hidden=self.architecture.hidden,
            vocab=self.architecture.vocab,
            tokenizer_sha256=self.tokenizer.sha256,
        )

    @cached_property
    def identity(self) -> TargetIdentity:
        """Reads every weight the first time."""
        return TargetIdentity(source=self.source, weights_sha256=self.tensors.sha256(), fit=self.fit)


def open_checkpoint(model: str | Path) -> Checkpoint:
    """A path that exists wins over a hub id. Whatever the native engine cannot run is refused here."""
    try:
        source, path = _locate(model)
        gguf_path = None if path.is_dir() else path
        architecture, tokenizer, tensors = read_gguf(path) if gguf_path else read_folder(path)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or model}: {error.strerror or error}") from error
    check_inventory(source, architecture, tensors)
    return Checkpoint(source, architecture, tokenizer, StoredTensors(tensors), gguf_path)


def _locate(model: str | Path) -> tuple[str, Path]:
    if model == "":
        raise ModelError("no model was named; give a hub id, a folder or a GGUF file")
    # Links stay unresolved: the parts of a cached GGUF model are neighbours only by their links' names.
    path = Path(model).absolute()
    if path.is_dir() or path.is_file():
        return str(path), path
    if isinstance(model, Path) or model.startswith(("/", ".", "~")) or model.endswith(".gguf"):
        raise ModelError(f"there is no file or folder at {model}")
    return model, hub_folder(model)
