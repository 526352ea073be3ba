"""The readout of wide memory: a blend of a whitened cosine and linear discriminant analysis.

For the within-class scatter ``S``, the mean ``g`` of the class means, and a class of ``n`` rows
with the mean ``m``:

    p = inverse(S + penalty I) (m - g)     its direction
    k = (m - g) . p                        its reach, of which K is the mean over classes
    s = (h - g) . p                        for a row's features h

    score = c s sqrt((1 + 2/n) / (k K)) + (1 - c) (s - k max(1 - 2/n, floor) / 2) / K

``c`` is ``COSINE_SHARE``. Noise in a small class's mean inflates its ``k``, which the terms in
``2/n`` undo. The logits are the scores times a sharpness, after a correction for a ``LongTail``.

The penalty and the sharpness need no rows to test on. A ridge keeps ``d = e / (e + penalty)`` of
each direction with eigenvalue ``e``. Its freedom is ``sum d``, which random probes measure. With
``t = freedom / (rows - freedom)``, a row that was left out would have scores that vary ``1 + t``
times as widely as a learned row's, and its class's would be lower by ``t`` over that class's rows.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from math import asinh, ceil, log, log2
from typing import NamedTuple, Self

import numpy as np

from sumfit.linalg import Array, Matrix, inner, random_uniform
from sumfit.linalg.gram import Factor, Gram, factorise
from sumfit.readouts import base
from sumfit.readouts.base import CHANCE_NATS, LEAST_TESTED, Estimate, Readout, Scope, Scores
from sumfit.sums.base import Label, Tally, sum_by_label, union
from sumfit.sums.expansion import Expansion
from sumfit.sums.wide import RecentRow, WideSums

PROBES = 32
HEAVIEST = 64
"""The penalty is at most this many times the lightest."""
# These were chosen on held-out training rows.
LEAST_PENALTY, PENALTY_BY_ROWS = 0.15, 0.015
"""These multiply a row's centred squared norm, the second also by the rows over the width."""
LEAST_TEMPERATURE = 0.06
"""Real rows have heavier tails than the Gaussians of discriminant analysis, so its temperature is
raised by this share of a class's score."""
PROBE_ERRORS = 1.5
"""How many of the probes' standard errors the freedom may be above its measure."""
SHORTFALL_OF_COPIES, SHORTFALL_OF_FEWEST = 0.2, 3
"""Rows are copies if the shortfall is under the first with all, and the second with none."""
MOST_UPDATES = 8
"""For more new rows than this, factorising again is quicker than updating by each."""
# These were chosen on held-out training rows of eight data sets.
COSINE_SHARE = 0.6
REACH_FLOOR = 0.2
"""Without it, a class of one row would claim nearly every input."""
TOLERATED_SHORTFALL, TOLERANCE_POWER = 1.5, 0.15
"""The right class is picked best at a lighter penalty than suits a regression: this many times
lighter for two classes, and more with this power of their number."""
TAIL_ROWS, TAIL_BEND = 3, 18
"""For ``LongTail``: a class of so many rows has its score halved, and how much the scores bend."""
GUESS_ROWS = 10
"""A guessed temperature counts for this many rows, beside that which the rows give."""


def lightest_penalty(trace: float, tally: Tally) -> float:
    """Return the first penalty to try, for a Gram of this trace.

    It grows with the rows, or repeated rows would drown it. It is rounded to a power of two so
    that it seldom moves, and one more row is then a change of rank one.
    """
    width, mean = len(tally.total), tally.total / tally.rows
    spread_of_a_row = max(trace / tally.rows - float(np.square(mean).sum()), width / 100)
    factor = max(LEAST_PENALTY, PENALTY_BY_ROWS * tally.rows / width)
    return 2.0 ** round(log2(spread_of_a_row * factor))


@lru_cache(maxsize=2)
def probes(width: int) -> Array:
    """Return fixed rows of random signs, whose quadratic forms estimate a matrix's trace."""
    return np.sign(random_uniform(0, "probes", PROBES, width) - 0.5)


