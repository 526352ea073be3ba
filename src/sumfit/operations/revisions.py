"""Operations that correct a model's answers, and that describe, rename, merge and retire labels."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sumfit.data import Examples
from sumfit.data.labels import (
    as_labels,
    as_rows,
    check_class_count,
    check_spelling,
    is_several,
    labelled,
    lookalikes,
)
from sumfit.encoders.kinds import ANY, TEXT
from sumfit.encoders.texts import Languages
from sumfit.errors import SumfitError, listed, quoted
from sumfit.limits import MAX_DESCRIPTION_CHARS
from sumfit.linalg import Array, Matrix
from sumfit.model import Outcome, encoder_notes
from sumfit.model.answers import Predictor
from sumfit.model.ledger import Correction
from sumfit.model.model import Model
from sumfit.model.tasks import Task, in_order, named_tasks
from sumfit.operations.removal import Removal, require_forgetting
from sumfit.operations.starting import started
from sumfit.sums.base import Label, Targets

MARGIN = 0.5
"""The lead in logits that a correction is given, so that it outlasts later ones."""
WEIGHTS = sorted({round(1.5**power) for power in range(48)})
"""The weights to try for a correction, in order. Each is half as much again as the last."""
PASSES = 2
"""Corrections that still undo each other after this would only escalate."""
FADED = 1 / 16
"""A task whose rows weigh less than this share of the heaviest's takes no corrections."""
HEAVY_WEIGHT = 8
"""Past this and its class's count, more weight only turns the class into the corrected row."""


class _Row(NamedTuple):
    """One input to correct, as an embedding and as the sums take it."""

    x: Matrix
    prepared: Matrix
    fingerprint: int
    label: Label
    task: Label
    named_task: Label | None
    where: str


def correct(
    model: Model, batches: Iterable[Examples], *, new_labels: bool = True, as_typed: bool = False
) -> Outcome[Model]:
    """Make the model give each row's label. Raise if two conflict.

    A row that it has learned is replaced by one with that label. If that is not enough, or there is
    none, the row is learned with the least weight that will do. That weight joins the task that it
    names, or else the latest that has learned its input, or else the latest of all. A correction
    takes the place of any earlier one of the same input.

    Args:
        new_labels: Accept a label that the model does not have yet.
        as_typed: Accept one that differs from another only in case or spacing.
    """
    removal, rows = Removal(model), []
    for batch in _checked_corrections(model, batches):
        batch.check_language(model.encoder, Languages())
        x = model.embed(batch)
        prepared, prints = removal.prepare(x)
        removal.remove_corrections(prepared, prints)
        named = named_tasks(batch, model.rules.period, model.tasks, None)
        model.rules.check_order(model.tasks, named, batch.where)
        tasks = _tasks_for_corrections(model, named, prints)
        entries = zip(prints.tolist(), batch.labels or [], tasks, named, strict=True)
        for n, entry in enumerate(entries):
            rows.append(_Row(x[[n]], prepared[[n]], *entry, batch.where(n)))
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
    records = _replace_learned_copies(removal, rows) if model.sums.can_forget else []
    replaced = {record.fingerprint for record in records}
    relabelled = sum(record.former != record.label for record in records)
    trial = replace(model, timeline=model.fit_to_budget(removal.timeline, undoable=True))
    failing = [row for row in rows if row.fingerprint not in replaced or _lead(trial, row) <= 0]
    for _ in range(PASSES):
        for row in failing:
            trial, weight = _corrected_with_least_weight(trial, row)
            records.append(Correction(row.label, row.fingerprint, weight, row.task))
        failing = [row for row in rows if _lead(trial, row) <= 0]
        if not failing:
            corrections = (*removal.corrections, *records) if model.sums.can_forget else ()
            changes = {"timeline": trial.timeline, "solved": trial.solved}
            metadata = replace(model.metadata, corrections=corrections)
            facts = {"corrected": len(rows), "replaced": relabelled}
            return model.commit(facts, notes, undoable=True, metadata=metadata, **changes)
    raise SumfitError(
        f"The correction at {failing[0].where} conflicts with another of these: the inputs are too "
        "alike to have different labels. Leave one out."
    )


def _replace_learned_copies(removal: Removal, rows: list[_Row]) -> list[Correction]:
    """Give each input's learned copies its label, in the task that it names or else in all.

    In a table, more copies than are given may be other people's rows, and are left as they are.
    """
    model, records = removal.model, []
    given = Counter(row.fingerprint for row in rows)
    for row in {row.fingerprint: row for row in rows}.values():
        copies = removal.copies_of(row.fingerprint)
        if model.takes_cells and not model.encoder and len(copies) > given[row.fingerprint]:
            continue
        for task, former, key in copies:
            if former not in model.retired and row.named_task in (None, task):
                records.append(Correction(row.label, row.fingerprint, 0, task, former, key))
                removal.replace_label(records[-1], row.prepared)
    return records


