"""Run by the environment that has speculators: `python speculators_logits.py CASE...`.

A case is a folder with `drafter/` and `inputs.npz`. It gains `outputs.npy`, the logits and the confidence at
each slot of the last whole block, and `saved/`, the drafter as speculators itself writes it.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from speculators import SpeculatorModel, SpeculatorModelConfig
from speculators.models.dspark import core


def run(case):
    config = SpeculatorModelConfig.from_pretrained(case / "drafter")
    config.transformer_layer_config._attn_implementation = "eager"
    model, kept = SpeculatorModel.from_pretrained(case / "drafter", config=config), {}
    model.save_pretrained(case / "saved")

    def keep(logits, targets, confidence, *rest, **options):
        kept["outputs"] = torch.cat([logits[0], confidence[0, :, None]], 1)
        return None, {}

    core.compute_metrics = keep  # Its forward pass returns only the loss.
    inputs = np.load(case / "inputs.npz")
    tokens, taps = torch.tensor(inputs["tokens"])[None], torch.tensor(inputs["taps"]).flatten(1)[None]
    with torch.no_grad():
        model(
            hidden_states=taps,
            input_ids=tokens,
            loss_mask=(torch.arange(tokens.shape[1]) == int(inputs["anchor"]))[None],
            verifier_last_hidden_states=torch.zeros(*tokens.shape, config.target_hidden_size),
            document_ids=torch.zeros_like(tokens),
            max_anchors=1,
        )
    np.save(case / "outputs.npy", kept["outputs"].numpy())


for argument in sys.argv[1:]:
    run(Path(argument))
