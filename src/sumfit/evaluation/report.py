"""How well a model labels rows whose labels are known."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from sumfit.core.tally import Label
from sumfit.inputs.examples import Examples
from sumfit.inputs.labels import labelled
from sumfit.model.answers import Predictor
from sumfit.model.model import Model

BINS = 15


def evaluate(model: Model, parts: Iterable[Examples]) -> dict[str, Any]:
    """Rows of a class that the model lacks count as wrong, and are reported.

    With several labels to a row, it is accurate only if they are all right.
    """
    actual, said, right = Counter[Label](), Counter[Label](), Counter[Label]()
    confused: Counter[tuple[Label, Label]] = Counter()
    bins = np.zeros((3, BINS))  # rows, their confidence, and how many were right
    predictor = Predictor.of(model)
    for part in parts:
        answers, hits = predictor.answers(part), []
        truths = labelled(part, model.labels, model.multilabel).labels or []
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
