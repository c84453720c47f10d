"""The manifest's schema, and parsing it from bytes that nobody has vouched for."""

import json
import re
from collections import Counter
from typing import Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic.alias_generators import to_camel

from leadout.errors import BundleError
from leadout.weights.identity import TargetIdentity

FORMAT: Final = "leadout.bundle.v1"
MANIFEST_NAME = "manifest.json"
UNLISTED_NAMES = frozenset({MANIFEST_NAME, "model.sig"})
"""The manifest cannot hash itself, nor a detached OpenSSF signature that covers it."""

_PATH_PART = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,119}")


def path_fault(path: str) -> str | None:
    """Why `path` cannot name a file of a bundle, if it cannot."""
    if path.lower() in UNLISTED_NAMES:
        return f"the file name {path!r} is reserved"
    if not all(_PATH_PART.fullmatch(part) for part in path.split("/")):
        return f"{path!r} is not a plain path inside the bundle"
    return None


class _Record(BaseModel):
    # Unknown fields are kept: a signature covers them, and later releases may add some.
    model_config = ConfigDict(
        frozen=True, strict=True, extra="allow", alias_generator=to_camel, populate_by_name=True
    )


class Artifact(_Record):
    path: str
    hash: str = Field(pattern="^[0-9a-f]{64}$")
    hash_algorithm: Literal["sha256"] = "sha256"

    @field_validator("path")
    @classmethod
    def _stays_inside(cls, path: str) -> str:
        if fault := path_fault(path):
            raise ValueError(fault)
        return path


class Manifest(_Record):
    format: Literal["leadout.bundle.v1"]
    bundle_id: str = Field(min_length=1)
    version: str
    """The publisher's label. `sequence` orders bundles."""
    target: TargetIdentity
    artifacts: tuple[Artifact, ...]
    created_at: str | None = None
    metadata: dict[str, str] = {}
    sequence: int | None = Field(default=None, ge=0, le=2**53)
    expires_at: str | None = None
    signer_id: str | None = None
    signature: str | None = None

    @field_validator("artifacts")
    @classmethod
    def _listed_once(cls, artifacts: tuple[Artifact, ...]) -> tuple[Artifact, ...]:
        # Names that differ only in case are one file on some file systems.
        for path, count in Counter(artifact.path.lower() for artifact in artifacts).items():
            if count > 1:
                raise ValueError(f"{path} is listed twice")
        return artifacts

    def encode(self) -> bytes:
        return self.model_dump_json(by_alias=True, exclude_none=True, indent=2).encode() + b"\n"


def parse_manifest(content: bytes) -> Manifest:
    try:
        document = json.loads(content, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{MANIFEST_NAME} is not valid JSON: {error}") from error
    found = document.get("format") if isinstance(document, dict) else None
    if found != FORMAT:
        raise BundleError(f"its format is {found!r}, and this release of Leadout reads {FORMAT!r}")
    try:
        return Manifest.model_validate_json(content)
    except ValidationError as error:
        raise BundleError(f"{MANIFEST_NAME} is invalid: {first_fault(error)}") from error


def first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    return f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].removeprefix('Value error, ')}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers disagree on which of two equal keys wins, so a signer and a reader could too."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is repeated")
    return dict(pairs)
