"""The public data that the benchmarks share, and how they print."""

import os
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sumfit.core.arrays import Array

DATA = Path(os.environ.get("SUMFIT_DATA", Path(__file__).parents[2] / "shared" / "data"))
SETS = {
    "Banking77": "banking77-minilm",
    "CLINC150": "clinc150-minilm",
    "DBpedia70": "dbpedia70-minilm",
    "CIFAR-100": "cifar100-dinov2s",
}


@dataclass(frozen=True)
class Split:
    X: Array
    y: Array
    X_test: Array
    y_test: Array

    def only(self, rows: Array) -> "Split":
        return Split(self.X[rows], self.y[rows], self.X_test, self.y_test)


def load(name: str, validation: bool = False) -> Split:
    """With ``validation``, a fifth of the training rows stands in for the test rows."""
    with np.load(DATA / "features" / f"{SETS[name]}.npz") as arrays:
        X, y = arrays["X_train"].astype(np.float32), arrays["y_train"]
        if not validation:
            return Split(X, y, arrays["X_test"].astype(np.float32), arrays["y_test"])
    held = np.random.default_rng(0).permutation(len(y)) < len(y) // 5
    return Split(X[~held], y[~held], X[held], y[held])


def with_rare_classes(split: Split, seed: int) -> tuple[Split, Array]:
    """Cut a random fifth of the classes to 5 rows each. Also returns those classes."""
    rng = np.random.default_rng(seed)
    classes = np.unique(split.y)
    rare = rng.choice(classes, len(classes) // 5, replace=False)
    keep = ~np.isin(split.y, rare)
    for label in rare:
        keep[rng.choice(np.flatnonzero(split.y == label), 5, replace=False)] = True
    return split.only(keep), rare


def batches(y: Array, arrival: str, seed: int = 0) -> list[Array]:
    """Row numbers: 10 tasks of ``whole`` classes, 100 ``mixed`` batches, or 8 mixed ``shards``."""
    rng = np.random.default_rng(seed)
    if arrival == "whole":
        return [
            np.flatnonzero(np.isin(y, task))
            for task in np.array_split(rng.permutation(np.unique(y)), 10)
        ]
    return np.array_split(rng.permutation(len(y)), {"mixed": 100, "shards": 8}[arrival])


def seconds(job: Callable[[], object], repeats: int = 1) -> float:
    """The shortest of some runs."""
    return min(timeit.repeat(job, number=1, repeat=repeats))


def header(*cells: str) -> None:
    row(*cells)
    print("|" + "---|" * len(cells))


def row(*cells: object) -> None:
    texts = (f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(texts) + " |", flush=True)
