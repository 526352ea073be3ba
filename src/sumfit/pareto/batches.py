"""Rows as a Pareto model takes them: grouped by task, checked, made into features, and scored."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from sumfit.data import Examples, in_groups
from sumfit.data.columns import EMPTY, cell_kinds, in_column_order, joined_columns, numbered_names
from sumfit.data.labels import as_labels, check_class_count, labelled
from sumfit.data.misleading import check_not_drowned, far_off
from sumfit.errors import SumfitError, listed, quoted
from sumfit.linalg import Array, dense
from sumfit.model.tasks import check_task_count
from sumfit.pareto.basis import Basis, Dummies, check_feature_count
from sumfit.pareto.bounds import Batch
from sumfit.pareto.model import Notation, ParetoModel, Space, check_size, class_outputs
from sumfit.sums.base import Label, positions, union

BATCH_ROWS = 2**16
"""About how many rows are held at once, since a bound is tighter when anchored on many rows."""


class TaskRows(NamedTuple):
    """Rows of one task, with their labels or target values, and a weight for each."""

    task: Label | None
    examples: Examples
    weights: Array


def by_task(examples: Examples, name: Label | None = None) -> Iterator[TaskRows]:
    """Yield each task's rows, which all weigh one. Those that name no task are in ``name``."""
    places: dict[Label | None, list[int]] = {}
    for row, task in enumerate(examples.tasks or [name] * len(examples)):
        places.setdefault(task, []).append(row)
    check_task_count(len(places))
    for task, some in places.items():
        yield TaskRows(task, examples.take(some), np.ones(len(some)))


def task_names(
    paths: list[Path], task: str | None, column: str | None, unnamed: bool
) -> list[str | None]:
    """Return the task of each file's rows. By default it is named after the file."""
    if sum(map(bool, [task, column, unnamed])) > 1:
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
    """Groups a table's rows by task. Its fields name the columns that are not the input."""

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
        """Return a reader of the columns given, or else of those that a model has ``recorded``.

        Rows whose task is ``named`` on the command line need no column for it.
        """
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
        """Whether the rows have classes: labels, or a target that is cut at a threshold."""
        return bool(self.label) or self.at_least is not None

    @property
    def columns(self) -> dict[str, Any]:
        """The columns to read beside the input. A weight is the last of the values."""
        values = [*self.targets, *filter(None, [self.weight])]
        roles = {"values": values, "label": self.label, "task": self.task}
        return {role: names for role, names in roles.items() if names}

    def batches(self, source: Iterable[Examples], name: Label | None) -> Iterator[TaskRows]:
        """Yield a file's rows in batches of one task each. Raise if there are too many tasks.

        A task may recur. All rows are in ``name``, unless a column gives their tasks.
        """
        seen: set[Label | None] = set()
        for rows in map(Examples.joined, in_groups(source, BATCH_ROWS)):
            parts = [(task, some) for task, some, _ in by_task(rows, name)]
            seen |= {task for task, _ in parts}
            check_task_count(len(seen))
            yield from (self._task_rows(*part) for part in parts)

    def _task_rows(self, task: Label | None, rows: Examples) -> TaskRows:
        """Return a task's rows with their values split into targets, weights and any classes."""
        values = np.zeros((len(rows), 0)) if rows.values is None else rows.values.astype(float)
        if values.shape[1] != len(self.columns.get("values", [])):
            raise SumfitError("Give several targets, or weights, in a table.")
        labels = rows.labels if self.at_least is None else (values[:, 0] >= self.at_least).tolist()
        roles = {"values": self.targets, "weight": self.weight, "at_least": self.at_least}
        examples = replace(
            rows,
            labels=labels,
            values=values[:, : len(self.targets)],
            columns={k: v for k, v in {**rows.columns, **roles}.items() if v not in (None, [])},
        )
        return TaskRows(task, examples, values[:, -1] if self.weight else np.ones(len(rows)))


def prepare_batch(
    model: ParetoModel, examples: Examples, weights: Array, classes: Iterable[Any] | None
) -> tuple[ParetoModel, Batch, Notation]:
    """Check some rows. Return the model with room for them, their features, and their notation."""
    if classes is not None and not model.settings.classifies:
        raise SumfitError("A regression has no classes. Leave them out.")
    x = None
    if model.blank:
        model, x = _start_model(model, examples, classes)
    elif classes is not None:
        known = model.space.classes
        if new := set(as_labels(list(classes), known, False, "class {}".format)) - set(known):
            raise SumfitError(
                f"The model's classes are fixed, and lack {listed(new)}. Start a new model."
            )
    targets = targets_of(model.space, examples)
    check_weights(weights, examples)
    x = dense(model.embed(examples)) if x is None else x
    if not (model.space.basis.name or model.encoder):
        _check_not_drowned(model, examples, x, targets)
    space = replace(model.space, columns=columns_after(model, examples.columns))
    if not space.basis.name and (space.is_coded or np.isnan(x).any()):
        dummies = space.dummies.covering(x, space.is_coded, model.usual_values())
        check_feature_count(dummies.size)
        space = replace(space, dummies=dummies)
    model = model.in_space(space)
    batch = Batch(
        model.features(examples, model.usual_values(), x),
        targets,
        weights,
        model.settings.loss_function,
    )
    return model, batch, _notation_of(examples, x, cell_kinds(space.columns))


