"""What a classifier tells without changing: its facts, its accuracy, and its reasons."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sumfit.data import Examples, in_groups, pieces_of
from sumfit.data.labels import labelled
from sumfit.encoders.adapted import TRAINED
from sumfit.encoders.kinds import ANY, CELLS, TEXT, VECTOR
from sumfit.encoders.texts import Text, all_fields
from sumfit.errors import SumfitError, whole_number
from sumfit.linalg import Array, Matrix, blocks, stack_rows
from sumfit.model.answers import PREDICT_ROWS, Answers, Predictor, estimate
from sumfit.model.ledger import Ledger
from sumfit.model.model import Model
from sumfit.model.records import ErrorCounts, total_privacy
from sumfit.operations.adjustments import MOST_SEEN
from sumfit.operations.removal import Removal
from sumfit.readouts.base import leads
from sumfit.sums.base import Label, Targets, label_set

BINS = 15
PRECISIONS = (0.9, 0.95, 0.99)

FOLDS = 5
"""Learned rows are judged by the model less a part of them, which is at most one in this many."""
HELD_ROWS = 2**15

STRAY = 0.02
"""A class with under this share of another's rows may be its misspelling, and casts no doubt."""
NOTABLE_WEIGHT = 0.25
"""A word is worth showing if it weighs at least this share of what the weightiest does."""
MOST_SPANS = 48
"""Each costs an embedding, so in a text of more words than this they are left out in runs."""
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"  # Japanese and Chinese, where each sign is a word
_LETTERS = rf"[^\s!-/:-@\[-`{{-~\u2000-\u206f\u3000-\u303f\uff01-\uff0f{_UNSPACED}]+"
_WORD = re.compile(rf"[{_UNSPACED}]|{_LETTERS}(?:['\u2019-]{_LETTERS})*")


def outline(model: Model) -> dict[str, Any]:
    """Return, for JSON, the rows, each class's count, the retired labels, width and tasks."""
    return {
        "rows": model.rows,
        "classes": {k: count for k, count in model.counts.items() if k not in model.retired},
        "retired": sorted(model.retired),
        "width": model.sums.width,
        "tasks": model.tasks,
    }


def task_facts(model: Model) -> dict[str, Any]:
    """Return, for JSON, each task's rows, share of the weight and width, and the rules."""
    widths = {name: model.learned.tasks[name].sums.width for name in model.tasks}
    by_task = {"tasks": model.tasks, "preferences": model.preferences, "widths": widths}
    return by_task | model.rules.record()


def info(model: Model) -> dict[str, Any]:
    """Return, for JSON, all that ``sumfit info`` shows. That takes a solve."""
    calibration = model.metadata.calibration
    checks = "checked" if model.lists_every_row else "needs force"
    return outline(model) | {
        "method": model.settings.method,
        "budget": model.settings.budget,
        "seed": model.seed,
        **model.rules.record(),
        "dim": model.dim,
        "encoder": model.encoder and model.encoder.name,
        "adapted": model.adaptation
        and {"rows": model.adaptation.rows, "learned": model.ledger.trained > 0},
        "input": (model.reads or VECTOR).name,
        "numbers": model.numbers_are,
        "columns": model.columns,
        "forget": checks if model.sums.can_forget else "refused",
        "can_erase": model.sums.can_forget and model.finds_inputs,
        "receipts": model.receipts._asdict(),
        "multilabel": model.multilabel,
        "prior": model.prior,
        "estimate": estimate(model)._asdict(),
        "descriptions": dict(model.metadata.descriptions),
        "calibration_rows": calibration.familiarities.size if calibration else 0,
        "corrections": len({c.subject for c in model.metadata.corrections}),
        "private": model.settings.is_private,
        "privacy": total_privacy(model.metadata.spends),
        "laws": list(model.sums.laws),
        "digest": model.digest(),
    }


