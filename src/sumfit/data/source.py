"""What any data path becomes: examples that can be read in chunks, more than once."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from sumfit.learners.examples import Examples

CHUNK_ROWS = 1024
IMAGE_CHUNK_ROWS = 128
TEXT_CHUNK_ROWS = 4096  # enough to fill the encoder's batches of equal length


@dataclass(frozen=True)
class Reading:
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
    """What parts the labels in a cell, if a row may have several."""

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
