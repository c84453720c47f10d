import os
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

import leadout
from leadout.decoding.requests import Completion, Request, Round, Token
from leadout.errors import PeerError
from leadout.pipeline.bench import Lap, race, speed_ratio, standings
from leadout.pipeline.llama_server import fastest_options
from leadout.progress import silent


def test_contenders_take_turns_and_meet_each_prompt_once():
    calls = []
    contenders = {
        name: lambda group, name=name: calls.append(name + group[0].name) or Lap(1, 1, 1) for name in "abc"
    }
    race(contenders, [Request((1, 2), name=str(i)) for i in range(3)], batch=1, on_progress=silent)
    assert " ".join(calls) == "a b c a0 b0 c0 b1 c1 a1 c2 a2 b2"


def test_the_peer_gets_each_option_that_helps_it_and_none_that_it_lacks():
    @contextmanager
    def start(options):
        if "ngram-mod" in options:
            raise PeerError("unknown option")
        speed = 10 + ("--load-mode" in options) - ("--flash-attn" in options) + ("ngram-cache" in options)
        yield lambda requests: Lap(speed, 1, 1)

    assert fastest_options(start, [Request((1, 2))], 1) == "--load-mode none --spec-type ngram-cache"


def test_a_slow_peer_has_a_shorter_heat_and_the_same_prompts_in_every_try():
    met = {}

    @contextmanager
    def start(options):
        yield lambda group: met.setdefault(options, []).append(group[0].name) or Lap(1, 10, 10)

    fastest_options(start, [Request((1, 2), name=str(i)) for i in range(50)], 1)
    assert len(met) > 1
    assert set(map(tuple, met.values())) == {("0", "9")}


def test_speed_is_all_tokens_over_all_seconds():
    baseline = [Lap(10, 1, 9), Lap(90, 9, 9)] * 5
    ratio = speed_ratio([Lap(10, 0.1, 9), Lap(90, 4.9, 9)] * 5, baseline)
    assert ratio.value == pytest.approx(2)
    assert 90 / 49 <= ratio.interval[0] < 2 < ratio.interval[1] < 10
    assert speed_ratio([Lap(10, 0.1, 9), Lap(90, 4.9, 9)], baseline[:2], batch=4).value == pytest.approx(1)


def test_prompt_speed_is_given_only_for_one_request_at_a_time():
    laps = {"plain": [Lap(9, 1, 2, (), 100, 1), Lap(9, 1, 4, (), 500, 3)]}
    assert standings(laps, 1)[0].prompt_tokens_per_second == 150
    assert standings(laps, 2)[0].prompt_tokens_per_second is None


def test_one_changed_bit_is_not_identical():
    tokens = (Token(1, -0.5), Token(2, -0.25, proposer="history"), Token(3, -1.0), Token(4, -1.0))
    reply = Completion((1,), tokens, "abcd", "length", (Round(3, 2, 1), Round(1, 1, 0)), 1.0)
    changed = replace(reply, tokens=(*tokens[:3], Token(4, -1.0000001)))
    _, drafted = standings(
        {"plain": [Lap(6, 2, 2, (reply, reply))], "x": [Lap(6, 1, 1, (reply, changed))]}, 1
    )
    assert (drafted.identical, drafted.tokens_per_round, drafted.drafted_per_round) == (1, 1.5, 2)
    assert drafted.acceptance_by_position[:2] == (0.5, 0)


@pytest.mark.slow
def test_llama_server_runs_beside_us(tiny_model, tiny_gguf):
    if not (folder := os.environ.get("LEADOUT_LLAMA_CPP")):
        pytest.skip("set LEADOUT_LLAMA_CPP to a build of llama.cpp")
    model, program = leadout.Model(tiny_gguf(tiny_model), threads=1), Path(folder) / "bin" / "llama-server"
    options = {
        "sampling": leadout.Sampling(max_tokens=12, ignore_end_tokens=True),
        "llama_server": program,
        "raw": True,
    }
    result = leadout.bench(model, ["The rider", "The team"], **options)
    assert result["llama.cpp"].tokens == result["plain"].tokens == 22
    with pytest.raises(PeerError, match="exited with status"):
        leadout.bench(model, ["The rider"], llama_args=["--no-such-option"], **options)
