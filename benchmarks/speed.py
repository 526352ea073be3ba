"""Speed and memory on one machine, each as a ratio within one run. Reads memory from /proc."""

import argparse
import csv
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from common import DATA, header, load, row, seconds
from sklearn.linear_model import LogisticRegression, RidgeClassifier, SGDClassifier

import sumfit
from sumfit.encoders import MINILM
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import TEXT
from sumfit.errors import parse_size
from sumfit.linalg import unit_rows

TRAIN = DATA / "banking77" / "train.csv"

MEASURED = """
import json, re, sys, time
import sumfit.cli.changes, sumfit.cli.predictions, sumfit.cluster
def kib(key): return int(re.findall(key + r":\\s*(\\d+)", open("/proc/self/status").read())[0])
before, start = kib("VmRSS"), time.perf_counter()
for command in json.loads(sys.argv[1]):
    try: sumfit.cli.main(command)
    except SystemExit as stop: assert not stop.code
print(time.perf_counter() - start, 1024 * (kib("VmHWM") - before))
"""


def texts_of(path: Path) -> tuple[list[str], list[str]]:
    with path.open(newline="") as file:
        rows = list(csv.reader(file))[1:]
    return [text for text, _ in rows], [label for _, label in rows]


def python(*arguments: object) -> str:
    return subprocess.run(
        [sys.executable, *map(str, arguments)], check=True, capture_output=True, text=True
    ).stdout


def memories(folder: Path) -> None:
    """Exact and wide memory.

    On rows of 384 numbers. Exact memory learns faster, but factorises its covariance and tests
    itself again after any change.
    """
    data, images = load("Banking77"), load("CIFAR-100")
    few, rng = np.isin(data.y, np.unique(data.y)[:20]), np.random.default_rng(0)
    many = np.tile(rng.permutation(len(images.y)), 20)
    million = images.X.astype(np.float16)[many], images.y[many]

    def times(memory: str) -> dict[str, float]:
        new = partial(sumfit.Classifier, memory=memory)
        new().fit(data.X[few], data.y[few]).save(folder / memory)
        cold, model = [sumfit.load(folder / memory) for _ in range(5)], new().fit(data.X, data.y)
        model.predict(data.X[:1])
        rows = iter(np.arange(0, len(data.y_test), 30)[:, None])

        def learn_one() -> None:
            for own in islice(rows, 50):
                model.partial_fit(data.X_test[own], data.y_test[own]).predict(data.X[:1])

        return {
            "a cold solve of 20 classes": seconds(lambda: cold.pop().predict(data.X[:1]), 5),
            "one more row and a prediction, 77 classes": seconds(learn_one, 2) / 50,
            "predicting 3,080 rows": seconds(lambda: model.predict(data.X_test), 2),
            "learning a million rows of 100 classes": seconds(lambda: new().fit(*million)),
        }

    exact, wide = times("exact"), times("wide")
    header("Job", "exact", "wide", "Ratio")
    for job, took in exact.items():
        row(job, f"{took:.3g} s", f"{wide[job]:.3g} s", f"{took / wide[job]:.2f}")


def median_ms(job: Callable[[int], object], repeats: int) -> float:
    """The median time of a job, which is given the number of its run."""
    return 1e3 * float(np.median([seconds(partial(job, n)) for n in range(repeats)]))


