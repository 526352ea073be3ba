"""How many rows of each class have each category, for columns that have too many to be terms.

A term takes room for its product with every other, and a count only for its classes. So a budget
that holds 2,000 categories as terms holds tens of thousands as counts.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from sumfit.linalg import Array
from sumfit.sums.base import Tally, Targets, never_learned
from sumfit.sums.cells import SMALL_BYTES, Indicators


@dataclass(frozen=True, eq=False)
class CategoryCounts:
    """A tally of categories' indicators, which have these sorted keys."""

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
