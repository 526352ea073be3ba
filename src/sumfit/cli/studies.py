"""The commands that work on data before there is a model: to prepare it, and to plan for it."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sumfit.cli import files, options
from sumfit.cli.files import open_data, with_progress
from sumfit.cli.options import DataFlags, DataPaths, split_names
from sumfit.data.examples import Embedder
from sumfit.data.source import write_npz
from sumfit.display import Report, counted, note, table
from sumfit.errors import format_size, parse_size
from sumfit.evaluation import planning
from sumfit.model.model import Model
from sumfit.sums import methods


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
