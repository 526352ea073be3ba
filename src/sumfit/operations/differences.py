"""How a table of rows with IDs differs from a model's receipts, found without embedding any."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from sumfit.data import Examples
from sumfit.data.columns import cell_kinds
from sumfit.data.labels import labelled
from sumfit.encoders.kinds import CELLS, VECTOR
from sumfit.errors import SumfitError
from sumfit.linalg import Array
from sumfit.model.ids import CONTENT, KEY, check_receipts_fit, id_keys, input_hashes, receipt_bytes
from sumfit.model.ledger import ENOUGH_SAMPLED
from sumfit.model.model import Model
from sumfit.model.tasks import in_order, named_tasks
from sumfit.sums.base import Label
from sumfit.sums.cells import find_keys

COUNTS = "too_old", "added", "edited", "relabelled", "moved", "unchanged", "removed"
"""What may become of a row."""


class _ListedBatch(NamedTuple):
    """What is compared of one batch's rows."""

    keys: Array
    contents: Array
    targets: list[Label]
    tasks: list[Label | None]
    places: Examples
    """The batch less its data, to name a row in a message."""

    @classmethod
    def of(cls, model: Model, batch: Examples, labels: Sequence[Label]) -> Self:
        batch.check()
        keys, targets = model.keys_of(batch), labelled(batch, labels, model.multilabel).labels
        if model.takes_cells:
            _check_ids_are_no_input(model, batch, keys)
        tasks = named_tasks(batch, model.rules.period, (), None)
        model.rules.check_order(model.tasks, tasks, batch.where)
        numbers: Any = None if batch.numbers is None else np.asarray(batch.numbers)
        places = Examples(batch.kind, [], source=batch.source, numbers=numbers, file=batch.file)
        return cls(keys, input_hashes(batch, keys, model.columns), targets or [], tasks, places)


class Listing(NamedTuple):
    """What is compared of a call's rows. It holds no input."""

    batches: list[_ListedBatch]
    left_out: Array
    """The keys of a file's rows that lack a label or a text, and so are not to be in the model."""

    @classmethod
    def of(
        cls,
        model: Model,
        batches: Iterable[Examples],
        labels: Sequence[Label],
        ids_left_out: Sequence[Any],
    ) -> Self:
        """List rows for a model that has its form, and whose labels are of the type of these."""
        listed = [_ListedBatch.of(model, batch, labels) for batch in batches]
        return cls(listed, id_keys(ids_left_out, model.seed, lambda row: "a blank row"))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        batches = [batch for part in parts for batch in part.batches]
        return cls(batches, np.concatenate([part.left_out for part in parts]))


def _check_ids_are_no_input(model: Model, batch: Examples, keys: Array) -> None:
    """Raise if a table's inputs include the IDs, which its receipts would hold in the clear."""
    cells = batch.inputs if batch.kind in (VECTOR, CELLS) and batch.beside is None else batch.beside
    is_input = batch.columns.get("id") in cell_kinds(model.columns)
    if isinstance(cells, np.ndarray) and len(cells) >= ENOUGH_SAMPLED:
        are_whole = (cells == cells.round()).all(axis=0) & (abs(cells).max(axis=0) < 2**53)
        for column in cells[:ENOUGH_SAMPLED, are_whole].T.tolist():
            is_input |= np.array_equal(id_keys(column, model.seed, str), keys[:ENOUGH_SAMPLED])
    if is_input:
        raise SumfitError(
            f"The IDs from {batch.where(0)} on are also one of the model's inputs, so it would "
            "keep them in the clear. Leave that column out of the inputs, in a new model."
        )


