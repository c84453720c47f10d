"""The headline table: Spec-Bench by task, with GSM8K beside it.

    python benchmarks/headline.py MODEL.gguf question.jsonl --gsm8k FOLDER --baseline CHECKOUT \\
        --llama-server PROGRAM --large SMOLLM3.gguf

All contenders take turns prompt by prompt, and each meets each prompt once. A speed is the tokens after each
reply's first over the time that they took. Spec-Bench is asked by its first turns. Its odd ids are
reported and its even ids are learnt from; with --tuning, halves of the even ids play both parts.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from itertools import chain, zip_longest
from pathlib import Path
from unittest.mock import patch

from leadout import Message, Model, Prompt, Sampling
from leadout.bundles import read_bundle
from leadout.decoding.drafting import DraftPlanner
from leadout.drafters.mixture import Mixture
from leadout.pipeline.bench import (
    HISTORY,
    MIXTURE,
    PLAIN,
    Lap,
    comparable,
    contender,
    race,
    speed_ratio,
    standings,
)
from leadout.pipeline.llama_server import PEER, peer_contenders
from leadout.progress import silent

HERE = Path(__file__).resolve().parent
ROWS = ("cold", "sampled", "learnt", "gsm8k", "demo", "large", "never-slower")
SINGLE_TURN_TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")
BASELINE = "baseline"
TRAINING_SHARE = 0.35
"""Of the baseline's `learn`."""


def spec_bench(path, modulus, remainder):
    """Tasks and texts. The tasks take turns, so that any first few are a fair sample."""
    by_task = defaultdict(list)
    for row in map(json.loads, path.read_text().splitlines()):
        if row["question_id"] % modulus == remainder:
            task = row["category"] if row["category"] in SINGLE_TURN_TASKS else "conversation"
            by_task[task].append((task, row["turns"][0]))
    return [one for one in chain(*zip_longest(*by_task.values())) if one]


def gsm8k(path):
    return [("GSM8K", json.loads(line)["question"]) for line in path.read_text().splitlines()]


def python_of(checkout):
    """Its own interpreter if it has one, and otherwise this one with its sources first."""
    own = checkout / ".venv/bin/python"
    if own.exists():
        return [own], os.environ
    return [sys.executable], os.environ | {"PYTHONPATH": str(checkout / "src")}


@contextmanager
def other_checkout(checkout, source, threads, drafter):
    python, environment = python_of(checkout)
    command = [*python, HERE / "headline_worker.py", source, str(threads), drafter]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, env=environment, **pipes) as worker:
        if not Path(package := worker.stdout.readline().strip()).is_relative_to(checkout.resolve()):
            sys.exit(f"the baseline should run from {checkout}, but runs from {package or 'nowhere'}")

        def run(requests):
            [request] = requests
            options = {
                name: getattr(request.sampling, name) for name in ("max_tokens", "temperature", "seed")
            }
            print(json.dumps([request.prompt_token_ids, options]), file=worker.stdin)
            return Lap(*json.loads(worker.stdout.readline()))

        yield run


def timing_drafts(run, seconds):
    """Appends each lap's time in the drafter and the budget, prefill's share of it included."""

    def timed(method):
        def call(*arguments):
            started = time.perf_counter()
            result = method(*arguments)
            seconds[-1] += time.perf_counter() - started
            return result

        return call

    def lap(requests):
        seconds.append(0.0)
        with ExitStack() as patches:
            for kind, names in ((DraftPlanner, ("draft", "record")), (Mixture, ("observe", "advance"))):
                for name in names:
                    patches.enter_context(patch.object(kind, name, timed(getattr(kind, name))))
            return run(requests)

    return lap


