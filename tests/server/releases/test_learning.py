import signal
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
from drafters.untrained import random_drafter
from server.processes import eventually
from server.releases.rig import KEY, POLICY, REQUESTS, foresees

from leadout.bundles import new_bundle, read_bundle, save_bundle, signed
from leadout.captures import CaptureWriter
from leadout.drafters.history import HISTORY_FILE, pack_counts
from leadout.drafters.recurrence import recurring_ngrams
from leadout.server.releases import trainer
from leadout.server.releases.online_training import (
    CREDIT_SECONDS,
    TURN_SECONDS,
    OnlineTraining,
    PausableProcess,
)
from leadout.server.releases.rounds import RoundPlan, Start, TrainingRound, plan_round
from leadout.server.releases.state import Plan
from leadout.server.releases.trainer import train_round, with_common_tokens

START = Start(folder=Path("earlier"))


def test_rounds_start_warm_on_the_newest_tokens_until_the_network_is_outgrown():
    young, grown = dict.fromkeys(range(3, 23), 1000), dict.fromkeys(range(50), 10_000)
    cold, warm = plan_round(young, 2000, None, "", 0), plan_round(young, 2000, START, "", 5000)
    assert (cold.first_part, cold.last_part, cold.born_with) == (3, 22, 20_000)
    assert (warm.first_part, warm.start, warm.born_with) == (15, START, 5000)
    reborn = plan_round(grown, 2000, START, "", 5000)
    assert (reborn.first_part, reborn.start) == (0, None)
    assert plan_round(grown, 2000, START, "", reborn.born_with).start == START
    assert plan_round(grown, 2000, START, "an operator's bundle", 5000).start == START


def test_new_tokens_get_rows_and_known_ones_keep_theirs(model):
    weights, counts = random_drafter(), np.zeros(320, np.float32)
    embedding = model.checkpoint.tensors["embed_tokens.weight"]
    assert with_common_tokens(weights, counts, embedding) is weights
    counts[[1, 319]] = 5
    grown = with_common_tokens(weights, counts, embedding)
    kept = np.isin(grown.draft_token_ids, weights.draft_token_ids)
    assert {1, 319} <= set(grown.draft_token_ids)
    assert grown.pointer is weights.pointer
    for name in ("lm_head.weight", "markov_head.markov_w2.weight"):
        assert (grown.tensors[name][kept] == weights.tensors[name]).all()


def test_the_child_stands_still_while_anyone_holds_it_and_then_goes_on(tmp_path):
    log = tmp_path / "log"
    counter = "import time\nfor n in range(10**6): print(n, flush=True); time.sleep(0.001)"
    with closing(PausableProcess()) as child:
        child.start([sys.executable, "-c", counter], log)
        eventually(log.read_text)
        with child.paused():
            with child.paused():
                pass
            time.sleep(0.1)
            before = log.read_text()
            time.sleep(0.1)
            assert log.read_text() == before
        eventually(lambda: log.read_text() != before)
    assert log.read_text().startswith(before)


class Simulated:
    """A trainer and an engine on a clock of their own. The child only notes whether it is stopped."""

    def __init__(self, share, overshoot=1.0):
        self.now = self.trained = self.waited = 0.0
        self._stopped, self._overshoot = False, overshoot
        self.trainer = PausableProcess(share, lambda: self.now, self._sleep)

    def start(self, monkeypatch, log):
        child = MagicMock(send_signal=lambda number: setattr(self, "_stopped", number == signal.SIGSTOP))
        monkeypatch.setattr("subprocess.Popen", lambda *_, **__: child)
        self.trainer.start([], log)

    def wait(self, seconds):
        self.now += seconds
        self.trained += 0 if self._stopped else seconds

    def serve(self, seconds, step=0.02):
        with self.trainer.paused():
            for _ in range(round(seconds / step)):
                self.wait(step)
                self.trainer.give_turn()

    def _sleep(self, seconds):
        self.waited += seconds * self._overshoot
        self.wait(seconds * self._overshoot)


@pytest.mark.parametrize(("share", "overshoot"), [(0, 1), (0.05, 1), (0.05, 3), (0.5, 1)])
def test_a_server_that_is_never_idle_trains_for_its_share_and_no_longer(
    share, overshoot, monkeypatch, tmp_path
):
    server = Simulated(share, overshoot)
    server.start(monkeypatch, tmp_path / "log")
    server.serve(200)
    assert server.trained == server.waited
    assert 0.9 * share * server.now <= server.trained <= share * server.now + overshoot * TURN_SECONDS


