"""What a person can decide. Each function is a call of the page, and makes one step.

A call says what its tab had on show, and is refused if another tab has changed that since.
"""

from collections.abc import Iterable
from typing import Any

from sumfit.data.labels import as_labels, label_text, lookalikes
from sumfit.display import counted
from sumfit.errors import SumfitError, listed, quoted
from sumfit.labelling.journal import ASKED, KEPT, PICKED, SKIPPED, UNTICKED
from sumfit.labelling.project import Project
from sumfit.operations.revisions import in_words
from sumfit.sums.base import Label
from sumfit.web import HttpError

CONFLICT = 409


def add_labels(project: Project, labels: list[list[str]], several: bool | None = None) -> None:
    """Name labels or describe them, from pairs of a name and a description that may be blank.

    ``several`` says whether a row may have several labels, while the model has no rows.
    """
    with project.lock:
        names = _checked_labels(project, [name for name, _ in labels], may_be_new=True)
        texts = [str(text).strip() for _, text in labels]
        described = {k: text or _name_in_words(k) for k, text in zip(names, texts, strict=True)}
        settings = {}
        if several is not None and several != project.model.multilabel:
            if project.model.rows:
                raise SumfitError("That cannot change once rows are labelled. Undo those first.")
            settings["several"] = bool(several)
        words = f"Named {listed(names, 3)}" if names else "Changed how many labels a row has"
        project.decide("person", words, {"descriptions": described, "settings": settings})


def answer(project: Project, key: str, labels: list[Any], new: list[str] = []) -> None:  # noqa: B006
    """Give labels to the row that was put to the person. ``new`` are labels that they add."""
    with project.lock:
        row = project.rows.position(key)
        changes = _labelling(project, [{"key": key, "labels": labels}], new, ASKED)
        if changes["labels"]:
            if project.rows.is_reserved[row]:
                changes["checks"] = project.checks_of({row: changes["labels"][key]})
            project.decide("person", f"Labelled a row {listed(labels) or 'with nothing'}", changes)


def label_rows(
    project: Project,
    rows: list[dict[str, Any]],
    new: list[str] = [],  # noqa: B006
    unticked: list[str] = [],  # noqa: B006
) -> None:
    """Label rows that a person picked. Each has its ``key``, its ``labels`` and what it ``was``.

    Rows that were ``unticked`` are no longer offered as sure, and are asked about next.
    """
    with project.lock:
        changes = _labelling(project, rows, new, PICKED)
        count, is_open = len(changes["labels"]), project.are_open()
        changes["marks"] |= {k: UNTICKED for k in unticked if is_open[project.rows.position(k)]}
        if changes["marks"]:
            words = f"Labelled {counted(count, 'row')}" if count else "Set rows aside"
            project.decide("person", words, changes)


def skip(project: Project, key: str) -> None:
    """Pass over a row that has no label."""
    with project.lock:
        if project.are_open()[project.rows.position(key)]:
            project.decide("person", "Skipped a row", {"marks": {key: SKIPPED}})


def ask_skipped_again(project: Project) -> None:
    """Open every row that was skipped."""
    with project.lock:
        keys = [key for key, mark in project.decisions.marks.items() if mark == SKIPPED]
        project.decide("person", "Brought back skipped rows", {"marks": dict.fromkeys(keys)})


def keep(project: Project, key: str) -> None:
    """Stand by a row's label, so that the model's doubt of it is not shown again."""
    project.rows.position(key)
    project.decide("person", "Kept a label", {"marks": {key: KEPT}})


