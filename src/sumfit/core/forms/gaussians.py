"""The readout of exact and compact memory: a Gaussian for each class, then a run-off."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp
from typing import Self

import numpy as np
from scipy.linalg import blas, lapack

from sumfit.core.arrays import Array, Matrix, blocks, inner, softmax
from sumfit.core.forms.scatter import LEADING, Pooled, Scatter, shrinks
from sumfit.core.forms.trial import TOO_FEW_ROWS, Trial, Tuning
from sumfit.core.graph import Value
from sumfit.core.linear import FeatureMap, Sharpness
from sumfit.core.readout import Estimate, Readout, Scores

# The shape of the readout, chosen like `_boost` on held-out training rows of eight data sets.
OWN_SHARE = 0.55
DAMPING = 0.45
PRIOR_ROWS = 5
PULL = 0.9
"""Inputs are drawn this far towards the centre, where a typical miss lies. That only hurts among
small classes, so it fades with their rows."""

RIVALS = 3
RIVAL_RANK = 32
RIVAL_SHARPNESS = 5.0
RIVAL_SCATTER = 2.5
RUN_OFF_SHARE = 0.65

GRADIENT_STEPS = 40
"""ONNX has no linear solve, so the exported run-off takes this many conjugate gradient steps."""


@dataclass(frozen=True, eq=False)
class Gaussians(Readout):
    """All in coordinates whitened by the pooled covariance, with the ridge that its trial chose.

    First, class c has the covariance ``I + 0.55 s G'G``. ``G`` is its leading directions per row,
    damped where all rows together vary little: there they are mostly noise. ``s`` is
    ``(1 - 3 / classes)^3``, since among few classes a class's own scatter only hurts. Its score is
    ``-(distance^2 shrink + log det)``.

    Then the three best are scored again under one covariance, ``I`` plus their own scatters. That
    is linear discriminant analysis among just those classes, so it weighs the directions that
    tell them apart. Scores are in units of ``reach``, the means' mean squared length.
    """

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
    """They end in a row of zeros, which fills in for the directions that a rival lacks."""

    shrinks: Array
    volumes: Array
    reach: float
    sharpness: Sharpness
    trial: Trial | None
    sharpening: Sequence[float] | None = None

    @classmethod
    def of(cls, features: FeatureMap, classes: Sequence[Scatter], lacks_only_weak: bool) -> Self:
        pooled, share = Pooled.of(classes, lacks_only_weak), max(1 - RIVALS / len(classes), 0) ** 3
        ranks = [len(own.leading) for own in classes]
        own_scatter = share * float(np.average(ranks, weights=pooled.distinct)) / LEADING
        ridge, factor, trial = Tuning.of(pooled, classes, own_scatter)
        pull = PULL ** min(float(np.average(pooled.distinct, weights=pooled.distinct)) / LEADING, 1)
        factor *= pooled.reach(ridge) * _boost(pooled, own_scatter) / pull
        sharpness = Sharpness.uniform(factor, _directions(classes))
        return cls._solved(features, classes, pooled, share, ridge, pull, sharpness, trial)

    @classmethod
    def untuned(cls, features: FeatureMap, classes: Sequence[Scatter]) -> Self:
        """With the fixed ridge and sharpness that a calibration in format 1 was made for."""
        pooled = Pooled.of(classes, lacks_only_weak=True)
        base = 3.26 + 1.33 * np.mean(1 / pooled.counts) - 1.98 / pooled.counts**0.5
        sharpness = Sharpness(base, 0.27, 0, _directions(classes))
        return cls._solved(features, classes, pooled, 1, 0.35, PULL, sharpness, None)

    @classmethod
    def _solved(
        cls,
        features: FeatureMap,
        classes: Sequence[Scatter],
        pooled: Pooled,
        share: float,
        ridge: float,
        pull: float,
        sharpness: Sharpness,
        trial: Trial | None,
    ) -> Self:
        own = [c.leading[: LEADING if share else 0] for c in classes]
        ranks = np.array([len(directions) for directions in own])
        along, across = pooled.precisions(ridge)
        whitener, means = pooled.axes * np.sqrt(along)[:, None], pooled.means * np.sqrt(along)
        starts = np.cumsum([0, *ranks])
        factors = inner(np.vstack([*own, np.zeros((1, len(pooled.origin)), np.float32)]), whitener)
        factors[:-1] *= np.repeat(np.sqrt(share / (pooled.distinct + PRIOR_ROWS)), ranks)[:, None]

        total = pooled.variances + np.square(pooled.means).mean(axis=0)
        width = len(pooled.origin)
        typical = (total.sum() + pooled.rest * (width - len(total))) / width
        damping = total / (total + DAMPING * typical) * OWN_SHARE**0.5
        axes = factors[:-1] * damping.astype(np.float32)
        means_on_axes, volumes = np.zeros(len(axes), np.float32), np.zeros(len(classes))
        for c in np.flatnonzero(ranks):
            rows = slice(starts[c], starts[c + 1])
            axes[rows], volumes[c] = _woodbury(axes[rows], axes[rows])
            means_on_axes[rows] = np.einsum("rw,w->r", axes[rows], means[c])
        return cls(
            features,
            origin=pooled.origin,
            whitener=pull * whitener,
            lengths=(1 - across / along.astype(float), pull**2 * across),
            means=means,
            starts=starts,
            axes=axes,
            means_on_axes=means_on_axes,
            factors=factors,
            shrinks=shrinks(pooled.distinct),
            volumes=volumes,
            reach=pooled.reach(ridge),
            sharpness=sharpness,
            trial=trial,
            sharpening=trial.damping if trial else None,
        )

    @property
    def lead(self) -> float:
        """A class's mean is two reaches from another's, and more among few classes."""
        return 2 * self.sharpness.factor / max(1 - 1 / len(self.means), 0.5)

    def estimate(self, log_prior: Array) -> Estimate:
        return self.trial.estimate(log_prior) if self.trial else Estimate(None, TOO_FEW_ROWS)

    def read(self, x: Matrix, live: Array) -> Scores:
        """A row is familiar if it points at its class, and that explains much of its length.

        Products are in float64. In float32, BLAS would round a row differently from batch to
        batch, and its probabilities would depend on its neighbours.
        """
        h = self.features(x)
        centred = h.astype(np.float64) - self.origin
        z = inner(centred, self.whitener)
        length = (z * z * self.lengths[0]).sum(axis=1)
        length += np.square(centred).sum(axis=1) * self.lengths[1]
        scores = self._likelihoods(z, length)
        if len(self.axes):
            self._run_off(z, length, scores)
        logits, cosines = self.sharpness.logits(scores[:, live], h, live)
        return Scores(logits, 1 + scores[:, live].max(axis=1) * self.reach / (length + 1) + cosines)

    def _likelihoods(self, z: Array, length: Array) -> Array:
        distances = length[:, None] - 2 * inner(z, self.means) + np.square(self.means).sum(axis=1)
        ranked = np.flatnonzero(np.diff(self.starts))
        for block in blocks(len(ranked), 16):
            starts = self.starts[ranked[block]]
            rows = slice(starts[0], self.starts[ranked[block][-1] + 1])
            along = inner(z, self.axes[rows]) - self.means_on_axes[rows]
            distances[:, ranked[block]] -= np.add.reduceat(along**2, starts - starts[0], axis=1)
        return -(distances * self.shrinks + self.volumes) / self.reach

    def _places(self, classes: Array, most: int) -> Array:
        """Where these classes' first directions are, or else the row of zeros."""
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
        places, distances = self._places(rivals, RIVAL_RANK), np.zeros(rivals.shape)
        for row, own in enumerate(weights.astype(np.float32)):  # NumPy's stacks would use its BLAS
            shared = (self.factors[places[row]] * own[:, None, None]).reshape(-1, z.shape[1])
            offsets = z[row] - self.means[rivals[row]]
            along = _woodbury(shared, blas.sgemm(1, shared.T, offsets.T, trans_a=True))[0]
            distances[row] = np.square(offsets).sum(axis=1) - np.square(along).sum(axis=0)
        distances += (length - np.square(z).sum(axis=1))[:, None]
        scaled = distances * self.shrinks[rivals] / self.reach
        second = (1 - RUN_OFF_SHARE) * first - RUN_OFF_SHARE * scaled
        second += first.max(axis=1, keepdims=True) - second.max(axis=1, keepdims=True)
        np.put_along_axis(scores, rivals, second, axis=1)

    def export(self, x: Value, live: Array) -> Value:
        h = self.features.export(x)
        centred = h - self.origin
        z = centred @ self.whitener.T
        length = (z * z * self.lengths[0]).sum() + (centred * centred).sum() * self.lengths[1]
        distances = length - z @ (2 * self.means.T) + np.square(self.means).sum(axis=1)
        if len(self.axes):
            along = z @ np.pad(self.axes, [(0, 1), (0, 0)]).T - np.append(self.means_on_axes, 0)
            places = x.graph.constant(self._places(np.arange(len(self.means)), LEADING), np.int64)
            distances -= (along * along).op("Gather", places, axis=1).sum(keep=False)
        scores = (distances * self.shrinks + self.volumes) / -self.reach
        if len(self.axes):
            scores = self._export_run_off(z, length, scores)
        return self.sharpness.export(scores.op("Gather", x.integers(*live), axis=1), h, live)

    def _export_run_off(self, z: Value, length: Value, scores: Value) -> Value:
        count = min(RIVALS, len(self.means))
        rivals, width = scores.best(count), len(self.whitener)
        first = scores.op("GatherElements", rivals, axis=1)
        weights = ((first * RIVAL_SHARPNESS).op("Softmax") * RIVAL_SCATTER).op("Sqrt")
        places = z.graph.constant(self._places(np.arange(len(self.means)), RIVAL_RANK), np.int64)
        shared = places.op("Gather", rivals).pick(self.factors) * weights.reshape(0, count, 1, 1)
        shared, offsets = (
            shared.reshape(0, -1, width),
            z.reshape(0, 1, width) - rivals.pick(self.means),
        )
        across = shared.op("Transpose", perm=[0, 2, 1])
        distances = (offsets * offsets).sum(keep=False) + (length - (z * z).sum())
        distances -= _inverse_form(shared @ across, offsets @ across)
        scaled = distances * rivals.pick(self.shrinks) / self.reach
        second = first * (1 - RUN_OFF_SHARE) - scaled * RUN_OFF_SHARE
        return scores.op("ScatterElements", rivals, second + (first.max() - second.max()), axis=1)


