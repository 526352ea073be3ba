"""The operation that learns labelled rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, compress, groupby
from typing import Any

import numpy as np

from sumfit.data import Examples
from sumfit.data.columns import cell_kinds
from sumfit.data.labels import LabelCounter
from sumfit.display import counted
from sumfit.encoders.adapted import TRAINED
from sumfit.encoders.texts import Languages, cut_notes
from sumfit.errors import SumfitError, listed, quoted
from sumfit.linalg import Array, Matrix, stack_rows
from sumfit.model import Outcome, encoder_notes, tasks
from sumfit.model.answers import estimate
from sumfit.model.budget import is_cramped
from sumfit.model.ids import COPY_NOTE, Receipts, input_hashes
from sumfit.model.ledger import Ledger
from sumfit.model.metadata import notation_of
from sumfit.model.model import Model, expiry_notes
from sumfit.model.tasks import UNNAMED, Timeline, in_order, named_tasks
from sumfit.operations import monitoring
from sumfit.operations.starting import check_cells, leak_notes, settled_by, size_notes
from sumfit.sums import column_encoder_hash, table_of
from sumfit.sums.base import Label, Tally, Targets, positions

EMBED_ROWS = 8192
"""How many rows are embedded at a time."""
LEAST_FROZEN = 100
"""A column encoder that is frozen on fewer rows is coarse."""
LEAST_JUDGED = 128
"""With fewer rows, even good labels can look like chance."""


def learn(
    model: Model,
    batches: Iterable[Examples],
    *,
    as_typed: bool = False,
    force: bool = False,
    task: Any = None,
    coming: Counter[Label] | None = None,
) -> Outcome[Model]:
    """Learn labelled rows. A blank model takes its encoder and columns from the first.

    Rows with IDs get receipts. ``syncing`` sees to it that the model has none of those IDs yet.

    Args:
        as_typed: Accept labels that differ only in case or spacing.
        force: Learn a file even if the model already has most of its rows.
        task: The task of the rows that name none. By default the model's rules say.
        coming: The rows of each label in all the batches, if that is known and they are of that
            one task, so that a budget too small for them is refused at the start.
    """
    model.check_can_learn("learn rows")
    before, intake, notes, cut = model, None, list[str](), 0
    labels, default = LabelCounter(Counter(model.counts), as_typed), default_task(model, task)
    for file, group in groupby(filter(len, batches), lambda batch: batch.file):
        languages = Languages()
        for batch in group:
            if intake is None and not model.rows:
                model = settled_by(model, batch)
                notes += leak_notes(model, batch)
            elif intake is None and len(batch) >= max(model.rows / 4, LEAST_JUDGED):
                notes += size_notes(model, batch)
            model = model.with_columns(batch)
            intake = intake or Intake(model)
            batch.check_language(model.encoder, languages)
            notes += batch.notes
            names = named_tasks(batch, model.rules.period, [*intake.order, default], default)
            model.rules.check_order([*intake.order, *intake.expired], names, batch.where)
            batch = replace(labels.add(batch, model.multilabel), tasks=names)
            counts = {
                name: Counter(chain(*targets) if model.multilabel else targets)
                for name, _, targets in _by_task(names, batch.labels or [])
            }
            if coming is None or not intake.rows:
                intake.reserve(counts if coming is None else {default: coming})
            notation = notation_of(batch.columns)
            columns = model.metadata.columns.with_notation(notation, counts, before.rows > 0)
            model = model.with_metadata(columns=columns)
            for piece in batch.pieces(EMBED_ROWS):
                x = model.embed(piece)
                if model.takes_cells:
                    check_cells(model, piece, x)
                intake.add(x, piece)
                cut += piece.count_cut(model.encoder, model.device)
        if intake:
            earlier, new = intake.end_file()
            if file and not force:
                check_not_learned(earlier, new, file)
    if intake is None:
        raise SumfitError("X has no rows. Give at least one labelled row.")
    timeline = intake.finish()
    if passed := {name: rows for name, rows in intake.expired.items() if rows}:
        notes.append(too_old_note(f"{counted(sum(passed.values()), 'row')} of {listed(passed)}"))
        unfilled = replace(model, timeline=timeline).empty_columns()  # they settle no column's kind
        model = model.with_metadata(columns=model.metadata.columns.without_kinds(unfilled))
    if intake.test_rows:
        cards = monitoring.scorecards_after(intake.model, timeline, intake.test_rows)
        model = model.with_metadata(scorecards=cards)
    outcome = model.commit(
        learned_facts(before, timeline, intake.rows, cut),
        [*labels.notes, *notes, *expiry_notes([n for n in intake.expired if n in before.tasks])],
        timeline=timeline,
        retired=before.retired - intake.labels,
    )
    return outcome if model.is_shard else with_remarks(before, outcome)


def too_old_note(rows: str) -> str:
    """Return the note that these rows were not learned, since their tasks have expired."""
    return f"Passed over {rows}, as older than the tasks that are kept. To learn those, raise keep."


def default_task(model: Model, task: Any) -> Label:
    """Return the task of a call's rows that name none. With periods, the clock is the default."""
    if task is None and model.rules.period:
        task = datetime.now(UTC)
    return tasks.name_of_task(task, model.rules.period, model.tasks)


