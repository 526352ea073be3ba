"""Operations that add tasks to a Pareto model: from rows, other models and federated messages."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from sumfit.core.arrays import Array, State, dense
from sumfit.core.ledger import UNNAMED
from sumfit.core.tally import Label, positions, union
from sumfit.data.columns import cell_kinds, in_column_order, joined_columns
from sumfit.data.examples import Examples
from sumfit.data.labels import as_labels, check_class_count, labelled
from sumfit.encoders.texts import Languages
from sumfit.errors import SumfitError, listed, non_negative, quoted
from sumfit.model.shell import Outcome, encoder_notes
from sumfit.model.task_names import task_name
from sumfit.pareto.basis import Basis, check_feature_count
from sumfit.pareto.bounds import Batch, Task
from sumfit.pareto.dummies import Dummies
from sumfit.pareto.model import ParetoModel, Space, check_size, class_outputs
from sumfit.pareto.quadratic import Fit, Quadratic
from sumfit.storage.format import decode, encode

POOLING = "adding to the task {}, which the model already has"


class TaskRows(NamedTuple):
    """Rows of one task, with their labels or target values."""

    task: Label | None
    examples: Examples
    weights: Array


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
        as_shard: Return a model of the new rows alone, to be merged into this one later.
    """
    given, weight, notes = model, non_negative("weight", weight), list[str]()
    shard = replace(model, tasks={}, chosen=None) if as_shard else None
    for file, group in groupby(batches, lambda rows: rows.examples.file):
        before, own = model, replace(model, tasks={})
        languages, is_checked = Languages(), file and not as_shard
        for number, (name, examples, weights) in enumerate(group):
            examples.check_language(model.encoder, languages)
            model, batch = _batch(model, examples, weights * weight, classes)
            shard = shard and _in_space(shard, model.space)
            notes += examples.notes
            name, task = task_name(name), _summarise(model, batch)
            decays = name == UNNAMED and number == 0
            model = _with_task(_decayed(model) if decays else model, name, task)
            shard = shard and _with_task(_decayed(shard) if decays else shard, name, task)
            if is_checked:
                own = _with_task(_in_space(own, model.space), name, task)
        if is_checked:
            if not force and _has_already(_in_space(before, model.space), own.tasks):
                raise SumfitError(
                    f"The model has already learned the rows of {file}, so they would count twice. "
                    "Leave the file out, or if that is meant, pass --force."
                )
            notes += [
                f"{file}: {POOLING.format(name)}"
                for name in own.tasks
                if name != UNNAMED and before.own_name(name) in before.tasks
            ]
    return Outcome(shard or model, notes=[*encoder_notes(given, model), *notes])


def merge(model: ParetoModel, other: ParetoModel, *, force: bool = False) -> Outcome[ParetoModel]:
    """Add another model's tasks. Those of one name are pooled, and this model's preferences stay.

    Args:
        force: Accept a shard whose tasks the model already has, made of the same rows.
    """
    model = _start_like(model, other) if model.blank else model
    model.check_addable(other, "merge")
    mine, theirs = model.space, other.space
    if not mine.basis.matches(theirs.basis) or (
        mine.basis.name and not mine.dummies.matches(theirs.dummies)
    ):
        raise SumfitError(
            f"Cannot merge models with different bases: {model.settings.basis} and "
            f"{other.settings.basis}. One that is fitted to its first rows must be shared: use "
            "basis=first.basis_ (--like)."
        )
    other = _in_order(other, list(cell_kinds(mine.columns)))
    dummies = mine.dummies.joined(other.space.dummies)
    model = _in_space(
        model, replace(mine, dummies=dummies, columns=_with_kinds(mine, theirs.columns))
    )
    tasks = _in_space(other, model.space).tasks
    if not force and _has_already(model, tasks):
        raise SumfitError(
            "The model already has every task of this shard, with the same rows, so they would "
            "count twice. If that is meant, pass force=True (--force)."
        )
    pooled = [name for name in tasks if model.own_name(name) in model.tasks]
    for name, task in tasks.items():
        model = _with_task(model, name, task)
    return Outcome(model, {"pooled": pooled})


def broadcast(model: ParetoModel) -> bytes:
    """The model with its tasks pooled by preference, so no client sees another's summary."""
    if not model.tasks:
        raise SumfitError("This model has no tasks to broadcast. Give it messages or rows first.")
    total = sum(task.mass for task in model.tasks.values())
    pooled = replace(model, tasks={}, chosen=None)
    for name, share in model.preferences().items():
        if share:
            task = model.tasks[name]
            pooled = _with_task(pooled, UNNAMED, task.scaled(share * total / task.mass))
    return pooled.to_bytes()


