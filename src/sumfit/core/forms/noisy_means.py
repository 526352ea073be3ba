"""The readout of a private release: discriminant analysis that allows for the noise."""

from math import log
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import svd

from sumfit.core.arrays import Array, inner
from sumfit.core.linear import FeatureMap, Linear

# All chosen on held-out training rows of nine data sets, at three amounts of noise.
RIDGE = 0.3
"""In units of the mean variance. It grows with the noise in the means."""

UNSEEN = 0.01
"""Classes that cannot be told from noise are still taken to lie this far apart, squared."""

SPREAD = 0.5
"""How much classes differ in the share of their offset that is real, and not noise."""

COSINE_SHARE = 0.5
WITHIN_SHARE = 0.7
"""Of the variance that the covariance shows along a class's direction."""

HIDDEN_DIRECTIONS = 100
"""What it does not show is taken to lie in this many directions, the classes' own among them."""

MOST_LEAD = 3.7
"""Times the logarithm of the classes, in logits. Real rows have heavier tails than Gaussians."""


class Means(NamedTuple):
    values: Array
    variances: Array
    """Of each number in a class's mean."""

    weights: Array
    """How much each counts in a merge."""


class Covariance(NamedTuple):
    """The first rows, if any, of the covariance within the classes."""

    values: Array
    variances: Array
    """Of each number in a row."""

    def plus(self, other: Self) -> Self:
        longer, shorter = sorted((self, other), key=lambda own: -len(own.values))
        values, variances = (own.astype(float) for own in longer)
        both = slice(len(shorter.values))
        share = variances[both] / (variances[both] + shorter.variances)
        values[both] += share[:, None] * (shorter.values - values[both])
        variances[both] = share * shorter.variances
        return type(self)(values, variances)

    def strong_axes(self) -> tuple[Array, Array]:
        """The directions whose variance stands out from the noise, and those variances.

        Features are random projections, so any rows of the covariance span its strong directions.
        Noise alone has singular values up to a known edge, and lifts those above it.
        """
        if not len(self.values):
            return self.values, self.variances
        rows = int((np.arange(1, len(self.values) + 1) / self.variances).argmax()) + 1
        (_, sizes, axes), dim = svd(self.values[:rows], False), self.values.shape[1]
        edge = float(self.variances[rows - 1]) ** 0.5 * (rows**0.5 + dim**0.5)
        sizes = sizes[sizes > edge].astype(float)
        return axes[: len(sizes)], np.sqrt((sizes**2 - edge**2).clip(0) * dim / rows)


class Offsets(NamedTuple):
    """The classes' means, measured from their centre."""

    centre: Array
    values: Array
    noise: Array
    """What that adds to each one's squared length."""

    between: float
    """Their usual squared length without it."""

    @classmethod
    def of(cls, means: Means) -> Self:
        dim = means.values.shape[1]
        noise = dim * means.variances.astype(float)
        trust = 1 / (noise + 0.25)
        trust /= trust.sum()
        centre = trust @ means.values
        values, noise = means.values - centre, noise * (1 - 2 * trust) + trust**2 @ noise
        trust = trust**2 / (trust @ trust)
        between = trust @ (np.square(values).sum(axis=1) - noise)
        # Less its own error, so that noise alone is not taken for a difference between classes.
        error = float(np.linalg.norm(trust * noise)) * (2 / dim) ** 0.5
        return cls(centre, values, noise, max(between - error, min(error, UNSEEN), 1e-9))


def noisy_readout(
    features: FeatureMap, means: Means, counts: Array, covariance: Covariance
) -> Linear:
    """For rows of length 1. A class's direction is shortened as far as it is noise."""
    (classes, dim), shares = means.values.shape, counts / counts.sum()
    centre, offsets, noise, between = Offsets.of(means)
    axes, strengths = covariance.strong_axes()
    # The covariance is the strengths along the axes, and the rest of the variance spread evenly.
    total = max(
        1 - np.square(shares @ means.values).sum() + dim * shares**2 @ means.variances, 0.02
    )
    hidden = max(total - strengths.sum(), 0)
    ridge = (hidden + RIDGE * total * (1 + shares @ noise / between)) / dim
    damping = strengths / (strengths + ridge)
    weights = (offsets - inner(inner(offsets, axes) * damping, axes.T)) / ridge

    # A class's reach is its squared distance under that covariance. Only a share of it is real.
    reach = np.einsum("ij,ij->i", weights, offsets).clip(1e-12)
    own, usual = 1 - noise * (1 - damping.sum() / dim) / ridge / reach, between / (between + noise)
    real = np.maximum(usual + (own - usual) / (1 + 2 / dim / (SPREAD * usual) ** 2), usual / 10)
    reach *= real
    cosine = COSINE_SHARE * max(1 - 2 / classes, 0)
    scales = real**0.5 * (cosine * np.sqrt(shares @ reach / reach) + 1 - cosine)
    weights *= scales[:, None]
    bias = -weights @ centre - (1 - cosine) * reach * real / 2

    # Scores become logits by the gap to a row's own class, over their variance within a class.
    gap, lengths = shares @ (reach * scales), np.square(weights).sum(axis=1)
    shown = np.square(inner(weights, axes)) @ strengths + lengths * hidden / dim
    lengths -= scales**2 * noise * (1 - len(axes) / dim) / ridge**2
    unshown = lengths.clip(0) * hidden**2 / total / HIDDEN_DIRECTIONS
    variance = shares @ (WITHIN_SHARE * shown + unshown) + gap**2 / MOST_LEAD / log(classes + 1)
    return Linear(features, weights, bias, gap / variance, gap=gap / max(1 - 1 / classes, 0.5))
