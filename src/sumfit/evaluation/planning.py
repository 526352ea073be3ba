"""Trying each form of memory at each budget on a user's own rows."""

import tracemalloc
from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np

from sumfit.core.arrays import Array, random_words
from sumfit.core.forms import Settings, memories
from sumfit.core.tally import Targets
from sumfit.errors import BudgetError, SumfitError
from sumfit.evaluation.comparison import Rows
from sumfit.inputs.examples import Examples
from sumfit.inputs.kinds import VECTOR
from sumfit.inputs.labels import label_array
from sumfit.model.answers import Predictor
from sumfit.model.learning import learn
from sumfit.model.model import Model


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
    train, test = Examples(VECTOR, rows.x[~held], y[~held].tolist()), Examples(VECTOR, rows.x[held])
    tracemalloc.start()
    try:
        model = learn(
            Model(settings=Settings.of(memory, budget=budget)), [train], as_typed=True
        ).model
        size, predictor = len(model.to_bytes()), Predictor.of(model)
        right = [predictor.answers(piece).best() for piece in test.pieces(1024)]
        accuracy = float((np.concatenate(right) == y[held]).mean())
        return Trial(memory, budget, accuracy, size, tracemalloc.get_traced_memory()[1])
    except BudgetError as error:
        return error
    finally:
        tracemalloc.stop()


def recommended(trials: Sequence[Trial], rows: int) -> Trial:
    """The smallest budget within a standard error of the best. The default wins a tie."""
    best = max(trial.accuracy for trial in trials)
    near = [t for t in trials if t.accuracy >= best - sqrt(best * (1 - best) / rows)]
    return min(near, key=lambda trial: (trial.budget, memories().index(trial.memory)))
