"""The drafter that training starts from, shaped by the data's statistics and the target's head."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from leadout.captures import CapturedSequence
from leadout.decoding.protocols import Floats
from leadout.drafters.dspark_weights import FC, HEAD, MARKOV_IN, MARKOV_OUT, DSparkConfig, DSparkWeights
from leadout.drafters.pointer import BIASES, GATE, KEYS, POINTER_SIZE, QUERY, pointer_shapes
from leadout.training.dataset import count_pairs
from leadout.training.optimizer import Whitening, principal_directions
from leadout.training.sizing import BLOCK_SIZE, HEAD_DIM, MOST_DRAFT_TOKENS, WINDOW, Size
from leadout.weights.checkpoint import Checkpoint

QUERY_KEY_LIKENESS = 0.7
"""Alike queries and keys make heads start out looking at near positions and equal tokens."""
WRITE_SCALE = 0.5
"""What a layer first adds to the stream, relative to an embedding."""


def draft_vocabulary(counts: Tensor, size: int | None = None) -> Tensor:
    """The commonest tokens, in ascending order."""
    size = size or min(MOST_DRAFT_TOKENS, int((counts > 0.5).sum()) // 32 * 32 + 32)
    return counts.argsort(descending=True, stable=True)[:size].sort().values


def initial_config(
    checkpoint: Checkpoint, size: Size, tap_layers: Sequence[int], counts: Tensor
) -> DSparkConfig:
    vocab = checkpoint.architecture.vocab
    return DSparkConfig(
        hidden=checkpoint.architecture.hidden,
        vocab=vocab,
        draft_vocab=len(draft_vocabulary(counts)),
        layers=size.layers,
        heads=size.heads,
        kv_heads=size.heads,
        head_dim=HEAD_DIM,
        mlp=size.mlp,
        markov_rank=size.markov_rank,
        block_size=BLOCK_SIZE,
        window=WINDOW,
        tap_layers=tuple(tap_layers),
        mask_token_id=vocab - 1 - int(counts.flip(0).argmin()),
        rope_theta=1000.0,
        norm_eps=1e-6,
    )


def initial_weights(
    config: DSparkConfig,
    width: int,
    checkpoint: Checkpoint,
    sequences: Sequence[CapturedSequence],
    counts: Tensor,
    whitening: Whitening,
    generator: torch.Generator,
) -> DSparkWeights:
    """Zero past the first `width` channels of the stream."""
    ids = draft_vocabulary(counts, config.draft_vocab)
    embeddings = torch.from_numpy(checkpoint.tensors["embed_tokens.weight"].rows(ids.numpy()))
    write_scale = WRITE_SCALE * float(embeddings.square().mean().sqrt())
    # The norms divide by the target's width, so a narrow stream comes out of them too large.
    gain = torch.full((width,), (width / config.hidden) ** 0.5)
    fc = gaussian(width, whitening.directions.shape[1], generator) @ whitening.directions.T
    parts = {
        FC: whitening.pull_back(fc + 0.3 * gaussian(width, fc.shape[1], generator)),
        "hidden_norm.weight": gain,
        "norm.weight": 1.5 * gain,
        HEAD: principal_head(checkpoint, ids, width, generator),
    }
    for index in range(config.layers):
        layer = _layer(config, gain.sqrt(), write_scale, generator)
        parts |= {f"layers.{index}.{name}.weight": part for name, part in layer.items()}
    pairs = count_pairs(sequences, ids, config.vocab)
    parts[MARKOV_IN], parts[MARKOV_OUT] = _markov_tables(config, ids, counts[ids], pairs, generator)

    tensors = {name: np.zeros(shape, np.float32) for name, shape in config.tensor_shapes().items()}
    for name, part in parts.items():
        tensors[name][tuple(map(slice, part.shape))] = part.numpy()
    tensors["d2t"] = ids.numpy() - np.arange(len(ids))
    return DSparkWeights(config, tensors, _pointer(config, width, generator))


def _pointer(config: DSparkConfig, width: int, generator: torch.Generator) -> dict[str, Floats]:
    """It starts by leaving most to the head, and by looking just after the token that came last."""
    shapes = pointer_shapes(config.hidden, config.markov_rank)
    pointer = {name: np.zeros(shapes[name], np.float32) for name in (KEYS, QUERY, GATE)}
    pointer[KEYS][:, :width] = 0.35 * gaussian(2 * POINTER_SIZE, width, generator).numpy()
    columns = np.r_[:width, config.hidden : config.hidden + config.markov_rank]
    pointer[QUERY][:, columns] = 0.15 * gaussian(POINTER_SIZE, len(columns), generator).numpy()
    return pointer | {BIASES: np.array([6, 2], np.float32)}


def gaussian(rows: int, columns: int, generator: torch.Generator) -> Tensor:
    return torch.randn(rows, columns, generator=generator).mul_(columns**-0.5)


def _layer(
    config: DSparkConfig, gain: Tensor, write_scale: float, generator: torch.Generator
) -> dict[str, Tensor]:
    width, attention = len(gain), config.heads * config.head_dim
    queries, others, values = (gaussian(attention, width, generator) for _ in range(3))
    return {
        "input_layernorm": gain,
        "self_attn.q_proj": queries,
        "self_attn.k_proj": QUERY_KEY_LIKENESS * queries + (1 - QUERY_KEY_LIKENESS**2) ** 0.5 * others,
        "self_attn.v_proj": values,
        "self_attn.o_proj": write_scale * gaussian(width, attention, generator),
        "self_attn.q_norm": torch.ones(config.head_dim),
        "self_attn.k_norm": torch.ones(config.head_dim),
        "post_attention_layernorm": gain,
        "mlp.gate_proj": gaussian(config.mlp, width, generator),
        "mlp.up_proj": gaussian(config.mlp, width, generator),
        "mlp.down_proj": write_scale * gaussian(width, config.mlp, generator),
    }


def principal_head(checkpoint: Checkpoint, ids: Tensor, width: int, generator: torch.Generator) -> Tensor:
    """The target's head in its strongest directions, so that alike tokens share what is learnt."""
    tensors = checkpoint.tensors
    gain = tensors["norm.weight"].to_float32() if "norm.weight" in tensors else np.float32(1)
    rows = torch.from_numpy(checkpoint.head.rows(ids.numpy()) * gain)
    rows = rows - rows.mean(0)
    directions, strengths = principal_directions(rows, width, generator)
    rows = rows @ directions / (strengths + 1e-6).sqrt()
    return rows / rows.square().sum(1).mean().sqrt()


def _markov_tables(
    config: DSparkConfig, ids: Tensor, counts: Tensor, pairs: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Column 0 is the bias that the head lacks. The others factor how much a token raises the next's odds."""
    inputs, outputs = torch.zeros(config.vocab, config.markov_rank), torch.zeros(len(ids), config.markov_rank)
    unigram = (counts + 0.5) / (counts + 0.5).sum()
    inputs[:, 0] = 1
    outputs[:, 0] = unigram.log() - unigram.log().mean()

    smoothing = ((10 + 0.02 * counts[:, None]) * unigram).add_(0.1)
    importance = (counts[:, None] + 1) ** 0.25
    lift = pairs.div_(smoothing).log1p_().mul_(importance).mul_(importance.T)
    directions, _ = principal_directions(lift, config.markov_rank - 1, generator)
    left, right = 0.7 * lift @ directions / importance, directions / importance
    balance = ((unigram @ left.square() + 1e-12) / (unigram @ right.square() + 1e-12)) ** 0.25
    columns = slice(1, 1 + directions.shape[1])
    inputs[ids, columns], outputs[:, columns] = left / balance, right * balance
    return inputs, outputs
