"""Trying each form of memory at each budget on a user's own rows."""

import tracemalloc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np

from sumfit.core.arrays import Array, dense, random_words
from sumfit.core.forms import Settings, memories, methods
from sumfit.core.tally import Targets
from sumfit.data.columns import Asked
from sumfit.data.examples import Embedder, Examples
from sumfit.data.labels import label_array, labelled
from sumfit.errors import BudgetError, SumfitError
from sumfit.model.answers import Predictor
from sumfit.model.learning import learn
from sumfit.model.model import Model
from sumfit.model.starting import settled_by


@dataclass(frozen=True)
class Trial:
    memory: str
    budget: int
    accuracy: float
    file_bytes: int
    peak_bytes: int


def split(batches: Iterable[Examples], embed: Embedder) -> tuple[Examples, Examples]:
    """The rows, embedded once: those to learn, and those that are held out."""
    parts = [embed(labelled(batch, ())) for batch in batches]
    x, y = (
        np.concatenate([dense(p.inputs, p.inputs.dtype) for p in parts]),
        [k for p in parts for k in p.labels or []],
    )
    beside = (
        None
        if parts[0].beside is None
        else np.concatenate([p.beside for p in parts if p.beside is not None])
    )
    held, first = held_out(y), parts[0]

    def only(rows: Array) -> Examples:
        labels, own = label_array(y)[rows].tolist(), None if beside is None else beside[rows]
        return Examples(first.kind, x[rows], labels, first.columns, first.encoder, beside=own)

    return only(~held), only(held)


def held_out(y: list[object]) -> Array:
    """A fixed random fifth of each class that has two rows or more."""
    held, keys = np.zeros(len(y), bool), random_words(0, "plan", len(y))
    for rows in Targets.of(y).groups().values():
        held[rows[np.argsort(keys[rows])][: max(len(rows) // 5, len(rows) > 1)]] = True
    if not held.any():
        raise SumfitError("No class has two rows, so none can be held out. Give more rows.")
    return held


def memories_for(train: Examples, asked: Asked) -> list[str]:
    """Those that differ on these rows. For a table, compact memory is the default."""
    model = settled_by(Model(settings=Settings.of(), asked_columns=asked, is_shard=True), train)
    return [name for name in memories() if methods()[name].can_forget or not model.takes_cells]


def trial(
    train: Examples, test: Examples, memory: str, budget: int, asked: Asked
) -> Trial | BudgetError:
    """Learn, save and predict once. The peak is of arrays made meanwhile, not of the input."""
    tracemalloc.start()
    try:
        blank = Model(settings=Settings.of(memory, budget=budget), asked_columns=asked)
        model = learn(blank, [train], as_typed=True).model
        size, predictor = len(model.to_bytes()), Predictor.of(model)
        right = [predictor.answers(piece).best() for piece in test.pieces(1024)]
        accuracy = float((np.concatenate(right) == label_array(test.labels or [])).mean())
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
