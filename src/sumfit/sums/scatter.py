"""One class's mean and scatter, as exact and compact memory hand them to their readout.

For a class of rows ``h`` with mean ``m``, the scatter is ``S = sum (h - m)(h - m)'``. It is known
through its trace and a low-rank factor ``F`` of shape (rank, features), with ``F'F <= S``.

Several tasks with weights ``w`` count as ``(sum w)^2 / sum w^2`` rows, their effective sample size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import copysign
from typing import Any, Self

import numpy as np
from scipy.linalg import eigh, lapack, qr

from sumfit.linalg import Array, inner, squared_norm, unit_rows

LEADING, RIVAL_RANK = 64, 12
"""How many of a class's strongest directions the readout weighs, and how many its run-off does."""
OVERSAMPLING = 16
"""How many more directions are iterated on to find those."""
NEGLIGIBLE = 1e-3
"""A task that weighs less than this share of a class's average task is left out of it."""
WHOLE = 1e-4
"""A factor that lacks less than this share of the trace is the whole scatter."""
# A flood is so many copies of one input that they are most of a class.
LEAST_FLOOD = 8
"""Fewer copies than this cannot be told from rows that happen to lie close."""
FLOOD_SHARE = 0.3
"""A flood is looked for if the strongest direction has over this share of the trace."""
POWER_STEPS = 3
"""A flood's direction stands out, so this many steps of power iteration find it."""
FLOOD_POWER = 0.2
"""A flood's odds against the other rows are raised to this. Held-out training rows chose it."""


@dataclass(frozen=True, eq=False)
class Scatter:
    """A class's mean and scatter, with copies of a row discounted."""

    count: int
    distinct: int
    """How many of its rows differ, as far as the factor shows. The scatter is of this many."""
    mean: Array
    factor: Array
    trace: float
    missing: float
    """The part of the trace that the factor lacks."""

    @classmethod
    def of(cls, count: int, mean: Array, factor: Array, trace: float) -> Self:
        """Build it without copies of rows, which are no evidence, and which its rank shows."""
        missing = max(trace - squared_norm(factor), 0)
        rows, mean = _without_flood(count, mean, factor, trace)
        if missing > WHOLE * trace or len(factor) >= min(rows - 1, len(mean)):
            return cls(count, rows, mean, factor, trace, missing)
        share = (len(factor) + 1) / rows
        return cls(count, len(factor) + 1, mean, factor * share**0.5, trace * share, 0)

    def leading(self) -> Array:
        """Return the strongest directions, each scaled by its singular value, strongest first.

        A factor of up to ``RIVAL_RANK`` rows comes as it is, and one of none as a row of zeros.
        """
        return inner(self._leading_mix, self.factor.T)

    @cached_property
    def _leading_mix(self) -> Array:
        """How the factor's rows add up to its leading directions.

        A long factor is first shortened by subspace iteration from its first rows.
        """
        if len(self.factor) <= RIVAL_RANK:  # all are used, so no order is needed
            return np.eye(max(len(self.factor), 1), len(self.factor), dtype=np.float32)
        gram, span = inner(self.factor, self.factor), np.eye(len(self.factor), dtype=np.float32)
        if len(gram) > LEADING + OVERSAMPLING:
            span = qr(inner(gram, inner(gram[: LEADING + OVERSAMPLING], gram)), mode="economic")[0]
            gram = inner(span.T, inner(span.T, gram))
        return inner(eigh(gram, driver="evd")[1].T[::-1][:LEADING], span)

    @cached_property
    def along_mean(self) -> float:
        """The factor's part of the scatter in the direction of the mean."""
        return squared_norm(inner(unit_rows(self.mean[None]).astype(np.float32), self.factor))


@dataclass(frozen=True, eq=False)
class Moments:
    """A class's mean and scatter in one task, before any copies are discounted."""

    rows: int
    mean: Array
    factor: Array
    trace: float
    cache: dict[Any, Scatter] = field(default_factory=dict)
    """In a class's last task, this holds the class's ``weighted_scatter`` by its arguments."""


