"""Operations that add to a model: learning rows and merging shards. Also lowering its budget."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from time import perf_counter
from typing import Any

from sumfit.core.budget import format_size, parse_size
from sumfit.core.ledger import LONG, LONG_BYTES, MOST_SHORT, UNNAMED, Ledger
from sumfit.core.tally import Label
from sumfit.core.timeline import Task, Timeline, in_order
from sumfit.data.columns import joined_columns
from sumfit.data.examples import Examples
from sumfit.data.labels import LabelCounter, as_labels, check_spelling, lookalikes
from sumfit.display import counted
from sumfit.encoders.texts import Languages, cut_notes
from sumfit.errors import SumfitError, listed, quoted
from sumfit.model.intake import Intake, counts_by_task
from sumfit.model.model import Model
from sumfit.model.monitoring import beats_chance, scorecards_after
from sumfit.model.shell import Outcome, encoder_notes
from sumfit.model.side_effects import expiry_notes
from sumfit.model.starting import settled_by, started_like, with_columns
from sumfit.model.task_names import name_of_task, named_tasks, own_name, present_task

EMBED_ROWS = 8192
"""How many rows are embedded at a time."""

LEAST_FROZEN = 100
"""A column encoder that is frozen on fewer rows is coarse."""

LEAST_JUDGED = 128
"""With fewer rows, even good labels can look like chance."""


def learn(
    model: Model,
    batches: Iterable[Examples],
    *,
    as_typed: bool = False,
    force: bool = False,
    task: Any = None,
    coming: Counter[Label] | None = None,
) -> Outcome[Model]:
    """Learn labelled rows. A blank model takes its encoder and columns from the first.

    Args:
        as_typed: Accept labels that differ only in case or spacing.
        force: Learn a file even if the model already has all its rows.
        task: That of the rows which name none. By default the model's rules say.
        coming: The rows of each label in all the batches, if that is known and they are of that
            one task, so that a budget too small for them is refused at the start.
    """
    model.check_can_learn("learn rows")
    before, intake, notes, start = model, None, list[str](), perf_counter()
    labels, cut = LabelCounter(Counter(model.counts), as_typed), 0
    default = default_task(model, task)
    for file, group in groupby(filter(len, batches), lambda batch: batch.file):
        languages = Languages()
        for batch in group:
            model = with_columns(model if intake else settled_by(model, batch), batch)
            intake = intake or Intake(model)
            batch.check_language(model.encoder, languages)
            notes += batch.notes
            names = named_tasks(batch, model.rules.period, [*intake.order, default], default)
            batch = replace(labels.add(batch, model.multilabel), tasks=names)
            if coming is None:
                intake.expect(counts_by_task(names, batch.labels or [], model.multilabel))
            elif not intake.rows:
                intake.expect({default: coming})
            for piece in batch.pieces(EMBED_ROWS):
                intake.add(model.embed(piece), piece.labels or [], piece.tasks or [])
                cut += piece.count_cut(model.encoder, model.device)
        prints = intake.end_file() if intake else (Ledger(), Ledger())
        notes += check_not_learned(*prints, file, force) if file else []
    if intake is None:
        raise SumfitError("X has no rows. Give at least one labelled row.")
    timeline, passed = (
        intake.finish(),
        {name: rows for name, rows in intake.expired.items() if rows},
    )
    if passed:
        notes.append(
            f"Passed over {counted(sum(passed.values()), 'row')} of {listed(passed)}, as older "
            "than the tasks that are kept. To learn those, raise keep."
        )
    cards = scorecards_after(intake.model, timeline, intake.test_rows, perf_counter() - start)
    outcome = model.commit(
        _learned_facts(before, timeline, intake.rows, cut),
        [*labels.notes, *notes, *expiry_notes([n for n in intake.expired if n in before.tasks])],
        timeline=timeline,
        annex=replace(model.annex, scorecards=cards),
        retired=before.retired - intake.labels,
    )
    return outcome if model.is_shard else _with_remarks(before, outcome)


def default_task(model: Model, task: Any) -> Label:
    """The task of a call's rows that name none themselves."""
    if task is None:
        return own_name(present_task(model.rules.period), model.tasks)
    return name_of_task(task, model.rules.period, model.tasks)


def learn_shard(model: Model, shard: Outcome[Model], *, as_typed: bool = False) -> Outcome[Model]:
    """Finish a ``learn`` whose rows were summed elsewhere, with this model's settings."""
    merged = merge(model, replace(shard.model, is_shard=False), force=True, by_number=False)
    names = {own_name(name, merged.model.tasks): rows for name, rows in shard.model.tasks.items()}
    rows = {name: count for name, count in names.items() if name in merged.model.tasks}
    facts = _learned_facts(model, merged.model.learned, rows, shard.facts["cut"])
    notes = check_spelling(lookalikes(model.labels, facts["new_classes"]), as_typed)
    return _with_remarks(model, Outcome(merged.model, facts, [*notes, *merged.notes]))


