"""``Examples``: a batch of inputs and labels that knows where it came from, and how it is embedded.

``arguments`` reads what a caller passes, and ``opening`` reads files. Both leave a table's columns
to ``schema.infer_schema``.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from sumfit.data.columns import Asked, cell_kinds, coded_columns, in_column_order, names_in_role
from sumfit.encoders import MULTILINGUAL
from sumfit.encoders.encoder import BackboneSpec, Encoder, choice_notes, encoder_name
from sumfit.encoders.kinds import ANY, CELLS, TEXT, VECTOR, Kind, check_cell_sizes, check_no_gaps
from sumfit.encoders.texts import Languages, count_cut, cut_notes
from sumfit.errors import SumfitError, listed
from sumfit.linalg import Array, Matrix, blocks, dense

_ROW_FIELDS = ("inputs", "beside", "labels", "tasks", "ids", "values", "embedded", "whole_rows")


class Reading(NamedTuple):
    """What a front end must know of a model to read inputs for it."""

    kind: Kind | None = None  # what its encoder takes, if it has one
    columns: Mapping[str, Any] = {}  # its record of columns, or the roles that the user named
    asked: Asked = None
    is_new: bool = True  # whether it has yet to settle what it reads
    counts_rows: bool = True  # False in a regression, where a first column of 1, 2, 3 may be time


@dataclass(frozen=True, eq=False)
class Examples:
    """A batch of inputs of one kind. Every front end makes these, and every operation takes them.

    These have an entry for each row, or are None:
        inputs: Texts, images, or a matrix of numbers or coded cells.
        beside: The coded cells of the columns beside each text or embedding.
        labels, tasks, ids, values: Each row's label, task, ID, and targets in a regression.
        embedded: The inputs' embeddings, if they were made ahead.
        whole_rows: A file's rows with all their columns, as an Arrow table.
        numbers: What follows ``source`` to name a row in a message. By default, its position.

    These say how the batch was read:
        columns: Its record of columns, as ``data.columns`` describes.
        declared: The sorted names of the cells and ignored columns whose kind the user gave.
        encoder: What made the vectors in ``inputs`` or ``embedded``, if that is known.
        typed: False for a file or a request, where the labels 1 and "1" are the same.
        file: The name of the file or folder that it came from.
        sample: Rows from all over that file, for a new model to go by.
        notes: What to tell the user.
    """

    kind: Kind
    inputs: Any
    labels: list[Any] | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    encoder: Encoder | None = None
    beside: Array | None = None
    tasks: list[Any] | None = None
    ids: list[Any] | None = None
    values: Any = None
    embedded: Array | None = None
    whole_rows: Any = None
    source: str = "row"
    numbers: Sequence[Any] | None = None
    declared: tuple[str, ...] = ()
    typed: bool = True
    file: str | None = None
    sample: "Examples | None" = None
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, given in [("labels", self.labels), ("IDs", self.ids)]:
            if given is not None and len(given) != len(self):
                raise SumfitError(
                    f"There are {len(self):,} inputs but {len(given):,} {name}. Give one each."
                )

    def __len__(self) -> int:
        return self.inputs.shape[0] if hasattr(self.inputs, "shape") else len(self.inputs)

    @property
    def fields(self) -> list[str]:
        """Return the names of the columns of text, if they have names."""
        return names_in_role(self.columns.get("text", []))

    def where(self, row: int) -> str:
        """Return a row's name for a message, such as ``train.csv line 7``."""
        return f"{self.source} {row if self.numbers is None else self.numbers[row]}".lstrip()

    def shown(self, row: int) -> str:
        """Return an input as a report shows it. A row of numbers or cells goes by its place."""
        is_table = self.kind in (VECTOR, CELLS)
        return self.where(row) if is_table else self.kind.shown(self.inputs[row])

    def are_labelled(self) -> Array:
        """Return a mask of the rows that have labels. The others have a blank one."""
        return np.array([label != "" for label in self.labels or [""] * len(self)], bool)

    def are_blank(self) -> Array:
        """Return a mask of the rows that have nothing to learn from: a blank text, and no cells."""
        if self.kind is not TEXT or self.beside is not None:
            return np.zeros(len(self), bool)
        return np.array([not TEXT.shown(item).strip() for item in self.inputs], bool)

    def take(self, rows: slice | Sequence[int] | Array) -> Self:
        """Return a slice of the batch, or the rows at some positions."""
        parts = {name: part for name in _ROW_FIELDS if (part := getattr(self, name)) is not None}
        parts["numbers"] = range(len(self)) if self.numbers is None else self.numbers
        for name, part in parts.items():
            if isinstance(rows, slice) or isinstance(part, np.ndarray) or sparse.issparse(part):
                parts[name] = part[rows]
            elif name == "whole_rows":
                parts[name] = part.take(np.array(rows, int))
            else:
                parts[name] = [part[row] for row in rows]
        return replace(self, **parts)

    def pieces(self, size: int) -> Iterator[Self]:
        """Yield the batch in pieces of at most ``size`` rows."""
        return (self.take(rows) for rows in blocks(len(self), size))

    @staticmethod
    def joined(batches: Sequence["Examples"]) -> "Examples":
        """Return batches as one dense one, read as the first was. It has no ``whole_rows``."""
        fields: dict[str, Any] = dict.fromkeys(_ROW_FIELDS)
        for name in fields.keys() - {"whole_rows"}:
            parts = [getattr(batch, name) for batch in batches]
            if all(hasattr(part, "shape") for part in parts):
                fields[name] = np.concatenate([dense(part, part.dtype) for part in parts])
            elif all(part is not None for part in parts):
                fields[name] = list(chain(*parts))
        names = [batch.where(row) for batch in batches for row in range(len(batch))]
        return replace(batches[0], source="", numbers=names, **fields)

    def check(self) -> None:
        """Raise if an input cannot be embedded."""
        self.kind.check(self.inputs, self.where, self.columns.get("features") or self.fields)

    def check_sizes(self) -> None:
        """Raise if a number is too large for a table's sums. Coded rows were checked as read."""
        if self.kind is VECTOR:
            check_cell_sizes(self.inputs, self.where, self.columns.get("features"))

    def check_learnable(self) -> None:
        """Raise if an input is blank, unless there are other columns beside it."""
        if self.beside is None:
            self.kind.check_learnable(self.inputs, self.where)

    def check_no_cells(self) -> None:
        """Raise if the rows have categories or dates, or columns beside their input."""
        if self.kind is not CELLS and self.beside is None:
            return
        names = coded_columns(self.columns) or list(cell_kinds(self.columns))
        raise SumfitError(
            f"The rows at {self.where(0)} have the columns {listed(names)}, and only embeddings, "
            "texts, images or numbers can be taken here. Leave those columns out (--ignore), or "
            "use `learn` on a new model with the default memory."
        )

    def new_encoder(self, backbone: BackboneSpec | None, device: str | None) -> Encoder | None:
        """Return a new model's encoder, if any: the one named, these vectors', or the default."""
        if callable(backbone):
            return Encoder.of_function(backbone, self.inputs[0])
        if backbone is not None and self.encoder:  # a copy must run as the original did
            return Encoder.of(backbone, self.encoder.kind, device, self.encoder.origin)
        if backbone is not None:
            named = Encoder.of(backbone, self.kind, device)
            return named.for_vectors(self.inputs.shape[1], device) if self.kind is VECTOR else named
        if self.kind.default_encoder is None:
            return self.encoder
        self.check()
        if self.kind is TEXT and Languages().add(self.inputs).need_multilingual:
            return Encoder.of(MULTILINGUAL, TEXT, device)
        default = Encoder.of(self.kind.default_encoder, self.kind, device)
        return replace(default, english_only=self.kind is TEXT)

    def count_cut(self, encoder: Encoder | None, device: str | None) -> int:
        """Return how many inputs are texts too long for the encoder to read whole."""
        if encoder is None or self.kind is not TEXT or encoder.kind is not TEXT:
            return 0
        return count_cut(self.inputs, (self.encoder or encoder).network(device))

    def language_complaint(self, encoder: Encoder | None, seen: Languages) -> str | None:
        """Add the texts to those ``seen``, and return a warning if the encoder cannot read most."""
        if self.kind is not TEXT or not (encoder and encoder.english_only):
            return None
        self.check()
        return seen.add(self.inputs).complaint

    def check_language(self, encoder: Encoder | None, seen: Languages) -> None:
        """Add the texts to those ``seen``, and raise if the encoder cannot read most."""
        if encoder and (complaint := self.language_complaint(encoder, seen)):
            raise SumfitError(
                f"Cannot take {self.where(0)} and those after it. {complaint} To go on regardless, "
                f"give {encoder.name} as the backbone (--backbone)."
            )

    def embed(
        self,
        encoder: Encoder | None,
        device: str | None,
        columns: Mapping[str, Any],
        dim: int | None = None,
        takes_cells: bool = False,
    ) -> Matrix:
        """Return a matrix that suits a model's ``columns`` and ``dim``, or else raise.

        It holds only finite numbers unless the model ``takes_cells``. Any cells beside an embedding
        come first in a row.
        """
        self.check()
        if not takes_cells or (self.beside is not None and dim and "beside" not in columns):
            self.check_no_cells()
        if self.kind in (VECTOR, CELLS):
            x = self._given_matrix(encoder, columns)
        else:
            x = self._encoded_matrix(encoder, device, columns)
        if not takes_cells or "beside" in columns:
            check_no_gaps(x, self.where, columns.get("features"))
        if "beside" in columns:
            gaps = np.full((len(self), len(columns["beside"])), np.nan)
            cells = gaps if self.beside is None else self.beside
            cells = in_column_order(cells, self.columns.get("beside"), columns["beside"])
            x = np.hstack([cells, dense(x)])
        if dim is not None and x.shape[1] != dim:
            raise SumfitError(
                f"X has {x.shape[1]} features, but sumfit is expecting {dim} features as input "
                f"(at {self.where(0)}). Give rows like the earlier ones"
                + (f", less {listed(columns['ignored'])}." if "ignored" in columns else ".")
            )
        return x

    def _given_matrix(self, encoder: Encoder | None, columns: Mapping[str, Any]) -> Matrix:
        """Return inputs that are numbers already, in the model's order. Raise unless they fit."""
        if self.kind is VECTOR and "features" in columns and (coded := coded_columns(columns)):
            raise SumfitError(
                f"The rows at {self.where(0)} are plain numbers, and the model reads "
                f"{listed(coded)} as categories or dates. Give them with their columns' names."
            )
        if self.encoder and not self.encoder.suits(encoder):
            raise SumfitError(
                f"The embeddings at {self.where(0)} are by "
                f"{encoder_name(self.encoder, encoder)}, but the model's encoder is "
                f"{encoder_name(encoder)}. Embed with that one, as `sumfit embed --like` does."
            )
        return in_column_order(self.inputs, self.columns.get("features"), columns.get("features"))

    def _encoded_matrix(
        self, encoder: Encoder | None, device: str | None, columns: Mapping[str, Any]
    ) -> Matrix:
        """Return the encoder's embeddings of the inputs. Raise if the model reads other input."""
        if encoder is None or encoder.kind not in (self.kind, ANY):
            reads = (
                encoder.kind.name if encoder and encoder.kind is not VECTOR else "rows of numbers"
            )
            raise SumfitError(
                f"The input at {self.where(0)} is {self.kind.name}, but this model reads "
                f"{reads}. Give it such input."
            )
        # A further field, such as an ID, must not be read as text. In a file, flags name them.
        known = names_in_role(columns.get("text", []))
        unknown = [name for name in self.fields if name not in known]
        if known and unknown and not self.file and len(known + self.fields) > 2:
            raise SumfitError(
                f"The model has no text field {listed(unknown)}. Give only {listed(known)}."
            )
        is_ready = self.embedded is not None and self.encoder == encoder
        x = self.embedded if is_ready else encoder.embed(self.inputs, device, self.where)
        VECTOR.check(x, self.where)
        return x


