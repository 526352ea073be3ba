"""Random features of embeddings, as small integers that are the same on every machine.

For a row ``x`` of ``d`` numbers, and rounded random orthogonal bases ``W`` of shape (width, d):

    q = round(32 sqrt(d) x / |x|)            the quantised row
    z = W q / (32 * 8 sqrt(d))               its projections, of unit deviation
    h[j] = 5 z[j]                            for j < d, the linear features
    h[j] = 7 max(|z[j]| - 1, 0) - 1          for j >= d, the hinges

Each feature is rounded and clipped to ``PEAK``. The hinge is even, so no width goes on repeating
the linear part, and any leading run of features is a projection of the whole row.

Every step is exact integer arithmetic held in floats, or one correctly rounded operation, so the
features depend on neither the BLAS, the thread count, the memory layout nor the batch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import ceil, sqrt
from typing import Any, Self

import numpy as np
from scipy import sparse

from sumfit.errors import expect, whole_number
from sumfit.limits import MAX_COLUMNS, MAX_WIDTH
from sumfit.linalg import Array, Matrix, blocks, dense, hash_rows, inner, random_words
from sumfit.linalg.state import RiceCode, RowCode

# Saved models depend on every one of these constants.
PEAK = 15
"""No feature is larger than this in magnitude."""
FLOAT32_ROWS = 2**24 // PEAK**2
"""Up to this many rows, every sum of products is an integer that a float32 holds exactly."""
FOLDED_COLUMNS = 4096
MANTISSA_BITS = 20  # 4,096 squares of 20-bit integers add up exactly in a float64
ROW_DEVIATION = 32
WEIGHT_DEVIATION = 8
LINEAR_SLOPE = 5
HINGE_SLOPE = 7
HINGE_MEAN = 1
LENGTH_SLACK = 2
"""Rounding moves the length of a row's linear features by about a fifth of this."""


