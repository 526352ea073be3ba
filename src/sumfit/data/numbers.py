"""Numbers as people write them: with a decimal point or comma, and grouped thousands."""

import re
from collections.abc import Sequence

import numpy as np

from sumfit.core.arrays import Array
from sumfit.data.records import Record
from sumfit.data.table import Table
from sumfit.errors import SumfitError, quoted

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
