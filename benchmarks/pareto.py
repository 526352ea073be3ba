"""Pareto models: ten tasks in sequence, tasks with different classes, and the default ridge."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from time import perf_counter

import numpy as np
import pandas as pd
from common import DATA, embedded, header, row
from scipy.linalg import null_space
from sklearn.datasets import load_digits, load_iris
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import train_test_split

import sumfit
from sumfit.encoders.kinds import TEXT
from sumfit.linalg import Array
from sumfit.pareto.bounds import Logistic, Loss, Squared

Tasks = list[tuple[Array, Array]]
Outcome = tuple[Array, int]
"""Weights, with the intercept first, and the bytes carried between tasks."""

TASKS = 10


def synthetic(conflict: float, rows: int, dim: int, classes: bool) -> Tasks:
    """Each task's true weights turn from shared ones to its own as conflict goes from 0 to 1."""
    rng = np.random.default_rng(0)
    shared, tasks = rng.normal(size=dim), []
    for _ in range(TASKS):
        weights = np.sqrt(1 - conflict**2) * shared + conflict * rng.normal(size=dim)
        x = rng.normal(size=(rows, dim))
        signal = x @ weights / np.sqrt(dim)
        y = 2 * signal + rng.logistic(size=rows) > 0 if classes else signal
        tasks.append((x, y.astype(float)))
    return tasks


def wine(classes: bool) -> Tasks:
    """Five bands of alcohol for each colour, standardised for the sake of SGD."""
    red, white = (
        np.loadtxt(DATA / "wine" / f"winequality-{c}.csv", delimiter=";", skiprows=1)
        for c in ("red", "white")
    )
    both = np.vstack([red, white])[:, :-1]
    bands = [
        band
        for t in (red, white)
        for band in np.array_split(t[np.argsort(t[:, 10], kind="stable")], 5)
    ]
    return [
        ((t[:, :-1] - both.mean(0)) / both.std(0), 1.0 * (t[:, -1] >= 6) if classes else t[:, -1])
        for t in bands
    ]


def design(x: Array) -> Array:
    return np.column_stack([np.ones(len(x)), x])


def mean_loss(loss: Loss, weights: Array, x: Array, y: Array) -> float:
    return float(loss.value((design(x) @ weights)[:, None], y[:, None]).mean())


def newton(loss: Loss, rows: Array, y: Array, offset: Array | float = 0.0) -> Array:
    weights = np.zeros(rows.shape[1])
    for _ in range(1 if isinstance(loss, Squared) else 30):
        slopes = loss.gradient((rows @ weights + offset)[:, None], y[:, None])[:, 0]
        bend = 2 if isinstance(loss, Squared) else (slopes + y) * (1 - slopes - y)
        weights -= np.linalg.lstsq((rows.T * bend) @ rows, rows.T @ slopes, rcond=1e-12)[0]
    return weights


def joint(loss: Loss, tasks: Tasks) -> Outcome:
    for count in range(1, len(tasks) + 1):
        x, y = map(np.concatenate, zip(*tasks[:count], strict=True))
        weights = newton(loss, design(x), y)
    return weights, x.nbytes + y.nbytes


