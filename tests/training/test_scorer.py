import numpy as np
import pytest
from drafters.untrained import said_of
from training.runs import train_dspark

from leadout import Model, Sampling
from leadout.decoding.protocols import ROOT
from leadout.drafters.history import History
from leadout.drafters.mixture import Mixture
from leadout.drafters.scorer import Scorer
from leadout.errors import BundleError
from leadout.training.mixture import fit_scorer


def repeating(seed):
    """Ten tokens over and over: only the request's own text tells what comes next."""
    return np.tile(np.random.default_rng(seed).choice(np.arange(100, 300), 10, replace=False), 8)


@pytest.fixture(scope="module")
def untrained(tiny_model, checkpoint, counting):
    return Model(tiny_model).network(
        train_dspark(counting(), checkpoint, seconds=0, steps=0, threads=1).weights
    )


def test_it_learns_to_trust_the_source_that_is_right(untrained, sequence_of):
    history = History(4096)
    sequences = [sequence_of(repeating(seed)) for seed in range(12)]
    fitted = fit_scorer([(one, one.taps()) for one in sequences], history, untrained, seconds=np.inf)
    scorer = Scorer.from_bytes(fitted.scorer.to_bytes())

    unseen = sequence_of(repeating(99))
    drafter = Mixture(history, untrained, scorer)
    drafter.start(0, unseen.tokens[:39], Sampling())
    drafter.advance(0, unseen.taps()[:39], unseen.tokens[39:40])
    first = next(drafter.propose([0])[0])
    assert (first.token, first.parent, scorer.reads_history) == (unseen.tokens[40], ROOT, True)
    assert first.probability > 0.9


def test_the_pointer_learns_to_copy_tokens_that_it_never_saw(tiny_model, checkpoint, shards_of, sequence_of):
    shards = shards_of([repeating(seed) for seed in range(400)])
    network = Model(tiny_model).network(
        train_dspark(shards, checkpoint, seconds=0, steps=100, threads=1).weights
    )
    unseen, context = sequence_of(np.tile(np.arange(20, 30), 8)), network.open()
    context.extend(unseen.taps()[:39])
    said = said_of(network, context, unseen.tokens[:40], [], unseen.tokens[40:41])
    assert np.exp(said.log_head[0]) < 0.05
    assert said.probability[0] > 0.5


def test_too_few_examples_fit_nothing(untrained, sequence_of):
    one = sequence_of(repeating(0))
    assert fit_scorer([(one, one.taps())], History(4096), untrained, seconds=np.inf) is None


def test_a_scorer_for_other_features_is_refused():
    stored = Scorer(np.ones((3, 2), np.float32), np.ones(2, np.float32), np.ones(2, np.float32)).to_bytes()
    with pytest.raises(BundleError, match="wrong shapes"):
        Scorer.from_bytes(stored)
