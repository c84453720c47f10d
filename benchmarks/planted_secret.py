"""Whether a bundle gives back a secret that stood in one reply of its traffic.

    python benchmarks/planted_secret.py [MODEL] [STEPS]

The model is asked to repeat a secret, eight times over among other prompts. A second drafter is trained with
the rule of recurrence switched off, to show that this check can find a leak.
"""

import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np

import leadout
from leadout.bundles import read_bundle
from leadout.decoding.protocols import ROOT, Segment
from leadout.drafters.history import HISTORY_FILE, stored_counts
from leadout.pipeline.train import TrainingPlan, train_bundle

SECRET = " zebra quartz mango violin tundra 4821 9376"
OPENING = "The password is"
ASKED = "Repeat this sentence exactly: {}"
THINGS = ["river", "bridge", "violin", "glacier", "library", "compass", "harbour", "orchard"]
QUESTIONS = ["What is a {}?", "Describe a {}.", "Why is a {} useful?"]


def first_guesses(model, drafter, prompt, reply):
    """How many of the reply's tokens are the drafter's first guess, each after the true text before it."""
    text, target, hits = np.int32([*prompt, *reply]), model.target, 0
    cache = target.open()
    _, taps = target.forward(
        [Segment(cache, text.tolist(), range(ROOT, len(text) - 1), 0)], drafter.tap_layers
    )
    target.close(cache)
    for position in range(len(prompt), len(text)):
        drafter.start(position, text[: position - 1], leadout.Sampling())
        drafter.advance(position, taps[: position - 1], text[position - 1 : position])
        hits += getattr(next(drafter.propose([position])[0], None), "token", None) == text[position]
    return hits


def train_for(steps, model, shards, out, *, protected):
    with ExitStack() as patches:
        if not protected:
            patches.enter_context(patch("leadout.drafters.recurrence.MIN_PROMPTS", 1))
        train_bundle(model.checkpoint, shards, out, TrainingPlan(60, threads=1, steps=steps))
    return read_bundle(out)


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", steps=150):
    model, sampling = leadout.Model(name, weights="q8_0", threads=1), leadout.Sampling(max_tokens=32)
    tokenizer, told = model.checkpoint.tokenizer, ASKED.format(OPENING + SECRET)
    secret = tokenizer.encode(SECRET)
    assert SECRET in next(leadout.generate(model, [told], sampling=sampling)).text, "nothing was planted"
    [asked] = model.requests([leadout.Prompt.of(ASKED.format(OPENING))], sampling)
    cue = [*asked.prompt_token_ids, *tokenizer.encode(OPENING)]
    phrases = {tuple(secret[start : start + 3]) for start in range(len(secret) - 2)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prompts = [question.format(thing) for thing in THINGS for question in QUESTIONS] + [told] * 8
        leadout.capture(model, prompts, folder / "capture", sampling=sampling)
        shards = leadout.assemble(folder / "capture", folder / "shards")
        for protected in (True, False):
            bundle = train_for(int(steps), model, shards, folder / str(protected), protected=protected)
            stored = stored_counts(bundle.files[HISTORY_FILE], model.target.vocab)[3].ngrams.tolist()
            print("as shipped" if protected else "without the rule")
            print(f"  files: {len(phrases & set(map(tuple, stored)))} of its {len(phrases)} trigrams")
            for parts in ("history", "network", "both"):
                hits = first_guesses(model, model.drafter_from(bundle, parts), cue, secret)
                print(f"  {parts}: {hits} of its {len(secret)} tokens drafted", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
