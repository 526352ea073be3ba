"""Models for tasks that conflict (PMF-CL). All share this file's least squares, and its ridge.

A loss is a convex quadratic in a linear model's weights, kept as a square root. For rows ``x`` of
``dim`` features, targets ``y`` of ``outputs`` numbers, and row weights ``r``::

    sum of r |[1, x - x0] w - (y - y0)|^2  =  |A w - Z|^2 + rest

    w       (1 + dim, outputs)           the intercept, over the slopes
    origin  (dim + outputs,)             [x0, y0], which is usually the columns' means
    root    (rank, 1 + dim + outputs)    [A Z], the triangle of the QR of sqrt(r) [1, x-x0, y-y0]

``A`` is called the design, and only its first row touches the constant. Forming the Hessian ``A'A``
would square the condition number, so quadratics are added by QR. Columns are measured from their
means, so that a large offset, such as a timestamp's, costs no digits.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import log2, sqrt
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import null_space, qr, solve_triangular
from scipy.special import chdtri, logsumexp

from sumfit.linalg import Array, squared_norm

RANK_TOLERANCE = 1e-12
"""A part of a column that is under this share of the column's size is only rounding."""
OFFSET_SHARE = 1e-3
"""A column's rounding grows with its offset, so this much of that counts towards its size."""
TIE_TOLERANCE = 1e-10
"""A direction in which a second quadratic curves less than this is left alone in breaking ties."""


@dataclass(frozen=True, eq=False)
class Fit:
    """A linear model. Calling it returns the scores ``level + (x - origin) @ slopes``."""

    origin: Array
    level: Array
    slopes: Array

    @classmethod
    def joined(cls, fits: Sequence[Self], parts: Sequence["Penalties"]) -> Self:
        """Return the fit of all the outputs, given one for the outputs of each of the ``parts``."""
        origin, order = fits[0].origin, np.argsort(np.hstack([part.outputs for part in parts]))
        level, slopes = np.hstack([fit(origin) for fit in fits]), [fit.slopes for fit in fits]
        return cls(origin, level[order], np.hstack(slopes)[:, order])

    @property
    def intercept(self) -> Array:
        return self.level - self.origin @ self.slopes

    def __call__(self, x: Array) -> Array:
        return self.level + (x - self.origin) @ self.slopes


