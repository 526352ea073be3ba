"""The requests that save nothing, and above all predictions, of which small ones share work."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from threading import Lock

import numpy as np

from sumfit.data.examples import Examples
from sumfit.encoders.kinds import TEXT, VECTOR
from sumfit.errors import SumfitError
from sumfit.limits import MAX_REQUEST_EXPLANATIONS
from sumfit.model.answers import Answers, Predictor
from sumfit.operations import (
    Access,
    reports,
)
from sumfit.pareto.answers import ParetoPredictor
from sumfit.server.jobs import Job, ServedStore, call_operation, or_error_reply
from sumfit.server.messages import Predict
from sumfit.store.shared import AnyPredictor
from sumfit.web import Reply, as_json

SMALL_INPUTS, SMALL_CHARS, SMALL_SCORES = 32, 2000, 2**15
"""A prediction past any of these is no small one. Scores are inputs times classes, or times a
Pareto model's weights."""
_SCORING, SCORING_PATIENCE_SECONDS = Lock(), 0.02
"""Scoring is many short calls, so two threads at it would mostly pass the interpreter lock around.
They take turns, but none waits long for one that is working out a new readout's classes."""


def answer(store: ServedStore, job: Job) -> Reply:
    """Return the reply to a job that saves nothing."""
    if job.route == "streams":
        return Reply.of({"streams": list(filter(job.grant.covers, store))})
    if job.route == "download":
        return Reply(store.read(job.stream), media_type="application/octet-stream")
    if job.route == "delete":
        store.delete(job.stream)
        return Reply.of({"deleted": job.stream})
    body = job.parsed_body()
    if job.route == "predict":
        predictor = store.version_and_predictor(job.stream)[1]
        return _Prediction(predictor, body, body.examples(predictor.reading)).reply()
    if Access.NEEDS_NO_STREAM in job.access and job.stream not in store:
        model = store.blank_model(store.settings)
        model = model.with_backbone(store.offered.choose(body.examples(model.reading).kind, None))
    else:
        model = store.version_and_model(job.stream)[1]
    found = call_operation(job.route, model, body)
    return Reply.of(found, inputs=len(getattr(body, "inputs", ())))


class NotAnswered(Enum):
    """Why a prediction was not answered among the small ones."""

    UNSOLVED = auto()
    TOO_LARGE = auto()


@dataclass
class _Prediction:
    """A request to predict, on its way to a reply."""

    predictor: AnyPredictor
    body: Predict
    examples: Examples
    answers: Answers | None = None
    """Its answers, if those were worked out together with other requests'."""

    def reply(self) -> Reply:
        """Return the reply. It is made piece by piece, so that not all logits are held at once."""
        body, parts = self.body, []
        if isinstance(self.predictor, ParetoPredictor):
            if body.explain or {body.abstain, body.coverage, body.precision} != {None}:
                raise SumfitError("A Pareto model takes only inputs and top. Leave the rest out.")
            predictions = self.predictor.records(self.examples, body.top)
            return Reply.of({"predictions": predictions}, inputs=len(self.examples))
        if body.explain and len(self.examples) > MAX_REQUEST_EXPLANATIONS:
            raise SumfitError(f"Ask for at most {MAX_REQUEST_EXPLANATIONS} explanations at a time.")
        for piece in self.examples.pieces(self.predictor.piece_rows):
            answers = self.answers or self.predictor.answers(piece)
            records = answers.records(body.top, body.abstain, body.coverage, body.precision)
            if body.explain:
                explained = zip(records, reports.explain(self.predictor, piece), strict=True)
                records = [record | {"explanation": why} for record, why in explained]
            parts.append(as_json(records)[1:-1])  # without the brackets of the list
        notes = self.predictor.notes_on(self.examples, body.precision)
        if parts and self.examples.kind is VECTOR and not self.predictor.takes_cells:
            notes += answers.notes_on_vectors()  # of the last piece
        ending = b',"notes":%s}' % as_json(notes) if notes else b"}"
        text = b'{"predictions":[%s]%s' % (b",".join(parts), ending)
        return Reply(text, inputs=len(self.examples))


def predict_small(
    store: ServedStore,
    jobs: Sequence[tuple[Job, AnyPredictor | None]],
    count_texts: Callable[[int], None],
) -> list[Reply | NotAnswered]:
    """Answer those predictions that are small, and whose predictors are given or cached.

    Texts share a call to their encoder, whose size goes to ``count_texts``, and a stream's inputs
    share a pass over its readout. If a shared step fails, each goes on alone to meet its own error.
    """
    cached = cache(store.cached)
    parsed = [or_error_reply(_parse_if_small, job, given, cached) for job, given in jobs]
    by_encoder, by_predictor = defaultdict(list), defaultdict(list)
    for small in parsed:
        if isinstance(small, _Prediction):
            if isinstance(small.predictor, Predictor):
                by_predictor[small.predictor].append(small)
            if small.examples.kind is small.predictor.reads:
                by_encoder[str(small.predictor.encoder)].append(small)
    for group in by_encoder.values():
        count_texts(sum(len(small.examples) for small in group))
        with suppress(Exception):
            _embed_together(group)
    has_turn = _SCORING.acquire(timeout=SCORING_PATIENCE_SECONDS)
    try:
        for predictor, group in by_predictor.items():
            with suppress(Exception):
                _score_together(predictor, group)
        return [or_error_reply(p.reply) if isinstance(p, _Prediction) else p for p in parsed]
    finally:
        if has_turn:
            _SCORING.release()


def _parse_if_small(
    job: Job, predictor: AnyPredictor | None, cached: Callable[[str], AnyPredictor | None]
) -> _Prediction | NotAnswered:
    """Parse a prediction and find its predictor, or else say why it is not to be answered here."""
    body = job.parsed_body()
    if len(body.inputs) > SMALL_INPUTS or body.explain:
        return NotAnswered.TOO_LARGE
    predictor = predictor or cached(job.stream)
    if predictor is None:
        return NotAnswered.UNSOLVED
    examples = body.examples(predictor.reading)
    chars = sum(map(examples.kind.chars, examples.inputs)) if examples.kind is TEXT else 0
    scores = len(examples) * (
        predictor.fit.slopes.size
        if isinstance(predictor, ParetoPredictor)
        else len(predictor.classes)
    )
    is_remote = examples.kind is TEXT and predictor.encoder and predictor.encoder.is_service
    if examples.kind.is_slow or is_remote or chars > SMALL_CHARS or scores > SMALL_SCORES:
        return NotAnswered.TOO_LARGE
    return _Prediction(predictor, body, examples)


def _embed_together(group: list[_Prediction]) -> None:
    """Set the embeddings of predictions that have one encoder, with one call to it."""
    encoder, device = group[0].predictor.encoder, group[0].predictor.device
    assert encoder is not None
    x = encoder.embed([text for small in group for text in small.examples.inputs], device, str)
    for small in group:
        rows = len(small.examples)
        small.examples, x = replace(small.examples, encoder=encoder, embedded=x[:rows]), x[rows:]


def _score_together(predictor: Predictor, group: list[_Prediction]) -> None:
    """Set the answers of predictions that have one predictor, with one pass over its readout."""
    start = 0
    answers = predictor.answer_vectors(np.vstack([predictor.embed(p.examples) for p in group]))
    for small in group:
        small.answers = answers.take(slice(start, start + len(small.examples)))
        start += len(small.examples)
