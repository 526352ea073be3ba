"""The heads of ACIL (Zhuang et al., NeurIPS 2022) and RanPAC (McDonnell et al., NeurIPS 2023).

Both are ridge regression of one-hot labels ``Y`` on random features ``H = relu(X W)``, of shape
(rows, width), in float64:

    weights = inverse(H'H + penalty I) H'Y

ACIL keeps that inverse, ``R``, and updates it by recursion. RanPAC keeps ``H'H`` and ``H'Y``, and
chooses the penalty anew on each task.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from math import sqrt
from typing import Self

import numpy as np
from scipy.linalg import LinAlgError, blas, cholesky, lapack, solve_banded, solve_triangular

from sumfit.errors import SumfitError, expect, whole_number
from sumfit.limits import MAX_COLUMNS, MAX_WIDTH
from sumfit.linalg import Array, Matrix, blocks, dense, inner, random_uniform, random_words
from sumfit.linalg.gram import Gram, triangle_size
from sumfit.linalg.state import State
from sumfit.sums import base
from sumfit.sums.base import Label, Options, Room, Sums, Tally, Targets

MOST_WEIGHTS = 2**28
ACIL_ROWS, RANPAC_ROWS = 512, 2048
"""How many rows are projected at a time."""
WAITING_ROWS = 64
PENALTIES = 10.0 ** np.arange(-8, 9)
"""The ridge penalties that RanPAC's paper chooses among."""
LEAST_TASK_ROWS = 5


@dataclass(frozen=True)
class Projection:
    """The map ``relu(x W)``, or with no ``law`` the input itself.

    ``W`` is standard normal, or uniform within ``1 / sqrt(dim)`` of zero.
    """

    dim: int
    width: int
    seed: int
    law: str | None

    def __post_init__(self) -> None:
        whole_number("number of columns", self.dim, 1, MAX_COLUMNS if self.law else MAX_WIDTH)
        if self.dim * self.width > MOST_WEIGHTS and self.law:
            raise SumfitError(
                f"Projecting {self.dim:,} columns to width {self.width:,} takes over "
                f"{MOST_WEIGHTS:,} weights. Reduce the columns or the width, or use Classifier."
            )

    @property
    def weights(self) -> Array:
        return _projection_weights(self)

    def __call__(self, x: Matrix) -> Array:
        if self.law is None:
            return dense(x)
        features = inner(dense(x), self.weights)
        return np.maximum(features, 0, out=features)


@lru_cache(maxsize=2)
def _projection_weights(projection: Projection) -> Array:
    from scipy.special import ndtri

    dim = projection.dim
    uniform = random_uniform(projection.seed, "relu", projection.width, dim)
    return ndtri(uniform) if projection.law == "normal" else (2 * uniform - 1) / sqrt(dim)


