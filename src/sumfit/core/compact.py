"""Compact memory: each class's mean and leading directions of scatter, in a few bits each.

No class's record depends on another's, so a class is erased by dropping its record.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from math import sqrt
from typing import Self

import numpy as np
from scipy.linalg import eigh

from sumfit.core.arrays import Array, Matrix, blocks, inner
from sumfit.core.budget import packed_bytes, require_room
from sumfit.core.classes import Label, Tally, Targets, union
from sumfit.core.expansion import Expansion
from sumfit.core.gaussians import Gaussians
from sumfit.core.summary import Readout, State, Summary
from sumfit.errors import SumfitError

MOST_WIDTH = 2048
MOST_RANK = 64
ENOUGH_RANK = 20
"""Past this many directions, more bits are worth more, since every update rounds again."""

BITS = (8, 7, 6, 5, 4)


@dataclass(frozen=True, eq=False)
class Coded:
    """Rows as ``codes * steps``. Until they are rounded, the codes are the rows themselves."""

    codes: Array
    steps: Array

    @classmethod
    def of(cls, rows: Array) -> Self:
        return cls(rows, np.ones(len(rows), np.float32))

    def rows(self) -> Array:
        return self.codes * self.steps[:, None].astype(np.float64)

    def rounded(self, bits: int, rank: int) -> Self:
        """The leading rows in this many bits. Rows that already fit are left as they are."""
        kept = self if len(self.codes) <= rank else type(self)(self.codes[:rank], self.steps[:rank])
        top = 2 ** (bits - 1) - 1
        if kept.codes.dtype.kind == "i" and np.abs(kept.codes).max(initial=0) <= top:
            return kept
        rows = kept.rows()
        steps = np.maximum(np.abs(rows).max(axis=1) / top, 1e-30).astype(np.float32)
        return type(self)(np.rint(rows / steps[:, None]).astype(np.int16), steps)


@dataclass(frozen=True, eq=False)
class Cloud:
    """One class. Its scatter is about ``factor' factor``, and has exactly this trace."""

    count: int
    mean: Coded
    factor: Coded
    trace: float

    @classmethod
    def of(cls, rows: Array, weight: int) -> Self:
        mean = rows.mean(axis=0, keepdims=True)
        factor = (rows - mean) * sqrt(weight)
        return cls(
            len(rows) * weight, Coded.of(mean), Coded.of(factor), float(np.square(factor).sum())
        )

    @classmethod
    def pooled(cls, clouds: list[Self]) -> Self:
        counts = np.array([cloud.count for cloud in clouds])
        means = np.vstack([cloud.mean.rows() for cloud in clouds])
        mean = np.average(means, axis=0, weights=counts)[None]
        shifts = (means - mean) * np.sqrt(counts)[:, None]
        factor = _leading(np.vstack([*(cloud.factor.rows() for cloud in clouds), shifts]))
        trace = sum(cloud.trace for cloud in clouds) + float(np.square(shifts).sum())
        return cls(int(counts.sum()), Coded.of(mean), Coded.of(factor), trace)


def _leading(rows: Array) -> Array:
    """The strongest directions of ``rows' rows``, each scaled by its root, strongest first."""
    tall = len(rows) > rows.shape[1]
    side = np.ascontiguousarray(rows.T) if tall else rows
    energies, vectors = eigh(inner(side, side), driver="evd")
    kept = np.flatnonzero(energies > 1e-9 * energies[-1] + 1e-14)[::-1][:MOST_RANK]
    if tall:
        return (vectors[:, kept] * np.sqrt(energies[kept])).T
    return inner(vectors[:, kept].T, rows.T)


def planned_bytes(width: int, classes: int, directions: int, bits: int) -> int:
    means = packed_bytes(classes * width, 4**bits - 1)
    return (
        means + packed_bytes(directions * width, 2**bits - 1) + 4 * directions + 20 * classes + 96
    )


