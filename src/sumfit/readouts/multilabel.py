"""The readout for embeddings with several labels: a ridge regression for each label.

For centred features ``H`` and a label's 0/1 column ``y``, its estimate for a row ``h`` is

    mean(y) + h inverse(H'H + penalty I) H'y,

and discriminant analysis of the estimates of rows with and without it turns those into logits.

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

from sumfit.linalg import Array, Matrix
from sumfit.linalg.gram import factorise
from sumfit.readouts import wide
from sumfit.readouts.base import FeatureMap, Linear, Readout, Scores
from sumfit.readouts.wide import Overfit
from sumfit.sums.base import Tally
from sumfit.sums.wide import WideSums

# All chosen on held-out training rows of NLU++.
FAINT = 0.3
"""A label is faint if its own rows, each left out in turn, get a mean estimate below this."""
FAINT_RIDGE = 32
FAINT_ERROR = 0.25
"""The error of a faint label's estimates, as a share of their mean."""
FAINT_DEVIATIONS = 1.3
"""A faint label is given only to rows whose estimate stands out by this many deviations."""
CHANCE_ERRORS, LEAST_DEVIATIONS = 3, 0.5
"""A faint label's rows must stand out by this many standard errors, and this many deviations."""
LEAST_ROWS = 128
"""With fewer, what rows would score if they were left out cannot be told."""


class LabelRegression(NamedTuple):
    """All that the regression of each label on some features needs."""

    features: FeatureMap
    mean: Array
    offsets: Array
    """The class means, less the ``mean`` of all rows."""
    tally: Tally
    divide: Callable[[Array, float], Array]
    """From rows and a penalty to ``rows @ inverse(scatter + penalty I)``."""
    lightest: float
    """The least penalty."""

    @classmethod
    def of_wide(cls, sums: WideSums, device: str | None) -> Self:
        """Set it up on the random features of wide memory."""
        tally, gram = sums.tally, sums.gram()
        mean = tally.total / tally.rows
        lightest = wide.lightest_penalty(gram.diagonal().sum(), tally)

        def divide(rows: Array, penalty: float) -> Array:
            centre = mean[None] * tally.rows**0.5
            return factorise(gram, centre, penalty, device).solve(rows)

        offsets = tally.sums / tally.counts[:, None] - mean
        return cls(sums.expansion, mean, offsets, tally, divide, lightest)


class LabelRidges(NamedTuple):
    """The ridge regression of each label. Estimates are measured from its share of the rows."""

    weights: Array
    shares: Array
    on_members: Array
    """The mean estimate for the rows that have the label."""
    variance: Array
    """The variance of the estimates for all rows."""
    overfit: Overfit

    @classmethod
    def of(cls, regression: LabelRegression, penalty: float) -> Self:
        """Solve the regression at this penalty."""
        offsets, tally = regression.offsets, regression.tally
        moments, shares = offsets * tally.counts[:, None], tally.counts / tally.rows
        solved = regression.divide(np.vstack([wide.probes(moments.shape[1]), moments]), penalty)
        weights = solved[wide.PROBES :]
        explained, penalised = (weights * moments).sum(1), penalty * np.square(weights).sum(1)
        residual = (tally.counts * (1 - shares) - explained - penalised).sum()
        overfit = Overfit.of(penalty * solved[: wide.PROBES], residual, penalised.sum())
        variance = ((explained - penalised) / tally.rows).clip(1e-18)
        return cls(weights, shares, explained / tally.counts, variance, overfit)

    def left_out(self, excess: Array | float) -> Array:
        """Return the mean estimate for each label's rows, had each row been left out."""
        return self.on_members * (1 + excess) - excess * (1 - self.shares)

    def logits(self, rows: int, distinct: float) -> tuple[Array, Array]:
        """Return the slope and the intercept that turn each label's estimates into logits."""
        having, others = self.shares * rows, (1 - self.shares).clip(1e-12)
        # Leaving a row out says little of a label that has hardly any, so that is trusted more.
        fewer = np.minimum(having, rows - having)
        leverage = (1 - 1 / (1 + self.overfit.excess(distinct))) * (fewer - 1).clip(0) / (fewer + 1)
        excess = leverage / (1 - leverage)
        gap, learned_gap = self.left_out(excess).clip(0) / others, self.on_members / others
        within = (self.variance - self.on_members * learned_gap * self.shares).clip(1e-18)
        within *= (1 + excess) ** 2
        spread = within + wide.LEAST_TEMPERATURE * gap * learned_gap
        odds = log_odds(having, rows)
        return gap / spread, (within * odds - gap**2 * (0.5 - self.shares)) / spread


def above_zero(estimates: Array, errors: Array) -> Array:
    """Return estimates of probabilities, smoothly kept above zero by about their error."""
    return estimates / 2 + np.hypot(estimates / 2, errors) + 1e-300


def log_odds(having: Array, rows: float) -> Array:
    """Return the log odds that a row has each label, with half a row added on either side."""
    return np.log((having + 0.5) / (rows - having + 0.5))


@dataclass(frozen=True, eq=False)
class LabelProbabilities(Readout):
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

    def _logits(self, scores: Array, live: Array) -> Array:
        """Turn the scores that are probabilities into logits, and leave the others as they are."""
        present, absent = (np.log(above_zero(s, self.errors[live])) for s in (scores, 1 - scores))
        return np.where(self.powers[live] > 0, self.powers[live] * (present - absent), scores)


def solve(regression: LabelRegression) -> Readout:
    """Solve at the lightest penalty that does not overfit, and treat faint labels apart."""
    features, mean, _, tally, _, lightest = regression
    ridge_at = cache(lambda penalty: LabelRidges.of(regression, penalty))
    light = ridge_at(lightest)
    rows = light.overfit.distinct_rows(tally.rows - 1)
    ridge = ridge_at(wide.tuned_penalty(lightest, lambda at: ridge_at(at).overfit.shortfall(rows)))
    slopes, bias = ridge.logits(tally.rows, rows)
    weights = ridge.weights * slopes[:, None]
    gaps = slopes * ridge.on_members / (1 - ridge.shares).clip(1e-12)
    gap = max(float(np.average(gaps, weights=tally.counts)), 1e-6)
    faint = light.left_out(light.overfit.excess(rows)) + light.shares < FAINT
    if not faint.any() or tally.rows < LEAST_ROWS:
        return Linear(features, weights, bias - weights @ mean, gap=gap)
    heavy = ridge_at(lightest * FAINT_RIDGE)
    excess, spread = heavy.overfit.excess(rows), heavy.variance**0.5
    deviations = heavy.left_out(excess) / spread
    # A label that the inputs say nothing of is faint too. Its rows do not stand out.
    faint &= deviations > np.maximum(CHANCE_ERRORS / np.sqrt(tally.counts), LEAST_DEVIATIONS)
    slopes = deviations.clip(1e-9) * heavy.shares / spread  # of the label, on its estimates
    weights[faint], bias[faint] = (heavy.weights * slopes[:, None])[faint], heavy.shares[faint]
    least = heavy.shares + np.maximum(deviations / 2, FAINT_DEVIATIONS) * spread * slopes
    scores = Linear(features, weights, bias - weights @ mean, gap=gap)
    return LabelProbabilities(scores, FAINT_ERROR * heavy.shares, 1.0 * faint, least * faint)
