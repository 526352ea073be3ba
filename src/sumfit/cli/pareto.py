"""The ``sumfit pareto`` commands, for tasks that conflict."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from sumfit.cli import options
from sumfit.cli.files import merge_files, next_commands, open_data, open_model, save_outcome
from sumfit.cli.options import DataPaths, InputFlags, ModelPath, parse_weights, split_names
from sumfit.display import Report, counted, say, table, tracked
from sumfit.errors import SumfitError, listed
from sumfit.model import Outcome
from sumfit.model.tasks import known_task
from sumfit.pareto import answers, tasks
from sumfit.pareto.batches import TaskReader, task_names
from sumfit.pareto.model import ParetoModel, ParetoSettings
from sumfit.storage import Location

Apply = Annotated[bool, Option("--apply", help="Save these preferences in the model.")]
MOST_PLOTTED_TASKS = 4
ROUNDING = 1e-12
"""Forgetting that is under this share of a task's loss is shown as 0."""


def learn(
    model: ModelPath,
    data: DataPaths,
    flags: InputFlags,
    target: Annotated[
        list[str] | None, Option(metavar="COL,COL", help="The numbers to predict.")
    ] = None,
    label: Annotated[str | None, Option(metavar="COL", help="Or the classes to predict.")] = None,
    at_least: Annotated[
        float | None, Option(metavar="X", help="Predict whether the target is at least this.")
    ] = None,
    classes: Annotated[
        list[str] | None, Option(metavar="A,B", help="Every class.  [default: those in DATA]")
    ] = None,
    task: Annotated[
        str | None,
        Option(metavar="NAME", help="The task of all rows.  [default: each file's name]"),
    ] = None,
    task_column: options.TaskColumn = None,
    unnamed: Annotated[
        bool, Option("--unnamed", help="Fold each file into one summary of fixed size.")
    ] = False,
    weight: Annotated[float, Option(metavar="X", help="Multiplies every row's weight.")] = 1.0,
    weight_column: Annotated[str | None, Option(metavar="COL", help="Each row's weight.")] = None,
    basis: options.Basis = None,
    loss: Annotated[
        str | None, Option(metavar="NAME", help="squared, logistic or huber:DELTA.")
    ] = None,
    ridge: Annotated[
        float | None,
        Option(metavar="X", help="The ridge penalty.  [default: only as the rows need]"),
    ] = None,
    decay: Annotated[
        float | None, Option(metavar="X", help="Multiplies the weight of earlier unnamed files.")
    ] = None,
    anchor: Annotated[
        str | None, Option(metavar="NAME", help="Where a bound touches its loss: joint or own.")
    ] = None,
    like: Annotated[
        str | None, Option(metavar="MODEL", help="Start a shard to be merged into this model.")
    ] = None,
    force: options.LearnAgain = False,
) -> Report:
    """Learn tasks, creating the model if it is new."""
    names = task_names(data, task, task_column, unnamed)
    given = {"loss": loss, "basis": basis, "ridge": ridge, "decay": decay, "anchor": anchor}

    def work() -> Outcome[ParetoModel]:
        exists = (where := Location.of(model)).exists()
        if like and exists:
            raise SumfitError(f"{where} exists, and --like starts a new model. Leave it out.")
        before = open_model(ParetoModel, like or model, flags) if like or exists else None
        recorded = before.columns if before else {}
        columns = split_names(target), label, at_least, weight_column, task_column
        reader = TaskReader.of(recorded, *columns, named=bool(task or unnamed))
        if before is None:
            settings = ParetoSettings.of(reader.classifies).overridden(**given)
            before = ParetoModel(settings=settings, backbone=flags.backbone, device=flags.device)
        else:
            before = before.with_parameters(classifies=reader.classifies, **given)
        how = {"more_columns": reader.columns, "labelled": bool(reader.label)}
        known = () if before.blank else before.space.classes
        rows = open_data(data, flags, before, known, uses_extra_columns=True, **how)
        every_class = [False, True] if reader.at_least is not None else split_names(classes) or None
        if not every_class and before.blank and reader.classifies:
            every_class = list(rows.labels)
        batches = chain(*map(reader.batches, rows.sources, names))
        shown = tracked(batches, "Learning", rows.rows, lambda batch: len(batch.examples))
        return tasks.learn(
            before, shown, classes=every_class, weight=weight, force=force, as_shard=bool(like)
        )

    learned = save_outcome(model, work).model
    predicted = listed(learned.columns.get("values") or [learned.columns.get("label", "label")])
    done = f"{Location.of(model)} now predicts {predicted}, from {counted(learned.rows, 'row')}."
    return _tasks_report(learned, done, *next_commands("sumfit pareto", model, "FILE"))


