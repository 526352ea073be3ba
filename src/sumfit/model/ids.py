"""Rows' IDs: the hashes that stand for them and their inputs, and the receipts kept of them.

A receipt lets a row be taken out by its ID alone. It is a row of 64-bit integers:

    [KEY, CONTENT, FINGERPRINT, EXPOSURE, the prepared row in its sums' ``row_code``]

``KEY`` is a hash of the ID, and ``CONTENT`` one of the input, which shows whether it was edited.
"""

import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from hashlib import blake2b, sha256
from numbers import Integral, Real
from pathlib import Path, PurePath
from typing import Any, NamedTuple, Self, TypeAlias
from uuid import UUID

import numpy as np
from scipy import sparse

from sumfit.data import Examples
from sumfit.data.arguments import column_names
from sumfit.data.columns import in_column_order
from sumfit.data.labels import as_rows, label_text
from sumfit.encoders.adapted import EXPOSURES
from sumfit.encoders.kinds import CELLS, IMAGE, VECTOR, Where
from sumfit.errors import SumfitError, expect, format_size, quoted
from sumfit.limits import MAX_RECEIPT_BYTES
from sumfit.linalg import Array, dense
from sumfit.linalg.state import State, from_json, to_json
from sumfit.model.ledger import LONG, Ledger
from sumfit.sums.base import Label, Sums, Tally, Targets, label_set
from sumfit.sums.cells import find_keys

KEY, CONTENT, FINGERPRINT, EXPOSURE, ROW = range(5)
Target: TypeAlias = Label
"""A row's label or, in a multi-label model, the sorted tuple of its labels."""
COPY_NOTE = (
    "A model keeps a receipt for each row that has an ID, on top of its budget. That is a coarse "
    "copy of the row's embedding, or of a table's values, so guard the model as you do the data. "
    "drop_ids (sumfit drop-ids) removes them."
)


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


def receipt_bytes(sums: Sums) -> int:
    """Return the size of one receipt, for rows of these sums."""
    return 8 * (ROW + sums.row_code.words)


def check_receipts_fit(size: int) -> None:
    """Raise if receipts of this many bytes are past the limit."""
    if size > MAX_RECEIPT_BYTES:
        raise SumfitError(
            f"The receipts of rows with IDs would take {format_size(size)}, and the limit is "
            f"{format_size(MAX_RECEIPT_BYTES)}. Learn these without IDs, or in a second model."
        )


class ReceiptTotals(NamedTuple):
    """How many rows of a model have IDs, and the size of their receipts."""

    rows: int
    bytes: int


