"""What a form of memory must provide: a summary of the rows, which can be solved."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array, Matrix, State, blocks, dense, hash_rows
from sumfit.core.budget import DEFAULT_BUDGET, parse_size, require_room, stored_bytes
from sumfit.core.expansion import Expansion
from sumfit.core.kernels import CPU, Kernel
from sumfit.core.readout import Readout
from sumfit.core.tally import Label, Tally, Targets
from sumfit.core.yardstick import Yardstick
from sumfit.errors import whole_number
from sumfit.limits import MAX_WIDTH

EXACT_LAWS = ("within budget", "same bytes in any order", "merges and forgets rows exactly")


class Option(NamedTuple):
    """A setting that a form takes. ``check`` returns a given value in its own type, or refuses."""

    default: Any
    check: Callable[[Any], Any]


BUDGET = Option(DEFAULT_BUDGET, parse_size)


def width_option(default: int | None) -> Option:
    return Option(default, partial(whole_number, "width", least=1, most=MAX_WIDTH))


class Summary(ABC):
    """All that is kept of the rows learned. It is immutable, so a failed call changes nothing.

    Each subclass is a form of memory, and is listed in ``forms.FORMS``. Where a method takes
    ``room``, that is the bytes that the saved arrays may take, or None for no limit.
    """

    form: ClassVar[str]
    """Its name in a model file."""

    method: ClassVar[str | None]
    """The name that users choose it by, or None if only other forms choose it."""

    options: ClassVar[Mapping[str, Option]] = {}
    """Its settings, besides the seed that every form has."""

    laws: ClassVar[tuple[str, ...]] = ("merges and forgets rows, to rounding",)
    """What it promises, in words for ``info``."""

    default_prior: ClassVar[str] = "balanced"
    """A name in ``priors.PRIORS``."""

    can_learn: ClassVar[bool] = True
    """Whether it has ``empty`` and ``update``."""

    can_forget: ClassVar[bool] = True
    """Whether ``update`` and ``add`` take a negative weight."""

    can_multilabel: ClassVar[bool] = False
    """Whether it has ``solve_multilabel``."""

    tests_itself: ClassVar[bool] = False
    """Whether its readout has an ``estimate``."""

    multilabel_method: ClassVar[str | None] = None
    """The method that takes its place for rows with several labels, if one does."""

    takes_cells: ClassVar[bool] = False
    """Whether its rows may hold gaps, categories and dates, as ``core.cells`` codes them."""

    keeps_tasks: ClassVar[bool] = False
    """Whether it has ``weighed`` and ``yardstick``."""

    solves_tasks_apart: ClassVar[bool] = False
    """Whether a wide task keeps its detail when it is solved beside a narrow one."""

    tally: Tally

    @classmethod
    @abstractmethod
    def empty(cls, dim: int, options: Mapping[str, Any], room: int | None) -> Self:
        """A summary of no rows, for inputs of ``dim`` columns."""

    def emptied(self, options: Mapping[str, Any], room: int | None) -> Self:
        """A summary of no rows that can be added to this one."""
        return self.empty(self.dim, options, room)

    @classmethod
    @abstractmethod
    def from_state(
        cls, state: State, labels: tuple[Label, ...], options: Mapping[str, Any]
    ) -> Self:
        """The inverse of ``state``. It must check everything, since files come from anywhere."""

    @abstractmethod
    def state(self) -> State:
        """Everything but the labels, in a canonical form."""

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
        """A number that falls whenever the summary is narrowed."""
        return self.width

    @property
    def frozen(self) -> str | None:
        """A hash of what it took from its first rows, if anything. Only equal ones can be added."""
        return None

    @property
    def is_cramped(self) -> bool:
        """Whether more room would make it much more accurate."""
        return False

    @property
    def linear_features(self) -> Expansion | None:
        """Those of its embeddings, if it has exact sums of them all for ``linear_sums``."""
        return None

    @property
    def greatest_length(self) -> float:
        """The most that one row adds to its class's sum of those features."""
        raise NotImplementedError

    def linear_sums(self, labels: Sequence[Label], width: int) -> tuple[Array, Array]:
        """Each label's sum, and the first rows of a Gram that has all their rows, in integers.

        Only the Gram's upper triangle is valid. A label that it lacks has a sum of zero.
        """
        raise NotImplementedError

    @property
    def kind(self) -> tuple[Any, ...]:
        """What it must have in common with another of its settings for the two to be added."""
        return self.form, self.dim, self.frozen

    @property
    def batch_rows(self) -> int:
        """How many rows to gather before each ``update``."""
        return 8192

    def is_much_narrower(self, earlier: Self) -> bool:
        """Whether it has lost enough since an earlier state to spoil a calibration of that."""
        return self.width < 0.9 * earlier.width

    def prepare(self, x: Matrix) -> tuple[Matrix, Array]:
        """Embeddings as ``update`` takes them, and a fingerprint of each.

        Rows that add the same to the sums must have the same fingerprint.
        """
        parts = (dense(x[rows]) + 0.0 for rows in blocks(x.shape[0], 1024))  # -0.0 becomes 0.0
        words = (np.ascontiguousarray(part, "<f8").view("<u4") for part in parts)
        return x, np.concatenate(list(map(hash_rows, words)))

    @abstractmethod
    def update(self, rows: Matrix, targets: Targets, weight: int = 1, kernel: Kernel = CPU) -> Self:
        """Count each prepared row ``weight`` more times. A negative weight unlearns."""

    @abstractmethod
    def add(self, other: Self, weight: int = 1) -> Self:
        """Count the rows of another summary ``weight`` more times."""

    @abstractmethod
    def relabel(self, names: Mapping[Label, Label]) -> Self:
        """Rename classes. Those given one name become one."""

    def without_classes(self, labels: Collection[Label]) -> Self:
        """Erase these classes, if that can be done without their rows. Otherwise do nothing."""
        return self

    def reserve(self, rows: int, counts: Array, room: int | None) -> Self:
        """Prepare to grow to this many rows in classes of these sizes, or raise ``BudgetError``."""
        return self

    def reserve_as_task(self, rows: int, counts: Array, own: int, room: int) -> Self:
        """Like ``reserve``, for a named task. Of the room, only its ``own`` is sure to last."""
        return self.reserve(rows, counts, room)

    def narrow(self, room: int | None) -> Self:
        """Give up detail until the saved arrays fit, or raise ``BudgetError``."""
        if room is not None:
            require_room(stored_bytes(self.state().arrays), room)
        return self

    @abstractmethod
    def solve(
        self, kernel: Kernel = CPU, tuned: bool = True, earlier: Readout | None = None
    ) -> Readout:
        """The readout. One solved from an ``earlier`` state of this summary may save work.

        Unless ``tuned``, it has the fixed constants that calibrations in format 1 were made for.
        """

    def solve_multilabel(self, kernel: Kernel = CPU, tuned: bool = True) -> Readout:
        """The readout for rows with several labels: a logit for each label's presence."""
        raise NotImplementedError

    @classmethod
    def weighed(cls, tasks: Sequence[Self], weights: Array) -> Self:
        """Several tasks together, with each one's rows weighed. It serves only to be solved."""
        raise NotImplementedError

    @classmethod
    def yardstick(cls, tasks: Sequence[Self], labels: Sequence[Label]) -> Yardstick:
        raise NotImplementedError
