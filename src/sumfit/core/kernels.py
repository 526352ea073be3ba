"""Where the heavy arithmetic of exact sums runs. Every kernel gives the same integers."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike
from scipy.linalg import LinAlgError

from sumfit.core.arrays import Array, blocks, dense, inner
from sumfit.core.expansion import PEAK, Expansion
from sumfit.core.gram import Gram
from sumfit.core.graph import Graph
from sumfit.core.tally import Targets
from sumfit.hardware import check_device, cores, exact_device, onnx_session, uses_torch

BLOCK_ROWS = 1280
"""How many rows are expanded at a time on the CPU."""

INT8_ROWS = 8192
"""How many rows go into one product of 8-bit integers."""

PANEL = 500  # not a power of two, whose strides collide in the cache


class Solver(Protocol):
    def solve(self, rows: Array) -> Array:
        """``rows @ inverse(A)``, for the matrix ``A`` that was factorised."""


class Kernel(ABC):
    @abstractmethod
    def accumulate(self, gram: Gram, expansion: Expansion, rows: Array, targets: Targets) -> Array:
        """Add the features of quantised rows to ``gram`` in place, and return ``targets.sums``.

        The caller sees to it that the Gram's float type holds the result exactly.
        """

    def products(self, left: Array, right: Array) -> Array:
        """``left' right``, for features of few enough rows that a float32 holds it exactly."""
        return inner(left.T, right.T)

    def factorise(self, gram: Gram, penalty: float, dtype: DTypeLike, less: Array) -> Solver:
        """Factorise ``gram - less' less + penalty I``, in at least the precision of ``dtype``."""
        return gram.cholesky(penalty, dtype, less)


@dataclass(frozen=True)
class CpuKernel(Kernel):
    """BLAS in float32, or the CPU's 8-bit dot products, which only ONNX Runtime reaches."""

    int8_work: int = 2048**2 * 4096
    """For fewer rows times squared width, 8-bit products save nothing, and cost about 50 MiB."""

    def accumulate(self, gram: Gram, expansion: Expansion, rows: Array, targets: Targets) -> Array:
        sums = np.zeros((len(targets.labels) + 1, gram.order), np.int64)

        def features_of(block: slice) -> Array:
            features = expansion.expand(rows[block])
            np.add(sums, targets.sums(features, block).astype(np.int64), out=sums)
            return features

        if len(rows) * gram.order**2 < self.int8_work:
            for block in blocks(len(rows), BLOCK_ROWS):
                gram.accumulate(features_of(block))
            return sums
        for span in blocks(len(rows), INT8_ROWS):
            h = np.empty((span.stop - span.start, gram.order), np.int8)
            for block in blocks(len(h), BLOCK_ROWS):
                h[block] = features_of(slice(span.start + block.start, span.start + block.stop))
            _accumulate_int8(gram, h)
        return sums