def open_broadcast(blank: ParetoModel, data: bytes) -> ParetoModel:
    """The server's model, under the settings of a client's blank one."""
    server = _open_message(data, "The broadcast")[0]
    return replace(_start_like(blank, server), tasks=server.tasks)


def client_message(
    model: ParetoModel, rows: TaskRows, refine: bool, classes: Iterable[Any] | None
) -> bytes:
    """A client's rows as a model of one task. One that refines replaces the server's task."""
    if refine and rows.task is None:
        raise SumfitError("Refining replaces a task's bound, so name the task.")
    model, batch = _batch(model, rows.examples, rows.weights, classes)
    task = _summarise(model, batch, model.fit if refine and model.tasks else None)
    alone = _with_task(replace(model, tasks={}, chosen=None), task_name(rows.task), task)
    fields, arrays = alone.state()
    return encode(State(fields | {"refines": refine}, arrays))


def receive(model: ParetoModel, messages: Iterable[bytes]) -> Outcome[ParetoModel]:
    """One round on the server. Its unnamed messages together are one batch, and decay once."""
    sent = [_open_message(data, f"Message {n}") for n, data in enumerate(messages)]
    if not sent:
        raise SumfitError("There are no messages. Pass a list of what client_step returned.")
    if any(UNNAMED in other.tasks for other, _ in sent):
        model = _decayed(model)
    for other, refines in sent:
        if refines:
            stale = set(map(model.own_name, other.tasks))
            model = replace(model, tasks={k: v for k, v in model.tasks.items() if k not in stale})
        model = merge(model, other, force=True).model
    return Outcome(model)


def _start_like(blank: ParetoModel, like: ParetoModel) -> ParetoModel:
    """``like`` with no tasks, under the blank model's settings, which must agree with its own."""
    emptied = replace(like, tasks={}, device=blank.device)
    return emptied.with_settings(blank.settings).with_backbone(blank.backbone)


def _start(
    blank: ParetoModel, first: Examples, classes: Iterable[Any] | None
) -> tuple[ParetoModel, Array]:
    """A model with no tasks, shaped by its first rows, and those rows embedded."""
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
        dummies = getattr(spec, "dummies", None) or space.dummies.covering(x, is_coded, usual, True)
        check_feature_count(dummies.size)
        basis = Basis.of(spec, dummies(x, is_coded, usual), first.columns.get("features"))
        space = replace(space, dummies=dummies, basis=basis)
    return replace(blank, encoder=encoder, settled=space), x


def _batch(
    model: ParetoModel, examples: Examples, weights: Array, classes: Iterable[Any] | None
) -> tuple[ParetoModel, Batch]:
    """The rows checked and in features, and the model, which they start if it is blank."""
    if classes is not None and not model.settings.classifies:
        raise SumfitError("A regression has no classes. Leave them out.")
    x = None
    if model.blank:
        model, x = _start(model, examples, classes)
    elif classes is not None:
        own = model.space.classes
        if new := set(as_labels(list(classes), own, False, "class {}".format)) - set(own):
            raise SumfitError(
                f"The model's classes are fixed, and lack {listed(new)}. Start a new model."
            )
    targets = targets_of(model, examples)
    if weights.shape != (len(examples),):
        raise SumfitError(f"The weights have the shape {weights.shape}. Give one for each row.")
    check_size(weights[:, None], examples, "weight")
    if (weights < 0).any():
        where = examples.where(int(weights.argmin()))
        raise SumfitError(f"The weight at {where} is negative. Correct it.")
    if not weights.any():
        raise SumfitError("No row has a weight above zero. Give at least one that does.")
    x = dense(model.embed(examples)) if x is None else x
    space = replace(model.space, columns=_with_kinds(model.space, examples.columns))
    if not space.basis.name:
        space = replace(space, dummies=space.dummies.covering(x, space.is_coded, model.usual))
        check_feature_count(space.dummies.size)
    model = _in_space(model, space)
    return model, Batch(model.features(examples, x), targets, weights, model.settings.loss_function)


def _with_kinds(space: Space, columns: Mapping[str, Any]) -> Mapping[str, Any]:
    """A column that had only gaps takes the kind that it now shows."""
    if not cell_kinds(space.columns) and "kinds" not in columns:
        return space.columns
    return joined_columns(
        space.columns, {k: v for k, v in columns.items() if k in ("features", "beside", "kinds")}
    )


def targets_of(model: ParetoModel, examples: Examples) -> Array:
    """A column for each of the model's outputs."""
    return (_one_hot if model.settings.classifies else _target_values)(model.space, examples)


