"""Traffic whose taps and log-probabilities can be recomputed from its tokens."""

import json
import time
from dataclasses import dataclass
from hashlib import sha256

import numpy as np

from leadout.captures import CaptureWriter
from leadout.decoding.requests import Completion, Request, Sampling, Token
from leadout.weights.identity import Fit, TargetIdentity

FIT = Fit(family="llama", layers=4, hidden=40, vocab=100, tokenizer_sha256="a" * 64)
TARGET = TargetIdentity(source="tiny/model", weights_sha256="b" * 64, fit=FIT)
TAP_LAYERS = (1, 3)
TOP_LOGPROBS = tuple(-1.0 - rank for rank in range(20))


@dataclass
class Traffic:
    request: Request
    completion: Completion
    inputs: list[int]
    taps: np.ndarray

    def rows(self, writer, start=0, stop=None):
        writer.on_rows(self.request, start, self.inputs[start:stop], self.taps[start:stop])

    def finish(self, writer):
        writer.on_finish(self.request, self.completion)

    def play(self, writer):
        self.rows(writer)
        self.finish(writer)


def traffic(name, seed=0, *, prompt=5, generated=6, temperature=0.0, finish_reason="length"):
    ids = [(seed + position * (7 + seed // 100)) % FIT.vocab for position in range(prompt + generated)]
    request = Request(tuple(ids[:prompt]), Sampling(temperature=temperature), name)
    tokens = tuple(token_at(position, ids[position]) for position in range(prompt, len(ids)))
    completion = Completion(request.prompt_token_ids, tokens, "", finish_reason, (), 0.0)
    return Traffic(request, completion, ids[:-1], taps_of(ids[:-1]))


def token_at(position, token):
    """Its rank cycles through 1, 11 and unlisted."""
    rank = position % 3 * 10
    top_ids = tuple((token - rank + offset) % FIT.vocab for offset in range(20))
    return Token(token, -1.0 - rank, top_ids, TOP_LOGPROBS)


def taps_of(tokens):
    phases = np.array(tokens) + 0.37 * np.arange(len(tokens))
    channels = np.arange(1, len(TAP_LAYERS) * FIT.hidden + 1).reshape(len(TAP_LAYERS), -1)
    return np.cos(phases[:, None, None] * channels + 1).astype(np.float32)


def open_writer(root, **options):
    return CaptureWriter(root, TARGET, TAP_LAYERS, **options)


def capture(root, sequences, **options):
    with open_writer(root, **options) as writer:
        for sequence in sequences:
            sequence.play(writer)
    return root


def wait_for_the_disk(writer):
    while writer.backlog:
        time.sleep(0.001)


def by_name(shards):
    return {sequence.name: sequence for split in ("train", "dev") for sequence in shards.split(split)}


def assert_holds(stored, served, window=512):
    prompt, kept = len(served.request.prompt_token_ids), served.completion.tokens[:-1]
    assert (stored.gen_start, stored.first_row) == (prompt, max(0, prompt - window))
    assert stored.temperature == served.request.sampling.temperature
    assert stored.tokens.tolist() == served.inputs
    assert stored.top_ids.tolist() == [list(token.top_ids) for token in kept]
    assert stored.top_logprobs.tolist() == [list(token.top_logprobs) for token in kept]
    np.testing.assert_allclose(stored.taps(), served.taps[stored.first_row :], atol=0.0041, strict=True)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes) + "\n")


def reissue_receipt(folder):
    """Vouch for a sequence's files as they now are, as a faulty writer would have."""
    path = folder.parent / "FLUSHED.json"
    receipt = json.loads(path.read_text())
    files = {
        "header": "CAPTURE.json",
        "ledger": "ledger.jsonl",
        "tokens": "TOKENS.json",
        "top20": "top20.safetensors",
    }
    for key, name in files.items():
        receipt["sequences"][folder.name][f"{key}_sha256"] = sha256((folder / name).read_bytes()).hexdigest()
    path.write_text(json.dumps(receipt))
