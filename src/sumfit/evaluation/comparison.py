"""Learning a sequence of tasks with several methods, and measuring what each forgets.

With T tasks, ``A[i, j]`` is the accuracy on task j after learning task i, of shape (T, T), and
``n[j]`` is the number of task j's test rows. Then::

    curve[i]   = sum(n[j] A[i, j] for j <= i) / sum(n[j] for j <= i)
    forgetting = mean(max(A[i, j] for j <= i < last) - A[last, j] for j < last)
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.budget import format_size
from sumfit.data.arguments import examples_of
from sumfit.data.examples import Examples, Reading
from sumfit.data.labels import label_array, labels_of
from sumfit.display import progress_bar, table
from sumfit.encoders.encoder import BackboneSpec
from sumfit.encoders.kinds import ANY
from sumfit.evaluation.learners import DEFAULT_METHODS, Factory, factories_for, state_bytes
from sumfit.evaluation.splits import Splits, TaskOrder, task_orders
from sumfit.storage.places import PathLike

SHARES = ("final_accuracy", "average_incremental_accuracy", "forgetting")
FIGURES = (*SHARES, "state_bytes", "seconds")


@dataclass(frozen=True, eq=False)
class Run:
    """One method's figures for one seed. ``matrix`` is A, and is NaN above its diagonal."""

    matrix: Array
    test_rows: Array
    state_bytes: int
    seconds: float

    @property
    def curve(self) -> Array:
        """Return, after each task, the accuracy on the test rows of all tasks so far."""
        return np.nansum(self.matrix * self.test_rows, axis=1) / np.cumsum(self.test_rows)

    @property
    def final_accuracy(self) -> float:
        """Return the accuracy on all the test rows after the last task."""
        return float(self.curve[-1])

    @property
    def average_incremental_accuracy(self) -> float:
        """Return the mean, over the tasks, of the accuracy on all tasks so far."""
        return float(self.curve.mean())

    @property
    def forgetting(self) -> float:
        """Return a task's best earlier accuracy less its last, averaged over the earlier tasks."""
        if len(self.matrix) == 1:
            return 0.0
        return float((np.nanmax(self.matrix[:-1, :-1], axis=0) - self.matrix[-1, :-1]).mean())

    def to_dict(self) -> dict[str, Any]:
        """Return the figures, the accuracy matrix and the curve, ready for JSON."""
        rows = [row[: task + 1].tolist() for task, row in enumerate(self.matrix)]
        figures = {name: getattr(self, name) for name in FIGURES}
        return figures | {"accuracy_matrix": rows, "curve": self.curve.tolist()}


