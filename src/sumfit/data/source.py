"""What any data path becomes: examples that can be read in chunks, more than once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Self, TypeVar
from unicodedata import normalize

from sumfit.data.columns import EMPTY, INPUT_ROLES, cell_kinds
from sumfit.data.examples import Examples
from sumfit.errors import SumfitError

T = TypeVar("T")


@dataclass(frozen=True)
class ReadOptions:
    """How to read data. What is left at None is worked out from the file."""

    columns: Mapping[str, Any] = field(default_factory=dict)
    """Names by role, as in ``inputs.columns``."""

    kinds: Mapping[str, str] = field(default_factory=dict)
    """What the user says that some columns hold."""

    is_new: bool = True
    """Whether the model is yet to settle what it reads."""

    mixes: bool = False
    """Whether a new model takes the other columns beside a text, unasked."""

    labelled: bool = True
    split: str = "train"
    """Which arrays to take from an ``.npz`` that has both ``train`` and ``test``."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    usual_decimal: str | None = None
    """That of the model's earlier files, for one that does not show its own."""

    unheaded: Sequence[str] = ()
    """If the model's files had no header: the columns that one with no label would have."""

    has_header: bool | None = None
    sheet: str | None = None
    no_quoting: bool = False
    separator: str | None = None
    """The character between labels in one cell, if a row may have several."""

    def as_recorded(self, recorded: Mapping[str, Any]) -> Self:
        """With what a model's earlier files showed of how they are written."""
        separator = self.separator or recorded.get("separator")
        notation = {
            "usual_decimal": recorded.get("decimal"),
            "unheaded": recorded.get("unheaded", ()),
        }
        return replace(self, separator=separator, **notation)

    def after(self, roles: Mapping[str, Any]) -> Self:
        """For later files, which must have the columns that were found in the first."""
        changes = {"columns": roles, "kinds": {}, "unheaded": roles.get("unheaded", self.unheaded)}
        return replace(self, is_new=False, **changes) if roles else self


class Source(ABC):
    name: str
    notes: list[str]
    """What was worked out or passed over, to tell the user."""

    header: list[str] | None = None
    roles: Mapping[str, Any] = {}
    """A table's column names by role."""

    unlabelled = 0
    """How many rows the latest pass over it left out for want of a label."""

    has_test_rows = False
    """Whether it holds a second split, to test on."""

    @abstractmethod
    def __iter__(self) -> Iterator[Examples]: ...


def choose_columns(
    recorded: Mapping[str, Any], **named: str | Sequence[str] | None
) -> dict[str, Any]:
    """The columns that a user named, by role, and for the other roles those a model recorded."""
    lists = {
        role: [own] if isinstance(own, str) else list(own) for role, own in named.items() if own
    }
    features: Any = lists.pop("features", None)
    roles: dict[str, Any] = {role: own[0] if len(own) == 1 else own for role, own in lists.items()}
    if "image" in roles and (features or "text" in roles):
        raise SumfitError("An image is read with no other column. Name only its own.")
    if not (features or roles.keys() & set(INPUT_ROLES)):
        kept = (*INPUT_ROLES, "beside", "kinds", "ignored")
        if recorded.keys() & set(INPUT_ROLES):
            roles |= {role: recorded[role] for role in kept if role in recorded}
    elif features := features or ("text" in roles and recorded.get("beside")):
        kinds = cell_kinds(recorded)
        spelled = {name.casefold(): name for name in kinds}
        features = [spelled.get(str(name).casefold(), name) for name in features]
        roles["beside" if "text" in roles else "features"] = features
        roles["kinds"] = [kinds.get(name, EMPTY) for name in features]
    return ({"label": recorded["label"]} if "label" in recorded else {}) | roles


def chunked(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def label_text(cell: str) -> str:
    """A label as typed, less the spaces around it. Composed and decomposed accents are one."""
    return normalize("NFC", cell.strip())


def task_columns(
    recorded: Mapping[str, Any], task: Any, column: str | None, time_column: str | None
) -> dict[str, str]:
    """The column of tasks or of times, by its role. With no flag, it is the one on record."""
    given = {role: name for role, name in [("task", column), ("time", time_column)] if name}
    if len(given) + (task is not None) > 1:
        raise SumfitError("Give only one of --task, --task-column and --time-column.")
    if given or task is not None:
        return given
    return {role: recorded[role] for role in ("task", "time") if role in recorded}
