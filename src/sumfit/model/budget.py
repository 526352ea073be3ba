"""How a model's budget is shared among the parts of its file, and fitting each to its share.

    budget = header + metadata + fingerprints + labels + sums

Named tasks each get a fixed part of it. That does not depend on the other tasks, so a task is the
same whatever comes and goes. Sums are fitted to the most that their counts could need, and not to
their values, so the order of the rows cannot matter.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, inf

from sumfit.display import counted
from sumfit.errors import BudgetError, format_size
from sumfit.limits import MAX_ROWS
from sumfit.linalg.state import packed_bytes, to_json
from sumfit.model.ledger import LONG_BYTES, SHORT_BYTES
from sumfit.model.tasks import UNNAMED, Task, Timeline
from sumfit.sums import DEFAULT_BUDGET, parts_of, table_of, wide
from sumfit.sums.base import Label, Room, Sums, Tally
from sumfit.sums.exact import ClassSums
from sumfit.sums.scatter import LEADING
from sumfit.sums.table import TermSums

HEADER_BYTES = 2560
TASK_HEADER_BYTES, TABLE_HEADER_BYTES = 1024, 3072
"""What a task's arrays add to the file's header."""
USUAL_SLOTS = 12
"""With no ``keep``, the budget is shared as if among this many tasks, until there are more."""
MUCH_NARROWER = 0.9
"""Under this share of their former width, sums no longer suit a calibration."""


@dataclass(frozen=True)
class BudgetPlan:
    """The shares of a budget among tasks of these ``names``. With no budget, sums have no limit."""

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
    def metadata_bytes(self) -> int:
        """The bytes set aside for metadata."""
        return _metadata_bytes(self.budget or DEFAULT_BUDGET)

    def ledger_bytes(self, needed: float = inf) -> int:
        """Return the bytes that a whole budget sets aside for fingerprints that need this many."""
        return _ledger_bytes(self.budget or DEFAULT_BUDGET, needed if self.lists_rows else 0)

    def within_room(
        self, name: Label, tally: Tally, build: Callable[[Room], Sums], is_table: bool = False
    ) -> Sums:
        """Call ``build`` with the room of a task that has these counts, and return its sums.

        If the room proves too small, the error names the budget that would do.
        """
        try:
            return build(self._room(name, tally, is_table))
        except BudgetError as error:
            raise self._too_small(name, tally, is_table, error.least) from None

    def reserve(self, name: Label, sums: Sums, tally: Tally) -> Sums:
        """Truncate a task's sums ahead of growing to these counts, which saves work and memory."""
        plan = replace(self, names=[name]) if self._may_be_alone_again(name) else self
        return plan.within_room(name, tally, sums.truncate, bool(table_of(sums)))

    def fit(self, name: Label, sums: Sums, undoable: bool = False) -> Sums:
        """Truncate a task's sums to its share.

        For a change that should be ``undoable`` to the same digest, that waits until they do not
        fit as they are. So it does when a first task is named beside rows that have none, since
        that task may be rolled back.
        """
        fitted, is_table = self.reserve(name, sums, sums.tally), bool(table_of(sums))
        preferred = [sums] if undoable else []
        if self._may_be_alone_again(name):
            preferred.append(fitted)
            fitted = self.within_room(name, sums.tally, fitted.truncate, is_table)
        for wider in preferred:
            if wider.detail > fitted.detail:
                size = self._room(name, sums.tally, is_table).size
                if wider.state().stored_bytes() <= size:
                    return wider
        return fitted

    def fit_ledgers(self, timeline: Timeline) -> tuple[Timeline, int]:
        """Thin the tasks' fingerprints to their room, and return the bytes that they leave of it.

        Named tasks' fingerprints may take whatever the sums leave, the largest yielding first.
        """
        tasks, most = dict(timeline.tasks), self.ledger_bytes()
        room = sum(self._ledger_room(name, task) for name, task in tasks.items())

        def size(name: Label) -> int:
            return tasks[name].ledger.saved_bytes(len(tasks[name].sums.tally.labels))

        for name, task in tasks.items():
            classes = len(task.sums.tally.labels)
            tasks[name] = replace(task, ledger=task.ledger.thinned(most, classes))
        if not timeline.is_plain and sum(map(size, tasks)) > room:
            room = max(room, self._left_by_sums(timeline))
        while sum(map(size, tasks)) > room:
            name = max(tasks, key=lambda name: (size(name), str(name)))
            tasks[name] = replace(tasks[name], ledger=tasks[name].ledger.smaller())
        return Timeline(tasks), room - sum(map(size, tasks))

    def _shares(self, name: Label) -> tuple[float, float]:
        """Return the task's guaranteed and maximum shares of the budget.

        Rows with no task have all that the named tasks leave.
        """
        count = len(self.names)
        # The first of 1, 2, 3, 6, 12, 24 and so on that holds all the tasks.
        needed = max(count, 1) if count <= 3 else 3 << ((count - 1) // 3).bit_length()
        slots = self.keep or max(needed, USUAL_SLOTS)
        if name == UNNAMED:
            left = max(slots - count + 1, 1) if self.keep or slots == USUAL_SLOTS else 1
            return left / slots, left / slots
        may_borrow = not self.keep and UNNAMED not in self.names
        return 1 / slots, 1 / (needed if may_borrow else slots)

    def _may_be_alone_again(self, name: Label) -> bool:
        """Return whether these are the rows with no task, beside just one task."""
        return bool(name == UNNAMED and len(self.names) == 2)

    def _room(self, name: Label, tally: Tally, is_table: bool) -> Room:
        """Return the bytes that a task's shares leave for its sums."""
        if self.budget is None:
            return Room(rows=tally.rows, counts=tally.counts)
        others = self._label_bytes(name, tally, is_table), self._fingerprint_bytes(name, tally)
        guaranteed, most = (
            int(share * sums_bytes(self.budget, *(ceil(size / share) for size in others)))
            for share in self._shares(name)
        )
        return Room(most, None if name == UNNAMED else guaranteed, tally.rows, tally.counts)

    def _too_small(self, name: Label, tally: Tally, is_table: bool, needed: int) -> BudgetError:
        """Return the error for a task whose sums need this many bytes."""
        share = self._shares(name)[1]
        needed += share < 1  # a byte more, for the rounding of a share
        others = self._label_bytes(name, tally, is_table), self._fingerprint_bytes(name, tally)
        sums, labels, fingerprints = (ceil(size / share) for size in (needed, *others))
        left = partial(sums_bytes, labels=labels, fingerprints=fingerprints)
        kib = bisect_right(range(2**32), sums - 1, key=lambda kib: left(kib * 1024))
        each = f" in each of {self.keep or len(self.names):,} tasks" if share < 1 else ""
        return BudgetError(
            f"A budget of {format_size(self.budget or 0)} is too small for "
            f"{counted(len(tally.labels), 'class')} of these rows{each}. The least that would do "
            f"is {kib}KiB ({kib * 1024} bytes).{' Or keep fewer tasks.' if each else ''}",
            kib * 1024,
        )

    def _ledger_room(self, name: Label, task: Task) -> int:
        """Return the bytes that a task's guaranteed share sets aside for its fingerprints."""
        share = self._shares(name)[0]
        needed = self._fingerprint_bytes(name, task.sums.tally) / share
        return int(share * self.ledger_bytes(needed))

    def _left_by_sums(self, timeline: Timeline) -> int:
        """Return the bytes of the budget that nothing but the fingerprints uses."""
        if self.budget is None:
            return len(timeline.tasks) * self.ledger_bytes()
        left = self.budget - HEADER_BYTES - self.metadata_bytes
        for name, task in timeline.tasks.items():
            left -= task.sums.state().stored_bytes()
            left -= self._label_bytes(name, task.sums.tally, bool(table_of(task.sums)))
        return left

    def _label_bytes(self, name: Label, tally: Tally, is_table: bool) -> int:
        """Return the bytes of a task's labels and, beside other tasks, of its name and header."""
        size = to_json([*tally.labels, *self.retired.intersection(tally.labels)]).nbytes + 2
        size += packed_bytes(2 * len(tally.labels) + 2, MAX_ROWS) if self.is_adapted else 0
        if list(self.names) == [UNNAMED]:
            return size
        header = TABLE_HEADER_BYTES if is_table else TASK_HEADER_BYTES
        return size + to_json(str(name)).nbytes + header

    def _fingerprint_bytes(self, name: Label, tally: Tally) -> int:
        """Return the bytes that all of a task's fingerprints need.

        A row with several labels has a fingerprint for each. A named task sets aside room only for
        short ones, since its sums leave some for the rest.
        """
        entries = tally.rows + len(tally.counts) + 1
        entries += int(tally.counts.sum()) if self.multilabel else 0
        return entries * (LONG_BYTES if name == UNNAMED else SHORT_BYTES) if self.lists_rows else 0


def _metadata_bytes(budget: int) -> int:
    """Return the bytes set aside for metadata: 1/64 of the budget, and at least 2 KiB."""
    return max(2048, budget // 64)


def _ledger_bytes(budget: int, needed: float) -> int:
    """Return the bytes set aside for fingerprints: 1/32 of the budget, and more as they need it.

    From the default budget up it stops at 3/8. A smaller budget needs its bytes for accuracy, so
    it gives up less, in proportion.
    """
    most = 3 * budget * min(budget, DEFAULT_BUDGET) // (8 * DEFAULT_BUDGET)
    return max(budget // 32, int(min(needed, most)))


def sums_bytes(budget: int, labels: int, fingerprints: int) -> int:
    """Return what a budget leaves for sums, beside labels and fingerprints of these sizes."""
    set_aside = _ledger_bytes(budget, fingerprints) + _metadata_bytes(budget)
    return budget - HEADER_BYTES - labels - set_aside


def keeps_width_apart(sums: Sums) -> bool:
    """Return whether a wide task keeps its detail when it is solved beside a narrow one."""
    return isinstance(sums, ClassSums)


def is_cramped(sums: Sums) -> bool:
    """Return whether the sums have so many more rows than width that more room would help much."""
    if isinstance(sums, ClassSums):
        class_rows = sums.tally.rows / max(len(sums.classes), 1)
        return sums.width < min(class_rows / 2, sums.expansion.linear, LEADING)
    is_wide = isinstance(sums, wide.WideSums)
    return is_wide and sums.width < min(sums.tally.rows / 2, 2 * wide.AMPLE_WIDTH)


def is_much_narrower(now: Timeline, before: Timeline) -> bool:
    """Return whether a model has lost enough detail to spoil a calibration that it had before."""
    pairs = [(now.narrowest, before.narrowest)]
    if keeps_width_apart(now.narrowest):
        shared = now.tasks.keys() & before.tasks.keys()
        pairs = [(now.tasks[name].sums, before.tasks[name].sums) for name in shared]
    parts = (part for pair in pairs for part in zip(*map(parts_of, pair), strict=False))
    return any(_has_lost_much(*part) for part in parts)


def _has_lost_much(now: Sums, before: Sums) -> bool:
    """Return whether sums of one form are much narrower than they were."""
    if isinstance(now, ClassSums) and isinstance(before, ClassSums):
        # The first rows of the products hold most of a class's scatter.
        fewer_features = now.expansion.width < MUCH_NARROWER * before.expansion.width
        return fewer_features or now.width < min(before.width / 2, LEADING)
    # A table also has fewer terms once the rows that had them are forgotten.
    is_truncated = not isinstance(now, TermSums) or now.detail < before.detail
    return is_truncated and now.width < MUCH_NARROWER * before.width
