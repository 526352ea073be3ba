"""A table's rows as one array of floats, the terms made of them, and which terms a budget keeps.

Each cell says what it is, so no term depends on any other row. A number is itself and a gap is NaN.
A category or a date is a code far beyond the largest number allowed: above it, or below.

    a number x  ->  the measures x, x^2 and 16 log2 |x|, and an indicator if it is small and whole
    a category  ->  an indicator
    a date      ->  the measures of its seconds and their square, and indicators of its month,
                    weekday and hour
    a gap       ->  an indicator

A term is named by the integer key ``column << 35 | kind << 32 | which``.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from hashlib import blake2b
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from sumfit.errors import expect
from sumfit.limits import MAX_TABLE_COLUMNS, MAX_TABLE_VALUE
from sumfit.linalg import Array
from sumfit.sums.base import Tally, Targets, never_learned

_CODE = 2.0**200
_DATE_OFFSET = 2.0**40  # more seconds than lie between the year 1 and 1970

LARGEST_WHOLE = 31
"""Up to this size, each whole number has an indicator of its own."""
CALENDAR_TERMS = 12 + 7 + 24

LOG_STEPS = 16
"""A logarithm is a whole number of these to each doubling."""
SQUARED_COLUMNS = 256
"""This many first columns have their squares, which serve to set a far-off value aside."""


class Sample(NamedTuple):
    """Some of a table's first rows, and a number from 0 for the label of each."""

    cells: Array
    classes: Array


def category_cells(names: Iterable[str]) -> Array:
    """Return the cells of these categories. Only a 32-bit hash of a name is ever kept."""
    hashes = b"".join(blake2b(name.encode(), digest_size=4).digest() for name in names)
    return (np.frombuffer(hashes, "<u4") + 2.0**32) * _CODE


def date_cells(seconds: Array) -> Array:
    """Return the cells of dates that are given in seconds since 1970."""
    return -(np.floor(seconds) + _DATE_OFFSET) * _CODE


def values_in(cells: Array) -> Array:
    """Return the numbers in cells, with dates as seconds, and NaN for gaps and categories."""
    values = np.where(np.abs(cells) < _CODE, cells, np.nan)
    dates = cells <= -_CODE
    values[dates] = -cells[dates] / _CODE - _DATE_OFFSET
    return values


class Term(IntEnum):
    """A kind of term. The first two are measures, and the others are indicators."""

    VALUE = 1
    LOG = 2
    GAP = 3
    WHOLE = 4
    CATEGORY = 5
    CALENDAR = 6


def term_keys(column: Array | int, term: Term, which: Array | int = 0) -> Array:
    """Return the keys that name these terms. They sort by column."""
    return np.asarray(column, np.int64) << 35 | int(term) << 32 | np.asarray(which, np.int64)


def column_of(keys: Array) -> Array:
    """Return the column that each key's term is made from."""
    return keys >> 35


def term_of(keys: Array) -> Array:
    """Return the ``Term`` that each key is of."""
    return keys >> 32 & 7


def which_of(keys: Array) -> Array:
    """Return what tells a column's terms of one kind apart, such as a category's hash."""
    return keys % 2**32


def are_squares(keys: Array) -> Array:
    """Return a mask of the keys of squares, each of which follows its value's."""
    return (term_of(keys) == Term.VALUE) & (which_of(keys) == 1)


def check_saved_keys(keys: Array, columns: int) -> None:
    """Raise unless a loaded file's keys are sorted, and are of this many columns."""
    in_range = np.isin(column_of(keys), range(columns)).all()
    expect((np.diff(keys) > 0).all() and in_range, "sorted terms of its columns")


def find_keys(keys: Array, among: Array) -> tuple[Array, Array]:
    """Return where each key stands among sorted ones, and whether it is there at all."""
    places = np.searchsorted(among, keys)
    return places, np.append(among, -2)[places] == keys


