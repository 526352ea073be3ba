"""A solved Pareto model, which answers inputs, and the reports on one that front ends share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np

from sumfit.data.examples import Examples, Reading
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import Kind
from sumfit.errors import SumfitError
from sumfit.linalg import Array, softmax
from sumfit.pareto import preferences
from sumfit.pareto.batches import TaskRows, by_task, check_weights, targets_of
from sumfit.pareto.model import ParetoModel
from sumfit.pareto.quadratic import Fit
from sumfit.sums.base import Label

PREDICT_ROWS = 4096


@dataclass(frozen=True, eq=False)
class ParetoPredictor:
    """A model's fit without its tasks, so that it is small enough to cache."""

    model: ParetoModel
    fit: Fit
    usual_values: Array

    @classmethod
    def of(cls, model: ParetoModel) -> Self:
        return cls(replace(model, tasks={}, keys=()), model.fit, model.usual_values())

    @property
    def classes(self) -> tuple[Label, ...]:
        """The labels, of which a regression has none."""
        return self.model.space.classes

    @property
    def encoder(self) -> Encoder | None:
        return self.model.encoder

    @property
    def device(self) -> str | None:
        return self.model.device

    @property
    def reads(self) -> Kind | None:
        return self.model.reads

    @property
    def reading(self) -> Reading:
        return self.model.reading

    def scores(self, examples: Examples) -> Array:
        """Return the fit's scores, of shape (rows, outputs)."""
        pieces = examples.pieces(PREDICT_ROWS)
        parts = [self.fit(self.model.features(piece, self.usual_values)) for piece in pieces]
        return np.concatenate([np.zeros((0, self.model.space.outputs)), *parts])

    def logits(self, examples: Examples) -> Array:
        """Return a logit for each row and class. Raise for a regression."""
        if not self.classes:
            raise SumfitError("A regression has no classes. Use predict.")
        return _for_each_class(self.scores(examples))

    def records(self, examples: Examples, top: int = 1) -> list[dict[str, Any]]:
        """Return, for JSON, each input's ``value``, or its ``label`` and the ``top`` ones."""
        if not self.classes:
            rows = self.scores(examples).tolist()
            return [{"value": row[0] if len(row) == 1 else row} for row in rows]
        records = []
        for chances in softmax(self.logits(examples)):
            order = np.argsort(-chances, kind="stable")[:top]
            best = [{"label": self.classes[n], "confidence": float(chances[n])} for n in order]
            records.append(best[0] | {"top": best})
        return records


def _for_each_class(columns: Array) -> Array:
    """Return scores with a column for each class. Two classes share one score, the second's."""
    return np.hstack([np.zeros_like(columns), columns]) if columns.shape[1] == 1 else columns


def outline(model: ParetoModel) -> dict[str, Any]:
    """Return, for JSON, the rows, and each task's rows and preference. That takes no solve."""
    rows = {name: task.rows for name, task in model.tasks.items()}
    return {"rows": model.rows, "tasks": rows, "preferences": model.preferences() if rows else {}}


def task_facts(model: ParetoModel) -> dict[str, Any]:
    """Return the outline with each task's loss and forgetting, and whether those are bounds."""
    point = preferences.current(model) if model.tasks else {}
    return outline(model) | point | {"bounds": not model.settings.exact}


def info(model: ParetoModel) -> dict[str, Any]:
    """Return, for JSON, each task's ``rows`` and figures, the columns, the fit and the settings."""
    facts = task_facts(model) | {"columns": model.columns, "classes": model.space.classes}
    facts["rows"] = facts.pop("tasks")
    if model.tasks:
        facts |= {"coef": model.fit.slopes.T.tolist(), "intercept": model.fit.intercept.tolist()}
        facts["penalised"] = any(terms for _, terms in model.problem.penalties)
    return facts | model.settings.record()


def evaluate(model: ParetoModel, batches: Sequence[Examples], suspects: int = 0) -> dict[str, Any]:
    """Return how well the model fits rows with known answers, all together."""
    if suspects:
        raise SumfitError("A Pareto model cannot list suspects. Leave them out.")
    found = evaluate_tasks(model, chain(*map(by_task, batches)))
    return {name: figure for name, figure in found.items() if name != "tasks"}


def evaluate_tasks(model: ParetoModel, batches: Iterable[TaskRows]) -> dict[str, Any]:
    """Return how well the model fits rows with known answers: all together, and by task."""
    parts: dict[Label | None, list[tuple[Array, Array, Array]]] = {}
    predictor = ParetoPredictor.of(model)
    for task, examples, weights in batches:
        check_weights(weights, examples)
        truths = targets_of(model.space, examples)
        parts.setdefault(task, []).append((truths, predictor.scores(examples), weights))
    figures = {task: _measure(model, scored) for task, scored in parts.items()}
    return _measure(model, chain(*parts.values())) | {"tasks": figures}


def _measure(model: ParetoModel, parts: Iterable[tuple[Array, Array, Array]]) -> dict[str, Any]:
    """Return the weighted accuracy or errors over batches of targets, scores and weights."""
    truths, scores, weights = map(np.concatenate, zip(*parts, strict=True))
    mean = partial(np.average, axis=0, weights=weights)
    if model.settings.classifies:
        if truths.shape[1] == 1:  # two classes share one score
            truths, scores = np.hstack([1 - truths, truths]), _for_each_class(scores)
        accuracy = float(mean(truths.argmax(axis=1) == scores.argmax(axis=1)))
        return {"rows": len(weights), "accuracy": accuracy, "baseline": float(mean(truths).max())}
    error, spread = mean(np.square(truths - scores)), mean(np.square(truths - mean(truths)))
    return {
        "rows": len(weights),
        "r2": float(np.mean(1 - error / spread)) if spread.all() else None,
        "rmse": float(error.mean() ** 0.5),
        "mae": float(mean(abs(truths - scores)).mean()),
    }
