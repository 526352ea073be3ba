"""The readout of exact and compact memory: a Gaussian for each class, then a run-off.

All is in coordinates ``z``, whitened by the shared covariance with the ridge that tuning chose.
Class c has the mean ``m`` and the covariance ``V = I + CLASS_SHARE s G'G``. ``G``, of shape (rank,
axes), is its leading directions per row, damped where all rows together vary little: there they are
mostly noise. ``s = (1 - RIVALS / classes)^3``, since among few classes such detail only hurts.

    score = -(shrinkage (z - m)' inverse(V) (z - m) + log det V) / reach

``reach`` is the means' mean squared length. The best ``RIVALS`` classes are then scored again under
one covariance, ``I`` plus their scatters. That is linear discriminant analysis among just those
classes, so it weighs the directions that tell them apart. The logits are the scores times a factor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp
from typing import Self

import numpy as np
from scipy.linalg import blas, lapack

from sumfit.linalg import Array, Matrix, blocks, inner, softmax
from sumfit.readouts import base
from sumfit.readouts.base import Estimate, FeatureMap, Readout, Scores
from sumfit.readouts.tuning import TOO_FEW_ROWS, SharedCovariance, Trial, distance_shrinkage, tune
from sumfit.sums.scatter import LEADING, Scatter

# All of these were chosen on held-out training rows of eight data sets.
CLASS_SHARE = 0.55
DAMPING = 0.45
"""A direction is halved where all rows vary this much, as a share of the typical variance."""
PRIOR_ROWS = 5
"""A class's scatter is divided by its rows and this many more."""
PULL = 0.9
"""Inputs are drawn this far towards the centre, where a typical miss lies. That only hurts among
small classes, so it fades with their rows."""
RIVALS, RIVAL_RANK = 3, 32
RIVAL_SCATTER, RIVAL_SHARPNESS = 2.5, 5.0
"""The rivals' scatters weigh this much in all, shared by a softmax this sharp of their scores."""
RUN_OFF_SHARE = 0.65
# The logarithm of the sharpness that suits real rows, over that which suits the tuning's trial.
BOOST = -0.275
BOOST_BY_SCATTER = 0.44
"""Classes' scatters, which the trial leaves out, widen the lead of the right class."""
BOOST_BY_SMALL_CLASSES = 2
"""Rows of very small classes do worse in the trial, since each leaves its class a row short."""
BOOST_BY_MISSING = -0.5
"""Pseudo-samples are easier than real rows where strong directions are missing."""


def solve(features: FeatureMap, classes: Sequence[Scatter], lacks_only_weak: bool) -> "Gaussians":
    """Fit the readout to each class's scatter, with the ridge and sharpness that tuning finds.

    ``lacks_only_weak`` says that what the factors lack is each class's weakest directions.
    """
    shared = SharedCovariance.of(classes, lacks_only_weak)
    share, rows = max(1 - RIVALS / len(classes), 0) ** 3, shared.distinct
    ranks = [len(scatter.leading) for scatter in classes]
    reliance = share * float(np.average(ranks, weights=rows)) / LEADING
    ridge, sharpness, trial = tune(shared, classes, reliance)
    pull = PULL ** min(float(np.average(rows, weights=rows)) / LEADING, 1)
    smallness = float(np.average(1 / rows, weights=rows).clip(0, 0.5))
    boost = BOOST + BOOST_BY_SCATTER * reliance + BOOST_BY_SMALL_CLASSES * smallness**2
    boost += 0 if lacks_only_weak else BOOST_BY_MISSING * shared.missing
    sharpness *= shared.reach(ridge) * exp(boost) / pull
    return Gaussians.of(features, classes, shared, share, ridge, pull, sharpness, trial)