class Intake:
    """The rows of one call on their way into a model's tasks, gathered to be summed in bulk."""

    def __init__(self, model: Model) -> None:
        self.model, self.tasks = model, dict(model.learned.tasks)
        self.order = list(model.tasks)
        self._ledger_bytes = model.budget_plan(self.order).ledger_bytes()
        self.expired: dict[Label, int] = {}
        """By task, the rows of this call that were passed over."""

        self.rows = Counter[Label]()
        """By task, the rows of this call that were taken."""

        self.test_rows = defaultdict[Label, monitoring.TestRows](monitoring.TestRows)
        self._named, self._new_labels = dict[Label, None](), defaultdict[Label, set[Label]](set)
        self._expected: dict[Label, Counter[Label]] = {}
        self._waiting = defaultdict[Label, list[tuple[Matrix, list[Label]]]](list)
        self._waiting_rows, self._new_prints = 0, dict[Label, Ledger]()
        self._new_receipts = defaultdict[Label, list[Receipts]](list)

    def reserve(self, counts: dict[Label, Counter[Label]]) -> None:
        """Make room for more rows, by task and label, or raise if the budget is too small."""
        if counts.keys() - self._named.keys():
            self._named |= dict.fromkeys(counts)
            self._put_in_order()
        plan = self.model.budget_plan(self.order)
        for name in filter(counts.__contains__, self.order):
            task = self.tasks.get(name) or self.model.new_task(name, self.order)
            earlier = self._expected.get(name) or Counter(task.sums.tally.by_label())
            self._expected[name] = earlier + counts[name]
            self._new_labels[name].update(counts[name])
            tally = Tally.of_counts(self._expected[name])
            if self.model.multilabel:  # the counts tell only how few rows there can be
                tally = replace(tally, rows=int(tally.counts.max(initial=0)))
            self.tasks[name] = replace(task, sums=plan.reserve(name, task.sums, tally))

    def add(self, x: Matrix, batch: Examples) -> None:
        """Take a batch that there is room for, with its embedded rows. Each row has its task."""
        if self._waiting_rows >= self.model.sums.batch_rows:
            self._sum_waiting()
        prepared, prints = self.model.sums.prepare(x)
        exposure, labels, receipts = self.model.exposure(x), batch.labels or [], None
        if batch.ids is not None:
            keys, code = self.model.keys_of(batch), self.model.sums.row_code
            contents = input_hashes(batch, keys, self.model.columns)
            receipts = np.column_stack([keys, contents, prints, exposure, code.encode(prepared)])
        for name, rows, targets in _by_task(batch.tasks or [], labels):
            if name in self.expired:
                self.expired[name] += len(targets)
                continue
            self._waiting[name].append((prepared[rows], targets))
            self._waiting_rows += len(targets)
            self.rows[name] += len(targets)
            ledger = self._new_prints.get(name, Ledger())
            ledger = ledger.plus(Ledger.of(prints[rows], Targets.of(targets), exposure[rows]))
            self._new_prints[name] = self._thinned(name, ledger)
            if receipts is not None:
                self._new_receipts[name].append(Receipts.of(receipts[rows], targets))
            is_new = exposure[rows] != TRAINED  # only such a row is an honest test
            if name != UNNAMED and not self.model.is_shard and is_new.any():
                fresh = np.arange(len(labels))[rows][is_new]
                self.test_rows[name].offer(x, fresh, [*compress(targets, is_new)], len(self.rows))

    def end_file(self) -> tuple[Ledger, Ledger]:
        """Record the fingerprints since the last file. Return those from before it, and its own."""
        earlier = Ledger.pooled([task.ledger for task in self.tasks.values()])
        new = Ledger.pooled([*self._new_prints.values()])
        for name, prints in self._new_prints.items():
            ledger = self._thinned(name, self.tasks[name].ledger.plus(prints))
            self.tasks[name] = replace(self.tasks[name], ledger=ledger)
        self._new_prints = {}
        return earlier, new

    def finish(self) -> Timeline:
        """Sum the rows that still wait, and return the tasks."""
        self._sum_waiting(truncates=False)
        for name, parts in self._new_receipts.items():
            parts.append(self.tasks[name].receipts)
            receipts = Receipts.pooled(parts.pop() for _ in range(len(parts)))
            self.tasks[name] = replace(self.tasks[name], receipts=receipts)
        return Timeline({name: self.tasks[name] for name in self.order})

    @property
    def labels(self) -> set[Label]:
        """The labels of the rows that were taken."""
        return {label for name in self.rows for label in self._new_labels[name]}

    def _thinned(self, name: Label, ledger: Ledger) -> Ledger:
        """Thin a task's fingerprints to the most that the budget could keep, to bound memory."""
        return ledger.thinned(self._ledger_bytes, len(self._expected[name]))

    def _put_in_order(self) -> None:
        """Place the tasks that were named among the model's, and drop those that then expire."""
        tasks.check_task_count(len(self._named))
        order = in_order(self.model.tasks, self._named)
        self.order = list(self.model.unexpired(order))
        self.model.check_keeps_tasks(self.order)
        self._ledger_bytes = self.model.budget_plan(self.order).ledger_bytes()
        for name in order[: len(order) - len(self.order)]:
            self.expired[name] = self.expired.get(name, 0) + self.rows.pop(name, 0)
            gathered = self._waiting, self._new_prints, self._new_receipts, self.test_rows
            for by_task in (self.tasks, *gathered):
                by_task.pop(name, None)

    def _sum_waiting(self, truncates: bool = True) -> None:
        """Add the waiting rows to their tasks' sums."""
        plan = self.model.budget_plan(self.order)
        while self._waiting:
            name, parts = self._waiting.popitem()
            task = self.tasks[name]
            rows = stack_rows([rows for rows, _ in parts])
            targets = Targets.of([*chain.from_iterable(labels for _, labels in parts)])
            del parts
            sums = task.sums.update(rows, targets, 1, self.model.kernel_device)
            self.tasks[name] = replace(task, sums=plan.fit(name, sums) if truncates else sums)
        self._waiting_rows = 0


