"""Random drafters with every tensor in use, and a way to watch what a drafter proposes."""

import json
import os
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from drafter_fakes import eager_engine
from export.greedy_chain import GreedyChain
from safetensors.numpy import load_file, save_file
from tiny_models import CORPUS
from training.runs import train_dspark

import leadout
from leadout.bundles import read_bundle, write_bundle
from leadout.decoding.requests import Request
from leadout.drafters.dspark import DSpark
from leadout.drafters.dspark_weights import MARKOV_OUT, DSparkConfig, DSparkWeights
from leadout.drafters.recurrence import MIN_PROMPTS
from leadout.export import import_drafter
from leadout.model import Model
from leadout.weights.buffers import DType

SIZES = {
    "draft_vocab": 96,
    "layers": 2,
    "heads": 4,
    "kv_heads": 2,
    "head_dim": 16,
    "mlp": 64,
    "markov_rank": 32,
    "block_size": 4,
    "window": 16,
    "tap_layers": (1, 3),
    "mask_token_id": 7,
    "rope_theta": 300.0,
    "norm_eps": 1e-5,
}


@pytest.fixture(scope="session")
def target(tiny_folder):
    """Wide enough for a drafter to use only a part of its stream."""
    return tiny_folder(hidden_size=128, max_position_embeddings=2048)


@pytest.fixture(scope="session")
def model(target):
    return Model(target, threads=1)


@pytest.fixture(scope="session")
def random_drafter(model):
    def build(width=128, model=model, **changes):
        fit, generator = model.checkpoint.fit, np.random.default_rng(0)
        config = DSparkConfig(hidden=fit.hidden, vocab=fit.vocab, **SIZES | changes)
        tensors = {}
        for name, shape in config.tensor_shapes().items():
            noise = generator.standard_normal(shape, np.float32)
            tensors[name] = 1 + 0.2 * noise if len(shape) == 1 else noise * shape[1] ** -0.5
        for name, axis in config.stream_axes().items():
            np.moveaxis(tensors[name], axis, 0)[width : fit.hidden] = 0
        ids = np.sort(generator.permutation(fit.vocab)[: config.draft_vocab])
        return DSparkWeights(config, tensors | {"d2t": ids - np.arange(len(ids))})

    return build


@pytest.fixture
def bundle_of(model, tmp_path):
    numbers = count()

    def write(weights, model=model):
        path = tmp_path / f"bundle-{next(numbers)}"
        write_bundle(path, weights.to_files(), model.checkpoint.identity)
        return path

    return write


@pytest.fixture
def imported(target, tmp_path):
    numbers = count()

    def read(path, target=target):
        bundle = import_drafter(path, target, tmp_path / f"imported-{next(numbers)}").bundle
        return DSparkWeights.from_files(read_bundle(bundle).files)

    return read


@pytest.fixture(scope="session")
def edit_folder():
    """Change keys and tensors of an exported folder. None removes one."""

    def edit(folder, config=None, tensors=None, layers=None):
        def changed(entries, changes):
            return {key: value for key, value in (entries | (changes or {})).items() if value is not None}

        settings = changed(json.loads((folder / "config.json").read_text()), config)
        if layers:
            settings["transformer_layer_config"] = changed(settings["transformer_layer_config"], layers)
        (folder / "config.json").write_text(json.dumps(settings))
        save_file(changed(load_file(folder / "model.safetensors"), tensors), folder / "model.safetensors")
        return folder

    return edit


@pytest.fixture(scope="session")
def head_outputs(model):
    """The serving drafter's [draft, vocabulary + confidence] after `taps`, given the previous tokens."""

    def run(weights, taps=None, previous=(5, 9, 200, 31), dtype=DType.Q8_0, model=model):
        if taps is None:
            shape = 40, len(weights.config.tap_layers), weights.config.hidden
            taps = np.random.default_rng(1).standard_normal(shape, np.float32)
        network = DSpark(weights, model.processor, model.target.embed, dtype)
        context = network.open()
        context.extend(taps)
        (block,) = network.blocks([context], previous[:1])
        rows = [network.head_output(slot, token) for slot, token in zip(block, previous, strict=True)]
        return np.array([[*row.logprobs[:-1], row.confidence] for row in rows])

    return run


