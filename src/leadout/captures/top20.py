"""The target's likeliest tokens at each generated position, and the rules that they obey."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadout.decoding.requests import Token
from leadout.errors import CaptureError

TOP_K = 20
Arrays = Mapping[str, NDArray[Any]]

_LAYOUT: dict[str, tuple[Any, tuple[int, ...]]] = {
    "top_ids": (np.int32, (TOP_K,)),
    "top_lp": (np.float32, (TOP_K,)),
    "tok_lp": (np.float32, ()),
    "tok_rank": (np.int32, ()),
    "resid": (np.float32, ()),
}


def top20_arrays(tokens: Sequence[Token]) -> Arrays:
    if any(len(token.top_ids) != TOP_K or len(token.top_logprobs) != TOP_K for token in tokens):
        raise CaptureError(f"a token does not carry {TOP_K} alternatives")
    top_ids = np.array([token.top_ids for token in tokens], np.int32)
    top_lp = np.array([token.top_logprobs for token in tokens], np.float32)
    listed = top_ids == np.array([token.id for token in tokens])[:, None]
    return {
        "top_ids": top_ids,
        "top_lp": top_lp,
        "tok_lp": np.array([token.logprob for token in tokens], np.float32),
        "tok_rank": np.where(listed.any(axis=1), listed.argmax(axis=1) + 1, TOP_K + 1).astype(np.int32),
        "resid": (1 - _mass(top_lp)).clip(0, 1).astype(np.float32),
    }


def check_top20(arrays: Arrays, generated: Sequence[int], vocab: int) -> None:
    expected = {name: (dtype, (len(generated), *shape)) for name, (dtype, shape) in _LAYOUT.items()}
    if {name: (array.dtype, array.shape) for name, array in arrays.items()} != expected:
        raise CaptureError("its top-20 arrays have the wrong names, types or shapes")
    top_ids, top_lp, tok_lp, tok_rank, resid = (arrays[name] for name in _LAYOUT)
    _require(np.isfinite(top_lp).all(axis=1) & np.isfinite(tok_lp), "is not finite")
    _require(((top_ids >= 0) & (top_ids < vocab)).all(axis=1), "lists a token outside the vocabulary")
    _require(np.diff(np.sort(top_ids, axis=1)).all(axis=1), "lists a token twice")
    _require((top_lp[:, 0] <= 1e-6) & (tok_lp <= 1e-6), "has a positive log-probability")
    _require((np.diff(top_lp) <= 1e-6).all(axis=1), "is not in falling order")
    mass = _mass(top_lp)
    _require(mass <= 1 + 1e-4, "has probabilities that sum to more than 1")
    _require(np.abs(resid - (1 - mass).clip(0, 1)) <= 1e-5, "has the wrong residual")

    matches = top_ids == np.array(generated)[:, None]
    listed, rows = matches.any(axis=1), np.arange(len(generated))
    at_token = top_lp[rows, matches.argmax(axis=1)]
    at_rank = top_lp[rows, tok_rank.clip(1, TOP_K) - 1]
    _require(
        np.where(listed, np.abs(tok_lp - at_token), tok_lp - top_lp[:, -1]) <= 1e-5,
        "disagrees with the committed token's log-probability",
    )
    _require(
        np.where(listed, (tok_rank >= 1) & (tok_rank <= TOP_K) & (at_rank == at_token), tok_rank > TOP_K),
        "disagrees with the committed token's rank",
    )


def _mass(top_lp: NDArray[np.float32]) -> NDArray[np.float64]:
    with np.errstate(over="ignore"):
        return np.asarray(np.exp(top_lp, dtype=np.float64).sum(axis=1))


def _require(holds: NDArray[np.bool_] | np.bool_, fault: str) -> None:
    if not holds.all():
        raise CaptureError(f"top-20 row {holds.argmin()} {fault}")
