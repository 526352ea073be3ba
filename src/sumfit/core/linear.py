"""A readout that is linear in some features, and the papers' random ReLU features."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import sqrt

import numpy as np

from sumfit.core.arrays import Array, Matrix, dense, inner, random_uniform
from sumfit.core.summary import Reading, Readout
from sumfit.errors import SumfitError

MOST_WEIGHTS = 2**28
RIDGE_SHARPNESS = 12.0
"""Turns least-squares estimates of one-hot labels into rough logits."""


@dataclass(frozen=True, eq=False)
class Linear(Readout):
    features: Callable[[Matrix], Array]
    weights: Array
    bias: Array | float
    sharpness: float
    whitened: bool = False
    """Whether this is LDA on whitened features, so that the best score gives a distance."""

    def read(self, x: Matrix, live: Array) -> Reading:
        features = self.features(x).astype(np.float64, copy=False)
        scores = (inner(features, self.weights) + self.bias)[:, live]
        length = np.einsum("ij,ij->i", features, features) / 2 if self.whitened else 0
        return Reading(scores * self.sharpness, scores.max(axis=1) - length)


@dataclass(frozen=True, eq=False)
class Affine:
    origin: Array
    matrix: Array

    def __call__(self, x: Matrix) -> Array:
        return inner(dense(x) - self.origin, self.matrix)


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


@lru_cache(maxsize=2)
def _weights(projection: Projection) -> Array:
    from scipy.special import ndtri

    dim = projection.dim
    uniform = random_uniform(projection.seed, "relu", projection.width, dim)
    return ndtri(uniform) if projection.law == "normal" else (2 * uniform - 1) / sqrt(dim)
