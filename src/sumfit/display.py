"""Text for terminals and logs. Users' text stays text: never markup or control codes."""

import json
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import chain
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")

LOG_SECONDS = 30.0
"""The least time between two lines of progress in a log."""


@dataclass(frozen=True)
class Report:
    """A command's result, both as facts for JSON and as words for a person."""

    facts: dict[str, Any]
    words: str | Iterable[str]
    """One line or several. A generator is run only if the words are wanted."""
    failed: bool = False
    """Whether part of what was asked could not be done, so that the exit status is 1."""

    def followed_by(self, lines: Iterable[str]) -> "Report":
        """Return the report with more lines after its words."""
        first = [self.words] if isinstance(self.words, str) else self.words
        return replace(self, words=chain(first, lines))

    def show(self, as_json: bool) -> None:
        """Print the facts or the words to standard output."""
        if as_json:
            print(json.dumps(self.facts))
        else:
            say(self.words)
        if self.failed:
            sys.exit(1)


def say(lines: str | Iterable[str]) -> None:
    """Print one line of a result, or several, to standard output."""
    for line in [lines] if isinstance(lines, str) else lines:
        print(printable(line))


def note(text: str) -> None:
    """Print a remark to standard error, since standard output is kept for the result."""
    print(printable(text), file=sys.stderr)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 row" or "2,000 classes"."""
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def printable(value: object) -> str:
    """Return the value as text, with control characters and lone surrogates escaped."""
    if (text := str(value)).isprintable():
        return text
    unsafe = {"Cc", "Cs"}  # control characters, and lone surrogates
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in unsafe else c for c in text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> Iterator[str]:
    """Yield a table's lines. Columns after the first ``left`` are aligned right; none is cut."""
    from rich.cells import cell_len

    lines = [[printable(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return cell + gap if column < left else gap + cell

    for line in lines:
        yield "  ".join(padded(column, cell) for column, cell in enumerate(line)).rstrip()


def tracked(
    items: Iterable[T], doing: str, total: int, size: Callable[[Any], int] = len, logs: bool = False
) -> Iterator[T]:
    """Yield the items, advancing a progress bar by the ``size`` of each."""
    with progress_bar(total, doing, logs) as advance:
        for item in items:
            yield item
            advance(size(item))


@contextmanager
def progress_bar(total: int, doing: str, logs: bool = False) -> Iterator[Callable[[int], None]]:
    """Show a progress bar, on a terminal only, and give the function that advances it.

    Elsewhere, as in a notebook, a job that ``logs`` prints a line now and then.
    """
    if not sys.stderr.isatty():
        yield _progress_log(total, doing) if logs else lambda steps: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        yield partial(progress.advance, progress.add_task(doing, total=total))


def _progress_log(total: int, doing: str) -> Callable[[int], None]:
    """Return a function that counts steps, and now and then prints the share done and time left."""
    start = logged = monotonic()
    done = 0

    def advance(steps: int) -> None:
        nonlocal done, logged
        done += steps
        if (now := monotonic()) - logged >= LOG_SECONDS:
            logged = now
            left = timedelta(seconds=round((now - start) * (total / done - 1)))
            print(f"{doing}: {done / total:.0%}, {left} left", file=sys.stderr, flush=True)

    return advance
