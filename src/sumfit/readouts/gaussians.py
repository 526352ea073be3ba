"""The readout of exact and compact memory: a Gaussian for each class, then a run-off.

All is in coordinates ``z``, whitened by the shared covariance. Class c has the mean ``m`` and the
covariance ``V = I + G'G``. ``G'G`` is its scatter per row along its leading directions, times
``CLASS_SHARE (1 - RIVALS / classes)^3``, since among few classes such detail only hurts.

    linear = -shrinkage |z - m|^2 / reach
    score  = -(shrinkage (z - m)' inverse(V) (z - m) + log det V) / reach

``reach`` is the means' mean squared length. Only the classes on a row's shortlist, whose linear
score is near its best, get their own score. The others gain what those did on average. So a class's
``G`` is whitened only when some row first needs it.

If the race is still close, the best ``RIVALS`` classes are scored again under one covariance that
is wide along all their leading directions. That is linear discriminant analysis among just those
classes, so it weighs what tells them apart. The logits are the scores times a sharpness.

A class fades in and out of the shortlist and of the run-off, so rounding cannot make a score jump.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import exp, log
from typing import Any, Self

import numpy as np
from scipy.linalg import blas, lapack

from sumfit.linalg import Array, Matrix, inner, inner_by_row
from sumfit.readouts import base
from sumfit.readouts.base import Estimate, FeatureMap, Readout, Scope, Scores
from sumfit.readouts.covariance import (
    TOO_FEW_ROWS,
    PseudoSamples,
    SharedCovariance,
    Trial,
    Whitener,
    distance_shrinkage,
    guessed_sharpness,
    reach_of,
)
from sumfit.sums.scatter import LEADING, RIVAL_RANK, Scatter

FADE = 0.02
"""A class takes its full part in a stage once its score is this far above that stage's floor."""
NEARLY = 0.15
"""Tuning is lent only while at most this share of the rows has changed."""
# The rest were chosen on held-out training rows of eight data sets.
GAP = 0.8
"""A class takes part in a stage if its score so far is within this of the best."""
CLASS_SHARE = 0.3
PRIOR_ROWS = 5
"""A class's scatter is divided by its rows and this many more."""
PULL = 0.9
"""Inputs are drawn this far towards the centre, where a typical miss lies. That only hurts among
small classes, so it fades with their rows."""
RIVALS = 3
RIVAL_SCATTER = 8
"""The rivals' ``G'G`` weigh this much in all, shared by their scores above the floor."""
RUN_OFF_SHARE = 0.65
# The logarithm of the sharpness that suits real rows, over that which suits the tuning's trial.
BOOST = -0.3
BOOST_BY_SCATTER = 0.05
"""Classes' scatters, which the trial leaves out, widen the lead, the more so among many classes."""
BOOST_BY_SMALL_CLASSES = 2.5
"""Rows of very small classes do worse in the trial, since each leaves its class a row short."""
BOOST_BY_TAIL = -0.45
"""A long tail of classes with one row is the hardest to answer, and has no pseudo-samples."""
BOOST_BY_MISSING = -0.45
"""Pseudo-samples are easier than real rows where strong directions are missing."""


