"""A model's tasks, oldest first. Each has its own sums and fingerprints, so it can be dropped."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.ledger import UNNAMED, Ledger
from sumfit.core.summary import Summary
from sumfit.core.tally import Label, Tally, spread, union


@dataclass(frozen=True, eq=False)
class Task:
    summary: Summary
    ledger: Ledger = field(default_factory=Ledger)

    @property
    def rows(self) -> int:
        return self.summary.tally.rows

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        return type(self)(self.summary.relabel(names), self.ledger.relabel(names))


@dataclass(frozen=True, eq=False)
class Timeline:
    """It always has a task. With no rows, that is an empty one of no name."""

    tasks: Mapping[Label, Task]

    @classmethod
    def of(cls, summary: Summary) -> Self:
        return cls({UNNAMED: Task(summary)})

    @property
    def is_plain(self) -> bool:
        """Whether no task has a name."""
        return list(self.tasks) == [UNNAMED]

    @property
    def summaries(self) -> tuple[Summary, ...]:
        return tuple(task.summary for task in self.tasks.values())

    @property
    def narrowest(self) -> Summary:
        return min(self.summaries, key=lambda summary: summary.detail)

    @property
    def rows(self) -> dict[Label, int]:
        return {name: task.rows for name, task in self.tasks.items() if task.rows}

    @cached_property
    def tally(self) -> Tally:
        """The counts of all the tasks together."""
        if len(self.tasks) == 1:
            return self.summaries[0].tally
        counts = Counter[Label]()
        for own in (summary.tally for summary in self.summaries):
            counts.update(dict(zip(own.labels, own.counts.tolist(), strict=True)))
        pooled = Tally.of_counts({label: counts[label] for label in union(list(counts))})
        return replace(pooled, rows=sum(self.rows.values()))

    @cached_property
    def ledger(self) -> Ledger:
        """The fingerprints of all the tasks together."""
        return Ledger.pooled([task.ledger for task in self.tasks.values()])

    def counts_by_task(self) -> Array:
        """A row for each task, and a column for each label of the ``tally``."""
        tallies = (summary.tally for summary in self.summaries)
        return np.array([spread(own.counts, own.labels, self.tally.labels) for own in tallies])

    def each(self, change: Callable[[Task], Task]) -> Self:
        return type(self)({name: change(task) for name, task in self.tasks.items()})

    def with_tasks(self, tasks: Mapping[Label, Task]) -> Self:
        """With these in place of any that have their names. New ones go where they belong."""
        known = {**self.tasks, **tasks}
        if len(known) == len(self.tasks):
            return type(self)(known)
        return type(self)({name: known[name] for name in in_order(self.rows, tasks)})

    def with_summary(self, name: Label, summary: Summary) -> Self:
        return type(self)({**self.tasks, name: replace(self.tasks[name], summary=summary)})

    def is_much_narrower(self, earlier: Self) -> bool:
        """Whether it has lost enough since an earlier state to spoil a calibration of that."""
        pairs = [(self.narrowest, earlier.narrowest)]
        if self.narrowest.solves_tasks_apart:
            shared = self.tasks.keys() & earlier.tasks.keys()
            pairs = [(self.tasks[name].summary, earlier.tasks[name].summary) for name in shared]
        return any(now.is_much_narrower(then) for now, then in pairs)


def in_order(known: Iterable[Label], coming: Iterable[Label]) -> list[Label]:
    """Names, oldest first. A new one is the latest, unless its number or date says otherwise."""
    order = {name: _numbered(name) for name in known}
    names = list(order)
    for name in coming:
        if name not in order:
            series, numbers = order[name] = _numbered(name)
            later = (order[own][0] == series and order[own][1] > numbers for own in names)
            names.insert(next((n for n, found in enumerate(later) if found), len(names)), name)
    return names


def _numbered(name: Label) -> tuple[str, list[int]]:
    """What a name shares with the others of its series, and the numbers that order those.

    Several numbers order names only if the first is a year: ``31.12.2026`` is in no series.
    """
    if isinstance(name, int):
        return "0", [name]
    numbers = re.findall("[0-9]+", name)
    if len(numbers) > 1 and len(numbers[0]) < 4:
        return name, []
    return re.sub("[0-9]+", "0", name), list(map(int, numbers))
