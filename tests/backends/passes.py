"""Running a target by hand, and transformers' own forward pass to compare it with."""

import numpy as np
import torch
import transformers
from hypothesis import strategies as st

from leadout.decoding.protocols import ROOT, Segment


def chain(cache, tokens):
    return Segment(cache, tokens, range(ROOT, len(tokens) - 1), len(tokens))


def read(target, tokens, tap_layers=(), at_once=100, **kind_of_cache):
    cache, passes = target.open(**kind_of_cache), []
    for first in range(0, len(tokens), at_once):
        piece = tokens[first : first + at_once]
        passes.append(target.forward([chain(cache, piece)], tap_layers))
        target.commit(cache, range(len(piece)))
    target.close(cache)
    return [np.concatenate(part) for part in zip(*passes, strict=True)]


def reference(folder, tokens, tap_layers=()):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        output = model(torch.tensor([tokens]), output_hidden_states=True)
    return output.logits[0].numpy(), torch.stack(output.hidden_states, 2)[0, :, list(tap_layers)].numpy()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(320, size=count).tolist()


def relative_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@st.composite
def trees(draw):
    return [draw(st.integers(max(ROOT, row - 4), row - 1)) for row in range(draw(st.integers(1, 22)))]


def branch(parents, row):
    return [*branch(parents, parents[row]), row] if row != ROOT else []
