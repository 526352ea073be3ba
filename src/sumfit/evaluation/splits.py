"""A study's training and test rows: embedded, and cut into a sequence of tasks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np

from sumfit.data.examples import Embedder, Examples
from sumfit.data.labels import is_several, labelled
from sumfit.encoders.encoder import BackboneSpec, Encoder
from sumfit.errors import SumfitError, listed, whole_number
from sumfit.linalg import Array, dense, random_words

DEFAULT_TASKS = 10


class Splits:
    """The training rows and the test rows, each as one batch, and the ``embeddings`` of both.

    They are embedded at once, unless the encoder is to ``adapt``. Then it sees the training rows of
    each run's first task and no others, and all the rows are embedded again for that run.
    """

    def __init__(
        self,
        splits: Iterable[Iterable[Examples]],
        backbone: BackboneSpec | None,
        device: str | None,
        adapt: bool,
    ) -> None:
        self._backbone, self._device, self._adapts = backbone, device, adapt
        self._adapted_on = np.zeros(0, int)
        self.embeddings: list[Array] = []
        self.adaptations: list[dict[str, Any]] = []
        if adapt:
            self.train, self.test = joined_splits(splits, _check_adaptable)
            return
        self.train, self.test = joined_splits(splits, Embedder(backbone, device))
        for x in (self.train.inputs, self.test.inputs):
            self.embeddings.append(dense(x, np.result_type(x.dtype, np.float32)))

    def begin_run(self, first_task: Array) -> None:
        """If the encoder adapts, train it on the rows at these positions and embed all again."""
        if not self._adapts or np.array_equal(first_task, self._adapted_on):
            return
        from sumfit.adapting import adapt_encoder, embed_with_progress

        with TemporaryDirectory() as folder:
            how: dict[str, Any] = {"backbone": self._backbone, "device": self._device}
            first = self.train.take(first_task)
            try:
                report, _ = adapt_encoder([first], Path(folder), stops_early=False, **how)
            except SumfitError as error:
                raise SumfitError(
                    f"Cannot adapt on the first task, whose classes base= (--base) sets. {error}"
                ) from None
            self.adaptations.append(report)
            encoder = Encoder.of(folder, first.kind, self._device)
            both = self.train, self.test
            self.embeddings = [embed_with_progress(encoder, rows, self._device) for rows in both]
        self._adapted_on = first_task


def joined_splits(
    splits: Iterable[Iterable[Examples]], prepare: Callable[[Examples], Examples]
) -> Iterator[Examples]:
    """Yield each split as one batch after ``prepare``, with labels of the first label's type."""
    first_label: list[Any] = []
    for batches in splits:
        parts = []
        for batch in filter(len, batches):
            parts.append(prepare(labelled(batch, first_label)))
            first_label = first_label or (parts[-1].labels or [])[:1]
        if not parts:
            raise SumfitError("The training or test data has no rows. Give some.")
        yield Examples.joined(parts)


def _check_adaptable(batch: Examples) -> Examples:
    """Return the batch, or raise unless it is texts or images with no other columns."""
    from sumfit.adapting import check_adaptable

    batch.check_no_cells()
    return check_adaptable(batch)


@dataclass(frozen=True, eq=False)
class TaskOrder:
    """The classes or the one name of each task in turn, and the number of each row's task."""

    members: list[list[Any]]
    train: Array
    test: Array

    @classmethod
    def of(cls, members: list[list[Any]], train: list[Any], test: list[Any], noun: str) -> Self:
        """Assign rows to tasks by their labels or names. Raise unless the splits match."""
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
        return cls(members, np.array([task[k] for k in train]), np.array([task[k] for k in test]))


def task_orders(
    splits: Splits,
    seeds: int,
    class_order: Any,
    count: int | None,
    base: int | None,
    increment: int | None,
) -> list[TaskOrder]:
    """Return each seed's tasks: groups of classes, or those that the rows name, as they come."""
    seeds = whole_number("number of seeds", seeds, 1, 1000)
    train, test = splits.train, splits.test
    if train.tasks is None and test.tasks is None:
        y_train, y_test = train.labels or [], test.labels or []
        orders = (_ordered(sorted(set(y_train)), class_order, seed) for seed in range(seeds))
        groups = (_cut_into_tasks(classes, count, base, increment) for classes in orders)
        return [TaskOrder.of(members, y_train, y_test, "labels") for members in groups]
    if any(given is not None for given in (class_order, count, base, increment)):
        raise SumfitError(
            "The rows name their tasks, so leave out the count, base, increment and class order."
        )
    if any(len(rows.tasks or []) != len(rows) for rows in (train, test)):
        raise SumfitError("Give a task for every training row and every test row.")
    names = [[name] for name in dict.fromkeys(train.tasks or [])]
    return [TaskOrder.of(names, train.tasks or [], test.tasks or [], "tasks")] * seeds


def _ordered(classes: list[Any], given: Any, seed: int) -> list[Any]:
    """Return the classes in the order ``given`` by names, numbers or a seed, or else at random."""
    if given is None:
        return [classes[at] for at in np.argsort(random_words(seed, "classes", len(classes)))]
    if all(str(label).isdecimal() for label in classes):  # a file's "10" comes after its "9"
        classes = sorted(classes, key=int)
    if not is_several(given) and not isinstance(given, range):
        legacy = np.random.RandomState(whole_number("seed of the class order", given, 0, 2**32 - 1))
        return [classes[at] for at in legacy.permutation(len(classes))]
    names = list(map(str, given))
    known = {str(label): label for label in classes}
    if sorted(names) == sorted(map(str, range(len(classes)))) and set(names) != set(known):
        return [classes[int(name)] for name in names]
    if sorted(names) != sorted(known):
        wrong = Counter(names) - Counter(list(known))
        raise SumfitError(
            f"The class order must list each class once. Missing: "
            f"{listed(sorted(known.keys() - set(names))) or 'none'}. Unknown or repeated: "
            f"{listed(wrong) or 'none'}."
        )
    return [known[name] for name in names]


def _cut_into_tasks(
    classes: list[Any], count: int | None, base: int | None, increment: int | None
) -> list[list[Any]]:
    """Return ``base`` classes as the first task, then ``increment`` a task or ``count`` in all."""
    if count is not None and increment is not None:
        raise SumfitError("Give a number of tasks or an increment, not both.")
    base = 0 if base is None else whole_number("base", base, 1, len(classes) - 1)
    first = [classes[:base]] if base else []
    rest = classes[base:]
    if increment is not None:
        step = whole_number("increment", increment, 1, len(rest))
        return first + [rest[start : start + step] for start in range(0, len(rest), step)]
    most = len(first) + len(rest)
    count = min(DEFAULT_TASKS, most) if count is None else count
    later = whole_number("number of tasks", count, len(first) + 1, most) - len(first)
    edges = [len(rest) * task // later for task in range(later + 1)]
    return first + [rest[start:end] for start, end in pairwise(edges)]
