"""Choosing among Pareto-optimal fits, from the tasks' quadratics alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import comb
from typing import Self

import numpy as np
from scipy.optimize import brentq

from sumfit.core.arrays import Array
from sumfit.pareto.quadratic import Fit, Quadratic

PRECISION = 1e-10


@dataclass(frozen=True, eq=False)
class Problem:
    """Each task's mean loss as a minimal quadratic, a floor under each, and any penalties."""

    losses: Sequence[Quadratic]
    floors: Array
    penalties: Sequence[Quadratic]

    def only(self, tasks: Sequence[int]) -> Self:
        return type(self)([self.losses[t] for t in tasks], self.floors[list(tasks)], self.penalties)

    def pooled(self, preferences: Array) -> Quadratic:
        weighted = [q.scaled(a) for q, a in zip(self.losses, preferences, strict=True) if a > 0]
        return Quadratic.sum([*weighted, *self.penalties])

    def solve(self, preferences: Array) -> Fit:
        """Minimise the weighted loss. Ties go to the tasks with no weight, as Pareto demands."""
        ignored = [q for q, a in zip(self.losses, preferences, strict=True) if a == 0]
        return self.pooled(preferences).minimiser(Quadratic.sum(ignored) if ignored else None)

    def values(self, fit: Fit) -> Array:
        return np.array([q.excess(fit) + q.rest for q in self.losses])

    def forgetting(self, fit: Fit) -> Array:
        gaps = np.array([q.rest for q in self.losses]) - self.floors
        return np.array([q.excess(fit) for q in self.losses]) + np.maximum(gaps, 0)

    def minimax(self, allowances: Array | float = 0.0) -> Array:
        """The preferences whose fit has the least worst forgetting beyond each task's allowance.

        By duality they maximise the least weighted sum, a concave function on the simplex whose
        gradient is the forgetting. Newton's method on a log barrier finds them, at any scale.
        """
        count = len(self.losses)
        shares = np.full(count, 1 / count)
        value, over, curvature = self._dual(shares, allowances)
        scale = barrier = float(np.ptp(over))
        for _ in range(300):
            if (
                over.max() - shares @ over <= PRECISION * scale
                or barrier < 1e-3 * PRECISION * scale
            ):
                break
            # In relative steps, and with the constraint that the shares keep their sum.
            gradient = shares * (over - shares @ over) + barrier
            system = curvature * np.outer(shares, shares) + barrier * np.eye(count)
            free, tied = np.linalg.solve(system, np.column_stack([gradient, shares])).T
            step = free - tied * (shares @ free) / (shares @ tied)
            rise, length = step @ system @ step, min(1, 0.95 / max(-step.min(), 1e-300))
            while True:
                trial = shares * (1 + length * step)
                state = self._dual(trial / trial.sum(), allowances)
                gain = state[0] - value + barrier * np.log1p(length * step).sum()
                if gain > 0 or length * rise < 1e-12 * max(scale, abs(value)):
                    break
                length /= 2
            shares, (value, over, curvature) = trial / trial.sum(), state
            if rise < barrier:
                barrier /= 10
        return shares

    def best_within(self, caps: Array) -> Array | None:
        """Preferences best for the first task while each other's forgetting is within its cap.

        Allowing the first task more forgetting lowers the worst overshoot, and the answer is where
        that reaches zero. None if the caps cannot all be met.
        """
        count = len(self.losses)
        alone = np.eye(count)[0]
        start = self.forgetting(self.solve(alone))
        if (start[1:] <= caps).all():
            return alone
        slack = 10 * PRECISION * (start[1:] - caps).max()
        met: list[tuple[float, Array]] = []

        def overshoot(preferences: Array, allowance: float) -> float:
            found = self.forgetting(self.solve(preferences))
            if (found[1:] <= caps + slack).all():
                met.append((found[0], preferences))
            return max(found[0] - allowance, (found[1:] - caps).max())

        def worst(allowance: float) -> float:
            return overshoot(self.minimax(np.append(allowance, caps)), allowance)

        overshoot(np.append(0, self.only(range(1, count)).minimax(caps)), np.inf)
        if not met:
            return None
        low, high = start[0], met[0][0]
        if worst(low) > 0 > worst(high):
            brentq(worst, low, high, xtol=PRECISION * (high - low), disp=False)
        return min(met, key=lambda found: found[0])[1]

    def _dual(self, shares: Array, allowances: Array | float) -> tuple[float, Array, Array]:
        """The least weighted sum, its gradient, and minus its Hessian."""
        pooled = self.pooled(shares).minimal()
        inverse = pooled.right_inverse()
        fit = pooled.fit_of(inverse @ pooled.targets)
        over = self.forgetting(fit) - allowances
        moved = (q.moved(pooled.origin) for q in self.losses)
        pulls = np.array([(inverse.T @ (q.design.T @ q.residuals(fit))).ravel() for q in moved])
        value = shares @ over + sum(penalty.excess(fit) for penalty in self.penalties)
        return float(value), over, 2 * pulls @ pulls.T


def lattice(tasks: int, points: int) -> Iterator[Array]:
    """The finest even grid on the simplex with at most this many points, and its corners."""
    steps = 1
    while tasks > 1 and comb(steps + tasks, tasks - 1) <= points:
        steps += 1
    for bars in combinations(range(steps + tasks - 1), tasks - 1):
        yield (np.diff([-1, *bars, steps + tasks - 1]) - 1) / steps
