"""Operations that take rows out of a model.

An input can be in the sums in two ways: as copies that were learned, which the ledger lists, and
as corrections, which the metadata lists. None of these operations reports an input as gone while
either remains: it removes them, refuses, or says what is left.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sumfit.data import Examples, pieces_of
from sumfit.data.labels import labelled
from sumfit.display import counted
from sumfit.encoders.kinds import TEXT
from sumfit.errors import SumfitError, listed, quoted
from sumfit.linalg import Array, Matrix
from sumfit.model import Outcome
from sumfit.model.answers import readout_of
from sumfit.model.ids import FINGERPRINT, KEY, Receipts, id_keys
from sumfit.model.ledger import Ledger
from sumfit.model.model import Model
from sumfit.model.tasks import UNNAMED, Task, Timeline, known_task, name_of_task, named_tasks
from sumfit.operations.learning import EMBED_ROWS
from sumfit.operations.merging import check_costs_nothing, checked_addable
from sumfit.operations.removal import (
    COLUMN_ENCODER_NOTE,
    Removal,
    require_forgetting,
    without_unlisted_receipts,
)
from sumfit.sums import column_encoder_hash
from sumfit.sums.base import Label

LOST_CORRECTIONS_NOTE = "Corrections that are too old to undo remain, and any of these may be one."


def forget(model: Model, batches: Iterable[Examples], *, force: bool = False) -> Outcome[Model]:
    """Unlearn one copy of each labelled row, and every correction of its input.

    A row may also be given under the label that it was corrected to. Whatever that correction
    overrode then goes with it. Of copies in several tasks, the latest goes, unless the row names
    its task. Raises if a row was not learned so.

    Args:
        force: Go on if the model lacks some fingerprints, trusting that each row was learned with
            the label given.
    """
    _require_fingerprints(force, model)
    removal, count, notes = Removal(model), 0, []
    corrected, seen = set[tuple[Label, int]](), set[int]()
    fullest = max((task.ledger for task in removal.tasks.values()), key=lambda ledger: ledger.bound)
    overridden: list[tuple[Matrix, Array]] = []
    for piece in pieces_of(batches, EMBED_ROWS):
        labels = labelled(piece, model.labels, model.multilabel).labels or []
        x = model.embed(piece)
        rows, prints = removal.prepare(x)
        corrected |= removal.remove_corrections(rows, prints)
        named = _tasks_named_by(piece, model)
        entries = defaultdict[Label, list[tuple[int, Label]]](list)
        for row, task in enumerate(removal.tasks_holding(prints, labels, named)):
            entry = labels[row], int(prints[row])
            if task is None:
                if entry not in corrected:
                    raise _not_learned(model, piece, row, *entry, named[row])
                corrected.remove(entry)
                overridden.append((rows[[row]], prints[[row]]))
                continue
            if isinstance(task, tuple):
                task = _require_one_task(task, piece.where(row))
                if entry in corrected:
                    where = piece.where(row)
                    notes += _check_label_is_as_learned(removal, x[[row]], labels[row], where)
            entries[task].append((row, labels[row]))
        for task, copies in entries.items():
            removal.remove_rows(task, rows, prints, copies)
        seen.update(prints[fullest.covers(prints)].tolist())
        count += len(piece)
    for rows, prints in overridden:  # last, since later rows may name these copies themselves
        removal.remove_all_copies(rows, prints)
    given = np.array(list(seen), np.int64)
    left = sum(len(t.ledger.copies(given, model.multilabel)) for t in removal.tasks.values())
    facts = {"forgotten": count, "copies_left": left if model.lists_every_row else None}
    return removal.commit(facts, [*notes, *_what_remains(model, left > 0)])


def erase(
    model: Model,
    batches: Iterable[Examples] | None,
    *,
    ids: Sequence[Any] | None = None,
    force: bool = False,
) -> Outcome[Model]:
    """Remove every copy and correction of these inputs, under whatever label.

    Raises if the model lacks the fingerprints to find them, or the inputs lack what finds them.

    Args:
        ids: In place of inputs, the IDs of the rows to remove.
        force: Go on if more of a table's rows match than are given. They may be other people's.
    """
    require_forgetting(model, "erase inputs")
    if batches is None and ids is not None:
        return _erase_ids(model, ids)
    if batches is None or ids is not None:
        raise SumfitError("Give either the inputs to erase or their IDs.")
    if not model.finds_inputs:
        how = "" if model.lists_every_row else " with force=True (--force)"
        raise SumfitError(
            "Cannot find these inputs: the model has too many rows to tell apart by what it "
            "keeps of their fingerprints. Give each copy, with the label that it was "
            f"learned with, to forget{how}. Rows that have IDs can be erased by those."
        )
    removal, copies, corrections, absent = Removal(model), 0, 0, 0
    found, given, is_embedded_anew, lacks_cells = set[int](), Counter[int](), False, False
    for piece in pieces_of(batches, EMBED_ROWS):
        rows, prints = removal.prepare(model.embed(piece))
        is_embedded_anew |= piece.kind is TEXT
        undone = [fingerprint for _, fingerprint in removal.remove_corrections(rows, prints)]
        removed = removal.remove_all_copies(rows, prints)
        found.update(undone, removed)
        given.update(prints.tolist())
        given.subtract(removed)
        lacks_cells |= piece.beside is None or bool(np.isnan(piece.beside).all(axis=0).any())
        copies, corrections = copies + len(removed), corrections + len(undone)
        absent += sum(fingerprint not in found for fingerprint in prints.tolist())
    noise = _service_notes(model, is_embedded_anew)
    if absent and noise:
        raise SumfitError(f"Cannot find {absent:,} of the inputs, so none was erased. {noise[0]}")
    notes = [*_what_remains(model, False), *noise]
    beside = listed(model.columns.get("beside", []))
    if absent and beside and lacks_cells:
        raise SumfitError(
            f"Cannot find {absent:,} of the inputs, so none was erased. This model knows a text by "
            f"its columns too. Give each with its {beside}, as it was learned."
        )
    if model.takes_cells and not model.encoder and not force and (others := (-given).total()):
        raise SumfitError(
            f"These inputs match {counted(others, 'more row')} than were given. Rows with the same "
            "cells are copies to this model, whatever their IDs, so those may be other people's. "
            "To remove one row for each, use forget. To erase all, pass force=True (--force)."
        )
    if absent:
        notes.append(
            f"The model has no trace of {absent:,} of the inputs. Check that they are given "
            f"as they were learned{beside and f', with {beside}'}."
        )
    facts = {"copies": copies, "corrections": corrections, "not_found": absent}
    return removal.commit({"erased": copies + corrections, **facts}, notes)


def _erase_ids(model: Model, ids: Sequence[Any]) -> Outcome[Model]:
    """Remove the rows that have these IDs, and their corrections. Name the IDs that it lacks."""
    if not model.receipts.rows and model.rows:
        raise SumfitError(
            "The model has no rows with IDs, so none was erased. Erase by the inputs themselves, "
            "or learn with IDs first (--id; ids=)."
        )
    removal, keys = Removal(model), id_keys(ids, model.seed, "position {}".format)
    found, corrections = removal.remove_ids(keys)
    unknown = [ids[place] for place in np.flatnonzero(~np.isin(keys, found)).tolist()]
    unknown = list(dict.fromkeys(map(str, unknown)))
    notes = [f"The model has no row with the ID {listed(unknown, 100)}."] if unknown else []
    if model.rows_without_ids:
        inputs = model.learned.receipts_of(found).ledger()
        if model.learned.ledger_without_ids().shared_inputs(inputs):
            notes.append(
                "The model also has some of these inputs as rows with no ID, and those stay. To "
                "remove them too, erase by the inputs."
            )
    if model.metadata.lost_corrections:
        notes.append(LOST_CORRECTIONS_NOTE)
    facts = {"copies": len(found), "corrections": corrections, "not_found": len(unknown)}
    return removal.commit(
        {"erased": len(found) + corrections, **facts, "unknown_ids": unknown}, notes
    )


def drop_ids(model: Model) -> Outcome[Model]:
    """Remove the receipts, which leaves the model that learned the same rows without IDs."""
    columns = model.metadata.columns
    columns = replace(columns, roles={k: v for k, v in columns.roles.items() if k != "id"})
    corrections = tuple(c._replace(key=None) for c in model.metadata.corrections)
    return model.commit(
        {"dropped": model.receipts.rows},
        undoable=True,
        timeline=model.learned.each(lambda task: replace(task, receipts=Receipts())),
        metadata=replace(model.metadata, columns=columns, corrections=corrections),
    )


def subtract(model: Model, other: Model, *, force: bool = False) -> Outcome[Model]:
    """Unlearn all the rows of another model. Raise unless this one has them all.

    Args:
        force: Go on if either model lacks some fingerprints, or if the other would narrow this.
    """
    other = checked_addable(model, other, "subtract")
    _require_fingerprints(force, model, other)
    metadata = model.metadata.minus(other.metadata)
    if other.ledger.lists_any(metadata.corrections):
        raise SumfitError(
            "Cannot subtract: some of the other model's rows have been corrected in this one, and "
            "a correction cannot be removed without its input. Undo those corrections first, or "
            "give the rows themselves to forget."
        )
    mine, theirs = Counter(model.metadata.corrections), Counter(other.metadata.corrections)
    tasks = dict(model.learned.tasks)
    overlaps = (tasks[n].ledger.overlap(other.learned.tasks[n].ledger) for n in other.tasks)
    if other.tasks.keys() - tasks.keys() or any(a < b for a, b in overlaps) or theirs - mine:
        raise SumfitError(
            "Cannot subtract: the other model has rows or corrections that this one never learned, "
            "or has already forgotten. Subtract only a shard that was merged, and only once."
        )
    for name, less in other.learned.tasks.items():
        if name in tasks and not tasks[name].receipts.agrees_with(less.receipts):
            raise SumfitError(
                "Cannot subtract: some IDs of the other model are of other rows in this one. Erase "
                "its rows by their IDs instead."
            )
    if not force:
        check_costs_nothing(model, other)
    for name in other.tasks:
        task, less = tasks[name], other.learned.tasks[name]
        receipts = task.receipts.split(KEY, less.receipts.column(KEY))[1]
        task = Task(task.sums.add(less.sums, -1), task.ledger.minus(less.ledger), receipts)
        prints = receipts.column(FINGERPRINT)
        tasks[name] = without_unlisted_receipts(task, prints[task.ledger.covers(prints)])
    timeline = Timeline(tasks)
    notes = [*_what_remains(model, timeline.ledger.shared_inputs(other.ledger) > 0)]
    return model.commit(notes=notes, timeline=timeline, metadata=metadata)


def remove_task(model: Model, task: Any) -> Outcome[Model]:
    """Drop a task's sums, fingerprints, corrections and scorecard. It needs none of its rows."""
    name = known_task(name_of_task(task, model.rules.period, model.tasks), model.tasks)
    gone, corrections = model.learned.tasks[name], model.metadata.corrections_in(name)
    others = {other: task for other, task in model.learned.tasks.items() if other != name}
    left = Ledger.pooled([task.ledger for task in others.values()])
    notes = [*_column_encoder_notes(model)]
    if left.shared_inputs(gone.ledger) > 0 and not model.takes_cells:
        notes.append("Some of its inputs are in other tasks too. To remove every copy, use erase.")
    if count := len({c.subject for c in corrections}):
        notes.append(f"Its {counted(count, 'correction')} went with it.")
    timeline = Timeline(others or {UNNAMED: model.new_task(UNNAMED, [UNNAMED])})
    return model.commit({"removed": gone.rows}, notes, undoable=True, timeline=timeline)


