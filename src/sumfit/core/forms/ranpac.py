"""RanPAC's head (McDonnell et al., NeurIPS 2023), and its two ablations."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy.linalg import LinAlgError, blas, lapack, solve_banded

from sumfit.core.arrays import Array, Matrix, State, blocks, dense, inner, random_words, unit_rows
from sumfit.core.gram import Gram, triangle_size
from sumfit.core.kernels import CPU, Kernel
from sumfit.core.linear import RIDGE_SHARPNESS, Linear, Projection, UnitLength
from sumfit.core.readout import Readout
from sumfit.core.summary import Option, Summary, width_option
from sumfit.core.tally import Label, Tally, Targets
from sumfit.errors import expect, whole_number
from sumfit.limits import MAX_WIDTH

PENALTIES = 10.0 ** np.arange(-8, 9)
BLOCK_ROWS = 2048
LEAST_TASK_ROWS = 5


@dataclass(frozen=True, eq=False)
class RidgeSums(Summary):
    """``G = H'H``, the class sums ``Q``, and the penalty that the latest task chose."""

    form = method = "ranpac"
    options: ClassVar[Mapping[str, Option]] = {"width": width_option(10_000)}
    batch_rows = 2**62  # one call is one task, and the penalty is chosen on all of it

    projection: Projection
    tally: Tally
    gram: Gram
    penalty: float | None

    @staticmethod
    def projection_for(dim: int, options: Mapping[str, Any]) -> Projection:
        return Projection(dim, options["width"], options["seed"], "normal")

    @classmethod
    def empty(cls, dim: int, options: Mapping[str, Any], room: int | None) -> Self:
        projection = cls.projection_for(dim, options)
        width = projection.width
        return cls(projection, Tally.empty(width, np.float64), Gram.zeros(width, np.float64), None)

    @property
    def dim(self) -> int:
        return self.projection.dim

    @property
    def width(self) -> int:
        return self.projection.width

    def update(self, rows: Matrix, targets: Targets, weight: int = 1, kernel: Kernel = CPU) -> Self:
        fit, held = self.split(targets.rows)
        sums = np.zeros((len(targets.labels) + 1, self.width))

        def features_of(chosen: Array) -> Iterator[Array]:
            for block in blocks(len(chosen), BLOCK_ROWS):
                features = self.projection(rows[chosen[block]])
                np.add(sums, targets.sums(features, chosen[block]), out=sums)
                yield features

        gram, penalty = Gram.of(self.width, features_of(fit), np.float64), self.penalty
        if weight == 1 and targets.rows >= LEAST_TASK_ROWS:
            errors = self._held_out_errors(rows, targets, fit, held, gram, sums[:-1])
            penalty = float(PENALTIES[errors.argmin()])
        for features in features_of(held):
            gram.accumulate(features)
        return self.add(
            type(self)(self.projection, Tally.of(targets, sums), gram, None), weight, penalty
        )

    def split(self, rows: int) -> tuple[Array, Array]:
        """The next task's rows to fit on, and the random fifth that judges each penalty."""
        order = np.argsort(random_words(self.projection.seed, f"task{self.tally.rows}", rows))
        return order[: rows * 4 // 5], order[rows * 4 // 5 :]

    def add(self, other: Self, weight: int = 1, penalty: float | None = None) -> Self:
        """Merging keeps the larger of the two penalties."""
        chosen = [p for p in [self.penalty, other.penalty if weight > 0 else None] if p]
        tally = self.tally.plus(other.tally, weight)
        gram = self.gram.plus(other.gram, weight, np.float64)
        return type(self)(self.projection, tally, gram, penalty or max(chosen, default=None))

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        return replace(self, tally=self.tally.relabel(names))

    def solve(
        self, kernel: Kernel = CPU, tuned: bool = True, earlier: Readout | None = None
    ) -> Readout:
        trace = self.gram.diagonal().sum()
        # Until a task has been large enough to choose, a hundredth of a row's squared norm.
        penalty = self.penalty or trace / self.tally.rows / 100
        factor = self.gram.cholesky(max(penalty, 1e-14 * trace, 1e-300), np.float64)
        return Linear(self.projection, factor.solve(self.tally.sums), 0.0, RIDGE_SHARPNESS)

    def state(self) -> State:
        fields = {"projection": asdict(self.projection), "penalty": self.penalty}
        return State(fields, {"gram": self.gram.triangle(), **self.tally.arrays()})

    @classmethod
    def from_state(
        cls, state: State, labels: tuple[Label, ...], options: Mapping[str, Any]
    ) -> Self:
        projection = cls.projection_for(state.fields["projection"]["dim"], options)
        width, penalty = projection.width, state.fields["penalty"]
        expect(state.fields["projection"] == asdict(projection), "the projection of its settings")
        expect(penalty is None or 0 < penalty < 1e9, "a penalty like those tried")
        gram = Gram.from_triangle(width, state.array("gram", np.float64, triangle_size(width)))
        return cls(projection, Tally.from_state(state, labels, width, np.float64), gram, penalty)

    def _held_out_errors(
        self, x: Matrix, targets: Targets, fit: Array, held: Array, gram: Gram, sums: Array
    ) -> Array:
        """Each penalty's squared error, working on whichever of rows and features is fewer."""
        if len(fit) < self.width:
            h = self.projection(x[fit])
            kernel = blas.dsyrk(1.0, h.T, trans=1, lower=1)
            solutions = _ridge_path(kernel, dense(targets.member[fit]))
        else:
            h, solutions = None, _ridge_path(gram.lower(), sums.T)
        errors = np.zeros(len(PENALTIES))
        for block in blocks(len(held), BLOCK_ROWS):
            features = self.projection(x[held[block]])
            guesses = inner(features if h is None else inner(features, h), solutions.T)
            truth = dense(targets.member[held[block]])[:, None]
            errors += np.square(guesses.reshape(len(truth), len(PENALTIES), -1) - truth).sum((0, 2))
        return np.nan_to_num(errors, nan=np.inf)


def _ridge_path(lower: Array, right: Array) -> Array:
    """``inverse(A + penalty I) right`` for every penalty, side by side.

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
    """The same with no projection: ridge regression on the embeddings themselves."""

    method = "ranpac-linear"
    options: ClassVar[Mapping[str, Option]] = {}

    @staticmethod
    def projection_for(dim: int, options: Mapping[str, Any]) -> Projection:
        return Projection(dim, dim, options["seed"], None)


@dataclass(frozen=True, eq=False)
class ClassMeans(Summary):
    """Class sums alone, read out by the cosine to each mean."""

    form = "means"
    method = "ranpac-ncm"

    tally: Tally

    @classmethod
    def empty(cls, dim: int, options: Mapping[str, Any], room: int | None) -> Self:
        return cls(Tally.empty(whole_number("number of columns", dim, 1, MAX_WIDTH), np.float64))

    @property
    def dim(self) -> int:
        return len(self.tally.total)

    @property
    def width(self) -> int:
        return self.dim

    def update(self, rows: Matrix, targets: Targets, weight: int = 1, kernel: Kernel = CPU) -> Self:
        return self.add(type(self)(Tally.of(targets, targets.sums(dense(rows)))), weight)

    def add(self, other: Self, weight: int = 1) -> Self:
        return type(self)(self.tally.plus(other.tally, weight))

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        return type(self)(self.tally.relabel(names))

    def solve(
        self, kernel: Kernel = CPU, tuned: bool = True, earlier: Readout | None = None
    ) -> Readout:
        means = unit_rows(self.tally.sums)
        gap = float(means.var(axis=0).sum()) / max(1 - 1 / len(means), 0.5)
        return Linear(UnitLength(), means, 0.0, 20.0, gap=gap)

    def state(self) -> State:
        return State({"dim": self.dim}, self.tally.arrays())

    @classmethod
    def from_state(
        cls, state: State, labels: tuple[Label, ...], options: Mapping[str, Any]
    ) -> Self:
        dim = whole_number("number of columns", state.fields["dim"], 1, MAX_WIDTH)
        return cls(Tally.from_state(state, labels, dim, np.float64))
