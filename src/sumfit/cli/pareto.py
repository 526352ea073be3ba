"""The ``sumfit pareto`` commands."""

import json
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sumfit.cli import options
from sumfit.cli.model_files import located, merge_files, open_model, save_outcome
from sumfit.cli.options import InputFlags, names_in, open_dataset, weights_in, with_flags
from sumfit.cli.screen import say, table, tracked
from sumfit.errors import SumfitError

if TYPE_CHECKING:
    from sumfit.model.shell import Outcome
    from sumfit.pareto.model import ParetoModel

app = options.Commands(help="Fit tasks that conflict.")
Apply = Annotated[bool, Option("--apply", help="Save these preferences in the model.")]
MOST_PLOTTED_TASKS = 4


@app.command()
@with_flags
def learn(
    model: options.ModelPath,
    data: options.DataPaths,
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
    basis: Annotated[
        str | None, Option(metavar="NAME", help="poly:DEGREE, fourier:COUNT or radial:COUNT.")
    ] = None,
    loss: Annotated[
        str | None, Option(metavar="NAME", help="squared, logistic or huber:DELTA.")
    ] = None,
    ridge: Annotated[
        float | None,
        Option(metavar="X", help="The ridge penalty.  [default: only as a basis needs]"),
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
    force: options.Again = False,
    as_json: options.Json = False,
) -> None:
    """Learn tasks, creating the model if it is new."""
    from sumfit.pareto import tasks
    from sumfit.pareto.model import ParetoModel, ParetoSettings
    from sumfit.pareto.task_batches import TaskReader, task_names

    names = task_names(data, task, task_column, unnamed)
    asked = {"loss": loss, "basis": basis, "ridge": ridge, "decay": decay, "anchor": anchor}

    def work() -> "Outcome[ParetoModel]":
        if like and located(model).exists():
            raise SumfitError(
                f"{located(model)} exists, and --like starts a new model. Leave it out."
            )
        before = _open(like or model, flags) if like or located(model).exists() else None
        recorded = before.columns if before else {}
        columns = names_in(target), label, at_least, weight_column, task_column
        reader = TaskReader.of(recorded, *columns, named=bool(task or unnamed))
        before = before or ParetoModel(
            settings=ParetoSettings.of(reader.classifies),
            backbone=flags.backbone,
            device=flags.device,
        )
        settings = before.settings.overridden(classifies=reader.classifies, **asked)
        before = (
            replace(before, settings=settings) if before.blank else before.with_settings(settings)
        )
        reading = flags.read_options(
            before, reader.columns, labelled=bool(reader.label), mixes=True
        )
        rows = open_dataset(data, reading, () if before.blank else before.space.classes, False)
        known = [False, True] if reader.at_least is not None else names_in(classes) or None
        known = known or (list(rows.labels) if before.blank and reader.classifies else None)
        batches = chain(*map(reader.batches, rows.sources, names))
        shown = tracked(batches, "Learning", rows.rows, lambda batch: len(batch.examples))
        return tasks.learn(
            before, shown, classes=known, weight=weight, force=force, as_shard=bool(like)
        )

    _show(save_outcome(model, work).model, as_json)


@app.command()
@with_flags
def predict(
    model: options.ModelPath,
    data: options.DataPaths,
    flags: InputFlags,
    as_json: options.Json = False,
) -> None:
    """Print a prediction for each row."""
    from sumfit.core.arrays import softmax

    opened = _open(model, flags)
    reading = flags.read_options(opened, labelled=False, split="test")
    answers: list[Any] = []
    for batch in open_dataset(data, reading):
        if classes := opened.space.classes:
            chances = softmax(opened.logits(batch))
            found = [{"label": classes[p.argmax()], "confidence": p.max()} for p in chances]
            lines = [f"{answer['confidence']:6.1%}  {answer['label']}" for answer in found]
        else:
            scores = opened.scores(batch)
            found = (scores[:, 0] if opened.space.outputs == 1 else scores).tolist()
            lines = [",".join(map(repr, row)) for row in scores.tolist()]
        if as_json:
            answers += found
        for line in [] if as_json else lines:
            say(line)
    if as_json:
        print(json.dumps({"predictions": answers}))


@app.command()
@with_flags
def evaluate(
    model: options.ModelPath,
    data: options.DataPaths,
    flags: InputFlags,
    target: Annotated[list[str] | None, Option(metavar="COL,COL", help="The true numbers.")] = None,
    label: Annotated[str | None, Option(metavar="COL", help="Or the true classes.")] = None,
    task_column: options.TaskColumn = None,
    as_json: options.Json = False,
) -> None:
    """Measure the fit on rows with known answers: all together, and for each file or task."""
    from sumfit.pareto.report import evaluate_tasks
    from sumfit.pareto.task_batches import TaskReader

    opened = _open(model, flags)
    reader = TaskReader.of(
        opened.columns, names_in(target), label, None, None, task_column, named=False
    )
    if reader.classifies != opened.settings.classifies:
        raise SumfitError("Name the kind of column that the model predicts: --target or --label.")
    reading = flags.read_options(opened, reader.columns, labelled=bool(reader.label), split="test")
    rows = open_dataset(data, reading, opened.space.classes)
    found = evaluate_tasks(opened, chain(*map(reader.batches, rows.sources, map(str, data))))
    if as_json:
        print(json.dumps(found))
        return
    tasks = found.pop("tasks")
    lines = [*tasks.items(), *([("all", found)] if len(tasks) > 1 else [])]
    shown = {"rows": "{:,}", "accuracy": "{:.2%}", "baseline": "{:.2%}", "r2": "{:.4f}"}
    titles = {"baseline": "commonest class", "r2": "R²", "rmse": "RMSE", "mae": "MAE"}
    table(
        ["task", *(titles.get(name, name) for name in found)],
        [
            [
                task,
                *(
                    "none" if v is None else shown.get(k, "{:.6g}").format(v)
                    for k, v in own.items()
                ),
            ]
            for task, own in lines
        ],
    )


@app.command()
def info(model: options.ModelPath, as_json: options.Json = False) -> None:
    """Show each task's preference, loss and forgetting."""
    _show(_open(model), as_json)


@app.command()
def prefer(
    model: options.ModelPath,
    preferences: options.Preferences = None,
    as_json: options.Json = False,
) -> None:
    """Set the preferences. Tasks left out get zero."""
    _choose(model, True, as_json, lambda _: weights_in(preferences) if preferences else None)


@app.command()
def front(
    model: options.ModelPath,
    tasks: Annotated[
        list[str] | None,
        Option(metavar="TASK,TASK", help="The tasks to trade off.  [default: all]"),
    ] = None,
    points: Annotated[int, Option(metavar="N", help="The most points to trace.")] = 21,
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Trace the Pareto front."""
    from sumfit.model.task_names import known_task
    from sumfit.pareto import preferences

    opened = _open(model)
    names = [known_task(name, opened.tasks) for name in names_in(tasks)] or list(opened.tasks)
    found = preferences.front(opened, points, names)
    figure = "forgetting" if opened.settings.exact else "forgetting bound"
    if plot:
        from sumfit.evaluation.plots import front_plot

        if len(names) > MOST_PLOTTED_TASKS:
            raise SumfitError(f"A plot shows up to {MOST_PLOTTED_TASKS} tasks. Pick with --tasks.")
        front_plot(found, preferences.current(opened), names, figure, plot)
    if as_json:
        print(json.dumps({"points": found, "bounds": not opened.settings.exact}))
        return
    rows = [
        [f"{p['preferences'][n]:.3f}" for n in names] + [f"{p['forgetting'][n]:.5f}" for n in names]
        for p in found
    ]
    table([f"{kind} {name}" for kind in ("prefer", figure) for name in names], rows, left=0)


@app.command()
def minimax(model: options.ModelPath, apply: Apply = False, as_json: options.Json = False) -> None:
    """Find the preferences that minimise the worst forgetting."""
    from sumfit.pareto import preferences

    _choose(model, apply, as_json, preferences.minimax)


@app.command()
def cap(
    model: options.ModelPath,
    task: Annotated[str, Argument(metavar="TASK", help="The task to do best on.")],
    caps: Annotated[
        list[str], Argument(metavar="OTHER=CAP...", help="The most that each may forget.")
    ],
    apply: Apply = False,
    as_json: options.Json = False,
) -> None:
    """Find the best model for one task under caps on the others' forgetting."""
    from sumfit.pareto.preferences import best_under_caps

    _choose(model, apply, as_json, lambda opened: best_under_caps(opened, task, weights_in(caps)))


@app.command()
def remove(
    model: options.ModelPath,
    task: Annotated[str, Argument(metavar="TASK", help="The task to remove.")],
    as_json: options.Json = False,
) -> None:
    """Remove a task's summary."""
    from sumfit.pareto.preferences import remove_task

    _show(save_outcome(model, lambda: remove_task(_open(model), task)).model, as_json)


@app.command()
def merge(
    model: options.MergeTarget,
    shards: options.Shards,
    force: Annotated[
        bool, Option("--force", help="Accept a shard that repeats its tasks.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Add the tasks of models fitted apart. Tasks of one name are pooled."""
    from sumfit.pareto import tasks
    from sumfit.pareto.model import ParetoModel

    def with_notes(merged: ParetoModel, shard: ParetoModel) -> "Outcome[ParetoModel]":
        done = tasks.merge(merged, shard, force=force)
        return replace(done, notes=list(map(tasks.POOLING.format, done.facts["pooled"])))

    _show(merge_files(ParetoModel, model, shards, with_notes).model, as_json)


def _open(path: str, flags: InputFlags | None = None) -> "ParetoModel":
    from sumfit.pareto.model import ParetoModel

    return open_model(ParetoModel, path, flags)


def _choose(path: str, apply: bool, as_json: bool, choice: Callable[["ParetoModel"], Any]) -> None:
    from sumfit.pareto.preferences import set_preferences

    def work() -> "Outcome[ParetoModel]":
        opened = _open(path)
        return set_preferences(opened, choice(opened))

    _show((save_outcome(path, work) if apply else work()).model, as_json)
    if not apply and not as_json:
        say("The model is unchanged. Add --apply to save these preferences.")


def _show(model: "ParetoModel", as_json: bool) -> None:
    from sumfit.pareto.preferences import current

    exact, rows = model.settings.exact, {name: task.rows for name, task in model.tasks.items()}
    point: dict[str, Any] = current(model) if rows else {}
    if as_json:
        facts = {"rows": rows, "bounds": not exact, "columns": model.columns}
        if rows:
            facts |= {
                "coef": model.fit.slopes.T.tolist(),
                "intercept": model.fit.intercept.tolist(),
            }
        print(
            json.dumps(point | facts | {"classes": model.space.classes} | model.settings.record())
        )
    elif not rows:
        say("The model has no tasks.")
    else:
        bound = "" if exact else " bound"
        cells = [[n, f"{rows[n]:,}", *(f"{own[n]:.6g}" for own in point.values())] for n in rows]
        table(["task", "rows", "preference", f"loss{bound}", f"forgetting{bound}"], cells)
