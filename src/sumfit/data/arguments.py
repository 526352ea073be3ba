"""Whatever a Python caller passes as ``X``, and a request's records, become ``Examples``."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Number
from typing import Any

import numpy as np
from scipy import sparse

from sumfit.data import Examples, Reading
from sumfit.data.columns import names_in_role, numbered_names, used_columns
from sumfit.data.labels import as_rows
from sumfit.encoders.kinds import ANY, IMAGE, VECTOR, kind_of
from sumfit.errors import SumfitError, listed
from sumfit.linalg import Matrix

_NUMERIC_TYPE_CODES = np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?"
_ROW_TYPES = (list, tuple, np.ndarray)


def examples_of(X: Any, reading: Reading) -> Examples:
    """Return ``X`` as a batch: of single inputs such as texts, of numbers, or of a table's rows."""
    X = as_rows(X, "X")
    if reading.kind is ANY:
        rows = np.asarray(X) if hasattr(X, "columns") else X
        return Examples(ANY, X if isinstance(X, np.ndarray) else list(rows))
    if IMAGE.is_pixels(X) and X.shape[2:] in [(1,), (3,), (4,)]:
        raise SumfitError(f"X is one image, of shape {X.shape}. Pass a list, even of one: [X].")
    if isinstance(X, _ROW_TYPES) and len(X) and IMAGE.is_pixels(X[0]):
        return Examples(IMAGE, list(X))
    if isinstance(X, list | tuple) and any(isinstance(row, Mapping) for row in X):
        return records_of(X, reading)
    names = column_names(X)
    if len(set(names)) < len(names):
        twice = sorted({name for name in names if names.count(name) > 1})
        raise SumfitError(f"X has more than one column named {listed(twice)}. Rename them.")
    items = _single_inputs(X, reading)
    if kind := kind_of(items, reading.kind):
        return Examples(kind, items, columns={kind.name: names[0]} if names else {})
    if _are_plain_numbers(X, names, reading):
        return Examples(VECTOR, _as_matrix(X), columns={"features": names} if names else {})
    if names:
        return _table_examples(dict(zip(names, _columns_of(X), strict=True)), reading)
    return _unnamed_table_examples(_columns_of(X), reading)


def records_of(records: Sequence[Any], reading: Reading) -> Examples:
    """Return a batch of rows with named fields, which keep the order in which they first appear.

    A field that a row lacks is a gap. A plain text among the rows is the first field.
    """
    if not all(isinstance(row, Mapping) for row in records):
        field = next(name for row in records if isinstance(row, Mapping) for name in row)
        field = next(iter(names_in_role(reading.columns.get("text", []))), field)
        records = [row if isinstance(row, Mapping) else {field: row} for row in records]
    names = {name: None for record in records for name in record}
    if not names or not all(isinstance(name, str) for name in names):
        raise SumfitError(
            f"The fields are named {listed(names) or 'nothing'}. Name each with a text."
        )
    table = {name: [row.get(name) for row in records] for name in names}
    return _table_examples(table, reading, may_lack_columns=True)


def column_names(table: Any) -> list[str]:
    """Return the column names of a data frame or an Arrow table, or none if no name is a text."""
    names = list(getattr(table, "column_names", None) or getattr(table, "columns", []))
    return list(map(str, names)) if any(isinstance(name, str) for name in names) else []


def _table_examples(table: Mapping[str, Any], reading: Reading, **rules: Any) -> Examples:
    """Return a batch from each column's values. ``rules`` are passed to ``infer_schema``."""
    from sumfit.data.parsing import column_from  # Arrow is slow to import, and only tables need it
    from sumfit.data.schema import check_column_count, infer_schema

    check_column_count(len(table), "X")
    where = "row {}".format
    frame = {name: column_from(values, where) for name, values in table.items()}
    return infer_schema(frame, reading, **rules).read_inputs(frame, where)


def _unnamed_table_examples(columns: list[Any], reading: Reading) -> Examples:
    """Return a batch from columns with no names: the model's, in order, or else numbered ones."""
    names = used_columns(reading.columns)
    if len(names) != len(columns) or "beside" in reading.columns:
        names = numbered_names(len(columns))
    examples = _table_examples(dict(zip(names, columns, strict=True)), reading, has_names=False)
    needs_record = examples.columns.keys() - {"text", "features"}
    return examples if needs_record else replace(examples, columns={})


