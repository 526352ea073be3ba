"""A classifier as an immutable value: a summary, and all that goes with it into a file."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from sumfit.backbones.encoder import Encoder
from sumfit.core import budget as budgets
from sumfit.core.arrays import Array, Matrix
from sumfit.core.classes import Label
from sumfit.core.ledger import Ledger
from sumfit.core.summary import Readout, State, Summary
from sumfit.devices import placed
from sumfit.errors import BudgetError, ModelFileError, SumfitError
from sumfit.learners.annex import Annex
from sumfit.learners.embedding import embed
from sumfit.learners.examples import Examples
from sumfit.learners.labels import checked
from sumfit.learners.settings import FORMS, Settings
from sumfit.limits import MAX_CLASSES, MAX_ROWS
from sumfit.storage import files
from sumfit.storage.format import digest, from_json, reading, to_json


@dataclass(frozen=True, eq=False)
class Model:
    """Operations return a new model, so one that raises has changed nothing."""

    settings: Settings
    encoder: Encoder | None = None
    summary: Summary | None = None
    """None until the first rows show how many columns there are."""

    ledger: Ledger | None = field(default_factory=lambda: Ledger({}))
    """None once the fingerprints have outgrown their share of the budget."""

    multilabel: bool = False
    retired: frozenset[Label] = frozenset()
    """Labels that are still in the sums, but are never predicted."""

    annex: Annex = field(default_factory=Annex)
    device: str | None = None
    solved: tuple[Summary | None, Readout] | None = None
    """The latest readout, and its summary if that is this model's."""

    def __post_init__(self) -> None:
        if self.summary:
            object.__setattr__(self, "summary", placed(self.summary, self.device))
        if self.solved and self.solved[0] is not self.summary:
            object.__setattr__(self, "solved", (None, self.solved[1]))  # let the old sums go

    @property
    def labels(self) -> tuple[Label, ...]:
        return self.summary.tally.labels if self.summary else ()

    @property
    def classes(self) -> tuple[Label, ...]:
        """The labels that may be predicted."""
        return tuple(label for label in self.labels if label not in self.retired)

    def live(self) -> Array:
        return np.flatnonzero([label not in self.retired for label in self.labels])

    @property
    def reads(self) -> str | None:
        """The kind of input that the encoder takes, if there is one."""
        return self.encoder.kind if self.encoder else None

    @property
    def learned(self) -> Summary:
        if self.summary is None:
            raise SumfitError("This model has learned nothing yet. Give it labelled rows first.")
        return self.summary

    @property
    def dim(self) -> int:
        return self.learned.dim

    @property
    def columns(self) -> dict[str, Any]:
        return self.annex.columns

    def counts(self) -> dict[Label, int]:
        sizes = self.summary.tally.counts.tolist() if self.summary else []
        return dict(zip(self.labels, sizes, strict=True))

    def readout(self) -> Readout:
        """Solved on first use."""
        if not self.classes:
            raise SumfitError("This model has no classes to predict. Give it labelled rows first.")
        if self.solved and self.solved[0] is self.summary:
            return self.solved[1]
        try:
            earlier = self.solved[1] if self.solved else None
            readout = self.learned.solve_each() if self.multilabel else self.learned.solve(earlier)
        except np.linalg.LinAlgError:
            raise SumfitError(
                "The model's sums cannot be solved, as happens when rows that were never learned "
                "are forgotten by force. Learn those rows back, or restore the model."
            ) from None
        object.__setattr__(self, "solved", (self.summary, readout))
        return readout

    def embed(self, examples: Examples) -> Matrix:
        """The inputs as rows of numbers that the summary can take."""
        dim = self.summary.dim if self.summary else None
        return embed(examples, self.encoder, self.device, self.columns.get("features"), dim)

    def changed(self, lazily: bool = False, **changes: Any) -> Self:
        """A copy with these changes, brought within the budget and the limits.

        Narrowing goes by what the counts could need. ``lazily``, it waits until the sums as they
        are do not fit, so that a change can be undone to the same digest.
        """
        model = replace(self, **changes)
        if model.learned.tally.rows > MAX_ROWS:
            raise SumfitError(f"A model holds at most {MAX_ROWS:,} rows. Start a second one.")
        check_class_count(len(model.labels))
        model = replace(model, retired=model.retired.intersection(model.labels))
        with model.room(model.labels) as room:
            summary = model.learned.narrow(room)
        if lazily and room and summary.width < model.learned.width:
            fits = budgets.stored_bytes(model.learned.state().arrays) <= room
            summary = model.learned if fits else summary
        budget = model.settings.budget or budgets.DEFAULT_BUDGET
        ledger = model.ledger if summary.tally.rows else Ledger({})
        if not summary.unlearns or (ledger and ledger.nbytes > budgets.ledger_share(budget)):
            ledger = None
        annex = model.annex.within(budgets.annex_share(budget))
        return replace(model, summary=summary, ledger=ledger, annex=annex)

    def relabelled(self, names: Mapping[Label, Label]) -> Self:
        """With labels renamed wherever they occur. Those given one name become one."""
        prior = self.annex.prior
        if isinstance(prior, list):
            weights: dict[Label, float] = defaultdict(float)
            for label, weight in prior:
                weights[names.get(label, label)] += weight
            prior = sorted(weights.items())
        corrections = (
            c._replace(label=names.get(c.label, c.label)) for c in self.annex.corrections
        )
        return replace(
            self,
            summary=self.learned.relabel(names),
            ledger=self.ledger and self.ledger.relabel(names),
            retired=frozenset(names.get(label, label) for label in self.retired),
            annex=replace(self.annex, prior=prior, corrections=tuple(corrections)),
            solved=None,
        )

    @contextmanager
    def room(self, labels: Sequence[Label]) -> Iterator[int | None]:
        """The bytes left for the summary. If they prove too few, name the budget that would do."""
        budget, label_bytes = self.settings.budget, to_json([*labels, *self.retired]).nbytes + 2
        try:
            yield None if budget is None else budgets.summary_room(budget, label_bytes)
        except BudgetError as error:
            least = budgets.least_budget(error.least, label_bytes)
            raise BudgetError(
                f"A budget of {budgets.format_size(budget or 0)} is too small for {len(labels):,} "
                f"classes of these rows. The least that would do is {least // 1024}KiB "
                f"({least} bytes).",
                least,
            ) from None

    def digest(self) -> str:
        """A hash of what was learned: sums, labels, basis and encoder."""
        fields, arrays = self._essence()
        encoder = self.encoder and [self.encoder.kind, self.encoder.fingerprint]
        return digest(State(fields | {"encoder": encoder}, arrays))

    def state(self) -> State:
        fields, arrays = self._essence()
        fields |= {
            "learner": "classifier",
            "settings": asdict(self.settings),
            "encoder": self.encoder and self.encoder.record(),
        }
        arrays["annex"] = self.annex.array()
        if self.ledger:
            arrays["ledger"] = self.ledger.array(self.labels)
        return State(fields, arrays)

    def save(self, path: files.PathLike) -> None:
        files.write(path, self.state())

    @classmethod
    def from_state(cls, state: State, name: str) -> Self:
        fields, arrays = state
        with reading(name):
            if fields["learner"] != "classifier":
                raise ModelFileError(f"{name} is a Pareto model. Use the `sumfit pareto` commands.")
            labels = tuple(from_json(arrays["labels"]))
            if list(labels) != sorted(set(checked(labels, (), True, str))) or not all(
                np.isfinite(array).all() for array in arrays.values() if array.dtype.kind == "f"
            ):
                raise ValueError("labels out of order, or numbers that are not finite")
            if (arrays["counts"].ravel()[: len(labels)] < 1).any():
                raise ValueError("a class without rows")
            return cls(
                Settings.of(**fields["settings"]),
                fields["encoder"] and Encoder.from_record(fields["encoder"]),
                FORMS[fields["form"]].from_state(State(fields["summary"], arrays), labels),
                Ledger.from_array(arrays["ledger"], labels) if "ledger" in arrays else None,
                bool(fields["multilabel"]),
                frozenset(from_json(arrays["retired"])),
                Annex.from_array(arrays["annex"]),
            )

    @classmethod
    def open(cls, path: files.PathLike) -> Self:
        return cls.from_state(files.read(path), str(path))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"solved": None}

    def _essence(self) -> State:
        fields, arrays = self.learned.state()
        return State(
            {"form": self.learned.form, "summary": fields, "multilabel": self.multilabel},
            arrays | {"labels": to_json(self.labels), "retired": to_json(sorted(self.retired))},
        )


def check_class_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise SumfitError(
            f"That makes {count:,} classes, and the limit is {MAX_CLASSES:,}. Check that the "
            "labels are classes, and not an ID or a measurement."
        )


def label_array(labels: Sequence[Label]) -> Array:
    """NumPy's own strings would drop a trailing NUL, so texts stay objects."""
    return np.array(labels, object if labels and isinstance(labels[0], str) else None)
