"""Accuracy and confidence at the defaults, beside what a user might do instead."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from common import (
    SETS,
    TEXT_SETS,
    Split,
    batches,
    calibration_error,
    header,
    load,
    row,
    run_part,
    with_rare_classes,
)
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

import sumfit
from sumfit import ACIL, Classifier, RanPAC
from sumfit.linalg import unit_rows

FORMS = [("exact", "16MiB"), ("exact", "1MiB"), ("compact", "1MiB"), ("wide", "16MiB")]


def fitted(model: Any, split: Split, arrival: str = "whole") -> Any:
    """Classes whole in 10 tasks, 100 mixed batches with a save and load after each, or 8 shards."""
    with TemporaryDirectory() as folder:
        for rows in filter(len, batches(split.y, arrival)):
            if arrival == "shards":
                model.merge(clone(model).fit(split.X[rows], split.y[rows]))
            else:
                model.partial_fit(split.X[rows], split.y[rows])
            if arrival == "mixed":
                model.save(Path(folder, "model"))
                model = sumfit.load(Path(folder, "model"))
    return model


def accuracy(model: Any, split: Split) -> float:
    return 100 * float(np.mean(model.predict(split.X_test) == split.y_test))


def nearest_mean(split: Split) -> float:
    classes, x = np.unique(split.y), unit_rows(split.X)
    means = unit_rows(np.array([x[split.y == label].mean(axis=0) for label in classes]))
    return 100 * float(np.mean(classes[(split.X_test @ means.T).argmax(axis=1)] == split.y_test))


def logistic(split: Split) -> float:
    """On unit rows. The penalty is chosen on a held-out fifth of the distinct training rows."""
    x, x_test = (unit_rows(part).astype(np.float32) for part in (split.X, split.X_test))
    held = np.random.default_rng(0).permutation(len(x))[np.unique(x @ x[0], return_inverse=True)[1]]
    held, model = held % 5 == 0, LogisticRegression(max_iter=300)
    scores = {
        c: model.set_params(C=c).fit(x[~held], split.y[~held]).score(x[held], split.y[held])
        for c in (1, 10, 100)
    }
    best = model.set_params(C=max(scores, key=scores.__getitem__))
    return 100 * best.fit(x, split.y).score(x_test, split.y_test)


def forms(validation: bool) -> None:
    """Memories.

    Texts are embedded by the last layer of MiniLM, and images by DINOv2-small at 112 pixels. Each
    cell has the accuracy and, in brackets, the calibration error with no `calibrate`. TREC's test
    rows are easier than its training rows.
    """
    header("%", *map(" ".join, FORMS), "the default's estimate")
    for name in [*SETS, *TEXT_SETS]:
        split = load(name, validation)
        models = [Classifier(memory=memory, budget=budget) for memory, budget in FORMS]
        right = [m.fit(split.X, split.y).predict(split.X_test) == split.y_test for m in models]
        cells = (
            f"{100 * own.mean():.1f} ({calibration_error(m.predict_proba(split.X_test), own):.1f})"
            for m, own in zip(models, right, strict=True)
        )
        estimate = models[0].estimate()["accuracy"]
        row(name, *cells, 100 * estimate if estimate else "none")


def rivals(validation: bool) -> None:
    """Other learners on those embeddings.

    Logistic regression gets all the rows at once, with C chosen from 1, 10 and 100 on a held-out
    fifth. ACIL and RanPAC learn 10 tasks at width 2,000, which takes 16 MiB. At its published 385
    MiB, the authors' RanPAC head scores 93.4, 95.8, 91.6 and 74.0 on the first four.
    """
    header("accuracy %", "logistic regression", "nearest mean", "ACIL", "RanPAC")
    for name in [*SETS, *TEXT_SETS]:
        split = load(name, validation)
        heads = (accuracy(fitted(head(width=2000), split), split) for head in (ACIL, RanPAC))
        row(name, logistic(split), nearest_mean(split), *heads)


def rare(validation: bool) -> None:
    """Rare classes, and the order of rows.

    A random fifth of the classes is cut to 5 rows. "Mixed" is 100 shuffled batches with a save and
    load after each, and "shards" is 8 models merged.
    """
    splits = [load(name, validation) for name in SETS]
    header("%", *SETS)
    for memory, budget in FORMS:
        recalls = []
        for split, classes in map(partial(with_rare_classes, seed=0), splits):
            rows = np.isin(split.y_test, classes)
            model = Classifier(memory=memory, budget=budget).fit(split.X, split.y)
            recalls.append(100 * model.score(split.X_test[rows], split.y_test[rows]))
        row(f"recall of 5-example classes: {memory} {budget}", *recalls)
    for arrival in ["mixed", "shards"]:
        compact = partial(Classifier, memory="compact", budget="1MiB")
        found = [accuracy(fitted(compact(), split, arrival), split) for split in splits]
        row(f"accuracy: compact 1MiB, {arrival}", *found)


def awkward_sets(validation: bool) -> Iterator[tuple[str, Split]]:
    rng = np.random.default_rng(0)
    for name, few in [("Banking77", 10), ("TREC", 100)]:
        split = load(name, validation)
        classes, own = np.unique(split.y, return_inverse=True)
        rank = np.zeros(len(own), int)
        for place in range(len(classes)):
            rank[own == place] = rng.permutation((own == place).sum())
        noisy = np.where(rng.random(len(own)) < 0.3, rng.choice(classes, len(own)), split.y)
        yield f"{name}, 30% of labels random", Split(split.X, noisy, split.X_test, split.y_test)
        rows = np.flatnonzero(rank < few)
        copies = np.repeat(rows, rng.integers(1, 20, len(rows)))
        yield f"{name}, {few} rows a class, copied 1 to 19 times", split.only(copies)
        shares = 0.02 ** (np.arange(len(classes)) / (len(classes) - 1))
        skewed = split.only(rank < np.maximum(3, np.bincount(own) * shares)[own])
        tested = rng.random(len(split.y_test)) < shares[np.searchsorted(classes, split.y_test)]
        yield (
            f"{name}, classes thinned up to 50 times",
            Split(skewed.X, skewed.y, split.X_test[tested], split.y_test[tested]),
        )


def awkward(validation: bool) -> None:
    """Spoiled training rows.

    Logistic regression wins where noise swells a small class, which the default prior then favours.
    It also wins, by 1 to 3 points on held-out training rows and by 8 or so among three small
    classes, where several inputs of one class are each copied hundreds of times.
    """
    header("accuracy %", "sumfit", "logistic regression", "nearest mean")
    for title, split in awkward_sets(validation):
        ours = accuracy(Classifier().fit(split.X, split.y), split)
        row(title, ours, logistic(split), nearest_mean(split))
    rng = np.random.default_rng(0)
    for classes, dim, noise in [(10_000, 384, 1.5), (5000, 4096, 2), (10, 4096, 8)]:
        centres = rng.standard_normal((classes, dim), np.float32)
        y, y_test = np.arange(max(3 * classes, 300)) % classes, rng.integers(classes, size=1000)
        x, x_test = (
            centres[own] + noise * rng.standard_normal((len(own), dim), np.float32)
            for own in (y, y_test)
        )
        split = Split(x, y, x_test, y_test)
        ours = accuracy(Classifier().fit(x, y), split)
        row(f"{classes:,} Gaussian classes of {dim:,} numbers", ours, "", nearest_mean(split))
    split = load("SST-2", validation)
    coin = Classifier().fit(split.X, rng.integers(2, size=len(split.y)))
    print(f"\nMean confidence on coin flips: {coin.predict_proba(split.X_test).max(1).mean():.1%}")


if __name__ == "__main__":
    run_part(__doc__, forms, rivals, rare, awkward)
