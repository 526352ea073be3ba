"""A classifier as an immutable value: how it is solved, changed and saved."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from sumfit.core import budget as budgets
from sumfit.core.arrays import State
from sumfit.core.forms import Settings
from sumfit.core.ledger import SHORT, UNNAMED
from sumfit.core.readout import Estimate, Readout
from sumfit.core.summary import Summary
from sumfit.core.tally import Label, Targets, never_learned
from sumfit.core.timeline import Task, Timeline
from sumfit.data.columns import EMBEDDINGS, RAW, cell_kinds
from sumfit.data.examples import Examples
from sumfit.data.labels import check_class_count, check_saved_labels
from sumfit.encoders.kinds import ANY, TEXT
from sumfit.errors import SumfitError, expect
from sumfit.limits import MAX_ROWS
from sumfit.model.annex import Annex
from sumfit.model.contents import Contents
from sumfit.model.rules import TaskRules
from sumfit.model.saved_tasks import learned_state, loaded_timeline, saved_state
from sumfit.model.shell import Outcome
from sumfit.model.side_effects import expiry_notes, side_effects
from sumfit.model.task_names import check_task_count
from sumfit.storage.format import digest, from_json, to_json


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(Contents):
    learner = "classifier"
    wrong_learner = "is a Pareto model. Use the `sumfit pareto` commands."
    like_hint = ", as Classifier.like(model) and --like MODEL do"

    solved: tuple[Any, Readout] | None = None
    """The latest readout, and what it was solved from if that is still this model's."""

    description_rows: tuple[Any, Any] = (None, None)
    """The descriptions and encoder of the latest solve, and their embeddings."""

    def __post_init__(self) -> None:
        if self.solved and self.solved[0] is not None and self.solved[0] != self._solved_from:
            object.__setattr__(self, "solved", (None, self.solved[1]))  # let the old sums go

    def __getstate__(self) -> dict[str, Any]:
        return {own.name: getattr(self, own.name) for own in fields(self)} | {"solved": None}

    def tuned(self) -> Self:
        """Without any calibration that keeps the readout from tuning itself."""
        if not self.annex.untuned:
            return self
        return replace(self, annex=replace(self.annex, calibration=None), solved=None)

    def estimate(self) -> Estimate:
        if not self.classes:
            return Estimate(None, "it has no classes")
        if self.is_private:
            return Estimate(None, "a private model keeps too little of how rows vary")
        if self.multilabel or not self.summary.tests_itself:
            return Estimate(
                None, "it needs exact or compact memory, embeddings and one label a row"
            )
        found = self.tuned().readout().estimate(self.log_prior)
        if found.accuracy is None or not self.adaptation:
            return found
        flattery = max(found.accuracy - self.adaptation.accuracy, 0) * self.exposed_share
        return found._replace(accuracy=found.accuracy - flattery)

    def honest_readout(self) -> Readout:
        """The readout, made less sure where an adapted encoder has flattered it."""
        if self.adaptation is None:
            return self.readout()
        return self.readout().softened(self.adaptation.lead, self.exposed_share)

    def with_settings(self, asked: Settings) -> Self:
        return super().with_settings(self.like_own(asked, self.settings))

    def like_own(self, asked: Settings, own: Settings) -> Settings:
        """Under the method that takes over for several labels or releases, if ``own`` has that."""
        if not own.form.can_learn and not self.blank:
            return own
        switches = self.multilabel and asked.form.multilabel_method == own.method
        return asked.for_several_labels() if switches else asked

    def with_asked_columns(self, asked: Any) -> Self:
        model = super().with_asked_columns(asked)
        if not self.blank and asked in (RAW, EMBEDDINGS) and asked != self.numbers_are:
            raise SumfitError(
                f"The model reads rows of numbers as {self.numbers_are}, and that cannot change. "
                "Leave it as it is, or start a new model."
            )
        return model

    def new_task(self, name: Label, names: Collection[Label]) -> Task:
        """One with no rows, to stand among tasks of these names."""
        with self.allotment(names).rooms(name, self.summary, (), np.zeros(0), 0) as (_, room):
            return Task(self.summary.emptied(self.settings.options, room))

    def check_can_learn(self, action: str) -> None:
        if self.is_private:
            raise SumfitError(
                f"A private model cannot {action}. Do that in its source. Another release of that "
                "spends privacy again, and does not take this one back."
            )

    def check_keeps_tasks(self, names: Collection[Label]) -> None:
        """Refuse tasks of these names, or any rules for tasks, if its form cannot have them."""
        check_task_count(len(names))
        if (set(names) - {UNNAMED} or self.rules != TaskRules()) and not self.summary.keeps_tasks:
            what = f"{self.settings.method} model"
            what = "model of raw columns from sumfit 0.1" if self.numbers_are == RAW else what
            raise SumfitError(
                f"This {what} cannot keep tasks apart. Leave out the task, keep, half-life and "
                "period, or start a new model with exact or wide memory."
            )
        if self.rules.keep and self.summary.frozen:
            raise SumfitError(
                "Wide memory for a table cannot let tasks expire, since its column encoder holds "
                "values of the first rows for good. Leave keep out, or use the default memory."
            )

    @property
    def has_readout(self) -> bool:
        return bool(self.solved and self.solved[0] is not None)

    def with_readout(self, readout: Readout) -> Self:
        """With one that was solved from this very model."""
        return replace(self, solved=(self._solved_from, readout))

    def readout(self) -> Readout:
        """Solved on first use."""
        if not self.classes:
            raise SumfitError("This model has no classes to predict. Give it labelled rows first.")
        if self.has_readout and self.solved:
            return self.solved[1]
        how = self.kernel, not self.annex.untuned
        try:
            if self.multilabel:
                readout = self._to_solve().solve_multilabel(*how)
            else:
                readout = self._to_solve().solve(*how, self.solved[1] if self.solved else None)
        except np.linalg.LinAlgError:
            raise SumfitError(
                "The model's sums cannot be solved, as happens when rows that were never learned "
                "are forgotten by force. Learn those rows back, or restore the model."
            ) from None
        object.__setattr__(self, "solved", (self._solved_from, readout))
        return readout

    def fit_to_budget(self, timeline: Timeline, undoable: bool = False) -> Timeline:
        """Narrow each task for its share of the budget, and check them against the limits."""
        if timeline.tally.rows > MAX_ROWS:
            raise SumfitError(f"A model holds at most {MAX_ROWS:,} rows. Start a second one.")
        check_class_count(len(timeline.tally.labels))
        shares = self.allotment(timeline.tasks)
        return Timeline(
            {
                name: replace(task, summary=shares.fitted(name, task.summary, undoable))
                for name, task in timeline.tasks.items()
            }
        )

    def unexpired(self, names: Sequence[Label]) -> Sequence[Label]:
        """Of tasks in their order, those that it keeps."""
        return names[-self.rules.keep :] if self.rules.keep and not self.is_shard else names

    def commit(
        self,
        facts: dict[str, Any] | None = None,
        notes: Sequence[str] = (),
        *,
        undoable: bool = False,
        **changes: Any,
    ) -> Outcome[Self]:
        """The last step of every operation: apply the changes, and keep what must always hold.

        That is the budget and the limits, no trace of a class or a task that has gone, and no
        calibration that the model has outgrown. Whatever the user loses is added to the notes.
        """
        draft = replace(self, **changes)
        expired = [name for name in draft.tasks if name not in draft.unexpired([*draft.tasks])]
        draft = draft.with_only(draft.unexpired([*draft.tasks]))
        draft.check_keeps_tasks(draft.tasks)
        draft = replace(draft, timeline=draft.fit_to_budget(draft.learned, undoable))
        if not draft._accounts_for_its_rows():
            raise never_learned("these rows")
        annex = draft.annex.after_change(draft.classes, draft.rows)
        budget = draft.settings.budget or budgets.DEFAULT_BUDGET
        is_shrunk = budget < (self.settings.budget or budget)
        if self.timeline and (is_shrunk or draft.learned.is_much_narrower(self.timeline)):
            annex = replace(annex, calibration=None)
        model = draft._with_annex_in_budget(annex)
        if annex.descriptions != self.annex.descriptions or annex.untuned != self.annex.untuned:
            model = replace(model, solved=None)
        notes = [*notes, *expiry_notes(expired), *side_effects(self, model)]
        return Outcome(model, facts or {}, list(dict.fromkeys(notes)))

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        """With labels renamed wherever they occur. Those given one name become one."""
        return replace(
            self,
            timeline=self.learned.each(lambda task: task.relabel(names)),
            retired=frozenset(names.get(label, label) for label in self.retired),
            annex=self.annex.relabel(names, self.classes),
            solved=None,
        )

    def merge_traits(self, other: Self) -> dict[str, Sequence[Any]]:
        mine, theirs = self.settings.record(), other.settings.record()
        # Where there is a budget, the wider of the two is narrowed to the other.
        free = ("budget", "width") if "budget" in mine else ()
        features = [list(cell_kinds(model.columns)) for model in (self, other)]
        return {
            **{f"{name}s": (mine[name], theirs.get(name)) for name in mine if name not in free},
            "readings of numbers": (self.numbers_are, other.numbers_are),
            "forms": (self.summary.form, other.summary.form),
            "column encoders": (self.summary.frozen, other.summary.frozen),
            "numbers of labels to a row": [
                "several" if m.multilabel else "one" for m in (self, other)
            ],
            "columns": features if all(features) else (None, None),
        }

    def digest(self) -> str:
        """A hash of what was learned: sums, labels, tasks, features and encoder."""
        own, arrays = self._with_shared_state(learned_state(self.learned))
        encoder = self.encoder and [self.encoder.kind.name, self.encoder.fingerprint]
        return digest(State(own | {"encoder": encoder}, arrays))

    def own_state(self) -> State:
        own, arrays = self._with_shared_state(saved_state(self.learned))
        own["settings"], arrays["annex"] = self.settings.record(), self.annex.array
        if self.rules != TaskRules():
            own["rules"] = self.rules.record()
        return State(own, arrays)

    @classmethod
    def from_own_state(cls, state: State, **runtime: Any) -> Self:
        settings, multilabel = Settings.of(**state.fields["settings"]), state.fields["multilabel"]
        timeline = loaded_timeline(state, settings)
        retired = frozenset(check_saved_labels(from_json(state.arrays["retired"])))
        annex = Annex.from_array(state.array("annex", np.uint8, None), timeline, retired)
        runtime |= {"timeline": timeline, "annex": annex, "retired": retired}
        rules = TaskRules.of(**state.fields.get("rules", {}))
        model = cls(settings=settings, rules=rules, multilabel=multilabel, **runtime)
        model._check_loaded()
        return model

    def _check_loaded(self) -> None:
        annex, form = self.annex, self.summary
        self.check_keeps_tasks(self.tasks)
        expect(len(self.unexpired([*self.tasks])) == len(self.tasks), "no expired task")
        expect(self.retired <= set(self.tally.labels), "retired labels among the others")
        expect(not annex.descriptions or self.reads in (TEXT, ANY), "an encoder for descriptions")
        expect(self._accounts_for_its_rows(), "no more rows on record than in the sums")
        expect(type(self.multilabel) is bool, "a Boolean")
        expect(form.can_learn or (annex.spends and not annex.descriptions), "a release's record")
        for task in self.learned.tasks.values():
            tally, hidden = task.summary.tally, task.summary.without_classes(self.retired)
            expect(hidden.tally.labels == tally.labels, "no erased label hidden")
            is_single = None not in task.ledger.prints and sum(tally.counts.tolist()) == tally.rows
            expect(self.multilabel or is_single, "one label a row")
        if self.multilabel:
            expect(form.can_multilabel and annex.prior in (None, "balanced"), "several labels")
        expect(not annex.corrections or (form.can_forget and not self.multilabel), "no corrections")

    def _accounts_for_its_rows(self) -> bool:
        """Whether each task's sums have the rows that its ledger and the corrections list."""
        return all(
            task.ledger.fits(task.summary.tally, self.annex.corrections_in(name))
            for name, task in self.learned.tasks.items()
        )

    def with_only(self, names: Sequence[Label]) -> Self:
        """With no trace of any other task."""
        tasks = {name: self.learned.tasks[name] for name in names}
        if not tasks and self.learned.is_plain and not self.rows:
            tasks = {UNNAMED: Task(self.summary)}
        timeline = Timeline(tasks or {UNNAMED: self.new_task(UNNAMED, [UNNAMED])})
        retired = self.retired.intersection(timeline.tally.labels)
        return replace(self, timeline=timeline, annex=self.annex.only_of(names), retired=retired)

    def _with_annex_in_budget(self, annex: Annex) -> Self:
        """With this annex, and as many fingerprints and corrections as there is room for."""
        timeline, spare = self.allotment(self.learned.tasks).with_thinned_ledgers(self.learned)
        share = budgets.annex_share(self.settings.budget or budgets.DEFAULT_BUDGET)
        kept, tasks = annex.within(share, spare), dict(timeline.tasks)
        losing = {c.task for c in Counter(annex.corrections) - Counter(kept.corrections)}
        # Short fingerprints may leave room enough. If not, a task no longer accounts for every row.
        can_cut = any(tasks[name].ledger.bound > SHORT for name in losing)
        for name in losing:
            ledger = tasks[name].ledger.below(SHORT if can_cut else SHORT // 2)
            tasks[name] = replace(tasks[name], ledger=ledger)
        if can_cut:
            return replace(self, timeline=Timeline(tasks))._with_annex_in_budget(annex)
        return replace(self, timeline=Timeline(tasks), annex=kept)

    @property
    def _solved_from(self) -> Any:
        weights = self.weights
        return self.timeline and (self.timeline.summaries, weights and weights.of_a_row.tolist())

    def _to_solve(self) -> Summary:
        """All the tasks together, with each description as one more row."""
        timeline = self.learned
        if self.annex.descriptions:
            labels, texts = zip(*sorted(self.annex.descriptions.items()), strict=True)
            if self.description_rows[0] != (texts, self.encoder):
                x = self.embed(Examples(TEXT, list(texts), source="description"))
                object.__setattr__(self, "description_rows", ((texts, self.encoder), x))
            name, rows = self.heaviest_task, self.summary.prepare(self.description_rows[1])[0]
            summary = timeline.tasks[name].summary.update(rows, Targets.of(labels), 1, self.kernel)
            timeline = timeline.with_summary(name, summary)
        if len(timeline.tasks) == 1:
            return timeline.summaries[0]
        # By name, so that not even rounding depends on the order in which the tasks came.
        order = np.argsort(list(map(str, timeline.tasks)))
        weights = self.weights.for_solving() if self.weights else np.ones(len(order))
        return self.summary.weighed([timeline.summaries[n] for n in order], weights[order])

    def _with_shared_state(self, tasks: State) -> State:
        shared = {"form": self.summary.form, "multilabel": self.multilabel}
        return State(
            tasks.fields | shared, tasks.arrays | {"retired": to_json(sorted(self.retired))}
        )
