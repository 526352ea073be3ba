"""Trying each form of memory at each budget on a user's own rows."""

import tracemalloc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from math import sqrt

import numpy as np

from sumfit.data import Embedder, Examples
from sumfit.data.columns import Asked
from sumfit.data.labels import label_array
from sumfit.display import note, tracked
from sumfit.errors import BudgetError, SumfitError
from sumfit.evaluation import joined_splits
from sumfit.linalg import random_words
from sumfit.model.answers import Predictor
from sumfit.model.model import Model
from sumfit.operations.learning import learn
from sumfit.operations.starting import settled_by
from sumfit.sums import Settings, memories, methods
from sumfit.sums.base import Targets


@dataclass(frozen=True)
class Trial:
    """How one memory did at one budget. The peak is of the arrays that it made, not its input."""

    memory: str
    budget: int
    accuracy: float
    file_bytes: int
    peak_bytes: int


def hold_out(batches: Iterable[Examples], embed: Embedder) -> tuple[Examples, Examples]:
    """Embed the rows. Return those to learn, and a fixed random fifth of each class to test on."""
    (rows,) = joined_splits([batches], embed)
    held = np.zeros(len(rows), bool)
    keys = random_words(0, "plan", len(rows))
    for members in Targets.of(rows.labels or []).groups().values():
        if len(members) > 1:
            held[members[np.argsort(keys[members])][: max(len(members) // 5, 1)]] = True
    if not held.any():
        raise SumfitError("No class has two rows, so none can be held out. Give more rows.")
    return rows.take(np.flatnonzero(~held)), rows.take(np.flatnonzero(held))


def try_budgets(train: Examples, test: Examples, budgets: list[int], asked: Asked) -> list[Trial]:
    """Return a trial of each memory at each budget. One that is too small gets only a remark."""
    blank = Model(settings=Settings.of(), asked_columns=asked, is_shard=True)
    is_table = settled_by(blank, train).takes_cells  # for which compact memory is the default
    names = [name for name in memories() if methods()[name].form.can_forget or not is_table]
    pairs = list(product(names, budgets))
    trials = []
    for memory, budget in tracked(pairs, "Trying", len(pairs), lambda _: 1):
        try:
            trials.append(_trial(train, test, memory, budget, asked))
        except BudgetError as error:
            note(f"{memory}: {error}")
    if not trials:
        raise SumfitError("No budget is large enough. Give a larger --budget.")
    return trials


def _trial(train: Examples, test: Examples, memory: str, budget: int, asked: Asked) -> Trial:
    """Learn, save and predict once, and return the figures."""
    tracemalloc.start()
    try:
        blank = Model(settings=Settings.of(memory, budget=budget), asked_columns=asked)
        model = learn(blank, [train], as_typed=True).model
        size = len(model.to_bytes())
        predictor = Predictor.of(model)
        answers = [predictor.answers(piece).best() for piece in test.pieces(1024)]
        accuracy = float((np.concatenate(answers) == label_array(test.labels or [])).mean())
        return Trial(memory, budget, accuracy, size, tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


def recommended(trials: Sequence[Trial], test_rows: int) -> Trial:
    """Return the smallest budget within a standard error of the best. The default wins a tie."""
    best = max(trial.accuracy for trial in trials)
    near = [t for t in trials if t.accuracy >= best - sqrt(best * (1 - best) / test_rows)]
    return min(near, key=lambda trial: (trial.budget, memories().index(trial.memory)))
