"""Compact memory: each class's mean and leading directions of scatter, in a few bits each.

Rows are scaled to length one and randomly rotated, which evens out the columns for rounding. Parts
of a class with counts ``n``, means ``m`` and factors ``F`` pool to the mean ``M`` and the scatter

    sum F'F + sum n (m - M)(m - M)',

of which the trace and the strongest eigenvectors are kept.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import sqrt
from typing import Self

import numpy as np
from scipy.linalg import eigh

from sumfit.errors import SumfitError, expect
from sumfit.linalg import Array, Matrix, blocks, inner
from sumfit.linalg.state import State, packed_bytes
from sumfit.sums.base import Label, Options, Room, Targets, check_counts
from sumfit.sums.exact import CachingRecord, SumsByClass
from sumfit.sums.expansion import ROW_DEVIATION, WEIGHT_DEVIATION, Expansion
from sumfit.sums.scatter import Scatter

MOST_WIDTH = 2048
MOST_RANK = 64
ENOUGH_RANK = 20
"""Past this many directions, more bits are worth more, since every update rounds again."""
BITS = (8, 7, 6, 5, 4)


@dataclass(frozen=True, eq=False)
class ScaledRows:
    """Rows as ``codes * steps``. Until they are rounded, the codes are the rows themselves."""

    codes: Array
    steps: Array

    @classmethod
    def of(cls, rows: Array) -> Self:
        """Wrap rows that are not rounded yet."""
        return cls(rows, np.ones(len(rows), np.float32))

    def rows(self) -> Array:
        return self.codes * self.steps[:, None].astype(np.float64)

    def rounded(self, bits: int, rank: int) -> Self:
        """Round the first ``rank`` rows to this many bits, unless they already fit in them."""
        kept = self if len(self.codes) <= rank else type(self)(self.codes[:rank], self.steps[:rank])
        top = 2 ** (bits - 1) - 1
        if kept.codes.dtype.kind == "i" and np.abs(kept.codes).max(initial=0) <= top:
            return kept
        rows = kept.rows()
        steps = np.maximum(np.abs(rows).max(axis=1) / top, 1e-30).astype(np.float32)
        return type(self)(np.rint(rows / steps[:, None]).astype(np.int16), steps)


@dataclass(frozen=True, eq=False)
class ClassStats(CachingRecord):
    """One class. Its scatter is about ``factor' factor``, and has exactly this trace."""

    count: int
    mean: ScaledRows
    factor: ScaledRows
    trace: float

    @classmethod
    def of(cls, rows: Array, weight: int) -> Self:
        """Summarise rows that each count ``weight`` times."""
        mean = rows.mean(axis=0, keepdims=True)
        factor = (rows - mean) * sqrt(weight)
        trace = float(np.square(factor).sum())
        return cls(len(rows) * weight, ScaledRows.of(mean), ScaledRows.of(factor), trace)

    @classmethod
    def pooled(cls, classes: list[Self]) -> Self:
        """Return the statistics of all these parts' rows together."""
        counts = np.array([stats.count for stats in classes])
        means = np.vstack([stats.mean.rows() for stats in classes])
        mean = np.average(means, axis=0, weights=counts)[None]
        shifts = (means - mean) * np.sqrt(counts)[:, None]
        stacked = np.vstack([*(stats.factor.rows() for stats in classes), shifts])
        factor = _strongest_directions(stacked)
        trace = sum(stats.trace for stats in classes) + float(np.square(shifts).sum())
        return cls(int(counts.sum()), ScaledRows.of(mean), ScaledRows.of(factor), trace)

    def rounded(self, bits: int, rank: int) -> Self:
        """Return it with this many bits and directions, or itself if it already fits them."""
        mean, factor = self.mean.rounded(2 * bits, 1), self.factor.rounded(bits, rank)
        fits = mean is self.mean and factor is self.factor
        return self if fits else replace(self, mean=mean, factor=factor)

    @cached_property
    def scatter(self) -> Scatter:
        factor = self.factor.rows().astype(np.float32)
        return Scatter.of(self.count, self.mean.rows()[0], factor, self.trace)


@dataclass(frozen=True)
class Rotation:
    """The features of compact memory: the projections themselves, with no rounding."""

    expansion: Expansion

    @property
    def scale(self) -> float:
        """The factor that gives the projections of a row a length of about 1."""
        entries = self.expansion.linear * self.expansion.width
        return 1 / (ROW_DEVIATION * WEIGHT_DEVIATION * sqrt(entries))

    def __call__(self, x: Matrix) -> Array:
        return self.expansion.project(self.expansion.quantise(x)) * self.scale


def _strongest_directions(rows: Array) -> Array:
    """Return the top eigenvectors of ``rows' rows``, each scaled by its eigenvalue's root."""
    tall = len(rows) > rows.shape[1]
    side = np.ascontiguousarray(rows.T) if tall else rows
    energies, vectors = eigh(inner(side, side), driver="evd")
    kept = np.flatnonzero(energies > 1e-9 * energies[-1] + 1e-14)[::-1][:MOST_RANK]
    if tall:
        return (vectors[:, kept] * np.sqrt(energies[kept])).T
    return inner(vectors[:, kept].T, rows.T)


def _planned_bytes(width: int, classes: int, directions: int, bits: int) -> int:
    """Return the size of all the means and directions, with their steps, counts and traces."""
    means = packed_bytes(classes * width, 4**bits - 1)
    factors = packed_bytes(directions * width, 2**bits - 1)
    return means + factors + 4 * directions + 20 * classes + 96


