"""One class's mean and scatter, as exact and compact memory hand them to their readout.

For a class of rows ``h`` with mean ``m``, the scatter is ``S = sum (h - m)(h - m)'``. It is known
through its trace and a low-rank factor ``F`` of shape (rank, features), with ``F'F <= S``.

Several tasks with weights ``w`` count as ``(sum w)^2 / sum w^2`` rows, their effective sample size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import copysign
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import eigh, lapack, qr

from sumfit.linalg import Array, inner, unit_rows

LEADING = 64
"""How many of a class's strongest directions the readout weighs."""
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
    leading: Array
    """The factor's strongest directions, each scaled by its singular value, strongest first."""
    trace: float
    missing: float
    """The part of the trace that the factor lacks."""

    @classmethod
    def of(cls, count: int, mean: Array, factor: Array, leading: Array, trace: float) -> Self:
        """Build it without copies of rows, which are no evidence, and which its rank shows."""
        missing = max(trace - float(np.einsum("ij,ij->i", factor, factor).sum(dtype=float)), 0)
        rows, mean = _without_flood(count, mean, leading, trace)
        if missing > WHOLE * trace or len(factor) >= min(rows - 1, len(mean)):
            return cls(count, rows, mean, factor, leading, trace, missing)
        share = (len(factor) + 1) / rows
        factor, leading = factor * share**0.5, leading * share**0.5
        return cls(count, len(factor) + 1, mean, factor, leading, trace * share, 0)

    @cached_property
    def direction(self) -> Array:
        """The mean, scaled to length one."""
        return unit_rows(self.mean[None])[0].astype(np.float32)


class Moments(NamedTuple):
    """A class's mean and scatter in one task, before any copies are discounted."""

    rows: int
    mean: Array
    factor: Array
    trace: float

    def scatter(self) -> Scatter:
        leading = leading_directions(self.factor)
        return Scatter.of(self.rows, self.mean, self.factor, leading, self.trace)


def weighted_scatter(parts: Sequence[Moments], weights: Array) -> Scatter:
    """Pool one class's moments in several tasks, whose rows have these weights."""
    counts = np.array([part.rows for part in parts])
    used = np.flatnonzero(weights * counts > NEGLIGIBLE * (weights @ counts) / len(parts))
    if len(used) == 1:
        return parts[used[0]].scatter()
    parts = [parts[n] for n in used.tolist()]
    weights = to_effective_rows(weights[used], counts[used])
    masses, means = weights * counts[used], np.array([part.mean for part in parts])
    mean = np.average(means, axis=0, weights=masses)
    # A light task that lies elsewhere shows drift more than spread, so that counts less still.
    shifts = (means - mean) * np.sqrt(masses * weights / weights.max())[:, None]
    within = (part.factor * float(w) ** 0.5 for part, w in zip(parts, weights, strict=True))
    trace = float(weights @ [part.trace for part in parts] + np.square(shifts).sum())
    factor, leading = _reduced_to_rank(np.vstack([*within, shifts], dtype=np.float32))
    return Scatter.of(round(masses.sum()), mean.astype(np.float32), factor, leading, trace)


def to_effective_rows(weights: Array, rows: Array) -> Array:
    """Scale tasks' weights so that their weighted rows add up to the effective sample size."""
    weights = weights / weights.max()
    return weights * (weights @ rows) / (np.square(weights) @ rows)


def leading_directions(factor: Array) -> Array:
    """Return the strongest directions of a factor whose first rows are strong, as ``Scatter`` has.

    A long factor is first shortened by one step of subspace iteration.
    """
    if len(factor) < 2:
        return factor
    if len(factor) > LEADING + OVERSAMPLING:
        gram = inner(factor, factor)
        span = qr(inner(gram, inner(gram[: LEADING + OVERSAMPLING], gram)), mode="economic")[0]
        factor = inner(span.T, factor.T)
    vectors = eigh(inner(factor, factor), driver="evd")[1][:, ::-1][:, :LEADING]
    return inner(vectors.T, factor.T)


def _reduced_to_rank(factor: Array) -> tuple[Array, Array]:
    """Return a factor of the same scatter with as many rows as its rank, and its leading rows."""
    is_tall = len(factor) > factor.shape[1]
    side = factor.T if is_tall else factor
    gram = inner(side, side)
    rounding = 1e-5 * float(gram.diagonal().max()) + 1e-6
    if not is_tall:
        strengths, vectors = eigh(gram, driver="evd", overwrite_a=True)
        factor = inner(vectors[:, strengths > rounding].T[::-1], factor.T)
        return factor, factor[:LEADING]
    root, pivots, rank, _ = lapack.spstrf(gram, rounding)
    factor = np.triu(root[:rank])[:, np.argsort(pivots)]
    return factor, leading_directions(factor)


def _without_flood(count: int, mean: Array, leading: Array, trace: float) -> tuple[int, Array]:
    """Return a class's count and mean with fewer copies of one input, if those are most of it.

    Such a flood draws the mean onto itself, and the class would lose its other inputs. It lies
    along the strongest direction and, since all rows are about equally long, where that meets
    their sphere.
    """
    strength = float(np.square(leading[:1]).sum())
    if not 0 < FLOOD_SHARE * trace < strength:
        return count, mean
    axis = leading[0] / strength**0.5
    along = float((axis * mean).sum())
    to_flood = trace / count / ((along**2 + trace / count) ** 0.5 + abs(along))
    to_others = strength / count / to_flood
    odds = min(to_others / to_flood, count - 1)
    if odds <= 1 or count * odds / (1 + odds) < LEAST_FLOOD:
        return count, mean
    share, fair = odds / (1 + odds), odds**FLOOD_POWER / (1 + odds**FLOOD_POWER)
    shift = copysign((share - fair) * (strength / count / share / (1 - share)) ** 0.5, along)
    return round(count * (1 - share) / (1 - fair)), mean - shift * axis
