import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from captures.synthetic_traffic import Traffic, assert_holds, open_writer, reissue_receipt, traffic
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.captures import assemble
from leadout.errors import CaptureError, OptionError


def segment(whole, kept, good, abandoned=0, finish_reason="cancelled"):
    """Goes on after `kept` tokens of the reply, with `good` more of them and then some that go astray."""
    prompt = whole.request.prompt_token_ids + tuple(whole.completion.token_ids[:kept])
    tokens = whole.completion.tokens[kept : kept + good]
    tokens += (replace(whole.completion.tokens[0], id=whole.completion.tokens[0].top_ids[0]),) * abandoned
    inputs = [*prompt, *(token.id for token in tokens)][:-1]
    taps = np.full((len(inputs), *whole.taps.shape[1:]), 9, np.float32)
    # Rows that an earlier segment has, and those of the abandoned tail, must never reach the shards.
    fresh = slice(len(prompt) if kept else 0, min(len(prompt) + good, len(inputs)))
    taps[fresh] = whole.taps[fresh]
    completion = replace(
        whole.completion, prompt_token_ids=prompt, tokens=tokens, finish_reason=finish_reason
    )
    return Traffic(replace(whole.request, prompt_token_ids=prompt), completion, inputs, taps)


def write_in_segments(root, whole, cuts, window=512):
    with open_writer(root, window=window) as writer:
        kept = 0
        for good, abandoned in cuts:
            writer.suspend("a")
            segment(whole, kept, good, abandoned).play(writer)
            kept += good
        segment(whole, kept, len(whole.completion.tokens) - kept, finish_reason="length").play(writer)
    assert not writer.dropped


@settings(max_examples=15)
@given(
    cuts=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 80)), min_size=1, max_size=3),
    window=st.sampled_from([1, 8, 512]),
)
def test_a_resumed_segment_replaces_the_abandoned_tail_and_nothing_else(tmp_path_factory, cuts, window):
    folder, whole = tmp_path_factory.mktemp("segments"), traffic("a", generated=130)
    write_in_segments(folder / "capture", whole, cuts, window)
    assert_holds(assemble(folder / "capture", folder / "shards").split("train")[0], whole, window)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    root = tmp_path_factory.mktemp("resumed") / "capture"
    write_in_segments(root, traffic("a", generated=12), [(3, 3)])
    return root


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"replaced_rows": []}, "changes position 8 without replacing it"),
        ({"replaced_rows": [{"position": 7, "seg": 0}]}, "wrongly replaces position 7"),
        ({"replaced_rows": [{"position": 8, "seg": 0}] * 2}, "wrongly replaces position 8"),
        ({"replaced_rows": [{"position": 12, "seg": 0}]}, "wrongly replaces position 12"),
        ({"replaced_rows": [{"position": 99, "seg": 0}]}, "wrongly replaces position 99"),
        ({"replaced_rows": [{"position": 8, "seg": 1}], "seg": 2}, "wrongly replaces position 8"),
        ({"seg": 0}, "wrongly replaces position 8"),
        ({"dup_rows": 9}, "miscounts"),
        ({"dup_rows_differing": 11}, "miscounts"),
        ({"tag_r0": 1}, "does not fit its prompt"),
    ],
)
def test_a_ledger_that_breaks_the_write_rule_is_refused(resumed, tmp_path, changes, cause):
    folder = shutil.copytree(resumed, tmp_path / "capture") / "part-000000/a"
    first, second = map(json.loads, (folder / "ledger.jsonl").read_text().splitlines())
    assert [row["position"] for row in second["replaced_rows"]] == [8, 9]
    assert (second["dup_rows"], second["dup_rows_differing"]) == (10, 10)
    (folder / "ledger.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(second | changes)}\n")
    reissue_receipt(folder)
    with pytest.raises(CaptureError, match=f"sequence a: .*{cause}"):
        assemble(tmp_path / "capture", tmp_path / "shards")


def test_only_its_own_text_continues_a_sequence_and_closing_keeps_it(tmp_path):
    interrupted = traffic("a", finish_reason="cancelled")
    with open_writer(tmp_path / "capture") as writer:
        writer.suspend("a")
        interrupted.play(writer)
        with pytest.raises(OptionError, match="does not continue"):
            traffic("a", 1, prompt=7).play(writer)
    assert_holds(assemble(tmp_path / "capture", tmp_path / "shards").split("train")[0], interrupted)
