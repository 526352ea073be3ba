"""From whatever a Python caller passes as ``X`` to ``Examples``."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from numbers import Number
from typing import Any

import numpy as np
from scipy import sparse

from sumfit.core.arrays import Matrix
from sumfit.data.columns import (
    CATEGORY,
    EMPTY,
    IGNORE,
    all_kinds,
    cell_kinds,
    names_in_role,
    numbered,
)
from sumfit.data.examples import Examples, Reading
from sumfit.encoders.kinds import ANY, IMAGE, TEXT, VECTOR, kind_of
from sumfit.errors import SumfitError, listed, quoted

NUMERIC = np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?"


def examples_of(X: Any, reading: Reading) -> Examples:
    """Whatever a Python caller passes as ``X``, for a model that reads as described."""
    X = as_rows(X, "X")
    names, is_list = column_names(X), isinstance(X, list | tuple)
    if reading.kind is ANY:
        rows = np.asarray(X) if hasattr(X, "columns") else X
        return Examples(ANY, X if isinstance(X, np.ndarray) else list(rows))
    if (is_list or isinstance(X, np.ndarray)) and len(X) and IMAGE.is_pixels(X[0]):
        return Examples(IMAGE, list(X))
    if len(set(names)) < len(names):
        twice = sorted({name for name in names if names.count(name) > 1})
        raise SumfitError(f"X has more than one column named {listed(twice)}. Rename them.")
    if is_list and any(isinstance(row, Mapping) for row in X):
        return records_of(X, reading)
    items = _single_column(X)
    is_table = "features" in reading.columns or isinstance(reading.asked, Mapping)
    is_cell = is_table and not reading.kind and bool(items) and _has_rows(X)
    if "features" in reading.columns and items and not (reading.kind or _has_rows(X)):
        raise SumfitError("X is a flat list, and this model reads rows. Pass even one as [row].")
    if not is_cell and (kind := kind_of(items, reading.kind)):
        return Examples(kind, items, columns={kind.name: names[0]} if names else {})
    if not _are_plain_numbers(X, names, reading):
        return _table(X, names, reading)
    x = np.zeros((0, 1)) if is_list and not X else _numbers(X)
    return Examples(VECTOR, x, columns={"features": names} if names else {})


def as_rows(values: Any, name: str) -> Any:
    """A list, tuple, array or data frame. Refuses a single value, and anything without an order."""
    if isinstance(values, str | bytes | int | float) or IMAGE.is_object(values):
        raise SumfitError(
            f"{name} is the single value {quoted(values)}. Pass a list, even of one: [value]."
        )
    if values is None or (isinstance(values, Mapping | Set) and not sparse.issparse(values)):
        raise SumfitError(f"{name} is {quoted(values)}. Pass a list or an array, in order.")
    if isinstance(values, list | tuple) or hasattr(values, "shape"):
        return values
    return np.asarray(values) if hasattr(values, "__array__") else list(values)


def column_names(table: Any) -> list[str]:
    names = list(getattr(table, "column_names", None) or getattr(table, "columns", []))
    return list(map(str, names)) if any(isinstance(name, str) for name in names) else []


def records_of(records: Sequence[Any], reading: Reading) -> Examples:
    """Rows with named fields. A field that a row lacks is a gap, and a plain text is the first."""
    from sumfit.data import frames  # Arrow is slow to import, and only tables need it

    if not all(isinstance(row, Mapping) for row in records):
        field = next(name for row in records if isinstance(row, Mapping) for name in row)
        field = next(iter(names_in_role(reading.columns.get(TEXT.name, []))), field)
        records = [row if isinstance(row, Mapping) else {field: row} for row in records]
    return frames.given_examples(frames.frame_of_records(records), reading, sparse=True)


def _are_plain_numbers(X: Any, names: list[str], reading: Reading) -> bool:
    """Whether no column needs a closer look. What is not rows at all is refused as numbers."""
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
    if isinstance(X, list | tuple):
        return any(isinstance(row, list | tuple | np.ndarray) for row in X)
    return len(X.shape) == 2


def _holds_only_numbers(X: Any) -> bool:
    """Or a dict, which is no kind of cell, and which scikit-learn's own check then names."""
    if hasattr(X, "columns"):
        return all(getattr(kind, "char", "O") in NUMERIC for kind in getattr(X, "dtypes", [None]))
    if getattr(getattr(X, "dtype", None), "kind", "O") != "O":
        return bool(X.dtype.char in NUMERIC)
    rows = (row[:1] if getattr(row, "dtype", object) != np.dtype(object) else row for row in X)
    kinds = {type(value) for row in rows for value in (row if np.iterable(row) else [None])}
    return all(issubclass(kind, Number | np.bool_ | dict) for kind in kinds)


def _table(X: Any, names: list[str], reading: Reading) -> Examples:
    """Columns with no names are the model's, in order, or else are numbered.

    Beside a text, with no names to go by, columns of nothing but words are its other fields.
    """
    from sumfit.data import frames

    is_frame = hasattr(X, "columns")
    rows = (row for row in X if isinstance(row, list | tuple | np.ndarray))
    count = X.shape[1] if is_frame else max(map(len, rows))
    known = [name for name, kind in all_kinds(reading.columns).items() if kind != IGNORE]
    has_beside = "beside" in reading.columns
    own = names or (known if len(known) == count and not has_beside else numbered(count))
    frame = frames.frame_of_table(X, own) if is_frame else frames.frame_of_rows(X, own)
    reading = reading if names else reading._replace(counts_rows=False)
    examples = frames.given_examples(frame, reading)
    are_words = set(cell_kinds(examples.columns).values()) <= {CATEGORY, EMPTY}
    if examples.beside is not None and are_words and not (names or reading.asked or has_beside):
        reading = reading._replace(asked=dict.fromkeys(own, TEXT.name))
        examples = frames.given_examples(frame, reading)
    is_plain = examples.columns.keys() <= {TEXT.name, "features"}
    return replace(examples, columns={}) if is_plain and not names else examples


def _single_column(X: Any) -> list[Any]:
    """The values of ``X`` if it has one column, and otherwise none."""
    if sparse.issparse(X):
        return []
    if isinstance(X, list | tuple) and not (X and isinstance(X[0], list | tuple)):
        return list(X)
    single = np.shape(X[:1] if isinstance(X, list | tuple) else X)[1:] in [(), (1,)]
    return np.asarray(X, object).ravel().tolist() if single else []


def _numbers(X: Any) -> Matrix:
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
