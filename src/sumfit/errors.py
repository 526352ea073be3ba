"""Errors for input that sumfit refuses, and the checks of plain values that raise them.

Each error names the cause, the place and the remedy.
"""

import re
from collections.abc import Iterable
from decimal import Decimal
from importlib.util import find_spec
from math import inf
from numbers import Integral, Real
from typing import Any

_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmg", 1)
    for suffix, base in [("b", 1000), ("ib", 1024), ("", 1024)]
}


class SumfitError(ValueError):
    """A call was refused, and nothing was changed."""


class ModelFileError(SumfitError):
    """A file is not a model that this release can open."""


class UnreadableImageError(SumfitError):
    """An image is missing, damaged, or in a format that is not read."""


class NoStreamError(SumfitError, LookupError):
    """A store has no stream of that name."""


class KeyReusedError(SumfitError):
    """An idempotency key was sent again with a different request."""


class QuotaError(SumfitError):
    """A write would take a set of streams past its quota."""


class ServiceError(SumfitError):
    """An embedding service failed, or is no longer the one that a model learned from."""


class UnavailableError(SumfitError):
    """A store cannot be reached just now. Unlike with other errors, a write may have counted."""


class BusyError(UnavailableError):
    """Another writer has held a model for longer than this one would wait."""


class BudgetError(SumfitError):
    """The budget cannot hold the model. ``least`` is the number of bytes that would."""

    def __init__(self, message: str, least: int = 0) -> None:
        super().__init__(message)
        self.least = least


def quoted(value: object) -> str:
    """Return a value for a message: escaped, and cut short if it is long."""
    text = repr(value)
    return text if len(text) <= 70 else f"{text[:66]}..."


def listed(values: Iterable[object], most: int = 12) -> str:
    """Return the first few values for a message, and how many more there are."""
    items = list(values)
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(quoted(item) for item in items[:most]) + rest


def format_size(size: float) -> str:
    """Return a number of bytes for a message, as in ``1.5 MiB``."""
    for unit, name in [(2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")]:
        if size >= unit:
            return f"{size / unit:.4g} {name}"
    return f"{size:.0f} bytes"


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise, naming the extra to install, unless these modules can be imported."""
    if not all(find_spec(module) for module in modules):
        command = f'pip install ".[{extra}]"'
        raise SumfitError(
            f"{purpose} needs the {extra} extra. In a clone of sumfit, run: {command}"
        )


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    """Return the value as an ``int``, or raise an error that calls it by ``name``."""
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    raise SumfitError(
        f"The {name} is {quoted(value)}. It must be a whole number from {least:,} to {most:,}."
    )


def non_negative(name: str, value: Any) -> float:
    """Return the value as a finite ``float`` of zero or more, or raise."""
    if not (isinstance(value, Real) and 0 <= float(value) < inf):
        raise SumfitError(f"The {name} is {quoted(value)}. Give a finite number, zero or more.")
    return float(value)


def fraction(name: str, value: Any) -> float:
    """Return the value as a ``float`` strictly between 0 and 1, or raise."""
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise SumfitError(f"The {name} is {quoted(value)}. Give a number between 0 and 1.")
    return float(value)


def parse_size(size: object) -> int:
    """Return bytes, from a number or from text such as ``"16MiB"`` or ``"500 kB"``."""
    written = re.fullmatch(r"\s*(\d{1,15}(?:\.\d{1,9})?)\s*([a-z]*)\s*", str(size).lower())
    if isinstance(size, str | Integral | float) and written and written[2] in _SIZE_UNITS:
        return int(Decimal(written[1]) * _SIZE_UNITS[written[2]])
    raise SumfitError(
        f"{quoted(size)} is not a size. Give bytes, or a size like '512KiB' or '16MiB'."
    )


def expect(condition: object, what: str) -> None:
    """Raise unless something holds of a file being loaded. The loader reports it as damaged."""
    if not condition:
        raise SumfitError(f"expected {what}")
