"""How tables are solved: ridge regression of the classes, then discriminant analysis of that.

For the scatter ``S`` of centred features, and each class's mean ``m`` and rows ``n``:

    targets = sqrt(n) m,    weights = targets inverse(S + diag(penalties))

both of shape (classes, features). Each group of features, such as one column's categories, gets the
penalty ``noise / variance of its weights`` (MacKay's evidence rule), so columns of noise fade out.
With the mean leverage ``h``, a row that is left out has its residual divided by ``1 - h``, and the
discriminant analysis is of those scores.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import cholesky, eigh, get_lapack_funcs, solve, solve_triangular

from sumfit.linalg import Array, inner
from sumfit.readouts.base import CHANCE_NATS, LEAST_TESTED

# The constants were chosen on held-out training rows of a dozen tables.
ROUNDS = 8
SETTLED = 0.3
"""The penalties are settled when a round moves fewer degrees of freedom than this share of one, or
than a hundredth of them all."""
POOLING = 3.0
"""A group's weights are taken to vary like those of its kind, as if by this many more of them."""
GUESS_ROWS = 2.0
"""Rows' worth of belief that half of what tells classes apart is noise. It steadies tiny tables."""
LEAST_NOISE = 0.02
"""This share of the spread between classes is noise, so that no perfect fit claims certainty."""
MOST_LEVERAGE = 0.95
LEAST_SLOPE = 0.05
"""Rows that are left out keep at least this share of a direction's fit."""
PENALTY_RANGE = 1e6


class Inverse(NamedTuple):
    """The inverse of a penalised scatter, held as ``diag(diagonal) + sign root' root``."""

    diagonal: Array
    root: Array
    sign: int

    @classmethod
    def of_square(cls, scatter: Array, penalties: Array) -> Self:
        """Invert ``scatter + diag(penalties)``."""
        root = cholesky(scatter + np.diag(penalties), lower=True, overwrite_a=True)
        if len(root):
            root = get_lapack_funcs("trtri", (root,))(root, lower=True, overwrite_c=True)[0]
        return cls(np.zeros(len(root)), root, 1)

    @classmethod
    def of_factor(cls, factor: Array, rest: Array, penalties: Array) -> Self:
        """Invert ``factor' factor + diag(rest + penalties)``, by Woodbury's identity."""
        scaled = factor / (rest + penalties)
        core = cholesky(inner(scaled, factor) + np.eye(len(factor)), lower=True)
        return cls(1 / (rest + penalties), solve_triangular(core, scaled, lower=True), -1)

    def times(self, rows: Array) -> Array:
        """Return the rows multiplied by this matrix."""
        return rows * self.diagonal + self.sign * inner(inner(rows, self.root), self.root.T)

    def full_diagonal(self) -> Array:
        """Return the diagonal of the whole matrix."""
        return self.diagonal + self.sign * np.einsum("ij,ij->j", self.root, self.root)

    def rows(self, places: Array) -> Array:
        """Return the matrix's rows at these positions."""
        rows = self.sign * inner(self.root[:, places].T, self.root.T)
        rows[np.arange(len(places)), places] += self.diagonal[places]
        return rows

    def lengths(self, rows: Array) -> Array:
        """Return each row's squared length under this matrix."""
        rooted = inner(rows, self.root)
        return np.square(rows) @ self.diagonal + self.sign * np.square(rooted).sum(axis=1)


def nystrom(scatter: Array, squares: Array, between: Array) -> tuple[Array, Array]:
    """Return a factor of a scatter from its first rows, and what that leaves of its diagonal.

    Within a class, the other terms are taken to vary together only as far as the first explain.
    """
    within = scatter - between[:, : len(scatter)].T @ between
    sizes, directions = eigh(within[:, : len(within)])
    used = sizes > 1e-8 * sizes.max(initial=0) + 1e-8
    factor = np.vstack([(directions[:, used] / np.sqrt(sizes[used])).T @ within, between])
    return factor, (squares - np.square(factor).sum(axis=0)).clip(0)


