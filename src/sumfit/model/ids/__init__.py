"""Rows' IDs, and the hashes that stand for an ID, an input or a call's arguments in a model."""

import os
import pickle
from collections.abc import Iterable, Mapping, Sequence, Set
from datetime import date
from decimal import Decimal
from hashlib import blake2b, sha256
from numbers import Integral, Real
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

import numpy as np
from scipy import sparse

from sumfit.data.arguments import column_names
from sumfit.data.columns import in_column_order
from sumfit.data.examples import Examples
from sumfit.data.labels import as_rows, label_text
from sumfit.encoders.kinds import CELLS, IMAGE, VECTOR, Where
from sumfit.errors import SumfitError, quoted
from sumfit.linalg import Array, dense


def ids_of(ids: Any, any_order: bool = False) -> list[Any]:
    """Return a Python caller's ``ids`` as a list. A set will do only if their order is free."""
    rows = as_rows(list(ids) if any_order and isinstance(ids, Set) else ids, "ids")
    return list(rows) if isinstance(rows, list | tuple) else np.asarray(rows).ravel().tolist()


def id_keys(ids: Sequence[Any], seed: int, where: Where) -> Array:
    """Return a hash of each ID, keyed by the model's seed. 7, 7.0, "7" and "7.0" are one."""
    key = seed.to_bytes(8, "little")
    texts = (_id_text(value) or _refuse_id(value, where(row)) for row, value in enumerate(ids))
    return _as_integers(
        blake2b(text.encode(errors="surrogatepass"), digest_size=8, key=key).digest()
        for text in texts
    )


def _id_text(value: Any) -> str:
    """Return an ID as a text, which is empty if the value cannot be one."""
    if isinstance(value, str | UUID) or (isinstance(value, Decimal) and value.is_finite()):
        text = label_text(str(value))
        return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text
    is_whole = isinstance(value, Real) and float(value).is_integer() and abs(float(value)) < 2**53
    return str(int(value)) if isinstance(value, Integral) or is_whole else ""


def _refuse_id(value: Any, where: str) -> str:
    raise SumfitError(
        f"The ID at {where} is {quoted(value)}. Give each row a text or a whole number of its own."
    )


def input_hashes(batch: Examples, keys: Array, columns: Mapping[str, Any]) -> Array:
    """Return a hash of each row's input, before any encoder. Equal inputs of two IDs differ.

    Cells are taken in the order of a model's ``columns``.
    """
    items: Any = batch.inputs
    if batch.kind in (VECTOR, CELLS):
        x = in_column_order(items, batch.columns.get("features"), columns.get("features"))
        items = (x[[row]] for row in range(len(batch))) if sparse.issparse(x) else dense(x)
    elif batch.kind is IMAGE:  # a file may be edited in place, or moved
        batch.kind.check_files(items, batch.where)
        items = (Path(i).read_bytes() if isinstance(i, str | os.PathLike) else i for i in items)
    cells = np.zeros((len(batch), 0))
    if batch.beside is not None:
        cells = in_column_order(batch.beside, batch.columns.get("beside"), columns.get("beside"))
    return _as_integers(
        sha256(key.tobytes() + beside.tobytes() + _bytes_of(item)).digest()[:8]
        for key, beside, item in zip(keys, cells, items, strict=True)
    )


def _bytes_of(item: Any) -> bytes:
    """Return bytes that differ between any two inputs. The usual kinds take a quick way."""
    if isinstance(item, str):
        return item.encode(errors="surrogatepass")
    if isinstance(item, np.ndarray) and item.dtype != object:
        return str(item.shape).encode() + item.tobytes()
    return item if isinstance(item, bytes) else content_hash(item)


def _as_integers(digests: Iterable[bytes]) -> Array:
    """Return hashes of 8 bytes as integers of 63 bits."""
    return (np.frombuffer(b"".join(digests), "<u8") >> 1).astype(np.int64)


def content_hash(value: Any) -> bytes:
    """Return a hash of a value that is the same in any process, and for a list or an array."""
    if sparse.issparse(value):
        entries = sparse.coo_array(value)
        value = [entries.row, entries.col, entries.data]
    elif IMAGE.is_decoded(value):
        value = [value.mode, value.getpalette(), np.asarray(value)]
    elif isinstance(value, Mapping | Set):
        value = sorted(value.items() if isinstance(value, Mapping) else value, key=str)
    elif hasattr(value, "__array__"):
        array, names = np.asarray(value), column_names(value)
        value = list(array) if array.ndim > 2 else array.tolist()
        value = [names, value] if names else value
    if isinstance(value, list | tuple):
        if all(isinstance(item, int | float | np.number) for item in value):
            return sha256(np.array(value, float).data).digest()
        return sha256(b"".join(map(content_hash, value))).digest()
    if isinstance(value, str | bytes | int | float | PurePath | date | None):
        return sha256(ascii(str(value)).encode()).digest()
    return sha256(pickle.dumps(value)).digest()  # whatever a user's own backbone takes
