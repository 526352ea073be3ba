"""A classifier as an immutable value, and ``commit``, through which every change to one goes."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from sumfit.data import Examples
from sumfit.data.columns import EMBEDDINGS, RAW, cell_kinds, coded_columns
from sumfit.data.labels import check_class_count, check_saved_labels
from sumfit.encoders.kinds import ANY, TEXT, VECTOR
from sumfit.errors import SumfitError, expect, listed
from sumfit.limits import MAX_ROWS
from sumfit.linalg import Array, Matrix
from sumfit.linalg.gram import kernel_device
from sumfit.linalg.state import State, from_json, to_json
from sumfit.model import BaseModel, Outcome, still_in_encoder
from sumfit.model.budget import BudgetPlan, is_much_narrower
from sumfit.model.ids import ReceiptTotals, check_receipts_fit, id_keys
from sumfit.model.ledger import MOST_SHORT, SHORT, Ledger
from sumfit.model.metadata import Metadata
from sumfit.model.saving import timeline_from_state, timeline_state
from sumfit.model.tasks import UNNAMED, Task, TaskRules, Timeline, Weights, check_task_count
from sumfit.readouts import solves_several_labels, solves_tasks
from sumfit.readouts.base import Readout
from sumfit.storage.format import digest
from sumfit.sums import DEFAULT_BUDGET, Settings, column_encoder_hash, table_of
from sumfit.sums.base import Label, Sums, Tally, never_learned, union


class Solved(NamedTuple):
    """A model's latest readout. One of an earlier state may still save work in the next solve."""

    source: Any
    """The ``readout_source`` that it was solved from, or None if that has changed since."""
    readout: Readout