class Ridge(NamedTuple):
    """A regression of the classes on centred features, whose targets have unit sums of squares."""

    targets: Array
    """A row for each target: its products with the features."""
    mixing: Array
    """A row for each target: its value in each class."""
    weights: Array
    penalties: Array
    inverse: Inverse
    unfitted: Array
    """The inverse's diagonal. Times a feature's penalty, it is one less its degree of freedom."""

    def leverage(self, rows: float) -> float:
        """Return how much a row's own label counts in its estimate, on average."""
        freedom = float((1 - self.penalties * self.unfitted).sum())
        return float(np.clip(freedom / max(rows - 1, 1), 0, MOST_LEVERAGE))

    def without(self, places: Array) -> Self:
        """Return the regression on all but some features. Its ``inverse`` is left stale."""
        rows = self.inverse.rows(places)
        moves = solve(rows[:, places], rows, assume_a="pos", check_finite=False)
        unfitted = self.unfitted - (rows * moves).sum(axis=0)
        unfitted[places] = 1 / self.penalties[places]
        weights = self.weights - self.weights[:, places] @ moves
        return self._replace(weights=weights, unfitted=unfitted)


@dataclass(frozen=True, eq=False)
class Regression:
    """Centred features whose sizes are about 1, as a regression of the classes needs them."""

    invert: Callable[[Array], Inverse]
    """From the features' penalties to the inverse of their penalised scatter."""
    means: Array
    counts: Array
    rows: float
    groups: Array
    kinds: Array
    """A label for each feature, like ``groups``. The features of a group are of one kind."""
    is_plain: Array
    """Which features are measurements as they came."""

    def solved(self, penalties: Array) -> Ridge:
        """Solve it with these penalties, one for each feature."""
        targets, mixing = self._targets
        inverse = self.invert(penalties)
        weights = inverse.times(targets)
        return Ridge(targets, mixing, weights, penalties, inverse, inverse.full_diagonal())

    def for_each_label(self) -> Iterator[tuple[Self, Ridge]]:
        """Yield, for each of several labels, the two-class problem of having it, and its ridge."""
        shared = self.tuned()
        for mean, count in zip(self.means, self.counts.tolist(), strict=True):
            others = max(self.rows - count, 0.5)  # a label on every row is still not certain
            means, counts = np.outer([-count / others, 1], mean), np.array([others, count])
            pair = replace(self, means=means, counts=counts)
            targets, mixing = pair._targets
            weights = shared.inverse.times(targets)
            yield pair, shared._replace(targets=targets, mixing=mixing, weights=weights)

    def on_plain_features(self, ridge: Ridge) -> Ridge:
        """Solve it on the plain features alone, by giving the others an enormous penalty."""
        return self.solved(np.where(self.is_plain, ridge.penalties, PENALTY_RANGE**2 * self.rows))

    def plain_precision(self) -> Inverse:
        """Return the inverse scatter of the plain features, for Mahalanobis distances."""
        inverse = self.invert(np.where(self.is_plain, 1, PENALTY_RANGE**2))
        is_plain = np.square(inverse.root).sum(axis=1) > 10 / PENALTY_RANGE**2
        return inverse._replace(root=inverse.root[is_plain])

    def tuned(self) -> Ridge:
        """Solve it with each group's penalty set by MacKay's rule, pooled with its kind's."""
        _, first, group = np.unique(self.groups, return_index=True, return_inverse=True)
        kind, rows = np.unique(self.kinds, return_inverse=True)[1][first], self.rows
        outputs = max(float((1 - self.counts / rows).sum()), 1e-9)
        penalties, earlier = np.full(len(group), 1 + len(group) ** 0.5), np.full(len(kind), np.inf)
        for _ in range(ROUNDS):
            ridge = self.solved(penalties)
            freedom = np.bincount(group, (1 - penalties * ridge.unfitted).clip(0))
            if np.abs(freedom - earlier).sum() < max(SETTLED, freedom.sum() / 100):
                break
            squares = np.square(ridge.weights).sum(axis=0) / outputs
            residual = 1 - (ridge.weights * ridge.targets).sum() / outputs - squares @ penalties
            spare = max(rows - 1 - freedom.sum(), 0)
            noise = (max(residual, 0) + GUESS_ROWS / 2 / rows) / (spare + GUESS_ROWS)
            penalties = noise / _weight_variances(np.bincount(group, squares), freedom, kind)
            penalties = penalties.clip(rows / PENALTY_RANGE, rows * PENALTY_RANGE)[group]
            earlier = freedom
        return ridge

    @cached_property
    def _targets(self) -> tuple[Array, Array]:
        """The targets and their mixing: one for each class, or each feature if fewer."""
        roots = np.sqrt(self.counts)
        targets = self.means * roots[:, None]
        if len(targets) <= targets.shape[1]:
            return targets, np.diag(1 / roots)
        rotation, targets = np.linalg.qr(targets)
        return targets, rotation.T / roots