@dataclass(frozen=True)
class Differences:
    """What must change for a model to have a table's rows. Arrays of keys are sorted."""

    wanted: Array
    """The keys of the rows to learn."""
    tasks: Sequence[Label]
    """The task of each of those."""
    added: Array
    """The keys among them that the model lacks."""
    leaving: Array
    """The keys of the rows to take out first."""
    order: Sequence[Label]
    """The tasks that the model will have, oldest first."""
    counts: Mapping[str, int]
    compared: int
    """How many of the model's rows a mirror compares with the table."""

    @classmethod
    def of(cls, model: Model, listing: Listing, task: Label, is_named: bool, mirror: bool) -> Self:
        """Compare rows with the receipts. Raise if two have one ID, or if there are too many.

        Args:
            task: The task of a new row that names none.
            is_named: Whether the caller named it, so that the model's own rows move there too, and
                a mirror is of that task alone.
            mirror: Whether the rows that are not listed are to go.
        """
        given, known = _Rows.listed(listing.batches), _Rows.learned(model)
        places, is_known = find_keys(given.keys, known.keys)
        former = known.take(places[is_known])
        defaults = np.full(len(is_known), task, object)
        defaults[is_known] = task if is_named else former.tasks
        spelled = {str(name): name for name in model.tasks}
        named = zip(given.tasks, defaults, strict=True)
        tasks = np.array(
            [d if t is None else spelled.setdefault(str(t), t) for t, d in named], object
        )

        is_edited, is_relabelled, is_moved = np.zeros((3, len(tasks)), bool)
        is_edited[is_known] = former.contents != given.contents[is_known]
        is_relabelled[is_known] = former.targets != given.targets[is_known]
        is_moved[is_known] = former.tasks != tasks[is_known]
        is_changed = is_edited | is_relabelled | is_moved
        is_mirrored = np.array([not is_named or name == task for name in known.tasks], bool)
        may_go = (is_mirrored & mirror) | np.isin(known.keys, listing.left_out)
        absent = np.setdiff1d(known.keys[may_go], given.keys)
        leaving = np.union1d(given.keys[is_changed], absent)

        staying = Counter(model.tasks) - Counter(known.tasks[np.isin(known.keys, leaving)])
        order = _tasks_to_keep(model, staying, tasks[np.argsort(given.positions)])
        is_kept = np.fromiter(map(set(order).__contains__, tasks), bool, len(tasks))
        is_wanted = is_kept & (is_changed | ~is_known)
        rows_after = len(known.keys) - len(leaving) + int(is_wanted.sum())
        check_receipts_fit(rows_after * receipt_bytes(model.sums))

        tests = [~is_kept, ~is_known, is_edited, is_relabelled, is_moved, ~is_changed]
        totals = np.bincount(np.argmax(tests, axis=0), minlength=len(tests))  # by the first passed
        counts = dict(zip(COUNTS, [*totals.tolist(), len(absent)], strict=True))
        wanted, added = given.keys[is_wanted], given.keys[is_wanted & ~is_known]
        return cls(
            wanted, tasks[is_wanted].tolist(), added, leaving, order, counts, int(is_mirrored.sum())
        )

    def rows_to_learn(self, model: Model, batches: Iterable[Examples]) -> Iterator[Examples]:
        """Yield the batches' rows that are wanted, each with its task."""
        for batch in batches:
            places, is_wanted = find_keys(model.keys_of(batch), self.wanted)
            if is_wanted.any():
                rows = batch if is_wanted.all() else batch.take(np.flatnonzero(is_wanted))
                yield replace(rows, tasks=[self.tasks[at] for at in places[is_wanted].tolist()])


class _Rows(NamedTuple):
    """Rows with IDs, sorted by key."""

    keys: Array
    contents: Array
    targets: Array
    tasks: Array
    positions: Array
    """Where each stood before sorting."""

    @classmethod
    def of(cls, parts: Iterable[tuple[Array, Array, list[Label], list[Any]]]) -> Self:
        """Join parts, each of which has the first four fields."""
        keys, contents, *lists = zip(*parts, strict=True)
        targets, tasks = (np.fromiter(chain(*values), object) for values in lists)
        positions = np.arange(len(tasks))
        whole = cls(np.concatenate(keys), np.concatenate(contents), targets, tasks, positions)
        return whole.take(np.argsort(whole.keys, kind="stable"))

    @classmethod
    def learned(cls, model: Model) -> Self:
        """Return the rows that a model has receipts of."""
        by_task = ((name, task.receipts) for name, task in model.learned.tasks.items())
        return cls.of(
            (r.column(KEY), r.column(CONTENT), r.targets, [n] * len(r)) for n, r in by_task
        )

    @classmethod
    def listed(cls, batches: list[_ListedBatch]) -> Self:
        """Return the rows of a call. Raise if two have one ID."""
        given = cls.of((each.keys, each.contents, each.targets, each.tasks) for each in batches)
        if not len(twice := np.flatnonzero(np.diff(given.keys) == 0)):
            return given
        places = [each.places.where(row) for each in batches for row in range(len(each.keys))]
        first = twice[given.positions[twice + 1].argmin()]
        earlier, later = (places[n] for n in given.positions[first : first + 2])
        raise SumfitError(
            f"The ID at {later} is also that at {earlier}. Give each row its own, or keep only the "
            "latest row of each ID."
        )

    def take(self, places: Array) -> Self:
        return type(self)(*(part[places] for part in self))


def _tasks_to_keep(model: Model, staying: Counter[Label], coming: Iterable[Label]) -> list[Label]:
    """Return the tasks that the model will have, oldest first.

    A whole table still has the rows of tasks that have expired. Its own order shows that they are
    old, where they would otherwise come back as the latest.
    """
    distinct = in_order([], dict.fromkeys(coming))
    known = [name for name in model.tasks if name in staying or name in distinct]
    return list(model.unexpired(in_order(known, model.unexpired(distinct))))
