"""History learns from what verification computed, and keeps to the rules that its counts keep to."""

from dataclasses import replace

import numpy as np
import pytest
from drafter_fakes import Recorder, drain, eager_engine, visible
from drafters.untrained import random_drafter
from hypothesis import given
from hypothesis import strategies as st

from leadout import Model, Sampling
from leadout.decoding.budget import CostCurve
from leadout.decoding.engine import Engine
from leadout.decoding.protocols import NO_LIMITS, ROOT, Tree
from leadout.decoding.requests import Completion, Request, Token
from leadout.drafters.history import History
from leadout.drafters.history_scorer import FEATURES
from leadout.drafters.mixture import Mixture
from leadout.kernels import _drafting
from leadout.server.releases.histories import Histories, ReadOnlyHistory, reply_of

NO_TAPS = np.empty((0, 0, 0), np.float32)
REQUEST = Request((9, 8, 7), Sampling(max_tokens=30, temperature=1, seed=1, ignore_end_tokens=True))


@pytest.fixture(scope="module")
def model(tiny_folder):
    return Model(tiny_folder(hidden_size=128), threads=1)


def verify(drafter, key, rows, generated):
    """Each row is a token, its parent, and the token that the target is sure of after it."""
    tokens, parents, expected = map(list, zip(*rows, strict=True))
    drafter.observe(key, Tree(tokens, parents, [], 0), 20 * np.eye(320, dtype=np.float32)[expected])
    drafter.advance(key, NO_TAPS, generated)


def in_state(state, expected):
    """A row of logits. Those of the unlikely tokens say which state the target is in."""
    return np.random.default_rng(state).standard_normal(320, np.float32) + 20 * (np.arange(320) == expected)


def step(drafter, key, newest, logits):
    drafter.observe(key, Tree([newest], [ROOT], [], 0), logits[None])
    drafter.advance(key, NO_TAPS, [int(logits.argmax())])


def lead_to(drafter, key, token, state=1):
    """Two rows, after which precedents are consulted. The text is the same in every state."""
    drafter.start(key, [1, 2], Sampling())
    step(drafter, key, 2, in_state(0, 3))
    step(drafter, key, 3, in_state(state, token))


def reject_a_secret(drafter, key=0):
    """The draft 50 is rejected, but its row says that 51 follows it. No text ever holds either."""
    drafter.start(key, [1, 2], Sampling())
    verify(drafter, key, [(2, ROOT, 3), (50, 0, 51)], [3])


def completed(drafter, key=0):
    return Completion((1, 2), (Token(3, 0.0),), "", "length", (), 0.0, history_update=drafter.finish(key))


def knows_the_secret(history):
    """By context and by precedent, which must agree."""
    state = _drafting.DraftState(np.int32([1, 2]), 0.0, 0, None, ())
    for newest, logits in ((2, in_state(0, 3)[None]), (3, in_state(1, 50)[None])):
        state.observe([newest], [ROOT], *_drafting.likeliest(logits), logits)
        state.advance([int(logits.argmax())])
    _, [evidence] = state.evidence(history.counts, history.predictions, (), [51], 0)
    [known] = {evidence[list(FEATURES).index(name)] > 0 for name in ("predicted_past_1", "precedent_past")}
    return known


def everything(history):
    """What it would say after any one token, by its tables and its scorer."""
    drafter = Mixture(history)
    for token in range(320):
        drafter.start(token, [token, 5, token], Sampling())
    return [list(tree) for tree in drafter.propose(range(320))]


@given(st.lists(st.integers(-50, 50), min_size=10, max_size=300))
def test_the_likeliest_tokens_of_a_row(logits):
    [tokens], [probabilities] = _drafting.likeliest(np.float32([logits]))
    assert tokens.tolist() == np.argsort(-np.array(logits), kind="stable")[:10].tolist()
    weights = np.exp(np.array(logits)[tokens] - max(logits))
    np.testing.assert_allclose(probabilities, weights / weights.sum(), atol=1e-6)


