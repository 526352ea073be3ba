"""Calibration, out-of-scope detection, corrections and multi-label learning, at the defaults."""

import json
import warnings

import numpy as np
from common import DATA, SETS, Split, calibration_error, header, load, minilm, row
from sklearn.metrics import roc_auc_score

from sumfit import Classifier
from sumfit.linalg import Array

MEMORIES = ("exact", "compact")


def miscalibration(model: Classifier, X: Array, y: Array) -> float:
    return calibration_error(model.predict_proba(X), model.predict(X) == y)


def calibration(data: Split, memory: str) -> dict[str, float]:
    rng = np.random.default_rng(0)
    five = np.concatenate(
        [rng.choice(np.flatnonzero(data.y == c), 5, False) for c in np.unique(data.y)]
    )
    few = Classifier(memory=memory).fit(data.X[five], data.y[five])
    model = Classifier(memory=memory).fit(data.X, data.y)
    found = {
        "with 5 rows a class": miscalibration(few, data.X_test, data.y_test),
    }
    sample, rest = np.array_split(rng.permutation(len(data.y_test)), 2)
    X, y = data.X_test[rest], data.y_test[rest]
    sets = model.calibrate(data.X_test[sample], data.y_test[sample]).predict_sets(X, 0.97)
    return found | {
        "after calibrate": miscalibration(model, X, y),
        "coverage of 97% sets": 100 * np.mean([t in s for t, s in zip(y, sets, strict=True)]),
        "lost at abstain=0.05": 100 * np.mean([a is None for a in model.predict(X, abstain=0.05)]),
    }


def at_the_edges(data: Split, memory: str) -> dict[str, str]:
    """Coverage of 95% sets and the share lost at 0.05, after the most change that is tolerated."""
    rng = np.random.default_rng(0)
    classes, sample = rng.permutation(np.unique(data.y)), rng.random(len(data.y_test)) < 0.5
    old, rank = classes[: -(len(classes) // 5)], np.zeros(len(data.y), int)
    for label in classes:
        rank[data.y == label] = rng.permutation((data.y == label).sum())
    known = np.isin(data.y, old)
    first, more = known & (rank < 20), np.flatnonzero(known & (rank >= 20))
    changes = {
        "no change": ("partial_fit", []),
        "a fifth of the classes new, with 5 rows each": ("partial_fit", ~known & (rank < 5)),
        "a quarter of the rows forgotten": ("forget", known & (rank < 5)),
        "up to four times the rows": ("partial_fit", more[rank[more] < 80]),
    }
    held, found = sample & np.isin(data.y_test, old), {}
    for title, (call, rows) in changes.items():
        model = Classifier(memory=memory).fit(data.X[first], data.y[first])
        model.calibrate(data.X_test[held], data.y_test[held])
        if call != "forget" or model.model_.sums.can_forget:
            if len(rows):
                getattr(model, call)(data.X[rows], data.y[rows])
            rest = ~sample & np.isin(data.y_test, model.classes_)
            X, y = data.X_test[rest], data.y_test[rest]
            covered = np.mean([t in s for t, s in zip(y, model.predict_sets(X), strict=True)])
            lost = np.mean([answer is None for answer in model.predict(X, abstain=0.05)])
            found[title] = f"{100 * covered:.1f}, {100 * lost:.1f}"
    return found


def scope(memory: str) -> float:
    data, strangers = load("CLINC150"), np.load(DATA / "features/clinc150-minilm.npz")["X_oos"]
    scores = (
        Classifier(memory=memory)
        .fit(data.X, data.y)
        .out_of_scope(np.vstack([data.X_test, strangers]))
    )
    return roc_auc_score(np.arange(len(scores)) >= len(data.X_test), scores)


def corrections(memory: str, seed: int) -> tuple[int, float]:
    """How many of 50 corrections, made one at a time, hold, and other rows' change in points."""
    data = load("Banking77")
    model = Classifier(memory=memory, seed=seed).fit(data.X, data.y)
    before = model.predict(data.X_test) == data.y_test
    fixed = np.random.default_rng(seed).choice(np.flatnonzero(~before), 50, replace=False)
    for at in fixed:
        model.correct(data.X_test[[at]], data.y_test[[at]])
    after = model.predict(data.X_test) == data.y_test
    return after[fixed].sum(), 100 * (
        np.delete(after, fixed).mean() - np.delete(before, fixed).mean()
    )


def multilabel() -> None:
    """A third of the labels at a time come late: they are left off the first 80% of the rows."""
    train, test = (
        [json.loads(line) for line in (DATA / f"nlupp/{name}.jsonl").open()]
        for name in ("train", "test")
    )
    train = [train[n] for n in np.random.default_rng(0).permutation(len(train))]
    X, X_test = (minilm([r["text"] for r in rows]) for rows in (train, test))
    y, y_test = ([set(r["intents"]) for r in rows] for rows in (train, test))
    names, cut = sorted(set().union(*y)), len(y) * 4 // 5
    whole = Classifier().fit(X, list(map(list, y)))
    row("micro-F1 on NLU++", f"{whole.score(X_test, list(map(list, y_test))):.3f}")
    counts = np.zeros((2, 3))
    for late in (set(names[n::3]) for n in range(3)):
        model = Classifier().fit(
            X, [list(own - late if n < cut else own) for n, own in enumerate(y)]
        )
        for tally, answers in zip(
            counts, (whole.predict(X_test), model.predict(X_test)), strict=True
        ):
            for given, true in zip(answers, y_test, strict=True):
                tally += len(late & true & set(given)), len(late & true), len(late & set(given))
    for title, (found, true, given) in zip(("from the start", "late"), counts, strict=True):
        row(f"recall, precision of labels used {title}", f"{found / true:.2f}, {found / given:.2f}")


def main() -> None:
    """Confidence, corrections and several labels.

    In the first table, the first two rows are calibration errors, and the last three calibrate on
    half of the test rows. In the second, a model of 20 rows a class is calibrated and then changed
    as far as a calibration lasts: each cell has the coverage of 95% sets, and the share lost at
    `abstain=0.05`. In the last, a third of the labels at a time are left off the first 80% of the
    rows.
    """
    warnings.filterwarnings("ignore", "Every prediction set")
    header("%, exact / compact", *SETS)
    found = [[calibration(data, memory) for memory in MEMORIES] for data in map(load, SETS)]
    for figure in found[0][0]:
        row(figure, *(" / ".join(f"{own[figure]:.1f}" for own in pair) for pair in found))
    print()
    header("% covered, % lost; exact / compact", *SETS)
    edges = [[at_the_edges(data, memory) for memory in MEMORIES] for data in map(load, SETS)]
    for title in edges[0][0]:
        row(title, *(" / ".join(own[title] for own in pair if title in own) for pair in edges))
    print()
    header("", *MEMORIES)
    row("out-of-scope AUROC, CLINC150", *(f"{scope(memory):.3f}" for memory in MEMORIES))
    runs = [[corrections(memory, seed) for seed in range(3)] for memory in MEMORIES]
    row(
        "of 50 corrections, held, by seed",
        *(", ".join(str(held) for held, _ in own) for own in runs),
    )
    row("change on other rows, points", *(", ".join(f"{c:+.2f}" for _, c in own) for own in runs))
    print()
    header("", "wide")
    multilabel()


if __name__ == "__main__":
    main()
