"""A batch of inputs and labels that knows where it came from, so errors can name the place."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from sumfit.core.arrays import Array, Matrix, blocks, dense
from sumfit.data.columns import Asked, cell_kinds, coded_columns, in_column_order, names_in_role
from sumfit.encoders.encoder import BackboneSpec, Encoder, choice_notes, shown_name
from sumfit.encoders.kinds import ANY, CELLS, TEXT, VECTOR, Kind, check_cell_sizes, check_no_gaps
from sumfit.encoders.texts import MULTILINGUAL, Languages, count_cut, cut_notes
from sumfit.errors import SumfitError, listed


class Reading(NamedTuple):
    """What a front end must know of a model to read a caller's inputs for it."""

    kind: Kind | None = None
    """That which its encoder takes, if it has one."""

    columns: Mapping[str, Any] = {}
    asked: Asked = None
    is_new: bool = True
    counts_rows: bool = True
    """Whether a first column that runs 1, 2, 3 is a row number. In a regression it may be time."""


@dataclass(frozen=True, eq=False)
class Examples:
    kind: Kind
    inputs: Any
    labels: list[Any] | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Column names by role, such as ``text`` and ``label``: see ``inputs.columns``."""

    encoder: Encoder | None = None
    """What made the vectors, if that is known, or else what made ``embedded``."""

    embedded: Array | None = None
    """The inputs' embeddings, if they were made ahead."""

    typed: bool = True
    """False for a file or a request, where the label 1 and the label "1" are the same."""

    file: str | None = None
    """The name of the file or folder that the rows were read from."""

    source: str = "row"
    numbers: Sequence[Any] | None = None
    """With ``source``, what names each row in a message. By default that is its position."""

    tasks: list[Any] | None = None
    whole_rows: Any = None
    """A file's rows with all their columns, as an Arrow table."""

    beside: Array | None = None
    """The cells of the columns that stand beside each text or embedding."""

    sample: "Examples | None" = None
    """Rows from all over the file that these rows begin."""

    notes: Sequence[str] = ()
    """What to tell the user of how they were read."""

    values: Any = None
    """Numbers that go with the rows, such as a regression's targets."""

    def __post_init__(self) -> None:
        if self.labels is not None and len(self.labels) != len(self):
            raise SumfitError(
                f"There are {len(self):,} inputs but {len(self.labels):,} labels. Give one each."
            )

    def __len__(self) -> int:
        return self.inputs.shape[0] if hasattr(self.inputs, "shape") else len(self.inputs)

    def where(self, row: int) -> str:
        return f"{self.source} {row if self.numbers is None else self.numbers[row]}".lstrip()

    def take(self, rows: slice) -> Self:
        return replace(
            self,
            inputs=self.inputs[rows],
            embedded=None if self.embedded is None else self.embedded[rows],
            labels=None if self.labels is None else self.labels[rows],
            tasks=None if self.tasks is None else self.tasks[rows],
            values=None if self.values is None else self.values[rows],
            whole_rows=None if self.whole_rows is None else self.whole_rows[rows],
            beside=None if self.beside is None else self.beside[rows],
            numbers=(range(len(self)) if self.numbers is None else self.numbers)[rows],
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Batches of labelled texts or images as one, with only their tasks and places."""
        return cls(
            parts[0].kind,
            [item for part in parts for item in part.inputs],
            [label for part in parts for label in part.labels or []],
            tasks=[task for part in parts for task in part.tasks or []] or None,
            source="",
            numbers=[part.where(row) for part in parts for row in range(len(part))],
        )

    def picked(self, rows: Sequence[int] | Array) -> Self:
        """Some rows of a batch that was ``joined``."""
        lists = {name: getattr(self, name) for name in ("inputs", "labels", "tasks", "numbers")}
        some: dict[str, Any] = {k: own and [own[row] for row in rows] for k, own in lists.items()}
        return replace(self, **some)

    def pieces(self, size: int) -> Iterator[Self]:
        return (self.take(rows) for rows in blocks(len(self), size))

    def check(self) -> None:
        self.kind.check(self.inputs, self.where, self.columns.get("features") or self.fields)

    def check_sizes(self) -> None:
        """For a table's sums. Coded cells were checked as they were read."""
        if self.kind is VECTOR:
            check_cell_sizes(self.inputs, self.where, self.columns.get("features"))

    def check_learnable(self) -> None:
        """Beside other columns, a text may be blank."""
        if self.beside is None:
            self.kind.check_learnable(self.inputs, self.where)

    @property
    def fields(self) -> list[str]:
        """The names of its columns of text, if they have any."""
        return names_in_role(self.columns.get(TEXT.name, []))

    def new_encoder(self, backbone: BackboneSpec | None, device: str | None) -> Encoder | None:
        """For a new model: the encoder named, the one that made these vectors, or the default."""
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
        """How many are texts too long to be read whole."""
        if encoder is None or self.kind is not TEXT or encoder.kind is not TEXT:
            return 0
        return count_cut(self.inputs, (self.encoder or encoder).network(device))

    def language_complaint(self, encoder: Encoder | None, seen: Languages) -> str | None:
        """Count these among the texts ``seen``, if the encoder reads only English."""
        if self.kind is not TEXT or not (encoder and encoder.english_only):
            return None
        self.check()
        return seen.add(self.inputs).complaint

    def check_language(self, encoder: Encoder | None, seen: Languages) -> None:
        """Refuse texts that, with those ``seen``, are mostly beyond the encoder."""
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
        """Rows that suit a model's ``columns`` and ``dim``, where those are known.

        They are finite numbers unless it ``takes_cells``. Any cells beside an embedding come first.
        """
        self.check()
        if not takes_cells or (self.beside is not None and dim and "beside" not in columns):
            self.check_no_cells()
        if self.kind is VECTOR and "features" in columns and (coded := coded_columns(columns)):
            raise SumfitError(
                f"The rows at {self.where(0)} are plain numbers, and the model reads "
                f"{listed(coded)} as categories or dates. Give them with their columns' names."
            )
        if self.kind in (VECTOR, CELLS):
            if self.encoder not in (None, encoder):
                raise SumfitError(
                    f"The embeddings at {self.where(0)} are by "
                    f"{shown_name(self.encoder, encoder)}, but the model's encoder is "
                    f"{shown_name(encoder)}. Embed with that one, as `sumfit embed --like` does."
                )
            x = in_column_order(self.inputs, self.columns.get("features"), columns.get("features"))
        elif encoder is None or encoder.kind not in (self.kind, ANY):
            raise SumfitError(
                f"The input at {self.where(0)} is {self.kind.name}, but this model reads "
                f"{encoder.kind.name if encoder else 'rows of numbers'}. Give it such input."
            )
        else:
            self._check_fields(columns.get(TEXT.name))
            ready = self.embedded is not None and self.encoder == encoder
            x = self.embedded if ready else encoder.embed(self.inputs, device, self.where)
            VECTOR.check(x, self.where)
        if not takes_cells or "beside" in columns:
            check_no_gaps(x, self.where, columns.get("features"))
        if "beside" in columns:
            gaps = np.full((len(self), len(columns["beside"])), np.nan)
            cells = gaps if self.beside is None else self.beside
            x = np.hstack(
                [in_column_order(cells, self.columns.get("beside"), columns["beside"]), dense(x)]
            )
        if dim is not None and x.shape[1] != dim:
            raise SumfitError(
                f"X has {x.shape[1]} features, but sumfit is expecting {dim} features as input "
                f"(at {self.where(0)}). Give rows like the earlier ones"
                + (f", less {listed(columns['ignored'])}." if "ignored" in columns else ".")
            )
        return x

    def check_no_cells(self) -> None:
        if self.kind is not CELLS and self.beside is None:
            return
        names = coded_columns(self.columns) or list(cell_kinds(self.columns))
        raise SumfitError(
            f"The rows at {self.where(0)} have the columns {listed(names)}, and only embeddings, "
            "texts, images or numbers can be taken here. Leave those columns out (--ignore). A new "
            "model with the default memory can learn them."
        )

    def _check_fields(self, recorded: str | list[str] | None) -> None:
        """A further column, such as an ID, must not be read as text. In a file, flags name them."""
        known = names_in_role(recorded or [])
        if self.file or not known or len(known) == len(self.fields) == 1:
            return
        if unknown := [name for name in self.fields if name not in known]:
            raise SumfitError(
                f"The model has no text field {listed(unknown)}. Give only {listed(known)}."
            )


@dataclass
class Embedder:
    """Embeds batches with no model. The first that it meets settles the encoder and the columns."""

    backbone: BackboneSpec | None
    device: str | None
    encoder: Encoder | None = None
    """That of a model, if the embeddings are to suit one."""

    takes_cells: bool = False

    _languages: Languages = field(default_factory=Languages)
    _first: Examples | None = None
    _cut: int = 0

    @property
    def notes(self) -> list[str]:
        """What to tell the user of the batches so far."""
        chosen = (
            self._first.encoder if self._first and not (self.backbone or self.encoder) else None
        )
        return choice_notes(chosen) + cut_notes(self._cut)

    def __call__(self, batch: Examples) -> Examples:
        first = self._first or replace(
            batch, encoder=self.encoder or batch.new_encoder(self.backbone, self.device)
        )
        batch.check_language(first.encoder, self._languages)
        dim = first.inputs.shape[1] if self._first else None
        x = batch.embed(first.encoder, self.device, first.columns, dim, self.takes_cells)
        kind = CELLS if batch.kind is CELLS else VECTOR
        done = replace(
            batch, sample=None, kind=kind, inputs=x, encoder=first.encoder, columns=first.columns
        )
        self._first = self._first or done
        self._cut += batch.count_cut(first.encoder, self.device)
        if "beside" not in first.columns:
            return done
        beside, x = np.hsplit(x, [len(first.columns["beside"])])
        return replace(done, inputs=x, beside=beside)


def pieces_of(batches: Iterable[Examples], size: int) -> Iterator[Examples]:
    return (piece for batch in batches for piece in batch.pieces(size))
