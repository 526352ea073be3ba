"""Errors for input that sumfit refuses. Each names the cause, the place and the remedy."""

from collections.abc import Iterable
from importlib.util import find_spec
from math import inf
from numbers import Integral, Real
from typing import Any


class SumfitError(ValueError):
    """A call was refused, and nothing was changed."""


class ModelFileError(SumfitError):
    """A file is not a model that this release can open."""


class NoStreamError(SumfitError, LookupError):
    """A store has no stream of that name."""


class KeyReusedError(SumfitError):
    """An idempotency key was sent again with a different request."""


class QuotaError(SumfitError):
    """A write would take a set of streams past its quota."""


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
    """A value for a message: escaped, and cut short if it is long."""
    text = repr(value)
    return text if len(text) <= 70 else f"{text[:66]}..."


def listed(values: Iterable[object], most: int = 12) -> str:
    """The first few values for a message."""
    items = list(values)
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(quoted(item) for item in items[:most]) + rest


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if not all(find_spec(module) for module in modules):
        command = f'pip install ".[{extra}]"'
        raise SumfitError(
            f"{purpose} needs the {extra} extra. In a clone of sumfit, run: {command}"
        )


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    """The value as an ``int``, or a refusal that calls it by ``name``."""
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    raise SumfitError(
        f"The {name} is {quoted(value)}. It must be a whole number from {least:,} to {most:,}."
    )


def non_negative(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) < inf):
        raise SumfitError(f"The {name} is {quoted(value)}. Give a finite number, zero or more.")
    return float(value)


def fraction(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise SumfitError(f"The {name} is {quoted(value)}. Give a number between 0 and 1.")
    return float(value)


def expect(condition: object, what: str) -> None:
    """Check one thing about a file that is being loaded. The loader reports it as damaged."""
    if not condition:
        raise SumfitError(f"expected {what}")
