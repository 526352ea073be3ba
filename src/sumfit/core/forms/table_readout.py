"""The readouts of the forms for tables: from their regression of the classes to logits.

The constants were chosen on held-out training rows of a dozen tables.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import exp, log
from typing import NamedTuple, Protocol, Self

import numpy as np

from sumfit.core.arrays import Array, Matrix, inner
from sumfit.core.forms.multilabel import LabelChances, above_zero, export_above_zero
from sumfit.core.forms.scoring import Canonical, Inverse, Problem, Ridge
from sumfit.core.graph import Value
from sumfit.core.linear import FeatureMap, Linear
from sumfit.core.readout import Estimate, Readout, Scores

NOT_EXPORTED = (
    "An exported graph takes only numbers, and this model also reads categories, dates or text. "
    "Serve the model itself, or learn one from the columns of numbers."
)
NO_ESTIMATE = "a table's sums do not keep how each class's own rows vary"

SOFTENING = 1.2
"""Indicators and logarithms have heavy tails, so a lead that rests on them is less sure than
discriminant analysis believes, the more so among many classes."""

DOUBT = 0.04
"""Plain measurements have heavier tails than Gaussians too. That shows where the classes seem far
apart, so the temperature rises at least by this share of their squared distance."""

FULL_LIFT = 2.0
"""An indicator counts in full for a class that has it up to this much more often than all do.
Past that, its weight is cut."""

TRUSTED_ROWS = 60
"""In a class with fewer rows than this, that cut is mostly chance, and so is held back."""


class Temperature(NamedTuple):
    """What discriminant analysis's logits are divided by."""

    softening: float
    doubt: float

    @classmethod
    def of(cls, problem: Problem, ridge: Ridge, canonical: Canonical) -> Self:
        if not (rivalry := _rivalry(problem.counts)):
            return cls(0, 0)
        gained, counts = 1.0, problem.counts
        if problem.is_plain.any():
            plain = Canonical.of(problem.on_plain_features(ridge), counts)
            gained -= (counts @ plain.bias) / min(counts @ canonical.bias, -1e-9)
        return cls(
            SOFTENING * float(np.clip(gained, 0, 0.5)) * rivalry, DOUBT * (1 - exp(-rivalry))
        )

    def __call__(self, canonical: Canonical) -> float:
        return 1 + max(self.softening, self.doubt and self.doubt * canonical.separation)


class Levels(NamedTuple):
    """The features that are indicators.

    Where a class has a rare one ``1 + lift`` times as often as all rows do, discriminant analysis
    counts about the lift itself as evidence, and the truth is about its logarithm.
    """

    places: Array
    groups: Array
    """A number from 0 for each. Those of one group are never on together."""

    shares: Array
    means: Array
    """By class, as features."""

    lifts: Array
    alone: Array
    """By class, the weight that each would have if there were no other feature."""

    def excess(self, weights: Array, trust: Array) -> Array:
        """What the classes' weights on the indicators overstate. ``trust`` is from 0 to 1."""
        by_group = np.zeros((self.groups.max(initial=0) + 1, len(weights)))
        np.add.at(by_group, self.groups, (weights * self.shares).T)
        against_others = (weights - by_group[self.groups].T) / (1 - self.shares)
        # A much larger weight only offsets other features', which would run wild without it.
        against_others = np.minimum(against_others, (0.5 + 0.75 * trust[:, None]) * self.alone)
        beyond = (self.lifts - FULL_LIFT).clip(0)
        kept = (FULL_LIFT + np.log1p(beyond / (1 + FULL_LIFT))) / (FULL_LIFT + beyond)
        return against_others.clip(0) * (1 - kept)

    def corrected(self, canonical: Canonical, counts: Array) -> tuple[Array, Array]:
        """The classes' weights and biases, without that excess."""
        weights = inner(canonical.centres, canonical.directions.T)
        trust = counts / (counts + TRUSTED_ROWS)
        excess = self.excess(weights[:, self.places], trust)
        # The rest of a class's distance from the centre must keep it from claiming usual rows.
        lost = (excess * self.means).sum(axis=1) / 2
        excess *= np.minimum(-(1 + trust) / 2 * canonical.bias / lost.clip(1e-12), 1)[:, None]
        weights[:, self.places] -= excess
        return weights, canonical.bias + (excess * self.means).sum(axis=1) / 2


class TermMap(FeatureMap, Protocol):
    def unknown(self, x: Matrix) -> Array:
        """For each row, the features that it says nothing of."""


