"""How a readout tests itself with no data, to choose its ridge and its temperature.

A class's mean and scatter give stand-in rows that vary as its own did. Each is scored by linear
discriminant analysis as if it had been left out, which has a closed form. Stand-ins would flatter
a readout that used each class's own scatter, so only the linear one is tested.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations_with_replacement
from math import exp, log
from typing import NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array, blocks, inner, random_words, softmax
from sumfit.core.forms.scatter import Pooled, Scatter, shrinks
from sumfit.core.priors import PRIORS
from sumfit.core.readout import Estimate, sharpened

MOST_STAND_INS = 1000
MOST_RIVALS = 128
"""A stand-in's score is kept for at most this many classes."""

RIDGES = np.geomspace(0.1, 10, 5)
DECISIVENESS = 30
"""A ridge counts ``e`` times less for each 1/30 by which its log loss exceeds the best one's."""

OWN_SCATTER_RIDGE = 0.25
"""Classes' own scatters do much of a ridge's work, and are best beside one of about this size."""

DAMPINGS = [(step / 20, -0.3 * step) for step in (1, 2, 3)]
"""For ``sharpened``: each damps wide leads, and sharpens close calls a little to make up."""

LEAST_TESTED = 20
TOO_FEW_ROWS = f"it needs two classes, three distinct rows to a class, and {LEAST_TESTED} in all"

CHANCE_NATS = 5.0
"""Labels that explain less than this, over all the rows tested, look like chance."""


