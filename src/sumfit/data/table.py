"""A table: its header, wherever that is, and its rows."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from sumfit.data.records import Record, Sheet
from sumfit.errors import SumfitError, listed, quoted
from sumfit.learners.labels import folded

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
