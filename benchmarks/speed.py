"""Speed and memory on one machine, each as a ratio within one run. Reads memory from /proc."""

import argparse
import csv
import json
import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import DATA, header, load, row, seconds
from scipy.linalg import blas, lapack

import sumfit
from sumfit.core.arrays import Array
from sumfit.core.budget import parse_size
from sumfit.inputs.encoder import Encoder
from sumfit.inputs.kinds import TEXT
from sumfit.inputs.networks import FORMAT_1_TEXT

ROWS, WIDTH = 5000, 8192
TRAIN = DATA / "banking77" / "train.csv"

MEASURED = """
import json, re, sys, time
import sumfit.cli, sumfit.cluster, sumfit.model.answers
def kib(key): return int(re.findall(key + r":\\s*(\\d+)", open("/proc/self/status").read())[0])
before, start = kib("VmRSS"), time.perf_counter()
for command in json.loads(sys.argv[1]):
    try: sumfit.cli.main(command)
    except SystemExit as stop: assert not stop.code
print(time.perf_counter() - start, 1024 * (kib("VmHWM") - before))
"""


def task() -> tuple[Array, Array]:
    data = load("Banking77")
    rows = np.random.default_rng(0).permutation(len(data.y))[:ROWS]
    return data.X[rows], data.y[rows]


def learn_and_solve(x: Array, y: Array) -> None:
    sumfit.Classifier(memory="wide", width=WIDTH).fit(x, y).predict(x[:1])


def texts_of(path: Path) -> tuple[list[str], list[str]]:
    with path.open(newline="") as file:
        rows = list(csv.reader(file))[1:]
    return [text for text, _ in rows], [label for _, label in rows]


def python(*arguments: object) -> str:
    return subprocess.run(
        [sys.executable, *map(str, arguments)], check=True, capture_output=True, text=True
    ).stdout


def arithmetic(folder: Path) -> None:
    x, y = task()
    square = np.asfortranarray(np.random.default_rng(0).random((4096, 4096), np.float32))
    rate = 2 * 4096**3 / seconds(lambda: blas.sgemm(1, square, square), 3)
    limit = (ROWS * WIDTH**2 + WIDTH**3 / 3 + 2 * ROWS * x.shape[1] * WIDTH) / rate
    took = seconds(lambda: learn_and_solve(x, y), 3)
    row(
        f"5,000 rows at width 8,192; the limit at {rate / 1e9:.0f} GFLOPS",
        f"{took:.2f} s",
        f"{limit:.2f} s",
        f"{took / limit:.2f}",
    )

    data = load("Banking77")
    model = sumfit.Classifier(memory="wide").fit(data.X, data.y)
    model.predict(x[:1])
    rows = np.random.default_rng(0).permutation(len(data.y_test))[:400, None]
    took = seconds(
        lambda: [model.partial_fit(data.X_test[r], data.y_test[r]).predict(x[:1]) for r in rows]
    ) / len(rows)
    side = square[: model.width_, : model.width_]
    matrix = blas.ssyrk(1, side) + np.eye(len(side), dtype=np.float32)
    copies = [matrix.copy(order="F") for _ in range(5)]
    factorising = seconds(lambda: lapack.spotrf(copies.pop(), overwrite_a=True, clean=False), 5)
    row(
        "one row and a prediction, mean of 400; one Cholesky",
        f"{1e3 * took:.1f} ms",
        f"{1e3 * factorising:.1f} ms",
        f"{took / factorising:.2f}",
    )


def memories(folder: Path) -> None:
    """Exact memory against wide memory, at the default budget."""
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


def text(folder: Path) -> None:
    (texts, labels), encoder = texts_of(TRAIN), Encoder.of(TEXT.default_encoder, TEXT, None)
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *zip(texts, labels, strict=True)])
    jobs = (partial(python, "-m", "sumfit", "learn", folder / m, folder / "rows.csv") for m in "lm")
    alone = partial(encoder.embed, texts, None, str)
    bare, took = np.min([[seconds(alone), seconds(job)] for job in jobs], axis=0)
    row(
        "`learn` on 10,003 texts, start to end; the encoder alone",
        f"{took:.1f} s",
        f"{bare:.1f} s",
        f"{bare / took:.0%} of its rate",
    )
    script = (
        "from sumfit.inputs.encoder import *; Encoder.of(%r, None, None).embed(['hi'], None, str)"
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
    """Needs scikit-learn-intelex and adaptive-classifier, which sumfit does not depend on."""
    from adaptive_classifier import AdaptiveClassifier
    from sklearn.linear_model import RidgeClassifier
    from sklearnex.linear_model import IncrementalRidge

    x, y = task()
    expand = (
        sumfit.Classifier(memory="wide", width=WIDTH).fit(x[:1], y[:1]).model_.summary.expansion
    )
    onehot, probe = (y[:, None] == np.unique(y)).astype(np.float32), expand(x[:1])
    jobs = {
        "sumfit": lambda: learn_and_solve(x, y),
        "`RidgeClassifier`": lambda: RidgeClassifier(1e4).fit(expand(x), y).predict(probe),
        "`IncrementalRidge`": lambda: (
            IncrementalRidge(alpha=1e4).partial_fit(expand(x), onehot).predict(probe)
        ),
    }
    ours, *others = np.min([[seconds(job, 2) for job in jobs.values()] for _ in range(2)], axis=0)
    for name, theirs in zip(list(jobs)[1:], others, strict=True):
        row(
            f"5,000 rows at width 8,192; {name}",
            f"{ours:.2f} s",
            f"{theirs:.2f} s",
            f"{ours / theirs:.2f}",
        )
    texts, labels = texts_of(TRAIN)
    ours = seconds(
        lambda: (
            sumfit.Classifier(FORMAT_1_TEXT, memory="wide").fit(texts, labels).predict(texts[:1])
        )
    )
    rival = AdaptiveClassifier("sentence-transformers/all-MiniLM-L6-v2", use_onnx=False)

    def adapt() -> None:
        for rows in np.array_split(np.arange(len(texts)), 7):
            rival.add_examples([texts[r] for r in rows], [labels[r] for r in rows])

    theirs = seconds(adapt)
    row(
        "Banking77 from text; adaptive-classifier, in 7 calls",
        f"{ours:.1f} s",
        f"{theirs:.1f} s",
        f"{ours / theirs:.2f}",
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (arithmetic, memories, text, scale, rivals)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](Path(scratch))
