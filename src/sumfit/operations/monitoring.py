"""How a model is doing, task by task: rows are predicted before they are learned.

The sums also tell which classes have moved from one task to the next. If nothing changes, the
squared distance between a class's means over ``n`` and ``m`` rows is

    variance (1/n + 1/m) chi-square(freedom) / freedom,

where ``variance`` is a row's squared distance from the mean, spread over ``freedom`` directions.
A class has moved if that passes Laurent and Massart's bound, shared among all the comparisons.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from math import log
from typing import Any, NamedTuple

import numpy as np

from sumfit.errors import SumfitError
from sumfit.linalg import Array, Matrix, inner, sampling_keys, stack_rows
from sumfit.model.answers import Predictor
from sumfit.model.model import Model
from sumfit.model.records import Scorecard
from sumfit.model.tasks import Timeline
from sumfit.readouts import solves_tasks
from sumfit.readouts.terms import INDICATOR_SCALE
from sumfit.sums import parts_of
from sumfit.sums.base import Label, label_set, positions
from sumfit.sums.cells import Term, term_of
from sumfit.sums.exact import ClassSums, moments_by_class
from sumfit.sums.scatter import LEADING, Moments
from sumfit.sums.table import TermSums
from sumfit.sums.wide import WideSums
from sumfit.sums.wide_table import WideTableSums

TESTED_ROWS = 1000
"""The most rows of a task that one call tests. They tell its accuracy to about a point."""
HELD_ROWS = 12 * TESTED_ROWS
"""The most that one call tests of all its tasks."""
# A test costs a solve. Only counts decide which are made, so the same calls give the same file.
STEPS_TO_DOUBLE = 16
"""A call is tested if it takes its task's rows past one of this many steps to each doubling."""
SMALL_CALL_ROWS, SMALL_CALL_TASKS = 5000, 24
"""A call of so few rows is no bulk import, and tests up to this many of its latest tasks."""
ENCODED_ROWS, PLAIN_ROWS = 2500, 100_000
"""A larger one tests its latest task, and one more for each so many rows, in a model with an
encoder or without. Learning those takes several times as long as a solve."""
EARLIER_TASKS = 3
"""How many tasks before one show what is familiar."""
FALSE_ALARMS = 0.01
"""The chance of naming any class in a stream of Gaussian rows that never changes."""
LEAST_DISTANCE = 0.5
"""Among many rows even a slight move is certain. It is named once it is this far."""
# Chosen on streams of held-out training rows, with and without drift.
STEADYING_ROWS = 8
"""The variance of all the classes counts for this many rows of each."""
CLASS_SPREAD = 1.5
"""Where only the variance of all rows is kept, a class's own is taken to be up to this times it."""
TERMS_TO_A_DIRECTION = 4
MOST_FREEDOM = 8
"""A table's features vary together, so they count for this many directions at most."""
LEAST_WITHIN = 0.1
"""At least this share of a table's feature is taken to vary within classes."""


