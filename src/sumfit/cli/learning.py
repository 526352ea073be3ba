"""The commands that change a model. Each holds the file's lock from reading it to saving it."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sumfit.cli import options
from sumfit.cli.reading import Data, DataFlags, check_distinct, editing, open_model, with_flags
from sumfit.cli.screen import counted, note, progress_bar, result
from sumfit.errors import SumfitError, listed

if TYPE_CHECKING:
    from sumfit.learners.model import Model


@with_flags
def learn(
    model: options.ModelPath,
    data: options.DataPaths,
    flags: DataFlags,
    budget: Annotated[
        str | None, Option(metavar="SIZE", help="The most the file may take.  [default: 16MiB]")
    ] = None,
    width: Annotated[
        int | None, Option(metavar="N", help="Fix the number of features, in place of a budget.")
    ] = None,
    method: Annotated[
        str | None,
        Option(
            "--method",
            "--memory",
            metavar="NAME",
            help="exact, compact, acil, ranpac, ranpac-linear or ranpac-ncm.  [default: exact]",
        ),
    ] = None,
    gamma: Annotated[
        float | None, Option(metavar="X", help="ACIL's ridge penalty.  [default: 0.1]")
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="Picks the random features.  [default: 0]")
    ] = None,
    cluster: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Spread the files over Dask: an address, or local."),
    ] = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Learn labelled rows, creating the model if it is new."""
    from sumfit.learners import learning
    from sumfit.learners.model import Model
    from sumfit.learners.settings import Settings

    asked: dict[str, Any] = {
        "method": method,
        "budget": budget,
        "width": width,
        "gamma": gamma,
        "seed": seed,
    }
    asked = {name: value for name, value in asked.items() if value is not None}
    if budget is not None and width is not None:
        raise SumfitError("Give --budget or --width, not both: a fixed width has no budget.")
    with editing(model):
        if model.exists():
            before = open_model(model, device)
            own: dict[str, Any] = asdict(before.settings) | ({"width": None} if budget else {})
            own = own if method in (None, own["method"]) else {}
            before = learning.continued(before, Settings.of(**own | asked), backbone)
        else:
            before = Model(Settings.of(**asked), device=device)
        if cluster:
            from sumfit.cluster.learning import learn_files

            check_distinct(data)
            how = flags.for_classifier(before), flags.labels_as_typed, backbone, cluster
            with progress_bar(len(data), "Learning files") as advance:
                after = learn_files(before, data, *how, advance)
        else:
            rows = Data.of(data, flags, before)
            for source in rows.sources:
                learning.check_vouched(source.name, next(iter(source)), before, backbone)
            after = learning.learn(before, rows.parts("Learning"), backbone, rows.labels)
        after.save(model)
    new = sorted(set(after.labels) - set(before.labels))
    if back := before.retired - after.retired:
        note(f"No longer retired, with their earlier rows: {listed(sorted(back))}")
    learned = after.learned.tally.rows - (before.learned.tally.rows if before.summary else 0)
    done = f"Learned {counted(learned, 'row')} and {counted(len(new), 'new class')}"
    report(model, after, as_json, done, learned=learned, new_classes=new)


@with_flags
def forget(
    model: options.ModelPath,
    data: options.DataPaths,
    flags: DataFlags,
    force: Annotated[
        bool, Option("--force", help="Go on unchecked if the model keeps no fingerprints.")
    ] = False,
    backbone: options.Backbone = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Unlearn rows, as if they had never been seen."""
    from sumfit.learners import learning

    with editing(model):
        before = open_model(model, device, backbone)
        rows = Data.of(data, replace(flags, labels_as_typed=True), before)
        after = learning.forget(before, rows.parts("Forgetting"), force)
        after.save(model)
    report(model, after, as_json, f"Forgot {counted(rows.rows, 'row')}", forgotten=rows.rows)


def merge(
    model: Annotated[Path, Argument(metavar="MODEL", help="The model to add to, or to create.")],
    shards: Annotated[list[Path], Argument(metavar="SHARD...", help="The models to add.")],
    force: Annotated[
        bool, Option("--force", help="Accept a shard that narrows the model, or repeats its rows.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Add other models to a model, creating it if it is new."""
    from sumfit.learners import merging

    check_distinct([model, *shards])
    with editing(model):
        first, *others = [model, *shards] if model.exists() else shards
        merged = open_model(first)
        for path in others:
            shard = open_model(path)
            try:
                if not force:
                    merging.check_harmless(merged, shard)
                merged = merging.merge(merged, shard)
            except SumfitError as error:
                raise SumfitError(f"{first} and {path}: {error}") from None
        merged.save(model)
    report(model, merged, as_json, f"Merged {counted(len(shards), 'model')}", merged=len(shards))


def shrink(
    model: options.ModelPath,
    budget: Annotated[str, Option(metavar="SIZE", help="The new budget, such as 1MiB.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write a new file and leave MODEL as it is.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Lower the budget, as if it had always been that low."""
    from sumfit.learners import learning

    target = output or model
    with editing(target):
        if output and output.exists():
            raise SumfitError(f"{output} exists. Remove it first, or name another output.")
        before = open_model(model)
        after = learning.shrink(before, budget)
        after.save(target)
    report(target, after, as_json, f"Shrank from width {before.learned.width:,}")


def report(path: Path, model: "Model", as_json: bool, done: str, **facts: Any) -> None:
    from sumfit.core.budget import format_size
    from sumfit.learners.facts import outline

    facts |= outline(model) | {"bytes": path.stat().st_size}
    result(
        facts,
        as_json,
        f"{done}. {path} now has {counted(facts['rows'], 'row')} in "
        f"{counted(len(facts['classes']), 'class')}, at width {facts['width']:,}, "
        f"in {format_size(facts['bytes'])}.",
    )