@dataclass(frozen=True, eq=False)
class ClassFactors(SumsByClass[ClassStats]):
    """Compact memory. Every update rounds a class again, so rows cannot be taken out."""

    form = "compact"
    can_forget = False
    laws = ("within budget", "merges, to rounding", "erases a label")

    @classmethod
    def empty(cls, dim: int, options: Options, room: Room) -> Self:
        width = min(dim, options["width"] or MOST_WIDTH, MOST_WIDTH)
        return cls(Expansion(dim, width, options["seed"]), {})

    @property
    def width(self) -> int:
        return self.expansion.width

    def update(self, rows: Matrix, targets: Targets, weight: int, device: str | None) -> Self:
        z = np.vstack([self.expansion.project(rows[block]) for block in blocks(len(rows), 1024)])
        z *= Rotation(self.expansion).scale
        return self._pooled_with(
            (label, ClassStats.of(z[members].astype(float), weight))
            for label, members in targets.groups().items()
        )

    def add(self, other: Self, weight: int = 1) -> Self:
        if other.width != self.width:
            raise SumfitError(
                f"Cannot merge compact models of widths {self.width} and {other.width}. "
                "Learn every shard with the same settings."
            )
        both = self._pooled_with(pair for pair in other.classes.items() if pair[0] in self.classes)
        return replace(self, classes={**other.classes, **both.classes})

    def truncate(self, room: Room) -> Self:
        """Round all classes to one rank, in the most bits that leave enough of it."""
        room.require(_planned_bytes(self.width, len(room.counts), 0, BITS[-1]))
        if room.awaits_rows(self.tally):  # rounding now would only round twice
            return self
        ranks = np.array([len(stats.factor.codes) for stats in self.classes.values()], int)

        def rank_at(bits: int) -> int:
            def size(rank: int) -> int:
                directions = int(np.minimum(ranks, rank).sum())
                return _planned_bytes(self.width, len(ranks), directions, bits)

            return bisect_right(range(MOST_RANK + 1), room.size, key=size) - 1

        bits = next((bits for bits in BITS if rank_at(bits) >= ENOUGH_RANK), BITS[-1])
        rank = rank_at(bits)
        return replace(self, classes={k: c.rounded(bits, rank) for k, c in self.classes.items()})

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        renamed = self.without_classes(names)
        for label in filter(names.__contains__, self.classes):
            renamed = renamed.add(replace(self, classes={names[label]: self.classes[label]}))
        return renamed

    def state(self) -> State:
        classes = self.classes.values()
        arrays = {
            "counts": self.tally.counts,
            "ranks": np.array([len(stats.factor.codes) for stats in classes], np.int64),
            "traces": np.array([stats.trace for stats in classes], np.float64),
        }
        for name in ("mean", "factor"):
            parts = [getattr(stats, name) for stats in classes]
            codes, steps = [part.codes for part in parts], [part.steps for part in parts]
            arrays[f"{name}s"] = np.vstack([np.zeros((0, self.width), np.int16), *codes])
            arrays[f"{name}_steps"] = np.hstack([np.zeros(0, np.float32), *steps])
        return State(dict(vars(self.expansion)), arrays)

    @classmethod
    def from_state(cls, state: State, labels: tuple[Label, ...], options: Options) -> Self:
        expansion = Expansion.from_fields(state.fields, options["seed"])
        counts, ranks = (state.array(name, int, len(labels)) for name in ("counts", "ranks"))
        traces = state.array("traces", np.float64, len(labels))
        check_counts(counts, sum(counts.tolist()))
        expect(expansion.width <= min(MOST_WIDTH, expansion.dim), "a width within the limit")
        expect(((ranks >= 0) & (ranks <= MOST_RANK)).all(), "ranks within the limit")
        # A row's squared length is about 1. In a few dimensions of many, it can reach this.
        longest = 4.0 * expansion.linear
        expect(((traces >= 0) & (traces <= longest * counts)).all(), "traces that rows could give")

        def scaled_rows(name: str, sizes: Array, squares: Array) -> list[ScaledRows]:
            codes = state.array(f"{name}s", int, sizes.sum(), expansion.width)
            steps = state.array(f"{name}_steps", np.float32, len(codes))
            peaks = np.abs(codes).max(axis=1)
            within = (steps > 0) & (steps * peaks <= np.repeat(squares**0.5, sizes))
            expect((within & (peaks < 2**15)).all(), f"{name}s that rows could give")
            parts = (np.split(a, np.cumsum(sizes))[:-1] for a in (codes.astype(np.int16), steps))
            return list(map(ScaledRows, *parts))

        means = scaled_rows("mean", np.ones(len(labels), int), np.full(len(labels), longest))
        factors = scaled_rows("factor", ranks, longest * counts)
        classes = map(ClassStats, counts.tolist(), means, factors, traces.tolist())
        return cls(expansion, dict(zip(labels, classes, strict=True)))

    def _pooled_with(self, more: Iterable[tuple[Label, ClassStats]]) -> Self:
        """Return the sums with each of these parts pooled into its class."""
        classes = dict(self.classes)
        for label, stats in more:
            parts = [classes[label], stats] if label in classes else [stats]
            classes[label] = ClassStats.pooled(parts)
        return replace(self, classes=classes)
