"""Learning a sequence of tasks with several methods, and measuring what each forgets.

``stream`` does so on a user's rows, and ``study`` on made-up tasks that conflict.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from sumfit.data import Embedder, Examples, Reading
from sumfit.data.arguments import examples_of
from sumfit.data.labels import labels_of
from sumfit.display import progress_bar, table
from sumfit.encoders.encoder import BackboneSpec
from sumfit.encoders.kinds import ANY, VECTOR
from sumfit.errors import SumfitError, format_size, listed, quoted
from sumfit.evaluation import LEFT_OUT, Scenario, Splits, TaskOrder, seeds_of
from sumfit.evaluation.learners import Learner, Method, methods_of
from sumfit.evaluation.results import ACCURACY, LOG_LOSS, MEASURES, SQUARED_ERROR, Run, StreamResult
from sumfit.linalg import Array, blocks
from sumfit.model import warn

CLASSIFIERS, REGRESSORS = ("exact", "sgd", "joint"), ("pareto", "sgd", "joint")
"""The methods that are compared by default."""
LEAST_CHANCE = 1e-15
"""The log loss counts a lower probability as this, as for a class that a head has yet to meet."""
SAMPLE_ROWS = 8


def stream(
    X_train: Any,
    y_train: Any,
    X_test: Any,
    y_test: Any,
    methods: Sequence[str] | Mapping[str, Any] | None = None,
    *,
    tasks: int | None = None,
    base: int | None = None,
    increment: int | None = None,
    task_train: Any = None,
    task_test: Any = None,
    shared_test: bool = False,
    blur: float = 0.0,
    imbalance: float = 1.0,
    seeds: int | Sequence[int] = 3,
    class_order: Sequence[Any] | int | None = None,
    budget: int | str | Sequence[int | str] | None = None,
    measure: str = "accuracy",
    basis: Any = None,
    adapt: bool = False,
    backbone: BackboneSpec | None = None,
    device: str | None = None,
) -> StreamResult:
    """Learn task by task with each method, testing on all tasks so far after each.

    Args:
        X_train, y_train, X_test, y_test: Inputs of any kind, which are embedded once, and their
            labels or targets.
        methods: Names such as ``"exact"``, ``"ranpac:width=2000"``, ``"pareto"``, ``"sgd"``,
            ``"replay"`` and ``"joint"``. Or titles mapped to such names, to untrained objects with
            ``partial_fit`` and ``predict``, or to factories of those. A factory is given whichever
            it names of ``seed``, ``classes``, and ``budget`` or ``width``.
        tasks: Cut the classes into this many tasks, by default 10.
        base: Put this many classes in the first task.
        increment: In place of ``tasks``, put this many in each later one.
        task_train, task_test: In place of those three, each row's task.
        shared_test: Test on all the test rows after every task. That is implied if they have no
            tasks, or only tasks that are never learned.
        blur: The share of the training rows that move to other tasks, at random.
        imbalance: Cut the classes to a long tail, whose ends differ by this factor.
        seeds: How many runs, or the seed of each. A seed picks the class order and random features.
        class_order: One order for all the runs, as papers state it: the classes, or their numbers
            from 0, or the seed with which NumPy's legacy generator shuffles them, such as 1993.
        budget: The bytes that every method may keep, as in ``"1MiB"``, or several to sweep.
        measure: ``"accuracy"`` or ``"log-loss"``, or ``"squared-error"`` for a regression.
        basis: As in ``ParetoRegressor``. It is fitted on the first task, for all the methods.
        adapt: Adapt the encoder on each run's first task, as ``sumfit.adapt`` does, and then
            freeze it for all the methods.
        backbone, device: As in ``Classifier``.

    Returns:
        The figures of every run, with ``table(style)``, ``save(path)``, ``plot(path)`` and
        ``to_dict()``.
    """
    budgets = budget if isinstance(budget, list | tuple) else [] if budget is None else [budget]
    chosen = methods_of(default_methods(measure) if methods is None else methods, budgets)
    scenario = Scenario(tasks, base, increment, class_order, blur, imbalance, shared_test)
    reading, seeds = Reading(ANY if callable(backbone) else None), seeds_of(seeds)

    def batch(X: Any, y: Any, task_names: Any) -> Examples:
        rows = examples_of(X, reading)
        rows = replace(rows, tasks=None if task_names is None else labels_of(task_names))
        if measure != SQUARED_ERROR:
            return replace(rows, labels=labels_of(y))
        return replace(rows, values=np.asarray(y, float))

    batches = [[batch(X_train, y_train, task_train)], [batch(X_test, y_test, task_test)]]
    splits = Splits(batches, Embedder(backbone, device), adapt, basis)
    found = compare(splits, chosen, scenario, seeds, measure)
    warn([f"{title} failed. {why}" for title, why in found.failures.items()])
    return found


def default_methods(measure: str) -> Sequence[str]:
    """Return the methods to compare if none is named."""
    return REGRESSORS if measure == SQUARED_ERROR else CLASSIFIERS


def compare(
    splits: Splits,
    methods: Mapping[str, Method],
    scenario: Scenario,
    seeds: Sequence[int],
    measure: str,
) -> StreamResult:
    """Run a new learner of each method through each seed's tasks, and return all the figures.

    A method that fails is left out and named, so that the others' work is kept. If all fail, this
    raises.
    """
    if measure not in MEASURES:
        raise SumfitError(f"There is no measure {quoted(measure)}. Use one of {listed(MEASURES)}.")
    orders = [scenario.order(splits.train, splits.test, seed) for seed in seeds]
    runs: dict[str, list[Run]] = {title: [] for title in methods}
    failures: dict[str, str] = {}
    for number, (seed, order) in enumerate(zip(seeds, orders, strict=True), 1):
        course = _Course(splits, order, measure)
        steps, doing = len(methods) * len(order.members), f"Run {number} of {len(orders)}"
        with progress_bar(steps, doing, logs=True) as advance:
            for title in list(runs):
                try:
                    runs[title].append(course.run(methods[title], seed, advance))
                except Exception as error:
                    del runs[title]
                    failures[title] = str(error) if isinstance(error, SumfitError) else repr(error)
                    if not runs:
                        raise SumfitError(" ".join(map(": ".join, failures.items()))) from error
    setup = {
        "version": version("sumfit"),
        "encoder": splits.encoder and splits.encoder.record(),
        "basis": splits.basis_name,
        "measure": measure,
        "seeds": list(seeds),
        "blur": float(scenario.blur),
        "imbalance": float(scenario.imbalance),
        "shared_test": orders[0].test is None,
    }
    budgets = {title: method.budget for title, method in methods.items()}
    tasks = [order.members for order in orders]
    return StreamResult(runs, tasks, splits.adaptations, setup, budgets, failures)


class _Course:
    """One seed's tasks, which each method goes through in turn."""

    def __init__(self, splits: Splits, order: TaskOrder, measure: str) -> None:
        self._x, self._x_test = splits.features(np.flatnonzero(order.train == 0))
        self._y, self._y_test = splits.answers
        self._tasks, self._count, self._measure = order.train, len(order.members), measure
        self._test_tasks = np.zeros(len(self._y_test), int) if order.test is None else order.test
        rows = np.flatnonzero(order.train != LEFT_OUT)
        self._classes, sampled = None, rows[:SAMPLE_ROWS]
        if measure != SQUARED_ERROR:
            self._classes, first = np.unique(self._y[rows], return_index=True)
            sampled = np.union1d(sampled, rows[first])
        self._sample = self._x[sampled], self._y[sampled]

    def run(self, method: Method, seed: int, advance: Callable[[int], None]) -> Run:
        """Teach a new learner each task in turn, and test it on the tasks so far after each."""
        learner = method.start(seed, self._classes, self._sample)
        sizes, seconds = np.bincount(self._test_tasks), 0.0
        sums = np.full((self._count, len(sizes)), np.nan)
        for task in range(self._count):
            rows, tested = self._tasks == task, self._test_tasks <= task
            start = perf_counter()
            learner.learn(self._x[rows], self._y[rows])
            learner.solve(self._x_test)
            seconds += perf_counter() - start
            scores = self._scores(learner, self._x_test[tested], self._y_test[tested])
            sums[task, : task + 1] = np.bincount(self._test_tasks[tested], scores)
            advance(1)
        balanced = None
        if self._measure == ACCURACY:
            places = np.unique(self._y_test, return_inverse=True)[1]
            balanced = float(np.mean(np.bincount(places, scores) / np.bincount(places)))
        return Run(sums / sizes, sizes, learner.state_bytes(self._sample), seconds, balanced)

    def _scores(self, learner: Learner, x: Array, y: Array) -> Array:
        """Return each row's loss, or whether its label is right."""
        if self._measure == ACCURACY:
            return learner.predict(x) == y
        if self._measure == SQUARED_ERROR:
            return np.square(learner.predict(x) - y).mean(axis=1)
        return -np.log(np.maximum(learner.chances_of(x, y), LEAST_CHANCE))


