"""How well a Pareto model fits rows whose answers are known."""

from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.tally import Label
from sumfit.pareto.model import ParetoModel
from sumfit.pareto.tasks import TaskRows, targets_of


def evaluate_tasks(model: ParetoModel, batches: Iterable[TaskRows]) -> dict[str, Any]:
    """Weighted figures for all the rows, and for those of each task."""
    parts: dict[Label, list[tuple[Array, Array, Array]]] = {}
    for task, examples, weights in batches:
        truths = targets_of(model, examples)
        parts.setdefault(task, []).append((truths, model.scores(examples), weights))

    def figures(own: list[tuple[Array, Array, Array]]) -> dict[str, Any]:
        truths, scores, weights = map(np.concatenate, zip(*own, strict=True))
        mean = partial(np.average, axis=0, weights=weights)
        if model.settings.classifies:
            if truths.shape[1] == 1:  # two classes share one score
                truths, scores = np.hstack([1 - truths, truths]), np.hstack([0 * scores, scores])
            right = truths.argmax(axis=1) == scores.argmax(axis=1)
            return {
                "rows": len(weights),
                "accuracy": float(mean(right)),
                "baseline": float(mean(truths).max()),
            }
        error, spread = mean(np.square(truths - scores)), mean(np.square(truths - mean(truths)))
        r2 = float(np.mean(1 - error / spread)) if spread.all() else None
        return {
            "rows": len(weights),
            "r2": r2,
            "rmse": float(error.mean() ** 0.5),
            "mae": float(mean(abs(truths - scores)).mean()),
        }

    return figures([*chain(*parts.values())]) | {
        "tasks": {task: figures(own) for task, own in parts.items()}
    }
