"""How the Gaussian readout tests itself with no data, to choose its ridge and its sharpness.

With each class's factor ``F`` and ``freedom = distinct rows - classes + 1``, the classes share

    C = sum F'F / freedom + rest I,

where ``rest`` spreads what the factors lack evenly over all directions. It is kept as eigenvalues
along axes of shape (rank, features), so any ridge ``C + ridge mean(diag C) I`` is cheap to invert.

A class's mean ``m`` and factor ``F`` give pseudo-samples ``m + F's / sqrt(n)``, for random signs
``s``, which vary as its ``n`` rows did. Each is scored by linear discriminant analysis as if it had
been left out. Leaving out a row at the offset ``d`` stretches that to ``d n / (n - 1)``, and takes
a term of rank one from the shared covariance, so the score has a closed form.

Pseudo-samples would flatter a readout that used each class's scatter, so only the linear one is
tested. Arrays of scores have the shape (rivals, pseudo-samples).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations_with_replacement
from math import exp, log
from typing import Self

import numpy as np
from scipy.linalg import eigh, qr

from sumfit.linalg import Array, blocks, call_blas, inner, random_words, softmax
from sumfit.readouts import base
from sumfit.readouts.base import CHANCE_NATS, LEAST_TESTED, PRIORS, Estimate
from sumfit.sums.scatter import WHOLE, Scatter

SHRINK_OFFSET, SHRINK_FADING = 1.9, 15
"""In rows, for ``distance_shrinkage``. They were chosen on held-out training rows."""
MOST_SAMPLES, SAMPLES_TO_A_ROW = 1000, 4
MOST_RIVALS = 128
"""A pseudo-sample's score is kept for at most this many classes."""
NEWTON_STEPS, LONGEST_STEP, SETTLED_STEP = 30, 1.5, 0.02
LEAST_CLASS_ROWS = 3
TOO_FEW_ROWS = f"it needs two classes, three distinct rows to a class, and {LEAST_TESTED} in all"
# The rest were chosen on held-out training rows.
RIDGES = np.geomspace(0.1, 10, 5)
DECISIVENESS, LOSS_FLOOR = 30, 0.01
"""A ridge counts ``e`` times less for each 1/30 by which its floored loss exceeds the best."""
SCATTER_RIDGE, SCATTER_PULL = 0.25, 0.7
"""Classes' scatters do much of a ridge's work, so it is drawn this far towards about this size."""
COPIES_RIDGE = 2
"""Unequal copies of few rows make pseudo-samples alike, which hides overfitting. So the ridge is at
least this times the share of copies."""
POWERS, POWER_PENALTY = np.linspace(-0.6, 0.9, 7), 2
"""Logarithms of the factors on the sharpness that are tried, and the cost of each one's square."""
DAMPINGS, DAMPING_PENALTY = [(step / 20, -0.3 * step) for step in (1, 2, 3)], 4
"""Powers for ``sharpened`` that damp wide leads, and the cost of each unit of damping."""
SAMPLES_WORTH_A_ROW = 3
MOST_COPIES, MOST_MISSING, MOST_MISSING_WEAK = 0.5, 0.3, 0.2
"""Past these shares of the rows, or of the scatter, pseudo-samples were much easier than rows."""


