"""How well a model labels rows whose labels are known."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.ledger import Ledger
from sumfit.core.tally import Label, Targets
from sumfit.inputs.examples import Examples, pieces_of
from sumfit.inputs.labels import labelled
from sumfit.model.answers import PREDICT_ROWS, Predictor
from sumfit.model.model import Model
from sumfit.pareto.pareto_model import ParetoModel
from sumfit.pareto.tasks import TaskRows, targets_of

BINS = 15


def evaluate(model: Model, parts: Iterable[Examples]) -> dict[str, Any]:
    """Rows of a class that the model lacks count as wrong, and are reported.

    The baseline always answers the class that the model has most rows of. With several labels
    to a row, an answer is accurate only if they are all right.
    """
    actual, said, right = Counter[Label](), Counter[Label](), Counter[Label]()
    confused: Counter[tuple[Label, Label]] = Counter()
    bins = np.zeros((3, BINS))  # rows, their confidence, and how many were right
    predictor, ledger = Predictor.of(model), Ledger(bound=model.ledger.bound)
    commonest, guessed = model.classes[model.class_counts.argmax()], 0
    for part in pieces_of(parts, PREDICT_ROWS):
        x, hits = model.embed(part), []
        answers = predictor.answer_vectors(x, part.where)
        truths = labelled(part, model.labels, model.multilabel).labels or []
        ledger = ledger.plus(Ledger.of(model.learned.prepare(x)[1], Targets.of(truths)))
        guessed += truths.count((commonest,) if model.multilabel else commonest)
        for pair in zip(truths, answers.best().tolist(), strict=True):
            truth, guess = (set(labels) if model.multilabel else {labels} for labels in pair)
            actual.update(truth)
            said.update(guess)
            right.update(truth & guess)
            confused.update((a, b) for a in truth - guess for b in guess - truth)
            hits.append(truth == guess)
        confidence = answers.probabilities().max(axis=1)
        where = np.minimum(confidence * BINS, BINS - 1).astype(int)
        bins += [np.bincount(where, weights, BINS) for weights in (None, confidence, hits)]
    classes = {
        label: {
            "rows": actual[label],
            "precision": right[label] / max(said[label], 1),
            "recall": right[label] / actual[label],
            "f1": 2 * right[label] / (actual[label] + said[label]),
        }
        for label in sorted(actual)
    }
    rows, worst = bins[0].sum(), sorted(confused, key=lambda pair: (-confused[pair], pair))[:10]
    return {
        "accuracy": bins[2].sum() / rows,
        "baseline": {"label": commonest, "accuracy": guessed / rows},
        "learned_share": model.ledger.repeated_share(ledger),
        "micro_f1": 2 * right.total() / max(actual.total() + said.total(), 1),
        "macro_f1": sum(figures["f1"] for figures in classes.values()) / max(len(classes), 1),
        "calibration_error": None if model.multilabel else np.abs(bins[1] - bins[2]).sum() / rows,
        "rows": int(rows),
        "unknown_labels": sorted(set(actual) - set(model.classes)),
        "classes": classes,
        "confused": [{"label": a, "predicted": b, "rows": confused[a, b]} for a, b in worst],
        "reliability": [
            {"rows": int(count), "confidence": total / count, "accuracy": hits / count}
            for count, total, hits in ([] if model.multilabel else bins.T.tolist())
            if count
        ],
    }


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