class Overfit(NamedTuple):
    """How closely a ridge regression follows the rows that it has learned."""

    whole: float
    """The sum of ``d^2``."""
    partial: float
    """The sum of ``d (1 - d)``."""
    ratio: float
    """The residual part of the ridge's loss, over the penalty's part."""

    @classmethod
    def of(cls, penalised_probes: Array, residual: float, penalised: float) -> Self:
        """Measure it from the probes, solved and times the penalty, and the loss's two parts."""
        kept = probes(penalised_probes.shape[1]) - penalised_probes
        whole = float((kept * kept).sum()) / PROBES
        partial = float((kept * penalised_probes).sum()) / PROBES
        return cls(whole, max(partial, 1e-9), max(residual, 0) / max(penalised, 1e-300))

    @property
    def rank(self) -> float:
        """About how many directions the rows vary in, under a light ridge."""
        return (self.whole + self.partial) ** 2 / max(self.whole, 1e-9)

    def excess(self, rows: float) -> float:
        """Return the ``t`` of the equations, for this many distinct rows."""
        freedom = self.whole + self.partial
        spare = rows - freedom - PROBE_ERRORS * (2 * self.whole / PROBES) ** 0.5
        return min(freedom / max(spare, 1e-9), self.whole / self.partial)  # the most it can be

    def shortfall(self, rows: float) -> float:
        """Return how many times heavier the penalty should be, by MacKay's evidence rule."""
        return self.excess(rows) * self.ratio

    def distinct_rows(self, rows: int) -> float:
        """Estimate how many of this many rows differ.

        If a light ridge fits everything with far less freedom than rows, many are copies.
        """
        if self.shortfall(rows) > SHORTFALL_OF_COPIES or self.shortfall(0) > SHORTFALL_OF_FEWEST:
            return rows
        return min(rows, self.rank)


def tuned_penalty(lightest: float, shortfall_at: Callable[[float], float]) -> float:
    """Raise the penalty by powers of 4 until its ``shortfall`` ratio is at most 1, or a cap."""
    penalty, heaviest = lightest, lightest * HEAVIEST
    while penalty < heaviest and (shortfall := shortfall_at(penalty)) > 1:
        penalty = min(penalty * 4 ** ceil(log(min(shortfall, HEAVIEST), 4)), heaviest)
    return penalty


def solve(sums: WideSums, device: str | None, earlier: Readout | None) -> "Discriminant":
    """Solve at the lightest penalty that does not overfit, reusing an earlier readout's work."""
    known = earlier.tried if isinstance(earlier, Discriminant) else {}
    gram, tried = cache(sums.gram), dict[float, Whitening]()

    def whitening_at(penalty: float) -> Whitening:
        if penalty not in tried:
            updated = known[penalty].updated_to(sums) if penalty in known else None
            tried[penalty] = updated or Whitening.of(sums, gram(), penalty, device)
        return tried[penalty]

    lightest = lightest_penalty(sums.diagonal().sum(), sums.tally)
    counts, overfit = whitening_at(lightest).counts, whitening_at(lightest).overfit
    freedom = int(counts.sum()) - len(counts)
    rows, rank = overfit.distinct_rows(freedom), overfit.rank
    tolerated = TOLERATED_SHORTFALL * (len(counts) / 2) ** TOLERANCE_POWER
    penalty = tuned_penalty(
        lightest, lambda at: whitening_at(at).overfit.shortfall(rows) / tolerated
    )
    chosen = whitening_at(penalty)
    copies = max(freedom / max(rank, 1), 1) if rank < sums.width / 4 else 1  # or it shows nothing
    readout = Discriminant.of(sums, chosen, copies, *_sharpness(chosen, rows), tried)
    return replace(readout, tail=LongTail.of(chosen))


