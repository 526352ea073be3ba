"""The readouts of tables: from their regression of the classes to logits.

By default, with a class's centre ``c`` among the canonical variates ``u`` of a row's terms:

    logit = (c . u - |c|^2 / 2 - what that overstates for rare indicators) / temperature

In wide memory there are features enough for the regression's estimates ``e`` to be probabilities.
They are kept above zero by their error, and ``logit = power log(e) - log(share of the rows)``. The
power grows with how much of the labels they explain, since a ridge pulls sure cases to the middle.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from math import exp, log
from typing import NamedTuple, Self

import numpy as np

from sumfit.linalg import Array, Matrix, dense, inner
from sumfit.readouts.base import Estimate, FeatureMap, Linear, Readout, Scores
from sumfit.readouts.multilabel import LabelProbabilities, above_zero
from sumfit.readouts.regression import CanonicalVariates, Inverse, Regression, Ridge
from sumfit.readouts.terms import (
    IndicatorLifts,
    TermFeatures,
    WithCounts,
    column_novelties,
    term_regression,
)
from sumfit.sums.expansion import PEAK
from sumfit.sums.table import TermSums
from sumfit.sums.wide_table import TableExpansion, WideTableSums

FAR_RATIOS, FAR_TYPICALITIES = np.log([1, 2.5, 30, 1000]), np.array([0, -1.64, -2, -4])
"""A row's typicality, by its squared distance from the nearest class over the usual one. In a table
an extreme value is mostly good evidence, so only a row that is very far loses its confidence."""
FEATURE_SCALE = PEAK / 2
"""About the deviation of a ramp, of a wave, or of an indicator that is on half the time."""
NO_ESTIMATE = "a table's sums do not keep how each class's own rows vary"

# The rest were chosen on held-out training rows of a dozen tables.
SOFTENING, MOST_GAINED = 1.2, 0.5
"""Indicators and logarithms have heavy tails, so a lead that rests on them is less sure than
discriminant analysis believes, the more so among many classes."""
DOUBT = 0.04
"""Plain measurements have heavier tails than Gaussians too. That shows where the classes seem far
apart, so the temperature rises at least by this share of their squared distance."""
POWER, POWER_BY_RIVALRY = 1.3, 3.5
"""With labels fully explained, the power exceeds 1 by this, and by more among many classes."""
LEAST_UNEXPLAINED = 0.01
CHANCE_ROWS = 16
"""Among few rows some columns part the classes by chance, and tuning favours those. So until a
calibration says better, logits are divided by one plus this over the rows. The prior's are too, so
that no label changes."""


def solve_linear(sums: TermSums, several_labels: bool) -> Readout:
    """Solve the default memory: its terms, and any categories that it keeps as counts."""
    keys = sums.informative_terms()
    readout = _solve_terms(*term_regression(sums, keys[~sums.plan.counted(keys)]), several_labels)
    if not len(sums.counted.keys):
        return readout
    return WithCounts.of(readout, sums, column_novelties(sums, keys), several_labels)


def _solve_terms(features: TermFeatures, regression: Regression, several_labels: bool) -> Readout:
    """Solve a table's terms. Each of several labels gets the logit that it would alone."""
    if not several_labels:
        return LinearReadout.of(features, regression)
    weights, biases = [], []
    for pair, ridge in regression.for_each_label():
        canonical = CanonicalVariates.of(ridge, pair.counts)
        both, bias = features.indicators(pair.means).corrected(canonical, pair.counts)
        weights.append(both[1] - both[0])
        biases.append(np.diff(bias + np.log(pair.counts))[0])
    return Linear(features, np.array(weights), np.array(biases))


def solve_curved(sums: WideTableSums, several_labels: bool) -> Readout:
    """Solve wide memory. Each of several labels gets the probability that it would alone."""
    tally, (kinds, groups) = sums.tally, sums.expansion.kinds_and_groups()
    origin, gram = tally.total / tally.rows, sums.gram().copy(np.float64)
    gram.accumulate(origin[None], -float(tally.rows))
    invert = partial(Inverse.of_square, gram.lower() / FEATURE_SCALE**2)
    means = (tally.sums / tally.counts[:, None] - origin) / FEATURE_SCALE
    is_plain, features = np.zeros(sums.width, bool), CentredFeatures(sums.expansion, origin)
    regression = Regression(invert, means, tally.counts, tally.rows, groups, kinds, is_plain)
    if not several_labels:
        return CurvedReadout.of(features, regression, regression.tuned())
    alone = (CurvedReadout.of(features, *pair) for pair in regression.for_each_label())
    parts = [(one.weights[1], one.shares[1], one.errors[1], one.power) for one in alone]
    weights, shares, errors, powers = map(np.array, zip(*parts, strict=True))
    halves = np.full(len(shares), 0.5)
    return LabelProbabilities(Linear(features, weights, shares), errors, powers, halves)


@dataclass(frozen=True, eq=False)
class CentredFeatures:
    """The map from a table's rows to the features of wide memory, centred and scaled."""

    expansion: TableExpansion
    origin: Array

    def __call__(self, x: Matrix) -> Array:
        return (self.expansion.expand(dense(x)) - self.origin) / FEATURE_SCALE


