"""Exact sums on a torch device. Every product is of 8-bit integers, as tensor cores take them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from scipy.linalg import LinAlgError

from sumfit.core.arrays import Array, Matrix, blocks, dense
from sumfit.core.classes import Tally, Targets
from sumfit.core.exact import ExactSums
from sumfit.core.expansion import HINGE_MEAN, HINGE_SLOPE, PEAK
from sumfit.core.gram import Gram

BLOCK_ROWS = 8192


def _inner(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """``a @ b.T`` in int32. CUDA wants over 16 rows and multiples of 8, so both are padded."""

    def padded(m: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(
            m.to(torch.int8), (0, -m.shape[1] % 32, 0, -len(m) % 32)
        ).contiguous()

    return torch._int_mm(padded(a), padded(b).T)[: len(a), : len(b)]


@dataclass(frozen=True, eq=False)
class DeviceCholesky:
    factor: torch.Tensor

    def solve(self, rows: Array) -> Array:
        columns = torch.tensor(rows.T, dtype=torch.float64, device=self.factor.device)
        return torch.cholesky_solve(columns, self.factor).T.cpu().numpy()


@dataclass(frozen=True, eq=False)
class DeviceGram:
    """What ``Gram`` does, on a full square of 64-bit integers."""

    square: torch.Tensor
    device: str

    @classmethod
    def of(cls, gram: Any, device: str) -> Self:
        if isinstance(gram, DeviceGram):
            return cls(gram.square.to(device), device)
        lower = torch.tensor(np.tril(gram.lower()).astype(np.int64), device=device)
        return cls(lower + lower.tril(-1).T, device)

    @property
    def order(self) -> int:
        return len(self.square)

    @property
    def entries(self) -> Array:
        return Gram.from_triangle(self.order, self.triangle()).entries

    def triangle(self) -> Array:
        return (
            self.square[torch.ones_like(self.square, dtype=torch.bool).tril()]
            .double()
            .cpu()
            .numpy()
        )

    def diagonal(self) -> Array:
        return self.square.diagonal().double().cpu().numpy()

    def leading(self, order: int) -> Self:
        return replace(self, square=self.square[:order, :order])

    def plus(self, other: Any, weight: int, dtype: object) -> Self:
        return replace(self, square=self.square + weight * self.of(other, self.device).square)

    def cholesky(self, penalty: float, dtype: object, less: Array) -> DeviceCholesky:
        rows = torch.tensor(less, dtype=torch.float64, device=self.device)
        scatter = self.square.double().addmm_(rows.T, rows, alpha=-1)
        scatter.diagonal().add_(penalty)
        factor, failed = torch.linalg.cholesky_ex(scatter)
        if failed:
            raise LinAlgError("the penalised scatter is not positive definite")
        return DeviceCholesky(factor)


class DeviceSums(ExactSums):
    """Rows are quantised on the host, and all that follows is the same integers on the device."""

    settled: Any

    @classmethod
    def of(cls, sums: ExactSums, device: str) -> Self:
        gram: Any = DeviceGram.of(sums.gram(), device)
        return cls(sums.expansion, sums.tally, gram)

    def summed(self, x: Matrix, targets: Targets, weight: int) -> tuple[Tally, Any]:
        device, expansion = self.settled.device, self.expansion
        weights, slopes = (
            torch.tensor(a, device=device) for a in (expansion.weights, expansion.slopes)
        )
        square, sums = self.gram().square.clone(), 0  # type: ignore[attr-defined]
        for rows in blocks(targets.rows, BLOCK_ROWS):
            q = torch.tensor(expansion.quantise(x[rows]), device=device).int()
            # An entry of q can reach 2,048, so it goes in as two digits.
            projections = 64 * _inner(weights, q >> 6) + _inner(weights, q & 63)
            h = (projections.float() * slopes[:, None]).round()
            h[expansion.linear :] = h[expansion.linear :].abs().clamp(min=HINGE_SLOPE) - (
                HINGE_SLOPE + HINGE_MEAN
            )
            h = h.clamp(-PEAK, PEAK).to(torch.int8)
            member = np.vstack(
                [dense(targets.member[rows].T.astype(np.int8), np.int8), np.ones(len(q), np.int8)]
            )
            sums = sums + _inner(torch.tensor(member, device=device), h).long()
            square += weight * _inner(h, h).long()
        return Tally.of(targets, torch.as_tensor(sums).cpu().numpy()), DeviceGram(square, device)
