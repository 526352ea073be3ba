"""Which classes have moved from one task to the next, as their sums tell it."""

from collections.abc import Iterator
from math import log
from typing import NamedTuple

import numpy as np

from sumfit.core.arrays import Array, inner
from sumfit.core.tally import Label, positions
from sumfit.core.timeline import Timeline

FALSE_ALARMS = 0.01
"""The chance of naming any class in a stream of Gaussian rows that never changes."""

LEAST_DISTANCE = 0.5
"""Among many rows even a slight move is certain. It is named once it is this far."""


class Move(NamedTuple):
    label: Label
    distance: float
    """How far its mean has gone, where 1 is as far as the nearest other class was."""

    towards: Label | None
    """The class whose earlier rows it is now more like than its own, if any."""


def moves(timeline: Timeline) -> Iterator[list[Move]]:
    """For each task, the classes that have moved beyond chance, the farthest first.

    A class is compared with its rows in all the earlier tasks since it last moved.
    """
    labels, summaries = timeline.tally.labels, timeline.summaries
    yardstick = summaries[0].yardstick(summaries, labels)
    # Laurent and Massart's bound on a chi-square variable, shared among all the comparisons.
    tail = log(len(labels) * len(summaries) / FALSE_ALARMS) / yardstick.freedoms
    bounds = 1 + 2 * np.sqrt(tail) + 2 * tail
    counts, sums = np.zeros(len(labels)), np.zeros((len(labels), 1))
    for summary in summaries:
        places, rows = positions(summary.tally.labels, labels), summary.tally.counts
        own, found = yardstick.sums(summary), []
        sums = sums + np.zeros(own.shape[1])
        earlier, now = sums / counts.clip(1)[:, None], own / rows[:, None]
        noise = yardstick.variances[places] * (1 / rows + 1 / counts[places].clip(1))
        squares = np.square(now - earlier[places]).sum(axis=1)
        for n in np.flatnonzero((counts[places] > 0) & (squares > bounds[places] * noise)):
            place, others = places[n], np.setdiff1d(np.flatnonzero(counts), places[n])
            # Less what the noise in each mean adds.
            blur = yardstick.variances[others] / counts[others]
            then, since = _squared_distances(np.array([earlier[place], now[n]]), earlier[others])
            gap = max((then - blur).min(), noise[n]) if len(others) else yardstick.variances[place]
            distance = float((squares[n] - noise[n]) / gap) ** 0.5
            is_nearer = (since - blur).min(initial=np.inf) < squares[n] - noise[n]
            if distance >= LEAST_DISTANCE:
                towards = labels[others[(since - blur).argmin()]] if is_nearer else None
                found.append(Move(labels[place], distance, towards))
        moved = positions([move.label for move in found], labels)
        counts[moved], sums[moved] = 0, 0
        counts[places] += rows
        sums[places] += own
        yield sorted(found, key=lambda move: -move.distance)


def _squared_distances(rows: Array, others: Array) -> Array:
    lengths = np.square(rows).sum(axis=1)[:, None] + np.square(others).sum(axis=1)
    return lengths - 2 * inner(rows, others)
