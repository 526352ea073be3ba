"""What a classifier holds, and what can be read off that without solving it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from sumfit.core.arrays import Array, Matrix
from sumfit.core.forms import Settings
from sumfit.core.kernels import Kernel, kernel_for
from sumfit.core.ledger import MOST_SHORT, SHORT, UNNAMED, Ledger
from sumfit.core.priors import log_prior
from sumfit.core.summary import Summary
from sumfit.core.tally import Label, Tally, spread, union
from sumfit.core.timeline import Timeline
from sumfit.core.weighing import Weights
from sumfit.data.columns import EMBEDDINGS, RAW
from sumfit.data.examples import Examples
from sumfit.encoders.adapted import ALIKE_BY_CHANCE, ALIKE_SHARE
from sumfit.errors import SumfitError
from sumfit.model.allotment import Allotment
from sumfit.model.annex import Annex
from sumfit.model.rules import TaskRules
from sumfit.model.shell import BaseModel


@dataclass(frozen=True, eq=False, kw_only=True)
class Contents(BaseModel):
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
    def finds_inputs(self) -> bool:
        """Whether its fingerprints are sure to tell which rows are copies of an input."""
        ledgers = [] if self.blank else [task.ledger for task in self.learned.tasks.values()]
        short = sum(ledger.size for ledger in ledgers if ledger.bound == SHORT)
        return self.lists_every_row and short <= MOST_SHORT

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

    @property
    def is_private(self) -> bool:
        return not self.settings.form.can_learn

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

    @property
    def exposed_share(self) -> float:
        """How much of its rows' weight is of the kind that the encoder was adapted on."""
        if self.is_private:  # a release does not know, and assumes the worst
            return 1.0
        tasks = self.learned.tasks.values()
        weights = self.weights.of_a_row if self.weights else np.ones(len(tasks))
        entries = weights @ [max(task.summary.tally.counts.sum(), task.rows) for task in tasks]
        counts = [(task.ledger.trained, task.ledger.exposed.total()) for task in tasks]
        trained, exposed = weights @ counts / max(entries, 1e-300)
        alike = (exposed - ALIKE_BY_CHANCE) / (ALIKE_SHARE - ALIKE_BY_CHANCE)
        return float(min(max(trained, alike), 1))
