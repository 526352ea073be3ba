"""The commands that look into a classifier and manage its labels and tasks. None reads data."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from sumfit.cli import files, options
from sumfit.cli.deployment import protection_in_words, spending_in_words
from sumfit.cli.files import change_model, change_report, open_model
from sumfit.cli.options import ModelPath, parse_weights
from sumfit.data.columns import all_kinds, names_in_role
from sumfit.display import Report, counted, table
from sumfit.errors import SumfitError, format_size, listed, quoted
from sumfit.model.model import Model
from sumfit.operations import adjustments, erasure, monitoring, reports, revisions
from sumfit.readouts.base import PRIORS
from sumfit.storage import Location

Labels = Annotated[list[str], Argument(metavar="LABEL...")]

MOST_MOVES = 20
"""The history shows at most this many of the classes that moved in one task."""


def info(model: ModelPath) -> Report:
    """Show what a model has learned, and how it was made."""
    data = files.model_bytes(model)
    opened = Model.from_bytes(data, str(Location.of(model)))
    known = reports.info(opened) | {"bytes": len(data)}
    return Report(known, _info_lines(known, opened))


def _info_lines(known: dict[str, Any], model: Model) -> Iterator[str]:
    """Yield a table of the facts that are known of a model, and then one of its labels."""
    budget = f"of a {format_size(known['budget'])} budget" if known["budget"] else "(no budget)"
    lines = {
        "rows": f"{known['rows']:,}",
        "classes": f"{len(known['classes']):,}",
        "tasks": "; ".join([listed(known["tasks"], 4), *_rules_in_words(known)]),
        "size": f"{format_size(known['bytes'])} {budget}",
        "method": f"{known['method']}, width {known['width']:,}, seed {known['seed']}",
        "input": f"{known['input']}, {known['dim']:,} numbers a row",
        "encoder": known["encoder"] or "none",
        "columns": _columns_in_words(known["columns"]),
        "laws": "; ".join(known["laws"]),
        "forget": known["forget"] + ("" if known["can_erase"] else "; cannot erase"),
        "answers": _answering_in_words(known),
        "estimate": estimate_in_words("new rows like those learned", **known["estimate"]),
        "digest": known["digest"],
    }
    if (receipts := model.receipts).rows:
        size = f"{format_size(known['bytes'] - receipts.bytes)} {budget}"
        lines["size"] = f"{size}, and {format_size(receipts.bytes)} of receipts"
        lines["rows"] += f", {receipts.rows:,} of them with an ID and a coarse copy"
        lines["forget"] = lines["forget"].replace("cannot erase", "erases only by ID")
    if known["retired"]:
        lines["classes"] += f"; retired, not erased: {listed(known['retired'])}"
    if not known["encoder"]:
        lines["input"] += f", read as {known['numbers']}"
    if adapted := known["adapted"]:
        rows, learned = counted(adapted["rows"], "row"), "some" if adapted["learned"] else "none"
        lines["encoder"] += f"; adapted on {rows}, {learned} of them in this model"
    if known["private"]:
        lines["rows"] = f"about {lines['rows']}; all counts have noise"
        lines["privacy"] = protection_in_words(known["privacy"])
    elif known["privacy"]:
        lines["privacy"] = f"none in this file, which has {spending_in_words(known['privacy'])}"
    if model.learned.is_plain and not _rules_in_words(known):
        del lines["tasks"]
    yield from table([], lines.items(), left=2)
    yield ""
    yield from table(["label", "rows"], [(k, f"{rows:,}") for k, rows in known["classes"].items()])


def _columns_in_words(columns: dict[str, Any]) -> str:
    """Return the names of a model's recorded columns, grouped by their role or kind."""
    roles = ("label", "separator", "task", "time", "id", "image")
    groups = {role: names_in_role(columns[role]) for role in roles if role in columns}
    for name, kind in all_kinds(columns).items():
        groups.setdefault(kind, []).append(name)
    parts = [f"{group} {listed(names, 6)}" for group, names in groups.items()]
    return "; ".join(parts) or "none recorded"


def _answering_in_words(known: dict[str, Any]) -> str:
    """Return what shapes a model's answers: prior, calibration, descriptions and corrections."""
    prior = known["prior"] if isinstance(known["prior"], str) else "given"
    parts = ["several labels" if known["multilabel"] else f"one label, {prior} prior"]
    if known["calibration_rows"]:
        parts.append(f"calibrated on {counted(known['calibration_rows'], 'row')}")
    if known["descriptions"]:
        parts.append(counted(len(known["descriptions"]), "description"))
    if known["corrections"]:
        parts.append(f"{counted(known['corrections'], 'correction')} to undo")
    return "; ".join(parts)


def estimate_in_words(
    rows: str, accuracy: float | None, why_not: str | None, like_chance: bool
) -> str:
    """Return the accuracy that a model expects on some rows, or why it cannot tell."""
    if accuracy is None:
        return f"none, since {why_not}"
    caveat = ", no better than chance" if like_chance else ""
    return f"about {accuracy:.0%} right on {rows}{caveat}"


def _rules_in_words(known: dict[str, Any]) -> list[str]:
    """Return a phrase for each rule that is set on how a model's tasks begin, fade and expire."""
    phrases = {
        "period": "one for each {}",
        "keep": "the latest {:,} are kept",
        "half_life": "rows weigh half after {:g} more",
    }
    return [phrase.format(known[rule]) for rule, phrase in phrases.items() if known[rule]]


