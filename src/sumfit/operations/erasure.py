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

from sumfit.data.examples import Examples, pieces_of
from sumfit.data.labels import labelled
from sumfit.display import counted
from sumfit.encoders.adapted import TRAINED
from sumfit.encoders.kinds import TEXT
from sumfit.errors import SumfitError, listed, quoted
from sumfit.linalg import Array, Matrix, blocks
from sumfit.model import Outcome, still_in_encoder
from sumfit.model.ledger import SHORT, Ledger
from sumfit.model.model import Model
from sumfit.model.solving import readout_of
from sumfit.model.tasks import UNNAMED, Task, Timeline, known_task, name_of_task, named_tasks
from sumfit.operations.learning import EMBED_ROWS
from sumfit.operations.merging import check_costs_nothing, checked_addable
from sumfit.sums import column_encoder_hash
from sumfit.sums.base import Label, Targets, label_set


class Removal:
    """The parts of a model that change while rows are taken out of it."""

    def __init__(self, model: Model) -> None:
        self.model, self.tasks = model, dict(model.learned.tasks)
        self.corrections = model.metadata.corrections
        self._exposures = dict[int, int]()
        """By fingerprint, the exposures of the inputs so far that have any."""

    def prepare(self, x: Matrix) -> tuple[Matrix, Array]:
        """Return embedded rows as the other methods take them, and their fingerprints."""
        rows, prints = self.model.sums.prepare(x)
        some = np.flatnonzero(exposure := self.model.exposure(x))
        self._exposures.update(zip(prints[some].tolist(), exposure[some].tolist(), strict=True))
        return rows, prints

    @property
    def timeline(self) -> Timeline:
        return Timeline(dict(self.tasks))

    def tasks_holding(self, prints: Array, labels: list[Label], named: list[Label]) -> list[Label]:
        """Return, for each row, the latest task with a copy of it to spare, or None.

        A row whose task is ``named`` is looked for only there. One that no task has a fingerprint
        of may be in a task that lacks some, and is then given all such tasks, as a tuple.
        """
        found: list[Any] = [None] * len(prints)
        unsure = defaultdict[int, tuple[Label, ...]](tuple)
        for name, task in reversed(self.tasks.items()):
            may_be_here = (row for row, asked in enumerate(named) if asked in (None, name))
            rows = [row for row in may_be_here if found[row] is None]
            targets, known = Targets.of([labels[r] for r in rows]), set(task.sums.tally.labels)
            is_listed = task.ledger.covers(prints)
            for row in np.array(rows, int)[~task.ledger.missing_rows(prints[rows], targets)]:
                if is_listed[row]:
                    found[row] = name
                elif known >= label_set(labels[row]) or len(self.tasks) == 1:
                    unsure[row] += (name,)
        return [unsure.get(row) if name is None else name for row, name in enumerate(found)]

    def remove_corrections(
        self, rows: Matrix, prints: Array, labels: list[Label] | None = None
    ) -> set[tuple[Label, int]]:
        """Take back the corrections of these inputs: those to ``labels``, if given, or else all.

        Returns the label and fingerprint of each.
        """
        given = prints.tolist()
        row_of = {form: row for row, mark in enumerate(given) for form in (mark, mark % SHORT)}
        chosen = set(zip(labels, given, strict=True)) if labels else None
        weights, kept = Counter[tuple[Label, int, Label]](), []
        for correction in self.corrections:
            label, row = correction.label, row_of.get(correction.fingerprint)
            if row is not None and (chosen is None or (label, given[row]) in chosen):
                weights[label, row, correction.task] += correction.weight
            else:
                kept.append(correction)
        alike = defaultdict(list)
        for (label, row, task), weight in weights.items():
            alike[task, weight].append((label, row))
        for (task, weight), entries in alike.items():
            inputs = rows[[row for _, row in entries]]
            self._subtract(task, inputs, Targets.of([label for label, _ in entries]), weight)
        self.corrections = tuple(kept)
        return {(label, given[row]) for label, row, _ in weights}

    def remove_rows(
        self, name: Label, rows: Matrix, prints: Array, entries: Sequence[tuple[int, Label]]
    ) -> None:
        """Take a learned copy out of a task for each entry: a row's position, and its label."""
        for block in blocks(len(entries), EMBED_ROWS):
            chosen = [row for row, _ in entries[block]]
            targets = Targets.of([label for _, label in entries[block]])
            self._subtract(name, rows[chosen], targets, 1)
            exposure = np.array([self._exposures.get(mark, 0) for mark in prints[chosen].tolist()])
            ledger = self.tasks[name].ledger.minus(Ledger.of(prints[chosen], targets, exposure))
            self.tasks[name] = replace(self.tasks[name], ledger=ledger)

    def remove_all_copies(self, rows: Matrix, prints: Array) -> list[int]:
        """Take out every learned copy of these inputs. Returns the fingerprint of each."""
        removed = []
        for name, task in self.tasks.items():
            distinct, first = np.unique(task.ledger.as_kept(prints), return_index=True)
            copies = task.ledger.copies(distinct, self.model.multilabel)
            self.remove_rows(name, rows, prints, [(first[row], label) for row, label in copies])
            removed += [int(prints[first[row]]) for row, _ in copies]
        return removed

    def commit(self, facts: dict[str, Any], notes: Sequence[str] = ()) -> Outcome[Model]:
        """Commit the removals so far to the model."""
        model, metadata = self.model, replace(self.model.metadata, corrections=self.corrections)
        if count := list(self._exposures.values()).count(TRAINED):
            facts, notes = facts | {"in_encoder": count}, [*notes, still_in_encoder(model)]
        return model.commit(facts, notes, undoable=True, timeline=self.timeline, metadata=metadata)

    def _subtract(self, name: Label, rows: Matrix, targets: Targets, weight: int) -> None:
        """Take prepared rows out of a task's sums ``weight`` times."""
        sums = self.tasks[name].sums.update(rows, targets, -weight, self.model.kernel_device)
        self.tasks[name] = replace(self.tasks[name], sums=sums)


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


