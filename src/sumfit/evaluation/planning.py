"""Trying each form of memory at each budget on a user's own rows."""

import tracemalloc
from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np

from sumfit.core.arrays import Array, random_words
from sumfit.core.classes import Targets
from sumfit.errors import BudgetError, SumfitError
from sumfit.evaluation.streams import Rows
from sumfit.learners.answers import Answers
from sumfit.learners.examples import Examples
from sumfit.learners.learning import learn
from sumfit.learners.model import Model, label_array
from sumfit.learners.settings import MEMORIES, Settings
from sumfit.storage.format import encode


@dataclass(frozen=True)
class Trial:
    memory: str
    budget: int
    accuracy: float
    file_bytes: int
    peak_bytes: int


def held_out(y: list[object]) -> Array:
    """A fixed random fifth of each class that has two rows or more."""
    held, keys = np.zeros(len(y), bool), random_words(0, "plan", len(y))
    for rows in Targets.of(y).groups().values():
        held[rows[np.argsort(keys[rows])][: max(len(rows) // 5, len(rows) > 1)]] = True
    if not held.any():
        raise SumfitError("No class has two rows, so none can be held out. Give more rows.")
    return held


def trial(rows: Rows, held: Array, memory: str, budget: int) -> Trial | BudgetError:
    """Learn, save and predict once. The peak is of arrays made meanwhile, not of the input."""
    y = label_array(rows.y)
    train, test = (
        Examples("vector", rows.x[~held], y[~held].tolist()),
        Examples("vector", rows.x[held]),
    )
    tracemalloc.start()
    try:
        model = learn(Model(Settings.of(memory, budget=budget)), [train])
        size = len(encode(model.state()))
        right = [Answers.of(model, piece).best() for piece in test.pieces(1024)]
        accuracy = float((np.concatenate(right) == y[held]).mean())
        return Trial(memory, budget, accuracy, size, tracemalloc.get_traced_memory()[1])
    except BudgetError as error:
        return error
    finally:
        tracemalloc.stop()


def recommended(trials: Sequence[Trial], rows: int) -> Trial:
    """The smallest budget within a standard error of the best. Exact wins a tie, for its laws."""
    best = max(trial.accuracy for trial in trials)
    near = [t for t in trials if t.accuracy >= best - sqrt(best * (1 - best) / rows)]
    return min(near, key=lambda trial: (trial.budget, MEMORIES.index(trial.memory)))
