"""Studies of models. All share a study's rows, which are embedded once and cut into tasks here."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from sumfit.data import Embedder, Examples
from sumfit.data.labels import is_several, label_array, labelled
from sumfit.encoders.encoder import Encoder
from sumfit.errors import SumfitError, listed, quoted, whole_number
from sumfit.linalg import Array, dense, random_words
from sumfit.model.tasks import in_order
from sumfit.pareto.basis import Basis
from sumfit.pareto.model import check_size
from sumfit.sums.base import Targets, positions

DEFAULT_TASKS, MOST_SEEDS = 10, 1000
LEFT_OUT = -1
"""The task of a training row that is not learned."""


class Splits:
    """The training rows and the test rows, each as one batch, and the ``embeddings`` of both.

    They are embedded at once, unless the encoder is to ``adapt``. Then it sees the training rows of
    each run's first task and no others, and all the rows are embedded again for that run. A
    ``basis`` is likewise fitted on the first task, and then applied to all the embeddings.
    """

    def __init__(
        self,
        splits: Iterable[Iterable[Examples]],
        embedder: Embedder,
        adapt: bool = False,
        basis: Any = None,
    ) -> None:
        self._backbone, self._device = embedder.backbone, embedder.device
        self._adapts, self._basis, self._adapted_on = adapt, basis, np.zeros(0, int)
        self.basis_name = Basis.name_of(basis)
        self.adaptations: list[dict[str, Any]] = []
        self.train, self.test = joined_splits(splits, _check_adaptable if adapt else embedder)
        self.encoder, self._embeddings = self.train.encoder, list[Array]()
        for x in () if adapt else (self.train.inputs, self.test.inputs):
            self._embeddings.append(dense(x, np.result_type(x.dtype, np.float32)))

    @property
    def answers(self) -> list[Array]:
        """The labels of each split or, in a regression, its targets as columns."""
        if self.train.labels is None:
            return [_targets_of(self.train), _targets_of(self.test)]
        return [label_array(rows.labels or []) for rows in (self.train, self.test)]

    def features(self, first_task: Array) -> list[Array]:
        """Return each split's features, for a run that starts with the rows at these positions."""
        if self._adapts and not np.array_equal(first_task, self._adapted_on):
            self._adapt(first_task)
        if self._basis is None:
            return self._embeddings
        basis = Basis.of(self._basis, self._embeddings[0][first_task].astype(float), None)
        return [basis(x.astype(float)) for x in self._embeddings]

    def _adapt(self, first_task: Array) -> None:
        """Train the encoder on the rows at these positions, and embed all the rows again."""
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
            self.encoder = encoder = Encoder.of(folder, first.kind, self._device)
            both = self.train, self.test
            self._embeddings = [embed_with_progress(encoder, rows, self._device) for rows in both]
        self._adapted_on = first_task


def joined_splits(
    splits: Iterable[Iterable[Examples]], prepare: Callable[[Examples], Examples]
) -> Iterator[Examples]:
    """Yield each split as one batch after ``prepare``, with labels of the first label's type."""
    first_label: list[Any] = []
    for batches in splits:
        parts = []
        for batch in filter(len, batches):
            is_regression = batch.labels is None and batch.values is not None
            parts.append(prepare(batch if is_regression else labelled(batch, first_label)))
            first_label = first_label or (parts[-1].labels or [])[:1]
        if not parts:
            raise SumfitError("The training or test data has no rows. Give some.")
        yield Examples.joined(parts)


def _targets_of(rows: Examples) -> Array:
    """Return a regression's targets as columns. Raise unless each row has its finite numbers."""
    if np.shape(rows.values)[:1] != (len(rows),):
        raise SumfitError(f"There are {len(rows):,} inputs. Give as many rows of targets.")
    targets = np.reshape(rows.values, (len(rows), -1)).astype(float)
    check_size(targets, rows, "target")
    return targets


def _check_adaptable(batch: Examples) -> Examples:
    """Return the batch, or raise unless it is texts or images with no other columns."""
    from sumfit.adapting import check_adaptable

    batch.check_no_cells()
    return check_adaptable(batch)


class TaskOrder(NamedTuple):
    """The classes or the one name of each task in turn, and the number of each row's task."""

    members: list[list[Any]]
    train: Array
    test: Array | None
    """None if all the test rows are used after every task."""


