"""The covariance that all classes share in exact and compact memory, and whitening by it.

With the classes' factors stacked as ``F``, and ``freedom = distinct rows - classes + 1``,

    C = F'F / freedom + (rest + ridge average) I = (F'F + shift I) / freedom,

where ``rest`` spreads what the factors lack evenly over all directions, and ``average`` is the mean
variance. A whitener is a matrix ``W`` with ``W W' = inverse(C)``. Up to the root of ``freedom``,

    W = inverse(L)'                                              for L L' = F'F + shift I,
    W = (I - F' inverse(L)' inverse(L + r I) F) / r              for L L' = F F' + shift I,

with ``r = sqrt(shift)``. The second is the square-root form of the Woodbury identity. It is used
while ``F`` has few rows, so that a small model is solved quickly however many features it has.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import sqrt
from typing import Self

import numpy as np
from scipy.linalg import LinAlgError, blas

from sumfit.linalg import Array, blocks, call_blas, inner, inner_by_row, squared_norm
from sumfit.sums.scatter import Scatter

MOST_ROUNDING = 200
"""``F'F`` is summed afresh once its updates have rounded this many times as much as one sum."""


@dataclass(frozen=True, eq=False)
class SharedCovariance:
    """The classes' means, and all that ``C`` needs but the ridge."""

    classes: Sequence[Scatter]
    origin: Array
    means: Array
    """The classes' means, measured from the origin."""
    counts: Array
    distinct: Array
    freedom: int
    average: float
    rest: float
    missing: float
    """The share of the scatter that the factors lack."""
    lacks_only_weak: bool
    """Whether that is each class's weakest directions, and not any that chance left out."""
    few_rows: Array | None
    """``F``, if it has under half as many rows as columns."""
    gram: Array
    """The lower triangle of ``F F'`` if there are few rows, and otherwise of ``F'F``."""
    rounding: float
    """The total trace of the Grams that were rounded on the way to this one."""

    @classmethod
    def of(cls, classes: Sequence[Scatter], lacks_only_weak: bool, earlier: Self | None) -> Self:
        """Pool the classes. Those that an ``earlier`` covariance had too are not summed again."""
        means = np.array([scatter.mean for scatter in classes], np.float32)
        origin, scale = means.mean(axis=0, dtype=float), float(np.abs(means).max()) ** 2 or 1.0
        means -= origin
        distinct, width = np.array([scatter.distinct for scatter in classes]), len(origin)
        freedom = int(distinct.sum()) - len(classes) + 1
        trace, missing = np.sum([(scatter.trace, scatter.missing) for scatter in classes], axis=0)
        # One more row's worth of scatter, guessed from the means, serves classes of one row.
        guess = squared_norm(means) / len(means) / 2
        average = float(max((trace + guess) / freedom, 1e-4 * scale) / width)
        few_rows = None
        if 2 * _rank(classes) < width:
            zeros = np.zeros((1, width), np.float32)  # LAPACK takes no empty matrix
            few_rows = np.vstack([zeros, *(scatter.factor for scatter in classes)])
            gram, rounding = np.tril(inner(few_rows, few_rows)), np.inf
        else:
            gram, rounding = _summed_scatter(classes, float(trace), earlier)
        return cls(
            classes=classes,
            origin=origin,
            means=means,
            counts=np.array([scatter.count for scatter in classes]),
            distinct=distinct,
            freedom=freedom,
            average=average,
            rest=float(average - (trace - missing) / freedom / width),
            missing=float(missing / (average * width * freedom)),
            lacks_only_weak=lacks_only_weak,
            few_rows=few_rows,
            gram=gram,
            rounding=rounding,
        )

    @cached_property
    def separation(self) -> float:
        """The variance between classes over that within them, as analysis of variance finds it."""
        rows, within = self.distinct, self.average * len(self.origin)
        offsets = self.means - np.average(self.means, axis=0, weights=rows).astype(np.float32)
        between = rows @ np.einsum("ij,ij->i", offsets, offsets) / within - (len(rows) - 1)
        return max(float(between / max(rows.sum() - rows @ rows / rows.sum(), 1)), 0)

    @property
    def share_of_copies(self) -> float:
        """The share of the rows that are copies."""
        return float(1 - self.distinct.sum() / self.counts.sum())

    def ledoit_wolf_ridge(self) -> float:
        """Return the ridge that best estimates the covariance itself, for Gaussian rows.

        It is the odds that the spread of the eigenvalues is only noise.
        """
        diagonal = self.gram.diagonal().astype(float)
        squares = 2 * squared_norm(self.gram) - np.square(diagonal).sum()
        noise = diagonal.sum() ** 2 / self.freedom
        spread = squares - diagonal.sum() ** 2 / len(self.origin)
        return float(noise / max(spread - noise, 1e-9 * noise, 1e-300))

    def whitener(self, ridge: float) -> "Whitener":
        """Factorise ``C`` with this ridge. Raise if it is not positive definite."""
        shift, root = self.freedom * (self.rest + ridge * self.average), self.gram.copy()
        root[np.diag_indices_from(root)] += shift
        _in_place("potrf", root)
        inverse = _in_place("trtri", root if self.few_rows is None else root.copy(), b"N")
        # For each feature beyond the order of L, F'F has an eigenvalue of zero.
        trace = self.freedom * (squared_norm(inverse) + (len(self.origin) - len(root)) / shift)
        if self.few_rows is None:
            return Whitener(inverse, None, sqrt(self.freedom), trace, ridge)
        root[np.diag_indices_from(root)] += sqrt(shift)
        middle = inner(_in_place("trtri", root, b"N").T, inverse.T)
        return Whitener(middle, self.few_rows, sqrt(self.freedom / shift), trace, ridge)


