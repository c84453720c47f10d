"""Fits the formula in drafters/history_scorer.py, on the even ids of Spec-Bench and GSM8K's train split.

    python benchmarks/history_prior.py record MODEL question.jsonl rounds.jsonl [--temperature 0.7] ...
    python benchmarks/history_prior.py fit MODEL rounds.jsonl ...

`record` decodes with trees of a fixed width, and keeps what each verified row gave the head. `fit` replays
such records, so the features can change without running the layers again, and prints the formula's
coefficients beside the fitted ones. To try a further term, add it to the formula with a coefficient of 0.
"""

import argparse
import json
import random
from base64 import b64decode, b64encode
from pathlib import Path

import numpy as np

from leadout import Message, Model, Prompt, Sampling
from leadout.decoding.budget import CostCurve
from leadout.decoding.engine import Engine
from leadout.drafters.history import History
from leadout.drafters.history_scorer import BY_COUNTS, BY_PREDICTIONS, FEATURES, coefficients
from leadout.drafters.mixture import Mixture
from leadout.kernels import _drafting

PLACES = _drafting.HISTORY_CANDIDATES
SUMS = {"BY_COUNTS": BY_COUNTS, "BY_PREDICTIONS": BY_PREDICTIONS}
BATCH, STEPS, RATE = 256, 3000, 0.02
OUTSIDER_NOISE, LOGIT_ERROR = 1.0, 1.3  # As in csrc/drafting/tree.cpp.
PROMPT_CHARACTERS = 1500


class FixedWidth(CostCurve):
    """Rows are free up to the width, and beyond it cost too much."""

    def __init__(self, rows):
        super().__init__({1: 1e3, rows: 1e3, rows + 1: 1e6})

    def observe(self, rows, seconds):
        pass


class RecordingHead:
    def __init__(self, head):
        self.head, self.stream = head, None

    def logits(self, processor, stream):
        self.stream = stream
        return self.head.logits(processor, stream)


class Recording(Mixture):
    """For one request at a time."""

    def __init__(self, target):
        super().__init__(History())
        self._head = target.head = RecordingHead(target.head)

    def start(self, key, prompt, sampling):
        super().start(key, prompt, sampling)
        self.record = {
            "prompt": prompt,
            "temperature": sampling.temperature,
            "seed": sampling.seed,
            "rounds": [],
        }
        self._rows = None

    def observe(self, key, tree, logits):
        super().observe(key, tree, logits)
        self._rows = tree.tokens, tree.parents, b64encode(self._head.stream).decode()

    def advance(self, key, taps, tokens):
        super().advance(key, taps, tokens)
        self.record["rounds"] += [(self._rows, tokens)] if tokens else []
        self._rows = None


def record(arguments):
    rows = [json.loads(line) for line in arguments.questions.read_text().splitlines()]
    if "question" in rows[0]:
        rows = [{"question_id": 2 * n, "turns": [row["question"]]} for n, row in enumerate(rows)]
    even = [row for row in rows if row["question_id"] % 2 == 0]
    random.Random(0).shuffle(even)
    model = Model(arguments.model, threads=arguments.threads)
    drafter = Recording(model.target)
    engine = Engine(model.target, model.checkpoint.tokenizer, costs=FixedWidth(arguments.width))
    tokens = rounds = 0
    with arguments.out.open("w") as out:
        for row in even[arguments.first : arguments.first + arguments.limit]:
            text, half = row["turns"][0], PROMPT_CHARACTERS // 2
            text = text[:half] + text[half:][-half:]  # The instruction may stand at either end.
            sampling = Sampling(max_tokens=128, temperature=arguments.temperature, seed=row["question_id"])
            [reply] = engine.run(model.requests([Prompt((Message("user", text),))], sampling), drafter)
            tokens, rounds = tokens + len(reply.tokens) - 1, rounds + len(reply.rounds)
            print(json.dumps(drafter.record), file=out, flush=True)
    print(f"{tokens / rounds:.3f} tokens a round, over {rounds} rounds")


