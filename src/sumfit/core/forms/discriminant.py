"""The readout of wide memory: a blend of a whitened cosine and linear discriminant analysis."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array, Matrix, inner, unit_rows
from sumfit.core.expansion import Expansion
from sumfit.core.forms.penalty import LEAST_TEMPERATURE, PROBES, Overfit, probes, tuned_penalty
from sumfit.core.forms.trial import CHANCE_NATS, LEAST_TESTED, guessed_lead
from sumfit.core.gram import Gram
from sumfit.core.graph import Value
from sumfit.core.kernels import Kernel, Solver
from sumfit.core.linear import Sharpness
from sumfit.core.readout import Estimate, Readout, Scores
from sumfit.core.tally import Label, Tally, Targets, spread, union

COSINE_SHARE = 0.6
"""Chosen, like the next two, on held-out training rows of eight data sets."""

TOLERATED_SHORTFALL = 1.5
"""The right class is picked best at a lighter penalty than suits a regression, the more so among
many classes."""

GUESS_ROWS = 10
"""A guessed temperature counts for this many rows, beside that which the rows give."""


class RecentRow(NamedTuple):
    """One row's features, counted ``weight`` times."""

    features: Array
    labels: tuple[Label, ...]
    weight: int

    @classmethod
    def each(cls, features: Array, targets: Targets, weight: int) -> tuple[Self, ...]:
        rows = np.split(targets.member.indices, targets.member.indptr[1:-1])
        return tuple(
            cls(row, tuple(targets.labels[place] for place in own), weight)
            for row, own in zip(features.astype(np.int8), rows, strict=True)
        )


def factorise(gram: Gram, less: Array, penalty: float, kernel: Kernel) -> Solver:
    """In float32, unless a common offset makes the centring cancel too many digits."""
    dtype = np.float32 if penalty > 4e-3 * gram.diagonal().mean() else np.float64
    return kernel.factorise(gram, penalty, dtype, less)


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
    cholesky: Solver
    settled: Gram
    recent: tuple[RecentRow, ...]
    terms: tuple[tuple[float, Array], ...] = ()

    @classmethod
    def of(
        cls,
        gram: Gram,
        tally: Tally,
        penalty: float,
        settled: Gram,
        recent: tuple[RecentRow, ...],
        kernel: Kernel,
    ) -> Self:
        between = tally.sums / np.sqrt(tally.counts)[:, None]
        cholesky = factorise(gram, between, penalty, kernel)
        means = tally.sums / tally.counts[:, None]
        origin = means.mean(axis=0)
        means -= origin
        solved = cholesky.solve(np.vstack([probes(gram.order), means]))
        parts = origin, means, solved[PROBES:], solved[:PROBES]
        counts = tally.counts.clip(1)  # a class of light rows still has a mean of at least one
        return cls(tally.labels, counts, *parts, penalty, cholesky, settled, recent)

    @cached_property
    def centred(self) -> tuple[Array, Array, Array]:
        """From the mean of the means: each direction, its product with its mean, and its own."""
        directions = self.directions - self.directions.mean(axis=0)
        reach = np.einsum("ci,ci->c", self.means - self.means.mean(axis=0), directions)
        return directions, reach.clip(1e-12), np.einsum("ci,ci->c", directions, directions)

    @cached_property
    def overfit(self) -> Overfit:
        """Of the regressions of each class against the rest, which point along the directions."""
        counts, (_, reach, lengths) = self.counts, self.centred
        fitted, penalised = 1 + counts * reach, counts * self.penalty * lengths
        losses = np.array([fitted - penalised, penalised]) @ (counts / fitted**2)
        return Overfit.of(self.penalty * self.solved_probes, *losses)

    def with_recent_rows(self, settled: Gram, recent: tuple[RecentRow, ...]) -> Self | None:
        """The whitening after a few more rows, or None if that needs a new factorisation."""
        known = len(self.recent)
        if (
            settled is not self.settled
            or not known <= len(recent) <= known + 8
            or any(a is not b for a, b in zip(self.recent, recent, strict=False))
            or any(row.weight < 0 for row in recent[known:])  # downdates lose digits
        ):
            return None
        whitening = self
        for row in recent[known:]:
            whitening = whitening._with_row(row)
        return whitening

    def _with_row(self, row: RecentRow) -> Self:
        """Welford's update: ``S`` gains ``n w / (n + w)`` times the offset's outer product."""
        labels = union(self.labels, row.labels)
        counts, means, directions = (
            spread(rows, self.labels, labels) for rows in (self.counts, self.means, self.directions)
        )
        own = labels.index(row.labels[0])
        offset = row.features - self.origin - means[own]
        solved = self.cholesky.solve(offset[None])[0]
        for gain, vector in self.terms:
            solved -= gain * np.einsum("i,i", vector, offset) * vector
        share = row.weight / (counts[own] + row.weight)
        added = counts[own] * share
        gain = added / (1 + added * np.einsum("i,i", offset, solved))
        counts[own] += row.weight
        means[own] += share * offset
        directions[own] += share * solved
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


