"""Taking rows out of a model, with their fingerprints, their receipts and their corrections."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sumfit.encoders.adapted import TRAINED
from sumfit.errors import SumfitError
from sumfit.linalg import Array, Matrix, blocks
from sumfit.model import Outcome, still_in_encoder
from sumfit.model.ids import EXPOSURE, FINGERPRINT, KEY, ROW, Receipts
from sumfit.model.ledger import SHORT, Correction, Ledger
from sumfit.model.model import Model
from sumfit.model.tasks import Task, Timeline
from sumfit.operations.learning import EMBED_ROWS
from sumfit.sums import column_encoder_hash
from sumfit.sums.base import Label, Targets, label_set

COLUMN_ENCODER_NOTE = (
    "The column encoder stays as it is, with some values from the model's first rows. To be rid of "
    "those too, start a new model."
)


class Removal:
    """The parts of a model that change while rows are taken out of it."""

    def __init__(self, model: Model) -> None:
        self.model, self.tasks = model, dict(model.learned.tasks)
        self.corrections = model.metadata.corrections
        self._exposures = dict[int, int]()
        """By fingerprint, the exposures of the inputs so far that have any."""
        self._removed_inputs = list[int]()
        """The fingerprints of the copies that were taken out by their input, and not by an ID."""

    def prepare(self, x: Matrix) -> tuple[Matrix, Array]:
        """Return embedded rows as the other methods take them, and their fingerprints."""
        rows, prints = self.model.sums.prepare(x)
        self._note_exposures(prints, self.model.exposure(x))
        return rows, prints

    @property
    def timeline(self) -> Timeline:
        return Timeline(dict(self.tasks))

    @property
    def notes(self) -> list[str]:
        """What stays of the rows outside the sums: in an adapted encoder, or a column encoder."""
        notes = [still_in_encoder(self.model)] if TRAINED in self._exposures.values() else []
        if column_encoder_hash(self.model.sums) and self.timeline.rows != self.model.tasks:
            notes.append(COLUMN_ENCODER_NOTE)
        return notes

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

        A replaced row gets its former label back. Returns the label and fingerprint of each.
        """
        given = prints.tolist()
        row_of = {form: row for row, mark in enumerate(given) for form in (mark, mark % SHORT)}
        chosen = set(zip(labels, given, strict=True)) if labels else None
        weights, kept = Counter[tuple[Label, int, Label]](), []
        for correction in self.corrections:
            label, row = correction.label, row_of.get(correction.fingerprint)
            if row is not None and (chosen is None or (label, given[row]) in chosen):
                weights[label, row, correction.task] += correction.weight
                if correction.is_replacement:
                    undone = correction._replace(label=correction.former, former=label)
                    self.replace_label(undone._replace(fingerprint=given[row]), rows[[row]])
            else:
                kept.append(correction)
        alike = defaultdict(list)
        for (label, row, task), weight in (+weights).items():
            alike[task, weight].append((label, row))
        for (task, weight), entries in alike.items():
            inputs = rows[[row for _, row in entries]]
            self._update(task, inputs, Targets.of([label for label, _ in entries]), -weight)
        self.corrections = tuple(kept)
        return {(label, given[row]) for label, row, _ in weights}

    def remove_rows(
        self, name: Label, rows: Matrix, prints: Array, entries: Sequence[tuple[int, Label]]
    ) -> None:
        """Take a learned copy out of a task for each entry: a row's position, and its label."""
        for block in blocks(len(entries), EMBED_ROWS):
            chosen = [row for row, _ in entries[block]]
            self._count(name, rows[chosen], prints[chosen], [k for _, k in entries[block]], -1)
            self._removed_inputs += prints[chosen].tolist()

    def remove_all_copies(self, rows: Matrix, prints: Array) -> list[int]:
        """Take out every learned copy of these inputs. Returns the fingerprint of each."""
        removed = []
        for name, task in self.tasks.items():
            distinct, first = np.unique(task.ledger.as_kept(prints), return_index=True)
            copies = task.ledger.copies(distinct, self.model.multilabel)
            self.remove_rows(name, rows, prints, [(first[row], label) for row, label in copies])
            removed += [int(prints[first[row]]) for row, _ in copies]
        return removed

    def remove_ids(self, keys: Array) -> tuple[Array, int]:
        """Take out the rows that have these keys, and their corrections, by their receipts.

        Returns the keys that were found, and the number of corrections.
        """
        gone, found = set(keys.tolist()), []
        corrected = {c.subject for c in self.corrections if c.key in gone}
        self.corrections = tuple(c for c in self.corrections if c.key not in gone)
        for name in self.tasks:
            leaving, staying = self.tasks[name].receipts.split(KEY, keys)
            self.tasks[name] = replace(self.tasks[name], receipts=staying)
            found.append(leaving.column(KEY))
            for target, group in leaving.groups.items():
                for block in blocks(len(group), EMBED_ROWS):
                    rows, prints = self._rows_in(group[block])
                    self._count(name, rows, prints, [target] * len(rows), -1)
                    corrected |= self._remove_weights(rows, prints)
        return np.concatenate(found), len(corrected)

    def remove_copies_without_ids(self, receipts: Receipts) -> int:
        """Take out for each receipt a copy of its input that has no ID, and count those found."""
        count = 0
        for target, group in receipts.groups.items():
            rows, prints = self._rows_in(group)
            self.remove_corrections(rows, prints)
            left = set(range(len(rows)))
            for name, task in self.tasks.items():
                spare, entries = self._copies_without_ids(task, prints), []
                for row in sorted(left):
                    if labels := spare[int(prints[row])]:
                        entries.append((row, label := target if target in labels else labels[0]))
                        labels.remove(label)
                self.remove_rows(name, rows, prints, entries)
                left -= {row for row, _ in entries}
            count += len(rows) - len(left)
        return count

    def copies_of(self, fingerprint: int) -> list[tuple[Label, Label, int | None]]:
        """Return the task, the label and any key of each learned copy of an input."""
        found: list[tuple[Label, Label, int | None]] = []
        for name, task in self.tasks.items():
            with_ids = task.receipts.split(FINGERPRINT, prints := np.array([fingerprint]))[0]
            copies: list[Any] = [*zip(with_ids.targets, with_ids.column(KEY).tolist(), strict=True)]
            if self.model.finds_inputs:
                copies += [(k, None) for k in self._copies_without_ids(task, prints)[fingerprint]]
            found += [(name, *copy) for copy in sorted(copies, key=lambda copy: copy[0])]
        return found

    def replace_label(self, change: Correction, row: Matrix) -> None:
        """Move one learned copy of a prepared row, and any receipt, from its ``former`` label."""
        name, prints = change.task, np.array([change.fingerprint])
        self._count(name, row, prints, [change.label], 1)
        self._count(name, row, prints, [change.former], -1)
        if change.key is not None:
            moved, others = self.tasks[name].receipts.split(KEY, np.array([change.key]))
            receipts = Receipts.pooled([others, moved.relabel({change.former: change.label})])
            self.tasks[name] = replace(self.tasks[name], receipts=receipts)

    def draft(self, names: Sequence[Label]) -> Model:
        """Return the model with what is left of these tasks. That is not yet committed."""
        model = replace(self.model, timeline=self.timeline)
        timeline = model.with_only([name for name in names if name in model.tasks]).timeline
        return replace(model, timeline=timeline).with_metadata(corrections=self.corrections)

    def commit(self, facts: dict[str, Any], notes: Sequence[str] = ()) -> Outcome[Model]:
        """Commit the removals so far. Raise if it cannot be told which IDs they were of."""
        if count := list(self._exposures.values()).count(TRAINED):
            facts = facts | {"in_encoder": count}
        inputs = np.array(self._removed_inputs, np.int64)
        timeline = self.timeline.each(lambda task: without_unlisted_receipts(task, inputs))
        metadata = replace(self.model.metadata, corrections=self.corrections)
        notes = [*notes, *self.notes]
        return self.model.commit(facts, notes, undoable=True, timeline=timeline, metadata=metadata)

    def _rows_in(self, receipts: Array) -> tuple[Matrix, Array]:
        """Return the prepared rows that some receipts hold, and their fingerprints."""
        self._note_exposures(receipts[:, FINGERPRINT], receipts[:, EXPOSURE])
        return self.model.sums.row_code.decode(receipts[:, ROW:]), receipts[:, FINGERPRINT]

    def _note_exposures(self, prints: Array, exposure: Array) -> None:
        some = np.flatnonzero(exposure)
        self._exposures.update(zip(prints[some].tolist(), exposure[some].tolist(), strict=True))

    def _remove_weights(self, rows: Matrix, prints: Array) -> set[tuple[Label, int]]:
        """Take back these inputs' corrections, but not the replacements of their other copies."""
        everything = self.corrections
        self.corrections = tuple(c for c in everything if not c.is_replacement)
        removed, left = self.remove_corrections(rows, prints), set(self.corrections)
        self.corrections = tuple(c for c in everything if c.is_replacement or c in left)
        return removed

    def _copies_without_ids(self, task: Task, prints: Array) -> dict[int, list[Label]]:
        """Return, by each of these fingerprints, the labels of a task's copies that have no ID."""
        distinct, labels = np.unique(prints), defaultdict(list)
        ledger = task.ledger.minus(task.receipts.split(FINGERPRINT, distinct)[0].ledger())
        for row, label in ledger.copies(distinct, self.model.multilabel):
            labels[int(distinct[row])].append(label)
        return labels

    def _count(
        self, name: Label, rows: Matrix, prints: Array, labels: list[Label], sign: int
    ) -> None:
        """Add prepared rows to a task's sums and ledger, or with a negative sign take them out."""
        self._update(name, rows, targets := Targets.of(labels), sign)
        exposure = np.array([self._exposures.get(mark, 0) for mark in prints.tolist()])
        ledger, change = self.tasks[name].ledger, Ledger.of(prints, targets, exposure)
        ledger = ledger.plus(change) if sign > 0 else ledger.minus(change)
        self.tasks[name] = replace(self.tasks[name], ledger=ledger)

    def _update(self, name: Label, rows: Matrix, targets: Targets, weight: int) -> None:
        """Count prepared rows ``weight`` more times in a task's sums."""
        sums = self.tasks[name].sums.update(rows, targets, weight, self.model.kernel_device)
        self.tasks[name] = replace(self.tasks[name], sums=sums)