def _one_hot(space: Space, examples: Examples) -> Array:
    labels = labelled(examples, space.classes).labels or []
    if unknown := sorted(set(labels) - set(space.classes)):
        raise SumfitError(
            f"The class {quoted(unknown[0])} at {examples.where(labels.index(unknown[0]))} is not "
            f"among {listed(space.classes)}, and earlier tasks' bounds say nothing of it. Start a "
            "model that lists every class with classes= (--classes)."
        )
    return np.eye(len(space.classes))[positions(labels, space.classes), -space.outputs :]


def _target_values(space: Space, examples: Examples) -> Array:
    targets = np.asarray(examples.values, np.float64)
    targets = targets[:, None] if targets.ndim == 1 else targets
    if targets.shape != (len(examples), space.outputs):
        raise SumfitError(
            f"The targets have the shape {np.shape(examples.values)}. Give {space.outputs} for "
            f"each of the {len(examples):,} rows."
        )
    check_size(targets, examples, "target")
    return in_column_order(targets, examples.columns.get("values"), space.columns.get("values"))


def _summarise(model: ParetoModel, batch: Batch, anchor: Fit | None = None) -> Task:
    """What is kept of a batch. The model supplies the past, which the default anchor heeds."""
    if model.settings.exact:
        return Task(batch.squares(), batch.mass, len(batch.x), 0.0)
    own, floor = batch.minimise()
    if anchor is None and model.settings.anchor == "joint":
        past = [task.bound for task in model.tasks.values()]
        mass = batch.mass + sum(task.mass for task in model.tasks.values())
        rows = len(batch.x) + sum(task.rows for task in model.tasks.values())
        plus = [*past, *model.penalties(Quadratic.sum([batch.squares(), *past]), mass, rows)]
        anchor = batch.minimise([Quadratic.sum(plus)] if past else plus)[0]
    return Task(batch.bound(anchor or own), batch.mass, len(batch.x), floor)


def _has_already(model: ParetoModel, tasks: Mapping[Label, Task]) -> bool:
    pairs = [(model.tasks.get(model.own_name(name)), task) for name, task in tasks.items()]
    return bool(pairs) and all(own and own.repeats(new, model.settings.exact) for own, new in pairs)


def _open_message(data: Any, name: str) -> tuple[ParetoModel, bool]:
    """The model in a message, and whether it refines."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise SumfitError(f"{name} is of type {type(data).__name__}. Pass each message as bytes.")
    state = decode(bytes(data), name)
    return ParetoModel.from_state(state, name), bool(state.fields.get("refines"))


def _decayed(model: ParetoModel) -> ParetoModel:
    if UNNAMED not in model.tasks:
        return model
    faded = model.tasks[UNNAMED].scaled(model.settings.decay)
    return replace(model, tasks={**model.tasks, UNNAMED: faded})


def _with_task(model: ParetoModel, name: Label, task: Task) -> ParetoModel:
    name = model.own_name(name)
    task = model.tasks[name].plus(task) if name in model.tasks else task
    if name != UNNAMED:
        task = replace(task, bound=task.bound.minimal())
    return replace(model, tasks={**model.tasks, name: task})


def _in_space(model: ParetoModel, space: Space) -> ParetoModel:
    """The same tasks, in features with further indicators, which are zero in all their rows."""
    own = model.settled.dummies if model.settled and model.tasks else space.dummies
    if own is space.dummies or space.basis.name:
        return replace(model, settled=space)
    return _mapped(model, own.into(space.dummies), space)


def without_unused_indicators(model: ParetoModel) -> ParetoModel:
    """Those of categories and gaps that no task has any more, and those gaps' fills."""
    space = model.space
    if space.basis.name or not len(space.dummies.keys):
        return model
    used = np.zeros(len(space.dummies.keys), bool)
    for task in model.tasks.values():
        used |= np.abs(task.bound.origin[space.dim : space.dummies.size]) > 1e-13
    kept = np.append(np.ones(space.dim, bool), used)
    return _mapped(
        model, np.eye(len(kept))[:, kept], replace(space, dummies=space.dummies.only(used))
    )


def _in_order(model: ParetoModel, wanted: list[str]) -> ParetoModel:
    """A model whose named columns came in another order."""
    space, names = model.space, list(cell_kinds(model.columns))
    if not names or not wanted or names == wanted:
        return model
    dummies, places = space.dummies.reordered(
        np.append(positions(names, wanted), np.arange(len(names), space.dim))
    )
    return _mapped(model, np.eye(dummies.size)[places], replace(space, dummies=dummies))


def _mapped(model: ParetoModel, matrix: Array, space: Space) -> ParetoModel:
    tasks = {
        name: replace(task, bound=task.bound.mapped(matrix)) for name, task in model.tasks.items()
    }
    return replace(model, settled=space, tasks=tasks)
