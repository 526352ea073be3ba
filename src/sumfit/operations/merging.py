"""The operation that adds one model to another, and the guards on which may be added."""

from dataclasses import replace

import numpy as np

from sumfit.data.labels import as_labels, check_spelling, lookalikes
from sumfit.display import counted
from sumfit.errors import SumfitError, listed
from sumfit.model import Outcome
from sumfit.model.budget import keeps_width_apart
from sumfit.model.ids import Receipts
from sumfit.model.ledger import LONG, LONG_BYTES, MOST_SHORT
from sumfit.model.model import Model
from sumfit.model.tasks import Task, Timeline, spelled_as_known
from sumfit.operations.learning import learned_facts, with_remarks
from sumfit.operations.starting import started_like


def merge(
    model: Model, other: Model, *, force: bool = False, by_number: bool = True
) -> Outcome[Model]:
    """Add all the rows of another model, at the narrower width. Raise if the two do not match.

    A blank model also takes the other's encoder, prior and calibration.

    Args:
        force: Accept a shard that repeats the model's rows, that would narrow it or cost it its
            fingerprints, or whose labels differ from its own only in case or spacing.
        by_number: Whether numbers in names place its tasks among the model's, or they come after.
    """
    if model.blank:
        return _take_over(model, other)
    other = checked_addable(model, other, "merge")
    if model.settings.is_private and set(model.metadata.spends) & set(other.metadata.spends):
        raise SumfitError("The model already has a release that this one holds. Leave it out.")
    if shared := len(np.intersect1d(model.learned.keys, other.learned.keys)):
        raise SumfitError(
            f"The two models share {counted(shared, 'ID')}, so those rows would count twice. Erase "
            "them from one, or learn this one's rows by their IDs instead."
        )
    if model.labels and not force:
        if model.ledger.repeated_share(other.ledger) == 1:
            raise SumfitError(
                "The model already has every row of this shard, so they would count twice. "
                "If that is meant, pass force=True (--force)."
            )
        if twins := lookalikes(model.labels, set(other.labels) - set(model.labels)):
            raise SumfitError(
                f"The labels {listed(twins)} differ only in case or spacing. Rename one, or if "
                "they are two classes, pass force=True (--force)."
            )
        check_costs_nothing(model, other)
    return model.commit(
        timeline=_added(model, other, by_number),
        retired=(model.retired | other.retired).difference(model.classes, other.classes),
        metadata=model.metadata.plus(other.metadata, has_rows=model.rows > 0),
    )


def _added(model: Model, other: Model, by_number: bool) -> Timeline:
    """Return the model's tasks with the other's added. Tasks of one name are pooled."""
    tasks, names = {}, model.tasks.keys() | other.tasks.keys()
    for name in other.tasks or model.learned.tasks.keys() & other.learned.tasks.keys():
        mine = model.learned.tasks.get(name) or model.new_task(name, names)
        theirs = other.learned.tasks[name]
        receipts = Receipts.pooled([mine.receipts, theirs.receipts])
        tasks[name] = Task(mine.sums.add(theirs.sums), mine.ledger.plus(theirs.ledger), receipts)
    return model.learned.with_tasks(tasks, by_number)


def learn_shard(model: Model, shard: Outcome[Model], *, as_typed: bool = False) -> Outcome[Model]:
    """Finish a ``learn`` whose rows were summed elsewhere, with this model's settings."""
    merged = merge(model, replace(shard.model, is_shard=False), force=True, by_number=False)
    kept = merged.model.tasks
    names = {spelled_as_known(name, kept): rows for name, rows in shard.model.tasks.items()}
    rows = {name: count for name, count in names.items() if name in kept}
    facts = learned_facts(model, merged.model.learned, rows, shard.facts["cut"])
    notes = check_spelling(lookalikes(model.labels, facts["new_classes"]), as_typed)
    return with_remarks(model, Outcome(merged.model, facts, [*notes, *merged.notes]))


