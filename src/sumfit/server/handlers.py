"""What each request does with a store. These run in the server's helper processes."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sumfit.core.budget import format_size, parse_size
from sumfit.core.forms import Settings
from sumfit.data.examples import Examples
from sumfit.encoders.kinds import TEXT, Kind
from sumfit.errors import BusyError, SumfitError
from sumfit.limits import MAX_REQUEST_COLUMNS, MAX_REQUEST_CORRECTIONS, MAX_REQUEST_EXPLANATIONS
from sumfit.model import ageing, assessment, erasure, learning, revisions
from sumfit.model.answers import Answers, Predictor
from sumfit.model.descriptions import describe
from sumfit.model.explanations import explain
from sumfit.model.facts import outline
from sumfit.model.model import Model
from sumfit.model.shell import Outcome
from sumfit.retries import KeyedRequest
from sumfit.server import messages
from sumfit.server.config import Config
from sumfit.server.encoders import Offer
from sumfit.server.replies import Reply, as_json
from sumfit.storage.format import decode, reporting_damage
from sumfit.storage.places import Quota
from sumfit.store import Change, Store


class Call(NamedTuple):
    """A request about one stream, not yet parsed."""

    name: str
    body: bytes = b""
    key: str | None = None
    """Its idempotency key."""

    force: bool = False


class ServedStore(Store):
    """A store with a server's caps and encoders."""

    def __init__(self, config: Config, offer: Offer, cache_share: float = 1) -> None:
        cache = int(parse_size(config.cache) * cache_share)
        super().__init__(config.store, None, config.budget, config.memory, 0, config.device, cache)
        self.offer, self.budget = offer, config.budget_bytes
        self.on_saving: Callable[[], object] = lambda: None

    def _before_saving(self) -> None:
        self.on_saving()

    def _waited(self) -> None:
        raise BusyError("Another writer has the stream.")  # so that this process can serve others

    def within_cap(self, settings: Settings) -> Settings:
        """A private model has no budget, and is judged by its size."""
        if settings.form.can_learn and not 0 < (settings.budget or 0) <= self.budget:
            raise SumfitError(
                f"This server takes models with a budget of up to {format_size(self.budget)}. "
                "Give such a budget, or shrink the model."
            )
        return settings

    def with_backbone(self, model: Model, kind: Kind, asked: str | None) -> Model:
        if model.blank or asked:
            return model.with_backbone(self.offer.backbone_for(kind, asked))
        return model


Writer = Callable[[ServedStore, Call], Change]


def write(
    store: ServedStore, calls: Sequence[tuple[str, Writer, Call]], quotas: Sequence[Quota]
) -> list[Reply]:
    """Several writes to one stream, each with its route's name. They share one save."""
    changes, replies = {}, {}
    for place, (route, writer, call) in enumerate(calls):
        try:
            changes[place] = writer(store, call)._replace(request=_keyed(route, call))
        except Exception as error:
            replies[place] = Reply.of_error(error)
    results = store.apply(calls[0][2].name, list(changes.values()), quotas) if changes else []
    for place, done in zip(changes, results, strict=True):
        if isinstance(done, Exception):
            replies[place] = Reply.of_error(done)
        else:
            facts: dict[str, Any] = outline(done.model) | done.facts | {"notes": list(done.notes)}
            inputs = facts.pop("inputs", 0)
            replies[place] = Reply.of(facts, inputs=inputs)
    return [replies[place] for place in range(len(calls))]


def predict(store: ServedStore, call: Call) -> Reply:
    body, predictor = messages.Predict.parsed(call.body), store.solved(call.name)[1]
    return predictions(predictor, body, body.examples(predictor.reading))


def predictions(
    predictor: Predictor, body: messages.Predict, examples: Examples, known: Answers | None = None
) -> Reply:
    """A piece at a time, so that the logits of all the inputs are never held at once.

    The answers may be ``known`` already, if there are few inputs.
    """
    if body.explain and len(examples) > MAX_REQUEST_EXPLANATIONS:
        raise SumfitError(f"Ask for at most {MAX_REQUEST_EXPLANATIONS} explanations at a time.")
    parts = []
    for piece in examples.pieces(predictor.piece_rows):
        records = (known or predictor.answers(piece)).records(body.top, body.abstain, body.coverage)
        for record, why in zip(
            records, explain(predictor, piece) if body.explain else (), strict=False
        ):
            record["explanation"] = why
        parts.append(as_json(records)[1:-1])
    notes = predictor.notes_on(examples)
    ending = b',"notes":%s}' % as_json(notes) if notes else b"}"
    return Reply(b'{"predictions":[%s]%s' % (b",".join(parts), ending), inputs=len(examples))


def evaluate(store: ServedStore, call: Call) -> Reply:
    body, model = messages.Evaluate.parsed(call.body), store.model(call.name)
    examples = body.examples(model.reading)
    found = assessment.evaluate(model, [examples])
    if body.suspects:
        found["suspects"] = assessment.suspects(model, [examples], body.suspects)
    return Reply.of(found, inputs=len(examples))