@dataclass(frozen=True, eq=False)
class StandIns:
    """Rows along the pooled axes. Each is its class's mean plus an offset."""

    pooled: Pooled
    owners: Array
    parts: tuple[Array, ...]
    """The offsets and, if it is not all of them, last the part that the factors gave. Only that
    is in the pooled covariance."""

    outside: Array
    """Each offset's squared length off the axes."""

    products: tuple[Array, ...]
    """By axis, the product of each pair of those parts."""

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
        parts: tuple[Array, ...] = (inner(known, pooled.axes),)
        outside = np.array([own.missing / own.distinct for own in classes], np.float32)[owners]
        if pooled.missing > 1e-4:
            noise = inner(_signs("noise", width)[:count], pooled.axes)
            noise *= np.sqrt(outside / width)[:, None]
            parts, outside = (parts[0] + noise, *parts), outside - np.square(noise).sum(axis=1)
        products = tuple(a * b for a, b in combinations_with_replacement(parts, 2))
        return cls(pooled, owners, parts, outside, products)

    def left_out(self, ridge: float) -> tuple[Array, Array]:
        """Each row's likeliest classes, its own among them, and their scores less its own class's.

        Rows run along the second axis. Leaving one out moves its class's mean, and takes a term of
        rank one from the covariance.
        """
        pooled, (along, across) = self.pooled, self.pooled.precisions(ridge)
        lengths = [inner(along[None], product)[0] for product in self.products]
        whole, mixed, known = lengths if len(lengths) == 3 else lengths * 3
        whole = whole + across * self.outside
        weights, rows = pooled.means * along, pooled.distinct[self.owners]
        reaches, stretch = np.einsum("ij,ij->i", weights, pooled.means), rows / (rows - 1)
        left = np.maximum(pooled.freedom - stretch * known, 1e-4 * pooled.freedom)
        gain = (stretch / left).astype(np.float32)
        own = (stretch**2 * (whole + gain * mixed**2) * shrinks(rows - 1)).astype(np.float32)
        found = []
        for block in blocks(len(rows), 2**20 // len(weights)):
            owners = self.owners[block]
            mine, (some, which) = (owners, np.arange(len(owners))), np.unique(owners, False, True)
            between = reaches[:, None] - 2 * inner(weights, pooled.means[some]) + reaches[some]
            towards = [inner(weights, part[block]) for part in self.parts]
            towards = [each - each[mine] for each in towards]
            distances = between[:, which] - 2 * towards[0] + whole[block]
            distances += gain[block] * (mixed[block] - towards[-1]) ** 2
            scores = own[block] - distances * shrinks(pooled.distinct)[:, None]
            rivals = np.broadcast_to(np.arange(len(weights))[:, None], scores.shape)
            if len(weights) > MOST_RIVALS:
                scores[mine] = np.inf
                rivals = np.argpartition(scores, -MOST_RIVALS, axis=0)[-MOST_RIVALS:].copy()
                scores = np.take_along_axis(scores, rivals, axis=0)
            found.append((rivals, np.where(rivals == owners, 0, scores)))
        return np.hstack([each[0] for each in found]), np.hstack([each[1] for each in found])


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

    damping: Sequence[float] | None = None
    """Powers for ``sharpened``."""

    @classmethod
    def of(cls, stand_ins: StandIns, ridge: float, near: float = 0) -> Self:
        """With the sharpness of least log loss, by Newton's method. Few rows keep to a guess.

        The search starts at the sharpness ``near``, if that is given.
        """
        pooled, owners = stand_ins.pooled, stand_ins.owners
        rivals, scores = stand_ins.left_out(ridge)
        prior = np.log(PRIORS["tempered"](pooled.counts)).astype(np.float32)
        prior = prior[rivals] - prior[owners]
        rows = min(int(pooled.distinct[pooled.distinct > 1].sum()), MOST_STAND_INS)
        guess = log(_guessed_sharpness(pooled, ridge))
        power = log(near) if near else guess
        for _ in range(30):
            logits = scores * np.float32(exp(power))
            weighted = _chances(logits + prior) * logits
            first, second = weighted.sum(axis=0), np.einsum("ij,ij->j", weighted, logits)
            slope, bend = float(first.mean()), float((second - first**2).mean())
            step = (rows * slope + power - guess) / (rows * (bend + max(slope, 0)) + 1)
            power -= min(max(step, -1.5), 1.5)
            if abs(step) < 0.02:
                break
        doubt = _doubt(pooled, rows)
        return cls(pooled.counts, owners, rivals, scores, prior, rows, exp(power), doubt)

    def loss(self, sharpness: float) -> float:
        logits = self.scores * np.float32(sharpness) + self.prior
        return float((logits.max(axis=0) - np.log(_chances(logits).max(axis=0))).mean())

    def for_confidence(self) -> Self:
        """With the sharpness at which the best label's probability tells how often it is right.

        Among very many classes, log loss alone would hedge against the unlikely ones. Where even
        wide leads often lose, as when labels are ambiguous, those are damped.
        """
        powers = np.linspace(-0.6, 0.9, 7)
        logits = self.scores * np.float32(self.sharpness)
        losses = [self._surprise(logits * np.float32(exp(p))) + 2 * p**2 for p in powers]
        factor = exp(softmax(-np.array([losses]))[0] @ powers)
        logits *= np.float32(factor)
        least, damping = self._surprise(logits), None
        for step in DAMPINGS:
            loss = self._surprise(sharpened(logits.T, step).T) + 4 * abs(step[1])
            if loss >= least:
                break
            least, damping = loss, step
        return replace(self, sharpness=self.sharpness * factor, damping=damping)

    def _surprise(self, logits: Array) -> float:
        """The log loss of the best label's probability. Three stand-ins count as one real row."""
        logits = logits + self.prior
        sure, right = _chances(logits).max(axis=0), logits.max(axis=0) <= 0
        return float(-np.log(np.where(right, sure, 1 - sure) + 1e-5).mean() * self.rows / 3)

    def estimate(self, log_prior: Array) -> Estimate:
        # Under the classes' real shares, so that scores get no credit for making up for the prior.
        shares = np.log(self.counts)
        fair = replace(self, prior=shares[self.rivals] - shares[self.owners])
        losses = [fair.loss(self.sharpness * part) for part in (0, 0.25, 0.5, 1)]
        explained = (losses[0] - min(losses)) * self.rows
        like_chance = self.rows >= LEAST_TESTED and explained < CHANCE_NATS
        best = (self.scores * self.sharpness + log_prior[self.rivals]).argmax(axis=0)
        right = self.rivals[best, np.arange(len(best))] == self.owners
        return Estimate(None if self.doubt else float(right.mean()), self.doubt, like_chance)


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
        losses, powers = np.zeros(len(RIDGES)), np.zeros(len(RIDGES))
        for n, ridge in enumerate(RIDGES):
            trial = Trial.of(stand_ins, ridge, 2 * exp(powers[n - 1]) if n else 0)
            losses[n], powers[n] = trial.loss(trial.sharpness) + 0.01, log(trial.sharpness)
        weights = np.exp(DECISIVENESS * (1 - losses / losses.min()))
        ridge = exp(np.average(np.log(RIDGES), weights=weights))
        ridge *= (OWN_SCATTER_RIDGE / ridge) ** (0.7 * own_scatter)
        # Unequal copies of few rows make stand-ins resemble each other, which hides overfitting.
        ridge = max(ridge, 2 * pooled.repeated * min(len(pooled.origin) / pooled.freedom, 1))
        near = exp(np.interp(log(ridge), np.log(RIDGES), powers))
        trial = Trial.of(stand_ins, ridge, near).for_confidence()
        return cls(ridge, trial.sharpness, trial)


def _chances(logits: Array) -> Array:
    """Softmax down each column. The floor keeps slow, denormal numbers out."""
    odds = np.exp(np.maximum(logits - logits.max(axis=0), -40))
    return odds / odds.sum(axis=0)


def _doubt(pooled: Pooled, rows: int) -> str | None:
    if pooled.repeated > 0.5:
        return "most of its rows are copies of others"
    if rows < LEAST_TESTED or np.average(pooled.distinct, weights=pooled.distinct) < 3:
        return TOO_FEW_ROWS
    # Past these shares, stand-ins were much easier than held-out training rows.
    if pooled.missing > (0.2 if pooled.lacks_only_weak else 0.3):
        return "it keeps too little of how each class's rows vary"
    return None


def guessed_lead(classes: int) -> float:
    """The logits by which a clear case is taken to lead, for want of rows to test."""
    return 2.5 * log(classes + 1)


def _guessed_sharpness(pooled: Pooled, ridge: float) -> float:
    """A sharpness at which a class's own mean is a clear case, for want of rows to test."""
    return guessed_lead(len(pooled.means)) / max(pooled.reach(ridge), 1.0)


@lru_cache(maxsize=2)
def _signs(purpose: str, width: int) -> Array:
    words = random_words(0, purpose, MOST_STAND_INS * width // 64 + 1)
    bits = np.unpackbits(words.view(np.uint8), count=MOST_STAND_INS * width)
    return bits.reshape(-1, width).astype(np.int8) * 2 - 1