class Described(NamedTuple):
    """What a solve made of the descriptions, which serves until their ``source`` changes."""

    source: Any
    embeddings: Matrix
    cache: dict[Label, Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(BaseModel):
    """A classifier. ``model.answers`` solves it, and ``operations`` change it."""

    learner = "classifier"
    wrong_learner = "is a Pareto model. Use the `sumfit pareto` commands."
    like_hint = ", as Classifier.like(model) and --like MODEL do"

    settings: Settings
    rules: TaskRules = field(default_factory=TaskRules)
    timeline: Timeline | None = None
    """None until the first rows show how many columns there are."""
    multilabel: bool = False
    retired: frozenset[Label] = frozenset()
    """Labels that are still in the sums, but are never predicted."""
    metadata: Metadata = field(default_factory=Metadata)
    is_shard: bool = False
    """Whether it only sums rows for another model, which will judge them and let tasks expire."""
    solved: Solved | None = None
    described: Described | None = None

    def __post_init__(self) -> None:
        if self.has_readout and self.solved and self.solved.source != self.readout_source:
            object.__setattr__(self, "solved", Solved(None, self.solved.readout))  # free old sums

    def __getstate__(self) -> dict[str, Any]:
        """Leave the readout, and all else that is cached, out of a pickle."""
        state = {part.name: getattr(self, part.name) for part in fields(self)}
        return state | {"solved": None, "described": None}

    # What it holds

    @property
    def blank(self) -> bool:
        return self.timeline is None

    @property
    def learned(self) -> Timeline:
        """The timeline, which a blank model is refused for lacking."""
        if self.timeline is None:
            raise SumfitError("This model has learned nothing yet. Give it labelled rows first.")
        return self.timeline

    @cached_property
    def sums(self) -> Sums:
        """The sums of the narrowest task. They stand for all tasks in what those have in common."""
        return self.learned.narrowest

    @property
    def dim(self) -> int:
        return self.sums.dim

    @property
    def tally(self) -> Tally:
        return self.timeline.tally if self.timeline else Tally.of_counts({})

    @property
    def rows(self) -> int:
        return self.tally.rows

    @property
    def labels(self) -> tuple[Label, ...]:
        """The labels in the sums, and those that have only a description."""
        summed, described = self.tally.labels, self.metadata.descriptions
        return union(summed, [*described]) if described else summed

    @property
    def classes(self) -> tuple[Label, ...]:
        """The labels that may be predicted."""
        return tuple(label for label in self.labels if label not in self.retired)

    @property
    def live(self) -> Array:
        """The positions of the classes among the labels."""
        return np.flatnonzero([label not in self.retired for label in self.labels])

    @property
    def counts(self) -> dict[Label, int]:
        """The number of rows of each label."""
        return dict.fromkeys(self.labels, 0) | self.tally.by_label()

    @property
    def class_counts(self) -> Array:
        return np.array([*self.counts.values()], np.int64)[self.live]

    @property
    def default_prior(self) -> str:
        """The form's usual prior, or "balanced" for several labels, which do not compete."""
        return "balanced" if self.multilabel else self.sums.default_prior

    @property
    def prior(self) -> str | Mapping[Label, float]:
        return self.metadata.prior or self.default_prior

    @property
    def ledger(self) -> Ledger:
        return self.timeline.ledger if self.timeline else Ledger()

    @property
    def receipts(self) -> ReceiptTotals:
        return self.timeline.receipts if self.timeline else ReceiptTotals(0, 0)

    @property
    def rows_without_ids(self) -> int:
        """How many rows it has learned without an ID. Corrections are not counted."""
        return self.rows - self.receipts.rows - sum(c.weight for c in self.metadata.corrections)

    @property
    def seed(self) -> int:
        return self.settings.options["seed"]

    def keys_of(self, batch: Examples) -> Array:
        """Return the key of each row's ID. Raise if a value cannot be an ID."""
        return id_keys(batch.ids or [], self.seed, batch.where)

    @property
    def lists_every_row(self) -> bool:
        """Whether it has all its fingerprints."""
        return self.blank or all(task.ledger.complete for task in self.learned.tasks.values())

    @property
    def finds_inputs(self) -> bool:
        """Whether its fingerprints are sure to tell which rows are copies of an input."""
        ledgers = [] if self.blank else [task.ledger for task in self.learned.tasks.values()]
        short = sum(ledger.size for ledger in ledgers if ledger.bound == SHORT)
        return self.lists_every_row and short <= MOST_SHORT

    @property
    def tasks(self) -> dict[Label, int]:
        """The number of rows of each task, oldest first."""
        return self.timeline.rows if self.timeline else {}

    @property
    def weights(self) -> Weights | None:
        """The tasks' weights, or None if all rows weigh the same."""
        if len(self.tasks) < 2 or not (self.metadata.preferences or self.rules.half_life):
            return None
        return Weights.of(self.tasks, self.metadata.preferences, self.rules.half_life)

    @property
    def row_weights(self) -> dict[Label, float]:
        """The weight of a row in each task. The heaviest is 1."""
        weights = self.weights.row_weights if self.weights else np.ones(len(self.learned.tasks))
        return dict(zip(self.learned.tasks, weights.tolist(), strict=True))

    @property
    def preferences(self) -> dict[Label, float]:
        """Each task's share of all the weight."""
        masses = {name: self.tasks.get(name, 0) * w for name, w in self.row_weights.items()}
        total = sum(masses.values())
        return {name: masses[name] / total for name in self.tasks}

    @property
    def heaviest_task(self) -> Label:
        """The latest of the tasks whose rows weigh most."""
        return list(self.learned.tasks)[self.weights.heaviest if self.weights else -1]

    @property
    def readout_source(self) -> Any:
        """All that a readout depends on, to tell whether one is still this model's."""
        calibration, descriptions = self.metadata.calibration, self.metadata.descriptions
        former = calibration and calibration.former_solver
        weights = [*self.tasks], self.metadata.preferences, self.rules.half_life
        return self.timeline and (self.timeline.sums, weights, descriptions, former)

    @property
    def has_readout(self) -> bool:
        return bool(self.solved and self.solved.source is not None)

    def with_readout(self, readout: Readout) -> Self:
        """Return it with a readout that was solved from this very model."""
        return replace(self, solved=Solved(self.readout_source, readout))

    # How it reads rows

    @property
    def columns(self) -> Mapping[str, Any]:
        return self.metadata.columns.roles

    @property
    def takes_cells(self) -> bool:
        if self.blank:
            return self.settings.takes_tables and self.asked_columns != EMBEDDINGS
        return table_of(self.sums) is not None

    @property
    def uses_extra_columns(self) -> bool:
        """Whether it takes a file's other columns beside a text, unasked.

        A form that cannot forget was chosen for its size, which those would undo.
        """
        return self.takes_cells and self.settings.form.can_forget

    @property
    def numbers_are(self) -> str:
        """Whether it reads a row of numbers as ``RAW`` columns or as ``EMBEDDINGS``."""
        return RAW if self.takes_cells else EMBEDDINGS

    @property
    def kernel_device(self) -> str | None:
        """The torch device that sums its rows, or None for the CPU."""
        return self.device and kernel_device(self.device)

    def embed(self, examples: Examples) -> Matrix:
        if not self.blank and self.takes_cells:
            examples.check_sizes()
        return super().embed(examples)

    def with_columns(self, batch: Examples) -> Self:
        """Record the columns of a batch that it is to learn, or raise if they do not suit it."""
        # Embeddings from another encoder of the same size would corrupt the sums unnoticed.
        is_unknown = batch.file and batch.kind is VECTOR and not (batch.encoder or self.backbone)
        if self.encoder and is_unknown:
            raise SumfitError(
                f"{batch.file} does not say which encoder made it, and the model's is "
                f"{self.encoder.name}. If that is the one, say so with --backbone."
            )
        if not self.blank and not self.takes_cells:
            batch.check_no_cells()
        if self.rows and not cell_kinds(self.columns) and (coded := coded_columns(batch.columns)):
            # Its rows so far were plain numbers, with no names on record.
            names, empty = list(cell_kinds(batch.columns)), self.empty_columns()
            if filled := [name for name in coded if names.index(name) not in empty]:
                raise SumfitError(
                    f"The model reads {listed(filled)} as numbers, and the rows at "
                    f"{batch.where(0)} have words or dates there. Correct them, or start anew."
                )
        declared = () if self.rows else batch.declared
        return self.with_metadata(columns=self.metadata.columns.with_roles(batch.columns, declared))

    # Changing it

    def with_metadata(self, **changes: Any) -> Self:
        """Return it with some of its metadata changed. That is not yet committed."""
        return replace(self, metadata=replace(self.metadata, **changes))

    @property
    def keys(self) -> tuple[str, ...]:
        return self.metadata.keys

    def with_keys(self, keys: tuple[str, ...]) -> Self:
        return self.with_metadata(keys=keys)

    def with_settings(self, asked: Settings) -> Self:
        return super().with_settings(self.switched_like(asked, self.settings))

    def switched_like(self, asked: Settings, present: Settings) -> Settings:
        """Switch the asked settings to wide or private, if the present ones already are."""
        if present.is_private and not self.blank:
            return present
        return asked.for_several_labels() if self.multilabel and present.method == "wide" else asked

    def with_asked_columns(self, asked: Any) -> Self:
        """Say how columns are to be read, or raise if its first rows were read otherwise."""
        model = super().with_asked_columns(asked)
        if not self.blank and asked in (RAW, EMBEDDINGS) and asked != self.numbers_are:
            raise SumfitError(
                f"The model reads rows of numbers as {self.numbers_are}, and that cannot change. "
                "Leave it as it is, or start a new model."
            )
        return model

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        """Rename labels wherever they occur. Those given one name become one."""
        return replace(
            self,
            timeline=self.learned.each(lambda task: task.relabel(names)),
            retired=frozenset(names.get(label, label) for label in self.retired),
            metadata=self.metadata.relabel(names, self.classes),
            solved=None,
        )

    def check_can_learn(self, action: str) -> None:
        """Raise if it is a private release, which cannot do this action."""
        if self.settings.is_private:
            raise SumfitError(
                f"A private model cannot {action}. Do that in its source. Another release of that "
                "spends privacy again, and does not take this one back."
            )

    def check_keeps_tasks(self, names: Collection[Label]) -> None:
        """Raise if its form cannot have tasks of these names, or its rules for tasks."""
        check_task_count(len(names))
        if (set(names) - {UNNAMED} or self.rules != TaskRules()) and not solves_tasks(self.sums):
            raise SumfitError(
                f"This {self.settings.method} model cannot keep tasks apart. Leave out the task, "
                "keep, half-life and period, or start a new model with exact or wide memory."
            )
        if self.rules.keep and column_encoder_hash(self.sums):
            raise SumfitError(
                "Wide memory for a table cannot let tasks expire, since its column encoder holds "
                "values of the first rows for good. Leave keep out, or use the default memory."
            )

    def budget_plan(self, names: Collection[Label]) -> BudgetPlan:
        """Return how its budget is shared among tasks of these names."""
        ledgers = [task.ledger for task in self.timeline.tasks.values()] if self.timeline else []
        is_lost = len(ledgers) == 1 and not ledgers[0].bound and list(names) == [UNNAMED]
        how = self.retired, self.multilabel, self.settings.form.can_forget and not is_lost
        return BudgetPlan(self.settings.budget, self.rules.keep, names, *how, bool(self.adaptation))

    def new_task(self, name: Label, names: Collection[Label]) -> Task:
        """Return a task with no rows, to stand among tasks of these names."""
        empty, plan = partial(self.sums.emptied, self.settings.options), self.budget_plan(names)
        return Task(plan.within_room(name, Tally.of_counts({}), empty, self.takes_cells))

    def unexpired(self, names: Sequence[Label]) -> Sequence[Label]:
        """Return the tasks that it would keep, of these in their order."""
        return names[-self.rules.keep :] if self.rules.keep and not self.is_shard else names

    def with_only(self, names: Sequence[Label]) -> Self:
        """Return it with no trace of any task but these."""
        tasks = {name: self.learned.tasks[name] for name in names}
        if not tasks and self.learned.is_plain and not self.rows:
            tasks = {UNNAMED: Task(self.sums)}
        timeline = Timeline(tasks or {UNNAMED: self.new_task(UNNAMED, [UNNAMED])})
        retired = self.retired.intersection(timeline.tally.labels)
        metadata = self.metadata.only_of(names)
        return replace(self, timeline=timeline, metadata=metadata, retired=retired)

    def fit_to_budget(self, timeline: Timeline, undoable: bool = False) -> Timeline:
        """Truncate each task to its share of the budget, or raise if they are past a limit."""
        if timeline.tally.rows > MAX_ROWS:
            raise SumfitError(f"A model holds at most {MAX_ROWS:,} rows. Start a second one.")
        check_class_count(len(timeline.tally.labels))
        if timeline.receipts.rows:
            check_receipts_fit(timeline.receipts.bytes)
        plan, tasks = self.budget_plan(timeline.tasks), timeline.tasks.items()
        return Timeline({k: replace(t, sums=plan.fit(k, t.sums, undoable)) for k, t in tasks})

    def commit(
        self,
        facts: dict[str, Any] | None = None,
        notes: Sequence[str] = (),
        *,
        undoable: bool = False,
        **changes: Any,
    ) -> Outcome[Self]:
        """Apply the changes, and restore what must always hold. Every operation ends in this.

        That is the budget and the limits, no trace of a class or a task that has gone, and no
        calibration that the model has outgrown. Whatever the user loses is added to the notes.
        """
        changed = replace(self, **changes)
        if changed.rules != self.rules or changed.tasks.keys() - self.tasks.keys():
            changed.rules.check_none_far_ahead(changed.tasks)
        draft = changed.with_only(changed.unexpired([*changed.tasks]))
        draft = draft._with_revivals_since(self)
        draft.check_keeps_tasks(draft.tasks)
        draft = replace(draft, timeline=draft.fit_to_budget(draft.learned, undoable))
        if not draft._accounts_for_its_rows():
            raise never_learned("these rows")
        metadata = draft.metadata.after_change(draft.classes, draft.rows)
        budget = draft.settings.budget or DEFAULT_BUDGET
        is_shrunk = budget < (self.settings.budget or budget)
        if self.timeline and (is_shrunk or is_much_narrower(draft.learned, self.timeline)):
            metadata = replace(metadata, calibration=None)
        for earlier in (self, changed):
            if any(rows > draft.tasks.get(name, 0) for name, rows in earlier.tasks.items()):
                emptied = draft.empty_columns() - earlier.empty_columns()
                metadata = replace(metadata, columns=metadata.columns.without_kinds(emptied))
        model = draft._with_records_in_budget(metadata)
        expired = [name for name in changed.tasks if name not in model.tasks]
        notes = [*notes, *expiry_notes(expired), *side_effects(self, model)]
        return Outcome(model, facts or {}, list(dict.fromkeys(notes)))

    def empty_columns(self) -> set[int]:
        """Return the positions of a table's columns in which no row has a value."""
        tables = [table for sums in self.learned.sums if (table := table_of(sums))]
        empty = [set(table.empty_columns().tolist()) for table in tables]
        return set.intersection(*empty) if empty else set()

    def _with_revivals_since(self, before: Self) -> Self:
        """Record retired labels that have come back, and retire those whose new rows are gone."""
        if not (before.retired or self.metadata.revived):
            return self
        back = before.retired.intersection(self.classes)
        revived = {**self.metadata.revived, **{k: before.learned.checksum(k) for k in back}}
        now = {label: self.learned.checksum(label) for label in revived}
        again = {k for k, old in revived.items() if now[k] == old and self.lists_every_row}
        again -= self.metadata.descriptions.keys()
        kept = {k: old for k, old in revived.items() if now[k][0] > old[0] and k in self.classes}
        return replace(self.with_metadata(revived=kept), retired=self.retired | again)

    def _accounts_for_its_rows(self) -> bool:
        """Return whether each task's sums have the rows that its other records list."""
        return all(
            task.ledger.fits(task.sums.tally, self.metadata.corrections_in(name))
            and (not task.receipts.groups or task.receipts.fits(task.sums.tally))
            for name, task in self.learned.tasks.items()
        )

    def _with_records_in_budget(self, metadata: Metadata) -> Self:
        """Return it with this metadata, and as many fingerprints and corrections as fit."""
        plan = self.budget_plan(self.learned.tasks)
        timeline, spare = plan.fit_ledgers(self.learned)
        kept, tasks = metadata.within(plan.metadata_bytes, spare), dict(timeline.tasks)
        lost = Counter(metadata.corrections) - Counter(kept.corrections)
        losing = {correction.task for correction in lost if not correction.is_replacement}
        # Short fingerprints may leave room enough. If not, a task no longer accounts for every row.
        can_cut = any(tasks[name].ledger.bound > SHORT for name in losing)
        for name in losing:
            ledger = tasks[name].ledger.below(SHORT if can_cut else SHORT // 2)
            tasks[name] = replace(tasks[name], ledger=ledger)
        if can_cut:
            return replace(self, timeline=Timeline(tasks))._with_records_in_budget(metadata)
        return replace(self, timeline=Timeline(tasks), metadata=kept)

    # Comparing and saving it

    def merge_traits(self, other: Self) -> dict[str, Sequence[Any]]:
        mine, theirs = self.settings.record(), other.settings.record()
        # Where there is a budget, the wider of the two is narrowed to the other.
        free, both = ("budget", "width") if "budget" in mine else (), (self, other)
        features = [list(cell_kinds(model.columns)) for model in both]
        return {
            **{f"{name}s": (mine[name], theirs.get(name)) for name in mine if name not in free},
            "readings of numbers": [model.numbers_are for model in both],
            "forms": [model.sums.form for model in both],
            "column encoders": [column_encoder_hash(model.sums) for model in both],
            "numbers of labels to a row": ["several" if m.multilabel else "one" for m in both],
            "columns": features if all(features) else (None, None),
        }

    def digest(self) -> str:
        """Return a hash of what was learned: sums, labels, tasks, features and encoder."""
        learned, arrays = self._learned_state(for_digest=True)
        encoder = self.encoder and [self.encoder.kind.name, self.encoder.fingerprint]
        return digest(State(learned | {"encoder": encoder}, arrays))

    def own_state(self) -> State:
        saved, arrays = self._learned_state(for_digest=False)
        saved["settings"], arrays["annex"] = self.settings.record(), self.metadata.array
        if self.rules != TaskRules():
            saved["rules"] = self.rules.record()
        return State(saved, arrays)

    def _learned_state(self, for_digest: bool) -> State:
        """Return the state of the tasks, with the form and the labels that they share."""
        tasks = timeline_state(self.learned, for_digest)
        shared = {"form": self.sums.form, "multilabel": self.multilabel}
        retired = {"retired": to_json(sorted(self.retired))}
        return State(tasks.fields | shared, tasks.arrays | retired)

    @classmethod
    def from_own_state(cls, state: State, **runtime: Any) -> Self:
        settings, multilabel = Settings.of(**state.fields["settings"]), state.fields["multilabel"]
        timeline = timeline_from_state(state, settings)
        retired = frozenset(check_saved_labels(from_json(state.arrays["retired"])))
        metadata = Metadata.from_array(state.array("annex", np.uint8, None), timeline, retired)
        runtime |= {"timeline": timeline, "metadata": metadata, "retired": retired}
        rules = TaskRules.of(**state.fields.get("rules", {}))
        model = cls(settings=settings, rules=rules, multilabel=multilabel, **runtime)
        model._check_loaded()
        return model

    def _check_loaded(self) -> None:
        """Raise unless the parts of a loaded file agree with each other."""
        metadata, described = self.metadata, bool(self.metadata.descriptions)
        self.check_keeps_tasks(self.tasks)
        expect(len(self.unexpired([*self.tasks])) == len(self.tasks), "no expired task")
        expect(self.retired <= set(self.tally.labels), "retired labels among the others")
        expect(not described or self.reads in (TEXT, ANY), "an encoder for descriptions")
        expect(self._accounts_for_its_rows(), "no more rows on record than in the sums")
        expect(type(self.multilabel) is bool, "a Boolean")
        expect(not self.settings.is_private or (metadata.spends and not described), "a release")
        for task in self.learned.tasks.values():
            tally, hidden = task.sums.tally, task.sums.without_classes(self.retired)
            expect(hidden.tally.labels == tally.labels, "no erased label hidden")
            is_single = None not in task.ledger.prints and sum(tally.counts.tolist()) == tally.rows
            expect(self.multilabel or is_single, "one label a row")
        if self.multilabel:
            expect(solves_several_labels(self.sums) and self.prior == "balanced", "several labels")
        can_undo = self.sums.can_forget and not self.multilabel
        expect(can_undo or not metadata.corrections, "no corrections")


def side_effects(before: Model, after: Model) -> Iterator[str]:
    """Yield what a change costs besides what was asked, in words for the user."""
    if back := before.retired.intersection(after.classes):
        yield f"No longer retired, with their earlier rows: {listed(sorted(back))}."
    if again := after.retired.intersection(before.metadata.revived):
        yield f"Retired again: {listed(sorted(again))}."
    earlier_tasks = before.timeline.tasks if before.timeline and before.rows else {}
    has_more = after.learned.tasks.keys() - earlier_tasks.keys() or after.rules != before.rules
    if has_more and any(
        task.sums.detail < earlier_tasks[name].sums.detail
        for name, task in after.learned.tasks.items()
        if name in earlier_tasks
    ):
        yield (
            "To make room for more tasks, earlier ones were narrowed for good, and keep less "
            "detail. A larger budget would have kept them as they were."
        )
    gone = [task.ledger for name, task in earlier_tasks.items() if name not in after.tasks]
    if any(ledger.lists_any(after.metadata.corrections) for ledger in gone):
        yield (
            "Some inputs of a task that has gone were corrected in a later one, where they "
            "stay. To remove them, use erase."
        )
    trained = {name: task.ledger.trained for name, task in after.learned.tasks.items()}
    if any(task.ledger.trained > trained.get(name, 0) for name, task in earlier_tasks.items()):
        yield still_in_encoder(after)
    elif after.adaptation and any(t.rows > after.tasks.get(n, 0) for n, t in earlier_tasks.items()):
        yield still_in_encoder(after, is_sure=False)  # an edited copy of a row is not known again
    ruled_out = [n for n, share in before.metadata.preferences.items() if not share]
    if not after.metadata.preferences and after.tasks.keys() & ruled_out and gone:
        yield f"No task with a preference is left, so {listed(after.tasks)} count again."
    if before.lists_every_row and not after.lists_every_row and after.sums.can_forget:
        yield (
            "The model now has more rows and corrections than its budget keeps fingerprints "
            "for. From here on, forget needs force, and erase takes only IDs."
        )
    elif before.finds_inputs and not after.finds_inputs and after.sums.can_forget:
        yield (
            "The model now has more rows than its fingerprints can tell apart without their "
            "labels. From here on, erase takes only IDs. For other rows, use forget."
        )
    if before.metadata.calibration and not after.metadata.calibration:
        yield (
            "The model has changed too much for its calibration, which is dropped. Calibrate "
            "again. Until then it has no prediction sets or precision, and its confidence and "
            "abstention go by its rows alone."
        )
    now, earlier = after.metadata.calibration, before.metadata.calibration
    if now and earlier and now.truths and len(now.newer) > len(earlier.newer):
        yield (
            "Every prediction set will hold the new classes, and no answer at a precision will be "
            "one of them, until you calibrate again."
        )


def expiry_notes(expired: Sequence[Label]) -> list[str]:
    """Return the note that names the tasks which have expired, if any have."""
    if not expired:
        return []
    return [f"Expired, as older than the tasks that are kept: {listed(expired)}."]
