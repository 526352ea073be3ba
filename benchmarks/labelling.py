"""Choosing what to label, and acting on confidence, beside logistic regression.

Texts are embedded by the default encoder. Its rival is given rows of unit length.
"""

import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from common import (
    Split,
    calibration_error,
    embedded,
    header,
    load,
    row,
    run_part,
    seconds,
)
from sklearn.linear_model import LogisticRegression

from sumfit import Classifier
from sumfit.encoders.kinds import TEXT
from sumfit.linalg import Array, unit_rows

FOLDERS = {
    "TREC": "texts/trec",
    "SST-2": "texts/sst2",
    "issues": "texts/issues",
    "Banking77": "banking77",
    "CLINC150": "clinc150",
    "jobs": "texts/jobs",
}
POOL, LABELS, STEP, SEEDS = 2000, 300, 20, 10
Choose = Callable[[Array, Array, Array], Array]
"""From all the inputs, the labelled ones' positions and their labels, to those to label next."""


def texts(name: str, validation: bool, train: str = "train.csv") -> Split:
    """With ``validation``, training rows that are not learned stand in for the test rows."""
    read = partial(embedded, encoder=TEXT.default_encoder)
    X, y = read(f"{FOLDERS[name]}/{train}")
    if not validation:
        return Split(X, y, *read(f"{FOLDERS[name]}/test.csv"))
    X_all, y_all = read(f"{FOLDERS[name]}/train.csv")
    held = np.random.default_rng(0).permutation(len(y_all)) < len(y_all) // 4
    kept = ~np.isin(X[:, 0], X_all[held, 0]) | (train != "train.csv")
    held &= ~np.isin(X_all[:, 0], X[kept, 0])
    return Split(X[kept], y[kept], X_all[held], y_all[held])


def logistic(X: Array, y: Array) -> LogisticRegression:
    """With the penalty that is best on training rows: a light one among many classes."""
    strength = 10 if len(set(y)) < 10 else 100
    return LogisticRegression(C=strength, max_iter=200).fit(unit_rows(X), y)


def by_sumfit(X: Array, rows: Array, y: Array, names: Any = None) -> Array:
    model = Classifier().describe(names) if names else Classifier()
    return (model.partial_fit(X[rows], y) if len(y) else model).worth_labelling(X, STEP)


def by_margin(X: Array, rows: Array, y: Array) -> Array:
    others = np.setdiff1d(np.arange(len(X)), rows)
    if len(set(y)) < 2:
        return others[:STEP]
    chances = np.sort(logistic(X[rows], y).predict_proba(unit_rows(X[others])), axis=1)
    return others[np.argsort(chances[:, -1] - chances[:, -2])[:STEP]]


def chosen(pool: Split, choose: Choose, labels: int) -> Array:
    """The rows of a pool that a labelling loop takes, in its order."""
    rows = np.zeros(0, int)
    while len(rows) < labels:
        rows = np.append(rows, choose(pool.X, rows, pool.y[rows]))
    return rows


