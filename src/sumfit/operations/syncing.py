"""Learning rows that the model may have met before: by their IDs, or only those that are new.

Rows with IDs are read twice. The first pass finds their ``Differences`` from the receipts. Then
their former selves are taken out, and the second pass embeds and learns just what has changed.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain, groupby
from typing import Any

import numpy as np

from sumfit.data import Examples, pieces_of
from sumfit.display import counted
from sumfit.errors import SumfitError
from sumfit.model import Outcome
from sumfit.model.ledger import ENOUGH_SAMPLED, FEWEST_REPEATED, Ledger
from sumfit.model.model import Model, expiry_notes
from sumfit.model.tasks import Timeline
from sumfit.operations import learning
from sumfit.operations.differences import Differences, Listing
from sumfit.operations.removal import Removal, require_forgetting
from sumfit.operations.starting import settled_by
from sumfit.sums.base import Label


@dataclass(frozen=True)
class Choices:
    """How a call is to learn its rows."""

    task: Any = None
    """The task of the rows that name none. By default the model's rules say."""
    as_typed: bool = False
    """Accept labels that differ only in case or spacing."""
    force: bool = False
    """Learn rows that the model seems to have already, or remove most of those that it has."""
    mirror: bool = False
    """Also remove the model's rows whose IDs are not among these: those of ``task``, if given."""
    only_new: bool = False
    """Pass over the rows with no IDs whose input the model already has."""
    dry_run: bool = False
    """Give an outcome that is only to be reported, and not kept."""

    def check(self, model: Model, has_ids: bool) -> None:
        """Raise if these do not go with the rows, or with a model that has its form."""
        if has_ids:
            require_forgetting(model, "take IDs")
        if self.mirror and not has_ids:
            raise SumfitError("A mirror finds rows by their IDs. Give those (--id; ids=).")
        if self.only_new and has_ids:
            raise SumfitError(
                "Rows with IDs are passed over if they have not changed. Leave out --only-new, or "
                "give --id none."
            )
        if self.only_new and not model.finds_inputs:
            raise SumfitError(
                "The model keeps too few fingerprints to tell which rows are new. Give a file of "
                "only the new rows."
            )


def learn(
    model: Model,
    batches: Iterable[Examples],
    *,
    coming: Counter[Label] | None = None,
    ids_left_out: Sequence[Any] = (),
    track: Callable[[Iterable[Examples], int | None], Iterable[Examples]] = lambda rows, _: rows,
    **chosen: Any,
) -> Outcome[Model]:
    """Learn labelled rows, by their IDs if they have any. The batches are read more than once.

    Args:
        coming: As for ``learning.learn``.
        ids_left_out: The IDs of a file's rows that now lack a label or a text. They are removed.
        track: Wraps batches to show progress, given their number of rows if that is not all.
        chosen: The fields of ``Choices``.
    """
    choices, first = Choices(**chosen), next(filter(len, batches), None)
    has_ids = first is not None and first.ids is not None
    how = {"task": choices.task, "as_typed": choices.as_typed}
    if first is None or not (has_ids or choices.mirror or choices.only_new):
        done = learning.learn(
            model, track(batches, None), force=choices.force, coming=coming, **how
        )
        return replace(done, is_dry_run=choices.dry_run)
    settled = settled_by(model, first)
    choices.check(settled, has_ids)

    def learn_changed(draft: Model, differences: Differences) -> Outcome[Model]:
        rows = track(differences.rows_to_learn(settled, batches), len(differences.wanted))
        return learning.learn(draft, rows, force=True, **how)

    if has_ids:
        listing = Listing.of(settled, batches, model.labels, ids_left_out)
        return learn_by_id(model, settled, listing, learn_changed, choices)
    new = NewRows(settled, model.ledger, track(batches, None))
    done = nothing_learned(model)
    if rows := unless_empty(new):
        done = learning.learn(model, rows, force=True, **how)
    return replace(done, facts=done.facts | {"unchanged": new.passed}, is_dry_run=choices.dry_run)


def nothing_learned(model: Model) -> Outcome[Model]:
    """Return the outcome of a call all of whose rows were passed over."""
    return Outcome(model, learning.learned_facts(model, model.learned, {}, 0))


def unless_empty(batches: Iterable[Examples]) -> Iterator[Examples] | None:
    """Return an iterator of the batches, or None if there are none."""
    first = next(rest := iter(batches), None)
    return None if first is None else chain([first], rest)


@dataclass
class NewRows:
    """The rows whose input is in neither a ledger nor an earlier file, or not as many times."""

    model: Model
    ledger: Ledger
    batches: Iterable[Examples]
    passed: int = 0
    """How many rows have been passed over."""

    def __iter__(self) -> Iterator[Examples]:
        model, held = self.model, Counter[int]()
        for _, file in groupby(self.batches, lambda batch: batch.file):
            met = Counter[int]()
            for piece in pieces_of(file, learning.EMBED_ROWS):
                x, kept = model.embed(piece), []
                prints = self.ledger.as_kept(model.sums.prepare(x)[1])
                distinct = np.unique(prints)
                copies = self.ledger.copies(distinct, model.multilabel)
                learned = Counter(int(distinct[row]) for row, _ in copies)
                for row, fingerprint in enumerate(prints.tolist()):
                    met[fingerprint] += 1
                    if met[fingerprint] > max(held[fingerprint], learned[fingerprint]):
                        kept.append(row)
                self.passed += len(piece) - len(kept)
                if piece.kind is model.reads:  # so that it is not embedded again
                    embedded = x[:, len(model.columns.get("beside", ())) :]
                    piece = replace(piece, encoder=model.encoder, embedded=embedded)
                if kept:
                    yield piece.take(kept)
            held |= met


