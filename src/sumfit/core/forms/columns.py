"""Memory for tables of a few raw columns: exact fixed-point sums, read out by LDA.

Such columns have units, and classes may lie along a line, so rows are neither normalised nor
expanded. Sums are Python integers: float sums would let one huge value, learned and then
forgotten, wipe out the digits of its column.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from math import sqrt
from operator import or_
from typing import Any, Self

import numpy as np
from scipy.linalg import cholesky, solve, solve_triangular

from sumfit.core.arrays import Array, Matrix, State, blocks, dense
from sumfit.core.budget import require_room
from sumfit.core.forms.multilabel import multilabel_readout
from sumfit.core.gram import triangle_size
from sumfit.core.kernels import CPU, Kernel
from sumfit.core.linear import Affine, Linear
from sumfit.core.summary import EXACT_LAWS, Readout, Summary
from sumfit.core.tally import Label, Tally, Targets, never_learned
from sumfit.errors import SumfitError, expect, whole_number
from sumfit.limits import MAX_RAW_COLUMNS

DIGIT_BITS = 20
FRACTION_DIGITS = 8
UNIT = 1 << (DIGIT_BITS * FRACTION_DIGITS)
"""The integer that stands for 1. What lies below 1 / UNIT, about 1e-48, is dropped."""

LARGEST = 1e48
EXACT_ROWS = 2 ** (53 - 2 * DIGIT_BITS)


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
        for block in blocks(targets.rows, EXACT_ROWS):
            digits = _digits(dense(rows[block]))
            by_place: dict[int, Array] = {}
            for place, digit in digits.items():
                sums += _shifted(targets.sums(digit, block), place)
                for other_place, other in digits.items():
                    product = (digit.T @ other).astype(np.int64)
                    by_place[place + other_place] = by_place.get(place + other_place, 0) + product
            for place, product in by_place.items():
                products += _shifted(product, place)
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
        dim = whole_number("number of columns", state.fields["dim"], 1, MAX_RAW_COLUMNS)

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


def _digits(x: Array) -> dict[int, Array]:
    """``x UNIT`` as signed base-2^20 digits by place, whose products add exactly in float64."""
    largest = np.abs(x).max()
    if largest > LARGEST:
        raise SumfitError(
            f"Column {np.abs(x).max(axis=0).argmax()} holds {largest:.3g}, and the limit is "
            f"{LARGEST:g}. Rescale it, or remove the value if it stands for a missing one."
        )
    digits = {}
    for place in range(int(np.frexp(largest)[1]) // DIGIT_BITS + FRACTION_DIGITS, -1, -1):
        worth = 2.0 ** (DIGIT_BITS * (place - FRACTION_DIGITS))
        digit = np.trunc(x / worth)
        if digit.any():
            digits[place] = digit
            x = x - digit * worth
    return digits


def _shifted(integers: Array, place: int) -> Array:
    return integers.astype(np.int64).astype(object) << (DIGIT_BITS * place)


def _to_bytes(integers: Array) -> tuple[int, Array]:
    """The zero bits that all the integers end in, and the rest of each as a row of bytes."""
    bits = reduce(or_, map(abs, integers), 0)
    shift = max((bits & -bits).bit_length() - 1, 0)
    size = (bits >> shift).bit_length() // 8 + 1
    data = b"".join((int(n) >> shift).to_bytes(size, "little", signed=True) for n in integers)
    return shift, np.frombuffer(data, np.uint8).reshape(-1, size)


def _from_bytes(shift: int, rows: Array) -> Array:
    expect(type(shift) is int and 0 <= shift <= 720 - 8 * rows.shape[1], "sums within the limit")
    integers = [int.from_bytes(row.tobytes(), "little", signed=True) << shift for row in rows]
    return np.array(integers, object)
