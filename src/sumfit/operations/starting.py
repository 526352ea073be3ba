"""How a blank model gets its encoder, columns and form: from its first rows, or from another."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from sumfit.data import Examples
from sumfit.data.columns import are_embeddings, cell_kinds, numbered_names, size_tells_classes
from sumfit.data.labels import any_several
from sumfit.data.misleading import check_not_drowned, gives_label_away
from sumfit.encoders.kinds import ANY, CELLS, TEXT
from sumfit.encoders.texts import Languages
from sumfit.errors import SumfitError, listed
from sumfit.limits import MAX_TABLE_COLUMNS
from sumfit.linalg import Array, Matrix, dense, even_sample
from sumfit.model.metadata import Metadata
from sumfit.model.model import Model
from sumfit.model.tasks import UNNAMED, Timeline
from sumfit.readouts import solves_several_labels
from sumfit.sums import table_of
from sumfit.sums.base import Room, Sums, Tally
from sumfit.sums.cells import SQUARED_COLUMNS, Sample
from sumfit.sums.table import TermSums

SAMPLED_CELLS, SAMPLED_CALLS = 2**20, 64
"""How much of the first batch shows what its rows hold: of numbers, and through a function."""


def settled_by(model: Model, first: Examples) -> Model:
    """Let a model with no rows take its encoder, columns and form from its first batch."""
    several = any_several(first.labels or [])
    if model.blank:
        encoder = model.encoder or first.new_encoder(model.backbone, model.device)
        model = replace(model, encoder=encoder, multilabel=model.multilabel or several)
        return _started_for(model.with_columns(first), first)
    if model.rows or not model.metadata.descriptions:
        return model
    # Descriptions are kept as text, so they bind the model to neither.
    chooses = first.kind is TEXT and model.encoder and model.encoder.english_only
    first.check()
    is_foreign = chooses and Languages().add(first.inputs).need_multilingual
    encoder = first.new_encoder(None, model.device) if is_foreign else model.encoder
    if encoder == model.encoder and (model.multilabel or not several):
        return model
    metadata = replace(model.metadata, prior=None, calibration=None)
    changed = replace(model, timeline=None, encoder=encoder, metadata=metadata)
    changed = replace(changed, multilabel=model.multilabel or several)
    dim = changed.embed(first.take(slice(1))).shape[1] if first.kind is TEXT else model.dim
    return started(changed, dim)


def _started_for(blank: Model, first: Examples) -> Model:
    """Start a blank model in the form that its first batch needs.

    Rows of numbers are a table's unless an encoder made them, or they look as if one had.
    """
    x = blank.embed(first.take(slice(SAMPLED_CALLS if first.kind is ANY else 1)))
    sample = first.sample or first
    if sample.beside is not None:
        dim = x.shape[1] - sample.beside.shape[1]
        return started(blank, dim, _table_sample(sample.beside, sample))
    if blank.reads not in (None, ANY) or not blank.takes_cells:
        return started(blank, x.shape[1])
    rows = x if first.kind is ANY else sample.inputs
    if blank.asked_columns or first.kind is CELLS or not are_embeddings(rows[_sampled_rows(rows)]):
        return started(blank, 0, _table_sample(rows, sample))
    if not sparse.issparse(rows) and size_tells_classes(*(table := _table_sample(rows, sample))):
        return started(blank, 0, table)
    return started(blank, x.shape[1])


def leak_notes(model: Model, first: Examples) -> list[str]:
    """Return a warning of the columns that give the label away, among those that a caller chose."""
    cells = first.inputs if first.beside is None else first.beside
    is_chosen = not first.file and first.kind is not ANY
    if not (is_chosen and model.takes_cells and isinstance(cells, np.ndarray)):
        return []
    table, names = _table_sample(cells, first), list(cell_kinds(first.columns))
    leaks = [
        name
        for name, column in zip(names or numbered_names(cells.shape[1]), table.cells.T, strict=True)
        if name not in first.declared and gives_label_away(column, table.classes)
    ]
    if not leaks or model.dim == 1:
        return []
    return [
        f"The label all but follows from {listed(leaks)}. If that is filled in only once the label "
        "is known, leave it out, or the model will fail on new rows."
    ]


def check_cells(model: Model, batch: Examples, x: Matrix) -> None:
    """Raise if the embedded rows have far-off values that the model cannot set aside."""
    table = table_of(model.sums)
    if isinstance(table, TermSums) and isinstance(x, np.ndarray):  # wide memory goes by ranks
        spared = SQUARED_COLUMNS * table.plan.has_squares
        labels = np.fromiter(map(hash, batch.labels or []), int)
        check_not_drowned(batch, dense(x[:, : table.dim]), model.columns, labels, spared)


def size_notes(model: Model, batch: Examples) -> list[str]:
    """Return a warning if a later batch shows that rows taken for embeddings were a table's."""
    is_guess = not (model.encoder or model.asked_columns or model.takes_cells)
    can_tell = model.settings.takes_tables and isinstance(batch.inputs, np.ndarray)
    if is_guess and can_tell and size_tells_classes(*_table_sample(batch.inputs, batch)):
        return [
            "The size of these rows tells their class, and this model took its first rows for "
            "embeddings, whose size does not count. Start a new one with --raw (columns='raw')."
        ]
    return []


