"""What may be a label, and how labels from outside are matched to a model's own."""

import re
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from sumfit.core.classes import Label
from sumfit.errors import SumfitError, quoted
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
