"""What the readout is told of each class, and the covariance that all the classes share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import copysign
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import eigh, lapack, qr

from sumfit.core.arrays import Array, blocks, call_blas, inner, unit_rows
from sumfit.core.weighing import to_effective_rows

LEADING = 64
"""How many of a class's own directions the readout weighs."""

NEGLIGIBLE = 1e-3
"""A task that weighs less than this share of a class's average one is left out of it."""

LEAST_FLOOD = 8
"""Fewer copies of an input than this cannot be told from rows that happen to lie close."""


@dataclass(frozen=True, eq=False)
class Scatter:
    """A class's scatter is at least ``factor' factor``, and has this trace."""

    count: int
    distinct: int
    """How many of its rows differ, as far as the factor shows. The scatter is of this many."""

    mean: Array
    factor: Array
    leading: Array
    """The factor's strongest directions, each scaled by its root, strongest first."""

    trace: float
    missing: float
    """The part of the trace that the factor lacks."""

    @classmethod
    def of(cls, count: int, mean: Array, factor: Array, leading: Array, trace: float) -> Self:
        """Copies of a row are no further evidence, and a whole scatter's rank gives them away."""
        missing = max(trace - float(np.einsum("ij,ij->i", factor, factor).sum(dtype=float)), 0)
        rows, mean = _without_flood(count, mean, leading, trace)
        if missing > 1e-4 * trace or len(factor) >= min(rows - 1, len(mean)):
            return cls(count, rows, mean, factor, leading, trace, missing)
        share = (len(factor) + 1) / rows
        factor, leading = factor * share**0.5, leading * share**0.5
        return cls(count, len(factor) + 1, mean, factor, leading, trace * share, 0)

    @cached_property
    def direction(self) -> Array:
        return unit_rows(self.mean[None])[0].astype(np.float32)


class Moments(NamedTuple):
    """Some rows of a class as they are, before any copies among them are discounted."""

    rows: int
    mean: Array
    factor: Array
    trace: float

    def scatter(self) -> Scatter:
        leading = leading_directions(self.factor)
        return Scatter.of(self.rows, self.mean, self.factor, leading, self.trace)

    @staticmethod
    def weighed(parts: Sequence["Moments"], weights: Array) -> Scatter:
        """All their rows together, counted as so many equal rows as would say as much."""
        counts = np.array([part.rows for part in parts])
        used = np.flatnonzero(weights * counts > NEGLIGIBLE * (weights @ counts) / len(parts))
        if len(used) == 1:
            return parts[used[0]].scatter()
        parts, weights = (
            [parts[n] for n in used.tolist()],
            to_effective_rows(weights[used], counts[used]),
        )
        masses, means = weights * counts[used], np.array([part.mean for part in parts])
        mean = np.average(means, axis=0, weights=masses)
        # A light task that lies elsewhere shows drift more than spread, so that counts less still.
        shifts = (means - mean) * np.sqrt(masses * weights / weights.max())[:, None]
        within = (part.factor * float(w) ** 0.5 for part, w in zip(parts, weights, strict=True))
        trace = float(weights @ [part.trace for part in parts] + np.square(shifts).sum())
        factor, leading = _independent(np.vstack([*within, shifts], dtype=np.float32))
        return Scatter.of(round(masses.sum()), mean.astype(np.float32), factor, leading, trace)

    @staticmethod
    def spread_within(parts: Sequence["Moments"]) -> tuple[float, float, float]:
        """About their own means: the trace, the rows that it rests on, and among about how many
        directions it is spread."""
        trace, factor = sum(p.trace for p in parts), np.vstack([p.factor for p in parts])
        side = factor if len(factor) < factor.shape[1] else factor.T
        lacking = max(trace - float(np.square(factor).sum()), 0)
        squares = float(np.square(inner(side, side)).sum()) + lacking**2 / LEADING
        return trace, sum(p.rows - 1 for p in parts), max(trace**2 / (squares or 1), 1)


def _independent(factor: Array) -> tuple[Array, Array]:
    """A factor of the same scatter with no more rows than its rank, and its leading directions."""
    is_tall = len(factor) > factor.shape[1]
    side = factor.T if is_tall else factor
    gram = inner(side, side)
    least = 1e-5 * float(gram.diagonal().max()) + 1e-6
    if not is_tall:
        strengths, vectors = eigh(gram, driver="evd", overwrite_a=True)
        factor = inner(vectors[:, strengths > least].T[::-1], factor.T)
        return factor, factor[:LEADING]
    root, pivots, rank, _ = lapack.spstrf(gram, least)
    factor = np.triu(root[:rank])[:, np.argsort(pivots)]
    return factor, leading_directions(factor)


