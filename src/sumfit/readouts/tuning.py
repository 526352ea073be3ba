"""How the Gaussian readout tests itself with no data, to choose its ridge and its temperature.

A class's mean ``m`` and factor ``F`` give offsets ``d = F's / sqrt(n)``, for random signs ``s``,
which vary as its ``n`` rows did. The pseudo-samples are ``m + d`` and ``m - d``, which share most
of their arithmetic. Each is scored by linear discriminant analysis as if it had been left out.
Leaving out a row stretches its offset to ``d n / (n - 1)``, and takes a term of rank one from the
shared covariance, so the score has a closed form.

Pseudo-samples would flatter a readout that used each class's scatter, so only the linear one is
tested. Arrays of scores have the shape (rivals, pseudo-samples).
"""

from dataclasses import dataclass
from functools import lru_cache
from math import exp, log
from typing import Self

import numpy as np

from sumfit.linalg import Array, inner, random_words
from sumfit.readouts import base
from sumfit.readouts.base import CHANCE_NATS, LEAST_TESTED, PRIORS, Estimate
from sumfit.readouts.covariance import SharedCovariance, Whitener
from sumfit.sums.scatter import WHOLE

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
    """Made-up rows, as their offsets from their classes' means."""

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
