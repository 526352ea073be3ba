"""Opening the data and the models that a command names, and saving what it changes."""

import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sumfit.cli.options import DataFlags, split_names
from sumfit.data import Embedder, Examples
from sumfit.data.columns import EMBEDDINGS, RAW
from sumfit.data.source import ReadOptions, choose_columns
from sumfit.display import Report, counted, note, tracked
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import COLUMN_KINDS, TEXT
from sumfit.errors import SumfitError, format_size
from sumfit.model import BaseModel, M, Outcome
from sumfit.model.embedding_cache import EmbeddingCache
from sumfit.model.model import Model
from sumfit.model.tasks import TaskRules
from sumfit.operations.reports import outline
from sumfit.operations.starting import without_rows
from sumfit.storage import Location
from sumfit.sums import Settings, number_or_text

if TYPE_CHECKING:
    from sumfit.data.opening import Dataset

NO_FLAGS = DataFlags()


def read_options(
    flags: DataFlags, model: BaseModel | None, more_columns: Mapping[str, Any] = {}, **more: Any
) -> ReadOptions:
    """Return how to read files: by the flags and, where they are silent, as the model recorded.

    Columns are chosen, or refused, by ``choose_columns``. ``more_columns`` names columns for other
    roles, and ``more`` is other fields of the result.
    """
    recorded = model.columns if model else {}
    features = split_names(flags.features)
    columns = choose_columns(
        recorded, label=flags.label, text=flags.text, image=flags.image, features=features
    )
    return ReadOptions(
        {**columns, **more_columns},
        flags.column_kinds(),
        is_new=model is None or model.blank,
        encoding=flags.encoding,
        delimiter=flags.delimiter,
        decimal=flags.decimal,
        has_header=flags.has_header,
        sheet=flags.sheet,
        no_quoting=flags.no_quoting,
        separator=flags.label_separator,
        **more,
    ).as_recorded(recorded)


def open_data(
    paths: list[Path], flags: DataFlags, model: BaseModel | None, classes: Any = (), **how: Any
) -> "Dataset":
    """Open and check data files, and say how each was read.

    ``classes`` are a Pareto model's, and ``how`` is further arguments of ``read_options``.
    """
    from sumfit.data.opening import Dataset  # which loads Arrow

    known = model.labels if isinstance(model, Model) else classes
    return Dataset(paths, read_options(flags, model, **how), known, flags.labels_as_typed, note)


def id_column_for(model: Model, given: str | None) -> str | None:
    """Return the column of IDs that ``--id`` names, or else the model's, if there is one."""
    return None if given == "none" else given or model.columns.get("id")


def with_progress(rows: "Dataset", doing: str, logs: bool = False) -> Iterator[Examples]:
    """Yield a dataset's batches, with a progress bar over its rows, or with ``logs`` a log."""
    return tracked(rows, doing, rows.rows, logs=logs)


@contextmanager
def embedder_for(
    flags: DataFlags, cache: Path | None, encoder: Encoder | None = None
) -> Iterator[Embedder]:
    """Give an embedder that keeps its embeddings in the file ``cache``, if that is named."""
    with closing(EmbeddingCache(cache)) if cache else nullcontext() as kept:
        yield Embedder(flags.backbone, flags.device, encoder, cached=kept.embed if kept else None)


def input_file(inputs: list[str] | None, file: Path | None) -> Path | None:
    """Return the file or pipe to read, or None if inputs are arguments. Raise if both are given."""
    if not inputs and not file and not sys.stdin.isatty():
        return Path("-")
    if bool(inputs) == bool(file):
        raise SumfitError("Give either the inputs themselves or --input FILE (- for a pipe).")
    return file


def typed_inputs(model: Model, inputs: list[str]) -> Examples:
    """Return the texts or image paths that were given as arguments, checked, as one batch."""
    if not model.blank and not model.reads:
        raise SumfitError("This model reads rows of a table or numbers. Give a file, with --input.")
    kind = model.reads if model.reads and model.reads.name in COLUMN_KINDS else TEXT
    for number, argument in enumerate(inputs, 1):
        if not argument.strip():
            raise SumfitError(f"Input {number} is blank. Fill it in or leave it out.")
        kind.check_argument(argument)
    return Examples(kind, inputs, typed=False, source="argument", numbers=range(1, len(inputs) + 1))


def numbers_read_as(embeddings: bool | None) -> str | None:
    """Return the library's name for ``--embeddings`` or ``--raw``, or None if neither was given."""
    return {True: EMBEDDINGS, False: RAW, None: None}[embeddings]


def check_output(path: Path, suffixes: tuple[str, ...], overwrite: bool) -> None:
    """Raise if a file to be written has the wrong suffix, or exists and may not be replaced."""
    if path.suffix.lower() not in suffixes:
        raise SumfitError(
            f"Cannot write that to {path}. Name a file ending in {' or '.join(suffixes)}."
        )
    if not path.parent.is_dir():
        raise SumfitError(f"Cannot write {path}: there is no folder {path.parent}. Make it first.")
    if path.exists() and not overwrite:
        raise SumfitError(f"{path} exists. Name a new file, or pass --overwrite.")


def model_bytes(path: str) -> bytes:
    """Return the bytes of a model's file or of a store's stream. Raise if there is none."""
    where = Location.of(path)
    data = where.place().read(where.name)
    if data is None:
        raise no_such_model(path)
    return data