# The study of made-up tasks that conflict

NOISE, CLASSES, BUMPS, EPOCHS = 0.3, 5, 12, 10
RATES = (1, 0.3, 0.1, 0.03, 0.01)


class Problem(NamedTuple):
    """A kind of model, and the rows that are made up for it."""

    columns: int
    measure: str
    basis: str | None = None


PROBLEMS = {
    "linear": Problem(20, SQUARED_ERROR),
    "basis": Problem(2, SQUARED_ERROR, "fourier:60"),
    "multi-class": Problem(20, LOG_LOSS),
}


def study(tasks: int, rows: int, conflict: float, seed: int) -> dict[str, dict[str, Any]]:
    """Return, by problem and method, each task's loss and forgetting, the bytes and the time.

    Task ``t`` has the true weights ``sqrt(1 - c^2) w + c w_t``, where all share ``w``, and the
    conflict ``c`` is from 0 to 1. A task's forgetting is PMF-CL's: its loss after the last task,
    less that of a model fitted to it alone. All losses are on test rows. The rates of SGD and
    replay are those that do best on further, validation rows.
    """
    return {name: _figures(p, tasks, rows, conflict, seed) for name, p in PROBLEMS.items()}


def _figures(problem: Problem, tasks: int, rows: int, conflict: float, seed: int) -> dict[str, Any]:
    """Run the methods on one problem. Replay gets the bytes that PMF-CL takes."""
    train, validation, test = _made_up(problem, tasks, rows, conflict, np.random.default_rng(seed))

    def run(method: str, train: Examples, test: Examples, basis: str | None = problem.basis) -> Run:
        splits = Splits([[train], [test]], Embedder(None, None), basis=basis)
        found = compare(splits, methods_of([method]), Scenario(), [seed], problem.measure)
        return found.runs[method][0]

    def tuned(method: str) -> Run:
        names = [f"{method}:epochs={EPOCHS}:rate={rate}" for rate in RATES]
        best = min(names, key=lambda name: run(name, train, validation).final_loss)
        return run(best, train, test)

    found = {"PMF-CL": run("pareto", train, test), "SGD": tuned("sgd")}
    found["replay"] = tuned(f"replay:budget={found['PMF-CL'].state_bytes}")
    found["joint"] = run("joint", train, test)

    splits = Splits([[train], [test]], Embedder(None, None), basis=problem.basis)
    x, x_test = splits.features(np.arange(rows))
    train, test = replace(train, inputs=x), replace(test, inputs=x_test)
    parts = blocks(tasks * rows, rows)
    floors = np.array([run("joint", train.take(p), test.take(p), None).final_loss for p in parts])
    return {
        title: {
            "losses": each.matrix[-1].tolist(),
            "forgetting": (each.matrix[-1] - floors).tolist(),
            "state_bytes": each.state_bytes,
            "seconds_a_task": each.seconds / tasks,
        }
        for title, each in found.items()
    }


