"""The commands that report on a classifier: what it has learned, and how well."""

import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from sumfit.cli import options
from sumfit.cli.model_files import located, open_model, read_model
from sumfit.cli.options import DataFlags, with_flags
from sumfit.cli.predictions import noted
from sumfit.cli.release_command import protection, spending
from sumfit.cli.screen import say, table, tracked
from sumfit.cli.task_commands import rules_in_words
from sumfit.display import counted
from sumfit.errors import SumfitError, listed, quoted

if TYPE_CHECKING:
    from sumfit.model.model import Model

NOTABLY_LEARNED = 0.05
"""A smaller share of learned rows is common by chance, and changes the figures little."""


@with_flags
def evaluate(
    model: options.ModelPath,
    data: options.DataPaths,
    flags: DataFlags,
    per_class: Annotated[
        bool, Option("--per-class", help="Show every class, not the worst.")
    ] = False,
    fail_under: Annotated[
        float | None,
        Option(metavar="SHARE", min=0, max=1, help="Fail below this accuracy (or micro-F1)."),
    ] = None,
    suspects: Annotated[
        bool, Option("--suspects", help="Also list the rows whose labels the model doubts most.")
    ] = False,
    top: Annotated[int, Option(metavar="N", min=1, help="The most suspects to list.")] = 20,
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Measure accuracy on labelled rows."""
    from sumfit.model import assessment
    from sumfit.model.answers import Predictor
    from sumfit.model.model import Model

    if plot:
        from sumfit.evaluation.plots import check_plot_path, report_plot

        check_plot_path(plot)
    opened = open_model(Model, model, flags)
    rows = flags.dataset(data, opened, split="test")
    found = assessment.evaluate(
        opened, noted(Predictor.of(opened), tracked(rows, "Evaluating", rows.rows))
    )
    if suspects:
        found["suspects"] = assessment.suspects(opened, tracked(rows, "Checking", rows.rows), top)
    if plot:
        report_plot(found, plot)
    if as_json:
        print(json.dumps(found))
    else:
        _show(found, None if per_class else 5)
        if suspects:
            _show_suspects(found["suspects"], opened)
    figure = "micro_f1" if opened.multilabel else "accuracy"
    if fail_under is not None and found[figure] < fail_under:
        raise SumfitError(f"The {figure}, {found[figure]:.4f}, is under {fail_under:g}.")


def info(model: options.ModelPath, as_json: options.Json = False) -> None:
    """Show what a model has learned, and how it was made."""
    from sumfit.core.budget import format_size
    from sumfit.model import facts
    from sumfit.model.model import Model

    data = read_model(model)
    opened = Model.from_bytes(data, str(located(model)))
    known: dict[str, Any] = facts.info(opened) | {"bytes": len(data)}
    if as_json:
        print(json.dumps(known))
        return
    budget = f"of a {format_size(known['budget'])} budget" if known["budget"] else "(no budget)"
    lines = {
        "rows": f"{known['rows']:,}",
        "classes": f"{len(known['classes']):,}"
        + (f"; retired, not erased: {listed(known['retired'])}" if known["retired"] else ""),
        "tasks": "; ".join([listed(known["tasks"], 4), *rules_in_words(**opened.rules.record())]),
        "size": f"{format_size(known['bytes'])} {budget}",
        "method": f"{known['method']}, width {known['width']:,}, seed {known['seed']}",
        "input": f"{known['input']}, {known['dim']:,} numbers a row"
        + ("" if known["encoder"] else f", read as {known['numbers']}"),
        "encoder": (known["encoder"] or "none") + _adapted(known["adapted"]),
        "columns": "; ".join(_columns(known["columns"])) or "none recorded",
        "laws": "; ".join(known["laws"]),
        "forget": known["forget"] + ("" if known["can_erase"] else "; cannot erase"),
        "answers": "; ".join(_answering(known)),
        "estimate": _estimate(**known["estimate"]),
        "digest": known["digest"],
    }
    if known["private"]:
        lines["rows"] = f"about {lines['rows']}; all counts have noise"
        lines["privacy"] = protection(known["privacy"])
    elif known["privacy"]:
        lines["privacy"] = f"none in this file, which has {spending(known['privacy'])}"
    if opened.learned.is_plain and not any(opened.rules.record().values()):
        del lines["tasks"]
    table([], lines.items(), left=2)
    say()
    table(["label", "rows"], [(label, f"{rows:,}") for label, rows in known["classes"].items()])


def _columns(columns: dict[str, Any]) -> list[str]:
    from sumfit.data.columns import all_kinds, names_in_role

    names: dict[str, list[str]] = {
        role: names_in_role(columns[role])
        for role in ("label", "separator", "task", "time", "image")
        if role in columns
    }
    for name, kind in all_kinds(columns).items():
        names.setdefault(kind, []).append(name)
    return [f"{role} {listed(own, 6)}" for role, own in names.items()]


def _adapted(facts: dict[str, Any] | None) -> str:
    if facts is None:
        return ""
    learned = "some" if facts["learned"] else "none"
    return f"; adapted on {counted(facts['rows'], 'row')}, {learned} of them in this model"


def _estimate(accuracy: float | None, why_not: str | None, like_chance: bool) -> str:
    if accuracy is None:
        return f"none, since {why_not}"
    return f"about {accuracy:.0%} of new rows right" + (", no better than chance" * like_chance)


def _answering(known: dict[str, Any]) -> list[str]:
    prior = known["prior"] if isinstance(known["prior"], str) else "given"
    parts = ["several labels" if known["multilabel"] else f"one label, {prior} prior"]
    if known["calibration_rows"]:
        parts.append(f"calibrated on {counted(known['calibration_rows'], 'row')}")
    if known["descriptions"]:
        parts.append(counted(len(known["descriptions"]), "description"))
    if known["corrections"]:
        parts.append(f"{counted(known['corrections'], 'correction')} to undo")
    return parts


def _show(found: dict[str, Any], most: int | None) -> None:
    rows = counted(found["rows"], "row")
    if found["calibration_error"] is None:
        say(
            f"Micro-F1 {found['micro_f1']:.3f} and macro-F1 {found['macro_f1']:.3f} on {rows}; "
            f"{found['accuracy']:.1%} have every label right."
        )
    else:
        say(
            f"Accuracy {found['accuracy']:.2%}, macro-F1 {found['macro_f1']:.3f} and calibration "
            f"error {found['calibration_error']:.1%} on {rows}."
        )
    label, accuracy = found["baseline"].values()
    say(f"Always answering {quoted(label)}, the model's largest class, would get {accuracy:.2%}.")
    if found["learned_share"] >= NOTABLY_LEARNED:
        say(
            f"The model has learned {found['learned_share']:.0%} of these rows, which flatters it. "
            "Evaluate on rows that it has not learned."
        )
    elif found["adapted_share"] >= NOTABLY_LEARNED:
        say(
            f"The encoder was adapted on {found['adapted_share']:.0%} of these rows, which "
            "flatters the model. Evaluate on rows that it has not seen."
        )
    if found["unknown_labels"]:
        say(f"Counted as wrong, since the model lacks them: {listed(found['unknown_labels'])}.")
    worst = sorted(found["classes"].items(), key=lambda item: item[1]["f1"])[:most]
    say()
    table(
        ["weakest classes", "rows", "precision", "recall", "F1"],
        [
            [label, f["rows"], *(f"{f[n]:.3f}" for n in ("precision", "recall", "f1"))]
            for label, f in worst
        ],
    )
    if found["confused"]:
        say()
        table(
            ["label", "taken for", "rows"],
            [list(pair.values()) for pair in found["confused"][:most]],
            left=2,
        )


def _show_suspects(rows: list[dict[str, Any]], model: "Model") -> None:
    say()
    say("Labels that the model doubts, the least likely first:" if rows else "It doubts no label.")
    for row in rows:
        label, answer = (
            listed(row[key]) or "no label" if model.multilabel else quoted(row[key])
            for key in ("label", "predicted")
        )
        say(f"{row['place']}: {row['input'][:200]}" if row["input"] else row["place"])
        say(
            f"  is {label} ({row['probability']:.1%}), but seems {answer} ({row['confidence']:.1%})"
        )
    if model.rows and not (model.summary.can_forget and model.lists_every_row):
        say("This model cannot set aside the rows that it has learned, so it doubts those less.")
