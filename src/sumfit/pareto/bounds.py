"""Convex losses, and the quadratic upper bounds that stand for them once the rows are gone."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Protocol, Self, runtime_checkable

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logsumexp

from sumfit.core.arrays import Array, inner, softmax
from sumfit.errors import SumfitError
from sumfit.pareto.quadratic import Fit, Quadratic

ROUNDING_MARGIN = 1e-11
"""Added to each row's bound, so that rounding cannot take it below the loss at the anchor."""


NEGLIGIBLE_LOSS = 1e-4


@runtime_checkable
class Loss(Protocol):
    """A convex loss that is never negative. Scores and targets are both rows by outputs.

    A classifier's targets are one-hot, or with two classes a single column of 0 and 1.
    """

    def value(self, scores: Array, targets: Array) -> Array:
        """Each row's loss."""

    def gradient(self, scores: Array, targets: Array) -> Array:
        """Its derivative by each score."""

    def curvature(self, outputs: int) -> float:
        """A number that no eigenvalue of a row's Hessian ever exceeds."""


@dataclass(frozen=True)
class Squared:
    """The mean squared error over the outputs. It is its own bound."""

    def value(self, scores: Array, targets: Array) -> Array:
        return np.square(scores - targets).mean(axis=1)

    def gradient(self, scores: Array, targets: Array) -> Array:
        return 2 * (scores - targets) / scores.shape[1]

    def curvature(self, outputs: int) -> float:
        return 2 / outputs


@dataclass(frozen=True)
class Logistic:
    """Cross-entropy. The curvature is 1/4 for one logit, and Böhning's 1/2 for a softmax."""

    def value(self, scores: Array, targets: Array) -> Array:
        if scores.shape[1] == 1:
            return np.logaddexp(0, scores * (1 - 2 * targets))[:, 0]
        return logsumexp(scores, axis=1) - (scores * targets).sum(axis=1)

    def gradient(self, scores: Array, targets: Array) -> Array:
        return (expit(scores) if scores.shape[1] == 1 else softmax(scores)) - targets

    def curvature(self, outputs: int) -> float:
        return 0.25 if outputs == 1 else 0.5


