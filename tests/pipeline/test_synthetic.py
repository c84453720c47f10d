"""Varied traffic gives way to made-up prompts, and only those are marked as free to learn."""

from dataclasses import replace

import pytest

import leadout
from leadout.captures import CaptureWriter
from leadout.pipeline import synthetic
from leadout.pipeline.capture import CapturePlan, capture_requests
from leadout.pipeline.requests import usable_requests
from leadout.prompts import Thinking
from leadout.training.destination import Destination

PROMPTS = [f"Who leads stage {number}, {word}?" for number, word in enumerate("abcdefgh")]
VARIED = leadout.Sampling(max_tokens=12, temperature=5.0, ignore_end_tokens=True)
ALIKE = replace(VARIED, temperature=0.0, logit_bias={100: 100.0})
PLAN = CapturePlan(passes=5, synthetic=6)


@pytest.fixture(scope="module")
def model(tiny_model):
    return leadout.Model(tiny_model, threads=1)


@pytest.fixture
def with_words(monkeypatch):
    """The tiny vocabulary has too few."""
    monkeypatch.setattr(synthetic, "_topics", lambda vocabulary: (["wheel", "hill"] * 100, ["Roubaix"] * 200))
    monkeypatch.setattr(synthetic, "JUDGED_TOKENS", 60)
    monkeypatch.setattr(synthetic, "MAX_TOKENS", 8)


def capture(model, folder, sampling, plan=PLAN):
    requests = usable_requests(model, PROMPTS, sampling)
    return capture_requests(model, requests, Destination(folder / "capture", resume=True), plan)


@pytest.mark.usefixtures("with_words")
def test_varied_traffic_is_followed_by_prompts_that_hold_none_of_it(model, tmp_path):
    assert capture(model, tmp_path, VARIED).sequences == 5 * len(PROMPTS) + 6
    shards = leadout.assemble(tmp_path / "capture", tmp_path / "shards", dev_fraction=0.9)
    assert shards.split("dev") and not any(one.synthetic for one in shards.split("dev"))
    assert sum(one.synthetic for one in shards.split("train")) == 6
    for one in shards.split("train"):
        assert one.synthetic != (
            "Who leads" in model.checkpoint.tokenizer.decode(one.tokens[: one.gen_start])
        )


@pytest.mark.usefixtures("with_words")
def test_traffic_that_recurs_keeps_all_the_time(model, tmp_path):
    assert capture(model, tmp_path, ALIKE).sequences == 5 * len(PROMPTS)


@pytest.mark.usefixtures("with_words")
def test_a_resumed_run_judges_by_what_is_stored_and_repeats_nothing(model, tmp_path):
    capture(model, tmp_path, VARIED, CapturePlan())
    late = replace(PLAN, traffic_seconds=-1, passes=1)
    for _ in range(2):
        assert capture(model, tmp_path, VARIED, late).sequences == len(PROMPTS) + 6


@pytest.mark.usefixtures("with_words")
def test_the_switch_comes_when_its_time_is_up_and_the_traffic_goes_on_after_it(model, tmp_path, monkeypatch):
    capture(model, tmp_path, VARIED, CapturePlan())
    names, attribute = [], CaptureWriter.attribute
    monkeypatch.setattr(
        CaptureWriter,
        "attribute",
        lambda self, name, **about: attribute(self, name, **about) or names.append(name),
    )
    capture(model, tmp_path, VARIED, replace(PLAN, traffic_seconds=-1, passes=2))
    assert "".join(name[0] for name in names) == "s" * 6 + "p" * len(PROMPTS)


@pytest.mark.usefixtures("with_words")
def test_they_think_as_the_traffic_does_but_take_none_of_its_text(tiny_model):
    model = leadout.Model(tiny_model, threads=1)
    traffic = Thinking(template_kwargs={"enable_thinking": False, "thinking": "secret", "rules": "secret"})
    [request] = synthetic.synthetic_requests(model, 1, traffic)
    assert request.prompt.thinking == Thinking(template_kwargs={"enable_thinking": False})
    model.chat.install_template("A secret. {{ messages[0].content }}")
    assert not list(synthetic.synthetic_requests(model, 1, traffic))


def test_topics_are_whole_words(model):
    vocabulary = [
        b" wheel",
        b" wheels",
        b" consid",
        b" Roubaix",
        b" Wheels",
        b" Flande",
        b" Flanders",
        b"\xff",
    ]
    assert synthetic._topics(vocabulary) == (["wheel"], ["Roubaix", "Flanders"])
    assert not list(synthetic.synthetic_requests(model, 5, Thinking()))
