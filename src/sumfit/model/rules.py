"""How a classifier's tasks begin, fade and end. Unlike its settings, these may always change."""

from dataclasses import asdict, dataclass
from math import inf
from numbers import Real
from typing import Any, Self

from sumfit.errors import SumfitError, listed, quoted, whole_number
from sumfit.limits import MAX_TASKS
from sumfit.model.task_names import PERIODS


@dataclass(frozen=True)
class TaskRules:
    keep: int | None = None
    """How many of the latest tasks are held."""

    half_life: float | None = None
    """After this many later tasks, a task's rows weigh half."""

    period: str | None = None
    """What times are cut into. Rows with no task then get that of the clock."""

    @classmethod
    def of(cls, keep: Any = None, half_life: Any = None, period: Any = None) -> Self:
        """Check what a user gave."""
        is_number = isinstance(half_life, Real) and not isinstance(half_life, bool)
        if half_life is not None and not (is_number and 1e-6 <= half_life < inf):
            raise SumfitError(
                f"The half-life is {quoted(half_life)}. Give a positive number of tasks."
            )
        if period not in (None, *PERIODS):
            raise SumfitError(f"The period is {quoted(period)}. Give one of {listed(PERIODS)}.")
        return cls(
            None if keep is None else whole_number("number of tasks to keep", keep, 1, MAX_TASKS),
            None if half_life is None else float(half_life),
            period,
        )

    def record(self) -> dict[str, Any]:
        return asdict(self)