@dataclass
class Embedder:
    """Embeds batches with no model. The first that it meets settles the encoder and the columns."""

    backbone: BackboneSpec | None
    device: str | None
    encoder: Encoder | None = None  # a model's, if the embeddings are to suit one
    takes_cells: bool = False
    cached: Callable[[Examples, Encoder, str | None], Array] | None = None
    """Gives a batch's embeddings in the encoder's place, from a cache where it can."""

    _languages: Languages = field(default_factory=Languages)
    _first: Examples | None = None
    _cut: int = 0

    @property
    def notes(self) -> list[str]:
        """Return what to tell the user of the batches so far."""
        is_named = self.backbone or self.encoder
        chosen = self._first.encoder if self._first and not is_named else None
        return choice_notes(chosen) + cut_notes(self._cut)

    def __call__(self, batch: Examples) -> Examples:
        """Return the batch with embeddings in place of its inputs."""
        if self._first:
            encoder, columns = self._first.encoder, self._first.columns
        else:
            encoder = self.encoder or batch.new_encoder(self.backbone, self.device)
            columns = batch.columns
        batch.check_language(encoder, self._languages)
        dim = self._first.inputs.shape[1] if self._first else None
        if self.cached and encoder and batch.kind is encoder.kind is not VECTOR:
            kept = self.cached(batch, encoder, self.device)
            batch = replace(batch, encoder=encoder, embedded=kept)
        x = batch.embed(encoder, self.device, columns, dim, self.takes_cells)
        kind = CELLS if batch.kind is CELLS else VECTOR
        done = replace(batch, sample=None, kind=kind, inputs=x, encoder=encoder, columns=columns)
        self._first = self._first or done
        self._cut += batch.count_cut(encoder, self.device)
        if "beside" not in columns:
            return done
        beside, x = np.hsplit(x, [len(columns["beside"])])
        return replace(done, inputs=x, beside=beside)


def pieces_of(batches: Iterable[Examples], size: int) -> Iterator[Examples]:
    """Yield all the batches in pieces of at most ``size`` rows."""
    return (piece for batch in batches for piece in batch.pieces(size))


def in_groups(batches: Iterable[Examples], rows: int) -> Iterator[list[Examples]]:
    """Yield runs of batches that together have at least this many rows, and then the rest."""
    group: list[Examples] = []
    for batch in batches:
        group.append(batch)
        if sum(map(len, group)) >= rows:
            yield group
            group = []
    if group:
        yield group
