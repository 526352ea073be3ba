"""The compact form's readout: a Gaussian for each class, then a run-off among the likeliest."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import cho_factor, cho_solve, cholesky, solve_triangular

from sumfit.core.arrays import Array, Matrix, blocks, inner, softmax, unit_rows
from sumfit.core.expansion import Expansion
from sumfit.core.graph import Value
from sumfit.core.linear import Sharpness
from sumfit.core.summary import Readout, Scores

# All chosen on held-out training rows of four data sets.
RIDGE = 0.35
OWN_SHARE = 0.55
DAMPING = 0.45
PRIOR_ROWS = 5
PULL = 0.9
"""Inputs are drawn this far towards the centre, where a typical miss lies."""

RIVALS = 3
RIVAL_RANK = 32
RIVAL_SHARPNESS = 5.0
RIVAL_SCATTER = 2.5
RUN_OFF_SHARE = 0.65

GRADIENT_STEPS = 40
"""ONNX has no linear solve, so the exported run-off takes this many conjugate gradient steps."""


@dataclass(frozen=True, eq=False)
class Gaussians(Readout):
    """All in coordinates whitened by ``P``, the covariance pooled from the factors, with a ridge.

    First, class c has the covariance ``I + 0.55 G'G``, where ``G`` is its factor per row, damped
    in the directions where all rows together vary little: there it is mostly noise. Its score is
    ``-(distance^2 shrink + log det)``, and the shrink allows for noise in a small class's mean.

    Then the three best are scored again under one covariance, ``I`` plus their own scatters. That
    is linear discriminant analysis among just those classes, so it weighs the directions that
    tell them apart. Scores are in units of ``reach``, the means' mean squared length.
    """

    expansion: Expansion
    origin: Array
    whitener: Array
    means: Array
    axes: Array
    """Classes by rank by width. A squared distance is the whitened one less its part on these."""

    means_on_axes: Array
    factors: Array
    shrinks: Array
    volumes: Array
    reach: float
    sharpness: Sharpness

    @classmethod
    def of(
        cls, expansion: Expansion, counts: Array, means: Array, factors: list[Array], trace: float
    ) -> Self:
        width, origin = expansion.width, means.mean(axis=0)
        unit_means, means, eye = unit_rows(means), means - origin, np.eye(width)
        between = inner(means.T, means.T) / len(means)
        # One more row's worth of scatter, guessed from the means, serves classes of one row.
        freedom = counts.sum() - len(counts) + 1
        variance = max((trace + np.trace(between) / 2) / freedom, 1e-6) / width
        stacked = np.vstack(factors)
        pooled = inner(stacked.T, stacked.T).astype(np.float64) / freedom
        pooled += max(variance - np.trace(pooled) / width, 0) * eye
        root = cholesky(pooled + RIDGE * variance * eye, lower=True)
        whitener = solve_triangular(root, eye, lower=True)
        total = pooled + between
        floor = DAMPING * np.trace(total) / width
        damped = inner(whitener, cho_solve(cho_factor(total + floor * eye), total))
        means = inner(means, whitener)

        ranks = np.array([len(factor) for factor in factors])
        stacked /= np.sqrt(np.repeat(counts + PRIOR_ROWS, ranks))[:, None]
        present = np.arange(max(ranks.max(), 1)) < ranks[:, None]
        plain, axes = np.zeros((2, *present.shape, width), np.float32)
        plain[present] = inner(stacked, whitener.astype(np.float32))
        axes[present] = inner(stacked, (damped * OWN_SHARE**0.5).astype(np.float32))
        volumes = np.zeros(len(counts))
        for c, own in enumerate(axes):  # Woodbury
            root = cholesky(np.eye(len(own)) + inner(own, own), lower=True)
            axes[c] = solve_triangular(root, own, lower=True)
            volumes[c] = 2 * np.log(root.diagonal()).sum()
        base = 3.26 + 1.33 * np.mean(1 / counts) - 1.98 / counts**0.5
        means = means.astype(np.float32)
        return cls(
            expansion,
            origin=origin.astype(np.float32),
            whitener=(PULL * whitener).astype(np.float32),
            means=means,
            axes=axes.copy(),
            means_on_axes=np.einsum("crw,cw->cr", axes, means),
            factors=plain[:, :RIVAL_RANK].copy(),
            shrinks=1 / (1 + 2 / (counts + 1.9) / (1 + (counts / 15) ** 2)),
            volumes=volumes,
            reach=max(float(np.square(means).sum(axis=1).mean()), 1e-9),
            sharpness=Sharpness(base, 0.27, 0, unit_means.astype(np.float32)),
        )

    def whiten(self, rotated: Array) -> Array:
        """In float64, as are the products that follow. In float32, BLAS would round a row
        differently from batch to batch, and its probabilities would depend on its neighbours.
        """
        return inner(rotated.astype(np.float64) - self.origin, self.whitener)

    def scores(self, z: Array) -> Array:
        scores = self.likelihoods(z)
        for rows in blocks(len(z), 64):
            self._run_off(z[rows].astype(np.float32), scores[rows])
        return scores

    def read(self, x: Matrix, live: Array) -> Scores:
        """A row is familiar if it points at its class, and that explains much of its length."""
        rotated = self.expansion.project(self.expansion.quantise(x)) * self.expansion.unit_scale
        z = self.whiten(rotated)
        scores = self.scores(z)[:, live]
        logits, cosines = self.sharpness.logits(scores, rotated, live)
        explained = 1 + scores.max(axis=1) * self.reach / (np.square(z).sum(axis=1) + 1)
        return Scores(logits, explained + cosines)

    def likelihoods(self, z: Array) -> Array:
        distances = np.square(z).sum(axis=1)[:, None] - 2 * inner(z, self.means)
        distances += np.square(self.means).sum(axis=1)
        for block in blocks(len(self.means), 8):
            axes = self.axes[block]
            along = inner(z, axes.reshape(-1, z.shape[1])).reshape(len(z), *axes.shape[:2])
            along -= self.means_on_axes[block]
            distances[:, block] -= np.einsum("ncr,ncr->nc", along, along)
        return -(distances * self.shrinks + self.volumes) / self.reach

    def _run_off(self, z: Array, scores: Array) -> None:
        """Rescore each row's best classes in place. The row's top score stays what it was."""
        rivals = np.argsort(-scores, axis=1, kind="stable")[:, :RIVALS]
        first = np.take_along_axis(scores, rivals, axis=1)
        weights = np.sqrt(RIVAL_SCATTER * softmax(RIVAL_SHARPNESS * first)).astype(np.float32)
        shared = (self.factors[rivals] * weights[:, :, None, None]).reshape(len(z), -1, z.shape[1])
        offsets = z[:, None] - self.means[rivals]
        along = shared @ offsets.mT
        woodbury = shared @ shared.mT + np.eye(shared.shape[1], dtype=np.float32)
        distances = np.square(offsets).sum(axis=2)
        distances -= (along * np.linalg.solve(woodbury, along)).sum(axis=1)
        scaled = distances * self.shrinks[rivals] / self.reach
        second = (1 - RUN_OFF_SHARE) * first - RUN_OFF_SHARE * scaled
        second += first[:, :1] - second.max(axis=1, keepdims=True)
        np.put_along_axis(scores, rivals, second, axis=1)

    def export(self, x: Value, live: Array) -> Value:
        classes, rank, width = self.axes.shape
        rotated = self.expansion.export_projections(x) * self.expansion.unit_scale
        z = (rotated - self.origin) @ self.whitener.T
        along = (z @ self.axes.reshape(-1, width).T).reshape(0, classes, rank) - self.means_on_axes
        distances = (z * z).sum() - z @ (2 * self.means.T) + np.square(self.means).sum(axis=1)
        distances -= (along * along).sum(keep=False)
        scores = (distances * self.shrinks + self.volumes) / -self.reach

        count = min(RIVALS, classes)
        rivals = scores.best(count)
        first = scores.op("GatherElements", rivals, axis=1)
        weights = ((first * RIVAL_SHARPNESS).op("Softmax") * RIVAL_SCATTER).op("Sqrt")
        shared = (rivals.pick(self.factors) * weights.reshape(0, count, 1, 1)).reshape(0, -1, width)
        across = shared.op("Transpose", perm=[0, 2, 1])
        offsets = z.reshape(0, 1, width) - rivals.pick(self.means)
        distances = (offsets * offsets).sum(keep=False)
        distances -= _inverse_form(shared @ across, offsets @ across)
        scaled = distances * rivals.pick(self.shrinks) / self.reach
        second = first * (1 - RUN_OFF_SHARE) - scaled * RUN_OFF_SHARE
        scores = scores.op("ScatterElements", rivals, second + (first.max() - second.max()), axis=1)
        return self.sharpness.export(scores.op("Gather", x.integers(*live), axis=1), rotated, live)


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