@dataclass(frozen=True, eq=False)
class Whitening:
    """The class means, and their products and the probes' with ``inverse(S + penalty I)``.

    ``S`` is the within-class scatter. Both are measured from ``origin``. Rows learned since the
    factorisation are kept as Sherman-Morrison terms ``(gain, vector)``.
    """

    labels: tuple[Label, ...]
    counts: Array
    origin: Array
    means: Array
    directions: Array
    solved_probes: Array
    penalty: float
    cholesky: Factor
    settled: Gram
    recent: tuple[RecentRow, ...]
    terms: tuple[tuple[float, Array], ...] = ()

    @classmethod
    def of(cls, sums: WideSums, gram: Gram, penalty: float, device: str | None) -> Self:
        """Factorise the scatter of these sums, whose whole ``gram`` is given."""
        tally = sums.tally
        between = tally.sums / np.sqrt(tally.counts)[:, None]
        cholesky = factorise(gram, between, penalty, device)
        means = tally.sums / tally.counts[:, None]
        origin = means.mean(axis=0)
        means -= origin
        solved = cholesky.solve(np.vstack([probes(gram.order), means]))
        parts = origin, means, solved[PROBES:], solved[:PROBES]
        counts = tally.counts.clip(1)  # a class of light rows still has a mean of at least one
        return cls(tally.labels, counts, *parts, penalty, cholesky, sums.settled, sums.recent)

    @cached_property
    def centred(self) -> tuple[Array, Array, Array]:
        """Each class's ``p``, its reach ``k``, and the squared length of its ``p``."""
        directions = self.directions - self.directions.mean(axis=0)
        reach = np.einsum("ci,ci->c", self.means - self.means.mean(axis=0), directions)
        return directions, reach.clip(1e-12), np.einsum("ci,ci->c", directions, directions)

    @cached_property
    def overfit(self) -> Overfit:
        """The overfit of each class's regression against the rest, which points along ``p``."""
        counts, (_, reach, lengths) = self.counts, self.centred
        fitted, penalised = 1 + counts * reach, counts * self.penalty * lengths
        losses = np.array([fitted - penalised, penalised]) @ (counts / fitted**2)
        return Overfit.of(self.penalty * self.solved_probes, *losses)

    def updated_to(self, sums: WideSums) -> Self | None:
        """Return the whitening of sums with a few more rows, or None if that needs a new one."""
        known, recent = len(self.recent), sums.recent
        if (
            sums.settled is not self.settled
            or not known <= len(recent) <= known + MOST_UPDATES
            or any(a is not b for a, b in zip(self.recent, recent, strict=False))
            or any(row.weight < 0 for row in recent[known:])  # downdates lose digits
        ):
            return None
        whitening = self
        for row in recent[known:]:
            whitening = whitening._with_row(row)
        return whitening

    def _with_row(self, row: RecentRow) -> Self:
        """Add a row of weight ``w``, so ``S`` gains ``n w / (n + w)`` of its offset's square."""
        labels = union(self.labels, row.labels)
        parts = self.counts, self.means, self.directions
        counts, means, directions = (sum_by_label(part, self.labels, labels) for part in parts)
        place = labels.index(row.labels[0])
        offset = row.features - self.origin - means[place]
        solved = self.cholesky.solve(offset[None])[0]
        for gain, vector in self.terms:
            solved -= gain * np.einsum("i,i", vector, offset) * vector
        share = row.weight / (counts[place] + row.weight)
        added = counts[place] * share
        gain = added / (1 + added * np.einsum("i,i", offset, solved))
        counts[place] += row.weight
        means[place] += share * offset
        directions[place] += share * solved
        directions, solved_probes = (
            rows - np.outer(gain * np.einsum("ci,i->c", rows, offset), solved)
            for rows in (directions, self.solved_probes)
        )
        return replace(
            self,
            labels=labels,
            counts=counts,
            means=means,
            directions=directions,
            solved_probes=solved_probes,
            recent=(*self.recent, row),
            terms=(*self.terms, (gain, solved)),
        )


class LongTail(NamedTuple):
    """A correction of the scores where many classes are tiny. Among equal classes it is none.

    An input near a tiny class's few rows scores far higher than any in a large class does, and is
    no likelier to be right. So tiny classes' scores are scaled down, and all high ones are bent:

        corrected = unit asinh(bend factor score / unit) / asinh(bend)
    """

    factors: Array
    unit: float
    """The score of a typical learned row, which the bending leaves as it is."""
    bend: float

    @classmethod
    def of(cls, whitening: Whitening) -> Self:
        counts, reach = whitening.counts, whitening.centred[1]
        factors = 1 / (1 + TAIL_ROWS / base.rows_if_settled(counts))
        factors /= np.average(factors, weights=counts)
        unit = np.average(factors * blend(reach, counts)[0] * reach, weights=counts)
        return cls(factors, float(unit), TAIL_BEND * float(np.log(factors).std()) + 1e-3)

    def corrected(self, scores: Array, live: Array) -> Array:
        bent = np.arcsinh(scores * (self.factors[live] * self.bend / self.unit))
        return bent * (self.unit / asinh(self.bend))


