"""Calibration, out-of-scope detection, corrections and multi-label learning, at the defaults."""

import json
import warnings

import numpy as np
from common import DATA, SETS, Split, header, load, row
from sklearn.metrics import roc_auc_score

from sumfit import Classifier
from sumfit.core.arrays import Array

MEMORIES = ("exact", "compact")


def calibration_error(model: Classifier, X: Array, y: Array) -> float:
    chances = model.predict_proba(X)
    confidence = chances.max(axis=1)
    gaps = confidence - (model.classes_[chances.argmax(axis=1)] == y)
    return (
        100 * np.abs(np.bincount(np.minimum(confidence * 15, 14).astype(int), gaps)).sum() / len(y)
    )


def calibration(data: Split, memory: str) -> dict[str, float]:
    rng = np.random.default_rng(0)
    five = np.concatenate(
        [rng.choice(np.flatnonzero(data.y == c), 5, False) for c in np.unique(data.y)]
    )
    few = Classifier(memory=memory).fit(data.X[five], data.y[five])
    model = Classifier(memory=memory).fit(data.X, data.y)
    found = {
        "calibration error": calibration_error(model, data.X_test, data.y_test),
        "with 5 rows a class": calibration_error(few, data.X_test, data.y_test),
    }
    sample, rest = np.array_split(rng.permutation(len(data.y_test)), 2)
    X, y = data.X_test[rest], data.y_test[rest]
    sets = model.calibrate(data.X_test[sample], data.y_test[sample]).predict_sets(X, 0.97)
    return found | {
        "after calibrate": calibration_error(model, X, y),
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
        if call != "forget" or model.model_.learned.can_forget:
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


def multilabel() -> float:
    train, test = (
        [json.loads(line) for line in (DATA / f"nlupp/{name}.jsonl").open()]
        for name in ("train", "test")
    )
    model = Classifier()
    for start in range(0, len(train), 200):
        batch = train[start : start + 200]
        model.partial_fit([r["text"] for r in batch], [r["intents"] for r in batch])
    return model.score([r["text"] for r in test], [r["intents"] for r in test])


def main() -> None:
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
    row("micro-F1 on NLU++, in 10 batches", f"{multilabel():.3f}", "")


if __name__ == "__main__":
    main()