def evaluate(model: Model, parts: Iterable[Examples]) -> dict[str, Any]:
    """Measure accuracy on labelled rows. Those of a class that the model lacks count as wrong.

    The baseline always answers the class that the model has most rows of. With several labels
    to a row, an answer is accurate only if they are all right.
    """
    actual, said, right = Counter[Label](), Counter[Label](), Counter[Label]()
    confused: Counter[tuple[Label, Label]] = Counter()
    predictor, ledger = Predictor.of(model), Ledger(bound=model.ledger.bound)
    confidences, hits = [], list[bool]()
    commonest, guessed, trained = model.classes[model.class_counts.argmax()], 0, 0
    for part in pieces_of(parts, predictor.piece_rows):
        x = model.embed(part)
        answers = predictor.answer_vectors(x, part.where)
        truths = labelled(part, model.labels, model.multilabel).labels or []
        ledger = ledger.plus(Ledger.of(model.sums.prepare(x)[1], Targets.of(truths)))
        trained += int(np.sum(model.exposure(x) == TRAINED))
        for truth, guess in zip(map(label_set, truths), answers.label_sets(), strict=True):
            guessed += truth == {commonest}
            actual.update(truth)
            said.update(guess)
            right.update(truth & guess)
            confused.update((a, b) for a in truth - guess for b in guess - truth)
            hits.append(truth == guess)
        confidences.append(answers.confidence())
    confidence, is_right = np.concatenate(confidences), np.array(hits)
    where = np.minimum(confidence * BINS, BINS - 1).astype(int)
    # Each bin's rows, their confidence, and how many were right.
    bins = np.array([np.bincount(where, weights, BINS) for weights in (None, confidence, is_right)])
    classes = {
        label: {
            "rows": actual[label],
            "precision": right[label] / max(said[label], 1),
            "recall": right[label] / actual[label],
            "f1": 2 * right[label] / (actual[label] + said[label]),
        }
        for label in sorted(actual)
    }
    rows, worst = bins[0].sum(), sorted(confused, key=lambda pair: (-confused[pair], pair))[:10]
    return {
        "accuracy": bins[2].sum() / rows,
        "baseline": {"label": commonest, "accuracy": guessed / rows},
        "learned_share": model.ledger.repeated_share(ledger),
        "adapted_share": trained / rows,
        "micro_f1": 2 * right.total() / max(actual.total() + said.total(), 1),
        "macro_f1": sum(figures["f1"] for figures in classes.values()) / max(len(classes), 1),
        "calibration_error": None if model.multilabel else np.abs(bins[1] - bins[2]).sum() / rows,
        "automation": automation(confidence, is_right),
        "rows": int(rows),
        "unknown_labels": sorted(set(actual) - set(model.classes)),
        "classes": classes,
        "confused": [{"label": a, "predicted": b, "rows": confused[a, b]} for a, b in worst],
        "reliability": [
            {"rows": int(count), "confidence": total / count, "accuracy": hits / count}
            for count, total, hits in ([] if model.multilabel else bins.T.tolist())
            if count
        ],
    }


def automation(
    confidence: Array, right: Array, wanted_precisions: Sequence[float] = PRECISIONS
) -> list[dict[str, Any]]:
    """Return, at each precision, the share of these rows that could be answered.

    ``share`` is that at the best threshold in hindsight. ``promised`` is about what a calibration
    on them would answer, with its guarantee.
    """
    order, counts = np.argsort(-confidence, kind="stable"), ErrorCounts.of(confidence, right)
    ends = np.flatnonzero(np.diff(confidence[order], append=-1)) + 1  # since ties go together
    precisions = np.cumsum(right[order])[ends - 1] / ends
    return [
        {
            "precision": wanted,
            "share": float(ends[precisions >= wanted].max(initial=0) / len(right)),
            "promised": counts.share_answered(wanted),
        }
        for wanted in wanted_precisions
    ]


def suspects(model: Model, parts: Iterable[Examples], count: int) -> list[dict[str, Any]]:
    """Return the wrongly answered rows whose labels the model finds least likely.

    A row that it has learned would vouch for itself, so it is judged with that row forgotten.
    """
    count = whole_number("number of suspects", count, 1, 2**62)
    found, start = list[dict[str, Any]](), 0
    for group in in_groups(pieces_of(parts, PREDICT_ROWS), HELD_ROWS):
        found += _doubted_rows(model, start, group)
        found = heapq.nsmallest(count, found, key=lambda row: (row["probability"], row["row"]))
        start += sum(map(len, group))
    return found


