"""How the readouts of one pooled scatter choose their penalty and their temperature.

There are no rows to test on, but what a row would score if it were left out follows from the
ridge's degrees of freedom, which random probes measure.
"""

from collections.abc import Callable
from functools import lru_cache
from math import ceil, log, log2
from typing import NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array, random_uniform
from sumfit.core.tally import Tally

PROBES = 32
HEAVIEST = 64
"""The penalty is at most this many times the lightest."""

LEAST_TEMPERATURE = 0.06
"""As a share of a class's own score. Real rows have heavier tails than the Gaussians of
discriminant analysis, so its temperature is raised by this. Chosen on held-out training rows."""


def lightest_penalty(trace: float, tally: Tally) -> float:
    """``t max(0.15, 0.015 rows / width)``, for a row's mean centred squared norm ``t``.

    It grows with the rows, or repeated rows would drown it. It is rounded to a power of two so
    that it seldom moves, and one more row is then a change of rank one.
    """
    width, mean = len(tally.total), tally.total / tally.rows
    spread_of_a_row = max(trace / tally.rows - float(np.square(mean).sum()), width / 100)
    return 2.0 ** round(log2(spread_of_a_row * max(0.15, 0.015 * tally.rows / width)))


@lru_cache(maxsize=2)
def probes(width: int) -> Array:
    return np.sign(random_uniform(0, "probes", PROBES, width) - 0.5)


class Overfit(NamedTuple):
    """How closely a ridge regression follows the rows that it has learned.

    It keeps a share ``d`` of each direction of the scatter, and its freedom is the sum of those.
    """

    whole: float
    """The sum of ``d^2``."""

    partial: float
    """The sum of ``d (1 - d)``."""

    ratio: float
    """The residual part of the ridge's loss, over the penalty's part."""

    @classmethod
    def of(cls, penalised_probes: Array, residual: float, penalised: float) -> Self:
        """From the probes, solved and times the penalty, and the two parts of the loss."""
        kept = probes(penalised_probes.shape[1]) - penalised_probes
        whole, partial = (
            float((kept * other).sum()) / PROBES for other in (kept, penalised_probes)
        )
        return cls(whole, max(partial, 1e-9), max(residual, 0) / max(penalised, 1e-300))

    def excess(self, rows: float) -> float:
        """``t = freedom / (rows - freedom)``, for this many distinct rows.

        A new row's scores vary ``1 + t`` times as widely as a learned one's, and its own class's is
        lower by ``t`` over that class's rows.
        """
        freedom = self.whole + self.partial
        spare = rows - freedom - 1.5 * (2 * self.whole / PROBES) ** 0.5  # less the probes' error
        return min(freedom / max(spare, 1e-9), self.whole / self.partial)  # the most it can be

    def shortfall(self, rows: float) -> float:
        """How many times heavier the penalty should be, by MacKay's rule for the best evidence."""
        return self.excess(rows) * self.ratio

    def distinct(self, rows: int) -> float:
        """If a light ridge fits everything with far less freedom than rows, many are copies.

        The shortfall is then far below 1 for all the rows, and about 1 for the fewest possible.
        """
        if self.shortfall(rows) > 0.2 or self.shortfall(0) > 3:
            return rows
        return min(rows, (self.whole + self.partial) ** 2 / max(self.whole, 1e-9))


def tuned_penalty(lightest: float, shortfall_at: Callable[[float], float]) -> float:
    """The first with no shortfall, in steps of 4. Clean data takes one try."""
    penalty, heaviest = lightest, lightest * HEAVIEST
    while penalty < heaviest and (shortfall := shortfall_at(penalty)) > 1:
        penalty = min(penalty * 4 ** ceil(log(min(shortfall, HEAVIEST), 4)), heaviest)
    return penalty