def erase(model: Model, batches: Iterable[Examples], *, force: bool = False) -> Outcome[Model]:
    """Remove every copy and correction of these inputs, under whatever label.

    Raises if the model lacks the fingerprints to find them, or the inputs lack what finds them.

    Args:
        force: Go on if more of a table's rows match than are given. They may be other people's.
    """
    require_forgetting(model, "erase inputs")
    if not model.finds_inputs:
        how = "" if model.lists_every_row else " with force=True (--force)"
        raise SumfitError(
            "Cannot find these inputs: the model has too many rows to tell apart by what it "
            "keeps of their fingerprints. Give each copy, with the label that it was "
            f"learned with, to forget{how}."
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


def subtract(model: Model, other: Model, *, force: bool = False) -> Outcome[Model]:
    """Unlearn all the rows of another model. Raise unless this one has them all.

    Args:
        force: Go on if either model lacks some fingerprints, or if the other would narrow this.
    """
    other = checked_addable(model, other, "subtract")
    _require_fingerprints(force, model, other)
    mine, theirs = Counter(model.metadata.corrections), Counter(other.metadata.corrections)
    tasks = dict(model.learned.tasks)
    overlaps = (tasks[n].ledger.overlap(other.learned.tasks[n].ledger) for n in other.tasks)
    if other.tasks.keys() - tasks.keys() or any(a < b for a, b in overlaps) or theirs - mine:
        raise SumfitError(
            "Cannot subtract: the other model has rows or corrections that this one never learned, "
            "or has already forgotten. Subtract only a shard that was merged, and only once."
        )
    metadata = model.metadata.minus(other.metadata)
    if other.ledger.lists_any(metadata.corrections):
        raise SumfitError(
            "Cannot subtract: some of the other model's rows have been corrected in this one, and "
            "a correction cannot be removed without its input. Undo those corrections first, or "
            "give the rows themselves to forget."
        )
    if not force:
        check_costs_nothing(model, other)
    for name in other.tasks:
        task, less = tasks[name], other.learned.tasks[name]
        tasks[name] = Task(task.sums.add(less.sums, -1), task.ledger.minus(less.ledger))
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
    if count := len({c[:2] for c in corrections}):
        notes.append(f"Its {counted(count, 'correction')} went with it.")
    timeline = Timeline(others or {UNNAMED: model.new_task(UNNAMED, [UNNAMED])})
    return model.commit({"removed": gone.rows}, notes, undoable=True, timeline=timeline)


def require_forgetting(model: Model, action: str) -> None:
    """Raise unless the model's form can take rows out, as this action needs."""
    model.check_can_learn(action)
    if not model.sums.can_forget:
        raise SumfitError(
            f"A {model.settings.method} model cannot {action}: it keeps too little of each row to "
            "take it out. To be rid of a row, retire its label, which erases the class, and learn "
            "the other rows again."
        )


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
        yield (
            "The column encoder stays as it is, with some values from the model's first rows. To "
            "be rid of those too, start a new model."
        )


def _service_notes(model: Model, are_texts: bool) -> list[str]:
    """Return why rows that are given as texts may not be found, if a service embeds them."""
    if not (are_texts and model.encoder and model.encoder.is_service):
        return []
    return [
        "A service's embeddings differ a little from call to call, so a text may miss the copies "
        "of it that were learned. Give the embeddings that were learned, which `sumfit embed` "
        "keeps, or remove their task."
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
        yield "Corrections that are too old to undo remain, and any of these inputs may be one."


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