def _directions(classes: Sequence[Scatter]) -> Array:
    return np.array([own.direction for own in classes])


def _woodbury(factor: Array, columns: Array) -> tuple[Array, float]:
    """``inverse(L) columns`` and the log determinant of ``L L' = I + factor factor'``."""
    gram = blas.ssyrk(1, factor.T, 1, np.eye(len(factor), dtype=np.float32), trans=True)
    root = lapack.spotrf(gram)[0]
    return blas.strsm(1, root, columns.T, side=True).T, 2 * np.log(root.diagonal()).sum()


def _boost(pooled: Pooled, own_scatter: float) -> float:
    """From the sharpness that suits the trial to that which suits real rows.

    Own scatters widen the lead of the right class. Rows of very small classes did worse in the
    trial than they will, since each left its class a row short. Stand-ins are easier than real rows
    where strong directions are missing.
    """
    small = float(np.average(1 / pooled.distinct, weights=pooled.distinct).clip(0, 0.5))
    unseen = 0 if pooled.lacks_only_weak else pooled.missing
    return exp(-0.275 + 0.44 * own_scatter + 2 * small**2 - 0.5 * unseen)


def _inverse_form(matrix: Value, rows: Value) -> Value:
    """``r inverse(I + matrix) r'`` for each row, by conjugate gradients."""
    residual = direction = rows
    norm = (rows * rows).sum()
    total = norm * 0
    for _ in range(GRADIENT_STEPS):
        image = direction + direction @ matrix
        step = norm / ((direction * image).sum() + 1e-30)
        total, residual = total + step * norm, residual - image * step
        previous, norm = norm, (residual * residual).sum()
        direction = residual + direction * (norm / (previous + 1e-30))
    return total.sum(keep=False)
