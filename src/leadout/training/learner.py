"""A drafter in training, with all that a step changes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from leadout.captures import ShardSet
from leadout.drafters.dspark_weights import DSparkWeights
from leadout.errors import TrainingError
from leadout.training.batches import Batcher
from leadout.training.deck import Deck
from leadout.training.initial import initial_config, initial_weights
from leadout.training.network import Network
from leadout.training.objective import Objective
from leadout.training.optimizer import Optimizer
from leadout.training.precision import fastest_dtype
from leadout.training.sizing import Size
from leadout.training.state import Ledger, Tensors
from leadout.training.statistics import count_tokens, sample_taps
from leadout.training.whitening import Whitening
from leadout.weights.checkpoint import Checkpoint

WARM_START_RATE = 0.3
"""Rates are relative to the weights' size, which training has already grown."""
MOST_FAILED_STEPS = 50


@dataclass(frozen=True)
class Material:
    """What a run learns from."""

    shards: ShardSet
    checkpoint: Checkpoint
    deck: Deck
    seed: int


class Learner:
    def __init__(
        self, material: Material, ledger: Ledger, network: Network, objective: Objective, optimizer: Optimizer
    ) -> None:
        self.ledger = ledger
        self.network = network
        network.dtype = fastest_dtype()
        self.batcher = Batcher(network.config, material.checkpoint, material.shards.tap_layers)
        self._material = material
        self._objective = objective
        self._optimizer = optimizer

    @classmethod
    def begin(cls, material: Material, size: Size, start: DSparkWeights | None, fingerprint: str) -> Self:
        shards, checkpoint, deck = material.shards, material.checkpoint, material.deck
        generator = torch.Generator().manual_seed(material.seed)
        counts = count_tokens(deck.sequences, checkpoint.architecture.vocab)
        config = start.config if start else initial_config(checkpoint, size, shards.tap_layers, counts)
        sample = sample_taps(deck, Batcher(config, checkpoint, shards.tap_layers), generator)
        whitening = Whitening.fit(sample, generator)
        network = Network.from_weights(
            start
            or initial_weights(config, size.width, checkpoint, deck.sequences, counts, whitening, generator)
        )
        optimizer = Optimizer.begin(network.parameters, whitening, WARM_START_RATE if start else 1.0)
        ledger = Ledger(fingerprint=fingerprint, config=config, batch_anchors=size.batch_anchors)
        return cls(material, ledger, network, Objective(network, counts), optimizer)

    @classmethod
    def resume(cls, material: Material, ledger: Ledger, groups: dict[str, Tensors]) -> Self:
        network = Network(ledger.config, groups["parameters"], **groups["fixed"])
        optimizer = Optimizer(network.parameters, Whitening(**groups["whitening"]), groups["optimizer"])
        return cls(material, ledger, network, Objective(network, **groups["objective"]), optimizer)

    def tensors(self) -> dict[str, Tensors]:
        """What `resume` needs besides the ledger."""
        return {
            "parameters": self.network.parameters,
            "fixed": {"token_ids": self.network.token_ids, "frozen_markov": self.network.frozen_markov},
            "whitening": vars(self._optimizer.whitening),
            "optimizer": self._optimizer.memory,
            "objective": {"token_counts": self._objective.token_counts},
        }

    def step(self, rate: float) -> None:
        """Learn from the next batch whose loss and gradients are finite."""
        ledger = self.ledger
        for _ in range(max(MOST_FAILED_STEPS, len(self._material.deck))):
            spans = self._material.deck.deal(ledger.turn, ledger.batch_anchors)
            batch, unsound = self.batcher.load(spans)
            ledger.skipped |= unsound
            ledger.turn += len(spans)
            if batch is None:
                continue
            seed = int(np.random.SeedSequence([self._material.seed, ledger.turn]).generate_state(1)[0])
            loss, entropy = self._objective(batch, torch.Generator().manual_seed(seed))
            parameters = self.network.parameters
            gradients = torch.autograd.grad(
                loss * len(batch.labels) / ledger.batch_anchors, [*parameters.values()]
            )
            if all(gradient.sum().isfinite() for gradient in gradients):
                self._optimizer.step(dict(zip(parameters, gradients, strict=True)), ledger.steps + 1, rate)
                ledger.steps += 1
                ledger.losses.append(entropy)
                return
            ledger.skipped |= {span.sequence.name for span in spans}
        raise TrainingError("training stopped: no batch gives a finite loss and gradient")
