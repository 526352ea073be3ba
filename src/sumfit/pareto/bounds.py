"""Convex losses, and the quadratic upper bounds that stand for them once the rows are gone.

A row's scores ``s`` and targets each have ``outputs`` numbers. Let its loss be ``l`` and its
gradient ``g`` at the scores ``a`` of some fit, the anchor. If no curvature is above ``c``::

    loss(s)  <=  l + g . (s - a) + c |s - a|^2 / 2
              =  c |s - (a - g / c)|^2 / 2  +  l - |g|^2 / (2 c)

So the bound is least squares to the targets ``a - g / c``, plus a constant, and it touches the loss
at the anchor. A batch's bound is the weighted sum of its rows'.

Tasks that do not all have every class get their logistic bounds from ``LabelSums``. A batch cannot
tell how the classes that it lacks should score on its rows, so no anchor that is fixed with it will
suit them later. Its rows are kept as least squares to their one-hot labels ``Y`` instead. If all
rows of class ``k`` have one anchor ``a_k``, their bound is least squares to the code
``T_k = a_k - g(a_k) / c``, as above. That is a linear function of what is kept, so the anchors can
be chosen anew whenever the tasks change.

They are chosen so that the pooled fit is linear discriminant analysis. Let ``D`` be the diagonal
matrix of the classes' weights, whose sum is ``N``, and ``M = Y' H Y`` for the hat matrix ``H`` of
the centred and penalised least squares. All three, and ``T``, are (classes, classes). Then::

    T = N inverse(D - r M) + intercepts        r = 1 - trace(H) / rows

With ``r = 1`` that is exact. ``r`` falls as rows become few for the features, where the estimate of
the covariance would be too sharp, and at 0 the fit is plain least squares.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any, Protocol, runtime_checkable

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logsumexp

from sumfit.errors import SumfitError, quoted
from sumfit.linalg import Array, inner, softmax
from sumfit.pareto import Fit, Quadratic

ROUNDING_MARGIN, SCORE_SHARE = 1e-11, 1e-3
"""Each row's bound is raised by this share of its size, so that rounding cannot take it below the
loss at the anchor. The squared scores count towards that size by the second share."""
CHECK_MARGIN = 1e-9
"""By this share, a loss may seem to exceed its bound through rounding."""
NEGLIGIBLE_LOSS = 1e-4
"""Once the loss is this share of its start, the classes are separated, and the search stops."""
MOST_STEPS, SEARCH_MARGIN = 500, 1e-7
"""A search that settles in fewer steps is taken to be within this share of the true minimum."""
ROWS_A_CLASS = 10
"""With fewer rows than this for each class, a first anchor would hold later ones back."""
LEAST_SHARE = 1e-12
"""A class with less than this share of the weight has no rows, but for rounding."""
ANCHOR_STEPS = 50
"""How many steps lead from a code to its anchor. The bound holds wherever they end."""


@runtime_checkable
class Loss(Protocol):
    """A convex loss that is never negative. Scores and targets are both rows by outputs.

    A classifier's targets are one-hot, or with two classes a single column of 0 and 1.
    """

    def value(self, scores: Array, targets: Array) -> Array:
        """Return each row's loss."""

    def gradient(self, scores: Array, targets: Array) -> Array:
        """Return the derivative of each row's loss by each of its scores."""

    def curvature(self, outputs: int) -> float:
        """Return a number that no eigenvalue of a row's Hessian ever exceeds."""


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


def built_in_loss(name: str) -> Loss | None:
    """Return the loss that a name such as ``huber:2`` stands for, or None if there is none."""
    kind, colon, delta = name.partition(":")
    if kind == "huber":
        try:
            return Huber(float(delta) if colon else 1.0)
        except ValueError:
            return None
    return Squared() if name == "squared" else Logistic() if name == "logistic" else None


def loss_name(loss: Any) -> str:
    """Return the name that a file records for a loss or its name. Raise if it is neither."""
    if isinstance(loss, str) and loss.startswith("custom:"):
        return loss
    found = built_in_loss(loss) if isinstance(loss, str) else loss
    if not isinstance(found, Loss):
        raise SumfitError(
            f"There is no loss {quoted(loss)}. Use squared, logistic, huber:DELTA with a positive "
            "delta, or in Python an object with value, gradient and curvature methods."
        )
    if type(found) is Huber:
        return f"huber:{float(found.delta)!r}"
    name = type(found).__name__
    return name.lower() if type(found) in (Squared, Logistic) else f"custom:{name}"


