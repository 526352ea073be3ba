"""How well a classifier labels rows whose labels are known, and which of those it doubts."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from sumfit.core.arrays import Array, Matrix, stack_rows
from sumfit.core.ledger import TRAINED, Ledger
from sumfit.core.tally import Label, Targets
from sumfit.data.examples import Examples, pieces_of
from sumfit.data.labels import labelled
from sumfit.encoders.kinds import CELLS, VECTOR
from sumfit.errors import whole_number
from sumfit.model.answers import PREDICT_ROWS, Answers, Predictor
from sumfit.model.erasure import Removal
from sumfit.model.model import Model

BINS = 15

FOLDS = 5
"""Learned rows are judged by the model less a part of them, which is at most one in this many."""

HELD_ROWS = 2**15

STRAY = 0.02
"""A class with under this share of another's rows may be its misspelling, and casts no doubt."""


def evaluate(model: Model, parts: Iterable[Examples]) -> dict[str, Any]:
    """Rows of a class that the model lacks count as wrong, and are reported.

    The baseline always answers the class that the model has most rows of. With several labels
    to a row, an answer is accurate only if they are all right.
    """
    actual, said, right = Counter[Label](), Counter[Label](), Counter[Label]()
    confused: Counter[tuple[Label, Label]] = Counter()
    bins = np.zeros((3, BINS))  # rows, their confidence, and how many were right
    predictor, ledger = Predictor.of(model), Ledger(bound=model.ledger.bound)
    commonest, guessed, trained = model.classes[model.class_counts.argmax()], 0, 0
    for part in pieces_of(parts, predictor.piece_rows):
        x, hits = model.embed(part), []
        answers = predictor.answer_vectors(x, part.where)
        truths = labelled(part, model.labels, model.multilabel).labels or []
        ledger = ledger.plus(Ledger.of(model.summary.prepare(x)[1], Targets.of(truths)))
        trained += int(np.sum(model.exposure(x) == TRAINED))
        guessed += truths.count((commonest,) if model.multilabel else commonest)
        for pair in zip(truths, answers.best().tolist(), strict=True):
            truth, guess = (set(labels) if model.multilabel else {labels} for labels in pair)
            actual.update(truth)
            said.update(guess)
            right.update(truth & guess)
            confused.update((a, b) for a in truth - guess for b in guess - truth)
            hits.append(truth == guess)
        confidence = answers.probabilities().max(axis=1)
        where = np.minimum(confidence * BINS, BINS - 1).astype(int)
        bins += [np.bincount(where, weights, BINS) for weights in (None, confidence, hits)]
    classes = {
        label: {
            "rows": actual[label],
            "precision": right[label] / max(said[label], 1),
            "recall": right[label] / actual[label],
            "f1": 2 * right[label] / (actual[label] + said[label]),
        }
        for label in sorted(actual)
    }
    rows, worst = bins[0].sum(), sorted(confused, key=lambda pair: (-confused[pair], pair))[:10]
    return {
        "accuracy": bins[2].sum() / rows,
        "baseline": {"label": commonest, "accuracy": guessed / rows},
        "learned_share": model.ledger.repeated_share(ledger),
        "adapted_share": trained / rows,
        "micro_f1": 2 * right.total() / max(actual.total() + said.total(), 1),
        "macro_f1": sum(figures["f1"] for figures in classes.values()) / max(len(classes), 1),
        "calibration_error": None if model.multilabel else np.abs(bins[1] - bins[2]).sum() / rows,
        "rows": int(rows),
        "unknown_labels": sorted(set(actual) - set(model.classes)),
        "classes": classes,
        "confused": [{"label": a, "predicted": b, "rows": confused[a, b]} for a, b in worst],
        "reliability": [
            {"rows": int(count), "confidence": total / count, "accuracy": hits / count}
            for count, total, hits in ([] if model.multilabel else bins.T.tolist())
            if count
        ],
    }