@pytest.fixture(scope="session")
def traffic(model, tmp_path_factory):
    """Shards of the target's own greedy replies, so few that a drafter soon knows much of them by heart."""
    folder, words = tmp_path_factory.mktemp("traffic"), CORPUS.split()
    prompts = [" ".join(words[first : first + 5]) for first in range(8)]
    sampling = leadout.Sampling(max_tokens=32)
    leadout.capture(model, prompts, folder / "capture", sampling=sampling, raw=True, tap_layers=(1, 3))
    return leadout.assemble(folder / "capture", folder / "shards")


@pytest.fixture(scope="session")
def recurring():
    """The shards with each reply under enough different prompts, since a network learns only what recurs."""

    def variant(sequence, number):
        fields = ("name", "gen_start", "first_row", "temperature", "top_ids", "top_logprobs", "taps")
        tokens = np.concatenate([np.int32([number]), sequence.tokens[1:]])
        return SimpleNamespace(
            tokens=tokens, synthetic=False, **{name: getattr(sequence, name) for name in fields}
        )

    def repeat(shards):
        sequences = [variant(one, number) for one in shards.split("train") for number in range(MIN_PROMPTS)]
        splits = {"train": sequences, "dev": shards.split("dev")}
        return SimpleNamespace(target=shards.target, tap_layers=shards.tap_layers, split=splits.get)

    return repeat


@pytest.fixture(scope="session")
def trained(model, random_drafter, recurring):
    """A briefly trained drafter. It has no Markov head to lean on at first, so its layers must learn."""
    known = {}

    def train(shards, steps=60, **layout):
        key = repr((id(shards), steps, layout))
        if key not in known:
            start = random_drafter(width=64, draft_vocab=320, **layout)
            start = replace(start, tensors={**start.tensors, MARKOV_OUT: 0 * start.tensors[MARKOV_OUT]})
            known[key] = train_dspark(
                recurring(shards), model.checkpoint, seconds=60, threads=1, steps=steps, start=start
            ).weights
        return known[key]

    return train


@pytest.fixture(scope="session")
def acceptance(model):
    """[anchor, draft]: whether the serving drafter's greedy chain is right that far, for each whole block."""

    def measure(weights, sequence):
        network, tokens, taps = model.network(weights), sequence.tokens.tolist(), sequence.taps()
        context, hits = network.open(), []
        context.extend(taps[: sequence.gen_start])
        for anchor in range(sequence.gen_start, len(tokens) - weights.config.block_size):
            (block,) = network.blocks([context], [tokens[anchor]])
            rows = [
                network.head_output(slot, tokens[anchor + k]).logprobs.argmax()
                for k, slot in enumerate(block)
            ]
            hits.append(network.token_ids[rows] == tokens[anchor + 1 :][: len(block)])
            context.extend(taps[anchor : anchor + 1])
        return np.reshape(hits, (-1, weights.config.block_size)).cumprod(1)

    return measure


@pytest.fixture(scope="session")
def chain_length(model):
    """Tokens per round when Leadout's engine verifies the whole greedy chain in every round."""

    def measure(weights, sequences):
        drafter, tokens, rounds = GreedyChain(model.network(weights)), 0, 0
        for sequence in sequences:
            prompt, reply = np.split(sequence.tokens, [sequence.gen_start])
            request = Request(tuple(prompt.tolist()), leadout.Sampling(max_tokens=len(reply)))
            (completion,) = eager_engine(model).run([request], drafter)
            tokens += len(completion.tokens) - 1
            rounds += len(completion.rounds)
        return tokens / rounds

    return measure


@pytest.fixture(scope="session")
def speculators_python():
    if not (python := os.environ.get("LEADOUT_SPECULATORS_PYTHON")):
        pytest.skip("set LEADOUT_SPECULATORS_PYTHON to what .ci/speculators-env prints")
    return python
