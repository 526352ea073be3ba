"""Printing results, remarks and progress."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from sumfit.tables import aligned, printable

Part = TypeVar("Part", bound=Sized)


def say(text: str = "") -> None:
    print(printable(text))


def note(text: str) -> None:
    """For a person watching; standard output is kept for the result."""
    print(printable(text), file=sys.stderr)


def complain(text: str) -> None:
    note(f"error: {text}")


def result(facts: dict[str, Any], as_json: bool, sentence: str) -> None:
    if as_json:
        print(json.dumps(facts))
    else:
        say(sentence)


def counted(count: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    print(aligned(header, rows, left))


@contextmanager
def progress_bar(total: int, doing: str) -> Iterator[Callable[[int], None]]:
    """Gives the function that advances the bar, which shows on a terminal only."""
    if not sys.stderr.isatty():
        yield lambda steps: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        yield partial(progress.advance, progress.add_task(doing, total=total))


def tracked(parts: Iterable[Part], total: int, doing: str) -> Iterator[Part]:
    with progress_bar(total, doing) as advance:
        for part in parts:
            yield part
            advance(len(part))
