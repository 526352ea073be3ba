"""Accuracy by budget, recall of 5-example classes, and accuracy on raw tables."""

import argparse

import numpy as np
from common import SETS, Split, header, load, row, with_rare_classes
from sklearn import datasets
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import StratifiedKFold, cross_val_score

from sumfit import Classifier

SEEDS = range(3)


def accuracy(split: Split, budget: str, seed: int) -> float:
    model = Classifier(budget=budget, seed=seed).fit(split.X, split.y)
    return 100 * model.score(split.X_test, split.y_test)


def rare_recall(split: Split, budget: str, seed: int) -> float:
    split, rare = with_rare_classes(split, seed)
    model = Classifier(budget=budget, seed=seed).fit(split.X, split.y)
    rows = np.isin(split.y_test, rare)
    return 100 * model.score(split.X_test[rows], split.y_test[rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--validation", action="store_true", help="leave the test rows alone")
    splits = [load(name, parser.parse_args().validation) for name in SETS]
    header("%, mean of 3 seeds", *SETS)
    for title, measure in [("accuracy", accuracy), ("recall of 5-example classes", rare_recall)]:
        for budget in ["1MiB", "16MiB"]:
            means = [np.mean([measure(s, budget, seed) for seed in SEEDS]) for s in splits]
            row(f"{title}, {budget}", *means)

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
