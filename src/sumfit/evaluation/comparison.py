"""Learning a sequence of tasks with several methods, and measuring what each forgets."""

import pickle
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from sumfit.core.arrays import Array, random_words
from sumfit.core.budget import format_size
from sumfit.core.forms import Settings
from sumfit.core.forms import methods as form_methods
from sumfit.data.arguments import examples_of
from sumfit.data.examples import Reading
from sumfit.data.labels import is_several, label_array, labels_of
from sumfit.display import aligned, progress_bar
from sumfit.encoders.encoder import BackboneSpec
from sumfit.encoders.kinds import ANY
from sumfit.errors import SumfitError, listed, quoted, whole_number
from sumfit.estimators.classifiers import IncrementalClassifier, classifier_for
from sumfit.evaluation.references import JointLogistic, SequentialSGD
from sumfit.evaluation.splits import AdaptedSplits, Rows, Splits
from sumfit.storage.places import PathLike

REFERENCES = {"sgd": SequentialSGD, "joint": JointLogistic}
DEFAULT_METHODS = ("exact", "sgd", "joint")
FIGURES = ("final_accuracy", "average_incremental_accuracy", "forgetting", "state_bytes", "seconds")

Maker = Callable[[int], Any]


@dataclass(frozen=True, eq=False)
class Tasks:
    """What each task holds (classes, or one name), and each training and test row's task."""

    members: list[list[Any]]
    train: Array
    test: Array

    @classmethod
    def by_class(
        cls,
        y_train: list[Any],
        y_test: list[Any],
        order: list[Any],
        count: int | None,
        base: int | None,
        increment: int | None,
    ) -> Self:
        """Classes in this order: ``base`` first, and the rest in steps."""
        if count is not None and increment is not None:
            raise SumfitError("Give a number of tasks or an increment, not both.")
        first = 0 if base is None else whole_number("base", base, 1, len(order) - 1)
        members, rest = [order[:first]] if first else [], order[first:]
        if increment is not None:
            step = whole_number("increment", increment, 1, len(rest))
            members += [rest[start : start + step] for start in range(0, len(rest), step)]
        else:
            most = len(members) + len(rest)
            count = min(10, most) if count is None else count
            steps = whole_number("number of tasks", count, len(members) + 1, most) - len(members)
            members += [
                rest[len(rest) * n // steps : len(rest) * (n + 1) // steps] for n in range(steps)
            ]
        return cls._of(members, y_train, y_test, "labels")

    @classmethod
    def by_name(cls, train: list[Any], test: list[Any]) -> Self:
        """Tasks in the order in which they first appear."""
        return cls._of([[name] for name in dict.fromkeys(train)], train, test, "tasks")

    @classmethod
    def _of(cls, members: list[list[Any]], train: list[Any], test: list[Any], noun: str) -> Self:
        task = {key: number for number, keys in enumerate(members) for key in keys}
        if unknown := sorted(set(test) - task.keys(), key=str):
            raise SumfitError(
                f"The test rows have the {noun} {listed(unknown)}, and the training rows do not. "
                "Remove those rows, or add some to learn from."
            )
        if untested := [keys for keys in members if set(keys).isdisjoint(test)]:
            raise SumfitError(
                f"No test row has the {noun} {listed(untested[0])}, which make up a task. "
                "Add test rows for them, or use fewer tasks."
            )
        return cls(members, *(np.array([task[key] for key in keys]) for keys in (train, test)))


@dataclass(frozen=True, eq=False)
class Run:
    """``matrix[i, j]`` is the accuracy on task j after learning task i, and NaN for j > i."""

    matrix: Array
    test_rows: Array
    state_bytes: int
    seconds: float

    @property
    def curve(self) -> Array:
        """After each task, the accuracy on the test rows of all tasks so far."""
        return np.nansum(self.matrix * self.test_rows, axis=1) / np.cumsum(self.test_rows)

    @property
    def final_accuracy(self) -> float:
        return float(self.curve[-1])

    @property
    def average_incremental_accuracy(self) -> float:
        return float(self.curve.mean())

    @property
    def forgetting(self) -> float:
        """A task's best earlier accuracy less its final one, averaged over all but the last."""
        if len(self.matrix) == 1:
            return 0.0
        return float((np.nanmax(self.matrix[:-1, :-1], axis=0) - self.matrix[-1, :-1]).mean())

    def to_dict(self) -> dict[str, Any]:
        rows = [row[: task + 1].tolist() for task, row in enumerate(self.matrix)]
        figures = {name: getattr(self, name) for name in FIGURES}
        return figures | {"accuracy_matrix": rows, "curve": self.curve.tolist()}


@dataclass(frozen=True, eq=False)
class StreamResult:
    """For each method a run for each seed, and for each seed what each task held."""

    runs: dict[str, list[Run]]
    tasks: list[list[list[Any]]]
    adaptations: list[dict[str, Any]]
    """If the encoder was adapted, what ``sumfit.adapt`` reported for each first task."""

    def to_dict(self) -> dict[str, Any]:
        """Each method's means over seeds, their deviations under ``std``, and its ``runs``."""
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
        """The method's accuracy matrix, averaged over seeds."""
        return np.mean([run.matrix for run in self.runs[method]], axis=0)

    def table(self) -> str:
        rows = [
            [
                title,
                *(f"{100 * means[n]:.1f} ± {100 * means['std'][n]:.1f}" for n in FIGURES[:3]),
                format_size(means["state_bytes"]),
                f"{means['seconds']:.2f} s",
            ]
            for title, means in self.to_dict()["methods"].items()
        ]
        return aligned(["method", "final %", "average %", "forgetting", "state", "time"], rows)

    def plot(self, path: PathLike) -> None:
        """Draw the accuracy curves and matrices to an image file."""
        from sumfit.evaluation.plots import stream_plot

        stream_plot(
            {title: [run.curve for run in runs] for title, runs in self.runs.items()},
            self.matrix,
            path,
        )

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
    makers, reading = makers_of(methods), Reading(ANY if callable(backbone) else None)
    parts = [
        [
            replace(
                examples_of(X, reading), labels=labels_of(y), tasks=t if t is None else labels_of(t)
            )
        ]
        for X, y, t in [(X_train, y_train, task_train), (X_test, y_test, task_test)]
    ]
    splits = (AdaptedSplits if adapt else Splits)(*parts, backbone=backbone, device=device)
    return compare(splits, makers, task_orders(splits, seeds, class_order, tasks, base, increment))


def makers_of(methods: Sequence[str] | Mapping[str, Any]) -> dict[str, Maker]:
    """For each title, a function from a seed to a new learner."""
    if not isinstance(methods, Mapping):
        methods = {name: name for name in ([methods] if isinstance(methods, str) else methods)}
    if not methods or not all(isinstance(title, str) for title in methods):
        raise SumfitError("Give the methods as a list of names, or a dict of titles to estimators.")
    return {title: _maker(method) for title, method in methods.items()}


def task_orders(
    splits: Splits,
    seeds: int,
    order: Any,
    count: int | None,
    base: int | None,
    increment: int | None,
) -> list[Tasks]:
    """The sequence of tasks for each seed."""
    seeds, (train, test) = whole_number("number of seeds", seeds, 1, 1000), splits.rows
    if train.tasks is None and test.tasks is None:
        orders = (_class_order(sorted(set(train.y)), order, seed) for seed in range(seeds))
        return [Tasks.by_class(train.y, test.y, own, count, base, increment) for own in orders]
    if any(given is not None for given in (order, count, base, increment)):
        raise SumfitError(
            "The rows name their tasks, so leave out the count, base, increment and class order."
        )
    if any(len(rows.tasks or []) != len(rows.y) for rows in (train, test)):
        raise SumfitError("Give a task for every training row and every test row.")
    return [Tasks.by_name(train.tasks or [], test.tasks or [])] * seeds


def _class_order(classes: list[Any], given: Any, seed: int) -> list[Any]:
    """With none given, a random one for this seed."""
    if given is None:
        return [classes[at] for at in np.argsort(random_words(seed, "classes", len(classes)))]
    if all(str(label).isdecimal() for label in classes):  # a file's "10" comes after its "9"
        classes = sorted(classes, key=int)
    if not is_several(given) and not isinstance(given, range):
        legacy = np.random.RandomState(whole_number("seed of the class order", given, 0, 2**32 - 1))
        return [classes[at] for at in legacy.permutation(len(classes))]
    names, known = list(map(str, given)), {str(label): label for label in classes}
    if sorted(names) == sorted(map(str, range(len(classes)))) and set(names) != set(known):
        return [classes[int(name)] for name in names]
    if sorted(names) != sorted(known):
        wrong = Counter(names) - Counter(list(known))
        raise SumfitError(
            f"The class order must list each class once. Missing: "
            f"{listed(sorted(known.keys() - set(names))) or 'none'}. Unknown or repeated: "
            f"{listed(wrong) or 'none'}."
        )
    return [known[name] for name in names]


def compare(splits: Splits, makers: Mapping[str, Maker], orders: Sequence[Tasks]) -> StreamResult:
    runs: dict[str, list[Run]] = {title: [] for title in makers}
    for seed, tasks in enumerate(orders):
        train, test = splits.after_first_task(np.flatnonzero(tasks.train == 0))
        steps, doing = len(makers) * len(tasks.members), f"Run {seed + 1} of {len(orders)}"
        with progress_bar(steps, doing) as advance:
            for title, make in makers.items():
                runs[title].append(_run(make(seed), train, test, tasks, advance))
    return StreamResult(runs, [tasks.members for tasks in orders], splits.adaptations)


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
    if isinstance(learner, IncrementalClassifier):
        return len(learner.model_.to_bytes())
    return getattr(learner, "nbytes", None) or len(pickle.dumps(learner))


def _maker(method: Any) -> Maker:
    if not isinstance(method, str):
        names = {"seed", "random_state"} & method.get_params().keys()
        return lambda seed: clone(method).set_params(**dict.fromkeys(names, seed))
    if method in REFERENCES:
        return REFERENCES[method]
    if method.partition(":")[0] not in form_methods():
        known = listed([*form_methods(), *REFERENCES])
        raise SumfitError(
            f"There is no method {quoted(method)}. Use one of {known}, with any options after "
            "colons, as in exact:budget=1MiB or ranpac:width=2000."
        )
    settings = Settings.of(method)
    return lambda seed: classifier_for(settings.overridden(seed=seed))
