"""From whatever a Python caller passes as ``X`` and ``y`` to examples."""

import os
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array, column_or_1d

from sumfit.errors import SumfitError, listed, quoted
from sumfit.learners.examples import IMAGE_SUFFIXES, Examples
from sumfit.learners.labels import is_several

_SEVERAL = "Give each row a label, or a list of the labels that it has, such as ['a', 'c']."


def examples_of(X: Any, reads: str | None) -> Examples:
    """``reads`` is the kind of input that the model's encoder takes, if it has one yet."""
    X = _rows(X, "X")
    names = column_names(X)
    if reads == "any":
        return Examples("any", X if isinstance(X, np.ndarray) else _listed(X))
    if _are_pixels(X):
        return Examples("image", list(X))
    items = _raw_items(X, reads)
    if items is not None:
        kind = "image" if reads == "image" or _are_images(items, reads) else "text"
        return Examples(kind, items, columns={kind: names[0]} if names else {})
    if len(set(names)) < len(names):
        twice = sorted({name for name in names if names.count(name) > 1})
        raise SumfitError(f"X has more than one column named {listed(twice)}. Rename them.")
    if isinstance(X, list | tuple) and not X:
        return Examples("vector", np.zeros((0, 1)))
    try:
        x = check_array(X, accept_sparse="csr", ensure_all_finite=False, ensure_min_samples=0)
    except (ValueError, np.exceptions.DTypePromotionError) as error:
        raise SumfitError(
            f"X must be one column of inputs, or rows of numbers (dates as seconds): {error}"
        ) from None
    if sparse.issparse(x):
        x = sparse.csr_array(x.astype(np.float64))
        x.sum_duplicates()
    return Examples("vector", x, columns={"features": names} if names else {})


def column_names(table: Any) -> list[str]:
    names = list(getattr(table, "columns", []))
    return names if all(isinstance(name, str) for name in names) else []


def labels_of(y: Any) -> list[Any]:
    if y is None:
        raise SumfitError("This call requires y to be passed, but the target y is None.")
    y = _rows(y, "y")
    if np.ndim(y[:0] if isinstance(y, list | tuple) else y) == 1 and any(map(is_several, y)):
        if _is_indicator(y):
            raise SumfitError(f"y looks like a matrix of 0 and 1. {_SEVERAL}")
        return list(y)
    if np.shape(y[:0] if isinstance(y, list | tuple) else y)[1:] not in [(), (1,)]:
        raise SumfitError(f"y has the shape {np.shape(y)}. {_SEVERAL}")
    # As objects, since NumPy would turn a mix of texts, numbers and NaN into texts.
    return column_or_1d(np.asarray(y, object), warn=True).tolist()


def _is_indicator(y: Any) -> bool:
    """A list of labels has no repeats, so three or more of 0 and 1 are something else."""
    return all(is_several(row) and len(row) > 2 and all(v in (0, 1) for v in row) for row in y)


def _rows(values: Any, name: str) -> Any:
    if isinstance(values, str | bytes | os.PathLike | int | float) or _is_image(values):
        raise SumfitError(
            f"{name} is the single value {quoted(values)}. Pass a list, even of one: [value]."
        )
    if values is None or (isinstance(values, Mapping | Set) and not sparse.issparse(values)):
        raise SumfitError(f"{name} is {quoted(values)}. Pass a list or an array, in order.")
    if isinstance(values, list | tuple) or hasattr(values, "shape"):
        return values
    return np.asarray(values) if hasattr(values, "__array__") else list(values)


def _listed(X: Any) -> list[Any]:
    return list(np.asarray(X)) if hasattr(X, "columns") else list(X)


def _raw_items(X: Any, reads: str | None) -> list[Any] | None:
    """The texts or images that ``X`` holds in one column, or None if it holds numbers."""
    if sparse.issparse(X):
        return None
    if isinstance(X, list | tuple) and not (X and isinstance(X[0], list | tuple)):
        items = list(X)
    else:
        single = np.shape(X[:1] if isinstance(X, list | tuple) else X)[1:] in [(), (1,)]
        items = np.asarray(X, object).ravel().tolist() if single else []
    raw = any(isinstance(item, str | os.PathLike) or _is_image(item) for item in items)
    return items if raw or (reads and items) else None


def _is_image(item: Any) -> bool:
    return hasattr(item, "getbands")  # a PIL image, without importing PIL


def _are_pixels(X: Any) -> bool:
    """Images as arrays of bytes: height by width, then any channels."""
    first = X[0] if isinstance(X, list | tuple | np.ndarray) and len(X) else None
    return isinstance(first, np.ndarray) and first.dtype == np.uint8 and first.ndim in (2, 3)


def _are_images(items: list[Any], reads: str | None) -> bool:
    if any(isinstance(item, os.PathLike) or _is_image(item) for item in items):
        return True
    named = reads is None and all(str(item).lower().endswith(IMAGE_SUFFIXES) for item in items)
    return named and any(os.path.isfile(item) or " " not in item for item in items)  # noqa: PTH113
