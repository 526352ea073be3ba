"""What the page shows of rows. Each function is a call of the page, and changes nothing."""

from collections import Counter
from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np

from sumfit.encoders.kinds import IMAGE, TEXT
from sumfit.labelling.journal import KEPT, UNTICKED
from sumfit.labelling.project import Project
from sumfit.model.answers import Predictor
from sumfit.operations import labelling, reports
from sumfit.web import HttpError, Reply

SUGGESTIONS = 9
"""A row gets as many suggested labels as there are number keys to pick them with."""
PAGE_ROWS, GROUP_ROWS, SHOWN_PAIRS = 20, 12, 8
SURE = 0.8
"""Hardly any input that is unlike every class gets this confidence."""
DOUBTING = 0.5
"""A model that is less sure than this of its own answer is only at a loss."""
SAMPLED_ROWS = 4096
"""Sure rows, groups and doubts are looked for among this many at random, to answer soon."""
IMAGE_SIDE = 1024


def described(project: Project, rows: Sequence[int]) -> list[dict[str, Any]]:
    """Return, for JSON, each row with its labels, the model's ``guess`` and the ``top`` labels."""
    found = [project.rows.shown(row) | {"labels": project.labels_of(row)} for row in rows]
    if answers := project.answers(rows):
        parts = answers.label_sets(), answers.confidence().tolist(), answers.top(SUGGESTIONS)
        for record, guess, confidence, top in zip(found, *parts, strict=True):
            record |= {"guess": sorted(guess), "confidence": confidence, "top": top}
    return found


def reasons(project: Project, key: str) -> dict[str, Any]:
    """Return the ``words`` of a text that carried the model's likeliest ``label``."""
    model, row = project.model, project.rows.examples.take([project.rows.position(key)])
    if row.kind is not TEXT or len(model.classes) < 2:
        return {"words": []}
    (why,) = reports.explain(Predictor.of(model), row)
    least = max((reports.NOTABLE_WEIGHT * word["weight"] for word in why["words"]), default=0)
    return why | {"words": [word for word in why["words"] if word["weight"] > max(least, 0)][:5]}


def sure_rows(project: Project, label: Any = None) -> dict[str, Any]:
    """Return the ``counts`` of open rows that surely have each label, and a page of one's ``rows``.

    If none is sure to have this ``label``, the page is of the label that has most.
    """
    marks, keys = project.decisions.marks, project.rows.keys
    rows = [r for r in project.sample_of_open(SAMPLED_ROWS) if marks.get(keys[r]) != UNTICKED]
    sure = []
    has_choice = project.model.multilabel or len(project.model.classes) > 1
    if has_choice and (answers := project.answers(rows)):
        confidence, guesses = answers.confidence(), answers.label_sets()
        sure = [(rows[n], guesses[n]) for n in np.argsort(-confidence) if confidence[n] >= SURE]
    counts = Counter(each for _, guess in sure for each in guess)
    label = label if label in counts else max(counts, key=counts.__getitem__, default=None)
    page = [row for row, guess in sure if label in guess][:PAGE_ROWS]
    return {"counts": counts.most_common(), "label": label, "rows": described(project, page)}


def search(project: Project, words: str) -> dict[str, Any]:
    """Return the ``count`` of rows that have all the words, and a page of them, the open first.

    Rows that are yet to be drawn at random are only counted, as ``reserved``. To label some by
    their words would leave the others unlike the file.
    """
    wanted, texts = str(words).casefold().split(), project.rows.searched_texts
    usable = np.flatnonzero(project.is_usable).tolist()
    rows = [row for row in usable if all(word in texts[row] for word in wanted)]
    is_held = project.rows.is_reserved & project.are_open()
    page = [row for row in rows if row not in project.to_import and not is_held[row]]
    page.sort(key=lambda row: bool(project.is_labelled[row]))
    reserved = int(is_held[rows].sum())
    return {"count": len(rows), "reserved": reserved, "rows": described(project, page[:PAGE_ROWS])}


def groups(project: Project) -> dict[str, Any]:
    """Return ``groups`` of open rows that fit no label, each with its most typical rows."""
    rows = project.sample_of_open(SAMPLED_ROWS)
    batches = [project.embeddings.batch(rows)] if len(rows) else []
    return {
        "groups": [
            {
                "size": len(group["rows"]),
                "rows": described(project, rows[group["rows"][:GROUP_ROWS]].tolist()),
            }
            for group in labelling.discover(project.model, batches)["groups"]
        ]
    }


def doubts(project: Project) -> dict[str, Any]:
    """Return the labelled ``rows`` that the model doubts most, and the ``pairs`` it confuses."""
    with project.lock:
        model, random = project.model, np.random.default_rng(project.journal.last_step)
        rows = random.permutation(np.flatnonzero(project.is_labelled))[:SAMPLED_ROWS].tolist()
        labels = {row: project.labels_of(row) or [] for row in rows}
    batches = project.learner.batches(model, labels)
    pairs, page = Counter[tuple[Any, ...]](), list[dict[str, Any]]()
    for doubt in reports.suspects(model, batches, SAMPLED_ROWS):
        row = rows[doubt["row"]]
        given, guess = (
            k if model.multilabel else [k] for k in (doubt["label"], doubt["predicted"])
        )
        pairs.update(
            tuple(sorted([a, b])) for a in set(given) - set(guess) for b in set(guess) - set(given)
        )
        is_kept = project.decisions.marks.get(project.rows.keys[row]) == KEPT
        if len(page) < PAGE_ROWS and doubt["confidence"] >= DOUBTING and not is_kept:
            opinion = {"guess": sorted(guess), "confidence": doubt["confidence"]}
            page.append(project.rows.shown(row) | {"labels": given} | opinion)
    repeated = [[*pair, count] for pair, count in pairs.most_common(SHOWN_PAIRS) if count > 1]
    return {"rows": page, "pairs": repeated}


def image(project: Project, key: str) -> Reply:
    """Return a row's image as the encoder sees it. No file's own bytes are ever served."""
    examples, row = project.rows.examples, project.rows.position(key)
    if examples.kind is not IMAGE:
        raise HttpError(404, "These rows have no images.")
    picture, file = IMAGE.decoded(examples.inputs[row], examples.where(row)), BytesIO()
    picture.thumbnail((IMAGE_SIDE, IMAGE_SIDE))
    picture.save(file, "JPEG", quality=92)
    return Reply(file.getvalue(), media_type="image/jpeg")
