"""Linear readouts, the feature maps under them, and the sharpening of scores into logits."""

from dataclasses import dataclass
from functools import lru_cache
from math import exp, log, sqrt
from typing import Protocol, Self

import numpy as np

from sumfit.core.arrays import Array, Matrix, dense, inner, random_uniform, unit_rows
from sumfit.core.graph import Value
from sumfit.core.readout import Readout, Scores
from sumfit.errors import SumfitError, whole_number
from sumfit.limits import MAX_COLUMNS, MAX_WIDTH

MOST_WEIGHTS = 2**28
RIDGE_SHARPNESS = 12.0
"""Turns least-squares estimates of one-hot labels into rough logits."""


class FeatureMap(Protocol):
    def __call__(self, x: Matrix) -> Array: ...

    def export(self, x: Value) -> Value:
        """The same map, as nodes of an ONNX graph."""


@dataclass(frozen=True, eq=False)
class Linear(Readout):
    features: FeatureMap
    weights: Array
    bias: Array | float
    sharpness: float
    whitened: bool = False
    """Whether this is LDA on whitened features, so that the best score gives a distance."""

    gap: float = 1.0
    """How much higher a class scores on its own learned rows than on others."""

    @property
    def lead(self) -> float:
        return self.sharpness * self.gap

    def read(self, x: Matrix, live: Array) -> Scores:
        features = self.features(x).astype(np.float64, copy=False)
        scores = (inner(features, self.weights) + self.bias)[:, live]
        length = np.einsum("ij,ij->i", features, features) / 2 if self.whitened else 0
        return Scores(scores * self.sharpness, scores.max(axis=1) - length)

    def export(self, x: Value, live: Array) -> Value:
        bias = np.broadcast_to(self.bias, len(self.weights))
        scores = self.features.export(x).cast(np.float64) @ self.weights[live].T + bias[live]
        return (scores * self.sharpness).cast(np.float32)


@dataclass(frozen=True, eq=False)
class Affine:
    origin: Array
    matrix: Array

    def __call__(self, x: Matrix) -> Array:
        return inner(dense(x) - self.origin, self.matrix)

    def export(self, x: Value) -> Value:
        return (x.cast(np.float64) - self.origin) @ self.matrix.T


class UnitLength:
    def __call__(self, x: Matrix) -> Array:
        return unit_rows(x)

    def export(self, x: Value) -> Value:
        return x.cast(np.float64).unit_rows()


@dataclass(frozen=True)
class Projection:
    """``relu(x W)`` in float64. With no ``law``, the features are the input itself.

    ``W`` is standard normal, or uniform within ``1 / sqrt(dim)`` of zero.
    """

    dim: int
    width: int
    seed: int
    law: str | None

    def __post_init__(self) -> None:
        whole_number("number of columns", self.dim, 1, MAX_COLUMNS if self.law else MAX_WIDTH)
        if self.dim * self.width > MOST_WEIGHTS and self.law:
            raise SumfitError(
                f"Projecting {self.dim:,} columns to width {self.width:,} takes over "
                f"{MOST_WEIGHTS:,} weights. Reduce the columns or the width, or use Classifier."
            )

    @property
    def weights(self) -> Array:
        return _weights(self)

    def __call__(self, x: Matrix) -> Array:
        if self.law is None:
            return dense(x)
        features = inner(dense(x), self.weights)
        return np.maximum(features, 0, out=features)

    def export(self, x: Value) -> Value:
        return (x.cast(np.float64) @ self.weights.T).op("Max", 0) if self.law else x


@lru_cache(maxsize=2)
def _weights(projection: Projection) -> Array:
    from scipy.special import ndtri

    dim = projection.dim
    uniform = random_uniform(projection.seed, "relu", projection.width, dim)
    return ndtri(uniform) if projection.law == "normal" else (2 * uniform - 1) / sqrt(dim)


@dataclass(frozen=True, eq=False)
class Sharpness:
    """Logits are scores times ``exp(base[best] + top_slope top + cosine_slope cosine)``.

    ``best`` is the winning class, ``top`` its score, and ``cosine`` that of the row to its mean.
    A tuned readout is ``uniform``. The slopes serve models that were calibrated in format 1.
    """

    base: Array
    top_slope: float
    cosine_slope: float
    unit_means: Array
    """The direction of each class's mean."""

    bounds: tuple[float, float] = (0.5, 4.0)
    """Of the exponent."""

    @classmethod
    def uniform(cls, factor: float, unit_means: Array) -> Self:
        return cls(np.zeros(len(unit_means)), 0, 0, unit_means, (log(factor), log(factor)))

    @property
    def factor(self) -> float:
        """That of a uniform one."""
        return exp(self.bounds[0])

    def logits(self, scores: Array, rows: Array, live: Array) -> tuple[Array, Array]:
        """The logits, and each row's cosine. ``rows`` are in the space of ``unit_means``."""
        best = live[scores.argmax(axis=1)]
        cosines = (unit_rows(rows) * self.unit_means[best]).sum(axis=1)
        power = self.base[best] + self.top_slope * scores.max(axis=1) + self.cosine_slope * cosines
        return scores * np.exp(np.clip(power, *self.bounds))[:, None], cosines

    def export(self, scores: Value, rows: Value, live: Array) -> Value:
        best = scores.best(1)
        cosines = (rows.unit_rows() * best.reshape(-1).pick(self.unit_means[live])).sum()
        power = best.pick(self.base[live]) + scores.max() * self.top_slope
        return scores * (power + cosines * self.cosine_slope).clip(*self.bounds).op("Exp")