def history(model: ModelPath, plot: options.Plot = None) -> Report:
    """Show how the model did on each task, and what moved."""
    opened = open_model(Model, model)
    found = monitoring.history(opened)
    if plot:
        from sumfit.evaluation.plots import history_plot

        history_plot(found, plot)
    no_tasks = "The model has no named tasks. Learn with --task, --task-column or --period."
    words = no_tasks if opened.learned.is_plain else _history_lines(found)
    return Report({"history": found}, words)


def _history_lines(found: list[dict[str, Any]]) -> Iterator[str]:
    """Yield a table of each task's figures, and then one of the classes that moved."""
    shares = ("accuracy", "confidence", "unfamiliar", "new_labels")
    rows, moves = [], []
    for task in found:
        name, moved = task["task"], task["moved"]
        figures = ["-" if task[share] is None else f"{task[share]:.1%}" for share in shares]
        rows.append([name, f"{task['rows']:,}", f"{task['tested']:,}", *figures, len(moved) or ""])
        for move in moved[:MOST_MOVES]:
            towards = "" if move["towards"] is None else move["towards"]
            moves.append([name, move["label"], towards, f"{move['distance']:.1f}"])
    titles = [share.replace("_", " ") for share in shares]
    yield from table(["task", "rows", "tested", *titles, "moved"], rows)
    yield ""
    yield "Rows are tested before they are learned. About 5% are unfamiliar when nothing changes."
    if not moves:
        yield "No class has moved by more than chance would explain."
        return
    yield ""
    yield from table(["in task", "class that moved", "now more like", "distance"], moves, left=3)
    yield ""
    yield "A distance of 1 is as far as the nearest other class was."


def list_labels(model: ModelPath) -> Report:
    """Show each label and its rows."""
    known = reports.outline(open_model(Model, model))
    rows = [[label, f"{count:,}"] for label, count in known["classes"].items()]
    rows += [[label, "retired"] for label in known["retired"]]
    found = {"classes": known["classes"], "retired": known["retired"]}
    return Report(found, table(["label", "rows"], rows))


def rename_label(
    model: ModelPath,
    old: Annotated[str, Argument(metavar="OLD")],
    new: Annotated[str, Argument(metavar="NEW")],
) -> Report:
    """Give a label another name."""
    done = change_model(model, lambda before: revisions.rename_label(before, old, new.strip()))
    return change_report(model, done, f"Renamed {old} to {new}")


def merge_labels(
    model: ModelPath,
    names: Labels,
    into: Annotated[str, Option(metavar="LABEL", help="A new label, or one that exists.")],
) -> Report:
    """Make several labels one."""
    done = change_model(model, lambda before: revisions.merge_labels(before, names, into.strip()))
    return change_report(model, done, f"Merged {listed(names)} into {into}")


def retire_labels(model: ModelPath, names: Labels) -> Report:
    """Stop predicting labels. Exact and compact memory also erase them."""
    done = change_model(model, lambda before: revisions.retire_labels(before, names))
    words = "Erased {}" if done.facts["erased"] else "Retired {}, which is not erasure"
    return change_report(model, done, words.format(listed(names)))


def set_prior(
    model: ModelPath,
    choice: Annotated[
        list[str], Argument(metavar="tempered | balanced | observed | LABEL=WEIGHT...")
    ],
) -> Report:
    """Choose how likely each class is before the input is seen."""
    prior = choice[0] if len(choice) == 1 and choice[0] in PRIORS else parse_weights(choice)
    change_model(model, lambda before: adjustments.set_prior(before, prior))
    return Report({"prior": prior}, f"The prior is now {' '.join(choice)}.")


labels = {
    "list": list_labels,
    "rename": rename_label,
    "merge": merge_labels,
    "retire": retire_labels,
    "prior": set_prior,
}


def list_tasks(model: ModelPath) -> Report:
    """Show each task's rows and its share of the weight, oldest first."""
    return _tasks_report(open_model(Model, model))


def remove_task(model: ModelPath, task: options.TaskToRemove) -> Report:
    """Roll a task back, as if it had never been learned."""
    done = change_model(model, lambda before: erasure.remove_task(before, task))
    rows = counted(done.facts["removed"], "row")
    return change_report(model, done, f"Removed {quoted(task)} and its {rows}")


def set_preferences(model: ModelPath, preferences: options.Preferences = None) -> Report:
    """Set the preferences. Tasks left out get zero."""
    weights = parse_weights(preferences) if preferences else None
    done = change_model(model, lambda before: adjustments.set_preferences(before, weights))
    return _tasks_report(done.model)


def set_rules(
    model: ModelPath,
    keep: options.Keep = None,
    half_life: options.HalfLife = None,
    period: options.Period = None,
) -> Report:
    """Say how tasks begin, fade and expire."""
    given = {"keep": keep, "half_life": half_life, "period": period}
    if all(value is None for value in given.values()):
        raise SumfitError("There is nothing to set. Give --keep, --half-life or --period.")
    done = change_model(model, lambda m: adjustments.set_rules(m, files.updated_rules(m, **given)))
    return _tasks_report(done.model)


def _tasks_report(model: Model) -> Report:
    """Return the report of each task's rows and weight, and of the rules for tasks."""
    known = reports.task_facts(model)
    rows = [
        [name, f"{count:,}", f"{known['preferences'][name]:.1%}"]
        for name, count in known["tasks"].items()
    ]
    lines = list(table(["task", "rows", "weight"], rows))
    if rules := _rules_in_words(known):
        lines.append(f"Tasks: {'; '.join(rules)}.")
    return Report(known, lines)


tasks = {"list": list_tasks, "remove": remove_task, "prefer": set_preferences, "set": set_rules}
