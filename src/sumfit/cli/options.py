"""The arguments and options that several commands share, and reading the data that they name."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Option, Typer
from typer.core import TyperCommand

from sumfit.cli.screen import note
from sumfit.errors import SumfitError, quoted

if TYPE_CHECKING:
    from sumfit.data.examples import Examples
    from sumfit.data.opening import Dataset
    from sumfit.data.source import ReadOptions
    from sumfit.model.model import Model
    from sumfit.model.rules import TaskRules
    from sumfit.model.shell import BaseModel

F = TypeVar("F", bound=Callable[..., Any])

DATA_SUFFIXES: tuple[str, ...] = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
DATA_SUFFIXES += (".parquet", ".npz", ".xlsx", ".xlsm", ".xls", ".ods")
DATA_SUFFIXES += (".arrow", ".feather", ".yml", ".yaml", ".gz", ".bz2", ".xz", ".zst", ".zip")

ModelPath = Annotated[
    str, Argument(metavar="MODEL", help="The model file, or a store's stream as STORE#NAME.")
]
MergeTarget = Annotated[str, Argument(metavar="MODEL", help="The model to add to, or to create.")]
Shards = Annotated[list[str], Argument(metavar="SHARD...", help="The models to add.")]
DataPaths = Annotated[
    list[Path],
    Argument(metavar="DATA...", help="Tables, image folders, .npz embeddings, or - for a pipe."),
]
Inputs = Annotated[
    list[str] | None, Argument(metavar="[INPUT]...", help="Texts, or paths of images.")
]
InputFile = Annotated[
    Path | None,
    Option("--input", "-i", metavar="FILE", help="Or a file's rows, or a folder's images."),
]
Budget = Annotated[
    str | None, Option(metavar="SIZE", help="The most the file may take.  [default: 16MiB]")
]
Method = Annotated[
    str | None,
    Option(
        "--method",
        "--memory",
        metavar="NAME",
        help="The form of memory, such as compact, wide, acil or ranpac, with any options "
        "after colons, as in acil:gamma=1.  [default: exact]",
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Device = Annotated[str | None, Option(metavar="NAME", help="Where torch works, such as cuda.")]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Draw a plot to a .png, .svg or .pdf.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Embeddings = Annotated[
    bool | None,
    Option(
        "--embeddings/--raw",
        help="What rows of numbers are.  [default: by their values]",
        show_default=False,
    ),
]
Task = Annotated[str | None, Option(metavar="NAME", help="The task of all the rows.")]
TaskColumn = Annotated[str | None, Option(metavar="COL", help="The column of each row's task.")]
Preferences = Annotated[
    list[str] | None,
    Argument(metavar="[TASK=WEIGHT]...", help="With none, each task weighs as much as its rows."),
]
Keep = Annotated[
    str | None, Option(metavar="N", help="Hold only the latest N tasks; or none, to hold all.")
]
HalfLife = Annotated[
    str | None, Option(metavar="X", help="After X later tasks, a task's rows weigh half; or none.")
]
Period = Annotated[
    str | None,
    Option(
        metavar="NAME", help="Cut times, or else the clock, into tasks: day, week, month, none."
    ),
]
Again = Annotated[bool, Option("--force", help="Learn a file even if it was learned before.")]


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for flag in given:
            if given.count(flag) > 1 and not (flag.multiple or getattr(flag, "is_flag", False)):
                ctx.fail(f"{flag.opts[0]} is given twice, and takes one value. Give it once.")
        return super().parse_args(ctx, args)


class Commands(Typer):
    """Commands that refuse a repeated flag, of which Typer would silently keep the last."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(no_args_is_help=True, rich_markup_mode=None, **settings)

    def command(self, name: str | None = None, **settings: Any) -> Callable[[F], F]:
        return super().command(name, cls=_Command, **settings)


