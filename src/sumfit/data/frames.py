"""From named columns to ``Examples``, whether they come from a file, Python or a request."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sumfit.core.arrays import Array
from sumfit.data import parsing
from sumfit.data.columns import (
    CATEGORY,
    DATE,
    EMBEDDING,
    EMPTY,
    IGNORE,
    NUMBER,
    TEXT_FIELD,
    all_kinds,
    cell_kinds,
    check_request_holds,
    check_same_columns,
    names_in_role,
    roles_of,
)
from sumfit.data.examples import Examples, Reading
from sumfit.data.parsing import Column, Frame, column_from, in_column
from sumfit.data.recognition import kind_of_cell, recognise
from sumfit.encoders.kinds import CELLS, TEXT, VECTOR, Where, check_cell_sizes
from sumfit.errors import SumfitError, listed

_ROW = "row {}".format


def frame_examples(frame: Frame, columns: Mapping[str, Any], mark: str, where: Where) -> Examples:
    """The inputs that a frame holds in these roles. ``mark`` is that of decimals written out."""
    rows, kinds = len(next(iter(frame.values()))), cell_kinds(columns)
    cells = np.full((rows, len(kinds)), np.nan, order="F")
    for place, (name, kind) in enumerate(kinds.items()):
        if name in frame:
            cells[:, place] = _cells(frame[name], kind, mark, in_column(where, name))
    if "kinds" in columns or "beside" in columns:  # where a huge number would pass for a code
        are_numbers = [kind == NUMBER for kind in kinds.values()]
        check_cell_sizes(np.where(are_numbers, cells, 0), where, list(kinds))
    beside = cells if "beside" in columns else None
    if EMBEDDING in columns:
        vectors = parsing.vector_column(
            frame[columns[EMBEDDING]], in_column(where, columns[EMBEDDING])
        )
        return Examples(VECTOR, vectors, columns=columns, beside=beside)
    if TEXT_FIELD in columns:
        names = names_in_role(columns[TEXT_FIELD])
        fields = [parsing.texts_of(frame[name]) if name in frame else [""] * rows for name in names]
        texts = fields[0] if len(fields) == 1 else list(zip(*fields, strict=True))
        return Examples(TEXT, texts, columns=columns, beside=beside)
    return Examples(CELLS if "kinds" in columns else VECTOR, cells, columns=columns)


def given_examples(frame: Frame, reading: Reading, sparse: bool = False) -> Examples:
    """A caller's own columns, all of which must be known to a model that has any on record.

    In ``sparse`` records, a column that no row has is one of gaps.
    """
    asked = _by_name(reading.asked, list(frame))
    check_request_holds(asked, reading.columns)
    kinds, notes = all_kinds(reading.columns), []
    if cell_kinds(reading.columns) or EMBEDDING in reading.columns:
        needed = [name for name, kind in kinds.items() if kind != IGNORE]
        optional = sparse or ("beside" in reading.columns and TEXT_FIELD in reading.columns)
        given = [name for name in frame if kinds.get(name) != IGNORE]
        check_same_columns(list({*given, *needed}) if optional else given, needed)
        kinds |= {n: kind_of_cell(n, frame[n], asked.get(n)) for n in frame if kinds[n] == EMPTY}
    elif (
        reading.kind is TEXT
        and not reading.is_new
        and not all(map(parsing.is_numeric, frame.values()))
    ):
        kinds = {name: IGNORE if kinds.get(name) == IGNORE else TEXT_FIELD for name in frame}
    else:
        if unknown := asked.keys() - frame.keys():
            raise SumfitError(f"There is no column {listed(unknown)}. Name one of {listed(frame)}.")
        kinds = recognise(frame, asked, reading.counts_rows)
        if left := [name for name in frame if kinds[name] == IGNORE and name not in asked]:
            notes = [
                f"Left out as IDs or lists: {listed(left)}. To use one, give its kind in columns."
            ]
    return replace(frame_examples(frame, roles_of(kinds), ".", _ROW), notes=notes)


def frame_of_table(table: Any, names: list[str]) -> Frame:
    """A data frame of pandas or Polars, or an Arrow table."""
    if hasattr(table, "to_arrow") or hasattr(table, "column_names"):
        columns = (table.to_arrow() if hasattr(table, "to_arrow") else table).columns
        return dict(zip(names, map(parsing.whole_column, columns), strict=True))
    return {
        name: column_from(values, _ROW)
        for name, (_, values) in zip(names, table.items(), strict=True)
    }


def frame_of_rows(rows: Any, names: list[str]) -> Frame:
    """A plain text among the rows is a first field, with the others blank."""
    if isinstance(rows, np.ndarray):
        columns: Any = rows.T
    else:
        rows = [[row, *[None] * (len(names) - 1)] if isinstance(row, str) else row for row in rows]
        if wrong := [
            n for n, row in enumerate(rows) if not hasattr(row, "__len__") or len(row) != len(names)
        ]:
            raise SumfitError(
                f"Row {wrong[0]} does not have {len(names):,} values. Give every row as many."
            )
        columns = zip(*rows, strict=True)
    return {name: column_from(values, _ROW) for name, values in zip(names, columns, strict=True)}


def frame_of_records(records: Sequence[Mapping[str, Any]]) -> Frame:
    """The names are in the order in which they first appear."""
    names = {name: None for record in records for name in record}
    if not names or not all(isinstance(name, str) for name in names):
        raise SumfitError(
            f"The fields are named {listed(names) or 'nothing'}. Name each with a text."
        )
    return {name: column_from([row.get(name) for row in records], _ROW) for name in names}


def _by_name(asked: Any, names: list[str]) -> dict[str, str]:
    """Kinds may be asked for by a column's name, or by its position from 0."""
    if not isinstance(asked, Mapping):
        return {}
    positions: dict[Any, str] = dict(enumerate(names))
    return {str(positions.get(name, name)): kind for name, kind in asked.items()}


def _cells(column: Column, kind: str, mark: str, where: Where) -> Array:
    if kind == CATEGORY:
        return parsing.category_column(column)
    if kind.startswith(DATE):
        return parsing.date_column(column, kind.partition(":")[2], where)
    return parsing.number_column(column, mark, where)
