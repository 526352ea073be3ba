"""A table's gaps, categories and dates as numbers that a regression can take."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sumfit.core.arrays import Array, State
from sumfit.core.cells import (
    Indicators,
    Term,
    check_saved_keys,
    column_of,
    find,
    term_keys,
    values_in,
)
from sumfit.errors import expect


@dataclass(frozen=True, eq=False)
class Dummies:
    """Features are a row's values, which are 0 for categories, and then an indicator for each key.

    With its indicator beside it, what a gap is filled with makes no difference to least squares.
    """

    keys: Array
    fills: Array
    """For each column, what a gap is taken for, or NaN if that is not yet settled."""

    @classmethod
    def none(cls, dim: int) -> Self:
        return cls(np.zeros(0, np.int64), np.full(dim, np.nan))

    @property
    def size(self) -> int:
        return len(self.fills) + len(self.keys)

    @property
    def gaps(self) -> tuple[Array, Array]:
        """For each column, the place of its gap's indicator among the keys, and if it has one."""
        return find(term_keys(np.arange(len(self.fills)), Term.GAP), self.keys)

    def covering(self, x: Array, is_coded: bool, usual: Array, every_column: bool = False) -> Self:
        """With an indicator for all that these rows hold, and fills for the columns with gaps.

        A column that has no value here is filled with its ``usual`` one.
        """
        has_gaps = np.isnan(x).any(axis=0)
        if not (is_coded or every_column or has_gaps.any()):
            return self
        values, indicators = _split(x, is_coded)
        keys, present = np.union1d(self.keys, indicators.keys), ~np.isnan(values)
        means = np.where(
            present.any(axis=0), np.nansum(values, 0) / present.sum(axis=0).clip(1), usual
        )
        needed = np.isnan(self.fills) & (every_column | has_gaps)
        if len(keys) == len(self.keys) and not needed.any():
            return self
        return type(self)(keys, np.where(needed, means, self.fills))

    def __call__(self, x: Array, is_coded: bool, usual: Array) -> Array:
        values, indicators = _split(x, is_coded)
        values = np.where(
            np.isnan(x), np.where(np.isnan(self.fills), usual, self.fills), np.nan_to_num(values)
        )
        return np.hstack([values, indicators.matrix(len(x), self.keys)])

    def reordered(self, places: Array) -> tuple[Self, Array]:
        """With column n moved to ``places[n]``. Also where each feature goes."""
        moved = (
            self.keys
            + term_keys(places[column_of(self.keys)], Term.GAP)
            - term_keys(column_of(self.keys), Term.GAP)
        )
        own = type(self)(np.sort(moved), self.fills[np.argsort(places)])
        return own, np.append(places, len(places) + find(moved, own.keys)[0])

    def matches(self, other: Self) -> bool:
        """Whether they made the same features of all the rows that either has covered."""
        has_gaps = self.gaps[1]
        return np.array_equal(self.keys, other.keys) and np.array_equal(
            self.fills[has_gaps], other.fills[has_gaps]
        )

    def only(self, kept: Array) -> Self:
        own = replace(self, keys=self.keys[kept])
        return replace(own, fills=np.where(own.gaps[1], self.fills, np.nan))

    def joined(self, other: Self) -> Self:
        fills = np.where(np.isnan(self.fills), other.fills, self.fills)
        return type(self)(np.union1d(self.keys, other.keys), fills)

    def into(self, other: Self) -> Array:
        """The matrix that turns these features into those of another, which has all these keys."""
        dim, matrix = len(self.fills), np.zeros((self.size, other.size))
        matrix[
            np.arange(self.size), np.append(np.arange(dim), dim + find(self.keys, other.keys)[0])
        ] = 1
        gaps, has_gaps = self.gaps
        matrix[dim + gaps[has_gaps], np.flatnonzero(has_gaps)] = (other.fills - self.fills)[
            has_gaps
        ]
        return matrix

    def arrays(self) -> dict[str, Array]:
        settled = np.flatnonzero(~np.isnan(self.fills))
        arrays = {"dummies": self.keys, "filled": settled, "fills": self.fills[settled]}
        return {name: array for name, array in arrays.items() if len(array)}

    @classmethod
    def from_state(cls, state: State, dim: int) -> Self:
        own = cls.none(dim)
        if "filled" in state.arrays:
            settled = state.array("filled", int, None)
            own.fills[settled] = state.array("fills", np.float64, len(settled))
        if "dummies" in state.arrays:
            own = replace(own, keys=state.array("dummies", int, None).astype(np.int64))
        check_saved_keys(own.keys, dim)
        expect(not np.isnan(own.fills[own.gaps[1]]).any(), "a fill for each gap")
        return own


def _split(x: Array, is_coded: bool) -> tuple[Array, Indicators]:
    """Unless the rows are coded, a number of any size is only a number."""
    if is_coded:
        return values_in(x), Indicators.of(x, False)
    return x, Indicators.of(0 * x, False)
