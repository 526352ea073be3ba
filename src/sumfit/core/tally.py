"""Which rows belong to which classes, and each class's count and sum of features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from sumfit.core.arrays import Array, Matrix, State
from sumfit.errors import SumfitError, expect, quoted
from sumfit.limits import MAX_ROWS

Label: TypeAlias = Any
"""A string, an integer or a Boolean. The labels of one model are all of one type."""


def union(*groups: Sequence[Label]) -> tuple[Label, ...]:
    return tuple(sorted(set(chain(*groups))))


def positions(labels: Sequence[Label], among: Sequence[Label]) -> Array:
    """The index in ``among`` of each label."""
    index = {label: place for place, label in enumerate(among)}
    return np.fromiter(map(index.__getitem__, labels), np.intp, len(labels))


def spread(values: Array, labels: Sequence[Label], among: Sequence[Label]) -> Array:
    """One row for each label of ``among``: the sum of the rows of ``values`` that carry it."""
    rows = np.zeros((len(among), *values.shape[1:]), values.dtype)
    if len(set(labels)) == len(labels):
        rows[positions(labels, among)] = values
    else:
        np.add.at(rows, positions(labels, among), values)
    return rows


@dataclass(frozen=True, eq=False)
class Targets:
    """The sorted labels of a batch, and a sparse 0/1 matrix of rows by labels."""

    labels: tuple[Label, ...]
    member: Matrix

    @classmethod
    def of(cls, rows: Sequence[Label | tuple[Label, ...]]) -> Self:
        """From one label for each row, or a tuple of distinct labels for each row."""
        if rows and isinstance(rows[0], tuple):
            flat, starts = list(chain(*rows)), np.cumsum([0, *map(len, rows)])
        else:
            flat, starts = list(rows), np.arange(len(rows) + 1)
        labels = union(flat)
        entries = (np.ones(len(flat), np.float32), positions(flat, labels), starts)
        return cls(labels, sparse.csr_array(entries, shape=(len(rows), len(labels))))

    @property
    def rows(self) -> int:
        return self.member.shape[0]

    @property
    def counts(self) -> Array:
        return np.bincount(self.member.indices, minlength=len(self.labels)).astype(np.int64)

    def groups(self) -> dict[Label, Array]:
        """The row numbers of each label."""
        by_label = self.member.tocsc()
        return dict(
            zip(self.labels, np.split(by_label.indices, by_label.indptr[1:-1]), strict=False)
        )

    def sums(self, features: Array, rows: slice | Array = slice(None)) -> Array:
        """Each class's sum of ``features``, and last the sum over all of them."""
        return np.vstack([self.member[rows].T @ features, features.sum(axis=0)])


@dataclass(frozen=True, eq=False)
class Tally:
    """Counts and feature sums for each class and, since a row may have many labels, overall."""

    labels: tuple[Label, ...]
    counts: Array
    sums: Array
    rows: int
    total: Array

    @classmethod
    def empty(cls, width: int, dtype: DTypeLike) -> Self:
        return cls(
            (), np.zeros(0, np.int64), np.zeros((0, width), dtype), 0, np.zeros(width, dtype)
        )

    @classmethod
    def of(cls, targets: Targets, sums: Array) -> Self:
        """From the result of ``targets.sums``."""
        return cls(targets.labels, targets.counts, sums[:-1], targets.rows, sums[-1])

    @classmethod
    def of_counts(cls, counts: Mapping[Label, int]) -> Self:
        """With no sums, for forms that keep their own. The labels must be sorted."""
        sizes = np.array(list(counts.values()), np.int64)
        return cls(tuple(counts), sizes, np.zeros((len(sizes), 0)), int(sizes.sum()), np.zeros(0))

    def plus(self, other: Self, weight: int = 1) -> Self:
        """Add ``weight`` copies of another tally. A class left with no rows disappears."""
        labels = union(self.labels, other.labels)
        counts = spread(self.counts, self.labels, labels)
        sums = spread(self.sums, self.labels, labels)
        theirs = positions(other.labels, labels)
        counts[theirs] += weight * other.counts
        sums[theirs] += weight * other.sums
        rows = self.rows + weight * other.rows
        for place in theirs[counts[theirs] <= 0]:
            if counts[place] < 0 or (sums.dtype.kind != "f" and sums[place].any()):
                raise never_learned(f"the rows labelled {quoted(labels[place])}")
        if rows < counts.max(initial=0):
            raise never_learned("these rows")
        if not counts.all():
            labels = tuple(label for label, count in zip(labels, counts, strict=True) if count)
            counts, sums = counts[counts > 0], sums[counts > 0]
        return type(self)(labels, counts, sums, rows, self.total + weight * other.total)

    @classmethod
    def weighed(cls, tallies: Sequence[Self], weights: Array) -> Self:
        """Their weighted sum, in floats. Its counts and rows need not be whole."""
        labels = union(*(tally.labels for tally in tallies))
        counts, sums = np.zeros(len(labels)), np.zeros((len(labels), len(tallies[0].total)))
        for tally, weight in zip(tallies, weights, strict=True):
            places = positions(tally.labels, labels)
            counts[places] += weight * tally.counts
            sums[places] += weight * tally.sums
        rows, total = (weights @ [getattr(t, name) for t in tallies] for name in ("rows", "total"))
        return cls(labels, counts, sums, rows, total)

    def leading(self, width: int) -> Self:
        return replace(self, sums=self.sums[:, :width], total=self.total[:width])

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        """Rename classes. Those given one name become one."""
        renamed = [names.get(label, label) for label in self.labels]
        labels = union(renamed)
        counts, sums = spread(self.counts, renamed, labels), spread(self.sums, renamed, labels)
        return replace(self, labels=labels, counts=counts, sums=sums)

    def arrays(self) -> dict[str, Array]:
        return {
            "counts": np.append(self.counts, self.rows),
            "sums": self.sums,
            "total": self.total,
        }

    @classmethod
    def from_state(cls, state: State, labels: tuple[Label, ...], width: int, dtype: type) -> Self:
        saved = int if dtype is np.int64 else dtype
        counts = state.array("counts", int, len(labels) + 1).astype(np.int64)
        check_counts(counts[:-1], int(counts[-1]))
        sums: Array = state.array("sums", saved, len(labels), width).astype(dtype)
        total: Array = state.array("total", saved, width).astype(dtype)
        return cls(labels, counts[:-1], sums, int(counts[-1]), total)


def check_counts(counts: Array, rows: int) -> None:
    expect(0 <= rows <= MAX_ROWS and ((counts > 0) & (counts <= rows)).all(), "rows in each class")


def never_learned(what: str) -> SumfitError:
    return SumfitError(
        f"Cannot forget {what}: the sums left would be impossible, so the model never learned "
        "them all. Pass the rows and labels exactly as they were learned."
    )