@dataclass(frozen=True, eq=False)
class InverseGram(Sums):
    """ACIL's state: ``R = inverse(H'H + gamma I)``, and the ridge weights, a row for each class.

    ``R`` is ``settled - waiting' waiting``, of which only the upper triangle is kept up. The few
    waiting rows spare a small update from rewriting the whole matrix.
    """

    form = "acil"

    projection: Projection
    gamma: float
    tally: Tally
    weights: Array
    settled: Array
    waiting: Array

    @classmethod
    def empty(cls, dim: int, options: Options, room: Room) -> Self:
        width, gamma = options["width"], options["gamma"]
        projection = Projection(dim, width, options["seed"], "uniform")
        inverse, none = np.zeros((width, width), order="F"), np.zeros((0, width))
        np.fill_diagonal(inverse, 1 / gamma)
        return cls(projection, gamma, Tally.empty(0, np.float64), none, inverse, none)

    @property
    def dim(self) -> int:
        return self.projection.dim

    @property
    def width(self) -> int:
        return self.projection.width

    def inverse(self) -> Array:
        """Return a copy of ``R``, valid in its upper triangle."""
        return _subtract_outer(self.settled.copy(order="F"), self.waiting, 1)

    def update(self, rows: Matrix, targets: Targets, weight: int, device: str | None) -> Self:
        """Do ``R -= K H R`` and ``weights += K (Y - H weights)``, for ``K = R H' / (I + H R H')``.

        With ``L L' = I + H R H'`` and ``U = inverse(L) H R``, the first is ``R -= U'U``. That
        stays symmetric, and costs ``3 width^2`` a row.
        """
        labels = base.union(self.tally.labels, targets.labels)
        weights = base.sum_by_label(self.weights, self.tally.labels, labels)
        columns = base.positions(targets.labels, labels)
        sign = 1 if weight > 0 else -1
        waits = weight > 0 and len(self.waiting) + targets.rows <= WAITING_ROWS
        settled, waiting = self.settled, self.waiting
        if not waits:
            settled, waiting = self.inverse(), waiting[:0]
        for block in blocks(targets.rows, ACIL_ROWS):
            h = self.projection(rows[block])
            hr = _times_symmetric(settled, h) - inner(inner(h, waiting), waiting.T)
            try:
                root = cholesky(np.eye(len(h)) / abs(weight) + sign * inner(hr, h), lower=True)
            except LinAlgError:
                error = (
                    _too_few_digits(self.gamma) if sign > 0 else base.never_learned("these rows")
                )
                raise error from None
            errors = -inner(h, weights)
            errors[:, columns] += dense(targets.member[block])
            u = blas.dtrsm(1.0, root, hr.T, side=1, lower=1, trans_a=1).T
            weights += sign * inner(solve_triangular(root, errors, lower=True).T, u.T)
            if waits:
                waiting = np.vstack([waiting, u])
            else:
                settled = _subtract_outer(settled, u, sign)
        tally = self.tally.plus(Tally.of(targets, np.zeros((len(columns) + 1, 0))), weight)
        kept = weights[base.positions(tally.labels, labels)]
        return replace(self, tally=tally, weights=kept, settled=settled, waiting=waiting)

    def add(self, other: Self, weight: int = 1) -> Self:
        """Add through the Grams, which are the inverses of ``R``. That takes three inversions."""
        labels = base.union(self.tally.labels, other.tally.labels)
        gram, sums = np.zeros_like(self.settled), np.zeros((len(labels), self.width))
        for part, times in [(self, 1), (other, weight)]:
            penalised = _inverted(part.inverse(), self.gamma)
            gram += times * penalised
            class_sums = _times_symmetric(penalised, part.weights)
            sums += times * base.sum_by_label(class_sums, part.tally.labels, labels)
        gram[np.diag_indices(self.width)] -= weight * self.gamma
        inverse, tally = _inverted(gram, self.gamma), self.tally.plus(other.tally, weight)
        weights = _times_symmetric(inverse, sums[base.positions(tally.labels, labels)])
        return type(self)(self.projection, self.gamma, tally, weights, inverse, self.waiting[:0])

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        tally, renamed = self.tally.relabel(names), [names.get(n, n) for n in self.tally.labels]
        return replace(
            self, tally=tally, weights=base.sum_by_label(self.weights, renamed, tally.labels)
        )

    def state(self) -> State:
        upper = self.inverse() if len(self.waiting) else self.settled
        return State(
            {"projection": asdict(self.projection), "gamma": self.gamma},
            {"inverse": lapack.dtrttp(upper)[0], "weights": self.weights, **self.tally.arrays()},
        )

    @classmethod
    def from_state(cls, state: State, labels: tuple[Label, ...], options: Options) -> Self:
        width, gamma = options["width"], options["gamma"]
        dim = state.fields["projection"]["dim"]
        projection = Projection(dim, width, options["seed"], "uniform")
        expect(state.fields == {"projection": asdict(projection), "gamma": gamma}, "its settings")
        weights = state.array("weights", np.float64, len(labels), width)
        inverse = lapack.dtpttr(width, state.array("inverse", np.float64, triangle_size(width)))[0]
        tally = Tally.from_state(state, labels, 0, np.float64)
        return cls(projection, gamma, tally, weights, inverse, weights[:0])


def _times_symmetric(upper: Array, rows: Array) -> Array:
    """Return ``rows @ A`` for the symmetric ``A`` with this upper triangle."""
    if len(rows) <= 2:
        return np.array([blas.dsymv(1.0, upper, row) for row in rows]).reshape(rows.shape)
    return blas.dsymm(1.0, upper, rows.T).T