@dataclass(frozen=True, eq=False)
class Receipts:
    """One task's receipts by their rows' target. Each group is sorted by key, and none is empty."""

    groups: Mapping[Target, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, receipts: Array, targets: Sequence[Target]) -> Self:
        """Group receipts by the target of each."""
        rows = defaultdict(list)
        for row, target in enumerate(targets):
            rows[target].append(row)
        return cls.gathered((target, receipts[some]) for target, some in rows.items())

    @classmethod
    def pooled(cls, parts: Iterable[Self]) -> Self:
        """Return all the receipts of these parts, which share no ID."""
        return cls.gathered(group for part in parts for group in part.groups.items())

    @classmethod
    def gathered(cls, runs: Iterable[tuple[Target, Array]]) -> Self:
        """Join runs of receipts by their target, letting go of each as soon as it is copied."""
        waiting, groups = defaultdict(list), {}
        for target, run in runs:
            waiting[target].append(run)
        while waiting:
            target, parts = waiting.popitem()
            group = np.concatenate(parts) if len(parts) > 1 else parts[0]
            is_sorted = (np.diff(group[:, KEY]) > 0).all()
            groups[target] = group if is_sorted else group[np.argsort(group[:, KEY])]
        return cls({target: groups[target] for target in sorted(groups) if len(groups[target])})

    def __len__(self) -> int:
        return sum(map(len, self.groups.values()))

    @property
    def targets(self) -> list[Target]:
        """The target of each receipt, in the order of ``column``."""
        return [target for target, group in self.groups.items() for _ in range(len(group))]

    def column(self, place: int) -> Array:
        """Return one number of every receipt, such as its ``KEY``."""
        return np.concatenate([np.zeros(0, np.int64), *(g[:, place] for g in self.groups.values())])

    def split(self, place: int, values: Array) -> tuple[Self, Self]:
        """Return the receipts that have one of these values in a column, and then the others."""
        is_chosen, start = find_keys(self.column(place), np.sort(values))[1], 0
        chosen, others = {}, dict(self.groups)
        for target, group in self.groups.items():
            mask, start = is_chosen[start : start + len(group)], start + len(group)
            if mask.any():
                chosen[target], others[target] = group[mask], group[~mask]
        return type(self)(chosen), type(self)({k: g for k, g in others.items() if len(g)})

    def ledger(self) -> Ledger:
        """Return the ledger of just these rows."""
        return Ledger.of(self.column(FINGERPRINT), Targets.of(self.targets), self.column(EXPOSURE))

    def relabel(self, names: Mapping[Label, Label]) -> Self:
        def renamed(target: Target) -> Target:
            if isinstance(target, tuple):
                return tuple(sorted(map(renamed, target)))
            return names.get(target, target)

        return self.gathered((renamed(target), group) for target, group in self.groups.items())

    def without_classes(self, labels: Collection[Label]) -> Self:
        return type(self)({k: group for k, group in self.groups.items() if k not in labels})

    def agrees_with(self, other: Self) -> bool:
        """Return whether each ID that the two share has one row and target in both."""
        mine, theirs = (a.split(KEY, b.column(KEY))[0] for a, b in [(self, other), (other, self)])
        same_rows = np.array_equal(mine.column(FINGERPRINT), theirs.column(FINGERPRINT))
        return mine.targets == theirs.targets and same_rows

    def fits(self, tally: Tally) -> bool:
        """Return whether a tally has at least the rows that these are for."""
        counts = Counter[Label]()
        for target, group in self.groups.items():
            counts.update(dict.fromkeys(label_set(target), len(group)))
        return len(self) <= tally.rows and counts <= Counter(tally.by_label())

    def arrays(self) -> dict[str, Array]:
        """Return what a file holds of them. They lie end to end, so one change moves few bytes."""
        if not self.groups:
            return {}
        sizes = to_json([(target, len(group)) for target, group in self.groups.items()])
        whole = np.concatenate([*self.groups.values()])
        return {"receipts": whole.view(np.uint64), "receipt_groups": sizes}

    @classmethod
    def from_state(cls, state: State, sums: Sums, multilabel: bool) -> Self:
        if "receipts" not in state.arrays:
            return cls()
        saved = from_json(state.arrays["receipt_groups"])
        sizes = {tuple(target) if multilabel else target: size for target, size in saved}
        shape = sum(sizes.values()), receipt_bytes(sums) // 8
        whole = state.array("receipts", np.uint64, *shape).view(np.int64)
        spelled = {label: label for label in sums.tally.labels}
        for target in sizes:
            labels = list(target) if multilabel else [target]
            expect(labels == sorted(set(labels)), "a receipt's labels in order")
            expect(all(type(k) is type(spelled[k]) for k in labels), "a receipt's labels")
        expect(min(sizes.values()) > 0 and sums.can_forget, "receipts that can be used")
        expect(whole[:, :ROW].min() >= 0 and whole[:, FINGERPRINT].max() < LONG, "hashes")
        expect(np.isin(whole[:, EXPOSURE], (0, *EXPOSURES)).all(), "exposures")
        groups = np.split(whole, np.cumsum([*sizes.values()])[:-1])
        return cls.gathered(zip(sizes, groups, strict=True))
