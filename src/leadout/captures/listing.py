"""What a capture offers to assembly: a few numbers for each sequence, and a way to load it."""

from collections.abc import Callable, Container, Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from leadout.captures.capture_format import Series, Tapping, count_unsealed, sealed_parts
from leadout.captures.files import examining
from leadout.captures.rows import Arrays, Rows
from leadout.captures.shards import SequenceItem
from leadout.captures.verification import (
    StoredSequence,
    holding_parts,
    read_part,
    read_sequence,
    read_taps,
    read_transcript,
)
from leadout.errors import CaptureError
from leadout.prompts.related import Groups

MIN_GENERATED = 3


@dataclass(frozen=True)
class VerifiedSequence:
    """As a shard keeps it, whatever its source."""

    item: SequenceItem
    tokens: NDArray[np.int32]
    gen_start: int
    first_row: int
    top20: Arrays
    read_taps: Callable[[], Rows]


def load_stored(load: Callable[[], StoredSequence]) -> VerifiedSequence:
    """The last token has no taps, so it and its top-20 row go."""
    stored = load()
    header, transcript = stored.header, stored.transcript
    item = SequenceItem(
        seq_id=header.seq,
        part=stored.folder.parent.name,
        taps_source=header.taps_source,
        weights_sha256=header.target.weights_sha256,
        source_docs=transcript.source_docs,
        prompt_sha256=transcript.prompt_sha256,
        ledger_sha256=stored.receipt.ledger_sha256,
        finish_reason=transcript.finish_reason,
        temperature=transcript.temperature,
        origin=transcript.origin,
        top20_source=stored.top20_source,
        writer_sha256=stored.writer_sha256,
        synthetic=transcript.synthetic,
    )
    return VerifiedSequence(
        item,
        np.array(transcript.prompt_ids + transcript.gen_ids[:-1], np.int32),
        len(transcript.prompt_ids),
        header.first_row,
        {name: array[:-1] for name, array in stored.top20.items()},
        partial(read_taps, stored),
    )


@dataclass(frozen=True, slots=True)
class ListedSequence:
    label: str
    """Names the sequence in a refusal."""
    load: Callable[[], VerifiedSequence]
    taps_bytes: int
    prompt_sha256: str
    source_docs: tuple[str, ...]
    split: str | None = None
    """None leaves the choice to assembly."""


@dataclass
class Listing:
    tapping: Tapping
    entries: list[ListedSequence] = field(default_factory=list)
    named_errors: dict[str, str] = field(default_factory=dict)
    too_short: int = 0
    receipts: dict[str, str] = field(default_factory=dict)

    def require_usable(self, quarantine: bool) -> None:
        errors = self.named_errors
        dropped = (
            f"{len(errors)} dropped (such as {min(errors)}: {errors[min(errors)]})" if errors else "0 dropped"
        )
        if not self.entries:
            raise CaptureError(
                f"it has no usable sequence: {dropped}, "
                f"and {self.too_short} with fewer than {MIN_GENERATED} generated tokens"
            )
        if errors and not quarantine:
            raise CaptureError(f"of its sequences, {dropped}; --quarantine-named-errors uses the others")


def tokens_by_part(root: Path, after: int = -1) -> dict[int, int]:
    """How many tokens each sealed part's sequences generated, for the parts numbered above `after`."""
    with examining(f"cannot read the capture {root}"), holding_parts(root):
        return {
            number: sum(receipt.generated for receipt in read_part(folder).sequences.values())
            for number, folder in sealed_parts(root).items()
            if number > after
        }


def served_texts(root: Path, parts: Container[int] | None = None) -> Iterator[tuple[NDArray[np.int32], int]]:
    """Each sealed sequence that is not synthetic, and where its reply starts."""
    with examining(f"cannot read the capture {root}"), holding_parts(root):
        for folder in (
            folder for number, folder in sealed_parts(root).items() if parts is None or number in parts
        ):
            for name, receipt in read_part(folder).sequences.items():
                if not (one := read_transcript(folder / name, receipt)).synthetic:
                    yield np.array(one.prompt_ids + one.gen_ids, np.int32), len(one.prompt_ids)


def list_series(root: Path, series: Series, wanted: Container[int] | None = None) -> Listing:
    listing = Listing(series)
    stored: set[str] = set()
    if not (parts := sealed_parts(root)) and count_unsealed(root):
        raise CaptureError("nothing is sealed yet; if its writer was killed, run `leadout captures recover`")
    for folder in (folder for number, folder in parts.items() if wanted is None or number in wanted):
        part = read_part(folder)
        listing.named_errors = part.settle(listing.named_errors)
        for name, receipt in part.sequences.items():
            label = f"{folder.name}: sequence {name}"
            with examining(label):
                if name in stored:
                    raise CaptureError("an earlier part holds it too")
                stored.add(name)
                load = partial(load_stored, partial(read_sequence, folder / name, receipt, series))
                if receipt.generated < MIN_GENERATED:
                    load().read_taps()  # Unused, but damage here casts doubt on the disk.
                    listing.too_short += 1
                    continue
                transcript = read_transcript(folder / name, receipt)
            split = "train" if transcript.synthetic else None  # Only real traffic can judge a drafter.
            listing.entries.append(
                ListedSequence(
                    label, load, receipt.taps_bytes, transcript.prompt_sha256, transcript.source_docs, split
                )
            )
    return listing


def assign_splits(entries: Sequence[ListedSequence], dev_fraction: float) -> dict[str, list[ListedSequence]]:
    """No prompt or source document lands in two splits."""
    groups = _groups(entries)
    dev = dev_prompts(
        {group for one, group in zip(entries, groups, strict=True) if not one.split}, dev_fraction
    )
    splits: dict[str, list[ListedSequence]] = {"train": [], "dev": []}
    first_of_group: dict[str, ListedSequence] = {}
    for entry, group in zip(entries, groups, strict=True):
        first = first_of_group.setdefault(group, entry)
        if entry.split != first.split:
            raise CaptureError(
                f"{entry.label} is planned for {entry.split}, but shares a prompt or source document "
                f"with {first.label} in {first.split}"
            )
        splits.setdefault(entry.split or ("dev" if group in dev else "train"), []).append(entry)
    return splits


def dev_prompts(prompt_hashes: Set[str], fraction: float) -> set[str]:
    """By hash, so that a prompt keeps its split as the capture grows; but neither split stays empty."""
    ranked = sorted(prompt_hashes)
    count = sum(int(digest, 16) < fraction * 2**256 for digest in ranked)
    return set(ranked[: min(max(count, 1), len(ranked) - 1)])


def _groups(entries: Sequence[ListedSequence]) -> list[str]:
    """For each entry, the hash of the oldest prompt that shared prompts and documents link it to."""
    groups = Groups(len(entries))
    for index, entry in enumerate(entries):
        groups.link(
            index, [("prompt", entry.prompt_sha256), *(("document", one) for one in entry.source_docs)]
        )
    return [entries[groups.leader(index)].prompt_sha256 for index in range(len(entries))]