@dataclass(frozen=True, eq=False)
class Quadratic:
    """The function ``|A w - Z|^2 + rest`` of the weights ``w``, where ``root = [A Z]``."""

    dim: int
    origin: Array
    root: Array
    rest: float = 0.0
    misfits: Array | float = 0.0
    """Each output's part of ``rest``, as far as that is known."""

    @classmethod
    def of_rows(cls, x: Array, targets: Array, weights: Array) -> Self:
        """Return the weighted sum of squared differences between these rows' scores and targets."""
        table = np.hstack([x, targets])
        origin = np.average(table, axis=0, weights=weights)
        rows = np.column_stack([np.ones(len(x)), table - origin]) * np.sqrt(weights)[:, None]
        return cls.sum([cls(x.shape[1], origin, rows)])

    @classmethod
    def penalty(cls, origin: Array, roots: Array, outputs: int) -> Self:
        """Return ``|roots * w|^2``, where the intercept is the score at ``origin``."""
        root = np.hstack([np.diag(roots), np.zeros((len(roots), outputs))])
        return cls(len(origin), np.append(origin, np.zeros(outputs)), root)

    @classmethod
    def sum(cls, parts: Iterable[Self]) -> Self:
        """Return the sum of some quadratics, measured from their joint means."""
        # Heaviest first, which keeps Householder QR accurate when the weights differ widely.
        first, *others = sorted(parts, key=lambda part: -part.constant_norm)
        stacked = np.vstack([first.root, *(part.moved(first.origin).root for part in others)])
        root = qr(stacked, mode="raw", overwrite_a=True)[1]
        rest = first.rest + sum(part.rest for part in others)
        misfits = first.misfits + sum(part.misfits for part in others)
        total = cls(first.dim, first.origin, root[: first.dim + 1], rest, misfits)
        total = total._with_residuals(root[first.dim + 1 :, first.dim + 1 :])
        return total.moved(first.origin + root[0, 1:] / root[0, 0])

    @property
    def design(self) -> Array:
        """The matrix ``A``."""
        return self.root[:, : self.dim + 1]

    @property
    def targets(self) -> Array:
        """The matrix ``Z``."""
        return self.root[:, self.dim + 1 :]

    @property
    def constant_norm(self) -> float:
        """The length of the constant's column, which is the root of the rows' total weight."""
        return float(np.linalg.norm(self.root[:, 0]))

    @property
    def deviations(self) -> Array:
        """Each feature's standard deviation, which is exactly zero for a constant one."""
        found = np.linalg.norm(self.root[1:, 1 : self.dim + 1], axis=0) / abs(self.root[0, 0])
        varies = found > RANK_TOLERANCE * OFFSET_SHARE * np.abs(self.origin[: self.dim])
        return np.where(varies, found, 0.0)

    def scaled(self, factor: float) -> Self:
        """Return this quadratic times a factor."""
        root, rest = self.root * sqrt(factor), self.rest * factor
        return replace(self, root=root, rest=rest, misfits=self.misfits * factor)

    def of_outputs(self, outputs: list[int]) -> Self:
        """Return the terms of the outputs at these positions, less the constant."""
        features, targets = np.arange(self.dim + 1), self.dim + np.array(outputs)
        origin = np.append(self.origin[: self.dim], self.origin[targets])
        return type(self)(self.dim, origin, self.root[:, np.append(features, targets + 1)])

    def moved(self, origin: Array) -> Self:
        """Return the same quadratic, with its columns measured from another origin."""
        root = self.root + np.outer(self.root[:, 0], np.append(0, self.origin - origin))
        return replace(self, origin=origin, root=root)

    def mapped(self, matrix: Array) -> Self:
        """Return the quadratic of the same rows, if their features are multiplied by a matrix."""
        means, features = self.origin[: self.dim], self.design[:, 1:]
        new_means, new_features = means @ matrix, features @ matrix
        sizes = np.hypot(np.linalg.norm(features, axis=0) / self.constant_norm, means)
        new_sizes = np.hypot(np.linalg.norm(new_features, axis=0) / self.constant_norm, new_means)
        # What is left of features that cancel is rounding, and a fit must not take it for a signal.
        cancels = (new_sizes > 0) & (new_sizes < RANK_TOLERANCE * (sizes @ np.abs(matrix)))
        new_means[cancels], new_features[:, cancels] = 0, 0
        root = np.hstack([self.root[:, :1], new_features, self.targets])
        origin = np.append(new_means, self.origin[self.dim :])
        return replace(self, dim=matrix.shape[1], origin=origin, root=root)

    def minimal(self) -> Self:
        """Return the same quadratic with a row for each unit of rank. Its ``rest`` is its least."""
        if len(self.root) == 1:
            return self
        dim, deviations = self.dim, self.deviations
        sizes = np.hypot(deviations, OFFSET_SHARE * self.origin[:dim]) * abs(self.root[0, 0])
        scaled = self.design[1:, 1:] / np.where(deviations > 0, sizes, np.inf)
        rotation, triangle, order = qr(scaled, pivoting=True)
        rank = int((np.abs(triangle.diagonal()) > RANK_TOLERANCE).sum())
        targets = rotation.T @ self.targets[1:]
        features = triangle[:rank, np.argsort(order)] * sizes
        lower = np.hstack([np.zeros((rank, 1)), features, targets[:rank]])
        root = np.vstack([self.root[:1], lower])
        return replace(self, root=root)._with_residuals(targets[rank:])

    def fit_of(self, weights: Array) -> Fit:
        """Return the linear model that has these weights ``w``."""
        return Fit(self.origin[: self.dim], self.origin[self.dim :] + weights[0], weights[1:])

    def residuals(self, fit: Fit) -> Array:
        """Return ``A w - Z`` at a fit."""
        x0, y0 = self.origin[: self.dim], self.origin[self.dim :]
        intercept = fit.level - y0 + (x0 - fit.origin) @ fit.slopes
        return self.design @ np.vstack([intercept, fit.slopes]) - self.targets

    def excess(self, fit: Fit) -> float:
        """Return the quadratic's value at a fit, less ``rest``."""
        return squared_norm(self.residuals(fit))

    def right_inverse(self) -> Array:
        """Return a minimal quadratic's ``B`` with ``A B = I``, of least norm once standardised."""
        scale = self._column_scales(if_constant=1.0)
        basis, triangle = qr((self.design / scale).T, mode="economic")
        return solve_triangular(triangle, basis.T).T / scale[:, None]

    def minimiser(self, then: Self | None = None) -> Fit:
        """Return the fit that minimises this. Of several, it is best for ``then``, or smallest."""
        least = self.minimal()
        inverse = least.right_inverse()
        weights = inverse @ least.targets
        weights += inverse @ (least.targets - least.design @ weights)  # one step of refinement
        if then is not None and len(least.root) <= self.dim:
            scale = np.hypot(least._column_scales(0.0), then._column_scales(1.0))
            free = null_space(least.design / scale, rcond=0) / scale[:, None]
            other = then.moved(least.origin)
            left, singular, right = np.linalg.svd(other.design @ free, full_matrices=False)
            used = singular > TIE_TOLERANCE * other.constant_norm
            errors = other.targets - other.design @ weights
            weights += free @ right[used].T @ (left[:, used].T @ errors / singular[used, None])
        return least.fit_of(weights)

    def _with_residuals(self, rows: Array) -> Self:
        """Return it with the squares of some more rows of ``Z``, which no weights can fit."""
        misfits = np.square(rows).sum(axis=0)
        return replace(self, rest=self.rest + float(misfits.sum()), misfits=self.misfits + misfits)

    def _column_scales(self, if_constant: float) -> Array:
        """Return what standardises each column of ``A``: 1, and then each feature's deviation."""
        return np.append(1, np.where(self.deviations > 0, self.deviations, if_constant))