@dataclass(frozen=True)
class Expansion:
    """The map from rows of ``dim`` numbers to their first ``width`` features."""

    dim: int
    width: int
    seed: int

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], seed: int) -> Self:
        """Rebuild it from a file's fields, which must have the model's seed."""
        expect(fields["seed"] == seed, "one seed throughout")
        dim = whole_number("number of columns", fields["dim"], 1, MAX_COLUMNS)
        return cls(dim, whole_number("width", fields["width"], 1, MAX_WIDTH), seed)

    @property
    def linear(self) -> int:
        """The number of leading features that are linear, given enough width."""
        return min(self.dim, FOLDED_COLUMNS)

    @property
    def weights(self) -> Array:
        """The bases ``W``."""
        # Rounding up lets streams of slightly different widths share one cached matrix.
        return _bases(self.linear, self.seed, -(-self.width // 512) * 512)[: self.width]

    @property
    def usual_length(self) -> float:
        """The length of a row's linear features, before they are rounded."""
        return LINEAR_SLOPE * sqrt(self.linear)

    @property
    def length_cap(self) -> int:
        """The length that ``cap_lengths`` allows. Rounding takes hardly any embedding past it."""
        return ceil(self.usual_length + LENGTH_SLACK)

    @property
    def row_code(self) -> RowCode:
        """The code of quantised rows. Rounding adds at most a half to each number."""
        return RiceCode(self.linear, (ROW_DEVIATION + 0.51) * sqrt(self.linear))

    def cap_lengths(self, linear: Array) -> Array:
        """Scale down in place, by steps of 2%, any row of linear features that is past the cap.

        A private release adds noise in proportion to the longest row that the sums could hold.
        """

        def too_long(rows: Array) -> Array:
            return np.einsum("ij,ij->i", rows, rows) > self.length_cap**2  # exact: under 2^24

        long = np.flatnonzero(too_long(linear))
        original, percent = linear[long].astype(float), 100
        while len(long):
            percent -= 2
            linear[long] = np.rint(original * percent / 100)
            still = too_long(linear[long])
            long, original = long[still], original[still]
        return linear

    def __call__(self, x: Matrix) -> Array:
        return self.expand(self.quantise(x))

    def prepare(self, x: Matrix) -> tuple[Array, Array]:
        """Return the quantised rows and their fingerprints, in working memory of bounded size."""
        parts = [self.quantise(x[rows]) for rows in blocks(x.shape[0], 1024)]
        return np.concatenate(parts), np.concatenate(list(map(hash_rows, parts)))

    def quantise(self, x: Matrix) -> Array:
        """Return ``q`` for each row, after folding a very wide one to 4,096 columns."""
        if self.dim > FOLDED_COLUMNS:
            x = _to_integers(x) @ count_sketch(self.dim, self.seed)
        whole = _to_integers(dense(x))
        norms = np.sqrt(np.maximum(np.einsum("ij,ij->i", whole, whole), 1))
        whole *= (ROW_DEVIATION * sqrt(self.linear) / norms)[:, None]
        return np.rint(whole).astype(np.int16)

    def project(self, quantised: Array) -> Array:
        """Return ``W q``. Its partial sums are at most about 2^20, so float32 is exact."""
        return inner(quantised, self.weights)

    def expand(self, quantised: Array) -> Array:
        """Return the features ``h`` of quantised rows."""
        features = self.project(quantised)
        for start in range(0, len(features), 32):  # few enough rows to stay in the cache
            rows = features[start : start + 32]
            np.concatenate(self.activate(rows), axis=1, out=rows)
        return features

    def activate(self, projections: Any) -> list[Any]:
        """Return the linear features and the hinges of ``W q``, in NumPy, torch or ONNX."""
        unit, split = ROW_DEVIATION * WEIGHT_DEVIATION * sqrt(self.linear), self.linear
        slope, hinge_slope = (float(np.float32(s / unit)) for s in (LINEAR_SLOPE, HINGE_SLOPE))
        linear = (projections[:, :split] * slope).round().clip(-PEAK, PEAK)
        hinges = abs((projections[:, split : self.width] * hinge_slope).round())
        offset = HINGE_SLOPE + HINGE_MEAN
        return [linear, hinges.clip(HINGE_SLOPE, PEAK + offset) - offset]


def _to_integers(x: Matrix) -> Matrix:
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
def count_sketch(dim: int, seed: int) -> Matrix:
    """Return the matrix that sends each column, with a random sign, to one of 4,096."""
    words = random_words(seed, "fold", dim)
    signs = 1.0 - 2.0 * (words >> np.uint64(63))
    targets = (words % np.uint64(FOLDED_COLUMNS)).astype(np.int32)
    starts = np.arange(dim + 1, dtype=np.int32)
    return sparse.csr_array((signs, targets, starts), shape=(dim, FOLDED_COLUMNS))


def hartley_wave(dim: int) -> Array:
    """Return one period of the Hartley kernel. No value is near enough a tie for libm to matter."""
    angles = 2 * np.pi * np.arange(dim) / dim
    return WEIGHT_DEVIATION * (np.cos(angles) + np.sin(angles))


@lru_cache(maxsize=4)
def _bases(dim: int, seed: int, width: int) -> Array:
    """Return rounded Hartley bases, stacked, each with random signs and order of frequencies."""
    wave = np.rint(hartley_wave(dim)).astype(np.float32)
    positions = np.arange(dim, dtype=np.int32)
    weights = np.empty((width, dim), np.float32)
    for basis, start in enumerate(range(0, width, dim)):
        words = random_words(seed, f"basis{basis}", dim)
        frequencies = np.argsort(words, kind="stable")[: width - start].astype(np.int32)
        signs = np.where(words & np.uint64(1), -1, 1).astype(np.float32)
        weights[start : start + dim] = wave[np.outer(frequencies, positions) % dim] * signs
    return weights
