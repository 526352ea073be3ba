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
from sumfit.inputs.encoder import Encoder, describe
from sumfit.inputs.examples import Examples
from sumfit.inputs.kinds import TEXT, VECTOR, Kind
from sumfit.limits import MAX_REQUEST_COLUMNS
from sumfit.model import learning
from sumfit.model.answers import Predictor
from sumfit.model.model import Model
from sumfit.model.shell import Outcome
from sumfit.server.access import Grant
from sumfit.server.batcher import Batcher
from sumfit.server.messages import Inputs, Learn, Predict
from sumfit.storage.format import decode, reporting_damage
from sumfit.store import KeyedRequest, Operation, Store

T = TypeVar("T")

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"


@dataclass(frozen=True)
class Config:
    folder: str
    backbones: Sequence[str] = (str(TEXT.default_encoder),)
    budget: int | str = "16MiB"
    memory: str = "exact"
    cache: int | str = "256MiB"
    device: str | None = None
    grants: Sequence[Grant] = ()

    def store(self) -> Store:
        return Store(self.folder, None, self.budget, self.memory, 0, self.device, self.cache)

    def encoders(self) -> dict[Kind | None, Encoder]:
        """By the kind of input. They are loaded now, and no others ever are."""
        found = [Encoder.of(name, None, self.device) for name in self.backbones]
        if len({encoder.kind for encoder in found}) < len(found):
            raise SumfitError("Two backbones read the same kind of input. Give one for each kind.")
        return {encoder.kind: encoder for encoder in found}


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
        self.store, self.encoders, self.metrics = config.store(), config.encoders(), Metrics()
        self.budget = self.store.settings.budget or 0
        self._batchers = {
            kind: Batcher(encoder, config.device, self.metrics.batch_rows.observe)
            for kind, encoder in self.encoders.items()
        }
        # Separate pools, so that writers waiting for a file's lock never hold up a reader.
        self._pools = {work: CapacityLimiter(2 + cores()) for work in ("write", "load", "answer")}
        self._turns: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def in_turn(self, work: str, name: str, job: Callable[[], T]) -> T:
        """Run a job in a thread. One stream takes at most one thread of each pool."""
        async with self._turns.setdefault((work, name), asyncio.Lock()):
            return await to_thread.run_sync(job, limiter=self._pools[work])

    async def embedded(self, body: Inputs, exact: bool = True) -> Examples:
        """Vectors that name their encoder, so a stream with another refuses them unloaded."""
        examples = body.examples()
        self.metrics.inputs.inc(len(examples))
        if examples.kind is VECTOR:
            return examples
        if examples.kind not in self.encoders:
            raise SumfitError(
                f"This server has no {examples.kind.name} encoder. Start it with one as --backbone."
            )
        examples.check()
        if examples.labels is not None:  # the operation will see only the vectors
            examples.kind.check_learnable(examples.inputs, examples.where)
        x = await self._batchers[examples.kind].embed(examples, exact)
        return replace(examples, kind=VECTOR, inputs=x, encoder=self.encoders[examples.kind])

    async def predict(self, name: str, body: Predict) -> list[dict[str, Any]]:
        predictor = self.store.cached(name) or await self._load(name)
        examples = await self.embedded(body, exact=False)

        def answer() -> list[dict[str, Any]]:
            return predictor.answers(examples).records(body.top, body.abstain, body.coverage)

        return await to_thread.run_sync(answer, limiter=self._pools["answer"])

    async def change(
        self, write: Write, operation: Operation, create: Settings | None = None
    ) -> dict[str, Any]:
        outcome = await self.in_turn(
            "write",
            write.name,
            lambda: self.store.update(write.name, operation, create, write.request),
        )
        return outcome.model.outline() | outcome.facts | {"notes": list(outcome.notes)}

    async def change_rows(
        self, write: Write, body: Inputs, operation: Callable[..., Outcome[Model]], **options: Any
    ) -> dict[str, Any]:
        """Embed a request's inputs, outside the stream's lock, and give them to an operation."""
        examples = await self.embedded(body)
        return await self.change(write, lambda model: operation(model, [examples], **options))

    async def learn(self, write: Write, body: Learn) -> dict[str, Any]:
        budget = self.budget if body.budget is None else body.budget
        create = self._check_cap(self.store.settings.overridden(body.memory, budget=budget))
        examples = await self.embedded(body)

        def operation(model: Model) -> Outcome[Model]:
            model = model.with_settings(model.settings.overridden(body.memory, budget=body.budget))
            return learning.learn(model, [examples], as_typed=body.labels_as_typed)

        return await self.change(write, operation, create)

    async def merge(self, write: Write, upload: bytes, force: bool) -> dict[str, Any]:
        other = await self.in_turn("write", write.name, lambda: self._uploaded(upload))

        def operation(model: Model) -> Outcome[Model]:
            merged = learning.merge(model, other, force=force)
            # Only a solve shows whether sums are sound, and bad ones must not replace a good model.
            if merged.model.classes:
                with reporting_damage("The upload"):
                    probe = Predictor.of(merged.model).answer_vectors(np.ones((1, other.dim)))
                    json.dumps(probe.records(1, None, None), allow_nan=False)
            return merged

        return await self.change(write, operation, other.settings)

    async def _load(self, name: str) -> Predictor:
        self.metrics.loads.inc()
        predictor = await self.in_turn("load", name, lambda: self.store.predictor(name))
        self.metrics.cache_bytes.set(self.store.cache.nbytes)
        return predictor

    def _uploaded(self, data: bytes) -> Model:
        """Its encoder is compared with the server's, and never loaded."""
        name = "The upload"
        model = Model.from_state(decode(data, name, most_values=4 * self.budget), name)
        self._check_cap(model.settings)
        own = self.encoders.get(model.reads)
        if model.encoder != own:
            served = ", ".join(map(describe, self.encoders.values())) or "none"
            raise SumfitError(
                f"The upload's encoder is {describe(model.encoder)}, and this server's is "
                f"{served}. Learn the model with that."
            )
        if model.dim > MAX_REQUEST_COLUMNS:
            raise SumfitError(f"The upload has over {MAX_REQUEST_COLUMNS:,} columns. Use the CLI.")
        return replace(model, encoder=own)

    def _check_cap(self, settings: Settings) -> Settings:
        if not settings.budget or settings.budget > self.budget:
            raise SumfitError(
                f"This server takes models with a budget of up to {format_size(self.budget)}. "
                "Give such a budget, or shrink the model."
            )
        return settings