def _weight_variances(squares: Array, freedom: Array, kind: Array) -> Array:
    """Return the variance of each group's weights, from their squares and degrees of freedom."""
    overall = (squares.sum() + 1e-30) / (freedom.sum() + 1e-12)
    by_kind = np.bincount(kind, squares) + POOLING * overall
    by_kind /= np.bincount(kind, freedom) + POOLING
    return (squares + POOLING * by_kind[kind]) / (freedom + POOLING)


@dataclass(frozen=True, eq=False)
class CanonicalVariates:
    """Directions in which a class's new rows have unit variance, and each class's centre there."""

    directions: Array
    centres: Array
    like_chance: bool

    @classmethod
    def of(cls, ridge: Ridge, counts: Array) -> Self:
        """Find them by discriminant analysis of a ridge's scores, as for rows that are left out."""
        rows = float(counts.sum())
        fitted, turn = eigh(inner(ridge.weights, ridge.targets), check_finite=False)
        used = fitted > 1e-9 * fitted.max(initial=0)
        fitted, turn = fitted[used].clip(max=1), turn[:, used].T
        weights, centres = turn @ ridge.weights, (turn @ ridge.mixing).T
        within = (fitted - np.square(weights) @ ridge.penalties - fitted**2).clip(0)
        leverage = ridge.leverage(rows)
        slopes = np.maximum((fitted - leverage) / (1 - leverage), LEAST_SLOPE * fitted)
        spare = max(rows - len(counts), 0)
        guess = GUESS_ROWS * fitted**2 / (2 * len(counts))
        variance = (rows * within / (1 - leverage) ** 2 + guess) / (spare + GUESS_ROWS) / rows
        variance += LEAST_NOISE * slopes**2 / rows / max(len(counts) - 1, 1)
        explained = float((slopes**2 / variance).sum()) / 2
        deviations = np.sqrt(variance)
        like_chance = rows >= LEAST_TESTED and explained < CHANCE_NATS
        return cls(weights / deviations[:, None], centres * slopes / deviations, like_chance)

    @property
    def bias(self) -> Array:
        """The term of each class's discriminant that does not depend on the row."""
        return -np.square(self.centres).sum(axis=1) / 2

    @cached_property
    def separation(self) -> float:
        """The median squared distance from a class to the nearest, among at most 500 of them."""
        some = np.arange(len(self.centres))[:: len(self.centres) // 500 + 1]
        squares = -2 * (inner(self.centres[some], self.centres) + self.bias + self.bias[some, None])
        squares[np.arange(len(some)), some] = np.inf
        return float(np.median(squares.min(axis=1)))

    def distances(self, features: Array, live: Array) -> Array:
        """Return the squared distance from each row to the nearest of the live classes."""
        points = inner(features, self.directions)
        nearest = (inner(points, self.centres[live]) + self.bias[live]).max(axis=1)
        return np.square(points).sum(axis=1) - 2 * nearest
