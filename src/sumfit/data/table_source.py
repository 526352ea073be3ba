"""Examples from a table's rows, and what to tell the user of how they were read."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from sumfit.core.arrays import Array
from sumfit.data.columns import DATE, NUMBER, all_kinds, cell_kinds, names_in_role
from sumfit.data.examples import Examples
from sumfit.data.frames import frame_examples
from sumfit.data.labels import printed_list
from sumfit.data.parsing import (
    Column,
    cell_text,
    days_of,
    each_distinct,
    in_column,
    is_written,
    marks_fitting,
    number_column,
    texts_of,
)
from sumfit.data.recognition import kind_of_column
from sumfit.data.roles import find_roles, needed_columns
from sumfit.data.source import ReadOptions, Source, label_text
from sumfit.data.table import Chunk, Table
from sumfit.encoders.kinds import IMAGE, Where
from sumfit.errors import SumfitError, listed, quoted

_HEADINGS = {"number": "numbers", "category": "categories", "date": "dates", "empty": "only gaps"}


class TableSource(Source):
    def __init__(self, table: Table, folder: Path, options: ReadOptions) -> None:
        self.name, self.header, self._table, self._folder = table.name, table.header, table, folder
        sample = table.sample()
        self.roles = roles = find_roles(table, sample, options)
        if table.is_numbered and options.is_new:
            answers = [*names_in_role(roles.get("label", [])), *roles.get("values", [])]
            roles["unheaded"] = [name for name in table.header if name not in answers]
        names = [*needed_columns(roles), *roles.get("beside", [])]
        self._at = {name: table.column(name, "--features") for name in names if table.find(name)}
        self._separator, self._labels = options.separator, names_in_role(roles.get("label", []))
        self._mark = self._decimal_mark(sample, options)
        self._is_one_hot = len(self._labels) == 1 and _is_one_hot(
            self._column(sample, self._labels[0])
        )
        self._recorded = {**roles, **({"separator": self._separator} if self._separator else {})}
        self._recorded |= {"decimal": ","} if self._mark == "," else {}
        self._sample, self._time_format = None, ""
        if time := roles.get("time"):
            asked = options.kinds.get(time, DATE)
            self._time_format = kind_of_column(time, self._column(sample, time), asked)
        if cell_kinds(roles):
            labels = self._targets(sample)[0]
            self._sample = replace(
                self._inputs(sample), labels=None if labels is None else labels.tolist()
            )
        self.notes = [*self._remarks(options), *table.notes]

    def __iter__(self) -> Iterator[Examples]:
        self.unlabelled = 0
        for chunk in self._table.chunks():
            labels, values = self._targets(chunk)
            # A regression's label is its first target, and rows to predict have neither.
            known: Any = ~np.isnan(values[:, :1]).any(axis=1) if labels is None else labels != ""
            if not known.all():
                self.unlabelled += int((~known).sum())
                chunk, values = chunk.only(known), values[known]
            if not known.any():
                continue
            examples = replace(
                self._inputs(chunk),
                labels=None if labels is None else labels[known].tolist(),
                typed=False,
                file=self.name,
                source=self._table.place,
                numbers=chunk.numbers.tolist(),
                whole_rows=pa.table(chunk.columns, self.header),
                sample=self._sample,
                values=values,
                tasks=self._tasks(chunk),
            )
            yield from examples.pieces(examples.kind.chunk_rows)

    def _column(self, chunk: Chunk, name: str) -> Column:
        return chunk.columns[self._at[name]]

    def _where(self, chunk: Chunk) -> Where:
        return lambda row: f"{self._table.place} {chunk.numbers[row]}"

    def _cell(self, chunk: Chunk, name: str) -> Where:
        return in_column(self._where(chunk), name)

    def _inputs(self, chunk: Chunk) -> Examples:
        if IMAGE.name in self.roles:
            paths = texts_of(self._column(chunk, self.roles[IMAGE.name]))
            return Examples(
                IMAGE, [IMAGE.from_cell(p, self._folder) for p in paths], columns=self._recorded
            )
        frame = {name: chunk.columns[at] for name, at in self._at.items()}
        return frame_examples(frame, self._recorded, self._mark, self._where(chunk))

    def _tasks(self, chunk: Chunk) -> list[Any] | None:
        """Each row's task, or its day."""
        name = self.roles.get("task") or self.roles.get("time")
        if not name:
            return None
        column, where = self._column(chunk, name), self._cell(chunk, name)
        if "task" in self.roles:
            tasks = each_distinct(column, partial(map, label_text))
        else:
            tasks = days_of(column, self._time_format.partition(":")[2], where).astype(object)
        for row in np.flatnonzero(~tasks.astype(bool))[:1]:
            raise SumfitError(f"{where(row)} is blank, so the row has no task. Fill it in.")
        return tasks.tolist()

    def _numbers(self, chunk: Chunk, names: list[str]) -> Array:
        columns = [
            number_column(self._column(chunk, n), self._mark, self._cell(chunk, n)) for n in names
        ]
        return np.reshape(columns, (len(names), len(chunk.numbers))).T

    def _targets(self, chunk: Chunk) -> tuple[Array | None, Array]:
        """Each row's label or list of labels, which is "" if it has none, and its numbers."""
        values = self._numbers(chunk, self.roles.get("values", []))
        if len(self._labels) == 1:
            column = self._column(chunk, self._labels[0])
            return each_distinct(column, partial(map, self._labels_in)), values
        return self._flagged(chunk) if self._labels else None, values

    def _flagged(self, chunk: Chunk) -> Array:
        """The labels of rows that have a column of 0 and 1 for each."""
        flags, names = self._numbers(chunk, self._labels), np.array(self._labels, object)
        for row, column in np.argwhere((flags != 0) & (flags != 1) & ~np.isnan(flags))[:1]:
            raise SumfitError(
                f"{self._cell(chunk, names[column])(row)} is {flags[row, column]:g}. With several "
                "--label columns, each holds 1 where a row has that label, and 0 where not."
            )
        rows = (
            "" if np.isnan(row).all() else _one_or_list(names[row == 1].tolist()) for row in flags
        )
        return np.fromiter(rows, object, len(flags))

    def _labels_in(self, cell: str) -> str | list[str]:
        """A cell's label, or its labels if it has the separator or is written as a list."""
        items = printed_list(cell.strip())
        if items is not None and self._is_one_hot:
            return _one_or_list([str(place) for place, item in enumerate(items) if item])
        if items is not None:
            return [label_text(cell_text(item)) for item in items]
        if self._separator:
            return [label_text(part) for part in cell.split(self._separator) if part.strip()]
        return label_text(cell)

    def _decimal_mark(self, sample: Chunk, options: ReadOptions) -> str:
        """One for the whole file, from the first number that can be read only one way."""
        if options.decimal not in (None, ".", ","):
            raise SumfitError(
                f"The decimal mark is {quoted(options.decimal)}. Give --decimal '.' or ','."
            )
        names = [name for name, kind in cell_kinds(self.roles).items() if kind == NUMBER]
        doubt, delimiter = None, self._table.delimiter
        for name in filter(
            self._at.__contains__,
            [] if options.decimal else [*names, *self.roles.get("values", [])],
        ):
            column = self._column(sample, name)
            cells = [cell.strip() for cell in texts_of(column)] if is_written(column) else []
            # Where a program writes 950, it does not write 1.200 for a number just over one.
            is_suspect = delimiter == ";" or (
                delimiter not in ("", ",")
                and any(re.fullmatch("-?[1-9][0-9]{0,2}", c) for c in cells)
            )
            for row, cell in enumerate(cells):
                marks = marks_fitting(cell) if "." in cell or "," in cell else []
                if len(marks) == 1:
                    return marks[0]
                if marks and ("," in cell or is_suspect):
                    doubt = doubt or f"{self._cell(sample, name)(row)} is {quoted(cell)}"
        if doubt and not options.usual_decimal:
            raise SumfitError(
                f"{doubt}, and nothing in the file shows whether that mark sets off decimals or "
                "thousands. Give --decimal ',' or --decimal '.'."
            )
        return options.decimal or options.usual_decimal or "."

    def _remarks(self, options: ReadOptions) -> Iterator[str]:
        """How each column was read, unless the user or the model had said so."""
        given, found = all_kinds(options.columns), defaultdict[str, list[str]](list)
        for role in self.roles.keys() & {"label", IMAGE.name} - options.columns.keys():
            found[f"{role} from"] = names_in_role(self.roles[role])
        for name, kind in all_kinds(self.roles).items():
            kind, _, form = kind.partition(":")
            if name not in self._at and kind != "ignore":
                found["gaps in place of"].append(name)
            elif given.get(name, "").partition(":")[0] != kind:
                heading = f"{_HEADINGS.get(kind, kind)}{f' ({form})' if form else ''} from"
                found["left out" if kind == "ignore" else heading].append(name)
        for heading in sorted(found, key=lambda heading: heading == "left out"):
            yield f"{self.name}: {heading} {listed(found[heading], 40)}"
        if self._is_one_hot:
            yield f"{self.name}: each list of 0 and 1 gives the labels at its positions, from 0"


def _one_or_list(labels: list[str]) -> Any:
    """A file in which every row has one label makes a model with one label to a row."""
    return labels[0] if len(labels) == 1 else labels


def _is_one_hot(column: Column) -> bool:
    lists = [printed_list(text.strip()) for text in set(texts_of(column)) if text.strip()]
    lengths = {
        len(own) if own is not None and all(v in (0, 1) for v in own) else 0 for own in lists
    }
    return len(lengths) == 1 and lengths.pop() > 1