@dataclass(frozen=True)
class FileFlags:
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The file's encoding, if it is misread.")
    ] = None
    delimiter: Annotated[
        str | None, Option(metavar="CHAR", help="The delimiter, if it is misread.")
    ] = None
    decimal: Annotated[
        str | None, Option(metavar="CHAR", help="The decimal mark, if it is ambiguous.")
    ] = None
    has_header: Annotated[
        bool | None,
        Option(
            "--header/--no-header",
            help="With none, name columns by number, from 1.",
            show_default=False,
        ),
    ] = None
    sheet: Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook.")] = None
    no_quoting: Annotated[
        bool, Option("--no-quoting", help="Quotes in the file are plain text.")
    ] = False


@dataclass(frozen=True)
class InputFlags(FileFlags):
    """For commands that read and embed inputs."""

    backbone: Annotated[
        str | None, Option(metavar="NAME", help="The encoder's name or folder.")
    ] = None
    device: Device = None
    text: Annotated[
        list[str] | None, Option(metavar="COL", help="A column of texts. Repeat it for several.")
    ] = None
    image: Annotated[str | None, Option(metavar="COL", help="The column of image paths.")] = None
    features: Annotated[
        list[str] | None,
        Option(metavar="COL,COL", help="The only columns to read, besides any --text."),
    ] = None
    number: Annotated[
        list[str] | None, Option(metavar="COL,COL", help="Read these as numbers.")
    ] = None
    category: Annotated[
        list[str] | None, Option(metavar="COL,COL", help="Read these as categories.")
    ] = None
    date: Annotated[
        list[str] | None,
        Option(metavar="COL[=FORMAT]", help="Read this as dates, as in day=%d/%m/%Y."),
    ] = None
    ignore: Annotated[list[str] | None, Option(metavar="COL,COL", help="Leave these out.")] = None

    @property
    def kinds(self) -> dict[str, str]:
        """What the flags say that columns hold."""
        named = [
            (name, kind)
            for kind in ("number", "category", "ignore")
            for name in names_in(getattr(self, kind))
        ]
        for given in self.date or []:
            names, _, form = given.partition("=")
            named += [(name, f"date:{form}" if form else "date") for name in names_in([names])]
        if len(dict(named)) < len(set(named)):
            twice = next(name for name, kind in named if dict(named)[name] != kind)
            raise SumfitError(f"The column {quoted(twice)} is given two kinds. Give it one.")
        return dict(named)

    def read_options(
        self, model: "BaseModel | None", more_columns: Any = (), **more: Any
    ) -> "ReadOptions":
        """From these flags and, where they are silent, the columns that a model recorded."""
        from sumfit.data.source import ReadOptions, choose_columns

        recorded = model.columns if model else {}
        inputs = {"text": self.text, "image": self.image, "features": names_in(self.features)}
        columns = choose_columns(recorded, label=getattr(self, "label", None), **inputs)
        more["separator"] = getattr(self, "separator", None)
        more |= {flag.name: getattr(self, flag.name) for flag in fields(FileFlags)}
        more["is_new"] = model is None or model.blank
        return ReadOptions(columns | dict(more_columns), self.kinds, **more).as_recorded(recorded)

    def dataset(self, paths: list[Path], model: "Model | None", **how: Any) -> "Dataset":
        """Data for a classifier. ``how`` is the further arguments of ``read_options``."""
        as_typed = getattr(self, "labels_as_typed", False)
        return open_dataset(
            paths, self.read_options(model, **how), model.labels if model else (), as_typed
        )


