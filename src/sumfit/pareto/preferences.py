"""Choosing a Pareto model's preferences, from the tasks' quadratics alone.

Preferences ``a``, of shape (tasks,), are at least 0 and add up to 1. Each gives a fit on the Pareto
front, ``w(a)``, and each task a forgetting ``F_t``: its mean loss less the least that it could be.
With an allowance ``e_t`` for each task, the least worst forgetting is found through its dual::

    min over w of max over t of (F_t(w) - e_t)  =  max over a of g(a)
    g(a) = min over w of sum of a_t (F_t(w) - e_t) + penalties(w)

``g`` is concave. Its gradient is ``F(w(a)) - e``, and its Hessian is ``-2 P P'``. Row ``t`` of
``P`` is half the gradient of ``F_t``, in coordinates where the weighted sum's Hessian is ``2 I``.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from math import comb
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq

from sumfit.errors import SumfitError, non_negative, quoted, whole_number
from sumfit.linalg import Array
from sumfit.model import Outcome
from sumfit.model.tasks import checked_preferences, known_task
from sumfit.pareto.model import ParetoModel
from sumfit.pareto.quadratic import Fit, Problem
from sumfit.sums.base import Label

PRECISION = 1e-10
"""A search ends within this share of the range of the forgetting that it began with."""
MOST_NEWTON_STEPS = 300
LEAST_BARRIER, LEAST_RISE = 1e-3 * PRECISION, 1e-12
"""Under these shares of that range, a barrier or a step's gain is lost in rounding."""
LONGEST_STEP = 0.95
"""One step takes at most this share from any preference, so that all stay positive."""
Point = dict[str, dict[Label, float]]
"""A point of the front: its ``preferences``, ``losses`` and ``forgetting``, each by task."""


def set_preferences(
    model: ParetoModel, preferences: Mapping[Label, Any] | None
) -> Outcome[ParetoModel]:
    """Weigh the tasks anew. Those left out get zero, and None goes back to shares of the rows."""
    chosen = None if preferences is None else checked_preferences(preferences, model.tasks)
    return Outcome(replace(model, chosen=chosen))


def current(model: ParetoModel) -> Point:
    """Return the point of the front that the model's own preferences give."""
    return _point(model, np.array([*model.preferences().values()]), model.fit)


def front(model: ParetoModel, points: int, tasks: Sequence[Label] | None) -> list[Point]:
    """Return the points on an even grid of preferences over some tasks. The others get none."""
    varied = _positions(model, model.tasks if tasks is None else tasks)
    if len(varied) < 2:
        raise SumfitError("A front needs two or more named tasks. Learn or name another.")
    grid = _simplex_grid(len(varied), whole_number("number of points", points, 2, 10_000))
    for_all = (np.bincount(varied, shares, len(model.tasks)) for shares in grid)
    return [_point(model, shares, model.problem.solve(shares)) for shares in for_all]


def minimax(model: ParetoModel) -> dict[Label, float]:
    """Return the preferences whose fit has the least worst forgetting."""
    return _by_task(model, _maximise_dual(model.problem))


def best_under_caps(
    model: ParetoModel, task: Label, caps: Mapping[Label, Any]
) -> dict[Label, float]:
    """Return the preferences best for a task within caps on the others. Raise if none are."""
    if not isinstance(caps, Mapping):
        raise SumfitError("Give the caps as a dict from tasks to the most that each may forget.")
    places = _positions(model, [task, *caps])
    limits = np.array([non_negative(f"cap for {quoted(name)}", cap) for name, cap in caps.items()])
    shares = _favour_first_task(model.problem.only(places), limits)
    if shares is None:
        capped = model.problem.only(places[1:])
        nearest = capped.forgetting(capped.solve(_maximise_dual(capped, limits)))
        pairs = zip(caps, nearest, strict=True)
        found = ", ".join(f"{quoted(name)} {value:.4g}" for name, value in pairs)
        raise SumfitError(
            f"No preferences meet all those caps. The nearest forgetting is {found}. Raise the "
            "caps to at least that."
        )
    return _by_task(model, np.bincount(places, shares, len(model.tasks)))


def _positions(model: ParetoModel, names: Iterable[Label]) -> list[int]:
    """Return where each task stands among the model's. Raise if one is unknown or named twice."""
    places = [list(model.tasks).index(known_task(name, model.tasks)) for name in names]
    if len(set(places)) < len(places):
        raise SumfitError("A task is named twice. Name each once, and do not cap the favoured one.")
    return places


def _by_task(model: ParetoModel, values: Array) -> dict[Label, float]:
    """Return an array that has a number for each task as a dict by the tasks' names."""
    return dict(zip(model.tasks, values.tolist(), strict=True))


