"""The commands for a classifier's tasks: listing, removing and weighing them, and their history."""

import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from sumfit.cli import options
from sumfit.cli.model_files import change_model, open_model, report_change
from sumfit.cli.screen import say, table
from sumfit.display import counted
from sumfit.errors import SumfitError, quoted

if TYPE_CHECKING:
    from sumfit.model.model import Model

app = options.Commands(help="List, remove and weigh tasks.")

MOST_MOVES = 20
"""Shown for one task."""


@app.command("list")
def list_tasks(model: options.ModelPath, as_json: options.Json = False) -> None:
    """Show each task's rows and its share of the weight, oldest first."""
    from sumfit.model.model import Model

    _show_tasks(open_model(Model, model), as_json)


@app.command()
def remove(
    model: options.ModelPath,
    task: Annotated[str, Argument(metavar="TASK", help="The task to remove.")],
    as_json: options.Json = False,
) -> None:
    """Roll a task back, as if it had never been learned."""
    from sumfit.model.erasure import remove_task

    done = change_model(model, lambda before: remove_task(before, task))
    rows = counted(done.facts["removed"], "row")
    report_change(model, done, as_json, f"Removed {quoted(task)} and its {rows}")


@app.command()
def prefer(
    model: options.ModelPath, preferences: options.Preferences = None, as_json: options.Json = False
) -> None:
    """Set the preferences. Tasks left out get zero."""
    from sumfit.model.ageing import set_preferences

    chosen = options.weights_in(preferences) if preferences else None
    _show_tasks(change_model(model, lambda before: set_preferences(before, chosen)).model, as_json)


@app.command("set")
def set_rules(
    model: options.ModelPath,
    keep: options.Keep = None,
    half_life: options.HalfLife = None,
    period: options.Period = None,
    as_json: options.Json = False,
) -> None:
    """Say how tasks begin, fade and expire."""
    from sumfit.model import ageing

    flags = {"keep": keep, "half_life": half_life, "period": period}
    if set(flags.values()) == {None}:
        raise SumfitError("There is nothing to set. Give --keep, --half-life or --period.")
    done = change_model(model, lambda m: ageing.set_rules(m, options.asked_rules(m, **flags)))
    _show_tasks(done.model, as_json)


def history(
    model: options.ModelPath, plot: options.Plot = None, as_json: options.Json = False
) -> None:
    """Show how the model did on each task, and what moved."""
    from sumfit.model import monitoring
    from sumfit.model.model import Model

    opened = open_model(Model, model)
    found = monitoring.history(opened)
    if plot:
        from sumfit.evaluation.plots import history_plot

        history_plot(found, plot)
    if as_json:
        print(json.dumps({"history": found}))
    elif opened.learned.is_plain:
        say("The model has no named tasks. Learn with --task, --task-column or --period.")
    else:
        _show_history(found)


def rules_in_words(keep: int | None, half_life: float | None, period: str | None) -> list[str]:
    said = [
        period and f"one for each {period}",
        keep and f"the latest {keep:,} are kept",
        half_life and f"rows weigh half after {half_life:g} more",
    ]
    return [part for part in said if isinstance(part, str)]


def _show_tasks(model: "Model", as_json: bool) -> None:
    from sumfit.model.facts import task_facts

    found = task_facts(model)
    if as_json:
        print(json.dumps(found))
        return
    rows = [
        [name, f"{count:,}", f"{found['preferences'][name]:.1%}", f"{found['widths'][name]:,}"]
        for name, count in found["tasks"].items()
    ]
    table(["task", "rows", "weight", "width"], rows)
    if said := rules_in_words(**model.rules.record()):
        say(f"Tasks: {'; '.join(said)}.")


def _show_history(found: list[dict[str, Any]]) -> None:
    shares = ("accuracy", "confidence", "unfamiliar", "new_labels")
    rows = [
        [
            task["task"],
            *(f"{task[name]:,}" for name in ("rows", "tested")),
            *("-" if task[name] is None else f"{task[name]:.1%}" for name in shares),
            len(task["moved"]) or "",
        ]
        for task in found
    ]
    table(["task", "rows", "tested", *(name.replace("_", " ") for name in shares), "moved"], rows)
    say()
    say("Rows are tested before they are learned. About 5% are unfamiliar when nothing changes.")
    moves = [
        [task["task"], move["label"], _or_blank(move["towards"]), f"{move['distance']:.1f}"]
        for task in found
        for move in task["moved"][:MOST_MOVES]
    ]
    if not moves:
        say("No class has moved by more than chance would explain.")
        return
    say()
    table(["in task", "class that moved", "now more like", "distance"], moves, left=3)
    say()
    say("A distance of 1 is as far as the nearest other class was.")


def _or_blank(label: Any) -> Any:
    return "" if label is None else label
