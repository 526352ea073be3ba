"""Adding batches, other models and federated messages to a Pareto model."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from sumfit.backbones.encoder import BackboneSpec
from sumfit.core.arrays import Array, dense
from sumfit.core.classes import Label, places, union
from sumfit.core.pareto.bounds import Batch, Task
from sumfit.core.pareto.quadratic import Fit, Quadratic
from sumfit.core.summary import State
from sumfit.errors import SumfitError, listed, quoted
from sumfit.learners.embedding import embed, encoder_for, require_same, same_encoder
from sumfit.learners.examples import Examples, arranged
from sumfit.learners.labels import checked, plain
from sumfit.learners.learning import labelled
from sumfit.learners.model import check_class_count
from sumfit.learners.pareto.basis import Basis, check_feature_count
from sumfit.learners.pareto.model import UNNAMED, ParetoModel, Space, check_size
from sumfit.learners.pareto.settings import ParetoSettings
from sumfit.storage.format import decode, encode


def started(
    settings: ParetoSettings,
    first: Examples,
    basis: Any,
    classes: Iterable[Any] | None,
    backbone: BackboneSpec | None,
    device: str | None,
) -> tuple[ParetoModel, Examples]:
    """A model with no tasks, shaped by its first rows, and those rows embedded."""
    if not len(first):
        raise SumfitError("X has no rows. Give at least one.")
    known: tuple[Label, ...] = ()
    if settings.classifies:
        given = labelled(first, ()).labels if classes is None else list(classes)
        known = union(checked(given or [], (), True, "class {}".format))
        check_class_count(len(known))
        if len(known) < 2:
            raise SumfitError(
                f"There is only one class, {listed(known)}. A Pareto classifier must know all its "
                "classes from the start: list them with classes= (--classes)."
            )
        outputs, flat = len(known) if len(known) > 2 else 1, False
    else:
        values = np.asarray(first.values)
        outputs, flat = int(np.prod(values.shape[1:])), values.ndim == 1
    encoder = encoder_for(first, backbone, device)
    x = embed(first, encoder, device, None, None)
    check_feature_count(x.shape[1])
    fixed = Basis.of(basis, dense(x), first.columns.get("features"))
    space = Space(encoder, x.shape[1], fixed, outputs, known, flat, first.columns)
    return ParetoModel(settings, space, device=device), replace(first, kind="vector", inputs=x)


def batch_of(model: ParetoModel, examples: Examples, weights: Array) -> Batch:
    space = model.space
    if model.settings.classifies:
        labels = labelled(examples, space.classes).labels or []
        if unknown := sorted(set(labels) - set(space.classes)):
            raise SumfitError(
                f"The class {quoted(unknown[0])} at {examples.place(labels.index(unknown[0]))} is "
                f"not among {listed(space.classes)}, and earlier tasks' bounds say nothing of it. "
                "Start a model that lists every class with classes= (--classes)."
            )
        targets = np.eye(len(space.classes))[places(labels, space.classes), -space.outputs :]
    else:
        targets = np.asarray(examples.values, np.float64)
        targets = targets[:, None] if targets.ndim == 1 else targets
        if targets.shape != (len(examples), space.outputs):
            raise SumfitError(
                f"The targets have the shape {np.shape(examples.values)}. Give {space.outputs} for "
                f"each of the {len(examples):,} rows."
            )
        check_size(targets, examples, "target")
        targets = arranged(targets, examples.columns.get("values"), space.columns.get("values"))
    if weights.shape != (len(examples),):
        raise SumfitError(f"The weights have the shape {weights.shape}. Give one for each row.")
    check_size(weights[:, None], examples, "weight")
    if (weights < 0).any():
        raise SumfitError(
            f"The weight at {examples.place(int(weights.argmin()))} is negative. Correct it."
        )
    if not weights.any():
        raise SumfitError("No row has a weight above zero. Give at least one that does.")
    return Batch(space.features(examples, model.device), targets, weights, model.settings.loss)


def summarised(model: ParetoModel, batch: Batch, anchor: Fit | None = None) -> Task:
    """What is kept of a batch. The model supplies the past, which the default anchor heeds."""
    if model.settings.exact:
        return Task(batch.squares(), batch.mass, len(batch.x), 0.0)
    own, floor = batch.minimise()
    if anchor is None and model.settings.anchor == "joint":
        past = [task.bound for task in model.tasks.values()]
        mass = batch.mass + sum(task.mass for task in model.tasks.values())
        plus = [*past, *model.penalties(Quadratic.sum([batch.squares(), *past]), mass)]
        anchor = batch.minimise([Quadratic.sum(plus)] if past else plus)[0]
    return Task(batch.bound(anchor or own), batch.mass, len(batch.x), floor)


def learn(model: ParetoModel, batch: Batch, name: Label | None) -> ParetoModel:
    return with_batch(model, name, summarised(model, batch))


def with_batch(
    model: ParetoModel, name: Label | None, task: Task, decays: bool = True
) -> ParetoModel:
    """Add to a task. With no name, add to the unnamed batches, which first decay."""
    name = task_name(name)
    return _with_task(_decayed(model) if name == UNNAMED and decays else model, name, task)


def continued(
    model: ParetoModel,
    settings: ParetoSettings,
    classifies: bool,
    basis: str | None,
    backbone: BackboneSpec | None,
    device: str | None,
) -> ParetoModel:
    """The ridge, decay and anchor may change. What shaped the quadratics may not."""
    kinds = ["regressor", "classifier"]
    for trait, mine, asked in [
        ("kind", kinds[model.settings.classifies], kinds[classifies]),
        ("loss", model.settings.loss_name, settings.loss_name),
        ("basis", model.space.basis.name, basis),
    ]:
        if mine != asked:
            raise SumfitError(
                f"The model's {trait} is {mine}, not {asked}, and cannot change. Give the same "
                f"{trait} throughout, or start a new model."
            )
    space = replace(model.space, encoder=same_encoder(model.space.encoder, backbone, device))
    return replace(model, settings=settings, space=space, device=device)


def check_classes(
    model: ParetoModel | None, settings: ParetoSettings, classes: Iterable[Any]
) -> None:
    if not settings.classifies:
        raise SumfitError("A regression has no classes. Leave them out.")
    own = model.space.classes if model else ()
    if own and (new := set(checked(list(classes), own, False, "class {}".format)) - set(own)):
        raise SumfitError(
            f"The model's classes are fixed, and lack {listed(new)}. Start a new model."
        )


def merge(model: ParetoModel, other: ParetoModel) -> ParetoModel:
    """Tasks of one name are pooled. The first model's preferences and settings stay."""
    require_same_space(model, other)
    for name, task in other.tasks.items():
        model = _with_task(model, name, _in_order(task, other.space, model.space))
    return model


