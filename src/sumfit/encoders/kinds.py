"""The kinds of input. Other code asks a kind what to do with its inputs, not which kind it is."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import numpy as np
from scipy import sparse

from sumfit.core.arrays import Matrix
from sumfit.encoders.texts import all_fields, fields_of
from sumfit.errors import SumfitError, quoted
from sumfit.limits import MAX_COLUMNS, MAX_TABLE_VALUE

Where: TypeAlias = Callable[[int], str]
"""Names a row of a batch for a message, as in ``train.csv line 7``."""


class Kind:
    """Each subclass has one instance, so kinds are compared with ``is``."""

    name: ClassVar[str]
    """Its name in messages and model files, and the role of the table column that holds it."""

    default_encoder: ClassVar[str | None] = None

    chunk_rows: ClassVar[int] = 16384
    """The most rows of a file to pass on at a time."""

    def check(self, inputs: Any, where: Where, names: Sequence[str] | None = None) -> None:
        """Refuse inputs that cannot be embedded. ``names`` are their columns, if they have any."""

    def check_files(self, inputs: Any, where: Where) -> None:
        """Refuse inputs that name unreadable files, ahead of a job that would take long."""

    def check_learnable(self, inputs: Any, where: Where) -> None:
        """Refuse inputs that could be predicted, but are a mistake in labelled data."""

    def from_cell(self, cell: str, folder: Path) -> Any:
        """The input that a cell stands for, in a table in this folder."""
        return cell

    def check_argument(self, argument: str) -> None:
        """Refuse a word on the command line that is not meant as an input of this kind."""

    def shown(self, item: Any) -> str:
        return str(item)

    def chars(self, item: Any) -> int:
        """How much text it holds."""
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return kind_named, (self.name,)


class Texts(Kind):
    """Strings, or for each row a tuple of its fields."""

    name = "text"
    default_encoder = "sentence-transformers/all-MiniLM-L6-v2"
    chunk_rows = 4096

    def check(self, inputs: Any, where: Where, names: Sequence[str] | None = None) -> None:
        for row, item in enumerate(inputs):
            several = isinstance(item, tuple)
            for place, text in enumerate(all_fields(item)):
                if isinstance(text, str) and is_unicode(text):
                    continue
                field = f", field {quoted(names[place]) if names else place}," if several else ""
                fault = (
                    "is not valid Unicode. Decode it with its own encoding"
                    if isinstance(text, str)
                    else f"is {quoted(text)}, not a text. Fill it in, or leave it out"
                )
                raise SumfitError(f"The input at {where(row)}{field} {fault}.")

    def check_learnable(self, inputs: Any, where: Where) -> None:
        for row, item in enumerate(inputs):
            if all(isinstance(text, str) and not text.strip() for text in all_fields(item)):
                raise SumfitError(
                    f"The text at {where(row)} is blank. Fill it in or remove the row."
                )

    def shown(self, item: Any) -> str:
        return " | ".join(fields_of(item))

    def chars(self, item: Any) -> int:
        return sum(map(len, fields_of(item)))

    def check_argument(self, argument: str) -> None:
        named = re.fullmatch(r".{1,60}\.\w{3,7}", argument) and Path(argument).is_file()
        if named or argument == "-":
            raise SumfitError(
                f"{argument} looks like a file. To read its rows, give --input {argument}."
            )


class Images(Kind):
    """Paths, PIL images, arrays of bytes, or the bytes of image files."""

    name = "image"
    default_encoder = "facebook/dinov2-small"
    chunk_rows = 128

    # HEIC cannot be decoded, but is listed so that such photos are refused rather than passed over.
    SUFFIXES = (
        *(".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff"),
        *(".webp", ".avif", ".ppm", ".pgm", ".heic"),
    )

    def is_file_name(self, name: object) -> bool:
        return str(name).lower().endswith(self.SUFFIXES)

    def is_decoded(self, item: object) -> bool:
        """Whether it is a PIL image, without importing PIL."""
        return hasattr(item, "getbands")

    def is_object(self, item: object) -> bool:
        return isinstance(item, os.PathLike) or self.is_decoded(item)

    def is_pixels(self, item: object) -> bool:
        """Whether it is an array of bytes: height by width, then any channels."""
        return isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.ndim in (2, 3)

    def check_files(self, inputs: Any, where: Where) -> None:
        from sumfit.encoders.images import opened

        for row, path in enumerate(inputs):
            with opened(path, where(row)):
                pass

    def from_cell(self, cell: str, folder: Path) -> Any:
        return folder / cell.strip().replace("\\", "/")

    def check_argument(self, argument: str) -> None:
        if Path(argument).is_dir():
            raise SumfitError(
                f"{argument} is a folder. To read its images, give --input {argument}."
            )


class Vectors(Kind):
    """Rows of numbers, in a dense or sparse array: raw columns, or an encoder's embeddings."""

    name = "vector"

    def check(self, inputs: Any, where: Where, names: Sequence[str] | None = None) -> None:
        if not 0 < inputs.shape[1] <= MAX_COLUMNS:
            raise SumfitError(
                f"The input at {where(0)} has {inputs.shape[1]:,} columns. "
                f"It must have from 1 to {MAX_COLUMNS:,}."
            )
        _refuse_any(inputs, np.isinf, where, names, "Correct it or remove the row")