def sgd(loss: Loss, tasks: Tasks) -> Outcome:
    rng, weights = np.random.default_rng(0), np.zeros(tasks[0][0].shape[1] + 1)
    for (x, y), _ in product(tasks, range(20)):
        for batch in np.array_split(rng.permutation(len(y)), -(-len(y) // 32)):
            rows = design(x[batch])
            slopes = loss.gradient((rows @ weights)[:, None], y[batch, None])[:, 0]
            weights -= 0.02 / loss.curvature(1) * rows.T @ slopes / len(batch)
    return weights, weights.nbytes


def ideal(loss: Loss, tasks: Tasks) -> Outcome:
    """Peng et al. 2023: fit each task only within the earlier tasks' set of minimisers."""
    free = np.eye(tasks[0][0].shape[1] + 1)
    weights, most = np.zeros(len(free)), 0
    for x, y in tasks:
        if free.size:
            weights = weights + free @ newton(loss, design(x) @ free, y, design(x) @ weights)
            free = free @ null_space(design(x) @ free)
            most = max(most, free.nbytes)
    return weights, weights.nbytes + most


def pareto(
    loss: Loss, tasks: Tasks, named: bool
) -> sumfit.ParetoRegressor | sumfit.ParetoClassifier:
    model = (
        sumfit.ParetoRegressor(ridge=0) if isinstance(loss, Squared) else sumfit.ParetoClassifier()
    )
    for number, (x, y) in enumerate(tasks):
        classes = None if isinstance(loss, Squared) else [0, 1]
        model.partial_fit(x, y, task=number if named else None, classes=classes).predict(x[:1])
    return model


def weights_of(model: sumfit.ParetoRegressor | sumfit.ParetoClassifier) -> Outcome:
    return np.append(model.intercept_, model.coef_), len(model.model_.to_bytes())


METHODS: dict[str, Callable[[Loss, Tasks], Outcome]] = {
    "PMF-CL, unnamed": lambda loss, tasks: weights_of(pareto(loss, tasks, False)),
    "PMF-CL, named": lambda loss, tasks: weights_of(pareto(loss, tasks, True)),
    "SGD": sgd,
    "ideal learner": ideal,
    "joint": joint,
}


def problems(classes: bool) -> Iterator[tuple[str, Tasks]]:
    for conflict in (0.0, 0.3, 1.0):
        yield f"conflict {conflict}", synthetic(conflict, 500, 50, classes)
    if not classes:
        yield "conflict 0.3, 8 rows a task", synthetic(0.3, 8, 50, classes)
    yield "wine", wine(classes)


def sequence() -> None:
    """Ten tasks that conflict.

    Cells are the true forgetting after the last task, averaged by rows, with no ridge and SGD at
    one fixed rate. Synthetic tasks have 500 rows of 50 columns, and their true weights turn from
    shared (conflict 0) to independent (1). Wine is five bands of alcohol in each colour. The ideal
    learner (Peng et al. 2023) fits each task only within the earlier tasks' minimisers.
    """
    pareto(Logistic(), wine(True)[:1], False)  # so that no method's time includes imports
    for loss in (Squared(), Logistic()):
        classes = isinstance(loss, Logistic)
        print()
        header(f"{type(loss).__name__} loss", *METHODS, *["bound less loss"] * classes)
        for name, tasks in problems(classes):
            mean = partial(np.average, weights=[len(y) for _, y in tasks])
            least = mean([mean_loss(loss, newton(loss, design(x), y), x, y) for x, y in tasks])
            cells, costs = [], []
            for method in METHODS.values():
                start = perf_counter()
                weights, size = method(loss, tasks)
                costs.append(f"{size / 1024:.1f} KiB, {(perf_counter() - start) * 100:.1f} ms")
                cells.append(
                    f"{abs(mean([mean_loss(loss, weights, *t) for t in tasks]) - least):.4f}"
                )
            if classes:
                model = pareto(loss, tasks, True)
                true = [mean_loss(loss, weights_of(model)[0], *task) for task in tasks]
                cells.append(f"{mean([*model.task_losses().values()]) - mean(true):.4f}")
            row(name, *cells)
            if name in ("conflict 1.0", "wine"):
                row("  memory, time a task", *costs, *[""] * classes)


def classes() -> None:
    """Tasks with different classes.

    A `ParetoClassifier` learns up to five tasks of whole classes, in five orders. Beside that
    are the same rows in ten batches that each have every class, and all at once.
    """
    letter = pd.read_csv(DATA / "tables/letter/train.csv")
    sets = {"digits": load_digits(return_X_y=True), "iris": load_iris(return_X_y=True)}
    sets["letter"] = letter.drop(columns="lettr").to_numpy(), letter["lettr"].to_numpy(str)
    header(
        "Accuracy %, worst and best order",
        "default",
        '`anchor="own"`',
        "ten mixed batches",
        "joint fit",
    )
    for name, (x, y) in sets.items():
        x, x_test, y, y_test = train_test_split(x, y, random_state=0)
        labels, cells = np.unique(y), []
        for anchor in ("joint", "own"):
            scores = []
            for seed in range(5):
                model, tasks = (
                    sumfit.ParetoClassifier(anchor=anchor),
                    np.array_split(labels, min(5, len(labels))),
                )
                for task in np.random.default_rng(seed).permutation(len(tasks)):
                    rows = np.isin(y, tasks[task])
                    model.partial_fit(x[rows], y[rows], classes=labels)
                scores.append(100 * model.score(x_test, y_test))
            cells.append(f"{min(scores):.1f} to {max(scores):.1f}")
        mixed = sumfit.ParetoClassifier()
        for rows in np.array_split(np.arange(len(y)), 10):
            mixed.partial_fit(x[rows], y[rows], classes=labels)
        whole = sumfit.ParetoClassifier().fit(x, y)
        row(name, *cells, *(100 * model.score(x_test, y_test) for model in (mixed, whole)))


def ridge() -> None:
    """Regression on few texts.

    The targets are the sentiment or the length of SST-2's texts, which the default encoder embeds.
    """
    x, labels = embedded("texts/sst2/test.csv", TEXT.default_encoder)
    lengths = pd.read_csv(DATA / "texts/sst2/test.csv")["text"].str.len().to_numpy()
    header("Test R², by rows", "default", "`ridge=0`", "`RidgeCV`")
    for (name, y), size in product(
        [("sentiment", labels == labels[0]), ("length", lengths)], (100, 500)
    ):
        models = (
            sumfit.ParetoRegressor(),
            sumfit.ParetoRegressor(ridge=0),
            RidgeCV(np.logspace(-3, 4, 15)),
        )
        scores = (m.fit(x[:size], 1.0 * y[:size]).score(x[500:], 1.0 * y[500:]) for m in models)
        row(f"{name}, {size}", *(f"{score:.2f}" for score in scores))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sequence, classes, ridge)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
