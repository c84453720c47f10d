"""A shard set: its files, and reading them. Arrays stay on disk until a sequence is asked for.

Stored shards outlive releases: only ever add optional fields.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Final, Literal, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from safetensors import SafetensorError, safe_open

from leadout.captures.capture_format import Tapping, TapsSource
from leadout.captures.files import (
    CaptureRecord,
    Count,
    Name,
    Sha256,
    examining,
    hash_file,
    read,
    read_hashed,
    require_folder,
    sha256,
)
from leadout.captures.rows import RowFormat
from leadout.decoding.protocols import Floats
from leadout.errors import CaptureError, OptionError
from leadout.weights.identity import TargetIdentity

SCHEMA: Final = "leadout.shards.v1"
MANIFEST = "MANIFEST.json"
CHECKSUMS = "SHA256SUMS"

ShardPath = Annotated[str, Field(pattern=r"^[a-z_]+/[a-z_]+-[0-9]+\.(safetensors|json)$")]


class _ShardRecord(CaptureRecord):
    schema_name: Literal["leadout.shards.v1"] = Field(default=SCHEMA, alias="schema")


class SequenceItem(CaptureRecord):
    """Where a sequence came from. Its sizes are in the shard's `seq_index`."""

    seq_id: Name
    part: str
    taps_source: TapsSource
    weights_sha256: str
    source_docs: tuple[str, ...]
    prompt_sha256: Sha256
    ledger_sha256: Sha256
    finish_reason: str
    temperature: float
    origin: str = ""
    top20_source: str | None = None
    writer_sha256: Sha256 | None = None
    synthetic: bool = False


class Sidecar(_ShardRecord):
    split: str
    sha256: Sha256
    sequences: tuple[SequenceItem, ...]


class ShardFile(CaptureRecord):
    file: ShardPath
    sidecar: ShardPath
    sha256: Sha256
    sidecar_sha256: Sha256
    n_seq: Count
    n_rows: Count
    n_span: Count


class ShardManifest(Tapping, _ShardRecord):
    created_utc: str
    splits: dict[str, tuple[ShardFile, ...]]
    too_short: Count
    quarantined: dict[Name, str]
    receipts: dict[str, Sha256] = Field(default_factory=dict)
    """The hashes of the copy's and the top-20 tree's receipts, where assembly checked those."""

    def checksums(self, own_sha256: str) -> bytes:
        """The content of SHA256SUMS, as `sha256sum --check` reads it."""
        hashes = {MANIFEST: own_sha256}
        for shards in self.splits.values():
            for shard in shards:
                hashes |= {shard.file: shard.sha256, shard.sidecar: shard.sidecar_sha256}
        return "".join(f"{hashes[name]}  {name}\n" for name in sorted(hashes)).encode()


class _Place(NamedTuple):
    """Where a sequence lies. The numbers are its row of `seq_index`."""

    file: Path
    row_format: RowFormat
    name: str
    temperature: float
    taps_source: TapsSource
    synthetic: bool
    tok_off: int
    length: int
    gen_start: int
    first_row: int
    row_off: int
    n_rows: int
    span_off: int
    n_span: int


@dataclass(frozen=True, eq=False)
class CapturedSequence:
    name: str
    tokens: NDArray[np.int32]
    """[L], prompt included. The last generated token is left out: it has no taps."""
    gen_start: int
    first_row: int
    temperature: float
    taps_source: TapsSource
    top_ids: NDArray[np.int32]
    """[L - gen_start, 20]. Row j describes position gen_start + j."""
    top_logprobs: Floats
    _place: _Place = field(repr=False)
    synthetic: bool = False
    """Leadout made the prompt up, so nothing in it is private."""

    def taps(self) -> Floats:
        """[L - first_row, tap layers, hidden], read afresh. Row i had token first_row + i as input."""
        place = self._place
        with _opened(place.file) as shard:
            rows = shard.get_slice("taps")[place.row_off : place.row_off + place.n_rows]
        return place.row_format.decode(rows)


