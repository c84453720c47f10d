"""Every native family against transformers, against llama.cpp, and against its own plain decoding."""

import hashlib
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers
from backends.families import VARIANTS, folder_of, in_mxfp4, rewritten, with_mtp_head
from backends.passes import branch, chain, random_tokens, read, reference, relative_errors
from drafter_fakes import Scripted, eager_engine, visible

import leadout
from leadout.backends.native import NativeTarget
from leadout.decoding.protocols import ROOT, Segment
from leadout.decoding.requests import Request
from leadout.kernels import open_backend, usable_kernel_sets
from leadout.weights.any_folder import read_any_folder
from leadout.weights.any_gguf import read_any_gguf
from leadout.weights.buffers import DType
from leadout.weights.checkpoint import open_checkpoint, open_native_checkpoint

TAPS = (1, 3)
TOKENS = random_tokens(60)


def load(path, kernel_set=None, weights=None, threads=1):
    return NativeTarget(open_native_checkpoint(path), open_backend(threads, kernel_set), weights)


def assert_close(actual, expected, *, routed, tolerance):
    """With experts, rounding can turn a near tie the other way, which the rows after it feel too."""
    errors = relative_errors(actual, expected)
    assert (np.median(errors) if routed else errors.max()) < tolerance


def assert_known_as_before(path, files, read_any):
    """As on the backends that ran it first, so that stored captures, bundles and intents still match."""
    identity, (sizes, tokenizer, _) = open_native_checkpoint(path).identity, read_any(path)
    digests = b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)
    assert identity.weights_sha256 == hashlib.sha256(digests).hexdigest()
    named = {name: getattr(sizes, name) for name in ("family", "layers", "hidden", "vocab")}
    assert identity.fit.model_dump() == named | {"tokenizer_sha256": tokenizer.sha256}


@pytest.fixture
def half_cache(monkeypatch):
    """Makes transformers keep keys and values in 16 bits too, so that both choose the same experts."""
    update = transformers.Cache.update

    def rounded(cache, keys, values, *rest, **named):
        return update(cache, keys.half().float(), values.half().float(), *rest, **named)

    monkeypatch.setattr(transformers.Cache, "update", rounded)


@pytest.mark.usefixtures("half_cache")
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_folder_agrees_with_transformers_and_keeps_its_identity(tiny_folder, variant):
    folder = folder_of(tiny_folder, variant)
    checkpoint, expected = open_checkpoint(folder), reference(folder, TOKENS, TAPS)
    for kernel_set in usable_kernel_sets():
        target = load(folder, kernel_set)
        for actual, wanted in zip(read(target, TOKENS, TAPS, 23), expected, strict=True):
            assert relative_errors(actual, wanted).max() < 0.002
    stored = read_any_folder(folder)[2]["embed_tokens.weight"].read().rows(TOKENS)
    assert np.array_equal(target.embed(TOKENS), stored)
    assert np.array_equal(checkpoint.tensors["embed_tokens.weight"].rows(TOKENS), stored)
    assert_known_as_before(folder, [folder / "model.safetensors"], read_any_folder)


@pytest.mark.usefixtures("half_cache")
def test_the_clamps_of_gpt_oss_agree_with_transformers(tiny_folder, tmp_path):
    def large(tensors):
        return {
            name: values * (8 if name.endswith("gate_up_proj") else 1) for name, values in tensors.items()
        }

    folder = rewritten(tiny_folder("gpt_oss"), tmp_path / "large", large)
    assert (
        relative_errors(read(load(folder), TOKENS, (1,))[1], reference(folder, TOKENS, (1,))[1]).max() < 0.002
    )


@pytest.mark.usefixtures("half_cache")
def test_a_short_text_takes_the_short_factors_as_in_transformers(tiny_folder):
    folder = folder_of(tiny_folder, "phi4-mini")
    target = load(folder)
    tokens = TOKENS[: target.short_context]
    assert len(tokens) == 32
    assert relative_errors(read(target, tokens, short=True)[0], reference(folder, tokens)[0]).max() < 0.002


