"""How far a class's mean may differ between two tasks by chance."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array

# Chosen on streams of held-out training rows, with and without drift.
STEADYING_ROWS = 8
"""The variance of all the classes counts for this many rows of each."""

CLASS_SPREAD = 1.5
"""Where only the variance of all rows is kept, a class's own is taken to be up to this times it."""

TERMS_TO_A_DIRECTION = 4
MOST_FREEDOM = 8
"""A table's features vary together, so they count for this many directions at most."""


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
    def of_pooled(
        cls, sums: Callable[[Any], Array], scatter: Array, rows: float, classes: int
    ) -> Self:
        """From the scatter of all rows about their classes' means, for a form that keeps no class's
        own. The more classes there are, the fewer of its directions each one has."""
        freedom = scatter.trace() ** 2 / (np.square(scatter).sum() or 1) / classes**0.5
        variance = CLASS_SPREAD * (scatter.trace() or np.inf) / max(rows - classes, 1)
        return cls(sums, np.full(classes, variance), np.full(classes, max(freedom, 1)))

    @classmethod
    def of_columns(
        cls, sums: Callable[[Any], Array], tasks: Sequence[Any], variances: Array, classes: int
    ) -> Self:
        """From the variances of a table's features over all rows.

        A feature counts by how well it tells the classes apart within a task, so that a column of
        times or of noise raises no alarm.
        """
        between, rows = np.zeros(len(variances)), 0
        for task in tasks:
            own, counts = sums(task), task.tally.counts
            between += counts @ np.square(own / counts[:, None] - own.sum(axis=0) / counts.sum())
            rows += counts.sum()
        shares = (between / rows / variances.clip(1e-9)).clip(0, 1) * (variances > 1e-9)
        scales, spread = np.sqrt(shares / variances.clip(1e-9)), shares * (1 - shares).clip(0.1)
        freedom = spread.sum() ** 2 / (np.square(spread).sum() or 1) / TERMS_TO_A_DIRECTION
        return cls(
            lambda task: sums(task) * scales,
            np.full(classes, CLASS_SPREAD * (spread.sum() or np.inf)),
            np.full(classes, np.clip(freedom, 1, MOST_FREEDOM)),
        )