class Penalties(NamedTuple):
    """Quadratics to add to the loss of the outputs at these positions."""

    outputs: list[int]
    terms: Sequence[Quadratic]


class Subproblem(NamedTuple):
    """The terms of a ``Problem`` for some outputs that have the same penalties."""

    losses: Sequence[Quadratic]
    penalties: Sequence[Quadratic]

    @classmethod
    def of(cls, losses: Sequence[Quadratic], penalties: Penalties) -> Self:
        """Return the terms for the outputs that these penalties apply to."""
        outputs, terms = penalties
        return cls([q.of_outputs(outputs) for q in losses], [q.of_outputs(outputs) for q in terms])

    def objective(self, preferences: Array) -> Quadratic:
        """Return the weighted sum of the losses, plus the penalties."""
        weighted = [q.scaled(a) for q, a in zip(self.losses, preferences, strict=True) if a > 0]
        return Quadratic.sum([*weighted, *self.penalties])

    def solve(self, preferences: Array) -> Fit:
        """Minimise the objective. Ties go to the tasks with no preference, as Pareto demands."""
        ignored = [q for q, a in zip(self.losses, preferences, strict=True) if a == 0]
        return self.objective(preferences).minimiser(Quadratic.sum(ignored) if ignored else None)


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimising ``sum of a_t L_t(w) + penalties(w)`` for any preferences ``a``, which sum to 1."""

    losses: Sequence[Quadratic]
    """Each task's mean loss ``L_t``, as a minimal quadratic."""
    floors: Array
    """For each task, a number that its true mean loss is never below."""
    penalties: Sequence[Penalties]
    """Each output is in one of these."""

    @property
    def least_forgetting(self) -> Array:
        """How far each task's quadratic lies above its floor at best. A true loss has none."""
        return np.maximum(np.array([q.rest for q in self.losses]) - self.floors, 0)

    def only(self, tasks: Sequence[int]) -> Self:
        """Return the problem of just the tasks at these positions."""
        return type(self)([self.losses[t] for t in tasks], self.floors[list(tasks)], self.penalties)

    def subproblems(self) -> Iterator[Subproblem]:
        """Yield a part for each of the penalties. No term joins two, so each is solved alone."""
        return (Subproblem.of(self.losses, part) for part in self.penalties)

    def solve(self, preferences: Array) -> Fit:
        """Return the fit that is best under these preferences."""
        return Fit.joined([part.solve(preferences) for part in self.subproblems()], self.penalties)

    def losses_at(self, fit: Fit) -> Array:
        """Return each task's mean loss at a fit."""
        return np.array([q.excess(fit) + q.rest for q in self.losses])

    def forgetting(self, fit: Fit) -> Array:
        """Return how far each task's mean loss at a fit lies above its floor."""
        return np.array([q.excess(fit) for q in self.losses]) + self.least_forgetting


RIDGES = np.logspace(-10, 5, 121)
"""The ridges that are tried, for each unit of the rows' weight."""

# The constants from here on were chosen on held-out rows.
MOST_SIGNAL = 5
"""A ridge stands for a belief in how widely the fit varies. Where one is always due, that is at
most this many times the targets' variance."""
FEW_FEATURES, ROWS_A_FEATURE, WORTH_A_RIDGE = 20, 10, 0.03
"""A fit is well posed if it has few features and rows enough for each, or if a ridge is not
expected to add this much to its R^2."""
MOST_CONDITION = 1e4
"""Many features that are more nearly collinear than this always get a ridge, since least squares on
them swings widely between the rows."""


