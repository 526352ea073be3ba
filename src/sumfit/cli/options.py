"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="The model file.")]
DataPaths = Annotated[
    list[Path],
    Argument(metavar="DATA...", help="Tables, image folders, .npz embeddings, or - for a pipe."),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]

Text = Annotated[str | None, Option(metavar="COL", help="The column of texts.")]
Image = Annotated[str | None, Option(metavar="COL", help="The column of image paths.")]
Features = Annotated[str | None, Option(metavar="COL,COL", help="The columns of numbers.")]
Label = Annotated[str | None, Option(metavar="COL", help="The column of labels.")]
Separator = Annotated[
    str | None, Option("--label-separator", metavar="CHAR", help="Parts a row's several labels.")
]
AsTyped = Annotated[
    bool,
    Option("--labels-as-typed", help="Accept labels that look like IDs or differ only in case."),
]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The text encoding, if misjudged.")]
Delimiter = Annotated[str | None, Option(metavar="CHAR", help="The delimiter, if misjudged.")]
Decimal = Annotated[str | None, Option(metavar="CHAR", help="The decimal mark, if ambiguous.")]
NoQuoting = Annotated[bool, Option("--no-quoting", help="Quotes in the file are plain text.")]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook.")]

Backbone = Annotated[str | None, Option(metavar="NAME", help="The encoder's name or folder.")]
Device = Annotated[str | None, Option(metavar="NAME", help="Where torch works, such as cuda.")]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Draw a plot to a .png, .svg or .pdf.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
