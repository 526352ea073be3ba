"""Writing tables for spreadsheets to open, so that users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import IO, Any, TextIO, TypeAlias

from sumfit.data import Examples
from sumfit.errors import SumfitError

Table: TypeAlias = Iterable[Sequence[Any]]
"""A header, and then rows. None is an empty cell."""
FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
"""A spreadsheet runs a cell that starts with one of these. The last four are full-width forms."""
_PLAIN_NUMBER = re.compile(r"-?(?=.{1,15}$)(0|[1-9][0-9]*)(\.[0-9]*[1-9])?")
"""A workbook holds such a number with no loss, unlike 007, 1.10 or one of 16 digits."""


def cell_texts(batch: Examples) -> list[list[str]]:
    """Return each row's cells in all its file's columns or, if that has none, its input alone."""
    if batch.whole_rows is None:
        return [[batch.shown(row)] for row in range(len(batch))]
    from sumfit.data.parsing import texts_of, whole_column  # which loads Arrow

    columns = [texts_of(whole_column(column)) for column in batch.whole_rows.columns]
    return [list(row) for row in zip(*columns, strict=True)]


def extended_header(header: Sequence[str], added: Sequence[str]) -> list[str]:
    """Return a header with more columns, which are renamed if any clashes with an old one."""
    while set(added) & set(header):
        added = [f"new_{name}" for name in added]
    return [*header, *added]


def write_csv(table: Table, to: TextIO, delimiter: str = ",") -> None:
    """Write a table, with an apostrophe before any text that a spreadsheet would run."""
    from sumfit.data.parsing import decimal_marks_fitting  # which loads Arrow

    def escaped(value: object) -> str:
        text = "" if value is None else str(value)
        risky = text.lstrip().startswith(FORMULA_STARTS) or text.startswith(("\t", "\r"))
        is_number = risky and re.search("[0-9]", text) and decimal_marks_fitting(text)
        return f"'{text}" if risky and not is_number else text

    # Every cell is quoted, so that no other delimiter inside one can start a new cell.
    writer = csv.writer(to, delimiter=delimiter, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerows(map(escaped, row) for row in table)


def write_csv_file(table: Table, to: IO[bytes], delimiter: str = ",") -> None:
    """Write a table in UTF-8, with the byte-order mark that tells Excel so."""
    text = io.TextIOWrapper(to, "utf-8-sig", newline="")
    write_csv(table, text, delimiter)
    text.detach()


def write_xlsx_file(table: Table, to: IO[bytes]) -> None:
    """Write a workbook of only texts and numbers. Raise if a sheet cannot hold the table."""
    from xlsxwriter import Workbook

    with Workbook(to, {"in_memory": True}) as workbook:
        sheet = workbook.add_worksheet()
        sheet.freeze_panes(1, 0)
        for row, cells in enumerate(table):
            for column, value in enumerate(cells):
                text = "" if value is None else str(value)
                if _PLAIN_NUMBER.fullmatch(text):
                    failed = sheet.write_number(row, column, float(text))
                else:
                    failed = text and sheet.write_string(row, column, text)
                if failed:
                    raise SumfitError(
                        f"A workbook cannot hold row {row + 1:,}, column {column + 1:,}: the text "
                        "is too long, or the table too large. Export it as CSV."
                    )
