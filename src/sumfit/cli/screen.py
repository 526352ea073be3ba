"""Printing results, remarks and progress."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from sumfit.display import aligned, printable, progress_bar

T = TypeVar("T")


def say(text: str = "") -> None:
    print(printable(text))


def note(text: str) -> None:
    """For a person watching; standard output is kept for the result."""
    print(printable(text), file=sys.stderr)


def result(facts: dict[str, Any], as_json: bool, sentence: str) -> None:
    if as_json:
        print(json.dumps(facts))
    else:
        say(sentence)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    print(aligned(header, rows, left))


def tracked(
    batches: Iterable[T], doing: str, rows: int, size: Callable[[Any], int] = len
) -> Iterator[T]:
    """The same batches, with a progress bar over their rows."""
    with progress_bar(rows, doing) as advance:
        for batch in batches:
            yield batch
            advance(size(batch))
