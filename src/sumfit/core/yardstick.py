"""How far a class's mean may differ between two tasks by chance."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.tally import Tally

# Chosen on streams of held-out training rows, with and without drift.
STEADYING_ROWS = 8
"""The variance of all the classes counts for this many rows of each."""

CLASS_SPREAD = 2.0
"""Where only the variance of all rows is kept, a class's own is taken to be up to this times it."""

TERMS_TO_A_DIRECTION = 4
MOST_FREEDOM = 8
"""Features vary together, so there they count for this many directions at most."""


class Yardstick(NamedTuple):
    """How to measure whether the classes differ from task to task. Its arrays are by class."""

    sums: Callable[[Any], Array]
    """From a task's summary to the sums of some features, a row for each of its classes."""

    variances: Array
    """The mean squared distance of a row from its class's mean in its own task."""

    freedoms: Array
    """Among about how many directions that is spread."""

    @classmethod
    def steadied(
        cls, sums: Callable[[Any], Array], traces: Array, rows: Array, freedoms: Array
    ) -> Self:
        """From each class's scatter and the rows that it rests on. A small class, whose own says
        little, is taken to vary at least as the others do."""
        usual = traces.sum() / rows.sum() if traces.any() else np.inf
        own = (traces + STEADYING_ROWS * usual) / (rows + STEADYING_ROWS)
        return cls(sums, np.maximum(own, usual / 2), freedoms)

    @classmethod
    def shared(cls, sums: Callable[[Any], Array], tally: Tally, variances: Array) -> Self:
        """From the features' variances over all rows, for a form that keeps no class's own.

        A feature counts by how well it tells the classes apart, so that a column of times or of
        noise raises no alarm.
        """
        offsets = tally.sums / tally.counts[:, None] - tally.total / tally.rows
        between = tally.counts @ np.square(offsets) / tally.counts.sum()
        shares = (between / variances.clip(1e-300)).clip(0, 1) * (variances > 1e-9)
        scales, spread = np.sqrt(shares / variances.clip(1e-9)), shares * (1 - shares).clip(0.1)
        freedom = spread.sum() ** 2 / (np.square(spread).sum() or 1) / TERMS_TO_A_DIRECTION
        each = np.ones(len(tally.labels))
        return cls(
            lambda task: sums(task) * scales,
            each * CLASS_SPREAD * (spread.sum() or np.inf),
            each * np.clip(freedom, 1, MOST_FREEDOM),
        )