def _start_model(
    blank: ParetoModel, first: Examples, classes: Iterable[Any] | None
) -> tuple[ParetoModel, Array]:
    """Return a model shaped by its first rows, and those embedded. Raise if they are too few."""
    if not len(first):
        raise SumfitError("X has no rows. Give at least one.")
    known: tuple[Label, ...] = ()
    if blank.settings.classifies:
        given = labelled(first, ()).labels if classes is None else list(classes)
        known = union(as_labels(given or [], (), True, "class {}".format))
        check_class_count(len(known))
        if len(known) < 2:
            raise SumfitError(
                f"There is only one class, {listed(known)}. A Pareto classifier must know all its "
                "classes from the start: list them with classes= (--classes)."
            )
        outputs, flat = class_outputs(known), False
    else:
        values = np.asarray(first.values)
        outputs, flat = int(np.prod(values.shape[1:])), values.ndim == 1
    encoder = first.new_encoder(blank.backbone, blank.device)
    x = first.embed(encoder, blank.device, first.columns, takes_cells=True)
    check_feature_count(x.shape[1])
    x, spec = dense(x), blank.settings.given_basis
    space = Space(Dummies.none(x.shape[1]), Basis(), outputs, known, flat, first.columns)
    if spec is not None:
        usual, is_coded = np.zeros(x.shape[1]), space.is_coded
        shared = getattr(spec, "dummies", None)  # which another model's basis brings
        dummies = shared or space.dummies.covering(x, is_coded, usual, every_column=True)
        check_feature_count(dummies.size)
        basis = Basis.of(spec, dummies.features(x, is_coded, usual), first.columns.get("features"))
        space = replace(space, dummies=dummies, basis=basis)
    return replace(blank, encoder=encoder, settled=space), x


def columns_after(model: ParetoModel, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a model's record of its columns once it has rows that came with the ``given`` one.

    A column that had only gaps takes the kind that it now shows.
    """
    columns, kinds = dict(model.columns), cell_kinds(model.columns)
    shown = {role: given[role] for role in ("features", "beside", "kinds") if role in given}
    if not model.tasks:  # so these rows will be its first
        columns |= {"decimal": given["decimal"]} if "decimal" in given else {}
        if not shown and "features" in columns and set(kinds.values()) == {EMPTY}:
            shown = {"features": columns["features"]}  # rows with no names are plain numbers
    return joined_columns(columns, shown) if kinds or "kinds" in shown else columns


def _notation_of(examples: Examples, x: Array, kinds: Mapping[str, str]) -> Notation:
    """Return how rows were written. A column of only gaps is ``EMPTY``, unless it was declared."""
    places = np.flatnonzero(np.isnan(x).all(axis=0)).tolist()
    empty = {(list(kinds) or numbered_names(place + 1))[place] for place in places}
    undecided = dict.fromkeys(sorted(empty.difference(examples.declared)), EMPTY)
    return Notation.of({**kinds, **undecided}, examples.columns)


def _check_not_drowned(model: ParetoModel, examples: Examples, x: Array, targets: Array) -> None:
    """Raise if far-off values drown a column, unless the targets have some that may follow them."""
    if not far_off(targets).any():
        is_high = targets > targets.mean(axis=0)
        classes = is_high.argmax(axis=1) + is_high.any(axis=1)
        check_not_drowned(examples, x, model.columns, classes, spared_columns=0)


def check_weights(weights: Array, examples: Examples) -> None:
    """Raise unless there is a weight for each row, none is negative, and one is positive."""
    if weights.shape != (len(examples),):
        raise SumfitError(f"The weights have the shape {weights.shape}. Give one for each row.")
    check_size(weights[:, None], examples, "weight")
    if (weights < 0).any():
        where = examples.where(int(weights.argmin()))
        raise SumfitError(f"The weight at {where} is negative. Correct it.")
    if not weights.any():
        raise SumfitError("No row has a weight above zero. Give at least one that does.")


def targets_of(space: Space, examples: Examples) -> Array:
    """Return the rows' checked targets, of shape (rows, outputs). Labels become 0 and 1."""
    if (examples.labels if space.classes else examples.values) is None:
        wanted = "labels" if space.classes else "targets"
        raise SumfitError(f"This model learns from {wanted}. Give those, or start another model.")
    if space.classes:
        labels = labelled(examples, space.classes).labels or []
        if unknown := sorted(set(labels) - set(space.classes)):
            raise SumfitError(
                f"The class {quoted(unknown[0])} at {examples.where(labels.index(unknown[0]))} is "
                f"not among {listed(space.classes)}, and earlier tasks' bounds say nothing of it. "
                "Start a model that lists every class with classes= (--classes)."
            )
        return np.eye(len(space.classes))[positions(labels, space.classes), -space.outputs :]
    targets = np.asarray(examples.values, np.float64)
    targets = targets[:, None] if targets.ndim == 1 else targets
    if targets.shape != (len(examples), space.outputs):
        raise SumfitError(
            f"The targets have the shape {np.shape(examples.values)}. Give {space.outputs} for "
            f"each of the {len(examples):,} rows."
        )
    check_size(targets, examples, "target")
    return in_column_order(targets, examples.columns.get("values"), space.columns.get("values"))
