"""Which words carried an answer: how much of its lead goes when each is left out."""

import re
from typing import Any, NamedTuple

import numpy as np

from sumfit.core.arrays import blocks
from sumfit.data.examples import Examples
from sumfit.encoders.kinds import ANY, TEXT
from sumfit.encoders.texts import Text, all_fields
from sumfit.errors import SumfitError
from sumfit.model.answers import Predictor

MOST_SPANS = 48
"""Each costs an embedding, so in a text of more words than this they are left out in runs."""

_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"  # Japanese and Chinese, where each sign is a word
_LETTERS = rf"[^\s!-/:-@\[-`{{-~\u2000-\u206f\u3000-\u303f\uff01-\uff0f{_UNSPACED}]+"
_WORD = re.compile(rf"[{_UNSPACED}]|{_LETTERS}(?:['\u2019-]{_LETTERS})*")


class Span(NamedTuple):
    field: int
    start: int
    end: int


def explain(predictor: Predictor, examples: Examples) -> list[dict[str, Any]]:
    """For each input its ``label``, the ``runner_up``, and its ``words``, the weightiest first.

    In a multi-label model, the likeliest label is weighed against its own absence.
    """
    if not len(examples):
        return []
    if examples.kind not in (TEXT, ANY) or predictor.reads not in (TEXT, ANY):
        raise SumfitError("Only texts can be explained. Give texts to a model that reads them.")
    if len(predictor.classes) < 2 and not predictor.multilabel:
        raise SumfitError("The model has one class, so no runner-up. Learn another first.")
    TEXT.check(examples.inputs, examples.where)
    logits = predictor.answers(examples).logits
    return [_explained(predictor, *row) for row in zip(examples.pieces(1), logits, strict=True)]


def _explained(predictor: Predictor, row: Examples, logits: Any) -> dict[str, Any]:
    (item,), names = row.inputs, row.fields
    fields = all_fields(item)
    spans, classes = _spans(fields), predictor.classes.tolist()
    best, *rival = np.argsort(-logits, kind="stable")[: 1 if predictor.multilabel else 2]

    def without(span: Span) -> Text:
        own, text = list(fields), fields[span.field]
        own[span.field] = f"{text[: span.start].rstrip()} {text[span.end :].lstrip()}".strip()
        return own[0] if isinstance(item, str) else tuple(own)

    beside = None if row.beside is None else row.beside.repeat(len(spans), axis=0)
    shortened = Examples(
        TEXT, list(map(without, spans)), columns=row.columns, file=row.file, beside=beside
    )
    losses = logits - predictor.answers(shortened).logits
    weights = losses[:, best] - losses[:, rival].sum(axis=1)
    words = [
        {"word": fields[span.field][span.start : span.end], "weight": weight, **span._asdict()}
        | ({"field": names[span.field]} if len(names) == len(fields) else {})
        for span, weight in zip(spans, weights.tolist(), strict=True)
    ]
    return {
        "label": classes[best],
        "runner_up": classes[rival[0]] if rival else None,
        "words": sorted(words, key=lambda word: -word["weight"]),
    }


def _spans(fields: tuple[str, ...]) -> list[Span]:
    spans = []
    for field, text in enumerate(fields):
        words, most = (
            [word.span() for word in _WORD.finditer(text)],
            max(MOST_SPANS // len(fields), 1),
        )
        for run in blocks(len(words), max(-(-len(words) // most), 1)):
            spans.append(Span(field, words[run][0][0], words[run][-1][1]))
    return spans
