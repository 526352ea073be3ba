"""From embeddings to small integer features, identically on every machine.

Every step is exact integer arithmetic held in floats, or one correctly rounded operation, so the
features depend on neither the BLAS, the thread count, the memory layout nor the batch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import ceil, log, sqrt
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.linalg import eigvalsh

from sumfit.core.arrays import Array, Matrix, blocks, dense, hash_rows, inner, random_words
from sumfit.core.graph import Value
from sumfit.errors import expect, whole_number
from sumfit.limits import MAX_COLUMNS, MAX_WIDTH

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
    """``width`` features of a row's direction. Feature j never depends on ``width``.

    With ``z`` the row's projections on random orthogonal bases, at unit deviation, the first
    basis gives ``5 z`` and the later ones ``7 max(|z| - 1, 0) - 1``, rounded and clipped. The
    hinge is even, so no width goes on repeating the linear part, and any leading run of features
    is a projection of the whole row.
    """

    dim: int
    width: int
    seed: int

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], seed: int) -> Self:
        expect(fields["seed"] == seed, "one seed throughout")
        dim = whole_number("number of columns", fields["dim"], 1, MAX_COLUMNS)
        return cls(dim, whole_number("width", fields["width"], 1, MAX_WIDTH), seed)

    @property
    def linear(self) -> int:
        """How many of the leading features are linear, given enough width."""
        return min(self.dim, FOLDED_COLUMNS)

    @property
    def weights(self) -> Array:
        # Rounding up lets streams of slightly different widths share one cached matrix.
        return _weights(self.linear, self.seed, -(-self.width // 512) * 512)[: self.width]

    @property
    def unit_scale(self) -> float:
        """The factor that gives the projections of a row a length of about 1."""
        return 1 / (ROW_DEVIATION * WEIGHT_DEVIATION * sqrt(self.linear * self.width))

    @property
    def usual_length(self) -> float:
        """That of a row's linear features."""
        return LINEAR_SLOPE * sqrt(self.linear)

    @property
    def worst_length(self) -> float:
        """No row's linear features are longer. docs/privacy.md derives this bound."""
        root = sqrt(self.linear)
        stretch = _largest_singular_value(self.linear, self.seed) / (WEIGHT_DEVIATION * root)
        quantised = (ROW_DEVIATION + 0.5) / ROW_DEVIATION
        return (LINEAR_SLOPE * stretch * quantised + 0.5) * root * (1 + 1e-5)

    @property
    def length_cap(self) -> int:
        """What ``capped`` keeps them to. Rounding takes hardly any embedding past it."""
        return ceil(self.usual_length + LENGTH_SLACK)

    def capped(self, linear: Array) -> Array:
        """Linear features, with any row that is past the cap scaled down in place, by 2% steps.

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
        """The quantised rows and their fingerprints, in working memory of bounded size."""
        parts = [self.quantise(x[rows]) for rows in blocks(x.shape[0], 1024)]
        return np.concatenate(parts), np.concatenate(list(map(hash_rows, parts)))

    def quantise(self, x: Matrix) -> Array:
        """``round(32 sqrt(d) x / |x|)``, after folding a very wide row to 4,096 columns."""
        if self.dim > FOLDED_COLUMNS:
            x = _to_integers(x) @ _folding(self.dim, self.seed)
        whole = _to_integers(dense(x))
        norms = np.sqrt(np.maximum(np.einsum("ij,ij->i", whole, whole), 1))
        whole *= (ROW_DEVIATION * sqrt(self.linear) / norms)[:, None]
        return np.rint(whole).astype(np.int16)

    def project(self, quantised: Array) -> Array:
        """Partial sums are at most ``|q| |w|``, about 2^20, so the float32 product is exact."""
        return inner(quantised, self.weights)

    def expand(self, quantised: Array) -> Array:
        features = self.project(quantised)
        for start in range(0, len(features), 32):  # few enough rows to stay in the cache
            rows = features[start : start + 32]
            np.concatenate(self.activate(rows), axis=1, out=rows)
        return features

    def activate(self, projections: Any) -> list[Any]:
        """The linear features and the hinges, for float32 in NumPy, torch or an ONNX graph."""
        unit, split = ROW_DEVIATION * WEIGHT_DEVIATION * sqrt(self.linear), self.linear
        slope, hinge_slope = (float(np.float32(s / unit)) for s in (LINEAR_SLOPE, HINGE_SLOPE))
        linear = (projections[:, :split] * slope).round().clip(-PEAK, PEAK)
        hinges = abs((projections[:, split : self.width] * hinge_slope).round())
        offset = HINGE_SLOPE + HINGE_MEAN
        return [linear, hinges.clip(HINGE_SLOPE, PEAK + offset) - offset]

    def export(self, x: Value) -> Value:
        linear, hinges = self.activate(self.export_projections(x))
        return linear.op("Concat", hinges, axis=1)

    def export_projections(self, x: Value) -> Value:
        """``project(quantise(x))`` in ONNX, which has neither ``frexp`` nor sparse products."""

        def to_integers(x: Value) -> Value:
            # The nudge puts an exact power of two on the right side of the floor.
            exponent = (abs(x).max().op("Max", 1e-200).op("Log") / log(2) + 1e-11).op("Floor") + 1
            return (x * x.like(2).op("Pow", x.like(MANTISSA_BITS) - exponent)).round()

        x = x.cast(np.float64)
        if self.dim > FOLDED_COLUMNS:
            folding, shape = _folding(self.dim, self.seed), x.op("Shape", gives=np.int64)
            targets = x.graph.constant(folding.indices, np.int64).op("Expand", shape)
            signed, zeros = to_integers(x) * folding.data, x.max() * np.zeros(FOLDED_COLUMNS)
            x = zeros.op("ScatterElements", targets, signed, axis=1, reduction="add")
        whole = to_integers(x)
        norms = (whole * whole).sum().op("Max", 1).op("Sqrt")
        quantised = (whole * (x.like(ROW_DEVIATION * sqrt(self.linear)) / norms)).round()
        return quantised.cast(np.float32) @ self.weights.T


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
def _folding(dim: int, seed: int) -> Matrix:
    """A count sketch: each column goes, with a random sign, to one of 4,096."""
    words = random_words(seed, "fold", dim)
    signs = 1.0 - 2.0 * (words >> np.uint64(63))
    targets = (words % np.uint64(FOLDED_COLUMNS)).astype(np.int32)
    starts = np.arange(dim + 1, dtype=np.int32)
    return sparse.csr_array((signs, targets, starts), shape=(dim, FOLDED_COLUMNS))


@lru_cache(maxsize=4)
def _largest_singular_value(dim: int, seed: int) -> float:
    """Of the basis of the linear features."""
    basis = Expansion(dim, dim, seed).weights.astype(float)
    return sqrt(eigvalsh(inner(basis, basis))[-1])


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