def pool_of(split: Split, seed: int) -> Split:
    """Never all the rows, since the same pool gives the same choices in any order."""
    size = min(POOL, len(split.y) * 2 // 3)
    return split.only(np.random.default_rng(seed).permutation(len(split.y))[:size])


def scores(split: Split, names: Any = None) -> tuple[float, float]:
    """The accuracy of sumfit and of its rival, from the same rows."""
    model = (Classifier().describe(names) if names else Classifier()).partial_fit(split.X, split.y)
    rival = logistic(split.X, split.y).score(unit_rows(split.X_test), split.y_test)
    return 100 * model.score(split.X_test, split.y_test), 100 * rival


def loop(validation: bool) -> None:
    """Choosing what to label.

    Of a pool of 2,000, 300 rows are labelled, 20 at a time, in each of 10 pools. The rival is
    logistic regression on the same embeddings, and "margin" is its own loop, which takes the rows
    whose two best labels are closest. The last columns say how often `estimate(X)` gave a figure,
    after our loop and after random rows, and its worst error.
    """
    ways = "`worth_labelling`", "the rival on those", "random", "the rival on those", "margin"
    header(f"accuracy % from {LABELS} labels", *ways, "estimates given", "worst, points")
    for name in FOLDERS:
        split, found, errors = texts(name, validation), [], []
        for pool in map(partial(pool_of, split), range(SEEDS)):
            ours, theirs = (pool.only(chosen(pool, c, LABELS)) for c in (by_sumfit, by_margin))
            random = pool.only(np.arange(LABELS))
            found.append([*scores(ours), *scores(random), scores(theirs)[1]])
            for rows, accuracy in [(ours, found[-1][0]), (random, found[-1][2])]:
                estimate = Classifier().fit(rows.X, rows.y).estimate(split.X_test)["accuracy"]
                errors.append(np.nan if estimate is None else abs(100 * estimate - accuracy))
        given = np.isfinite(errors).reshape(-1, 2).sum(axis=0)
        worst = np.nanmax(errors) if given.any() else ""
        row(name, *np.mean(found, axis=0), f"{given[0]} and {given[1]}", worst)


def names(validation: bool) -> None:
    """Starting from the labels' names.

    Banking77, as a mean over 3 pools of 2,000.
    """
    split, sizes = texts("Banking77", validation), (100, 200, 400, 800)
    labels, found = sorted(set(split.y.tolist())), []
    for pool in map(partial(pool_of, split), range(3)):
        ours = chosen(pool, partial(by_sumfit, names=labels), sizes[-1])
        theirs = chosen(pool, by_margin, sizes[-1])
        ways = [(ours, labels, 0), (np.arange(POOL), None, 0), (theirs, None, 1)]
        found.append([[scores(pool.only(rows[:n]), k)[at] for n in sizes] for rows, k, at in ways])
    header("accuracy %, by labels", *map(str, sizes))
    titles = "names and `worth_labelling`", "random rows", "logistic regression, by margin"
    for title, means in zip(titles, np.mean(found, axis=0), strict=True):
        row(title, *means)


def strangers(validation: bool) -> None:
    """Inputs unlike every class.

    A model of some of Banking77's labels, with no calibration, is asked CLINC150's out-of-scope
    queries. The rival is logistic regression. The last two columns are at `abstain=0.05`, in scope
    and out of it. Each figure is a mean over 10 draws.
    """
    split = texts("Banking77", validation)
    file = "clinc150/train-10shot.csv" if validation else "clinc150/out_of_scope.csv"
    outside = embedded(file, TEXT.default_encoder)[0]
    header("%", "strangers at 0.8 or more", "the rival's", "calibration error", "lost", "caught")
    for classes, rows in [(10, 10), (2, 10), (77, 10), (10, 0), (2, 0)]:
        found = []
        for rng in map(np.random.default_rng, range(SEEDS)):
            labels = rng.choice(np.unique(split.y), classes, replace=False).tolist()
            some = [rng.permutation(np.flatnonzero(split.y == k))[:rows] for k in labels]
            known, inside = split.only(np.concatenate(some)), np.isin(split.y_test, labels)
            model = Classifier().fit(known.X, known.y) if rows else Classifier().describe(labels)
            rival = (
                logistic(known.X, known.y).predict_proba(unit_rows(outside)) if rows else [[np.nan]]
            )
            X, y = split.X_test[inside], split.y_test[inside]
            sure = [
                np.mean(np.max(p, axis=1) >= 0.8) for p in (model.predict_proba(outside), rival)
            ]
            lost = [np.equal(model.predict(x, abstain=0.05), None).mean() for x in (X, outside)]
            error = calibration_error(model.predict_proba(X), model.predict(X) == y)
            found.append([100 * sure[0], 100 * sure[1], error, 100 * lost[0], 100 * lost[1]])
        ours, theirs, *rest = np.mean(found, axis=0)
        title = f"{classes} labels of {rows} rows" if rows else f"{classes} names alone"
        row(title, ours, theirs if rows else "", *rest)


def precision(validation: bool) -> None:
    """Answering at a precision.

    Banking77's 10-shot model is calibrated on 500 test rows and answers the others, 100 times over.
    """
    split = texts("Banking77", validation, "train-10shot.csv")
    model, found = Classifier().fit(split.X, split.y), []
    for rng in map(np.random.default_rng, range(100)):
        sample, rest = np.split(rng.permutation(len(split.y_test)), [500])
        model.calibrate(split.X_test[sample], split.y_test[sample])
        for wanted in (0.9, 0.95):
            answers = model.predict(split.X_test[rest], precision=wanted)
            answered, right = (
                np.not_equal(answers, None).sum(),
                np.sum(answers == split.y_test[rest]),
            )
            found.append([answered / len(rest), right >= wanted * answered])
    header("precision", "answered %", "draws that kept it, of 100")
    for wanted, (share, kept) in zip(
        ("90%", "95%"), np.reshape(found, (-1, 2, 2)).mean(axis=0), strict=True
    ):
        row(wanted, 100 * share, round(100 * kept))


def discover(validation: bool) -> None:
    """Finding classes that are lacking.

    Five of Banking77's intents are left out of the training rows, and looked for among 2,000 test
    rows.
    """
    header("rows learned", "hidden intents with a group among the first ten, by seed")
    for title, train in [("all", "train.csv"), ("10 a class", "train-10shot.csv")]:
        split, found = texts("Banking77", validation, train), []
        for rng in map(np.random.default_rng, range(SEEDS)):
            hidden, pool = (
                rng.choice(np.unique(split.y), 5, False),
                rng.permutation(len(split.y_test)),
            )
            known, X, y = (
                split.only(~np.isin(split.y, hidden)),
                split.X_test[pool],
                split.y_test[pool],
            )
            groups = Classifier().fit(known.X, known.y).discover(X[:POOL])
            found.append(sum(any(np.mean(y[g["rows"]] == k) > 0.5 for g in groups) for k in hidden))
        row(title, ", ".join(map(str, found)))


def tails(validation: bool) -> None:
    """Very many classes.

    Jobs has 1,377 long-tailed classes. Wide memory allows for the heavy tails of real data, so it
    is far too unsure of Gaussian classes.
    """
    rng, splits = np.random.default_rng(0), {"jobs": load("jobs", validation)}
    centres = rng.standard_normal((5000, 384), np.float32)
    y, y_test = np.arange(30_000) % 5000, rng.integers(5000, size=2000)
    X, X_test = (
        centres[k] + 2.5 * rng.standard_normal((len(k), 384), np.float32) for k in (y, y_test)
    )
    splits["5,000 Gaussian classes of 6 rows"] = Split(X, y, X_test, y_test)
    header("%", "memory", "accuracy", "calibration error", "recall of classes of up to 5 rows")
    for name, split in splits.items():
        for memory in ("exact", "compact", "wide"):
            model = Classifier(memory=memory).fit(split.X, split.y)
            right = model.predict(split.X_test) == split.y_test
            rare = np.isin(split.y_test, model.classes_[model.class_count_ <= 5])
            error = calibration_error(model.predict_proba(split.X_test), right)
            row(
                name,
                memory,
                100 * right.mean(),
                error,
                100 * right[rare].mean() if rare.any() else "",
            )


def scale(validation: bool) -> None:
    """Choosing among 100,000 inputs.

    The memory is what each call adds.
    """
    split, rng = texts("Banking77", validation, "train-10shot.csv"), np.random.default_rng(0)
    model = Classifier().fit(split.X, split.y)
    X = split.X_test[rng.integers(len(split.y_test), size=100_000)]
    X += 0.01 * rng.standard_normal(X.shape, np.float32)
    header(f"{X.nbytes / 2**20:.0f} MiB of embeddings", "seconds", "peak MiB")
    for call in (model.predict, model.worth_labelling, model.discover, model.estimate):
        call(X[:2000])
        time = seconds(partial(call, X))
        tracemalloc.start()
        call(X)
        row(call.__name__, time, tracemalloc.get_traced_memory()[1] / 2**20)
        tracemalloc.stop()


if __name__ == "__main__":
    run_part(__doc__, loop, names, strangers, precision, discover, tails, scale)
