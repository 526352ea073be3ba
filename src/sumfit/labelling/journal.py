"""The SQLite file beside the data: every decision in order, the model's saves, and embeddings."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from secrets import token_hex
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from sumfit.model.embedding_cache import EmbeddingCache
from sumfit.sums.base import Label

Changes: TypeAlias = Mapping[str, Mapping[Any, Any]]
"""New entries for some fields of ``Decisions``. None removes an entry."""
StepKind: TypeAlias = Literal["person", "final", "undo", "import"]
"""A person's step can be undone, unless it or a later one is final. An import is none of theirs."""
ASKED, PICKED, FILE = "asked", "picked", "file"
"""A row was put to a person, or picked by one from a list, or had its labels in the file."""
SKIPPED, UNTICKED, KEPT = "skipped", "unticked", "kept"


class Step(NamedTuple):
    """One decision. ``words`` say what it was, for the button that undoes it."""

    number: int
    kind: StepKind
    words: str
    changes: Changes


@dataclass
class Decisions:
    """The result of some steps, as JSON values. The first four fields are indexed by row key."""

    labels: dict[str, list[Label]] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    """How each row got its labels: ``ASKED``, ``PICKED`` or ``FILE``."""
    marks: dict[str, str] = field(default_factory=dict)
    """``SKIPPED``, ``UNTICKED`` among the sure rows, or ``KEPT`` against the model's doubt."""
    checks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For a row that was drawn at random, the ``guess`` and ``confidence`` of the model that had
    not yet learned it, that model's number of ``rows``, and the first ``answer`` that it got."""
    descriptions: dict[Label, str] = field(default_factory=dict)
    """The description of each label that a person has named, which may be blank."""
    spellings: dict[Label, list[Label]] = field(default_factory=dict)
    """What a label of the file has become, or an empty list if it was retired."""
    revisions: dict[int, list[Any]] = field(default_factory=dict)
    """In order, each old label and its new one or None, for the model's rows from elsewhere."""
    settings: dict[str, bool] = field(default_factory=dict)
    """Whether a row may have ``several`` labels."""

    def apply(self, changes: Changes) -> Changes:
        """Make the changes, and return those that would take them back."""
        inverse = {}
        for name, entries in changes.items():
            known = getattr(self, name)
            inverse[name] = {key: known.pop(key, None) for key in entries}
            known.update((key, value) for key, value in entries.items() if value is not None)
        return inverse

    def changes_to(self, other: Self) -> Changes:
        """Return the changes that would turn these into the others."""
        return {
            name: {k: new.get(k) for k in old.keys() | new.keys() if old.get(k) != new.get(k)}
            for (name, old), new in zip(vars(self).items(), vars(other).values(), strict=True)
        }


class Journal(EmbeddingCache):
    """A cache of embeddings that also keeps the decisions, and which of them the model has.

    Its ``secret`` is part of the page's address, and is kept so that a tab outlasts a restart.
    """

    SCHEMA = f"""{EmbeddingCache.SCHEMA}
        CREATE TABLE steps (number INTEGER PRIMARY KEY, kind TEXT, words TEXT, changes TEXT,
                            time TEXT DEFAULT CURRENT_TIMESTAMP);
        CREATE TABLE saves (version BLOB PRIMARY KEY, step INTEGER);
        CREATE TABLE page (number INTEGER PRIMARY KEY, secret TEXT);
    """
    NOUN, IF_IN_USE = "journal", "Go on in the page that is open, or stop that first."
    IF_OTHER = "Restore it, or move it away."

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._transaction() as database:
            database.execute("INSERT OR IGNORE INTO page VALUES (1, ?)", [token_hex(12)])
            (self.secret,) = database.execute("SELECT secret FROM page").fetchone()
        self.decisions, self.last_step = Decisions(), 0
        self._undoable: list[Step] = []
        """The steps that can be undone, each with the changes that would do that."""
        for step in self._steps():
            self._follow(step)

    def close(self) -> None:
        """Let go of the file, and remove it if it holds nothing."""
        with self._lock:
            has_embeddings = self._database.execute("SELECT 1 FROM embeddings").fetchone()
        super().close()
        if not (self.last_step or has_embeddings):
            self.path.unlink(missing_ok=True)

    # Decisions

    def append(self, kind: StepKind, words: str, changes: Changes) -> None:
        """Put a step on disk, and then apply it to the decisions."""
        step = Step(self.last_step + 1, kind, words, changes)
        pairs = json.dumps({name: list(entries.items()) for name, entries in changes.items()})
        with self._transaction() as database:
            insert = "INSERT INTO steps (number, kind, words, changes) VALUES (?, ?, ?, ?)"
            database.execute(insert, (*step[:3], pairs))
        self._follow(step)

    @property
    def next_undo(self) -> Step | None:
        """The latest step that can be undone, with the changes that would do that."""
        return self._undoable[-1] if self._undoable else None

    def decisions_at(self, number: int) -> Decisions:
        """Return the decisions as they were after the step of this number."""
        decisions = Decisions()
        for step in self._steps()[:number]:
            decisions.apply(step.changes)
        return decisions

    def _steps(self) -> list[Step]:
        with self._transaction() as database:
            rows = database.execute("SELECT number, kind, words, changes FROM steps ORDER BY 1")
            return [
                Step(number, kind, words, {k: dict(v) for k, v in json.loads(pairs).items()})
                for number, kind, words, pairs in rows
            ]

    def _follow(self, step: Step) -> None:
        """Apply a step that is on disk, and keep track of what can be undone."""
        inverse, self.last_step = self.decisions.apply(step.changes), step.number
        if step.kind == "person":
            self._undoable.append(step._replace(changes=inverse))
        elif step.kind == "undo":
            self._undoable.pop()
        elif step.kind == "final":
            self._undoable.clear()

    # Saves of the model

    def saves(self) -> dict[bytes, int]:
        """Return the step that the saved model holds, by its version. A kill may leave two."""
        with self._transaction() as database:
            return dict(database.execute("SELECT version, step FROM saves ORDER BY step"))

    def announce_save(self, version: bytes, step: int) -> None:
        """Record a version of the model that is about to be written."""
        with self._transaction() as database:
            database.execute("REPLACE INTO saves VALUES (?, ?)", (version, step))

    def confirm_save(self, version: bytes) -> None:
        """Record that this version has been written."""
        with self._transaction() as database:
            database.execute("DELETE FROM saves WHERE version != ?", (version,))
