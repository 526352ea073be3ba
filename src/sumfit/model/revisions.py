"""Operations that correct a model's answers, and that rename, merge and retire its labels."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sumfit.core.arrays import Array, Matrix
from sumfit.core.ledger import Correction
from sumfit.core.tally import Label, Targets
from sumfit.core.timeline import Task, in_order
from sumfit.data.examples import Examples
from sumfit.data.labels import as_labels, check_spelling, is_several, labelled, lookalikes
from sumfit.encoders.texts import Languages
from sumfit.errors import SumfitError, listed, quoted
from sumfit.model.answers import Predictor
from sumfit.model.erasure import Removal, require_forgetting
from sumfit.model.model import Model
from sumfit.model.shell import Outcome
from sumfit.model.task_names import named_tasks

MARGIN = 0.5
"""The lead in logits that a correction is given, so that it outlasts later ones."""


WEIGHTS = sorted({round(1.5**power) for power in range(48)})
"""The weights to try for a correction, in order. Each is half as much again as the last."""


PASSES = 2
"""Corrections that still undo each other after this would only escalate."""


FADED = 1 / 16
"""Of the weight of the heaviest task."""


class _Row(NamedTuple):
    """One input to correct, as an embedding and as the summary takes it."""

    x: Matrix
    prepared: Matrix
    fingerprint: int
    label: Label
    task: Label
    where: str


def correct(
    model: Model, batches: Iterable[Examples], *, new_labels: bool = True, as_typed: bool = False
) -> Outcome[Model]:
    """Learn each row with the least weight that makes the model give its label.

    A correction takes the place of any earlier one of the same input. It joins the task that it
    names, or else the latest that has learned its input, or else the latest of all.

    Args:
        new_labels: Accept a label that the model does not have yet.
        as_typed: Accept one that differs from another only in case or spacing.
    """
    removal, rows = Removal(model), []
    for batch in _checked_batches(model, batches):
        batch.check_language(model.encoder, Languages())
        x = model.embed(batch)
        prepared, prints = model.summary.prepare(x)
        removal.remove_corrections(prepared, prints)
        tasks = _tasks_for(model, batch, prints)
        for n, own in enumerate(zip(prints.tolist(), batch.labels or [], tasks, strict=True)):
            rows.append(_Row(x[[n]], prepared[[n]], *own, batch.where(n)))
    wanted: dict[int, Label] = {}
    for row in rows:
        if wanted.setdefault(row.fingerprint, row.label) != row.label:
            raise SumfitError(f"The input at {row.where} has two labels. Give it one.")
    new = set(wanted.values()) - set(model.labels)
    if new and not new_labels:
        raise SumfitError(
            f"The model has no label {listed(sorted(new))}. Check it, or pass --new-label."
        )
    notes = check_spelling(lookalikes(model.labels, new), as_typed)
    model.check_keeps_tasks({*model.tasks, *(row.task for row in rows)})
    trial, records, failing = replace(model, timeline=removal.timeline), [], rows
    for _ in range(PASSES):
        for row in failing:
            trial, weight = _with_least_weight(trial, row)
            records.append(Correction(row.label, row.fingerprint, weight, row.task))
        failing = [row for row in rows if _lead(trial, row) <= 0]
        if not failing:
            corrections = (*removal.corrections, *records) if model.summary.can_forget else ()
            changes = {"timeline": trial.timeline, "solved": trial.solved}
            annex = replace(model.annex, corrections=corrections)
            return model.commit(
                {"corrected": len(rows)}, notes, undoable=True, annex=annex, **changes
            )
    raise SumfitError(
        f"The correction at {failing[0].where} conflicts with another of these: the inputs are too "
        "alike to have different labels. Leave one out."
    )


def undo_correction(model: Model, batches: Iterable[Examples]) -> Outcome[Model]:
    require_forgetting(model, "undo a correction")
    removal, count = Removal(model), 0
    undone: set[tuple[Label, int]] = set()
    for batch in _checked_batches(model, batches):
        rows, prints = model.summary.prepare(model.embed(batch))
        undone |= removal.remove_corrections(rows, prints, batch.labels)
        for row, entry in enumerate(zip(batch.labels or [], prints.tolist(), strict=True)):
            if entry not in undone:
                raise SumfitError(
                    f"The model has no record of the correction at {batch.where(row)}. Give the "
                    "input and the label as they were corrected."
                )
        count += len(batch)
    return removal.commit({"undone": count})


def rename_label(model: Model, old: Any, new: Any, *, as_typed: bool = False) -> Outcome[Model]:
    (old,), (new,) = _existing_labels(model, [old]), _usable_labels(model, [new])
    if new in model.labels:
        raise SumfitError(f"There already is a label {quoted(new)}. To join the two, merge them.")
    return _relabel(model, [old], new, as_typed)


def merge_labels(
    model: Model, labels: Sequence[Any], into: Any, *, as_typed: bool = False
) -> Outcome[Model]:
    """Make several labels one, which may be a new one or one that exists."""
    if model.multilabel:
        raise SumfitError(
            "A multi-label model cannot merge labels, since it does not know which rows had both. "
            "Treat either as the other in what it predicts."
        )
    (into,) = _usable_labels(model, [into])
    return _relabel(model, _existing_labels(model, labels), into, as_typed)


def retire_labels(model: Model, labels: Sequence[Any]) -> Outcome[Model]:
    """Stop predicting labels. A form that can erase them does, and in others they stay hidden."""
    gone = set(_existing_labels(model, labels))
    hidden = {
        label
        for summary in model.learned.summaries
        for label in gone.intersection(summary.without_classes(gone).tally.labels)
    }
    corrections = tuple(c for c in model.annex.corrections if c.label not in gone - hidden)
    descriptions = {k: text for k, text in model.annex.descriptions.items() if k not in gone}
    note = (
        f"Retiring {listed(sorted(hidden))} is not erasure: the rows stay in the sums until they "
        "are given to forget or erase."
    )
    return model.commit(
        {"erased": not hidden},
        [note] if hidden else [],
        undoable=True,
        timeline=model.learned.each(
            lambda t: Task(t.summary.without_classes(gone), t.ledger.without_classes(gone - hidden))
        ),
        annex=replace(model.annex, corrections=corrections, descriptions=descriptions),
        retired=model.retired | hidden,
    )


def _relabel(model: Model, labels: list[Label], name: Label, as_typed: bool) -> Outcome[Model]:
    others, new = set(model.labels) - set(labels), {name} - set(model.labels)
    notes = check_spelling(lookalikes(others, new), as_typed)
    return model.relabel(dict.fromkeys(labels, name)).commit(notes=notes)


def _checked_batches(model: Model, batches: Iterable[Examples]) -> list[Examples]:
    model.check_can_learn("take corrections")
    if model.multilabel:
        raise SumfitError(
            "A multi-label model takes no corrections. Learn the row with its labels."
        )
    if not model.classes:
        raise SumfitError("This model has no classes to correct. Give it labelled rows first.")
    checked = [labelled(batch, model.labels) for batch in batches if len(batch)]
    if not checked:
        raise SumfitError("There are no inputs. Give at least one, with its label.")
    for batch in checked:
        batch.check_learnable()
        check_not_retired(model, batch.labels or [])
    return checked


def _tasks_for(model: Model, batch: Examples, prints: Array) -> list[Label]:
    """A correction stays with its input, so that removing a task leaves nothing of its rows. It
    cannot in a task that has faded, where it would hardly count."""
    weights = model.weights.of_a_row if model.weights else np.ones(len(model.learned.tasks))
    homes = {
        row: name
        for (name, task), weight in zip(model.learned.tasks.items(), weights, strict=True)
        for row, _ in (task.ledger.copies(prints, False) if weight >= FADED else [])
    }
    names = named_tasks(batch, model.rules.period, model.tasks, None)
    by_task = dict(zip(model.learned.tasks, weights, strict=True))
    for name in set(names) - {None}:
        order = in_order(model.tasks, [name])
        if by_task.get(name, float(order[-1] == name)) < FADED or model.unexpired(order) != order:
            raise SumfitError(
                f"A correction cannot join the task {quoted(name)}: that counts too little, or is "
                "new and would make another expire. Leave the task out, or name the latest."
            )
    return [
        homes.get(n, model.heaviest_task) if own is None else own for n, own in enumerate(names)
    ]


def _with_least_weight(model: Model, row: _Row) -> tuple[Model, int]:
    # Past the class's own count, more weight only turns the class into this one row.
    heavy, targets = max(model.counts.get(row.label, 0), 8), Targets.of([row.label])
    task = model.learned.tasks.get(row.task) or model.new_task(row.task, [*model.tasks, row.task])
    for weight in WEIGHTS:
        summary = task.summary.update(row.prepared, targets, weight, model.kernel)
        timeline = model.learned.with_tasks({row.task: replace(task, summary=summary)})
        trial = replace(model, timeline=model.fit_to_budget(timeline, undoable=True))
        lead = _lead(trial, row)
        if lead >= MARGIN or (weight >= heavy and lead > 0):
            return trial, weight
    raise SumfitError(
        f"No weight makes the model give {quoted(row.label)} at {row.where}: another class has the "
        "same input. Forget that row first."
    )


def _lead(model: Model, row: _Row) -> float:
    """How far the row's label is ahead of the next best, in logits."""
    logits, own = (
        Predictor.of(model).answer_vectors(row.x).logits[0],
        model.classes.index(row.label),
    )
    return float(logits[own] - np.delete(logits, own).max(initial=-np.inf))


def _usable_labels(model: Model, labels: Sequence[Any]) -> list[Label]:
    if not is_several(labels) or not len(labels):
        raise SumfitError("Give the labels as a list of one or more.")
    labels = as_labels(list(labels), model.labels, False, "position {}".format)
    check_not_retired(model, labels)
    return labels


def check_not_retired(model: Model, labels: Sequence[Label]) -> None:
    if retired := model.retired.intersection(labels):
        raise SumfitError(
            f"The label {listed(retired)} is retired, but still in the sums. Learn rows with it to "
            "bring it back, or forget its rows to erase it."
        )


def _existing_labels(model: Model, labels: Sequence[Any]) -> list[Label]:
    labels = _usable_labels(model, labels)
    if unknown := [label for label in labels if label not in model.classes]:
        raise SumfitError(
            f"There is no label {quoted(unknown[0])}. The labels are {listed(model.classes)}."
        )
    return labels