def _by_task(
    names: Sequence[Label], labels: list[Label]
) -> Iterator[tuple[Label, slice | Array, list[Label]]]:
    """Yield each task in the order of its first row, with its rows' positions and labels."""
    distinct = list(dict.fromkeys(names))
    if len(distinct) == 1:
        yield distinct[0], slice(None), labels
        return
    numbers = positions(names, distinct)
    groups = np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))[:-1])
    for name, rows in zip(distinct, groups, strict=True):
        yield name, rows, [labels[row] for row in rows.tolist()]


def check_not_learned(ledger: Ledger, new: Ledger, file: str) -> None:
    """Raise if most of a file's ``new`` rows are in the ledger, as when an export has grown."""
    is_whole = ledger.repeated_share(new) == 1
    if is_whole or ledger.has_most_of(new):
        share = "every row" if is_whole else f"{ledger.shared_inputs(new):.0%} of the inputs"
        raise SumfitError(
            f"The model has already learned {share} of {file}, so they would count twice. To "
            "replace the rows that have changed, name their IDs with --id COL. To learn only the "
            "rows that are new, pass --only-new. To count them again, pass --force (force=True)."
        )


def learned_facts(
    before: Model, after: Timeline, rows: Mapping[Label, int], cut: int
) -> dict[str, Any]:
    """Return, for JSON, what a call learned. ``rows`` are its rows by task."""
    new = sorted(set(after.tally.labels) - set(before.labels))
    total = sum(rows.values())
    return {"learned": total, "tasks_learned": dict(rows), "new_classes": new, "cut": cut}