def _columns_of(X: Any) -> list[Any]:
    """Return each column's values, from a data frame, an Arrow table, an array or a list of rows.

    A plain text among a list's rows is a first field, with the others blank.
    """
    if hasattr(X, "to_arrow") or hasattr(X, "column_names"):
        return (X.to_arrow() if hasattr(X, "to_arrow") else X).columns
    if hasattr(X, "columns"):
        return [values for _, values in X.items()]
    if isinstance(X, np.ndarray):
        return list(X.T)
    width = max(len(row) for row in X if isinstance(row, _ROW_TYPES))
    rows = [[row, *[None] * (width - 1)] if isinstance(row, str) else row for row in X]
    for number, row in enumerate(rows):
        if not hasattr(row, "__len__") or len(row) != width:
            raise SumfitError(
                f"Row {number} does not have {width:,} values. Give every row as many."
            )
    return list(zip(*rows, strict=True))


def _single_inputs(X: Any, reading: Reading) -> list[Any]:
    """Return the values of a flat list or a lone column, or none if they are a table's cells."""
    if sparse.issparse(X):
        return []
    is_list = isinstance(X, list | tuple)
    if is_list and not (X and isinstance(X[0], list | tuple)):
        items = list(X)
    elif np.shape(X[:1] if is_list else X)[1:] in [(), (1,)]:
        items = np.asarray(X, object).ravel().tolist()
    else:
        return []
    reads_cells = "features" in reading.columns
    if not items or reading.kind or not (reads_cells or isinstance(reading.asked, Mapping)):
        return items
    if reads_cells and not _has_rows(X):
        raise SumfitError("X is a flat list, and this model reads rows. Pass even one as [row].")
    return [] if _has_rows(X) else items


def _are_plain_numbers(X: Any, names: list[str], reading: Reading) -> bool:
    """Return whether ``X`` needs no schema. What is not rows at all is then refused as numbers."""
    if sparse.issparse(X) or not len(X) or not _has_rows(X):
        return True
    if not _holds_only_numbers(X):
        return False
    has_beside = "beside" in reading.columns
    if (has_beside and not names) or (reading.kind and not has_beside):
        return True  # embeddings alone
    is_settled = not names or set(names) == set(reading.columns.get("features", []))
    return is_settled and not ("kinds" in reading.columns or isinstance(reading.asked, Mapping))


def _has_rows(X: Any) -> bool:
    """Return whether ``X`` has two dimensions, as a list of lists does."""
    if isinstance(X, list | tuple):
        return any(isinstance(row, _ROW_TYPES) for row in X)
    return len(X.shape) == 2


def _holds_only_numbers(X: Any) -> bool:
    """Return whether all cells are numbers. A dict passes, for scikit-learn's check to name it."""
    if hasattr(X, "columns"):
        codes = (getattr(dtype, "char", "O") for dtype in getattr(X, "dtypes", [None]))
        return all(code in _NUMERIC_TYPE_CODES for code in codes)
    if getattr(getattr(X, "dtype", None), "kind", "O") != "O":
        return bool(X.dtype.char in _NUMERIC_TYPE_CODES)
    rows = (row[:1] if getattr(row, "dtype", object) != np.dtype(object) else row for row in X)
    types = {type(value) for row in rows for value in (row if np.iterable(row) else [None])}
    return all(issubclass(cell_type, Number | np.bool_ | dict) for cell_type in types)


def _as_matrix(X: Any) -> Matrix:
    """Return rows of numbers as a dense or a CSR array, or raise if they are something else."""
    if isinstance(X, list | tuple) and not X:
        return np.zeros((0, 1))
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind == "f":
        return X
    from sklearn.utils import check_array  # slow to import, and no command needs it

    try:
        x = check_array(X, accept_sparse="csr", ensure_all_finite=False, ensure_min_samples=0)
    except (ValueError, np.exceptions.DTypePromotionError) as error:
        raise SumfitError(
            f"X must be one column of inputs, a table, or rows of numbers: {error}"
        ) from None
    if sparse.issparse(x):
        x = sparse.csr_array(x.astype(np.float64))
        x.sum_duplicates()
    return x