def _subtract_outer(upper: Array, rows: Array, sign: int) -> Array:
    """Subtract ``sign rows' rows`` in place."""
    return blas.dsyrk(-sign, rows.T, 1.0, upper, overwrite_c=True) if len(rows) else upper


def _inverted(upper: Array, gamma: float) -> Array:
    """Invert a positive definite matrix in place, from and to its upper triangle."""
    factor, failed = lapack.dpotrf(upper, overwrite_a=True)
    if failed:
        raise _too_few_digits(gamma)
    return lapack.dpotri(factor, overwrite_c=True)[0]


def _too_few_digits(gamma: float) -> SumfitError:
    """Return the error for a Gram that rounding has made singular."""
    return SumfitError(
        f"The rows are so large beside gamma = {gamma:g} that float64 cannot hold the inverse "
        "Gram. Standardise them, or start a model with a larger gamma."
    )


@dataclass(frozen=True, eq=False)
class RidgeSums(Sums):
    """RanPAC's state: ``H'H``, the class sums, and the penalty that the latest task chose."""

    form = "ranpac"
    batch_rows = 2**62  # one call is one task, and the penalty is chosen on all of it

    projection: Projection
    tally: Tally
    gram: Gram
    penalty: float | None

    @staticmethod
    def projection_for(dim: int, options: Options) -> Projection:
        return Projection(dim, options["width"], options["seed"], "normal")

    @classmethod
    def empty(cls, dim: int, options: Options, room: Room) -> Self:
        projection = cls.projection_for(dim, options)
        width = projection.width
        return cls(projection, Tally.empty(width, np.float64), Gram.zeros(width, np.float64), None)

    @property
    def dim(self) -> int:
        return self.projection.dim

    @property
    def width(self) -> int:
        return self.projection.width

    def update(self, rows: Matrix, targets: Targets, weight: int, device: str | None) -> Self:
        fit, held = self.split(targets.rows)
        sums = np.zeros((len(targets.labels) + 1, self.width))

        def features_of(chosen: Array) -> Iterator[Array]:
            for block in blocks(len(chosen), RANPAC_ROWS):
                features = self.projection(rows[chosen[block]])
                np.add(sums, targets.sums(features, chosen[block]), out=sums)
                yield features

        gram, penalty = Gram.of(self.width, features_of(fit), np.float64), self.penalty
        if weight == 1 and targets.rows >= LEAST_TASK_ROWS:
            errors = self._held_out_errors(rows, targets, fit, held, gram, sums[:-1])
            penalty = float(PENALTIES[errors.argmin()])
        for features in features_of(held):
            gram.accumulate(features)
        task = type(self)(self.projection, Tally.of(targets, sums), gram, None)
        return self.add(task, weight, penalty)

    def split(self, rows: int) -> tuple[Array, Array]:
        """Split the next task's rows into those to fit on, and a fifth that judges each penalty."""
        order = np.argsort(random_words(self.projection.seed, f"task{self.tally.rows}", rows))
        return order[: rows * 4 // 5], order[rows * 4 // 5 :]

    def add(self, other: Self, weight: int = 1, penalty: float | None = None) -> Self:
        """Add the sums. Unless a ``penalty`` is given, the larger of the two is kept."""
        chosen = [p for p in [self.penalty, other.penalty if weight > 0 else None] if p]
        tally = self.tally.plus(other.tally, weight)
        gram = self.gram.plus(other.gram, weight, np.float64)
        return type(self)(self.projection, tally, gram, penalty or max(chosen, default=None))

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        return replace(self, tally=self.tally.relabel(names))

    def state(self) -> State:
        fields = {"projection": asdict(self.projection), "penalty": self.penalty}
        return State(fields, {"gram": self.gram.triangle(), **self.tally.arrays()})

    @classmethod
    def from_state(cls, state: State, labels: tuple[Label, ...], options: Options) -> Self:
        projection = cls.projection_for(state.fields["projection"]["dim"], options)
        width, penalty = projection.width, state.fields["penalty"]
        expect(state.fields["projection"] == asdict(projection), "the projection of its settings")
        expect(penalty is None or 0 < penalty < 1e9, "a penalty like those tried")
        gram = Gram.from_triangle(width, state.array("gram", np.float64, triangle_size(width)))
        return cls(projection, Tally.from_state(state, labels, width, np.float64), gram, penalty)

    def _held_out_errors(
        self, x: Matrix, targets: Targets, fit: Array, held: Array, gram: Gram, sums: Array
    ) -> Array:
        """Return each penalty's squared error, solving over rows or features if fewer."""
        if len(fit) < self.width:
            h = self.projection(x[fit])
            kernel = blas.dsyrk(1.0, h.T, trans=1, lower=1)
            solutions = _ridge_path(kernel, dense(targets.member[fit]))
        else:
            h, solutions = None, _ridge_path(gram.lower(), sums.T)
        errors = np.zeros(len(PENALTIES))
        for block in blocks(len(held), RANPAC_ROWS):
            features = self.projection(x[held[block]])
            guesses = inner(features if h is None else inner(features, h), solutions.T)
            truth = dense(targets.member[held[block]])[:, None]
            errors += np.square(guesses.reshape(len(truth), len(PENALTIES), -1) - truth).sum((0, 2))
        return np.nan_to_num(errors, nan=np.inf)


def _ridge_path(lower: Array, right: Array) -> Array:
    """Return ``inverse(A + penalty I) right`` for every penalty, from ``A``'s lower triangle.

    One reduction ``A = Q T Q'`` to tridiagonal form leaves only a banded solve for each.
    """
    order = len(lower)
    work = int(lapack.dsytrd_lwork(order, lower=1)[0])
    packed, diagonal, off, tau, _ = lapack.dsytrd(lower, lower=1, lwork=work, overwrite_a=True)
    reflectors = np.asfortranarray(packed[1:, :-1])

    def rotated(columns: Array, trans: str) -> Array:
        if order == 1:
            return columns
        rest = lapack.dormqr("L", trans, reflectors, tau, columns[1:], 64 * columns.shape[1] + 4160)
        return np.vstack([columns[:1], rest[0]])

    right = rotated(right, "T")
    solutions = np.full((order, len(PENALTIES), right.shape[1]), np.nan)
    for at, penalty in enumerate(PENALTIES):
        bands = np.array([np.append(0, off), diagonal + penalty, np.append(off, 0)])
        with suppress(LinAlgError):  # a penalty too small to count stays NaN, and loses
            solutions[:, at] = solve_banded((1, 1), bands, right)
    return rotated(solutions.reshape(order, -1), "N")


class LinearRidgeSums(RidgeSums):
    """RanPAC's ablation with no projection: ridge regression on the embeddings themselves."""

    @staticmethod
    def projection_for(dim: int, options: Options) -> Projection:
        return Projection(dim, dim, options["seed"], None)


@dataclass(frozen=True, eq=False)
class ClassMeans(Sums):
    """RanPAC's ablation with class sums alone, for the nearest mean by cosine."""

    form = "means"

    tally: Tally

    @classmethod
    def empty(cls, dim: int, options: Options, room: Room) -> Self:
        return cls(Tally.empty(whole_number("number of columns", dim, 1, MAX_WIDTH), np.float64))

    @property
    def dim(self) -> int:
        return len(self.tally.total)

    @property
    def width(self) -> int:
        return self.dim

    def update(self, rows: Matrix, targets: Targets, weight: int, device: str | None) -> Self:
        return self.add(type(self)(Tally.of(targets, targets.sums(dense(rows)))), weight)

    def add(self, other: Self, weight: int = 1) -> Self:
        return type(self)(self.tally.plus(other.tally, weight))

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        return type(self)(self.tally.relabel(names))

    def state(self) -> State:
        return State({"dim": self.dim}, self.tally.arrays())

    @classmethod
    def from_state(cls, state: State, labels: tuple[Label, ...], options: Options) -> Self:
        dim = whole_number("number of columns", state.fields["dim"], 1, MAX_WIDTH)
        return cls(Tally.from_state(state, labels, dim, np.float64))
