"""From embeddings to small integer features, identically on every machine.

Every step is exact integer arithmetic held in floats, or one correctly rounded operation, so the
features depend on neither the BLAS, the thread count, the memory layout nor the batch.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import sqrt

import numpy as np
from scipy import sparse

from sumfit.core.arrays import Array, Matrix, dense, inner, random_words

PEAK = 15
"""No feature is larger than this in magnitude."""

FOLDED_COLUMNS = 4096
MANTISSA_BITS = 20  # 4,096 squares of 20-bit integers add up exactly in a float64
ROW_DEVIATION = 32
WEIGHT_DEVIATION = 8
LINEAR_SLOPE = 5
HINGE_SLOPE = 7
HINGE_MEAN = 1


@dataclass(frozen=True)
class Expansion:
    """``width`` features of a row's direction. Feature j never depends on ``width``.

    With ``z`` the row's projections on random orthogonal bases, at unit deviation, the first
    basis gives ``5 z`` and the later ones ``7 max(|z| - 1, 0) - 1``, rounded and clipped. The
    hinge is even, so no width goes on repeating the linear part, and any leading run of features
    is a projection of the whole row.
    """

    dim: int
    width: int
    seed: int

    @property
    def linear(self) -> int:
        """How many of the leading features are linear, given enough width."""
        return min(self.dim, FOLDED_COLUMNS)

    @property
    def weights(self) -> Array:
        # Rounding up lets streams of slightly different widths share one cached matrix.
        return _weights(self.linear, self.seed, -(-self.width // 512) * 512)[: self.width]

    @property
    def slopes(self) -> Array:
        unit = ROW_DEVIATION * WEIGHT_DEVIATION * sqrt(self.linear)
        slopes = np.full(self.width, HINGE_SLOPE / unit, np.float32)
        slopes[: self.linear] = LINEAR_SLOPE / unit
        return slopes

    @property
    def unit_scale(self) -> float:
        return 1 / (ROW_DEVIATION * WEIGHT_DEVIATION * sqrt(self.linear * self.width))

    def quantise(self, x: Matrix) -> Array:
        """``round(32 sqrt(d) x / |x|)``, after folding a very wide row to 4,096 columns."""
        if self.dim > FOLDED_COLUMNS:
            x = _whole(x) @ folding(self.dim, self.seed)
        whole = _whole(dense(x))
        norms = np.sqrt(np.maximum(np.einsum("ij,ij->i", whole, whole), 1))
        whole *= (ROW_DEVIATION * sqrt(self.linear) / norms)[:, None]
        return np.rint(whole).astype(np.float32)

    def rotated(self, x: Matrix) -> Array:
        """The linear features before they are rounded, scaled so that a row has length about 1."""
        return inner(self.quantise(x), self.weights) * self.unit_scale

    def __call__(self, x: Matrix) -> Array:
        # Partial sums are at most |q| |w|, about 2^20, so the float32 product is exact.
        features = inner(self.quantise(x), self.weights)
        slopes = self.slopes
        for start in range(0, len(features), 16):  # few enough rows to stay in the cache
            rows = features[start : start + 16]
            rows *= slopes
            np.rint(rows, out=rows)
            hinges = rows[:, self.linear :]
            np.abs(hinges, out=hinges)
            np.maximum(hinges, HINGE_SLOPE, out=hinges)
            hinges -= HINGE_SLOPE + HINGE_MEAN
            np.clip(rows, -PEAK, PEAK, out=rows)
        return features


def _whole(x: Matrix) -> Matrix:
    """Scale each row by a power of two, so that its largest entry has 20 bits, and round it."""
    if not sparse.issparse(x):
        x = dense(x)
        _, exponents = np.frexp(np.abs(x).max(axis=1, keepdims=True))
        return np.rint(np.ldexp(x, MANTISSA_BITS - exponents))
    x = x.astype(np.float64)
    _, exponents = np.frexp(abs(x).max(axis=1).toarray().ravel())
    x.data = np.rint(np.ldexp(x.data, np.repeat(MANTISSA_BITS - exponents, np.diff(x.indptr))))
    return x


@lru_cache(maxsize=1)
def folding(dim: int, seed: int) -> Matrix:
    """A count sketch: each column goes, with a random sign, to one of 4,096."""
    words = random_words(seed, "fold", dim)
    signs = 1.0 - 2.0 * (words >> np.uint64(63))
    targets = (words % np.uint64(FOLDED_COLUMNS)).astype(np.int32)
    starts = np.arange(dim + 1, dtype=np.int32)
    return sparse.csr_array((signs, targets, starts), shape=(dim, FOLDED_COLUMNS))


def hartley_wave(dim: int) -> Array:
    """One period of the Hartley kernel. No value is near enough a tie for libm to matter."""
    angles = 2 * np.pi * np.arange(dim) / dim
    return WEIGHT_DEVIATION * (np.cos(angles) + np.sin(angles))


@lru_cache(maxsize=4)
def _weights(dim: int, seed: int, width: int) -> Array:
    """Rounded Hartley bases, each with its own random signs and order of frequencies."""
    wave = np.rint(hartley_wave(dim)).astype(np.float32)
    positions = np.arange(dim, dtype=np.int32)
    weights = np.empty((width, dim), np.float32)
    for basis, start in enumerate(range(0, width, dim)):
        words = random_words(seed, f"basis{basis}", dim)
        frequencies = np.argsort(words, kind="stable")[: width - start].astype(np.int32)
        signs = np.where(words & np.uint64(1), -1, 1).astype(np.float32)
        weights[start : start + dim] = wave[np.outer(frequencies, positions) % dim] * signs
    return weights
