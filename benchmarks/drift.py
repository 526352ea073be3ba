"""Streams of periods: following drift, what tasks cost, and what monitoring costs."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from common import DATA, SETS, Split, calibration_error, header, load, row, run_part, seconds
from sklearn.linear_model import LogisticRegression, SGDClassifier

from sumfit import Classifier
from sumfit.linalg import Array, unit_rows

PERIODS, SWAP_AT, SEEDS = 12, 7, 3
INTENTS = ("Banking77", "CLINC150")


def dealt(data: Split, seed: int, periods: int = PERIODS) -> list[Array]:
    return np.array_split(np.random.default_rng(seed).permutation(len(data.y)), periods)


def swaps(data: Split, seed: int) -> dict[str, str]:
    """Five random pairs of classes."""
    ten = np.random.default_rng([seed, 1]).choice(np.unique(data.y), 10, replace=False).tolist()
    return dict(zip(ten, ten[5:] + ten[:5], strict=True))


def renamed(y: Array, names: dict[str, str]) -> Array:
    return np.array([names.get(label, label) for label in y.tolist()])


def stream(data: Split, seed: int, names: dict[str, str]) -> Iterator[tuple[int, Array, Array]]:
    for period, rows in enumerate(dealt(data, seed), 1):
        yield period, data.X[rows], renamed(data.y[rows], names if period >= SWAP_AT else {})


def answers(data: Split, seed: int, names: dict[str, str]) -> tuple[dict[str, Array], list[set]]:
    """By method, the test rows' labels two periods after the swap. Also what ``history`` names."""
    ours, sgd, seen, found = Classifier(), SGDClassifier(random_state=seed), [], {}
    X_test, classes = unit_rows(data.X_test), np.unique(data.y)
    for period, X, y in stream(data, seed, names):
        ours.partial_fit(X, y, task=period)
        sgd.partial_fit(unit_rows(X), y, classes)
        seen.append((unit_rows(X), y))
        if period != SWAP_AT + 2:
            continue
        for half_life in (None, 2, 1):
            title = f"`half_life={half_life}`"
            found[title] = ours.set_params(half_life=half_life).predict(data.X_test)
        found["`SGDClassifier`"] = sgd.predict(X_test)
        for last in (1, 3):
            refit = LogisticRegression(C=100, max_iter=300)
            refit.fit(*map(np.concatenate, zip(*seen[-last:], strict=True)))
            found[f"logistic regression, refit on the last {last}"] = refit.predict(X_test)
    return found, [{move["label"] for move in task["moved"]} for task in ours.history()]


def drift(validation: bool) -> None:
    """Following drift.

    Rows are dealt into 12 periods, and ten intents swap labels from the seventh. This is the
    accuracy % after the ninth, as the mean of three streams.
    """
    for name in INTENTS:
        data, figures, named, alarms = load(name, validation), {}, [], np.zeros(2, int)
        for seed in range(SEEDS):
            names = swaps(data, seed)
            swapped = np.isin(data.y_test, list(names))
            (drifted, moved), (steady, quiet) = (answers(data, seed, own) for own in (names, {}))
            for title in drifted:
                right = drifted[title] == renamed(data.y_test, names)
                alike = steady[title] == data.y_test
                parts = right[swapped], right[~swapped], alike[~swapped]
                figures.setdefault(title, []).append([100 * part.mean() for part in parts])
            named.append(len(moved[SWAP_AT - 1] & names.keys()))
            alarms += sum(map(len, moved)) - named[-1], sum(map(len, quiet))
        header(name, "the ten", "the others", "the others, with no drift")
        for title, runs in figures.items():
            row(title, *np.mean(runs, axis=0))
        print(f"history names {named} of the ten. Other alarms: {alarms[0]}; steady: {alarms[1]}\n")


