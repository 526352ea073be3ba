"""The interface of every form of sums, and the labels, counts and room that it is defined over."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from sumfit.errors import BudgetError, SumfitError, expect, quoted
from sumfit.limits import MAX_ROWS
from sumfit.linalg import Array, Matrix, blocks, dense, hash_rows
from sumfit.linalg.state import FloatCode, RowCode, State

Label: TypeAlias = Any
"""A string, an integer or a Boolean. The labels of one model are all of one type."""
Options: TypeAlias = Mapping[str, Any]
"""The values of a method's options, such as ``seed`` and ``width``."""
EXACT_LAWS = ("within budget", "same bytes in any order", "merges and forgets rows exactly")
UNLIMITED = 2**62
"""The bytes of room that a model with no budget has."""


def label_set(target: Label | Sequence[Label]) -> set[Label]:
    """Return a row's labels as a set, whether it has one label or a sequence of several."""
    return set(target) if isinstance(target, tuple | list) else {target}


def union(*groups: Sequence[Label]) -> tuple[Label, ...]:
    """Return the distinct labels of all the groups, sorted."""
    return tuple(sorted(set(chain(*groups))))


def positions(labels: Sequence[Label], among: Sequence[Label]) -> Array:
    """Return the index in ``among`` of each label."""
    index = {label: place for place, label in enumerate(among)}
    return np.fromiter(map(index.__getitem__, labels), np.intp, len(labels))


def sum_by_label(values: Array, labels: Sequence[Label], among: Sequence[Label]) -> Array:
    """Return a row for each label of ``among``: the sum of the rows of ``values`` that have it."""
    rows = np.zeros((len(among), *values.shape[1:]), values.dtype)
    if len(set(labels)) == len(labels):
        rows[positions(labels, among)] = values
    else:
        np.add.at(rows, positions(labels, among), values)
    return rows


@dataclass(frozen=True, eq=False)
class Targets:
    """The sorted labels of a batch, and a sparse 0/1 matrix of shape (rows, labels)."""

    labels: tuple[Label, ...]
    member: Matrix

    @classmethod
    def of(cls, rows: Sequence[Label | tuple[Label, ...]]) -> Self:
        """Build them from one label for each row, or a tuple of distinct labels for each row."""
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
        """Return the row numbers of each label."""
        by_label = self.member.tocsc()
        rows = np.split(by_label.indices, by_label.indptr[1:-1])
        return dict(zip(self.labels, rows, strict=False))

    def sums(self, features: Array, rows: slice | Array = slice(None)) -> Array:
        """Return each class's sum of the features of these rows, and last the sum of them all."""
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
        """Return the tally of no rows."""
        sums = np.zeros((0, width), dtype)
        return cls((), np.zeros(0, np.int64), sums, 0, np.zeros(width, dtype))

    @classmethod
    def of(cls, targets: Targets, sums: Array) -> Self:
        """Build the tally of a batch from the result of ``targets.sums``."""
        return cls(targets.labels, targets.counts, sums[:-1], targets.rows, sums[-1])

    @classmethod
    def of_counts(cls, counts: Mapping[Label, int]) -> Self:
        """Build a tally with no feature sums, from the counts of sorted labels."""
        sizes = np.array(list(counts.values()), np.int64)
        return cls(tuple(counts), sizes, np.zeros((len(sizes), 0)), int(sizes.sum()), np.zeros(0))

    def by_label(self) -> dict[Label, int]:
        """Return the number of rows that have each label."""
        return dict(zip(self.labels, self.counts.tolist(), strict=True))

    def plus(self, other: Self, weight: int = 1) -> Self:
        """Add ``weight`` copies of a tally, and drop empty classes. Raise if that is impossible."""
        labels = union(self.labels, other.labels)
        counts = sum_by_label(self.counts, self.labels, labels)
        sums = sum_by_label(self.sums, self.labels, labels)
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

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        """Rename classes. Those given one name become one."""
        renamed = [names.get(label, label) for label in self.labels]
        labels = union(renamed)
        counts, sums = (sum_by_label(part, renamed, labels) for part in (self.counts, self.sums))
        return replace(self, labels=labels, counts=counts, sums=sums)

    def arrays(self) -> dict[str, Array]:
        """Return the arrays that a file holds of it."""
        return {"counts": np.append(self.counts, self.rows), "sums": self.sums, "total": self.total}

    @classmethod
    def from_state(cls, state: State, labels: tuple[Label, ...], width: int, dtype: type) -> Self:
        saved = int if dtype is np.int64 else dtype
        counts = state.array("counts", int, len(labels) + 1).astype(np.int64)
        check_counts(counts[:-1], int(counts[-1]))
        sums: Array = state.array("sums", saved, len(labels), width).astype(dtype)
        total: Array = state.array("total", saved, width).astype(dtype)
        return cls(labels, counts[:-1], sums, int(counts[-1]), total)


def check_counts(counts: Array, rows: int) -> None:
    """Raise unless each class of a loaded file has at least one of its rows, and at most all."""
    expect(0 <= rows <= MAX_ROWS and ((counts > 0) & (counts <= rows)).all(), "rows in each class")