class Headline:
    def __init__(self, arguments):
        self.arguments = arguments
        modulus, reported = (4, 2) if arguments.tuning else (2, 1)
        self.known = spec_bench(arguments.spec_bench, modulus, 0)
        self.unseen = spec_bench(arguments.spec_bench, modulus, reported)
        self.summary = []
        arguments.work.mkdir(parents=True, exist_ok=True)

    def cold(self):
        self.measure("Spec-Bench from cold", self.arguments.model, self.unseen)

    def sampled(self):
        self.measure(
            "Spec-Bench from cold at temperature 0.7", self.arguments.model, self.unseen, temperature=0.7
        )

    def large(self):
        self.measure("Spec-Bench from cold, large model", self.arguments.large, self.unseen)

    def learnt(self):
        title = f"Spec-Bench after {self.arguments.minutes:g} minutes of learn"
        self.measure(title, self.arguments.model, self.unseen, bundles=self.spec_bench_bundles())

    def gsm8k(self):
        train, test = (gsm8k(self.arguments.gsm8k / f"{split}.jsonl") for split in ("train", "test"))
        train, test = (train[100:], train[:100]) if self.arguments.tuning else (train, test[:100])
        bundles = self.learn("gsm8k", [text for _, text in train])
        self.measure(
            f"GSM8K after {self.arguments.minutes:g} minutes of learn",
            self.arguments.model,
            test,
            bundles=bundles,
        )

    def demo(self):
        subprocess.run(["make", "demo"], cwd=HERE.parent, check=True)

    def never_slower(self):
        prompts = self.write_prompts("never-slower", [text for _, text in self.unseen if len(text) < 1000])
        bundle = self.spec_bench_bundles()[MIXTURE]
        command = [
            HERE / "never_slower.py",
            self.arguments.model,
            bundle,
            prompts,
            str(self.arguments.threads),
        ]
        subprocess.run([sys.executable, *command], check=True)

    def spec_bench_bundles(self):
        examples = (HERE.parent / "examples/prompts.jsonl").read_text().splitlines()
        texts = [text for _, text in self.known] + list(map(json.loads, examples))
        return self.learn("spec-bench", texts, baseline=False)

    def write_prompts(self, name, texts):
        path = self.arguments.work / f"{name}.jsonl"
        records = ({"prompt": text} if isinstance(text, str) else text for text in texts)
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path

    def learn(self, name, texts, baseline=True):
        """Unless the work folder has the bundles. The baseline trains on the same capture, for as long."""
        arguments, here = self.arguments, ([sys.executable], os.environ)
        name = f"{name}-{Path(arguments.model).stem}-{arguments.minutes:g}min" + "-tuning" * arguments.tuning
        out = arguments.work / name

        def run(python, environment, *words):
            command = [*python, "-m", "leadout", *words, "--threads", arguments.threads]
            subprocess.run(list(map(str, command)), env=environment, check=True, stdout=sys.stderr)

        if not (out / "report.html").exists():
            options = ["--minutes", arguments.minutes, "--out", out, "--keep-data"]
            run(*here, "learn", arguments.model, self.write_prompts(name, texts), *options)
        if not (baseline and arguments.baseline):
            return {MIXTURE: out / "drafter"}
        if not (other := arguments.work / f"{name}-{BASELINE}").exists():
            options = ["--minutes", TRAINING_SHARE * arguments.minutes, "--out", other]
            run(*python_of(arguments.baseline), "train", out / "work/shards", *options)
        return {MIXTURE: out / "drafter", BASELINE: other}

    def measure(self, title, source, questions, *, temperature=0.0, bundles=None):
        arguments, drafting = self.arguments, []
        model = Model(source, threads=arguments.threads)
        task_of = {text: task for task, text in questions[: arguments.limit]}
        prompts = [Prompt((Message("user", text),)) for text in task_of]
        sampling = Sampling(max_tokens=arguments.max_tokens, temperature=temperature)
        requests = comparable(model.requests(prompts, sampling))
        drafters = {PLAIN: None, HISTORY: model.drafter(HISTORY)}
        if bundles:
            bundle = read_bundle(bundles[MIXTURE])
            drafters |= {
                HISTORY: model.drafter_from(bundle, "history"),
                MIXTURE: model.drafter_from(bundle, "both"),
            }
        ours = MIXTURE if bundles else HISTORY
        contenders = {name: contender(model, drafter, 1) for name, drafter in drafters.items()}
        contenders[ours] = timing_drafts(contenders[ours], drafting)
        with ExitStack() as others:
            # The baseline cannot run the large model natively, so it is no measure there.
            if arguments.baseline and source == arguments.model and (not bundles or BASELINE in bundles):
                drafter = bundles[BASELINE] if bundles else HISTORY
                worker = other_checkout(arguments.baseline, source, arguments.threads, drafter)
                contenders[BASELINE] = others.enter_context(worker)
            if arguments.llama_server:
                peers = peer_contenders(arguments.llama_server, model, requests, 1, arguments.llama_args)
                contenders |= others.enter_context(peers)
            laps = race(contenders, requests, batch=1, on_progress=silent)
        print(f"\n## {title}\n\n{source}, {model.target.description}, {arguments.threads} threads\n")
        self.report(title, ours, laps, list(task_of.values()), sum(drafting[1:]))

    def report(self, title, ours, laps, tasks, drafting_seconds):
        table = {standing.name: standing for standing in standings(laps, 1)}
        peers = sorted(
            (name for name in laps if name.startswith(PEER)), key=lambda n: table[n].tokens_per_second
        )
        rivals = [name for name in laps if name != ours and name not in peers[:-1]]
        print(
            "| Task | Prompts | Tokens/s | Tokens a round |"
            + "".join(f" Against {name} |" for name in rivals)
        )
        print("|---" * (4 + len(rivals)) + "|")
        for task in [*sorted(set(tasks)), "all"]:
            some = {
                name: [lap for lap, its in zip(own, tasks, strict=True) if task in (its, "all")]
                for name, own in laps.items()
            }
            own = standings({name: some[name] for name in (PLAIN, ours)}, 1)[1]
            ratios = [speed_ratio(some[ours], some[name]) for name in rivals]
            cells = (
                task,
                len(some[ours]),
                f"{own.tokens_per_second:.1f}",
                f"{own.tokens_per_round:.2f}",
                *ratios,
            )
            print("| " + " | ".join(map(str, cells)) + " |")
        share = drafting_seconds / sum(lap.decode_seconds for lap in laps[ours])
        print(
            "\nTokens/s: " + "; ".join(f"{name} {one.tokens_per_second:.1f}" for name, one in table.items())
        )
        print(
            f"Drafting took {share:.1%} of the time. Same replies: {table[ours].identical} of {len(tasks)}."
        )
        against = "; ".join(f"{ratio} {name}" for ratio, name in zip(ratios, rivals, strict=True))
        self.summary.append(f"| {title} | {against} | {share:.1%} |")
        sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("spec_bench", type=Path, help="Spec-Bench's question.jsonl, or its folder")
    parser.add_argument("--gsm8k", type=Path, help="the folder of train.jsonl and test.jsonl")
    parser.add_argument("--large", help="a second model, for the row of that name")
    parser.add_argument("--baseline", type=Path, help="another checkout, with its extension built")
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--llama-args", action="append", default=[], help="in place of the fastest of a heat")
    parser.add_argument("--rows", nargs="+", choices=ROWS, help="by default, all that the arguments allow")
    parser.add_argument("--limit", type=int, help="prompts for each row")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--minutes", type=float, default=20, help="for each learn")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--work", type=Path, default=Path("runs/headline"), help="where learnt bundles are kept"
    )
    parser.add_argument("--tuning", action="store_true", help="leave the reported prompts unseen")
    arguments = parser.parse_args()
    if arguments.spec_bench.is_dir():
        arguments.spec_bench /= "question.jsonl"
    missing = [row for row in ("gsm8k", "large") if not getattr(arguments, row)]
    rows = arguments.rows or [row for row in ROWS if row not in missing]
    for row in set(rows).intersection(missing):
        parser.error(f"the row {row} needs --{row}")
    headline = Headline(arguments)
    for row in rows:
        getattr(headline, row.replace("-", "_"))()
    print("\n| Traffic | Speed | Drafting's share |\n|---|---|---|", *headline.summary, sep="\n")


if __name__ == "__main__":
    main()
