"""What every form of memory can do. Nothing outside ``core`` asks which form it holds."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array, Matrix, blocks, dense, hash_rows
from sumfit.core.budget import require_room, stored_bytes
from sumfit.core.classes import Label, Tally, Targets

EXACT_LAWS = ("within budget", "same bytes in any order", "merges and forgets rows exactly")


class State(NamedTuple):
    """Something as JSON-ready fields and named arrays."""

    fields: dict[str, Any]
    arrays: dict[str, Array]


class Reading(NamedTuple):
    logits: Array
    familiarity: Array
    """For each row, higher the more it is like the rows of some class."""


class Readout(ABC):
    """A solved summary."""

    def lean(self) -> Self:
        """With only what reading needs."""
        return self

    @abstractmethod
    def read(self, x: Matrix, live: Array) -> Reading:
        """With a logit for each of the summary's labels that ``live`` indexes."""


class Summary(ABC):
    """All that is kept of the rows learned. It is immutable, so a failed call changes nothing."""

    form: ClassVar[str]
    """Its name in a model file."""

    batch_rows: ClassVar[int] = 8192
    """How many rows it likes to be given at a time."""

    unlearns: ClassVar[bool] = True
    """Whether rows can be taken out again."""

    multilabel: ClassVar[bool] = False
    """Whether it has ``solve_each``."""

    laws: ClassVar[tuple[str, ...]] = ("merges and forgets rows, to rounding",)
    """What it promises, in words for ``info``."""

    tally: Tally

    @property
    @abstractmethod
    def dim(self) -> int:
        """The number of input columns."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of features."""

    @abstractmethod
    def update(self, x: Matrix, targets: Targets, weight: int = 1) -> Self:
        """Count each row ``weight`` more times. A negative weight unlearns."""

    @abstractmethod
    def add(self, other: Self, weight: int = 1) -> Self:
        """Count the rows of another summary ``weight`` more times."""

    def narrow(self, room: int | None) -> Self:
        """Fit the saved arrays into ``room`` bytes, or raise ``BudgetError``."""
        if room is not None:
            require_room(stored_bytes(self.state().arrays), room)
        return self

    def least_bytes(self, rows: int, counts: Array) -> int:
        """The room that this many rows call for, in classes of these sizes, if that is known."""
        return 0

    def expecting(self, rows: int, counts: Array, room: int | None) -> Self:
        """Ready to grow to this size, or ``BudgetError`` if it cannot."""
        require_room(self.least_bytes(rows, counts), room)
        return self

    @abstractmethod
    def relabel(self, names: Mapping[Label, Label]) -> Self:
        """Rename classes. Those given one name become one."""

    def erased(self, labels: Collection[Label]) -> Self:
        """Without these classes, if that can be done without their rows. Otherwise unchanged."""
        return self

    @abstractmethod
    def solve(self, earlier: Readout | None = None) -> Readout:
        """The readout. One solved from an earlier state of this summary may save work."""

    def solve_each(self) -> Readout:
        """The readout for rows with several labels: a logit for each label's presence."""
        raise NotImplementedError

    def features(self, x: Matrix) -> Array:
        """The rows as they are summed."""
        return dense(x)

    def fingerprints(self, x: Matrix) -> Array:
        """32 bits for each row, equal for rows that the summary cannot tell apart."""
        rows = (dense(x[block]) + 0.0 for block in blocks(x.shape[0], 1024))  # -0.0 becomes 0.0
        return np.concatenate([hash_rows(np.ascontiguousarray(r, "<f8").view("<u4")) for r in rows])

    @abstractmethod
    def state(self) -> State:
        """Everything but the labels, in a canonical form."""

    @classmethod
    @abstractmethod
    def from_state(cls, state: State, labels: tuple[Label, ...]) -> Self: ...
