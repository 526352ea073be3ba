"""A batch of inputs and labels that knows where it came from, so errors can name the place."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from sumfit.core.arrays import Matrix, blocks
from sumfit.errors import SumfitError, expect, listed, quoted
from sumfit.inputs.encoder import BackboneSpec, Encoder, describe
from sumfit.inputs.kinds import ANY, IMAGE, VECTOR, Kind, kind_of

LIST_ROLES = ("features", "values")
"""The roles that several columns share."""


@dataclass(frozen=True, eq=False)
class Examples:
    kind: Kind
    inputs: Any
    labels: list[Any] | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Column names by role, such as ``text`` and ``label``, and a list of ``features``."""

    encoder: Encoder | None = None
    """What made the vectors, if that is known."""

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
            labels=None if self.labels is None else self.labels[rows],
            tasks=None if self.tasks is None else self.tasks[rows],
            values=None if self.values is None else self.values[rows],
            cells=None if self.cells is None else self.cells[rows],
            numbers=(range(len(self)) if self.numbers is None else self.numbers)[rows],
        )

    def pieces(self, size: int) -> Iterator[Self]:
        return (self.take(rows) for rows in blocks(len(self), size))

    def check(self) -> None:
        self.kind.check(self.inputs, self.where, self.columns.get("features"))

    def new_encoder(self, backbone: BackboneSpec | None, device: str | None) -> Encoder | None:
        """For a new model: the encoder named, the one that made these vectors, or the default."""
        spec = self.kind.default_encoder if backbone is None else backbone
        if spec is None:
            return self.encoder
        if callable(spec):
            return Encoder.of_function(spec, self.inputs[0])
        return Encoder.of(spec, self.encoder.kind if self.encoder else self.kind, device)

    def embed(
        self,
        encoder: Encoder | None,
        device: str | None,
        features: Sequence[str] | None = None,
        dim: int | None = None,
    ) -> Matrix:
        """Finite rows, with ``dim`` columns in the order of ``features``, where those are known."""
        self.check()
        if self.kind is VECTOR:
            if self.encoder not in (None, encoder):
                raise SumfitError(
                    f"The embeddings at {self.where(0)} are by {describe(self.encoder)}, but the "
                    f"model's encoder is {describe(encoder)}. Embed with that one."
                )
            x = in_column_order(self.inputs, self.columns.get("features"), features)
        elif encoder is None or encoder.kind not in (self.kind, ANY):
            raise SumfitError(
                f"The input at {self.where(0)} is {self.kind.name}, but this model reads "
                f"{encoder.kind.name if encoder else 'rows of numbers'}. Give it such input."
            )
        else:
            x = encoder.embed(self.inputs, device, self.where)
            VECTOR.check(x, self.where)
        if dim is not None and x.shape[1] != dim:
            raise SumfitError(
                f"X has {x.shape[1]} features, but sumfit is expecting {dim} features as input "
                f"(at {self.where(0)}). Give rows like the earlier ones."
            )
        return x


@dataclass
class Embedder:
    """Embeds batches with no model. The first that it meets settles the encoder and the columns."""

    backbone: BackboneSpec | None
    device: str | None
    _first: Examples | None = None

    def __call__(self, batch: Examples) -> Examples:
        first = self._first or replace(batch, encoder=batch.new_encoder(self.backbone, self.device))
        dim = first.inputs.shape[1] if self._first else None
        x = batch.embed(first.encoder, self.device, first.columns.get("features"), dim)
        done = replace(batch, kind=VECTOR, inputs=x, encoder=first.encoder, columns=first.columns)
        self._first = self._first or done
        return done


def examples_of(X: Any, reads: Kind | None) -> Examples:
    """Whatever a Python caller passes as ``X``. ``reads`` is the kind that the model takes."""
    X = as_rows(X, "X")
    names, is_list = column_names(X), isinstance(X, list | tuple)
    if reads is ANY:
        rows = np.asarray(X) if hasattr(X, "columns") else X
        return Examples(ANY, X if isinstance(X, np.ndarray) else list(rows))
    if (is_list or isinstance(X, np.ndarray)) and len(X) and IMAGE.is_pixels(X[0]):
        return Examples(IMAGE, list(X))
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
        if role in LIST_ROLES:
            expect(type(value) is list and all(type(n) is str for n in value), "column names")
        else:
            expect(type(value) in ((float,) if role == "at_least" else (str, int)), "a column name")
    return columns


def pieces_of(batches: Iterable[Examples], size: int) -> Iterator[Examples]:
    return (piece for batch in batches for piece in batch.pieces(size))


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