def solve(
    features: FeatureMap, classes: Sequence[Scatter], earlier: Readout | None, lacks_only_weak: bool
) -> "Gaussians":
    """Fit the readout to each class's scatter, with the ridge and sharpness that tuning finds.

    ``lacks_only_weak`` says that what the factors lack is each class's weakest directions.
    """
    known = earlier.shared if isinstance(earlier, Gaussians) else None
    shared = SharedCovariance.of(classes, lacks_only_weak, known)
    share, rows = max(1 - RIVALS / len(classes), 0) ** 3, shared.distinct
    pull = PULL ** min(float(np.average(rows, weights=rows)) / LEADING, 1)
    # Weighted tasks can give a class more directions than it has effective rows.
    ranks = [min(len(scatter.factor), scatter.distinct - 1, LEADING) for scatter in classes]
    reliance = share * float(np.mean(ranks)) / LEADING
    smallness = float(np.average(1 / rows, weights=rows).clip(0, 0.5))
    boost = BOOST + BOOST_BY_SCATTER * log(1 + reliance * len(classes))
    boost += BOOST_BY_SMALL_CLASSES * smallness**2
    boost += BOOST_BY_TAIL * (np.mean(rows == 1) - np.average(rows == 1, weights=rows))
    boost += 0 if lacks_only_weak else BOOST_BY_MISSING * shared.missing
    if len(classes) == 1 or rows.max() == 1:
        readout = Gaussians.of(features, shared, shared.whitener(1.0), share, pull)
        return replace(readout, sharpness=guessed_sharpness(readout.means) * exp(boost) / pull)
    if isinstance(earlier, Gaussians) and earlier.trial and earlier.lends_tuning_to(shared):
        whitener, trial = shared.whitener(earlier.whitener.ridge), earlier.trial
        readout = Gaussians.of(features, shared, whitener, share, pull)
    else:
        samples = PseudoSamples.of(shared)
        whitener = shared.whitener(samples.best_ridge(reliance))
        readout = Gaussians.of(features, shared, whitener, share, pull)
        trial = Trial.of(samples, whitener, readout.means.astype(np.float32))
    for_tie, for_lead = trial.powers
    sharpness = exp(for_tie + boost) / pull
    return replace(readout, sharpness=sharpness, sharpening=(0, for_lead - for_tie), trial=trial)


