"""Learning a sequence of tasks with several methods, and measuring what each forgets.

With T tasks, ``A[i, j]`` is the accuracy on task j after learning task i, of shape (T, T), and
``n[j]`` is the number of task j's test rows. Then::

    curve[i]   = sum(n[j] A[i, j] for j <= i) / sum(n[j] for j <= i)
    forgetting = mean(max(A[i, j] for j <= i < last) - A[last, j] for j < last)

Two references stand beside the methods. Both are a softmax layer, ``p = softmax([z, 1] W)``, on
``z = (x - origin) / divisor``. With n rows of d numbers in k classes, x and z are (n, d), W is
(d + 1, k) and p is (n, k). A step of SGD on b rows is ``W -= RATE / b * [z, 1]' (p - onehot(y))``.
"""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from time import perf_counter
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

from sumfit import sums
from sumfit.data.arguments import examples_of
from sumfit.data.columns import are_embeddings
from sumfit.data.examples import Examples, Reading
from sumfit.data.labels import label_array, labels_of
from sumfit.display import progress_bar, table
from sumfit.encoders.encoder import BackboneSpec
from sumfit.encoders.kinds import ANY
from sumfit.errors import SumfitError, format_size, listed, quoted
from sumfit.estimators.classifiers import IncrementalClassifier, classifier_for
from sumfit.evaluation.splits import Splits, TaskOrder, task_orders
from sumfit.linalg import Array, softmax
from sumfit.storage.places import PathLike

SHARES = ("final_accuracy", "average_incremental_accuracy", "forgetting")
FIGURES = (*SHARES, "state_bytes", "seconds")
DEFAULT_METHODS = ("exact", "sgd", "joint")

Factory = Callable[[int], Any]
"""A function from a seed to a new learner, which has ``partial_fit`` and ``predict``."""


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
        """Return the earlier tasks' mean fall from their best accuracy, or 0 if there are none."""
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


def factories_for(methods: Sequence[str] | Mapping[str, Any]) -> dict[str, Factory]:
    """Return a factory for each title, from methods' names or from titles mapped to methods."""
    if not isinstance(methods, Mapping):
        methods = {name: name for name in ([methods] if isinstance(methods, str) else methods)}
    if not methods or not all(isinstance(title, str) for title in methods):
        raise SumfitError("Give the methods as a list of names, or a dict of titles to estimators.")
    return {title: _factory(method) for title, method in methods.items()}


def _factory(method: Any) -> Factory:
    """Return the factory for an estimator, or for the name of a reference or form of memory."""
    if not isinstance(method, str):
        names = {"seed", "random_state"} & method.get_params().keys()
        return lambda seed: clone(method).set_params(**dict.fromkeys(names, seed))
    references: dict[str, Factory] = {"sgd": SequentialSGD, "joint": lambda seed: JointLogistic()}
    if method in references:
        return references[method]
    if method.partition(":")[0] not in sums.methods():
        known = listed([*sums.methods(), *references])
        raise SumfitError(
            f"There is no method {quoted(method)}. Use one of {known}, with any options after "
            "colons, as in exact:budget=1MiB or ranpac:width=2000."
        )
    settings = sums.Settings.of(method)
    return lambda seed: classifier_for(settings.overridden(seed=seed))


def state_bytes(learner: Any) -> int:
    """Return the size of what a learner keeps: its model file, its ``nbytes``, or its pickle."""
    if isinstance(learner, IncrementalClassifier):
        return len(learner.model_.to_bytes())
    return getattr(learner, "nbytes", None) or len(pickle.dumps(learner))


class SequentialSGD:
    """The lower reference, trained on each task in turn with nothing to stop it forgetting."""

    EPOCHS = 10
    BATCH_ROWS = 32
    RATE = 2.0

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._labels: list[object] = []

    @property
    def nbytes(self) -> int:
        """Return the size of the weights."""
        return self._weights.nbytes

    def partial_fit(self, x: Array, y: Array) -> Self:
        """Add weights for any new classes, and train on these rows alone."""
        if not self._labels:
            self._origin, self._divisor = _origin_and_divisor(x)
            self._weights = np.zeros((x.shape[1] + 1, 0), np.float32)
        new = sorted(set(y.tolist()) - set(self._labels))
        self._labels += new
        self._weights = np.pad(self._weights, [(0, 0), (0, len(new))])
        index = {label: place for place, label in enumerate(self._labels)}
        targets = np.array([index[label] for label in y.tolist()])
        rows = self._features(x)
        batches = ceil(len(y) / self.BATCH_ROWS)
        for _ in range(self.EPOCHS):
            for batch in np.array_split(self._rng.permutation(len(y)), batches):
                errors = softmax(rows[batch] @ self._weights)
                errors[np.arange(len(batch)), targets[batch]] -= 1
                self._weights -= self.RATE / len(batch) * rows[batch].T @ errors
        return self

    def predict(self, x: Array) -> Array:
        """Return the likeliest label of each row."""
        return np.array(self._labels, object)[(self._features(x) @ self._weights).argmax(axis=1)]

    def _features(self, x: Array) -> Array:
        """Return the rows standardised as the first task's were, with a column of ones."""
        standardised = (x - self._origin) / self._divisor
        return np.column_stack([standardised, np.ones(len(x))]).astype(np.float32)


class JointLogistic:
    """The upper reference: logistic regression that keeps every row, and is refitted on all."""

    def __init__(self) -> None:
        self._xs: list[Array] = []
        self._ys: list[Array] = []

    @property
    def nbytes(self) -> int:
        """Return the size of the rows that are kept."""
        return sum(x.nbytes for x in self._xs)

    def partial_fit(self, x: Array, y: Array) -> Self:
        """Keep these rows, and fit afresh on all the rows so far."""
        self._xs.append(x)
        self._ys.append(y)
        x = np.concatenate(self._xs)
        self._labels, targets = np.unique(np.concatenate(self._ys), return_inverse=True)
        self._origin, self._divisor = _origin_and_divisor(x)
        if len(self._labels) > 1:
            self._model = LogisticRegression(C=10, max_iter=1000, tol=1e-5)
            self._model.fit((x - self._origin) / self._divisor, targets)
        return self

    def predict(self, x: Array) -> Array:
        """Return the likeliest label of each row."""
        if len(self._labels) == 1:
            return self._labels.repeat(len(x))
        return self._labels[self._model.predict((x - self._origin) / self._divisor)]


def _origin_and_divisor(x: Array) -> tuple[Array, Array]:
    """Return what centres rows and gives them unit length on average. Raw columns scale apart."""
    variance = x.var(axis=0).mean(keepdims=True) if are_embeddings(x[:1000]) else x.var(axis=0)
    return x.mean(axis=0), np.sqrt(np.where(variance > 0, variance, 1) * x.shape[1])
