"""What the forms that keep a record for each class have in common."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Generic, Protocol, Self, TypeVar

from sumfit.core.arrays import Array, Matrix
from sumfit.core.expansion import Expansion
from sumfit.core.summary import Summary
from sumfit.core.tally import Label, Tally


class Counted(Protocol):
    @property
    def count(self) -> int: ...


Record = TypeVar("Record", bound=Counted)


@dataclass(frozen=True, eq=False)
class ByClass(Summary, Generic[Record]):
    """No class's record depends on another's, so a class is erased by dropping its record."""

    default_prior = "tempered"
    tests_itself = True

    expansion: Expansion
    classes: Mapping[Label, Record]

    def __post_init__(self) -> None:
        ordered = {label: self.classes[label] for label in sorted(self.classes)}
        object.__setattr__(self, "classes", ordered)
        object.__setattr__(self, "tally", Tally.of_counts({k: c.count for k, c in ordered.items()}))

    @property
    def dim(self) -> int:
        return self.expansion.dim

    def prepare(self, x: Matrix) -> tuple[Matrix, Array]:
        return self.expansion.prepare(x)

    def without_classes(self, labels: Collection[Label]) -> Self:
        return replace(self, classes={k: c for k, c in self.classes.items() if k not in labels})
