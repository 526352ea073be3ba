"""A table: its header, wherever that is, its rows, and their numbers as people write them."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

import numpy as np

from sumfit.core.arrays import Array
from sumfit.data.sheets import Record, Sheet
from sumfit.errors import SumfitError, listed, quoted
from sumfit.inputs.labels import folded

HEAD_ROWS = 200


class Table:
    """The header is the first row with all the ``named`` columns.

    With none named, it is the first full row, and one with a ``likely`` name is preferred. Rows
    above it are a title.
    """

    def __init__(
        self, sheet: Sheet, name: str, named: Sequence[str] = (), likely: Collection[str] = ()
    ) -> None:
        self.sheet, self.name = sheet, name
        head = list(islice(_filled(sheet.records()), HEAD_ROWS))
        if not head:
            raise SumfitError(f"{name} is empty. It needs a header and at least one row.")
        at = _header_row([cells for _, cells in head], named, likely)
        self.header_number, header = head[at]
        self.title_rows = at
        above = [
            number
            for number, cells in head[:at]
            if all(map(str.strip, cells)) and len(cells) == len(header)
        ]
        if len(header) > 1 and len(above) > 1 and above[-1] == self.header_number - 1:
            raise SumfitError(
                f"The header is at {sheet.place} {self.header_number}, but {len(above)} rows above "
                "it look like data. Give them the same header, or remove them."
            )
        self.header = [cell.strip() for cell in header]
        self.sample = [self._padded(cells) for _, cells in head[at + 1 :]]

    @property
    def names(self) -> list[str]:
        return [name for name in self.header if name]

    def column(self, name: str, flag: str) -> int:
        found = [at for at, cell in enumerate(self.header) if cell == name] or [
            at for at, cell in enumerate(self.header) if folded(cell) == folded(name)
        ]
        if not found:
            raise SumfitError(
                f"{self.name} has no column {quoted(name)}. Its columns are {listed(self.names)}. "
                f"Name one with {flag}."
            )
        if len(found) > 1:
            raise SumfitError(f"{self.name} has {len(found)} columns {quoted(name)}. Rename one.")
        return found[0]

    def rows(self) -> Iterator[Record]:
        """Every row below the header but blank ones and, as in joined files, the header again."""
        names = [folded(name) for name in self.header]
        for number, cells in _filled(self.sheet.records()):
            if number <= self.header_number:
                continue
            if any(cell.strip() for cell in cells[len(self.header) :]):
                raise SumfitError(
                    f"{self.sheet.place} {number} has {len(cells)} cells, but the header has "
                    f"{len(self.header)}. Put quotes around a text that holds the delimiter."
                )
            cells = self._padded(cells)
            like_header = len(cells) > 1 and len(cells[-1]) < 99 and folded(cells[-1]) in names
            if not (like_header and sorted(map(folded, cells)) == sorted(names)):
                yield number, cells
            elif [folded(cell) for cell in cells] != names:
                raise SumfitError(
                    f"{self.sheet.place} {number} repeats the header in another order. Give the "
                    "rows from there on as a file of their own."
                )

    def _padded(self, cells: list[str]) -> list[str]:
        return cells[: len(self.header)] + [""] * (len(self.header) - len(cells))


def _filled(records: Iterator[Record]) -> Iterator[Record]:
    # Old Windows programs end a file with Ctrl-Z.
    return (record for record in records if any(cell.strip().strip("\x1a") for cell in record[1]))


def _header_row(rows: list[list[str]], named: Sequence[str], likely: Collection[str]) -> int:
    names = [[folded(cell) for cell in cells if cell.strip()] for cells in rows]
    usual = Counter(map(len, reversed(names))).most_common(1)[0][0]
    # The header may leave one column unnamed, as pandas does for its index.
    full = [at for at, row in enumerate(names) if len(row) >= max(usual - 1, min(usual, 2))]
    wanted = {folded(name) for name in named}
    if wanted:
        with_names = [at for at in [*full, *range(len(rows))] if wanted <= set(names[at])]
    else:
        with_names = [at for at in full[:4] if len(set(names[at]) & set(likely)) > (at != full[0])]
    return (with_names or full)[0]


_GROUPERS = " \u00a0\u202f'\u2019"


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}{_GROUPERS}][0-9]{{3}})+)"
    return re.compile(rf"[-+\u2212]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?\d+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


_PLAIN = {
    ".": str.maketrans("\u2212", "-", "," + _GROUPERS),
    ",": str.maketrans("\u2212,", "-.", "." + _GROUPERS),
}


def marks_fitting(cell: str) -> list[str]:
    """The decimal marks under which a cell is a number."""
    return [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(cell.strip())]


class Numbers:
    """Reads some columns of a table. One decimal mark holds for the whole file."""

    def __init__(self, table: Table, columns: Sequence[int], mark: str | None = None) -> None:
        self.table, self.columns = table, columns
        if mark not in (None, ".", ","):
            raise SumfitError(f"The decimal mark is {quoted(mark)}. Give --decimal '.' or ','.")
        self.mark = mark or self._find_mark()

    def read(self, records: Sequence[Record]) -> Array:
        pattern, plain = _PATTERNS[self.mark], _PLAIN[self.mark]
        values = np.empty((len(records), len(self.columns)))
        for row, (number, cells) in enumerate(records):
            texts = [cells[column].strip() for column in self.columns]
            for column, text in zip(self.columns, texts, strict=True):
                if not pattern.fullmatch(text):
                    raise self._not_a_number(number, column, text)
            values[row] = [float(text.translate(plain)) for text in texts]
        return values

    def _find_mark(self) -> str:
        """From the first cell that can be read only one way."""
        doubt = None
        for number, cells in self.table.rows() if self.columns else []:
            for column in self.columns:
                cell = cells[column]
                marks = marks_fitting(cell) if "." in cell or "," in cell else []
                if len(marks) == 1:
                    return marks[0]
                if marks and ("," in cell or self.table.sheet.delimiter == ";"):
                    doubt = doubt or f"{self._place(number, column)} is {quoted(cell)}"
        if doubt:
            raise SumfitError(
                f"{doubt}, and nothing in the file shows whether that mark sets off decimals or "
                "thousands. Give --decimal ',' or --decimal '.'."
            )
        return "."

    def _place(self, number: int, column: int) -> str:
        return f"{self.table.sheet.place} {number}, column {quoted(self.table.header[column])},"

    def _not_a_number(self, number: int, column: int, text: str) -> SumfitError:
        place = self._place(number, column)
        if not text:
            return SumfitError(f"{place} is empty. Fill it in or remove the row.")
        if marks_fitting(text):
            return SumfitError(
                f"{place} is {quoted(text)}, but the decimal mark elsewhere is {self.mark!r}. "
                "Write all numbers one way."
            )
        return SumfitError(
            f"{place} is {quoted(text)}, not a number. Correct it, or leave the column out by "
            "naming the others with --features."
        )