@dataclass(frozen=True)
class TorchKernel(Kernel):
    """Every product is of 8-bit integers, as tensor cores take them."""

    device: str

    def accumulate(self, gram: Gram, expansion: Expansion, rows: Array, targets: Targets) -> Array:
        import torch

        weights = torch.tensor(expansion.weights, device=self.device)
        square: Any = 0
        sums: Any = 0
        for block in blocks(len(rows), INT8_ROWS):
            q = torch.tensor(rows[block], device=self.device).int()
            # An entry of q can reach 2,048, so it goes in as two digits.
            projections = 64 * torch_inner(q >> 6, weights) + torch_inner(q & 63, weights)
            h = torch.cat(expansion.activate(projections.float()), dim=1).to(torch.int8).T
            member = dense(targets.member[block].T.astype(np.int8), np.int8)
            member = np.vstack([member, np.ones(len(q), np.int8)])
            sums = sums + torch_inner(torch.tensor(member, device=self.device), h).long()
            square = square + torch_inner(h, h).long()
        triangle = square[torch.ones_like(square, dtype=torch.bool).tril()].cpu().numpy()
        gram.entries[:] += Gram.from_triangle(
            gram.order, triangle.astype(gram.entries.dtype)
        ).entries
        return sums.cpu().numpy()

    def products(self, left: Array, right: Array) -> Array:
        import torch

        if not left.size:
            return super().products(left, right)
        both = (torch.tensor(m.T.astype(np.int8), device=self.device) for m in (left, right))
        return torch_inner(*both).cpu().numpy()

    def factorise(self, gram: Gram, penalty: float, dtype: DTypeLike, less: Array) -> Solver:
        import torch

        lower = torch.tensor(gram.lower(), dtype=torch.float64, device=self.device).tril()
        rows = torch.tensor(less, dtype=torch.float64, device=self.device)
        scatter = (lower + lower.tril(-1).T).addmm_(rows.T, rows, alpha=-1)
        scatter.diagonal().add_(penalty)
        factor, failed = torch.linalg.cholesky_ex(scatter)
        if failed:
            raise LinAlgError("the penalised scatter is not positive definite")
        return _TorchCholesky(factor)


CPU = CpuKernel()


def kernel_for(device: str | None) -> Kernel:
    if not uses_torch(device):
        return CPU
    check_device(str(device))
    return CPU if exact_device(str(device)) == "cpu" else TorchKernel(str(device))


@dataclass(frozen=True, eq=False)
class _TorchCholesky:
    factor: Any

    def solve(self, rows: Array) -> Array:
        return self.factor.new_tensor(rows.T).cholesky_solve(self.factor).T.cpu().numpy()


def torch_inner(a: Any, b: Any) -> Any:
    """``a @ b.T`` in int32. CUDA wants over 16 rows and multiples of 8, so both are padded."""
    import torch

    left, right = (
        torch.nn.functional.pad(m.to(torch.int8), (0, -m.shape[1] % 32, 0, -len(m) % 32))
        for m in (a, b)
    )
    return torch._int_mm(left.contiguous(), right.contiguous().T)[: len(a), : len(b)]


def _accumulate_int8(gram: Gram, h: Array) -> None:
    """Add ``h'h`` in place, a panel of the Gram's layout at a time.

    With ``k`` half the order, row j of the layout holds row ``k + j`` of the lower triangle and
    then row j of the first ``k`` columns' upper triangle.
    """
    half = gram.order // 2
    layout = gram.entries.reshape(gram.order - half, -1)
    for panel in blocks(len(layout), PANEL):
        start, stop = panel.start, panel.stop
        lower = _int8_product(h[:, half + start : half + stop], h[:, : half + stop])
        lower[:, half + start :] = np.tril(lower[:, half + start :])
        target = layout[panel, : half + stop]
        np.add(target, lower, out=target, dtype=layout.dtype)
        if start < half:
            upper = _int8_product(h[:, start : min(stop, half)], h[:, start:half])
            upper[:, : len(upper)] = np.triu(upper[:, : len(upper)])
            target = layout[start : start + len(upper), half + 1 + start :]
            np.add(target, upper, out=target, dtype=layout.dtype)


def _int8_product(left: Array, right: Array) -> Array:
    """``left' right``. The fast kernels take one side unsigned, so it is shifted by ``PEAK``."""
    shifted = np.ascontiguousarray((left + PEAK).T).view(np.uint8)
    feed = {"a": shifted, "b": np.ascontiguousarray(right), "z": np.array(PEAK, np.uint8)}
    return _int8_session(os.getpid()).run(None, feed)[0]


@cache
def _int8_session(process: int) -> Any:
    """One for each process, since its threads do not survive a fork."""
    graph = Graph()
    a, b, z = map(graph.input, "abz", (np.uint8, np.int8, np.uint8))
    product = a.op("MatMulInteger", b, z, gives=np.int32)
    return onnx_session(graph.serialise([product]), cores(), arena=False)
