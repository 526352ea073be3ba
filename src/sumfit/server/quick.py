"""Small predictions from cached readouts, in batches that concurrent requests share."""

import asyncio
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from itertools import accumulate, pairwise, starmap

import numpy as np

from sumfit.data.examples import Examples
from sumfit.encoders.kinds import IMAGE, TEXT
from sumfit.hardware import cores
from sumfit.model.answers import Answers, Predictor
from sumfit.server.handlers import Call, ServedStore, predictions
from sumfit.server.messages import Predict
from sumfit.server.metrics import Metrics
from sumfit.server.replies import Reply

QUICK_BYTES, QUICK_ROWS, QUICK_CHARS, QUICK_SCORES = 2**15, 32, 2000, 2**15
"""A request past any of these is no small one. Scores are inputs times classes."""

BATCH_BYTES = 900
"""A batch takes requests until it has about this much."""


class Detour(Enum):
    UNSOLVED = "the readout is not at hand"
    LARGE = "it is work for a helper"


@dataclass
class _Request:
    call: Call
    predictor: Predictor | None
    done: "asyncio.Future[Reply | Detour]"
    result: Reply | Detour | None = None


@dataclass
class _Small:
    """A request that has proved small, on its way to an answer."""

    request: _Request
    predictor: Predictor
    body: Predict
    examples: Examples
    answers: Answers | None = None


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
                while requests and size < BATCH_BYTES:
                    batch.append(requests.popleft())
                    size += len(batch[-1].call.body)
                if requests:
                    self._waiting[name] = requests
            await asyncio.get_running_loop().run_in_executor(self._threads, self._settle, batch)
            for request in batch:
                if request.result is not None and not request.done.cancelled():
                    request.done.set_result(request.result)

    def _settle(self, batch: list[_Request]) -> None:
        """Texts share a call to their encoder, and a stream's inputs a pass over its readout.

        If a shared step fails, each request goes on alone, and meets its own error.
        """
        cached, small = cache(self._store.cached), list[_Small]()
        for request in batch:
            with _reporting(request):
                found = _sized(request, cached)
                if isinstance(found, _Small):
                    small.append(found)
                else:
                    request.result = found
        texts = [own for own in small if own.examples.kind is own.predictor.reads]
        for group in _grouped(texts, lambda own: str(own.predictor.encoder)):
            with suppress(Exception):
                self._embed(group)
        for group in _grouped(small, lambda own: own.predictor):
            with suppress(Exception):
                _score(group)
        for own in small:
            with _reporting(own.request):
                own.request.result = predictions(own.predictor, own.body, own.examples, own.answers)

    def _embed(self, group: list[_Small]) -> None:
        encoder, texts = group[0].predictor.encoder, [t for g in group for t in g.examples.inputs]
        self._metrics.batch_rows.observe(len(texts))
        x = encoder.embed(texts, self._store.device, str) if encoder else np.zeros(0)
        for own, rows in _with_rows(group):
            own.examples = replace(own.examples, encoder=encoder, embedded=x[rows])


def _sized(request: _Request, cached: Callable[[str], Predictor | None]) -> _Small | Detour:
    body = Predict.parsed(request.call.body)
    if len(body.inputs) > QUICK_ROWS or body.explain:
        return Detour.LARGE
    predictor = request.predictor or cached(request.call.name)
    if predictor is None:
        return Detour.UNSOLVED
    examples = body.examples(predictor.reading)
    chars = sum(map(TEXT.chars, examples.inputs)) if examples.kind is TEXT else 0
    scores = len(examples) * len(predictor.classes)
    if examples.kind is IMAGE or chars > QUICK_CHARS or scores > QUICK_SCORES:
        return Detour.LARGE
    return _Small(request, predictor, body, examples)


def _score(group: list[_Small]) -> None:
    predictor = group[0].predictor
    answers = predictor.answer_vectors(np.vstack([predictor.embed(own.examples) for own in group]))
    for own, rows in _with_rows(group):
        own.answers = answers.take(rows)


def _grouped(items: list[_Small], key: Callable[[_Small], Hashable]) -> Iterable[list[_Small]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()


def _with_rows(group: list[_Small]) -> Iterator[tuple[_Small, slice]]:
    ends = accumulate((len(own.examples) for own in group), initial=0)
    return zip(group, starmap(slice, pairwise(ends)), strict=True)


@contextmanager
def _reporting(request: _Request) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        request.result = Reply.of_error(error)
