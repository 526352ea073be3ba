"""The Pareto commands that read data, and merging."""

import json
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from sumfit.cli import options
from sumfit.cli.pareto.choosing import open_pareto, show
from sumfit.cli.reading import Data, InputFlags, check_distinct, editing, names_in, with_flags
from sumfit.cli.screen import note, progress_bar, say
from sumfit.errors import SumfitError


@with_flags
def learn(
    model: options.ModelPath,
    data: options.DataPaths,
    flags: InputFlags,
    target: Annotated[str | None, Option(metavar="COL,COL", help="The numbers to predict.")] = None,
    label: Annotated[str | None, Option(metavar="COL", help="Or the classes to predict.")] = None,
    at_least: Annotated[
        float | None, Option(metavar="X", help="Predict whether the target is at least this.")
    ] = None,
    classes: Annotated[
        str | None, Option(metavar="A,B", help="Every class.  [default: those in DATA]")
    ] = None,
    task: Annotated[
        str | None,
        Option(metavar="NAME", help="The task of all rows.  [default: each file's name]"),
    ] = None,
    task_column: Annotated[str | None, Option(metavar="COL", help="Each row's task.")] = None,
    unnamed: Annotated[
        bool, Option("--unnamed", help="Fold each file into one summary of fixed size.")
    ] = False,
    weight: Annotated[float, Option(metavar="X", help="Multiplies every row's weight.")] = 1.0,
    weight_column: Annotated[str | None, Option(metavar="COL", help="Each row's weight.")] = None,
    basis: Annotated[
        str | None, Option(metavar="NAME", help="poly:DEGREE, fourier:COUNT or radial:COUNT.")
    ] = None,
    loss: Annotated[
        str | None, Option(metavar="NAME", help="squared, logistic or huber:DELTA.")
    ] = None,
    ridge: Annotated[float | None, Option(metavar="X", help="The ridge penalty.")] = None,
    decay: Annotated[
        float | None, Option(metavar="X", help="Multiplies the weight of earlier unnamed files.")
    ] = None,
    anchor: Annotated[str | None, Option(metavar="NAME", help="joint or own.")] = None,
    like: Annotated[
        Path | None, Option(metavar="MODEL", help="Start a shard to be merged into this model.")
    ] = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Learn tasks, creating the model if it is new."""
    from sumfit.data.tasks import TaskReader
    from sumfit.learners.pareto import learning
    from sumfit.learners.pareto.settings import ParetoSettings, non_negative

    if bool(task) + bool(task_column) + unnamed > 1:
        raise SumfitError("Give only one of --task, --task-column and --unnamed.")
    stems = [path.stem for path in data]
    if not (task or task_column or unnamed) and len(set(stems)) < len(stems):
        raise SumfitError(
            f"Two files are named {max(stems, key=stems.count)}, so they would be one task. Learn "
            "each with its own --task."
        )
    asked: dict[str, Any] = {"loss": loss, "ridge": ridge, "decay": decay, "anchor": anchor}
    asked = {name: value for name, value in asked.items() if value is not None}
    with editing(model):
        if like and model.exists():
            raise SumfitError(f"{model} exists, and --like starts a new model. Leave it out.")
        current = open_pareto(like or model) if like or model.exists() else None
        recorded = current.columns if current else {}
        named_tasks = bool(task or unnamed)
        reader = TaskReader.of(
            recorded, names_in(target), label, at_least, weight_column, task_column, named_tasks
        )
        inputs = flags.columns(recorded)
        reading = flags.reading(
            columns=inputs | reader.columns, labelled=bool(reader.label), numeric=True
        )
        rows = Data(data, reading, current.space.classes if current else (), as_typed=False)
        if current:
            settings = ParetoSettings.of(**current.settings.record() | asked)
            fixed = basis or current.space.basis.name
            current = learning.continued(
                current, settings, reader.classifies, fixed, backbone, device
            )
        else:
            usual = {"loss": "logistic" if reader.classifies else "squared"}
            settings = ParetoSettings.of(reader.classifies, **usual | asked)
        known = (
            [False, True] if reader.at_least is not None else names_in(classes) or list(rows.labels)
        )
        if classes:
            learning.check_classes(current, settings, known)
        earlier = set(map(str, current.tasks)) if current and not like else set()
        shard = learning.emptied(current) if current and like else None
        with progress_bar(rows.rows, "Learning") as advance:
            for path, source in zip(data, rows.sources, strict=True):
                own = None if unnamed else task or path.stem
                for number, (name, examples, weights) in enumerate(reader.batches(source, own)):
                    if current is None:
                        current, examples = learning.started(
                            settings, examples, basis, known, backbone, device
                        )
                    if str(name) in earlier:
                        earlier.remove(str(name))
                        note(f"{path}: adding to the task {name}, which the model already has")
                    batch = learning.batch_of(
                        current, examples, weights * non_negative("weight", weight)
                    )
                    summary = learning.summarised(current, batch)
                    current = learning.with_batch(current, name, summary, decays=number == 0)
                    shard = shard and learning.with_batch(shard, name, summary, decays=number == 0)
                    advance(len(examples))
        final = shard or current
        assert final is not None  # the survey refuses data without rows
        final.save(model)
    show(final, as_json)


@with_flags
def predict(
    model: options.ModelPath,
    data: options.DataPaths,
    flags: InputFlags,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Print a prediction for each row."""
    from sumfit.core.arrays import softmax
    from sumfit.learners.pareto.model import logits_of

    opened = replace(open_pareto(model), device=device)
    reading = flags.reading(
        columns=flags.columns(opened.columns), labelled=False, split="test", numeric=True
    )
    answers: list[Any] = []
    for part in chain(*Data(data, reading).sources):
        scores = opened.scores(part)
        if opened.settings.classifies:
            chances = softmax(logits_of(scores))
            found = [
                {"label": opened.space.classes[p.argmax()], "confidence": p.max()} for p in chances
            ]
            lines = [f"{answer['confidence']:6.1%}  {answer['label']}" for answer in found]
        else:
            found = (scores[:, 0] if opened.space.outputs == 1 else scores).tolist()
            lines = [",".join(map(repr, row)) for row in scores.tolist()]
        if as_json:
            answers += found
        for line in [] if as_json else lines:
            say(line)
    if as_json:
        print(json.dumps({"predictions": answers}))


def merge(
    model: Annotated[Path, Argument(metavar="MODEL", help="The model to add to, or to create.")],
    shards: Annotated[list[Path], Argument(metavar="SHARD...", help="The models to add.")],
    as_json: options.Json = False,
) -> None:
    """Add the tasks of models fitted apart. Tasks of one name are pooled."""
    from sumfit.learners.pareto import learning

    check_distinct([model, *shards])
    with editing(model):
        first, *others = [model, *shards] if model.exists() else shards
        merged = open_pareto(first)
        for path in others:
            shard = open_pareto(path)
            for name in shard.tasks.keys() & merged.tasks.keys():
                note(f"{path}: adding to the task {name}, which the model already has")
            try:
                merged = learning.merge(merged, shard)
            except SumfitError as error:
                raise SumfitError(f"{first} and {path}: {error}") from None
        merged.save(model)
    show(merged, as_json)
