"""Operations that change a Pareto model's tasks or their preferences, and federated rounds."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce
from itertools import groupby
from typing import Any

import numpy as np

from sumfit.data.columns import EMPTY, NUMBER, cell_kinds
from sumfit.encoders.texts import Languages
from sumfit.errors import SumfitError, non_negative
from sumfit.linalg.state import State
from sumfit.model import Outcome, encoder_notes, still_in_encoder
from sumfit.model.tasks import UNNAMED, checked_preferences, known_task, spelled_as_known, task_name
from sumfit.pareto import RANK_TOLERANCE, Fit, Quadratic, Subproblem
from sumfit.pareto.basis import Dummies
from sumfit.pareto.batches import TaskRows, columns_after, prepare_batch
from sumfit.pareto.bounds import Batch, LabelSums
from sumfit.pareto.model import Notation, ParetoModel, Task, mean_features
from sumfit.storage.format import decode, encode
from sumfit.sums.base import Label, positions
from sumfit.sums.cells import Term, column_of, term_of

POOLING_NOTE = "adding to the task {}, which the model already has"

NO_SHARE = 1e-13
"""An indicator whose mean in a task is under this is off in all its rows, but for rounding."""


def learn(
    model: ParetoModel,
    batches: Iterable[TaskRows],
    *,
    classes: Iterable[Any] | None = None,
    weight: float = 1.0,
    force: bool = False,
    as_shard: bool = False,
) -> Outcome[ParetoModel]:
    """Add rows to their tasks. Earlier unnamed batches decay once for each call, or each file.

    Args:
        classes: All of a classifier's classes, if its first rows do not have them all.
        weight: Multiplies the weight of every row.
        force: Learn a file even if the model's tasks are already made of just its rows.
        as_shard: Return a model of the new rows alone, to merge later. Repeats are not checked.
    """
    given, weight, notes = model, non_negative("weight", weight), list[str]()
    added = _without_tasks(model)  # the new rows alone: all of a shard's, or else one file's
    for file, group in groupby(batches, lambda rows: rows.examples.file):
        before, languages = model, Languages()
        for number, (name, examples, weights) in enumerate(group):
            examples.check_language(model.encoder, languages)
            model, batch, notation = prepare_batch(model, examples, weights * weight, classes)
            notes += examples.notes
            name, task = task_name(name), _summarise(model, batch, notation)
            if name == UNNAMED and number == 0:
                model, added = _decayed(model), _decayed(added)
            model = _with_task(model, name, task)
            if file or as_shard:
                added = _with_task(added.in_space(model.space), name, task)
        if file and not as_shard:
            if not force and _has_already(before.in_space(model.space), added.tasks):
                raise SumfitError(
                    f"The model has already learned the rows of {file}, so they would count twice. "
                    "Leave the file out, or if that is meant, pass --force."
                )
            pooled = [name for name in _shared_names(before, added.tasks) if name != UNNAMED]
            notes += [f"{file}: {POOLING_NOTE.format(name)}" for name in pooled]
            added = _without_tasks(model)
    return Outcome(added if as_shard else model, notes=[*encoder_notes(given, model), *notes])


def _summarise(
    model: ParetoModel, batch: Batch, notation: Notation, anchor: Fit | None = None
) -> Task:
    """Return what is kept of a batch. The model supplies the past, which a joint anchor heeds."""
    squares = Task.of(batch, notation)
    if model.settings.exact:
        return squares
    is_joint = anchor is None and model.settings.anchor == "joint"
    is_by_class = model.is_by_class if model.tasks else not batch.shows_every_class
    if is_joint and is_by_class and model.settings.loss == "logistic":
        return replace(squares, is_by_class=True)
    best_alone, floor = batch.minimise()
    anchor = _joint_anchor(model, batch, squares) if is_joint else anchor or best_alone
    return replace(squares, bound=batch.bound(anchor), floor=floor)


def _joint_anchor(model: ParetoModel, batch: Batch, squares: Task) -> Fit:
    """Return the fit that minimises a batch's loss, the earlier bounds and the penalties."""
    bounds, settings = [task.bound for task in model.tasks.values()], model.settings
    pooled = Quadratic.sum([squares.bound, *bounds])
    penalties, fits = model.penalties([squares, *model.tasks.values()], pooled), []
    for part in penalties:
        rows = batch.of_outputs(part.outputs)
        past, ridges = Subproblem.of(bounds, part)
        if ridges and settings.ridge is None and not settings.classifies:
            # The default ridge suits least squares, and would overwhelm a loss that is flatter.
            start = Quadratic.sum([rows.least_squares(), *past, *ridges]).minimiser()
            ridges = [ridge.scaled(rows.curvature_share(start)) for ridge in ridges]
        fits.append(rows.minimise([Quadratic.sum([*past, *ridges])] if past else ridges)[0])
    return Fit.joined(fits, penalties)


