from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leadout.drafters.history import History, pack_counts, stored_counts
from leadout.drafters.recurrence import (
    LEAD,
    MIN_PROMPTS,
    NGRAM_LENGTHS,
    added,
    conversation_ids,
    merged,
    recurring_ngrams,
)
from leadout.drafters.tensor_file import load_tensors, pack_tensors
from leadout.errors import BundleError

NOTHING = np.empty(0, np.int32)
END, CUE, THINK = 90, 91, 92
traffic = st.lists(st.tuples(st.integers(10, 15), st.lists(st.integers(0, 1), max_size=30)), max_size=15)


def texts_of(exchanges):
    return [(np.int32([80, 81, prompt, END, CUE, *reply]), 5) for prompt, reply in exchanges]


def listed(counts):
    return {
        tuple(ngram): (count, total)
        for table in counts.values()
        for ngram, count, total in zip(*(column.tolist() for column in table), strict=True)
    }


@given(traffic)
def test_it_counts_the_prompts_under_which_an_ngram_occurs(exchanges):
    prompts, totals = defaultdict(set), defaultdict(int)
    for text, start in texts_of(exchanges):
        for end in range(start + 1, len(text) + 1):
            for length in (length for length in NGRAM_LENGTHS if end - length >= start - LEAD):
                prompts[tuple(text[end - length : end].tolist())].add(text[2])
    for ngram, seen in prompts.items():
        totals[ngram[:-1]] += len(seen)
    wanted = {key: (len(seen), totals[key[:-1]]) for key, seen in prompts.items() if len(seen) >= MIN_PROMPTS}
    assert listed(stored_counts(pack_counts(recurring_ngrams(texts_of(exchanges))), vocab=100)) == wanted


@given(traffic, traffic)
def test_merging_loses_nothing_and_counts_nothing_twice(one, other):
    first, second = recurring_ngrams(texts_of(one)), recurring_ngrams(texts_of(other))
    assert listed(merged(first, first)) == listed(first)
    both = listed(stored_counts(pack_counts(merged(first, second)), vocab=100))
    assert both.keys() == listed(first).keys() | listed(second).keys()
    for ngram, (count, _) in both.items():
        assert count == max(listed(part).get(ngram, (0,))[0] for part in (first, second))


@pytest.mark.parametrize("cue", [[CUE], [CUE, THINK]], ids=["plain", "thinking"])
def test_the_turns_of_a_conversation_are_one_prompt(cue):
    def chat(*turns):
        earlier = [token for turn in turns[:-1] for token in (*turn, END, CUE, 50, END)]
        return np.int32([80, 81, *earlier, *turns[-1], END, *cue])

    prompts = [chat([1], [2], [3]), chat([1, 2]), chat([1]), chat([4], [2]), chat([1], [5]), chat([1])]
    ids = conversation_ids(prompts)
    assert [index for index, one in enumerate(ids) if one == ids[0]] == [0, 2, 4, 5]
    assert len(set(ids)) == 3


@pytest.mark.parametrize("copies", [3, 5000])
def test_counts_draft_as_the_replies_do_where_all_of_them_recur(copies):
    texts = [(np.int32([100 + n, 70, 71, 72, 73, *range(12), 20 + n % 3 // 2]), 5) for n in range(3 * copies)]
    whole, counted = History(), History.from_bytes(pack_counts(recurring_ngrams(texts)), vocab=100)
    for text in texts:
        whole.add(*text)
    (tokens, evidence), (wanted, known) = (
        history.candidates(np.arange(12, dtype=np.int32), NOTHING, 6) for history in (counted, whole)
    )
    assert tokens.tolist() == wanted.tolist() == [20, 21]
    np.testing.assert_allclose(evidence[:, 0], known[:, 0], atol=0.01)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"counts.2": np.int32([3, 3])}, "wrong shapes"),
        ({"ngrams.2": np.int32([[1, 2, 3]])}, "wrong shapes"),
        ({"counts.2": np.int32([4])}, "above its total"),
        ({"counts.2": np.int32([0])}, "below 1"),
        ({"ngrams.2": np.int32([[1, 100]])}, "outside the model's vocabulary"),
        ({"totals.2": np.float32([3])}, "lacks the int32 tensor totals.2"),
    ],
)
def test_a_damaged_file_is_refused(change, cause):
    tensors = load_tensors("", pack_counts(recurring_ngrams(texts_of([(10, [1]), (11, [1]), (12, [1])]))))
    with pytest.raises(BundleError, match=cause):
        History.from_bytes(pack_tensors(tensors | change, version=2), vocab=100)
    with pytest.raises(BundleError, match="a newer Leadout"):
        History.from_bytes(pack_tensors(tensors, version=3), vocab=100)


@given(traffic, traffic)
def test_counts_of_different_prompts_add_up(first, second):
    sides = [recurring_ngrams(texts_of(exchanges)) for exchanges in (first, second)]
    counts, totals = defaultdict(int), defaultdict(int)
    for side in map(listed, sides):
        for ngram, (count, _) in side.items():
            counts[ngram] += count
        for context, total in {ngram[:-1]: total for ngram, (_, total) in side.items()}.items():
            totals[context] += total
    assert listed(added(*sides)) == {ngram: (count, totals[ngram[:-1]]) for ngram, count in counts.items()}