@dataclass(frozen=True, eq=False)
class Batch:
    """Weighted rows under a loss: ``x`` is (rows, features), and ``targets`` (rows, outputs)."""

    x: Array
    targets: Array
    weights: Array
    loss: Loss

    @property
    def mass(self) -> float:
        """The rows' total weight."""
        return float(self.weights.sum())

    @property
    def shows_every_class(self) -> bool:
        """Whether a classifier's rows have each class, and of more than two, enough of them."""
        targets = self.targets[self.weights > 0]
        is_enough = targets.shape[1] == 1 or len(targets) >= ROWS_A_CLASS * targets.shape[1]
        return is_enough and bool(np.ptp(targets, axis=0).all())

    def least_squares(self, targets: Array | None = None) -> Quadratic:
        """Return ``c |s - targets|^2 / 2`` summed over the rows, by default for their targets."""
        rows = Quadratic.of_rows(self.x, self.targets if targets is None else targets, self.weights)
        return rows.scaled(self.loss.curvature(self.targets.shape[1]) / 2)

    def bound(self, anchor: Fit) -> Quadratic:
        """Return the quadratic that lies above the summed loss, and touches it at the anchor."""
        scores, curvature = anchor(self.x), self.loss.curvature(self.targets.shape[1])
        values = self.loss.value(scores, self.targets)
        gradients = self.loss.gradient(scores, self.targets)
        self._check_bound(scores, values, gradients, curvature)
        constants = values - np.square(gradients).sum(axis=1) / (2 * curvature)
        sizes = 1 + values + np.square(scores).sum(axis=1) * curvature * SCORE_SHARE
        constant = float(self.weights @ (constants + ROUNDING_MARGIN * sizes))
        squares = self.least_squares(scores - gradients / curvature)
        # What an output's errors cost beyond their squares: for Huber's loss, its own constant.
        beyond = self.weights @ (gradients * (scores - self.targets - gradients / curvature))
        misfits = squares.misfits + beyond.clip(0)
        return replace(squares, rest=squares.rest + constant, misfits=misfits)

    def of_outputs(self, outputs: list[int]) -> "Batch":
        """Return the batch with just these outputs, weighed by their share of a mean over all."""
        share = len(outputs) / self.targets.shape[1]
        return replace(self, targets=self.targets[:, outputs], weights=self.weights * share)

    def curvature_share(self, fit: Fit) -> float:
        """Return the loss's effective curvature at a fit, as a share of the most that it has.

        That is under 1 where errors are in the straight part of Huber's loss.
        """
        scores, curvature = fit(self.x), self.loss.curvature(self.targets.shape[1])
        errors = scores - self.targets
        slopes = self.loss.gradient(scores, self.targets) * errors
        found, most = (self.weights @ part.sum(axis=1) for part in (slopes, curvature * errors**2))
        return float(found / most) if 0 < found < most else 1.0

    def minimise(self, plus: Sequence[Quadratic] = ()) -> tuple[Fit, float]:
        """Return the fit that minimises the loss plus some quadratics, and a floor under that sum.

        L-BFGS runs in coordinates where the bound's Hessian is the identity, so units and
        correlations between columns do not slow it. It starts from least squares.
        """
        upper = Quadratic.sum([self.least_squares(), *plus]).minimal()
        unit = upper.constant_norm
        inverse = upper.right_inverse() * unit
        rows = np.column_stack([np.ones(len(self.x)), self.x - upper.origin[: upper.dim]]) @ inverse
        columns = np.ascontiguousarray(rows.T)
        moved = (part.moved(upper.origin) for part in plus)
        others = [(part.design @ inverse, part.targets) for part in moved]
        start, level = upper.targets / unit, upper.origin[upper.dim :]

        def value_and_gradient(flat: Array) -> tuple[float, Array]:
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

        negligible = NEGLIGIBLE_LOSS * value_and_gradient(start.ravel())[0] * unit**2

        def stop_if_separated(intermediate_result: Any) -> None:
            if intermediate_result.fun * unit**2 < negligible:
                raise StopIteration

        found = minimize(
            value_and_gradient,
            start.ravel(),
            jac=True,
            method="L-BFGS-B",
            callback=stop_if_separated,
            options={"maxiter": MOST_STEPS, "ftol": 1e-15, "gtol": 1e-10},
        )
        # Where the search did not settle, zero is the only floor that is sure to hold.
        least = found.fun * unit**2
        is_settled = found.nit < MOST_STEPS and least >= negligible
        floor = least * (1 - SEARCH_MARGIN) if is_settled else 0.0
        return upper.fit_of(inverse @ found.x.reshape(start.shape)), floor

    def _check_bound(self, scores: Array, values: Array, slopes: Array, curvature: float) -> None:
        """Raise if the loss exceeds its bound at a few trial points: it would certify nothing."""
        sound = values.shape == (len(scores),) and slopes.shape == scores.shape and curvature > 0
        for step in [-scores, -slopes / curvature, slopes / curvature] if sound else []:
            bound = values + ((slopes + curvature * step / 2) * step).sum(axis=1)
            slack = CHECK_MARGIN * (1 + values + np.square(step).sum(axis=1) * curvature)
            sound &= bool((self.loss.value(scores + step, self.targets) <= bound + slack).all())
        if not sound:
            raise SumfitError(
                f"The loss {type(self.loss).__name__} rises above its quadratic bound. Check that "
                "its value and gradient agree, a row at a time, and raise its curvature."
            )


