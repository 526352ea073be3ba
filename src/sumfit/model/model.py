"""A classifier as an immutable value: a summary, and all that goes with it into a file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from typing import Any, Self

import numpy as np

from sumfit.core import budget as budgets
from sumfit.core.arrays import Array, Matrix, State
from sumfit.core.cells import Sample
from sumfit.core.forms import Settings, methods
from sumfit.core.kernels import Kernel, kernel_for
from sumfit.core.ledger import ALL, Ledger
from sumfit.core.priors import log_prior
from sumfit.core.summary import Estimate, Readout, Summary
from sumfit.core.tally import Label, Tally, Targets, never_learned, union
from sumfit.errors import BudgetError, SumfitError, expect, listed, whole_number
from sumfit.inputs.columns import EMBEDDINGS, RAW, cell_kinds
from sumfit.inputs.examples import Examples
from sumfit.inputs.kinds import ANY, TEXT, VECTOR
from sumfit.inputs.labels import check_class_count, check_saved_labels
from sumfit.limits import MAX_ROWS, MAX_TABLE_COLUMNS
from sumfit.model.annex import Annex
from sumfit.model.shell import BaseModel, Outcome
from sumfit.storage.format import digest, from_json, to_json


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(BaseModel):
    learner = "classifier"
    wrong_learner = "is a Pareto model. Use the `sumfit pareto` commands."
    like_hint = ", as Classifier.like(model) and --like MODEL do"

    settings: Settings
    summary: Summary | None = None
    """None until the first rows show how many columns there are."""

    ledger: Ledger = field(default_factory=Ledger)
    multilabel: bool = False
    retired: frozenset[Label] = frozenset()
    """Labels that are still in the sums, but are never predicted."""

    annex: Annex = field(default_factory=Annex)
    solved: tuple[Summary | None, Readout] | None = None
    """The latest readout, and its summary if that is this model's."""

    description_rows: tuple[Any, Any] = (None, None)
    """The descriptions and encoder of the latest solve, and their embeddings."""

    def __post_init__(self) -> None:
        if self.solved and self.solved[0] is not self.summary:
            object.__setattr__(self, "solved", (None, self.solved[1]))  # let the old sums go

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"solved": None}

    @property
    def blank(self) -> bool:
        return self.summary is None

    @property
    def learned(self) -> Summary:
        if self.summary is None:
            raise SumfitError("This model has learned nothing yet. Give it labelled rows first.")
        return self.summary

    @property
    def dim(self) -> int:
        return self.learned.dim

    @property
    def columns(self) -> Mapping[str, Any]:
        return self.annex.columns

    @property
    def takes_cells(self) -> bool:
        if self.summary is None:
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
        return RAW if self.learned.method is None else EMBEDDINGS

    def embed(self, examples: Examples) -> Matrix:
        if self.summary and self.takes_cells:
            examples.check_sizes()
        return super().embed(examples)

    @property
    def rows(self) -> int:
        return self.summary.tally.rows if self.summary else 0

    @property
    def labels(self) -> tuple[Label, ...]:
        """Those in the sums, and those that have only a description."""
        summed = self.summary.tally.labels if self.summary else ()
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
        tally = self.summary.tally if self.summary else Tally.of_counts({})
        return dict.fromkeys(self.labels, 0) | dict(
            zip(tally.labels, tally.counts.tolist(), strict=True)
        )

    @property
    def class_counts(self) -> Array:
        return np.array([*self.counts.values()], np.int64)[self.live]

    @property
    def kernel(self) -> Kernel:
        return kernel_for(self.device)

    def ledger_share(self, fingerprints: float = inf) -> int:
        """The bytes that this many fingerprints may take."""
        budget = self.settings.budget or budgets.DEFAULT_BUDGET
        return budgets.ledger_share(budget, fingerprints if self._lists_rows else 0)

    @property
    def _lists_rows(self) -> bool:
        """Whether more than a sample of the fingerprints is of any use."""
        return self.settings.form.can_forget and self.ledger.bound > 0

    def _most_fingerprints(self, counts: Array, rows: int) -> int:
        """In a multi-label model a row has one for each label, or one if it has none."""
        entries = rows + (int(counts.sum()) if self.multilabel else 0) + len(counts) + 1
        return entries if self._lists_rows else 0

    @property
    def default_prior(self) -> str:
        """Several labels to a row do not compete."""
        return "balanced" if self.multilabel else self.learned.default_prior

    @property
    def prior(self) -> str | Mapping[Label, float]:
        return self.annex.prior or self.default_prior

    @property
    def log_prior(self) -> Array:
        return log_prior(self.prior, self.classes, self.class_counts.clip(1))

    def tuned(self) -> Self:
        """Without any calibration that keeps the readout from tuning itself."""
        if not self.annex.untuned:
            return self
        return replace(self, annex=replace(self.annex, calibration=None), solved=None)

    def estimate(self) -> Estimate:
        if not self.classes:
            return Estimate(None, "it has no classes")
        if self.multilabel or not self.learned.tests_itself:
            return Estimate(
                None, "it needs exact or compact memory, embeddings and one label a row"
            )
        return self.tuned().readout().estimate(self.log_prior)

    def with_settings(self, asked: Settings) -> Self:
        return super().with_settings(self._like_own(asked, self.settings))

    def _like_own(self, asked: Settings, own: Settings) -> Settings:
        """Under the method that takes over for several labels, if that is what ``own`` has."""
        switches = self.multilabel and asked.form.multilabel_method == own.method
        return asked.for_several_labels() if switches else asked

    def with_asked_columns(self, asked: Any) -> Self:
        model = super().with_asked_columns(asked)
        if self.summary and asked in (RAW, EMBEDDINGS) and asked != self.numbers_are:
            raise SumfitError(
                f"The model reads rows of numbers as {self.numbers_are}, and that cannot change. "
                "Leave it as it is, or start a new model."
            )
        return model

    def without_rows(self) -> Self:
        """A model with all that a shard must share with this one to be merged, and no more."""
        shared = ("settings", "encoder", "backbone", "device", "asked_columns", "multilabel")
        blank = type(self)(**{n: getattr(self, n) for n in shared}, annex=Annex(self.columns))
        return blank if self.blank else blank.started_like(self)

    def started(self, dim: int, table: Sample | None = None) -> Self:
        """This blank model with an empty summary.

        A row has cells like those of the ``table``, if any, then an embedding of ``dim`` numbers.
        """
        if table is not None and table.cells.shape[1] > MAX_TABLE_COLUMNS:
            raise SumfitError(
                f"The table has {table.cells.shape[1]:,} columns, and the limit is "
                f"{MAX_TABLE_COLUMNS:,}. Use fewer, or pass --embeddings (columns='embeddings')."
            )
        settings = self.settings.for_several_labels() if self.multilabel and dim else self.settings
        empty: Any = partial(settings.form.empty, dim, settings.options)
        if table is not None:
            empty = partial(self.settings.empty_table, table)
            empty = partial(settings.empty_beside, empty, dim) if dim else empty
        return replace(self, settings=settings)._started(empty)

    def started_like(self, other: Self) -> Self:
        """Likewise, in the form that another model has."""
        if other.numbers_are == EMBEDDINGS:
            return self.started(other.dim)
        model = replace(self, settings=self._like_own(self.settings, other.settings))
        return model._started(partial(other.learned.emptied, self.settings.options))

    def _started(self, empty: Callable[[int | None], Summary]) -> Self:
        with self.room((), np.zeros(0), 0) as room:
            summary = empty(room)
        if self.multilabel and not summary.can_multilabel:
            able = " or ".join(name for name, form in methods().items() if form.can_multilabel)
            raise SumfitError(f"Only {able} memory takes several labels to a row. Use it instead.")
        return replace(self, summary=summary)

    def readout(self) -> Readout:
        """Solved on first use."""
        if not self.classes:
            raise SumfitError("This model has no classes to predict. Give it labelled rows first.")
        if self.solved and self.solved[0] is self.summary:
            return self.solved[1]
        how = self.kernel, not self.annex.untuned
        try:
            if self.multilabel:
                readout = self._described().solve_multilabel(*how)
            else:
                readout = self._described().solve(*how, self.solved[1] if self.solved else None)
        except np.linalg.LinAlgError:
            raise SumfitError(
                "The model's sums cannot be solved, as happens when rows that were never learned "
                "are forgotten by force. Learn those rows back, or restore the model."
            ) from None
        object.__setattr__(self, "solved", (self.summary, readout))
        return readout

    @contextmanager
    def room(self, labels: Sequence[Label], counts: Array, rows: int) -> Iterator[int | None]:
        """The bytes left for the summary. If they prove too few, name the budget that would do."""
        budget, label_bytes = self.settings.budget, to_json([*labels, *self.retired]).nbytes + 2
        others = label_bytes, self._most_fingerprints(counts, rows)
        try:
            yield None if budget is None else budgets.summary_room(budget, *others)
        except BudgetError as error:
            least = budgets.least_budget(error.least, *others)
            raise BudgetError(
                f"A budget of {budgets.format_size(budget or 0)} is too small for {len(labels):,} "
                f"classes of these rows. The least that would do is {least // 1024}KiB "
                f"({least} bytes).",
                least,
            ) from None

    def fit_to_budget(self, summary: Summary, undoable: bool = False) -> Summary:
        """Narrow a summary for this model's budget, and check it against the limits.

        Narrowing goes by the most that the counts could need, so that order cannot matter. For a
        change that should be ``undoable`` to the same digest, it waits until the sums do not fit.
        """
        if summary.tally.rows > MAX_ROWS:
            raise SumfitError(f"A model holds at most {MAX_ROWS:,} rows. Start a second one.")
        check_class_count(len(summary.tally.labels))
        with self.room(summary.tally.labels, summary.tally.counts, summary.tally.rows) as room:
            narrowed = summary.narrow(room)
        if undoable and room and narrowed.detail < summary.detail:
            return summary if budgets.stored_bytes(summary.state().arrays) <= room else narrowed
        return narrowed

    def commit(
        self,
        facts: dict[str, Any] | None = None,
        notes: Sequence[str] = (),
        *,
        undoable: bool = False,
        **changes: Any,
    ) -> Outcome[Self]:
        """The last step of every operation: apply the changes, and keep what must always hold.

        That is the budget and the limits, no trace of a class that has gone, and no calibration
        that the model has outgrown. Whatever the user loses by it is added to the notes.
        """
        draft = replace(self, **changes)
        summary = draft.fit_to_budget(draft.learned, undoable)
        tally, budget = summary.tally, draft.settings.budget or budgets.DEFAULT_BUDGET
        if not draft.ledger.fits(tally, draft.annex.corrections):
            raise never_learned("these rows")
        annex = draft.annex.after_change(draft.classes, tally.rows)
        if self.summary and (
            budget < (self.settings.budget or budget) or summary.is_much_narrower(self.summary)
        ):
            annex = replace(annex, calibration=None)
        share = draft.ledger_share(draft._most_fingerprints(tally.counts, tally.rows))
        classes = len(tally.labels)
        ledger = (draft.ledger if tally.rows else Ledger()).thinned(share, classes)
        annex = annex.within(budgets.annex_share(budget), share - ledger.saved_bytes(classes))
        if ledger.complete and len(annex.corrections) < len(draft.annex.corrections):
            ledger = ledger.halved()  # the model can no longer account for every row
        if annex.descriptions != self.annex.descriptions:
            draft = replace(draft, solved=None)
        if not annex.calibration:
            draft = draft.tuned()
        retired = draft.retired.intersection(tally.labels)
        model = replace(draft, summary=summary, ledger=ledger, annex=annex, retired=retired)
        return Outcome(model, facts or {}, [*notes, *model._side_effects(self)])

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        """With labels renamed wherever they occur. Those given one name become one."""
        return replace(
            self,
            summary=self.learned.relabel(names),
            ledger=self.ledger.relabel(names),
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
            "forms": (self.learned.form, other.learned.form),
            "column encoders": (self.learned.frozen, other.learned.frozen),
            "numbers of labels to a row": [
                "several" if m.multilabel else "one" for m in (self, other)
            ],
            "columns": features if all(features) else (None, None),
        }

    def digest(self) -> str:
        """A hash of what was learned: sums, labels, features and encoder."""
        fields, arrays = self._learned_state()
        encoder = self.encoder and [self.encoder.kind.name, self.encoder.fingerprint]
        return digest(State(fields | {"encoder": encoder}, arrays))

    def outline(self) -> dict[str, Any]:
        """The facts that are cheap to tell, ready for JSON."""
        return {
            "rows": self.rows,
            "classes": {k: count for k, count in self.counts.items() if k not in self.retired},
            "retired": sorted(self.retired),
            "width": self.learned.width,
        }

    def info(self) -> dict[str, Any]:
        calibration, estimate = self.annex.calibration, self.estimate()
        checks = "checked" if self.ledger.complete else "needs force"
        return self.outline() | {
            "method": self.settings.method,
            "budget": self.settings.budget,
            "seed": self.settings.options["seed"],
            "dim": self.dim,
            "encoder": self.encoder and self.encoder.name,
            "input": (self.reads or VECTOR).name,
            "numbers": self.numbers_are,
            "columns": self.columns,
            "forget": checks if self.learned.can_forget else "refused",
            "multilabel": self.multilabel,
            "prior": self.prior,
            "estimate": estimate._asdict(),
            "descriptions": dict(self.annex.descriptions),
            "calibration_rows": calibration.familiarities.size if calibration else 0,
            "corrections": len({(c.label, c.fingerprint) for c in self.annex.corrections}),
            "laws": list(self.learned.laws),
            "digest": self.digest(),
        }

    def own_state(self) -> State:
        fields, arrays = self._learned_state()
        fields["settings"], arrays["annex"] = self.settings.record(), self.annex.array
        if self.ledger.bound:
            fields["ledger_bound"], arrays["ledger"] = (
                self.ledger.bound,
                self.ledger.array(self.learned.tally.labels),
            )
        return State(fields, arrays)

    @classmethod
    def from_own_state(cls, state: State, **runtime: Any) -> Self:
        fields, arrays = state
        settings, multilabel = Settings.of(**fields["settings"]), fields["multilabel"]
        labels, retired = (check_saved_labels(from_json(arrays[n])) for n in ("labels", "retired"))
        form = settings.saved_form(fields["form"])
        summary = form.from_state(State(fields["summary"], arrays), labels, settings.options)
        tally, ledger = summary.tally, Ledger(bound=0)
        if "ledger" in arrays:
            bound = whole_number("bound", fields.get("ledger_bound", ALL), 1, ALL)
            ledger = Ledger.from_array(state.array("ledger", np.uint32, None), bound, labels)
        annex = Annex.from_array(state.array("annex", np.uint8, None), tally, retired)
        expect(set(retired) <= set(labels), "retired labels among the others")
        reads = runtime["encoder"] and runtime["encoder"].kind
        expect(not annex.descriptions or reads in (TEXT, ANY), "an encoder for its descriptions")
        expect(ledger.fits(tally, annex.corrections), "no more rows on record than in the sums")
        expect(summary.without_classes(retired).tally.labels == labels, "no erased label hidden")
        if multilabel is True:
            expect(
                form.can_multilabel and annex.prior in (None, "balanced") and not annex.corrections,
                "one label a row",
            )
        else:
            expect(multilabel is False and None not in ledger.prints, "one label a row")
            expect(sum(tally.counts.tolist()) == tally.rows, "as many rows as the classes have")
            expect(form.can_forget or not annex.corrections, "no corrections to undo")
        runtime |= {"summary": summary, "ledger": ledger, "annex": annex}
        return cls(settings=settings, multilabel=multilabel, retired=frozenset(retired), **runtime)

    def _described(self) -> Summary:
        """The summary with each description as one more row."""
        if not self.annex.descriptions:
            return self.learned
        labels, texts = zip(*sorted(self.annex.descriptions.items()), strict=True)
        if self.description_rows[0] != (texts, self.encoder):
            x = self.embed(Examples(TEXT, list(texts), source="description"))
            object.__setattr__(self, "description_rows", ((texts, self.encoder), x))
        rows = self.learned.prepare(self.description_rows[1])[0]
        return self.learned.update(rows, Targets.of(labels), 1, self.kernel)

    def _learned_state(self) -> State:
        fields, arrays = self.learned.state()
        return State(
            {"form": self.learned.form, "summary": fields, "multilabel": self.multilabel},
            arrays
            | {
                "labels": to_json(self.learned.tally.labels),
                "retired": to_json(sorted(self.retired)),
            },
        )

    def _side_effects(self, before: Self) -> Iterator[str]:
        if back := before.retired.intersection(self.classes):
            yield f"No longer retired, with their earlier rows: {listed(sorted(back))}."
        if before.ledger.complete and not self.ledger.complete and self.learned.can_forget:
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
