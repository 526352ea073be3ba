"""How well a model labels rows whose labels are known."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from sumfit.core.classes import Label
from sumfit.learners.answers import Answers
from sumfit.learners.examples import Examples
from sumfit.learners.learning import labelled
from sumfit.learners.model import Model


def evaluate(model: Model, parts: Iterable[Examples]) -> dict[str, Any]:
    """Rows of a class that the model lacks count as wrong, and are reported."""
    pairs: Counter[tuple[Label, Label]] = Counter()
    for part in parts:
        truth = labelled(part, model.labels).labels or []
        pairs.update(zip(truth, Answers.of(model, part).best().tolist(), strict=True))
    actual, said = Counter[Label](), Counter[Label]()
    for (label, guess), count in pairs.items():
        actual[label] += count
        said[guess] += count
    classes = {
        label: {
            "rows": actual[label],
            "precision": pairs[label, label] / max(said[label], 1),
            "recall": pairs[label, label] / actual[label],
            "f1": 2 * pairs[label, label] / (actual[label] + said[label]),
        }
        for label in sorted(actual)
    }
    confused = sorted((-count, pair) for pair, count in pairs.items() if pair[0] != pair[1])
    return {
        "accuracy": sum(pairs[label, label] for label in actual) / actual.total(),
        "macro_f1": sum(figures["f1"] for figures in classes.values()) / len(classes),
        "rows": actual.total(),
        "unknown_labels": sorted(set(actual) - set(model.labels)),
        "classes": classes,
        "confused": [
            {"label": label, "predicted": guess, "rows": -count}
            for count, (label, guess) in confused[:10]
        ],
    }