def merge(model: ParetoModel, other: ParetoModel, *, force: bool = False) -> Outcome[ParetoModel]:
    """Add another model's tasks. Those of one name are pooled. Raise if the two do not match.

    This model's preferences stay.

    Args:
        force: Accept a shard whose tasks the model already has, made of the same rows.
    """
    model = _start_like(model, other) if model.blank else model
    model.check_addable(other, "merge")
    mine, theirs = model.space, other.space
    dummies_differ = mine.basis.name and not mine.dummies.matches(theirs.dummies)
    if not mine.basis.matches(theirs.basis) or dummies_differ:
        raise SumfitError(
            f"Cannot merge models with different bases: {model.settings.basis} and "
            f"{other.settings.basis}. One that is fitted to its first rows must be shared: use "
            "basis=first.basis_ (--like)."
        )
    other = _in_column_order(other, list(cell_kinds(mine.columns)))
    dummies, columns = mine.dummies.joined(other.space.dummies), columns_after(model, other.columns)
    model = model.in_space(replace(mine, dummies=dummies, columns=columns))
    tasks = other.in_space(model.space).tasks
    if not force and _has_already(model, tasks):
        raise SumfitError(
            "The model already has every task of this shard, with the same rows, so they would "
            "count twice. If that is meant, pass force=True (--force)."
        )
    pooled = _shared_names(model, tasks)
    for name, task in tasks.items():
        model = _with_task(model, name, task)
    return Outcome(model, {"pooled": pooled})


def _start_like(blank: ParetoModel, like: ParetoModel) -> ParetoModel:
    """Return ``like`` with no tasks, under the blank model's settings. Raise if those disagree."""
    emptied = replace(like, tasks={}, device=blank.device, keys=blank.keys)
    return emptied.with_settings(blank.settings).with_backbone(blank.backbone)


def _in_column_order(model: ParetoModel, wanted: list[str]) -> ParetoModel:
    """Return a model whose tasks have their named columns in the wanted order."""
    names = list(cell_kinds(model.columns))
    if not names or not wanted or names == wanted:
        return model
    places = np.append(positions(names, wanted), np.arange(len(names), model.dim))
    dummies, matrix = model.space.dummies.reordered(places)
    return model.in_space(replace(model.space, dummies=dummies), matrix)


def set_preferences(
    model: ParetoModel, preferences: Mapping[Label, Any] | None
) -> Outcome[ParetoModel]:
    """Weigh the tasks anew. Those left out get zero, and None goes back to shares of the rows."""
    chosen = None if preferences is None else checked_preferences(preferences, model.tasks)
    return Outcome(replace(model, chosen=chosen))


def remove_task(model: ParetoModel, task: Label) -> Outcome[ParetoModel]:
    """Drop a task, and with it all that only its rows had settled of how rows are read."""
    name = known_task(task, model.tasks)
    chosen = {key: value for key, value in (model.chosen or {}).items() if key != name}
    tasks = {key: kept for key, kept in model.tasks.items() if key != name}
    left = replace(model, tasks=tasks, chosen=chosen or None)
    space = replace(model.space, columns=_columns_of_tasks(left))
    if len(space.dummies.keys) and not space.basis.name:
        space = replace(space, dummies=_dummies_without(model, name))
    notes = [still_in_encoder(model, is_sure=False)] if model.adaptation else []
    return Outcome(left.in_space(space), notes=notes)


def _columns_of_tasks(model: ParetoModel) -> dict[str, Any]:
    """Return the model's record of its columns, with the kinds and decimal mark of its tasks."""
    kinds, keys = cell_kinds(model.columns), model.space.dummies.keys
    notations = [task.notation for task in model.tasks.values()]
    nothing = Notation(dict.fromkeys(kinds, EMPTY), has_decimal_comma=False)
    notation = reduce(Notation.then, notations or [nothing])
    # A basis is fixed together with the categories and dates of the first rows.
    fixed = set(column_of(keys[term_of(keys) != Term.GAP])) if model.space.basis.name else set()
    shown = [
        kind if place in fixed else notation.kinds.get(name, NUMBER)
        for place, (name, kind) in enumerate(kinds.items())
    ]
    found = {
        "kinds": shown if set(shown) - {NUMBER} else None,
        "decimal": "," if notation.has_decimal_comma else None,
    }
    return {role: value for role, value in {**model.columns, **found}.items() if value is not None}


def _dummies_without(model: ParetoModel, removed: Label) -> Dummies:
    """Return the indicators that the other tasks use, and the fills that they would have set.

    The first task with gaps in a column sets its fill. That is the mean of its other values, or if
    it has none, of the earlier tasks'. An indicator's mean is the share of the rows that have it.
    """
    dummies, dim, names = model.space.dummies, model.dim, list(model.tasks)
    means = {name: task.bound.origin for name, task in model.tasks.items()}
    others, fills = [name for name in names if name != removed], np.full(dim, np.nan)
    for column, gap in dummies.gap_features.items():
        first = next((name for name in others if means[name][gap] > NO_SHARE), None)
        if first is None:
            continue
        fill, share, earlier = dummies.fills[column], means[first][gap], names[: names.index(first)]
        if removed in earlier and share > 1 - NO_SHARE:
            fill = mean_features((model.tasks[n] for n in earlier if n != removed), dim)[column]
        elif removed in earlier and means[removed][gap] > NO_SHARE:
            values = means[first][column] - share * fill
            fill = values / (1 - share) if abs(values) > RANK_TOLERANCE * abs(fill) else 0.0
        fills[column] = fill
    is_used = np.zeros(len(dummies.keys), bool)
    for name in others:
        is_used |= np.abs(means[name][dim : dummies.size]) > NO_SHARE
    return Dummies(dummies.keys[is_used], fills)


