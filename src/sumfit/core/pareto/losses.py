"""Losses that have a quadratic upper bound of fixed curvature."""

from dataclasses import dataclass
from math import inf
from typing import Protocol, runtime_checkable

import numpy as np
from scipy.special import expit, logsumexp

from sumfit.core.arrays import Array, softmax
from sumfit.errors import SumfitError


@runtime_checkable
class Loss(Protocol):
    """A convex loss that is never negative. Scores and targets are both rows by outputs.

    A classifier's targets are one-hot, or with two classes a single column of 0 and 1.
    """

    def value(self, scores: Array, targets: Array) -> Array:
        """Each row's loss."""

    def gradient(self, scores: Array, targets: Array) -> Array:
        """Its derivative by each score."""

    def curvature(self, outputs: int) -> float:
        """A number that no eigenvalue of a row's Hessian ever exceeds."""


@dataclass(frozen=True)
class Squared:
    """The mean squared error over the outputs. It is its own bound."""

    def value(self, scores: Array, targets: Array) -> Array:
        return np.square(scores - targets).mean(axis=1)

    def gradient(self, scores: Array, targets: Array) -> Array:
        return 2 * (scores - targets) / scores.shape[1]

    def curvature(self, outputs: int) -> float:
        return 2 / outputs


@dataclass(frozen=True)
class Logistic:
    """Cross-entropy. The curvature is 1/4 for one logit, and Böhning's 1/2 for a softmax."""

    def value(self, scores: Array, targets: Array) -> Array:
        if scores.shape[1] == 1:
            return np.logaddexp(0, scores * (1 - 2 * targets))[:, 0]
        return logsumexp(scores, axis=1) - (scores * targets).sum(axis=1)

    def gradient(self, scores: Array, targets: Array) -> Array:
        return (expit(scores) if scores.shape[1] == 1 else softmax(scores)) - targets

    def curvature(self, outputs: int) -> float:
        return 0.25 if outputs == 1 else 0.5


@dataclass(frozen=True)
class Huber:
    """Half the squared error up to ``delta``, in the target's units, and linear beyond it."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.delta < inf:
            raise SumfitError(f"Huber's delta is {self.delta}. Give a positive number.")

    def value(self, scores: Array, targets: Array) -> Array:
        errors = np.abs(scores - targets)
        near = np.minimum(errors, self.delta)
        return (near * (errors - near / 2)).mean(axis=1)

    def gradient(self, scores: Array, targets: Array) -> Array:
        return np.clip(scores - targets, -self.delta, self.delta) / scores.shape[1]

    def curvature(self, outputs: int) -> float:
        return 1 / outputs