def _with_remarks(before: Model, outcome: Outcome[Model]) -> Outcome[Model]:
    notes, rows = [*encoder_notes(before, outcome.model), *outcome.notes], outcome.model.rows
    notes += cut_notes(outcome.facts["cut"])
    if before.blank and outcome.model.summary.frozen and rows < LEAST_FROZEN:
        notes.append(
            f"Wide memory has fixed where it cuts each column from only {rows} rows. It learns "
            f"finer boundaries if its first batch has {LEAST_FROZEN} or more, like those to come."
        )
    notes += _task_notes(before, outcome.model, outcome.facts["tasks_learned"])
    # Judging the labels takes a solve, so it is done only when the rows have doubled.
    doubled = rows >= LEAST_JUDGED and rows.bit_length() > before.rows.bit_length()
    if doubled and not beats_chance(outcome.model) and outcome.model.estimate().like_chance:
        notes.append(
            "The labels look no better than chance to this model. Check that these are the right "
            "columns, and that each label is in the row of its input. If the classes differ only "
            "in how columns combine, try wide memory."
        )
    return replace(outcome, notes=notes)


def _task_notes(before: Model, model: Model, rows: Mapping[Label, int]) -> Iterator[str]:
    if UNNAMED in rows and list(model.tasks)[-1] != UNNAMED and (model.rules.keep or model.weights):
        yield (
            "These rows have no task, so they join earlier such rows, and fade or expire with "
            "them. Give each call a task."
        )
    names = list(model.tasks)
    is_new = before.tasks and names[-1] not in before.tasks
    order_matters = model.rules.keep or model.rules.half_life
    if is_new and order_matters and in_order(names[:-1], names[-1:], by_number=True) != names:
        yield (
            f"The task {quoted(names[-1])} counts as the latest, since it came last. To place "
            "tasks by their names, name them by date, as in 2026-03."
        )
    if before.settings.budget and not before.tasks.keys() - {UNNAMED}:
        for name in rows.keys() - {UNNAMED}:
            summary = model.learned.tasks[name].summary
            if summary.is_cramped:
                yield (
                    f"Each task has its own share of the budget, which leaves {quoted(name)} a "
                    f"width of {summary.width:,}. With few tasks, a larger budget is more accurate."
                )
                return


def check_not_learned(ledger: Ledger, own: Ledger, file: str, force: bool) -> list[str]:
    """Refuse a file whose rows, ``own``, are all in the ledger. If most are, return a note."""
    if force:
        return []
    if ledger.repeated_share(own) == 1:
        raise SumfitError(
            f"The model has already learned every row of {file}, so they would count twice. Leave "
            "the file out, or if that is meant, pass force=True (--force)."
        )
    share = ledger.shared_inputs(own)
    if share > 0.5:  # most likely a file that has grown, or whose labels have changed
        return [f"{share:.0%} of the inputs of {file} were already learned, and now count again."]
    return []


def merge(
    model: Model, other: Model, *, force: bool = False, by_number: bool = True
) -> Outcome[Model]:
    """Add all the rows of another model. The result has the narrower of their widths.

    A blank model also takes the other's encoder, prior and calibration.

    Args:
        force: Accept a shard that repeats the model's rows, that would narrow it or cost it its
            fingerprints, or whose labels differ from its own only in case or spacing.
        by_number: Whether numbers in names place its tasks among the model's, or they come after.
    """
    if model.blank:
        return _take_over(model, other)
    other = comparable(model, other, "merge")
    spends = tuple(sorted({*model.annex.spends, *other.annex.spends}))
    if model.is_private and len(spends) < len(model.annex.spends + other.annex.spends):
        raise SumfitError("The model already has a release that this one holds. Leave it out.")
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
    columns = joined_columns(model.columns, other.columns)
    corrections = model.annex.corrections + other.annex.corrections
    descriptions = {**other.annex.descriptions, **model.annex.descriptions}
    cards = dict(model.annex.scorecards)
    for name, card in other.annex.scorecards.items():
        cards[name] = cards[name].plus(card) if name in cards else card
    annex: dict[str, Any] = {
        "columns": columns,
        "corrections": corrections,
        "descriptions": descriptions,
        "lost_corrections": model.annex.lost_corrections or other.annex.lost_corrections,
        "spends": spends,
    }
    return model.commit(
        timeline=_added(model, other, by_number),
        retired=(model.retired | other.retired).difference(model.classes, other.classes),
        annex=replace(model.annex, scorecards=cards, **annex),
    )