class Cells(Kind):
    """A table's rows with categories or dates among their numbers, as ``core.cells`` codes them."""

    name = "columns"


class Anything(Kind):
    """Whatever a user's own function takes."""

    name = "any"


TEXT, IMAGE, VECTOR, CELLS, ANY = Texts(), Images(), Vectors(), Cells(), Anything()

COLUMN_KINDS: dict[str, Kind] = {kind.name: kind for kind in (TEXT, IMAGE)}
"""The kinds that one column of a table can hold, and that an encoder can read."""


def kind_named(name: str) -> Kind:
    return {kind.name: kind for kind in (TEXT, IMAGE, VECTOR, CELLS, ANY)}[name]


def kind_of(items: list[Any], reads: Kind | None) -> Kind | None:
    """What one column of Python values holds, or None for numbers.

    ``reads`` is the kind that the model's encoder takes, if it has one.
    """
    if any(map(IMAGE.is_object, items)):
        return IMAGE
    if reads and items:
        return reads
    if not any(isinstance(item, str) for item in items):
        return None
    named = all(map(IMAGE.is_file_name, items))
    # A sentence may end in ".png" too.
    return IMAGE if named and any(" " not in i or os.path.isfile(i) for i in items) else TEXT  # noqa: PTH113


def check_no_gaps(x: Matrix, where: Where, names: Sequence[str] | None = None) -> None:
    remedy = "Fill it in. Gaps need a new model that reads raw columns (--raw; columns='raw')"
    _refuse_any(x, np.isnan, where, names, remedy)


def check_cell_sizes(x: Matrix, where: Where, names: Sequence[str] | None) -> None:
    remedy = f"The limit is {MAX_TABLE_VALUE:g}. Rescale it, or empty it if it stands for a gap"
    _refuse_any(
        x, lambda values: np.abs(values) > np.float64(MAX_TABLE_VALUE), where, names, remedy
    )


def _refuse_any(
    x: Matrix,
    is_wrong: Callable[[Any], Any],
    where: Where,
    names: Sequence[str] | None,
    remedy: str,
) -> None:
    if not is_wrong(x.data if sparse.issparse(x) else x).any():
        return
    entries = sparse.coo_array(x.astype(np.float64))
    first = np.flatnonzero(is_wrong(entries.data))[0]
    row, column = int(entries.row[first]), int(entries.col[first])
    value = f"{entries.data[first]:.3g}".replace("nan", "NaN").replace("inf", "infinity")
    raise SumfitError(
        f"The input has {value} at {where(row)}, column "
        f"{quoted(names[column]) if names else column}. {remedy}."
    )


def is_unicode(text: str) -> bool:
    """False if the text has a lone surrogate, as bytes that were decoded wrongly leave."""
    return text.isascii() or text == text.encode(errors="replace").decode()
