"""What may name a task, how times become names, and weights given by name."""

import re
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, date, datetime
from typing import Any

import numpy as np

from sumfit.core.ledger import UNNAMED
from sumfit.core.tally import Label
from sumfit.data.arguments import as_rows
from sumfit.data.columns import UNIX_TIME, unix_seconds
from sumfit.data.examples import Examples
from sumfit.data.labels import as_label
from sumfit.errors import SumfitError, listed, non_negative, quoted
from sumfit.limits import MAX_TASKS

PERIODS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}
"""How the task of a moment is written. Weeks are those of ISO 8601, from Monday."""

_DATE_LIKE = r"\d{1,4}([-/.])\d\d?\1\d{1,4}(?!\d)"


def task_name(name: Any, where: str = "") -> Label:
    try:
        return UNNAMED if name is None else as_label(name, "")
    except SumfitError:
        raise SumfitError(
            f"The task{where and f' at {where}'} is named {quoted(name)}. Give one short text or "
            "integer."
        ) from None


def own_name(name: Label, known: Iterable[Label]) -> Label:
    """The name as a model has it, if it does: the task 1 and the task "1" are the same."""
    return next((own for own in known if str(own) == str(name)), name)


def known_task(name: Any, known: Collection[Label]) -> Label:
    name = own_name(task_name(name), known)
    if name not in known:
        raise SumfitError(
            f"There is no task {quoted(name)}. The tasks are {listed(known) or 'none'}."
        )
    return name


def checked_preferences(given: Any, known: Collection[Label]) -> dict[Label, float]:
    """A weight for every known task. Those left out get zero."""
    if not isinstance(given, Mapping):
        raise SumfitError("Give the preferences as a dict from tasks to numbers.")
    chosen = dict.fromkeys(known, 0.0)
    for name, value in given.items():
        chosen[known_task(name, known)] = non_negative(f"preference for {quoted(name)}", value)
    if not any(chosen.values()):
        raise SumfitError("Every preference is zero. Give at least one task a positive one.")
    return chosen


def check_task_count(count: int) -> None:
    if count > MAX_TASKS:
        raise SumfitError(
            f"That makes over {MAX_TASKS:,} tasks. Check that the tasks are not an ID or a "
            "measurement, and name fewer."
        )


def tasks_of(task: Any, rows: int) -> list[Any] | None:
    """Whatever a caller passes as ``task``, as a list with an entry for each row."""
    if task is None:
        return None
    is_one = isinstance(task, str | bytes) or not np.iterable(task)
    values = [task] if is_one else as_rows(task, "task")
    tasks = list(values) if isinstance(values, list | tuple) else []
    if not tasks or isinstance(tasks[0], np.datetime64):
        array = np.asarray(values).ravel()
        tasks = (array.astype("datetime64[D]") if array.dtype.kind == "M" else array).tolist()
        if array.dtype.kind == "M" and None in tasks:
            raise SumfitError(f"The time at row {tasks.index(None)} is missing. Fill it in.")
    if not is_one and len(tasks) != rows:
        raise SumfitError(
            f"There are {rows:,} inputs but {len(tasks):,} tasks. Give one for all, or one each."
        )
    return tasks * rows if is_one else tasks


def present_task(period: str | None) -> Label:
    """That of rows which are given none."""
    return datetime.now(UTC).strftime(PERIODS[period]) if period else UNNAMED


def name_of_task(task: Any, period: str | None, known: Iterable[Label]) -> Label:
    """From one name or time."""
    return own_name(_name_for((tasks_of(task, 1) or [None])[0], period, ""), known)


def named_tasks(
    examples: Examples, period: str | None, known: Iterable[Label], default: Label
) -> list[Label]:
    """Each row's task. A time stands for its period, and a row with no task is in ``default``."""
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
    if hasattr(value, "to_timestamp"):  # a period of pandas
        value = value.to_timestamp() if period else str(value)
    if period and UNIX_TIME.fullmatch(str(value)):
        value = datetime.fromtimestamp(float(unix_seconds(float(value))), UTC)
    elif period and isinstance(value, str) and re.match(_DATE_LIKE, value):
        try:
            value = datetime.fromisoformat(value.removesuffix(" UTC"))
        except ValueError:
            raise SumfitError(
                f"The task{where and f' at {where}'} is {quoted(value)}, which looks like a date "
                "but is not in ISO 8601. Write it as 2026-03-31."
            ) from None
    if not isinstance(value, date):
        return task_name(value, where)
    if value != value:
        raise SumfitError(f"The time at {where} is missing. Fill it in.")
    if not period:
        raise SumfitError(
            f"The task{where and f' at {where}'} is a time. Say what to cut times into, with "
            f"period= (--period): {listed(PERIODS)}."
        )
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC)
    return value.strftime(PERIODS[period])
