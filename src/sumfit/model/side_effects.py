"""What a change costs besides what was asked, in words for the user."""

from collections.abc import Iterator, Sequence

from sumfit.core.tally import Label
from sumfit.errors import listed
from sumfit.model.contents import Contents
from sumfit.model.shell import still_in_encoder


def side_effects(before: Contents, after: Contents) -> Iterator[str]:
    if back := before.retired.intersection(after.classes):
        yield f"No longer retired, with their earlier rows: {listed(sorted(back))}."
    earlier_tasks = before.timeline.tasks if before.timeline and before.rows else {}
    has_more = after.learned.tasks.keys() - earlier_tasks.keys() or after.rules != before.rules
    if has_more and any(
        task.summary.detail < earlier_tasks[name].summary.detail
        for name, task in after.learned.tasks.items()
        if name in earlier_tasks
    ):
        yield (
            f"To make room for more tasks, earlier ones were narrowed for good, to "
            f"width {after.summary.width:,}. A larger budget would have kept them as they were."
        )
    gone = [task.ledger for name, task in earlier_tasks.items() if name not in after.tasks]
    if any(ledger.lists_any(after.annex.corrections) for ledger in gone):
        yield (
            "Some inputs of a task that has gone were corrected in a later one, where they "
            "stay. To remove them, use erase."
        )
    trained = {name: task.ledger.trained for name, task in after.learned.tasks.items()}
    if any(task.ledger.trained > trained.get(name, 0) for name, task in earlier_tasks.items()):
        yield still_in_encoder(after)
    elif after.adaptation and any(t.rows > after.tasks.get(n, 0) for n, t in earlier_tasks.items()):
        yield still_in_encoder(after, is_sure=False)  # an edited copy of a row is not known again
    ruled_out = [n for n, share in before.annex.preferences.items() if not share]
    if not after.annex.preferences and after.tasks.keys() & ruled_out and gone:
        yield f"No task with a preference is left, so {listed(after.tasks)} count again."
    if before.lists_every_row and not after.lists_every_row and after.summary.can_forget:
        yield (
            "The model now has more rows and corrections than its budget keeps fingerprints "
            "for. From here on, forget needs force, and erase is refused."
        )
    elif before.finds_inputs and not after.finds_inputs and after.summary.can_forget:
        yield (
            "The model now has more rows than its fingerprints can tell apart without their "
            "labels. From here on, erase is refused. Use forget."
        )
    if before.annex.calibration and not after.annex.calibration:
        yield (
            "The model has changed too much for its calibration, which is dropped. Calibrate "
            "again before asking for prediction sets or abstention."
        )
    now, earlier = after.annex.calibration, before.annex.calibration
    if now and earlier and now.truths and len(now.newer) > len(earlier.newer):
        yield "Every prediction set will hold the new classes until you calibrate again."


def expiry_notes(expired: Sequence[Label]) -> list[str]:
    return [f"Expired, as older than the tasks that are kept: {listed(expired)}."] * bool(expired)
