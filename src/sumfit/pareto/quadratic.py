"""A convex quadratic in a linear model's weights, kept as a square root.

Forming the Hessian would square the condition number, so quadratics are added by QR. Columns
are measured from their means, so that a large offset, such as a timestamp's, costs no digits.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import sqrt
from typing import Self

import numpy as np
from scipy.linalg import null_space, qr, solve_triangular

from sumfit.core.arrays import Array

RANK_TOLERANCE = 1e-12
OFFSET_SHARE = 1e-3
"""A column's rounding grows with its offset, so this much of that counts towards its size."""

FREEDOM_COST = 1.4
"""Each degree of freedom counts as this many, the usual guard against too light a choice."""

TOLERANCE = 0.5

MOST_SIGNAL = 5
"""A ridge stands for a belief in how widely the fit varies. Where one is always due, that is at
most this many times the targets' variance. These constants were chosen on held-out rows."""

FEW_FEATURES, ROWS_A_FEATURE, WORTH_A_RIDGE = 20, 10, 1.1
"""A fit is well posed if it has few features or rows enough for each, and its error is expected to
be less than this many times that with a ridge."""


@dataclass(frozen=True, eq=False)
class Fit:
    """Scores ``level + (x - origin) @ slopes``."""

    origin: Array
    level: Array
    slopes: Array

    @property
    def intercept(self) -> Array:
        return self.level - self.origin @ self.slopes

    def __call__(self, x: Array) -> Array:
        return self.level + (x - self.origin) @ self.slopes


