"""The work that goes on behind the page: embedding, importing, choosing what to ask, and saving."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from time import monotonic

import numpy as np

from sumfit.errors import SumfitError, UnreadableImageError
from sumfit.hardware import cores, thread_pool
from sumfit.labelling.journal import ASKED, UNTICKED
from sumfit.labelling.project import Project
from sumfit.labelling.rows import CHECK_EVERY
from sumfit.linalg import blocks
from sumfit.operations.labelling import worth_labelling
from sumfit.operations.learning import EMBED_ROWS

CANDIDATES, LEARNED_ROWS = 1600, 800
"""Rows are chosen among so many at random, away from so many that are labelled."""
PICKS, FRESH_STEPS = 40, 5
"""This many rows are chosen at a time, and again after so many steps."""

EMBED_SECONDS = 0.4
"""Rows are embedded about this long at a time, so that a person's calls soon have the cores."""
IDLE_SECONDS = 10.0
"""After this long with no call, the person is taken to be away."""
NEARLY_ALL = 0.95
"""If a file labels this share of its rows, those left out can hardly bias a test on the others."""
IMPORT_SECONDS, CHOOSE_SECONDS, SAVE_SECONDS, RETRY_SECONDS = 2.0, 0.02, 1.0, 5.0


class Questions:
    """Mixes rows that are worth labelling, which are chosen ahead, with rows drawn at random."""

    def __init__(self, project: Project) -> None:
        self._project, self._chosen = project, list[int]()
        self._step, self._ready, self._classes = -FRESH_STEPS, 0, project.model.classes
        """The last step, the embedded rows and the classes when the latest choice began."""
        self._lag = 0
        """How many steps were made while it was under way."""

    def next_row(self, only_random: bool = False) -> int | None:
        """Return the position of the next row, or None if none is open. It never waits."""
        project, rows = self._project, self._project.rows
        with project.lock:
            is_open = project.are_open()
            asked = list(project.decisions.sources.values()).count(ASKED)
            marks = project.decisions.marks
            unticked = [rows.positions.get(key) for key in marks if marks[key] == UNTICKED]
        in_order = rows.order[is_open[rows.order]]
        is_drawn = rows.is_reserved[in_order]
        drawn, others = in_order[is_drawn][:1].tolist(), in_order[~is_drawn][:1].tolist()
        chosen = [row for row in (*unticked, *self._chosen) if row is not None and is_open[row]]
        if only_random:
            return next(iter(drawn), None)
        if asked % CHECK_EVERY == CHECK_EVERY - 1:
            return next(iter([*drawn, *chosen, *others]), None)
        return next(iter([*chosen, *others, *drawn]), None)

    def choose_again(self) -> None:
        """Choose the next rows anew, if the model has moved on or many more are embedded."""
        project = self._project
        step, ready = project.journal.last_step, int(project.embeddings.is_ready.sum())
        is_new = (
            min(ready, CANDIDATES) > 1.5 * self._ready or project.model.classes != self._classes
        )
        if step - self._step < FRESH_STEPS and not is_new:
            return
        with project.lock:
            is_open, labelled = project.are_open(), np.flatnonzero(project.is_labelled)
        model = project.tuned_model()
        self._step, self._ready, self._classes = step, ready, model.classes
        # A quick person answers these meanwhile, so their like must not be chosen again.
        coming = [row for row in self._chosen if is_open[row]][: self._lag]
        taken = [*coming, *np.random.default_rng(step).permutation(labelled)[:LEARNED_ROWS]]
        rows = [*taken, *np.setdiff1d(project.sample_of_open(CANDIDATES), coming).tolist()]
        if rows:
            batch = project.embeddings.batch(rows)
            found = worth_labelling(model, [batch], PICKS, taken=range(len(taken)))
            self._chosen = [*coming, *(rows[place] for place in found["rows"])]
        self._lag = project.journal.last_step - step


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
