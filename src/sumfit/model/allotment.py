"""How a model's budget is shared among its tasks, and fitting each to its share.

A named task's share does not depend on the others, so it is the same whatever comes and goes.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import ceil, inf

import numpy as np

from sumfit.core import budget as budgets
from sumfit.core.arrays import Array
from sumfit.core.ledger import LONG_BYTES, SHORT_BYTES, UNNAMED
from sumfit.core.summary import Summary
from sumfit.core.tally import Label
from sumfit.core.timeline import Task, Timeline
from sumfit.display import counted
from sumfit.errors import BudgetError
from sumfit.limits import MAX_ROWS
from sumfit.storage.format import to_json

USUAL_SLOTS = 12
"""With no ``keep``, the budget is shared as if among this many tasks, until there are more."""

TASK_HEADER_BYTES, TABLE_HEADER_BYTES = 1024, 3072
"""What a task's arrays add to the file's header."""


@dataclass(frozen=True)
class Allotment:
    budget: int | None
    keep: int | None
    names: Collection[Label]
    retired: frozenset[Label]
    multilabel: bool
    lists_rows: bool
    """Whether more than a sample of the fingerprints is of any use."""

    is_adapted: bool
    """Whether the encoder is, so that each class counts its rows' exposures."""

    @property
    def slots(self) -> int:
        """Into how many parts the budget is cut."""
        return self.keep or max(self._least_slots, USUAL_SLOTS)

    def parts(self, name: Label) -> tuple[float, float]:
        """Of the budget: what a task is sure of, and the most that it may take for now.

        Rows with no task have all that the named ones leave.
        """
        if name == UNNAMED:
            is_roomy = self.keep or self.slots == USUAL_SLOTS
            left = max(self.slots - len(self.names) + 1, 1) if is_roomy else 1
            return left / self.slots, left / self.slots
        may_borrow = not self.keep and UNNAMED not in self.names
        return 1 / self.slots, 1 / (self._least_slots if may_borrow else self.slots)

    def ledger_share(self, needed: float = inf) -> int:
        """The bytes that fingerprints which need this many may take, in a whole budget."""
        budget = self.budget or budgets.DEFAULT_BUDGET
        return budgets.ledger_share(budget, needed if self.lists_rows else 0)

    @contextmanager
    def rooms(
        self, name: Label, like: Summary | None, labels: Sequence[Label], counts: Array, rows: int
    ) -> Iterator[tuple[int, int] | tuple[None, None]]:
        """The bytes that ``parts`` leave for a task's summary, which is ``like`` another.

        If they prove too few, the error names the budget that would do.
        """
        if self.budget is None:
            yield None, None
            return
        budget, (own, most) = self.budget, self.parts(name)
        sizes = self._other_bytes(name, like, labels), self._ledger_bytes(name, counts, rows)

        def room(part: float) -> int:
            return int(part * budgets.summary_room(budget, *(ceil(n / part) for n in sizes)))

        try:
            yield room(own), room(most)
        except BudgetError as error:
            needs = error.least + (most < 1), *sizes  # a byte more, for the rounding of a part
            least = budgets.least_budget(*(ceil(n / most) for n in needs))
            each = f" in each of {self.keep or len(self.names):,} tasks" if most < 1 else ""
            raise BudgetError(
                f"A budget of {budgets.format_size(budget)} is too small for "
                f"{counted(len(labels), 'class')} of these rows{each}. The least that would do is "
                f"{least // 1024}KiB ({least} bytes)." + " Or keep fewer tasks." * (most < 1),
                least,
            ) from None

    def reserved(
        self, name: Label, summary: Summary, labels: Sequence[Label], counts: Array, rows: int
    ) -> Summary:
        """A task's summary, ready to grow to these counts."""
        if name == UNNAMED and len(self.names) == 2:  # which ``fitted`` narrows only if it must
            return replace(self, names=[name]).reserved(name, summary, labels, counts, rows)
        with self.rooms(name, summary, labels, counts, rows) as (own, most):
            if name == UNNAMED or own is None or most is None:
                return summary.reserve(rows, counts, most)
            return summary.reserve_as_task(rows, counts, own, most)

    def fitted(self, name: Label, summary: Summary, undoable: bool = False) -> Summary:
        """A task's summary, narrowed for its share.

        That goes by the most that the counts could need, so that order cannot matter. For a change
        that should be ``undoable`` to the same digest, it waits until the sums do not fit. So it
        does when a first task is named beside rows that have none, since it may be rolled back.
        """
        sizes = summary.tally.labels, summary.tally.counts, summary.tally.rows
        ahead = self.reserved(name, summary, *sizes)
        with self.rooms(name, summary, *sizes) as (_, room):
            narrowed = ahead.narrow(room)
        fallbacks = [summary] * undoable + [ahead] * (name == UNNAMED and len(self.names) == 2)
        for wider in fallbacks:
            if room and narrowed.detail < wider.detail and _stored_bytes(wider) <= room:
                return wider
        return narrowed

    def with_thinned_ledgers(self, timeline: Timeline) -> tuple[Timeline, int]:
        """Also the bytes that the fingerprints leave of their room.

        Named tasks' fingerprints may take whatever the sums leave, the largest yielding first.
        """
        tasks, most = dict(timeline.tasks), self.ledger_share()
        room = sum(self._ledger_room(name, task) for name, task in tasks.items())

        def size(name: Label) -> int:
            return tasks[name].ledger.saved_bytes(len(tasks[name].summary.tally.labels))

        for name, task in tasks.items():
            classes = len(task.summary.tally.labels)
            tasks[name] = replace(task, ledger=task.ledger.thinned(most, classes))
        if not timeline.is_plain and sum(map(size, tasks)) > room:
            room = max(room, self._left_by_sums(timeline))
        while sum(map(size, tasks)) > room:
            name = max(tasks, key=lambda name: (size(name), str(name)))
            tasks[name] = replace(tasks[name], ledger=tasks[name].ledger.smaller())
        return Timeline(tasks), room - sum(map(size, tasks))

    @property
    def _least_slots(self) -> int:
        """The first of 1, 2, 3, 6, 12, 24 and so on that holds all the tasks."""
        count = len(self.names)
        return max(count, 1) if count <= 3 else 3 << ((count - 1) // 3).bit_length()

    def _ledger_room(self, name: Label, task: Task) -> int:
        tally, part = task.summary.tally, self.parts(name)[0]
        needed = self._ledger_bytes(name, tally.counts, tally.rows)
        return int(part * self.ledger_share(needed / part))

    def _left_by_sums(self, timeline: Timeline) -> int:
        if self.budget is None:
            return len(timeline.tasks) * self.ledger_share()
        taken = sum(
            _stored_bytes(task.summary)
            + self._other_bytes(name, task.summary, task.summary.tally.labels)
            for name, task in timeline.tasks.items()
        )
        return self.budget - budgets.HEADER_BYTES - budgets.annex_share(self.budget) - taken

    def _other_bytes(self, name: Label, like: Summary | None, labels: Sequence[Label]) -> int:
        """Those of a task's labels and, beside other tasks, of its name and header."""
        size = to_json([*labels, *self.retired.intersection(labels)]).nbytes + 2
        size += budgets.packed_bytes(2 * len(labels) + 2, MAX_ROWS) * self.is_adapted
        if list(self.names) == [UNNAMED]:
            return size
        header = TABLE_HEADER_BYTES if like and like.takes_cells else TASK_HEADER_BYTES
        return size + to_json(str(name)).nbytes + header

    def _ledger_bytes(self, name: Label, counts: Array, rows: int) -> int:
        """In a multi-label model a row has a fingerprint for each label, or one if it has none.

        A named task sets aside room only for short ones, since its sums leave some for the rest.
        """
        entries = rows + (int(np.sum(counts)) if self.multilabel else 0) + len(counts) + 1
        return entries * (LONG_BYTES if name == UNNAMED else SHORT_BYTES) * self.lists_rows


def _stored_bytes(summary: Summary) -> int:
    return budgets.stored_bytes(summary.state().arrays)
