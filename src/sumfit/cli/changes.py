"""The commands that change what a classifier has learned. Each calls one operation."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sumfit.cli import files, options
from sumfit.cli.files import change_model, change_report, open_data, save_outcome, with_progress
from sumfit.cli.options import DataFlags, DataPaths, InputFlags, ModelPath
from sumfit.data import Examples
from sumfit.data.columns import FEWEST_EMBEDDED
from sumfit.data.labels import USE_REGRESSION
from sumfit.data.source import task_columns
from sumfit.display import Report, counted, note, progress_bar, tracked
from sumfit.errors import SumfitError, listed, quoted
from sumfit.model import Outcome
from sumfit.model.answers import estimate
from sumfit.model.model import Model
from sumfit.operations import adjustments, erasure, merging, revisions, syncing
from sumfit.operations.syncing import Choices
from sumfit.readouts import estimates_accuracy
from sumfit.storage import Location

DATA_SUFFIXES: tuple[str, ...] = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
DATA_SUFFIXES += (".parquet", ".npz", ".xlsx", ".xlsm", ".xls", ".ods")
DATA_SUFFIXES += (".arrow", ".feather", ".yml", ".yaml", ".gz", ".bz2", ".xz", ".zst", ".zip")
"""If an argument of ``erase`` ends in one of these, all of them are data files and not texts."""
_CHANGES = {name: name for name in ("added", "edited", "relabelled")} | {
    "moved": "moved to another task",
    "given_ids": "given their IDs",
    "removed": "removed",
    "unchanged": "unchanged",
}
"""The words for each count of a ``learn`` that compares its rows with the model's."""

SMALL_CLASS_ROWS = 5
"""Classes that have fewer rows than this are named."""
ROUGH_ESTIMATE_ROWS = 200
"""From fewer rows, an estimate's three standard errors can be over 10 points."""


def learn(
    model: ModelPath,
    data: DataPaths,
    flags: DataFlags,
    task: Annotated[str | None, Option(metavar="NAME", help="The task of all the rows.")] = None,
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
    id_column: options.IdColumn = None,
    mirror: Annotated[
        bool, Option("--mirror", help="Also remove the rows whose IDs the data no longer has.")
    ] = False,
    only_new: Annotated[
        bool, Option("--only-new", help="With no IDs, pass over the inputs that the model has.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show what would change, and change nothing.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Learn a file again, or let --mirror remove most rows.")
    ] = False,
    target: Annotated[str | None, Option(hidden=True)] = None,
) -> Report:
    """Learn labelled rows, creating the model if it is new."""
    if target:
        raise SumfitError(f"To predict classes, name their column with --label. {USE_REGRESSION}")
    if budget is not None and width is not None:
        raise SumfitError("Give --budget or --width, not both: a fixed width has no budget.")
    settings = {"budget": budget, "width": width, "gamma": gamma, "seed": seed}
    how: dict[str, Any] = {"as_typed": flags.labels_as_typed, "force": force, "task": task}
    how |= {"mirror": mirror, "only_new": only_new, "dry_run": dry_run}

    def work() -> Outcome[Model]:
        before = files.open_or_start(model, flags, method, like, **settings)
        before = before.with_asked_columns(files.numbers_read_as(embeddings))
        rules = files.updated_rules(before, keep=keep, half_life=half_life, period=period)
        ruled = adjustments.set_rules(before, rules)
        columns = task_columns(before.columns, task, task_column, time_column)
        ids = files.id_column_for(before, id_column)
        more = {"uses_extra_columns": before.uses_extra_columns, "id_column": ids}
        if cluster:
            from sumfit.cluster import learn_files

            reading = files.read_options(flags, before, columns, **more)
            with progress_bar(len(data), "Learning files") as advance:
                done = learn_files(ruled.model, data, reading, cluster, Choices(**how), advance)
        else:
            rows = open_data(data, flags, before, more_columns=columns, **more)

            def track(batches: Iterable[Examples], count: int | None) -> Iterable[Examples]:
                return tracked(batches, "Learning", rows.rows if count is None else count)

            known: dict[str, Any] = {"coming": rows.coming, "ids_left_out": rows.ids_left_out}
            done = syncing.learn(ruled.model, rows, track=track, **known, **how)
        if before.blank and before.takes_cells and embeddings is None and not done.model.encoder:
            _note_how_numbers_were_read(done.model)
        return replace(done, notes=[*ruled.notes, *done.notes])

    done = save_outcome(model, work)
    rows, classes = done.facts["learned"], len(done.facts["new_classes"])
    words = f"Learned {counted(rows, 'row')} and {counted(classes, 'new class')}"
    if not done.model.learned.is_plain and (names := list(done.facts["tasks_learned"])):
        words += f" in {listed(names) if len(names) == 1 else counted(len(names), 'task')}"
    if counts := [f"{done.facts[k]:,} {w}" for k, w in _CHANGES.items() if done.facts.get(k)]:
        words += f": {', '.join(counts)}"
    if dry_run:
        words = f"Nothing was saved. It would have l{words[1:]}"
    report = change_report(model, done, words)
    return report if dry_run else report.followed_by(_advice_after_learning(model, done.model))