def examples(target, records, patchy=False):
    """The candidates at each accepted node, the noise that the sampler gave them, and which one came next.

    With `patchy`, the counts know more than the predictions do, as from a bundle or after a restart.
    """
    history, dice = History(1 << 20), random.Random(0)
    for one in records:
        if patchy and dice.random() < 0.5:
            history.predictions = History(1 << 16).predictions
        observed = not patchy or dice.random() < 0.8
        temperature, seed, text = one["temperature"], one["seed"], list(one["prompt"])
        state = _drafting.DraftState(np.int32(text), temperature, seed, None, ())
        for rows, generated in one["rounds"]:
            for depth, answer in enumerate(generated if rows else ()):
                tokens, features = state.evidence(
                    history.counts, history.predictions, generated[:depth], (), PLACES
                )
                luck = (
                    temperature
                    / LOGIT_ERROR
                    * (_drafting.gumbel(seed, len(text) + depth, tokens) - OUTSIDER_NOISE)
                )
                yield features, luck, [*tokens.tolist(), answer].index(answer)
            if rows and observed:
                stream = np.frombuffer(b64decode(rows[2]), np.float32).reshape(len(rows[0]), -1)
                logits = target.head.logits(target.processor, stream)
                state.observe(rows[0], rows[1], *_drafting.likeliest(logits), logits)
            state.advance(generated)
            text += generated
        history.add(np.int32(text), len(one["prompt"]))
        state.teach(history.predictions, 1.0)


def training_set(target, runs):
    """Runs are also replayed in stretches from cold, with a request that comes twice, and patchily."""
    stretches = [[*run[first : first + 6], run[first]] for run in runs for first in range(6, len(run), 24)]
    replays = [
        *(examples(target, run) for run in runs + stretches),
        *(examples(target, run, patchy=True) for run in runs + stretches[::2]),
    ]
    found = [one for replay in replays for one in replay if len(one[0])]
    features = np.zeros((len(found), PLACES, found[0][0].shape[1]), np.float32)
    luck, labels = (
        np.full((len(found), PLACES), -np.inf, np.float32),
        np.zeros((len(found), PLACES), np.float32),
    )
    for index, (evidence, noise, answer) in enumerate(found):
        features[index, : len(noise)], luck[index, : len(noise)] = evidence, noise
        labels[index, answer : len(noise)][:1] = 1
    return features, luck, labels


def fit(features, luck, labels):
    """A column for each sum, as `coefficients` gives it. All start at zero: only the terms are given."""
    mean, spread = np.float32(list(FEATURES.values())).T
    inputs = np.pad((features - mean) / spread, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    used = np.stack([coefficients(dict.fromkeys(terms, 1)) for terms in SUMS.values()], axis=1)
    weights, first, second = np.zeros((3, *used.shape), np.float32)
    generator = np.random.default_rng(0)
    for step in range(1, STEPS + 1):
        batch = generator.integers(len(inputs), size=BATCH)
        rows = inputs[batch].reshape(-1, len(used))
        sums = rows @ weights
        higher = sums.max(1, keepdims=True)
        odds = np.exp(np.minimum(higher.reshape(BATCH, -1) + luck[batch], 30))
        error = (odds / (1 + odds.sum(1, keepdims=True)) - labels[batch]).reshape(-1, 1) / BATCH
        gradient = used * (rows.T @ (error * (sums == higher)))
        first += 0.1 * (gradient - first)  # Adam.
        second += 0.01 * (gradient**2 - second)
        weights -= RATE * (1 - step / STEPS) * first / (np.sqrt(second / (1 - 0.99**step)) + 1e-8)
    slopes = weights[:-1] / spread[:, None]
    return np.vstack([slopes, weights[-1] - mean @ slopes])


def report(fitted):
    for (name, terms), column in zip(SUMS.items(), fitted.T, strict=True):
        found = dict(zip([*FEATURES, "constant"], column, strict=True))
        print(f"{name:22}stated  fitted")
        for term, stated in terms.items():
            print(f"  {term:20}{stated:6.2f}{found[term]:8.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record")
    recording.add_argument("model")
    recording.add_argument("questions", type=Path)
    recording.add_argument("out", type=Path)
    for name, default in (("first", 0), ("limit", 240), ("width", 6), ("threads", 1), ("temperature", 0.0)):
        recording.add_argument(f"--{name}", type=type(default), default=default)
    fitting = commands.add_parser("fit")
    fitting.add_argument("model")
    fitting.add_argument("records", type=Path, nargs="+")
    arguments = parser.parse_args()
    if arguments.command == "record":
        record(arguments)
    else:
        runs = [list(map(json.loads, path.read_text().splitlines())) for path in arguments.records]
        report(fit(*training_set(Model(arguments.model).target, runs)))


if __name__ == "__main__":
    main()
