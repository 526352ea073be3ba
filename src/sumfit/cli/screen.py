"""Printing. Users' text goes out as text: never as markup or terminal control codes."""

import json
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, TypeVar

Part = TypeVar("Part", bound=Sized)


def printable(value: object) -> str:
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in {"Cc", "Cs"} else char
        for char in str(value)
    )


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
    """Columns after the first ``left`` are aligned right. Nothing is cut or wrapped."""
    from rich.cells import cell_len

    lines = [[printable(cell) for cell in row] for row in [*([header] if header else []), *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for width, cell in zip(widths, line, strict=True)]
        cells = [
            c + g if n < left else g + c for n, (c, g) in enumerate(zip(line, gaps, strict=True))
        ]
        print("  ".join(cells).rstrip())


def tracked(parts: Iterable[Part], total: int, doing: str) -> Iterator[Part]:
    """Show a progress bar, on a terminal only, while the parts are consumed."""
    if not sys.stderr.isatty():
        yield from parts
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(doing, total=total)
        for part in parts:
            yield part
            progress.advance(task, len(part))