def _note_how_numbers_were_read(model: Model) -> None:
    """Say whether a new model took its rows for embeddings or for a table, if that is in doubt."""
    if not model.takes_cells:
        note("Rows are read as embeddings, by their direction. If they are a table's, pass --raw.")
    elif model.dim >= FEWEST_EMBEDDED and not model.columns.keys() & {"kinds", "beside"}:
        note("Rows are read as raw columns. If they are embeddings, pass --embeddings.")


def _advice_after_learning(path: str, model: Model) -> Iterator[str]:
    """Yield the accuracy to expect of a classifier that has just learned, and what to do next."""
    if len(model.classes) < 2:
        yield f"Next, give it rows of other classes: sumfit learn {files.for_a_shell(path)} FILE"
        return
    yield _accuracy_to_expect(model)
    counts, few = zip(model.classes, model.class_counts, strict=True), SMALL_CLASS_ROWS
    if small := [label for label, rows in counts if rows < few]:
        yield f"More rows would help the classes that have under {few}: {listed(small, 4)}."
    yield from files.next_commands("sumfit", path, "--input FILE")


def _accuracy_to_expect(model: Model) -> str:
    """Return a model's estimate in words. The model is saved by now, so this never raises."""
    found = None
    if estimates_accuracy(model.sums):  # which spares the other forms a solve
        with suppress(SumfitError):
            found = estimate(model)
    if not found or found.accuracy is None:
        return "It cannot tell its own accuracy."
    if found.like_chance:
        return "So far it expects to do no better than always giving the commonest label."
    is_rough = model.rows < ROUGH_ESTIMATE_ROWS
    doubt = ", but from so few rows that is only a rough guess" if is_rough else ""
    return f"It expects to get about {min(found.accuracy, 0.99):.0%} of new rows right{doubt}."


def describe(
    model: ModelPath,
    flags: DataFlags,
    classes: Annotated[
        list[str] | None,
        Argument(
            metavar="[LABEL[=TEXT]]...", help="A label with no text is described by its name."
        ),
    ] = None,
    file: Annotated[
        Path | None,
        Option(
            "--input",
            "-i",
            metavar="FILE",
            help="A table of texts and labels, or a .txt of labels.",
        ),
    ] = None,
    remove: Annotated[bool, Option("--remove", help="Remove these labels' descriptions.")] = False,
    budget: options.Budget = None,
    method: options.Method = None,
) -> Report:
    """Say in words what the classes are."""
    if bool(classes) == bool(file):
        raise SumfitError(
            "Give either the labels, as in billing='charges and invoices', or --input FILE."
        )
    texts: dict[Any, str | None] = {}
    for label, text in _labels_and_texts(classes or [], file, flags):
        label = label.strip() if isinstance(label, str) else label
        if isinstance(label, list) or label in texts:
            raise SumfitError(f"Give {quoted(label)} as one label with one description.")
        texts[label] = None if remove else text or revisions.in_words(label)

    def work() -> Outcome[Model]:
        if remove and not Location.of(model).exists():
            raise files.no_such_model(model)
        before = files.open_or_start(model, flags, method, like=None, budget=budget)
        return revisions.describe(before, texts, as_typed=flags.labels_as_typed)

    words = f"{'Removed' if remove else 'Set'} {counted(len(texts), 'description')}"
    return change_report(model, save_outcome(model, work), words)


def _labels_and_texts(
    arguments: list[str], file: Path | None, flags: DataFlags
) -> Iterator[tuple[Any, str]]:
    """Yield each label given to ``describe`` with its description, which may be empty."""
    for argument in arguments:
        label, _, text = argument.partition("=")
        yield label, text
    if file and file.suffix.lower() == ".txt":
        for batch in open_data([file], flags, None, labelled=False):
            yield from ((name, "") for name in batch.inputs)
    elif file:  # each label comes once, so they must not be refused for looking like IDs
        for batch in open_data([file], replace(flags, labels_as_typed=True), None):
            yield from zip(batch.labels or [], map(batch.kind.shown, batch.inputs), strict=True)


def forget(
    model: ModelPath,
    data: DataPaths,
    flags: DataFlags,
    force: Annotated[
        bool, Option("--force", help="Go on although the model has too many rows to check them.")
    ] = False,
    task: Annotated[
        str | None, Option(metavar="NAME", help="Take them from this task.  [default: any]")
    ] = None,
) -> Report:
    """Unlearn labelled rows, as if they had never been seen."""

    def operation(before: Model) -> Outcome[Model]:
        rows = open_data(data, replace(flags, labels_as_typed=True), before)
        batches = _in_task(with_progress(rows, "Forgetting"), task)
        return erasure.forget(before, batches, force=force)

    done = change_model(model, operation, flags)
    return change_report(model, done, f"Forgot {counted(done.facts['forgotten'], 'row')}")