@dataclass(frozen=True, eq=False)
class SharedCovariance:
    """These ``variances`` along the ``axes``, and ``rest`` along any other direction.

    The axes span the means and the factors and no more, so a small model is solved quickly however
    many features it has.
    """

    origin: Array
    axes: Array
    variances: Array
    rest: float
    average: float
    """The mean variance over all directions, which is the unit of the ridge."""
    means: Array
    """The classes' means, measured from the origin, along the axes."""
    counts: Array
    distinct: Array
    freedom: int
    missing: float
    """The share of the scatter that the factors lack."""
    lacks_only_weak: bool
    """Whether that is each class's weakest directions, and not any that chance left out."""

    @classmethod
    def of(cls, classes: Sequence[Scatter], lacks_only_weak: bool) -> Self:
        means = np.array([scatter.mean for scatter in classes], np.float32)
        origin, scale = means.mean(axis=0, dtype=float), float(np.abs(means).max()) ** 2 or 1.0
        means -= origin
        distinct, width = np.array([scatter.distinct for scatter in classes]), len(origin)
        trace = sum(scatter.trace for scatter in classes)
        freedom = int(distinct.sum()) - len(classes) + 1
        # One more row's worth of scatter, guessed from the means, serves classes of one row.
        guess = float(np.einsum("ij,ij->i", means, means).mean()) / 2
        average = max((trace + guess) / freedom, 1e-4 * scale) / width
        factors, span = [scatter.factor for scatter in classes], None
        if sum(map(len, factors)) + len(means) < width:
            rows = np.vstack(factors)
            span = qr(np.vstack([rows, means]).T, mode="economic")[0]
            factors = [inner(rows, span.T)]
        gram = _lower_gram(factors, 1 / freedom)
        variances, vectors = eigh(gram, driver="evd", overwrite_a=True)
        axes = np.ascontiguousarray(vectors.T if span is None else inner(vectors.T, span))
        variances = variances.clip(0).astype(float)
        rest = max(average - variances.sum() / width, 0)
        return cls(
            origin=origin,
            axes=axes,
            variances=variances + rest,
            rest=rest,
            average=average,
            means=inner(means, axes),
            counts=np.array([scatter.count for scatter in classes]),
            distinct=distinct,
            freedom=freedom,
            missing=sum(scatter.missing for scatter in classes) / (average * width * freedom),
            lacks_only_weak=lacks_only_weak,
        )

    @property
    def share_of_copies(self) -> float:
        """The share of the rows that are copies."""
        return float(1 - self.distinct.sum() / self.counts.sum())

    def reach(self, ridge: float) -> float:
        """Return the means' mean squared length, once they are whitened with this ridge."""
        total = np.einsum("ij,ij,j->", self.means, self.means, self.precisions(ridge)[0])
        return max(float(total) / len(self.means), 1e-9)

    def precisions(self, ridge: float) -> tuple[Array, float]:
        """Return one over the variance with a ridge: along each axis, and off the axes."""
        added = ridge * self.average
        across = 0 if len(self.axes) == len(self.origin) else 1 / (self.rest + added)
        return (1 / (self.variances + added)).astype(np.float32), float(across)