@dataclass(frozen=True, eq=False)
class ClassFactors(Summary):
    """Clouds of unit rows, in a random rotation that evens out the columns for rounding."""

    form = "compact"
    unlearns = False
    laws = ("within budget", "merges, to rounding", "erases a label")

    expansion: Expansion
    clouds: Mapping[Label, Cloud]
    tally: Tally

    @classmethod
    def empty(cls, dim: int, seed: int, width: int | None) -> Self:
        return cls.of(Expansion(dim, min(dim, width or MOST_WIDTH, MOST_WIDTH), seed), {})

    @classmethod
    def of(cls, expansion: Expansion, clouds: Mapping[Label, Cloud]) -> Self:
        labels = union(list(clouds))
        counts = np.array([clouds[label].count for label in labels], np.int64)
        tally = Tally(labels, counts, np.zeros((len(labels), 0)), int(counts.sum()), np.zeros(0))
        return cls(expansion, {label: clouds[label] for label in labels}, tally)

    @property
    def dim(self) -> int:
        return self.expansion.dim

    @property
    def width(self) -> int:
        return self.expansion.width

    def features(self, x: Matrix) -> Array:
        return np.vstack([self.expansion.rotated(x[rows]) for rows in blocks(x.shape[0], 1024)])

    def update(self, x: Matrix, targets: Targets, weight: int = 1) -> Self:
        z = self.features(x)
        groups = targets.groups().items()
        return self._with(
            (label, Cloud.of(z[rows].astype(float), weight)) for label, rows in groups
        )

    def add(self, other: Self, weight: int = 1) -> Self:
        if other.width != self.width:
            raise SumfitError(
                f"Cannot merge compact models of widths {self.width} and {other.width}. "
                "Learn every shard with the same settings."
            )
        both = self._with(pair for pair in other.clouds.items() if pair[0] in self.clouds)
        return self.of(self.expansion, {**other.clouds, **both.clouds})

    def narrow(self, room: int | None) -> Self:
        """One rank for all classes, in the most bits that leave enough of it."""
        require_room(self.least_bytes(self.tally.rows, self.tally.counts), room)
        ranks = np.array([len(cloud.factor.codes) for cloud in self.clouds.values()], int)

        def rank_at(bits: int) -> int:
            def size(rank: int) -> int:
                return planned_bytes(
                    self.width, len(ranks), int(np.minimum(ranks, rank).sum()), bits
                )

            return (
                MOST_RANK
                if room is None
                else bisect_right(range(MOST_RANK + 1), room, key=size) - 1
            )

        bits = next((bits for bits in BITS if rank_at(bits) >= ENOUGH_RANK), BITS[-1])
        rank = rank_at(bits)
        clouds = {
            label: replace(c, mean=c.mean.rounded(2 * bits, 1), factor=c.factor.rounded(bits, rank))
            for label, c in self.clouds.items()
        }
        same = all(
            c.mean is o.mean and c.factor is o.factor
            for c, o in zip(clouds.values(), self.clouds.values(), strict=True)
        )
        return self if same else replace(self, clouds=clouds)

    def least_bytes(self, rows: int, counts: Array) -> int:
        return planned_bytes(self.width, len(counts), 0, BITS[-1])

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        renamed = self.of(self.expansion, {k: c for k, c in self.clouds.items() if k not in names})
        for label in filter(names.__contains__, self.clouds):
            renamed = renamed.add(self.of(self.expansion, {names[label]: self.clouds[label]}))
        return renamed

    def erased(self, labels: Collection[Label]) -> Self:
        return self.of(self.expansion, {k: c for k, c in self.clouds.items() if k not in labels})

    def solve(self, earlier: Readout | None = None) -> Readout:
        clouds = self.clouds.values()
        means = np.vstack([cloud.mean.rows() for cloud in clouds])
        factors = [cloud.factor.rows().astype(np.float32) for cloud in clouds]
        return Gaussians.of(
            self.expansion, self.tally.counts, means, factors, sum(c.trace for c in clouds)
        )

    def state(self) -> State:
        clouds = self.clouds.values()
        arrays = {
            "counts": self.tally.counts,
            "ranks": np.array([len(cloud.factor.codes) for cloud in clouds], np.int64),
            "traces": np.array([cloud.trace for cloud in clouds], np.float64),
        }
        for name in ("mean", "factor"):
            parts = [getattr(cloud, name) for cloud in clouds]
            arrays[f"{name}s"] = np.vstack(
                [np.zeros((0, self.width), np.int16), *(p.codes for p in parts)]
            )
            arrays[f"{name}_steps"] = np.hstack(
                [np.zeros(0, np.float32), *(p.steps for p in parts)]
            )
        return State({"dim": self.dim, "width": self.width, "seed": self.expansion.seed}, arrays)

    @classmethod
    def from_state(cls, state: State, labels: tuple[Label, ...]) -> Self:
        expansion, arrays = Expansion(**state.fields), state.arrays
        if expansion.width > min(MOST_WIDTH, expansion.dim) or (arrays["ranks"] > MOST_RANK).any():
            raise ValueError("a width or rank past the limit")

        def coded(name: str, sizes: Array) -> list[Coded]:
            codes = arrays[f"{name}s"].astype(np.int16).reshape(sizes.sum(), expansion.width)
            parts = (
                np.split(a, np.cumsum(sizes))[:-1]
                for a in (codes, arrays[f"{name}_steps"].reshape(len(codes)))
            )
            return list(map(Coded, *parts))

        means, factors = coded("mean", np.ones(len(labels), int)), coded("factor", arrays["ranks"])
        clouds = map(Cloud, arrays["counts"].tolist(), means, factors, arrays["traces"].tolist())
        return cls.of(expansion, dict(zip(labels, clouds, strict=True)))

    def _with(self, more: Iterable[tuple[Label, Cloud]]) -> Self:
        clouds = dict(self.clouds)
        for label, cloud in more:
            clouds[label] = Cloud.pooled([clouds[label], cloud] if label in clouds else [cloud])
        return self.of(self.expansion, clouds)
