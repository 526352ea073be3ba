"""What any data path becomes: examples that can be read in chunks, more than once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar
from unicodedata import normalize

from sumfit.errors import SumfitError
from sumfit.inputs.examples import Examples
from sumfit.inputs.kinds import INPUT_ROLES

T = TypeVar("T")


@dataclass(frozen=True)
class ReadOptions:
    """How to read data. What is left at None is worked out from the file."""

    columns: Mapping[str, Any] = field(default_factory=dict)
    labelled: bool = True
    split: str = "train"
    """Which arrays to take from an ``.npz`` that has both ``train`` and ``test``."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    no_quoting: bool = False
    separator: str | None = None
    """The character between labels in one cell, if a row may have several."""

    numeric: bool = False
    """Whether every column without a role is a feature, unless an input column is named."""


class Source(ABC):
    name: str
    notes: list[str]
    """What was worked out or passed over, to tell the user."""

    header: list[str] | None = None
    roles: Mapping[str, Any] = {}
    """A table's column names by role."""

    has_test_rows = False
    """Whether it holds a second split, to test on."""

    @abstractmethod
    def __iter__(self) -> Iterator[Examples]: ...


def choose_columns(
    recorded: Mapping[str, Any], label: str | None, **inputs: str | Sequence[str] | None
) -> dict[str, Any]:
    """The columns that a user named, by role, and for the other roles those a model recorded."""
    named: dict[str, Any] = {role: name for role, name in inputs.items() if name}
    if len(named) > 1:
        raise SumfitError(f"Name only one kind of input column, not {' and '.join(named)}.")
    if not isinstance(texts := named.get("text", ""), str):
        named["text"] = list(texts) if len(texts) > 1 else texts[0]
    if "features" in named:
        spelled = {str(name).casefold(): name for name in recorded.get("features", [])}
        named["features"] = [spelled.get(str(name).casefold(), name) for name in named["features"]]
    named = named or {role: recorded[role] for role in INPUT_ROLES if role in recorded}
    label = label or recorded.get("label")
    return named | ({"label": label} if label else {})


def chunked(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def label_text(cell: str) -> str:
    """A label as typed, less the spaces around it. Composed and decomposed accents are one."""
    return normalize("NFC", cell.strip())