def undo_correction(model: Model, batches: Iterable[Examples]) -> Outcome[Model]:
    """Take back the corrections of these inputs to these labels, or raise if there is none."""
    require_forgetting(model, "undo a correction")
    removal, count = Removal(model), 0
    undone: set[tuple[Label, int]] = set()
    for batch in _checked_corrections(model, batches):
        rows, prints = removal.prepare(model.embed(batch))
        undone |= removal.remove_corrections(rows, prints, batch.labels)
        for row, entry in enumerate(zip(batch.labels or [], prints.tolist(), strict=True)):
            if entry not in undone:
                raise SumfitError(
                    f"The model has no record of the correction at {batch.where(row)}. Give the "
                    "input and the label as they were corrected."
                )
        count += len(batch)
    metadata = replace(model.metadata, corrections=removal.corrections)
    return model.commit(
        {"undone": count}, undoable=True, timeline=removal.timeline, metadata=metadata
    )


def rename_label(model: Model, old: Any, new: Any, *, as_typed: bool = False) -> Outcome[Model]:
    """Give a class a new label. Raise if the model already has that."""
    (old,), (new,) = _existing_labels(model, [old]), _usable_labels(model, [new])
    if new in model.labels:
        raise SumfitError(f"There already is a label {quoted(new)}. To join the two, merge them.")
    return _relabel(model, [old], new, as_typed)


def merge_labels(
    model: Model, labels: Sequence[Any], into: Any, *, as_typed: bool = False
) -> Outcome[Model]:
    """Make several labels one, new or existing. Raise for a model with several to a row."""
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
    left = (sums.without_classes(gone).tally.labels for sums in model.learned.sums)
    hidden = gone & set().union(*left)
    erased, corrections = gone - hidden, model.metadata.corrections
    corrections = tuple(c for c in corrections if c.label not in erased and c.former not in gone)

    def without(task: Task) -> Task:
        records = task.ledger.without_classes(erased), task.receipts.without_classes(erased)
        return Task(task.sums.without_classes(gone), *records)

    note = (
        f"Retiring {listed(sorted(hidden))} is not erasure: the rows stay in the sums until they "
        "are given to forget or erase."
    )
    return model.commit(
        {"erased": not hidden},
        [note] if hidden else [],
        undoable=True,
        timeline=model.learned.each(without),
        metadata=replace(
            model.metadata.with_descriptions(dict.fromkeys(gone)), corrections=corrections
        ),
        retired=model.retired | hidden,
    )


def describe(
    model: Model, given: Mapping[Any, str | None] | Iterable[str], *, as_typed: bool = False
) -> Outcome[Model]:
    """Set descriptions by label, or with None remove them. Labels alone describe themselves.

    Args:
        as_typed: Accept a label that differs from another only in case or spacing.
    """
    model.check_can_learn("take descriptions")
    pairs = list(given.items()) if hasattr(given, "items") else []
    # A pandas series has items too, and is a list of labels if its index is only row numbers.
    if not isinstance(given, Mapping) and not any(isinstance(key, str) for key, _ in pairs):
        names = list(given) if isinstance(given, Set) else as_rows(given, "The list of labels")
        pairs = [(label, in_words(label)) for label in names]
    if not pairs:
        raise SumfitError("There are no descriptions. Give at least one label.")
    labels = as_labels([k for k, _ in pairs], model.labels, False, "description {}".format)
    added = {k: text for k, (_, text) in zip(labels, pairs, strict=True) if text is not None}
    removed = set(labels) - added.keys()
    if absent := removed - model.metadata.descriptions.keys():
        raise SumfitError(
            f"There is no description of {listed(absent)} to remove. Check the label."
        )
    new = added.keys() - set(model.labels)
    check_class_count(len(model.labels) + len(new))
    _check_not_retired(model, labels)
    notes = check_spelling(lookalikes(model.labels, new), as_typed)
    ready = _checked_for_descriptions(model, added) if added else model
    return ready.commit(
        {"described": len(added), "removed": len(removed)},
        notes + encoder_notes(model, ready),
        undoable=True,
        metadata=model.metadata.with_descriptions(dict.fromkeys(removed) | added),
    )


def in_words(label: Any) -> str:
    """Return a label as words: ``card_arrival`` and ``cardArrival`` read "card arrival"."""
    if not isinstance(label, str):
        raise SumfitError(f"The label {quoted(label)} is not a word. Give it a description.")
    return re.sub(r"[_/.-]+|(?<=[a-z])(?=[A-Z])", " ", label).strip() or label