@pytest.mark.usefixtures("half_cache")
def test_a_reply_that_outgrows_the_short_factors_goes_on_as_in_transformers(tiny_folder):
    folder, sampling = (
        folder_of(tiny_folder, "phi4-mini"),
        leadout.Sampling(max_tokens=8, ignore_end_tokens=True),
    )
    [reply] = leadout.Model(folder, threads=1).engine().run([Request(tuple(TOKENS[:29]), sampling)])
    for count, token in enumerate(reply.tokens):
        logits = reference(folder, [*TOKENS[:29], *reply.token_ids[:count]])[0][-1]
        assert token.logprob == pytest.approx(logits[token.id] - np.logaddexp.reduce(logits), abs=0.005)


@pytest.mark.parametrize("variant", VARIANTS)
def test_absent_keys_mean_what_they_mean_to_transformers(tiny_folder, tmp_path, variant):
    """Leaves out each key that has transformers' default."""
    folder = folder_of(tiny_folder, variant)
    defaults = json.loads(
        transformers.AutoConfig.for_model(VARIANTS[variant][0]).to_json_string(use_diff=False)
    )
    kept = {"model_type", "rope_parameters", "per_layer_config"}

    def sparse(config):
        return {
            key: value for key, value in config.items() if key in kept or defaults.get(key, kept) != value
        }

    shorter = rewritten(folder, tmp_path / "sparse", dict, sparse)
    assert open_native_checkpoint(shorter).architecture == open_checkpoint(folder).architecture


@pytest.mark.parametrize("variant", VARIANTS)
def test_random_trees_in_a_batch_give_the_bits_of_plain_decoding(tiny_folder, variant):
    folder, chance = folder_of(tiny_folder, variant), random.Random(variant)
    for kernel_set in usable_kernel_sets():
        weights = chance.choice([None, DType.Q8_0])
        busy, lone = (load(folder, kernel_set, weights, threads) for threads in (2, 1))
        texts = {busy.open(): random_tokens(length, length) for length in (1, 14, 70)}
        busy.forward([chain(cache, text) for cache, text in texts.items()], ())
        for cache, text in texts.items():
            busy.commit(cache, range(len(text)))
        seen = []
        for _ in range(6):
            segments = []
            for cache in chance.sample(list(texts), 2):
                parents = [
                    chance.randint(max(ROOT, row - 4), row - 1) for row in range(chance.randint(1, 20))
                ]
                segments.append(
                    Segment(cache, chance.choices(range(320), k=len(parents)), parents, len(parents))
                )
            (logits, taps), first = busy.forward(segments, TAPS), 0
            for segment in segments:
                if chance.random() < 0.85:  # Otherwise the next pass must forget it.
                    text, rows = (
                        texts[segment.cache],
                        branch(segment.parents, chance.randrange(len(segment.tokens))),
                    )
                    for row in rows:
                        seen.append((segment.cache, len(text), logits[first + row], taps[first + row]))
                        text.append(segment.tokens[row])
                    busy.commit(segment.cache, rows)
                first += len(segment.tokens)
        plain = {cache: read(lone, text, TAPS, 1) for cache, text in texts.items()}
        assert seen
        for cache, position, logits, taps in seen:
            assert np.array_equal(logits, plain[cache][0][position])
            assert np.array_equal(taps, plain[cache][1][position])


@pytest.mark.parametrize("variant", ["gemma4-experts", "qwen3.5-moe", "lfm2"])
def test_any_number_of_threads_gives_the_same_bits(tiny_folder, variant):
    folder, tokens = folder_of(tiny_folder, variant), random_tokens(101)
    alone, *others = (read(load(folder, None, DType.Q8_0, threads), tokens)[0] for threads in (1, 3, 13, 64))
    assert all(np.array_equal(alone, other) for other in others)


@pytest.mark.parametrize("variant", VARIANTS)
def test_drafts_batches_and_cache_hits_change_no_reply(tiny_folder, variant):
    model = leadout.Model(folder_of(tiny_folder, variant), threads=1, backend="native")
    sampling = leadout.Sampling(max_tokens=20, ignore_end_tokens=True)
    requests = [Request(tuple(TOKENS[:length]), sampling) for length in (20, 50, 31, 60)] * 2
    expected = list(model.engine().run(requests))
    engine = eager_engine(model, batch=3, prefix_cache_bytes=10**8)
    replies = list(engine.run(requests, Scripted(expected, skill=0.8, decoys=1, tap_layers=TAPS)))
    assert visible(replies) == visible(expected)
    assert any(reply.cached_tokens for reply in replies)