def _take_over(blank: Model, other: Model) -> Outcome[Model]:
    """Merge a model into a blank one, which keeps only its settings and rules."""
    if other.settings.is_private:  # a release has no settings to change
        whole = replace(other, device=blank.device).with_backbone(blank.backbone)
        return whole.commit(metadata=replace(other.metadata, keys=blank.metadata.keys))
    empty = replace(blank, backbone=None, encoder=other.encoder, multilabel=other.multilabel)
    empty = started_like(empty, other).with_backbone(blank.backbone)
    empty = empty.with_asked_columns(blank.asked_columns)
    empty.check_addable(other, "merge")
    kept = {name: getattr(empty, name) for name in ("settings", "encoder", "backbone", "device")}
    metadata = replace(
        other.metadata,
        keys=blank.metadata.keys,
        given_descriptions={},
        merged_descriptions=other.metadata.description_counts(),
    )
    added = _added(empty, other, by_number=False)
    timeline = Timeline({name: added.tasks[name] for name in other.tasks}) if other.tasks else added
    notes, rules = [], blank.rules.record()
    theirs = other.rules.record()
    if lost := [name for name, value in theirs.items() if value and value != rules[name]]:
        notes.append(f"This model goes by its own {' and '.join(lost)}, and not by the other's.")
    return other.commit(
        notes=notes, timeline=timeline, rules=blank.rules, metadata=metadata, **kept
    )


def checked_addable(model: Model, other: Model, action: str) -> Model:
    """Return the other model with its labels and tasks spelled as this one's are.

    Raises if its sums cannot be added to this one's.
    """
    if model.settings.is_private != other.settings.is_private:
        raise SumfitError(f"Cannot {action} a private model and one that is not. Release that too.")
    model.check_addable(other, action)
    labels = as_labels(other.labels, model.labels, False, "the other model's class {}".format)
    names = {old: new for old, new in zip(other.labels, labels, strict=True) if old is not new}
    other = other.relabel(names) if names else other
    spelled = {str(name): name for name in model.tasks}
    tasks = {name: spelled.get(str(name), name) for name in other.learned.tasks}
    timeline = Timeline({tasks[name]: task for name, task in other.learned.tasks.items()})
    corrections = tuple(c._replace(task=tasks[c.task]) for c in other.metadata.corrections)
    cards = {tasks[name]: card for name, card in other.metadata.scorecards.items()}
    notations = {tasks[name]: found for name, found in other.metadata.columns.by_task.items()}
    columns = replace(other.metadata.columns, by_task=notations)
    other = other.with_metadata(
        corrections=corrections, scorecards=cards, columns=columns, preferences={}
    )
    return replace(other, timeline=timeline)


def check_costs_nothing(model: Model, other: Model) -> None:
    """Refuse a shard that would take something from the model for good."""
    _check_not_narrowed(model, other)
    _check_keeps_fingerprints(model, other)


def _check_keeps_fingerprints(model: Model, other: Model) -> None:
    """Refuse a shard for whose lack of whole fingerprints the model could no longer erase."""
    rows = model.rows + other.rows
    has_room = LONG_BYTES * rows <= model.budget_plan(model.tasks).ledger_bytes()
    is_lost = rows > MOST_SHORT or not other.lists_every_row
    is_cut = other.ledger.bound < model.ledger.bound == LONG
    if model.sums.can_forget and has_room and is_lost and is_cut:
        raise SumfitError(
            "The other model has lost part of its fingerprints, and this one would too, so that "
            "erase would be refused for good. Learn those rows again with this model's settings "
            "(like, --like), or pass force=True (--force)."
        )


def _check_not_narrowed(model: Model, other: Model) -> None:
    """Refuse a shard that is narrower because it was made with other settings."""
    if (other.settings, other.rules.keep) == (model.settings, model.rules.keep):
        return
    for name, theirs in other.learned.tasks.items():
        mine = model.learned.tasks[name].sums if name in model.learned.tasks else model.sums
        is_apart = name not in model.learned.tasks and keeps_width_apart(mine)
        if theirs.sums.detail < mine.detail and not is_apart:
            raise SumfitError(
                f"That would narrow the model for good, from width {mine.width:,} to "
                f"{theirs.sums.width:,}. Learn the shard with the same budget, or pass "
                "force=True (--force)."
            )
