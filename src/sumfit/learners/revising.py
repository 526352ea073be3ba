"""Changing one's mind: correcting answers, and renaming, merging and retiring labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sumfit.core.arrays import Matrix
from sumfit.core.classes import Label, Targets
from sumfit.errors import SumfitError, listed, quoted
from sumfit.learners.annex import Correction
from sumfit.learners.answers import Answers
from sumfit.learners.examples import Examples
from sumfit.learners.labels import checked, is_several
from sumfit.learners.learning import check_not_blank, labelled, require_unlearning, uncorrected
from sumfit.learners.model import Model

MARGIN = 0.5
"""The lead in logits that a correction is given, so that it outlasts later ones."""

WEIGHTS = sorted({round(1.5**power) for power in range(48)})
PASSES = 2
"""Corrections that still undo each other after this would only escalate."""

NOT_ERASED = "This is not erasure: the rows stay in the sums until they are given to forget"


def correct(model: Model, examples: Examples) -> Model:
    """Learn each row with the least weight that makes the model give its label."""
    x, labels = _single_rows(model, examples)
    prints = model.learned.fingerprints(x).tolist()
    wanted: dict[int, Label] = {}
    for row, (own, label) in enumerate(zip(prints, labels, strict=True)):
        if wanted.setdefault(own, label) != label:
            raise SumfitError(f"The input at {examples.place(row)} has two labels. Give it one.")
    for row, own in enumerate(prints):  # a new correction takes the place of an earlier one
        for label in {c.label for c in model.annex.corrections if c.fingerprint == own}:
            model, _ = uncorrected(model, x[[row]], [label])
    rows = list(range(len(labels)))
    for _ in range(PASSES):
        for row in rows:
            model = _pressed(model, x[[row]], labels[row], prints[row], examples.place(row))
        rows = [row for row, label in enumerate(labels) if _lead(model, x[[row]], label) <= 0]
        if not rows:
            return model
    raise SumfitError(
        f"The correction at {examples.place(rows[0])} conflicts with another of these: the inputs "
        "are too alike to have different labels. Leave one out."
    )


def undo_correction(model: Model, examples: Examples) -> Model:
    require_unlearning(model, "undo a correction")
    model, undone = uncorrected(model, *_single_rows(model, examples))
    if not all(undone):
        raise SumfitError(
            f"The model has no record of the correction at {examples.place(undone.index(False))}. "
            "Give the input and the label as they were corrected."
        )
    return model


def rename(model: Model, old: Any, new: Any) -> Model:
    (old,), (new,) = _existing(model, [old]), _conformed(model, [new])
    if new in model.labels:
        raise SumfitError(f"There already is a label {quoted(new)}. To join the two, merge them.")
    return model.relabelled({old: new}).changed()


def merge_labels(model: Model, labels: Sequence[Any], into: Any) -> Model:
    """Make several labels one, which may be a new one or one that exists."""
    if model.multilabel:
        raise SumfitError(
            "A multi-label model cannot merge labels, since it does not know which rows had both. "
            "Treat either as the other in what it predicts."
        )
    (into,) = _conformed(model, [into])
    return model.relabelled(dict.fromkeys(_existing(model, labels), into)).changed()


def retire(model: Model, labels: Sequence[Any]) -> Model:
    """Stop predicting labels. A form that can erase them does, and in others they stay hidden."""
    gone = set(_existing(model, labels))
    summary, prior = model.learned.erased(gone), model.annex.prior
    if isinstance(prior, list):
        prior = [(label, weight) for label, weight in prior if label not in gone] or None
    annex = replace(model.annex, prior=prior)
    return model.changed(lazily=True, summary=summary, retired=model.retired | gone, annex=annex)


def _single_rows(model: Model, examples: Examples) -> tuple[Matrix, list[Label]]:
    if model.multilabel:
        raise SumfitError(
            "A multi-label model takes no corrections. Learn the row with its labels."
        )
    model.readout()
    examples = labelled(examples, model.labels, False)
    if not len(examples):
        raise SumfitError("There are no inputs. Give at least one, with its label.")
    check_not_blank(examples)
    _check_not_retired(model, examples.labels or [])
    return model.embed(examples), examples.labels or []


def _pressed(model: Model, x: Matrix, label: Label, fingerprint: int, place: str) -> Model:
    for weight in WEIGHTS:
        record = (Correction(label, fingerprint, weight),) if model.learned.unlearns else ()
        trial = model.changed(
            lazily=True,
            summary=model.learned.update(x, Targets.of([label]), weight),
            annex=replace(model.annex, corrections=model.annex.corrections + record),
        )
        lead = _lead(trial, x, label)
        # Past its own count, more weight only turns the class into this one row.
        heavy = weight >= max(model.counts().get(label, 0), 8)
        if lead >= MARGIN or (heavy and lead > 0):
            return trial
    raise SumfitError(
        f"No weight makes the model give {quoted(label)} at {place}: another class has the same "
        "input. Forget that row first."
    )


def _lead(model: Model, x: Matrix, label: Label) -> float:
    logits, own = Answers.of(model, Examples("vector", x)).logits[0], model.classes.index(label)
    return float(logits[own] - np.delete(logits, own).max(initial=-np.inf))


def _conformed(model: Model, labels: Sequence[Any]) -> list[Label]:
    if not is_several(labels) or not len(labels):
        raise SumfitError("Give the labels as a list of one or more.")
    labels = checked(list(labels), model.labels, False, "position {}".format)
    _check_not_retired(model, labels)
    return labels


def _check_not_retired(model: Model, labels: Sequence[Label]) -> None:
    if retired := model.retired.intersection(labels):
        raise SumfitError(
            f"The label {listed(retired)} is retired, but still in the sums. Learn rows with it to "
            "bring it back, or forget its rows to erase it."
        )


def _existing(model: Model, labels: Sequence[Any]) -> list[Label]:
    labels = _conformed(model, labels)
    if unknown := [label for label in labels if label not in model.classes]:
        raise SumfitError(
            f"There is no label {quoted(unknown[0])}. The labels are {listed(model.classes)}."
        )
    return labels