def test_a_recurrent_cache_is_priced_with_the_journal_of_its_widest_pass(tiny_folder):
    target = load(folder_of(tiny_folder, "qwen3.5"))
    cache = target.open()
    target.forward([chain(cache, random_tokens(128))], ())
    journal = 4 * target._memory.layout.journal_floats * target._caches[cache]._journal_rows
    held = 128 // target.block_positions * target.block_bytes + target.state_bytes + journal
    assert 0 <= target.cache_positions(128, 128) - held / target.cache_bytes_per_token < 1


def test_a_draft_of_four_rows_meets_five_barriers_in_a_layer(tiny_model):
    target = load(tiny_model, threads=2)
    target.forward([chain(target.open(), [3, 4, 5, 6])], ())
    assert target.processor.barriers == 5 * 4 + 1


def test_sliding_layers_free_what_is_behind_their_window(tiny_folder):
    target = load(folder_of(tiny_folder, "gemma3"))
    cache = target.open()
    for _ in range(25):
        target.forward([chain(cache, TOKENS[:10])], ())
        target.commit(cache, range(10))
    full, sliding = (pool._lent for pool in target._memory._pools)
    assert (full, sliding) == (16, 2)
    assert (full + sliding) * 16 / 2 <= target.cache_positions(250, 10) < 250 * 0.65


@pytest.mark.parametrize(
    ("variant", "wrapper", "prefix"),
    [
        ("gemma3", "gemma3", "language_model.model."),
        ("ministral3", "mistral3", "language_model.model."),
        ("gemma4-shared", "gemma4", "model.language_model."),
        ("qwen3.5", "qwen3_5", "model.language_model."),
    ],
)
def test_a_multimodal_checkpoint_runs_its_text_model(tiny_folder, tmp_path, variant, wrapper, prefix):
    def with_eyes(tensors):
        text = {
            name.replace("model.", prefix, 1) if name.startswith("model.") else name: values
            for name, values in tensors.items()
        }
        return text | {"model.visual.norm.weight": np.ones(8, np.float32), "vision_tower.ids": np.arange(3)}

    folder = folder_of(tiny_folder, variant)
    whole = rewritten(
        folder, tmp_path / "whole", with_eyes, lambda text: {"model_type": wrapper, "text_config": text}
    )
    assert np.array_equal(read(load(whole), TOKENS)[0], read(load(folder), TOKENS)[0])
    assert open_checkpoint(whole).fit == open_checkpoint(folder).fit


@pytest.mark.parametrize("splitting", ["qwen35", "gpt-4o", "dbrx", "lfm2", "pixtral"])
def test_a_file_whose_tokenizer_became_native_is_known_as_before(tiny_model, tiny_gguf, splitting):
    path = tiny_gguf(tiny_model, metadata={"tokenizer.ggml.pre": splitting})
    assert open_checkpoint(path).native_refusal is None
    assert_known_as_before(path, [path], read_any_gguf)


@pytest.mark.parametrize("merge", ["a unheard", "a ~", "<|im_start|> <|im_end|>"])
def test_a_merge_into_no_token_is_named(tiny_model, tiny_gguf, merge):
    path = tiny_gguf(tiny_model, metadata={"tokenizer.ggml.merges": [merge]})
    assert "into no token" in open_checkpoint(path).native_refusal


def test_a_prediction_head_is_kept_apart(tiny_folder, tmp_path):
    folder = folder_of(tiny_folder, "qwen3.5")
    headed = with_mtp_head(folder, tmp_path / "headed")
    assert "mtp.fc.weight" in open_checkpoint(headed).tensors
    assert np.array_equal(read(load(headed), TOKENS)[0], read(load(folder), TOKENS)[0])


