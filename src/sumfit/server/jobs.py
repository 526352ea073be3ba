"""A request as a job, and doing it. Most jobs just call their operation in the table."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from sumfit.data import Examples
from sumfit.encoders.kinds import TEXT, VECTOR
from sumfit.errors import BusyError, QuotaError, SumfitError, format_size, listed
from sumfit.limits import MAX_REQUEST_COLUMNS, MAX_REQUEST_CORRECTIONS, MAX_REQUEST_EXPLANATIONS
from sumfit.model import Outcome
from sumfit.model.answers import Answers, Predictor
from sumfit.model.model import Model
from sumfit.model.tasks import sole_task
from sumfit.operations import (
    OPERATIONS,
    Access,
    AnyModel,
    Data,
    any_model_from,
    reports,
    syncing,
)
from sumfit.pareto import answers as pareto_answers
from sumfit.pareto.answers import ParetoPredictor
from sumfit.pareto.batches import by_task
from sumfit.pareto.model import ParetoModel, ParetoSettings
from sumfit.server.config import RECEIPT_BUDGETS, Config, Grant, OfferedEncoders
from sumfit.server.messages import BODIES, Answered, Correct, Describe, Learn, Pareto, Predict
from sumfit.storage.format import decode, reporting_damage
from sumfit.storage.places import Quota
from sumfit.store.shared import AnyPredictor, Change, KeyedRequest, SharedModels
from sumfit.sums import Settings
from sumfit.web import Reply, as_json


class Job(NamedTuple):
    """A request that has been let in, and whose body is not yet parsed."""

    route: str
    access: Access
    grant: Grant
    stream: str = ""
    body: bytes = b""
    idempotency_key: str | None = None
    force: bool = False

    def parsed_body(self) -> Any:
        """Return the body as its route's message, or None if the route takes no JSON."""
        return BODIES[self.route].parse(self.body) if self.route in BODIES else None


class ServedStore(SharedModels):
    """A store with a server's settings and encoders, which never waits long for another writer."""

    def __init__(
        self,
        config: Config,
        offered: OfferedEncoders,
        cache: int,
        before_saving: Callable[[], None] = lambda: None,
    ) -> None:
        self.offered, self.budget, self._announce_save = offered, config.budget_bytes, before_saving
        super().__init__(config.store, None, self.budget, config.memory, 0, config.device, cache)

    def check_budget(self, settings: Settings) -> Settings:
        """Return the settings, or raise if they pass the cap. A private model's have no budget."""
        if not settings.is_private and not 0 < (settings.budget or 0) <= self.budget:
            raise SumfitError(
                f"This server takes models with a budget of up to {format_size(self.budget)}. "
                "Give such a budget, or shrink the model."
            )
        return settings

    def check_receipts(self, model: Model, before: int = 0) -> None:
        """Raise if a model's receipts have grown past the cap from the bytes that they took."""
        if model.receipts.bytes > max(cap := RECEIPT_BUDGETS * self.budget, before):
            raise QuotaError(
                f"This server keeps at most {format_size(cap)} of receipts in a stream. Erase some "
                "rows, learn without IDs, or start the server with a larger budget."
            )

    def _before_saving(self) -> None:
        """Tell the server that a write is about to be committed."""
        self._announce_save()

    def _on_long_wait(self) -> None:
        """Give up on a stream that another writer has, so that this process can serve others."""
        raise BusyError("Another writer has the stream.")


def call_operation(name: str, model: AnyModel, body: Any) -> Any:
    """Call an operation of the table on a model, with the rows and arguments in a body."""
    operation = OPERATIONS[name]
    function = operation.function_for(model)
    if isinstance(body, Answered):
        body.check_answers(model)
    arguments = body.values_given(operation.arguments) if body else {}
    if operation.data is Data.NONE:
        return function(model, **arguments)
    rows = body.inputs and [body.examples(model.reading)]
    return function(model, rows, **arguments)