@dataclass(frozen=True, eq=False)
class Gaussians(Readout):
    """The readout, with each class's ``inverse(V)`` held as the identity less a few ``axes``."""

    features: FeatureMap
    origin: Array
    whitener: Array
    lengths: tuple[Array, float]
    """A row's squared length weighs the squares of its whitened and of its plain features so."""
    means: Array
    starts: Array
    """Class c's rows of the next three arrays run from ``starts[c]`` to ``starts[c + 1]``."""
    axes: Array
    """A squared distance is the whitened one less its part on these."""
    means_on_axes: Array
    factors: Array
    """The undamped ``G``. They end in a row of zeros, for the directions that a rival lacks."""
    shrinkage: Array
    log_determinants: Array
    reach: float
    unit_means: Array
    sharpness: float
    trial: Trial | None
    sharpening: Sequence[float] | None = None

    @classmethod
    def of(
        cls,
        features: FeatureMap,
        classes: Sequence[Scatter],
        shared: SharedCovariance,
        share: float,
        ridge: float,
        pull: float,
        sharpness: float,
        trial: Trial | None,
    ) -> Self:
        """Whiten the classes with this ridge. ``share`` is the ``s`` of the equations."""
        leading = [scatter.leading[: LEADING if share else 0] for scatter in classes]
        ranks = np.array([len(directions) for directions in leading])
        along, across = shared.precisions(ridge)
        whitener, means = shared.axes * np.sqrt(along)[:, None], shared.means * np.sqrt(along)
        starts, width = np.cumsum([0, *ranks]), len(shared.origin)
        factors = inner(np.vstack([*leading, np.zeros((1, width), np.float32)]), whitener)
        factors[:-1] *= np.repeat(np.sqrt(share / (shared.distinct + PRIOR_ROWS)), ranks)[:, None]

        total = shared.variances + np.square(shared.means).mean(axis=0)
        typical = (total.sum() + shared.rest * (width - len(total))) / width
        damping = total / (total + DAMPING * typical) * CLASS_SHARE**0.5
        axes = factors[:-1] * damping.astype(np.float32)
        means_on_axes, log_determinants = np.zeros(len(axes), np.float32), np.zeros(len(classes))
        for c in np.flatnonzero(ranks):
            rows = slice(starts[c], starts[c + 1])
            axes[rows], log_determinants[c] = _woodbury(axes[rows], axes[rows])
            means_on_axes[rows] = np.einsum("rw,w->r", axes[rows], means[c])
        return cls(
            features,
            origin=shared.origin,
            whitener=pull * whitener,
            lengths=(1 - across / along.astype(float), pull**2 * across),
            means=means,
            starts=starts,
            axes=axes,
            means_on_axes=means_on_axes,
            factors=factors,
            shrinkage=distance_shrinkage(shared.distinct),
            log_determinants=log_determinants,
            reach=shared.reach(ridge),
            unit_means=np.array([scatter.direction for scatter in classes]),
            sharpness=sharpness,
            trial=trial,
            sharpening=trial.damping if trial else None,
        )

    @property
    def lead(self) -> float:
        """A class's mean is two reaches from another's, and more among few classes."""
        return 2 * self.sharpness / base.centring_loss(len(self.means))

    def estimate(self, log_prior: Array) -> Estimate:
        return self.trial.estimate(log_prior) if self.trial else Estimate(None, TOO_FEW_ROWS)

    def read(self, x: Matrix, live: Array) -> Scores:
        """Score rows. One is familiar if it points at its class, which explains its length.

        Products are in float64. In float32, BLAS would round a row differently from batch to
        batch, and its probabilities would depend on its neighbours.
        """
        h = self.features(x)
        centred = h.astype(np.float64) - self.origin
        z = inner(centred, self.whitener)
        length = (z * z * self.lengths[0]).sum(axis=1)
        length += np.square(centred).sum(axis=1) * self.lengths[1]
        scores = self._first_scores(z, length)
        if len(self.axes):
            self._run_off(z, length, scores)
        scores = scores[:, live]
        explained = scores.max(axis=1) * self.reach / (length + 1)
        cosines = base.cosines_to_best(h, self.unit_means, scores, live)
        return Scores(scores * self.sharpness, 1 + explained + cosines)

    def _first_scores(self, z: Array, length: Array) -> Array:
        """Return the scores before the run-off, for whitened rows of these squared lengths."""
        distances = length[:, None] - 2 * inner(z, self.means) + np.square(self.means).sum(axis=1)
        ranked = np.flatnonzero(np.diff(self.starts))
        for block in blocks(len(ranked), 16):
            starts = self.starts[ranked[block]]
            rows = slice(starts[0], self.starts[ranked[block][-1] + 1])
            along = inner(z, self.axes[rows]) - self.means_on_axes[rows]
            distances[:, ranked[block]] -= np.add.reduceat(along**2, starts - starts[0], axis=1)
        return -(distances * self.shrinkage + self.log_determinants) / self.reach

    def direction_rows(self, classes: Array, most: int) -> Array:
        """Return the rows of these classes' first ``most`` directions, or else the row of zeros."""
        ranks = np.diff(self.starts)
        steps = np.arange(min(most, ranks.max()))
        present = steps < ranks[classes, None]
        return np.where(present, self.starts[classes, None] + steps, self.starts[-1])

    def _run_off(self, z: Array, length: Array, scores: Array) -> None:
        """Rescore each row's best classes in place. The row's top score stays what it was."""
        count = min(RIVALS, len(self.means))
        rivals = np.argpartition(scores, -count, axis=1)[:, -count:]
        first = np.take_along_axis(scores, rivals, axis=1)
        weights = np.sqrt(RIVAL_SCATTER * softmax(RIVAL_SHARPNESS * first))
        places, distances = self.direction_rows(rivals, RIVAL_RANK), np.zeros(rivals.shape)
        # A loop, since NumPy's stacked products would run on its other BLAS.
        for row, weight in enumerate(weights.astype(np.float32)):
            stacked = (self.factors[places[row]] * weight[:, None, None]).reshape(-1, z.shape[1])
            offsets = z[row] - self.means[rivals[row]]
            along = _woodbury(stacked, blas.sgemm(1, stacked.T, offsets.T, trans_a=True))[0]
            distances[row] = np.square(offsets).sum(axis=1) - np.square(along).sum(axis=0)
        distances += (length - np.square(z).sum(axis=1))[:, None]
        scaled = distances * self.shrinkage[rivals] / self.reach
        second = (1 - RUN_OFF_SHARE) * first - RUN_OFF_SHARE * scaled
        second += first.max(axis=1, keepdims=True) - second.max(axis=1, keepdims=True)
        np.put_along_axis(scores, rivals, second, axis=1)


def _woodbury(factor: Array, columns: Array) -> tuple[Array, float]:
    """Return ``inverse(L) columns`` and the log determinant of ``L L' = I + factor factor'``."""
    gram = blas.ssyrk(1, factor.T, 1, np.eye(len(factor), dtype=np.float32), trans=True)
    root = lapack.spotrf(gram)[0]
    return blas.strsm(1, root, columns.T, side=True).T, 2 * np.log(root.diagonal()).sum()
