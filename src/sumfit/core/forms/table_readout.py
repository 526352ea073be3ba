"""The readouts of the forms for tables, from their regression of the classes."""

from collections.abc import Callable
from dataclasses import dataclass
from math import exp, log
from typing import NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array, Matrix, inner
from sumfit.core.forms.multilabel import multilabel_readout
from sumfit.core.forms.scoring import Canonical, Inverse, Problem, Ridge
from sumfit.core.graph import Value
from sumfit.core.linear import FeatureMap, Linear
from sumfit.core.summary import Estimate, Readout, Scores
from sumfit.core.tally import Tally

NOT_EXPORTED = (
    "An exported graph takes only numbers, and this model also reads categories, dates or text. "
    "Serve the model itself, or learn one from the columns of numbers."
)

SOFTENING = 1.3
"""Indicators and logarithms have heavy tails, so a lead that rests on them is less sure than
discriminant analysis believes, the more so among many classes. Chosen on held-out training rows."""

DOUBT = 0.04
"""Plain measurements have heavier tails than Gaussians too. That shows where the classes seem far
apart, so the temperature rises at least by this share of their squared distance."""

CURVED_TEMPERATURE = 1.4
"""With features enough to fit probabilities themselves, that is so even between two classes."""


class Temperature(NamedTuple):
    """What discriminant analysis's logits are divided by."""

    least: float
    softening: float = 0.0
    doubt: float = 0.0

    @classmethod
    def of(cls, problem: Problem, ridge: Ridge, canonical: Canonical, least: float) -> Self:
        shares = problem.counts / problem.counts.sum()
        rivalry = -float(shares @ np.log(shares)) - log(2)  # the entropy beyond that of two classes
        if rivalry <= 0:
            return cls(least)
        plain = Canonical.of(problem.on_plain_features(ridge), problem.counts)
        gained = 1 - (shares @ plain.bias) / min(shares @ canonical.bias, -1e-9)
        softening = SOFTENING * float(np.clip(gained, 0, 0.5)) * rivalry
        return cls(least, softening, DOUBT * (1 - exp(-rivalry)))

    def __call__(self, canonical: Canonical) -> float:
        return self.least + max(self.softening, self.doubt and self.doubt * canonical.separation)


@dataclass(frozen=True, eq=False)
class TableReadout(Readout):
    features: FeatureMap
    ridge: Ridge
    counts: Array
    canonical: Canonical
    temperature: Temperature
    spread: Inverse
    """It measures how far a row lies from those learned."""

    unknown: Callable[[Matrix], Array] | None
    """Which features each row says nothing of. It is answered by the regression without them."""

    @classmethod
    def of(
        cls, features: FeatureMap, problem: Problem, unknown: Callable[[Matrix], Array] | None
    ) -> Self:
        """With no ``unknown``, the features are the curved ones of wide memory."""
        ridge = problem.tuned()
        canonical = Canonical.of(ridge, problem.counts)
        temperature = Temperature.of(
            problem, ridge, canonical, 1 if unknown else CURVED_TEMPERATURE
        )
        if not unknown:  # the rest of the inverse is large, and would go unused
            ridge = ridge._replace(inverse=ridge.inverse.diagonal_only())
        spread = problem.plain_spread() if unknown else ridge.inverse
        return cls(features, ridge, problem.counts, canonical, temperature, spread, unknown)

    def read(self, x: Matrix, live: Array) -> Scores:
        features = self.features(x)
        points = inner(features, self.canonical.directions)
        logits = inner(points, self.canonical.centres) + self.canonical.bias
        distances = np.square(points).sum(axis=1) - 2 * logits[:, live].max(axis=1)
        distances += self.spread.lengths(features) * self.counts.sum()
        logits /= self.temperature(self.canonical)
        if self.unknown:
            alike: dict[bytes, list[int]] = {}
            unknown = self.unknown(x)
            for row in np.flatnonzero(unknown.any(axis=1)).tolist():
                alike.setdefault(unknown[row].tobytes(), []).append(row)
            for rows in alike.values():
                ridge = self.ridge.without(np.flatnonzero(unknown[rows[0]]))
                canonical = Canonical.of(ridge, self.counts)
                logits[rows] = canonical.logits(features[rows]) / self.temperature(canonical)
        return Scores(logits[:, live], -distances / 2)

    def export(self, x: Value, live: Array) -> Value:
        weights = self.canonical.centres[live] @ self.canonical.directions
        logits = self.features.export(x) @ weights.T + self.canonical.bias[live]
        return (logits / self.temperature(self.canonical)).cast(np.float32)

    def estimate(self, log_prior: Array) -> Estimate:
        why = "a table's sums do not keep how each class's own rows vary"
        return Estimate(None, why, self.canonical.like_chance)


def several_labels_readout(features: FeatureMap, problem: Problem, tally: Tally) -> Linear:
    """That of embeddings, on features that are scaled to bring every penalty to 1."""
    penalties = problem.tuned().penalties
    root = np.sqrt(penalties)

    def solve(rows: Array, penalty: float) -> Array:
        return problem.invert(penalties * penalty).times(rows * root) * root

    scaled = multilabel_readout(features, 0 * root, problem.means / root, tally, solve, 1, True)
    return Linear(features, scaled.weights / root, scaled.bias, scaled.sharpness)
