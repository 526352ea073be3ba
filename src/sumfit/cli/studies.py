"""The commands that work on data before there is a model: to prepare it, and to compare methods."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sumfit.cli import files, options
from sumfit.cli.files import open_data, with_progress
from sumfit.cli.options import DataFlags, DataPaths, split_names
from sumfit.data.examples import Embedder
from sumfit.data.source import write_npz
from sumfit.display import Report, counted, note, table
from sumfit.errors import SumfitError, format_size, parse_size
from sumfit.evaluation import planning
from sumfit.evaluation.splits import Splits, task_orders
from sumfit.model.model import Model
from sumfit.sums import methods

if TYPE_CHECKING:
    from sumfit.evaluation.comparison import StreamResult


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
    """Train an encoder on your rows, for models to use as --backbone."""
    from sumfit.adapting import adapt_encoder  # which loads SciPy's optimisers

    rows = open_data(data, flags, None)
    facts, notes = adapt_encoder(
        rows, folder, backbone=flags.backbone, epochs=epochs, seed=seed, device=flags.device
    )
    for remark in notes:
        note(remark)
    lines = [_adaptation_in_words(facts)]
    if facts["adapted"]:
        trained = counted(facts["rows"], "row")
        lines += [
            f"Wrote the encoder. Start models with --backbone {folder}, and keep it unchanged.",
            f"Its weights hold traces of {trained}, which forget and erase cannot reach.",
        ]
    return Report(facts, lines)


def _adaptation_in_words(facts: dict[str, Any]) -> str:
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
) -> Report:
    """Write embeddings once, to use in place of the data."""
    files.check_output(output, (".npz",), overwrite)
    model = files.open_model(Model, like, flags) if like else None
    rows = open_data(data, flags, model, labelled=not no_labels)
    embedder = Embedder(flags.backbone, flags.device, model.encoder if model else None)
    write_npz(output, map(embedder, with_progress(rows, "Embedding")), rows.rows)
    for remark in embedder.notes:
        note(remark)
    return Report({"rows": rows.rows}, f"Wrote {counted(rows.rows, 'embedding')} to {output}.")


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
            help="Any method that learn takes, or the references sgd and joint, with any "
            "options, as in ranpac:width=2000.  [default: exact,sgd,joint]",
        ),
    ] = None,
    tasks: Annotated[int | None, Option(metavar="N", help="How many tasks.  [default: 10]")] = None,
    base: Annotated[int | None, Option(metavar="N", help="Classes in the first task.")] = None,
    increment: Annotated[
        int | None, Option(metavar="N", help="Classes in each later task.")
    ] = None,
    task: Annotated[
        str | None, Option("--task-column", metavar="COL", help="Take the tasks from a column.")
    ] = None,
    seeds: Annotated[int, Option(metavar="N", help="How many class orders and seeds.")] = 3,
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
    matrix: Annotated[bool, Option("--matrix", help="Print each accuracy matrix too.")] = False,
    plot: options.Plot = None,
) -> Report:
    """Measure forgetting, task by task, for several methods."""
    from sumfit.evaluation import comparison  # which loads scikit-learn

    if class_order and order_seed is not None:
        raise SumfitError("Give --class-order or --order-seed, not both.")
    # A paper's list may be pasted with its brackets.
    lists = [text.strip().removeprefix("[").removesuffix("]") for text in class_order or []]
    factories = comparison.factories_for(split_names(method) or comparison.DEFAULT_METHODS)
    columns = {"task": task} if task else {}
    train_rows = open_data([train], flags, None, more_columns=columns)
    if test is None and not train_rows.sources[0].has_test_rows:
        raise SumfitError(f"{train} has no X_test and y_test. Name the test data after it.")
    columns = {**train_rows.sources[0].roles, **columns}
    test_flags = replace(flags, labels_as_typed=True)
    test_rows = open_data([test or train], test_flags, None, more_columns=columns, split="test")
    doing = "Reading" if adapt else "Embedding"
    batches = [with_progress(train_rows, doing), with_progress(test_rows, doing)]
    splits = Splits(batches, flags.backbone, flags.device, adapt)
    orders = task_orders(splits, seeds, split_names(lists) or order_seed, tasks, base, increment)
    found = comparison.compare(splits, factories, orders)
    if plot:
        found.plot(plot)
    return Report(found.to_dict(), _stream_lines(found, matrix))


def _stream_lines(found: "StreamResult", with_matrices: bool) -> Iterator[str]:
    """Yield the table that compares the methods, and perhaps the accuracy matrix of each."""
    for facts in found.adaptations:
        unchanged = "" if facts["adapted"] else " The encoder stays as it was."
        yield f"First task: {_adaptation_in_words(facts)}{unchanged}"
    seeds, tasks = len(found.tasks), len(found.tasks[0])
    yield f"{counted(tasks, 'task')}, mean ± deviation over {counted(seeds, 'seed')}"
    yield from found.table().split("\n")
    for title in found.runs if with_matrices else []:
        yield ""
        yield f"{title}: accuracy % on each task (columns) after each task (rows)"
        rows = [
            [after, *(f"{100 * share:.1f}" for share in row[:after]), *[""] * (tasks - after)]
            for after, row in enumerate(found.matrix(title), 1)
        ]
        yield from table(["", *map(str, range(1, tasks + 1))], rows)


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
