"""Accuracy by budget, recall of 5-example classes, and accuracy on raw tables."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from common import SETS, Split, batches, header, load, row, with_rare_classes
from sklearn import datasets
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import StratifiedKFold, cross_val_score

import sumfit
from sumfit import Classifier

SEEDS = range(3)


def fitted(split: Split, memory: str, budget: str, seed: int, arrival: str = "whole") -> Classifier:
    """Classes whole in 10 tasks, 100 mixed batches with a save and load after each, or 8 shards."""
    model = Classifier(budget=budget, memory=memory, seed=seed)
    with TemporaryDirectory() as folder:
        for rows in batches(split.y, arrival, seed):
            if arrival == "shards":
                model.merge(clone(model).fit(split.X[rows], split.y[rows]))
            else:
                model.partial_fit(split.X[rows], split.y[rows])
            if arrival == "mixed":
                model.save(Path(folder, "model"))
                model = sumfit.load(Path(folder, "model"))
    return model


def accuracy(split: Split, *how: Any) -> float:
    return 100 * fitted(split, *how).score(split.X_test, split.y_test)


def rare_recall(split: Split, memory: str, budget: str, seed: int) -> float:
    split, rare = with_rare_classes(split, seed)
    rows = np.isin(split.y_test, rare)
    return 100 * fitted(split, memory, budget, seed).score(split.X_test[rows], split.y_test[rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--validation", action="store_true", help="leave the test rows alone")
    splits = [load(name, parser.parse_args().validation) for name in SETS]
    header("%, mean of 3 seeds", *SETS)
    for title, measure in [("accuracy", accuracy), ("recall of 5-example classes", rare_recall)]:
        for form in [("exact", "1MiB"), ("exact", "16MiB"), ("compact", "1MiB")]:
            means = [np.mean([measure(s, *form, seed) for seed in SEEDS]) for s in splits]
            row(f"{title}: {' '.join(form)}", *(f"{mean:.2f}" for mean in means))
    for arrival in ["mixed", "shards"]:
        found = [accuracy(split, "compact", "1MiB", 0, arrival) for split in splits]
        row(f"accuracy: compact 1MiB, {arrival}, one seed", *(f"{value:.2f}" for value in found))

    names = ["iris", "wine", "breast_cancer", "digits"]
    tables = [getattr(datasets, f"load_{name}")(return_X_y=True) for name in names]
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    print()
    header("accuracy %, 5 folds", *names)
    for model in [Classifier(), LinearDiscriminantAnalysis()]:
        scores = [100 * cross_val_score(model, X, y, cv=folds).mean() for X, y in tables]
        row(type(model).__name__, *scores)


if __name__ == "__main__":
    main()
