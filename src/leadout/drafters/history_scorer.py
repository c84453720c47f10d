"""What history's scorer starts from: a formula, under a hidden layer that has learnt nothing yet.

A candidate's log-odds of coming next, against no candidate being right, are the higher of two sums. One
trusts the counts, and the other the target's earlier predictions. `benchmarks/history_prior.py` fits the
coefficients. They are only a start: each accepted path moves them, and the hidden layer.
"""

from collections.abc import Mapping
from functools import cache

import numpy as np

from leadout.decoding.protocols import Floats
from leadout.drafters.scorer import perceptron
from leadout.kernels import _drafting

# "Past" is earlier replies, and "own" is the request's text. Lengths and counts enter as log(1 + n), and
# predicted probabilities as their square roots.
BY_COUNTS = {
    "constant": -4.25,
    "probability": 2.65,  # By back-off over the past and own counts.
    "log_probability": 0.17,
    "past_count": 0.12,  # How often it followed its longest context in the past.
    "best_past_order": 0.75,  # The longest context that the past knows at all.
    "own_count": 0.1,  # How often it followed its longest own match,
    "own_likeness": 0.25,  # how good that is if gaps are allowed,
    "own_recency": 0.15,  # and how far back it lies: a far one is a quotation.
    "own_uses": 0.45,  # How often it occurs in the own text.
    "predicted_past_1": 0.5,  # What the target gave it in the past after the same token,
    "predicted_past_2": 0.6,  # and after the same two.
    "predicted_own_1": 0.35,
    "rows_own_1": -0.45,  # How often the target predicted after this token. Then the other sum knows more,
    "likeness_own": -1.1,  # as it does with a near precedent.
    "aligned_other": 1.0,  # What a rejected row gave it at this very position, after another token.
    "foreseen": 0.9,  # Its logit in the last accepted row.
    "log_frequency": -0.11,  # A common token is a candidate by chance.
    "log_promise": 0.08,  # All sources' probabilities of it, added up,
    "best_promise": 0.85,  # and the best such sum, which is high where the text is easy.
    "log_depth": 0.1,  # So is a text in which the drafts before it were right.
}
BY_PREDICTIONS = {
    "constant": -2.1,
    "predicted_own_1": 1.7,
    "predicted_own_2": 1.25,
    "predicted_own_3": 0.5,
    "precedent_past": 0.85,  # What the target gave it after the same token, in like states.
    "precedent_own": 1.45,
    "aligned_other": 1.0,
    "aligned_same": 2.05,
    "log_interpolated": 0.16,  # By back-off over all predictions.
    "foreseen": 0.95,
    "past_count": 0.27,
    "own_recency": 0.18,
    "own_order": -0.75,  # Its longest own match, which the promise overrates,
    "best_own_order": -0.4,  # and the longest of all. With a long one, the other sum knows more.
    "repeats_last": -1.25,
    "log_promise": 0.3,
    "best_promise": 0.8,
    "log_depth": 0.75,
}

# Each kind of feature has a typical value and spread, so that all learn at about the same rate.
_SHARE, _SIZE, _LOG_SUM, _LOG_SHARE = (0.1, 0.3), (0.7, 1.0), (-3.0, 2.0), (-7.0, 3.0)
_CONTEXTS = [f"{whose}_{length}" for whose in ("past", "own") for length in (1, 2, 3, 4)]
FEATURES = {
    "probability": _SHARE,
    **dict.fromkeys(("log_probability", "log_past", "log_own"), _LOG_SHARE),
    **dict.fromkeys(("past_order", "past_count", "own_order", "own_count", "own_likeness"), _SIZE),
    **dict.fromkeys(("own_recency", "own_uses", "best_past_order", "best_past_total"), _SIZE),
    **dict.fromkeys(("best_own_order", "best_own_likeness", "best_probability"), _SIZE),
    **{f"predicted_{context}": _SHARE for context in _CONTEXTS},
    **{f"rows_{context}": _SIZE for context in _CONTEXTS},
    "interpolated": _SHARE,
    "log_interpolated": _LOG_SHARE,
    "best_interpolated": _SIZE,
    **dict.fromkeys(("aligned_other", "aligned_same", "aligned_weight_other", "aligned_weight_same"), _SHARE),
    **dict.fromkeys(("precedent_past", "precedent_own", "likeness_past", "likeness_own"), _SHARE),
    "foreseen": _SHARE,
    "recently_expected": _SHARE,
    "log_long_expected": _LOG_SUM,
    "log_frequency": _LOG_SHARE,
    "log_promise": _LOG_SUM,
    **dict.fromkeys(("best_promise", "log_depth"), _SIZE),
    **dict.fromkeys(("temperature", "repeats_last", "copying"), _SHARE),
}
"""In the order of `Evidence` in csrc/drafting/evidence.h."""

_FREE_UNITS = 13
_NOISE = 0.3
"""The spread of their first weights. Their outputs learn at a rate that grows with its square."""


def coefficients(terms: Mapping[str, float]) -> Floats:
    """One for each feature, and last the constant."""
    names, row = [*FEATURES, "constant"], np.zeros(len(FEATURES) + 1, np.float32)
    row[list(map(names.index, terms))] = list(terms.values())
    return row


@cache
def initial_scorer() -> _drafting.Perceptron:
    """Three units hold the formula, since max(a, b) is relu(a) - relu(-a) + relu(b - a)."""
    mean, spread = np.array(list(FEATURES.values()), np.float32).T
    a, b = coefficients(BY_PREDICTIONS), coefficients(BY_COUNTS)
    formula = np.stack([a, -a, b - a], axis=1)
    noise = np.random.default_rng(0).standard_normal((len(FEATURES), _FREE_UNITS), np.float32)
    hidden = np.hstack([formula[:-1] * spread[:, None], _NOISE * noise])
    bias = np.pad(formula[-1] + mean @ formula[:-1], (0, _FREE_UNITS))
    out = np.pad(np.array([1, -1, 1], np.float32), (0, _FREE_UNITS))
    return perceptron(mean, 1 / spread, hidden, bias, out)
