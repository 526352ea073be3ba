"""The readout of wide memory: a blend of a whitened cosine and linear discriminant analysis."""

from dataclasses import dataclass, replace
from math import log2
from typing import NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array, Matrix, inner, unit_rows
from sumfit.core.expansion import Expansion
from sumfit.core.gram import Gram
from sumfit.core.graph import Value
from sumfit.core.kernels import Kernel, Solver
from sumfit.core.linear import Sharpness
from sumfit.core.summary import Readout, Scores
from sumfit.core.tally import Label, Tally, Targets, spread, union

COSINE_SHARE = 0.6
"""Chosen, like the penalty's constants, on held-out training rows of four data sets."""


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


def penalty_for(trace: float, tally: Tally) -> float:
    """``t max(0.15, 0.015 rows / width)``, for a row's mean centred squared norm ``t``.

    It grows with the rows, or repeated rows would drown it. It is rounded to a power of two so
    that it seldom moves, and one more row is then a change of rank one.
    """
    width, mean = len(tally.total), tally.total / tally.rows
    spread_of_a_row = max(trace / tally.rows - float(np.square(mean).sum()), width / 100)
    return 2.0 ** round(log2(spread_of_a_row * max(0.15, 0.015 * tally.rows / width)))


def factorise(gram: Gram, less: Array, penalty: float, trace: float, kernel: Kernel) -> Solver:
    """In float32, unless a common offset makes the centring cancel too many digits."""
    dtype = np.float32 if penalty > 4e-3 * trace / gram.order else np.float64
    return kernel.factorise(gram, penalty, dtype, less)


@dataclass(frozen=True, eq=False)
class Whitening:
    """The class means, and their products with ``inverse(S + penalty I)``.

    ``S`` is the within-class scatter. Both are measured from ``origin``. Rows learned since the
    factorisation are kept as Sherman-Morrison terms ``(gain, vector)``.
    """

    labels: tuple[Label, ...]
    counts: Array
    origin: Array
    means: Array
    directions: Array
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
        trace: float,
        settled: Gram,
        recent: tuple[RecentRow, ...],
        kernel: Kernel,
    ) -> Self:
        penalty = penalty_for(trace, tally)
        between = tally.sums / np.sqrt(tally.counts)[:, None]
        cholesky = factorise(gram, between, penalty, trace, kernel)
        means = tally.sums / tally.counts[:, None]
        origin = means.mean(axis=0)
        means -= origin
        solved = origin, means, cholesky.solve(means)
        return cls(tally.labels, tally.counts, *solved, penalty, cholesky, settled, recent)

    def with_recent_rows(
        self, tally: Tally, trace: float, settled: Gram, recent: tuple[RecentRow, ...]
    ) -> Self | None:
        """The whitening after a few more rows, or None if that needs a new factorisation."""
        known = len(self.recent)
        if (
            settled is not self.settled
            or not known <= len(recent) <= known + 8
            or any(a is not b for a, b in zip(self.recent, recent, strict=False))
            or any(row.weight < 0 for row in recent[known:])  # downdates lose digits
            or penalty_for(trace, tally) != self.penalty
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
        directions -= np.outer(gain * np.einsum("ci,i->c", directions, offset), solved)
        return replace(
            self,
            labels=labels,
            counts=counts,
            means=means,
            directions=directions,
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
    whitening: Whitening | None
    """Kept only to speed up the next solve."""

    weights: Array
    bias: Array
    sharpness: Sharpness

    @classmethod
    def of(cls, expansion: Expansion, whitening: Whitening) -> Self:
        weights, bias, typical = cls.blend(whitening)
        counts, linear = whitening.counts, slice(expansion.linear)
        unit_means = unit_rows(whitening.means[:, linear] + whitening.origin[linear])
        base = 1.82 + 0.22 * np.log(typical * counts.sum()) - 0.51 / np.sqrt(counts)
        return cls(expansion, whitening, weights, bias, Sharpness(base, -0.32, -0.37, unit_means))

    @staticmethod
    def blend(whitening: Whitening) -> tuple[Array, Array, float]:
        """The weights, the bias and ``K``."""
        centre = whitening.means.mean(axis=0)
        directions = whitening.directions - whitening.directions.mean(axis=0)
        reach = np.maximum(np.einsum("ci,ci->c", whitening.means - centre, directions), 1e-12)
        typical = reach.mean()
        noise = 2 / whitening.counts
        cosine = np.sqrt((1 + noise) / (reach * typical))
        weights = directions * (COSINE_SHARE * cosine + (1 - COSINE_SHARE) / typical)[:, None]
        bias = -np.einsum("ci,i->c", weights, whitening.origin + centre)
        bias -= (1 - COSINE_SHARE) * reach * np.maximum(1 - noise, 0.2) / (2 * typical)
        return weights, bias, typical

    def without_cache(self) -> Self:
        return replace(self, whitening=None)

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