def or_error_reply(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return a call's result or, if it raises, the reply for that. So one job fails no other."""
    try:
        return function(*arguments)
    except Exception as error:
        return Reply.of_error(error)


# Jobs that save nothing. Small predictions share their work.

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


# Jobs that change a stream

_PARETO_FIELDS = {*Answered.model_fields, "task", "pareto", "backbone", "columns"}
"""What a request to learn may set for a Pareto model."""


class _Write(NamedTuple):
    """A job with its parsed body, and the change that it asks for."""

    job: Job
    body: Any
    change: Change

    def reply(self, done: Outcome[Any] | Exception) -> Reply:
        """Return the reply that tells how the change went, and how the stream now stands."""
        if isinstance(done, Exception):
            return Reply.of_error(done)
        outline: Any = reports.outline if isinstance(done.model, Model) else pareto_answers.outline
        operation, facts = OPERATIONS[self.job.route], outline(done.model)
        inputs = 0 if done.facts["replayed"] else len(getattr(self.body, "inputs", None) or ())
        if done.facts["replayed"] and operation.facts_on_retry:
            arguments = self.body.values_given(operation.arguments)
            facts |= operation.facts_on_retry(done.model, **arguments)
        return Reply.of(facts | done.facts | {"notes": list(done.notes)}, inputs=inputs)


def write(store: ServedStore, jobs: Sequence[Job], quotas: Sequence[Quota]) -> list[Reply]:
    """Make several writes to one stream, save it once, and return a reply for each."""
    writes = [or_error_reply(_parse_write, store, job) for job in jobs]
    changes = [parsed.change for parsed in writes if isinstance(parsed, _Write)]
    results = iter(store.apply(jobs[0].stream, changes, quotas) if changes else [])
    return [w.reply(next(results)) if isinstance(w, _Write) else w for w in writes]


def _parse_write(store: ServedStore, job: Job) -> _Write:
    """Parse a job's body, and make of it a change that carries the job's idempotency key."""
    body = job.parsed_body()
    change = _WRITE_HANDLERS.get(job.route, _plain_change)(store, job, body)
    if job.idempotency_key is not None:
        content = job.body
        with suppress(ValueError, RecursionError):  # a retry may order or space its JSON otherwise
            content = json.dumps(json.loads(content), sort_keys=True).encode()
        request = KeyedRequest(job.idempotency_key, job.route.encode() + content)
        change = change._replace(request=request)
    return _Write(job, body, change)


def _plain_change(store: ServedStore, job: Job, body: Any) -> Change:
    """Return the change that only calls the route's operation in the table."""
    create = store.settings if Access.CREATES in job.access else None
    return Change(lambda model: call_operation(job.route, model, body), create)


def _change_to_learn(store: ServedStore, job: Job, body: Learn) -> Change:
    """Return the change that applies the body's encoder, settings and rules, and learns its rows.

    Raises at once if the budget is over the server's cap.
    """

    def learn(model: AnyModel) -> Outcome[Any]:
        body.check_answers(model)
        model = model.with_asked_columns(body.columns)
        examples = body.examples(model.reading)
        if model.blank or body.backbone:
            model = model.with_backbone(store.offered.choose(examples.kind, body.backbone))
        if isinstance(model, ParetoModel):
            return _learn_pareto(model, examples, body)
        return _learn_classifier(store, model, examples, body)

    if body.pareto or body.targets:
        given = (body.pareto or Pareto()).model_dump(exclude={"classes"}, exclude_none=True)
        return Change(learn, ParetoSettings.of(classifies=not body.targets, **given))
    budget = store.budget if body.budget is None else body.budget
    return Change(learn, store.check_budget(store.settings.overridden(body.memory, budget=budget)))


def _learn_classifier(
    store: ServedStore, model: Model, examples: Examples, body: Learn
) -> Outcome[Model]:
    """Learn a request's rows under its settings and rules."""
    if body.pareto:
        raise SumfitError("body.pareto: This stream is not a Pareto model. Start another.")
    model = model.with_settings(model.settings.overridden(body.memory, budget=body.budget))
    rules = OPERATIONS["set_rules"]
    ruled = rules.function(model, **body.values_given(rules.arguments))
    chosen = body.values_given(["mirror", "force", "dry_run"]) | {"task": sole_task(body.task)}
    done = syncing.learn(ruled.model, [examples], as_typed=body.labels_as_typed, **chosen)
    store.check_receipts(done.model, model.receipts.bytes)
    return replace(done, notes=[*ruled.notes, *done.notes])


def _learn_pareto(model: ParetoModel, examples: Examples, body: Learn) -> Outcome[ParetoModel]:
    """Learn a request's rows, task by task. Raise if it sets what only a classifier has."""
    if unused := body.model_fields_set - _PARETO_FIELDS:
        raise SumfitError(f"A Pareto model takes no {listed(sorted(unused))}. Leave that out.")
    given = (body.pareto or Pareto()).model_dump()
    classes = given.pop("classes") or (body.labels if model.blank else None)
    learn = OPERATIONS["learn"].pareto
    done = learn(model.with_parameters(**given), by_task(examples), classes=classes)
    return replace(done, facts={"learned": len(examples)})


def _change_to_describe(store: ServedStore, job: Job, body: Describe) -> Change:
    """Return the change that sets descriptions, with one of the server's text encoders."""

    def describe(model: AnyModel) -> Outcome[Model]:
        function = OPERATIONS["describe"].function_for(model)
        if model.blank or body.backbone:
            model = model.with_backbone(store.offered.choose(TEXT, body.backbone))
        return function(model, body.descriptions, as_typed=body.labels_as_typed)

    return Change(describe, store.settings)


def _change_to_correct(store: ServedStore, job: Job, body: Correct) -> Change:
    """Return the change that makes corrections, or undoes them. Raise if there are too many."""
    if len(body.inputs) > MAX_REQUEST_CORRECTIONS:
        raise SumfitError(f"Send at most {MAX_REQUEST_CORRECTIONS} corrections at a time.")
    name = "undo_correction" if body.undo else "correct"
    return Change(lambda model: call_operation(name, model, body))


def _change_to_merge(store: ServedStore, job: Job, body: None) -> Change:
    """Return the change that adds an upload. A new stream takes its settings and rules.

    The change raises if the merged model would pass the server's cap.
    """
    upload = _checked_upload(store, job.body)

    def merge(model: Any) -> Outcome[Any]:
        if type(model) is not type(upload):
            raise SumfitError("A classifier and a Pareto model do not merge. Name another stream.")
        if isinstance(upload, Model) and isinstance(model, Model) and model.blank:
            model = replace(model, rules=upload.rules)
        done = OPERATIONS["merge"].function_for(model)(model, upload, force=job.force)
        if isinstance(model, ParetoModel):
            return _check_solvable(done)
        if not done.model.settings.budget and len(done.model.to_bytes()) > store.budget:
            raise SumfitError(
                f"The merged model would take over {format_size(store.budget)}, which is this "
                "server's budget. Merge fewer classes."
            )
        store.check_receipts(done.model, model.receipts.bytes)
        return _check_solvable(done)

    return Change(merge, upload.settings)


def _change_to_restore(store: ServedStore, job: Job, body: None) -> Change:
    """Return the change that replaces a stream with an upload, and its keys with the upload's."""
    upload = _checked_upload(store, job.body)

    def restore(model: AnyModel) -> Outcome[Any]:
        if job.idempotency_key is None:
            return _check_solvable(Outcome(upload))
        keyed = upload.with_keys((*upload.keys, model.keys[-1]))  # the latest is this request's
        return _check_solvable(
            keyed.commit(undoable=True) if isinstance(keyed, Model) else Outcome(keyed)
        )

    return Change(restore, upload.settings, replaces=True)


_WRITE_HANDLERS: dict[str, Callable[[ServedStore, Job, Any], Change]] = {
    "learn": _change_to_learn,
    "describe": _change_to_describe,
    "correct": _change_to_correct,
    "merge": _change_to_merge,
    "restore": _change_to_restore,
}


def _checked_upload(store: ServedStore, data: bytes) -> AnyModel:
    """Open an uploaded model. Raise if it is too large, or needs an encoder that is not served."""
    name = "The upload"
    model = any_model_from(decode(data, name, most_values=4 * store.budget), name, store.device)
    if isinstance(model, Model):
        store.check_budget(model.settings)
        store.check_receipts(model)
    if model.dim > MAX_REQUEST_COLUMNS:
        raise SumfitError(f"The upload has over {MAX_REQUEST_COLUMNS:,} columns. Use the CLI.")
    if model.encoder and model.encoder.kind is not VECTOR:
        model.encoder.network(store.device)  # which refuses one that the server does not run
    return model


def _check_solvable(done: Outcome[Any]) -> Outcome[Any]:
    """Return the outcome, or raise if its sums cannot answer an input. Only a solve shows that."""
    model = done.model
    with reporting_damage("The upload"):
        if isinstance(model, ParetoModel) and model.tasks:
            as_json(model.fit(model.space.basis(np.ones((1, model.space.dummies.size)))).tolist())
        elif isinstance(model, Model) and model.classes:
            as_json(Predictor.of(model).answer_vectors(np.ones((1, model.dim))).records())
    return done