def never_learned(what: str) -> SumfitError:
    """Return the error for a subtraction that leaves sums which no rows could give."""
    return SumfitError(
        f"Cannot forget {what}: the sums left would be impossible, so the model never learned "
        "them all. Pass the rows and labels exactly as they were learned."
    )


@dataclass(frozen=True, eq=False)
class Room:
    """The bytes that one task's sums may take in a file, and the rows that they must hold."""

    size: int = UNLIMITED
    guaranteed: int | None = None
    """For a named task, the bytes that it keeps however many tasks come. Otherwise None."""
    rows: int = 0
    counts: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    """The rows of each class."""

    def require(self, size: int) -> None:
        """Raise ``BudgetError`` if this many bytes do not fit."""
        if size > self.size:
            raise BudgetError(f"The sums need {size:,} bytes", size)

    def awaits_rows(self, tally: Tally) -> bool:
        """Return whether it is planned for rows that this tally does not have yet."""
        return bool(self.counts.sum() > tally.counts.sum())


def largest_fitting(most: int, size: int, planned_bytes: Callable[[int], int]) -> int:
    """Return the largest width up to ``most`` whose planned bytes are at most ``size``."""
    if planned_bytes(most) <= size:
        return most
    return bisect_right(range(1, most), size, key=planned_bytes)


def task_width(guaranteed: int, most: int, ample: int, whole: int) -> int:
    """Choose a named task's width, from the widths that its guaranteed and its whole room allow.

    It goes past its guaranteed room only to reach an ``ample`` width. Below the ``whole`` width it
    keeps to the steps 2, 3, 4, 6, 8, 12 and so on, so that tasks of about one size have one width.
    """
    width = max(guaranteed, min(most, ample))
    unneeded = max(width.bit_length() - 2, 0)
    return whole if width >= whole else width >> unneeded << unneeded


class Sums(ABC):
    """All that is kept of some rows. It is immutable, so a failed call changes nothing.

    Each subclass is a form of memory, in ``METHODS`` or ``TABLE_FORMS``. It knows only how to sum:
    solving is in ``readouts``, and sharing out a budget is in ``model.budget``.
    """

    form: ClassVar[str]
    """Its name in a model file."""
    laws: ClassVar[tuple[str, ...]] = ("merges and forgets rows, to rounding",)
    """What it promises, in words for ``info``."""
    default_prior: ClassVar[str] = "balanced"
    can_forget: ClassVar[bool] = True
    """Whether ``update`` and ``add`` take a negative weight."""
    tally: Tally

    @property
    @abstractmethod
    def dim(self) -> int:
        """The number of input columns."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The size that the option ``width`` would fix."""

    @property
    def detail(self) -> int:
        """A number that falls whenever the sums are truncated."""
        return self.width

    @property
    def batch_rows(self) -> int:
        """The number of rows to gather before each ``update``."""
        return 8192

    @classmethod
    def empty(cls, dim: int, options: Options, room: Room) -> Self:
        """Return the sums of no rows, for a form that needs to know only their length."""
        raise NotImplementedError

    def emptied(self, options: Options, room: Room) -> Self:
        """Return the sums of no rows, in a shape that can be added to these."""
        return self.empty(self.dim, options, room)

    @property
    def row_code(self) -> RowCode:
        """How a prepared row is written in a receipt."""
        return FloatCode(self.dim)

    def prepare(self, x: Matrix) -> tuple[Matrix, Array]:
        """Return embedded rows as ``update`` takes them, and a fingerprint of each.

        Rows that add the same to the sums must have the same fingerprint.
        """
        parts = (dense(x[rows]) + 0.0 for rows in blocks(x.shape[0], 1024))  # -0.0 becomes 0.0
        words = (np.ascontiguousarray(part, "<f8").view("<u4") for part in parts)
        return x, np.concatenate(list(map(hash_rows, words)))

    @abstractmethod
    def update(self, rows: Matrix, targets: Targets, weight: int, device: str | None) -> Self:
        """Count each prepared row ``weight`` more times. A negative weight unlearns."""

    def with_extra_rows(
        self, x: Matrix, labels: Sequence[Label], device: str | None, cache: dict[Label, Any]
    ) -> Self:
        """Count one embedded row of each label, for a solve. A ``cache`` serves the same rows."""
        return self.update(self.prepare(x)[0], Targets.of(labels), 1, device)

    @abstractmethod
    def add(self, other: Self, weight: int = 1) -> Self:
        """Count the rows of other sums ``weight`` more times, at the lesser detail of the two."""

    @abstractmethod
    def relabel(self, names: Mapping[Label, Label]) -> Self:
        """Rename classes. Those given one name become one."""

    def without_classes(self, labels: Collection[Label]) -> Self:
        """Erase these classes, if that can be done without their rows. Otherwise do nothing."""
        return self

    def truncate(self, room: Room) -> Self:
        """Give up detail until the room's rows would fit in it, or raise ``BudgetError``."""
        if room.size < UNLIMITED:
            room.require(self.state().stored_bytes())
        return self

    @abstractmethod
    def state(self) -> State:
        """Return everything but the labels, in a canonical form."""

    @classmethod
    @abstractmethod
    def from_state(cls, state: State, labels: tuple[Label, ...], options: Options) -> Self:
        """Rebuild the sums from ``state``, checking every value, since files come from anywhere."""