def test_a_rejected_row_is_drafted_from_at_once_and_by_others_only_after_the_request():
    drafter = Mixture(history := History(4096))
    reject_a_secret(drafter)
    assert 51 in [one.token for one in drafter.propose([0])[0] if one.parent == ROOT]
    assert not knows_the_secret(history)
    assert drafter.finish(0) is None
    drafter.start(1, [77, 50], Sampling())
    assert next(drafter.propose([1])[0]).token == 51


@pytest.mark.parametrize("contexts", [4096, 128])
def test_after_the_same_text_it_drafts_what_followed_in_the_like_state(contexts):
    """The smaller history holds eight rows, so its newest have replaced older ones."""
    drafter = Mixture(History(contexts))
    for state in [1, 2, 3] * 4:
        lead_to(drafter, 0, 7, state)
        step(drafter, 0, 7, in_state(9, 100 + state))
        drafter.finish(0)
    for state in (1, 2, 3):
        lead_to(drafter, state, 7, state)
        assert next(drafter.propose([state])[0]).token == 100 + state


@pytest.mark.parametrize("foreseen", [40, 41])
def test_a_token_that_stood_high_in_the_row_before_is_drafted_first(foreseen):
    drafter, logits = Mixture(History(4096)), in_state(0, 7)
    logits[200:220], logits[foreseen] = 15, 12  # Outside the ten likeliest.
    drafter.start(0, [7, 40, 7, 41, 2], Sampling())
    step(drafter, 0, 2, logits)
    assert next(drafter.propose([0])[0]).token == foreseen


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_teaches_nothing(value):
    drafter = Mixture(history := History(4096))
    drafter.start(0, [1, 2], Sampling())
    drafter.observe(0, Tree([2], [ROOT], [], 0), np.full((1, 320), value, np.float32))
    drafter.advance(0, NO_TAPS, [3])
    drafter.finish(0)
    for key in (1, 2):
        lead_to(drafter, key, 2)
        drafter.observe(key, Tree([2], [ROOT], [], 0), np.full((1, 320), value, np.float32))
        drafter.advance(key, NO_TAPS, [3])
        assert 0 < next(drafter.propose([key])[0]).probability <= 1
        drafter.finish(key)
    tokens, evidence = history.candidates(np.int32([2]), np.int32([]), 10)
    assert tokens[0] == 3
    assert np.isfinite(evidence).all()


def test_the_scorer_learns_that_copying_misleads_on_this_traffic():
    drafter, probabilities = Mixture(History(4096)), []
    for request in range(100):
        first = 1000 + 100 * request
        drafter.start(0, [*range(first, first + 20), *range(first, first + 10)], Sampling())
        probabilities.append(next(drafter.propose([0])[0]).probability)
        drafter.advance(0, NO_TAPS, [first + 50])
        drafter.finish(0)
    assert probabilities[-1] < probabilities[0] / 2


def test_only_what_is_handed_to_a_tenants_histories_is_kept_and_only_by_that_tenant():
    histories = Histories({"red": (), "blue": ()})
    opened = histories.open("", lambda: History(4096))
    drafter = Mixture(ReadOnlyHistory(opened["red"]))
    reject_a_secret(drafter)
    completion = completed(drafter)
    assert not knows_the_secret(opened["red"]), "as with store: false"
    histories.learn("red", completion)
    another_bundles = histories.open("another", lambda: History(4096))
    for one in (opened, another_bundles):
        assert (knows_the_secret(one["red"]), knows_the_secret(one["blue"])) == (True, False)


def test_an_unstored_request_leaves_no_trace_in_tables_or_scorer(model):
    histories = Histories({"red": ()})
    history = histories.open("", lambda: History(4096))["red"]
    before = everything(history)
    [reply] = eager_engine(model).run([REQUEST], Mixture(ReadOnlyHistory(history)))
    assert everything(history) == before
    reply.history_update()
    assert everything(history) != before


