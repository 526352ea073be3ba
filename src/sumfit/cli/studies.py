"""The commands that work on data with no model: to prepare it, and to compare methods on it."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from typer import Argument, Option

from sumfit.cli import files, options
from sumfit.cli.files import open_data, with_progress
from sumfit.cli.options import DataFlags, DataPaths, split_names
from sumfit.data import Embedder
from sumfit.data.source import write_npz
from sumfit.display import Report, counted, note, table
from sumfit.errors import SumfitError, format_size, parse_size
from sumfit.evaluation import Scenario, Splits, planning, seeds_of
from sumfit.evaluation.results import ACCURACY, LOG_LOSS, SQUARED_ERROR, STYLES, StreamResult
from sumfit.model.model import Model
from sumfit.sums import methods, number_or_text

if TYPE_CHECKING:
    from sumfit.data.opening import Dataset


def adapt(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="The new encoder's folder.")],
    data: Annotated[list[Path], Argument(metavar="DATA...", help="Labelled texts or images.")],
    flags: DataFlags,
    epochs: Annotated[
        int | None,
        Option(metavar="N", help="Passes over the rows.  [default: 3, or more for few rows]"),
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Picks the rows that are held out.")] = 0,
) -> Report:
    """Train an encoder on your rows, to use as --backbone."""
    from sumfit.adapting import adapt_encoder  # which loads SciPy's optimisers

    rows = open_data(data, flags, None)
    facts, notes = adapt_encoder(
        rows, folder, backbone=flags.backbone, epochs=epochs, seed=seed, device=flags.device
    )
    for remark in notes:
        note(remark)
    lines = [adaptation_in_words(facts)]
    if facts["adapted"]:
        trained = counted(facts["rows"], "row")
        lines += [
            f"Wrote the encoder. Start models with --backbone {folder}, and keep it unchanged.",
            f"Its weights hold traces of {trained}, which forget and erase cannot reach.",
        ]
    return Report(facts, lines)


def adaptation_in_words(facts: dict[str, Any]) -> str:
    """Return a sentence on how an encoder did on held-out rows, before training and after."""
    return (
        f"The {facts['measure']} on {counted(facts['held_out'], 'held-out row')} was "
        f"{facts['before']:.1%} before training, and {facts['after']:.1%} after."
    )


def embed(
    data: DataPaths,
    flags: DataFlags,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .npz to write.")],
    overwrite: options.Overwrite = False,
    no_labels: Annotated[bool, Option("--no-labels", help="The inputs have no labels.")] = False,
    like: Annotated[
        str | None, Option(metavar="MODEL", help="Use this model's encoder and columns.")
    ] = None,
    cache: options.Cache = None,
) -> Report:
    """Write embeddings once, to use in place of the data."""
    files.check_output(output, (".npz",), overwrite)
    model = files.open_model(Model, like, flags) if like else None
    rows = open_data(data, flags, model, labelled=not no_labels)
    with files.embedder_for(flags, cache, model.encoder if model else None) as embedder:
        write_npz(output, map(embedder, with_progress(rows, "Embedding")), rows.rows)
    for remark in embedder.notes:
        note(remark)
    return Report({"rows": rows.rows}, f"Wrote {counted(rows.rows, 'embedding')} to {output}.")


def plan(
    data: DataPaths,
    flags: DataFlags,
    budget: Annotated[
        list[str] | None,
        Option(metavar="SIZE,SIZE", help="The budgets to try.  [default: 256KiB,1MiB,4MiB,16MiB]"),
    ] = None,
    embeddings: options.Embeddings = None,
    plot: options.Plot = None,
) -> Report:
    """Recommend a memory and a budget for your own data."""
    budgets = sorted(set(map(parse_size, split_names(budget or ["256KiB,1MiB,4MiB,16MiB"]))))
    rows = open_data(data, flags, None, uses_extra_columns=True)
    embedder = Embedder(flags.backbone, flags.device, takes_cells=True)
    train, test = planning.hold_out(with_progress(rows, "Embedding"), embedder)
    trials = planning.try_budgets(train, test, budgets, files.numbers_read_as(embeddings))
    best = planning.recommended(trials, len(test))
    tried = list(map(asdict, trials))
    if plot:
        from sumfit.evaluation.plots import plan_plot

        plan_plot(tried, asdict(best), plot)
    facts = {"held_out": len(test), "trials": tried, "recommended": asdict(best)}
    return Report(facts, _plan_lines(trials, best, len(test)))


def _plan_lines(trials: list[planning.Trial], best: planning.Trial, held_out: int) -> Iterator[str]:
    """Yield a table of the trials, and the flags that give the recommended one."""
    rows = []
    for trial in trials:
        budget, file, peak = map(format_size, (trial.budget, trial.file_bytes, trial.peak_bytes))
        rows.append([trial.memory, budget, f"{trial.accuracy:.2%}", file, peak])
    yield from table(["memory", "budget", "accuracy", "file", "peak memory"], rows)
    yield ""
    size = format_size(best.budget).replace(" ", "").replace("bytes", "")
    yield f"Recommended: --memory {best.memory} --budget {size}"
    yield f"The smallest budget within a standard error of the best, on {held_out:,} held-out rows."
    if not methods()[best.memory].form.can_forget:
        yield "That memory cannot forget single rows. If you need to, take the default."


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
    basis: options.Basis = None,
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
    return Report(found.to_dict(), _stream_lines(found, matrix), failed=bool(found.failures))


def _open_splits(
    train: Path,
    test: Path | None,
    flags: DataFlags,
    targets: list[str],
    task: str | None,
    shared_test: bool,
) -> list["Dataset"]:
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


def _stream_lines(found: StreamResult, with_matrices: bool) -> Iterator[str]:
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
