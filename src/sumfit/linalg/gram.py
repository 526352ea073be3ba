"""The Gram matrix ``G = H'H`` of rows ``H``, and solving with ``G + penalty I``.

``G`` is symmetric, of shape (order, order). It is kept in LAPACK's rectangular full packed layout,
which takes half the memory and still runs at the speed of level-3 BLAS.

Products of 8-bit integers run on the CPU or on a torch device. Every such kernel gives the same
integers, so a model does not depend on where it was learned.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from scipy.linalg import LinAlgError, get_lapack_funcs

from sumfit.hardware import check_device, cores, exact_device, onnx_session, uses_torch
from sumfit.linalg import Array, blocks, call_blas
from sumfit.linalg.onnx_graph import Graph

PANEL = 500
"""Rows of a Gram that are updated at a time. A power of two would collide in the cache."""
FLOAT32_PENALTY = 4e-3
"""Under this share of a Gram's diagonal, centring may cancel too many of a float32's digits."""


def triangle_size(order: int) -> int:
    """Return the number of entries on and above the diagonal of a square matrix."""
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
        """Return the Gram of all the rows in these blocks."""
        gram = cls.zeros(order, dtype)
        for rows in row_blocks:
            gram.accumulate(rows)
        return gram

    @classmethod
    def from_triangle(cls, order: int, triangle: Array) -> Self:
        return cls(order, get_lapack_funcs("tpttf", [triangle])(order, triangle)[0])

    def triangle(self) -> Array:
        """Return the upper triangle by columns, so that each leading block is a prefix."""
        return get_lapack_funcs("tfttp", [self.entries])(self.order, self.entries)[0]

    def lower(self) -> Array:
        """Return a square array that is valid in its lower triangle."""
        return get_lapack_funcs("tfttr", [self.entries])(self.order, self.entries)[0].T

    def diagonal(self) -> Array:
        return self.entries[self._diagonal_places()].astype(np.float64)

    def leading(self, order: int) -> Self:
        """Return the top left block, which is the Gram of the first ``order`` columns."""
        if order == self.order:
            return self
        return self.from_triangle(order, self.triangle()[: triangle_size(order)])

    def plus(self, other: Self, weight: float, dtype: DTypeLike) -> Self:
        """Return ``self + weight * other``."""
        entries = np.multiply(other.entries, weight, dtype=dtype)
        entries += self.entries
        return type(self)(self.order, entries)

    def copy(self, dtype: DTypeLike) -> Self:
        return type(self)(self.order, self.entries.astype(dtype))

    def cholesky(self, penalty: float, dtype: DTypeLike, less: Array | None = None) -> "Cholesky":
        """Factorise ``G - less' less + penalty I``. Raise unless it is positive definite."""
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
        """Add ``weight * rows' rows`` in place."""
        dtype, order = self.entries.dtype, self.order
        rows = np.ascontiguousarray(rows, dtype).reshape(len(rows), order)
        operands = order, len(rows), weight, rows, order, 1.0, self.entries
        call_blas("sfrk", dtype, b"N", b"U", b"N", *operands)

    def _diagonal_places(self) -> Array:
        """Return the positions of the diagonal among the packed entries."""
        half, stride = self.order // 2, self.order + 1 - self.order % 2
        j = np.arange(self.order)
        return np.where(j < half, j * stride + half + 1 + j, (j - half) * stride + j)


@dataclass(frozen=True, eq=False)
class Cholesky:
    """The Cholesky factor of a matrix ``A``, in the same layout."""

    order: int
    factor: Array

    def solve(self, rows: Array) -> Array:
        """Return ``rows @ inverse(A)``."""
        dtype, order = self.factor.dtype, self.order
        solved = np.array(rows, dtype, order="C").reshape(len(rows), order)
        if len(rows) == 1 and order > 1:
            self._solve_one(solved[0])
        else:
            failed = np.zeros(1, np.intc)
            operands = order, len(rows), self.factor, solved, order, failed
            call_blas("pftrs", dtype, b"N", b"U", *operands)
        return solved.astype(np.float64)

    def _solve_one(self, row: Array) -> None:
        """Solve one row in place, on the layout's three parts, which ``pftrs`` would copy."""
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


