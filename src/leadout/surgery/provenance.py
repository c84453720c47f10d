"""The record of its grafts that a file carries in its metadata."""

import json
from collections.abc import Mapping, Sequence
from typing import Literal

from gguf import Keys

from leadout.errors import ModelError
from leadout.surgery.files import GgufModel
from leadout.weights.settings import Settings

KEY = "leadout.grafts"
"""A list of JSON texts, the oldest first."""


class _Record(Settings):
    format: Literal["leadout.graft.v1"]
    host: str
    donor: str
    donor_name: str
    replaced: dict[str, str]
    added: dict[str, str]
    keys: list[str]


def records_of(model: GgufModel) -> list[str]:
    records = model.metadata.get(KEY, [])
    if not (isinstance(records, list) and all(isinstance(record, str) for record in records)):
        raise ModelError(f"{model.path}: {KEY} is not a list of texts")
    return records


def new_record(host: GgufModel, donor: GgufModel, digests: Mapping[str, str], keys: Sequence[str]) -> str:
    """No clock and no folders: the same graft gives the same bytes, and tells nothing of this machine."""
    record = _Record(
        format="leadout.graft.v1",
        host=host.path.name,
        donor=donor.path.name,
        donor_name=str(donor.metadata.get(Keys.General.NAME, "")),
        replaced={name: digest for name, digest in digests.items() if name in host.tensors},
        added={name: digest for name, digest in digests.items() if name not in host.tensors},
        keys=list(keys),
    )
    return json.dumps(record.model_dump())


def summary(text: str) -> str:
    try:
        record = _Record.model_validate(json.loads(text))
    except (ValueError, RecursionError):
        return "a record in an unknown format"
    counts = f"{len(record.replaced)} tensors replaced and {len(record.added)} added"
    return f"{counts}, from {record.donor:.100} into {record.host:.100}"
