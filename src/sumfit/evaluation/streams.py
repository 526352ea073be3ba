"""Learning a sequence of tasks with several methods, and measuring what each forgets."""

import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np
from sklearn.base import clone

from sumfit.backbones.encoder import BackboneSpec
from sumfit.core.arrays import Array, dense
from sumfit.errors import SumfitError, listed, quoted
from sumfit.evaluation.references import JointLogistic, SequentialSGD
from sumfit.evaluation.results import Run, StreamResult
from sumfit.evaluation.tasks import Tasks
from sumfit.learners.embedding import Embedder
from sumfit.learners.estimator import StreamEstimator
from sumfit.learners.examples import Examples
from sumfit.learners.inputs import examples_of, labels_of
from sumfit.learners.learning import labelled
from sumfit.learners.loading import estimator_for
from sumfit.learners.model import label_array
from sumfit.learners.settings import METHODS, Settings, whole_number
from sumfit.storage.format import encode

REFERENCES = {"sgd": SequentialSGD, "joint": JointLogistic}
DEFAULT_METHODS = ("exact", "sgd", "joint")

Maker = Callable[[int], Any]


@dataclass(frozen=True, eq=False)
class Rows:
    """Embedded and labelled rows, held in memory."""

    x: Array
    y: list[Any]
    tasks: list[Any] | None


def stream(
    X_train: Any,
    y_train: Any,
    X_test: Any,
    y_test: Any,
    methods: Sequence[str] | Mapping[str, Any] = DEFAULT_METHODS,
    *,
    tasks: int | None = None,
    base: int | None = None,
    increment: int | None = None,
    task_train: Any = None,
    task_test: Any = None,
    seeds: int = 3,
    backbone: BackboneSpec | None = None,
    device: str | None = None,
) -> StreamResult:
    """Learn task by task with each method, testing on all tasks so far after each.

    ``methods`` lists names such as ``"exact"``, ``"ranpac:width=2000"``, ``"sgd"`` and ``"joint"``,
    or maps titles to such names or to estimators whose ``partial_fit`` takes new classes. Classes
    are cut into ``tasks`` tasks, or steps of ``increment``, after a first task of ``base``. Or
    ``task_train`` and ``task_test`` name each row's task. Inputs are embedded once.
    """
    makers = makers_of(methods)
    reads = "any" if callable(backbone) else None
    parts = [
        [
            replace(
                examples_of(X, reads), labels=labels_of(y), tasks=t if t is None else labels_of(t)
            )
        ]
        for X, y, t in [(X_train, y_train, task_train), (X_test, y_test, task_test)]
    ]
    train, test = embed_splits(*parts, backbone=backbone, device=device)
    return compare(train, test, makers, task_orders(train, test, seeds, tasks, base, increment))


def makers_of(methods: Sequence[str] | Mapping[str, Any]) -> dict[str, Maker]:
    """For each title, a function from a seed to a new learner."""
    if not isinstance(methods, Mapping):
        methods = {name: name for name in ([methods] if isinstance(methods, str) else methods)}
    if not methods or not all(isinstance(title, str) for title in methods):
        raise SumfitError("Give the methods as a list of names, or a dict of titles to estimators.")
    return {title: _maker(method) for title, method in methods.items()}


def embed_splits(
    *splits: Iterable[Examples], backbone: BackboneSpec | None, device: str | None
) -> list[Rows]:
    """Each split's rows, through one encoder and with one type of label."""
    embed, embedded = Embedder(backbone, device), []
    known: tuple[Any, ...] = ()
    for parts in splits:
        done = []
        for part in filter(len, parts):
            done.append(embed(labelled(part, known)))
            known = known or tuple((done[-1].labels or [])[:1])
        if not done:
            raise SumfitError("The training or test data has no rows. Give some.")
        xs = [dense(part.inputs, np.result_type(part.inputs.dtype, np.float32)) for part in done]
        y = [label for part in done for label in part.labels or []]
        named = [task for part in done for task in part.tasks or []]
        embedded.append(Rows(np.concatenate(xs), y, named or None))
    return embedded


def task_orders(
    train: Rows, test: Rows, seeds: int, count: int | None, base: int | None, increment: int | None
) -> list[Tasks]:
    """The sequence of tasks for each seed."""
    seeds = whole_number("number of seeds", seeds, 1, 1000)
    if train.tasks is None and test.tasks is None:
        return [Tasks.by_class(train.y, test.y, n, count, base, increment) for n in range(seeds)]
    if (count, base, increment) != (None, None, None):
        raise SumfitError("The rows name their tasks, so leave out the count, base and increment.")
    if any(len(rows.tasks or []) != len(rows.y) for rows in (train, test)):
        raise SumfitError("Give a task for every training row and every test row.")
    return [Tasks.by_name(train.tasks or [], test.tasks or [])] * seeds


def compare(
    train: Rows,
    test: Rows,
    makers: Mapping[str, Maker],
    orders: Sequence[Tasks],
    advance: Callable[[int], None] = lambda steps: None,
) -> StreamResult:
    runs = {
        title: [_run(make(seed), train, test, tasks, advance) for seed, tasks in enumerate(orders)]
        for title, make in makers.items()
    }
    return StreamResult(runs, [tasks.members for tasks in orders])


def _run(
    learner: Any, train: Rows, test: Rows, tasks: Tasks, advance: Callable[[int], None]
) -> Run:
    count, seconds = len(tasks.members), 0.0
    y, truth = label_array(train.y), label_array(test.y)
    right = np.full((count, count), np.nan)
    for task in range(count):
        rows, seen = tasks.train == task, tasks.test <= task
        start = perf_counter()
        learner.partial_fit(train.x[rows], y[rows])
        learner.predict(test.x[:1])  # a lazy solve is part of learning
        seconds += perf_counter() - start
        right[task, : task + 1] = np.bincount(
            tasks.test[seen], learner.predict(test.x[seen]) == truth[seen]
        )
        advance(1)
    sizes = np.bincount(tasks.test)
    return Run(right / sizes, sizes, _state_bytes(learner), seconds)


def _state_bytes(learner: Any) -> int:
    if isinstance(learner, StreamEstimator):
        return len(encode(learner.model_.state()))
    return getattr(learner, "nbytes", None) or len(pickle.dumps(learner))


def _maker(method: Any) -> Maker:
    if not isinstance(method, str):
        names = {"seed", "random_state"} & method.get_params().keys()
        return lambda seed: clone(method).set_params(**dict.fromkeys(names, seed))
    if method in REFERENCES:
        return REFERENCES[method]
    name, *pairs = method.split(":")
    given = dict(pair.partition("=")[::2] for pair in pairs)
    try:
        readers: dict[str, Any] = {"budget": str, "width": int, "gamma": float}
        values = {key: readers[key](value) for key, value in given.items()}
    except (KeyError, ValueError):
        name = ""
    if name not in METHODS:
        raise SumfitError(
            f"There is no method {quoted(method)}. Use one of {listed([*METHODS, *REFERENCES])}, "
            "with any settings after a colon, as in exact:budget=1MiB or ranpac:width=2000."
        )
    settings = Settings.of(name, **values)
    return lambda seed: estimator_for(replace(settings, seed=seed))