def suspects(model: Model, parts: Iterable[Examples], count: int) -> list[dict[str, Any]]:
    """Of the rows that the model answers otherwise, those whose labels it finds least likely.

    A row that it has learned would vouch for itself, so it is judged with that row forgotten.
    """
    count = whole_number("number of suspects", count, 1, 2**62)
    found = (row for start, group in _held_together(parts) for row in _doubted(model, start, group))
    return heapq.nsmallest(count, found, key=lambda row: (row["probability"], row["row"]))


def _held_together(parts: Iterable[Examples]) -> Iterator[tuple[int, list[Examples]]]:
    """Each group comes with the position of its first row."""
    start, group = 0, list[Examples]()
    for part in pieces_of(parts, PREDICT_ROWS):
        group.append(part)
        if (size := sum(map(len, group))) >= HELD_ROWS:
            yield start, group
            start, group = start + size, []
    if group:
        yield start, group


def _doubted(model: Model, start: int, group: list[Examples]) -> Iterator[dict[str, Any]]:
    x = stack_rows(list(map(model.embed, group)))
    counts = model.counts
    places = [(part, row) for part in group for row in range(len(part))]
    labels = [k for p in group for k in labelled(p, model.labels, model.multilabel).labels or []]
    for rows, judge in _judges(model, x, labels):
        for some in np.array_split(rows, -(-len(rows) // PREDICT_ROWS)):
            answers = Predictor.of(judge).answer_vectors(x[some])
            chances = _chances_of(answers, [labels[row] for row in some])
            found = zip(some.tolist(), answers.best().tolist(), answers.confidence(), strict=True)
            for (row, answer, confidence), chance in zip(found, chances, strict=True):
                part, own = places[row]
                label = list(labels[row]) if model.multilabel else labels[row]
                if label == (sorted(answer) if model.multilabel else answer):
                    continue
                if not model.multilabel and counts[answer] < STRAY * counts.get(label, 0):
                    continue
                is_shown = part.kind not in (VECTOR, CELLS)
                yield {
                    "row": start + row,
                    "place": part.where(own),
                    "input": part.kind.shown(part.inputs[own]) if is_shown else None,
                    "label": label,
                    "probability": chance,
                    "predicted": answer,
                    "confidence": float(confidence),
                }


def _judges(model: Model, x: Matrix, labels: list[Label]) -> Iterator[tuple[Array, Model]]:
    """Groups of rows, each with a model that has learned none of them, as far as it can tell."""
    distinct, inputs = np.unique(model.summary.prepare(x)[1], return_inverse=True)
    copies = model.ledger.copies(distinct, model.multilabel) if model.summary.can_forget else []
    learned = np.isin(inputs, [row for row, _ in copies])
    folds = -(-FOLDS * int(learned.sum()) // max(model.rows, 1))
    # Each label's inputs are dealt out in turn, and all the copies of one go together.
    turns = np.empty(len(distinct), int)
    turns[inputs[np.argsort(list(map(str, labels)), kind="stable")]] = np.arange(len(inputs))
    fold_of = np.where(learned, turns[inputs] % min(max(folds, 1), FOLDS), -1)
    for fold in np.unique(fold_of):
        rows, judge = np.flatnonzero(fold_of == fold), model
        if fold >= 0:
            removal = Removal(model)
            removal.remove_all_copies(*removal.prepare(x[rows]))
            judge = replace(model, timeline=removal.timeline)
            judge = judge.with_only([*judge.tasks])
        if judge.classes:
            yield rows, judge


def _chances_of(answers: Answers, labels: list[Label]) -> list[float]:
    """Each row's probability of its own labels. It is 0 where the model lacks one."""
    column = {label: place for place, label in enumerate(answers.classes.tolist())}
    found: list[float] = []
    for chances, label in zip(answers.probabilities(), labels, strict=True):
        own = label if answers.predictor.multilabel else [label]
        if not column.keys() >= set(own):
            found.append(0.0)
        elif answers.predictor.multilabel:
            has = np.isin(np.arange(len(chances)), [column[k] for k in own])
            found.append(float(np.where(has, chances, 1 - chances).prod()))
        else:
            found.append(float(chances[column[label]]))
    return found
