"""A table's rows as a Pareto model takes them: in batches of one task, with targets and weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.tally import Label
from sumfit.data.examples import Examples
from sumfit.data.source import Source
from sumfit.errors import SumfitError
from sumfit.model.task_names import check_task_count
from sumfit.pareto.tasks import TaskRows

BATCH_ROWS = 2**16
"""About how many rows are held at once, since a bound is tighter when anchored on many rows."""


def task_names(
    paths: list[Path], task: str | None, column: str | None, unnamed: bool
) -> list[str | None]:
    """The task of each file's rows. By default it is named after the file."""
    if bool(task) + bool(column) + unnamed > 1:
        raise SumfitError("Give only one of --task, --task-column and --unnamed.")
    stems = [path.stem for path in paths]
    if not (task or column or unnamed) and len(set(stems)) < len(stems):
        raise SumfitError(
            f"Two files are named {max(stems, key=stems.count)}, so they would be one task. Learn "
            "each with its own --task."
        )
    return [None if unnamed else task or stem for stem in stems]


@dataclass(frozen=True)
class TaskReader:
    """The columns that hold each row's targets or label, its weight and its task."""

    targets: list[str]
    label: str | None
    at_least: float | None
    weight: str | None
    task: str | None

    @classmethod
    def of(
        cls,
        recorded: Mapping[str, Any],
        targets: list[str],
        label: str | None,
        at_least: float | None,
        weight: str | None,
        task: str | None,
        named: bool,
    ) -> Self:
        """What is given, and otherwise what a model recorded. ``named`` rows need no column."""
        if not targets and not label:
            targets, label = recorded.get("values", []), recorded.get("label")
        if bool(targets) == bool(label):
            raise SumfitError(
                "Name the column to predict: --target for numbers, or --label for classes."
            )
        if recorded and at_least not in (None, recorded.get("at_least")):
            raise SumfitError("The model's threshold cannot change. Leave --at-least out.")
        at_least = recorded.get("at_least", at_least)
        if at_least is not None and (len(targets) != 1 or not np.isfinite(at_least)):
            raise SumfitError("--at-least needs a finite number, and one --target column.")
        task = None if named else task or recorded.get("task")
        return cls(targets, label, at_least, weight or recorded.get("weight"), task)

    @property
    def classifies(self) -> bool:
        return bool(self.label) or self.at_least is not None

    @property
    def columns(self) -> dict[str, Any]:
        """The columns to read beside the input. A weight is the last of the values."""
        values = [*self.targets, *filter(None, [self.weight])]
        return {
            k: v for k, v in {"values": values, "label": self.label, "task": self.task}.items() if v
        }

    def batches(self, source: Source, name: Label | None) -> Iterator[TaskRows]:
        """``name`` is the task of all the rows, unless a column gives theirs."""
        seen: set[Label] = set()
        for parts in _held_together(source):
            rows: dict[Label | None, list[tuple[Examples, int]]] = {}
            for part in parts:
                for row, task in enumerate(part.tasks or [name] * len(part)):
                    rows.setdefault(task, []).append((part, row))
            seen |= rows.keys()
            check_task_count(len(seen))
            for task, own in rows.items():
                yield TaskRows(task, *self._gathered(own))

    def _gathered(self, rows: list[tuple[Examples, int]]) -> tuple[Examples, Array]:
        first = rows[0][0]
        inputs: Any = [part.inputs[row] for part, row in rows]
        values = np.array(
            [() if part.values is None else part.values[row] for part, row in rows], float
        )
        if values.shape[1] != len(self.columns.get("values", [])):
            raise SumfitError("Give several targets, or weights, in a table.")
        labels = [part.labels[row] for part, row in rows if part.labels]
        if self.at_least is not None:
            labels = (values[:, 0] >= self.at_least).tolist()
        own = {"values": self.targets, "weight": self.weight, "at_least": self.at_least}
        examples = replace(
            first,
            inputs=inputs if isinstance(first.inputs, list) else np.array(inputs),
            beside=None
            if first.beside is None
            else np.array([p.beside[r] for p, r in rows if p.beside is not None]),
            whole_rows=None,
            sample=None,
            labels=labels or None,
            values=values[:, : len(self.targets)],
            numbers=[part.numbers[row] for part, row in rows if part.numbers],
            columns={k: v for k, v in {**first.columns, **own}.items() if v not in (None, [])},
            tasks=None,
        )
        return examples, values[:, -1] if self.weight else np.ones(len(rows))


def _held_together(source: Source) -> Iterator[list[Examples]]:
    parts: list[Examples] = []
    for part in source:
        parts.append(part)
        if sum(map(len, parts)) >= BATCH_ROWS:
            yield parts
            parts = []
    if parts:
        yield parts
