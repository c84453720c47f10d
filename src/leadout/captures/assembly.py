"""From a capture's sealed parts to shards: list, split, verify, pack."""

from collections.abc import Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from leadout.captures import shard_format as fmt
from leadout.captures.capture_format import SequenceReceipt, Series, sealed_parts
from leadout.captures.files import append, examining, sync
from leadout.captures.records import sha256
from leadout.captures.rows import Rows
from leadout.captures.shard_writing import write_shard
from leadout.captures.shards import ShardSet
from leadout.captures.verification import (
    StoredSequence,
    read_part,
    read_sequence,
    read_series,
    read_taps,
    read_transcript,
)
from leadout.errors import CaptureError, OptionError
from leadout.outputs import new_folder, require_vacant
from leadout.progress import OnProgress, Progress, silent

MIN_GENERATED = 3
SHARD_TAP_BYTES = 64 * 2**20
"""A longer sequence gets a shard to itself."""


@dataclass(frozen=True, slots=True)
class _Entry:
    folder: Path
    receipt: SequenceReceipt
    prompt_sha256: str


@dataclass
class _Listing:
    entries: list[_Entry] = field(default_factory=list)
    named_errors: dict[str, str] = field(default_factory=dict)
    too_short: int = 0


def assemble(
    capture: str | Path,
    out: str | Path,
    *,
    quarantine_named_errors: bool = False,
    dev_fraction: float = 0.06,
    on_progress: OnProgress = silent,
) -> ShardSet:
    """Verify the parts that are sealed by now, and write them to the new folder `out`."""
    capture, out = Path(capture), Path(out)
    if not 0 < dev_fraction < 1:
        raise OptionError(f"dev_fraction must be above 0 and below 1, not {dev_fraction}")
    require_vacant(out)
    subject = f"cannot assemble the capture {capture}"
    with examining(subject):
        series = read_series(capture)
        listing = _list(capture)
        _require_usable(listing, quarantine_named_errors)
    dev = dev_prompts({entry.prompt_sha256 for entry in listing.entries}, dev_fraction)
    splits: dict[str, list[fmt.ShardFile]] = {"train": [], "dev": []}
    done, total = 0, len(listing.entries)
    with new_folder(out) as draft, ThreadPoolExecutor(max_workers=1) as syncer:
        syncs = []
        for split, shards in splits.items():
            entries = [entry for entry in listing.entries if (entry.prompt_sha256 in dev) == (split == "dev")]
            for group in _shard_groups(entries):
                shards.append(_pack(draft, split, len(shards), group, series, subject))
                syncs.append(syncer.submit(sync, draft / shards[-1].file))
                done += len(group)
                on_progress(Progress("assemble", done / total, f"{done} of {total} sequences"))
        manifest = fmt.Manifest(
            target=series.target,
            tap_layers=series.tap_layers,
            tap_dtype=series.tap_dtype,
            created_utc=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            splits={split: tuple(shards) for split, shards in splits.items()},
            too_short=listing.too_short,
            quarantined=listing.named_errors,
        )
        append(draft / fmt.MANIFEST, manifest.encode())
        append(draft / fmt.CHECKSUMS, manifest.checksums(sha256(manifest.encode())))
        for shard_sync in syncs:
            shard_sync.result()
        for path in draft.rglob("*"):
            sync(path)
    return ShardSet(out, manifest)


def dev_prompts(prompt_hashes: Set[str], fraction: float) -> set[str]:
    """By hash, so that a prompt keeps its split as the capture grows; but neither split stays empty."""
    ranked = sorted(prompt_hashes)
    count = sum(int(digest, 16) < fraction * 2**256 for digest in ranked)
    return set(ranked[: min(max(count, 1), len(ranked) - 1)])


def _list(capture: Path) -> _Listing:
    listing = _Listing()
    stored: set[str] = set()
    for folder in sealed_parts(capture).values():
        part = read_part(folder)
        listing.named_errors |= part.named_errors
        for name, receipt in part.sequences.items():
            with examining(f"{folder.name}: sequence {name}"):
                if name in stored:
                    raise CaptureError("an earlier part holds it too")
                transcript = read_transcript(folder / name, receipt)
            stored.add(name)
            # A resumed run has stored what an earlier one dropped.
            listing.named_errors.pop(name, None)
            if len(transcript.gen_ids) < MIN_GENERATED:
                listing.too_short += 1
            else:
                listing.entries.append(_Entry(folder / name, receipt, transcript.prompt_sha256))
    return listing


def _require_usable(listing: _Listing, quarantine: bool) -> None:
    errors = listing.named_errors
    dropped = (
        f"{len(errors)} dropped (such as {min(errors)}: {errors[min(errors)]})" if errors else "0 dropped"
    )
    if not listing.entries:
        raise CaptureError(
            f"it has no usable sequence: {dropped}, "
            f"and {listing.too_short} with fewer than {MIN_GENERATED} generated tokens"
        )
    if errors and not quarantine:
        raise CaptureError(f"of its sequences, {dropped}; --quarantine-named-errors uses the others")


def _shard_groups(entries: Sequence[_Entry]) -> Iterator[list[_Entry]]:
    group: list[_Entry] = []
    size = 0
    for entry in entries:
        if group and size + entry.receipt.taps_bytes > SHARD_TAP_BYTES:
            yield group
            group, size = [], 0
        group.append(entry)
        size += entry.receipt.taps_bytes
    if group:
        yield group


def _pack(
    draft: Path, split: str, number: int, group: Sequence[_Entry], series: Series, subject: str
) -> fmt.ShardFile:
    def examining_sequence(folder: Path) -> AbstractContextManager[None]:
        return examining(f"{subject}: {folder.parent.name}: sequence {folder.name}")

    def verified_taps(sequence: StoredSequence) -> Rows:
        with examining_sequence(sequence.folder):
            return read_taps(sequence)

    sequences = []
    for entry in group:
        with examining_sequence(entry.folder):
            sequences.append(read_sequence(entry.folder, entry.receipt, series))
    return write_shard(draft, split, number, sequences, map(verified_taps, sequences))