def predict(
    model: ModelPath, data: DataPaths, flags: InputFlags, as_json: options.Json = False
) -> None:
    """Print a prediction for each row."""
    opened = open_model(ParetoModel, model, flags)
    predictor, printed = answers.ParetoPredictor.of(opened), list[Any]()
    for batch in open_data(data, flags, opened, labelled=False, split="test"):
        records = predictor.records(batch)
        if predictor.classes:
            found = [record["top"][0] for record in records]
            lines = [f"{answer['confidence']:6.1%}  {answer['label']}" for answer in found]
        else:
            found = [record["value"] for record in records]
            lines = [",".join(map(repr, np.ravel(value).tolist())) for value in found]
        if as_json:
            printed += found
        else:
            say(lines)
    if as_json:
        print(json.dumps({"predictions": printed}))


def evaluate(
    model: ModelPath,
    data: DataPaths,
    flags: InputFlags,
    target: Annotated[list[str] | None, Option(metavar="COL,COL", help="The true numbers.")] = None,
    label: Annotated[str | None, Option(metavar="COL", help="Or the true classes.")] = None,
    task_column: options.TaskColumn = None,
) -> Report:
    """Measure the fit on rows with known answers: all together, and for each file or task."""
    opened = open_model(ParetoModel, model, flags)
    targets = split_names(target)
    reader = TaskReader.of(opened.columns, targets, label, None, None, task_column, named=False)
    if reader.classifies != opened.settings.classifies:
        raise SumfitError("Name the kind of column that the model predicts: --target or --label.")
    how = {"more_columns": reader.columns, "labelled": bool(reader.label), "split": "test"}
    as_typed = replace(flags, labels_as_typed=True)
    rows = open_data(data, as_typed, opened, opened.space.classes, **how)
    batches = chain(*map(reader.batches, rows.sources, map(str, data)))
    found = answers.evaluate_tasks(opened, batches)
    return Report(found, _evaluation_lines(found))


def _evaluation_lines(found: dict[str, Any]) -> Iterator[str]:
    """Return a table of the figures for each task and, if there are several, for all together."""
    titles = {"baseline": "commonest class", "r2": "R²", "rmse": "RMSE", "mae": "MAE"}
    formats = {"rows": ",", "accuracy": ".2%", "baseline": ".2%", "r2": ".4f"}
    names = [name for name in found if name != "tasks"]

    def cell(name: str, value: float | None) -> str:
        return "none" if value is None else format(value, formats.get(name, ".6g"))

    parts = list(found["tasks"].items())
    if len(parts) > 1:
        parts.append(("all", found))
    rows = [[task, *(cell(name, figures[name]) for name in names)] for task, figures in parts]
    return table(["task", *(titles.get(name, name) for name in names)], rows)


def info(model: ModelPath) -> Report:
    """Show each task's preference, loss and forgetting."""
    return _tasks_report(open_model(ParetoModel, model))


def prefer(model: ModelPath, weights: options.Preferences = None) -> Report:
    """Set the preferences. Tasks left out get zero."""
    return _try_preferences(model, lambda _: parse_weights(weights) if weights else None)


def front(
    model: ModelPath,
    traded: Annotated[
        list[str] | None,
        Option("--tasks", metavar="TASK,TASK", help="The tasks to trade off.  [default: all]"),
    ] = None,
    points: Annotated[int, Option(metavar="N", help="The most points to trace.")] = 21,
    plot: options.Plot = None,
) -> Report:
    """Trace the Pareto front."""
    opened = open_model(ParetoModel, model)
    names = [known_task(name, opened.tasks) for name in split_names(traded)] or list(opened.tasks)
    found = answers.front(opened, points, names)
    figure = "forgetting" if opened.settings.exact else "forgetting bound"
    if plot:
        from sumfit.evaluation.plots import front_plot

        if len(names) > MOST_PLOTTED_TASKS:
            raise SumfitError(f"A plot shows up to {MOST_PLOTTED_TASKS} tasks. Pick with --tasks.")
        front_plot(found, answers.current(opened), names, figure, plot)
    header = [f"{kind} {name}" for kind in ("prefer", figure) for name in names]
    rows = (
        [f"{p['preferences'][n]:.3f}" for n in names] + [f"{p['forgetting'][n]:.5f}" for n in names]
        for p in found
    )
    facts = {"points": found, "bounds": not opened.settings.exact}
    return Report(facts, table(header, rows, left=0))


