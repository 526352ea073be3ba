"""The commands for experiments: embedding once, and comparing methods and budgets."""

import json
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sumfit.cli import options
from sumfit.cli.adapt_command import outcome_of
from sumfit.cli.model_files import open_model
from sumfit.cli.options import DataFlags, check_output, names_in, with_flags
from sumfit.cli.screen import note, result, say, table, tracked
from sumfit.display import counted, progress_bar
from sumfit.errors import SumfitError


@with_flags
def embed(
    data: options.DataPaths,
    flags: DataFlags,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .npz to write.")],
    overwrite: options.Overwrite = False,
    no_labels: Annotated[bool, Option("--no-labels", help="The inputs have no labels.")] = False,
    like: Annotated[
        str | None, Option(metavar="MODEL", help="Use this model's encoder and columns.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write embeddings once, to use in place of the data."""
    from sumfit.data.examples import Embedder
    from sumfit.data.npz import write_npz
    from sumfit.model.model import Model

    check_output(output, (".npz",), overwrite)
    model = open_model(Model, like, flags) if like else None
    rows = flags.dataset(data, model, labelled=not no_labels)
    embedder = Embedder(flags.backbone, flags.device, model.encoder if model else None)
    write_npz(output, map(embedder, tracked(rows, "Embedding", rows.rows)), rows.rows)
    for remark in embedder.notes:
        note(remark)
    result({"rows": rows.rows}, as_json, f"Wrote {counted(rows.rows, 'embedding')} to {output}.")


@with_flags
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
    as_json: options.Json = False,
) -> None:
    """Measure forgetting, task by task, for several methods."""
    from sumfit.evaluation import comparison
    from sumfit.evaluation.plots import check_plot_path
    from sumfit.evaluation.splits import AdaptedSplits, Splits

    if class_order and order_seed is not None:
        raise SumfitError("Give --class-order or --order-seed, not both.")
    # A paper's list may be pasted with its brackets.
    order = names_in(
        [given.strip().removeprefix("[").removesuffix("]") for given in class_order or []]
    )
    names = names_in(method)
    makers = comparison.makers_of(names or comparison.DEFAULT_METHODS)
    if plot:
        check_plot_path(plot)
    columns = {"task": task} if task else {}
    learning = flags.dataset([train], None, more_columns=columns)
    if test is None and not learning.sources[0].has_test_rows:
        raise SumfitError(f"{train} has no X_test and y_test. Name the test data after it.")
    as_typed = replace(flags, labels_as_typed=True)
    columns = {**learning.sources[0].roles, **columns}
    testing = as_typed.dataset([test or train], None, more_columns=columns, split="test")
    parts = (
        tracked(rows, "Reading" if adapt else "Embedding", rows.rows)
        for rows in (learning, testing)
    )
    splits = (AdaptedSplits if adapt else Splits)(
        *parts, backbone=flags.backbone, device=flags.device
    )
    orders = comparison.task_orders(splits, seeds, order or order_seed, tasks, base, increment)
    count = len(orders[0].members)
    found = comparison.compare(splits, makers, orders)
    if plot:
        found.plot(plot)
    if as_json:
        print(json.dumps(found.to_dict()))
        return
    for report in found.adaptations:
        kept = "" if report["adapted"] else " The encoder stays as it was."
        say(f"First task: {outcome_of(report)}{kept}")
    say(f"{counted(count, 'task')}, mean ± deviation over {counted(seeds, 'seed')}")
    print(found.table())
    for title in makers if matrix else []:
        say()
        say(f"{title}: accuracy % on each task (columns) after each task (rows)")
        cells = [[f"{100 * a:.1f}" if a == a else "" for a in row] for row in found.matrix(title)]
        table(["", *map(str, range(1, count + 1))], [[n, *row] for n, row in enumerate(cells, 1)])


@with_flags
def plan(
    data: options.DataPaths,
    flags: DataFlags,
    budget: Annotated[
        list[str] | None,
        Option(metavar="SIZE,SIZE", help="The budgets to try.  [default: 256KiB,1MiB,4MiB,16MiB]"),
    ] = None,
    embeddings: options.Embeddings = None,
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Recommend a memory and a budget for your own data."""
    from sumfit.core.budget import format_size, parse_size
    from sumfit.core.forms import methods
    from sumfit.data.examples import Embedder
    from sumfit.evaluation import planning
    from sumfit.evaluation.plots import check_plot_path, plan_plot

    budgets = sorted(set(map(parse_size, names_in(budget or ["256KiB,1MiB,4MiB,16MiB"]))))
    if plot:
        check_plot_path(plot)
    dataset = flags.dataset(data, None, mixes=True)
    embedder, asked = (
        Embedder(flags.backbone, flags.device, takes_cells=True),
        options.asked_reading(embeddings),
    )
    train, test = planning.split(tracked(dataset, "Embedding", dataset.rows), embedder)
    memories, trials = planning.memories_for(train, asked), []
    with progress_bar(len(memories) * len(budgets), "Trying") as advance:
        for memory, size in product(memories, budgets):
            found = planning.trial(train, test, memory, size, asked)
            if isinstance(found, planning.Trial):
                trials.append(found)
            else:
                note(f"{memory}: {found}")
            advance(1)
    if not trials:
        raise SumfitError("No budget is large enough. Give a larger --budget.")
    count = len(test)
    best = planning.recommended(trials, count)
    tried = list(map(asdict, trials))
    if plot:
        plan_plot(tried, asdict(best), plot)
    if as_json:
        print(json.dumps({"held_out": count, "trials": tried, "recommended": asdict(best)}))
        return
    cells = [
        [
            t.memory,
            format_size(t.budget),
            f"{t.accuracy:.2%}",
            *map(format_size, (t.file_bytes, t.peak_bytes)),
        ]
        for t in trials
    ]
    table(["memory", "budget", "accuracy", "file", "peak memory"], cells)
    say()
    size_text = format_size(best.budget).replace(" ", "").replace("bytes", "")
    say(f"Recommended: --memory {best.memory} --budget {size_text}")
    say(f"The smallest budget within a standard error of the best, on {count:,} held-out rows.")
    if not methods()[best.memory].can_forget:
        say("That memory cannot forget single rows. If you need to, take the default.")
