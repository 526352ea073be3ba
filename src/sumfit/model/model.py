"""A classifier as an immutable value: its tasks' sums, and all that goes with them into a file."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from sumfit.core import budget as budgets
from sumfit.core.arrays import Array, Matrix, State
from sumfit.core.forms import Settings
from sumfit.core.kernels import Kernel, kernel_for
from sumfit.core.ledger import UNNAMED, Ledger
from sumfit.core.priors import log_prior
from sumfit.core.summary import Estimate, Readout, Summary, raised
from sumfit.core.tally import Label, Tally, Targets, never_learned, spread, union
from sumfit.core.timeline import Task, Timeline
from sumfit.core.weighing import Weights
from sumfit.errors import SumfitError, expect, listed
from sumfit.inputs.adapted import ALIKE_SHARE
from sumfit.inputs.columns import EMBEDDINGS, RAW, cell_kinds, names_in_role
from sumfit.inputs.examples import Examples
from sumfit.inputs.kinds import ANY, TEXT
from sumfit.inputs.labels import check_class_count, check_saved_labels
from sumfit.inputs.task_names import check_task_count
from sumfit.limits import MAX_ROWS
from sumfit.model.allotment import Allotment
from sumfit.model.annex import Annex
from sumfit.model.rules import TaskRules
from sumfit.model.saved_tasks import learned_state, loaded_timeline, saved_state
from sumfit.model.shell import BaseModel, Outcome, still_in_encoder
from sumfit.storage.format import digest, from_json, to_json


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(BaseModel):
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

    annex: Annex = field(default_factory=Annex)
    is_shard: bool = False
    """Whether it only sums rows for another model, which will judge them and let tasks expire."""

    solved: tuple[Any, Readout] | None = None
    """The latest readout, and what it was solved from if that is still this model's."""

    description_rows: tuple[Any, Any] = (None, None)
    """The descriptions and encoder of the latest solve, and their embeddings."""

    def __post_init__(self) -> None:
        if self.solved and self.solved[0] is not None and self.solved[0] != self._solved_from:
            object.__setattr__(self, "solved", (None, self.solved[1]))  # let the old sums go

    def __getstate__(self) -> dict[str, Any]:
        return {own.name: getattr(self, own.name) for own in fields(self)} | {"solved": None}

    @property
    def blank(self) -> bool:
        return self.timeline is None

    @property
    def learned(self) -> Timeline:
        if self.timeline is None:
            raise SumfitError("This model has learned nothing yet. Give it labelled rows first.")
        return self.timeline

    @cached_property
    def summary(self) -> Summary:
        """That of the narrowest task. It stands for them all in what they have in common."""
        return self.learned.narrowest

    @property
    def tally(self) -> Tally:
        return self.timeline.tally if self.timeline else Tally.of_counts({})

    @property
    def ledger(self) -> Ledger:
        return self.timeline.ledger if self.timeline else Ledger()

    @property
    def lists_every_row(self) -> bool:
        """Whether it has all its fingerprints."""
        return self.blank or all(task.ledger.complete for task in self.learned.tasks.values())

    @property
    def tasks(self) -> dict[Label, int]:
        """Each task's rows, oldest first."""
        return self.timeline.rows if self.timeline else {}

    @property
    def weights(self) -> Weights | None:
        """None unless some tasks weigh more than others."""
        if len(self.tasks) < 2 or not (self.annex.preferences or self.rules.half_life):
            return None
        return Weights.of(self.tasks, self.annex.preferences, self.rules.half_life)

    @property
    def preferences(self) -> dict[Label, float]:
        """Each task's share of all the weight."""
        masses = np.array([*self.tasks.values()]) * (self.weights.of_a_row if self.weights else 1)
        return dict(zip(self.tasks, (masses / masses.sum()).tolist(), strict=True))

    @property
    def heaviest_task(self) -> Label:
        return list(self.learned.tasks)[self.weights.heaviest if self.weights else -1]

    @property
    def dim(self) -> int:
        return self.summary.dim

    @property
    def columns(self) -> Mapping[str, Any]:
        return self.annex.columns

    @property
    def takes_cells(self) -> bool:
        if self.blank:
            return self.settings.takes_tables and self.asked_columns != EMBEDDINGS
        return self.summary.takes_cells

    @property
    def mixes(self) -> bool:
        """Whether it should take a file's other columns beside a text, unasked. A form that cannot
        forget was chosen for its size, which those would undo."""
        return self.takes_cells and self.settings.form.can_forget

    @property
    def numbers_are(self) -> str:
        """How it reads a row of numbers."""
        return RAW if self.summary.method is None else EMBEDDINGS

    def embed(self, examples: Examples) -> Matrix:
        if not self.blank and self.takes_cells:
            examples.check_sizes()
        return super().embed(examples)

    @property
    def rows(self) -> int:
        return self.tally.rows

    @property
    def labels(self) -> tuple[Label, ...]:
        """Those in the sums, and those that have only a description."""
        summed = self.tally.labels
        return union(summed, [*self.annex.descriptions]) if self.annex.descriptions else summed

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
        summed = zip(self.tally.labels, self.tally.counts.tolist(), strict=True)
        return dict.fromkeys(self.labels, 0) | dict(summed)

    @property
    def class_counts(self) -> Array:
        return np.array([*self.counts.values()], np.int64)[self.live]

    @property
    def kernel(self) -> Kernel:
        return kernel_for(self.device)

    def allotment(self, names: Collection[Label]) -> Allotment:
        """How its budget is shared among tasks of these names."""
        ledgers = [task.ledger for task in self.timeline.tasks.values()] if self.timeline else []
        is_lost = len(ledgers) == 1 and not ledgers[0].bound and list(names) == [UNNAMED]
        how = self.retired, self.multilabel, self.settings.form.can_forget and not is_lost
        return Allotment(self.settings.budget, self.rules.keep, names, *how, bool(self.adaptation))

    @property
    def default_prior(self) -> str:
        """Several labels to a row do not compete."""
        return "balanced" if self.multilabel else self.summary.default_prior

    @property
    def prior(self) -> str | Mapping[Label, float]:
        return self.annex.prior or self.default_prior

    @property
    def log_prior(self) -> Array:
        counts, weights = self.class_counts.clip(1), self.weights
        if weights is None:
            return log_prior(self.prior, self.classes, counts)
        gains, logits = (
            spread(values, self.tally.labels, self.labels)[self.live]
            for values in weights.of_classes(self.learned.counts_by_task())
        )
        return log_prior(self.prior, self.classes, counts * gains.clip(1)) + logits

    def tuned(self) -> Self:
        """Without any calibration that keeps the readout from tuning itself."""
        if not self.annex.untuned:
            return self
        return replace(self, annex=replace(self.annex, calibration=None), solved=None)

    def estimate(self) -> Estimate:
        if not self.classes:
            return Estimate(None, "it has no classes")
        if self.multilabel or not self.summary.tests_itself:
            return Estimate(
                None, "it needs exact or compact memory, embeddings and one label a row"
            )
        found = self.tuned().readout().estimate(self.log_prior)
        if found.accuracy is None or not self.adaptation:
            return found
        error = raised(1 - found.accuracy, 1 - self.adaptation.accuracy, self.exposed_share)
        return found._replace(accuracy=1 - error)

    @property
    def exposed_share(self) -> float:
        """How much of its rows' weight is of the kind that the encoder was adapted on."""
        if not self.summary.can_learn:  # a release does not know, and assumes the worst
            return 1.0
        tasks = self.learned.tasks.values()
        weights = self.weights.of_a_row if self.weights else np.ones(len(tasks))
        exposed = [task.ledger.exposed.total() / ALIKE_SHARE for task in tasks]
        entries = [max(task.summary.tally.counts.sum(), task.rows) for task in tasks]
        return min(float(weights @ exposed / max(weights @ entries, 1e-300)), 1.0)

    @property
    def knows_trained_rows(self) -> bool:
        """Whether it can tell which rows its encoder was adapted on. That takes the same fields."""
        fields = max(len(names_in_role(self.columns.get(TEXT.name, []))), 1)
        return self.adaptation is None or self.adaptation.fields == fields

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
        if not self.settings.form.can_learn:
            raise SumfitError(
                f"A private model cannot {action}. Do that in a model with the default memory, "
                "and release it. Releases of different rows can be merged."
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
        notes = [*notes, *expiry_notes(expired), *model._side_effects(self)]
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
        for name in {c.task for c in Counter(annex.corrections) - Counter(kept.corrections)}:
            if tasks[name].ledger.complete:  # the task can no longer account for every row
                tasks[name] = replace(tasks[name], ledger=tasks[name].ledger.halved())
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

    def _side_effects(self, before: Self) -> Iterator[str]:
        if back := before.retired.intersection(self.classes):
            yield f"No longer retired, with their earlier rows: {listed(sorted(back))}."
        earlier_tasks = before.timeline.tasks if before.timeline and before.rows else {}
        has_more = self.learned.tasks.keys() - earlier_tasks.keys() or self.rules != before.rules
        if has_more and any(
            task.summary.detail < earlier_tasks[name].summary.detail
            for name, task in self.learned.tasks.items()
            if name in earlier_tasks
        ):
            yield (
                f"To make room for more tasks, earlier ones were narrowed for good, to "
                f"width {self.summary.width:,}. A larger budget would have kept them as they were."
            )
        gone = [task.ledger for name, task in earlier_tasks.items() if name not in self.tasks]
        corrected = np.unique(np.array([c.fingerprint for c in self.annex.corrections], np.uint32))
        if len(corrected) and any(ledger.copies(corrected, False) for ledger in gone):
            yield (
                "Some inputs of a task that has gone were corrected in a later one, where they "
                "stay. To remove them, use erase."
            )
        trained = {name: task.ledger.trained for name, task in self.learned.tasks.items()}
        if any(task.ledger.trained > trained.get(name, 0) for name, task in earlier_tasks.items()):
            yield still_in_encoder(self)
        ruled_out = [n for n, share in before.annex.preferences.items() if not share]
        if not self.annex.preferences and self.tasks.keys() & ruled_out and gone:
            yield f"No task with a preference is left, so {listed(self.tasks)} count again."
        if before.lists_every_row and not self.lists_every_row and self.summary.can_forget:
            yield (
                "The model now has more rows and corrections than its budget keeps fingerprints "
                "for. From here on, forget needs force, and erase is refused."
            )
        if before.annex.calibration and not self.annex.calibration:
            yield (
                "The model has changed too much for its calibration, which is dropped. Calibrate "
                "again before asking for prediction sets or abstention."
            )
        now, earlier = self.annex.calibration, before.annex.calibration
        if now and earlier and now.truths and len(now.newer) > len(earlier.newer):
            yield "Every prediction set will hold the new classes until you calibrate again."


def expiry_notes(expired: Sequence[Label]) -> list[str]:
    return [f"Expired, as older than the tasks that are kept: {listed(expired)}."] * bool(expired)
