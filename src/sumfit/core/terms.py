"""The terms that a table's rows are summed in, and which of them a budget has room for."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.cells import (
    Indicators,
    Term,
    column_of,
    find,
    logarithms,
    term_keys,
    term_of,
    values_in,
    which_of,
)
from sumfit.limits import MAX_TABLE_COLUMNS

DROPPED = -1


class Detail(NamedTuple):
    categories: int
    """A column with more is folded: they share this many indicators."""

    wholes: bool = False
    logs: bool = False
    paired: int = MAX_TABLE_COLUMNS
    """The product of two terms is kept only if one of them is in this many first columns."""


DETAILS = (
    *(Detail(categories, True, True) for categories in (2048, 1024, 512, 256)),
    Detail(256, logs=True),
    *map(Detail, (256, 128, 64)),
    *(Detail(64, paired=paired) for paired in (512, 256, 128, 64, 32, 16, 8, 4, 0)),
    Detail(8, paired=0),
)
"""The steps by which a model is narrowed. Each follows exactly from the sums of the one before."""

VALUE_BYTES, SMALL_BYTES = 12, 3
"""What a term adds to the size of its products: a float's value, and any other term."""


@dataclass(frozen=True)
class Plan:
    """Which terms are kept. It only ever narrows as rows come, so their order cannot matter."""

    step: int = 0
    folded: tuple[int, ...] = ()

    @property
    def detail(self) -> Detail:
        return DETAILS[self.step]

    def joined(self, other: Self) -> Self:
        return type(self)(max(self.step, other.step), tuple(sorted({*self.folded, *other.folded})))

    def fitting(self, keys: Array, classes: int, room: int) -> Self:
        """The widest plan from here on that holds these terms in the room, or else the last."""
        categories = column_of(keys[term_of(keys) == Term.CATEGORY])
        columns, counts = np.unique(categories, return_counts=True)
        for step in range(self.step, len(DETAILS)):
            crowded = columns[counts > DETAILS[step].categories].tolist()
            plan = self.joined(type(self)(step, tuple(crowded)))
            if plan.planned_bytes(keys, classes) <= room:
                break
        return plan

    def apply(self, keys: Array) -> Array:
        """The term that each of these is summed in, or ``DROPPED``."""
        detail, terms, which = self.detail, term_of(keys), which_of(keys)
        keys = np.where(self._folds(keys), keys - which + which % detail.categories, keys)
        dropped = (terms == Term.WHOLE) & (not detail.wholes)
        dropped |= (terms == Term.LOG) & (not detail.logs)
        return np.where(dropped, DROPPED, keys)

    def kept(self, keys: Array) -> Array:
        return np.setdiff1d(self.apply(keys), [DROPPED])

    def paired(self, keys: Array) -> int:
        """How many of these sorted terms have their products with all the others kept."""
        return int(np.searchsorted(column_of(keys), self.detail.paired))

    def planned_bytes(self, keys: Array, classes: int) -> int:
        """Enough for floats within a factor of some millions of the others in their column."""
        every = np.arange(self.detail.categories)
        buckets = term_keys(np.array(self.folded)[:, None], Term.CATEGORY, every)
        keys = np.union1d(self.kept(keys), buckets)
        sizes, paired = (
            np.where(term_of(keys) == Term.VALUE, VALUE_BYTES, SMALL_BYTES),
            self.paired(keys),
        )
        products = (len(keys) + 1) * sizes[:paired].sum() + (paired + 2) * sizes[paired:].sum()
        return int(
            products + (classes + 1) * (sizes + SMALL_BYTES).sum() + 8 * (len(keys) + classes + 32)
        )

    def _folds(self, keys: Array) -> Array:
        return (term_of(keys) == Term.CATEGORY) & np.isin(column_of(keys), self.folded)


class Terms(NamedTuple):
    """Of some rows: the measures that are not zero throughout, and the indicators."""

    measure_keys: Array
    measures: Array
    indicators: Indicators

    @classmethod
    def of(cls, cells: Array, detail: Detail) -> Self:
        """A gap's measures are zero."""
        values, columns = np.nan_to_num(values_in(cells), copy=False), np.arange(cells.shape[1])
        parts = [(term_keys(columns, Term.VALUE), values)]
        if detail.logs:  # of numbers, and not of dates
            parts.append((term_keys(columns, Term.LOG), logarithms(values * (values == cells))))
        keys, measures = map(np.hstack, zip(*parts, strict=True))
        used = measures.any(axis=0)
        return cls(keys[used], measures[:, used], Indicators.of(cells, detail.wholes))

    def matrix(self, plan: Plan, keys: Array) -> Array:
        """A column for each of a model's terms."""
        rows, own = self.indicators
        matrix = Indicators(rows, plan.apply(own)).matrix(len(self.measures), keys)
        places, known = find(self.measure_keys, keys)
        matrix[:, places[known]] = self.measures[:, known]
        return matrix