def _require_fingerprints(force: bool, *models: Model) -> None:
    """Raise unless the models list every row, or ``force`` says to go on without."""
    require_forgetting(models[0], "forget rows")
    if not force and not all(model.lists_every_row for model in models):
        raise SumfitError(
            "Cannot check that these rows were learned: there have been more rows than the budget "
            "keeps fingerprints for. Forgetting a row that was never learned corrupts the model. "
            "If you are sure of them, pass force=True (--force)."
        )


def _tasks_named_by(rows: Examples, model: Model) -> list[Label]:
    """Return the task that each row names, or None. Raises for one that the model lacks."""
    names = named_tasks(rows, model.rules.period, model.tasks, None)
    for name in set(names) - {None}:
        known_task(name, model.tasks)
    return names


def _require_one_task(tasks: tuple[Label, ...], where: str) -> Label:
    """Return the one task that a row could be in, or raise if there are several."""
    if len(tasks) > 1:
        raise SumfitError(
            f"Cannot forget {where}: without its fingerprint, it could be in any of the tasks "
            f"{listed(tasks)}. Name its task (task=, --task)."
        )
    return tasks[0]


def _check_label_is_as_learned(removal: Removal, x: Matrix, label: Label, where: str) -> list[str]:
    """Raise or return a note, for a row with no fingerprint that is given as it was corrected.

    If the correction changed the answer, the row was likely learned with another label or not at
    all, and subtracting it under this one would corrupt the sums.
    """
    plain = replace(removal.model, timeline=removal.timeline, retired=frozenset())
    if label in plain.labels:
        best = readout_of(plain).read(x, plain.live).logits.argmax()
        if plain.labels[best] == label:
            return [
                f"The input at {where} was corrected to {quoted(label)}, and is taken to have been "
                "learned with that label too. If it was not, learn it now with that label, which "
                "puts back what was wrongly subtracted."
            ]
    raise SumfitError(
        f"Cannot forget {where}: it was corrected to {quoted(label)}, and without its fingerprint "
        "the model cannot tell whether it was also learned, or with which label. Undo the "
        "correction. Then, if the row was learned, forget it with the label that it had then."
    )


