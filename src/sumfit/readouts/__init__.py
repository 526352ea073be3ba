"""How sums are solved. ``solve`` is the one way in, and picks the readout that suits the form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from sumfit.linalg import Array, Matrix, softmax, unit_rows
from sumfit.readouts import gaussians, multilabel, private, table, wide
from sumfit.readouts.base import (
    DISTRUSTED,
    Estimate,
    Linear,
    Readout,
    Scores,
    centring_loss,
    sharpened,
)
from sumfit.sums import TextAndTable, parts_of
from sumfit.sums.base import Sums, sum_by_label, union
from sumfit.sums.compact import ClassFactors, Rotation
from sumfit.sums.exact import ClassSums, moments_by_class
from sumfit.sums.papers import ClassMeans, InverseGram, RidgeSums
from sumfit.sums.private import PrivateMeans
from sumfit.sums.scatter import weighted_scatter
from sumfit.sums.table import TermSums
from sumfit.sums.wide import WideSums
from sumfit.sums.wide_table import WideTableSums

RIDGE_SHARPNESS, COSINE_SHARPNESS = 12.0, 20.0
"""These turn the papers' least-squares estimates, and their cosines, into rough logits."""


def solves_tasks(sums: Sums) -> bool:
    """Return whether several tasks of this form can be weighed and solved together."""
    return all(isinstance(part, ClassSums | WideSums | TermSums) for part in parts_of(sums))


def solves_several_labels(sums: Sums) -> bool:
    """Return whether this form can be solved for rows that have several labels."""
    return all(isinstance(part, WideSums | TermSums) for part in parts_of(sums))


def estimates_accuracy(sums: Sums) -> bool:
    """Return whether this form's readout can test itself, and so tell the accuracy to expect."""
    return isinstance(sums, ClassSums | ClassFactors)


def solve(
    tasks: Sequence[Any],
    weights: Array,
    several_labels: bool = False,
    device: str | None = None,
    earlier: Readout | None = None,
) -> Readout:
    """Solve the sums of one or more tasks, all of one form, whose rows have these weights.

    A readout that was solved from an ``earlier`` state of the same model may save work.
    """
    match sums := pooled(tasks, weights):
        case ClassSums():
            # A class has fewer rows in one task than in all, so factorising each task by itself
            # keeps more of its scatter at the same width.
            by_class = moments_by_class(tasks).values()
            classes = [weighted_scatter([*m.values()], weights[[*m]]) for m in by_class]
            return gaussians.solve(sums.expansion, classes, earlier, lacks_only_weak=False)
        case ClassFactors():
            classes = [stats.scatter for stats in sums.classes.values()]
            return gaussians.solve(Rotation(sums.expansion), classes, earlier, lacks_only_weak=True)
        case TermSums():
            return table.solve_linear(sums, several_labels)
        case WideTableSums():
            return table.solve_curved(sums, several_labels)
        case WideSums() if several_labels:
            return multilabel.solve(multilabel.LabelRegression.of_wide(sums, device))
        case WideSums():
            return wide.solve(sums, device, earlier)
        case TextAndTable():
            by_part, how = zip(*map(parts_of, tasks), strict=True), (several_labels, device)
            known = earlier.text if isinstance(earlier, TextAndTableReadout) else None
            of_table, of_text = (solve(part, weights, *how, known) for part in by_part)
            labels = union(*(task.tally.labels for task in tasks))
            odds = np.zeros(len(labels))
            if several_labels:
                by_task = [sum_by_label(t.tally.counts, t.tally.labels, labels) for t in tasks]
                counts = weights @ by_task
                odds = multilabel.log_odds(counts, weights @ [task.tally.rows for task in tasks])
            return TextAndTableReadout(of_table, of_text, sums.table.dim, odds)
        case PrivateMeans():
            return private.solve(sums)
        case InverseGram():
            return Linear(sums.projection, sums.weights, 0.0, RIDGE_SHARPNESS)
        case RidgeSums():
            trace = sums.gram.diagonal().sum()
            # Until a task has been large enough to choose, a hundredth of a row's squared norm.
            penalty = max(sums.penalty or trace / sums.tally.rows / 100, 1e-14 * trace, 1e-300)
            ridge = sums.gram.cholesky(penalty, np.float64).solve(sums.tally.sums)
            return Linear(sums.projection, ridge, 0.0, RIDGE_SHARPNESS)
        case ClassMeans():
            means = unit_rows(sums.tally.sums)
            gap = float(means.var(axis=0).sum()) / centring_loss(len(means))
            return Linear(unit_rows, means, 0.0, COSINE_SHARPNESS, gap)
    raise TypeError(f"no readout for {type(sums).__name__}")


def pooled(tasks: Sequence[Any], weights: Array) -> Any:
    """Return the weighted sum of tasks that share one Gram. For other forms, the narrowest task."""
    if len(tasks) > 1 and isinstance(tasks[0], WideSums | TermSums):
        return tasks[0].weighted_sum(tasks, weights)
    return min(tasks, key=lambda task: task.detail)


@dataclass(frozen=True, eq=False)
class TextAndTableReadout(Readout):
    """The sum of a text's logits and those of the ``columns`` cells that come before it."""

    table: Readout
    text: Readout
    columns: int
    prior: Array
    """What both parts' logits hold, and must count once."""

    def read(self, x: Matrix, live: Array) -> Scores:
        cells, embedding = np.hsplit(x, [self.columns])
        logits, familiarity, typicality = self.text.read(embedding, live)
        logits = sharpened(logits, self.text.sharpening) if self.text.sharpening else logits
        if len(filled := np.flatnonzero(~np.isnan(cells).all(axis=1))):
            of_table = self.table.read(cells[filled], live).logits - self.prior[live]
            logits[filled] += of_table
            if typicality is not None:  # columns that decide vouch for an odd text, or a blank one
                support = (softmax(of_table) - 1 / len(live)).clip(0) / centring_loss(len(live))
                typicality[filled] = np.maximum(typicality[filled], DISTRUSTED * (1 - support**2))
        return Scores(logits, familiarity, typicality)

    def thresholds(self, live: Array) -> Array:
        return self.text.thresholds(live)

    def estimate(self, log_prior: Array) -> Estimate:
        of_table, of_text = self.table.estimate(log_prior), self.text.estimate(log_prior)
        return of_table._replace(like_chance=of_table.like_chance and of_text.like_chance)

    def lending_its_tuning(self) -> Self | None:
        text = self.text.lending_its_tuning()
        return replace(self, text=text) if text else None

    def without_cache(self) -> Self:
        return replace(self, text=self.text.without_cache())

    def softened(self, lead: float, share: float) -> Readout:
        return replace(self, text=self.text.softened(lead, share))