def minimax(model: ModelPath, apply: Apply = False) -> Report:
    """Find the preferences that minimise the worst forgetting."""
    return _try_preferences(model, answers.minimax, apply)


def cap(
    model: ModelPath,
    task: Annotated[str, Argument(metavar="TASK", help="The task to do best on.")],
    caps: Annotated[
        list[str], Argument(metavar="OTHER=CAP...", help="The most that each may forget.")
    ],
    apply: Apply = False,
) -> Report:
    """Find the best model for one task under caps on the others' forgetting."""
    limits = parse_weights(caps)
    return _try_preferences(model, lambda m: answers.best_under_caps(m, task, limits), apply)


def remove(model: ModelPath, task: options.TaskToRemove) -> Report:
    """Remove a task's summary."""
    done = save_outcome(model, lambda: tasks.remove_task(open_model(ParetoModel, model), task))
    return _tasks_report(done.model)


def merge(
    model: options.MergeTarget,
    shards: options.Shards,
    force: Annotated[
        bool, Option("--force", help="Accept a shard that repeats its tasks.")
    ] = False,
) -> Report:
    """Add the tasks of models fitted apart. Tasks of one name are pooled."""

    def merge_noting_pooled(merged: ParetoModel, shard: ParetoModel) -> Outcome[ParetoModel]:
        done = tasks.merge(merged, shard, force=force)
        return replace(done, notes=list(map(tasks.POOLING_NOTE.format, done.facts["pooled"])))

    return _tasks_report(merge_files(ParetoModel, model, shards, merge_noting_pooled).model)


def study(
    count: Annotated[int, Option("--tasks", metavar="N", min=2, max=100, help="How many.")] = 10,
    rows: Annotated[int, Option(metavar="N", min=50, max=10_000, help="In each task.")] = 500,
    conflict: Annotated[
        float, Option(metavar="X", min=0, max=1, help="From tasks that agree to unrelated ones.")
    ] = 0.5,
    seed: Annotated[int, Option(metavar="N", min=0, help="Picks the tasks and their rows.")] = 0,
    plot: options.Plot = None,
) -> Report:
    """Compare PMF-CL with SGD, replay and the joint fit, on made-up tasks that conflict."""
    from sumfit.evaluation import comparison  # which loads scikit-learn

    found = comparison.study(count, rows, conflict, seed)
    if plot:
        from sumfit.evaluation.plots import conflicts_plot

        conflicts_plot(found, plot)
    return Report(found, comparison.study_lines(found))


def _try_preferences(
    path: str, choose: Callable[[ParetoModel], Mapping[Any, float] | None], save: bool = True
) -> Report:
    """Report on a model under the preferences that ``choose`` finds, and perhaps save them."""

    def work() -> Outcome[ParetoModel]:
        opened = open_model(ParetoModel, path)
        return tasks.set_preferences(opened, choose(opened))

    if save:
        return _tasks_report(save_outcome(path, work).model)
    unsaved = "The model is unchanged. Add --apply to save these preferences."
    return _tasks_report(work().model, unsaved)


def _tasks_report(model: ParetoModel, *last_lines: str) -> Report:
    """Return the report of each task's preference, loss and forgetting. Its facts hold the fit."""
    facts = answers.info(model)
    if not model.tasks:
        return Report(facts, ["The model has no tasks.", *last_lines])
    bound = "" if model.settings.exact else " bound"
    header = ["task", "rows", "preference", f"loss{bound}", f"forgetting{bound}"]
    losses = facts["losses"]
    forgetting = {t: f if f > ROUNDING * losses[t] else 0 for t, f in facts["forgetting"].items()}
    figures = [facts["preferences"], losses, forgetting]
    cells = [
        [name, f"{count:,}", *(f"{by_task[name]:.6g}" for by_task in figures)]
        for name, count in facts["rows"].items()
    ]
    if facts["penalised"] and model.settings.ridge is None and not model.settings.classifies:
        last_lines = (
            "The fit has a ridge, chosen from the rows. For none, learn with --ridge 0.",
            *last_lines,
        )
    return Report(facts, chain(table(header, cells), last_lines))


_ACTIONS = learn, predict, evaluate, info, prefer, front, minimax, cap, remove, merge, study
pareto = {action.__name__: action for action in _ACTIONS}