@dataclass(frozen=True)
class Huber:
    """Half the squared error up to ``delta``, in the target's units, and linear beyond it."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.delta < inf:
            raise SumfitError(f"Huber's delta is {self.delta}. Give a positive number.")

    def value(self, scores: Array, targets: Array) -> Array:
        errors = np.abs(scores - targets)
        near = np.minimum(errors, self.delta)
        return (near * (errors - near / 2)).mean(axis=1)

    def gradient(self, scores: Array, targets: Array) -> Array:
        return np.clip(scores - targets, -self.delta, self.delta) / scores.shape[1]

    def curvature(self, outputs: int) -> float:
        return 1 / outputs


@dataclass(frozen=True, eq=False)
class Batch:
    x: Array
    targets: Array
    weights: Array
    loss: Loss

    @property
    def mass(self) -> float:
        return float(self.weights.sum())

    def squares(self, targets: Array | None = None) -> Quadratic:
        """Weighted squared distances to the targets, at the loss's curvature."""
        rows = Quadratic.of_rows(self.x, self.targets if targets is None else targets, self.weights)
        return rows.scaled(self.loss.curvature(self.targets.shape[1]) / 2)

    def bound(self, anchor: Fit) -> Quadratic:
        """``l + g . (s - a) + c |s - a|^2 / 2`` is least squares to the targets ``a - g / c``."""
        scores, curvature = anchor(self.x), self.loss.curvature(self.targets.shape[1])
        values, slopes = (
            self.loss.value(scores, self.targets),
            self.loss.gradient(scores, self.targets),
        )
        self._check(scores, values, slopes, curvature)
        floor = values - np.square(slopes).sum(axis=1) / (2 * curvature)
        floor += ROUNDING_MARGIN * (1 + values + np.square(scores).sum(axis=1) * curvature * 1e-3)
        return self.squares(scores - slopes / curvature).scaled(1, float(self.weights @ floor))

    def minimise(self, plus: Sequence[Quadratic] = ()) -> tuple[Fit, float]:
        """The minimiser of the summed loss plus some quadratics, and a floor under the minimum.

        L-BFGS runs in coordinates where the bound's Hessian is the identity, so units and
        correlations between columns do not slow it. It starts from least squares.
        """
        upper = Quadratic.sum([self.squares(), *plus]).minimal()
        unit = upper.constant_norm
        inverse = upper.right_inverse() * unit
        rows = np.column_stack([np.ones(len(self.x)), self.x - upper.origin[: upper.dim]]) @ inverse
        others = [
            (part.design @ inverse, part.targets) for part in (p.moved(upper.origin) for p in plus)
        ]
        start, level = upper.targets / unit, upper.origin[upper.dim :]

        def objective(flat: Array) -> tuple[float, Array]:
            point = flat.reshape(start.shape)
            scores = inner(rows, point.T) + level
            value = float((self.weights * self.loss.value(scores, self.targets)).sum())
            slopes = self.weights[:, None] * self.loss.gradient(scores, self.targets)
            gradient = inner(columns, slopes.T)
            for design, targets in others:
                errors = inner(design, point.T) - targets
                value += float(np.square(errors).sum())
                gradient += 2 * inner(design.T, errors.T)
            return value / unit**2, gradient.ravel() / unit**2

        def stop_if_separated(intermediate_result: object) -> None:
            if intermediate_result.fun * unit**2 < separated:  # type: ignore[attr-defined]
                raise StopIteration

        columns = np.ascontiguousarray(rows.T)
        separated = NEGLIGIBLE_LOSS * objective(start.ravel())[0] * unit**2
        found = minimize(
            objective,
            start.ravel(),
            jac=True,
            method="L-BFGS-B",
            callback=stop_if_separated,
            options={"maxiter": 500, "ftol": 1e-15, "gtol": 1e-10},
        )
        # Where the search did not settle, zero is the only floor that is sure to hold.
        settled = found.nit < 500 and found.fun * unit**2 >= separated
        floor = found.fun * unit**2 * (1 - 1e-7) if settled else 0.0
        return upper.fit_of(inverse @ found.x.reshape(start.shape)), floor

    def _check(self, scores: Array, values: Array, slopes: Array, curvature: float) -> None:
        """Try the bound at a few points, since a wrong one would certify nothing."""
        sound = values.shape == (len(scores),) and slopes.shape == scores.shape and curvature > 0
        for step in [-scores, -slopes / curvature, slopes / curvature] if sound else []:
            bound = values + ((slopes + curvature * step / 2) * step).sum(axis=1)
            slack = 1e-9 * (1 + values + np.square(step).sum(axis=1) * curvature)
            sound &= bool((self.loss.value(scores + step, self.targets) <= bound + slack).all())
        if not sound:
            raise SumfitError(
                f"The loss {type(self.loss).__name__} rises above its quadratic bound. Check that "
                "its value and gradient agree, a row at a time, and raise its curvature."
            )


@dataclass(frozen=True, eq=False)
class Task:
    """A bound on a task's summed loss, its rows' total weight, and a floor under its minimum."""

    bound: Quadratic
    mass: float
    rows: int
    floor: float

    def plus(self, other: Self) -> Self:
        bound = Quadratic.sum([self.bound, other.bound])
        return type(self)(
            bound, self.mass + other.mass, self.rows + other.rows, self.floor + other.floor
        )

    def scaled(self, factor: float) -> Self:
        return type(self)(
            self.bound.scaled(factor), self.mass * factor, self.rows, self.floor * factor
        )

    def repeats(self, other: Self, exact: bool) -> bool:
        """Whether the two look made from the same rows: as many, with equal means and spreads.

        Only an ``exact`` quadratic shows its targets, since a bound's depend on its anchor.
        """
        mine, theirs = (
            np.append(task.bound.origin[: None if exact else task.bound.dim], task.bound.spreads)
            for task in (self, other)
        )
        return self.rows == other.rows and np.allclose(mine, theirs, 1e-9, 1e-12 * abs(mine).max())