def _column_encoder_notes(model: Model) -> Iterator[str]:
    """Yield a note if a frozen column encoder keeps values of rows that may have gone."""
    if column_encoder_hash(model.sums):
        yield COLUMN_ENCODER_NOTE


def _service_notes(model: Model, are_texts: bool) -> list[str]:
    """Return why rows that are given as texts may not be found, if a service embeds them."""
    if not (are_texts and model.encoder and model.encoder.is_service):
        return []
    return [
        "A service's embeddings differ a little from call to call, so a text may miss the copies "
        "of it that were learned. Learn rows with IDs (--id; ids=), and erase them by those. Or "
        "give the embeddings that were learned, which `sumfit embed` keeps."
    ]


def _what_remains(model: Model, copies: bool) -> Iterator[str]:
    """Yield notes on what a removal may leave in the model, such as other ``copies``."""
    if copies:
        yield (
            "Some of these inputs are still in the model, as further copies or under other "
            "labels. To remove every one, use erase."
        )
    yield from _column_encoder_notes(model)
    if not model.lists_every_row:
        yield (
            "Without all its fingerprints, the model cannot tell whether other copies of these "
            "rows remain, or corrections of them that are too old to undo."
        )
    elif model.metadata.lost_corrections:
        yield LOST_CORRECTIONS_NOTE


def _not_learned(
    model: Model, rows: Examples, row: int, label: Label, fingerprint: int, task: Label
) -> SumfitError:
    """Return the error for forgetting a row that the model has no copy of under this label."""
    ledger = model.ledger if task is None else model.learned.tasks[task].ledger
    copies = ledger.copies(np.array([fingerprint]), model.multilabel)
    learned, where = {under for _, under in copies}, rows.where(row)
    if label in learned:
        why = "it is listed more times than it was learned"
    elif learned:
        why = f"it was learned as {listed(sorted(learned))}, not as {quoted(label)}"
    elif noise := _service_notes(model, rows.kind is TEXT):
        return SumfitError(f"Cannot find {where}, so nothing was forgotten. {noise[0]}")
    else:
        there = "" if task is None else f" in the task {quoted(task)}"
        why = f"it was never learned{there}, or is already forgotten"
    return SumfitError(
        f"Cannot forget {where}: {why}. Give the rows and labels exactly as they were learned, or "
        "use erase, which needs no labels. Nothing was forgotten."
    )
