"""The readout for rows with several labels: a ridge regression for each label.

Discriminant analysis of each label's estimates turns them into logits.

A label that came into use late is missing from earlier rows that deserve it, so its estimates stay
far below one half. The sums show that with no record of the order: even its own rows score low.
Such a *faint* label gets a heavier ridge, which suits noisy targets, and a threshold of its own.
The sums cannot tell it from a label that is a matter of chance, so its probability stays low.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array, Matrix
from sumfit.core.forms.penalty import LEAST_TEMPERATURE, PROBES, Overfit, probes, tuned_penalty
from sumfit.core.graph import Value
from sumfit.core.linear import FeatureMap, Linear
from sumfit.core.readout import Readout, Scores
from sumfit.core.tally import Tally

# All chosen on held-out training rows of NLU++.
FAINT = 0.3
"""A label is faint if its own rows, each left out in turn, get a mean estimate below this."""

FAINT_RIDGE = 32
FAINT_ERROR = 0.25
"""Of a faint label's estimates, as a share of their mean."""

FAINT_DEVIATIONS = 1.3
"""A faint label is given only to rows whose estimate stands out by this many deviations."""

LEAST_ROWS = 128
"""With fewer, what rows would score if they were left out cannot be told."""

Solve = Callable[[Array, float], Array]
"""From rows and a penalty to ``rows @ inverse(scatter + penalty I)``."""


class Ridge(NamedTuple):
    """For each label. Estimates are measured from the label's share of the rows."""

    weights: Array
    shares: Array
    own: Array
    """The mean estimate for its own rows."""

    variance: Array
    """Of the estimates for all rows."""

    overfit: Overfit

    @classmethod
    def of(cls, solve: Solve, penalty: float, offsets: Array, tally: Tally) -> Self:
        moments, shares = offsets * tally.counts[:, None], tally.counts / tally.rows
        solved = solve(np.vstack([probes(moments.shape[1]), moments]), penalty)
        weights = solved[PROBES:]
        explained, penalised = (weights * moments).sum(1), penalty * np.square(weights).sum(1)
        residual = (tally.counts * (1 - shares) - explained - penalised).sum()
        overfit = Overfit.of(penalty * solved[:PROBES], residual, penalised.sum())
        variance = ((explained - penalised) / tally.rows).clip(1e-18)
        return cls(weights, shares, explained / tally.counts, variance, overfit)

    def left_out(self, excess: Array | float) -> Array:
        """The mean estimate for its own rows, had each been left out."""
        return self.own * (1 + excess) - excess * (1 - self.shares)

    def logits(self, rows: int, distinct: float) -> tuple[Array, Array]:
        """The slope and the intercept that turn estimates into logits."""
        having, others = self.shares * rows, (1 - self.shares).clip(1e-12)
        # Leaving a row out says little of a label that has hardly any, so that is trusted more.
        fewer = np.minimum(having, rows - having)
        leverage = (1 - 1 / (1 + self.overfit.excess(distinct))) * (fewer - 1).clip(0) / (fewer + 1)
        excess = leverage / (1 - leverage)
        gap, learned_gap = self.left_out(excess).clip(0) / others, self.own / others
        within = (self.variance - self.own * learned_gap * self.shares).clip(1e-18)
        within *= (1 + excess) ** 2
        spread = within + LEAST_TEMPERATURE * gap * learned_gap
        odds = np.log((having + 0.5) / (rows - having + 0.5))
        return gap / spread, (within * odds - gap**2 * (0.5 - self.shares)) / spread


def above_zero(estimates: Array, errors: Array) -> Array:
    """Estimates of probabilities, kept above zero by about their own error."""
    return estimates / 2 + np.hypot(estimates / 2, errors) + 1e-300


def export_above_zero(estimates: Value, errors: Array) -> Value:
    halves = estimates / 2
    return halves + (halves * halves + errors**2).op("Sqrt") + 1e-300


@dataclass(frozen=True, eq=False)
class LabelChances(Readout):
    """A score for each label. That is its logit or, given a power, its estimated probability."""

    scores: Linear
    errors: Array
    powers: Array
    """What an estimate's odds are raised to, and 0 where the score is a logit already."""

    least_scores: Array
    """A label is given to the rows that score higher."""

    @property
    def lead(self) -> float:
        return self.scores.lead

    def read(self, x: Matrix, live: Array) -> Scores:
        logits = self._logits(self.scores.read(x, live).logits, live)
        return Scores(logits, (logits - self.thresholds(live)).max(axis=1))

    def thresholds(self, live: Array) -> Array:
        return self._logits(self.least_scores[live], live)

    def export(self, x: Value, live: Array) -> Value:
        scores, powers = self.scores.export(x, live).cast(np.float64), self.powers[live]
        present, absent = (
            export_above_zero(own, self.errors[live]).op("Log") for own in (scores, scores * -1 + 1)
        )
        return ((present - absent) * powers + scores * (powers == 0)).cast(np.float32)

    def _logits(self, scores: Array, live: Array) -> Array:
        present, absent = (np.log(above_zero(s, self.errors[live])) for s in (scores, 1 - scores))
        return np.where(self.powers[live] > 0, self.powers[live] * (present - absent), scores)


def multilabel_readout(
    features: FeatureMap,
    mean: Array,
    offsets: Array,
    tally: Tally,
    solve: Solve,
    lightest: float,
    tuned: bool,
) -> Readout:
    """``offsets`` are the class means less ``mean``, and ``lightest`` is the least penalty."""

    ridge_at = cache(lambda penalty: Ridge.of(solve, penalty, offsets, tally))
    light = ridge_at(lightest)
    if not tuned:  # the threshold and sharpness of format 1
        return Linear(features, light.weights, light.shares - 0.39 - light.weights @ mean, 14.0)
    rows = light.overfit.distinct(tally.rows - 1)
    ridge = ridge_at(tuned_penalty(lightest, lambda at: ridge_at(at).overfit.shortfall(rows)))
    slopes, bias = ridge.logits(tally.rows, rows)
    weights = ridge.weights * slopes[:, None]
    gaps = slopes * ridge.own / (1 - ridge.shares).clip(1e-12)
    gap = max(float(np.average(gaps, weights=tally.counts)), 1e-6)
    faint = light.left_out(light.overfit.excess(rows)) + light.shares < FAINT
    if not faint.any() or tally.rows < LEAST_ROWS:
        return Linear(features, weights, bias - weights @ mean, 1.0, gap=gap)
    heavy = ridge_at(lightest * FAINT_RIDGE)
    excess, spread = heavy.overfit.excess(rows), heavy.variance**0.5
    deviations = heavy.left_out(excess) / spread
    # A label that the inputs say nothing of is faint too. Its rows do not stand out.
    faint &= deviations > np.maximum(3 / np.sqrt(tally.counts), 0.5)
    slopes = deviations.clip(1e-9) * heavy.shares / spread  # of the label, on its estimates
    weights[faint], bias[faint] = (heavy.weights * slopes[:, None])[faint], heavy.shares[faint]
    least = heavy.shares + np.maximum(deviations / 2, FAINT_DEVIATIONS) * spread * slopes
    scores = Linear(features, weights, bias - weights @ mean, 1.0, gap=gap)
    return LabelChances(scores, FAINT_ERROR * heavy.shares, 1.0 * faint, least * faint)