@dataclass(frozen=True, eq=False)
class StreamResult:
    """What a study found: each method's run for each seed, and what each seed's tasks held."""

    runs: dict[str, list[Run]]
    tasks: list[list[list[Any]]]
    adaptations: list[dict[str, Any]]
    """If the encoder was adapted, what ``sumfit.adapt`` reported for each first task."""

    def to_dict(self) -> dict[str, Any]:
        """Return each method's means over seeds, their deviations as ``std``, and its ``runs``."""
        methods = {}
        for title, runs in self.runs.items():
            values = {name: [getattr(run, name) for run in runs] for name in FIGURES}
            methods[title] = {
                **{name: float(np.mean(each)) for name, each in values.items()},
                "std": {name: float(np.std(each)) for name, each in values.items()},
                "runs": [run.to_dict() for run in runs],
            }
        return {"methods": methods, "tasks": self.tasks, "adaptations": self.adaptations}

    def matrix(self, method: str) -> Array:
        """Return the method's accuracy matrix, averaged over seeds."""
        return np.mean([run.matrix for run in self.runs[method]], axis=0)

    def table(self) -> str:
        """Return the figures as a table of text, with a line for each method."""
        rows = [
            [
                title,
                *(f"{100 * means[n]:.1f} ± {100 * means['std'][n]:.1f}" for n in SHARES),
                format_size(means["state_bytes"]),
                f"{means['seconds']:.2f} s",
            ]
            for title, means in self.to_dict()["methods"].items()
        ]
        header = ["method", "final %", "average %", "forgetting", "state", "time"]
        return "\n".join(table(header, rows))

    def plot(self, path: PathLike) -> None:
        """Draw the accuracy curves and matrices to an image file."""
        from sumfit.evaluation.plots import stream_plot

        curves = {title: [run.curve for run in runs] for title, runs in self.runs.items()}
        stream_plot(curves, self.matrix, path)

    def __str__(self) -> str:
        return self.table()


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
    class_order: Sequence[Any] | int | None = None,
    adapt: bool = False,
    backbone: BackboneSpec | None = None,
    device: str | None = None,
) -> StreamResult:
    """Learn task by task with each method, testing on all tasks so far after each.

    Args:
        X_train, y_train, X_test, y_test: Labelled inputs of any kind. They are embedded once.
        methods: Names such as ``"exact"``, ``"ranpac:width=2000"``, ``"sgd"`` and ``"joint"``. Or
            titles mapped to such names, or to estimators whose ``partial_fit`` takes new classes.
        tasks: Cut the classes into this many tasks, by default 10.
        base: Put this many classes in the first task.
        increment: In place of ``tasks``, put this many in each later one.
        task_train, task_test: In place of those three, each row's task.
        seeds: How many runs, each with its own class order and random features.
        class_order: One order for all the runs, as papers state it: the classes, or their numbers
            from 0, or the seed with which NumPy's legacy generator shuffles them, such as 1993.
        adapt: Adapt the encoder on each run's first task, as ``sumfit.adapt`` does, and then
            freeze it for all the methods.
        backbone, device: As in ``Classifier``.

    Returns:
        The figures of every run, with ``table()``, ``plot(path)`` and ``to_dict()``.
    """
    factories = factories_for(methods)
    reading = Reading(ANY if callable(backbone) else None)

    def batch(X: Any, y: Any, task_names: Any) -> Examples:
        rows = replace(examples_of(X, reading), labels=labels_of(y))
        return replace(rows, tasks=None if task_names is None else labels_of(task_names))

    batches = [[batch(X_train, y_train, task_train)], [batch(X_test, y_test, task_test)]]
    splits = Splits(batches, backbone, device, adapt)
    orders = task_orders(splits, seeds, class_order, tasks, base, increment)
    return compare(splits, factories, orders)


def compare(
    splits: Splits, factories: Mapping[str, Factory], orders: Sequence[TaskOrder]
) -> StreamResult:
    """Run a new learner of each method through each seed's tasks, and return all the figures."""
    runs: dict[str, list[Run]] = {title: [] for title in factories}
    for seed, order in enumerate(orders):
        splits.begin_run(np.flatnonzero(order.train == 0))
        steps = len(factories) * len(order.members)
        with progress_bar(steps, f"Run {seed + 1} of {len(orders)}") as advance:
            for title, new_learner in factories.items():
                runs[title].append(_run(new_learner(seed), splits, order, advance))
    return StreamResult(runs, [order.members for order in orders], splits.adaptations)


def _run(learner: Any, splits: Splits, order: TaskOrder, advance: Callable[[int], None]) -> Run:
    """Teach a learner each task in turn, testing it on all the tasks so far after each."""
    x_train, x_test = splits.embeddings
    y_train, y_test = label_array(splits.train.labels or []), label_array(splits.test.labels or [])
    count = len(order.members)
    right = np.full((count, count), np.nan)
    seconds = 0.0
    for task in range(count):
        rows, seen = order.train == task, order.test <= task
        start = perf_counter()
        learner.partial_fit(x_train[rows], y_train[rows])
        learner.predict(x_test[:1])  # a lazy solve is part of learning
        seconds += perf_counter() - start
        is_right = learner.predict(x_test[seen]) == y_test[seen]
        right[task, : task + 1] = np.bincount(order.test[seen], is_right)
        advance(1)
    sizes = np.bincount(order.test)
    return Run(right / sizes, sizes, state_bytes(learner), seconds)
