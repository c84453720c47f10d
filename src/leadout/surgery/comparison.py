"""What two GGUF models differ in, however each is split or ordered."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from leadout.progress import OnProgress, silent
from leadout.surgery.files import GgufModel, open_model
from leadout.surgery.keys import Value, values_of
from leadout.surgery.spans import hash_all

Change = Literal["only_in_a", "only_in_b", "shape", "type", "data"]


@dataclass(frozen=True)
class KeyChange:
    key: str
    a: Value | None
    b: Value | None


@dataclass(frozen=True)
class TensorChange:
    name: str
    change: Change
    """The first of these that applies."""
    a: str | None
    """Type and shape."""
    b: str | None


@dataclass(frozen=True)
class Difference:
    identical: bool
    metadata: list[KeyChange]
    tensors: list[TensorChange]
    equal_tensors: int


def diff(a: str | Path, b: str | Path, *, on_progress: OnProgress = silent) -> Difference:
    """Compare metadata by type and value, and tensors by type, shape and SHA-256."""
    first, second = open_model(Path(a)), open_model(Path(b))
    pairs = {
        name: (first.tensors.get(name), second.tensors.get(name)) for name in first.tensors | second.tensors
    }
    alike = [span for x, y in pairs.values() if x and y and x.form == y.form for span in (x.data, y.data)]
    digests = hash_all(alike, "hash", on_progress)

    tensors = []
    for name, (x, y) in pairs.items():
        change: Change
        if not x or not y:
            change = "only_in_a" if x else "only_in_b"
        elif x.form != y.form:
            change = "type" if x.shape == y.shape else "shape"
        elif digests[x.data] != digests[y.data]:
            change = "data"
        else:
            continue
        tensors.append(TensorChange(name, change, x.form if x else None, y.form if y else None))
    metadata = changed_keys(first, second)
    return Difference(not (metadata or tensors), metadata, tensors, len(pairs) - len(tensors))


def changed_keys(a: GgufModel, b: GgufModel) -> list[KeyChange]:
    """Compares stored bytes, so that a changed type counts and a NaN equals itself."""
    packed_a, packed_b = a.parts[0].packed_keys(), b.parts[0].packed_keys()
    values_a, values_b = values_of(a.parts[0]), values_of(b.parts[0])
    return [
        KeyChange(key, values_a.get(key), values_b.get(key))
        for key in packed_a | packed_b
        if packed_a.get(key) != packed_b.get(key) and not key.startswith("split.")
    ]