@dataclass(frozen=True, eq=False)
class Discriminant(Readout):
    """The readout, which is linear in the random features."""

    expansion: Expansion
    weights: Array
    bias: Array
    scope: Scope
    """The cosines of the classes' own rows, which are measured in the linear features."""
    sharpness: float
    like_chance: bool
    tried: Mapping[float, Whitening]
    """The whitening at each penalty. It is kept only to speed up the next solve."""
    tail: LongTail | None = None

    @classmethod
    def of(
        cls,
        sums: WideSums,
        whitening: Whitening,
        copies: float,
        sharpness: float,
        like_chance: bool,
        tried: Mapping[float, Whitening],
    ) -> Self:
        """Fold the blend of a whitening's directions into one weight vector for each class."""
        (directions, reach, _), means, counts = whitening.centred, whitening.means, whitening.counts
        scales, bias = blend(reach, counts)
        weights, linear = directions * scales[:, None], slice(sums.expansion.linear)
        bias -= np.einsum("ci,i->c", weights, whitening.origin + means.mean(axis=0))
        length = sums.diagonal()[linear].sum() / sums.tally.rows
        scope = Scope.of_means(means[:, linear] + whitening.origin[linear], counts, length, copies)
        return cls(sums.expansion, weights, bias, scope, sharpness, like_chance, tried)

    @property
    def lead(self) -> float:
        return self.sharpness / base.centring_loss(len(self.weights))

    def estimate(self, log_prior: Array) -> Estimate:
        why = "wide memory does not keep how each class's own rows vary"
        return Estimate(None, why, self.like_chance)

    def without_cache(self) -> Self:
        return replace(self, tried={})

    def read(self, x: Matrix, live: Array) -> Scores:
        features = self.expansion(x)
        scores = (inner(features.astype(np.float64), self.weights) + self.bias)[:, live]
        cosines = self.scope.cosines(features, live)
        familiarity = base.at_best(scores + cosines, scores)
        logits = self.sharpness * (self.tail.corrected(scores, live) if self.tail else scores)
        return Scores(logits, familiarity, self.scope.typicality(cosines, live))


def blend(reach: Array, counts: Array) -> tuple[Array, Array]:
    """Return, for each class's ``k``, the factor on its ``s`` and the bias that give its score."""
    typical, noise = reach.mean(), 2 / counts
    scales = COSINE_SHARE * np.sqrt((1 + noise) / (reach * typical)) + (1 - COSINE_SHARE) / typical
    return scales, -(1 - COSINE_SHARE) * reach * np.maximum(1 - noise, REACH_FLOOR) / (2 * typical)


def _sharpness(whitening: Whitening, rows: float) -> tuple[float, bool]:
    """Return the factor from scores to logits, and whether the labels look like chance.

    For rows left out, discriminant analysis of the scores themselves gives the temperature: their
    variance over the gap between a row's own class and the others. ``rows`` are the distinct
    ones, less one for each class.
    """
    counts, (_, reach, lengths) = whitening.counts, whitening.centred
    classes, excess, shares = len(counts), whitening.overfit.excess(rows), counts / counts.sum()
    scales = blend(reach, counts)[0]
    guess = base.guessed_lead(classes) * base.centring_loss(classes)
    if not rows or classes < 2:
        return guess, False
    left_out = reach - excess / counts * (1 - 1 / classes)
    learned, gap = (float(shares @ (scales * part)) for part in (reach, left_out))
    variance = float(scales**2 @ (reach - whitening.penalty * lengths).clip(0))
    variance *= (1 + excess) ** 2 / classes / int(counts.sum() - classes)
    error = (variance / rows) ** 0.5  # of the gap
    temperature = variance / max(gap, error, 1e-9) + LEAST_TEMPERATURE * learned**0.5
    trust = rows / (rows + GUESS_ROWS)
    explained = rows * max(gap, 0) ** 2 / (2 * variance + 1e-300)
    like_chance = rows >= LEAST_TESTED and explained < CHANCE_NATS
    return guess ** (1 - trust) / max(temperature, 1e-3) ** trust, like_chance
