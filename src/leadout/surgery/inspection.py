"""What a GGUF model holds."""

import math
from dataclasses import dataclass
from pathlib import Path

from leadout.progress import OnProgress, silent
from leadout.surgery import provenance
from leadout.surgery.files import open_model
from leadout.surgery.keys import Value, values_of
from leadout.surgery.selection import EVERYTHING, Category, Selection, category_of
from leadout.surgery.spans import hash_all


@dataclass(frozen=True)
class ListedTensor:
    name: str
    category: Category
    type: str
    shape: tuple[int, ...]
    """In GGUF's order, the fastest dimension first."""
    size: int
    file: Path
    offset: int
    """From the start of its file."""
    sha256: str | None


@dataclass(frozen=True)
class Inspection:
    files: list[Path]
    version: int
    alignment: int
    architecture: str
    parameters: int
    metadata: dict[str, Value]
    grafts: list[str]
    """A JSON text for each graft that made this file."""
    tensors: list[ListedTensor]


def inspect(
    file: str | Path,
    selection: Selection = EVERYTHING,
    *,
    hashes: bool = False,
    on_progress: OnProgress = silent,
) -> Inspection:
    """Check a model's headers and list their content. Tensor data is read only for `hashes`."""
    model = open_model(Path(file))
    first = model.parts[0]
    tensors = [model.tensors[name] for name in selection.choose(model.tensors, str(file))]
    digests = hash_all([tensor.data for tensor in tensors], "hash", on_progress) if hashes else {}
    return Inspection(
        files=[part.table.path for part in model.parts],
        version=first.table.version,
        alignment=first.table.alignment,
        architecture=model.architecture,
        parameters=sum(math.prod(tensor.shape) for tensor in model.tensors.values()),
        metadata=values_of(first),
        grafts=provenance.records_of(model),
        tensors=[
            ListedTensor(
                name=tensor.name,
                category=category_of(tensor.name),
                type=tensor.type.name,
                shape=tensor.shape,
                size=tensor.data.size,
                file=tensor.data.path,
                offset=tensor.data.start,
                sha256=digests.get(tensor.data),
            )
            for tensor in tensors
        ],
    )
