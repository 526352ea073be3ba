"""A file, its journal and its model, held together while the page is open."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from threading import RLock
from typing import Any

import numpy as np

from sumfit.display import counted
from sumfit.encoders.kinds import TEXT
from sumfit.labelling.journal import FILE, SKIPPED, Changes, Journal, StepKind
from sumfit.labelling.learner import Learner, RowLabels
from sumfit.labelling.rows import Positions, Rows
from sumfit.linalg import Array
from sumfit.model.answers import Answers, Predictor, readout_of
from sumfit.model.model import Model, Solved
from sumfit.storage import Location, is_database, redacted_address
from sumfit.storage.format import version_of
from sumfit.storage.places import SUFFIX, file_name
from sumfit.sums.base import Label


def journal_path(data: Path, where: Location) -> Path:
    """Return the journal for a file and a model, so that one file can be labelled in two ways."""
    data = data.resolve()
    if where.store and is_database(where.store):
        name, home = file_name(where.name), redacted_address(where.store)
    else:
        model = where.place().path(where.name).resolve()
        name, home = model.name, _path_between(data.parent, model.parent)
    # Models of one name in different places must not get each other's answers.
    mark = "" if home == os.curdir else f"-{sha256(os.fsencode(home)).hexdigest()[:6]}"
    return data.with_name(f"{data.name}.{name.removesuffix(SUFFIX)}{mark}.sqlite")


def _path_between(start: Path, end: Path) -> str:
    """Return the path from one folder to another, which outlasts moving both."""
    return os.path.relpath(end, start) if start.drive == end.drive else str(end)


class Project:
    """All the state of the page. Every change goes through ``decide``.

    Args:
        open_model: Returns the model that is saved at ``where``, or else a blank one.
        say: Called with each remark for the terminal.

    Attributes:
        lock: Held to make a change, or to read several things that must agree.
        model: Has every decision so far. It is immutable, so it is used without the lock. To
            answer at once, it is solved with the tuning of a few steps before.
        is_usable: Marks the rows that are neither blank nor damaged.
        to_import: The rows whose labels in the file are not yet among the decisions.
        last_call: When a person last asked for something, by the monotonic clock.
        problems: By its name, why some work in the background is failing.
    """

    def __init__(
        self,
        rows: Rows,
        journal: Journal,
        where: Location,
        open_model: Callable[[], Model],
        say: Callable[[str], None],
    ) -> None:
        self.rows, self.journal, self.where, self.say = rows, journal, where, say
        self.decisions, self.problems = journal.decisions, dict[str, str]()
        self.last_call = -np.inf
        self._tuned: Solved | None = None
        self.lock, self._saving = RLock(), RLock()
        self._place, self._open_model = where.place(), open_model
        self._version, opened = self._place.version(where.name), open_model()
        self.learner = Learner(rows, journal, opened, say)
        self.embeddings, self._saved = self.learner.embeddings, opened
        self.model = self.learner.caught_up(opened, self._version)

        self.is_usable = np.zeros(len(rows), bool)
        self.is_usable[rows.order] = True
        self.is_labelled, self._is_waiting = np.zeros((2, len(rows)), bool)
        self.file_labels = rows.labels_in_file(self.model)
        self.to_import = self._changed_in_file()
        self._note_closed(rows.keys)

    # What it holds

    def labels(self) -> list[Label]:
        """Return the labels that a row may be given, sorted."""
        return sorted({*self.model.classes, *self.decisions.descriptions})

    def labels_of(self, row: int) -> list[Label] | None:
        """Return a row's labels, or None if it has had no answer."""
        return self.decisions.labels.get(self.rows.keys[row])

    def label_in_file(self, row: int) -> Any:
        """Return a row's labels in the file as they are called now, or None if none is left."""
        if not (labels := self.file_labels.get(row)):
            return labels
        spellings = self.decisions.spellings
        return sorted({new for label in labels for new in spellings.get(label, [label])}) or None

    def are_open(self) -> Array:
        """Return a mask of the rows that have no label, and have not been skipped."""
        return self.is_usable & ~(self.is_labelled | self._is_waiting)

    def sample_of_open(self, size: int) -> Array:
        """Return up to this many open rows at random, of those embedded and not reserved."""
        rows = np.flatnonzero(self.are_open() & self.embeddings.is_ready & ~self.rows.is_reserved)
        return np.sort(np.random.default_rng(self.journal.last_step).permutation(rows)[:size])

    def tuned_model(self) -> Model:
        """Return the model solved in full, as if it were loaded. Later ones borrow its tuning."""
        model = replace(self.model, solved=None)
        if model.classes and (lender := readout_of(model).lending_its_tuning()):
            self._tuned = Solved(None, lender)
        return model

    def answers(self, rows: Positions, model: Model | None = None) -> Answers | None:
        """Return the answers of the model, or of this one, for some rows. It may have none."""
        model = model or self.model
        if not (model.classes and len(rows)):
            return None
        return Predictor.of(model).answers(self.embeddings.batch(rows))

    def checks_of(self, labels: RowLabels) -> dict[str, dict[str, Any]]:
        """Return, by key, the checks of these labelled rows, less any that the model has learned.

        In a table, a row with the same cells as a learned one is still another row.
        """
        rows = list(labels)
        model, answers = self.model, self.answers(rows)
        if answers is None:
            return {}
        prints = model.sums.prepare(model.embed(self.embeddings.batch(rows)))[1]
        is_known = model.ledger.lists(prints, model.multilabel) & bool(model.encoder)
        found = zip(
            rows, answers.label_sets(), answers.confidence().tolist(), is_known, strict=True
        )
        return {
            self.rows.keys[row]: {
                "guess": sorted(guess),
                "answer": labels[row],
                "confidence": chance,
                "rows": model.rows,
            }
            for row, guess, chance, known in found
            if not known
        }

    def status(self) -> dict[str, Any]:
        """Return, for JSON, what every view shows."""
        with self.lock:
            model, undo, decisions = self.model, self.journal.next_undo, self.decisions
            counts, descriptions = model.counts, decisions.descriptions
            skipped = [key for key, mark in decisions.marks.items() if mark == SKIPPED]
            return {
                "file": Path(self.rows.name).resolve().name,
                "model": str(self.where),
                "rows": int(self.is_usable.sum()),
                "read": int(np.sum(self.embeddings.is_ready & self.is_usable)),
                "importing": len(self.to_import),
                "labelled": int(self.is_labelled.sum()),
                "skipped": len(skipped),
                "labels": [
                    {"label": k, "rows": counts.get(k, 0), "description": descriptions.get(k, "")}
                    for k in self.labels()
                ],
                "keyOrder": [*(k for k in model.classes if k not in descriptions), *descriptions],
                "several": model.multilabel,
                "isEmpty": not model.rows and not self.rows.has_several_labels,
                "readsText": model.reads is TEXT,
                "undo": undo and {"step": undo.number, "words": undo.words},
                "problems": list(self.problems.values()),
            }

    # Changing it

    def decide(self, kind: StepKind, words: str, changes: Changes) -> None:
        """Make a change in the model and then in the journal. If either refuses, neither has it."""
        with self.lock:
            model = self.learner.changed(self.model, self.decisions.labels, changes)
            self._record(kind, words, changes, model)

    def import_labels(self, rows: list[int], as_checks: bool) -> None:
        """Take the file's labels of some embedded rows. ``as_checks`` tests the model on them."""
        with self.lock:
            keys, labels = self.rows.keys, {row: self.label_in_file(row) for row in rows}
            new = {row: k for row, k in labels.items() if k is not None}
            new = {row: k for row, k in new.items() if self.labels_of(row) is None}
            changes: dict[str, Mapping[str, Any]] = {
                "labels": {keys[row]: labels[row] for row in rows},
                "sources": {keys[row]: None if labels[row] is None else FILE for row in rows},
                "checks": self.checks_of(new) if as_checks else {},
            }
            model = self.learner.with_imported(self.model, changes, new)
            self._record("import", "Read from the file", changes, model)
            self.to_import = self.to_import.difference(rows)
            self._is_waiting[rows] = False

    @contextmanager
    def saving_at_once(self) -> Iterator[None]:
        """Hold the lock for a change that cannot be undone, and save before any other is made."""
        with self._saving, self.lock:
            yield
            self.save()

    def save(self) -> None:
        """Save the model if it has changed, on top of whatever others have written meanwhile."""

        def change() -> tuple[bytes | None, tuple[Model, bytes | None]]:
            with self.lock:
                if (version := self._place.version(self.where.name)) != self._version:
                    self.model = self.learner.caught_up(self._open_model(), version)
                model, step = self.model, self.journal.last_step
            if version is None and not model.labels:
                return None, (model, version)
            data = model.to_bytes()
            self.journal.announce_save(version_of(data), step)
            return None if version_of(data) == version else data, (model, version_of(data))

        with self._saving:
            if self.model is not self._saved:
                self._saved, self._version = self._place.edit(self.where.name, change)
                self.journal.confirm_save(self._version or b"")

    def finish(self) -> None:
        """Save the model for the last time."""
        with self.saving_at_once():
            self.model = self.learner.at_full_width(self.model)

    def leave_out(self, row: int) -> None:
        """Never offer or import a row, since it cannot be embedded."""
        with self.lock:
            self.is_usable[row], self.to_import = False, self.to_import - {row}

    def _record(self, kind: StepKind, words: str, changes: Changes, model: Model) -> None:
        """Put a step on disk, and then take up the model that has it."""
        self.journal.append(kind, words, changes)
        self.model = replace(model, solved=self._tuned or model.solved)
        self._note_closed([*changes.get("labels", ()), *changes.get("marks", ())])

    def _note_closed(self, keys: list[str]) -> None:
        """Work out again whether the rows that have these keys are open."""
        labels, marks = self.decisions.labels, self.decisions.marks
        for key in keys:
            if (row := self.rows.positions.get(key)) is not None:
                self.is_labelled[row] = key in labels
                self._is_waiting[row] = row in self.to_import or marks.get(key) == SKIPPED

    def _changed_in_file(self) -> frozenset[int]:
        """Return the rows whose labels in the file are news. A person's answers stand."""
        if lost := len(self.decisions.labels.keys() - self.rows.positions.keys()):
            self.say(f"No longer in the file, but still learned: {counted(lost, 'labelled row')}.")
        if self.rows.examples.labels is None:  # a file with no column of labels withdraws none
            return frozenset()
        rows = (r for r in self.rows.order.tolist() if self.label_in_file(r) != self.labels_of(r))
        sources = {row: self.decisions.sources.get(self.rows.keys[row], FILE) for row in rows}
        if overruled := sum(sources[row] != FILE for row in sources.keys() & self.file_labels):
            self.say(f"In {counted(overruled, 'row')}, your answer stands in place of the file's.")
        changed = frozenset(row for row, source in sources.items() if source == FILE)
        if cleared := len(changed - self.file_labels.keys()):
            self.say(f"Unlearning {counted(cleared, 'row')} whose label in the file was cleared.")
        return changed
