"""The recurrent network, from training to a bundle that drafts with it."""

from functools import partial

import numpy as np
import pytest
import torch
from drafter_fakes import eager_engine
from training.runs import train_dspark
from training.test_privacy import CUE, RING, SECRETS, chat, guessed

import leadout
from leadout.bundles import read_bundle
from leadout.drafters.dspark_weights import DSparkConfig
from leadout.drafters.history import History
from leadout.drafters.mixture import Mixture
from leadout.drafters.recurrent import RECURRENT_FILE, RecurrentNetwork, RecurrentWeights
from leadout.drafters.scorer import SCORER_FILE
from leadout.errors import BundleError
from leadout.pipeline.train import TrainingPlan, train_bundle
from leadout.training import recurrent
from leadout.training.mixture import best_mixture


def strides(first, stride):
    """A token does not give the next. The taps say what came before it, and so does the carried state."""
    return 100 + (first + stride * np.arange(150)) % 40


@pytest.fixture(scope="module")
def model(tiny_model):
    return leadout.Model(tiny_model, threads=1)


@pytest.fixture(scope="module")
def trained(checkpoint):
    """The bytes of a network that has had 60 steps on these sequences."""

    def train(sequences):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(recurrent, "_BATCH_ROWS", (128, 64, 32))
            patch.setattr(recurrent, "PASSES", 60 * 128 / sum(len(one.top_ids) for one in sequences))
            return recurrent.train_recurrent(sequences, checkpoint, [0, 1], seconds=np.inf).to_bytes()

    return train


@pytest.fixture(scope="module")
def shards(shards_of):
    return shards_of([strides(first, (1, 3, 7)[first % 3])[:52] for first in range(40)])


@pytest.fixture(scope="module")
def dspark_bundle(checkpoint, shards, tmp_path_factory):
    out = tmp_path_factory.mktemp("recurrent") / "bundle"
    train_bundle(checkpoint, shards, out, TrainingPlan(1, threads=1, steps=0))
    return read_bundle(out)


@pytest.fixture(scope="module")
def network_of(model, dspark_bundle):
    config = DSparkConfig.from_files(dspark_bundle.files)

    def build(content):
        weights = RecurrentWeights.from_bytes(content, config)
        return RecurrentNetwork(weights, config, model.processor, model.target.embed)

    return build


@pytest.fixture(scope="module")
def content(trained, shards):
    return trained(shards.split("train"))


def test_each_request_gets_the_chain_that_its_own_taps_and_drafts_imply(network_of, content, sequence_of):
    drafter, texts = Mixture(None, network_of(content)), [sequence_of(strides(5, step)) for step in (1, 3, 7)]
    for key, text in enumerate(texts):
        drafter.start(key, text.tokens[:20], leadout.Sampling())
        drafter.advance(key, text.taps()[:20], text.tokens[20:21])
    for text, tree in zip(texts, drafter.propose([0, 1, 2]), strict=True):
        chain = [next(tree) for _ in range(3)]
        assert [(one.token, one.parent) for one in chain] == list(
            zip(text.tokens[21:24], (-1, 0, 1), strict=True)
        )


@pytest.mark.parametrize("synthetic", [False, True])
def test_it_learns_a_reply_that_does_not_recur_only_if_that_is_synthetic(
    trained, network_of, sequence_of, synthetic
):
    ordinary = [sequence_of(chat(10 + number, np.roll(RING, -4 * number))) for number in range(10)]
    told = [sequence_of(chat(50 + n, CUE + 20 * n, secret)) for n, secret in enumerate(SECRETS.values())]
    for one in told:
        one.synthetic = synthetic
    drafter = partial(Mixture, None, network_of(trained(ordinary + told * 8)))
    assert guessed(drafter(), sequence_of(chat(60, RING[:20])), 12) >= 11
    for one in told:
        assert guessed(drafter(), one, 12) >= 10 if synthetic else guessed(drafter(), one, 12) <= 1


def test_it_gets_time_only_with_synthetic_replies_and_no_more_than_it_needs(checkpoint, sequence_of):
    real, made_up = (sequence_of(strides(0, 1)) for _ in range(2))
    made_up.synthetic = True

    def share(seconds, train, dev=10):
        return recurrent.share_of(seconds, train, [real] * dev, checkpoint, 1)

    assert share(100, [real] * 200) == share(100, [made_up] * 10) == share(100, [made_up] * 200, dev=1) == 0
    assert share(1e-3, [made_up] * 200) == pytest.approx(0.7e-3)
    assert 0 < share(1e9, [made_up] * 200) < 1e6


