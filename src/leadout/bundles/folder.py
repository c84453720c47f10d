"""Writing a bundle's folder, and reading back exactly the bytes that its manifest vouches for."""

import hashlib
import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from types import MappingProxyType

from pydantic import ValidationError

from leadout.bundles.manifest import (
    FORMAT,
    MANIFEST_NAME,
    UNLISTED_NAMES,
    Artifact,
    Manifest,
    first_fault,
    parse_manifest,
)
from leadout.errors import BundleError
from leadout.outputs import new_folder
from leadout.weights.identity import Fit, TargetIdentity

MAX_MANIFEST_BYTES = 2**20
MAX_BUNDLE_BYTES = 16 * 2**30


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest
    files: Mapping[str, bytes] = field(repr=False)
    """The very bytes that were hashed. Load these, and do not open the folder again."""

    @property
    def target(self) -> TargetIdentity:
        return self.manifest.target

    def require_fit(self, fit: Fit) -> None:
        if differences := self.target.fit.differences(fit):
            raise BundleError(
                f"the drafter {self.path} does not fit this model: "
                f"it was made for {self.target.source}, with {'; '.join(differences)}"
            )


def write_bundle(
    path: str | Path,
    files: Mapping[str, bytes],
    target: TargetIdentity,
    metadata: Mapping[str, str] = MappingProxyType({}),
) -> None:
    """Create the folder `path`, whole or not at all."""
    path = Path(path)
    hashes = {name: hashlib.sha256(files[name]).hexdigest() for name in sorted(files)}
    listing = "".join(f"{digest}  {name}\n" for name, digest in hashes.items())
    try:
        manifest = Manifest(
            format=FORMAT,
            bundle_id=hashlib.sha256(listing.encode()).hexdigest()[:16],
            version="1",
            target=target,
            artifacts=tuple(Artifact(path=name, hash=digest) for name, digest in hashes.items()),
            created_at=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            metadata=dict(metadata),
        ).encode()
    except ValidationError as error:
        raise BundleError(f"cannot make the bundle {path}: {first_fault(error)}") from error
    if fault := _size_fault(len(manifest), sum(map(len, files.values()))):
        raise BundleError(f"cannot make the bundle {path}: {fault}")
    with new_folder(path) as draft:
        for name, content in {**files, MANIFEST_NAME: manifest}.items():
            (draft / name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (draft / name).open("xb") as file:
                os.fchmod(file.fileno(), 0o600)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())


def read_bundle(path: str | Path) -> Bundle:
    """Check the folder against its manifest and load it. This does not check a signature."""
    path = Path(path)
    try:
        return _read(path)
    except BundleError as error:
        raise BundleError(f"cannot use the bundle {path}: {error}") from error
    except OSError as error:
        raise BundleError(f"cannot read the bundle {path}: {error.strerror or error}") from error


def _read(path: Path) -> Bundle:
    if not path.is_dir():
        found = "it is a file" if path.exists() else "there is no such folder"
        raise BundleError(f"{found}; a bundle is a folder that `learn`, `train` or `import` wrote")
    # Looked for first, so that a wrong folder is refused without walking it.
    if MANIFEST_NAME not in (entry.name for entry in path.iterdir()):
        inner = path / "drafter"
        hint = f"; did you mean {inner}?" if (inner / MANIFEST_NAME).is_file() else ""
        raise BundleError(f"it has no {MANIFEST_NAME}{hint}")
    sizes = dict(_file_sizes(path, ""))
    if fault := _size_fault(sizes.pop(MANIFEST_NAME, 0), sum(sizes.values())):
        raise BundleError(fault)
    manifest = parse_manifest((path / MANIFEST_NAME).read_bytes())
    listed = {artifact.path: artifact.hash for artifact in manifest.artifacts}
    if missing := listed.keys() - sizes.keys():
        raise BundleError(f"{min(missing)} is missing")
    if unlisted := sizes.keys() - listed.keys() - UNLISTED_NAMES:
        raise BundleError(f"{min(unlisted)} is not listed in its manifest")
    files = {name: (path / name).read_bytes() for name in listed}
    for name, content in files.items():
        if hashlib.sha256(content).hexdigest() != listed[name]:
            raise BundleError(f"{name} has changed: it does not match the hash in the manifest")
    return Bundle(path, manifest, MappingProxyType(files))


def _file_sizes(folder: Path, prefix: str) -> Iterator[tuple[str, int]]:
    for entry in folder.iterdir():
        name, status = prefix + entry.name, entry.lstat()
        if stat.S_ISDIR(status.st_mode):
            yield from _file_sizes(entry, f"{name}/")
        elif stat.S_ISREG(status.st_mode):
            yield name, status.st_size
        else:
            raise BundleError(f"{name} is a link or a special file")


def _size_fault(manifest_bytes: int, file_bytes: int) -> str | None:
    if manifest_bytes > MAX_MANIFEST_BYTES:
        return f"its manifest is larger than the limit of {MAX_MANIFEST_BYTES >> 20} MiB"
    if file_bytes > MAX_BUNDLE_BYTES:
        return f"its files are larger than the limit of {MAX_BUNDLE_BYTES >> 30} GiB"
    return None
