"""The arguments and flags that several commands share, and parsing their values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from sumfit.display import Report
from sumfit.errors import SumfitError, quoted


def _check_plot(path: Path | None) -> Path | None:
    """Raise if a plot cannot be drawn to the path, before any long work. Return the path."""
    if path:
        from sumfit.evaluation.plots import check_plot_path

        check_plot_path(path)
    return path


ModelPath = Annotated[
    str, Argument(metavar="MODEL", help="The model file, or a store's stream as STORE#NAME.")
]
MergeTarget = Annotated[str, Argument(metavar="MODEL", help="The model to add to, or to create.")]
Shards = Annotated[list[str], Argument(metavar="SHARD...", help="The models to add.")]
DataPaths = Annotated[
    list[Path],
    Argument(metavar="DATA...", help="Tables, image folders, .npz embeddings, or - for a pipe."),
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
Basis = Annotated[
    str | None, Option(metavar="NAME", help="poly:DEGREE, fourier:COUNT or radial:COUNT.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Device = Annotated[str | None, Option(metavar="NAME", help="Where torch works, such as cuda.")]
Plot = Annotated[
    Path | None,
    Option(metavar="FILE", callback=_check_plot, help="Draw a plot to a .png, .svg or .pdf."),
]
Cache = Annotated[
    Path | None,
    Option(metavar="FILE", help="Keep the embeddings here as they are made, to resume or reuse."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Embeddings = Annotated[
    bool | None,
    Option(
        "--embeddings/--raw",
        help="What rows of numbers are.  [default: by their values]",
        show_default=False,
    ),
]
TaskColumn = Annotated[str | None, Option(metavar="COL", help="The column of each row's task.")]
IdColumn = Annotated[
    str | None,
    Option(
        "--id",
        metavar="COL",
        help="The column of IDs, or 'none'. A row replaces the one that has its ID.  [default: "
        "the model's]",
    ),
]
TaskToRemove = Annotated[str, Argument(metavar="TASK", help="The task to remove.")]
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
LearnAgain = Annotated[bool, Option("--force", help="Learn a file even if it was learned before.")]


@dataclass(frozen=True)
class DataFlags:
    """The flags that say how to read and embed data. A command takes them all as ``flags``."""

    backbone: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The encoder: a name, a folder, A+B, or a service's URL#MODEL."
        ),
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
        list[str] | None,
        Option(metavar="COL[=UNIT]", help="Read this as numbers. With =?, odd cells are gaps."),
    ] = None
    category: Annotated[
        list[str] | None, Option(metavar="COL,COL", help="Read these as categories.")
    ] = None
    date: Annotated[
        list[str] | None,
        Option(metavar="COL[=FORMAT]", help="Read this as dates, as in day=%d/%m/%Y."),
    ] = None
    ignore: Annotated[list[str] | None, Option(metavar="COL,COL", help="Leave these out.")] = None
    label: Annotated[
        list[str] | None,
        Option(metavar="COL", help="The column of labels. Or repeat it, for columns of 0 and 1."),
    ] = None
    label_separator: Annotated[
        str | None,
        Option(metavar="CHAR", help="The character between labels in one cell, such as ';'."),
    ] = None
    labels_as_typed: Annotated[
        bool,
        Option(
            "--labels-as-typed", help="Accept labels that look like IDs or differ only in case."
        ),
    ] = False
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

    def column_kinds(self) -> dict[str, str]:
        """Return the kind that the flags give each column. Raise if they give one two kinds."""
        given = {"category": self.category, "ignore": self.ignore}
        pairs = [(name, kind) for kind, names in given.items() for name in split_names(names)]
        for kind, values in [("number", self.number), ("date", self.date)]:
            for names, _, form in (value.partition("=") for value in values or []):
                pairs += [(n, f"{kind}:{form}" if form else kind) for n in split_names([names])]
        kinds = dict(pairs)
        for name, kind in pairs:
            if kinds[name] != kind:
                raise SumfitError(f"The column {quoted(name)} is given two kinds. Give it one.")
        return kinds


InputFlags = Annotated[DataFlags, "label", "label_separator", "labels_as_typed"]
"""The data flags less those named here, for a command that reads no labels or has its own flags."""


def with_shared_flags(command: Callable[..., Report | None]) -> Callable[..., None]:
    """Return a command as Typer must see it, with one parameter for each flag.

    A command that returns a ``Report`` gains ``--json``, and its report is printed. A parameter
    ``flags`` is replaced by the fields of ``DataFlags``, which are gathered again for the call.
    """
    declared = signature(command)
    parameters = [p for p in declared.parameters.values() if p.name != "flags"]
    reports = declared.return_annotation is Report
    if reports:
        json_flag = Parameter("as_json", Parameter.KEYWORD_ONLY, default=False, annotation=Json)
        parameters.append(json_flag)
    data_flags = []
    if "flags" in declared.parameters:
        left_out = get_args(declared.parameters["flags"].annotation)[1:]
        data_flags = [p for p in signature(DataFlags).parameters.values() if p.name not in left_out]
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters + data_flags]

    @wraps(command)
    def run(**values: Any) -> None:
        as_json = reports and values.pop("as_json")
        if data_flags:
            values["flags"] = DataFlags(**{p.name: values.pop(p.name) for p in data_flags})
        if report := command(**values):
            report.show(as_json)

    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run


def split_names(values: list[str] | None) -> list[str]:
    """Return the names given to a flag that may be repeated, and may list several with commas."""
    return [name.strip() for names in values or [] if names for name in names.split(",")]


def parse_weights(values: list[str]) -> dict[str, float]:
    """Return the numbers by name, from arguments such as ``red=0.5``."""
    weights: dict[str, float] = {}
    for value in values:
        name, _, number = value.rpartition("=")
        refusal = SumfitError(f"Cannot read {quoted(value)}. Give each name once, as red=0.5.")
        if not name or name in weights:
            raise refusal
        try:
            weights[name] = float(number)
        except ValueError:
            raise refusal from None
    return weights
