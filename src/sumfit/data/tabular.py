"""Examples from the rows of a table."""

import unicodedata
from ast import literal_eval
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from sumfit.data.numbers import Numbers
from sumfit.data.records import Record, Sheet, cell_text
from sumfit.data.roles import FLAGS, LIKELY_NAMES, LIST_ROLES, find_roles, named_columns
from sumfit.data.source import CHUNK_ROWS, IMAGE_CHUNK_ROWS, TEXT_CHUNK_ROWS, Reading, Source
from sumfit.data.table import Table
from sumfit.errors import SumfitError, listed, quoted
from sumfit.learners.examples import Examples

T = TypeVar("T")


def chunked(items: Iterable[T], size: int = CHUNK_ROWS) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def label_text(cell: str) -> str:
    """A label as typed, less the spaces around it. Composed and decomposed accents are one."""
    return unicodedata.normalize("NFC", cell.strip())


def labels_in(cell: str, separator: str | None) -> str | list[str]:
    """A cell's label, or its labels if it is parted by the separator or written as a list."""
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            if isinstance(items := literal_eval(cell), list):
                return [label_text(cell_text(item)) for item in items]
    if separator:
        return [label_text(part) for part in cell.split(separator) if part.strip()]
    return label_text(cell)


class TableSource(Source):
    def __init__(self, sheet: Sheet, name: str, folder: Path, reading: Reading) -> None:
        given = {
            role: names
            for role, names in reading.columns.items()
            if reading.labelled or role != "label"
        }
        self.name, self._folder = name, folder
        self.table = table = Table(sheet, name, named_columns(given), LIKELY_NAMES)
        self.header, self._separator = table.header, reading.separator
        self.roles = roles = find_roles(table, given, reading.labelled, reading.numeric)
        self._at = {
            role: table.column(roles[role], FLAGS[role]) for role in roles if role not in LIST_ROLES
        }
        features, values = (
            [table.column(name, FLAGS[role]) for name in roles.get(role, [])] for role in LIST_ROLES
        )
        used = [*self._at.values(), *features, *values]
        if len(set(used)) < len(used):
            twice = table.header[max(used, key=used.count)]
            raise SumfitError(f"The column {quoted(twice)} of {name} is named twice. Name another.")
        self._numbers = Numbers(table, features + values, reading.decimal)
        self.notes = [
            f"{name}: {role} from {listed(names) if role == 'features' else quoted(names)}"
            for role, names in sorted(roles.items(), reverse=True)
            if role not in given
        ]
        if table.title_rows:
            title = f"{table.title_rows} taken for a title"
            self.notes.append(f"header at {sheet.place} {table.header_number}; rows above: {title}")
        if reading.encoding is None and not sheet.encoding.lower().startswith("utf"):
            self.notes.append(
                f"{name}: read as {sheet.encoding}; if that is wrong, give --encoding"
            )

    def __iter__(self) -> Iterator[Examples]:
        size = CHUNK_ROWS if "features" in self.roles else TEXT_CHUNK_ROWS
        size = IMAGE_CHUNK_ROWS if "image" in self.roles else size
        return map(self._examples, chunked(self.table.rows(), size))

    def _examples(self, records: list[Record]) -> Examples:
        cells = {role: [row[at] for _, row in records] for role, at in self._at.items()}
        inputs: Any
        inputs, values = np.hsplit(
            self._numbers.read(records), [len(self.roles.get("features", []))]
        )
        if "features" in self.roles:
            kind = "vector"
        elif "image" in cells:
            paths = (cell.strip().replace("\\", "/") for cell in cells["image"])
            kind, inputs = "image", [self._folder / path for path in paths]
        else:
            kind, inputs = "text", cells["text"]
        return Examples(
            kind,
            inputs,
            [labels_in(cell, self._separator) for cell in cells["label"]]
            if "label" in cells
            else None,
            {**self.roles, **({"separator": self._separator} if self._separator else {})},
            typed=False,
            source=self.table.sheet.place,
            numbers=[number for number, _ in records],
            cells=[row for _, row in records],
            values=values,
            tasks=[label_text(cell) for cell in cells["task"]] if "task" in cells else None,
        )
