"""The readout for rows with several labels: a ridge regression for each label.

A label that came into use late is missing from earlier rows that deserve it, so its estimates stay
far below one half. The sums show that with no record of the order: even its own rows score low.
Such a *faint* label gets a heavier ridge, which suits noisy targets, and a threshold of its own.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array, random_uniform
from sumfit.core.linear import FeatureMap, Linear
from sumfit.core.tally import Tally

# All chosen on held-out training rows of NLU++.
THRESHOLD = 0.39
"""Ridge shrinks its estimates, so a label is likelier than not somewhat below one half."""

SHARPNESS = 14.0
"""Turns those estimates into logits."""

FAINT = 0.3
"""A label is faint if its own rows, each left out in turn, get a mean estimate below this."""

FAINT_RIDGE = 32
FAINT_DEVIATIONS = 1.3
"""A faint label is given only to rows whose estimate stands out by this many deviations."""

LEAST_ROWS = 128
"""With fewer, what rows would score if they were left out cannot be told."""

PROBES = 32

Solve = Callable[[Array, float], Array]
"""From rows and a penalty to ``rows @ inverse(scatter + penalty I)``."""


class Ridge(NamedTuple):
    """For each label. Estimates are measured from the label's share of the rows."""

    weights: Array
    left_out: Array
    """The mean estimate for its own rows, had each been left out."""

    deviation: Array
    """Of the estimates for all rows."""

    @classmethod
    def of(cls, solve: Solve, penalty: float, offsets: Array, counts: Array, rows: int) -> Self:
        """Every row is taken to have the mean leverage, which random probes measure."""
        moments = offsets * counts[:, None]
        probes = np.sign(random_uniform(0, "probes", PROBES, moments.shape[1]) - 0.5)
        solved, weights = np.split(solve(np.vstack([probes, moments]), penalty), [PROBES])
        freedom = moments.shape[1] - penalty * (solved * probes).sum() / PROBES
        leverage, explained = np.clip(freedom / rows, 0, 0.95), (weights * moments).sum(axis=1)
        left_out = (explained / counts - leverage * (1 - counts / rows)) / (1 - leverage)
        variance = (explained - penalty * np.square(weights).sum(axis=1)) / rows
        return cls(weights, left_out, np.sqrt(variance.clip(1e-18)))


def multilabel_readout(
    features: FeatureMap,
    mean: Array,
    offsets: Array,
    tally: Tally,
    solve: Solve,
    penalty: float,
    tuned: bool,
) -> Linear:
    """``offsets`` are the class means less ``mean``. Unless ``tuned``, no label counts as faint."""
    shares = tally.counts / tally.rows
    usual = Ridge.of(solve, penalty, offsets, tally.counts, tally.rows)
    weights, thresholds = usual.weights, THRESHOLD - shares
    faint = np.flatnonzero(usual.left_out + shares < FAINT)
    if tuned and len(faint) and tally.rows >= LEAST_ROWS:
        counts = tally.counts[faint]
        heavy = Ridge.of(solve, penalty * FAINT_RIDGE, offsets[faint], counts, tally.rows)
        # A label that the inputs say nothing of is faint too. Its rows do not stand out.
        real = heavy.left_out > heavy.deviation * np.maximum(3 / np.sqrt(counts), 0.5)
        threshold = np.maximum(heavy.left_out / 2, FAINT_DEVIATIONS * heavy.deviation)
        unit = heavy.deviation * SHARPNESS  # so that one deviation is one logit
        weights[faint[real]] = (heavy.weights / unit[:, None])[real]
        thresholds[faint[real]] = (threshold / unit)[real]
    return Linear(features, weights, -weights @ mean - thresholds, SHARPNESS)