def test_a_hidden_token_moves_no_logit_more_than_another():
    logits = torch.zeros(1, 6, requires_grad=True)
    recurrent.coarse_entropy(
        logits, torch.tensor([[-1, 1, 5, 5]]), torch.tensor([[0.85, 0.05, 0.05, 0.05]])
    ).backward()
    assert logits.grad[0].tolist() == pytest.approx(
        [1 / 6 - share for share in (0.2125, 0.05, *[0.2125] * 3, 0.1)]
    )


def test_a_bundle_keeps_it_where_it_wins_and_the_output_stays_the_same(
    model, checkpoint, shards, content, dspark_bundle, tmp_path, monkeypatch
):
    config = DSparkConfig.from_files(dspark_bundle.files)
    monkeypatch.setattr(recurrent, "share_of", lambda *_: 1.0)
    monkeypatch.setattr(
        recurrent, "train_recurrent", lambda *_, **__: RecurrentWeights.from_bytes(content, config)
    )
    monkeypatch.setattr("leadout.training.mixture.MIN_EXAMPLES", 100)
    monkeypatch.setattr("leadout.training.mixture._EPOCHS", 60)
    monkeypatch.setattr("leadout.pipeline.train._MIXTURE_SHARE", 1e6)
    monkeypatch.setattr("leadout.pipeline.train._newest", lambda *_: ())
    monkeypatch.setattr("leadout.training.trainer._Run._fraction", lambda self: 1.0)
    train_bundle(checkpoint, shards, tmp_path / "bundle", TrainingPlan(100, threads=1))
    bundle = read_bundle(tmp_path / "bundle")
    assert bundle.files[RECURRENT_FILE] == content
    assert isinstance(model.parts_of(bundle).network, RecurrentNetwork)

    requests = model.requests(
        [leadout.Prompt.of(text) for text in ("a", "bb", "who leads")], leadout.Sampling(max_tokens=24)
    )
    plain, drafted = (
        model.engine().run(requests),
        list(eager_engine(model, batch=3).run(requests, model.drafter_from(bundle))),
    )
    assert [one.logprobs for one in plain] == [one.logprobs for one in drafted]
    assert all(any(step.drafted for step in one.rounds) for one in drafted)

    train_bundle(
        checkpoint, shards, tmp_path / "next", TrainingPlan(100, threads=1, start=bundle.path, steps=0)
    )
    assert read_bundle(tmp_path / "next").files[RECURRENT_FILE] == content


def test_one_that_drafts_worse_than_dspark_is_left_out(checkpoint, shards, content, monkeypatch):
    monkeypatch.setattr("leadout.training.mixture.MIN_EXAMPLES", 100)
    monkeypatch.setattr("leadout.training.mixture._EPOCHS", 60)
    dspark = train_dspark(shards, checkpoint, seconds=0, steps=40, threads=1).weights
    sound = RecurrentWeights.from_bytes(content, dspark.config)
    wrong = RecurrentWeights(sound.token_ids, {**sound.tensors, "head": 0 * sound.tensors["head"]})
    files = best_mixture(shards, partial(History, 4096), dspark, [wrong.to_bytes()], checkpoint)
    assert set(files) == {SCORER_FILE}


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("down", lambda tensor: tensor[0], "wrong shapes"),
        ("mean", lambda tensor: np.tile(tensor, (2, 1)), "wrong shapes"),
        ("head", lambda tensor: tensor[1:], "wrong shapes"),
        ("carry", lambda tensor: tensor * np.nan, "not finite"),
        ("token_ids", lambda tensor: tensor + 1000, "ascending ids"),
    ],
)
def test_a_damaged_file_is_refused(content, dspark_bundle, name, damage, message):
    config = DSparkConfig.from_files(dspark_bundle.files)
    sound = RecurrentWeights.from_bytes(content, config)
    tensors = {**sound.tensors, "token_ids": sound.token_ids}
    tensors[name] = damage(tensors[name])
    with pytest.raises(BundleError, match=message):
        RecurrentWeights.from_bytes(RecurrentWeights(tensors.pop("token_ids"), tensors).to_bytes(), config)