def _without_flood(count: int, mean: Array, leading: Array, trace: float) -> tuple[int, Array]:
    """The count and mean with fewer copies of one input, where those are most of a class.

    Such a flood draws the mean onto itself, and the class would lose its other inputs. It lies
    along the strongest direction and, since all rows are about equally long, where that meets
    their sphere. Its odds against the other rows are cut to their fifth root, which held-out
    training rows favoured.
    """
    strength = float(np.square(leading[:1]).sum())
    if not 0 < 0.3 * trace < strength:
        return count, mean
    axis = leading[0] / strength**0.5
    along = float((axis * mean).sum())
    to_flood = trace / count / ((along**2 + trace / count) ** 0.5 + abs(along))
    to_others = strength / count / to_flood
    odds = min(to_others / to_flood, count - 1)
    if odds <= 1 or count * odds / (1 + odds) < LEAST_FLOOD:
        return count, mean
    share, fair = odds / (1 + odds), odds**0.2 / (1 + odds**0.2)
    shift = copysign((share - fair) * (strength / count / share / (1 - share)) ** 0.5, along)
    return round(count * (1 - share) / (1 - fair)), mean - shift * axis


def leading_directions(factor: Array) -> Array:
    """For a factor whose first rows are strong. A long one takes a step of subspace iteration."""
    if len(factor) < 2:
        return factor
    if len(factor) > LEADING + 16:
        gram = inner(factor, factor)
        span = qr(inner(gram, inner(gram[: LEADING + 16], gram)), mode="economic")[0]
        factor = inner(span.T, factor.T)
    vectors = eigh(inner(factor, factor), driver="evd")[1][:, ::-1][:, :LEADING]
    return inner(vectors.T, factor.T)


@dataclass(frozen=True, eq=False)
class Pooled:
    """The shared covariance: these ``variances`` along the ``axes``, and ``rest`` along any other.

    The axes span the means and the factors and no more, so a small model is solved quickly however
    many features it has. What the factors lack is spread evenly over all directions.
    """

    origin: Array
    axes: Array
    variances: Array
    rest: float
    average: float
    """The mean variance over all directions, which is the unit of the ridge."""

    means: Array
    """Measured from the origin, along the axes."""

    counts: Array
    distinct: Array
    freedom: int
    missing: float
    """The share of the scatter that the factors lack."""

    lacks_only_weak: bool
    """Whether that is each class's weakest directions, and not any that chance left out."""

    @classmethod
    def of(cls, classes: Sequence[Scatter], lacks_only_weak: bool) -> Self:
        means = np.array([own.mean for own in classes], np.float32)
        origin, scale = means.mean(axis=0, dtype=float), float(np.abs(means).max()) ** 2 or 1.0
        means -= origin
        distinct, width = np.array([own.distinct for own in classes]), len(origin)
        trace, freedom = sum(own.trace for own in classes), int(distinct.sum()) - len(classes) + 1
        # One more row's worth of scatter, guessed from the means, serves classes of one row.
        guess = float(np.einsum("ij,ij->i", means, means).mean()) / 2
        average = max((trace + guess) / freedom, 1e-4 * scale) / width
        factors, span = [own.factor for own in classes], None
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
            counts=np.array([own.count for own in classes]),
            distinct=distinct,
            freedom=freedom,
            missing=sum(own.missing for own in classes) / (average * width * freedom),
            lacks_only_weak=lacks_only_weak,
        )

    @property
    def repeated(self) -> float:
        """The share of the rows that are copies."""
        return float(1 - self.distinct.sum() / self.counts.sum())

    def reach(self, ridge: float) -> float:
        """The means' mean squared length, once they are whitened with this ridge."""
        total = np.einsum("ij,ij,j->", self.means, self.means, self.precisions(ridge)[0])
        return max(float(total) / len(self.means), 1e-9)

    def precisions(self, ridge: float) -> tuple[Array, float]:
        """One over the variance with a ridge: along each axis, and along any other direction."""
        added = ridge * self.average
        across = 0 if len(self.axes) == len(self.origin) else 1 / (self.rest + added)
        return (1 / (self.variances + added)).astype(np.float32), float(across)


def _lower_gram(factors: Sequence[Array], scale: float) -> Array:
    """``scale F'F`` for the factors stacked as ``F``, valid in its lower triangle."""
    size = factors[0].shape[1]
    gram = np.zeros((size, size), np.float32)
    for some in blocks(len(factors), max(len(factors) // 8, 1)):  # so that they are not all copied
        rows = np.ascontiguousarray(np.vstack(factors[some]))
        call_blas(
            "syrk", np.float32, b"U", b"N", size, len(rows), scale, rows, size, 1.0, gram, size
        )
    return gram


def shrinks(rows: Array) -> Array:
    """Noise in a small class's mean lengthens every distance to it. These factors undo that."""
    return (1 / (1 + 2 / (rows + 1.9) / (1 + (rows / 15) ** 2))).astype(np.float32)