class Temperature(NamedTuple):
    """What discriminant analysis's logits are divided by."""

    softening: float
    doubt: float

    @classmethod
    def of(cls, regression: Regression, ridge: Ridge, canonical: CanonicalVariates) -> Self:
        """Set it by how much of the classes' separation rests on other than plain features."""
        if not (rivalry := _rivalry(regression.counts)):
            return cls(0, 0)
        gained, counts = 1.0, regression.counts
        if regression.is_plain.any():
            plain = CanonicalVariates.of(regression.on_plain_features(ridge), counts)
            gained -= (counts @ plain.bias) / min(counts @ canonical.bias, -1e-9)
        softening = SOFTENING * float(np.clip(gained, 0, MOST_GAINED)) * rivalry
        return cls(softening, DOUBT * (1 - exp(-rivalry)))

    def __call__(self, canonical: CanonicalVariates) -> float:
        return 1 + max(self.softening, self.doubt and self.doubt * canonical.separation)


@dataclass(frozen=True, eq=False)
class LinearReadout(Readout):
    """The default readout. A row that lacks terms is answered by the regression without them."""

    features: TermFeatures
    ridge: Ridge
    counts: Array
    canonical: CanonicalVariates
    indicators: IndicatorLifts
    temperature: Temperature
    precision: Inverse
    """It measures how far a row lies from those learned."""

    def __post_init__(self) -> None:
        share = 1 / (1 + CHANCE_ROWS / self.counts.sum())
        object.__setattr__(self, "sharpening", [log(share)] * 2)
        object.__setattr__(self, "prior_share", share)

    @classmethod
    def of(cls, features: TermFeatures, regression: Regression) -> Self:
        ridge, indicators = regression.tuned(), features.indicators(regression.means)
        canonical = CanonicalVariates.of(ridge, regression.counts)
        temperature = Temperature.of(regression, ridge, canonical)
        counts, precision = regression.counts, regression.plain_precision()
        return cls(features, ridge, counts, canonical, indicators, temperature, precision)

    def weights_and_bias(self, canonical: CanonicalVariates) -> tuple[Array, Array]:
        """Return the linear map from features to logits that these variates give."""
        weights, bias = self.indicators.corrected(canonical, self.counts)
        return weights / self.temperature(canonical), bias / self.temperature(canonical)

    @cached_property
    def with_all_features(self) -> tuple[Array, Array]:
        """The weights and biases for a row that lacks no term."""
        return self.weights_and_bias(self.canonical)

    def read(self, x: Matrix, live: Array) -> Scores:
        features, unknown_terms = self.features(x), self.features.unknown_terms(x)
        logits = inner(features, self.with_all_features[0]) + self.with_all_features[1]
        distances, alike = self.canonical.distances(features, live), dict[bytes, list[int]]()
        familiarity = -distances - self.precision.lengths(features) * self.counts.sum()
        for row in np.flatnonzero(unknown_terms.any(axis=1)).tolist():
            alike.setdefault(unknown_terms[row].tobytes(), []).append(row)
        for rows in alike.values():
            ridge = self.ridge.without(np.flatnonzero(unknown_terms[rows[0]]))
            canonical = CanonicalVariates.of(ridge, self.counts)
            weights, bias = self.weights_and_bias(canonical)
            logits[rows] = inner(features[rows], weights) + bias
            distances[rows] = canonical.distances(features[rows], live)
        ratios = np.log1p(distances.clip(0)) - np.log1p(len(self.canonical.directions))
        typicality = np.interp(ratios, FAR_RATIOS, FAR_TYPICALITIES)
        return Scores(logits[:, live], familiarity, typicality[:, None])

    def estimate(self, log_prior: Array) -> Estimate:
        return Estimate(None, NO_ESTIMATE, self.canonical.like_chance)


@dataclass(frozen=True, eq=False)
class CurvedReadout(Readout):
    """The readout of wide memory, whose regression estimates the classes' probabilities."""

    features: FeatureMap
    weights: Array
    shares: Array
    log_prior: Array
    """The prior that the estimates hold. It is taken out, for the model to put in its own."""
    errors: Array
    power: float
    canonical: CanonicalVariates
    precisions: Array
    """These weigh the features' squares, to measure how far a row lies from those learned."""

    @classmethod
    def of(cls, features: FeatureMap, regression: Regression, ridge: Ridge) -> Self:
        counts, rows = regression.counts, regression.rows
        fitted = float((ridge.weights * ridge.targets).sum()) / max(len(counts) - 1, 1)
        leverage = ridge.leverage(rows)
        explained = float(np.clip((fitted - leverage) / (1 - leverage), 0, 1))
        unexplained = 1 + LEAST_UNEXPLAINED - explained
        variance = counts * (rows - counts + 1) * unexplained * (leverage + 1 / rows)
        return cls(
            features,
            inner((ridge.mixing * counts).T, ridge.weights.T),
            counts / rows,
            np.log(counts.clip(1) / rows),
            np.sqrt(variance) / rows,
            1 + explained**2 * (POWER + POWER_BY_RIVALRY * min(_rivalry(counts), 1)),
            CanonicalVariates.of(ridge, counts),
            ridge.unfitted * rows,
        )

    def read(self, x: Matrix, live: Array) -> Scores:
        features = self.features(x)
        estimates = inner(features, self.weights[live]) + self.shares[live]
        logits = self.power * np.log(above_zero(estimates, self.errors[live]))
        distances = self.canonical.distances(features, live) + np.square(features) @ self.precisions
        return Scores(logits - self.log_prior[live], -distances)

    def estimate(self, log_prior: Array) -> Estimate:
        return Estimate(None, NO_ESTIMATE, self.canonical.like_chance)


def _rivalry(counts: Array) -> float:
    """Return the classes' entropy beyond that of two equal ones."""
    shares = counts / counts.sum()
    return max(-float(shares @ np.log(shares)) - log(2), 0)
