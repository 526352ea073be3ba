"""The covariance that all classes share in exact and compact memory, and the trial that tunes it.

With the classes' factors stacked as ``F``, and ``freedom = distinct rows - classes + 1``,

    C = F'F / freedom + (rest + ridge average) I = (F'F + shift I) / freedom,

where ``rest`` spreads what the factors lack evenly over all directions, and ``average`` is the mean
variance. A whitener is a matrix ``W`` with ``W W' = inverse(C)``. Up to the root of ``freedom``,

    W = inverse(L)'                                              for L L' = F'F + shift I,
    W = (I - F' inverse(L)' inverse(L + r I) F) / r              for L L' = F F' + shift I,

with ``r = sqrt(shift)``. The second is the square-root form of the Woodbury identity. It is used
while ``F`` has few rows, so that a small model is solved quickly however many features it has.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import exp, log, sqrt
from typing import Self

import numpy as np
from scipy.linalg import LinAlgError, blas

from sumfit.linalg import Array, blocks, call_blas, inner, inner_by_row, random_words, squared_norm
from sumfit.readouts import base
from sumfit.readouts.base import CHANCE_NATS, LEAST_TESTED, PRIORS, Estimate
from sumfit.sums.scatter import WHOLE, Scatter

MOST_ROUNDING = 200
"""``F'F`` is summed afresh once its updates have rounded this many times as much as one sum."""


@dataclass(frozen=True, eq=False)
class SharedCovariance:
    """The classes' means, and all that ``C`` needs but the ridge."""

    classes: Sequence[Scatter]
    origin: Array
    means: Array
    """The classes' means, measured from the origin."""
    counts: Array
    distinct: Array
    freedom: int
    average: float
    rest: float
    missing: float
    """The share of the scatter that the factors lack."""
    lacks_only_weak: bool
    """Whether that is each class's weakest directions, and not any that chance left out."""
    few_rows: Array | None
    """``F``, if it has under half as many rows as columns."""
    gram: Array
    """The lower triangle of ``F F'`` if there are few rows, and otherwise of ``F'F``."""
    rounding: float
    """The total trace of the Grams that were rounded on the way to this one."""

    @classmethod
    def of(cls, classes: Sequence[Scatter], lacks_only_weak: bool, earlier: Self | None) -> Self:
        """Pool the classes. Those that an ``earlier`` covariance had too are not summed again."""
        means = np.array([scatter.mean for scatter in classes], np.float32)
        origin, scale = means.mean(axis=0, dtype=float), float(np.abs(means).max()) ** 2 or 1.0
        means -= origin
        distinct, width = np.array([scatter.distinct for scatter in classes]), len(origin)
        freedom = int(distinct.sum()) - len(classes) + 1
        trace, missing = np.sum([(scatter.trace, scatter.missing) for scatter in classes], axis=0)
        # One more row's worth of scatter, guessed from the means, serves classes of one row.
        guess = squared_norm(means) / len(means) / 2
        average = float(max((trace + guess) / freedom, 1e-4 * scale) / width)
        few_rows = None
        if 2 * _rank(classes) < width:
            zeros = np.zeros((1, width), np.float32)  # LAPACK takes no empty matrix
            few_rows = np.vstack([zeros, *(scatter.factor for scatter in classes)])
            gram, rounding = np.tril(inner(few_rows, few_rows)), np.inf
        else:
            gram, rounding = _summed_scatter(classes, float(trace), earlier)
        return cls(
            classes=classes,
            origin=origin,
            means=means,
            counts=np.array([scatter.count for scatter in classes]),
            distinct=distinct,
            freedom=freedom,
            average=average,
            rest=float(average - (trace - missing) / freedom / width),
            missing=float(missing / (average * width * freedom)),
            lacks_only_weak=lacks_only_weak,
            few_rows=few_rows,
            gram=gram,
            rounding=rounding,
        )

    @cached_property
    def separation(self) -> float:
        """The variance between classes over that within them, as analysis of variance finds it."""
        rows, within = self.distinct, self.average * len(self.origin)
        offsets = self.means - np.average(self.means, axis=0, weights=rows).astype(np.float32)
        between = rows @ np.einsum("ij,ij->i", offsets, offsets) / within - (len(rows) - 1)
        return max(float(between / max(rows.sum() - rows @ rows / rows.sum(), 1)), 0)

    @property
    def share_of_copies(self) -> float:
        """The share of the rows that are copies."""
        return float(1 - self.distinct.sum() / self.counts.sum())

    def ledoit_wolf_ridge(self) -> float:
        """Return the ridge that best estimates the covariance itself, for Gaussian rows.

        It is the odds that the spread of the eigenvalues is only noise.
        """
        diagonal = self.gram.diagonal().astype(float)
        squares = 2 * squared_norm(self.gram) - np.square(diagonal).sum()
        noise = diagonal.sum() ** 2 / self.freedom
        spread = squares - diagonal.sum() ** 2 / len(self.origin)
        return float(noise / max(spread - noise, 1e-9 * noise, 1e-300))

    def whitener(self, ridge: float) -> "Whitener":
        """Factorise ``C`` with this ridge. Raise if it is not positive definite."""
        shift, root = self.freedom * (self.rest + ridge * self.average), self.gram.copy()
        root[np.diag_indices_from(root)] += shift
        _in_place("potrf", root)
        inverse = _in_place("trtri", root if self.few_rows is None else root.copy(), b"N")
        # For each feature beyond the order of L, F'F has an eigenvalue of zero.
        trace = self.freedom * (squared_norm(inverse) + (len(self.origin) - len(root)) / shift)
        if self.few_rows is None:
            return Whitener(inverse, None, sqrt(self.freedom), trace, ridge)
        root[np.diag_indices_from(root)] += sqrt(shift)
        middle = inner(_in_place("trtri", root, b"N").T, inverse.T)
        return Whitener(middle, self.few_rows, sqrt(self.freedom / shift), trace, ridge)


