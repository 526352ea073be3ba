"""The readout of a private release: linear discriminant analysis that allows for the noise.

Rows have length 1. The covariance is taken to be ``A' diag(v) A + ridge I``, for the few axes ``A``
whose variances ``v`` stand out from the noise. For a class whose mean lies ``d`` from the centre:

    w = inverse(covariance) d,    reach = w . d

Only a share of that reach is real, and not noise, so ``w`` is shortened by the root of that share.
The score blends a whitened cosine with the discriminant, as in wide memory.
"""

from math import log
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import svd

from sumfit.linalg import Array, inner
from sumfit.readouts.base import Linear, Scope, centring_loss
from sumfit.sums.private import Covariance, Means, PrivateMeans

# All chosen on held-out training rows of nine data sets, at three amounts of noise.
RIDGE = 0.3
"""The ridge is this times the mean variance, and grows with the noise in the means."""
UNSEEN = 0.01
"""Classes that cannot be told from noise are still taken to lie this far apart, squared."""
SPREAD = 0.5
"""How much classes differ in the share of their offset that is real, and not noise."""
CENTRE_VARIANCE = 0.25
"""In finding the centre, each mean counts by one over its noise plus this."""
LEAST_VARIANCE = 0.02
LEAST_REAL = 0.1
"""A class's real share is at least this times the usual one."""
COSINE_SHARE = 0.5
WITHIN_SHARE = 0.7
"""The share of the covariance along a class's direction that is within classes."""
HIDDEN_DIRECTIONS = 100
"""What it does not show is taken to lie in this many directions, the classes' own among them."""
MOST_LEAD = 3.7
"""A lead in logits stays under this times ``log(classes + 1)``, as real rows have heavy tails."""


def _strong_axes(covariance: Covariance) -> tuple[Array, Array]:
    """Return the directions whose variance stands out from the noise, and those variances.

    Features are random projections, so any rows of the covariance span its strong directions.
    Noise alone has singular values up to a known edge, and lifts those above it.
    """
    values, noise = covariance
    if not len(values):
        return values, noise
    rows, dim = int((np.arange(1, len(values) + 1) / noise).argmax()) + 1, values.shape[1]
    _, sizes, axes = svd(values[:rows], full_matrices=False)
    edge = float(noise[rows - 1]) ** 0.5 * (rows**0.5 + dim**0.5)
    sizes = sizes[sizes > edge].astype(float)
    return axes[: len(sizes)], np.sqrt((sizes**2 - edge**2).clip(0) * dim / rows)


class Offsets(NamedTuple):
    """The classes' means, measured from their centre."""

    centre: Array
    values: Array
    noise: Array
    """What noise adds to each one's squared length."""
    between: float
    """Their usual squared length without it."""

    @classmethod
    def of(cls, means: Means) -> Self:
        dim = means.values.shape[1]
        noise = dim * means.variances.astype(float)
        trust = 1 / (noise + CENTRE_VARIANCE)
        trust /= trust.sum()
        centre = trust @ means.values
        values, noise = means.values - centre, noise * (1 - 2 * trust) + trust**2 @ noise
        trust = trust**2 / (trust @ trust)
        between = trust @ (np.square(values).sum(axis=1) - noise)
        # Less its own error, so that noise alone is not taken for a difference between classes.
        error = float(np.linalg.norm(trust * noise)) * (2 / dim) ** 0.5
        return cls(centre, values, noise, max(between - error, min(error, UNSEEN), 1e-9))


def solve(sums: PrivateMeans) -> Linear:
    """Solve a release's noisy means and covariance into a linear readout."""
    means, counts = sums.means, sums.tally.counts
    (classes, dim), shares = means.values.shape, counts / counts.sum()
    centre, offsets, noise, between = Offsets.of(means)
    axes, strengths = _strong_axes(sums.covariance)
    # The covariance is the strengths along the axes, and the rest of the variance spread evenly.
    total = 1 - np.square(shares @ means.values).sum() + dim * shares**2 @ means.variances
    total = max(total, LEAST_VARIANCE)
    hidden = max(total - strengths.sum(), 0)
    ridge = (hidden + RIDGE * total * (1 + shares @ noise / between)) / dim
    damping = strengths / (strengths + ridge)
    weights = (offsets - inner(inner(offsets, axes) * damping, axes.T)) / ridge

    # A class's reach is its squared distance under that covariance. Only a share of it is real.
    reach = np.einsum("ij,ij->i", weights, offsets).clip(1e-12)
    measured = 1 - noise * (1 - damping.sum() / dim) / ridge / reach
    usual = between / (between + noise)
    real = usual + (measured - usual) / (1 + 2 / dim / (SPREAD * usual) ** 2)
    real = np.maximum(real, LEAST_REAL * usual)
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
    weights /= sums.expansion.usual_length
    sharpness, gap = gap / variance, gap / centring_loss(classes)
    return Linear(sums.expansion, weights, bias, sharpness, gap, _scope_of(means, counts))


def _scope_of(means: Means, counts: Array) -> Scope:
    """Return how far each class's own rows lie. Noise turns its mean away from them."""
    squares = np.einsum("ij,ij->i", means.values, means.values, dtype=float).clip(1e-12)
    real = np.sqrt((1 - means.values.shape[1] * means.variances / squares).clip(1e-6))
    scope = Scope.of_means(means.values * real[:, None], counts.clip(1), 1.0)
    return scope._replace(usual=scope.usual * real)
