"""What the trainer learns must survive serving, export and import, in each block layout."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from training.runs import train_dspark
from training.teacher_forcing import teacher_forced_drafts

import leadout
from leadout.bundles import read_bundle
from leadout.drafters.dspark_weights import (
    CONFIDENCE,
    CONFIDENCE_BIAS,
    HEAD,
    MARKOV_IN,
    MARKOV_OUT,
    NO_WINDOW,
    DSparkWeights,
)
from leadout.export import export_drafter, import_drafter
from leadout.weights.buffers import DType

PROMPT = 12
LAYOUTS = [{}, {"window": NO_WINDOW, "sample_from_anchor": False, "causal": True}]


@pytest.fixture(scope="module")
def counting(model):
    """Texts that count round a ring in strides of 1 or 3, so that the Markov head alone cannot follow."""
    codes = np.random.default_rng(0).standard_normal((320, 2, 128), np.float32)

    def sequence(first):
        tokens = (100 + (first + np.arange(40) * (1, 3)[first % 2]) % 10).astype(np.int32)
        return SimpleNamespace(
            name=str(first),
            tokens=tokens,
            gen_start=PROMPT,
            first_row=0,
            temperature=0.0,
            synthetic=False,
            top_ids=tokens[PROMPT:, None] + np.arange(20, dtype=np.int32),
            top_logprobs=np.tile(np.float32([0] + [-12] * 19), (len(tokens) - PROMPT, 1)),
            taps=lambda: codes[tokens],
        )

    sequences = [sequence(first) for first in range(4)]
    return SimpleNamespace(target=model.checkpoint.identity, tap_layers=(1, 3), split=lambda _: sequences)


@pytest.mark.parametrize("from_anchor", [True, False])
@pytest.mark.slow
def test_a_drafter_that_counts_is_fully_accepted_after_import(
    from_anchor, counting, trained, acceptance, bundle_of, imported, target, tmp_path
):
    weights, sequences = trained(counting, steps=120, sample_from_anchor=from_anchor), counting.split("train")
    for format in ("gguf", "deepspec", "speculators"):
        back = imported(export_drafter(bundle_of(weights), target, tmp_path / format, format=format).path)
        assert all(acceptance(back, sequence).all() for sequence in sequences)
    confused = replace(
        weights, config=weights.config.model_copy(update={"sample_from_anchor": not from_anchor})
    )
    assert acceptance(confused, sequences[0]).mean() < 0.8


@pytest.mark.parametrize("layout", LAYOUTS)
def test_trainer_server_and_export_agree_at_each_position(
    layout, traffic, trained, acceptance, bundle_of, imported, model, target, tmp_path
):
    weights, sequences = trained(traffic, **layout), [*traffic.split("train"), *traffic.split("dev")]
    back = imported(export_drafter(bundle_of(weights), target, tmp_path / "out").path)
    by_trainer = []
    for sequence in sequences:
        logits = teacher_forced_drafts(weights, model.checkpoint, sequence).logits
        wanted = np.lib.stride_tricks.sliding_window_view(sequence.tokens[sequence.gen_start + 1 :], 4)
        by_trainer.append((weights.draft_token_ids[logits.argmax(-1)][: len(wanted)] == wanted).cumprod(1))
    shares = np.vstack(by_trainer).mean(0)
    assert shares[0] > 0.3
    for served in (weights, back):
        assert np.vstack([acceptance(served, each) for each in sequences]).mean(0) == pytest.approx(
            shares, abs=0.03
        )


@pytest.mark.parametrize("layout", [{"sample_from_anchor": False}, {"causal": True}, *LAYOUTS[1:]])
def test_the_trainer_computes_what_is_served(layout, random_drafter, counting, head_outputs, model):
    weights, sequence = random_drafter(**layout), counting.split("train")[0]
    logits, anchor = teacher_forced_drafts(weights, model.checkpoint, sequence).logits[20], PROMPT + 20
    served = head_outputs(weights, sequence.taps()[:anchor], sequence.tokens[anchor:][:4].tolist(), DType.F32)
    assert np.ptp(served[:, :-1] - logits, axis=1).max() < 0.01


def test_an_imported_dflash_drafter_serves_and_trains_on(
    random_drafter, bundle_of, edit_folder, traffic, recurring, chain_length, model, target, tmp_path
):
    weights = random_drafter(**LAYOUTS[1])
    folder = export_drafter(bundle_of(weights), target, tmp_path / "out", format="deepspec").path
    absent = [HEAD, MARKOV_IN, MARKOV_OUT, CONFIDENCE, CONFIDENCE_BIAS, "d2t"]
    edit_folder(folder, {"draft_vocab_size": None}, dict.fromkeys(absent))
    bundle = import_drafter(folder, target, tmp_path / "back").bundle

    sampling = leadout.Sampling(max_tokens=24)
    plain, drafted = (
        next(leadout.generate(model, ["The road"], drafter=choice, sampling=sampling))
        for choice in ("none", bundle)
    )
    assert drafted.token_ids == plain.token_ids

    start, sequences = DSparkWeights.from_files(read_bundle(bundle).files), traffic.split("train")
    after = train_dspark(
        recurring(traffic), model.checkpoint, seconds=60, threads=1, steps=40, start=start
    ).weights
    assert after.config == start.config
    assert after.tensors[MARKOV_OUT].any()
    assert chain_length(after, sequences) > chain_length(start, sequences) + 0.2