def _checked_for_descriptions(model: Model, texts: Mapping[Any, Any]) -> Model:
    """Return the model, started if it was blank, or raise if it could not embed these texts."""
    names = [*map(quoted, texts)]
    examples = Examples(TEXT, [*texts.values()], source="label", numbers=names)
    examples.check()
    for row, text in enumerate(examples.inputs):
        if not isinstance(text, str) or len(text) > MAX_DESCRIPTION_CHARS:
            raise SumfitError(
                f"The description of {names[row]} is not one text of at most "
                f"{MAX_DESCRIPTION_CHARS:,} characters. Shorten it."
            )
        if not text.strip():
            raise SumfitError(f"The description of {names[row]} is blank. Fill it in.")
    if model.blank and not model.encoder:
        model = replace(model, encoder=examples.new_encoder(model.backbone, model.device))
    if model.reads not in (TEXT, ANY):
        raise SumfitError("Only a model that reads text takes descriptions. Give it rows instead.")
    examples.check_language(model.encoder, Languages())
    dim = model.embed(examples.take(slice(1))).shape[1]
    return started(model, dim) if model.blank else model


def _relabel(model: Model, labels: list[Label], name: Label, as_typed: bool) -> Outcome[Model]:
    """Give these classes one name, after checking its spelling against the others'."""
    others, new = set(model.labels) - set(labels), {name} - set(model.labels)
    notes = check_spelling(lookalikes(others, new), as_typed)
    return model.relabel(dict.fromkeys(labels, name)).commit(notes=notes)


def _checked_corrections(model: Model, batches: Iterable[Examples]) -> list[Examples]:
    """Return the batches that have rows, or raise if the model cannot be corrected by them."""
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
        _check_not_retired(model, batch.labels or [])
    return checked


def _tasks_for_corrections(model: Model, names: list[Label], prints: Array) -> list[Label]:
    """Return the task that each correction joins, or raise if it names one that cannot take it.

    A correction stays with its input, so that removing a task leaves nothing of its rows. It
    cannot in a task that has faded, where it would hardly count.
    """
    weights = model.row_weights
    homes = {
        row: name
        for name, task in model.learned.tasks.items()
        if weights[name] >= FADED
        for row, _ in task.ledger.copies(prints, False)
    }
    for name in set(names) - {None}:
        order = in_order(model.tasks, [name])
        if weights.get(name, float(order[-1] == name)) < FADED or model.unexpired(order) != order:
            raise SumfitError(
                f"A correction cannot join the task {quoted(name)}: that counts too little, or is "
                "new and would make another expire. Leave the task out, or name the latest."
            )
    latest = model.heaviest_task
    return [homes.get(row, latest) if name is None else name for row, name in enumerate(names)]


def _corrected_with_least_weight(model: Model, row: _Row) -> tuple[Model, int]:
    """Return the model and the least weight at which it gives a row's label. Raise if none does."""
    heavy, targets = max(model.counts.get(row.label, 0), HEAVY_WEIGHT), Targets.of([row.label])
    task = model.learned.tasks.get(row.task) or model.new_task(row.task, [*model.tasks, row.task])
    for weight in WEIGHTS:
        sums = task.sums.update(row.prepared, targets, weight, model.kernel_device)
        timeline = model.learned.with_tasks({row.task: replace(task, sums=sums)})
        trial = replace(model, timeline=model.fit_to_budget(timeline, undoable=True))
        lead = _lead(trial, row)
        if lead >= MARGIN or (weight >= heavy and lead > 0):
            return trial, weight
    raise SumfitError(
        f"No weight makes the model give {quoted(row.label)} at {row.where}: another class has the "
        "same input. Forget that row first."
    )


def _lead(model: Model, row: _Row) -> float:
    """Return how far the row's label is ahead of the next best, in logits."""
    logits = Predictor.of(model).answer_vectors(row.x).logits[0]
    place = model.classes.index(row.label)
    return float(logits[place] - np.delete(logits, place).max(initial=-np.inf))


def _usable_labels(model: Model, labels: Sequence[Any]) -> list[Label]:
    """Return labels in the model's type, or raise if there are none or one is retired."""
    if not is_several(labels) or not len(labels):
        raise SumfitError("Give the labels as a list of one or more.")
    labels = as_labels(list(labels), model.labels, False, "position {}".format)
    _check_not_retired(model, labels)
    return labels


def _check_not_retired(model: Model, labels: Sequence[Label]) -> None:
    """Raise if any of these labels is retired."""
    if retired := model.retired.intersection(labels):
        raise SumfitError(
            f"The label {listed(retired)} is retired, but still in the sums. Learn rows with it to "
            "bring it back, or forget its rows to erase it."
        )


def _existing_labels(model: Model, labels: Sequence[Any]) -> list[Label]:
    """Return labels in the model's type, or raise unless they are all its classes."""
    labels = _usable_labels(model, labels)
    if unknown := [label for label in labels if label not in model.classes]:
        raise SumfitError(
            f"There is no label {quoted(unknown[0])}. The labels are {listed(model.classes)}."
        )
    return labels
