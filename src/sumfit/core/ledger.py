"""Fingerprints of the rows learned, so that forgetting any other row can be refused.

Subtracting a row that was never added corrupts the sums, and they alone rarely show it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.classes import Label, Targets

_NONE = np.zeros(0, np.uint32)


@dataclass(frozen=True, eq=False)
class Ledger:
    """Each class's fingerprints, sorted so that the order of learning leaves no mark."""

    prints: Mapping[Label, Array]

    @classmethod
    def of(cls, fingerprints: Array, targets: Targets) -> Self:
        """Rows with no label are filed under None. Mixing in the count refuses part of a set."""
        sizes = np.diff(targets.member.indptr)
        groups = targets.groups() | ({} if sizes.all() else {None: np.flatnonzero(sizes == 0)})
        marked = fingerprints ^ (sizes ^ 1).astype(np.uint32)
        return cls({label: np.sort(marked[rows]) for label, rows in groups.items()})

    @property
    def nbytes(self) -> int:
        return 4 + sum(prints.nbytes + 4 for prints in self.prints.values())

    def plus(self, other: Self) -> Self:
        prints = dict(self.prints)
        for label, theirs in other.prints.items():
            both = np.concatenate([prints.get(label, _NONE), theirs])
            prints[label] = np.sort(both, kind="stable")  # merges sorted runs in linear time
        return type(self)(prints)

    def lacks(self, other: Self) -> dict[Label, Array]:
        """The other's fingerprints that are not here, or are here fewer times."""
        absent = {
            label: theirs[~self._match(label, theirs)[1]] for label, theirs in other.prints.items()
        }
        return {label: prints for label, prints in absent.items() if len(prints)}

    def minus(self, other: Self) -> Self:
        prints = dict(self.prints)
        for label, theirs in other.prints.items():
            where, found = self._match(label, theirs)
            prints[label] = np.delete(prints.get(label, _NONE), where[found])
        return type(self)({label: kept for label, kept in prints.items() if len(kept)})

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        renamed = type(self)({k: v for k, v in self.prints.items() if k not in names})
        for label in self.prints.keys() & names.keys():
            renamed = renamed.plus(type(self)({names[label]: self.prints[label]}))
        return renamed

    def array(self, labels: tuple[Label, ...]) -> Array:
        """How many fingerprints each class has, and no class, and then all of them."""
        groups = [self.prints.get(label, _NONE) for label in (*labels, None)]
        return np.concatenate([np.array([len(group) for group in groups], np.uint32), *groups])

    @classmethod
    def from_array(cls, array: Array, labels: tuple[Label, ...]) -> Self:
        sizes, prints = np.split(array.astype(np.uint32), [len(labels) + 1])
        groups = zip((*labels, None), np.split(prints, np.cumsum(sizes))[:-1], strict=True)
        return cls({label: group for label, group in groups if len(group)})

    def _match(self, label: Label, wanted: Array) -> tuple[Array, Array]:
        """Pair the k-th copy of each wanted fingerprint with the k-th copy here."""
        mine = self.prints.get(label, _NONE)
        copy = np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
        where = np.searchsorted(mine, wanted) + copy
        return where, where < np.searchsorted(mine, wanted, side="right")