def with_remarks(before: Model, outcome: Outcome[Model]) -> Outcome[Model]:
    """Add the notes that a user should have after learning, such as of labels like chance."""
    notes, rows = [*encoder_notes(before, outcome.model), *outcome.notes], outcome.model.rows
    notes += cut_notes(outcome.facts["cut"])
    if outcome.model.receipts.rows and not before.receipts.rows:
        notes.append(COPY_NOTE)
    if before.blank and column_encoder_hash(outcome.model.sums) and rows < LEAST_FROZEN:
        notes.append(
            f"Wide memory has fixed where it cuts each column from only {rows} rows. It learns "
            f"finer boundaries if its first batch has {LEAST_FROZEN} or more, like those to come."
        )
    if names := _blurred_columns(outcome.model) - _blurred_columns(before):
        is_wide = column_encoder_hash(outcome.model.sums)
        remedy = "the default memory" if is_wide else "a larger budget, or fewer tasks,"
        notes.append(
            f"The model cannot tell all the categories of {listed(sorted(names))} apart, so some "
            f"now count as one. A new one with {remedy} would."
        )
    notes += _task_notes(before, outcome.model, outcome.facts["tasks_learned"])
    # Judging the labels takes a solve, so it is done only when the rows have doubled.
    doubled = rows >= LEAST_JUDGED and rows.bit_length() > before.rows.bit_length()
    is_in_doubt = doubled and not monitoring.beats_chance(outcome.model)
    if is_in_doubt and estimate(outcome.model).like_chance:
        notes.append(
            "The labels look no better than chance to this model. Check that these are the right "
            "columns, and that each label is in the row of its input. If the classes differ only "
            "in how columns combine, try wide memory."
        )
    return replace(outcome, notes=notes)


def _blurred_columns(model: Model) -> set[str]:
    """Return the names of the columns some of whose categories count as one."""
    if model.blank or not model.takes_cells:
        return set()
    tables = filter(None, map(table_of, model.learned.sums))
    places = {place for table in tables for place in table.blurred_columns()}
    return {name for place, name in enumerate(cell_kinds(model.columns)) if place in places}


def _task_notes(before: Model, model: Model, rows: Mapping[Label, int]) -> Iterator[str]:
    """Yield notes on where the rows learned, counted by task, have been placed."""
    if UNNAMED in rows and list(model.tasks)[-1] != UNNAMED and (model.rules.keep or model.weights):
        yield (
            "These rows have no task, so they join earlier such rows, and fade or expire with "
            "them. Give each call a task."
        )
    if model.learned.is_plain and model.rules.order_matters and before.blank:
        yield "These rows have no task, so nothing will fade or expire. Give a task or a period."
    names = list(model.tasks)
    is_new = before.tasks and names[-1] not in before.tasks
    matters = is_new and model.rules.order_matters
    if matters and in_order(names[:-1], names[-1:], by_number=True) != names:
        yield (
            f"The task {quoted(names[-1])} counts as the latest, since it came last. To place "
            "tasks by their names, name them by date, as in 2026-03."
        )
    if before.settings.budget and not before.tasks.keys() - {UNNAMED}:
        for name in rows.keys() - {UNNAMED}:
            if is_cramped(model.learned.tasks[name].sums):
                yield (
                    f"Each task has its own share of the budget, which keeps little of "
                    f"{quoted(name)}. With few tasks, a larger budget is more accurate."
                )
                return