def no_such_model(path: str) -> SumfitError:
    """Return the error for a model that does not exist."""
    where = Location.of(path)  # as a text, this leaves out a database's password
    return SumfitError(f"There is no model {where}. Check the path, or make one with learn.")


def open_model(kind: type[M], path: str, flags: DataFlags = NO_FLAGS) -> M:
    """Load a classifier or a Pareto model, to run with the flags' backbone and device."""
    model = kind.from_bytes(model_bytes(path), str(Location.of(path)), flags.device)
    return model.with_backbone(flags.backbone)


def open_or_blank(path: str, flags: DataFlags) -> Model:
    """Return the classifier at ``path``, or else say that there is none and return a blank one."""
    if not Location.of(path).exists():
        note(f"There is no model {Location.of(path)} yet, so this goes by the inputs alone.")
    return open_or_start(path, flags, None, None)


def open_or_start(
    path: str, flags: DataFlags, method: str | None, like: str | None, **settings: Any
) -> Model:
    """Return the classifier at ``path``, or else a new one, with the settings that were given.

    One that exists must be mergeable with the model at ``like``, and a new one takes after it.
    """
    if Location.of(path).exists():
        model = open_model(Model, path, flags)
        if like:
            model.check_addable(open_model(Model, like), "use --like for")
    elif like:
        model = without_rows(open_model(Model, like, flags))
    else:
        chosen = Settings.of().overridden(method, **settings)
        return Model(settings=chosen, backbone=flags.backbone, device=flags.device)
    return model.with_settings(model.settings.overridden(method, **settings))


def updated_rules(model: Model, **flags: str | None) -> TaskRules:
    """Return the model's rules for tasks, changed by the flags given. "none" clears a rule."""
    given = {name: number_or_text(text) for name, text in flags.items() if text is not None}
    given = {name: None if value == "none" else value for name, value in given.items()}
    return TaskRules.of(**model.rules.record() | given)


def save_outcome(path: str, work: Callable[[], Outcome[M]]) -> Outcome[M]:
    """Do the work and save its model, with other writers kept out from start to end.

    The outcome gains the fact ``bytes``, and its notes are printed.
    """

    def change() -> tuple[bytes | None, Outcome[M]]:
        outcome = work()
        data = outcome.model.to_bytes()
        outcome = replace(outcome, facts=outcome.facts | {"bytes": len(data)})
        return None if outcome.is_dry_run else data, outcome

    where = Location.of(path)
    place = where.place(lambda: note(f"Waiting for another process to finish with {where} ..."))
    outcome = place.edit(where.name, change)
    for remark in outcome.notes:
        note(remark)
    return outcome


def change_model(
    path: str, operation: Callable[[Model], Outcome[Model]], flags: DataFlags = NO_FLAGS
) -> Outcome[Model]:
    """Open a classifier, apply the operation and save the result, all under one lock."""
    return save_outcome(path, lambda: operation(open_model(Model, path, flags)))


def merge_files(
    kind: type[M], path: str, shards: list[str], merge: Callable[[M, M], Outcome[M]]
) -> Outcome[M]:
    """Merge shards into the model at ``path``, which the first becomes if there is none."""
    from sumfit.data.opening import check_distinct  # which loads Arrow

    def work() -> Outcome[M]:
        first, *others = [path, *shards] if Location.of(path).exists() else shards
        model = open_model(kind, first)
        notes = []
        for shard in others:
            other = open_model(kind, shard)
            try:
                merged = merge(model, other)
            except SumfitError as error:
                both = f"{Location.of(first)} and {Location.of(shard)}"
                raise SumfitError(f"{both}: {error}") from None
            model = merged.model
            notes += [f"{Location.of(shard)}: {remark}" for remark in merged.notes]
        return Outcome(model, {"merged": len(shards)}, notes)

    check_distinct([Location.of(name) for name in (path, *shards)])
    return save_outcome(path, work)


def change_report(path: str, outcome: Outcome[Model], done: str) -> Report:
    """Return the report of a saved change: what was ``done``, and what the classifier holds."""
    facts = outcome.facts | outline(outcome.model)
    tasks = "" if outcome.model.learned.is_plain else f" and {counted(len(facts['tasks']), 'task')}"
    about = "about " if outcome.model.settings.is_private else ""
    if count := facts.get("in_encoder"):
        done += f", but the encoder's weights still hold {counted(count, 'input')}"
    has = "would have" if outcome.is_dry_run else "now has"
    return Report(
        facts,
        f"{done}. {Location.of(path)} {has} {about}{counted(facts['rows'], 'row')} in "
        f"{counted(len(facts['classes']), 'class')}{tasks} ({format_size(facts['bytes'])}).",
    )


def next_commands(program: str, path: str, inputs: str) -> list[str]:
    """Return how to test a model and use it. ``inputs`` is how ``predict`` is given a file."""
    name = for_a_shell(path)
    return [
        f"To test it on rows that it has not learned: {program} evaluate {name} FILE",
        f"To use it: {program} predict {name} {inputs}",
    ]


def for_a_shell(path: str) -> str:
    """Return a model's path as one word of a command, less any database's password."""
    return shlex.quote(str(Location.of(path)))
