"""The commands that measure a model against labelled rows."""

import json
from typing import Annotated, Any

from typer import Option

from sumfit.cli import options
from sumfit.cli.reading import Data, DataFlags, editing, open_model, with_flags
from sumfit.cli.screen import counted, note, result, say, table
from sumfit.errors import SumfitError, listed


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
    plot: options.Plot = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Measure accuracy on labelled rows."""
    from sumfit.evaluation import report

    if plot:
        from sumfit.evaluation.plots import check_plot_path, report_plot

        check_plot_path(plot)
    opened = open_model(model, device, backbone)
    found = report.evaluate(opened, Data.of(data, flags, opened, "test").parts("Evaluating"))
    if plot:
        report_plot(found, plot)
    if as_json:
        print(json.dumps(found))
    else:
        _show(found, None if per_class else 5)
    figure = "micro_f1" if opened.multilabel else "accuracy"
    if fail_under is not None and found[figure] < fail_under:
        raise SumfitError(f"The {figure}, {found[figure]:.4f}, is under {fail_under:g}.")


@with_flags
def calibrate(
    model: options.ModelPath,
    data: options.DataPaths,
    flags: DataFlags,
    no_labels: Annotated[
        bool, Option("--no-labels", help="The inputs have no labels: only prepare to abstain.")
    ] = False,
    backbone: options.Backbone = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Tune confidence, prediction sets and abstention on in-scope rows that were not learned."""
    from sumfit.learners import calibration

    with editing(model):
        before = open_model(model, device, backbone)
        rows = Data.of(data, flags, before, "test", labelled=not no_labels)
        after = calibration.calibrate(before, rows.parts("Calibrating"))
        after.save(model)
    if before.ledger is None:
        note("This model cannot tell which rows it has learned. The sample must hold none of them.")
    offered = "--abstain and --coverage" if after.annex.truths else "--abstain"
    sentence = f"Calibrated on {counted(rows.rows, 'row')}. predict now takes {offered}."
    result({"rows": rows.rows}, as_json, sentence)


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
