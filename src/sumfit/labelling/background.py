"""The work that goes on behind the page: embedding, importing labels, choosing and saving."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from time import monotonic

import numpy as np

from sumfit.errors import SumfitError, UnreadableImageError
from sumfit.hardware import cores, thread_pool
from sumfit.labelling.project import Project
from sumfit.labelling.questions import Questions
from sumfit.linalg import blocks
from sumfit.operations.learning import EMBED_ROWS

EMBED_SECONDS = 0.4
"""Rows are embedded about this long at a time, so that a person's calls soon have the cores."""
IDLE_SECONDS = 10.0
"""After this long with no call, the person is taken to be away."""
NEARLY_ALL = 0.95
"""If a file labels this share of its rows, those left out can hardly bias a test on the others."""
IMPORT_SECONDS, CHOOSE_SECONDS, SAVE_SECONDS, RETRY_SECONDS = 2.0, 0.02, 1.0, 5.0


class Background:
    """Runs each job again and again in a thread of its own, and reports those that fail."""

    def __init__(self, project: Project, questions: Questions) -> None:
        self._project, self._questions, self._stop = project, questions, Event()
        self._jobs: list[tuple[Callable[[], None], float]] = [
            (self._embed_and_choose, CHOOSE_SECONDS),
            (self.import_ready_labels, IMPORT_SECONDS),
            (project.save, SAVE_SECONDS),
        ]
        self._threads = ThreadPoolExecutor(len(self._jobs))

    def __enter__(self) -> None:
        for job, pause in self._jobs:
            self._threads.submit(self._repeat, job, pause)

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._threads.shutdown()

    def _repeat(self, job: Callable[[], None], pause: float) -> None:
        problems, name = self._project.problems, job.__name__
        while True:
            try:
                job()
                problems.pop(name, None)
            except Exception as error:
                problem = str(error) if isinstance(error, SumfitError | OSError) else repr(error)
                if problems.get(name) != problem:
                    self._project.say(f"error: {problem}")
                problems[name] = problem
            if self._stop.wait(RETRY_SECONDS if name in problems else pause):
                return

    def _embed_and_choose(self) -> None:
        """Embed the rows in their random order, the file's labelled ones first, and choose ahead.

        The two take turns, so that a core is left to the page while a person is at work.
        """
        project, size = self._project, 4
        rows = project.rows.order
        rows = rows[project.is_usable[rows] & ~project.embeddings.is_ready[rows]].tolist()
        rows.sort(key=lambda row: (row not in project.to_import, project.rows.is_reserved[row]))
        while not self._stop.is_set():
            self._questions.choose_again()
            if not rows:
                return
            is_away = monotonic() - project.last_call >= IDLE_SECONDS
            threads = cores() if is_away else max(cores() - 1, 1)
            parts = [rows[size * n : size * (n + 1)] for n in range(threads)]
            start = monotonic()
            with thread_pool(threads) as pool:
                list(pool.map(self._embed_or_pass_over, parts))
            del rows[: size * threads]
            size = int(np.clip(size * EMBED_SECONDS / (monotonic() - start), 1, 2 * size))

    def _embed_or_pass_over(self, rows: list[int]) -> None:
        """Embed rows. One that cannot be, such as a damaged image, is named and left out."""
        try:
            self._project.embeddings.make(rows)
        except UnreadableImageError as error:
            if len(rows) == 1:
                self._project.say(f"{error} For now it is left out.")
                self._project.leave_out(rows[0])
            for row in rows if len(rows) > 1 else []:
                self._embed_or_pass_over([row])

    def import_ready_labels(self) -> None:
        """Take the file's labels of the rows that are embedded.

        If it labels nearly every row, the reserved ones are a fair test. They come last, as checks.
        """
        project, rows = self._project, self._project.rows
        are_checks = rows.is_reserved & (len(project.file_labels) >= NEARLY_ALL * len(rows.order))
        for as_checks in (False, True):
            waiting = [r for r in sorted(project.to_import) if are_checks[r] == as_checks]
            ready = [row for row in waiting if project.embeddings.is_ready[row]]
            for block in blocks(len(ready), EMBED_ROWS):
                if not self._stop.is_set():
                    project.import_labels(ready[block], as_checks)
            if len(ready) < len(waiting):
                return
