"""How the rows of one task were answered before they were learned, as counts alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from sumfit.core.arrays import Array
from sumfit.errors import expect, whole_number
from sumfit.limits import MAX_ROWS

STEPS = 32
"""Familiarity is counted in this many steps to a unit, and past 1 in steps that grow with it."""

UNFAMILIAR = 0.05
"""A row is unfamiliar if it is less familiar than all but this share of earlier tasks' rows."""

LEAST_EARLIER_ROWS = 40


@dataclass(frozen=True)
class Scorecard:
    right: int = 0
    confidence: int = 0
    """The sum of the answers' probabilities, in thousandths."""

    new: int = 0
    """The rows with a label that the model did not have yet."""

    familiarity: Mapping[int, int] = field(default_factory=dict)
    """The rows at each step."""

    @classmethod
    def of(cls, right: Array, confidence: Array, new: Array, familiarity: Array) -> Self:
        steps = Counter(np.floor(np.arcsinh(familiarity) * STEPS).astype(int).tolist())
        return cls(int(right.sum()), round(1000 * float(confidence.sum())), int(new.sum()), steps)

    @property
    def rows(self) -> int:
        return sum(self.familiarity.values())

    def plus(self, other: Self) -> Self:
        return type(self)(
            self.right + other.right,
            self.confidence + other.confidence,
            self.new + other.new,
            Counter(self.familiarity) + Counter(other.familiarity),
        )

    def unfamiliar_share(self, earlier: Sequence[Self]) -> float | None:
        """About ``UNFAMILIAR`` while nothing changes. None if there are too few earlier rows."""
        usual = sum((Counter(card.familiarity) for card in earlier), Counter[int]())
        if usual.total() < LEAST_EARLIER_ROWS:
            return None
        left, below = UNFAMILIAR * usual.total(), 0.0
        for step in sorted(usual.keys() | self.familiarity.keys()):
            if usual[step] >= left:  # the line runs through this step
                return (below + self.familiarity.get(step, 0) * left / usual[step]) / self.rows
            left, below = left - usual[step], below + self.familiarity.get(step, 0)
        return None

    def record(self) -> list[Any]:
        return [self.right, self.confidence, self.new, sorted(self.familiarity.items())]

    @classmethod
    def from_record(cls, right: Any, confidence: Any, new: Any, steps: Any) -> Self:
        counts = {
            whole_number("step", step, -(2**16), 2**16): whole_number("rows", rows, 1, MAX_ROWS)
            for step, rows in steps
        }
        rows = sum(counts.values())
        expect(rows, "tested rows")
        right, new = (whole_number("rows", count, 0, rows) for count in (right, new))
        return cls(right, whole_number("confidence", confidence, 0, 1000 * rows), new, counts)
