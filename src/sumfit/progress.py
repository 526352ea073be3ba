"""Showing how far a long job has come, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from time import monotonic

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
