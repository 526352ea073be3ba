"""Keeping a model in step with the journal's decisions, in memory and where it is saved.

Others may write to the saved model too, and may have taught it some of these rows already. So
whenever it is not as it was left, its fingerprints say which of the rows it has.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from sumfit.data import Examples
from sumfit.encoders.kinds import TEXT
from sumfit.encoders.texts import Languages
from sumfit.errors import SumfitError
from sumfit.labelling.journal import PICKED, Changes, Decisions, Journal
from sumfit.labelling.rows import Embeddings, Rows
from sumfit.linalg import blocks
from sumfit.model import Outcome, encoder_notes
from sumfit.model.ledger import Ledger
from sumfit.model.model import Model
from sumfit.operations import erasure, revisions, syncing
from sumfit.operations.learning import EMBED_ROWS
from sumfit.operations.removal import require_forgetting
from sumfit.operations.starting import settled_by, without_rows
from sumfit.sums.base import Label, Targets, label_set

RowLabels = Mapping[int, list[Label]]
"""Some rows' labels, by their positions."""
KeyLabels = Mapping[str, list[Label] | None]
"""Some rows' labels by their keys, with None for a row that has had no answer."""
FIRST_ROWS = 4096
"""A new model takes its encoder and its form from this many rows."""


class Learner:
    """Works out the model that goes with a journal. Its methods return models, and keep none.

    Args:
        opened: The model as it is saved, or a blank one.
        say: Called with each remark of an operation.
    """

    def __init__(
        self, rows: Rows, journal: Journal, opened: Model, say: Callable[[str], None]
    ) -> None:
        self._rows, self._journal, self._say = rows, journal, say
        self._settings = opened.settings
        self._first = replace(rows.examples.take(rows.order[:FIRST_ROWS]), labels=None)
        started = settled_by(opened, self._first) if opened.blank else opened
        require_forgetting(started, "take back answers, as the page needs")
        self._first.check_language(started.encoder, Languages())
        started.with_columns(self._first).embed(self._first.take([0]))  # raises unless they suit
        self.embeddings = Embeddings(rows, started, journal)
        self._unclaimed = Ledger()
        """The fingerprints of the model's rows from elsewhere, which may be rows of this file."""
        for remark in encoder_notes(opened, started):
            say(remark)

    def caught_up(self, saved: Model, version: bytes | None) -> Model:
        """Return a saved or blank model of this version, with all the decisions so far."""
        saves, now = self._journal.saves(), self._journal.decisions
        steps = [saves[version]] if version in saves else [*saves.values()]
        past = [self._journal.decisions_at(step) for step in steps] or [Decisions()]
        model = self._with_form(saved, now.settings.get("several", saved.multilabel))
        held = self._rows_held(model, past)
        before = replace(past[0], labels={self._rows.keys[row]: held[row] for row in held})
        if model.reads is TEXT:
            before.descriptions = dict(model.metadata.descriptions)
        is_known = version in saves or held or before.descriptions.keys() & past[0].descriptions
        if saves and not is_known:  # it is another model, whose labels were never revised here
            past, before.revisions = [Decisions()], now.revisions
        self._adopt_changes(past, before)
        model = self.changed(model, before.labels, before.changes_to(now))
        return self.at_full_width(model)

    def changed(self, model: Model, held: KeyLabels, changes: Changes) -> Model:
        """Return the model with these changes, given the labels that it has ``held`` so far."""
        if "several" in changes.get("settings", {}):
            model = self._with_form(model, bool(changes["settings"]["several"]))
        labels = changes.get("labels", {})
        described = changes.get("descriptions", {}) if model.reads is TEXT else {}
        if gone := {k for k in described if not described[k]} & model.metadata.descriptions.keys():
            model = self._reported(revisions.describe(model, dict.fromkeys(gone)))
        leaving = self._by_position({key: held.get(key) for key in labels})
        model = self._unlearned(model, leaving)
        for _, (old, new) in sorted(changes.get("revisions", {}).items()):
            model = self._revised(model, old, new) if old in model.classes else model
        model = self._learned(model, self._by_position(labels))
        if given := {label: text for label, text in described.items() if text}:
            model = self._reported(revisions.describe(model, given, as_typed=True))
        return model

    def with_imported(self, model: Model, changes: Changes, new: RowLabels) -> Model:
        """Return the model with some of the file's labels, of which it may have the ``new`` too.

        Raises if it seems to have those, and cannot tell which.
        """
        if new and not model.finds_inputs and self._unclaimed.size:
            batch = self._batch(model, new)
            prints = model.sums.prepare(model.embed(batch))[1]
            if self._unclaimed.has_most_of(Ledger.of(prints, Targets.of(batch.labels or []))):
                raise SumfitError(
                    f"The model seems to have learned {self._rows.name}, and has too many rows to "
                    "tell which, so they would count twice. Start again with a new model."
                )
        held = self._claimed(model, {row: [new[row]] for row in new})
        before = {key: self._journal.decisions.labels.get(key) for key in changes["labels"]}
        before |= {self._rows.keys[row]: held[row] for row in held}
        labels = {key: given for key, given in changes["labels"].items() if given != before[key]}
        return self.changed(model, before, {"labels": labels})

    def at_full_width(self, model: Model) -> Model:
        """Learn the rows again if they are all it has, and labels taken back had narrowed it."""
        labels = self._by_position(self._journal.decisions.labels)
        is_plain = model.learned.is_plain and not (model.metadata.corrections or model.retired)
        if not is_plain or model.rows != len(labels):
            return model
        empty = replace(model, timeline=without_rows(model).timeline)
        (task,) = empty.learned.tasks
        widest = empty.budget_plan([task]).reserve(task, empty.sums, model.tally)
        return self._learned(empty, labels) if widest.detail > model.sums.detail else model

    def _with_form(self, model: Model, several: bool) -> Model:
        """Start a model that has no rows, for one label to a row or several."""
        several = several or self._rows.has_several_labels
        if model.rows or (not model.blank and model.multilabel == several):
            return model
        blank = replace(model, timeline=None, settings=self._settings, multilabel=several)
        return settled_by(replace(blank, encoder=self.embeddings.encoder), self._first)

    def _rows_held(self, model: Model, past: list[Decisions]) -> RowLabels:
        """Return the labelled rows that a model has, given what it may have been saved with."""
        self._unclaimed, expected = model.ledger, defaultdict[int, list[list[Label]]](list)
        if not model.finds_inputs and model.rows >= len(past[0].labels):
            return self._by_position(past[0].labels)
        for decisions in past:
            for row, labels in self._by_position(decisions.labels).items():
                expected[row].append(labels)
        for row, labels in self._rows.labels_in_file(model).items():  # which `learn` may have taken
            if self._rows.keys[row] in self._journal.decisions.labels and row not in expected:
                expected[row].append(labels)
        return self._claimed(model, expected)

    def _adopt_changes(self, past: list[Decisions], found: Decisions) -> None:
        """Record the labels and descriptions that others have changed in the model since."""
        now, saved = self._journal.decisions, past[0]
        labels = {
            key: given
            for key, given in found.labels.items()
            if key in saved.labels and saved.labels[key] == now.labels.get(key)
            if all(given != decisions.labels.get(key) for decisions in past)
        }
        descriptions = {
            label: text
            for label, text in saved.changes_to(found)["descriptions"].items()
            if saved.descriptions.get(label) == now.descriptions.get(label) != ""
        }
        if labels or descriptions:
            sources = dict.fromkeys(labels, PICKED)
            changes: Changes = {"labels": labels, "sources": sources, "descriptions": descriptions}
            self._journal.append("final", "Changed elsewhere", changes)

    def _claimed(self, model: Model, expected: Mapping[int, list[list[Label]]]) -> RowLabels:
        """Match rows with unclaimed fingerprints, and return the labels that those have.

        A copy under a label that is ``expected`` comes first. In a table no other will do, since
        rows with the same cells may be other people's.
        """
        found: dict[int, list[Label]] = {}
        rows = list(expected) if model.finds_inputs and self._unclaimed.size else []
        for some in (rows[block] for block in blocks(len(rows), EMBED_ROWS)):
            prints = model.sums.prepare(model.embed(self.embeddings.batch(some)))[1]
            distinct, places = np.unique(self._unclaimed.as_kept(prints), return_inverse=True)
            copies = defaultdict(list)
            for place, target in self._unclaimed.copies(distinct, model.multilabel):
                copies[place].append(sorted(label_set(target)))
            for any_will_do in (False, bool(model.encoder)):
                for row, place in zip(some, places.tolist(), strict=True):
                    fitting = [k for k in copies[place] if any_will_do or k in expected[row]]
                    if fitting and row not in found:
                        found[row] = fitting[0]
                        copies[place].remove(fitting[0])
            if taken := [n for n, row in enumerate(some) if row in found]:
                targets = Targets.of([self._target(model, found[some[n]]) for n in taken])
                self._unclaimed = self._unclaimed.minus(Ledger.of(prints[taken], targets))
        return found

    def _learned(self, model: Model, labels: RowLabels) -> Model:
        """Return the model with these rows learned."""
        for batch in self.batches(model, labels):
            model = self._reported(syncing.learn(model, [batch], as_typed=True, force=True))
        return model

    def _unlearned(self, model: Model, labels: RowLabels) -> Model:
        """Return the model with these rows unlearned."""
        for batch in self.batches(model, labels):
            try:
                model = erasure.forget(model, [batch], force=True).model
            except SumfitError:
                if batch.ids is None:
                    raise
                model = erasure.erase(model, None, ids=batch.ids).model  # as copies need
        return model

    def _revised(self, model: Model, old: Label, new: Label | None) -> Model:
        """Retire a label, rename it, or merge it into one that the model has."""
        if new is None:
            return self._reported(revisions.retire_labels(model, [old]))
        if new in model.labels:
            return self._reported(revisions.merge_labels(model, [old], new, as_typed=True))
        return self._reported(revisions.rename_label(model, old, new, as_typed=True))

    def _by_position(self, labels: KeyLabels) -> dict[int, list[Label]]:
        """Return labels by key as labels by position, less the rows that the file has lost."""
        positions = self._rows.positions
        return {positions[k]: v for k, v in labels.items() if v is not None and k in positions}

    def batches(self, model: Model, labels: RowLabels) -> Iterator[Examples]:
        pairs = list(labels.items())
        return (self._batch(model, dict(pairs[b])) for b in blocks(len(pairs), EMBED_ROWS))

    def _batch(self, model: Model, labels: RowLabels) -> Examples:
        return self.embeddings.batch([*labels], [self._target(model, k) for k in labels.values()])

    @staticmethod
    def _target(model: Model, labels: list[Label]) -> Label:
        """Return a row's labels as the model takes them."""
        return tuple(labels) if model.multilabel else labels[0]

    def _reported(self, outcome: Outcome[Model]) -> Model:
        """Say an outcome's notes, and return its model."""
        for remark in outcome.notes:
            self._say(remark)
        return outcome.model