def _point(model: ParetoModel, preferences: Array, fit: Fit) -> Point:
    """Return some preferences with each task's loss and forgetting at the fit that they give."""
    return {
        "preferences": _by_task(model, preferences),
        "losses": _by_task(model, model.problem.losses_at(fit)),
        "forgetting": _by_task(model, model.problem.forgetting(fit)),
    }


def _simplex_grid(tasks: int, points: int) -> Iterator[Array]:
    """Yield the finest even grid of preferences with at most this many points, or its corners."""
    steps = 1
    while comb(steps + tasks, tasks - 1) <= points:
        steps += 1
    for bars in combinations(range(steps + tasks - 1), tasks - 1):
        yield (np.diff([-1, *bars, steps + tasks - 1]) - 1) / steps


class _Dual(NamedTuple):
    """The function ``g`` at some preferences, with its gradient and minus its Hessian."""

    value: float
    gradient: Array
    curvature: Array


def _dual_at(problem: Problem, shares: Array, allowances: Array | float) -> _Dual:
    """Return ``g`` and its derivatives at these preferences."""
    gradient, penalty, pulls = problem.least_forgetting - allowances, 0.0, []
    for part in problem.subproblems():
        pooled = part.objective(shares).minimal()
        inverse = pooled.right_inverse()
        fit = pooled.fit_of(inverse @ pooled.targets)
        gradient += [q.excess(fit) for q in part.losses]
        penalty += sum(q.excess(fit) for q in part.penalties)
        moved = (q.moved(pooled.origin) for q in part.losses)
        pulls.append([(inverse.T @ (q.design.T @ q.residuals(fit))).ravel() for q in moved])
    all_pulls = np.hstack(pulls)
    return _Dual(float(shares @ gradient + penalty), gradient, 2 * all_pulls @ all_pulls.T)


def _maximise_dual(problem: Problem, allowances: Array | float = 0.0) -> Array:
    """Return the preferences whose fit has the least worst forgetting beyond the allowances.

    Newton's method on ``g`` plus a shrinking log barrier finds them, at any scale.
    """
    count = len(problem.losses)
    shares = np.full(count, 1 / count)
    dual = _dual_at(problem, shares, allowances)
    scale = barrier = float(np.ptp(dual.gradient))
    for _ in range(MOST_NEWTON_STEPS):
        above_mean = dual.gradient - shares @ dual.gradient
        if above_mean.max() <= PRECISION * scale or barrier < LEAST_BARRIER * scale:
            break
        # In relative steps, and with the constraint that the shares keep their sum.
        gradient = shares * above_mean + barrier
        system = dual.curvature * np.outer(shares, shares) + barrier * np.eye(count)
        free, tied = np.linalg.solve(system, np.column_stack([gradient, shares])).T
        step = free - tied * (shares @ free) / (shares @ tied)
        rise, length = step @ system @ step, min(1, LONGEST_STEP / max(-step.min(), 1e-300))
        while True:
            trial = shares * (1 + length * step)
            found = _dual_at(problem, trial / trial.sum(), allowances)
            gain = found.value - dual.value + barrier * np.log1p(length * step).sum()
            if gain > 0 or length * rise < LEAST_RISE * max(scale, abs(dual.value)):
                break
            length /= 2
        shares, dual = trial / trial.sum(), found
        if rise < barrier:
            barrier /= 10
    return shares


def _favour_first_task(problem: Problem, caps: Array) -> Array | None:
    """Return the preferences best for the first task within the others' caps, or None if none are.

    Allowing the first task more forgetting lowers the worst overshoot, and the answer is where
    that reaches zero.
    """
    count = len(problem.losses)
    alone = np.eye(count)[0]
    start = problem.forgetting(problem.solve(alone))
    if (start[1:] <= caps).all():
        return alone
    slack = 10 * PRECISION * (start[1:] - caps).max()
    within_caps: list[tuple[float, Array]] = []

    def try_preferences(preferences: Array, allowance: float) -> float:
        """Note the preferences if they meet the caps, and return their worst overshoot."""
        found = problem.forgetting(problem.solve(preferences))
        if (found[1:] <= caps + slack).all():
            within_caps.append((found[0], preferences))
        return max(found[0] - allowance, (found[1:] - caps).max())

    def least_overshoot(allowance: float) -> float:
        """Return the least worst overshoot if the first task may forget this much."""
        return try_preferences(_maximise_dual(problem, np.append(allowance, caps)), allowance)

    try_preferences(np.append(0, _maximise_dual(problem.only(range(1, count)), caps)), np.inf)
    if not within_caps:
        return None
    low, high = start[0], within_caps[0][0]
    if least_overshoot(low) > 0 > least_overshoot(high):
        brentq(least_overshoot, low, high, xtol=PRECISION * (high - low), disp=False)
    return min(within_caps, key=lambda found: found[0])[1]