def _sampled_rows(rows: Matrix) -> Array:
    """Return the positions of an even sample of the rows, of a bounded number of cells."""
    return even_sample(rows.shape[0], max(SAMPLED_CELLS // rows.shape[1], 32))


def _table_sample(cells: Matrix, examples: Examples) -> Sample:
    """Return a sample of some examples' cells, with a number for each row's label."""
    rows = _sampled_rows(cells)
    labels = [str(examples.labels[row]) if examples.labels else "" for row in rows]
    return Sample(dense(cells[rows]), np.unique(labels, return_inverse=True)[1])


def without_rows(model: Model) -> Model:
    """Return a model with all that a shard must share with this one to be merged, and no more."""
    shared = "settings", "rules", "encoder", "backbone", "device", "asked_columns", "multilabel"
    metadata = Metadata(model.metadata.columns.for_shard())
    blank = Model(**{name: getattr(model, name) for name in shared}, metadata=metadata)
    return blank if model.blank else started_like(blank, model)


def started(model: Model, dim: int, table: Sample | None = None) -> Model:
    """Give a blank model empty sums. Raise if the table has too many columns.

    A row has cells like those of the ``table``, if any, then an embedding of ``dim`` numbers.
    """
    if table is not None and table.cells.shape[1] > MAX_TABLE_COLUMNS:
        raise SumfitError(
            f"The table has {table.cells.shape[1]:,} columns, and the limit is "
            f"{MAX_TABLE_COLUMNS:,}. Use fewer, or pass --embeddings (columns='embeddings')."
        )
    empty = partial(model.settings.empty_sums, dim=dim, table=table, multilabel=model.multilabel)
    settings = model.settings.for_several_labels() if model.multilabel and dim else model.settings
    return _with_empty_sums(replace(model, settings=settings), empty)


def started_like(model: Model, other: Model) -> Model:
    """Give a blank model empty sums, in the form that another model has."""
    if not other.takes_cells:
        return started(model, other.dim)
    model = replace(model, settings=model.switched_like(model.settings, other.settings))
    return _with_empty_sums(model, partial(other.sums.emptied, model.settings.options))


def _with_empty_sums(model: Model, empty: Callable[[Room], Sums]) -> Model:
    """Give a blank model the sums that a function makes. Raise if they do not suit its labels."""
    sums = model.budget_plan([UNNAMED]).within_room(UNNAMED, Tally.of_counts({}), empty)
    if model.multilabel and not solves_several_labels(sums):
        raise SumfitError("Only wide memory takes several labels to a row. Use it instead.")
    return replace(model, timeline=Timeline.of(sums))
