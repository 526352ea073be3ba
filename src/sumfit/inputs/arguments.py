"""From whatever a Python caller passes as ``X`` to ``Examples``."""

import re
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
from scipy import sparse

from sumfit.core.arrays import Matrix
from sumfit.errors import SumfitError, listed, quoted
from sumfit.inputs.examples import Examples
from sumfit.inputs.kinds import ANY, IMAGE, TEXT, VECTOR, Kind, kind_of

MISSING = ("None", "nan", "<NA>", "NaT")
"""How Python, NumPy and pandas print a missing value."""

_SENTENCE = re.compile(r"\S\s+\S+\s+\S|[\u0e00-\u0eff\u3040-\u9fff]{4}")
"""Three words, or a run in a script that has no spaces."""


def examples_of(X: Any, reads: Kind | None) -> Examples:
    """Whatever a Python caller passes as ``X``. ``reads`` is the kind that the model takes."""
    X = as_rows(X, "X")
    names, is_list = column_names(X), isinstance(X, list | tuple)
    if reads is ANY:
        rows = np.asarray(X) if hasattr(X, "columns") else X
        return Examples(ANY, X if isinstance(X, np.ndarray) else list(rows))
    if (is_list or isinstance(X, np.ndarray)) and len(X) and IMAGE.is_pixels(X[0]):
        return Examples(IMAGE, list(X))
    if texts := _text_fields(X, names, reads):
        return texts
    if kind := kind_of(items := _single_column(X), reads):
        return Examples(kind, items, columns={kind.name: names[0]} if names else {})
    if len(set(names)) < len(names):
        twice = sorted({name for name in names if names.count(name) > 1})
        raise SumfitError(f"X has more than one column named {listed(twice)}. Rename them.")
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
    names = list(getattr(table, "columns", []))
    return names if all(isinstance(name, str) for name in names) else []


def records_of(records: Sequence[Any]) -> Examples:
    """Rows of text with named fields. A field that a row lacks is blank."""
    names = list({name: None for row in records if isinstance(row, Mapping) for name in row})
    if not all(isinstance(name, str) for name in names):
        raise SumfitError(f"The fields are named {listed(names)}. Name each with a text.")
    rows = [list(map(row.get, names)) if isinstance(row, Mapping) else row for row in records]
    return _with_fields(rows, names)


def _text_fields(X: Any, names: list[str], reads: Kind | None) -> Examples | None:
    """``X`` as rows with several fields of text, if that is what it holds."""
    numeric = getattr(getattr(X, "dtype", None), "kind", "O") in "biuf"
    if numeric or not len(X) or reads not in (None, TEXT):
        return None
    is_list = isinstance(X, list | tuple)
    if is_list and any(isinstance(row, Mapping) for row in X):
        return records_of(X)
    first = X[:100] if is_list else np.asarray(X[:100], object).tolist()
    rows = [row for row in first if isinstance(row, list | tuple) and len(row) > 1]
    texts = [value for row in rows for value in row if isinstance(value, str)]
    # With no sentence among them, they are more likely categories, or numbers as text.
    if texts and (reads or any(map(_SENTENCE.search, texts))):
        return _with_fields(X if is_list else np.asarray(X, object).tolist(), names)
    return None


def _with_fields(rows: Sequence[Any], names: list[str]) -> Examples:
    def filled(value: Any) -> Any:
        return "" if not isinstance(value, str) and str(value) in MISSING else value

    items = [tuple(map(filled, row)) if isinstance(row, list | tuple) else row for row in rows]
    columns = {TEXT.name: names if len(names) > 1 else names[0]} if names else {}
    return Examples(TEXT, items, columns=columns)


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
            f"X must be one column of inputs, or rows of numbers (dates as seconds): {error}"
        ) from None
    if sparse.issparse(x):
        x = sparse.csr_array(x.astype(np.float64))
        x.sum_duplicates()
    return x
