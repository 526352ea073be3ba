"""How a model is doing, task by task: rows are predicted before they are learned."""

from collections.abc import Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from sumfit.core.arrays import Array, Matrix, scatter_keys, stack_rows
from sumfit.core.movement import moves
from sumfit.core.tally import Label
from sumfit.core.timeline import Timeline
from sumfit.errors import SumfitError
from sumfit.model.answers import Predictor
from sumfit.model.model import Model
from sumfit.model.scorecard import Scorecard

TESTED_ROWS = 1000
"""Of a task's rows in one call. They tell its accuracy to about a point."""

HELD_ROWS = 12 * TESTED_ROWS
"""Of all the tasks of one call. Past this, each holds fewer."""

WORTH_A_SOLVE = 1 / 8
"""A call that adds less than this share to its task is tested only if a readout is at hand."""

TIME_SHARE = 0.12
"""After a call's latest task, earlier ones are tested for this share of the time that it took."""

SMALL_CALL_ROWS, SMALL_CALL_SECONDS = 5000, 10.0
"""Or for this long, in a call of so few rows that it is no bulk import."""

EARLIER_TASKS = 3
"""How many tasks before one show what is familiar."""


class TestRows:
    """An even sample of a task's rows, held only until the call ends."""

    def __init__(self) -> None:
        self.seen, self.keys = 0, np.zeros(0)
        self.x: Matrix = None
        self.labels: list[Label] = []

    def offer(self, x: Matrix, rows: Array, labels: list[Label], most: int) -> None:
        """``labels`` are those of these ``rows`` of ``x``."""
        keys = np.append(self.keys, scatter_keys(self.seen + np.arange(len(rows))))
        kept, held = np.sort(np.argsort(keys)[:most]), len(self.keys)
        old, new = kept[kept < held], kept[kept >= held] - held
        self.x = stack_rows([self.x[old], x[rows[new]]]) if held else x[rows[new]]
        self.labels = [*(self.labels[n] for n in old), *(labels[n] for n in new)]
        self.seen, self.keys = self.seen + len(rows), keys[kept]


def scorecards_after(
    before: Model, after: Timeline, samples: Mapping[Label, TestRows], seconds: float
) -> dict[Label, Scorecard]:
    """The model's scorecards, with those of a call that took this long to give these tasks.

    Each task's rows are put to the model as it was, with the call's earlier tasks added.
    """
    cards, names = dict(before.annex.scorecards), [name for name in after.tasks if name in samples]
    is_bulk = sum(sample.seen for sample in samples.values()) > SMALL_CALL_ROWS
    deadline = perf_counter() + max(TIME_SHARE * seconds, 0 if is_bulk else SMALL_CALL_SECONDS)
    for place in reversed(range(len(names))):
        name, model, start = names[place], before, perf_counter()
        if place:
            timeline = before.learned.with_tasks({n: after.tasks[n] for n in names[:place]})
            model = replace(before, timeline=timeline, solved=None)
        is_small = samples[name].seen < WORTH_A_SOLVE * before.tasks.get(name, 0)
        if model.classes and (model.has_readout or not is_small):
            cards[name] = cards.get(name, Scorecard()).plus(_tested(model, samples[name]))
        if 2 * perf_counter() - start > deadline:  # the next would take as long
            break
    return cards


def beats_chance(model: Model) -> bool:
    """Whether the latest rows tested did clearly better than always giving the commonest class."""
    cards = list(model.annex.scorecards.values())
    commonest = model.class_counts.max(initial=0) / max(model.rows, 1)
    return bool(cards) and cards[-1].right > commonest * cards[-1].rows + 2 * cards[-1].rows ** 0.5


def history(model: Model) -> list[dict[str, Any]]:
    """For each task, oldest first, and ready for JSON. A figure that is not known is None."""
    model.check_can_learn("show a history")
    if not model.summary.keeps_tasks:
        raise SumfitError(
            "This model's form cannot keep tasks apart, so it has no history. Use exact or wide "
            "memory, and give each call a task."
        )
    found, weights, earlier = [], model.weights, list[Scorecard]()
    moved = moves(model.learned) if len(model.tasks) > 1 else iter([[]])
    for place, (name, rows) in enumerate(model.tasks.items()):
        card = model.annex.scorecards.get(name)
        found.append(
            {
                "task": name,
                "rows": rows,
                "weight": float(weights.of_a_row[place]) if weights else 1.0,
                "tested": card.rows if card else 0,
                "accuracy": card and card.right / card.rows,
                "confidence": card and card.confidence / 1000 / card.rows,
                "unfamiliar": card and card.unfamiliar_share(earlier[-EARLIER_TASKS:]),
                "new_labels": card and card.new / card.rows,
                "moved": [m._asdict() for m in next(moved) if m.label not in model.retired],
            }
        )
        earlier += [card] if card else []
    return found


def _tested(model: Model, sample: TestRows) -> Scorecard:
    answers, known = Predictor.of(model).answer_vectors(sample.x), set(model.classes)
    pairs = zip(sample.labels, answers.best().tolist(), strict=True)
    sets = [(set(a), set(b)) if model.multilabel else ({a}, {b}) for a, b in pairs]
    right, new = np.array([(truth == given, not truth <= known) for truth, given in sets]).T
    return Scorecard.of(right, answers.confidence(), new, answers.familiarity)
