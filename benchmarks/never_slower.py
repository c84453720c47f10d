"""Drafting where it cannot pay: python benchmarks/never_slower.py MODEL BUNDLE PROMPTS.

Each drafter keeps one engine while the load rises and falls. The random one is the bundle's network with
its head's rows shuffled, so it costs as much and is as sure of itself, but is wrong.
"""

import sys
from itertools import islice
from pathlib import Path

import numpy as np

from leadout import Model, Sampling, read_prompts
from leadout.benchmark.race import MIXTURE, PLAIN, contender, race
from leadout.benchmark.results import standings
from leadout.bundles import read_bundle
from leadout.drafters.dspark_weights import DSparkWeights
from leadout.drafters.mixture import Mixture
from leadout.progress import silent

LOADS = ((1, 8), (4, 2), (16, 3), (1, 8))
"""Requests at once, and how many such groups."""

model, bundle = Model(sys.argv[1]), read_bundle(Path(sys.argv[2]))
prompts = read_prompts(Path(sys.argv[3]), limit=sum(load * groups for load, groups in LOADS))
requests = iter(model.requests(prompts, Sampling(max_tokens=128)))

weights = DSparkWeights.from_files(bundle.files)
order = np.random.default_rng(0).permutation(weights.config.draft_vocab)
shuffled = {name: weights.tensors[name][order] for name in ("lm_head.weight", "markov_head.markov_w2.weight")}
random = Mixture(None, model.network(DSparkWeights(weights.config, {**weights.tensors, **shuffled})))
drafters = {PLAIN: None, "random": random, MIXTURE: model.drafter_from(bundle)}
contenders = {name: contender(model, drafter, batch=16) for name, drafter in drafters.items()}

for load, groups in LOADS:
    laps = race(contenders, list(islice(requests, load * groups)), batch=load, on_progress=silent)
    for standing in standings(laps, load):
        print(
            f"{load:2} at once  {standing.name:18} {standing.tokens_per_second:6.1f} tokens/s  "
            f"{standing.speed_up}, {standing.identical} of {load * groups} identical"
        )