@dataclass(eq=False)
class ClassAxes:
    """Each class's ``inverse(V) = I - A'A``, as the rows of ``A``, which are called its axes.

    They are worked out when first needed, for a group of classes at a time. Threads may share
    this, since any that work out the same group write the same numbers.
    """

    classes: Sequence[Scatter]
    whitener: Whitener
    means: Array
    scales: Array
    """The factor from each class's whitened leading directions to its ``G``."""

    def __post_init__(self) -> None:
        """Set aside all the room now, so that a cache can count it."""
        ranks = np.clip([len(scatter.factor) for scatter in self.classes], 1, LEADING)
        width = self.means.shape[1]
        # Class c's axes are the rows from starts[c] to starts[c + 1]. It has at least one.
        self.starts = np.append(0, np.cumsum(ranks))
        # Group g has the classes from groups[g] to groups[g + 1], and about LEADING axes.
        firsts = np.unique(self.starts[:-1] // LEADING, return_index=True)[1]
        self.groups, self.is_ready = np.append(firsts, len(ranks)), np.zeros(len(firsts), bool)
        self.axes = np.empty((ranks.sum(), width), np.float32)
        self.means_on_axes = np.empty(ranks.sum())
        self.log_determinants = np.zeros(len(ranks))
        # The first rows of each class's G, for the run-off.
        self.strongest = [np.empty((n, width), np.float32) for n in ranks.clip(1, RIVAL_RANK)]

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave all that can be worked out again out of a pickle."""
        return type(self), (self.classes, self.whitener, self.means, self.scales)

    def work_out(self, group: int) -> None:
        """Fill in a group, unless it is ready: ``A = inverse(L) G``, for ``L L' = I + G G'``."""
        if self.is_ready[group]:
            return
        first, stop = self.groups[group : group + 2]
        starts = self.starts[first : stop + 1]
        rows, owners = slice(starts[0], starts[-1]), np.arange(first, stop).repeat(np.diff(starts))
        factor = self.whitener(np.vstack([each.leading() for each in self.classes[first:stop]]))
        factor *= self.scales[owners, None]
        root = _root_of_identity_plus(inner(factor, factor) * (owners[:, None] == owners))
        self.axes[rows] = inner(lapack.strtri(root)[0].T, factor.T)
        self.means_on_axes[rows] = np.einsum("ij,ij->i", self.axes[rows], self.means[owners])
        logs = 2 * np.log(root.diagonal())
        self.log_determinants[first:stop] = np.add.reduceat(logs, starts[:-1] - starts[0])
        for kept, start in zip(self.strongest[first:stop], starts - starts[0], strict=False):
            kept[:] = factor[start : start + len(kept)]
        self.is_ready[group] = True

    def strongest_of(self, place: int) -> Array:
        """Return the first rows of ``G`` for the class at this position."""
        self.work_out(int(self.groups.searchsorted(place, "right")) - 1)
        return self.strongest[place]

    def explained(self, z: Array, wanted: Array) -> Array:
        """Return ``|A (z - m)|^2`` by row and class. It is valid where a Boolean mask wants it."""
        found, wanted = np.zeros(wanted.shape), np.logical_or.reduceat(wanted, self.groups[:-1], 1)
        for group in np.flatnonzero(wanted.any(axis=0)).tolist():
            self.work_out(group)
            first, stop = self.groups[group : group + 2].tolist()
            rows, starts = wanted[:, group].nonzero()[0], self.starts[first : stop + 1]
            axes = slice(starts[0], starts[-1])
            along = inner_by_row(z[rows], self.axes[axes]) - self.means_on_axes[axes]
            found[rows, first:stop] = np.add.reduceat(along * along, starts[:-1] - starts[0], 1)
        return found


@dataclass(frozen=True, eq=False)
class Gaussians(Readout):
    """A Gaussian for each class, whose own covariance is worked out when a row first needs it."""

    gap = GAP  # which the readout of an earlier format overrides

    features: FeatureMap
    origin: Array
    whitener: Whitener
    pull: float
    means: Array
    squared_lengths: Array
    """The squared length of each whitened mean."""
    own: ClassAxes | None
    """None if the classes have only the shared covariance."""
    shrinkage: Array
    reach: float
    scope: Scope
    shared: SharedCovariance | None
    """The shared covariance, which is kept only to speed up the next solve."""
    sharpness: float = 1.0
    sharpening: Sequence[float] | None = None
    trial: Trial | None = None
    lends_tuning: bool = False

    @classmethod
    def of(
        cls,
        features: FeatureMap,
        shared: SharedCovariance,
        whitener: Whitener,
        share: float,
        pull: float,
    ) -> Self:
        """Build it with a sharpness of 1. Classes' own scatters count by this ``share``."""
        means = whitener(shared.means).astype(float)
        scales = np.sqrt(CLASS_SHARE * share / (shared.distinct + PRIOR_ROWS), dtype=np.float32)
        has_own = share and any(len(scatter.factor) for scatter in shared.classes)
        return cls(
            features,
            shared.origin,
            whitener,
            pull,
            means,
            squared_lengths=np.square(means).sum(axis=1),
            own=ClassAxes(shared.classes, whitener, means, scales) if has_own else None,
            shrinkage=distance_shrinkage(shared.distinct, shared),
            reach=reach_of(means),
            scope=_scope_of(shared),
            shared=shared,
        )

    @property
    def lead(self) -> float:
        """A class's mean is two reaches from another's, and more among few classes."""
        return 2 * self.sharpness / base.centring_loss(len(self.means))

    def estimate(self, log_prior: Array) -> Estimate:
        return self.trial.estimate(log_prior) if self.trial else Estimate(None, TOO_FEW_ROWS)

    def usual_lead(self) -> float | None:
        if self.trial is None:
            return None
        boost = self.sharpness * self.pull / exp(self.trial.powers[0])
        return boost * float(base.leads((self.trial.logits + self.trial.prior).T).mean())

    def lending_its_tuning(self) -> Self:
        return replace(self, lends_tuning=True)

    def lends_tuning_to(self, later: SharedCovariance) -> bool:
        """Return whether it lends its ridge and its trial, and these classes are nearly its own."""
        if not (self.lends_tuning and self.trial and self.means.shape == later.means.shape):
            return False
        return bool(np.abs(later.counts - self.trial.counts).sum() <= NEARLY * later.counts.sum())

    def without_cache(self) -> Self:
        return replace(self, shared=None)

    def read(self, x: Matrix, live: Array) -> Scores:
        """Score rows. One is familiar if it points at its class, which explains its length.

        Products are in float64 or by row. Otherwise BLAS would round a row differently from batch
        to batch, and its probabilities would depend on its neighbours.
        """
        h = self.features(x)
        z = self.whitener.by_row(self.pull * (h - self.origin))
        lengths = np.einsum("ij,ij->i", z, z, dtype=float)
        distances = lengths[:, None] - 2 * inner(z, self.means) + self.squared_lengths
        scores = distances * self.shrinkage / -self.reach
        if self.own:
            scores += self._gains(self.own, z, scores)
            self._run_off(self.own, z, scores)
        scores = scores[:, live]
        explained = scores.max(axis=1) * self.reach / (lengths + 1)
        cosines = self.scope.cosines(h, live)
        familiarity = 1 + explained + base.at_best(cosines, scores)
        return Scores(scores * self.sharpness, familiarity, self.scope.typicality(cosines, live))

    def _gains(self, own: ClassAxes, z: Array, linear: Array) -> Array:
        """Return what each class's own covariance adds to its linear score."""
        listed = _presence(linear - linear.max(axis=1, keepdims=True) + self.gap)
        gains = own.explained(z, listed > 0) * self.shrinkage - own.log_determinants
        usual = (gains * listed).sum(axis=1, keepdims=True) / listed.sum(axis=1, keepdims=True)
        return (usual + listed * (gains - usual)) / self.reach

    def _run_off(self, own: ClassAxes, z: Array, scores: Array) -> None:
        """Rescore in place the best classes of each row whose race is close."""
        rows = np.arange(len(z))[:, None]
        best = np.argpartition(-scores, range(RIVALS + 1), axis=1)
        rivals, next_best = best[:, :RIVALS], best[:, RIVALS, None]
        first = scores[rows, rivals]
        margins = (first - np.maximum(scores[rows, next_best], first[:, :1] - self.gap)).clip(0)
        shares = margins / (margins.sum(axis=1, keepdims=True) + 1e-300)
        changes, weights = np.zeros(rivals.shape), np.sqrt(RIVAL_SCATTER * shares)
        # A loop, since NumPy's stacked products would run on its other BLAS.
        for row in np.flatnonzero(margins[:, 1]):
            pairs = zip(rivals[row].tolist(), weights[row].tolist(), strict=True)
            parts = [own.strongest_of(place) * weight for place, weight in pairs if weight]
            distances = joint_distances(z[row] - self.means[rivals[row]], np.concatenate(parts))
            changes[row] = distances * self.shrinkage[rivals[row]] / -self.reach - first[row]
        changes -= (changes * shares).sum(axis=1, keepdims=True)
        scores[rows, rivals] += RUN_OFF_SHARE * _presence(margins) * changes


def _scope_of(shared: SharedCovariance) -> Scope:
    """Return how far each class's own rows lie, from its scatter."""
    by_class = [(each.trace, each.along_mean, each.missing) for each in shared.classes]
    traces, along, missing = np.transpose(by_class)
    means, unknown = shared.means + shared.origin, missing / traces.clip(1e-300)
    return Scope.of(means, shared.distinct, traces, along, unknown)


def joint_distances(offsets: Array, directions: Array) -> Array:
    """Return the offsets' squared lengths under the covariance ``I + directions' directions``."""
    root = _root_of_identity_plus(blas.ssyrk(1, directions.T, trans=True))
    along = blas.strsm(1, root, blas.sgemm(1, directions.T, offsets.T, trans_a=True), trans_a=True)
    return np.einsum("ij,ij->i", offsets, offsets) - np.einsum("ij,ij->j", along, along)


def _presence(margins: Array) -> Array:
    """Return, from 0 to 1, the part that classes take whose scores are this far above a floor."""
    return (margins / FADE).clip(0, 1)


def _root_of_identity_plus(gram: Array) -> Array:
    """Return the upper triangle ``U`` with ``U'U = I + gram``."""
    return lapack.spotrf(gram + np.eye(len(gram), dtype=np.float32))[0]
