"""The choices that a model is made with, and the summary that they lead to."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from sumfit.core.budget import DEFAULT_BUDGET, parse_size
from sumfit.core.columns import MOST_COLUMNS, ColumnSums
from sumfit.core.exact import ExactSums
from sumfit.core.summary import Summary
from sumfit.errors import SumfitError, listed, quoted
from sumfit.limits import MAX_WIDTH

FORMS: dict[str, type[Summary]] = {form.form: form for form in (ExactSums, ColumnSums)}
METHODS = ("exact",)


@dataclass(frozen=True)
class Settings:
    """Exactly one of ``budget`` and ``width`` is set."""

    method: str = "exact"
    budget: int | None = DEFAULT_BUDGET
    width: int | None = None
    seed: int = 0

    @classmethod
    def of(
        cls, method: str = "exact", budget: Any = DEFAULT_BUDGET, width: Any = None, seed: Any = 0
    ) -> Self:
        """Check what a user gave."""
        if method not in METHODS:
            raise SumfitError(f"There is no method {quoted(method)}. Use one of {listed(METHODS)}.")
        seed = whole_number("seed", seed, 0, 2**63 - 1)
        if width is not None:
            return cls(method, None, whole_number("width", width, 1, MAX_WIDTH), seed)
        return cls(method, parse_size(budget), None, seed)

    def start(self, dim: int, room: int | None) -> Summary:
        """A summary of no rows."""
        if dim <= MOST_COLUMNS:
            return ColumnSums.empty(dim)
        return ExactSums.empty(dim, self.seed, self.width, room)


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise SumfitError(
            f"The {name} is {quoted(value)}. Give a whole number from {least:,} to {most:,}."
        )
    return int(value)