@dataclass(frozen=True, eq=False)
class Whitener:
    """The whitening matrix ``W``: ``scale matrix'``, or ``scale (I - F' matrix' F)``."""

    matrix: Array
    few_rows: Array | None
    scale: float
    precision_trace: float
    """The trace of ``inverse(C)``."""
    ridge: float

    def __call__(self, rows: Array, transposed: bool = False) -> Array:
        """Return ``rows W``, or ``rows W'``."""
        z, matrix = np.multiply(rows, self.scale, order="C", dtype=np.float32), self.matrix
        if self.few_rows is not None:
            along = inner(inner(z, self.few_rows), matrix.T if transposed else matrix)
            return z - inner(along, self.few_rows.T)
        how, width = (b"L", b"U", b"N" if transposed else b"T", b"N"), len(matrix)
        call_blas("trmm", np.float32, *how, width, len(z), 1.0, matrix, width, z, width)
        return z

    def by_row(self, rows: Array) -> Array:
        """Return ``rows W`` a row at a time, so that no row's rounding depends on the others."""
        z = np.multiply(rows, self.scale, order="C", dtype=np.float32)
        if self.few_rows is None:
            return np.array([blas.strmv(self.matrix.T, row, trans=True) for row in z])
        along = inner_by_row(inner_by_row(z, self.few_rows), self.matrix)
        return z - inner_by_row(along, self.few_rows.T)


def _rank(classes: Sequence[Scatter]) -> int:
    """Return the number of rows of these classes' factors."""
    return sum(len(scatter.factor) for scatter in classes)


def _summed_scatter(
    classes: Sequence[Scatter], trace: float, earlier: SharedCovariance | None
) -> tuple[Array, float]:
    """Return ``F'F`` and its ``rounding``. An earlier one is updated if that is as good."""
    width = len(classes[0].mean)
    gram, rounding, gone, new = np.zeros((width, width), np.float32), trace, [], classes
    if earlier and len(earlier.gram) == width:
        same = set(earlier.classes).intersection(classes)
        removed, added = ([c for c in each if c not in same] for each in (earlier.classes, classes))
        total = earlier.rounding + trace + sum(scatter.trace for scatter in removed)
        if _rank(removed + added) < _rank(classes) and total < MOST_ROUNDING * trace:
            gram, rounding, gone, new = earlier.gram.copy(), total, removed, added
    for sign, changed in [(-1.0, gone), (1.0, new)]:
        for some in blocks(len(changed), max(len(classes) // 8, 1)):  # so as not to copy them all
            rows = np.ascontiguousarray(np.vstack([scatter.factor for scatter in changed[some]]))
            operands = width, len(rows), sign, rows, width, 1.0, gram, width
            call_blas("syrk", np.float32, b"U", b"N", *operands)
    return gram, rounding


def _in_place(routine: str, lower: Array, *options: bytes) -> Array:
    """Factorise or invert a lower triangle in place by a LAPACK routine, and return it."""
    failed = np.zeros(1, np.intc)
    call_blas(routine, np.float32, b"U", *options, len(lower), lower, len(lower), failed)
    if failed:
        raise LinAlgError("the shared covariance is not positive definite")
    return lower
