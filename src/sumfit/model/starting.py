"""How a blank model gets its encoder, columns and form: from its first rows, or from another."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sumfit.core.arrays import Array, Matrix, dense, scattered
from sumfit.core.cells import Sample
from sumfit.core.forms import methods
from sumfit.core.ledger import UNNAMED
from sumfit.core.summary import Summary
from sumfit.core.timeline import Timeline
from sumfit.data.columns import EMBEDDINGS, are_embeddings, joined_columns
from sumfit.data.examples import Examples
from sumfit.data.labels import any_several
from sumfit.encoders.kinds import ANY, CELLS, TEXT, VECTOR
from sumfit.errors import SumfitError
from sumfit.limits import MAX_TABLE_COLUMNS
from sumfit.model.annex import Annex
from sumfit.model.model import Model

SAMPLED_CELLS, SAMPLED_CALLS = 2**20, 64
"""How much of the first batch shows what its rows hold: of numbers, and through a function."""


def settled_by(model: Model, first: Examples) -> Model:
    """A model with no rows takes its encoder, columns and form from its first batch."""
    several = any_several(first.labels or [])
    if model.blank:
        encoder = model.encoder or first.new_encoder(model.backbone, model.device)
        model = replace(model, encoder=encoder, multilabel=model.multilabel or several)
        return _started_for(with_columns(model, first), first)
    if model.rows or not model.annex.descriptions:
        return model
    # Descriptions are kept as text, so they bind the model to neither.
    chooses = first.kind is TEXT and model.encoder and model.encoder.english_only
    encoder = first.new_encoder(None, model.device) if chooses else model.encoder
    if encoder == model.encoder and (model.multilabel or not several):
        return model
    kept = {name: getattr(model.annex, name) for name in ("keys", "descriptions", "spends")}
    annex = Annex(model.columns, **kept)
    changed = replace(
        model, timeline=None, encoder=encoder, multilabel=model.multilabel or several, annex=annex
    )
    dim = changed.embed(first.take(slice(1))).shape[1] if first.kind is TEXT else model.dim
    return started(changed, dim)


def _started_for(blank: Model, first: Examples) -> Model:
    """Rows of numbers are a table's unless an encoder made them, or they look as if one had."""
    x = blank.embed(first.take(slice(SAMPLED_CALLS if first.kind is ANY else 1)))
    sample = first.sample or first
    if sample.beside is not None:
        return started(blank, x.shape[1] - sample.beside.shape[1], _sample(sample.beside, sample))
    if blank.reads not in (None, ANY) or not blank.takes_cells:
        return started(blank, x.shape[1])
    rows = x if first.kind is ANY else sample.inputs
    if blank.asked_columns or first.kind is CELLS or not are_embeddings(rows[_some(rows)]):
        return started(blank, 0, _sample(rows, sample))
    return started(blank, x.shape[1])


def _some(rows: Matrix) -> Array:
    return scattered(rows.shape[0], max(SAMPLED_CELLS // rows.shape[1], 32))


def _sample(cells: Matrix, examples: Examples) -> Sample:
    rows = _some(cells)
    labels = [str((examples.labels or [])[row]) for row in rows]
    return Sample(dense(cells[rows]), np.unique(labels, return_inverse=True)[1])


def with_columns(model: Model, batch: Examples) -> Model:
    """With the batch's column names."""
    encoder = model.encoder
    # Embeddings from another encoder of the same size would corrupt the sums unnoticed.
    if encoder and batch.file and batch.kind is VECTOR and not (batch.encoder or model.backbone):
        raise SumfitError(
            f"{batch.file} does not say which encoder made it, and the model's is {encoder.name}. "
            "If that is the one, say so with --backbone."
        )
    if not model.blank and not model.takes_cells:
        batch.check_no_cells()
    columns = joined_columns(model.columns, batch.columns)
    if columns == model.columns:
        return model
    return replace(model, annex=replace(model.annex, columns=columns))


def without_rows(model: Model) -> Model:
    """A model with all that a shard must share with another to be merged, and no more."""
    shared = "settings", "rules", "encoder", "backbone", "device", "asked_columns", "multilabel"
    blank = Model(**{n: getattr(model, n) for n in shared}, annex=Annex(model.columns))
    return blank if model.blank else started_like(blank, model)


def started(model: Model, dim: int, table: Sample | None = None) -> Model:
    """A blank model with an empty summary.

    A row has cells like those of the ``table``, if any, then an embedding of ``dim`` numbers.
    """
    if table is not None and table.cells.shape[1] > MAX_TABLE_COLUMNS:
        raise SumfitError(
            f"The table has {table.cells.shape[1]:,} columns, and the limit is "
            f"{MAX_TABLE_COLUMNS:,}. Use fewer, or pass --embeddings (columns='embeddings')."
        )
    settings = model.settings.for_several_labels() if model.multilabel and dim else model.settings
    empty: Any = partial(settings.form.empty, dim, settings.options)
    if table is not None:
        empty = partial(model.settings.empty_table, table)
        empty = partial(settings.empty_beside, empty, dim) if dim else empty
    return _with_summary(replace(model, settings=settings), empty)


def started_like(model: Model, other: Model) -> Model:
    """Likewise, in the form that another model has."""
    if other.numbers_are == EMBEDDINGS:
        return started(model, other.dim)
    model = replace(model, settings=model.like_own(model.settings, other.settings))
    return _with_summary(model, partial(other.summary.emptied, model.settings.options))


def _with_summary(model: Model, empty: Callable[[int | None], Summary]) -> Model:
    with model.allotment([UNNAMED]).rooms(UNNAMED, None, (), np.zeros(0), 0) as (_, room):
        summary = empty(room)
    if model.multilabel and not summary.can_multilabel:
        able = " or ".join(name for name, form in methods().items() if form.can_multilabel)
        raise SumfitError(f"Only {able} memory takes several labels to a row. Use it instead.")
    return replace(model, timeline=Timeline.of(summary))
