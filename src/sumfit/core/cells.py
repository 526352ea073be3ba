"""A table's rows as one array of floats, and the terms that a linear model makes of them.

Each cell says what it is, so no term depends on any other row. A number is itself and a gap is NaN.
A category or a date is a code far beyond the largest number allowed: above it, or below.
"""

from collections.abc import Iterable
from enum import IntEnum
from hashlib import blake2b
from typing import NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array
from sumfit.errors import expect

_CODE = 2.0**200
_DATE_OFFSET = 2.0**40  # more seconds than lie between the year 1 and 1970

LARGEST_WHOLE = 31
"""Up to this size, each whole number has an indicator of its own."""

CALENDAR_TERMS = 12 + 7 + 24

LOG_STEPS = 16
"""A logarithm is a whole number of these to each doubling."""


class Sample(NamedTuple):
    """Some of a table's first rows, and a number from 0 for the label of each."""

    cells: Array
    classes: Array


def category_cells(names: Iterable[str]) -> Array:
    """Only a 32-bit hash of a category is ever kept, and not its name."""
    hashes = b"".join(blake2b(name.encode(), digest_size=4).digest() for name in names)
    return (np.frombuffer(hashes, "<u4") + 2.0**32) * _CODE


def date_cells(seconds: Array) -> Array:
    """From seconds since 1970."""
    return -(np.floor(seconds) + _DATE_OFFSET) * _CODE


def values_in(cells: Array) -> Array:
    """The numbers, the dates as seconds, and NaN for gaps and categories."""
    values = np.where(np.abs(cells) < _CODE, cells, np.nan)
    dates = cells <= -_CODE
    values[dates] = -cells[dates] / _CODE - _DATE_OFFSET
    return values


class Term(IntEnum):
    """The first two are measures, and the others are indicators."""

    VALUE = 1
    LOG = 2
    GAP = 3
    WHOLE = 4
    CATEGORY = 5
    CALENDAR = 6


def term_keys(column: Array | int, term: Term, which: Array | int = 0) -> Array:
    """Integers that name terms, and sort by column."""
    return np.asarray(column, np.int64) << 35 | int(term) << 32 | np.asarray(which, np.int64)


def column_of(keys: Array) -> Array:
    return keys >> 35


def term_of(keys: Array) -> Array:
    return keys >> 32 & 7


def which_of(keys: Array) -> Array:
    """What tells a column's terms of one kind apart, such as a category's hash."""
    return keys % 2**32


def check_saved_keys(keys: Array, columns: int) -> None:
    in_range = np.isin(column_of(keys), range(columns)).all()
    expect((np.diff(keys) > 0).all() and in_range, "sorted terms of its columns")


def find(keys: Array, among: Array) -> tuple[Array, Array]:
    """Where each key stands among sorted ones, and whether it is there at all."""
    places = np.searchsorted(among, keys)
    return places, np.append(among, -2)[places] == keys


def logarithms(values: Array) -> Array:
    """Of the magnitudes. Linear between powers of two, so that every machine gives the same."""
    fractions, exponents = np.frexp(np.abs(values) + (values == 0))
    return np.rint(fractions * (2 * LOG_STEPS)) + (exponents - 2) * LOG_STEPS


class Indicators(NamedTuple):
    """Each row's number, beside the key of each indicator that is on in it."""

    rows: Array
    keys: Array

    @classmethod
    def of(cls, cells: Array, wholes: bool) -> Self:
        """For gaps, categories, a date's month, weekday and hour, and any small ``wholes``."""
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
        """A column of 0 and 1 for each of these sorted keys."""
        places, known = find(self.keys, keys)
        matrix = np.zeros((rows, len(keys)))
        matrix[self.rows[known], places[known]] = 1
        return matrix