def _made_up(
    problem: Problem, tasks: int, rows: int, conflict: float, random: np.random.Generator
) -> list[Examples]:
    """Return training, validation and test rows. Under a basis, the truth is a sum of bumps."""
    centres = random.normal(size=(BUMPS, problem.columns))
    features = BUMPS if problem.basis else problem.columns
    outputs = CLASSES if problem.measure == LOG_LOSS else 1
    shared = random.normal(size=(features, outputs))
    by_task = random.normal(size=(tasks, features, outputs))
    weights, splits = np.sqrt(1 - conflict**2) * shared + conflict * by_task, []
    names = np.repeat(np.arange(1, tasks + 1), rows).tolist()
    for _ in ("train", "validation", "test"):
        x = random.normal(size=(tasks, rows, problem.columns))
        inner: Array = x / problem.columns**0.5
        if problem.basis:
            inner = np.exp(-np.square(x[:, :, None] - centres).sum(axis=3) / 2)
        scores = (inner @ weights).reshape(tasks * rows, -1)
        rows_made = Examples(VECTOR, x.reshape(tasks * rows, -1), tasks=names)
        if problem.measure == LOG_LOSS:  # Gumbel noise draws each class by its softmax
            labels = (2 * scores + random.gumbel(size=scores.shape)).argmax(axis=1)
            splits.append(replace(rows_made, labels=labels.tolist()))
        else:
            splits.append(replace(rows_made, values=scores + random.normal(0, NOISE, scores.shape)))
    return splits


def study_lines(found: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Yield a table for each problem: each task's loss and forgetting, and then the costs."""
    for name, methods in found.items():
        measure = PROBLEMS[name].measure.replace("-", " ")
        yield f"{name}: {measure} on each task after the last (and its forgetting)"
        columns = []
        for each in methods.values():
            pairs = np.column_stack([each["losses"], each["forgetting"]])
            cells = [
                f"{a:.3f} ({b:.3f})" for a, b in [*pairs, pairs.mean(axis=0), pairs.max(axis=0)]
            ]
            time = f"{1000 * each['seconds_a_task']:.1f} ms"
            columns.append([*cells, format_size(each["state_bytes"]), time])
        task_numbers = range(1, len(methods["joint"]["losses"]) + 1)
        titles = [*task_numbers, "mean", "worst", "kept", "time a task"]
        yield from table(["task", *methods], zip(titles, *columns, strict=True))
        yield ""
    yield "Forgetting is a task's loss above that of a model fitted to it alone."
