"""The command ``stream``, which compares methods on a sequence of tasks."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from sumfit.cli import files, options
from sumfit.cli.options import DataFlags, split_names
from sumfit.cli.studies import adaptation_in_words
from sumfit.data.opening import Dataset
from sumfit.display import Report, counted, note, table
from sumfit.errors import SumfitError
from sumfit.evaluation.results import ACCURACY, LOG_LOSS, SQUARED_ERROR, STYLES, StreamResult
from sumfit.evaluation.scenarios import Scenario, seeds_of
from sumfit.evaluation.splits import Splits
from sumfit.sums import number_or_text


def stream(
    train: Annotated[Path, Argument(metavar="TRAIN", help="The rows to learn.")],
    flags: DataFlags,
    test: Annotated[
        Path | None, Argument(metavar="TEST", help="The rows to test on, if not in TRAIN's .npz.")
    ] = None,
    method: Annotated[
        list[str] | None,
        Option(
            metavar="NAME,NAME",
            help="Any method that learn takes, pareto, or the references sgd, replay and joint, "
            "with any options, as in ranpac:width=2000.  [default: exact or pareto, sgd, joint]",
        ),
    ] = None,
    budget: Annotated[
        list[str] | None,
        Option(metavar="SIZE,SIZE", help="What every method may keep. Several are swept."),
    ] = None,
    target: Annotated[
        list[str] | None, Option(metavar="COL,COL", help="Predict these numbers, and no label.")
    ] = None,
    log_loss: Annotated[bool, Option("--log-loss", help="Measure that, not accuracy.")] = False,
    basis: Annotated[
        str | None, Option(metavar="NAME", help="poly:DEGREE, fourier:COUNT or radial:COUNT.")
    ] = None,
    tasks: Annotated[int | None, Option(metavar="N", help="How many tasks.  [default: 10]")] = None,
    base: Annotated[int | None, Option(metavar="N", help="Classes in the first task.")] = None,
    increment: Annotated[
        int | None, Option(metavar="N", help="Classes in each later task.")
    ] = None,
    task: Annotated[
        str | None,
        Option(
            "--task-column", metavar="COL", help="Of tasks. If TEST lacks it, see --shared-test."
        ),
    ] = None,
    shared_test: Annotated[
        bool, Option("--shared-test", help="Test on all the test rows after every task.")
    ] = False,
    blur: Annotated[
        float, Option(metavar="SHARE", help="Move this share of the rows to other tasks.")
    ] = 0.0,
    imbalance: Annotated[
        float, Option(metavar="X", help="Cut the classes to a tail, from n rows to n / X.")
    ] = 1.0,
    seeds: Annotated[
        str, Option(metavar="N", help="How many runs, or their seeds, as in 1,2,3 or 7,.")
    ] = "3",
    class_order: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="The classes in order, by name or by number from 0."),
    ] = None,
    order_seed: Annotated[
        int | None, Option(metavar="N", help="Or shuffle them as papers do with a seed like 1993.")
    ] = None,
    adapt: Annotated[
        bool, Option("--adapt", help="Adapt the encoder on the first task, then freeze it.")
    ] = False,
    cache: options.Cache = None,
    matrix: Annotated[bool, Option("--matrix", help="Print each method's matrix too.")] = False,
    output: Annotated[
        list[Path] | None,
        Option("--output", "-o", metavar="FILE", help="Write a .csv, .md, .tex or .json too."),
    ] = None,
    overwrite: options.Overwrite = False,
    plot: options.Plot = None,
) -> Report:
    """Measure forgetting, task by task, for several methods."""
    from sumfit.evaluation import comparison, learners  # which load scikit-learn

    for path in output or []:
        files.check_output(path, (*STYLES,), overwrite)
    if class_order and order_seed is not None:
        raise SumfitError("Give --class-order or --order-seed, not both.")
    if target and (log_loss or flags.label):
        raise SumfitError("--target makes it a regression, so leave out --label and --log-loss.")
    measure = SQUARED_ERROR if target else LOG_LOSS if log_loss else ACCURACY
    names = split_names(method) or comparison.default_methods(measure)
    methods = learners.methods_of(names, split_names(budget))
    # A paper's list may be pasted with its brackets.
    lists = [text.strip().removeprefix("[").removesuffix("]") for text in class_order or []]
    order = split_names(lists) or order_seed
    scenario = Scenario(tasks, base, increment, order, blur, imbalance, shared_test)
    numbers = [number_or_text(text) for text in seeds.rstrip(",").split(",")]
    chosen_seeds = seeds_of(numbers if "," in seeds else numbers[0])

    datasets = _open_splits(train, test, flags, split_names(target), task, shared_test)
    doing = "Reading" if adapt else "Embedding"
    with files.embedder_for(flags, cache) as embedder:
        batches = [files.with_progress(rows, doing, logs=True) for rows in datasets]
        splits = Splits(batches, embedder, adapt, basis)
    found = comparison.compare(splits, methods, scenario, chosen_seeds, measure)
    for path in output or []:
        found.save(path)
    if plot:
        found.plot(plot)
    for title, why in found.failures.items():
        note(f"{title} failed. {why}")
    return Report(found.to_dict(), _lines(found, matrix), failed=bool(found.failures))


def _open_splits(
    train: Path,
    test: Path | None,
    flags: DataFlags,
    targets: list[str],
    task: str | None,
    shared_test: bool,
) -> list[Dataset]:
    """Open the training rows, and the test rows with their columns. Shared ones need no task."""
    columns: dict[str, Any] = {"task": task, "values": targets}
    columns = {role: names for role, names in columns.items() if names}
    train_rows = files.open_data([train], flags, None, more_columns=columns, labelled=not targets)
    if test is None and not train_rows.sources[0].has_test_rows:
        raise SumfitError(
            f"{train} has no test rows, as an .npz may in X_test. Name a file of them after it."
        )
    columns = {**train_rows.sources[0].roles, **columns}
    if shared_test:
        columns.pop("task", None)
    how: dict[str, Any] = {"more_columns": columns, "labelled": not targets, "split": "test"}
    as_typed = replace(flags, labels_as_typed=True)
    return [train_rows, files.open_data([test or train], as_typed, None, **how)]


def _lines(found: StreamResult, with_matrices: bool) -> Iterator[str]:
    """Yield the table that compares the methods, and perhaps the matrix of each."""
    for facts in found.adaptations:
        unchanged = "" if facts["adapted"] else " The encoder stays as it was."
        yield f"First task: {adaptation_in_words(facts)}{unchanged}"
    seeds, is_accuracy = len(found.tasks), found.setup["measure"] == ACCURACY
    runs = f"mean ± sample deviation over {seeds} seeds" if seeds > 1 else "one seed"
    yield f"{counted(len(found.tasks[0]), 'task')}, {runs}"
    yield from found.table().split("\n")

    def cell(value: float) -> str:
        return "" if np.isnan(value) else f"{100 * value:.1f}" if is_accuracy else f"{value:.4g}"

    tested = "all test rows" if found.setup["shared_test"] else "each task (columns)"
    for title in found.runs if with_matrices else []:
        yield ""
        yield f"{title}: {'accuracy %' if is_accuracy else 'loss'} on {tested} after each task"
        matrix = found.matrix(title)
        rows = [[after, *map(cell, row)] for after, row in enumerate(matrix, 1)]
        yield from table(["", *map(str, range(1, matrix.shape[1] + 1))], rows)
