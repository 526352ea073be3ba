"""A batch of inputs and labels that knows where it came from, so errors can name the place."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from sumfit.backbones.encoder import Encoder
from sumfit.core.arrays import Matrix, blocks
from sumfit.errors import SumfitError, listed, quoted
from sumfit.limits import MAX_COLUMNS, MAX_TEXT_CHARS

# HEIC cannot be decoded, but is listed so that such photos are refused rather than passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", ".heic"),
)


@dataclass(frozen=True, eq=False)
class Examples:
    kind: str
    """``"text"``, ``"image"``, ``"vector"``, or ``"any"`` for whatever a user's function takes."""

    inputs: Any
    labels: list[Any] | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Column names by role: ``text``, ``image``, ``label``, and a list of ``features``."""

    encoder: Encoder | None = None
    """What made the vectors, if that is known."""

    typed: bool = True
    """False for a file, where the label 1 and the label "1" are the same."""

    source: str = "row"
    numbers: Sequence[Any] | None = None
    tasks: list[Any] | None = None
    cells: list[list[str]] | None = None
    """A table's whole rows."""

    values: Any = None
    """Numbers that go with the rows, such as a regression's targets."""

    def __post_init__(self) -> None:
        if self.labels is not None and len(self.labels) != len(self):
            raise SumfitError(
                f"There are {len(self):,} inputs but {len(self.labels):,} labels. Give one each."
            )

    def __len__(self) -> int:
        return self.inputs.shape[0] if hasattr(self.inputs, "shape") else len(self.inputs)

    def place(self, row: int) -> str:
        return f"{self.source} {row if self.numbers is None else self.numbers[row]}"

    def take(self, rows: slice) -> Self:
        return replace(
            self,
            inputs=self.inputs[rows],
            labels=None if self.labels is None else self.labels[rows],
            tasks=None if self.tasks is None else self.tasks[rows],
            values=None if self.values is None else self.values[rows],
            cells=None if self.cells is None else self.cells[rows],
            numbers=(range(len(self)) if self.numbers is None else self.numbers)[rows],
        )

    def pieces(self, size: int) -> Iterator[Self]:
        return (self.take(rows) for rows in blocks(len(self), size))


def check_texts(examples: Examples) -> None:
    for row, text in enumerate(examples.inputs):
        if not isinstance(text, str):
            fault = f"is {quoted(text)}, not a text. Fill it in or remove the row"
        elif len(text) > MAX_TEXT_CHARS:
            fault = f"has {len(text):,} characters, and the limit is {MAX_TEXT_CHARS:,}. Shorten it"
        elif not is_unicode(text):
            fault = "is not valid Unicode. Decode it with its own encoding"
        else:
            continue
        raise SumfitError(f"The input at {examples.place(row)} {fault}.")


def is_unicode(text: str) -> bool:
    """False if the text has a lone surrogate, as bytes that were decoded wrongly leave."""
    return text.isascii() or text == text.encode(errors="replace").decode()


def check_vectors(x: Matrix, examples: Examples) -> None:
    if not 0 < x.shape[1] <= MAX_COLUMNS:
        raise SumfitError(
            f"The input at {examples.place(0)} has {x.shape[1]:,} columns. "
            f"It must have from 1 to {MAX_COLUMNS:,}."
        )
    if np.isfinite(x.data if sparse.issparse(x) else x).all():
        return
    entries = sparse.coo_array(x.astype(np.float64))
    first = np.flatnonzero(~np.isfinite(entries.data))[0]
    row, column = int(entries.row[first]), int(entries.col[first])
    names = examples.columns.get("features")
    raise SumfitError(
        f"The input has {'NaN' if np.isnan(entries.data[first]) else 'infinity'} at "
        f"{examples.place(row)}, column {quoted(names[column]) if names else column}. "
        "Fill in the value or remove the row."
    )


def arranged(x: Matrix, given: Sequence[str] | None, known: Sequence[str] | None) -> Matrix:
    """Put named columns in the order in which a model knows them."""
    if not given or not known or list(given) == list(known):
        return x
    place = {name: column for column, name in enumerate(given)}
    missing, extra = [name for name in known if name not in place], sorted(set(given) - set(known))
    if missing or extra or len(given) != len(known):
        raise SumfitError(
            f"The columns are not those of the model. Missing: {listed(missing) or 'none'}. "
            f"Unknown: {listed(extra) or 'none'}. Pass exactly the columns {listed(known)}."
        )
    return x[:, [place[name] for name in known]]
