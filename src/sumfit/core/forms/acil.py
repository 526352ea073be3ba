"""ACIL (Zhuang et al., NeurIPS 2022): recursive least squares on random ReLU features."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from math import inf
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy.linalg import LinAlgError, blas, cholesky, lapack, solve_triangular

from sumfit.core.arrays import Array, Matrix, State, blocks, dense, inner
from sumfit.core.gram import triangle_size
from sumfit.core.kernels import CPU, Kernel
from sumfit.core.linear import RIDGE_SHARPNESS, Linear, Projection
from sumfit.core.readout import Readout
from sumfit.core.summary import Option, Summary, width_option
from sumfit.core.tally import Label, Tally, Targets, never_learned, positions, spread, union
from sumfit.errors import SumfitError, expect, quoted

BLOCK_ROWS = 512
WAITING_ROWS = 64


def _check_gamma(gamma: Any) -> float:
    if not (isinstance(gamma, Real) and 0 < float(gamma) < inf):
        raise SumfitError(f"The gamma is {quoted(gamma)}. Give a positive number.")
    return float(gamma)


@dataclass(frozen=True, eq=False)
class InverseGram(Summary):
    """``R = inverse(H'H + gamma I)`` and the ridge weights, a row for each class.

    ``R`` is ``settled - waiting' waiting``, of which only the upper triangle is kept up. The few
    waiting rows spare a small update from rewriting the whole matrix.
    """

    form = method = "acil"
    options: ClassVar[Mapping[str, Option]] = {
        "width": width_option(8192),
        "gamma": Option(0.1, _check_gamma),
    }

    projection: Projection
    gamma: float
    tally: Tally
    weights: Array
    settled: Array
    waiting: Array

    @classmethod
    def empty(cls, dim: int, options: Mapping[str, Any], room: int | None) -> Self:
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
        """A copy of ``R``, valid in its upper triangle."""
        return _subtract_outer(self.settled.copy(order="F"), self.waiting, 1)

    def update(self, rows: Matrix, targets: Targets, weight: int = 1, kernel: Kernel = CPU) -> Self:
        """``R -= K H R`` and ``weights += K (Y - H weights)``, for ``K = R H' / (I + H R H')``.

        With ``L L' = I + H R H'`` and ``U = inverse(L) H R``, the first is ``R -= U'U``. That
        stays symmetric, and costs ``3 width^2`` a row.
        """
        labels = union(self.tally.labels, targets.labels)
        weights = spread(self.weights, self.tally.labels, labels)
        own = positions(targets.labels, labels)
        sign = 1 if weight > 0 else -1
        waits = weight > 0 and len(self.waiting) + targets.rows <= WAITING_ROWS
        settled, waiting = (
            (self.settled, self.waiting) if waits else (self.inverse(), self.waiting[:0])
        )
        for block in blocks(targets.rows, BLOCK_ROWS):
            h = self.projection(rows[block])
            hr = _times(settled, h) - inner(inner(h, waiting), waiting.T)
            try:
                root = cholesky(np.eye(len(h)) / abs(weight) + sign * inner(hr, h), lower=True)
            except LinAlgError:
                raise (
                    _too_few_digits(self.gamma) if sign > 0 else never_learned("these rows")
                ) from None
            errors = -inner(h, weights)
            errors[:, own] += dense(targets.member[block])
            u = blas.dtrsm(1.0, root, hr.T, side=1, lower=1, trans_a=1).T
            weights += sign * inner(solve_triangular(root, errors, lower=True).T, u.T)
            if waits:
                waiting = np.vstack([waiting, u])
            else:
                settled = _subtract_outer(settled, u, sign)
        tally = self.tally.plus(Tally.of(targets, np.zeros((len(own) + 1, 0))), weight)
        kept = weights[positions(tally.labels, labels)]
        return replace(self, tally=tally, weights=kept, settled=settled, waiting=waiting)

    def add(self, other: Self, weight: int = 1) -> Self:
        """Through the Grams, which add. That takes three inversions."""
        labels = union(self.tally.labels, other.tally.labels)
        gram, sums = np.zeros_like(self.settled), np.zeros((len(labels), self.width))
        for part, times in [(self, 1), (other, weight)]:
            penalised = _inverted(part.inverse(), self.gamma)
            gram += times * penalised
            sums += times * spread(_times(penalised, part.weights), part.tally.labels, labels)
        gram[np.diag_indices(self.width)] -= weight * self.gamma
        inverse, tally = _inverted(gram, self.gamma), self.tally.plus(other.tally, weight)
        weights = _times(inverse, sums[positions(tally.labels, labels)])
        return replace(
            self, tally=tally, weights=weights, settled=inverse, waiting=self.waiting[:0]
        )

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        tally, renamed = self.tally.relabel(names), [names.get(n, n) for n in self.tally.labels]
        return replace(self, tally=tally, weights=spread(self.weights, renamed, tally.labels))

    def solve(
        self, kernel: Kernel = CPU, tuned: bool = True, earlier: Readout | None = None
    ) -> Readout:
        return Linear(self.projection, self.weights, 0.0, RIDGE_SHARPNESS)

    def state(self) -> State:
        upper = self.inverse() if len(self.waiting) else self.settled
        return State(
            {"projection": asdict(self.projection), "gamma": self.gamma},
            {"inverse": lapack.dtrttp(upper)[0], "weights": self.weights, **self.tally.arrays()},
        )

    @classmethod
    def from_state(
        cls, state: State, labels: tuple[Label, ...], options: Mapping[str, Any]
    ) -> Self:
        width, gamma = options["width"], options["gamma"]
        projection = Projection(
            state.fields["projection"]["dim"], width, options["seed"], "uniform"
        )
        expect(state.fields == {"projection": asdict(projection), "gamma": gamma}, "its settings")
        weights = state.array("weights", np.float64, len(labels), width)
        inverse = lapack.dtpttr(width, state.array("inverse", np.float64, triangle_size(width)))[0]
        tally = Tally.from_state(state, labels, 0, np.float64)
        return cls(projection, gamma, tally, weights, inverse, weights[:0])


def _times(upper: Array, rows: Array) -> Array:
    """``rows @ A`` for the symmetric ``A`` with this upper triangle."""
    if len(rows) <= 2:
        return np.array([blas.dsymv(1.0, upper, row) for row in rows]).reshape(rows.shape)
    return blas.dsymm(1.0, upper, rows.T).T


def _subtract_outer(upper: Array, rows: Array, sign: int) -> Array:
    """Subtract ``sign rows' rows`` in place."""
    return blas.dsyrk(-sign, rows.T, 1.0, upper, overwrite_c=True) if len(rows) else upper


def _inverted(upper: Array, gamma: float) -> Array:
    factor, failed = lapack.dpotrf(upper, overwrite_a=True)
    if failed:
        raise _too_few_digits(gamma)
    return lapack.dpotri(factor, overwrite_c=True)[0]


def _too_few_digits(gamma: float) -> SumfitError:
    return SumfitError(
        f"The rows are so large beside gamma = {gamma:g} that float64 cannot hold the inverse "
        "Gram. Standardise them, or start a model with a larger gamma."
    )