def broadcast(model: ParetoModel) -> bytes:
    """Return the server's message: its tasks pooled by preference, so no client sees another's."""
    if not model.tasks:
        raise SumfitError("This model has no tasks to broadcast. Give it messages or rows first.")
    total, pooled = sum(task.mass for task in model.tasks.values()), _without_tasks(model)
    for name, share in model.preferences().items():
        if share:
            task = model.tasks[name]
            pooled = _with_task(pooled, UNNAMED, task.scaled(share * total / task.mass))
    return pooled.to_bytes()


def open_broadcast(blank: ParetoModel, data: bytes) -> ParetoModel:
    """Return the server's model from its message, under the settings of a client's blank model."""
    server, _ = _open_message(data, "The broadcast")
    return replace(_start_like(blank, server), tasks=server.tasks)


def client_message(
    model: ParetoModel, rows: TaskRows, refine: bool, classes: Iterable[Any] | None
) -> bytes:
    """Return a client's rows as a model of one task. One that refines replaces the server's."""
    if refine and rows.task is None:
        raise SumfitError("Refining replaces a task's bound, so name the task.")
    model, batch, notation = prepare_batch(model, rows.examples, rows.weights, classes)
    task = _summarise(model, batch, notation, model.fit if refine and model.tasks else None)
    fields, arrays = _with_task(_without_tasks(model), task_name(rows.task), task).state()
    return encode(State(fields | {"refines": refine}, arrays))


def receive(model: ParetoModel, messages: Iterable[bytes]) -> Outcome[ParetoModel]:
    """Merge one round of clients' messages. The unnamed ones are one batch, and decay once."""
    sent = [_open_message(data, f"Message {n}") for n, data in enumerate(messages)]
    if not sent:
        raise SumfitError("There are no messages. Pass a list of what client_step returned.")
    if any(UNNAMED in other.tasks for other, _ in sent):
        model = _decayed(model)
    for other, refines in sent:
        if refines:
            stale = {spelled_as_known(name, model.tasks) for name in other.tasks}
            model = replace(model, tasks={k: v for k, v in model.tasks.items() if k not in stale})
        model = merge(model, other, force=True).model
    return Outcome(model)


def _open_message(data: Any, name: str) -> tuple[ParetoModel, bool]:
    """Return the model in a message, and whether it refines. An error calls it by this name."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise SumfitError(f"{name} is of type {type(data).__name__}. Pass each message as bytes.")
    state = decode(bytes(data), name)
    return ParetoModel.from_state(state, name), bool(state.fields.get("refines"))


def _with_task(model: ParetoModel, name: Label, task: Task) -> ParetoModel:
    """Return the model with a further task, pooled with any that it has of this name."""
    name = spelled_as_known(name, model.tasks)
    if model.tasks and task.is_by_class and not model.is_by_class:
        task = _anchored_at(model.fit, task)
    elif model.is_by_class and not task.is_by_class:
        fit = replace(model, tasks={name: task}, chosen=None).fit
        model = replace(model, tasks={k: _anchored_at(fit, t) for k, t in model.tasks.items()})
    task = model.tasks[name].plus(task) if name in model.tasks else task
    if name != UNNAMED:
        task = replace(task, bound=task.bound.minimal())
    return replace(model, tasks={**model.tasks, name: task})


def _anchored_at(fit: Fit, task: Task) -> Task:
    """Return a task that was kept by class with its anchors fixed, to stand among other bounds."""
    sums = LabelSums(task.bound)
    return replace(task, bound=sums.bound(sums.anchors_at(fit)), is_by_class=False)


def _without_tasks(model: ParetoModel) -> ParetoModel:
    """Return the model with its settings and features, but no tasks or preferences."""
    return replace(model, tasks={}, chosen=None, keys=())


def _decayed(model: ParetoModel) -> ParetoModel:
    """Return the model with the weight of its unnamed batches multiplied by its decay."""
    if UNNAMED not in model.tasks or model.settings.decay == 1:
        return model
    faded = model.tasks[UNNAMED].scaled(model.settings.decay)
    return replace(model, tasks={**model.tasks, UNNAMED: faded})


def _shared_names(model: ParetoModel, names: Iterable[Label]) -> list[Label]:
    """Return, as given, the names of tasks that the model has too. 1 and "1" are the same."""
    return [name for name in names if spelled_as_known(name, model.tasks) in model.tasks]


def _has_already(model: ParetoModel, tasks: Mapping[Label, Task]) -> bool:
    """Return whether the model has every one of these tasks, made of just the same rows."""
    known = (model.tasks.get(spelled_as_known(name, model.tasks)) for name in tasks)
    pairs = list(zip(known, tasks.values(), strict=True))
    return bool(pairs) and all(old and old.repeats(new, model.settings.exact) for old, new in pairs)
