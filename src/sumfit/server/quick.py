"""Small predictions from cached readouts, in batches that concurrent requests share."""

import asyncio
from collections import OrderedDict, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache

import numpy as np

from sumfit.hardware import cores
from sumfit.inputs.encoder import Encoder
from sumfit.inputs.examples import Examples
from sumfit.inputs.kinds import IMAGE, TEXT
from sumfit.model.answers import Predictor
from sumfit.server.handlers import Call, ServedStore, predictions
from sumfit.server.messages import Predict
from sumfit.server.metrics import Metrics
from sumfit.server.replies import Reply

QUICK_BYTES, QUICK_ROWS, QUICK_CHARS, QUICK_SCORES = 2**15, 32, 2000, 2**15
"""A request past any of these is no small one. Scores are inputs times classes."""

BATCH_BYTES = 1200
"""A batch takes requests until it has about this much."""


class Detour(Enum):
    UNSOLVED = "the readout is not at hand"
    LARGE = "it is work for a helper"


@dataclass
class _Request:
    call: Call
    predictor: Predictor | None
    done: "asyncio.Future[Reply | Detour]"
    result: Reply | Detour | None = field(default=None)


class QuickPredictions:
    """Whenever a thread is free it takes a batch, with each stream's requests taking turns.

    So nothing waits on a timer, and batches fill as the load rises.
    """

    def __init__(self, store: ServedStore, metrics: Metrics) -> None:
        self._store, self._metrics = store, metrics
        self._waiting = OrderedDict[str, deque[_Request]]()
        self._threads, self._workers = ThreadPoolExecutor(cores()), set[asyncio.Task[None]]()

    async def answer(self, call: Call, predictor: Predictor | None = None) -> Reply | Detour:
        """With the ``predictor``, if one has been solved since the request came."""
        if len(call.body) > QUICK_BYTES:
            return Detour.LARGE
        loop = asyncio.get_running_loop()
        request = _Request(call, predictor, loop.create_future())
        self._waiting.setdefault(call.name, deque()).append(request)
        self._workers = {worker for worker in self._workers if not worker.done()}
        if len(self._workers) < cores():
            self._workers.add(loop.create_task(self._work()))
        return await request.done

    async def _work(self) -> None:
        while self._waiting:
            batch, size = [], 0
            while self._waiting and size < BATCH_BYTES:
                name, requests = self._waiting.popitem(last=False)
                batch.append(requests.popleft())
                size += len(batch[-1].call.body) + 20
                if requests:
                    self._waiting[name] = requests
            await asyncio.get_running_loop().run_in_executor(self._threads, self._settle, batch)
            for request in batch:
                if request.result is not None and not request.done.cancelled():
                    request.done.set_result(request.result)

    def _settle(self, batch: list[_Request]) -> None:
        groups = defaultdict[object, list[tuple[_Request, Predictor, Predict, Examples]]](list)
        cached = cache(self._store.cached)
        for request in batch:
            try:
                body = Predict.parsed(request.call.body)
                predictor = request.predictor or cached(request.call.name)
                if len(body.inputs) > QUICK_ROWS or body.explain or predictor is None:
                    is_small = len(body.inputs) <= QUICK_ROWS and not body.explain
                    request.result = Detour.UNSOLVED if is_small else Detour.LARGE
                    continue
                examples = body.examples(predictor.reading)
                if _is_large(predictor, examples):
                    request.result = Detour.LARGE
                    continue
                own = predictor.encoder if examples.kind is predictor.reads else None
                groups[own and (own.origin, own.fingerprint)].append(
                    (request, predictor, body, examples)
                )
            except Exception as error:
                request.result = Reply.of_error(error)
        for key, group in groups.items():
            embedded = self._embedded(group[0][1].encoder if key else None, [g[3] for g in group])
            for (request, predictor, body, _), examples in zip(group, embedded, strict=True):
                try:
                    request.result = predictions(predictor, body, examples)
                except Exception as error:
                    request.result = Reply.of_error(error)

    def _embedded(self, encoder: Encoder | None, parts: list[Examples]) -> list[Examples]:
        """If that fails, they are left as they are, and each meets its own error."""
        if encoder is None:
            return parts
        texts = [text for part in parts for text in part.inputs]
        self._metrics.batch_rows.observe(len(texts))
        try:
            x = encoder.embed(texts, self._store.device, str)
        except Exception:
            return parts
        pieces = np.split(x, np.cumsum(list(map(len, parts)))[:-1])
        return [
            replace(p, encoder=encoder, embedded=own) for p, own in zip(parts, pieces, strict=True)
        ]


def _is_large(predictor: Predictor, examples: Examples) -> bool:
    chars = sum(map(TEXT.chars, examples.inputs)) if examples.kind is TEXT else 0
    scores = len(examples) * len(predictor.classes)
    return examples.kind is IMAGE or chars > QUICK_CHARS or scores > QUICK_SCORES