def test_forgetting_drops_the_predictions_and_the_updates_of_running_requests():
    histories = Histories({"red": (), "blue": ()})
    opened = histories.open("", lambda: History(4096))
    drafters = {tenant: Mixture(ReadOnlyHistory(history)) for tenant, history in opened.items()}
    for tenant, drafter in drafters.items():
        reject_a_secret(drafter)
        histories.learn(tenant, completion := completed(drafter))
    reject_a_secret(drafters["red"])
    histories.forget("red", [reply_of(completion)])
    histories.learn("red", completed(drafters["red"]))
    assert (knows_the_secret(opened["red"]), knows_the_secret(opened["blue"])) == (False, True)
    reject_a_secret(drafters["red"])
    histories.learn("red", completed(drafters["red"]))
    assert knows_the_secret(opened["red"])


@pytest.mark.parametrize("fault", ["callback", "observer"])
def test_a_failed_request_teaches_nothing(model, fault):
    history, recorder, tokens = History(4096), Recorder(), []
    if fault == "observer":
        recorder.on_finish = lambda *_: 1 / 0
    before, engine = everything(history), eager_engine(model, observer=recorder)

    def on_tokens(new, _):
        tokens.extend(new)
        assert fault != "callback" or len(tokens) < 20

    engine.submit(REQUEST, Mixture(history), on_tokens=on_tokens)
    [reply] = drain(engine).values()
    assert (reply.finish_reason, reply.history_update, len(tokens) >= 20) == ("error", None, True)
    assert everything(history) == before


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_it_changes_no_bit(model, temperature):
    sampling = replace(REQUEST.sampling, temperature=temperature)
    requests = [Request((9, 8, last), sampling) for last in (7, 6, 7, 5)]
    drafted = list(eager_engine(model, batch=2).run(requests, Mixture(History(4096))))
    assert visible(drafted) == visible(model.engine().run(requests))
    assert len(drafted[2].rounds) < 20


class Knowing:
    """A further head, which knows that each token is followed by the next number."""

    proposer, tap_layers, scorer = "network", (2, 3), None

    def __init__(self):
        self.source, self.taps, self.waves = self, [], []

    def open(self, sampling):
        return None

    def extend(self, feed, taps):
        self.taps.append(taps)

    def begin_round(self, feeds, states):
        vocabulary = _drafting.DraftVocabulary(np.arange(320, dtype=np.int32), 320)

        def forecast(depth, requests, parents, tokens, asked):
            self.waves.append(sorted(set(requests.tolist())))
            logits = 20 * np.eye(321, dtype=np.float32)[(tokens + 1) % 320]
            return vocabulary.describe(logits, 0.0, depth, requests, tokens, asked, [], (0.0, 0.0))

        return forecast, 3

    def close(self, feed):
        pass


def test_a_further_head_joins_the_network_and_is_asked_once_for_each_depth(model):
    drafter = Mixture(History(4096), model.network(random_drafter()), heads=[head := Knowing()])
    assert drafter.tap_layers == (1, 3, 2)
    taps = np.random.default_rng(0).standard_normal((1, 3, 128), np.float32)
    for key in (0, 1):
        drafter.start(key, [5], Sampling())
        drafter.advance(key, taps, [100 * key + 10])
    assert np.array_equal(head.taps[0], taps[:, [2, 1]])
    assert [next(tree).token for tree in drafter.propose([0, 1])] == [11, 111]
    assert head.waves == [[0, 1]] * 3
    assert next(drafter.propose([0], NO_LIMITS._replace(resting=[head]))[0]).token != 11
    assert len(head.waves) == 3


def test_a_useless_network_rests_while_history_goes_on(model, monkeypatch):
    network, now, passes = model.network(random_drafter()), [0.0], []
    blocks, forward = network.blocks, model.target.forward

    def charged(seconds, work, *arguments):
        now[0] += seconds
        passes.append(work)
        return work(*arguments)

    monkeypatch.setattr(network, "blocks", lambda *arguments: charged(0.3, blocks, *arguments))
    monkeypatch.setattr(model.target, "forward", lambda *arguments: charged(1, forward, *arguments))
    engine = Engine(model.target, model.checkpoint.tokenizer, costs=CostCurve(), clock=lambda: now[0])
    request = replace(REQUEST, sampling=replace(REQUEST.sampling, max_tokens=200))
    replies = list(engine.run([request] * 3, Mixture(History(1 << 14), network)))
    assert 0 < passes.count(blocks) < passes.count(forward) / 3
    assert len(replies[-1].rounds) < 50