@dataclass(frozen=True, eq=False)
class Quadratic:
    """``|A w - Z|^2 + rest``, where ``root = [A Z]`` and ``w`` is the intercept over the slopes.

    The columns of ``root`` are a constant, ``dim`` features and the targets, these less ``origin``.
    Only its first row touches the constant.
    """

    dim: int
    origin: Array
    root: Array
    rest: float = 0.0

    @classmethod
    def of_rows(cls, x: Array, targets: Array, weights: Array) -> Self:
        """The weighted sum of squared differences between scores and targets."""
        table = np.hstack([x, targets])
        origin = np.average(table, axis=0, weights=weights)
        rows = np.column_stack([np.ones(len(x)), table - origin]) * np.sqrt(weights)[:, None]
        return cls.sum([cls(x.shape[1], origin, rows)])

    @classmethod
    def penalty(cls, origin: Array, roots: Array, outputs: int) -> Self:
        """``|roots * w|^2``, where the intercept is the score at ``origin``."""
        root = np.hstack([np.diag(roots), np.zeros((len(roots), outputs))])
        return cls(len(origin), np.append(origin, np.zeros(outputs)), root)

    @classmethod
    def sum(cls, parts: Iterable[Self]) -> Self:
        # Heaviest first, which keeps Householder QR accurate when the weights differ widely.
        first, *others = sorted(parts, key=lambda part: -part.constant_norm)
        stacked = np.vstack([first.root, *(part.moved(first.origin).root for part in others)])
        root = qr(stacked, mode="raw", overwrite_a=True)[1]
        rest = first.rest + sum(part.rest for part in others) + _squares(root[first.dim + 1 :])
        total = cls(first.dim, first.origin, root[: first.dim + 1], rest)
        return total.moved(first.origin + root[0, 1:] / root[0, 0])

    @property
    def constant_norm(self) -> float:
        return float(np.linalg.norm(self.root[:, 0]))

    @property
    def spreads(self) -> Array:
        """Each feature's deviation about its mean, and zero for one that is constant."""
        spreads = np.linalg.norm(self.root[1:, 1 : self.dim + 1], axis=0) / abs(self.root[0, 0])
        varies = spreads > RANK_TOLERANCE * OFFSET_SHARE * np.abs(self.origin[: self.dim])
        return spreads * varies

    def moved(self, origin: Array) -> Self:
        """The same quadratic, with its columns measured from another origin."""
        root = self.root + np.outer(self.root[:, 0], np.append(0, self.origin - origin))
        return type(self)(self.dim, origin, root, self.rest)

    def mapped(self, matrix: Array) -> Self:
        """The same rows, in features that are the present ones times a matrix."""
        dim = self.dim
        origin = np.append(self.origin[:dim] @ matrix, self.origin[dim:])
        root = np.hstack([self.root[:, :1], self.root[:, 1 : dim + 1] @ matrix, self.targets])
        return type(self)(matrix.shape[1], origin, root, self.rest)

    def best_ridge(self, rows: int, always: bool) -> float:
        """The penalty on standardised slopes with the least generalised cross-validation error.

        It is zero for a well-posed fit, unless one is ``always`` due.
        """
        varies = np.flatnonzero(self.spreads)
        if rows < 3 or not len(varies):
            return 0.0
        left, singular, _ = np.linalg.svd(
            self.design[1:, 1 + varies] / self.spreads[varies], full_matrices=False
        )
        used = singular > RANK_TOLERANCE * singular.max()
        along = left[:, used].T @ self.targets[1:]
        floor = max(self.rest, 0) + _squares(self.targets[1:] - left[:, used] @ along)
        ridges = np.append(0, self.constant_norm**2 * np.logspace(-10, 4, 57))[:, None]
        shrunk = ridges / (singular[used] ** 2 + ridges)
        freedom = (1 - shrunk).sum(axis=1)
        residuals = floor + shrunk**2 @ np.square(along).sum(axis=1)
        plain, guarded = (
            residuals / np.where(spare > 0, spare, np.nan) ** 2
            for spare in (rows - 1 - freedom, rows - 1 - FREEDOM_COST * freedom)
        )
        has_rows = used.sum() <= max(FEW_FEATURES, rows / ROWS_A_FEATURE)
        if has_rows and not always and plain[0] <= WORTH_A_RIDGE * np.nanmin(plain):
            return 0.0
        # The heaviest that is as good, within the error's own uncertainty, is safest off the rows.
        chosen = np.flatnonzero(guarded <= np.nanmin(guarded) * (1 + TOLERANCE / rows**0.5))[-1]
        unexplained = residuals[chosen] / max(residuals[-1], 1e-300)
        least = self.constant_norm**2 / rows * len(varies) * unexplained / MOST_SIGNAL
        return max(float(ridges[chosen, 0]), least * always)

    def scaled(self, factor: float, plus: float = 0.0) -> Self:
        return type(self)(
            self.dim, self.origin, self.root * sqrt(factor), self.rest * factor + plus
        )

    def minimal(self) -> Self:
        """The same quadratic with a row for each unit of rank. Its ``rest`` is its minimum."""
        dim, spreads = self.dim, self.spreads
        if len(self.root) == 1:
            return self
        sizes = np.hypot(spreads, OFFSET_SHARE * self.origin[:dim]) * abs(self.root[0, 0])
        scaled = self.root[1:, 1 : dim + 1] / np.where(spreads > 0, sizes, np.inf)
        rotation, triangle, order = qr(scaled, pivoting=True)
        rank = int((np.abs(triangle.diagonal()) > RANK_TOLERANCE).sum())
        targets = rotation.T @ self.root[1:, dim + 1 :]
        features = triangle[:rank, np.argsort(order)] * sizes
        root = np.vstack(
            [self.root[:1], np.hstack([np.zeros((rank, 1)), features, targets[:rank]])]
        )
        return type(self)(dim, self.origin, root, self.rest + _squares(targets[rank:]))

    def weights_of(self, fit: Fit) -> Array:
        """``w`` for a fit, in this quadratic's coordinates."""
        level = (
            fit.level
            - self.origin[self.dim :]
            + (self.origin[: self.dim] - fit.origin) @ fit.slopes
        )
        return np.vstack([level, fit.slopes])

    def fit_of(self, weights: Array) -> Fit:
        return Fit(self.origin[: self.dim], self.origin[self.dim :] + weights[0], weights[1:])

    @property
    def design(self) -> Array:
        return self.root[:, : self.dim + 1]

    @property
    def targets(self) -> Array:
        return self.root[:, self.dim + 1 :]

    def residuals(self, fit: Fit) -> Array:
        return self.design @ self.weights_of(fit) - self.targets

    def excess(self, fit: Fit) -> float:
        """The value at a fit, less ``rest``."""
        return _squares(self.residuals(fit))

    def right_inverse(self) -> Array:
        """For a minimal quadratic, the ``B`` with ``A B = I`` of least norm in scaled columns."""
        scale = self._scale()
        basis, triangle = qr((self.design / scale).T, mode="economic")
        return solve_triangular(triangle, basis.T).T / scale[:, None]

    def minimiser(self, then: Self | None = None) -> Fit:
        """Of the fits that minimise this quadratic, the best for ``then``, or else the smallest."""
        least = self.minimal()
        inverse = least.right_inverse()
        weights = inverse @ least.targets
        weights += inverse @ (least.targets - least.design @ weights)  # one step of refinement
        if then is not None and len(least.root) <= self.dim:
            scale = np.hypot(least._scale(0.0), then._scale())
            free = null_space(least.design / scale, rcond=0) / scale[:, None]
            other = then.moved(least.origin)
            left, singular, right = np.linalg.svd(other.design @ free, full_matrices=False)
            used = singular > 1e-10 * other.constant_norm
            errors = other.targets - other.design @ weights
            weights += free @ right[used].T @ (left[:, used].T @ errors / singular[used, None])
        return least.fit_of(weights)

    def _scale(self, constant: float = 1.0) -> Array:
        return np.append(1, np.where(self.spreads > 0, self.spreads, constant))


def _squares(values: Array) -> float:
    return float(np.square(values).sum())