def download(store: ServedStore, call: Call) -> Reply:
    return Reply(store.read(call.name), media_type="application/octet-stream")


def delete(store: ServedStore, call: Call) -> Reply:
    store.delete(call.name)
    return Reply.of({"deleted": call.name})


def learn(store: ServedStore, call: Call) -> Change:
    body = messages.Learn.parsed(call.body)
    budget = store.budget if body.budget is None else body.budget

    def operation(model: Model) -> Outcome[Model]:
        model = model.with_asked_columns(body.columns)
        examples = body.examples(model.reading)
        model = store.with_backbone(model, examples.kind, body.backbone)
        model = model.with_settings(model.settings.overridden(body.memory, budget=body.budget))
        ruled = ageing.set_rules(model, body.applied_to(model.rules))
        done = learning.learn(ruled.model, [examples], as_typed=body.labels_as_typed)
        return _counted(replace(done, notes=[*ruled.notes, *done.notes]), examples)

    return Change(
        operation, store.within_cap(store.settings.overridden(body.memory, budget=budget))
    )


def set_descriptions(store: ServedStore, call: Call) -> Change:
    body = messages.Describe.parsed(call.body)

    def operation(model: Model) -> Outcome[Model]:
        model = store.with_backbone(model, TEXT, body.backbone)
        return describe(model, body.descriptions, as_typed=body.labels_as_typed)

    return Change(operation, store.settings)


def forget(store: ServedStore, call: Call) -> Change:
    body = messages.Forget.parsed(call.body)
    return on_rows(body, erasure.forget, force=body.force)


def correct(store: ServedStore, call: Call) -> Change:
    body = messages.Correct.parsed(call.body)
    if len(body.inputs) > MAX_REQUEST_CORRECTIONS:
        raise SumfitError(f"Send at most {MAX_REQUEST_CORRECTIONS} corrections at a time.")
    return on_rows(body, revisions.undo_correction if body.undo else revisions.correct)


def retire(store: ServedStore, call: Call) -> Change:
    labels = messages.Retire.parsed(call.body).labels

    def as_it_stands(model: Model) -> dict[str, Any]:
        return {"erased": set(map(str, model.labels)).isdisjoint(map(str, labels))}

    return Change(lambda model: revisions.retire_labels(model, labels), replayed=as_it_stands)


def merge(store: ServedStore, call: Call) -> Change:
    other = _uploaded(store, call.body)

    def operation(model: Model) -> Outcome[Model]:
        model = replace(model, rules=other.rules) if model.blank else model
        done = learning.merge(model, other, force=call.force)
        if not done.model.settings.budget and len(done.model.to_bytes()) > store.budget:
            raise SumfitError(
                f"The merged model would take over {format_size(store.budget)}, which is this "
                "server's budget. Merge fewer classes."
            )
        return _solvable(done)

    return Change(operation, other.settings)


def restore(store: ServedStore, call: Call) -> Change:
    """The stream has the upload's idempotency keys, since it has only the upload's writes."""
    other = _uploaded(store, call.body)

    def operation(model: Model) -> Outcome[Model]:
        if call.key is None:
            return _solvable(Outcome(other))
        keys = (*other.annex.keys, model.annex.keys[-1])
        return _solvable(other.commit(undoable=True, annex=replace(other.annex, keys=keys)))

    return Change(operation, other.settings, replaces=True)


def on_rows(body: messages.Inputs, operation: Callable[..., Outcome[Model]], **how: Any) -> Change:
    def with_rows(model: Model) -> Outcome[Model]:
        examples = body.examples(model.reading)
        return _counted(operation(model, [examples], **how), examples)

    return Change(with_rows)


def _counted(done: Outcome[Model], examples: Examples) -> Outcome[Model]:
    return replace(done, facts=done.facts | {"inputs": len(examples)})


def _keyed(route: str, call: Call) -> KeyedRequest | None:
    if call.key is None:
        return None
    body = call.body
    with suppress(ValueError, RecursionError):  # a retry may order or space its JSON differently
        body = json.dumps(json.loads(body), sort_keys=True).encode()
    return KeyedRequest(call.key, route.encode() + body)


def _uploaded(store: ServedStore, data: bytes) -> Model:
    name = "The upload"
    model = Model.from_state(decode(data, name, most_values=4 * store.budget), name, store.device)
    store.within_cap(model.settings)
    if model.dim > MAX_REQUEST_COLUMNS:
        raise SumfitError(f"The upload has over {MAX_REQUEST_COLUMNS:,} columns. Use the CLI.")
    if model.encoder:
        model.encoder.network(store.device)  # which refuses one that the server does not run
    return model


def _solvable(done: Outcome[Model]) -> Outcome[Model]:
    """Only a solve shows whether sums are sound, and bad ones must not replace a good model."""
    if done.model.classes:
        with reporting_damage("The upload"):
            probe = Predictor.of(done.model).answer_vectors(np.ones((1, done.model.dim)))
            as_json(probe.records(1, None, None))
    return done
