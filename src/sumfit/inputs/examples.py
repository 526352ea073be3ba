"""A batch of inputs and labels that knows where it came from, so errors can name the place."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from sumfit.core.arrays import Array, Matrix, blocks
from sumfit.errors import SumfitError, expect, listed
from sumfit.inputs.encoder import BackboneSpec, Encoder, choice_notes, shown_name
from sumfit.inputs.kinds import ANY, TEXT, VECTOR, Kind
from sumfit.inputs.languages import MULTILINGUAL, Languages
from sumfit.inputs.texts import count_cut, cut_notes

LIST_ROLES = ("features", "values")
"""The roles that several columns share."""


@dataclass(frozen=True, eq=False)
class Examples:
    kind: Kind
    inputs: Any
    labels: list[Any] | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Column names by role, such as ``text`` and ``label``, and a list of ``features``.
    Several fields of text are a list too."""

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
    cells: list[list[str]] | None = None
    """A table's whole rows."""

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
        return f"{self.source} {row if self.numbers is None else self.numbers[row]}"

    def take(self, rows: slice) -> Self:
        return replace(
            self,
            inputs=self.inputs[rows],
            embedded=None if self.embedded is None else self.embedded[rows],
            labels=None if self.labels is None else self.labels[rows],
            tasks=None if self.tasks is None else self.tasks[rows],
            values=None if self.values is None else self.values[rows],
            cells=None if self.cells is None else self.cells[rows],
            numbers=(range(len(self)) if self.numbers is None else self.numbers)[rows],
        )

    def pieces(self, size: int) -> Iterator[Self]:
        return (self.take(rows) for rows in blocks(len(self), size))

    def check(self) -> None:
        self.kind.check(self.inputs, self.where, self.columns.get("features") or self.fields)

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
    ) -> Matrix:
        """Finite rows, which suit a model's ``columns`` and ``dim`` where those are known."""
        self.check()
        if self.kind is VECTOR:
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
        if dim is not None and x.shape[1] != dim:
            raise SumfitError(
                f"X has {x.shape[1]} features, but sumfit is expecting {dim} features as input "
                f"(at {self.where(0)}). Give rows like the earlier ones."
            )
        return x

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
        x = batch.embed(first.encoder, self.device, first.columns, dim)
        done = replace(batch, kind=VECTOR, inputs=x, encoder=first.encoder, columns=first.columns)
        self._first = self._first or done
        self._cut += batch.count_cut(first.encoder, self.device)
        return done


def in_column_order(x: Matrix, given: Sequence[str] | None, known: Sequence[str] | None) -> Matrix:
    """Put named columns in the order in which a model knows them."""
    if not given or not known or list(given) == list(known):
        return x
    position = {name: column for column, name in enumerate(given)}
    missing, extra = [n for n in known if n not in position], sorted(set(given) - set(known))
    if missing or extra or len(given) != len(known):
        raise SumfitError(
            f"The columns are not those of the model. Missing: {listed(missing) or 'none'}. "
            f"Unknown: {listed(extra) or 'none'}. Pass exactly the columns {listed(known)}."
        )
    return x[:, [position[name] for name in known]]


def check_saved_columns(columns: Any) -> dict[str, Any]:
    """Check the ``columns`` that a file holds."""
    for role, value in columns.items():
        if role in LIST_ROLES or (role == TEXT.name and type(value) is list):
            expect(type(value) is list and all(type(n) is str for n in value), "column names")
        else:
            expect(type(value) in ((float,) if role == "at_least" else (str, int)), "a column name")
    return columns


def names_in_role(names: Any) -> list[Any]:
    """The columns that have one role, whether that is one or several."""
    return names if isinstance(names, list) else [names]


def pieces_of(batches: Iterable[Examples], size: int) -> Iterator[Examples]:
    return (piece for batch in batches for piece in batch.pieces(size))