@dataclass(frozen=True, eq=False)
class Whitener:
    """The whitening matrix ``W``: ``scale matrix'``, or ``scale (I - F' matrix' F)``."""

    matrix: Array
    few_rows: Array | None
    scale: float
    precision_trace: float
    """The trace of ``inverse(C)``."""
    ridge: float

    def __call__(self, rows: Array, transposed: bool = False) -> Array:
        """Return ``rows W``, or ``rows W'``."""
        z, matrix = np.multiply(rows, self.scale, order="C", dtype=np.float32), self.matrix
        if self.few_rows is not None:
            along = inner(inner(z, self.few_rows), matrix.T if transposed else matrix)
            return z - inner(along, self.few_rows.T)
        how, width = (b"L", b"U", b"N" if transposed else b"T", b"N"), len(matrix)
        call_blas("trmm", np.float32, *how, width, len(z), 1.0, matrix, width, z, width)
        return z

    def by_row(self, rows: Array) -> Array:
        """Return ``rows W`` a row at a time, so that no row's rounding depends on the others."""
        z = np.multiply(rows, self.scale, order="C", dtype=np.float32)
        if self.few_rows is None:
            return np.array([blas.strmv(self.matrix.T, row, trans=True) for row in z])
        along = inner_by_row(inner_by_row(z, self.few_rows), self.matrix)
        return z - inner_by_row(along, self.few_rows.T)


def _rank(classes: Sequence[Scatter]) -> int:
    """Return the number of rows of these classes' factors."""
    return sum(len(scatter.factor) for scatter in classes)


