"""A study of PMF-CL on made-up tasks that conflict, beside SGD, replay and the joint fit.

Task ``t`` has the true weights ``sqrt(1 - c^2) w + c w_t``, where all share ``w``, and the conflict
``c`` is from 0 to 1. A task's forgetting is PMF-CL's: its loss after the last task, less that of a
model fitted to it alone. All losses are on test rows. The rates of SGD and replay are those that do
best on further, validation rows.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sumfit.data.examples import Embedder, Examples
from sumfit.display import table
from sumfit.encoders.kinds import VECTOR
from sumfit.errors import format_size
from sumfit.evaluation.comparison import compare
from sumfit.evaluation.learners import methods_of
from sumfit.evaluation.results import LOG_LOSS, SQUARED_ERROR, Run
from sumfit.evaluation.scenarios import Scenario
from sumfit.evaluation.splits import Splits
from sumfit.linalg import Array, blocks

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
    """Return, by problem and method, each task's loss and forgetting, the bytes and the time."""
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
