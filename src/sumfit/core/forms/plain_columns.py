"""The form that format 1 gave tables of a few numbers: exact sums of the columns, read out by LDA.

Only saved models have it, and shards that are started like them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from math import sqrt
from operator import or_
from typing import Any, Self

import numpy as np
from scipy.linalg import cholesky, solve, solve_triangular

from sumfit.core.arrays import Array, Matrix, State, dense
from sumfit.core.budget import require_room
from sumfit.core.fixed_point import UNIT, digits_of, from_bytes, products_of, shifted
from sumfit.core.forms.multilabel import multilabel_readout
from sumfit.core.gram import triangle_size
from sumfit.core.kernels import CPU, Kernel
from sumfit.core.linear import Affine, Linear
from sumfit.core.readout import Readout
from sumfit.core.summary import EXACT_LAWS, Summary
from sumfit.core.tally import Label, Tally, Targets, never_learned
from sumfit.errors import SumfitError, expect, whole_number
from sumfit.limits import MAX_TABLE_VALUE

MOST_COLUMNS = 64


@dataclass(frozen=True, eq=False)
class ColumnSums(Summary):
    """Sums of the columns for each class, and of their products over all rows."""

    form = "columns"
    method = None
    laws = EXACT_LAWS
    default_prior = "tempered"
    can_multilabel = True

    tally: Tally
    products: Array

    @classmethod
    def empty(cls, dim: int, options: Mapping[str, Any], room: int | None) -> Self:
        return cls(Tally.empty(dim, object), np.zeros((dim, dim), object))

    @property
    def dim(self) -> int:
        return len(self.products)

    @property
    def width(self) -> int:
        return self.dim

    def update(self, rows: Matrix, targets: Targets, weight: int = 1, kernel: Kernel = CPU) -> Self:
        sums = np.zeros((len(targets.labels) + 1, self.dim), object)
        products = np.zeros_like(self.products)
        if (largest := abs(rows).max()) > MAX_TABLE_VALUE:
            raise SumfitError(
                f"A value is {largest:.3g}, and the limit is {MAX_TABLE_VALUE:g}. Rescale it."
            )
        digits = digits_of(dense(rows))
        for bits, digit in digits.items():
            sums += shifted(targets.sums(digit), bits)
            for other_bits, other in digits.items():
                products += shifted(products_of(digit, other), bits + other_bits)
        return self.add(type(self)(Tally.of(targets, sums), products), weight)

    def add(self, other: Self, weight: int = 1) -> Self:
        tally = self.tally.plus(other.tally, weight)
        return type(self)(tally, self.products + weight * other.products)._check_consistent()

    def reserve(self, rows: int, counts: Array, room: int | None) -> Self:
        """Asks enough for float64 values within a factor of some millions of each other."""
        sums = (13 * self.dim + 6) * (len(counts) + 1)
        require_room(24 * triangle_size(self.dim) + sums + 48, room)
        return self

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        return replace(self, tally=self.tally.relabel(names))

    def moments(self) -> tuple[Array, Array, Array]:
        """The mean row, the class means less it, and the scatter about it. Centring is exact."""
        tally = self.tally
        counts = tally.counts.astype(object)[:, None]
        means = (tally.sums * tally.rows - tally.total * counts) / (counts * tally.rows * UNIT)
        scatter = self.products * tally.rows - np.outer(tally.total, tally.total)
        return (
            (tally.total / (tally.rows * UNIT)).astype(np.float64),
            means.astype(np.float64),
            (scatter / (tally.rows * UNIT**2)).astype(np.float64),
        )

    def solve(
        self, kernel: Kernel = CPU, tuned: bool = True, earlier: Readout | None = None
    ) -> Readout:
        return _lda(*self.moments(), self.tally.counts)

    def solve_multilabel(self, kernel: Kernel = CPU, tuned: bool = True) -> Readout:
        origin, means, scatter = self.moments()
        scale = np.sqrt(np.where(scatter.diagonal() > 0, scatter.diagonal(), 1.0))

        def solved(rows: Array, penalty: float) -> Array:
            penalised = scatter / np.outer(scale, scale) + penalty * np.eye(self.dim)
            return solve(penalised, rows.T, assume_a="pos").T

        features, penalty = Affine(origin, np.diag(1 / scale)), 1 / self.tally.rows + 1e-9
        return multilabel_readout(
            features, np.zeros(self.dim), means / scale, self.tally, solved, penalty, tuned
        )

    def state(self) -> State:
        arrays = {**self.tally.arrays(), "products": self.products[np.triu_indices(self.dim)]}
        shifts = {}
        for name in ("sums", "total", "products"):
            shifts[name], arrays[name] = _to_bytes(arrays[name].ravel())
        return State({"dim": self.dim, "shifts": shifts}, arrays)

    @classmethod
    def from_state(
        cls, state: State, labels: tuple[Label, ...], options: Mapping[str, Any]
    ) -> Self:
        dim = whole_number("number of columns", state.fields["dim"], 1, MOST_COLUMNS)

        def integers(name: str, count: int) -> Array:
            return _from_bytes(
                state.fields["shifts"][name], state.array(name, np.uint8, count, None)
            )

        sums = integers("sums", len(labels) * dim).reshape(len(labels), dim)
        arrays = state.arrays | {"sums": sums, "total": integers("total", dim)}
        products, upper = np.zeros((dim, dim), object), np.triu_indices(dim)
        products[upper] = products.T[upper] = integers("products", triangle_size(dim))
        tally = Tally.from_state(State({}, arrays), labels, dim, object)
        return cls(tally, products)._check_consistent()

    def _check_consistent(self) -> Self:
        """Refuse sums that give a column a negative variance."""
        if (self.products.diagonal() * max(self.tally.rows, 1) < self.tally.total**2).any():
            raise never_learned("these rows")
        return self


def _lda(origin: Array, means: Array, scatter: Array, counts: Array) -> Linear:
    """LDA with equal priors, its covariance shrunk towards its diagonal so units do not matter."""
    rows = counts.sum()
    freedom = rows - len(counts)
    within = scatter - (means.T * counts) @ means
    overall = np.where(scatter.diagonal() > 0, scatter.diagonal(), 1.0)
    # A column that has not yet varied within a class borrows from its overall variance.
    variance = np.where(
        within.diagonal() > 1e-13 * overall,
        within.diagonal() / max(freedom, 1),
        overall / rows / (freedom + 1),
    )
    scale = np.sqrt(variance)
    prior_rows = sqrt(len(origin)) + 1e-6 * freedom
    covariance = within / np.outer(scale, scale) + prior_rows * np.eye(len(origin))
    root = cholesky(covariance / (freedom + prior_rows), lower=True)
    whitener = solve_triangular(root, np.diag(1 / scale), lower=True)
    centres = means @ whitener.T
    bias = -np.square(centres).sum(axis=1) / 2
    return Linear(Affine(origin, whitener), centres, bias, 1.0, whitened=True)


def _to_bytes(integers: Array) -> tuple[int, Array]:
    """The zero bits that all the integers end in, and the rest of each as a row of bytes."""
    bits = reduce(or_, map(abs, integers), 0)
    shift = max((bits & -bits).bit_length() - 1, 0)
    size = (bits >> shift).bit_length() // 8 + 1
    data = b"".join((int(n) >> shift).to_bytes(size, "little", signed=True) for n in integers)
    return shift, np.frombuffer(data, np.uint8).reshape(-1, size)


def _from_bytes(shift: int, rows: Array) -> Array:
    expect(type(shift) is int, "a shift")
    return from_bytes(np.full(len(rows), shift), np.full(len(rows), rows.shape[1]), rows.ravel())
