"""Operations that weigh a Pareto model's tasks, and what each task loses by a choice."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sumfit.core.arrays import Array
from sumfit.core.tally import Label
from sumfit.errors import SumfitError, non_negative, quoted, whole_number
from sumfit.model.shell import Outcome, still_in_encoder
from sumfit.model.task_names import checked_preferences, known_task
from sumfit.pareto.model import ParetoModel
from sumfit.pareto.quadratic import Fit
from sumfit.pareto.tasks import without_unused_indicators
from sumfit.pareto.tradeoffs import lattice

Point = dict[str, dict[Label, float]]
"""``preferences``, ``losses`` and ``forgetting``, each by task."""


def set_preferences(
    model: ParetoModel, preferences: Mapping[Label, Any] | None
) -> Outcome[ParetoModel]:
    """Tasks left out get none. None goes back to shares of the rows."""
    if preferences is None:
        return Outcome(replace(model, chosen=None))
    return Outcome(replace(model, chosen=checked_preferences(preferences, model.tasks)))


def remove_task(model: ParetoModel, name: Label) -> Outcome[ParetoModel]:
    name = known_task(name, model.tasks)
    chosen = {key: value for key, value in (model.chosen or {}).items() if key != name}
    tasks = {key: task for key, task in model.tasks.items() if key != name}
    left = without_unused_indicators(replace(model, tasks=tasks, chosen=chosen or None))
    return Outcome(left, notes=[still_in_encoder(model, is_sure=False)] if model.adaptation else [])


def current(model: ParetoModel) -> Point:
    return _point(model, np.array([*model.preferences().values()]), model.fit)


def front(model: ParetoModel, points: int, tasks: Sequence[Label] | None) -> list[Point]:
    """Points on an even grid of preferences over some tasks. The others get none."""
    varied = _numbers(model, model.tasks if tasks is None else tasks)
    if len(varied) < 2:
        raise SumfitError("A front needs two or more named tasks. Learn or name another.")
    grid = lattice(len(varied), whole_number("number of points", points, 2, 10_000))
    spread = (_spread(model, varied, shares) for shares in grid)
    return [_point(model, shares, model.problem.solve(shares)) for shares in spread]


def minimax(model: ParetoModel) -> dict[Label, float]:
    return _by_task(model, model.problem.minimax())


def best_under_caps(
    model: ParetoModel, task: Label, caps: Mapping[Label, Any]
) -> dict[Label, float]:
    if not isinstance(caps, Mapping):
        raise SumfitError("Give the caps as a dict from tasks to the most that each may forget.")
    numbers = _numbers(model, [task, *caps])
    limits = np.array([non_negative(f"cap for {quoted(name)}", cap) for name, cap in caps.items()])
    problem = model.problem.only(numbers)
    shares = problem.best_within(limits)
    if shares is None:
        capped = problem.only(range(1, len(numbers)))
        nearest = capped.forgetting(capped.solve(capped.minimax(limits)))
        found = ", ".join(
            f"{quoted(name)} {value:.4g}" for name, value in zip(caps, nearest, strict=True)
        )
        raise SumfitError(
            f"No preferences meet all those caps. The nearest forgetting is {found}. Raise the "
            "caps to at least that."
        )
    return _by_task(model, _spread(model, numbers, shares))


def _numbers(model: ParetoModel, tasks: Any) -> list[int]:
    numbers = [list(model.tasks).index(known_task(name, model.tasks)) for name in tasks]
    if len(set(numbers)) < len(numbers):
        raise SumfitError("A task is named twice. Name each once, and do not cap the favoured one.")
    return numbers


def _spread(model: ParetoModel, numbers: list[int], shares: Array) -> Array:
    return np.bincount(numbers, shares, len(model.tasks))


def _by_task(model: ParetoModel, values: Array) -> dict[Label, float]:
    return dict(zip(model.tasks, values.tolist(), strict=True))


def _point(model: ParetoModel, preferences: Array, fit: Fit) -> Point:
    problem = model.problem
    return {
        "preferences": _by_task(model, preferences),
        "losses": _by_task(model, problem.values(fit)),
        "forgetting": _by_task(model, problem.forgetting(fit)),
    }
