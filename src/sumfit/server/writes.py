"""The requests that change a stream. Most just call their operation in the table."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sumfit.data.examples import Examples
from sumfit.encoders.kinds import TEXT, VECTOR
from sumfit.errors import SumfitError, format_size, listed
from sumfit.limits import MAX_REQUEST_COLUMNS, MAX_REQUEST_CORRECTIONS
from sumfit.model import Outcome
from sumfit.model.answers import Predictor
from sumfit.model.model import Model
from sumfit.model.tasks import sole_task
from sumfit.operations import (
    OPERATIONS,
    Access,
    AnyModel,
    any_model_from,
    reports,
    syncing,
)
from sumfit.pareto import answers as pareto_answers
from sumfit.pareto.batches import by_task
from sumfit.pareto.model import ParetoModel, ParetoSettings
from sumfit.server.jobs import Job, ServedStore, call_operation, or_error_reply
from sumfit.server.messages import Answered, Correct, Describe, Learn, Pareto
from sumfit.storage.format import decode, reporting_damage
from sumfit.storage.places import Quota
from sumfit.store.shared import Change, KeyedRequest
from sumfit.web import Reply, as_json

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