@dataclass(frozen=True, eq=False)
class Discriminant(Readout):
    """Scores ``0.6 s sqrt((1 + 2/n) / (k K)) + 0.4 (s - k max(1 - 2/n, 0.2) / 2) / K``.

    For a class of ``n`` rows with mean ``m``, and ``g`` the mean of the class means,
    ``p = inverse(S + penalty I) (m - g)``, ``s = (h - g) . p``, ``k = (m - g) . p``, and ``K`` is
    the mean ``k``. Noise in a small class's mean inflates its ``k``, which the terms in ``2/n``
    undo. Without the floor of 0.2, a class of one row would claim nearly every input.
    """

    expansion: Expansion
    weights: Array
    bias: Array
    sharpness: Sharpness
    like_chance: bool
    tried: Mapping[float, Whitening]
    """By penalty. Kept only to speed up the next solve."""

    @classmethod
    def of(
        cls,
        expansion: Expansion,
        whiten: Callable[[float], Whitening],
        lightest: float,
        tuned: bool,
    ) -> Self:
        """``whiten`` gives the whitening at a penalty."""
        tried: dict[float, Whitening] = {}

        def fit_at(penalty: float) -> Whitening:
            if penalty not in tried:
                tried[penalty] = whiten(penalty)
            return tried[penalty]

        chosen = fit_at(lightest)
        rows = chosen.overfit.distinct(int(chosen.counts.sum()) - len(chosen.counts))
        if tuned:
            tolerated = TOLERATED_SHORTFALL * (len(chosen.counts) / 2) ** 0.15
            chosen = fit_at(
                tuned_penalty(lightest, lambda at: fit_at(at).overfit.shortfall(rows) / tolerated)
            )
        counts, (directions, reach, _) = chosen.counts, chosen.centred
        scales, bias = blend(reach, counts)
        weights, linear = directions * scales[:, None], slice(expansion.linear)
        bias -= np.einsum("ci,i->c", weights, chosen.origin + chosen.means.mean(axis=0))
        unit_means = unit_rows(chosen.means[:, linear] + chosen.origin[linear])
        factor, like_chance = _sharpness(chosen, scales, rows)
        sharpness = Sharpness.uniform(factor, unit_means)
        if not tuned:
            base = 1.82 + 0.22 * np.log(reach.mean() * counts.sum()) - 0.51 / np.sqrt(counts)
            sharpness = Sharpness(base, -0.32, -0.37, unit_means)
        return cls(expansion, weights, bias, sharpness, like_chance, tried)

    @property
    def lead(self) -> float:
        return self.sharpness.factor / max(1 - 1 / len(self.weights), 0.5)

    def estimate(self, log_prior: Array) -> Estimate:
        why = "wide memory does not keep how each class's own rows vary"
        return Estimate(None, why, self.like_chance)

    def without_cache(self) -> Self:
        return replace(self, tried={})

    def scores(self, features: Array) -> Array:
        return inner(features.astype(np.float64), self.weights) + self.bias

    def read(self, x: Matrix, live: Array) -> Scores:
        features = self.expansion(x)
        scores = self.scores(features)[:, live]
        logits, cosines = self.sharpness.logits(scores, features[:, : self.expansion.linear], live)
        return Scores(logits, scores.max(axis=1) + cosines)

    def export(self, x: Value, live: Array) -> Value:
        features = self.expansion.export(x)
        scores = features @ self.weights[live].T + self.bias[live]
        return self.sharpness.export(scores, features[:, : self.expansion.linear], live)


def blend(reach: Array, counts: Array) -> tuple[Array, Array]:
    """For each class's ``k``, the factor on its ``s`` and the bias that give its score."""
    typical, noise = reach.mean(), 2 / counts
    scales = COSINE_SHARE * np.sqrt((1 + noise) / (reach * typical)) + (1 - COSINE_SHARE) / typical
    return scales, -(1 - COSINE_SHARE) * reach * np.maximum(1 - noise, 0.2) / (2 * typical)


def _sharpness(whitening: Whitening, scales: Array, rows: float) -> tuple[float, bool]:
    """The factor from scores to logits, and whether the labels look like chance.

    For rows left out, discriminant analysis of the scores themselves gives the temperature: their
    variance over the gap between a row's own class and the others. ``rows`` are the distinct
    ones, less one for each class.
    """
    counts, (_, reach, lengths) = whitening.counts, whitening.centred
    classes, excess, shares = len(counts), whitening.overfit.excess(rows), counts / counts.sum()
    guess = guessed_lead(classes) * max(1 - 1 / classes, 0.5)
    if not rows or classes < 2:
        return guess, False
    left_out = reach - excess / counts * (1 - 1 / classes)
    learned, gap = (float(shares @ (scales * own)) for own in (reach, left_out))
    variance = float(scales**2 @ (reach - whitening.penalty * lengths).clip(0))
    variance *= (1 + excess) ** 2 / classes / int(counts.sum() - classes)
    error = (variance / rows) ** 0.5  # of the gap
    temperature = variance / max(gap, error, 1e-9) + LEAST_TEMPERATURE * learned**0.5
    trust = rows / (rows + GUESS_ROWS)
    explained = rows * max(gap, 0) ** 2 / (2 * variance + 1e-300)
    like_chance = rows >= LEAST_TESTED and explained < CHANCE_NATS
    return guess ** (1 - trust) / max(temperature, 1e-3) ** trust, like_chance