def learn_by_id(
    model: Model,
    settled: Model,
    listing: Listing,
    learn_changed: Callable[[Model, Differences], Outcome[Model]],
    choices: Choices,
) -> Outcome[Model]:
    """Bring a model into step with some listed rows, as one change.

    Args:
        settled: The model or, if that is blank, one that has the form which it will take.
        learn_changed: Learns the wanted rows, in the model less the rows that are leaving.
    """
    task, is_named = learning.default_task(model, choices.task), choices.task is not None
    differences = Differences.of(settled, listing, task, is_named, choices.mirror)
    counts = dict(differences.counts)
    notes = _check_most_rows_stay(differences, choices)
    if counts["too_old"]:
        notes.append(learning.too_old_note(counted(counts["too_old"], "row")))
    if model.rows:
        done = _replace_rows(model, differences, learn_changed)
        if not (choices.force or done.facts.get("given_ids")):
            _check_rows_are_new(model, done.model, differences)
    else:
        done = learn_changed(model, differences)
    counts["added"] -= done.facts.get("given_ids", 0)
    leaving = set(differences.leaving.tolist())
    if overruled := {c.subject for c in model.metadata.corrections if c.key in leaving}:
        notes.append(
            f"The data overrules {counted(len(overruled), 'correction')}. For one to last, make it "
            "in the data too."
        )
    if choices.mirror and (others := done.model.rows_without_ids):
        notes.append(f"The mirror leaves {counted(others, 'row')} with no ID in the model.")
    return Outcome(done.model, done.facts | counts, [*done.notes, *notes], choices.dry_run)


def _check_most_rows_stay(differences: Differences, choices: Choices) -> list[str]:
    """Raise if most rows are removed unforced. In a dry run, return that as a note."""
    removed = differences.counts["removed"]
    if 2 * removed <= differences.compared or choices.force:
        return []
    refusal = (
        f"This would remove {removed:,} of the {differences.compared:,} rows with IDs. Check that "
        "the data has all the rows, with their labels and the same IDs. If so, pass force=True "
        "(--force)."
    )
    if not choices.dry_run:
        raise SumfitError(refusal)
    return [refusal]


def _replace_rows(
    model: Model,
    differences: Differences,
    learn_changed: Callable[[Model, Differences], Outcome[Model]],
) -> Outcome[Model]:
    """Take the leaving rows out and learn the wanted ones, and commit only what comes of both.

    So a class or a task whose rows are all replaced keeps its place and its weight.
    """
    removal, order = Removal(model), differences.order
    removal.remove_ids(differences.leaving)
    done = nothing_learned(removal.draft(order).with_metadata(preferences={}))
    if len(differences.wanted):
        done = learn_changed(done.model, differences)
    if done.facts["learned"] != len(differences.wanted):
        raise SumfitError("The rows changed while they were being read. Try again.")
    after, facts = done.model, dict(done.facts)
    if model.rows_without_ids and len(differences.added):
        after, facts["given_ids"] = _without_former_copies(model, after, differences)
    facts["new_classes"] = sorted(set(after.labels) - set(model.labels))
    tasks = {name: after.learned.tasks[name] for name in order if name in after.learned.tasks}
    after = replace(after, timeline=Timeline(tasks | dict(after.learned.tasks)))
    after = after.with_metadata(preferences=model.metadata.preferences)
    expired = [name for name in model.tasks if removal.tasks[name].rows and name not in order]
    notes = [*removal.notes, *done.notes, *expiry_notes(expired)]
    changes = {part.name: getattr(after, part.name) for part in fields(after)}
    return model.commit(facts, notes, undoable=True, **changes)


def _without_former_copies(
    before: Model, after: Model, differences: Differences
) -> tuple[Model, int]:
    """If the new IDs are of rows that were learned with none, take those copies out.

    That is so if either set of rows is mostly among the other, or if the two are the same. Returns
    the model, and how many copies there were. Raises if they cannot be found.
    """
    if len(differences.added) < min(FEWEST_REPEATED, before.rows_without_ids):
        return after, 0
    added = after.learned.receipts_of(differences.added)
    new, old = added.ledger(), before.learned.ledger_without_ids()
    are_same = old.repeated_share(new) == new.repeated_share(old) == 1
    if not (are_same or old.has_most_of(new) or new.has_most_of(old)):
        return after, 0
    if not after.finds_inputs:
        raise SumfitError(
            "The model has learned most of these rows without IDs, and keeps too few fingerprints "
            "to tell which. Learn them with their IDs in a new model."
        )
    removal = Removal(after)
    count = removal.remove_copies_without_ids(added)
    return removal.draft([*after.tasks]), count


def _check_rows_are_new(before: Model, after: Model, differences: Differences) -> None:
    """Raise if a call is mostly of rows that the model may have under other IDs, or under none."""
    count = len(differences.added)
    if count < FEWEST_REPEATED or 2 * count <= sum(differences.counts.values()):
        return
    added = after.learned.receipts_of(differences.added).ledger()
    remedy = "If these are other rows, pass --force (force=True, in sync)."
    if after.ledger.minus(added).has_most_of(added):
        raise SumfitError(
            "The model has most of these rows under other IDs, so they would count twice. Check "
            f"that the IDs are written as before, and not as 1,000 for 1000. {remedy}"
        )
    without_ids = before.learned.ledger_without_ids()
    if without_ids.size >= ENOUGH_SAMPLED and added.repeated_share(without_ids) > 1 / 2:
        raise SumfitError(
            "Most of the rows that the model learned without IDs look like these, and too many "
            "rows are alike to tell whether they are the same. If they are, learn them with their "
            f"IDs in a new model. {remedy}"
        )