def emptied(model: ParetoModel) -> ParetoModel:
    return replace(model, tasks={}, chosen=None)


def broadcast(model: ParetoModel) -> bytes:
    """The model with its tasks pooled by preference, so no client sees another's summary."""
    model.problem()
    total = sum(task.mass for task in model.tasks.values())
    pooled = emptied(model)
    for name, share in model.preferences().items():
        if share:
            task = model.tasks[name]
            pooled = _with_task(pooled, UNNAMED, task.scaled(share * total / task.mass))
    return encode(pooled.state())


def message(model: ParetoModel, batch: Batch, name: Label | None, refine: bool) -> bytes:
    """A client's batch as a model of one task. One that refines replaces the server's task."""
    if refine and name is None:
        raise SumfitError("Refining replaces a task's bound, so name the task.")
    task = summarised(model, batch, model.fit() if refine and model.tasks else None)
    fields, arrays = _with_task(emptied(model), task_name(name), task).state()
    return encode(State(fields | {"refines": refine}, arrays))


def opened(data: Any, name: str) -> tuple[ParetoModel, bool]:
    """The model in a message, and whether it refines."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise SumfitError(f"{name} is of type {type(data).__name__}. Pass each message as bytes.")
    state = decode(bytes(data), name)
    return ParetoModel.from_state(state, name), bool(state.fields.get("refines"))


def received(model: ParetoModel, sent: Iterable[tuple[ParetoModel, bool]]) -> ParetoModel:
    """One round on the server. Its unnamed messages together are one batch, and decay once."""
    sent = list(sent)
    if any(UNNAMED in other.tasks for other, _ in sent):
        model = _decayed(model)
    for other, refines in sent:
        if refines:
            stale = set(map(str, other.tasks))
            model = replace(
                model, tasks={k: v for k, v in model.tasks.items() if str(k) not in stale}
            )
        model = merge(model, other)
    return model


def require_same_space(model: ParetoModel, other: ParetoModel) -> None:
    mine, theirs = model.space, other.space
    features, targets = (
        [s.columns.get(role) for s in (mine, theirs)] for role in ("features", "values")
    )
    reorders = not mine.basis.name and not theirs.basis.name
    require_same(
        "merge",
        {
            "losses": (model.settings.loss_name, other.settings.loss_name),
            "encoders": (mine.encoder, theirs.encoder),
            "classes": (mine.classes, theirs.classes),
            "numbers of columns": (mine.dim, theirs.dim),
            "numbers of outputs": (mine.outputs, theirs.outputs),
            "columns": [sorted(f or []) if reorders else f for f in features]
            if all(features)
            else (0, 0),
            "targets": targets if all(targets) else (0, 0),
            "thresholds": [s.columns.get("at_least") for s in (mine, theirs)],
        },
    )
    if not mine.basis.matches(theirs.basis):
        raise SumfitError(
            f"Cannot merge models with different bases: {mine.basis.name} and {theirs.basis.name}. "
            "One that is fitted to its first rows must be shared: use basis=first.basis_ (--like)."
        )


def task_name(name: Any) -> Label:
    try:
        return UNNAMED if name is None else plain(name, "")
    except SumfitError:
        raise SumfitError(
            f"The task is named {quoted(name)}. Give one short text or integer."
        ) from None


def _decayed(model: ParetoModel) -> ParetoModel:
    if UNNAMED not in model.tasks:
        return model
    return replace(
        model, tasks={**model.tasks, UNNAMED: model.tasks[UNNAMED].scaled(model.settings.decay)}
    )


def _with_task(model: ParetoModel, name: Label, task: Task) -> ParetoModel:
    name = next((own for own in model.tasks if str(own) == str(name)), name)
    task = model.tasks[name].plus(task) if name in model.tasks else task
    if name != UNNAMED:
        task = replace(task, bound=task.bound.minimal())
    return replace(model, tasks={**model.tasks, name: task})


def _in_order(task: Task, given: Space, known: Space) -> Task:
    """A task whose named columns came in another order."""
    names, wanted = given.columns.get("features"), known.columns.get("features")
    if not names or not wanted or names == wanted:
        return task
    order = np.append(places(wanted, names), given.dim + np.arange(given.outputs))
    bound = task.bound
    return replace(
        task, bound=replace(bound, origin=bound.origin[order], root=bound.root[:, [0, *order + 1]])
    )
