"""What recurs under several different prompts, which is all that a bundle may carry of its traffic."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Hashes = NDArray[np.uint64]
Indices = NDArray[np.intp]

MIN_PROMPTS = 3
"""Under how many different prompts something must occur. The turns of a conversation count as one."""
NGRAM_LENGTHS = (2, 3, 4, 5, 7, 10)
"""A context of each length in csrc/drafting/ngrams.h, and its follower."""
PHRASE = 4
"""A network learns a token only if it ends a recurring phrase this long. Any two or three digits recur."""
LEAD = 4
"""How much of a prompt's end is context for its reply. In a chat this is the template."""


class NgramCounts(NamedTuple):
    """N-grams of one length. Each is a context and then its follower."""

    ngrams: Tokens
    counts: NDArray[np.int32]
    """Under how many prompts each occurred."""
    totals: NDArray[np.int32]
    """The sum of that over all the followers of its context, with those too rare to be listed."""


def conversation_ids(prompts: Sequence[Tokens]) -> Indices:
    """The same number for prompts that are equal, and for a prompt and those that go on from it."""
    # A later turn may lack the template's cue for a reply, such as a thinking tag. So of the ending that all
    # prompts share, only the first token is compared.
    ending = min(map(len, prompts), default=0)
    for prompt in prompts:
        differing = np.flatnonzero(prompt[::-1][:ending] != prompts[0][::-1][:ending])
        ending = int(differing[0]) if len(differing) else ending
    openings = [prompt[: len(prompt) - max(ending - 1, 0)].tobytes() for prompt in prompts]
    ids, first = np.zeros(len(prompts), np.intp), None
    for index in sorted(range(len(openings)), key=openings.__getitem__):
        if first is None or not openings[index].startswith(openings[first]):
            first = index
        ids[index] = first
    return ids


def hash_rows(rows: Tokens, before: Hashes | None = None) -> Hashes:
    """One number for the tokens along the last axis, going on from the hashes of those `before` them."""
    hashes = np.zeros(rows.shape[:-1], np.uint64) if before is None else before
    for column in np.moveaxis(rows, -1, 0):
        hashes = (hashes + column.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes


def count_conversations(hashes: Hashes, conversations: Indices) -> tuple[Indices, Indices]:
    """For each distinct hash, in ascending order: one of its places, and how many conversations have it."""
    order = np.lexsort((conversations, hashes))
    new_hash, new_conversation = _changes(hashes[order]), _changes(conversations[order])
    counts = np.bincount(np.cumsum(new_hash)[new_hash | new_conversation] - 1)
    return order[new_hash], counts


def recurring_ngrams(texts: Iterable[tuple[Tokens, int]]) -> dict[int, NgramCounts]:
    """By length. Each text is a prompt and its reply, with the position where the reply starts."""
    prompts, replies, leads = [], [], []
    for text, reply_start in texts:
        prompts.append(text[:reply_start])
        leads.append(min(reply_start, LEAD))
        replies.append(text[reply_start - leads[-1] :])
    sizes = np.array([len(reply) for reply in replies], np.intp)
    longest = max(NGRAM_LENGTHS)
    tokens = np.concatenate([*replies, np.zeros(longest, np.int32)])
    positions = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    generated = positions >= np.repeat(leads, sizes)
    conversations = np.repeat(conversation_ids(prompts), sizes)

    found = {}
    for length in NGRAM_LENGTHS:
        ends = np.flatnonzero(generated & (positions >= length - 1))
        ngrams = sliding_window_view(tokens, length)[ends - length + 1]
        contexts = hash_rows(ngrams[:, :-1])
        places, counts = count_conversations(hash_rows(ngrams[:, -1:], contexts), conversations[ends])
        _, context_of = np.unique(contexts[places], return_inverse=True)
        totals = np.bincount(context_of, counts)[context_of]
        kept = counts >= MIN_PROMPTS
        # In the order of their hashes, which says nothing of where they stood.
        found[length] = NgramCounts(
            ngrams[places[kept]], counts[kept].astype(np.int32), totals[kept].astype(np.int32)
        )
    return found


def recurring_hashes(prompts: Sequence[Tokens], phrases: Sequence[Hashes]) -> Hashes:
    """Of the phrases in each prompt's reply, those that recur, in ascending order."""
    hashes = np.concatenate([np.empty(0, np.uint64), *phrases])
    conversations = np.repeat(conversation_ids(prompts), [len(part) for part in phrases])
    places, counts = count_conversations(hashes, conversations)
    return hashes[places[counts >= MIN_PROMPTS]]


def recurring_share(texts: Iterable[tuple[Tokens, int]]) -> float:
    """How many of the replies' tokens end a phrase that recurs."""
    prompts, phrases = [], []
    for text, reply_start in texts:
        prompts.append(text[:reply_start])
        phrases.append(hash_rows(sliding_window_view(np.pad(text, (PHRASE - 1, 0)), PHRASE)[reply_start:]))
    hashes = np.concatenate([np.empty(0, np.uint64), *phrases])
    return int(np.isin(hashes, recurring_hashes(prompts, phrases)).sum()) / max(len(hashes), 1)


def merged(earlier: Mapping[int, NgramCounts], later: Mapping[int, NgramCounts]) -> dict[int, NgramCounts]:
    """Each n-gram with its higher count. Both may have counted the same prompts, so counts are not added."""
    found = dict(later)
    for length, table in earlier.items():
        ngrams, counts, totals = map(np.concatenate, zip(table, later[length], strict=True))
        hashes = hash_rows(ngrams)
        order = np.lexsort((-counts, hashes))
        kept = order[_changes(hashes[order])]
        ngrams, counts, totals = ngrams[kept], counts[kept], totals[kept]
        _, context_of = np.unique(hash_rows(ngrams[:, :-1]), return_inverse=True)
        most = np.bincount(context_of, counts).astype(np.int32)
        np.maximum.at(most, context_of, totals)
        found[length] = NgramCounts(ngrams, counts, most[context_of])
    return found


def added(first: Mapping[int, NgramCounts], second: Mapping[int, NgramCounts]) -> dict[int, NgramCounts]:
    """The counts of two sets of replies that share no prompt."""
    found = {}
    for length in NGRAM_LENGTHS:
        tables = first[length], second[length]
        ngrams, counts, totals = map(np.concatenate, zip(*tables, strict=True))
        side = np.repeat([0, 1], [len(table.counts) for table in tables])
        _, kept, ngram_of = np.unique(hash_rows(ngrams), return_index=True, return_inverse=True)
        contexts, context_of = np.unique(hash_rows(ngrams[:, :-1]), return_inverse=True)
        by_side = np.zeros((len(contexts), 2), np.int32)
        by_side[context_of, side] = totals
        sums = np.bincount(ngram_of, counts).astype(np.int32)
        found[length] = NgramCounts(ngrams[kept], sums, by_side.sum(1, np.int32)[context_of[kept]])
    return found


def _changes(values: Hashes | Indices) -> NDArray[np.bool_]:
    """Where each run of equal values starts."""
    starts = np.ones(len(values), np.bool_)
    starts[1:] = values[1:] != values[:-1]
    return starts