def logarithms(values: Array) -> Array:
    """Return ``16 log2 |x|``, linear between powers of two so that every machine agrees."""
    fractions, exponents = np.frexp(np.abs(values) + (values == 0))
    return np.rint(fractions * (2 * LOG_STEPS)) + (exponents - 2) * LOG_STEPS


class Indicators(NamedTuple):
    """The indicators that are on in some rows, as pairs of a row's number and a key."""

    rows: Array
    keys: Array

    @classmethod
    def of(cls, cells: Array, wholes: bool) -> Self:
        """Find those of gaps, categories, dates and, if ``wholes``, small whole numbers."""
        rows, columns = np.nonzero(np.isnan(cells))
        found = [(rows, term_keys(columns, Term.GAP))]
        rows, columns = np.nonzero(cells >= _CODE)
        hashes = cells[rows, columns] / _CODE - 2.0**32
        found.append((rows, term_keys(columns, Term.CATEGORY, hashes)))
        rows, columns = np.nonzero(cells <= -_CODE)
        seconds = values_in(cells[rows, columns]).astype(np.int64)
        months = seconds.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)
        for which in (months % 12, 12 + seconds // 86400 % 7, 19 + seconds // 3600 % 24):
            found.append((rows, term_keys(columns, Term.CALENDAR, which)))
        if wholes:
            rows, columns = np.nonzero((np.abs(cells) <= LARGEST_WHOLE) & (np.rint(cells) == cells))
            which = cells[rows, columns] + LARGEST_WHOLE
            found.append((rows, term_keys(columns, Term.WHOLE, which)))
        return cls(*map(np.concatenate, zip(*found, strict=True)))

    def matrix(self, rows: int, keys: Array) -> Array:
        """Return a 0/1 matrix of shape (rows, keys), for these sorted keys."""
        places, known = find_keys(self.keys, keys)
        matrix = np.zeros((rows, len(keys)))
        matrix[self.rows[known], places[known]] = 1
        return matrix


DROPPED = -1


class Resolution(NamedTuple):
    """Which kinds of term are kept at one step of narrowing."""

    categories: int
    """A column with more is folded: they share this many indicators."""
    wholes: bool = False
    logs: bool = False
    paired: int = MAX_TABLE_COLUMNS
    """The product of two terms is kept only if one of them is in this many first columns."""


RESOLUTIONS = (
    *(Resolution(categories, True, True) for categories in (2048, 1024, 512, 256)),
    Resolution(256, logs=True),
    *map(Resolution, (256, 128, 64)),
    *(Resolution(64, paired=paired) for paired in (512, 256, 128, 64, 32, 16, 8, 4, 0)),
    Resolution(8, paired=0),
)
"""The steps by which a model is narrowed. Each follows exactly from the sums of the one before."""
VALUE_BYTES, SMALL_BYTES = 12, 3
"""What a term adds to the size of its products: a float's value, and any other term."""
COUNTS_SHARE = 0.25
"""The share of the room that is set aside for the counts of folded columns' categories."""


class Counts(IntEnum):
    """Whether a plan counts each category of its folded columns, beside their folded terms.

    Counts are dropped once they outgrow their share of the budget. A file that was folded with
    none keeps no room for them.
    """

    KEPT = 0
    OUTGROWN = 1
    NEVER_KEPT = 2


@dataclass(frozen=True)
class Plan:
    """Which terms are kept. It only ever narrows as rows come, so their order cannot matter."""

    step: int = 0
    folded: tuple[int, ...] = ()
    """The columns whose categories share indicators."""
    counts: Counts = Counts.KEPT
    has_squares: bool = True
    """Whether it keeps squares, for as long as it keeps logarithms."""

    @property
    def resolution(self) -> Resolution:
        return RESOLUTIONS[self.step]

    def joined(self, other: Self) -> Self:
        """Return the widest plan that is no wider than either."""
        step, folded = max(self.step, other.step), tuple(sorted({*self.folded, *other.folded}))
        has_squares = self.has_squares and other.has_squares and RESOLUTIONS[step].logs
        return type(self)(step, folded, max(self.counts, other.counts), has_squares)

    def with_counts_that_fit(self, counts_bytes: int, room: int) -> Self:
        """Return it without its counts, if they take more than their share of the room."""
        is_over = self.counts == Counts.KEPT and counts_bytes > COUNTS_SHARE * room
        return replace(self, counts=Counts.OUTGROWN) if is_over else self

    def counted(self, keys: Array) -> Array:
        """Return a mask of the categories that are counted singly, beside their folded terms."""
        columns = self.folded if self.counts == Counts.KEPT else ()
        return (term_of(keys) == Term.CATEGORY) & np.isin(column_of(keys), columns)

    def fitting(self, keys: Array, classes: int, room: int) -> Self:
        """Return the widest plan from here on that holds these terms in the room, or the last."""
        categories = column_of(keys[term_of(keys) == Term.CATEGORY])
        columns, counts = np.unique(categories, return_counts=True)
        for step in range(self.step, len(RESOLUTIONS)):
            crowded = columns[counts > RESOLUTIONS[step].categories].tolist()
            plan = self.joined(type(self)(step, tuple(crowded)))
            if plan.planned_bytes(keys, classes) <= room:
                break
        return plan

    def apply(self, keys: Array) -> Array:
        """Return the key of the term that each of these is summed in, or ``DROPPED``."""
        if self.resolution.wholes and self.has_squares and not self.folded:
            return keys  # since a plan with those has logarithms too
        resolution, terms, which = self.resolution, term_of(keys), which_of(keys)
        folds = (terms == Term.CATEGORY) & np.isin(column_of(keys), self.folded)
        keys = np.where(folds, keys - which + which % resolution.categories, keys)
        dropped = (terms == Term.WHOLE) & (not resolution.wholes)
        dropped |= (terms == Term.LOG) & (not resolution.logs)
        dropped |= are_squares(keys) & (not self.has_squares)
        return np.where(dropped, DROPPED, keys)

    def kept(self, keys: Array) -> Array:
        """Return the sorted keys of the terms that these are summed in."""
        applied = np.unique(self.apply(keys))
        return applied[applied != DROPPED]

    def paired(self, keys: Array) -> int:
        """Return how many of these sorted terms have their products with all the others kept."""
        return int(np.searchsorted(column_of(keys), self.resolution.paired))

    def planned_bytes(self, keys: Array, classes: int) -> int:
        """Return the bytes to plan for these terms, if a column spans a factor of millions."""
        if self.folded:  # whose indicators all count, since later rows may have any
            every = np.arange(self.resolution.categories)
            keys = np.append(keys, term_keys(np.array(self.folded)[:, None], Term.CATEGORY, every))
        keys = self.kept(keys)
        sizes = np.where(term_of(keys) == Term.VALUE, VALUE_BYTES, SMALL_BYTES)
        sizes += SMALL_BYTES * are_squares(keys)
        paired = self.paired(keys)
        products = (len(keys) + 1) * sizes[:paired].sum() + (paired + 2) * sizes[paired:].sum()
        class_sums = (classes + 1) * (sizes + SMALL_BYTES).sum()
        share = 1 - COUNTS_SHARE * (bool(self.folded) and self.counts != Counts.NEVER_KEPT)
        return int((products + class_sums + 8 * (len(keys) + classes + 32)) / share)


class Terms(NamedTuple):
    """The terms of some rows: the measures that are not zero throughout, and the indicators."""

    measure_keys: Array
    measures: Array
    indicators: Indicators

    @classmethod
    def of(cls, cells: Array, plan: Plan) -> Self:
        """Make the terms of cells. A gap's measures are zero."""
        values, columns = np.nan_to_num(values_in(cells), copy=False), np.arange(cells.shape[1])
        parts = [(term_keys(columns, Term.VALUE), values)]
        if plan.has_squares:
            squares = np.square(values[:, :SQUARED_COLUMNS]).clip(0, MAX_TABLE_VALUE)
            parts.append((term_keys(columns[:SQUARED_COLUMNS], Term.VALUE, 1), squares))
        if plan.resolution.logs:  # of numbers, and not of dates
            parts.append((term_keys(columns, Term.LOG), logarithms(values * (values == cells))))
        keys, measures = map(np.hstack, zip(*parts, strict=True))
        used = measures.any(axis=0)
        return cls(keys[used], measures[:, used], Indicators.of(cells, plan.resolution.wholes))

    def matrix(self, plan: Plan, keys: Array) -> Array:
        """Return a matrix of shape (rows, keys), with a column for each of a model's terms."""
        rows, found = self.indicators
        matrix = Indicators(rows, plan.apply(found)).matrix(len(self.measures), keys)
        places, known = find_keys(self.measure_keys, keys)
        matrix[:, places[known]] = self.measures[:, known]
        return matrix


@dataclass(frozen=True, eq=False)
class CategoryCounts:
    """A tally of categories' indicators, which have these sorted keys.

    A term takes room for its product with every other, and a count only for its classes. So a
    budget that holds 2,000 categories as terms holds tens of thousands as counts.
    """

    keys: Array
    tally: Tally

    @classmethod
    def of(cls, indicators: Indicators, targets: Targets) -> Self:
        """Count the indicators that are on in some rows."""
        keys, places = np.unique(indicators.keys, return_inverse=True)
        entries = np.ones(len(places), np.int64), (indicators.rows, places)
        on = sparse.csr_array(entries, shape=(targets.rows, len(keys)))
        sums = np.vstack([(targets.member.T @ on).toarray(), on.sum(axis=0)]).astype(np.int64)
        return cls(keys, Tally.empty(len(keys), np.int64).plus(Tally.of(targets, sums)))

    @classmethod
    def among(cls, keys: Array, tally: Tally, chosen: Array) -> Self:
        """Take the counts that a Boolean mask chooses from a tally of terms."""
        sums, total = (part[..., chosen].astype(np.int64) for part in (tally.sums, tally.total))
        return cls(keys[chosen], replace(tally, sums=sums, total=total))

    @classmethod
    def empty(cls, tally: Tally) -> Self:
        """Return counts of no category, for the rows and classes of a tally of terms."""
        no_terms = np.zeros(len(tally.total), bool)
        return cls.among(np.zeros(len(no_terms), np.int64), tally, no_terms)

    @property
    def planned_bytes(self) -> int:
        return len(self.keys) * (8 + SMALL_BYTES * (len(self.tally.labels) + 1))

    def plus(self, other: Self, weight: int) -> Self:
        """Add ``weight`` copies of the counts of other rows. Raise if that is impossible."""
        keys = np.union1d(self.keys, other.keys)
        tally = self._under(keys).plus(other._under(keys), weight)
        return self.among(keys, tally, tally.total != 0).check_possible()

    def beside(self, other: Self) -> Self:
        """Return them with the counts of the same rows' other columns."""
        keys = np.union1d(self.keys, other.keys)
        mine, theirs = self._under(keys), other._under(keys)
        sums, total = mine.sums + theirs.sums, mine.total + theirs.total
        return type(self)(keys, replace(mine, sums=sums, total=total))

    def check_possible(self) -> Self:
        """Return them, or raise if a count is negative or over its category's total."""
        sums, total = self.tally.sums, self.tally.total
        if (total <= 0).any() or (sums < 0).any() or (sums > total).any():
            raise never_learned("these rows")
        return self

    def _under(self, keys: Array) -> Tally:
        """Return its tally with a column for each of these keys, which include its own."""
        table = np.zeros((len(self.tally.labels) + 1, len(keys)), np.int64)
        table[:, np.searchsorted(keys, self.keys)] = np.vstack([self.tally.sums, self.tally.total])
        return replace(self.tally, sums=table[:-1], total=table[-1])
