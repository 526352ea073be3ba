"""A table of any format: its header, wherever that is, and its rows in chunks of Arrow columns."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sumfit.core.arrays import Array, scatter_keys
from sumfit.data.columns import numbered
from sumfit.data.labels import folded
from sumfit.data.parsing import Column, cell_text, column_from, texts_of
from sumfit.data.recognition import COUNTING_ROWS
from sumfit.data.sheets import Record, Sheet, unreadable
from sumfit.errors import SumfitError, listed, quoted

HEAD_ROWS = 200
CHUNK_CELLS, CHUNK_CHARS = 2**18, 2**24
SAMPLE_CELLS, SAMPLE_ROWS = 2**20, 8192


class Chunk(NamedTuple):
    numbers: Array
    """What names each row in a message."""

    columns: list[Column]

    def only(self, rows: Array) -> "Chunk":
        places = pa.array(np.flatnonzero(rows))
        return Chunk(self.numbers[rows], [column.take(places) for column in self.columns])


class Table(ABC):
    name: str
    place: str
    """With a row's number, it names the row in a message."""

    header: list[str]
    notes: Sequence[str] = ()
    delimiter = ""
    is_numbered = False
    """Whether it has no header, so that its columns are named by number."""

    header_hint = ""
    """The end of a message about its columns, if its first row may be data."""

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]: ...

    @property
    def names(self) -> list[str]:
        return [name for name in self.header if name]

    @property
    def chunk_rows(self) -> int:
        return min(max(CHUNK_CELLS // len(self.header), 64), 16384)

    def find(self, name: str) -> list[int]:
        """The columns of this name. Where there is no header, a number names one too."""
        return next((at[same(name)] for same, at in self._places if same(name) in at), [])

    @cached_property
    def _places(self) -> list[tuple[Callable[[str], str], dict[str, list[int]]]]:
        """For each way in which names may agree, strictest first, the columns by name."""
        ways: list[Any] = [
            (same, {}) for same in (str, folded, lambda own: own.removeprefix("column "))
        ]
        for (same, places), (at, name) in product(ways, enumerate(self.header)):
            places.setdefault(same(name), []).append(at)
        return ways

    def column(self, name: str, flag: str) -> int:
        found = self.find(name)
        if not found:
            raise SumfitError(
                f"{self.name} has no column {quoted(name)}. Its columns are {listed(self.names)}. "
                f"Name one with {flag}{self.header_hint}."
            )
        if len(found) > 1:
            raise SumfitError(f"{self.name} has {len(found)} columns {quoted(name)}. Rename one.")
        return found[0]

    def sample(self) -> Chunk:
        """The first rows, and others from all over the table, which may well be sorted."""
        most = min(max(SAMPLE_CELLS // len(self.header), 64), SAMPLE_ROWS)
        parts: list[tuple[Array, Chunk]] = []
        share, seen = 1.0, 0
        for chunk in self.chunks():
            places = np.arange(seen, seen := seen + len(chunk.numbers))
            parts.append((scatter_keys(places) * (places >= COUNTING_ROWS), chunk))
            start = len(parts) - 1  # earlier parts are thinned again only if the share halves
            while seen * share > most:
                share, start = share / 2, 0
            parts[start:] = [
                (keys[keys < share], own.only(keys < share)) for keys, own in parts[start:]
            ]
            parts = [part for part in parts if len(part[0])]
        if not parts:
            raise SumfitError(f"{self.name} has no rows. Add some, or leave it out.")
        columns = zip(*(chunk.columns for _, chunk in parts), strict=True)
        return Chunk(
            np.concatenate([chunk.numbers for _, chunk in parts]), list(map(_joined, columns))
        )


def _joined(parts: Sequence[Column]) -> Column:
    if len({part.type for part in parts}) == 1:
        return pa.concat_arrays(parts)
    return pa.array([text for part in parts for text in texts_of(part)], pa.string())


class ArrowTable(Table):
    """A Parquet or Arrow file, whose columns keep their types."""

    def __init__(self, path: Path, name: str, is_parquet: bool) -> None:
        self._path, self._is_parquet, self.name, self.place = path, is_parquet, name, f"{name} row"
        self._refusing = partial(
            unreadable, name, "Parquet" if is_parquet else "Arrow", pa.ArrowException, OSError
        )
        with self._refusing():
            file = self._open()
            self.header = (file.schema_arrow if is_parquet else file.schema).names
        if not self.header:
            raise SumfitError(f"{name} is empty. It needs columns and at least one row.")

    def chunks(self) -> Iterator[Chunk]:
        with self._refusing():
            file, start = self._open(), 1
            if self._is_parquet:
                is_heavy = any(pa.types.is_nested(kind) for kind in file.schema_arrow.types)
                batches = file.iter_batches(
                    min(self.chunk_rows, 1024) if is_heavy else self.chunk_rows
                )
            else:
                batches = map(file.get_batch, range(file.num_record_batches))
            for batch in batches:
                for at in range(0, len(batch), self.chunk_rows):
                    piece = batch.slice(at, self.chunk_rows)
                    yield Chunk(np.arange(start, start := start + len(piece)), piece.columns)

    def _open(self) -> Any:
        import pyarrow.parquet

        if self._is_parquet:
            return pyarrow.parquet.ParquetFile(self._path, buffer_size=2**16, pre_buffer=False)
        return pa.ipc.open_file(self._path)


class SheetTable(Table):
    """The header is the first row with all the ``named`` columns.

    With none named, it is the first full row, and one with a ``likely`` name is preferred. Rows
    above it are a title.
    """

    def __init__(
        self,
        sheet: Sheet,
        name: str,
        has_header: bool,
        named: Sequence[str],
        likely: Collection[str],
    ) -> None:
        self._sheet, self.name, self.place, self.delimiter = (
            sheet,
            name,
            sheet.place,
            sheet.delimiter,
        )
        head = list(islice(_filled(sheet.records()), HEAD_ROWS))
        if not head:
            raise SumfitError(f"{name} is empty. It needs a header and at least one row.")
        self._header_number, self._title_number, self._is_ragged = 0, 0, False
        if sheet.header:
            self.header = sheet.header
            return
        if not has_header:
            self.header, self.is_numbered = numbered(max(len(cells) for _, cells in head)), True
            if len(self.header) > 2 and len(head[0][1]) == 1:
                self._title_number = head[0][0]
                self.notes = [f"{self.place} {self._title_number} is taken for a title"]
            return
        self.header_hint = "; if those are data, pass --no-header"
        rows = [[cell_text(cell).strip() for cell in cells] for _, cells in head]
        at = _header_row(rows, named, likely)
        self._header_number, self.header = head[at][0], rows[at]
        if rows[at + 1 :] and all(len(r) == len(self.header) + 1 and r[-1] for r in rows[at + 1 :]):
            self.header = (
                ["", *self.header] if self.delimiter in (" ", "\t") else self.header
            )  # R's
        above = [n for n, row in enumerate(rows[:at]) if all(row) and len(row) == len(self.header)]
        if (
            len(self.header) > 1
            and len(above) > 1
            and head[above[-1]][0] == self._header_number - 1
        ):
            raise SumfitError(
                f"The header is at {self.place} {self._header_number}, but {len(above)} rows above "
                "it look like data. Give them the same header or remove them, or pass --no-header."
            )
        if at:
            self.notes = [
                f"header at {self.place} {self._header_number}; rows above: {at} taken for a title"
            ]

    def chunks(self) -> Iterator[Chunk]:
        rows = self._rows()
        # The first few rows show how heavy a row is, as one with an embedding or an essay may be.
        size = 64
        while records := list(islice(rows, size)):
            numbers = [number for number, _ in records]
            columns = zip(*(cells for _, cells in records), strict=True)
            chunk = [column_from(own, partial(self._where, numbers)) for own in columns]
            yield Chunk(np.array(numbers), chunk)
            size = min(
                self.chunk_rows,
                CHUNK_CHARS * len(records) // (sum(c.nbytes for c in chunk) + 1) + 1,
            )

    def _where(self, numbers: list[int], row: int) -> str:
        return f"{self.place} {numbers[row]}"

    def _rows(self) -> Iterator[Record]:
        """Every row below the header but blank ones and, as in joined files, the header again."""
        names, width = [folded(name) for name in self.header], len(self.header)
        for number, cells in _filled(self._sheet.records()):
            if number <= max(self._header_number, self._title_number):
                continue
            if len(cells) != width:
                cells = self._fitted(number, cells)
            last = cells[-1] if self._header_number and width > 1 else None
            like_header = isinstance(last, str) and len(last) < 99 and folded(last) in names
            if not (
                like_header
                and sorted(own := [folded(cell_text(c)) for c in cells]) == sorted(names)
            ):
                yield number, cells
            elif own != names:
                raise SumfitError(
                    f"{self.place} {number} repeats the header in another order. Give the "
                    "rows from there on as a file of their own."
                )

    def _fitted(self, number: int, cells: list[Any]) -> list[Any]:
        width = len(self.header)
        # Between spaces, nothing shows which cell is the missing one.
        if any(cell_text(cell).strip() for cell in cells[width:]) or self.delimiter == " ":
            raise SumfitError(
                f"{self.place} {number} has {len(cells)} cells, but the header has {width}. Put "
                "quotes around a text that holds the delimiter, and write NA in a gap."
            )
        if len(cells) < width and not self._is_ragged:
            self._is_ragged = True
            short = f"{self.place} {number} is short of cells. They are gaps, here and in such rows"
            self.notes = [*self.notes, short]
        return cells[:width] + [""] * (width - len(cells))


def _filled(records: Iterator[Record]) -> Iterator[Record]:
    # Old Windows programs end a file with Ctrl-Z.
    return (r for r in records if any(cell_text(cell).strip().strip("\x1a") for cell in r[1]))


def _header_row(rows: list[list[str]], named: Sequence[str], likely: Collection[str]) -> int:
    names = [[folded(cell) for cell in cells if cell] for cells in rows]
    usual = Counter(map(len, reversed(names))).most_common(1)[0][0]
    # The header may leave one column unnamed, as pandas does for its index.
    full = [at for at, row in enumerate(names) if len(row) >= max(usual - 1, min(usual, 2))]
    wanted = {folded(name) for name in named}
    if wanted:
        with_names = [at for at in [*full, *range(len(rows))] if wanted <= set(names[at])]
    else:
        needed = {at: 1 if at == full[0] else 2 for at in full[:4]}  # one may be a word of the data
        with_names = [at for at in needed if len(set(names[at]) & set(likely)) >= needed[at]]
    return (with_names or full)[0]
