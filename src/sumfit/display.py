"""Text for terminals and logs. Users' text stays text: never markup or control codes."""

import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from time import monotonic


def counted(count: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def printable(value: object) -> str:
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in {"Cc", "Cs"} else char
        for char in str(value)
    )


def aligned(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> str:
    """Columns after the first ``left`` are aligned right. Nothing is cut or wrapped."""
    from rich.cells import cell_len

    lines = [[printable(cell) for cell in row] for row in [*([header] if header else []), *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return cell + gap if column < left else gap + cell

    return "\n".join("  ".join(map(padded, range(len(line)), line)).rstrip() for line in lines)


LOG_SECONDS = 30.0


@contextmanager
def progress_bar(total: int, doing: str, logs: bool = False) -> Iterator[Callable[[int], None]]:
    """Gives the function that advances the bar, which shows on a terminal only.

    Elsewhere, as in a notebook, a job that ``logs`` prints a line now and then.
    """
    if not sys.stderr.isatty():
        yield _logger(total, doing) if logs else lambda steps: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        yield partial(progress.advance, progress.add_task(doing, total=total))


def _logger(total: int, doing: str) -> Callable[[int], None]:
    start = logged = monotonic()
    done = 0

    def advance(steps: int) -> None:
        nonlocal done, logged
        done += steps
        if (now := monotonic()) - logged >= LOG_SECONDS:
            left, logged = timedelta(seconds=round((now - start) * (total / done - 1))), now
            print(f"{doing}: {done / total:.0%}, {left} left", file=sys.stderr, flush=True)

    return advance
