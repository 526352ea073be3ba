"""The choices that a model is made with, and the summary that they lead to."""

from dataclasses import dataclass
from math import inf
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from sumfit.core.acil import InverseGram
from sumfit.core.budget import DEFAULT_BUDGET, parse_size
from sumfit.core.classes import Tally
from sumfit.core.columns import MOST_COLUMNS, ColumnSums
from sumfit.core.compact import ClassFactors
from sumfit.core.exact import ExactSums
from sumfit.core.linear import Projection
from sumfit.core.ranpac import ClassMeans, RidgeSums
from sumfit.core.summary import Summary
from sumfit.errors import SumfitError, listed, quoted
from sumfit.limits import MAX_WIDTH

FORMS: dict[str, type[Summary]] = {
    form.form: form
    for form in (ExactSums, ClassFactors, ColumnSums, InverseGram, RidgeSums, ClassMeans)
}

MEMORIES = ("exact", "compact")
METHODS: dict[str, dict[str, Any]] = {
    **{memory: {"budget": DEFAULT_BUDGET, "width": None} for memory in MEMORIES},
    "acil": {"width": 8192, "gamma": 0.1},
    "ranpac": {"width": 10_000},
    "ranpac-linear": {},
    "ranpac-ncm": {},
}
"""The settings that each method takes, with their defaults."""


@dataclass(frozen=True)
class Settings:
    """A setting that does not apply is None. A fixed width leaves no budget."""

    method: str
    seed: int
    budget: int | None
    width: int | None
    gamma: float | None

    @classmethod
    def of(cls, method: Any = "exact", seed: Any = 0, **given: Any) -> Self:
        """Check what a user gave. None stands for the default."""
        if method not in METHODS:
            raise SumfitError(f"There is no method {quoted(method)}. Use one of {listed(METHODS)}.")
        given = {name: value for name, value in given.items() if value is not None}
        for name in given.keys() - METHODS[method].keys():
            raise SumfitError(f"The method {method!r} has no {name}. Leave it out.")
        budget, width, gamma = map((METHODS[method] | given).get, ["budget", "width", "gamma"])
        if gamma is not None and not (isinstance(gamma, Real) and 0 < float(gamma) < inf):
            raise SumfitError(f"The gamma is {quoted(gamma)}. Give a positive number.")
        return cls(
            method,
            whole_number("seed", seed, 0, 2**63 - 1),
            None if budget is None or width is not None else parse_size(budget),
            None if width is None else whole_number("width", width, 1, MAX_WIDTH),
            None if gamma is None else float(gamma),
        )

    def start(self, dim: int, room: int | None) -> Summary:
        """A summary of no rows."""
        match self:
            case Settings(method="acil", width=int(width), gamma=float(gamma)):
                return InverseGram.empty(dim, width, self.seed, gamma)
            case Settings(method="ranpac", width=int(width)):
                return RidgeSums.empty(Projection(dim, width, self.seed, "normal"))
            case Settings(method="ranpac-linear"):
                width = whole_number("number of columns", dim, 1, MAX_WIDTH)
                return RidgeSums.empty(Projection(dim, width, self.seed, None))
            case Settings(method="ranpac-ncm"):
                width = whole_number("number of columns", dim, 1, MAX_WIDTH)
                return ClassMeans(Tally.empty(width, np.float64))
        if dim <= MOST_COLUMNS:
            return ColumnSums.empty(dim)
        if self.method == "compact":
            return ClassFactors.empty(dim, self.seed, self.width)
        return ExactSums.empty(dim, self.seed, self.width, room)


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise SumfitError(
            f"The {name} is {quoted(value)}. It must be a whole number from {least:,} to {most:,}."
        )
    return int(value)
