"""The public data that the benchmarks share, and how they print."""

import argparse
import csv
import os
import timeit
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sumfit.encoders import FORMAT_1_TEXT
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import TEXT
from sumfit.linalg import Array

DATA = Path(os.environ.get("SUMFIT_DATA", Path(__file__).parents[2] / "shared" / "data"))
SETS = {
    "Banking77": "banking77-minilm",
    "CLINC150": "clinc150-minilm",
    "DBpedia70": "dbpedia70-minilm",
    "CIFAR-100": "cifar100-dinov2s",
}
TEXT_SETS = {
    **{
        name: (f"texts/{folder}/train.csv", f"texts/{folder}/test.csv")
        for name, folder in [("TREC", "trec"), ("SST-2", "sst2"), ("issues",) * 2, ("jobs",) * 2]
    },
    "Banking77 5-shot": ("banking77/train-5shot.csv", "banking77/test.csv"),
    "Banking77 10-shot": ("banking77/train-10shot.csv", "banking77/test.csv"),
}
EMBEDDED = Path(__file__).parents[1] / "build" / "embedded"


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
    if name in SETS:
        with np.load(DATA / "features" / f"{SETS[name]}.npz") as arrays:
            X, X_test = (arrays[key].astype(np.float32) for key in ("X_train", "X_test"))
            y, y_test = arrays["y_train"], arrays["y_test"]
    else:
        (X, y), (X_test, y_test) = map(embedded, TEXT_SETS[name])
    if not validation:
        return Split(X, y, X_test, y_test)
    held = np.random.default_rng(0).permutation(len(y)) < len(y) // 5
    return Split(X[~held], y[~held], X[held], y[held])


def minilm(texts: list[str], encoder: str = FORMAT_1_TEXT) -> Array:
    """By default the last layer alone, in float32, like the published embeddings."""
    return Encoder.of(encoder, TEXT, None).embed(texts, None, str)


def embedded(file: str, encoder: str = FORMAT_1_TEXT) -> tuple[Array, Array]:
    """A table's texts, embedded once, and its last column as the labels."""
    with (DATA / file).open(newline="", encoding="utf-8") as lines:
        rows = list(csv.DictReader(lines))
    cache = EMBEDDED / f"{encoder}/{file}.npy".replace("/", "-")
    if not cache.exists():
        texts = [r["text"] if "text" in r else f"{r['title']}\n{r['body']}" for r in rows]
        EMBEDDED.mkdir(parents=True, exist_ok=True)
        np.save(cache, minilm(texts, encoder))
    return np.load(cache), np.array([[*row.values()][-1] for row in rows])


def calibration_error(chances: Array, right: Array) -> float:
    """In points, over 15 bins of the best label's probability."""
    confidence = chances.max(axis=1)
    gaps = np.bincount(np.minimum(confidence * 15, 14).astype(int), confidence - right)
    return 100 * np.abs(gaps).sum() / len(right)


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


def run_part(about: str | None, *parts: Callable[[bool], None]) -> None:
    """Run the part that the command line names. Each takes whether to score validation rows."""
    warnings.simplefilter("ignore")
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("part", choices=by_name)
    parser.add_argument("--validation", action="store_true", help="leave the test rows alone")
    given = parser.parse_args()
    by_name[given.part](given.validation)
