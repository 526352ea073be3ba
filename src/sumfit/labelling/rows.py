"""The rows of the file that is being labelled, and their embeddings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from sumfit.data import Examples
from sumfit.data.labels import any_several, labelled
from sumfit.data.opening import Dataset
from sumfit.encoders.kinds import CELLS, IMAGE, TEXT, VECTOR
from sumfit.encoders.texts import all_fields
from sumfit.errors import SumfitError
from sumfit.labelling.journal import Journal
from sumfit.limits import MAX_LABELLING_ROWS
from sumfit.linalg import Array
from sumfit.model.embedding_cache import embedding_ids
from sumfit.model.ids import input_hashes
from sumfit.model.model import Model
from sumfit.sums.base import Label, label_set
from sumfit.writing import cell_texts

Positions: TypeAlias = Sequence[int] | Array
CHECK_EVERY, MOST_RESERVED = 5, 1000
"""One question in so many is a row drawn at random, and that share of the rows is kept for it."""
SHOWN_COLUMNS, SHOWN_CHARS, SHOWN_TEXT_CHARS = 60, 200, 20_000
_COPY_STEP = 0x9E3779B97F4A7C15
"""Added to an input's hash for each earlier copy, which spreads copies over the random order."""


class Rows:
    """A file's rows. A row's key comes from its input, so it outlasts edits to other rows.

    Attributes:
        order: The positions of the rows that are not blank, in a random order that the keys fix.
        is_reserved: Marks the first of those, which are put to a person only in that order.
    """

    def __init__(self, dataset: Dataset, model: Model) -> None:
        (source,) = dataset.sources
        if dataset.rows > MAX_LABELLING_ROWS:
            raise SumfitError(
                f"{source.name} has {dataset.rows:,} rows, and the page takes "
                f"{MAX_LABELLING_ROWS:,}. Label a sample of them, and predict the rest."
            )
        self.name, self.header, self._batches = source.name, source.header, list(dataset)
        self._starts = np.cumsum([0, *map(len, self._batches)])
        self.examples = replace(Examples.joined(self._batches), file=None)
        columns = model.columns or self.examples.columns
        self.label_columns = source.label_columns
        self.contents = input_hashes(self.examples, np.zeros(dataset.rows, np.int64), columns)
        copies, self.keys = Counter[int](), list[str]()
        for content in self.contents.tolist():
            self.keys.append(f"{(content + copies[content] * _COPY_STEP) % 2**63:016x}")
            copies[content] += 1
        self.positions = {key: row for row, key in enumerate(self.keys)}
        if len(np.unique(model.keys_of(self.examples))) < len(self.examples.ids or ()):
            raise SumfitError(f"Two rows of {source.name} have one ID. Give each its own.")
        order = np.argsort(self.keys)
        self.order = order[~self.examples.are_blank()[order]]
        if not len(self.order):
            raise SumfitError(f"Every text in {source.name} is blank. Name another column.")
        self.is_reserved = np.zeros(len(self), bool)
        self.is_reserved[self.order[: min(len(self.order) // CHECK_EVERY, MOST_RESERVED)]] = True

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def has_several_labels(self) -> bool:
        return any_several(self.examples.labels or [])

    def labels_in_file(self, model: Model) -> dict[int, list[Label]]:
        """Return the labels that the file gives, by position, in the type of the model's."""
        rows = self.order[self.examples.are_labelled()[self.order]].tolist()
        given = labelled(self.examples.take(rows), model.labels, model.multilabel).labels or []
        return {row: sorted(label_set(labels)) for row, labels in zip(rows, given, strict=True)}

    def position(self, key: object) -> int:
        """Return the position of the row that has this key, or raise."""
        if not isinstance(key, str) or key not in self.positions:
            raise SumfitError("That row is no longer in the file. Reload the page.")
        return self.positions[key]

    def all_cells(self) -> Iterator[list[str]]:
        """Yield each row's cells, as texts."""
        return (cells for batch in self._batches for cells in cell_texts(batch))

    @cached_property
    def searched_texts(self) -> list[str]:
        """What a search looks through in each row, with case folded."""
        if self.examples.kind is TEXT:
            return [TEXT.shown(item).casefold() for item in self.examples.inputs]
        return [" ".join(cells).casefold() for cells in self.all_cells()]

    def shown(self, row: int) -> dict[str, Any]:
        """Return, for JSON, a row's key, place, texts and other cells. Those omit its label."""
        number = int(self._starts.searchsorted(row, "right")) - 1
        one = self._batches[number].take([row - self._starts[number]])
        texts, cells = [], []
        if one.kind is TEXT:
            names = one.fields or [""]
            texts = list(zip(names, all_fields(one.inputs[0]), strict=True))
        if one.whole_rows is not None:
            hidden = {*one.fields, *self.label_columns, one.columns.get("image")}
            columns = enumerate(one.whole_rows.schema)
            kept = [
                n for n, c in columns if c.name not in hidden and not pa.types.is_nested(c.type)
            ]
            table = one.whole_rows.select(kept[:SHOWN_COLUMNS])
            for values in cell_texts(replace(one, whole_rows=table)):
                cells = list(zip(table.column_names, values, strict=True))
        return {
            "key": self.keys[row],
            "place": one.where(0).replace(self.name, "", 1).replace("file /", "", 1).strip(),
            "isImage": one.kind is IMAGE,
            "texts": [(name, text[:SHOWN_TEXT_CHARS]) for name, text in texts],
            "cells": [(name, text[:SHOWN_CHARS]) for name, text in cells if text],
        }


class Embeddings:
    """The rows' embeddings, each made once and then kept in the journal.

    Attributes:
        is_ready: Marks the rows that need no more embedding.
    """

    def __init__(self, rows: Rows, model: Model, journal: Journal) -> None:
        self._examples, self._journal = rows.examples, journal
        self.encoder, self._device = model.encoder, model.device
        self.is_ready = np.ones(len(rows), bool)
        self._are_given = rows.examples.kind in (VECTOR, CELLS)
        if self.encoder and not self._are_given:
            self._ids = embedding_ids(rows.contents, self.encoder)
            self.is_ready = np.isin(self._ids, [*journal.keep_only(set(self._ids.tolist()))])

    def make(self, rows: Positions) -> None:
        """Embed those of the rows that are not ready."""
        missing = [row for row in rows if not self.is_ready[row]]
        if self.encoder and missing:
            batch = self._examples.take(missing)
            self._journal.add(self._ids[missing].tolist(), batch, self.encoder, self._device)
            self.is_ready[missing] = True

    def batch(self, rows: Positions, labels: list[Any] | None = None) -> Examples:
        """Return one or more rows with these labels, and embeddings in place of their inputs."""
        batch = replace(self._examples.take(rows), labels=labels)
        if self._are_given:
            return batch
        self.make(rows)
        x = self._journal.read(self._ids[rows].tolist())
        return replace(batch, kind=VECTOR, inputs=x, encoder=self.encoder)
