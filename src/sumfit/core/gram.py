"""A symmetric matrix in half the memory, with level-3 BLAS speed: LAPACK's RFP layout."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike
from scipy.linalg import LinAlgError, get_lapack_funcs

from sumfit.core.arrays import Array, call_blas


def _lapack(name: str, entries: Array) -> Any:
    return get_lapack_funcs(name, (entries,))


def triangle_size(order: int) -> int:
    return order * (order + 1) // 2


@dataclass(frozen=True, eq=False)
class Gram:
    """A sum of outer products of rows. Only ``accumulate`` changes one in place."""

    order: int
    entries: Array

    @classmethod
    def zeros(cls, order: int, dtype: DTypeLike) -> Self:
        return cls(order, np.zeros(triangle_size(order), dtype))

    @classmethod
    def of(cls, order: int, row_blocks: Iterable[Array], dtype: DTypeLike) -> Self:
        gram = cls.zeros(order, dtype)
        for rows in row_blocks:
            gram.accumulate(rows)
        return gram

    @classmethod
    def from_triangle(cls, order: int, triangle: Array) -> Self:
        return cls(order, _lapack("tpttf", triangle)(order, triangle)[0])

    def triangle(self) -> Array:
        """The upper triangle by columns, so that each leading block is a prefix."""
        return _lapack("tfttp", self.entries)(self.order, self.entries)[0]

    def lower(self) -> Array:
        """A square array that is valid in its lower triangle."""
        return _lapack("tfttr", self.entries)(self.order, self.entries)[0].T

    def diagonal(self) -> Array:
        return self.entries[self._diagonal_places()].astype(np.float64)

    def leading(self, order: int) -> Self:
        if order == self.order:
            return self
        return self.from_triangle(order, self.triangle()[: triangle_size(order)])

    def plus(self, other: Self, weight: float, dtype: DTypeLike) -> Self:
        entries = np.multiply(other.entries, weight, dtype=dtype)
        entries += self.entries
        return type(self)(self.order, entries)

    def copy(self, dtype: DTypeLike) -> Self:
        return type(self)(self.order, self.entries.astype(dtype))

    def cholesky(self, penalty: float, dtype: DTypeLike, less: Array | None = None) -> "Cholesky":
        """Factorise ``G - less' less + penalty I``."""
        work = self.copy(dtype)
        if less is not None:
            work.accumulate(less, -1.0)
        work.entries[self._diagonal_places()] += penalty
        failed = np.zeros(1, np.intc)
        call_blas("pftrf", dtype, b"N", b"U", self.order, work.entries, failed)
        if failed:
            raise LinAlgError("the penalised scatter is not positive definite")
        return Cholesky(self.order, work.entries)

    def accumulate(self, rows: Array, weight: float = 1.0) -> None:
        dtype, order = self.entries.dtype, self.order
        rows = np.ascontiguousarray(rows, dtype).reshape(len(rows), order)
        operands = order, len(rows), weight, rows, order, 1.0, self.entries
        call_blas("sfrk", dtype, b"N", b"U", b"N", *operands)

    def _diagonal_places(self) -> Array:
        half, stride = self.order // 2, self.order + 1 - self.order % 2
        j = np.arange(self.order)
        return np.where(j < half, j * stride + half + 1 + j, (j - half) * stride + j)


@dataclass(frozen=True, eq=False)
class Cholesky:
    order: int
    factor: Array

    def solve(self, rows: Array) -> Array:
        """``rows @ inverse(A)``, for the matrix ``A`` that was factorised."""
        dtype, order = self.factor.dtype, self.order
        solved = np.array(rows, dtype, order="C").reshape(len(rows), order)
        if len(rows) == 1 and order > 1:
            self._solve_one(solved[0])
        else:
            failed = np.zeros(1, np.intc)
            call_blas(
                "pftrs", dtype, b"N", b"U", order, len(rows), self.factor, solved, order, failed
            )
        return solved.astype(np.float64)

    def _solve_one(self, row: Array) -> None:
        """In place, on the layout's two triangles and rectangle, which ``pftrs`` would copy."""
        half, stride = self.order // 2, self.order + 1 - self.order % 2
        dtype, head, tail = row.dtype, row[:half], row[half:]
        first, second = (self.factor[half + 1 :], stride), (self.factor[half:], stride)
        between = half, len(tail), -1.0, self.factor, stride
        call_blas("trsv", dtype, b"L", b"N", b"N", half, *first, head, 1)
        call_blas("gemv", dtype, b"T", *between, head, 1, 1.0, tail, 1)
        call_blas("trsv", dtype, b"U", b"T", b"N", len(tail), *second, tail, 1)
        call_blas("trsv", dtype, b"U", b"N", b"N", len(tail), *second, tail, 1)
        call_blas("gemv", dtype, b"N", *between, tail, 1, 1.0, head, 1)
        call_blas("trsv", dtype, b"L", b"T", b"N", half, *first, head, 1)
