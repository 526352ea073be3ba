"""The Pareto commands that need no data."""

import json
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sumfit.cli import options
from sumfit.cli.reading import editing, names_in, read_state, weights_in
from sumfit.cli.screen import say, table
from sumfit.errors import SumfitError

if TYPE_CHECKING:
    from sumfit.learners.pareto.model import ParetoModel

Apply = Annotated[bool, Option("--apply", help="Save these preferences in the model.")]
MOST_PLOTTED_TASKS = 4


def info(model: options.ModelPath, as_json: options.Json = False) -> None:
    """Show each task's preference, loss and forgetting."""
    show(open_pareto(model), as_json)


def prefer(
    model: options.ModelPath,
    preferences: Annotated[
        list[str] | None,
        Argument(metavar="[TASK=WEIGHT]...", help="With none, tasks weigh as their rows."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Set the preferences. Tasks left out get zero."""
    _choose(
        model,
        True,
        as_json,
        lambda m: m.preferring(weights_in(preferences) if preferences else None),
    )


def minimax(model: options.ModelPath, apply: Apply = False, as_json: options.Json = False) -> None:
    """Find the preferences that minimise the worst forgetting."""
    from sumfit.learners.pareto import choosing

    _choose(model, apply, as_json, lambda m: m.preferring(choosing.minimax(m)))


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
    from sumfit.learners.pareto.choosing import best_under_caps

    _choose(
        model, apply, as_json, lambda m: m.preferring(best_under_caps(m, task, weights_in(caps)))
    )


def remove(
    model: options.ModelPath,
    task: Annotated[str, Argument(metavar="TASK", help="The task to remove.")],
    as_json: options.Json = False,
) -> None:
    """Remove a task's summary."""
    _choose(model, True, as_json, lambda m: m.without(task))


def front(
    model: options.ModelPath,
    tasks: Annotated[
        str | None, Option(metavar="TASK,TASK", help="The tasks to trade off.  [default: all]")
    ] = None,
    points: Annotated[int, Option(metavar="N", help="The most points to trace.")] = 21,
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Trace the Pareto front."""
    from sumfit.learners.pareto import choosing

    opened = open_pareto(model)
    names = [opened.task_named(name) for name in names_in(tasks)] or list(opened.tasks)
    found = choosing.front(opened, points, names)
    figure = "forgetting" if opened.settings.exact else "forgetting bound"
    if plot:
        from sumfit.evaluation.plots import front_plot

        if len(names) > MOST_PLOTTED_TASKS:
            raise SumfitError(f"A plot shows up to {MOST_PLOTTED_TASKS} tasks. Pick with --tasks.")
        front_plot(found, choosing.current(opened), names, figure, plot)
    if as_json:
        print(json.dumps({"points": found, "bounds": not opened.settings.exact}))
        return
    rows = [
        [f"{p['preferences'][n]:.3f}" for n in names] + [f"{p['forgetting'][n]:.5f}" for n in names]
        for p in found
    ]
    table([f"{kind} {name}" for kind in ("prefer", figure) for name in names], rows, left=0)


def open_pareto(path: Path) -> "ParetoModel":
    from sumfit.learners.pareto.model import ParetoModel

    return ParetoModel.from_state(read_state(path), str(path))


def show(model: "ParetoModel", as_json: bool) -> None:
    from sumfit.learners.pareto.choosing import current

    exact, rows = model.settings.exact, {name: task.rows for name, task in model.tasks.items()}
    point: dict[str, Any] = current(model) if rows else {}
    if as_json:
        facts = {"rows": rows, "bounds": not exact, "columns": model.columns}
        facts |= {"classes": model.space.classes, "basis": model.space.basis.name}
        if rows:
            facts |= {
                "coef": model.fit().slopes.T.tolist(),
                "intercept": model.fit().intercept.tolist(),
            }
        print(json.dumps(point | facts | model.settings.record()))
    elif not rows:
        say("The model has no tasks.")
    else:
        bound = "" if exact else " bound"
        table(
            ["task", "rows", "preference", f"loss{bound}", f"forgetting{bound}"],
            [
                [n, f"{rows[n]:,}", *(f"{figures[n]:.6g}" for figures in point.values())]
                for n in rows
            ],
        )


def _choose(
    path: Path, apply: bool, as_json: bool, change: Callable[["ParetoModel"], "ParetoModel"]
) -> None:
    with editing(path) if apply else nullcontext():
        model = change(open_pareto(path))
        if apply:
            model.save(path)
    show(model, as_json)
    if not apply and not as_json:
        say("The model is unchanged. Add --apply to save these preferences.")
