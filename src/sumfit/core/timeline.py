"""A model's tasks, oldest first. Each has its own sums and fingerprints, so it can be dropped."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import NamedTuple, Self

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

    def with_tasks(self, tasks: Mapping[Label, Task], by_number: bool = False) -> Self:
        """With these in place of any that have their names. New ones go ``in_order``."""
        known = {**self.tasks, **tasks}
        if len(known) == len(self.tasks):
            return type(self)(known)
        return type(self)({name: known[name] for name in in_order(self.rows, tasks, by_number)})

    def with_summary(self, name: Label, summary: Summary) -> Self:
        return type(self)({**self.tasks, name: replace(self.tasks[name], summary=summary)})

    def is_much_narrower(self, earlier: Self) -> bool:
        """Whether it has lost enough since an earlier state to spoil a calibration of that."""
        pairs = [(self.narrowest, earlier.narrowest)]
        if self.narrowest.solves_tasks_apart:
            shared = self.tasks.keys() & earlier.tasks.keys()
            pairs = [(self.tasks[name].summary, earlier.tasks[name].summary) for name in shared]
        return any(now.is_much_narrower(then) for now, then in pairs)


def in_order(
    known: Iterable[Label], coming: Iterable[Label], by_number: bool = False
) -> list[Label]:
    """Names, oldest first. A new one is the latest, unless it has a date that says otherwise.

    Those that are ``coming`` together also go by their numbers. Only ``by_number`` do those place
    them among the known ones, since numbers may start again, or be no more than IDs.
    """
    names = list(known)
    places = {name: _Place.of(name) for name in names}
    settled = set() if by_number else set(names)
    for name in coming:
        if name in places:
            continue
        own = places[name] = _Place.of(name)
        peers = [n for n, other in enumerate(names) if places[other].series == own.series]
        peers = [n for n in peers if own.is_dated or names[n] not in settled]
        later = [n for n in peers if places[names[n]].numbers > own.numbers]
        if not later:
            names.append(name)
        elif own.is_dated:
            names.insert(max((n + 1 for n in peers if n < later[0]), default=0), name)
        else:
            names.insert(later[0], name)
    return names


class _Place(NamedTuple):
    """What a name shares with the others of its series, and the numbers that order those."""

    series: str
    numbers: list[int]
    is_dated: bool

    @classmethod
    def of(cls, name: Label) -> Self:
        """Several numbers order names only if the first is a year: ``31.12.2026`` has no series."""
        text = str(name)
        if re.fullmatch(r"\d{4}-(W?\d\d|\d\d-\d\d)", text):
            with suppress(ValueError):  # days, weeks and months are one series
                start = date.fromisoformat(f"{text}-01" if len(text) == 7 else text)
                return cls("", [start.toordinal()], True)
        numbers = re.findall("[0-9]+", text)
        is_dated = bool(numbers and re.fullmatch(r"(19|20)\d\d(\d\d){0,2}", numbers[0]))
        if len(numbers) > 1 and not is_dated:
            return cls(text, [], False)
        return cls(re.sub("[0-9]+", "0", text), list(map(int, numbers)), is_dated)