def revise(
    project: Project, label: Any, into: Any = None, for_good: bool = False
) -> dict[str, Any]:
    """Rename a label, merge it ``into`` one that exists, or with None retire it.

    If the model has rows of it from elsewhere, that cannot be undone. Unless it is meant
    ``for_good``, nothing then changes, and the reply says how many ``others`` there are.
    """
    with project.saving_at_once():
        decisions, (old,) = project.decisions, _checked_labels(project, [label])
        new = _checked_labels(project, [] if into is None else [into], True, but_for=old)
        if new == [old]:
            raise SumfitError(f"It is already called {quoted(old)}. Give another name.")

        def revised(labels: Iterable[Label]) -> list[Label]:
            return sorted({each for k in labels for each in (new if k == old else [k])})

        rows = {key: revised(k) or None for key, k in decisions.labels.items() if old in k}
        others = project.model.counts.get(old, 0) - len(rows.keys() & project.rows.positions)
        if others and not for_good:
            return {"others": others}
        spellings = {old: [old], **decisions.spellings}
        changes: dict[str, dict[Any, Any]] = {
            "labels": rows,
            "sources": {key: None for key in rows if rows[key] is None},
            "checks": {
                key: check | {part: revised(check[part]) for part in ("guess", "answer")}
                for key, check in decisions.checks.items()
                if old in check["guess"] + check["answer"]
            },
            "descriptions": {old: None},
            "spellings": {k: revised(now) for k, now in spellings.items() if old in now},
            "revisions": {len(decisions.revisions): [old, *(new or [None])]} if others else {},
        }
        words = f"Retired {quoted(old)}"
        if new and new[0] in project.labels():
            words = f"Merged {quoted(old)} into {quoted(new[0])}"
        elif new:
            words = f"Renamed {quoted(old)} to {quoted(new[0])}"
            if (text := decisions.descriptions.get(old)) is not None:
                was_typed = text != _name_in_words(old)
                changes["descriptions"][new[0]] = text if was_typed else _name_in_words(new[0])
        project.decide("final" if others else "person", words, changes)
        return {"others": 0}


def undo(project: Project, step: int) -> dict[str, Any]:
    """Take back the latest step. Return the ``key`` of its row, if it was about just one."""
    with project.lock:
        latest = project.journal.next_undo
        if latest is None or latest.number != step:
            raise HttpError(CONFLICT, "Another tab has made changes since, so nothing was undone.")
        if latest.changes.get("labels", {}).keys() - project.rows.positions.keys():
            raise SumfitError(
                "That step was about a row that is no longer in the file, so the model cannot take "
                "it back. Put the row back as it was, and start again."
            )
        project.decide("undo", latest.words, latest.changes)
        keys = [*latest.changes.get("marks", ())]
        return {"key": keys[0] if len(keys) == 1 else None}


def _labelling(
    project: Project, rows: list[dict[str, Any]], new: list[str], source: str
) -> dict[str, dict[Any, Any]]:
    """Return the changes that label these rows, less any that are labelled so already."""
    added = set(_checked_labels(project, new, may_be_new=True)) - set(project.labels())
    labels = {}
    for entry in rows:
        row = project.rows.position(entry["key"])
        given = sorted(set(_checked_labels(project, entry["labels"], bool(new))))
        if len(given) != 1 and not project.model.multilabel:
            raise SumfitError("Each row takes one label. Choose one.")
        if (present := project.labels_of(row)) == given:
            continue
        if present != entry.get("was") or row in project.to_import:
            raise HttpError(CONFLICT, "A row was labelled in another tab, so this was not kept.")
        labels[entry["key"]] = given
    return {
        "labels": labels,
        "sources": dict.fromkeys(labels, source),
        "marks": dict.fromkeys(labels),
        "descriptions": {label: _name_in_words(label) for label in added},
    }


def _checked_labels(
    project: Project, names: list[Any], may_be_new: bool = False, but_for: Label = None
) -> list[Label]:
    """Return names as labels. Raise for one that is unknown, or like another ``but_for`` this."""
    known = project.labels()
    tidy = [label_text(name) if isinstance(name, str) else name for name in names]
    labels = as_labels(tidy, known, False, lambda place: f"position {place + 1}")
    new = set(labels) - set(known)
    if new and not may_be_new:
        raise HttpError(CONFLICT, f"The label {listed(new)} has been changed in another tab.")
    if twins := lookalikes(set(known) - {but_for}, new):
        raise SumfitError(f"The labels {listed(twins)} are too alike. Keep to one of them.")
    return labels


def _name_in_words(label: Label) -> str:
    """Return the description that a label's name gives, which is blank if that has no word."""
    return in_words(label) if isinstance(label, str) and any(map(str.isalpha, label)) else ""
