"""A classifier's tasks: their names, their order, their weights, and the rules for expiry.

Each task has sums and fingerprints of its own, so it can be weighed or dropped. When solving,

    a row's weight = its task's preference * 2^(-later tasks / half-life)

The preference is the task's chosen share over its share of the rows. Arrays are by task, oldest
first, and counts have the shape (tasks, classes).
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import MAXYEAR, UTC, date, datetime
from functools import cached_property
from itertools import groupby, pairwise
from math import inf
from numbers import Real
from typing import Any, NamedTuple, Self
from zlib import crc32

import numpy as np

from sumfit.data import Examples
from sumfit.data.columns import UNIX_TIME, unix_seconds
from sumfit.data.labels import as_label, as_rows
from sumfit.encoders.kinds import Where
from sumfit.errors import SumfitError, listed, non_negative, quoted, whole_number
from sumfit.limits import MAX_DAYS_AHEAD, MAX_TASKS
from sumfit.linalg import Array
from sumfit.model.ids import KEY, Receipts, ReceiptTotals
from sumfit.model.ledger import SHORT, Ledger
from sumfit.sums.base import Label, Sums, Tally, sum_by_label
from sumfit.sums.scatter import to_effective_rows
from sumfit.sums.table import LEAST_WEIGHT

UNNAMED = "(unnamed)"
"""The task of rows that are given none."""
PERIODS: dict[str, Callable[[date], str]] = {
    "day": lambda moment: moment.isoformat()[:10],
    "week": lambda moment: "{:04}-W{:02}".format(*moment.isocalendar()[:2]),
    "month": lambda moment: moment.isoformat()[:7],
}
"""How the task of a moment is written. Weeks are those of ISO 8601, from Monday."""
_DATE_LIKE = r"\d{1,4}([-/.])\d\d?\1\d{1,4}(?!\d)"
RULED_OUT = -1e4
"""Added to the logit of a class that only tasks of no preference have."""


@dataclass(frozen=True)
class TaskRules:
    """How a classifier's tasks begin, fade and end. Unlike its settings, these may change."""

    keep: int | None = None
    """How many of the latest tasks are held."""
    half_life: float | None = None
    """After this many later tasks, a task's rows weigh half."""
    period: str | None = None
    """What times are cut into. Rows with no task then get that of the clock."""

    @classmethod
    def of(cls, keep: Any = None, half_life: Any = None, period: Any = None) -> Self:
        """Check what a user gave."""
        is_number = isinstance(half_life, Real) and not isinstance(half_life, bool)
        if half_life is not None and not (is_number and 1e-6 <= half_life < inf):
            raise SumfitError(
                f"The half-life is {quoted(half_life)}. Give a positive number of tasks."
            )
        if period not in (None, *PERIODS):
            raise SumfitError(f"The period is {quoted(period)}. Give one of {listed(PERIODS)}.")
        return cls(
            None if keep is None else whole_number("number of tasks to keep", keep, 1, MAX_TASKS),
            None if half_life is None else float(half_life),
            period,
        )

    def record(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def order_matters(self) -> bool:
        """Whether earlier tasks fade or expire."""
        return bool(self.keep or self.half_life)

    def check_order(self, known: Collection[Label], by_row: Sequence[Label], where: Where) -> None:
        """Raise if these rows' new tasks would make the wrong ones expire or fade."""
        if not self.order_matters:
            return
        if not (new := set(by_row).difference(known, [None, UNNAMED])):
            return
        self.check_none_far_ahead(
            [*known, *new], lambda name: f" at {where(by_row.index(name))}" if name in new else ""
        )
        runs = [name for name, _ in groupby(filter(new.__contains__, by_row))]
        some_lose = self.half_life or len(known) + len(new) > (self.keep or 0)
        are_mixed = len(runs) > len(new)
        if some_lose and are_mixed and len({_NameOrder.of(name).series for name in new}) > 1:
            raise SumfitError(
                f"Cannot tell which of the tasks {listed(dict.fromkeys(runs), 4)} is the latest, "
                f"since their rows are mixed from {where(by_row.index(runs[1]))} on. Name them by "
                "date, as in 2026-03, or sort the rows from the oldest task to the latest."
            )

    def check_none_far_ahead(
        self, names: Iterable[Label], place: Callable[[Label], str] = lambda name: ""
    ) -> None:
        """Raise if a task lies so far past today and all before it that it must be mistyped."""
        if not self.order_matters:
            return
        spans = {name: span for name in names if (span := _span_of(name))}
        today = datetime.now(UTC).date()
        for before, name in pairwise(sorted(spans, key=lambda name: (spans[name], str(name)))):
            if (spans[name].first - max(spans[before].last, today)).days > MAX_DAYS_AHEAD:
                raise SumfitError(
                    f"The task {quoted(name)}{place(name)} is over half a year past both today and "
                    "the task before it. It would stay the latest, and make real ones expire or "
                    "fade. Correct its rows. If a model has it, remove it, before setting any keep "
                    "or half-life. If it is meant, use neither."
                )


@dataclass(frozen=True, eq=False)
class Task:
    """The sums of one task's rows, their fingerprints, and the receipts of those with IDs."""

    sums: Sums
    ledger: Ledger = field(default_factory=Ledger)
    receipts: Receipts = field(default_factory=Receipts)

    @property
    def rows(self) -> int:
        return self.sums.tally.rows

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        return type(self)(
            self.sums.relabel(names), self.ledger.relabel(names), self.receipts.relabel(names)
        )


@dataclass(frozen=True, eq=False)
class Timeline:
    """A model's tasks, oldest first. With no rows, it has one empty task of no name."""

    tasks: Mapping[Label, Task]

    @classmethod
    def of(cls, sums: Sums) -> Self:
        """Return the timeline whose only task is these sums, with no name."""
        return cls({UNNAMED: Task(sums)})

    @property
    def is_plain(self) -> bool:
        """Whether no task has a name."""
        return list(self.tasks) == [UNNAMED]

    @property
    def sums(self) -> tuple[Sums, ...]:
        return tuple(task.sums for task in self.tasks.values())

    @property
    def narrowest(self) -> Sums:
        """The sums with the least detail."""
        return min(self.sums, key=lambda sums: sums.detail)

    @property
    def rows(self) -> dict[Label, int]:
        """The number of rows in each task that has any, oldest first."""
        return {name: task.rows for name, task in self.tasks.items() if task.rows}

    @cached_property
    def tally(self) -> Tally:
        """The counts of all the tasks together."""
        if len(self.tasks) == 1:
            return self.sums[0].tally
        counts = Counter[Label]()
        for sums in self.sums:
            counts.update(sums.tally.by_label())
        pooled = Tally.of_counts(dict(sorted(counts.items())))
        return replace(pooled, rows=sum(self.rows.values()))

    @cached_property
    def ledger(self) -> Ledger:
        """The fingerprints of all the tasks together."""
        return Ledger.pooled([task.ledger for task in self.tasks.values()])

    @cached_property
    def receipts(self) -> ReceiptTotals:
        groups = [group for task in self.tasks.values() for group in task.receipts.groups.values()]
        return ReceiptTotals(sum(map(len, groups)), sum(group.nbytes for group in groups))

    @property
    def keys(self) -> Array:
        """The key of every row that has an ID."""
        return np.concatenate([task.receipts.column(KEY) for task in self.tasks.values()])

    def counts_by_task(self) -> Array:
        """Return the counts, with a row for each task and a column for each label."""
        tallies = (sums.tally for sums in self.sums)
        return np.array([sum_by_label(t.counts, t.labels, self.tally.labels) for t in tallies])

    def checksum(self, label: Label) -> tuple[int, int]:
        """Return a label's count, and a hash of which of its rows are in which task."""
        parts = sorted(
            (str(name), count, int((task.ledger.prints.get(label, np.zeros(0, int)) % SHORT).sum()))
            for name, task in self.tasks.items()
            if (count := task.sums.tally.by_label().get(label))
        )
        return sum(count for _, count, _ in parts), crc32(ascii(parts).encode())

    def receipts_of(self, keys: Array) -> Receipts:
        """Return the receipts that have these keys, from all tasks."""
        return Receipts.pooled(task.receipts.split(KEY, keys)[0] for task in self.tasks.values())

    def ledger_without_ids(self) -> Ledger:
        """Return the ledger of just the rows that have no ID."""
        return Ledger.pooled([t.ledger.minus(t.receipts.ledger()) for t in self.tasks.values()])

    def each(self, change: Callable[[Task], Task]) -> Self:
        """Apply a change to every task."""
        return type(self)({name: change(task) for name, task in self.tasks.items()})

    def with_tasks(self, tasks: Mapping[Label, Task], by_number: bool = False) -> Self:
        """Put these in place of any tasks that have their names. New ones go ``in_order``."""
        known = {**self.tasks, **tasks}
        if len(known) == len(self.tasks):
            return type(self)(known)
        return type(self)({name: known[name] for name in in_order(self.rows, tasks, by_number)})


def in_order(
    known: Iterable[Label], coming: Iterable[Label], by_number: bool = False
) -> list[Label]:
    """Return all the names, oldest first. A new one is the latest, unless its date says otherwise.

    Those that are ``coming`` together also go by their numbers. Only ``by_number`` do those place
    them among the known ones, since numbers may start again, or be no more than IDs.
    """
    names = list(known)
    places = {name: _NameOrder.of(name) for name in names}
    settled = set() if by_number else set(names)
    for name in coming:
        if name in places:
            continue
        place = places[name] = _NameOrder.of(name)
        peers = [n for n, other in enumerate(names) if places[other].series == place.series]
        peers = [n for n in peers if place.is_dated or names[n] not in settled]
        later = [n for n in peers if places[names[n]].numbers > place.numbers]
        if not later:
            names.append(name)
        elif place.is_dated:
            names.insert(max((n + 1 for n in peers if n < later[0]), default=0), name)
        else:
            names.insert(later[0], name)
    return names


class _NameOrder(NamedTuple):
    """What a name shares with the others of its series, and the numbers that order those."""

    series: str
    numbers: list[int]
    is_dated: bool

    @classmethod
    def of(cls, name: Label) -> Self:
        """Read it from a name. Several numbers count only if the first is a year."""
        if start := _first_day(name):  # days, weeks and months are one series
            return cls("", [start.toordinal()], True)
        text = str(name)
        numbers = re.findall("[0-9]+", text)
        is_dated = bool(numbers and re.fullmatch(r"(19|20)\d\d(\d\d){0,2}", numbers[0]))
        if len(numbers) > 1 and not is_dated:
            return cls(text, [], False)
        return cls(re.sub("[0-9]+", "0", text), list(map(int, numbers)), is_dated)


class _Span(NamedTuple):
    """The first and the last day on which a task may begin, going by its name."""

    first: date
    last: date


def _span_of(name: Label) -> _Span | None:
    """Return when a task may begin, or None if its name has no date or year."""
    if start := _first_day(name):
        return _Span(start, start)
    if not (order := _NameOrder.of(name)).is_dated:
        return None
    year = int(str(order.numbers[0])[:4])
    return _Span(date(year, 1, 1), date(year, 12, 31))


def _first_day(name: Label) -> date | None:
    """Return the first day of the day, week or month that a name stands for, if it is one."""
    text = str(name)
    if re.fullmatch(r"\d{4}-(W?\d\d|\d\d-\d\d)", text):
        with suppress(ValueError):
            return date.fromisoformat(f"{text}-01" if len(text) == 7 else text)
    for form in ("%b %Y", "%B %Y") if re.fullmatch(r"[A-Za-z]{3,9} \d{4}", text) else ():
        with suppress(ValueError):
            return datetime.strptime(text, form).date()
    return None


def task_name(name: Any, where: str = "") -> Label:
    """Return a value as a task's name, or raise. None is the task of no name."""
    try:
        return UNNAMED if name is None else as_label(name, "")
    except SumfitError:
        raise SumfitError(
            f"The task{where and f' at {where}'} is named {quoted(name)}. Give one short text or "
            "integer."
        ) from None


def spelled_as_known(name: Label, known: Iterable[Label]) -> Label:
    """Return the name as a model spells it, if it has it: the tasks 1 and "1" are the same."""
    return next((spelled for spelled in known if str(spelled) == str(name)), name)


def known_task(name: Any, known: Collection[Label]) -> Label:
    """Return the name as the model spells it, or raise if it has no such task."""
    name = spelled_as_known(task_name(name), known)
    if name not in known:
        raise SumfitError(
            f"There is no task {quoted(name)}. The tasks are {listed(known) or 'none'}."
        )
    return name


def checked_preferences(given: Any, known: Collection[Label]) -> dict[Label, float]:
    """Check a user's weights by task, and return one for every task. Those left out get zero."""
    if not isinstance(given, Mapping):
        raise SumfitError("Give the preferences as a dict from tasks to numbers.")
    chosen = dict.fromkeys(known, 0.0)
    for name, value in given.items():
        chosen[known_task(name, known)] = non_negative(f"preference for {quoted(name)}", value)
    if not any(chosen.values()):
        raise SumfitError("Every preference is zero. Give at least one task a positive one.")
    return chosen


def check_task_count(count: int) -> None:
    """Raise if this many tasks are past the limit."""
    if count > MAX_TASKS:
        raise SumfitError(
            f"That makes over {MAX_TASKS:,} tasks. Check that the tasks are not an ID or a "
            "measurement, and name fewer."
        )


def sole_task(task: Any) -> Any:
    """Return a caller's ``task`` if it is one name for all the rows, and otherwise None."""
    return task if isinstance(task, str | bytes) or not np.iterable(task) else None


def tasks_of(task: Any, rows: int) -> list[Any] | None:
    """Return a caller's ``task`` as a list with an entry for each row, or None for none."""
    if task is None:
        return None
    is_one = sole_task(task) is not None
    values = [task] if is_one else as_rows(task, "task")
    tasks = list(values) if isinstance(values, list | tuple) else []
    if not tasks or isinstance(tasks[0], np.datetime64):
        array = np.asarray(values).ravel()
        tasks = (array.astype("datetime64[D]") if array.dtype.kind == "M" else array).tolist()
        if array.dtype.kind == "M" and not all(is_date := [type(day) is date for day in tasks]):
            where = f"The time at row {is_date.index(False)}"
            raise SumfitError(f"{where} is missing, or not in the years 1 to 9999. Correct it.")
    if not is_one and len(tasks) != rows:
        raise SumfitError(
            f"There are {rows:,} inputs but {len(tasks):,} tasks. Give one for all, or one each."
        )
    return tasks * rows if is_one else tasks


def name_of_task(task: Any, period: str | None, known: Iterable[Label]) -> Label:
    """Return the name of the task that one name or time stands for."""
    return spelled_as_known(_name_for((tasks_of(task, 1) or [None])[0], period, ""), known)


def named_tasks(
    examples: Examples, period: str | None, known: Iterable[Label], default: Label
) -> list[Label]:
    """Return each row's task. A time stands for its period, and no task for the ``default``."""
    if examples.tasks is None:
        return [default] * len(examples)
    spelled = {str(name): name for name in known}
    try:
        firsts = dict(zip(examples.tasks[::-1], range(len(examples) - 1, -1, -1), strict=True))
    except TypeError:
        raise SumfitError("A row has a list as its task. Give it one name or time.") from None
    names, count = {None: default}, len(spelled)
    for value, row in sorted(firsts.items(), key=lambda item: item[1]):
        if value is not None:
            name = _name_for(value, period, examples.where(row))
            names[value] = spelled.setdefault(str(name), name)
            check_task_count(len(spelled) - count)
    return list(map(names.__getitem__, examples.tasks))


def _name_for(value: Any, period: str | None, where: str) -> Label:
    """Return the name of the task that a value stands for. A time stands for its period."""
    subject = f"The task{where and f' at {where}'}"
    try:
        moment = _as_moment(value, period)
    except ValueError:
        raise SumfitError(
            f"{subject} is {quoted(value)}, which looks like a date but is not in ISO 8601. Write "
            "it as 2026-03-31."
        ) from None
    except OverflowError:
        raise SumfitError(
            f"{subject} is {quoted(value)}, which in UTC is not in the years 1 to 9999. Correct it."
        ) from None
    if not isinstance(moment, date):
        return task_name(moment, where)
    if moment != moment:
        raise SumfitError(f"The time at {where} is missing. Fill it in.")
    if not period:
        raise SumfitError(
            f"{subject} is a time. Say what to cut times into, with period= (--period): "
            f"{listed(PERIODS)}."
        )
    return PERIODS[period](moment)


def _as_moment(value: Any, period: str | None) -> Any:
    """Return a value as a time in UTC, if it is one. Text is only if there is a period."""
    if hasattr(value, "to_timestamp"):  # a period of pandas
        value = value.to_timestamp() if period else str(value)
    if period and UNIX_TIME.fullmatch(str(value)):
        value = datetime.fromtimestamp(float(unix_seconds(float(value))), UTC)
    elif period and isinstance(value, str) and re.match(_DATE_LIKE, value):
        value = datetime.fromisoformat(value.removesuffix(" UTC"))
    if isinstance(value, datetime) and (value.year > MAXYEAR or value.year < 1):
        raise OverflowError  # pandas has later times, which Python's dates cannot name
    return value.astimezone(UTC) if isinstance(value, datetime) and value.tzinfo else value


def shares_of(masses: Mapping[Label, float], chosen: Mapping[Label, float]) -> dict[Label, float]:
    """Return each task's share. One with none chosen gets its share of the rows.

    The chosen tasks split the rest in proportion.
    """
    total = sum(masses.values())
    shares = {name: mass / total for name, mass in masses.items()}
    chosen = {name: value for name, value in chosen.items() if name in shares}
    if not any(chosen.values()):
        return shares
    scale = sum(shares[name] for name in chosen) / sum(chosen.values())
    return shares | {name: value * scale for name, value in chosen.items()}


class Weights(NamedTuple):
    """The rows, the preference and the freshness of each task."""

    rows: Array
    preference: Array
    freshness: Array

    @classmethod
    def of(
        cls, rows: Mapping[Label, int], chosen: Mapping[Label, float], half_life: float | None
    ) -> Self:
        sizes, preference = np.array([*rows.values()], float), np.ones(len(rows))
        if chosen:
            given = shares_of(rows, chosen)
            shares = [0 if chosen.get(name) == 0 else share for name, share in given.items()]
            preference = np.array(shares) * sizes.sum() / sum(shares) / sizes
        ages = (np.flatnonzero(preference)[-1] - np.arange(len(rows))).clip(0)
        return cls(sizes, preference, 0.5 ** np.minimum(ages / (half_life or np.inf), 1000))

    @property
    def row_weights(self) -> Array:
        """The weight of a row in each task. The heaviest is 1."""
        weights = self.preference * self.freshness
        return weights / weights.max()

    @property
    def heaviest(self) -> int:
        """The position of the latest task whose rows weigh most."""
        return int(np.flatnonzero(self.row_weights > 0.999)[-1])

    def for_solving(self) -> Array:
        """Return the rows' weights, scaled so that they add up to the effective sample size."""
        return to_effective_rows(self.row_weights.clip(LEAST_WEIGHT), self.rows)

    def class_effects(self, counts: Array) -> tuple[Array, Array]:
        """Return what each class's count is multiplied by in its prior, and what its logit gains.

        A class gains or loses by how much more its rows weigh than those of all classes do. One
        that has stopped coming also fades as its latest rows do, and the faster the more of its
        rows would have come since. So a rare class is not starved for having missed a few tasks.
        """
        plain, rows = counts.sum(axis=0), self.rows * self.preference
        counts = counts * self.preference[:, None]
        preferred, latest = counts.sum(axis=0), len(rows) - 1 - (counts[::-1] > 0).argmax(axis=0)
        # One more row, of the usual age, steadies the classes that have few.
        usual = preferred * (self.freshness @ rows) / rows.sum()
        gain = preferred / plain * (self.freshness @ counts + 1) / (usual + 1)
        until = np.cumsum(rows)[latest].clip(1e-300)
        missed = preferred / until * (rows.sum() - until).clip(0)
        faded = np.log(self.freshness[latest]) * np.log1p(missed)
        logits = np.log(gain.clip(1e-300, 1)) + faded
        return gain.clip(1), np.where(preferred > 0, logits.clip(RULED_OUT / 2), RULED_OUT)
