"""The commands that change a classifier. Each reads its data, and calls one operation."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sumfit.cli import options
from sumfit.cli.model_files import (
    change_model,
    located,
    merge_files,
    open_model,
    report_change,
    save_outcome,
    starting_model,
)
from sumfit.cli.options import DataFlags, InputFlags, with_flags
from sumfit.cli.screen import note, result, table, tracked
from sumfit.display import counted, progress_bar
from sumfit.errors import SumfitError, listed

if TYPE_CHECKING:
    from sumfit.data.examples import Examples
    from sumfit.model.model import Model
    from sumfit.model.shell import Outcome

labels = options.Commands(help="List and change labels.")
Labels = Annotated[list[str], Argument(metavar="LABEL...")]


@with_flags
def learn(
    model: options.ModelPath,
    data: options.DataPaths,
    flags: DataFlags,
    task: options.Task = None,
    task_column: options.TaskColumn = None,
    time_column: Annotated[
        str | None, Option(metavar="COL", help="The column of each row's time, to cut by --period.")
    ] = None,
    period: options.Period = None,
    keep: options.Keep = None,
    half_life: options.HalfLife = None,
    budget: options.Budget = None,
    width: Annotated[
        int | None, Option(metavar="N", help="Fix how much is kept, in place of a budget.")
    ] = None,
    method: options.Method = None,
    gamma: Annotated[
        float | None, Option(metavar="X", help="ACIL's ridge penalty.  [default: 0.1]")
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="Picks the random features.  [default: 0]")
    ] = None,
    like: Annotated[
        str | None,
        Option(metavar="OTHER", help="Take this model's settings, encoder and columns, to merge."),
    ] = None,
    cluster: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Spread the files over Dask: an address, or local."),
    ] = None,
    embeddings: options.Embeddings = None,
    force: options.Again = False,
    as_json: options.Json = False,
) -> None:
    """Learn labelled rows, creating the model if it is new."""
    from sumfit.cluster import learn_files
    from sumfit.data.source import task_columns
    from sumfit.model import ageing, learning

    if budget is not None and width is not None:
        raise SumfitError("Give --budget or --width, not both: a fixed width has no budget.")
    asked: dict[str, Any] = {"budget": budget, "width": width, "gamma": gamma, "seed": seed}
    how: dict[str, Any] = {"as_typed": flags.labels_as_typed, "force": force, "task": task}

    def work() -> "Outcome[Model]":
        before = starting_model(model, flags, method, like, **asked)
        before = before.with_asked_columns(options.asked_reading(embeddings))
        rules = options.asked_rules(before, keep=keep, half_life=half_life, period=period)
        ruled = ageing.set_rules(before, rules)
        columns = task_columns(before.columns, task, task_column, time_column)
        reading: dict[str, Any] = {"more_columns": columns, "mixes": before.mixes}
        if cluster:
            with progress_bar(len(data), "Learning files") as advance:
                read = flags.read_options(before, **reading)
                done = learn_files(ruled.model, data, read, cluster, advance=advance, **how)
        else:
            rows = flags.dataset(data, before, **reading)
            batches = tracked(rows, "Learning", rows.rows)
            done = learning.learn(ruled.model, batches, coming=rows.coming, **how)
        if before.blank and before.takes_cells and embeddings is None and not done.model.encoder:
            _say_how_numbers_were_read(done.model)
        return replace(done, notes=[*ruled.notes, *done.notes])

    done = save_outcome(model, work)
    rows, classes = done.facts["learned"], len(done.facts["new_classes"])
    said = f"Learned {counted(rows, 'row')} and {counted(classes, 'new class')}"
    if not done.model.learned.is_plain and (names := list(done.facts["tasks_learned"])):
        said += f" in {listed(names) if len(names) == 1 else counted(len(names), 'task')}"
    report_change(model, done, as_json, said)


@with_flags
def forget(
    model: options.ModelPath,
    data: options.DataPaths,
    flags: DataFlags,
    force: Annotated[
        bool, Option("--force", help="Go on although the model has too many rows to check them.")
    ] = False,
    task: Annotated[
        str | None, Option(metavar="NAME", help="Take them from this task.  [default: any]")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Unlearn labelled rows, as if they had never been seen."""
    from sumfit.model import erasure

    def operation(before: "Model") -> "Outcome[Model]":
        rows = replace(flags, labels_as_typed=True).dataset(data, before)
        return erasure.forget(
            before, _in_task(tracked(rows, "Forgetting", rows.rows), task), force=force
        )

    done = change_model(model, operation, flags)
    report_change(model, done, as_json, f"Forgot {counted(done.facts['forgotten'], 'row')}")


@with_flags
def erase(
    model: options.ModelPath,
    flags: InputFlags,
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="[INPUT]...", help="Texts, paths of images, or data files."),
    ] = None,
    file: options.InputFile = None,
    as_json: options.Json = False,
) -> None:
    """Remove every trace of some inputs, under whatever label."""
    from sumfit.model import erasure

    source = options.input_file(inputs, file)
    paths = [source] if source else options.data_paths(inputs or [])

    def operation(before: "Model") -> "Outcome[Model]":
        if not paths:
            return erasure.erase(before, [options.typed_inputs(before, inputs or [])])
        rows = flags.dataset(paths, before, labelled=False)
        return erasure.erase(before, tracked(rows, "Erasing", rows.rows))

    done = change_model(model, operation, flags)
    rows, corrections = done.facts["copies"], done.facts["corrections"]
    report_change(
        model,
        done,
        as_json,
        f"Erased {counted(rows, 'row')} and {counted(corrections, 'correction')}",
    )


