"""What the server does for each request, apart from HTTP: threads, encoders, caps and metrics."""

import asyncio
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from anyio import CapacityLimiter, to_thread
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from sumfit.core.budget import format_size
from sumfit.core.forms import Settings
from sumfit.errors import SumfitError
from sumfit.hardware import cores
from sumfit.inputs.columns import checked_request
from sumfit.inputs.encoder import Encoder
from sumfit.inputs.examples import Examples, Reading
from sumfit.inputs.kinds import CELLS, TEXT, VECTOR, Kind
from sumfit.limits import MAX_REQUEST_COLUMNS, MAX_REQUEST_EXPLANATIONS
from sumfit.model import ageing, assessment, learning
from sumfit.model.answers import Predictor
from sumfit.model.descriptions import describe
from sumfit.model.explanations import explain
from sumfit.model.facts import outline
from sumfit.model.model import Model
from sumfit.model.shell import Outcome
from sumfit.server.access import Grant
from sumfit.server.encoders import Encoders
from sumfit.server.messages import Describe, Evaluate, Inputs, Learn, Predict
from sumfit.storage.format import decode, reporting_damage
from sumfit.store import KeyedRequest, Operation, Store

T = TypeVar("T")

INLINE_SCORES = 512
"""Up to this many inputs times classes, answering is over sooner than handing it to a thread."""

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"


@dataclass(frozen=True)
class Config:
    folder: str
    backbones: Sequence[str] | None = None
    """None stands for the defaults."""

    budget: int | str = "16MiB"
    memory: str = "exact"
    cache: int | str = "256MiB"
    device: str | None = None
    grants: Sequence[Grant] = ()

    def store(self) -> Store:
        return Store(self.folder, None, self.budget, self.memory, 0, self.device, self.cache)


class Write(NamedTuple):
    """Which stream a request changes, and what makes a retry of it known."""

    name: str
    request: KeyedRequest | None


class Metrics:
    """For Prometheus. None is labelled with a stream's name."""

    def __init__(self) -> None:
        self._registry = own = CollectorRegistry()
        self.requests = Histogram(
            "sumfit_request_seconds", "Time to answer.", ["route", "status"], registry=own
        )
        self.inputs = Counter("sumfit_inputs", "Inputs received.", registry=own)
        self.loads = Counter(
            "sumfit_cold_predictions", "Predictions that had to solve.", registry=own
        )
        self.batch_rows = Histogram(
            "sumfit_batch_rows",
            "Inputs in an encoder batch.",
            buckets=[1, 4, 16, 64, 256],
            registry=own,
        )
        self.cache_bytes = Gauge(
            "sumfit_cache_bytes",
            "Size of the cached readouts.",
            multiprocess_mode="livesum",
            registry=own,
        )

    def text(self) -> bytes:
        """Summed over all worker processes."""
        if SHARED_FOLDER not in os.environ:
            return generate_latest(self._registry)
        shared = CollectorRegistry()
        MultiProcessCollector(shared)  # type: ignore[no-untyped-call]
        return generate_latest(shared)