def weighted_scatter(parts: Sequence[Moments], weights: Array) -> Scatter:
    """Pool one class's moments in its tasks, whose rows have these weights.

    The same arguments give the same object, by which a solve tells that a class is unchanged.
    """
    key, cache = (*parts[:-1], *(weights / weights.max()).round(9).tolist()), parts[-1].cache
    if (scatter := cache.get(key)) is None:
        for part in parts:
            part.cache.clear()
        scatter = cache[key] = _scatter_of_parts(parts, weights)
    return scatter


def _scatter_of_parts(parts: Sequence[Moments], weights: Array) -> Scatter:
    """Return the scatter of the weighted parts, with the shifts between their means."""
    counts = np.array([part.rows for part in parts])
    used = np.flatnonzero(weights * counts > NEGLIGIBLE * (weights @ counts) / len(parts))
    if len(used) == 1:
        only = parts[used[0]]
        return Scatter.of(only.rows, only.mean, only.factor, only.trace)
    parts = [parts[n] for n in used.tolist()]
    weights = to_effective_rows(weights[used], counts[used])
    masses, means = weights * counts[used], np.array([part.mean for part in parts])
    mean = np.average(means, axis=0, weights=masses)
    # A light task that lies elsewhere shows drift more than spread, so that counts less still.
    shifts = (means - mean) * np.sqrt(masses * weights / weights.max())[:, None]
    within = (part.factor * float(w) ** 0.5 for part, w in zip(parts, weights, strict=True))
    trace = float(weights @ [part.trace for part in parts] + np.square(shifts).sum())
    factor = _reduced_to_rank(np.vstack([*within, shifts], dtype=np.float32))
    return Scatter.of(round(masses.sum()), mean.astype(np.float32), factor, trace)


def to_effective_rows(weights: Array, rows: Array) -> Array:
    """Scale tasks' weights so that their weighted rows add up to the effective sample size."""
    weights = weights / weights.max()
    return weights * (weights @ rows) / (np.square(weights) @ rows)


def _reduced_to_rank(factor: Array) -> Array:
    """Return a factor of the same scatter with as many rows as its rank, the strong ones first."""
    is_tall = len(factor) > factor.shape[1]
    side = factor.T if is_tall else factor
    gram = inner(side, side)
    rounding = 1e-5 * float(gram.diagonal().max()) + 1e-6
    if not is_tall:
        strengths, vectors = eigh(gram, driver="evd", overwrite_a=True)
        return inner(vectors[:, strengths > rounding].T[::-1], factor.T)
    root, pivots, rank, _ = lapack.spstrf(gram, rounding)
    return np.triu(root[:rank])[:, np.argsort(pivots)]


def _without_flood(count: int, mean: Array, factor: Array, trace: float) -> tuple[int, Array]:
    """Return a class's count and mean with fewer copies of one input, if those are most of it.

    Such a flood draws the mean onto itself, and the class would lose its other inputs. It lies
    along the strongest direction and, since all rows are about equally long, where that meets
    their sphere.
    """
    axis = factor[:1]  # which is strong, and so has much of any flood
    if count <= LEAST_FLOOD or np.square(axis).sum() <= FLOOD_SHARE / 2 * trace:
        return count, mean
    for _ in range(POWER_STEPS):
        axis = inner(inner(axis / np.linalg.norm(axis), factor), factor.T)
    strength = float(np.linalg.norm(axis))
    if not 0 < FLOOD_SHARE * trace < strength:
        return count, mean
    axis = axis[0] / strength
    along = float((axis * mean).sum())
    to_flood = trace / count / ((along**2 + trace / count) ** 0.5 + abs(along))
    to_others = strength / count / to_flood
    odds = min(to_others / to_flood, count - 1)
    if odds <= 1 or count * odds / (1 + odds) < LEAST_FLOOD:
        return count, mean
    share, fair = odds / (1 + odds), odds**FLOOD_POWER / (1 + odds**FLOOD_POWER)
    shift = copysign((share - fair) * (strength / count / share / (1 - share)) ** 0.5, along)
    return round(count * (1 - share) / (1 - fair)), mean - shift * axis