@dataclass(frozen=True)
class DataFlags(InputFlags):
    """For commands that read inputs with their labels."""

    label: Annotated[
        list[str] | None,
        Option(metavar="COL", help="The column of labels. Repeat it for a column of 0 and 1 each."),
    ] = None
    separator: Annotated[
        str | None,
        Option(
            "--label-separator",
            metavar="CHAR",
            help="The character between labels in one cell, such as ';'.",
        ),
    ] = None
    labels_as_typed: Annotated[
        bool,
        Option(
            "--labels-as-typed", help="Accept labels that look like IDs or differ only in case."
        ),
    ] = False


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of a command's ``flags`` dataclass as options of the command."""
    parameters = dict(inspect.signature(command).parameters)
    group = parameters.pop("flags").annotation
    own = sorted(
        inspect.signature(group).parameters.values(), key=lambda p: hasattr(FileFlags, p.name)
    )
    shown = [p.replace(kind=p.KEYWORD_ONLY) for p in [*parameters.values(), *own]]

    @wraps(command)
    def run(**arguments: Any) -> None:
        command(flags=group(**{p.name: arguments.pop(p.name) for p in own}), **arguments)

    run.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in shown}
    return run


def open_dataset(
    paths: list[Path], options: "ReadOptions", known: Any = (), as_typed: bool = True
) -> "Dataset":
    """Also says how each file was read."""
    from sumfit.data.opening import Dataset

    return Dataset(paths, options, known, as_typed, note)


def typed_inputs(model: "Model", inputs: list[str]) -> "Examples":
    """Inputs given as arguments of the command."""
    from sumfit.data.examples import Examples
    from sumfit.encoders.kinds import COLUMN_KINDS, TEXT

    if not model.blank and not model.reads:
        raise SumfitError("This model reads rows of a table or numbers. Give a file, with --input.")
    kind = model.reads if model.reads and model.reads.name in COLUMN_KINDS else TEXT
    for number, argument in enumerate(inputs, 1):
        if not argument.strip():
            raise SumfitError(f"Input {number} is blank. Fill it in or leave it out.")
        kind.check_argument(argument)
    return Examples(kind, inputs, typed=False, source="argument", numbers=range(1, len(inputs) + 1))


def input_file(inputs: list[str] | None, file: Path | None) -> Path | None:
    """The file to read, for a command that takes inputs as arguments, a file or a pipe."""
    if not inputs and not file and not sys.stdin.isatty():
        return Path("-")
    if bool(inputs) == bool(file):
        raise SumfitError("Give either the inputs themselves or --input FILE (- for a pipe).")
    return file


def data_paths(arguments: list[str]) -> list[Path]:
    """The arguments as paths if any is named like a data file, and otherwise none."""
    named = (text == "-" or text.lower().endswith(DATA_SUFFIXES) for text in arguments)
    return list(map(Path, arguments)) if any(named) else []


def names_in(given: list[str] | None) -> list[str]:
    """From a flag that may be repeated, and may list several names each time."""
    return [name.strip() for names in given or [] if names for name in names.split(",")]


def asked_reading(embeddings: bool | None) -> str | None:
    from sumfit.data.columns import EMBEDDINGS, RAW

    return None if embeddings is None else EMBEDDINGS if embeddings else RAW


def asked_rules(model: "Model", **flags: str | None) -> "TaskRules":
    """The model's, with those that flags now give."""
    from sumfit.core.forms import number_or_text
    from sumfit.model.rules import TaskRules

    given = {name: number_or_text(text) for name, text in flags.items() if text is not None}
    given = {name: None if value == "none" else value for name, value in given.items()}
    return TaskRules.of(**model.rules.record() | given)


def weights_in(given: list[str]) -> dict[str, float]:
    pairs = {}
    for text in given:
        name, _, number = text.rpartition("=")
        try:
            pairs[name] = float(number if name and name not in pairs else "")
        except ValueError:
            raise SumfitError(
                f"Cannot read {quoted(text)}. Give each name once, as red=0.5."
            ) from None
    return pairs


def check_output(path: Path, suffixes: tuple[str, ...], overwrite: bool) -> None:
    if path.suffix.lower() not in suffixes:
        raise SumfitError(
            f"Cannot write that to {path}. Name a file ending in {' or '.join(suffixes)}."
        )
    if path.exists() and not overwrite:
        raise SumfitError(f"{path} exists. Name a new file, or pass --overwrite.")