class Service:
    def __init__(self, config: Config) -> None:
        self.store, self.metrics = config.store(), Metrics()
        self.encoders = Encoders(config.backbones, config.device, self.metrics.batch_rows.observe)
        self.budget = self.store.settings.budget or 0
        # Separate pools, so that writers waiting for a file's lock never hold up a reader.
        self._pools = {work: CapacityLimiter(2 + cores()) for work in ("write", "load", "answer")}
        self._turns: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def in_turn(self, work: str, name: str, job: Callable[[], T]) -> T:
        """Run a job in a thread. One stream takes at most one thread of each pool."""
        async with self._turns.setdefault((work, name), asyncio.Lock()):
            return await to_thread.run_sync(job, limiter=self._pools[work])

    async def predict(self, name: str, body: Predict) -> dict[str, Any]:
        predictor = self.store.cached(name) or await self._load(name)
        examples = await self._examples(body, predictor.reading)
        if body.explain and len(examples) > MAX_REQUEST_EXPLANATIONS:
            raise SumfitError(f"Ask for at most {MAX_REQUEST_EXPLANATIONS} explanations at a time.")
        if predictor.encoder and predictor.reads is examples.kind:
            served = await self.encoders.served(predictor.encoder)
            predictor = replace(predictor, encoder=served)
            examples = await self.encoders.embed(examples, served)

        def answer() -> dict[str, Any]:
            records = predictor.answers(examples).records(body.top, body.abstain, body.coverage)
            if body.explain:
                for record, why in zip(records, explain(predictor, examples), strict=True):
                    record["explanation"] = why
            notes = predictor.notes_on(examples)
            return {"predictions": records} | ({"notes": notes} if notes else {})

        is_small = len(examples) * max(len(predictor.classes), 32) <= INLINE_SCORES
        if is_small and not (body.explain or predictor.takes_cells):  # a gap takes a solve
            return answer()
        return await to_thread.run_sync(answer, limiter=self._pools["answer"])

    async def evaluate(self, name: str, body: Evaluate) -> dict[str, Any]:
        examples = await self._embedded(name, body)

        def measure() -> dict[str, Any]:
            model = self.store.model(name)
            found = assessment.evaluate(model, [examples])
            if body.suspects:
                found["suspects"] = assessment.suspects(model, [examples], body.suspects)
            return found

        return await self.in_turn("load", name, measure)

    async def change(
        self, write: Write, operation: Operation, create: Settings | None = None
    ) -> dict[str, Any]:
        outcome = await self.in_turn(
            "write",
            write.name,
            lambda: self.store.update(write.name, operation, create, write.request),
        )
        return outline(outcome.model) | outcome.facts | {"notes": list(outcome.notes)}

    async def change_rows(
        self, write: Write, body: Inputs, operation: Callable[..., Outcome[Model]], **options: Any
    ) -> dict[str, Any]:
        """Embed a request's inputs, outside the stream's lock, and give them to an operation."""
        examples = await self._embedded(write.name, body)
        return await self.change(write, lambda model: operation(model, [examples], **options))

    async def learn(self, write: Write, body: Learn) -> dict[str, Any]:
        budget = self.budget if body.budget is None else body.budget
        create = self._check_cap(self.store.settings.overridden(body.memory, budget=budget))
        examples = await self._embedded(write.name, body, creates=True)

        def operation(model: Model) -> Outcome[Model]:
            model = self._with_backbone(model, examples.kind).with_asked_columns(body.columns)
            model = model.with_settings(model.settings.overridden(body.memory, budget=body.budget))
            ruled = ageing.set_rules(model, body.applied_to(model.rules))
            done = learning.learn(ruled.model, [examples], as_typed=body.labels_as_typed)
            return replace(done, notes=[*ruled.notes, *done.notes])

        return await self.change(write, operation, create)

    async def describe(self, write: Write, body: Describe) -> dict[str, Any]:
        if own := await self._encoder_of(write.name, creates=True):
            await self.encoders.served(own)

        def operation(model: Model) -> Outcome[Model]:
            return describe(
                self._with_backbone(model, TEXT), body.descriptions, as_typed=body.labels_as_typed
            )

        return await self.change(write, operation, self.store.settings)

    async def merge(self, write: Write, upload: bytes, force: bool) -> dict[str, Any]:
        other = await self.in_turn("write", write.name, lambda: self._uploaded(upload))
        other = replace(other, encoder=other.encoder and await self.encoders.served(other.encoder))

        def operation(model: Model) -> Outcome[Model]:
            model = replace(model, rules=other.rules) if model.blank else model
            merged = learning.merge(model, other, force=force)
            # Only a solve shows whether sums are sound, and bad ones must not replace a good model.
            if merged.model.classes:
                with reporting_damage("The upload"):
                    probe = Predictor.of(merged.model).answer_vectors(np.ones((1, other.dim)))
                    json.dumps(probe.records(1, None, None), allow_nan=False)
            return merged

        return await self.change(write, operation, other.settings)

    async def _examples(self, body: Inputs, reading: Reading) -> Examples:
        if body.are_records:  # whose columns take a while to read
            examples = await to_thread.run_sync(
                body.examples, reading, limiter=self._pools["answer"]
            )
        else:
            examples = body.examples(reading)
        self.metrics.inputs.inc(len(examples))
        examples.check()
        return examples

    async def _encoder_of(self, name: str, creates: bool) -> Encoder | None:
        if creates and name not in self.store:
            return None
        return await self.in_turn("load", name, lambda: self.store.encoder(name))

    async def _embedded(self, name: str, body: Inputs, creates: bool = False) -> Examples:
        """A write's inputs, embedded by the stream's encoder or by the one that it will take."""
        reading = Reading(asked=checked_request(getattr(body, "columns", None)))
        if body.are_records and (name in self.store or not creates):
            own = await self.in_turn("load", name, lambda: self.store.model(name).reading)
            reading = own._replace(asked=reading.asked)
        examples = await self._examples(body, reading)
        if examples.kind in (VECTOR, CELLS):
            return examples
        backbone = self.encoders.backbone_for(examples.kind)
        encoder = await self._encoder_of(name, creates)
        if encoder is None and name not in self.store:
            encoder = await to_thread.run_sync(examples.new_encoder, backbone, self.store.device)
        if encoder is None or encoder.kind is not examples.kind:
            return examples  # which the operation will refuse
        return await self.encoders.embed(examples, await self.encoders.served(encoder))

    def _with_backbone(self, model: Model, kind: Kind) -> Model:
        return model.with_backbone(self.encoders.backbone_for(kind)) if model.blank else model

    async def _load(self, name: str) -> Predictor:
        self.metrics.loads.inc()
        predictor = await self.in_turn("load", name, lambda: self.store.predictor(name))
        self.metrics.cache_bytes.set(self.store.cache.nbytes)
        return predictor

    def _uploaded(self, data: bytes) -> Model:
        name = "The upload"
        model = Model.from_state(decode(data, name, most_values=4 * self.budget), name)
        self._check_cap(model.settings)
        if model.dim > MAX_REQUEST_COLUMNS:
            raise SumfitError(f"The upload has over {MAX_REQUEST_COLUMNS:,} columns. Use the CLI.")
        return model

    def _check_cap(self, settings: Settings) -> Settings:
        if not settings.budget or settings.budget > self.budget:
            raise SumfitError(
                f"This server takes models with a budget of up to {format_size(self.budget)}. "
                "Give such a budget, or shrink the model."
            )
        return settings