def without_unlisted_receipts(task: Task, prints: Array) -> Task:
    """Drop the receipts of these inputs whose copies have left the task's ledger.

    Copies with no ID are taken to have gone first. Raises if it cannot be told which IDs went.
    """
    suspects = task.receipts.split(FINGERPRINT, prints)[0]
    if not suspects:
        return task
    prints, targets = suspects.column(FINGERPRINT), suspects.targets
    is_gone = task.ledger.missing_rows(prints, Targets.of(targets))
    fates = set(zip(prints.tolist(), targets, is_gone.tolist(), strict=True))
    if len(fates) > len({fate[:2] for fate in fates}) or not task.ledger.covers(prints).all():
        raise SumfitError(
            "Cannot tell which IDs these rows have, since several may share an input and a label. "
            "Erase them by their IDs (erase --id; ids=)."
        )
    return replace(task, receipts=task.receipts.split(KEY, suspects.column(KEY)[is_gone])[1])


def require_forgetting(model: Model, action: str) -> None:
    """Raise unless the model's form can take rows out, as this action needs."""
    model.check_can_learn(action)
    if not model.sums.can_forget:
        raise SumfitError(
            f"A {model.settings.method} model cannot {action}: it keeps too little of each row to "
            "take it out. To be rid of a row, retire its label, which erases the class, and learn "
            "the other rows again."
        )