def default_ridges(
    squares: Quadratic, rows: int, always: bool, groups: Sequence[list[int]]
) -> list[Array | None]:
    """Return, for each group of outputs, the root of each slope's ridge.

    A well-posed fit has none, unless ``always``. Several groups' ridges are rounded to powers of
    two, so that even hundreds of them take only a few solves.
    """
    deviations = squares.deviations
    if rows < 3 or not deviations.any():
        return [None] * len(groups)
    standardised = _Spectrum.of(squares, deviations)
    alike = cache(lambda: _Spectrum.of(squares, (deviations > 0) * np.mean(deviations**2) ** 0.5))
    always = always or standardised.is_nearly_collinear()

    misfits = squares.misfits + np.zeros(squares.targets.shape[1])
    if always or len(groups) == 1:  # the rest is shared out as if all were fitted equally well
        fitted = np.square(standardised.along).sum(axis=0) + 1e-300
        misfits += (squares.rest - misfits.sum()) * (fitted / fitted.sum())

    def ridge_of(outputs: list[int]) -> Array | None:
        misfit = max(float(misfits[outputs].sum()), 0)
        if not (misfit or squares.targets[1:, outputs].any()):
            return None
        evidence = _Evidence(standardised, rows, outputs, misfit)
        if not always and evidence.is_well_posed():
            return None
        other = _Evidence(alike(), rows, outputs, misfit)
        best = max(evidence, other, key=lambda found: found.log_total)
        ridge = best.ridge(always) if len(groups) == 1 else 2.0 ** round(log2(best.ridge(always)))
        return best.scales * ridge**0.5 * squares.constant_norm

    return list(map(ridge_of, groups))


class _Spectrum(NamedTuple):
    """The singular values of a design whose columns have these scales, and the targets' parts."""

    scales: Array
    variances: Array
    """``s^2``, for each unit of the rows' weight."""
    along: Array
    """``z``, with a column for each output."""
    residuals: Array
    """What least squares leaves of each output, besides its misfit."""

    @classmethod
    def of(cls, squares: Quadratic, scales: Array) -> Self:
        varies, targets = np.flatnonzero(scales), squares.targets[1:]
        design = squares.design[1:, 1 + varies] / scales[varies]
        left, singular, _ = np.linalg.svd(design, full_matrices=False)
        used = singular > RANK_TOLERANCE * singular.max()
        along = left[:, used].T @ targets
        residuals = np.square(targets - left[:, used] @ along).sum(axis=0)
        return cls(scales, singular[used] ** 2 / squares.constant_norm**2, along, residuals)

    def is_nearly_collinear(self) -> bool:
        variances = self.variances
        return len(variances) > FEW_FEATURES and variances[0] > MOST_CONDITION**2 * variances[-1]


class _Evidence:
    """How well each of the ``RIDGES`` explains some outputs of so many rows.

    For ``n`` rows, the singular values ``s`` of the scaled design, the targets' parts ``z`` along
    its singular vectors, and a ridge ``k``::

        misfit(k)          = least squares' residuals + sum of z^2 k / (s^2 + k)
        -2 log evidence(k) = outputs ((n - 1) log misfit(k) + sum of log(1 + s^2 / k))

    Each ``k`` stands for a share of the targets' variance that the features explain, and every
    share is taken to be as likely beforehand. The ridge is the one whose logarithm is then
    expected. Columns are scaled each to its own deviation or all alike, whichever has the greater
    evidence.
    """

    def __init__(self, spectrum: _Spectrum, rows: int, outputs: list[int], misfit: float) -> None:
        self.scales, self._rows, self._rank = spectrum.scales, rows, len(spectrum.variances)
        along, residuals = spectrum.along[:, outputs], misfit + spectrum.residuals[outputs].sum()
        total = residuals + np.square(along).sum()

        shrunk = RIDGES[:, None] / (spectrum.variances + RIDGES[:, None])
        self._freedom, self._least_misfit = (1 - shrunk).sum(axis=1), residuals / total
        self._misfit = (residuals + shrunk @ np.square(along).sum(axis=1)) / total
        for_each_output = np.log(shrunk).sum(axis=1) - (rows - 1) * np.log(self._misfit)
        unexplained = RIDGES / (RIDGES + np.count_nonzero(self.scales) / rows)
        logs = along.shape[1] * for_each_output / 2 + np.log(unexplained * (1 - unexplained))
        self.log_total = float(logsumexp(logs))
        self._belief = np.exp(logs - self.log_total)

    def is_well_posed(self) -> bool:
        """Return whether the rows are many for a few features, or a ridge would gain little.

        A fit's error exceeds the noise by about its degrees of freedom for each row to spare. The
        residuals bound that noise, nine times in ten.
        """
        rows, rank = self._rows, self._rank
        if rank <= min(FEW_FEATURES, rows / ROWS_A_FEATURE):
            return True
        if (spare := rows - 1 - rank) < 1:
            return False
        noise = self._misfit.clip(0, self._least_misfit * (rows - 1) / chdtri(spare, 0.9))
        excess = rank / max(spare - 1, 1) - self._freedom / rows
        return bool(self._belief @ (noise * excess) <= WORTH_A_RIDGE)

    def ridge(self, always: bool) -> float:
        """Return the expected ridge for a unit of weight. One ``always`` due has a floor."""
        signal = np.count_nonzero(self.scales) / self._rows * (self._belief @ self._misfit)
        least = signal / MOST_SIGNAL if always else 0.0
        return float(max(np.exp(self._belief @ np.log(RIDGES)), least))