@dataclass(frozen=True)
class Scenario:
    """How rows are cut into tasks. The fields are the arguments of ``sumfit.stream``."""

    tasks: int | None = None
    base: int | None = None
    increment: int | None = None
    class_order: Any = None
    blur: float = 0.0
    imbalance: float = 1.0
    shared_test: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.blur, Real) and 0 <= self.blur < 1):
            raise SumfitError(f"The blur is {quoted(self.blur)}. Give a share from 0, under 1.")
        if not (isinstance(self.imbalance, Real) and 1 <= self.imbalance < np.inf):
            raise SumfitError(f"The imbalance is {quoted(self.imbalance)}. Give 1 or more.")

    def order(self, train: Examples, test: Examples, seed: int) -> TaskOrder:
        """Return one seed's tasks: groups of classes, or those that the rows name."""
        if train.tasks is None and test.tasks is None:
            members, of_train, of_test = self._by_class(train, test, seed)
        else:
            members, of_train, of_test = self._by_name(train, test)
        random = np.random.default_rng(seed)
        is_moved = random.random(len(of_train)) < (self.blur if len(members) > 1 else 0)
        steps = random.integers(1, max(len(members), 2), len(of_train))
        of_train = (of_train + is_moved * steps) % len(members)
        if self.imbalance > 1:
            of_train[_beyond_long_tail(train, self.imbalance, random)] = LEFT_OUT
        if empty := set(range(len(members))) - set(of_train.tolist()):
            raise SumfitError(f"Task {min(empty) + 1} is left with no rows. Use fewer tasks.")
        return TaskOrder(members, of_train, of_test)

    def _by_class(self, train: Examples, test: Examples, seed: int) -> TaskOrder:
        if train.labels is None or test.labels is None:
            raise SumfitError(
                "A regression has no classes to cut into tasks. Name each row's task "
                "(--task-column; task_train=)."
            )
        classes = _ordered(sorted(set(train.labels)), self.class_order, seed)
        members = _cut_into_tasks(classes, self.tasks, self.base, self.increment)
        tested = None if self.shared_test else test.labels
        return _assigned(members, train.labels, tested, "labels")

    def _by_name(self, train: Examples, test: Examples) -> TaskOrder:
        if any(n is not None for n in (self.class_order, self.tasks, self.base, self.increment)):
            raise SumfitError(
                "The rows name their tasks, so leave out the count, base, increment and class "
                "order."
            )
        names, tested = train.tasks or [], test.tasks
        if len(names) != len(train) or (tested is not None and len(tested) != len(test)):
            raise SumfitError("Give a task for every training row, and for every test row or none.")
        is_held_out = tested is None or set(names).isdisjoint(tested)
        members = [[name] for name in in_order([], dict.fromkeys(names))]
        return _assigned(
            members, names, None if self.shared_test or is_held_out else tested, "tasks"
        )


def seeds_of(seeds: int | Sequence[int]) -> list[int]:
    """Return the seeds that a user listed, or the first so many from 0."""
    if not isinstance(seeds, Sequence | np.ndarray):
        return list(range(whole_number("number of seeds", seeds, 1, MOST_SEEDS)))
    found = [whole_number("seed", seed, 0, 2**32 - 1) for seed in seeds]
    if not 0 < len(set(found)) == len(found) <= MOST_SEEDS:
        raise SumfitError(f"List from 1 to {MOST_SEEDS:,} seeds, each once.")
    return found


def _assigned(
    members: list[list[Any]], train: list[Any], test: list[Any] | None, noun: str
) -> TaskOrder:
    """Assign rows to tasks by their labels or names. Raise unless the splits match."""
    keys = [key for group in members for key in group]
    tasks = np.repeat(np.arange(len(members)), list(map(len, members)))
    if test is None:
        return TaskOrder(members, tasks[positions(train, keys)], None)
    if unknown := sorted(set(test) - set(keys), key=str):
        raise SumfitError(
            f"The test rows have the {noun} {listed(unknown)}, and the training rows do not. "
            "Remove those rows, or add some to learn from."
        )
    if untested := [group for group in members if set(group).isdisjoint(test)]:
        raise SumfitError(
            f"No test row has the {noun} {listed(untested[0])}, which make up a task. "
            "Add test rows for them, or use fewer tasks."
        )
    return TaskOrder(members, tasks[positions(train, keys)], tasks[positions(test, keys)])


def _beyond_long_tail(train: Examples, imbalance: float, random: np.random.Generator) -> Array:
    """Return the rows to leave out, so that classes in a random order shrink geometrically.

    Of ``K`` classes, that of rank ``k`` keeps ``n / imbalance^(k / (K - 1))`` rows and at least
    one, where the largest class has ``n``.
    """
    if train.labels is None:
        raise SumfitError("A regression has no classes to make rare. Leave the imbalance out.")
    groups = [rows for _, rows in sorted(Targets.of(train.labels).groups().items())]
    ranks = random.permutation(np.linspace(0, 1, len(groups)))
    sizes = np.maximum(max(map(len, groups)) / imbalance**ranks, 1).round().astype(int)
    return np.concatenate([random.permutation(g)[n:] for g, n in zip(groups, sizes, strict=True)])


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