class _StoredSplit(Sequence[CapturedSequence]):
    def __init__(self, places: Sequence[_Place]) -> None:
        self._places = places

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, index: int) -> CapturedSequence: ...
    @overload
    def __getitem__(self, index: slice) -> "_StoredSplit": ...
    def __getitem__(self, index: int | slice) -> "CapturedSequence | _StoredSplit":
        if isinstance(index, slice):
            return _StoredSplit(self._places[index])
        place = self._places[index]
        span = slice(place.span_off, place.span_off + place.n_span)
        with _opened(place.file) as shard:
            return CapturedSequence(
                name=place.name,
                tokens=shard.get_slice("tokens")[place.tok_off : place.tok_off + place.length],
                gen_start=place.gen_start,
                first_row=place.first_row,
                temperature=place.temperature,
                taps_source=place.taps_source,
                top_ids=shard.get_slice("top_ids")[span],
                top_logprobs=shard.get_slice("top_lp")[span],
                _place=place,
                synthetic=place.synthetic,
            )


class ShardSet:
    """Made by `open_shards` and `assemble`."""

    def __init__(self, path: Path, manifest: ShardManifest) -> None:
        self.path = path
        self.target: TargetIdentity = manifest.target
        self.tap_layers: tuple[int, ...] = manifest.tap_layers
        self.too_short: int = manifest.too_short
        """How many sequences were left out for having fewer than three generated tokens."""
        self.quarantined: Mapping[str, str] = manifest.quarantined
        """The sequences that errors kept out, each with the cause."""
        self._splits = {
            name: _StoredSplit(
                [place for shard in shards for place in _places(path, shard, manifest.row_format)]
            )
            for name, shards in manifest.splits.items()
        }

    @property
    def sizes(self) -> dict[str, int]:
        """How many sequences each split holds."""
        return {name: len(split) for name, split in self._splits.items()}

    def split(self, name: str) -> Sequence[CapturedSequence]:
        """Each lookup reads that sequence's tokens and top-20 rows from disk."""
        if name not in self._splits:
            raise OptionError(f"{self.path} has no split {name!r}, only {', '.join(self._splits)}")
        return self._splits[name]


def open_shards(path: str | Path) -> ShardSet:
    """Check every file against its hash, which reads the whole set once."""
    path = Path(path)
    with examining(f"cannot use the shards {path}"):
        manifest = read_manifest(path)
        for shards in manifest.splits.values():
            for shard in shards:
                if hash_file(path / shard.file) != shard.sha256:
                    raise CaptureError(f"{shard.file} has changed: it does not match its recorded hash")
        return ShardSet(path, manifest)


def read_manifest(root: Path) -> ShardManifest:
    require_folder(root)
    content = read(root / MANIFEST)
    manifest = ShardManifest.parse(content, MANIFEST)
    if read(root / CHECKSUMS) != manifest.checksums(sha256(content)):
        raise CaptureError(f"{MANIFEST} and {CHECKSUMS} disagree")
    if links := manifest.splits.keys() & {entry.name for entry in root.iterdir() if entry.is_symlink()}:
        raise CaptureError(f"{min(links)} is a link")
    return manifest


def read_sidecar(root: Path, shard: ShardFile) -> Sidecar:
    return Sidecar.parse(read_hashed(root / shard.sidecar, shard.sidecar_sha256), shard.sidecar)


def _places(root: Path, shard: ShardFile, row_format: RowFormat) -> list[_Place]:
    sidecar = read_sidecar(root, shard)
    file = (root / shard.file).absolute()
    with _opened(file) as tensors:
        index = tensors.get_tensor("seq_index")
        taps_shape = tensors.get_slice("taps").get_shape()
    if index.shape != (len(sidecar.sequences), 8) or taps_shape != [shard.n_rows, row_format.row_bytes]:
        raise CaptureError(f"{shard.file} does not have the shapes that {MANIFEST} describes")
    return [
        _Place(file, row_format, item.seq_id, item.temperature, item.taps_source, item.synthetic, *numbers)
        for item, numbers in zip(sidecar.sequences, index.tolist(), strict=True)
    ]


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    """Opened for each read: pages of a mapping that stayed open would add up in the trainer's memory."""
    try:
        with safe_open(file, framework="numpy") as shard:
            yield shard
    except (OSError, SafetensorError) as error:
        raise CaptureError(f"cannot read {file}: {error}") from error