def erase(
    model: ModelPath,
    flags: InputFlags,
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="[INPUT]...", help="Texts, paths of images, or data files."),
    ] = None,
    file: options.InputFile = None,
    ids: Annotated[
        list[str] | None,
        Option(
            "--id",
            metavar="ID",
            help="The ID of a row to remove. Repeat it for more. With data files, their column.",
        ),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Go on if more of a table's rows match than are given.")
    ] = False,
) -> Report:
    """Remove every trace of some inputs, or rows by their IDs."""
    file, inputs = file if ids else files.input_file(inputs, file), inputs or []
    paths = [file] if file else []
    if any(text == "-" or text.lower().endswith(DATA_SUFFIXES) for text in inputs):
        paths = list(map(Path, inputs))

    def operation(before: Model) -> Outcome[Model]:
        if ids:
            return erasure.erase(before, None, ids=_ids_to_erase(ids, inputs, paths, flags))
        if not paths:
            return erasure.erase(before, [files.typed_inputs(before, inputs)])
        rows = open_data(paths, flags, before, labelled=False)
        return erasure.erase(before, with_progress(rows, "Erasing"), force=force)

    done = change_model(model, operation, flags)
    rows, corrections = done.facts["copies"], done.facts["corrections"]
    words = f"Erased {counted(rows, 'row')} and {counted(corrections, 'correction')}"
    return replace(change_report(model, done, words), failed=bool(done.facts.get("unknown_ids")))


def _ids_to_erase(
    given: list[str], inputs: list[str], paths: list[Path], flags: DataFlags
) -> list[str]:
    """Return the IDs that ``--id`` gives, or those in the column that it names."""
    if not (inputs or paths):
        return given
    if not paths or len(given) > 1:
        raise SumfitError("Give --id before each ID, or data files and --id for their column.")
    rows = open_data(paths, replace(flags, text=given), None, labelled=False)
    return [text for batch in rows for text in batch.inputs]


def drop_ids(model: ModelPath) -> Report:
    """Remove the receipts of rows with IDs, and keep the rows."""
    done = change_model(model, erasure.drop_ids)
    return change_report(model, done, f"Dropped {counted(done.facts['dropped'], 'receipt')}")


def merge(
    model: options.MergeTarget,
    shards: options.Shards,
    force: Annotated[
        bool,
        Option("--force", help="Accept repeated rows, a narrower shard, or look-alike labels."),
    ] = False,
) -> Report:
    """Add other models to a model, creating it if it is new."""
    done = files.merge_files(Model, model, shards, partial(merging.merge, force=force))
    return change_report(model, done, f"Merged {counted(len(shards), 'model')}")


def shrink(
    model: ModelPath,
    budget: Annotated[str, Option(metavar="SIZE", help="The new budget, such as 1MiB.")],
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="FILE", help="Write a new file and leave MODEL as it is."),
    ] = None,
) -> Report:
    """Lower the budget, as if it had always been that low."""

    def work() -> Outcome[Model]:
        if output and (where := Location.of(output)).exists():
            raise SumfitError(f"{where} exists. Remove it first, or name another output.")
        return adjustments.shrink(files.open_model(Model, model), budget)

    done = save_outcome(output or model, work)
    return change_report(output or model, done, f"Lowered the budget to {budget}")


def correct(
    model: ModelPath,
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
) -> Report:
    """Give an input, and inputs like it, the right label."""
    if (given is None) == (file is None) or (given is not None and right is None):
        raise SumfitError("Give an input and its right label, or --input FILE.")

    def operation(before: Model) -> Outcome[Model]:
        if file:
            rows = list(open_data([file], flags, before))
        else:
            typed = files.typed_inputs(before, [given or ""])
            rows = [replace(typed, labels=[(right or "").strip()])]
        if undo:
            return revisions.undo_correction(before, rows)
        guards = {"new_labels": new_label, "as_typed": flags.labels_as_typed}
        return revisions.correct(before, _in_task(rows, task), **guards)

    done = change_model(model, operation, flags)
    if undo:
        return change_report(model, done, f"Undid {counted(done.facts['undone'], 'correction')}")
    words = f"Corrected {counted(done.facts['corrected'], 'input')}"
    if replaced := done.facts["replaced"]:
        words += f", and so relabelled {counted(replaced, 'learned row')}"
    return change_report(model, done, words)


def calibrate(
    model: ModelPath,
    data: DataPaths,
    flags: DataFlags,
    no_labels: Annotated[
        bool, Option("--no-labels", help="The inputs have no labels: only refine abstention.")
    ] = False,
) -> Report:
    """Tune confidence on held-out rows."""

    def operation(before: Model) -> Outcome[Model]:
        rows = open_data(data, flags, before, split="test", labelled=not no_labels)
        return adjustments.calibrate(before, with_progress(rows, "Calibrating"))

    done = change_model(model, operation, flags)
    rows, kept = done.facts["calibrated"], done.model.metadata.calibration
    words = f"Calibrated on {counted(rows, 'row')}."
    if kept and kept.errors:
        words += " predict now takes --precision" + (" and --coverage." if kept.truths else ".")
    return Report({"rows": rows}, words)


def _in_task(batches: Iterable[Examples], task: str | None) -> Iterator[Examples]:
    """Yield the batches with every row assigned to the task, if one is named."""
    for batch in batches:
        yield batch if task is None else replace(batch, tasks=[task] * len(batch))