def steady(validation: bool) -> None:
    """What tasks cost.

    This is the accuracy % (calibration error) with no drift, at the default budget. Each task has a
    twelfth of that, which costs accuracy while there are few with large classes.
    """
    found: dict[str, list[str]] = {}
    for name in SETS:
        data = load(name, validation)

        def scored(model: Classifier, data: Split = data) -> str:
            chances = model.predict_proba(data.X_test)
            right = model.classes_[chances.argmax(axis=1)] == data.y_test
            return f"{100 * right.mean():.1f} ({calibration_error(chances, right):.1f})"

        found.setdefault("no task", []).append(scored(Classifier().fit(data.X, data.y)))
        for count in (1, 3, PERIODS):
            model = Classifier()
            for period, rows in enumerate(dealt(data, 0, count)):
                model.partial_fit(data.X[rows], data.y[rows], task=period)
            found.setdefault(f"{count} named", []).append(scored(model))
        for half_life in (4, 2, 1):
            title = f"{PERIODS} named, `half_life={half_life}`"
            found.setdefault(title, []).append(scored(model.set_params(half_life=half_life)))
    header("tasks", *SETS)
    for title, cells in found.items():
        row(title, *cells)


def expiry(validation: bool) -> None:
    """Tasks that expire.

    There are 200 periods with `keep=6`, each a random twelfth of the rows.
    """
    header("", "width after 12", "after 200", "largest file, MiB", "digest of the last six alone")
    for name in INTENTS:
        data, model, last_six, largest = (
            load(name, validation),
            Classifier(keep=6),
            Classifier(keep=6),
            0,
        )
        for period in range(1, 201):
            rows = dealt(data, period)[0]
            for learner in [model, last_six][: 1 + (period > 194)]:
                learner.partial_fit(data.X[rows], data.y[rows], task=period)
            largest = max(largest, len(model.model_.to_bytes()))
            if period == PERIODS:
                early = model.width_
        row(name, early, model.width_, largest / 2**20, model.digest() == last_six.digest())


def importing(validation: bool) -> None:
    """Learning in tasks.

    This is `sumfit learn` into a model that has rows. Each task that is tested costs a solve.
    """
    header("import", "seconds, no task", "one task", "12 tasks")
    with TemporaryDirectory() as folder:
        cifar, files = load("CIFAR-100"), {}
        for title, copies in [("50,000 embeddings", 1), ("500,000 embeddings", 10)]:
            X = np.tile(cifar.X.astype(np.float16), (copies, 1))
            X += np.random.default_rng(0).random(X.shape, np.float32).astype(np.float16) / 8
            files[title] = Path(folder, "first.npz"), Path(folder, f"{copies}.npz")
            np.savez(
                files[title][1], X=X, y=np.tile(cifar.y, copies), t=np.arange(len(X)) * 12 // len(X)
            )
        np.savez(Path(folder, "first.npz"), X=cifar.X_test, y=cifar.y_test)
        texts = Path(folder, "texts.csv")
        table = pd.read_csv(DATA / "banking77/train.csv").sample(frac=1, random_state=0)
        table.assign(t=np.arange(len(table)) * 12 // len(table)).to_csv(texts, index=False)
        files["10,003 texts"] = DATA / "banking77/test.csv", texts
        for title, (first, second) in files.items():
            times = []
            for start, flags in [
                ([], []),
                (["--task", "0"], ["--task", "1"]),
                (["--task", "a"], ["--task-column", "t"]),
            ]:
                model = Path(folder, "m")
                learn(model, first, *start)
                saved = model.read_bytes()
                times.append(seconds(partial(learn_again, model, saved, second, flags), 2))
                model.unlink()
            row(title, times[0], *(f"{time / times[0]:.2f}x" for time in times[1:]))


def learn_again(model: Path, saved: bytes, data: Path, flags: list[str]) -> None:
    model.write_bytes(saved)
    learn(model, data, *flags)


def learn(*arguments: object) -> None:
    command = [sys.executable, "-m", "sumfit", "learn", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)


if __name__ == "__main__":
    run_part(__doc__, drift, steady, expiry, importing)