class LabelSums:
    """What a batch's ``least_squares()`` to its labels, or a sum of those, says of each class."""

    def __init__(self, squares: Quadratic) -> None:
        self._squares, self._outputs = squares, squares.targets.shape[1]
        self._curvature = Logistic().curvature(self._outputs)
        self.shares, self._labels = squares.origin[squares.dim :], squares.targets
        if self._outputs == 1:  # two classes share one column, which is the second's
            self.shares = np.append(1 - self.shares, self.shares)
            self._labels = np.hstack([-self._labels, self._labels])
        self._truths = np.eye(len(self.shares))[:, -self._outputs :]
        self._total = squares.constant_norm**2

    def discriminant_anchors(self, penalties: Sequence[Quadratic], rows: int) -> Array:
        """Return the anchors, (classes, outputs), whose bounds give the discriminant's fit."""
        present = self.shares > LEAST_SHARE
        penalised = Quadratic.sum([self._squares, *penalties]).minimal()
        hat_root = (self._squares.moved(penalised.origin).design @ penalised.right_inverse())[1:]
        explained = hat_root.T @ self._labels[1:, present]
        trust = max(1 - np.square(hat_root).sum() / max(rows - 1, 1), 0)
        shares, between = self.shares[present], explained.T @ explained / self._total
        slopes = np.linalg.pinv(np.diag(shares) - trust * between, hermitian=True)
        intercepts = np.log(shares) - np.diag(between @ slopes) / shares / 2

        codes = np.full((len(present), len(present)), intercepts.min() - np.log(rows + 1))
        codes[np.ix_(present, present)] = slopes - shares @ slopes + intercepts
        codes -= self.shares @ codes.mean(axis=1)
        anchors = codes = codes if self._outputs > 1 else np.diff(codes)
        for _ in range(ANCHOR_STEPS):
            anchors = codes + Logistic().gradient(anchors, self._truths) / self._curvature
        return anchors

    def anchors_at(self, fit: Fit) -> Array:
        """Return the scores that a fit gives each class's mean."""
        sums = self._labels[1:].T @ self._squares.design[1:, 1:] / self._total
        offsets = sums / np.where(self.shares > LEAST_SHARE, self.shares, np.inf)[:, None]
        return fit(self._squares.origin[: self._squares.dim] + offsets)

    def bound(self, anchors: Array) -> Quadratic:
        """Return the quadratic that lies above the rows' summed loss, given each class's anchor."""
        squares, curvature, loss = self._squares, self._curvature, Logistic()
        gradients = loss.gradient(anchors, self._truths)
        codes = anchors - gradients / curvature
        level, targets = self.shares @ codes, self._labels @ codes
        spread = self._total * self.shares @ np.square(codes - level).sum(axis=1)
        constants = loss.value(anchors, self._truths) - np.square(gradients).sum(1) / 2 / curvature
        mass = self._total * 2 / curvature
        rest = spread - np.square(targets).sum() + mass * self.shares @ constants
        origin = np.append(squares.origin[: squares.dim], level)
        root = np.hstack([squares.design, targets])
        return Quadratic(squares.dim, origin, root, rest + ROUNDING_MARGIN * (spread + mass))