class TestRows:
    """An even sample of a task's rows, held only until the call ends."""

    def __init__(self) -> None:
        self.seen, self.keys = 0, np.zeros(0)
        self.x: Matrix = None
        self.labels: list[Label] = []

    def offer(self, x: Matrix, rows: Array, labels: list[Label], tasks: int) -> None:
        """Offer these ``rows`` of ``x`` and their labels to the sample of one of the ``tasks``."""
        most = min(TESTED_ROWS, HELD_ROWS // tasks)
        keys = np.append(self.keys, sampling_keys(self.seen + np.arange(len(rows))))
        kept, held = np.sort(np.argsort(keys)[:most]), len(self.keys)
        old, new = kept[kept < held], kept[kept >= held] - held
        self.x = stack_rows([self.x[old], x[rows[new]]]) if held else x[rows[new]]
        self.labels = [*(self.labels[n] for n in old), *(labels[n] for n in new)]
        self.seen, self.keys = self.seen + len(rows), keys[kept]


def scorecards_after(
    before: Model, after: Timeline, samples: Mapping[Label, TestRows]
) -> dict[Label, Scorecard]:
    """Return the model's scorecards, with those of the call that gave it these tasks.

    Each task's rows are put to the model as it was, with the call's earlier tasks added.
    """
    cards = dict(before.metadata.scorecards)
    names = [name for name in after.tasks if name in samples]
    rows = sum(sample.seen for sample in samples.values())
    rows_to_a_test = ENCODED_ROWS if before.encoder else PLAIN_ROWS
    most = SMALL_CALL_TASKS if rows <= SMALL_CALL_ROWS else 1 + rows // rows_to_a_test
    for place, name in list(enumerate(names))[-most:]:
        model, earlier = before, before.tasks.get(name, 0)
        if place:
            timeline = before.learned.with_tasks({n: after.tasks[n] for n in names[:place]})
            model = replace(before, timeline=timeline, solved=None)
        step = max((1 << earlier.bit_length()) // (2 * STEPS_TO_DOUBLE), 1)
        if model.classes and (earlier + samples[name].seen) // step > earlier // step:
            cards[name] = cards.get(name, Scorecard()).plus(_scorecard_of(model, samples[name]))
    return cards


def beats_chance(model: Model) -> bool:
    """Return whether the latest rows tested clearly beat always giving the commonest class."""
    cards = list(model.metadata.scorecards.values())
    commonest = model.class_counts.max(initial=0) / max(model.rows, 1)
    return bool(cards) and cards[-1].right > commonest * cards[-1].rows + 2 * cards[-1].rows ** 0.5


def history(model: Model) -> list[dict[str, Any]]:
    """Return each task's figures for JSON, oldest first, with None for any that is not known.

    Raises for a form that cannot keep tasks apart.
    """
    model.check_can_learn("show a history")
    if not solves_tasks(model.sums):
        raise SumfitError(
            "This model's form cannot keep tasks apart, so it has no history. Use exact or wide "
            "memory, and give each call a task."
        )
    found, weights, earlier = [], model.row_weights, list[Scorecard]()
    moved = moves(model.learned) if len(model.tasks) > 1 else iter([[]])
    for name, rows in model.tasks.items():
        card = model.metadata.scorecards.get(name)
        found.append(
            {
                "task": name,
                "rows": rows,
                "weight": weights[name],
                "tested": card.rows if card else 0,
                "accuracy": card and card.right / card.rows,
                "confidence": card and card.confidence / 1000 / card.rows,
                "unfamiliar": card and card.unfamiliar_share(earlier[-EARLIER_TASKS:]),
                "new_labels": card and card.new / card.rows,
                "moved": [m._asdict() for m in next(moved) if m.label not in model.retired],
            }
        )
        earlier += [card] if card else []
    return found


def _scorecard_of(model: Model, sample: TestRows) -> Scorecard:
    """Predict a sample's rows, and count how that went."""
    answers, known = Predictor.of(model).answer_vectors(sample.x), set(model.classes)
    new = np.array([not label_set(labels) <= known for labels in sample.labels])
    right = answers.are_right(sample.labels)
    return Scorecard.of(right, answers.confidence(), new, answers.familiarity)


class Move(NamedTuple):
    """A class whose mean has moved in one task."""

    label: Label
    distance: float
    """How far its mean has gone, where 1 is as far as the nearest other class was."""
    towards: Label | None
    """The class whose earlier rows it is now more like than its own, if any."""


def moves(timeline: Timeline) -> Iterator[list[Move]]:
    """Yield, for each task, the classes that have moved beyond chance, the farthest first.

    A class is compared with its rows in all the earlier tasks since it last moved.
    """
    # Beside a table, it is the text that is compared.
    labels, tasks = timeline.tally.labels, [parts_of(sums)[-1] for sums in timeline.sums]
    null = _null_model(tasks)
    tail = log(len(labels) * len(tasks) / FALSE_ALARMS) / null.freedoms
    bounds = 1 + 2 * np.sqrt(tail) + 2 * tail
    counts, sums = np.zeros(len(labels)), np.zeros((len(labels), 1))
    for task in tasks:
        places, rows = positions(task.tally.labels, labels), task.tally.counts
        task_sums, found = null.class_sums(task), []
        sums = sums + np.zeros(task_sums.shape[1])
        earlier, now = sums / counts.clip(1)[:, None], task_sums / rows[:, None]
        noise = null.variances[places] * (1 / rows + 1 / counts[places].clip(1))
        squares = np.square(now - earlier[places]).sum(axis=1)
        for n in np.flatnonzero((counts[places] > 0) & (squares > bounds[places] * noise)):
            place, others = places[n], np.setdiff1d(np.flatnonzero(counts), places[n])
            # Less what the noise in each mean adds.
            blur = null.variances[others] / counts[others]
            then, since = _squared_distances(np.array([earlier[place], now[n]]), earlier[others])
            gap = max((then - blur).min(), noise[n]) if len(others) else null.variances[place]
            distance = float((squares[n] - noise[n]) / gap) ** 0.5
            is_nearer = (since - blur).min(initial=np.inf) < squares[n] - noise[n]
            if distance >= LEAST_DISTANCE:
                towards = labels[others[(since - blur).argmin()]] if is_nearer else None
                found.append(Move(labels[place], distance, towards))
        moved = positions([move.label for move in found], labels)
        counts[moved], sums[moved] = 0, 0
        counts[places] += rows
        sums[places] += task_sums
        yield sorted(found, key=lambda move: -move.distance)


def _squared_distances(rows: Array, others: Array) -> Array:
    """Return the squared distance from each row to each of the others."""
    lengths = np.square(rows).sum(axis=1)[:, None] + np.square(others).sum(axis=1)
    return lengths - 2 * inner(rows, others)


class NullModel(NamedTuple):
    """How far a class's mean may differ between two tasks by chance. Its arrays are by class."""

    class_sums: Callable[[Any], Array]
    """Returns a task's sums of some features, with a row for each of its classes."""
    variances: Array
    freedoms: Array


def _null_model(tasks: Sequence[Any]) -> NullModel:
    """Estimate the null model from tasks of any form that can have several."""
    if isinstance(tasks[0], ClassSums):
        return _from_class_scatters(tasks)
    if isinstance(tasks[0], TermSums):
        return _from_terms(tasks)
    whole = tasks[0].weighted_sum(tasks, np.ones(len(tasks)))
    if not isinstance(whole, WideTableSums):
        return _from_shared_scatter(whole)
    mean = whole.tally.total / whole.tally.rows
    variances = whole.diagonal() / whole.tally.rows - np.square(mean)
    return _from_columns(lambda task: task.tally.sums[:, : whole.width], tasks, variances, whole)


def _from_class_scatters(tasks: Sequence[ClassSums]) -> NullModel:
    """Estimate it class by class. A small one is taken to vary at least as the others do."""
    features = min(task.expansion.width for task in tasks)
    spreads = [_spread_within([*parts.values()]) for parts in moments_by_class(tasks).values()]
    traces, rows, freedoms = np.array(spreads).T
    usual = traces.sum() / rows.sum() if traces.any() else np.inf
    steadied = (traces + STEADYING_ROWS * usual) / (rows + STEADYING_ROWS)

    def class_sums(task: ClassSums) -> Array:
        return np.array([record.sums[:features] for record in task.classes.values()])

    return NullModel(class_sums, np.maximum(steadied, usual / 2), freedoms)


def _spread_within(parts: Sequence[Moments]) -> tuple[float, float, float]:
    """Return a class's scatter within its tasks: the trace, its rows, and its directions."""
    trace, factor = sum(p.trace for p in parts), np.vstack([p.factor for p in parts])
    side = factor if len(factor) < factor.shape[1] else factor.T
    lacking = max(trace - float(np.square(factor).sum()), 0)
    squares = float(np.square(inner(side, side)).sum()) + lacking**2 / LEADING
    return trace, sum(p.rows - 1 for p in parts), max(trace**2 / (squares or 1), 1)


def _from_shared_scatter(whole: WideSums) -> NullModel:
    """Estimate it from all classes' scatter in the linear features, which say most of a mean.

    The more classes there are, the fewer of that scatter's directions each one has.
    """
    linear = whole.at_width(min(whole.width, whole.expansion.linear))
    tally, lower, classes = linear.tally, np.tril(linear.gram().lower()), len(whole.tally.labels)
    between = tally.sums / np.sqrt(tally.counts)[:, None]
    if tally.counts.sum() != tally.rows:  # rows have several labels
        between = tally.total[None] / tally.rows**0.5
    scatter = lower + np.tril(lower, -1).T - between.T @ between
    freedom = scatter.trace() ** 2 / (np.square(scatter).sum() or 1) / classes**0.5
    variance = CLASS_SPREAD * (scatter.trace() or np.inf) / max(tally.rows - classes, 1)
    variances, freedoms = np.full(classes, variance), np.full(classes, max(freedom, 1))
    return NullModel(lambda task: task.tally.sums[:, : linear.width], variances, freedoms)


def _from_terms(tasks: Sequence[TermSums]) -> NullModel:
    """Estimate it from a table's terms, which are centred exactly."""
    whole = reduce(TermSums.add, tasks)
    keys = whole.informative_terms()
    whole = whole.with_gaps_filled().in_terms(whole.plan, keys)
    total, rows = whole.tally.total, whole.tally.rows

    def centred(task: TermSums) -> Array:
        tally = task.with_gaps_filled().in_terms(whole.plan, keys).tally
        offsets = tally.sums * rows - np.outer(tally.counts.astype(object), total)
        return offsets.astype(float) / rows

    variances = (whole.squares * rows - total**2).astype(float) / rows**2
    variances[term_of(keys) >= Term.GAP] = INDICATOR_SCALE**2
    return _from_columns(centred, tasks, variances, whole)


def _from_columns(
    class_sums: Callable[[Any], Array], tasks: Sequence[Any], variances: Array, whole: Any
) -> NullModel:
    """Estimate it from the variances of a table's features over the ``whole`` of its rows.

    A feature counts by how well it tells the classes apart within a task, so that a column of
    times or of noise raises no alarm.
    """
    between, rows, classes = np.zeros(len(variances)), 0, len(whole.tally.labels)
    for task in tasks:
        sums, counts = class_sums(task), task.tally.counts
        between += counts @ np.square(sums / counts[:, None] - sums.sum(axis=0) / counts.sum())
        rows += counts.sum()
    shares = (between / rows / variances.clip(1e-9)).clip(0, 1) * (variances > 1e-9)
    scales = np.sqrt(shares / variances.clip(1e-9))
    spread = shares * (1 - shares).clip(LEAST_WITHIN)
    freedom = spread.sum() ** 2 / (np.square(spread).sum() or 1) / TERMS_TO_A_DIRECTION
    return NullModel(
        lambda task: class_sums(task) * scales,
        np.full(classes, CLASS_SPREAD * (spread.sum() or np.inf)),
        np.full(classes, np.clip(freedom, 1, MOST_FREEDOM)),
    )
