"""Rows on their way into a model's tasks, during one call."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress

import numpy as np

from sumfit.core.arrays import Array, Matrix, stack_rows
from sumfit.core.ledger import TRAINED, UNNAMED, Ledger
from sumfit.core.tally import Label, Targets, positions
from sumfit.core.timeline import Timeline, in_order
from sumfit.model.model import Model
from sumfit.model.monitoring import HELD_ROWS, TESTED_ROWS, TestRows
from sumfit.model.task_names import check_task_count


class Intake:
    """Gathers rows until there are enough to sum quickly. The model must have been started."""

    def __init__(self, model: Model) -> None:
        self.model, self.tasks = model, dict(model.learned.tasks)
        self.order = list(model.tasks)
        self.expired: dict[Label, int] = {}
        """By task, the rows of this call that were passed over."""

        self.rows = Counter[Label]()
        """By task, those that were taken."""

        self.test_rows = defaultdict[Label, TestRows](TestRows)
        self._named, self._new_labels = dict[Label, None](), defaultdict[Label, set[Label]](set)
        self._expected: dict[Label, Counter[Label]] = {}
        self._waiting = defaultdict[Label, list[tuple[Matrix, list[Label]]]](list)
        self._waiting_rows, self._new_prints = 0, dict[Label, Ledger]()

    def expect(self, counts: dict[Label, Counter[Label]]) -> None:
        """Make room for more rows, given by task and label. A budget too small is refused here."""
        if counts.keys() - self._named.keys():
            self._named |= dict.fromkeys(counts)
            self._put_in_order()
        shares = self.model.allotment(self.order)
        for name in filter(counts.__contains__, self.order):
            task = self.tasks.get(name) or self.model.new_task(name, self.order)
            tally = task.summary.tally
            earlier = Counter(dict(zip(tally.labels, tally.counts.tolist(), strict=True)))
            expected = self._expected[name] = self._expected.get(name, earlier) + counts[name]
            self._new_labels[name].update(counts[name])
            sizes = np.array(list(expected.values()), np.int64)
            least = int(sizes.max(initial=0)) if self.model.multilabel else expected.total()
            summary = shares.reserved(name, task.summary, list(expected), sizes, least)
            self.tasks[name] = replace(task, summary=summary)

    def add(self, x: Matrix, labels: list[Label], names: list[Label]) -> None:
        """Embedded rows that were expected, with the label and the task of each."""
        if self._waiting_rows >= self.model.summary.batch_rows:
            self._sum_waiting()
        prepared, prints = self.model.summary.prepare(x)
        most, exposure = self.model.allotment(self.order).ledger_share(), self.model.exposure(x)
        for name, rows, own in _by_task(names, labels):
            if name in self.expired:
                self.expired[name] += len(own)
                continue
            self._waiting[name].append((prepared[rows], own))
            self._waiting_rows += len(own)
            self.rows[name] += len(own)
            ledger = self._new_prints.get(name, Ledger())
            ledger = ledger.plus(Ledger.of(prints[rows], Targets.of(own), exposure[rows]))
            self._new_prints[name] = ledger.thinned(most, len(self._expected[name]))
            is_new = exposure[rows] != TRAINED  # only such a row is an honest test
            if name != UNNAMED and not self.model.is_shard and is_new.any():
                held = min(TESTED_ROWS, HELD_ROWS // len(self.rows))
                fresh = np.arange(len(labels))[rows][is_new]
                self.test_rows[name].offer(x, fresh, [*compress(own, is_new)], held)

    def end_file(self) -> tuple[Ledger, Ledger]:
        """The fingerprints that the model had before the rows since the last call, and theirs."""
        earlier = Ledger.pooled([task.ledger for task in self.tasks.values()])
        own, most = Ledger.pooled([*self._new_prints.values()]), self.model.allotment(self.order)
        for name, prints in self._new_prints.items():
            ledger = self.tasks[name].ledger.plus(prints)
            ledger = ledger.thinned(most.ledger_share(), len(self._expected[name]))
            self.tasks[name] = replace(self.tasks[name], ledger=ledger)
        self._new_prints = {}
        return earlier, own

    def finish(self) -> Timeline:
        self._sum_waiting(narrows=False)
        return Timeline({name: self.tasks[name] for name in self.order})

    @property
    def labels(self) -> set[Label]:
        """Those of the rows that were taken."""
        return {label for name in self.rows for label in self._new_labels[name]}

    def _put_in_order(self) -> None:
        check_task_count(len(self._named))
        order = in_order(self.model.tasks, self._named)
        self.order = list(self.model.unexpired(order))
        self.model.check_keeps_tasks(self.order)
        for name in order[: len(order) - len(self.order)]:
            self.expired[name] = self.expired.get(name, 0) + self.rows.pop(name, 0)
            for by_task in (self.tasks, self._waiting, self._new_prints, self.test_rows):
                by_task.pop(name, None)

    def _sum_waiting(self, narrows: bool = True) -> None:
        shares = self.model.allotment(self.order)
        while self._waiting:
            name, parts = self._waiting.popitem()
            task = self.tasks[name]
            rows = stack_rows([rows for rows, _ in parts])
            targets = Targets.of([*chain.from_iterable(labels for _, labels in parts)])
            del parts
            summary = task.summary.update(rows, targets, 1, self.model.kernel)
            self.tasks[name] = replace(
                task, summary=shares.fitted(name, summary) if narrows else summary
            )
        self._waiting_rows = 0


def counts_by_task(
    names: list[Label], labels: list[Label], multilabel: bool
) -> dict[Label, Counter[Label]]:
    """The tasks come in the order of their first rows."""
    groups = _by_task(names, labels)
    return {name: Counter(chain(*own) if multilabel else own) for name, _, own in groups}


def _by_task(
    names: Sequence[Label], labels: list[Label]
) -> Iterator[tuple[Label, slice | Array, list[Label]]]:
    """Each task, with the positions and the labels of its rows."""
    distinct = list(dict.fromkeys(names))
    if len(distinct) == 1:
        yield distinct[0], slice(None), labels
        return
    numbers = positions(names, distinct)
    groups = np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))[:-1])
    for name, rows in zip(distinct, groups, strict=True):
        yield name, rows, [labels[row] for row in rows.tolist()]