def test_no_reply_waits_for_a_trainer_that_has_idle_time_or_no_work(monkeypatch, tmp_path):
    server = Simulated(0.05)
    server.serve(2 * CREDIT_SECONDS)
    server.start(monkeypatch, tmp_path / "log")
    for _ in range(10):
        server.serve(30)
        server.wait(2)
    assert not server.waited
    server.wait(3600)
    server.serve(CREDIT_SECONDS + 5)
    assert server.waited, "an idle hour is not saved up"


def test_a_long_step_is_followed_by_one_turn(monkeypatch, tmp_path):
    server = Simulated(0.05)
    server.start(monkeypatch, tmp_path / "log")
    with server.trainer.paused():
        server.serve(600, step=600)
        server.serve(1)
    assert server.waited == TURN_SECONDS


@pytest.fixture
def capture(model, tmp_path):
    (tmp_path / "state").mkdir(exist_ok=True)
    with CaptureWriter(tmp_path / "state/capture", model.checkpoint.identity, (1, 3)) as writer:

        def add(label, requests=REQUESTS[:4]):
            named = [replace(request, name=f"{label}{n}") for n, request in enumerate(requests)]
            list(model.engine(observer=writer).run(named))
            writer.seal()

        yield add


class InProcess(PausableProcess):
    """Trains when the test says so."""

    pid = status = None

    def start(self, command, log):
        self.pid, self.round = 1, TrainingRound(log.parent)

    def reap(self):
        status, self.status = self.status, None
        self.pid = None if status is not None else self.pid
        return status


def test_rounds_follow_the_traffic_and_outlast_a_restart(rig, model, capture, good, tmp_path):
    state = tmp_path / "state"

    def restart():
        learning = OnlineTraining(state, model, rig.base, rig.releases, Plan.of(POLICY.rollout), 150)
        learning.trainer = InProcess()
        learning.advance()
        return learning

    def train(learning):
        train_round(learning.trainer.round, state / "capture", model.checkpoint, 1)
        learning.trainer.status = 0
        learning.advance()
        return learning.trainer.round

    assert not restart().status.training
    capture("a")
    assert restart().status.training
    learning = restart()
    first = train(learning)
    candidate = rig.releases.state.candidate.bundle
    assert (rig.events, candidate.origin) == (["trained", "staged"], "learner")
    assert candidate.signer.startswith("server-")
    assert HISTORY_FILE not in read_bundle(first.drafter).files, "no tenant's replies travel in it"
    assert not first.shards.exists()

    rig.releases.roll_back()
    learning = restart()
    assert (rig.events[-1], learning.status.training) == ("withdrawn", None)
    capture("b")
    learning.advance()
    assert train(learning).plan().start.folder == first.drafter
    assert not first.folder.exists()

    counts = pack_counts(recurring_ngrams((np.int32([number, 7, 8, 9]), 1) for number in range(3)))
    files = {**read_bundle(good).files, HISTORY_FILE: counts}
    counted = first.folder.parents[1] / "counted"
    save_bundle(signed(new_bundle(counted, files, model.checkpoint.identity, {}), KEY), counted)
    rig.stage(counted, "default", force=True)
    capture("c")
    learning.advance()
    assert read_bundle(train(learning).drafter).files[HISTORY_FILE] == counts

    capture("d")
    learning.advance()
    learning.trainer.status = 1
    learning.advance()
    assert (rig.last.event, learning.status.training) == ("failed", None)


def test_the_scorer_meets_the_replies_from_before_its_round(capture, replies, model, tmp_path, monkeypatch):
    capture("a")
    capture("b", REQUESTS[4:8])
    work, histories = TrainingRound(tmp_path / "round-1"), []
    work.folder.mkdir()
    plan = RoundPlan(first_part=1, last_part=1, passes=1, start=None, root="", born_with=160)
    work.plan_file.write_text(plan.model_dump_json())
    monkeypatch.setattr(trainer, "best_mixture", lambda shards, history, *_: histories.append(history()))
    train_round(work, tmp_path / "state/capture", model.checkpoint, 1)
    assert [foresees(histories[0], reply) for reply in (*replies[:4], replies[8])] == [True] * 4 + [False]


def test_lesson_v1(tmp_path):
    """Every release must open this as it is."""
    work = TrainingRound(tmp_path / "round-2")
    work.folder.mkdir()
    work.plan_file.write_text(
        '{"format":"leadout.lesson.v1","first_part":3,"last_part":4,"passes":2,'
        '"start":{"folder":"earlier","id":null},"root":"","born_with":4051}'
    )
    assert (work.plan().last_part, work.plan().start) == (4, START)
