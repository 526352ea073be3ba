"""What private releases have cost."""

import re
from collections.abc import Sequence
from math import fsum
from numbers import Real
from secrets import token_hex
from typing import Any, NamedTuple, Self

from sumfit.errors import SumfitError, expect, quoted, whole_number

EPSILONS, DELTAS, MOST_ROWS_PER_PERSON = (0.01, 1000.0), (1e-12, 0.01), 10_000


class Spend(NamedTuple):
    """One release's guarantee. Its source records it, and so does the release."""

    name: str
    """Random, so that one release is never counted twice."""

    epsilon: float
    delta: float
    rows_per_person: int

    @classmethod
    def of(cls, epsilon: Any, delta: Any, rows_per_person: Any) -> Self:
        """Check what a user gave."""
        for what, value, (least, most) in [
            ("epsilon", epsilon, EPSILONS),
            ("delta", delta, DELTAS),
        ]:
            if isinstance(value, bool) or not (
                isinstance(value, Real) and least <= float(value) <= most
            ):
                raise SumfitError(
                    f"The {what} is {quoted(value)}. Give a number from {least:g} to {most:g}."
                )
        rows = whole_number("number of rows per person", rows_per_person, 1, MOST_ROWS_PER_PERSON)
        return cls(token_hex(6), float(epsilon), float(delta), rows)

    @classmethod
    def from_record(cls, record: Any) -> Self:
        name, *figures = record
        expect(re.fullmatch("[0-9a-f]{12}", name), "the name of a release")
        return cls.of(*figures)._replace(name=name)


def spent(spends: Sequence[Spend]) -> dict[str, Any] | None:
    """Ready for JSON: the guarantee for someone whose rows are in all of them, and each one's."""
    if not spends:
        return None
    return {
        "epsilon": fsum(own.epsilon for own in spends),
        "delta": fsum(own.delta for own in spends),
        "rows_per_person": min(own.rows_per_person for own in spends),
        "releases": [own._asdict() for own in spends],
    }
