"""The commands for experiments: embedding once, and comparing methods and budgets."""

import json
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sumfit.cli import options
from sumfit.cli.reading import Data, DataFlags, check_output, names_in, with_flags
from sumfit.cli.screen import counted, note, progress_bar, result, say, table
from sumfit.errors import SumfitError


@with_flags
def embed(
    data: options.DataPaths,
    flags: DataFlags,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .npz to write.")],
    overwrite: options.Overwrite = False,
    no_labels: Annotated[bool, Option("--no-labels", help="The inputs have no labels.")] = False,
    backbone: options.Backbone = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Write embeddings once, to use in place of the data."""
    from sumfit.data.npz import write_npz
    from sumfit.learners.embedding import Embedder

    check_output(output, (".npz",), overwrite)
    rows = Data.of(data, flags, None, labelled=not no_labels)
    write_npz(output, map(Embedder(backbone, device), rows.parts("Embedding")), rows.rows)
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
            help="exact, compact, acil, ranpac, ranpac-linear, ranpac-ncm, sgd or joint, with any "
            "settings, as in ranpac:width=2000.  [default: exact,sgd,joint]",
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
    matrix: Annotated[bool, Option("--matrix", help="Print each accuracy matrix too.")] = False,
    plot: options.Plot = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Learn task by task with several methods, and measure forgetting."""
    from sumfit.evaluation import streams
    from sumfit.evaluation.plots import check_plot_path

    names = names_in(",".join(method or []))
    makers = streams.makers_of(names or streams.DEFAULT_METHODS)
    if plot:
        check_plot_path(plot)
    learning = Data.of([train], flags, None, task=task)
    if test is None and not learning.sources[0].has_test_rows:
        raise SumfitError(f"{train} has no X_test and y_test. Name the test data after it.")
    testing = Data.of(
        [test or train], replace(flags, labels_as_typed=True), None, "test", task=task
    )
    known, unseen = streams.embed_splits(
        learning.parts("Embedding"), testing.parts("Embedding"), backbone=backbone, device=device
    )
    orders = streams.task_orders(known, unseen, seeds, tasks, base, increment)
    count = len(orders[0].members)
    with progress_bar(len(makers) * seeds * count, "Learning tasks") as advance:
        found = streams.compare(known, unseen, makers, orders, advance)
    if plot:
        found.plot(plot)
    if as_json:
        print(json.dumps(found.to_dict()))
        return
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
    plot: options.Plot = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Try each memory at each budget on your own data, and recommend one."""
    from sumfit.core.budget import format_size, parse_size
    from sumfit.evaluation import planning
    from sumfit.evaluation.plots import check_plot_path, plan_plot
    from sumfit.evaluation.streams import embed_splits
    from sumfit.learners.settings import MEMORIES

    budgets = sorted(set(map(parse_size, names_in(",".join(budget or ["256KiB,1MiB,4MiB,16MiB"])))))
    if plot:
        check_plot_path(plot)
    (rows,) = embed_splits(
        Data.of(data, flags, None).parts("Embedding"), backbone=backbone, device=device
    )
    held, trials = planning.held_out(rows.y), []
    with progress_bar(len(MEMORIES) * len(budgets), "Trying") as advance:
        for memory, size in product(MEMORIES, budgets):
            found = planning.trial(rows, held, memory, size)
            if isinstance(found, planning.Trial):
                trials.append(found)
            else:
                note(f"{memory}: {found}")
            advance(1)
    if not trials:
        raise SumfitError("No budget is large enough. Give a larger --budget.")
    count = int(held.sum())
    best = planning.recommended(trials, count)
    if plot:
        plan_plot(trials, best, plot)
    if as_json:
        print(
            json.dumps(
                {
                    "held_out": count,
                    "trials": list(map(asdict, trials)),
                    "recommended": asdict(best),
                }
            )
        )
        return
    table(
        ["memory", "budget", "accuracy", "file", "peak memory"],
        [
            [
                t.memory,
                format_size(t.budget),
                f"{t.accuracy:.2%}",
                format_size(t.file_bytes),
                format_size(t.peak_bytes),
            ]
            for t in trials
        ],
    )
    say()
    size_text = format_size(best.budget).replace(" ", "").replace("bytes", "")
    say(f"Recommended: --memory {best.memory} --budget {size_text}")
    say(f"The smallest budget within a standard error of the best, on {count:,} held-out rows.")
    if best.memory == "compact":
        say("Compact memory cannot forget single rows. If you need that, take exact.")