def streams(folder: Path) -> None:
    """Small models.

    On MiniLM's 768 numbers for Banking77, in memory and at the default budget.
    """
    encoder, rng = Encoder.of(MINILM, TEXT, None), np.random.default_rng(0)
    (X, y), (fresh, truth) = (
        (encoder.embed(texts, None, str), np.array(labels))
        for texts, labels in map(texts_of, [TRAIN, TRAIN.with_name("test.csv")])
    )

    def figures(rows: np.ndarray) -> list[object]:
        model, path = sumfit.Classifier().fit(X[rows], y[rows]), folder / str(len(rows))
        known = rng.permutation(np.flatnonzero(np.isin(truth, model.classes_)))[:, None]
        model.save(path).predict(fresh)
        times = [
            median_ms(lambda n: sumfit.load(path).predict(fresh[known[n]]), 15),
            median_ms(lambda n: model.predict(fresh[known[n]]), 500),
            median_ms(lambda n: model.predict(fresh), 3),
            median_ms(
                lambda n: model.partial_fit(fresh[known[n]], truth[known[n]]).predict(
                    fresh[known[-n - 1]]
                ),
                30,
            ),
        ]
        return [f"{path.stat().st_size / 2**20:.2f}", *(f"{time:.3g}" for time in times)]

    jobs = "Load and predict", "Predict one row", "3,080 rows", "One more row, and a prediction"
    header("Classes", "Rows", "File, MiB", *(f"{job}, ms" for job in jobs))
    for each in (5, 50):
        rows = np.concatenate([np.flatnonzero(y == k)[:each] for k in np.unique(y)[1:21]])
        row(20, f"{len(rows):,}", *figures(rows))
    row(77, f"{len(y):,}", *figures(np.arange(len(y))))
    table = pd.read_csv(DATA / "tables" / "adult" / "train.csv")
    classes = table.pop("class")
    model = sumfit.Classifier().fit(table[300:], classes[300:])
    calls = [(table[n : n + 1], classes[n : n + 1]) for n in range(300)]
    took = median_ms(lambda n: model.partial_fit(*calls[n]), 300)
    print(f"\nOne row of a data frame into the adult table: {took:.1f} ms.")


def lessons(folder: Path) -> None:
    """One more row.

    These are milliseconds, without and with a prediction after it. The classes are Gaussian, with
    20 rows of 768 numbers each. Among few classes, the online learners answer sooner. It needs
    river.
    """
    from river.linear_model import SoftmaxRegression

    def times(classes: int) -> list[str]:
        rng, y = np.random.default_rng(0), np.arange(20 * classes + 20) % classes
        X = rng.normal(size=(classes, 768))[y] + 1.5 * rng.normal(size=(len(y), 768))
        X = unit_rows(X / np.arange(1, 769) ** 0.4).astype(np.float32)
        ours, river = sumfit.Classifier().fit(X[20:], y[20:]), SoftmaxRegression()
        sgd = SGDClassifier().partial_fit(X[-classes:], y[-classes:], range(classes))
        for label in range(classes):
            river.learn_one({}, label)
        rows = [dict(enumerate(x.tolist())) for x in X[:20]]
        learners = [
            *(
                (lambda n, m=m: m.partial_fit(X[[n]], y[[n]]), lambda n, m=m: m.predict(X[[-n]]))
                for m in (ours, sgd)
            ),
            (lambda n: river.learn_one(rows[n], y[n]), lambda n: river.predict_one(rows[-n])),
        ]
        steps = (
            [[seconds(partial(step, n)) for step in pair] for n in range(9)] for pair in learners
        )
        medians = (1e3 * np.median(np.cumsum(each, axis=1), axis=0) for each in steps)
        return [f"{alone:,.0f} / {both:,.0f}" for alone, both in medians]

    header("Classes", "sumfit", "`SGDClassifier`", "river's `SoftmaxRegression`")
    for classes in (20, 200, 2000):
        row(f"{classes:,}", *times(classes))


def text(folder: Path) -> None:
    """Texts, from start to end.

    With the default pair of encoders, and 77 classes.
    """
    (texts, labels), encoder = texts_of(TRAIN), Encoder.of(TEXT.default_encoder, TEXT, None)
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *zip(texts, labels, strict=True)])
    jobs = (partial(python, "-m", "sumfit", "learn", folder / m, folder / "rows.csv") for m in "lm")
    alone = partial(encoder.embed, texts, None, str)
    bare, took = np.min([[seconds(alone), seconds(job)] for job in jobs], axis=0)
    header("Job; and what it is compared with", "sumfit", "The other", "Ratio")
    row(
        "`learn` on 10,003 texts, start to end; the encoder alone",
        f"{took:.1f} s",
        f"{bare:.1f} s",
        f"{bare / took:.0%} of its rate",
    )
    script = (
        "from sumfit.encoders.encoder import *; Encoder.of(%r, None, None).embed(['hi'], None, str)"
    )
    bare = seconds(lambda: python("-c", script % TEXT.default_encoder), 5)
    took = seconds(lambda: python("-m", "sumfit", "predict", folder / "m", "hi"), 5)
    row(
        "`predict` from cold; loading the encoder and embedding",
        f"{took:.2f} s",
        f"{bare:.2f} s",
        f"{took / bare:.2f}",
    )