def _doubted_rows(model: Model, start: int, group: list[Examples]) -> Iterator[dict[str, Any]]:
    """Yield a record of each row of a group that the model answers otherwise than its label."""
    x = stack_rows(list(map(model.embed, group)))
    counts = model.counts
    places = [(part, row) for part in group for row in range(len(part))]
    labels = [k for p in group for k in labelled(p, model.labels, model.multilabel).labels or []]
    for rows, judge in _unbiased_judges(model, x, labels):
        for some in np.array_split(rows, -(-len(rows) // PREDICT_ROWS)):
            answers = Predictor.of(judge).answer_vectors(x[some])
            chances = _chances_of(answers, [labels[row] for row in some])
            found = zip(some.tolist(), answers.best().tolist(), answers.confidence(), strict=True)
            for (row, answer, confidence), chance in zip(found, chances, strict=True):
                (part, place), label = places[row], labels[row]
                if label_set(label) == label_set(answer):
                    continue
                if not model.multilabel and counts[answer] < STRAY * counts.get(label, 0):
                    continue
                is_shown = part.kind not in (VECTOR, CELLS)
                yield {
                    "row": start + row,
                    "place": part.where(place),
                    "input": part.kind.shown(part.inputs[place]) if is_shown else None,
                    "label": list(label) if model.multilabel else label,
                    "probability": chance,
                    "predicted": answer,
                    "confidence": float(confidence),
                }


def _unbiased_judges(model: Model, x: Matrix, labels: list[Label]) -> Iterator[tuple[Array, Model]]:
    """Yield groups of rows, each with the model less those rows, as far as it can tell."""
    prints = model.sums.prepare(x)[1]
    distinct, inputs = np.unique(prints, return_inverse=True)
    learned = model.ledger.lists(prints, model.multilabel) & model.sums.can_forget
    folds = -(-FOLDS * int(learned.sum()) // max(model.rows, 1))
    # Each label's inputs are dealt out in turn, and all the copies of one go together.
    turns = np.empty(len(distinct), int)
    turns[inputs[np.argsort(list(map(str, labels)), kind="stable")]] = np.arange(len(inputs))
    fold_of = np.where(learned, turns[inputs] % min(max(folds, 1), FOLDS), -1)
    for fold in np.unique(fold_of):
        rows, judge = np.flatnonzero(fold_of == fold), model
        if fold >= 0:
            removal = Removal(model)
            removal.remove_all_copies(*removal.prepare(x[rows]))
            judge = replace(model, timeline=removal.timeline)
            judge = judge.with_only([*judge.tasks])
        if judge.classes:
            yield rows, judge


def _chances_of(answers: Answers, labels: list[Label]) -> list[float]:
    """Return each row's probability of its given labels. It is 0 where the model lacks one."""
    column = {label: place for place, label in enumerate(answers.classes.tolist())}
    wanted, chosen = list(map(label_set, labels)), np.zeros(answers.logits.shape, bool)
    for mask, row in zip(chosen, wanted, strict=True):
        mask[[column[label] for label in row if label in column]] = True
    is_known = [row <= column.keys() for row in wanted]
    return np.where(is_known, answers.probability_of(chosen), 0.0).tolist()


class Span(NamedTuple):
    """A run of characters in one field of a text."""

    field: int
    start: int
    end: int


def explain(predictor: Predictor, examples: Examples) -> list[dict[str, Any]]:
    """Return each text's ``label``, ``runner_up`` and ``words``, by the lead lost without each.

    In a multi-label model, the likeliest label is weighed against its own absence. Raises
    unless the model reads text.
    """
    if not len(examples):
        return []
    if examples.kind not in (TEXT, ANY) or predictor.reads not in (TEXT, ANY):
        raise SumfitError("Only texts can be explained. Give texts to a model that reads them.")
    if len(predictor.classes) < 2 and not predictor.multilabel:
        raise SumfitError("The model has one class, so no runner-up. Learn another first.")
    TEXT.check(examples.inputs, examples.where)
    logits = predictor.answers(examples).logits
    return [_explain_one(predictor, *row) for row in zip(examples.pieces(1), logits, strict=True)]


def _explain_one(predictor: Predictor, row: Examples, logits: Any) -> dict[str, Any]:
    """Explain one text's logits, by predicting it again without each span."""
    (item,), names = row.inputs, row.fields
    fields = all_fields(item)
    spans, classes = _spans(fields), predictor.classes.tolist()
    best, *rival = np.argsort(-logits, kind="stable")[: 1 if predictor.multilabel else 2]

    def without(span: Span) -> Text:
        left, text = list(fields), fields[span.field]
        left[span.field] = f"{text[: span.start].rstrip()} {text[span.end :].lstrip()}".strip()
        return left[0] if isinstance(item, str) else tuple(left)

    beside = None if row.beside is None else row.beside.repeat(len(spans), axis=0)
    texts = list(map(without, spans))
    shortened = Examples(TEXT, texts, columns=row.columns, file=row.file, beside=beside)
    losses = logits - predictor.answers(shortened).logits
    weights = losses[:, best] - losses[:, rival].sum(axis=1)
    words: list[dict[str, Any]] = [
        {"word": fields[span.field][span.start : span.end], "weight": weight, **span._asdict()}
        | ({"field": names[span.field]} if len(names) == len(fields) else {})
        for span, weight in zip(spans, weights.tolist(), strict=True)
    ]
    words.sort(key=lambda word: -word["weight"])
    runner_up = classes[rival[0]] if rival else None
    return {"label": classes[best], "runner_up": runner_up, "words": words}


def _spans(fields: tuple[str, ...]) -> list[Span]:
    """Return the spans to leave out in turn: single words, or in a long text runs of them."""
    spans = []
    for field, text in enumerate(fields):
        words = [word.span() for word in _WORD.finditer(text)]
        most = max(MOST_SPANS // len(fields), 1)
        for run in blocks(len(words), max(-(-len(words) // most), 1)):
            spans.append(Span(field, words[run][0][0], words[run][-1][1]))
    return spans


LEAST_INPUTS = 100
"""The accuracy on fewer is too much a matter of chance."""
LOSE, MOST_LOST = 0.05, 0.2
"""Inputs are out of scope if abstaining at the first share would lose more than the second."""
# The rest were chosen on held-out training rows, learned at random and as chosen for labelling.
MOST_LEAD = 1.15
"""Inputs that lead by more than this times what the learned rows would are much easier."""
MOST_SINGLES = 0.05
"""By Good and Turing, the share of rows that are alone in their class is that of unseen classes."""
_CALIBRATE = "Calibrate on labelled rows drawn at random from these"


def estimate_on(model: Model, batches: Iterable[Examples]) -> dict[str, Any]:
    """Return, for JSON, the ``accuracy`` to expect on these inputs, or None and ``why_not``.

    The figure is the mean confidence on them. Most of the work is telling when that would mislead.
    """
    predictor, totals = Predictor.of(model), defaultdict[str, float](float)
    for piece in pieces_of(batches, predictor.piece_rows):
        x = model.embed(piece)
        answers, prints = predictor.answer_vectors(x, piece.where), model.sums.prepare(x)[1]
        is_lost = answers.trust() < 1
        if predictor.calibration or answers.typicality is not None:
            is_lost |= answers.out_of_scope(LOSE)
        totals["inputs"] += len(piece)
        totals["confidence"] += answers.confidence().sum()
        totals["lead"] += leads(answers.logits).sum()
        totals["lost"] += is_lost.sum()
        totals["checkable"] += model.ledger.covers(prints).sum()
        totals["learned"] += model.ledger.lists(prints, model.multilabel).sum()
    why_not = _reason_to_doubt(model, totals)
    accuracy = None if why_not else float(totals["confidence"] / totals["inputs"])
    return estimate(model)._replace(accuracy=accuracy, why_not=why_not)._asdict()


def _reason_to_doubt(model: Model, totals: Mapping[str, float]) -> str | None:
    """Return why mean confidence may be far from the accuracy, given totals over the inputs."""
    inputs, learned = totals["inputs"], totals["learned"] / max(totals["checkable"], 1)
    calibration, predictor = model.metadata.calibration, Predictor.of(model)
    if model.multilabel:
        return "it needs one label a row"
    if inputs < LEAST_INPUTS:
        return f"it needs at least {LEAST_INPUTS} inputs"
    if learned > MOST_SEEN:
        return f"the model has learned {learned:.0%} of these inputs"
    if (lost := totals["lost"] / inputs) > MOST_LOST:
        return f"{lost:.0%} of these inputs are unlike those that the model knows"
    if calibration and calibration.sharpening:
        return None
    if (model.class_counts <= 1).sum() > MOST_SINGLES * model.rows:
        return "many classes have one row or none, so these inputs may well be of yet others"
    usual = predictor.readout.usual_lead()
    if usual is None or estimate(model).why_not:
        return f"this model's sums cannot tell how well its confidence holds. {_CALIBRATE}"
    if totals["lead"] / inputs > MOST_LEAD * usual:
        return f"the learned rows seem much harder than these inputs. {_CALIBRATE}"
    return None