def merge(
    model: options.MergeTarget,
    shards: options.Shards,
    force: Annotated[
        bool,
        Option("--force", help="Accept repeated rows, a narrower shard, or look-alike labels."),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Add other models to a model, creating it if it is new."""
    from sumfit.model import learning
    from sumfit.model.model import Model

    done = merge_files(Model, model, shards, partial(learning.merge, force=force))
    report_change(model, done, as_json, f"Merged {counted(len(shards), 'model')}")


def shrink(
    model: options.ModelPath,
    budget: Annotated[str, Option(metavar="SIZE", help="The new budget, such as 1MiB.")],
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="FILE", help="Write a new file and leave MODEL as it is."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Lower the budget, as if it had always been that low."""
    from sumfit.model import learning
    from sumfit.model.model import Model

    def work() -> "Outcome[Model]":
        if output and located(output).exists():
            raise SumfitError(f"{located(output)} exists. Remove it first, or name another output.")
        return learning.shrink(open_model(Model, model), budget)

    done = save_outcome(output or model, work)
    report_change(
        output or model, done, as_json, f"Shrank from width {done.facts['former_width']:,}"
    )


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
    task: Annotated[
        str | None, Option(metavar="NAME", help="The task that they join.  [default: their own]")
    ] = None,
    new_label: Annotated[bool, Option("--new-label", help="Allow a label that is new.")] = False,
    as_json: options.Json = False,
) -> None:
    """Give an input, and inputs like it, the right label."""
    from sumfit.model import revisions

    if (given is None) == (file is None) or (given is not None and right is None):
        raise SumfitError("Give an input and its right label, or --input FILE.")

    def operation(before: "Model") -> "Outcome[Model]":
        if file:
            rows = list(flags.dataset([file], before))
        else:
            typed = options.typed_inputs(before, [given or ""])
            rows = [replace(typed, labels=[(right or "").strip()])]
        if undo:
            return revisions.undo_correction(before, rows)
        guards = {"new_labels": new_label, "as_typed": flags.labels_as_typed}
        return revisions.correct(before, _in_task(rows, task), **guards)

    done = change_model(model, operation, flags)
    if undo:
        report_change(model, done, as_json, f"Undid {counted(done.facts['undone'], 'correction')}")
    else:
        report_change(
            model, done, as_json, f"Corrected {counted(done.facts['corrected'], 'input')}"
        )


@with_flags
def calibrate(
    model: options.ModelPath,
    data: options.DataPaths,
    flags: DataFlags,
    no_labels: Annotated[
        bool, Option("--no-labels", help="The inputs have no labels: only prepare to abstain.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Tune confidence, sets and abstention on held-out rows."""
    from sumfit.model import calibration

    def operation(before: "Model") -> "Outcome[Model]":
        rows = flags.dataset(data, before, split="test", labelled=not no_labels)
        return calibration.calibrate(before, tracked(rows, "Calibrating", rows.rows))

    done = change_model(model, operation, flags)
    rows, kept = done.facts["calibrated"], done.model.annex.calibration
    offered = "--abstain and --coverage" if kept and kept.truths else "--abstain"
    result(
        {"rows": rows},
        as_json,
        f"Calibrated on {counted(rows, 'row')}. predict now takes {offered}.",
    )


@labels.command("list")
def list_labels(model: options.ModelPath, as_json: options.Json = False) -> None:
    """Show each label and its rows."""
    from sumfit.model.facts import outline
    from sumfit.model.model import Model

    known = outline(open_model(Model, model))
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
    from sumfit.model.revisions import rename_label

    done = change_model(model, lambda before: rename_label(before, old, new.strip()))
    report_change(model, done, as_json, f"Renamed {old} to {new}")


@labels.command("merge")
def merge_labels(
    model: options.ModelPath,
    names: Labels,
    into: Annotated[str, Option(metavar="LABEL", help="A new label, or one that exists.")],
    as_json: options.Json = False,
) -> None:
    """Make several labels one."""
    from sumfit.model import revisions

    done = change_model(model, lambda before: revisions.merge_labels(before, names, into.strip()))
    report_change(model, done, as_json, f"Merged {listed(names)} into {into}")


@labels.command()
def retire(model: options.ModelPath, names: Labels, as_json: options.Json = False) -> None:
    """Stop predicting labels. Exact and compact memory also erase them."""
    from sumfit.model.revisions import retire_labels

    done = change_model(model, lambda before: retire_labels(before, names))
    sentence = "Erased {}" if done.facts["erased"] else "Retired {}, which is not erasure"
    report_change(model, done, as_json, sentence.format(listed(names)))


@labels.command()
def prior(
    model: options.ModelPath,
    choice: Annotated[
        list[str], Argument(metavar="tempered | balanced | observed | LABEL=WEIGHT...")
    ],
    as_json: options.Json = False,
) -> None:
    """Choose how likely each class is before the input is seen."""
    from sumfit.core.priors import PRIORS
    from sumfit.model.calibration import set_prior

    chosen = choice[0] if len(choice) == 1 and choice[0] in PRIORS else options.weights_in(choice)
    change_model(model, lambda before: set_prior(before, chosen))
    result({"prior": chosen}, as_json, f"The prior is now {' '.join(choice)}.")


def _in_task(batches: "Iterable[Examples]", task: str | None) -> "Iterable[Examples]":
    return (rows if task is None else replace(rows, tasks=[task] * len(rows)) for rows in batches)


def _say_how_numbers_were_read(model: "Model") -> None:
    from sumfit.data.columns import FEWEST_EMBEDDED

    if not model.takes_cells:
        note("Rows are read as embeddings, by their direction. If they are a table's, pass --raw.")
    elif model.dim >= FEWEST_EMBEDDED and not model.columns.keys() & {"kinds", "beside"}:
        note("Rows are read as raw columns. If they are embeddings, pass --embeddings.")