def _summed_scatter(
    classes: Sequence[Scatter], trace: float, earlier: SharedCovariance | None
) -> tuple[Array, float]:
    """Return ``F'F`` and its ``rounding``. An earlier one is updated if that is as good."""
    width = len(classes[0].mean)
    gram, rounding, gone, new = np.zeros((width, width), np.float32), trace, [], classes
    if earlier and len(earlier.gram) == width:
        same = set(earlier.classes).intersection(classes)
        removed, added = ([c for c in each if c not in same] for each in (earlier.classes, classes))
        total = earlier.rounding + trace + sum(scatter.trace for scatter in removed)
        if _rank(removed + added) < _rank(classes) and total < MOST_ROUNDING * trace:
            gram, rounding, gone, new = earlier.gram.copy(), total, removed, added
    for sign, changed in [(-1.0, gone), (1.0, new)]:
        for some in blocks(len(changed), max(len(classes) // 8, 1)):  # so as not to copy them all
            rows = np.ascontiguousarray(np.vstack([scatter.factor for scatter in changed[some]]))
            operands = width, len(rows), sign, rows, width, 1.0, gram, width
            call_blas("syrk", np.float32, b"U", b"N", *operands)
    return gram, rounding


def _in_place(routine: str, lower: Array, *options: bytes) -> Array:
    """Factorise or invert a lower triangle in place by a LAPACK routine, and return it."""
    failed = np.zeros(1, np.intc)
    call_blas(routine, np.float32, b"U", *options, len(lower), lower, len(lower), failed)
    if failed:
        raise LinAlgError("the shared covariance is not positive definite")
    return lower


MOST_OFFSETS, OFFSETS_TO_A_ROW = 500, 2
THINNING = 3
"""Ridges are compared on one offset in this many."""
MOST_RIVALS = 512
"""A pseudo-sample's score is kept for at most this many classes."""
LEAST_CLASS_ROWS = 3
TOO_FEW_ROWS = f"it needs two classes, three distinct rows to a class, and {LEAST_TESTED} in all"
# The rest were chosen on held-out training rows.
SHRINK_OFFSET, SHRINK_FADING = 1.9, 15
"""``distance_shrinkage`` adds the first to a class's rows, and fades past the second."""
SHRINK_BY_SEPARATION, LEAST_SHRINK, MANY_SINGLES = 1.2, 0.7, 10
"""These set its limit where classes overlap."""
RIDGES = np.geomspace(0.1, 10, 4)
DECISIVENESS, LOSS_FLOOR = 30, 0.01
"""A ridge counts ``e`` times less for each 1/30 by which its floored loss exceeds the best."""
CLOSED_FORM_RANGE, FULL_RELIANCE = (0.15, 2.5), 0.3
"""The ridge's closed form is kept in this range. From this reliance on, it alone is used."""
COPIES_RIDGE = 2
"""Unequal copies of few rows make pseudo-samples alike, which hides overfitting. So the ridge is at
least this times the share of copies."""
MOST_COPIES, MOST_MISSING, MOST_MISSING_WEAK = 0.5, 0.3, 0.2
"""Past these shares of the rows, or of the scatter, pseudo-samples were much easier than rows."""


def distance_shrinkage(rows: Array, among: SharedCovariance | None) -> Array:
    """Return factors on squared distances that undo the noise in the means of so many rows.

    They undo a little more than that, so that a small class is not starved. But ``among`` classes
    that overlap it would then claim the others' rows, and the more so if many have only one row.
    """
    noise = 2 / (rows + SHRINK_OFFSET) / (1 + (rows / SHRINK_FADING) ** 2)
    if among:
        singles = np.count_nonzero(among.distinct == 1)
        least = LEAST_SHRINK / (rows + singles / (singles + MANY_SINGLES))
        noise = np.minimum(noise, np.maximum(SHRINK_BY_SEPARATION * among.separation, least))
    return (1 / (1 + noise)).astype(np.float32)


def reach_of(means: Array) -> float:
    """Return the means' mean squared length. That of the whitened means is the unit of scores."""
    return max(float(np.einsum("ij,ij->i", means, means).mean()), 1e-9)


def guessed_sharpness(whitened_means: Array) -> float:
    """Return a sharpness at which a class's mean is a clear case, for want of rows to test."""
    return base.guessed_lead(len(whitened_means)) * min(reach_of(whitened_means), 1.0)


@dataclass(frozen=True, eq=False)
class PseudoSamples:
    """Made-up rows, as their offsets from their classes' means.

    A class's mean ``m`` and factor ``F`` give offsets ``d = F's / sqrt(n)``, for random signs
    ``s``, which vary as its ``n`` rows did. The pseudo-samples are ``m + d`` and ``m - d``, which
    share most of their arithmetic. Each is scored by linear discriminant analysis as if it had been
    left out. Leaving out a row stretches its offset to ``d n / (n - 1)``, and takes a term of rank
    one from the shared covariance, so the score has a closed form.

    Pseudo-samples would flatter a readout that used each class's scatter, so only the linear one is
    tested. Arrays of scores have the shape (rivals, pseudo-samples).
    """

    shared: SharedCovariance
    owners: Array
    """The class of each offset."""
    known: Array
    """The part of each that the factors gave. Only that is in the shared covariance."""
    missing: Array
    """The variance, along each feature, of the noise that stands in for the rest."""

    @classmethod
    def of(cls, shared: SharedCovariance) -> Self:
        """Draw them from classes in proportion to their rows, in an order that no name affects."""
        classes, width = shared.classes, len(shared.origin)
        order = np.lexsort((np.array([scatter.trace for scatter in classes]), shared.distinct))
        ends = np.cumsum(np.where(shared.distinct > 1, shared.distinct, 0)[order])
        count = min(OFFSETS_TO_A_ROW * int(ends[-1]), MOST_OFFSETS)
        owners = order[np.searchsorted(ends, (np.arange(count) + 0.5) / count * ends[-1])]
        signs, known = _random_signs("stand-ins", width), np.zeros((count, width), np.float32)
        for place, start, size in zip(*np.unique(owners, True, return_counts=True), strict=True):
            scatter, rows = classes[place], slice(start, start + size)
            weights = signs[rows, : len(scatter.factor)] * np.float32(scatter.distinct**-0.5)
            known[rows] = inner(weights, scatter.factor.T)
        missing = np.array([c.missing / c.distinct / width for c in classes], np.float32)
        return cls(shared, owners, known, missing[owners])

    def best_ridge(self, reliance: float) -> float:
        """Return a mean of several ridges, weighed by log loss so that it never jumps among them.

        Classes' scatters do much of a ridge's work, which the trial cannot see. So the more the
        readout has ``reliance`` on them, from 0 to 1, the nearer it is drawn to a closed form.
        That knows nothing of wrong labels, so it counts less where the classes overlap. If rows
        are scarce and the losses alike, as for rows chosen for being hard, heavy ridges count more.
        """
        shared = self.shared
        scarcity = min(len(shared.origin) / shared.freedom, 1)
        ridge = float(np.clip(shared.ledoit_wolf_ridge(), *CLOSED_FORM_RANGE))
        reliance *= min(reach_of(shared.means) / (shared.average * len(shared.origin)), 1)
        if reliance < FULL_RELIANCE:
            parts = self.owners, self.known, self.missing
            some = PseudoSamples(shared, *(part[::THINNING] for part in parts))
            trials = (Trial.of(some, w, w(shared.means)) for w in map(shared.whitener, RIDGES))
            losses = np.array([_log_loss(t.logits + t.prior) + LOSS_FLOOR for t in trials])
            weights = np.exp(DECISIVENESS * (1 - losses / losses.min())) * RIDGES**scarcity
            tested = exp(np.average(np.log(RIDGES), weights=weights))
            ridge *= (tested / ridge) ** (1 - reliance / FULL_RELIANCE)
        return max(ridge, COPIES_RIDGE * shared.share_of_copies * scarcity)

    def leave_one_out_scores(self, whitener: Whitener, means: Array) -> tuple[Array, Array]:
        """Return each sample's likeliest classes, and their scores less that of its own class.

        ``means`` are the whitened means. All the ``m + d`` come first, and then all the ``m - d``.
        """
        shared, rows = self.shared, self.shared.distinct[self.owners].astype(np.float32)
        known, width = whitener(self.known), len(shared.origin)
        lengths, reaches = (np.einsum("ij,ij->i", part, part) for part in (known, means))
        whole, stretch = lengths + self.missing * whitener.precision_trace, rows / (rows - 1)
        gain = stretch / np.maximum(shared.freedom - stretch * lengths, 1e-4 * shared.freedom)
        to_owner = stretch**2 * (whole + gain * lengths**2)
        to_owner *= distance_shrinkage(rows - 1, shared)

        # These three have a row for each class, and are measured from each offset's own class.
        some, which = np.unique(self.owners, return_inverse=True)
        mine = self.owners, np.arange(len(rows))
        between = (reaches[:, None] - 2 * inner(means, means[some]) + reaches[some])[:, which]
        along_known = along = inner(means, known)
        if shared.missing > WHOLE:
            noise = _random_signs("noise", width)[: len(rows)] * np.sqrt(self.missing)[:, None]
            along = along + inner(whitener(means, transposed=True), noise)
        along, along_known = along - along[mine], along_known - along_known[mine]

        found, shrinkage = [], distance_shrinkage(shared.distinct, shared)[:, None]
        for sign in (1, -1):
            left_out = gain * (lengths - sign * along_known) ** 2
            distances = between - 2 * sign * along + whole + left_out
            scores = (to_owner - distances * shrinkage) / reach_of(means)
            rivals = np.broadcast_to(np.arange(len(means))[:, None], scores.shape)
            if len(means) > MOST_RIVALS:
                scores[mine] = np.inf
                rivals = np.argpartition(scores, -MOST_RIVALS, axis=0)[-MOST_RIVALS:]
                scores = np.take_along_axis(scores, rivals, axis=0)
            found.append((rivals.astype(np.int32), np.where(rivals == self.owners, 0, scores)))
        return np.hstack([each[0] for each in found]), np.hstack([each[1] for each in found])


@dataclass(frozen=True, eq=False)
class Trial:
    """How the pseudo-samples were scored at one ridge."""

    counts: Array
    owners: Array
    rivals: Array
    logits: Array
    prior: Array
    """The default prior's logit for each rival, less that for the sample's class."""
    rows: int
    """How many real rows the pseudo-samples can speak for."""
    powers: list[float]
    """The logarithms of the factors from scores to logits, for a tie and for a wide lead."""
    doubt: str | None
    """Why their accuracy may be far from that of real rows."""

    @classmethod
    def of(cls, samples: PseudoSamples, whitener: Whitener, means: Array) -> Self:
        """Score them, given the whitened means, and calibrate on them as on a real sample.

        That starts from a guess, which it keeps close to if there are few rows.
        """
        shared, owners = samples.shared, np.tile(samples.owners, 2)
        rivals, scores = samples.leave_one_out_scores(whitener, means)
        prior = np.log(PRIORS["tempered"](shared.counts)).astype(np.float32)
        prior = prior[rivals] - prior[owners]
        rows = min(int(shared.distinct[shared.distinct > 1].sum()), 2 * MOST_OFFSETS)
        guess = guessed_sharpness(means)
        changes = base.fit_sharpening(scores * guess, prior, rows / len(owners))
        logits = base.sharpened(scores.T * guess, changes).T.astype(np.float32)
        powers, doubt = [log(guess) + each for each in changes], _reason_to_doubt(shared, rows)
        return cls(shared.counts, owners, rivals, logits, prior, rows, powers, doubt)

    def estimate(self, log_prior: Array) -> Estimate:
        """Return the samples' accuracy under this prior, and whether they beat chance."""
        # Under the classes' real shares, so that scores get no credit for making up for the prior.
        shares = np.log(self.counts)
        fair = shares[self.rivals] - shares[self.owners]
        losses = [_log_loss(self.logits * part + fair) for part in (0, 0.25, 0.5, 1)]
        explained = (losses[0] - min(losses)) * self.rows
        like_chance = self.rows >= LEAST_TESTED and explained < CHANCE_NATS
        best = (self.logits + log_prior[self.rivals]).argmax(axis=0)
        right = self.rivals[best, np.arange(len(best))] == self.owners
        return Estimate(None if self.doubt else float(right.mean()), self.doubt, like_chance)


def _log_loss(logits: Array) -> float:
    """Return the mean log loss of samples whose own classes have the logit zero."""
    return float((logits.max(axis=0) - np.log(base.column_softmax(logits).max(axis=0))).mean())


def _reason_to_doubt(shared: SharedCovariance, rows: int) -> str | None:
    """Return why the pseudo-samples' accuracy may be far from that of real rows, or None."""
    if shared.share_of_copies > MOST_COPIES:
        return "most of its rows are copies of others"
    typical_rows = np.average(shared.distinct, weights=shared.distinct)
    if rows < LEAST_TESTED or typical_rows < LEAST_CLASS_ROWS:
        return TOO_FEW_ROWS
    if shared.missing > (MOST_MISSING_WEAK if shared.lacks_only_weak else MOST_MISSING):
        return "it keeps too little of how each class's rows vary"
    return None


@lru_cache(maxsize=2)
def _random_signs(purpose: str, width: int) -> Array:
    """Return a fixed row of 1 and -1 for each offset that there can be."""
    words = random_words(0, purpose, MOST_OFFSETS * width // 64 + 1)
    bits = np.unpackbits(words.view(np.uint8), count=MOST_OFFSETS * width)
    return bits.reshape(-1, width).astype(np.int8) * 2 - 1