@dataclass(frozen=True, eq=False)
class LinearReadout(Readout):
    """A row that says nothing of some features is answered by the regression without them."""

    features: TermMap
    ridge: Ridge
    counts: Array
    canonical: Canonical
    levels: Levels
    temperature: Temperature
    spread: Inverse
    """It measures how far a row lies from those learned."""

    @classmethod
    def of(cls, features: TermMap, problem: Problem, levels: Levels) -> Self:
        ridge = problem.tuned()
        canonical = Canonical.of(ridge, problem.counts)
        temperature = Temperature.of(problem, ridge, canonical)
        return cls(
            features, ridge, problem.counts, canonical, levels, temperature, problem.plain_spread()
        )

    def weights_and_bias(self, canonical: Canonical) -> tuple[Array, Array]:
        weights, bias = self.levels.corrected(canonical, self.counts)
        return weights / self.temperature(canonical), bias / self.temperature(canonical)

    @cached_property
    def whole(self) -> tuple[Array, Array]:
        return self.weights_and_bias(self.canonical)

    def read(self, x: Matrix, live: Array) -> Scores:
        features, unknown = self.features(x), self.features.unknown(x)
        logits = inner(features, self.whole[0]) + self.whole[1]
        alike: dict[bytes, list[int]] = {}
        for row in np.flatnonzero(unknown.any(axis=1)).tolist():
            alike.setdefault(unknown[row].tobytes(), []).append(row)
        for rows in alike.values():
            ridge = self.ridge.without(np.flatnonzero(unknown[rows[0]]))
            weights, bias = self.weights_and_bias(Canonical.of(ridge, self.counts))
            logits[rows] = inner(features[rows], weights) + bias
        distances = self.canonical.distances(features, live)
        return Scores(
            logits[:, live], -distances - self.spread.lengths(features) * self.counts.sum()
        )

    def export(self, x: Value, live: Array) -> Value:
        weights, bias = self.whole
        return (self.features.export(x) @ weights[live].T + bias[live]).cast(np.float32)

    def estimate(self, log_prior: Array) -> Estimate:
        return Estimate(None, NO_ESTIMATE, self.canonical.like_chance)


@dataclass(frozen=True, eq=False)
class CurvedReadout(Readout):
    """With features enough, a regression's estimates are the classes' probabilities.

    They are kept above zero by their own error, and raised to a power that grows with the share of
    the labels that they explain, since a ridge pulls sure cases towards the middle.
    """

    features: FeatureMap
    weights: Array
    shares: Array
    log_prior: Array
    """That which the estimates hold. It is taken out, for the model to put in its own."""

    errors: Array
    power: float
    canonical: Canonical
    spread: Array

    @classmethod
    def of(cls, features: FeatureMap, problem: Problem, ridge: Ridge) -> Self:
        counts, rows = problem.counts, problem.rows
        fitted = float((ridge.weights * ridge.targets).sum()) / max(len(counts) - 1, 1)
        explained = float(
            np.clip((fitted - ridge.leverage(rows)) / (1 - ridge.leverage(rows)), 0, 1)
        )
        variance = (
            counts * (rows - counts + 1) * (1.01 - explained) * (ridge.leverage(rows) + 1 / rows)
        )
        return cls(
            features,
            inner((ridge.mixing * counts).T, ridge.weights.T),
            counts / rows,
            np.log(counts.clip(1) / rows),
            np.sqrt(variance) / rows,
            1 + explained**2 * (1.3 + 3.5 * min(_rivalry(counts), 1)),
            Canonical.of(ridge, counts),
            ridge.unfitted * rows,
        )

    def read(self, x: Matrix, live: Array) -> Scores:
        features = self.features(x)
        estimates = inner(features, self.weights[live]) + self.shares[live]
        logits = self.power * np.log(above_zero(estimates, self.errors[live]))
        distances = self.canonical.distances(features, live) + np.square(features) @ self.spread
        return Scores(logits - self.log_prior[live], -distances)

    def export(self, x: Value, live: Array) -> Value:
        estimates = self.features.export(x) @ self.weights[live].T + self.shares[live]
        chances = export_above_zero(estimates, self.errors[live])
        return (chances.op("Log") * self.power - self.log_prior[live]).cast(np.float32)

    def estimate(self, log_prior: Array) -> Estimate:
        return Estimate(None, NO_ESTIMATE, self.canonical.like_chance)


def _rivalry(counts: Array) -> float:
    """The classes' entropy beyond that of two equal ones."""
    shares = counts / counts.sum()
    return max(-float(shares @ np.log(shares)) - log(2), 0)


def linear_label_readout(
    features: FeatureMap, problem: Problem, levels: Callable[[Array], Levels]
) -> Readout:
    """For several labels to a row. Each gets the logit that it would in a model of it alone."""
    weights, biases = [], []
    for pair, ridge in problem.for_each_label():
        own, bias = levels(pair.means).corrected(Canonical.of(ridge, pair.counts), pair.counts)
        weights.append(own[1] - own[0])
        biases.append(np.diff(bias + np.log(pair.counts))[0])
    return Linear(features, np.array(weights), np.array(biases), 1.0)


def curved_label_readout(features: FeatureMap, problem: Problem) -> Readout:
    """Likewise, for wide memory."""
    alone = (CurvedReadout.of(features, *pair) for pair in problem.for_each_label())
    parts = [(own.weights[1], own.shares[1], own.errors[1], own.power) for own in alone]
    weights, shares, errors, powers = map(np.array, zip(*parts, strict=True))
    return LabelChances(Linear(features, weights, shares, 1.0), errors, powers, 0 * shares + 0.5)