def test_mxfp4_experts_keep_their_values(tiny_folder, tmp_path):
    packed, plain = map(
        open_native_checkpoint, in_mxfp4(tiny_folder("gpt_oss"), tmp_path / "a", tmp_path / "b")
    )
    assert packed.tensors["layers.0.experts.up_proj.weight"].dtype is DType.MXFP4
    for name, tensor in plain.tensors.items():
        assert np.array_equal(packed.tensors[name].to_float32(), tensor.to_float32())


def test_an_unforeseen_variant_is_left_to_another_backend(tiny_folder, tmp_path):
    def fewer(tensors):
        return {name: values for name, values in tensors.items() if "2.self_attn.sinks" not in name}

    assert (
        "lacks the tensor"
        in open_checkpoint(rewritten(tiny_folder("gpt_oss"), tmp_path / "a", fewer)).native_refusal
    )


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["granitemoe", "qwen3.5-moe", "gemma4-shared"])
def test_a_drafter_is_learnt_and_changes_no_token(tiny_folder, tmp_path, variant):
    model = leadout.Model(folder_of(tiny_folder, variant), threads=1, backend="native")
    prompts = [f"Who leads stage {number}?" for number in range(20)]
    sampling = leadout.Sampling(max_tokens=24, ignore_end_tokens=True)
    learned = leadout.learn(model, prompts, tmp_path / "out", minutes=0.02, sampling=sampling)
    plain, drafted = (
        [
            reply.token_ids
            for reply in leadout.generate(model, prompts[:4], drafter=drafter, sampling=sampling)
        ]
        for drafter in ("none", learned.bundle)
    )
    assert drafted == plain


# GGUF has no key for some settings, and the converter takes the unified Gemma only with its eyes and ears.
CONVERTIBLE = {
    name: VARIANTS[name] for name in VARIANTS if name not in ("qwen3-moe-sparse", "gemma4-unified")
} | {
    "gemma3": (
        "gemma3_text",
        VARIANTS["gemma3"][1] | {"query_pre_attn_scalar": 16, "layer_types": None, "num_hidden_layers": 7},
    ),
    "phi3": ("phi3", {}),
    "qwen3.5-moe": ("qwen3_5_moe_text", {}),
}


@pytest.fixture(scope="module")
def converted(llama_cpp, tiny_folder, tmp_path_factory):
    """By variant, a folder and what llama.cpp's converter makes of it."""
    root = tmp_path_factory.mktemp("converted")
    folders = {name: tiny_folder(family, **config) for name, (family, config) in CONVERTIBLE.items()}
    folders["mtp"] = with_mtp_head(folders["qwen3.5"], root / "mtp")
    folders["mxfp4"] = in_mxfp4(folders["gpt-oss"], root / "mxfp4", root / "floats")[0]
    pairs = {name: (folder, root / f"{name}.gguf") for name, folder in folders.items()}
    script = Path(__file__).with_name("convert_tiny.py")
    subprocess.run(
        [sys.executable, script, llama_cpp, *(path for pair in pairs.values() for path in pair)], check=True
    )
    return pairs


@pytest.mark.slow
@pytest.mark.parametrize("variant", [*CONVERTIBLE, "mtp", "mxfp4"])
def test_a_converted_file_agrees_with_its_folder_and_with_llama_cpp(converted, variant):
    pytest.importorskip("llama_cpp")
    folder, path = converted[variant]
    own, routed = read(load(path), TOKENS)[0], open_checkpoint(path).architecture.experts
    assert_close(own, read(load(folder), TOKENS)[0], routed=routed, tolerance=0.002)
    if open_checkpoint(folder).architecture.short_context:
        short = (read(load(source), TOKENS[:32], short=True)[0] for source in (path, folder))
        assert_close(*short, routed=routed, tolerance=0.002)
    assert_known_as_before(path, [path], read_any_gguf)
    assert not open_checkpoint(path).gguf_tables[0].from_ollama
    peer = leadout.Model(path, threads=1, backend="llama.cpp").target
    assert_close(own, read(peer, TOKENS)[0], routed=routed, tolerance=0.1 if variant == "mxfp4" else 0.015)
