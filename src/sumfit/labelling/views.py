"""The calls of the page that change nothing: rows to show, the accuracy, and the export."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from io import BytesIO
from typing import Any, NamedTuple, Self

import numpy as np

from sumfit import writing
from sumfit.data.columns import EXPORTED_COLUMNS
from sumfit.encoders.kinds import IMAGE, TEXT
from sumfit.errors import SumfitError, fraction
from sumfit.labelling.journal import FILE, KEPT, SKIPPED, UNTICKED
from sumfit.labelling.project import Project
from sumfit.linalg import Array, blocks
from sumfit.model.answers import PREDICT_ROWS, Predictor
from sumfit.model.records import ErrorCounts
from sumfit.operations import labelling, reports
from sumfit.sums.base import Label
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


# The accuracy that the checks show, and the export

LEAST_CHECKS = 20
Z = 1.96
"""At so many standard errors, the interval holds the accuracy 95 times in 100."""
CURVE_POINTS = 60
_WRITERS = {"csv": writing.write_csv_file, "xlsx": writing.write_xlsx_file}


class Checks(NamedTuple):
    """For each check, oldest first: the model's rows, its confidence, and whether it was right.

    A check is a row that was drawn at random, and that the model answered before it learned it. So
    it tests the model of that moment. Only the latest checks count: those since the model had half
    of its present rows, and at least ``LEAST_CHECKS``. Of ``n`` checks, a share ``p`` were right,
    and the interval is Wilson's:

        (p + z^2 / 2n  ±  z sqrt(p (1 - p) / n + z^2 / 4n^2)) / (1 + z^2 / n)

    The model has gone on learning since, and errors fall at most about as the root of the rows. So
    the error at the upper end is multiplied by ``sqrt(the checks' mean rows / the present rows)``.
    """

    rows: Array
    confidence: Array
    is_right: Array

    @classmethod
    def of(cls, project: Project) -> Self:
        """Return the checks of the file's rows.

        A guess must match the first answer and the present one. Review offers only answers that the
        model doubts, so taking its suggestions must not raise the accuracy.
        """
        with project.lock:
            labels, checks = project.decisions.labels, project.decisions.checks
            found = sorted(
                (c["rows"], key, c["confidence"], c["guess"] == c["answer"] == labels[key])
                for key, c in checks.items()
                if key in labels and key in project.rows.positions
            )
        return cls(*(np.array([each[n] for each in found]) for n in (0, 2, 3)))

    def latest(self, rows: int) -> Self:
        """Return the checks that count for the model when it had this many rows."""
        end = int(self.rows.searchsorted(rows, "right"))
        start = min(int(self.rows.searchsorted(rows / 2)), max(end - LEAST_CHECKS, 0))
        return type(self)(*(part[start:end] for part in self))

    def accuracy(self, rows: int) -> dict[str, float] | None:
        """Return the ``accuracy``, ``low`` and ``high`` at this many rows, or None if too few."""
        if (n := len(self.rows)) < LEAST_CHECKS:
            return None
        p = float(self.is_right.mean())
        centre, half = p + Z**2 / (2 * n), Z * (p * (1 - p) / n + (Z / n / 2) ** 2) ** 0.5
        low, high = ((centre + side * half) / (1 + Z**2 / n) for side in (-1, 1))
        high = 1 - (1 - high) * float(self.rows.mean() / max(rows, 1)) ** 0.5
        return {"accuracy": p, "low": low, "high": high}

    def errors(self) -> ErrorCounts | None:
        """Return the errors at each level of confidence, or None if they are few."""
        are_few = len(self.rows) < LEAST_CHECKS
        return None if are_few else ErrorCounts.of(self.confidence, self.is_right)


def results(project: Project, precision: float = 0.9) -> dict[str, Any]:
    """Return the accuracy, its ``curve``, and how much can be automated at this precision."""
    everything, rows = Checks.of(project), project.model.rows
    checks, precision = everything.latest(rows), fraction("precision", precision)
    sizes = np.unique(everything.rows[LEAST_CHECKS - 1 :]).tolist()
    sizes = [*sizes[:: len(sizes) // CURVE_POINTS + 1], rows]
    curve = [(size, everything.latest(size).accuracy(size)) for size in sorted(set(sizes))]
    reserved = np.flatnonzero(project.rows.is_reserved).tolist()
    marks = [project.decisions.marks.get(project.rows.keys[row]) for row in reserved]
    found: dict[str, Any] = {
        "checks": len(checks.rows),
        "leastChecks": LEAST_CHECKS,
        "skippedChecks": marks.count(SKIPPED),
        "checksLeft": int(project.are_open()[reserved].sum()),
        "accuracy": checks.accuracy(rows),
        "curve": [{"rows": size, **point} for size, point in curve if point],
        "automation": None,
    }
    if errors := checks.errors():
        (found["automation"],) = reports.automation(*checks[1:], [precision])
        found["automation"]["checksNeeded"] = errors.rows_needed(precision)
    return found


def export(project: Project, form: str, precision: float = 0.9) -> Reply:
    """Return the file as ``csv`` or ``xlsx``, with its labels and the model's predictions."""
    if form not in _WRITERS:
        raise SumfitError("Export as csv or xlsx.")
    errors = Checks.of(project).latest(project.model.rows).errors()
    most_doubt = errors.most_doubt(fraction("precision", precision)) if errors else -1
    file = BytesIO()
    _WRITERS[form](_exported_table(project, most_doubt), file)
    return Reply(file.getvalue(), media_type="application/octet-stream")


def _exported_table(project: Project, most_doubt: float) -> Iterator[list[Any]]:
    """Yield the header and the rows. A row has either a label or a prediction, never both.

    The labels take the place of the file's own, if it has one column of those.
    """
    rows, several = project.rows, project.model.multilabel
    with project.lock:
        labels, sources = dict(project.decisions.labels), dict(project.decisions.sources)
        for row in project.to_import:
            labels[rows.keys[row]], sources[rows.keys[row]] = project.label_in_file(row), FILE

    def as_cell(given: list[Label] | None) -> Any:
        if given is None:
            return None
        return json.dumps(given, ensure_ascii=False) if several else given[0]

    is_unlabelled = np.array([labels.get(key) is None for key in rows.keys])
    unlabelled = np.flatnonzero(is_unlabelled & project.is_usable & project.embeddings.is_ready)
    model, predictions = project.tuned_model(), {}
    for some in (unlabelled[block] for block in blocks(len(unlabelled), PREDICT_ROWS)):
        if answers := project.answers(some, model):
            pairs = zip(some.tolist(), answers.label_sets(), answers.confidence(), strict=True)
            for row, guess, confidence in pairs:
                is_sure = "yes" if 1 - confidence <= most_doubt else "no"
                predictions[row] = [as_cell(sorted(guess)), f"{confidence:.4g}", is_sure]

    header = rows.header or ["input"]
    replaced = [*rows.label_columns] if len(rows.label_columns) == 1 else []
    added = [*(replaced or ["label"]), *EXPORTED_COLUMNS]
    if set(EXPORTED_COLUMNS) <= set(header):  # the file is itself an export
        replaced += EXPORTED_COLUMNS
    kept = [n for n, name in enumerate(header) if name not in replaced]
    yield writing.extended_header([header[n] for n in kept], added)
    for row, (key, cells) in enumerate(zip(rows.keys, rows.all_cells(), strict=True)):
        if (given := labels.get(key)) is not None:
            ours = [as_cell(given), "file" if sources[key] == FILE else "person", None, None, None]
        else:
            ours = [None, "model", *predictions[row]] if row in predictions else [None] * 5
        yield [*(cells[n] for n in kept), *ours]
