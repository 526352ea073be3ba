"""What the server does for each request, apart from HTTP."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from anyio import CapacityLimiter, to_thread

from sumfit.backbones.encoder import DEFAULTS, Encoder, describe
from sumfit.core.budget import format_size
from sumfit.errors import SumfitError
from sumfit.learners import learning, merging
from sumfit.learners.answers import Answers, Predictor
from sumfit.learners.examples import Examples
from sumfit.learners.facts import outline
from sumfit.learners.model import Model
from sumfit.learners.settings import MEMORIES, Settings
from sumfit.limits import MAX_REQUEST_COLUMNS
from sumfit.serving.access import Grant
from sumfit.serving.batching import Batcher
from sumfit.serving.messages import Inputs, Learn, Predict
from sumfit.serving.metrics import Metrics
from sumfit.serving.store import Store
from sumfit.storage.format import decode, reading
from sumfit.threads import cores

T = TypeVar("T")

INLINE_ROWS = 16
"""Up to this many inputs, answering takes less time than handing the work to a thread."""


@dataclass(frozen=True)
class Config:
    folder: str
    backbones: Sequence[str] = (DEFAULTS["text"],)
    budget: int | str = "16MiB"
    memory: str = "exact"
    cache: int | str = "256MiB"
    device: str | None = None
    grants: Sequence[Grant] = ()

    def store(self) -> Store:
        return Store(self.folder, None, self.budget, self.memory, 0, self.device, self.cache)

    def encoders(self) -> dict[str, Encoder]:
        """By the kind of input. They are loaded now, and no others ever are."""
        found = [Encoder.of(name, None, self.device) for name in self.backbones]
        if len({encoder.kind for encoder in found}) < len(found):
            raise SumfitError("Two backbones read the same kind of input. Give one for each kind.")
        return {encoder.kind: encoder for encoder in found}


@dataclass(frozen=True)
class Write:
    """Which stream a request changes, and what makes a retry of it known."""

    name: str
    key: str | None
    request: bytes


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
        if examples.kind == "vector":
            return examples
        if examples.kind not in self.encoders:
            raise SumfitError(
                f"This server has no {examples.kind} encoder. Start it with one as --backbone."
            )
        if examples.labels is not None:
            learning.check_not_blank(examples)
        x = await self._batchers[examples.kind].embed(examples, exact)
        return replace(examples, kind="vector", inputs=x, encoder=self.encoders[examples.kind])

    async def predict(self, name: str, body: Predict) -> list[dict[str, Any]]:
        predictor = self.store.cached(name) or await self._load(name)
        examples = await self.embedded(body, exact=False)

        def answer() -> list[dict[str, Any]]:
            return predictor.answers(examples).records(body.top, body.abstain, body.coverage)

        if len(examples) <= INLINE_ROWS:
            return answer()
        return await to_thread.run_sync(answer, limiter=self._pools["answer"])

    async def change(
        self, write: Write, change: Callable[[Model], Model], create: Settings | None = None
    ) -> dict[str, Any]:
        model, retried = await self.in_turn(
            "write",
            write.name,
            lambda: self.store.update(write.name, change, create, write.key, write.request),
        )
        return outline(model) | {"replayed": retried}

    async def learn(self, write: Write, body: Learn) -> dict[str, Any]:
        settings = self._within_cap(
            Settings.of(
                body.memory or self.store.settings.method,
                budget=self.budget if body.budget is None else body.budget,
            )
        )
        examples = await self.embedded(body)

        def change(model: Model) -> Model:
            own = model.settings
            asked = replace(
                own,
                method=body.memory or own.method,
                budget=settings.budget if body.budget else own.budget,
            )
            after = learning.learn(learning.continued(model, asked, None), [examples])
            return after if body.labels_as_typed else learning.check_spelling(model, after)

        return await self.change(write, change, settings)

    async def merge(self, write: Write, upload: bytes, force: bool) -> dict[str, Any]:
        other = await self.in_turn("write", write.name, lambda: self._uploaded(upload))

        def change(model: Model) -> Model:
            model = model if model.summary else merging.emptied(model, other, None)
            if not force and model.labels:
                merging.check_harmless(model, other)
            merged = merging.merge(model, other)
            with reading("The upload"):  # one that cannot answer must not replace a good model
                probe = Answers.of(merged, Examples("vector", np.ones((1, merged.dim))))
                json.dumps(probe.records(1, None, None), allow_nan=False)
            return merged

        return await self.change(write, change, other.settings)

    async def _load(self, name: str) -> Predictor:
        self.metrics.loads.inc()
        predictor = await self.in_turn("load", name, lambda: self.store.predictor(name))
        self.metrics.cache_bytes.set(self.store.cache.nbytes)
        return predictor

    def _uploaded(self, data: bytes) -> Model:
        """Its encoder is compared, never loaded, and its idempotency keys are dropped."""
        name = "The upload"
        model = Model.from_state(decode(data, name, most_values=4 * self.budget), name)
        self._within_cap(model.settings)
        own = self.encoders.get(model.reads or "")
        if model.encoder != own:
            served = ", ".join(map(describe, self.encoders.values())) or "none"
            raise SumfitError(
                f"The upload's encoder is {describe(model.encoder)}, and this server's is "
                f"{served}. Learn the model with that."
            )
        if model.dim > MAX_REQUEST_COLUMNS:
            raise SumfitError(f"The upload has over {MAX_REQUEST_COLUMNS:,} columns. Use the CLI.")
        return replace(model, encoder=own, annex=replace(model.annex, keys=()))

    def _within_cap(self, settings: Settings) -> Settings:
        if settings.method not in MEMORIES or not settings.budget or settings.budget > self.budget:
            raise SumfitError(
                f"This server takes exact or compact models with a budget of up to "
                f"{format_size(self.budget)}. Give such a budget, or shrink the model."
            )
        return settings