def _added(model: Model, other: Model, by_number: bool) -> Timeline:
    """Tasks of one name are pooled."""
    tasks, names = {}, model.tasks.keys() | other.tasks.keys()
    for name in other.tasks or model.learned.tasks.keys() & other.learned.tasks.keys():
        mine = model.learned.tasks.get(name) or model.new_task(name, names)
        theirs = other.learned.tasks[name]
        tasks[name] = Task(mine.summary.add(theirs.summary), mine.ledger.plus(theirs.ledger))
    return model.learned.with_tasks(tasks, by_number)


def shrink(model: Model, budget: object) -> Outcome[Model]:
    size, present = parse_size(budget), model.settings.budget
    if "budget" not in model.settings.options:
        raise SumfitError(f"The method {model.settings.method} has no budget, so it cannot shrink.")
    if present is not None and size > present:
        raise SumfitError(
            f"Cannot shrink from {format_size(present)} to {format_size(size)}: features that were "
            "never summed cannot be added. Give a smaller budget, or learn the rows again."
        )
    facts = {"former_width": model.summary.width}
    return model.commit(facts, settings=model.settings.overridden(budget=size))


def comparable(model: Model, other: Model, action: str) -> Model:
    """The other model with its labels and tasks named as this one's are.

    Refuses one whose sums cannot be added.
    """
    if model.is_private != other.is_private:
        raise SumfitError(f"Cannot {action} a private model and one that is not. Release that too.")
    model.check_addable(other, action)
    labels = as_labels(other.labels, model.labels, False, "the other model's class {}".format)
    names = {old: new for old, new in zip(other.labels, labels, strict=True) if old is not new}
    other = other.relabel(names) if names else other
    spelled = {str(name): name for name in model.tasks}
    tasks = {name: spelled.get(str(name), name) for name in other.learned.tasks}
    timeline = Timeline({tasks[name]: task for name, task in other.learned.tasks.items()})
    corrections = tuple(c._replace(task=tasks[c.task]) for c in other.annex.corrections)
    cards = {tasks[name]: card for name, card in other.annex.scorecards.items()}
    annex = replace(other.annex, corrections=corrections, scorecards=cards, preferences={})
    return replace(other, timeline=timeline, annex=annex)


def check_costs_nothing(model: Model, other: Model) -> None:
    """Refuse a shard that would take something from the model for good."""
    _check_not_narrowed(model, other)
    _check_keeps_fingerprints(model, other)


def _check_keeps_fingerprints(model: Model, other: Model) -> None:
    """Refuse a shard for whose lack of whole fingerprints the model could no longer erase."""
    rows = model.rows + other.rows
    has_room = LONG_BYTES * rows <= model.allotment(model.tasks).ledger_share()
    is_lost = rows > MOST_SHORT or not other.lists_every_row
    is_cut = other.ledger.bound < model.ledger.bound == LONG
    if model.summary.can_forget and has_room and is_lost and is_cut:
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
        mine = model.learned.tasks[name].summary if name in model.learned.tasks else model.summary
        is_apart = name not in model.learned.tasks and mine.solves_tasks_apart
        if theirs.summary.detail < mine.detail and not is_apart:
            raise SumfitError(
                f"That would narrow the model for good, from width {mine.width:,} to "
                f"{theirs.summary.width:,}. Learn the shard with the same budget, or pass "
                "force=True (--force)."
            )


def _learned_facts(
    before: Model, after: Timeline, rows: Mapping[Label, int], cut: int
) -> dict[str, Any]:
    """``rows`` are those learned, by task."""
    new = sorted(set(after.tally.labels) - set(before.labels))
    return {
        "learned": sum(rows.values()),
        "tasks_learned": dict(rows),
        "new_classes": new,
        "cut": cut,
    }


def _take_over(blank: Model, other: Model) -> Outcome[Model]:
    """The other model, with a blank one's settings."""
    if other.is_private:  # a release has no settings to change
        whole = replace(other, device=blank.device).with_backbone(blank.backbone)
        return whole.commit(annex=replace(other.annex, keys=blank.annex.keys))
    own = replace(blank, backbone=None, encoder=other.encoder, multilabel=other.multilabel)
    own = started_like(own, other).with_backbone(blank.backbone)
    own = own.with_asked_columns(blank.asked_columns)
    own.check_addable(other, "merge")
    kept = {name: getattr(own, name) for name in ("settings", "encoder", "backbone", "device")}
    annex = replace(other.annex, keys=blank.annex.keys)
    added = _added(own, other, by_number=False)
    timeline = Timeline({name: added.tasks[name] for name in other.tasks}) if other.tasks else added
    lost = [k for k, v in other.rules.record().items() if v and v != blank.rules.record()[k]]
    notes = [f"This model goes by its own {' and '.join(lost)}, and not by the other's."] * bool(
        lost
    )
    return other.commit(notes=notes, timeline=timeline, rules=blank.rules, annex=annex, **kept)
