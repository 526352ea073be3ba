"""How a readout tests itself with no data, to choose its ridge and its temperature.

A class's mean and scatter give stand-in rows that vary as its own did. Each is scored by linear
discriminant analysis as if it had been left out, which has a closed form. Stand-ins would flatter
a readout that used each class's own scatter, so only the linear one is tested.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import exp, log
from typing import NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array, blocks, inner, random_words, softmax
from sumfit.core.forms.scatter import Pooled, Scatter, shrinks
from sumfit.core.priors import PRIORS
from sumfit.core.summary import Estimate

MOST_STAND_INS = 1000
MOST_RIVALS = 128
"""A stand-in's score is kept for at most this many classes."""

RIDGES = np.geomspace(0.1, 10, 5)
DECISIVENESS = 30
"""A ridge counts ``e`` times less for each 1/30 by which its log loss exceeds the best one's."""

OWN_SCATTER_RIDGE = 0.25
"""Classes' own scatters do much of a ridge's work, and are best beside one of about this size."""

LEAST_TESTED = 20
TOO_FEW_ROWS = f"it needs two classes, three distinct rows to a class, and {LEAST_TESTED} in all"

CHANCE_NATS = 5.0
"""Labels that explain less than this, over all the rows tested, look like chance."""


@dataclass(frozen=True, eq=False)
class StandIns:
    """Rows along the pooled axes. Each is its class's mean plus an offset."""

    pooled: Pooled
    owners: Array
    rows: Array
    known: Array
    """The part of each offset that the factor gave, and which is thus in the pooled covariance."""

    outside: Array
    """Each offset's squared length off the axes."""

    products: Array
    """For each row ``x``, offset ``o`` and known part ``k``: ``xx, xk, oo, ok, kk`` by axis."""

    @classmethod
    def of(cls, pooled: Pooled, classes: Sequence[Scatter]) -> Self:
        """Classes get them in proportion to their rows, and in an order that no name affects."""
        order = np.lexsort((np.array([own.trace for own in classes]), pooled.distinct))
        ends = np.cumsum(np.where(pooled.distinct > 1, pooled.distinct, 0)[order])
        count = min(4 * int(ends[-1]), MOST_STAND_INS)
        owners = order[np.searchsorted(ends, (np.arange(count) + 0.5) / count * ends[-1])]
        width = len(pooled.origin)
        signs, known = _signs("stand-ins", width), np.zeros((count, width), np.float32)
        for place, start, size in zip(*np.unique(owners, True, return_counts=True), strict=True):
            own, rows = classes[place], slice(start, start + size)
            known[rows] = inner(signs[rows, : len(own.factor)], own.factor.T) / own.distinct**0.5
        offsets = known = inner(known, pooled.axes)
        outside = np.array([own.missing / own.distinct for own in classes], np.float32)[owners]
        if pooled.missing > 1e-4:
            noise = inner(_signs("noise", width)[:count], pooled.axes)
            noise *= np.sqrt(outside / width)[:, None]
            offsets, outside = known + noise, outside - np.square(noise).sum(axis=1)
        x = pooled.means[owners] + offsets
        pairs = [x * x, x * known, offsets * offsets, offsets * known, known * known]
        return cls(pooled, owners, x, known, outside, np.concatenate(pairs))

    def left_out(self, ridge: float) -> tuple[Array, Array]:
        """Each row's likeliest classes, its own among them, and their scores less its own class's.

        Leaving a row out moves its class's mean, and takes a term of rank one from the covariance.
        """
        pooled, (along, across) = self.pooled, self.pooled.precisions(ridge)
        xx, xk, oo, ok, kk = inner(along[None], self.products).reshape(5, -1)
        weights, rows = pooled.means * along, pooled.distinct[self.owners]
        mm, stretch = np.einsum("ij,ij->i", weights, pooled.means), rows / (rows - 1)
        left = np.maximum(pooled.freedom - stretch * kk, 1e-4 * pooled.freedom)
        gain = (stretch / left).astype(np.float32)
        own = -(stretch**2) * (oo + across * self.outside + gain * ok**2) * shrinks(rows - 1)
        xx, parts = xx + across * self.outside, []
        for block in blocks(len(xx), 2**20 // len(mm)):
            distances = xx[block, None] - 2 * inner(self.rows[block], weights) + mm
            leverage = xk[block, None] - inner(self.known[block], weights)
            distances += gain[block, None] * leverage**2
            scores = -distances * shrinks(pooled.distinct) - own[block, None].astype(np.float32)
            mine = np.arange(len(scores)), self.owners[block]
            scores[mine] = 0
            rivals = np.broadcast_to(np.arange(len(mm)), scores.shape)
            if len(mm) > MOST_RIVALS:
                scores[mine] = np.inf
                rivals = np.argpartition(scores, -MOST_RIVALS, axis=1)[:, -MOST_RIVALS:].copy()
                scores[mine] = 0
                scores = np.take_along_axis(scores, rivals, axis=1)
            parts.append((rivals, scores))
        return np.vstack([part[0] for part in parts]), np.vstack([part[1] for part in parts])


@dataclass(frozen=True, eq=False)
class Trial:
    """How the stand-ins fared at one ridge."""

    counts: Array
    owners: Array
    rivals: Array
    scores: Array
    prior: Array
    """The default prior's logit for each rival, less that for the row's own class."""

    rows: int
    """How many real rows the stand-ins can speak for."""

    sharpness: float
    """The factor that turns scores into logits."""

    doubt: str | None
    """Why their accuracy may be far from that of real rows."""

    @classmethod
    def of(cls, stand_ins: StandIns, ridge: float) -> Self:
        """With the sharpness of least log loss, by Newton's method. Few rows keep to a guess."""
        pooled, owners = stand_ins.pooled, stand_ins.owners
        rivals, scores = stand_ins.left_out(ridge)
        prior = np.log(PRIORS["tempered"](pooled.counts)).astype(np.float32)
        prior = prior[rivals] - prior[owners, None]
        rows = min(int(pooled.distinct[pooled.distinct > 1].sum()), MOST_STAND_INS)
        power = guess = log(_guessed_sharpness(pooled, ridge))
        for _ in range(30):
            logits = scores * np.float32(exp(power))
            weighted = softmax(logits + prior) * logits
            first, second = weighted.sum(axis=1), np.einsum("ij,ij->i", weighted, logits)
            slope, bend = float(first.mean()), float((second - first**2).mean())
            step = (rows * slope + power - guess) / (rows * (bend + max(slope, 0)) + 1)
            power -= min(max(step, -1.5), 1.5)
            if abs(step) < 0.02:
                break
        doubt = _doubt(pooled, rows)
        return cls(pooled.counts, owners, rivals, scores, prior, rows, exp(power), doubt)

    def loss(self, sharpness: float) -> float:
        logits = self.scores * np.float32(sharpness) + self.prior
        top = logits.max(axis=1)
        return float((top + np.log(np.exp(logits - top[:, None]).sum(axis=1))).mean())

    def for_confidence(self) -> Self:
        """With the sharpness at which the best label's probability tells how often it is right.

        Among very many classes, log loss alone would hedge against the unlikely ones.
        """
        powers, losses = np.linspace(-0.6, 0.9, 7), []
        for power in powers:
            chances = softmax(self.scores * np.float32(self.sharpness * exp(power)) + self.prior)
            sure = chances.max(axis=1)
            losses.append(-np.log(np.where(self._right(chances), sure, 1 - sure) + 1e-5).mean())
        weights = softmax(-(np.array([losses]) * self.rows / 3 + 2 * powers**2))[0]
        return replace(self, sharpness=self.sharpness * exp(weights @ powers))

    def estimate(self, log_prior: Array) -> Estimate:
        # Under the classes' real shares, so that scores get no credit for making up for the prior.
        shares = np.log(self.counts)
        fair = replace(self, prior=shares[self.rivals] - shares[self.owners, None])
        losses = [fair.loss(self.sharpness * part) for part in (0, 0.25, 0.5, 1)]
        explained = (losses[0] - min(losses)) * self.rows
        like_chance = self.rows >= LEAST_TESTED and explained < CHANCE_NATS
        right = self._right(self.scores * self.sharpness + log_prior[self.rivals])
        return Estimate(None if self.doubt else float(right.mean()), self.doubt, like_chance)

    def _right(self, logits: Array) -> Array:
        return self.rivals[np.arange(len(logits)), logits.argmax(axis=1)] == self.owners


class Tuning(NamedTuple):
    ridge: float
    """In units of the mean variance."""

    sharpness: float
    trial: Trial | None
    """None if there is one class, or none has two distinct rows."""

    @classmethod
    def of(cls, pooled: Pooled, classes: Sequence[Scatter], own_scatter: float) -> Self:
        """The ridge is a mean of several, weighed by log loss, so it never jumps between them.

        ``own_scatter``, from 0 to 1, is how far the real readout relies on each class's own.
        """
        if len(classes) < 2 or pooled.distinct.max() < 2:
            return cls(1.0, _guessed_sharpness(pooled, 1.0), None)
        stand_ins = StandIns.of(pooled, classes)
        trials = (Trial.of(stand_ins, ridge) for ridge in RIDGES)
        losses = np.array([trial.loss(trial.sharpness) + 0.01 for trial in trials])
        weights = np.exp(DECISIVENESS * (1 - losses / losses.min()))
        ridge = exp(np.average(np.log(RIDGES), weights=weights))
        ridge *= (OWN_SCATTER_RIDGE / ridge) ** (0.7 * own_scatter)
        # Unequal copies of few rows make stand-ins resemble each other, which hides overfitting.
        ridge = max(ridge, 2 * pooled.repeated * min(len(pooled.origin) / pooled.freedom, 1))
        trial = Trial.of(stand_ins, ridge).for_confidence()
        return cls(ridge, trial.sharpness, trial)


def _doubt(pooled: Pooled, rows: int) -> str | None:
    if pooled.repeated > 0.5:
        return "most of its rows are copies of others"
    if rows < LEAST_TESTED or np.average(pooled.distinct, weights=pooled.distinct) < 3:
        return TOO_FEW_ROWS
    # Past these shares, stand-ins were much easier than held-out training rows.
    if pooled.missing > (0.2 if pooled.lacks_only_weak else 0.3):
        return "it keeps too little of how each class's rows vary"
    return None


def _guessed_sharpness(pooled: Pooled, ridge: float) -> float:
    """A sharpness at which a class's own mean is a clear case, for want of rows to test."""
    return 2.5 * log(len(pooled.means) + 1) / max(pooled.reach(ridge), 1.0)


@lru_cache(maxsize=2)
def _signs(purpose: str, width: int) -> Array:
    words = random_words(0, purpose, MOST_STAND_INS * width // 64 + 1)
    bits = np.unpackbits(words.view(np.uint8), count=MOST_STAND_INS * width)
    return bits.reshape(-1, width).astype(np.int8) * 2 - 1
