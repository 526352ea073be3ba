"""What a solved Pareto model tells: its answers, its reports, and its front of trade-offs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, combinations
from math import comb
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.optimize import brentq

from sumfit.data import Examples, Reading
from sumfit.encoders.encoder import Encoder
from sumfit.encoders.kinds import Kind
from sumfit.errors import SumfitError, non_negative, quoted, whole_number
from sumfit.linalg import Array, softmax
from sumfit.model.tasks import known_task
from sumfit.pareto import Fit, Problem
from sumfit.pareto.batches import TaskRows, by_task, check_weights, targets_of
from sumfit.pareto.model import ParetoModel
from sumfit.sums.base import Label

PREDICT_ROWS = 4096


@dataclass(frozen=True, eq=False)
class ParetoPredictor:
    """A model's fit without its tasks, so that it is small enough to cache."""

    model: ParetoModel
    fit: Fit
    usual_values: Array

    @classmethod
    def of(cls, model: ParetoModel) -> Self:
        return cls(replace(model, tasks={}, keys=()), model.fit, model.usual_values())

    @property
    def classes(self) -> tuple[Label, ...]:
        """The labels, of which a regression has none."""
        return self.model.space.classes

    @property
    def encoder(self) -> Encoder | None:
        return self.model.encoder

    @property
    def device(self) -> str | None:
        return self.model.device

    @property
    def reads(self) -> Kind | None:
        return self.model.reads

    @property
    def reading(self) -> Reading:
        return self.model.reading

    def scores(self, examples: Examples) -> Array:
        """Return the fit's scores, of shape (rows, outputs)."""
        pieces = examples.pieces(PREDICT_ROWS)
        parts = [self.fit(self.model.features(piece, self.usual_values)) for piece in pieces]
        return np.concatenate([np.zeros((0, self.model.space.outputs)), *parts])

    def logits(self, examples: Examples) -> Array:
        """Return a logit for each row and class. Raise for a regression."""
        if not self.classes:
            raise SumfitError("A regression has no classes. Use predict.")
        return _for_each_class(self.scores(examples))

    def records(self, examples: Examples, top: int = 1) -> list[dict[str, Any]]:
        """Return, for JSON, each input's ``value``, or its ``label`` and the ``top`` ones."""
        if not self.classes:
            rows = self.scores(examples).tolist()
            return [{"value": row[0] if len(row) == 1 else row} for row in rows]
        records = []
        for chances in softmax(self.logits(examples)):
            order = np.argsort(-chances, kind="stable")[:top]
            best = [{"label": self.classes[n], "confidence": float(chances[n])} for n in order]
            records.append(best[0] | {"top": best})
        return records


def _for_each_class(columns: Array) -> Array:
    """Return scores with a column for each class. Two classes share one score, the second's."""
    return np.hstack([np.zeros_like(columns), columns]) if columns.shape[1] == 1 else columns


def outline(model: ParetoModel) -> dict[str, Any]:
    """Return, for JSON, the rows, and each task's rows and preference. That takes no solve."""
    rows = {name: task.rows for name, task in model.tasks.items()}
    return {"rows": model.rows, "tasks": rows, "preferences": model.preferences() if rows else {}}


def task_facts(model: ParetoModel) -> dict[str, Any]:
    """Return the outline with each task's loss and forgetting, and whether those are bounds."""
    point = current(model) if model.tasks else {}
    return outline(model) | point | {"bounds": not model.settings.exact}


def info(model: ParetoModel) -> dict[str, Any]:
    """Return, for JSON, each task's ``rows`` and figures, the columns, the fit and the settings."""
    facts = task_facts(model) | {"columns": model.columns, "classes": model.space.classes}
    facts["rows"] = facts.pop("tasks")
    if model.tasks:
        facts |= {"coef": model.fit.slopes.T.tolist(), "intercept": model.fit.intercept.tolist()}
        facts["penalised"] = any(terms for _, terms in model.problem.penalties)
    return facts | model.settings.record()


def evaluate(model: ParetoModel, batches: Sequence[Examples], suspects: int = 0) -> dict[str, Any]:
    """Return how well the model fits rows with known answers, all together."""
    if suspects:
        raise SumfitError("A Pareto model cannot list suspects. Leave them out.")
    found = evaluate_tasks(model, chain(*map(by_task, batches)))
    return {name: figure for name, figure in found.items() if name != "tasks"}


def evaluate_tasks(model: ParetoModel, batches: Iterable[TaskRows]) -> dict[str, Any]:
    """Return how well the model fits rows with known answers: all together, and by task."""
    parts: dict[Label | None, list[tuple[Array, Array, Array]]] = {}
    predictor = ParetoPredictor.of(model)
    for task, examples, weights in batches:
        check_weights(weights, examples)
        truths = targets_of(model.space, examples)
        parts.setdefault(task, []).append((truths, predictor.scores(examples), weights))
    figures = {task: _measure(model, scored) for task, scored in parts.items()}
    return _measure(model, chain(*parts.values())) | {"tasks": figures}


def _measure(model: ParetoModel, parts: Iterable[tuple[Array, Array, Array]]) -> dict[str, Any]:
    """Return the weighted accuracy or errors over batches of targets, scores and weights."""
    truths, scores, weights = map(np.concatenate, zip(*parts, strict=True))
    mean = partial(np.average, axis=0, weights=weights)
    if model.settings.classifies:
        if truths.shape[1] == 1:  # two classes share one score
            truths, scores = np.hstack([1 - truths, truths]), _for_each_class(scores)
        accuracy = float(mean(truths.argmax(axis=1) == scores.argmax(axis=1)))
        return {"rows": len(weights), "accuracy": accuracy, "baseline": float(mean(truths).max())}
    error, spread = mean(np.square(truths - scores)), mean(np.square(truths - mean(truths)))
    return {
        "rows": len(weights),
        "r2": float(np.mean(1 - error / spread)) if spread.all() else None,
        "rmse": float(error.mean() ** 0.5),
        "mae": float(mean(abs(truths - scores)).mean()),
    }


# The front, and the search for preferences on it

PRECISION = 1e-10
"""The search ends within this share of the range of the forgetting that it began with."""
MOST_NEWTON_STEPS = 300
LEAST_BARRIER, LEAST_RISE = 1e-3 * PRECISION, 1e-12
"""Under these shares of that range, a barrier or a step's gain is lost in rounding."""
LONGEST_STEP = 0.95
"""One step takes at most this share from any preference, so that all stay positive."""
Point = dict[str, dict[Label, float]]
"""A point of the front: its ``preferences``, ``losses`` and ``forgetting``, each by task."""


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
    """The function ``g`` at some preferences, with its gradient and minus its Hessian.

    Preferences ``a``, of shape (tasks,), are at least 0 and add up to 1. Each gives a fit on the
    Pareto front, ``w(a)``, and each task a forgetting ``F_t``: its mean loss less the least that it
    could be. With an allowance ``e_t`` for each task, the least worst forgetting is found through
    its dual::

        min over w of max over t of (F_t(w) - e_t)  =  max over a of g(a)
        g(a) = min over w of sum of a_t (F_t(w) - e_t) + penalties(w)

    ``g`` is concave. Its gradient is ``F(w(a)) - e``, and its Hessian is ``-2 P P'``. Row ``t`` of
    ``P`` is half the gradient of ``F_t``, in coordinates where the weighted sum's Hessian is
    ``2 I``.
    """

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