def _lower_gram(factors: Sequence[Array], scale: float) -> Array:
    """Return ``scale F'F`` for the factors stacked as ``F``, valid in its lower triangle."""
    size = factors[0].shape[1]
    gram = np.zeros((size, size), np.float32)
    for some in blocks(len(factors), max(len(factors) // 8, 1)):  # so that they are not all copied
        rows = np.ascontiguousarray(np.vstack(factors[some]))
        operands = size, len(rows), scale, rows, size, 1.0, gram, size
        call_blas("syrk", np.float32, b"U", b"N", *operands)
    return gram


def distance_shrinkage(rows: Array) -> Array:
    """Return factors on squared distances that undo the noise in the means of so many rows."""
    noise = 2 / (rows + SHRINK_OFFSET) / (1 + (rows / SHRINK_FADING) ** 2)
    return (1 / (1 + noise)).astype(np.float32)


def tune(
    shared: SharedCovariance, classes: Sequence[Scatter], reliance: float
) -> tuple[float, float, "Trial | None"]:
    """Return the ridge, the sharpness, and their trial if there are rows enough for one.

    The ridge is a mean of several, weighed by log loss, so it never jumps between them.
    ``reliance``, from 0 to 1, is how far the real readout relies on each class's scatter.
    """
    if len(classes) < 2 or shared.distinct.max() < 2:
        return 1.0, _guessed_sharpness(shared, 1.0), None
    samples = PseudoSamples.of(shared, classes)
    losses, powers = np.zeros(len(RIDGES)), np.zeros(len(RIDGES))
    for n, ridge in enumerate(RIDGES):
        trial = Trial.of(samples, ridge, 2 * exp(powers[n - 1]) if n else 0)
        losses[n], powers[n] = trial.loss(trial.sharpness) + LOSS_FLOOR, log(trial.sharpness)
    weights = np.exp(DECISIVENESS * (1 - losses / losses.min()))
    ridge = exp(np.average(np.log(RIDGES), weights=weights))
    ridge *= (SCATTER_RIDGE / ridge) ** (SCATTER_PULL * reliance)
    scarcity = min(len(shared.origin) / shared.freedom, 1)
    ridge = max(ridge, COPIES_RIDGE * shared.share_of_copies * scarcity)
    near = exp(np.interp(log(ridge), np.log(RIDGES), powers))
    trial = Trial.of(samples, ridge, near).calibrated()
    return ridge, trial.sharpness, trial


@dataclass(frozen=True, eq=False)
class PseudoSamples:
    """Made-up rows along the shared covariance's axes. Each is its class's mean plus an offset."""

    shared: SharedCovariance
    owners: Array
    """The class of each."""
    parts: tuple[Array, ...]
    """The offsets and, if it is not all of them, last the part that the factors gave. Only that
    is in the shared covariance."""
    outside: Array
    """Each offset's squared length off the axes."""
    products: tuple[Array, ...]
    """By axis, the product of each pair of those parts."""

    @classmethod
    def of(cls, shared: SharedCovariance, classes: Sequence[Scatter]) -> Self:
        """Draw them from classes in proportion to their rows, in an order that no name affects."""
        order = np.lexsort((np.array([scatter.trace for scatter in classes]), shared.distinct))
        ends = np.cumsum(np.where(shared.distinct > 1, shared.distinct, 0)[order])
        count = min(SAMPLES_TO_A_ROW * int(ends[-1]), MOST_SAMPLES)
        owners = order[np.searchsorted(ends, (np.arange(count) + 0.5) / count * ends[-1])]
        width = len(shared.origin)
        signs, known = _random_signs("stand-ins", width), np.zeros((count, width), np.float32)
        for place, start, size in zip(*np.unique(owners, True, return_counts=True), strict=True):
            scatter, rows = classes[place], slice(start, start + size)
            mixed = inner(signs[rows, : len(scatter.factor)], scatter.factor.T)
            known[rows] = mixed / scatter.distinct**0.5
        parts: tuple[Array, ...] = (inner(known, shared.axes),)
        missing = [scatter.missing / scatter.distinct for scatter in classes]
        outside = np.array(missing, np.float32)[owners]
        if shared.missing > WHOLE:
            noise = inner(_random_signs("noise", width)[:count], shared.axes)
            noise *= np.sqrt(outside / width)[:, None]
            parts, outside = (parts[0] + noise, *parts), outside - np.square(noise).sum(axis=1)
        products = tuple(a * b for a, b in combinations_with_replacement(parts, 2))
        return cls(shared, owners, parts, outside, products)

    def leave_one_out_scores(self, ridge: float) -> tuple[Array, Array]:
        """Return each sample's likeliest classes, and their scores less that of its own class."""
        shared, (along, across) = self.shared, self.shared.precisions(ridge)
        lengths = [inner(along[None], product)[0] for product in self.products]
        whole, mixed, known = lengths if len(lengths) == 3 else lengths * 3
        whole = whole + across * self.outside
        weights, rows = shared.means * along, shared.distinct[self.owners]
        reaches, stretch = np.einsum("ij,ij->i", weights, shared.means), rows / (rows - 1)
        left = np.maximum(shared.freedom - stretch * known, 1e-4 * shared.freedom)
        gain = (stretch / left).astype(np.float32)
        to_owner = stretch**2 * (whole + gain * mixed**2) * distance_shrinkage(rows - 1)
        to_owner = to_owner.astype(np.float32)
        found = []
        for block in blocks(len(rows), 2**20 // len(weights)):
            owners = self.owners[block]
            mine = owners, np.arange(len(owners))
            some, which = np.unique(owners, return_inverse=True)
            between = reaches[:, None] - 2 * inner(weights, shared.means[some]) + reaches[some]
            towards = [inner(weights, part[block]) for part in self.parts]
            towards = [each - each[mine] for each in towards]
            distances = between[:, which] - 2 * towards[0] + whole[block]
            distances += gain[block] * (mixed[block] - towards[-1]) ** 2
            scores = to_owner[block] - distances * distance_shrinkage(shared.distinct)[:, None]
            rivals = np.broadcast_to(np.arange(len(weights))[:, None], scores.shape)
            if len(weights) > MOST_RIVALS:
                scores[mine] = np.inf
                rivals = np.argpartition(scores, -MOST_RIVALS, axis=0)[-MOST_RIVALS:].copy()
                scores = np.take_along_axis(scores, rivals, axis=0)
            found.append((rivals, np.where(rivals == owners, 0, scores)))
        return np.hstack([each[0] for each in found]), np.hstack([each[1] for each in found])


@dataclass(frozen=True, eq=False)
class Trial:
    """How the pseudo-samples were scored at one ridge."""

    counts: Array
    owners: Array
    rivals: Array
    scores: Array
    prior: Array
    """The default prior's logit for each rival, less that for the sample's class."""
    rows: int
    """How many real rows the pseudo-samples can speak for."""
    sharpness: float
    """The factor that turns scores into logits."""
    doubt: str | None
    """Why their accuracy may be far from that of real rows."""
    damping: Sequence[float] | None = None
    """Powers for ``sharpened``."""

    @classmethod
    def of(cls, samples: PseudoSamples, ridge: float, near: float = 0) -> Self:
        """Score them, and find the sharpness of least log loss by Newton's method, from ``near``.

        With few rows, the sharpness keeps close to a guess.
        """
        shared, owners = samples.shared, samples.owners
        rivals, scores = samples.leave_one_out_scores(ridge)
        prior = np.log(PRIORS["tempered"](shared.counts)).astype(np.float32)
        prior = prior[rivals] - prior[owners]
        rows = min(int(shared.distinct[shared.distinct > 1].sum()), MOST_SAMPLES)
        guess = log(_guessed_sharpness(shared, ridge))
        power = log(near) if near else guess
        for _ in range(NEWTON_STEPS):
            logits = scores * np.float32(exp(power))
            weighted = _column_softmax(logits + prior) * logits
            first, second = weighted.sum(axis=0), np.einsum("ij,ij->j", weighted, logits)
            slope, bend = float(first.mean()), float((second - first**2).mean())
            step = (rows * slope + power - guess) / (rows * (bend + max(slope, 0)) + 1)
            power -= min(max(step, -LONGEST_STEP), LONGEST_STEP)
            if abs(step) < SETTLED_STEP:
                break
        doubt = _reason_to_doubt(shared, rows)
        return cls(shared.counts, owners, rivals, scores, prior, rows, exp(power), doubt)

    def loss(self, sharpness: float) -> float:
        """Return the mean log loss of the samples' classes at this sharpness."""
        logits = self.scores * np.float32(sharpness) + self.prior
        return float((logits.max(axis=0) - np.log(_column_softmax(logits).max(axis=0))).mean())

    def calibrated(self) -> Self:
        """Adjust the sharpness until the best label's probability tells how often it is right.

        Among very many classes, log loss alone would hedge against the unlikely ones. Where even
        wide leads often lose, as when labels are ambiguous, those are damped.
        """
        logits = self.scores * np.float32(self.sharpness)
        losses = np.array([self._confidence_loss(logits * np.float32(exp(p))) for p in POWERS])
        losses += POWER_PENALTY * POWERS**2
        factor = exp(softmax(-losses[None])[0] @ POWERS)
        logits *= np.float32(factor)
        least, damping = self._confidence_loss(logits), None
        for step in DAMPINGS:
            loss = self._confidence_loss(base.sharpened(logits.T, step).T)
            loss += DAMPING_PENALTY * abs(step[1])
            if loss >= least:
                break
            least, damping = loss, step
        return replace(self, sharpness=self.sharpness * factor, damping=damping)

    def _confidence_loss(self, logits: Array) -> float:
        """Return the log loss of the best label's probability, as a forecast of being right."""
        logits = logits + self.prior
        sure, right = _column_softmax(logits).max(axis=0), logits.max(axis=0) <= 0
        losses = -np.log(np.where(right, sure, 1 - sure) + 1e-5)
        return float(losses.mean() * self.rows / SAMPLES_WORTH_A_ROW)

    def estimate(self, log_prior: Array) -> Estimate:
        """Return the samples' accuracy under this prior, and whether they beat chance."""
        # Under the classes' real shares, so that scores get no credit for making up for the prior.
        shares = np.log(self.counts)
        fair = replace(self, prior=shares[self.rivals] - shares[self.owners])
        losses = [fair.loss(self.sharpness * part) for part in (0, 0.25, 0.5, 1)]
        explained = (losses[0] - min(losses)) * self.rows
        like_chance = self.rows >= LEAST_TESTED and explained < CHANCE_NATS
        best = (self.scores * self.sharpness + log_prior[self.rivals]).argmax(axis=0)
        right = self.rivals[best, np.arange(len(best))] == self.owners
        return Estimate(None if self.doubt else float(right.mean()), self.doubt, like_chance)


def _column_softmax(logits: Array) -> Array:
    """Return the softmax down each column. A floor keeps slow, denormal numbers out."""
    odds = np.exp(np.maximum(logits - logits.max(axis=0), -40))
    return odds / odds.sum(axis=0)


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


def _guessed_sharpness(shared: SharedCovariance, ridge: float) -> float:
    """Return a sharpness at which a class's mean is a clear case, for want of rows to test."""
    return base.guessed_lead(len(shared.means)) / max(shared.reach(ridge), 1.0)


@lru_cache(maxsize=2)
def _random_signs(purpose: str, width: int) -> Array:
    """Return a fixed row of 1 and -1 for each pseudo-sample that there can be."""
    words = random_words(0, purpose, MOST_SAMPLES * width // 64 + 1)
    bits = np.unpackbits(words.view(np.uint8), count=MOST_SAMPLES * width)
    return bits.reshape(-1, width).astype(np.int8) * 2 - 1
