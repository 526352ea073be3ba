"""What may be a label, and how labels from outside are matched to a model's own."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Sequence
from itertools import chain, islice
from numbers import Integral, Real
from typing import Any

import numpy as np

from sumfit.core.classes import Label
from sumfit.errors import SumfitError, listed, quoted
from sumfit.learners.examples import is_unicode
from sumfit.limits import MAX_LABEL_CHARS

_TYPE_NAMES = {str: "texts", int: "integers", bool: "Booleans"}


def plain(value: Any, place: str) -> Label:
    """A value as a Python string, integer or Boolean."""
    if isinstance(value, str) and value.strip():
        if len(value) <= MAX_LABEL_CHARS and is_unicode(value):
            return str.__str__(value)  # not a subclass's own, such as an enum member's name
        raise SumfitError(
            f"The label at {place}, {quoted(value)}, is not valid Unicode of at most "
            f"{MAX_LABEL_CHARS} characters. Check that these are the labels, and shorten it."
        )
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer()):
        if abs(int(value)) < 2**63:  # type: ignore[call-overload]
            return int(value)  # type: ignore[call-overload]
        raise SumfitError(f"The label at {place} is past 64 bits. Give the labels as texts.")
    if is_several(value):
        raise SumfitError(
            f"There is a list of labels at {place}, where one label is needed. Only a Classifier "
            "whose first rows had lists takes several."
        )
    if str(value).strip() in {"", "None", "nan", "<NA>", "NaT"}:
        raise SumfitError(
            f"The label at {place} is missing (blank, None or NaN). Fill it in or remove the row."
        )
    raise SumfitError(
        f"Unknown label type at {place}: {quoted(value)}. Labels are texts or integers, not "
        "continuous values or other objects; convert them to texts."
    )


def conformed(label: Label, kind: type, typed: bool, place: str) -> Label:
    """A label in the type of a model's labels. Only one from a file may change its type."""
    if type(label) is kind:
        return label
    if not typed:
        text = str(label)
        if kind is str:
            return text
        if kind is int and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
            return int(text)
        if kind is bool and text.lower() in {"true", "false"}:
            return text.lower() == "true"
    raise SumfitError(
        f"The label at {place} is {quoted(label)}, but the other labels are {_TYPE_NAMES[kind]}. "
        "Give all of a model's labels in one type."
    )


def checked(
    values: Sequence[Any], known: Sequence[Label], typed: bool, place: Callable[[int], str]
) -> list[Label]:
    """Each value as a label of the same type as the ``known`` ones, or else as the first."""
    kind = type(known[0]) if known else None
    seen: dict[tuple[type, Any], Label] = {}
    labels = []
    for row, value in enumerate(values):
        key = (type(value), value if isinstance(value, str | int) else repr(value))
        if key not in seen:
            label = plain(value, place(row))
            kind = kind or type(label)
            seen[key] = conformed(label, kind, typed, place(row))
        labels.append(seen[key])
    return labels


def is_several(value: Any) -> bool:
    return isinstance(value, list | tuple | set | frozenset | np.ndarray)


def checked_sets(
    values: Sequence[Any], known: Sequence[Label], typed: bool, place: Callable[[int], str]
) -> list[tuple[Label, ...]]:
    """Each value as a sorted tuple of labels. A lone label is a set of one."""
    groups = [list(value) if is_several(value) else [value] for value in values]
    owners = [row for row, group in enumerate(groups) for _ in group]
    labels = iter(checked(list(chain(*groups)), known, typed, lambda at: place(owners[at])))
    return [tuple(sorted(set(islice(labels, len(group))))) for group in groups]


def flattened(labels: list[Any]) -> list[Label]:
    """The checked labels of all rows, whether each has one or a tuple."""
    return list(chain(*labels)) if labels and isinstance(labels[0], tuple) else labels


def folded(name: str) -> str:
    """What is left of a name when case, spacing and underscores do not count."""
    visible = unicodedata.normalize("NFKC", name).replace("\ufeff", "").replace("\u200b", "")
    return re.sub(r"[\s_]+", " ", visible).strip().casefold()


def variants(labels: Collection[Label], new: Collection[Label]) -> list[Label]:
    """Labels that look like one label typed two ways, at least one of them new."""
    spellings: dict[str, list[Label]] = {}
    for label in sorted(labels) if new else []:
        spelling = re.sub(r"^(-?\d+)[.,]0+$", r"\1", folded(str(label)))
        spellings.setdefault(spelling.replace(" ", "").rstrip("."), []).append(label)
    twins = (group for group in spellings.values() if len(group) > 1)
    return next((group for group in twins if any(label in new for label in group)), [])


def warn_of_variants(labels: Collection[Label], new: Collection[Label]) -> None:
    if twins := variants(labels, new):
        warnings.warn(
            f"The labels {listed(twins)} differ only in case or spacing, and are separate classes. "
            "If they are one, join them with merge_labels.",
            stacklevel=5,
        )