def kernel_device(device: str) -> str | None:
    """Return the torch device that does exact arithmetic for this one, or None if SciPy does."""
    if not uses_torch(device):
        return None
    check_device(str(device))
    return None if exact_device(str(device)) == "cpu" else str(device)


def torch_inner(a: Any, b: Any) -> Any:
    """Return ``a @ b.T`` in int32, for tensors of small integers.

    CUDA wants over 16 rows and multiples of 8, so both are padded.
    """
    import torch

    left, right = (
        torch.nn.functional.pad(m.to(torch.int8), (0, -m.shape[1] % 32, 0, -len(m) % 32))
        for m in (a, b)
    )
    return torch._int_mm(left.contiguous(), right.contiguous().T)[: len(a), : len(b)]


def inner_on_device(a: Array, b: Array, device: str) -> Array:
    """Return ``a @ b.T`` for arrays of small integers, computed on a torch device."""
    import torch

    left, right = (torch.tensor(m.astype(np.int8), device=device) for m in (a, b))
    return torch_inner(left, right).cpu().numpy()


def accumulate_int8(gram: Gram, h: Array, peak: int) -> None:
    """Add ``h'h`` to a Gram in place, with the CPU's 8-bit dot products, for ``|h| <= peak``.

    With ``k`` half the order, row j of the Gram's layout holds row ``k + j`` of the lower triangle
    and then row j of the first ``k`` columns' upper triangle.
    """

    def product(left: Array, right: Array) -> Array:
        # The fast kernels take one side unsigned, so it is shifted by the peak.
        shifted = np.ascontiguousarray((left + peak).T).view(np.uint8)
        feed = {"a": shifted, "b": np.ascontiguousarray(right), "z": np.array(peak, np.uint8)}
        return _int8_session(os.getpid()).run(None, feed)[0]

    half = gram.order // 2
    layout = gram.entries.reshape(gram.order - half, -1)
    for panel in blocks(len(layout), PANEL):
        start, stop = panel.start, panel.stop
        lower = product(h[:, half + start : half + stop], h[:, : half + stop])
        lower[:, half + start :] = np.tril(lower[:, half + start :])
        target = layout[panel, : half + stop]
        np.add(target, lower, out=target, dtype=layout.dtype)
        if start < half:
            upper = product(h[:, start : min(stop, half)], h[:, start:half])
            upper[:, : len(upper)] = np.triu(upper[:, : len(upper)])
            target = layout[start : start + len(upper), half + 1 + start :]
            np.add(target, upper, out=target, dtype=layout.dtype)


@cache
def _int8_session(process: int) -> Any:
    """Return this process's ONNX Runtime session for 8-bit products. None survives a fork."""
    graph = Graph()
    a, b, z = map(graph.input, "abz", (np.uint8, np.int8, np.uint8))
    product = a.op("MatMulInteger", b, z, gives=np.int32)
    return onnx_session(graph.serialise([product]), cores(), arena=False)


@dataclass(frozen=True, eq=False)
class TorchCholesky:
    """The Cholesky factor of a matrix ``A``, on a torch device."""

    root: Any

    def solve(self, rows: Array) -> Array:
        """Return ``rows @ inverse(A)``."""
        return self.root.new_tensor(rows.T).cholesky_solve(self.root).T.cpu().numpy()


Factor: TypeAlias = Cholesky | TorchCholesky


def factorise(gram: Gram, less: Array, penalty: float, device: str | None) -> Factor:
    """Factorise ``gram - less' less + penalty I``, with digits enough. Raise if indefinite."""
    if device is None:
        dtype = np.float32 if penalty > FLOAT32_PENALTY * gram.diagonal().mean() else np.float64
        return gram.cholesky(penalty, dtype, less)
    import torch

    lower = torch.tensor(gram.lower(), dtype=torch.float64, device=device).tril()
    rows = torch.tensor(less, dtype=torch.float64, device=device)
    scatter = (lower + lower.tril(-1).T).addmm_(rows.T, rows, alpha=-1)
    scatter.diagonal().add_(penalty)
    root, failed = torch.linalg.cholesky_ex(scatter)
    if failed:
        raise LinAlgError("the penalised scatter is not positive definite")
    return TorchCholesky(root)
