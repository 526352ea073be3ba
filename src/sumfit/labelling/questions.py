"""Which row to put to the person next."""

import numpy as np

from sumfit.labelling.journal import ASKED, UNTICKED
from sumfit.labelling.project import Project
from sumfit.labelling.rows import CHECK_EVERY
from sumfit.operations.labelling import worth_labelling

CANDIDATES, LEARNED_ROWS = 1600, 800
"""Rows are chosen among so many at random, away from so many that are labelled."""
PICKS, FRESH_STEPS = 40, 5
"""This many rows are chosen at a time, and again after so many steps."""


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
