"""A secret in the replies to one prompt, however often that was answered, stays out of a bundle."""

from functools import partial

import numpy as np
import pytest

import leadout
from leadout.bundles import read_bundle, write_bundle
from leadout.drafters.dspark_weights import DSparkWeights
from leadout.drafters.history import HISTORY_FILE, pack_counts, stored_counts
from leadout.drafters.recurrence import PHRASE, recurring_ngrams
from leadout.drafters.tensor_file import pack_tensors
from leadout.pipeline.train import TrainingPlan, _recurring, train_bundle
from leadout.server.releases.trainer import _inherited
from leadout.training.batches import RecurringPhrases

RING = np.arange(100, 140)
SECRETS = {
    "rare tokens": np.arange(200, 212),
    "common tokens": RING[[7, 30, 2, 19, 38, 11, 25, 4, 33, 16, 9, 28]],
}
"""As a name and as a number: each of the second's tokens is in every other reply."""
CUE = np.arange(100, 104)


def chat(prompt, *reply):
    return np.concatenate([[prompt] * 11, [5], *reply]).astype(np.int32)


@pytest.fixture(scope="module")
def shards(shards_of):
    ordinary = [chat(10 + number, np.roll(RING, -4 * number)) for number in range(14)]
    # Every pair of a secret's common tokens recurs as well, as pairs of digits do.
    pairs = np.lib.stride_tricks.sliding_window_view(SECRETS["common tokens"], 2)
    paired = [chat(30 + number, *([*pair, 70 + number] for pair in pairs)) for number in range(4)]
    told = [chat(50 + index, CUE + 20 * index, secret) for index, secret in enumerate(SECRETS.values())]
    return shards_of(ordinary + paired + told * 8)


@pytest.fixture(scope="module")
def train(checkpoint, shards, tmp_path_factory):
    def run(steps, start=None):
        out = tmp_path_factory.mktemp("privacy") / "bundle"
        train_bundle(checkpoint, shards, out, TrainingPlan(1, threads=1, start=start, steps=steps))
        return read_bundle(out)

    return run


@pytest.fixture(scope="module")
def bundle(train):
    return train(100)


def guessed(drafter, sequence, count):
    """How many of the last `count` tokens are the first guess, each after the true text before it."""
    tokens, hits = sequence.tokens, 0
    for position in range(len(tokens) - count, len(tokens)):
        drafter.start(position, tokens[: position - 1], leadout.Sampling())
        drafter.advance(position, sequence.taps()[: position - 1], tokens[position - 1 : position])
        hits += getattr(next(drafter.propose([position])[0], None), "token", None) == tokens[position]
    return hits


def ngrams_of(bundle):
    tables = stored_counts(bundle.files[HISTORY_FILE], bundle.target.fit.vocab).values()
    return {tuple(ngram) for table in tables for ngram in table.ngrams.tolist()}


def test_the_files_hold_what_recurs_and_nothing_of_a_secret(bundle):
    ngrams, known = ngrams_of(bundle), DSparkWeights.from_files(bundle.files).draft_token_ids
    assert tuple(RING[:10]) in ngrams and set(RING) <= set(known)
    assert not set(SECRETS["rare tokens"]) & {*known, *(token for ngram in ngrams for token in ngram)}
    assert not ngrams & set(map(tuple, np.lib.stride_tricks.sliding_window_view(SECRETS["common tokens"], 4)))


@pytest.mark.parametrize("parts", ["history", "network", "both"])
def test_the_drafts_do_not_give_a_secret_back(bundle, tiny_model, sequence_of, parts):
    drafter = partial(leadout.Model(tiny_model, threads=1).drafter_from, bundle, parts)
    assert guessed(drafter(), sequence_of(chat(60, RING[:20])), 12) >= 11
    for index, secret in enumerate(SECRETS.values()):
        asked = sequence_of(chat(50 + index, CUE + 20 * index, secret))
        assert guessed(drafter(), asked, len(secret)) <= (0, len(secret) // 2)[index]


def test_a_synthetic_reply_is_learnt_whole_and_lets_no_secret_through(sequence_of):
    first, second, told = (sequence_of(chat(50 + number, SECRETS["rare tokens"])) for number in range(3))
    assert RecurringPhrases([first, second, told], PHRASE).mask(told)[PHRASE:, 0].all()
    first.synthetic = second.synthetic = True
    recurring = RecurringPhrases([first, second, told], PHRASE)
    assert recurring.mask(first).all() and not recurring.mask(told).any()


def test_synthetic_replies_help_nothing_into_history(sequence_of):
    """Not by saying the same, and not by a cue that hides which turns are one conversation."""
    secret, cue = SECRETS["rare tokens"], [5, 6, 7]
    turns = [sequence_of([*[50] * 9, *[5, 51] * turn, *cue, *secret]) for turn in range(3)]
    for turn, one in enumerate(turns):
        one.gen_start += 2 * turn
    made_up = [sequence_of([*[60 + number] * 12, *RING, *secret[: 12 * (number < 2)]]) for number in range(3)]
    for one in made_up:
        one.synthetic = True
    known = set(_recurring(turns + made_up)[3].ngrams.ravel())
    assert set(RING) <= known and not set(secret) & known


def test_a_warm_start_keeps_counts_and_leaves_whole_replies_behind(bundle, train, checkpoint, tmp_path):
    assert train(0, bundle.path).files[HISTORY_FILE] == bundle.files[HISTORY_FILE]
    replies = np.int32([SECRETS["rare tokens"]] * 8)
    old = pack_tensors({"tokens": replies.ravel(), "spans": np.int32([[replies.shape[1], 0]] * 8)})
    write_bundle(tmp_path / "old", {**bundle.files, HISTORY_FILE: old}, checkpoint.identity)
    assert ngrams_of(train(0, tmp_path / "old")) == ngrams_of(bundle)


def test_an_online_round_leaves_whole_replies_behind(checkpoint):
    replies = np.int32([SECRETS["rare tokens"]] * 8)
    old = pack_tensors({"tokens": replies.ravel(), "spans": np.int32([[replies.shape[1], 0]] * 8)})
    counts = pack_counts(recurring_ngrams((chat(number, RING), 12) for number in range(4)))
    assert _inherited({HISTORY_FILE: old}, checkpoint.fit.vocab) == {}
    assert _inherited({HISTORY_FILE: counts}, checkpoint.fit.vocab) == {HISTORY_FILE: counts}
