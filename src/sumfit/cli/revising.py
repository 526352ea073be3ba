"""The commands that change a model's mind: corrections and labels."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from sumfit.cli import options
from sumfit.cli.learning import report
from sumfit.cli.reading import (
    Data,
    DataFlags,
    editing,
    open_model,
    typed_inputs,
    weights_in,
    with_flags,
)
from sumfit.cli.screen import counted, note, result, table
from sumfit.errors import SumfitError, listed

if TYPE_CHECKING:
    from sumfit.learners.model import Model

labels = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="List and change labels.")
Labels = Annotated[list[str], Argument(metavar="LABEL...")]


@with_flags
def correct(
    model: options.ModelPath,
    flags: DataFlags,
    given: Annotated[
        str | None, Argument(metavar="[INPUT]", help="A text or an image's path.")
    ] = None,
    right: Annotated[str | None, Argument(metavar="[LABEL]", help="Its right label.")] = None,
    file: Annotated[
        Path | None, Option("--input", "-i", metavar="FILE", help="Or a file of labelled rows.")
    ] = None,
    undo: Annotated[bool, Option("--undo", help="Take these corrections back.")] = False,
    new_label: Annotated[bool, Option("--new-label", help="Allow a label that is new.")] = False,
    backbone: options.Backbone = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Make the model give the right label for an input, and for inputs like it."""
    from sumfit.learners import revising
    from sumfit.learners.learning import check_spelling

    if (given is None) == (file is None) or (given is not None and right is None):
        raise SumfitError("Give an input and its right label, or --input FILE.")
    with editing(model):
        after = before = open_model(model, device, backbone)
        if file:
            parts = list(Data.of([file], flags, before).parts("Reading"))
        else:
            parts = [
                replace(
                    typed_inputs(before, [given or ""]), labels=[(right or "").strip()], typed=False
                )
            ]
        for part in parts:
            after = (revising.undo_correction if undo else revising.correct)(after, part)
        if not new_label and (new := set(after.classes) - set(before.classes)):
            raise SumfitError(
                f"The model has no label {listed(new)}. Check it, or pass --new-label."
            )
        check_spelling(before, after).save(model)
    count = sum(map(len, parts))
    done = (
        f"Undid {counted(count, 'correction')}" if undo else f"Corrected {counted(count, 'input')}"
    )
    report(model, after, as_json, done, **{"undone" if undo else "corrected": count})


@labels.command("list")
def list_labels(model: options.ModelPath, as_json: options.Json = False) -> None:
    """Show each label and its rows."""
    from sumfit.learners.facts import outline

    known = outline(open_model(model))
    if as_json:
        result({key: known[key] for key in ("classes", "retired")}, True, "")
        return
    rows = [[label, f"{count:,}"] for label, count in known["classes"].items()]
    table(["label", "rows"], [*rows, *([label, "retired"] for label in known["retired"])])


@labels.command()
def rename(
    model: options.ModelPath,
    old: Annotated[str, Argument(metavar="OLD")],
    new: Annotated[str, Argument(metavar="NEW")],
    as_json: options.Json = False,
) -> None:
    """Give a label another name."""
    from sumfit.learners import revising

    report(
        model,
        _edit(model, lambda m: revising.rename(m, old, new.strip())),
        as_json,
        f"Renamed {old} to {new}",
    )


@labels.command()
def merge(
    model: options.ModelPath,
    names: Labels,
    into: Annotated[str, Option(metavar="LABEL", help="A new label, or one that exists.")],
    as_json: options.Json = False,
) -> None:
    """Make several labels one."""
    from sumfit.learners import revising

    after = _edit(model, lambda m: revising.merge_labels(m, names, into.strip()))
    report(model, after, as_json, f"Merged {listed(names)} into {into}")


@labels.command()
def retire(model: options.ModelPath, names: Labels, as_json: options.Json = False) -> None:
    """Stop predicting labels. Only compact memory also erases them."""
    from sumfit.learners import revising

    after = _edit(model, lambda m: revising.retire(m, names))
    erased = not after.retired
    done = (
        f"Erased {listed(names)}" if erased else f"Retired {listed(names)}. {revising.NOT_ERASED}"
    )
    report(model, after, as_json, done, erased=erased)


@labels.command()
def prior(
    model: options.ModelPath,
    choice: Annotated[list[str], Argument(metavar="balanced | observed | LABEL=WEIGHT...")],
    as_json: options.Json = False,
) -> None:
    """Choose how likely each class is before the input is seen."""
    from sumfit.learners.calibration import with_prior

    chosen = choice[0] if choice in (["balanced"], ["observed"]) else weights_in(choice)
    after = _edit(model, lambda m: with_prior(m, chosen))
    result({"prior": chosen}, as_json, f"The prior is now {' '.join(choice)}.")
    if after.annex.sharpening and not after.annex.truths:
        note("Prediction sets depend on the prior, so calibrate again before using them.")


def _edit(path: Path, change: Callable[["Model"], "Model"]) -> "Model":
    from sumfit.learners.learning import check_spelling

    with editing(path):
        before = open_model(path)
        model = check_spelling(before, change(before))
        model.save(path)
    return model