def scale(folder: Path) -> None:
    """Rows and memory.

    Each run learns an `.npz` of 384 columns and 100 classes, saves, loads and evaluates. An
    encoder's memory comes on top.
    """
    data = load("CIFAR-100")
    np.savez(folder / "test.npz", X=data.X_test[:2000], y=data.y_test[:2000])
    header("Rows", "Memory", "Budget", "Seconds", "Peak memory above the imports", "In budgets")
    runs = [
        ("exact", "16MiB", 20),
        *(("exact", budget, 2) for budget in ("16MiB", "1MiB", "64MiB")),
        ("wide", "16MiB", 2),
        ("compact", "1MiB", 2),
    ]
    for number, (memory, budget, copies) in enumerate(runs):
        rows = np.tile(np.random.default_rng(0).permutation(len(data.y)), copies)
        np.savez(folder / "rows.npz", X=data.X.astype(np.float16)[rows], y=data.y[rows])
        model = str(folder / f"m{number}")
        commands = [
            ["learn", model, str(folder / "rows.npz"), "--memory", memory, "--budget", budget],
            ["evaluate", model, str(folder / "test.npz")],
        ]
        took, peak = map(float, python("-c", MEASURED, json.dumps(commands)).split()[-2:])
        row(
            f"{len(rows):,}",
            memory,
            budget,
            took,
            f"{peak / 2**20:.0f} MiB",
            peak / parse_size(budget),
        )


def rivals(folder: Path) -> None:
    """Against other learners.

    On CIFAR-100's embeddings, at the default budget. Learning includes the first prediction, which
    solves the readout. Logistic regression has C = 10, and the other two their defaults.
    """
    data = load("CIFAR-100")
    X, X_test = unit_rows(data.X).astype(np.float32), unit_rows(data.X_test).astype(np.float32)
    learners = {
        "sumfit": sumfit.Classifier(),
        "sumfit, wide": sumfit.Classifier(memory="wide"),
        "`LogisticRegression`": LogisticRegression(C=10, max_iter=300),
        "`RidgeClassifier`": RidgeClassifier(),
        "`SGDClassifier`": SGDClassifier(random_state=0),
    }
    header("CIFAR-100", "Accuracy %", "Learning 50,000 rows", "One more, and a prediction")
    for name, own in learners.items():
        learning = seconds(lambda: own.fit(X, data.y).predict(X[:1]))  # noqa: B023
        accuracy, more = 100 * own.score(X_test, data.y_test), "all again"
        if hasattr(own, "partial_fit"):

            def learn_one(n: int, own=own) -> None:
                own.partial_fit(X_test[[n]], data.y_test[[n]]).predict(X[:1])

            more = f"{median_ms(learn_one, 20):.0f} ms"
        row(name, accuracy, f"{learning:.1f} s", more)


def adaptive(folder: Path) -> None:
    """Needs adaptive-classifier, which sumfit does not depend on. Each learns in 7 calls."""
    from adaptive_classifier import AdaptiveClassifier

    texts, labels = texts_of(TRAIN)
    calls = [
        ([texts[r] for r in rows], [labels[r] for r in rows])
        for rows in np.array_split(np.arange(len(texts)), 7)
    ]
    own, rival = sumfit.Classifier(MINILM), AdaptiveClassifier(MINILM, use_onnx=False)
    ours = seconds(lambda: [own.partial_fit(*call) for call in calls][-1].predict(texts[:1]))
    theirs = seconds(lambda: [rival.add_examples(*call) for call in calls])
    row(
        "10,003 texts in 7 calls; adaptive-classifier",
        f"{ours:.1f} s",
        f"{theirs:.1f} s",
        f"{ours / theirs:.2f}",
    )


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (rivals, streams, lessons, memories, text, adaptive, scale)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](Path(scratch))
