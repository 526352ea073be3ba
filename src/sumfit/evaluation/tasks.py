"""Cutting labelled rows into a sequence of tasks."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from sumfit.core.arrays import Array, random_words
from sumfit.errors import SumfitError, listed
from sumfit.learners.settings import whole_number


@dataclass(frozen=True, eq=False)
class Tasks:
    """What each task holds (classes, or one name), and each training and test row's task."""

    members: list[list[Any]]
    train: Array
    test: Array

    @classmethod
    def by_class(
        cls,
        y_train: list[Any],
        y_test: list[Any],
        seed: int,
        count: int | None,
        base: int | None,
        increment: int | None,
    ) -> Self:
        """Classes in a seeded random order: ``base`` first, and the rest in steps."""
        classes = sorted(set(y_train))
        order = [classes[at] for at in np.argsort(random_words(seed, "classes", len(classes)))]
        if count is not None and increment is not None:
            raise SumfitError("Give a number of tasks or an increment, not both.")
        first = 0 if base is None else whole_number("base", base, 1, len(order) - 1)
        members, rest = [order[:first]] if first else [], order[first:]
        if increment is not None:
            step = whole_number("increment", increment, 1, len(rest))
            members += [rest[start : start + step] for start in range(0, len(rest), step)]
        else:
            most = len(members) + len(rest)
            count = min(10, most) if count is None else count
            steps = whole_number("number of tasks", count, len(members) + 1, most) - len(members)
            members += [
                rest[len(rest) * n // steps : len(rest) * (n + 1) // steps] for n in range(steps)
            ]
        return cls._of(members, y_train, y_test, "labels")

    @classmethod
    def by_name(cls, train: list[Any], test: list[Any]) -> Self:
        """Tasks in the order in which they first appear."""
        return cls._of([[name] for name in dict.fromkeys(train)], train, test, "tasks")

    @classmethod
    def _of(cls, members: list[list[Any]], train: list[Any], test: list[Any], noun: str) -> Self:
        task = {key: number for number, keys in enumerate(members) for key in keys}
        if unknown := sorted(set(test) - task.keys(), key=str):
            raise SumfitError(
                f"The test rows have the {noun} {listed(unknown)}, and the training rows do not. "
                "Remove those rows, or add some to learn from."
            )
        if untested := [keys for keys in members if set(keys).isdisjoint(test)]:
            raise SumfitError(
                f"No test row has the {noun} {listed(untested[0])}, which make up a task. "
                "Add test rows for them, or use fewer tasks."
            )
        return cls(members, *(np.array([task[key] for key in keys]) for keys in (train, test)))
